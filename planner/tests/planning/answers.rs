//! What the planner says about a heap without changing it.

use vmheap_planner::Step::{Create, Map, Release, Settle, Unmap, Vacate, Wait};
use vmheap_planner::{
    BlockFlags, Cost, Evidence, Extent, Mark, Move, Obstacle, Offset, Permissions, PoolId, Prices, Shortage,
    Slot, Step, Verdict, plan_claim, plan_sleep, predictor,
};

use crate::books::{Books, CHUNK, LARGE, OURS, SMALL, THEIRS, UNIT, parse, plan, request, slots, units};

#[test]
fn a_plan_costs_the_sum_of_its_steps() {
    let motion = Move {
        block: Books::drawn("M1").blocks[0].span,
        from: units(2, 256),
        to: Offset::ZERO,
        piece: 2 * UNIT,
    };
    let kinds = [
        Create,
        Map { slot: Slot(0), source: None },
        Unmap(Slot(0)),
        Release,
        Wait(Mark::clean(THEIRS)),
        Settle(slots(3, 2)),
        Step::Move(motion),
    ];
    let steps: Vec<_> = kinds.into_iter().zip(2..).flat_map(|(step, count)| vec![step; count]).collect();
    let expected = Cost {
        created: 2,
        created_bytes: 2 * CHUNK,
        mapped: 3,
        mapped_bytes: 3 * CHUNK,
        unmapped: 4,
        released: 5,
        stream_waits: 6,
        settled_bytes: 14 * CHUNK,
        moved_blocks: 8,
        copies: 1024,
        copied_bytes: 8 << 30,
        host_waits: 0,
    };
    let mut total = Cost::default();
    steps.chunks(4).for_each(|part| total += plan(part).cost(CHUNK));
    assert_eq!([total, plan(&steps).cost(CHUNK)], [expected; 2]);
    total += Cost { host_waits: 2, ..Cost::default() };
    assert_eq!(total.host_waits, 2);
    assert_eq!(Prices::default().micros(&total), f64::from(40 + 216 + 152 + 150 + 3072 + 6400));
}

#[test]
fn the_more_alarming_arena_gives_the_verdict() {
    let books = Books::with_rules(&parse("F3 U1 F1 U3"), |rules| rules.small_limit = 1024);
    let judge =
        |sizes: &[u64], simulate| predictor::judge(&books.space, PoolId::DEFAULT, OURS, sizes, simulate);
    let verdicts = [
        judge(&[0], true),
        judge(&[0, 1024], true),
        judge(&[2 * UNIT, 2 * UNIT], false),
        judge(&[3 * UNIT, UNIT], true),
        judge(&[2 * UNIT, 2 * UNIT], true),
        judge(&[512, 1024], true),
    ];
    let expected = [
        (Verdict::NoRequest, false),
        (Verdict::OneSpanSuffices, false),
        (Verdict::Undecided, false),
        (Verdict::SimulationFits, false),
        (Verdict::SimulationFails, true),
        (Verdict::LargestSpansFallShort, true),
    ];
    assert_eq!(verdicts.map(|it| (it.verdict, it.verdict.is_yes())), expected);
    let large = Evidence {
        verdict: Verdict::LargestSpansFallShort,
        requests: 2,
        requested: 5 * UNIT,
        largest: 3 * UNIT,
        largest_sum: Some(4 * UNIT),
    };
    assert_eq!(judge(&[512, 3 * UNIT - 1, 2 * UNIT], true), large);
}

#[test]
fn a_shortage_blames_the_blocks_beside_stranded_bytes() {
    let mut books = Books::drawn("F1 M2 F7 U1 F1 G4 U2 F1 M1 U4");
    books.space.set_pinned(books.blocks[4], true);
    books.space.free(books.blocks[4]);
    let strands = |block: usize, units| Obstacle { block: books.blocks[block], strands: units * UNIT };
    let expected = Shortage {
        live: 6 * UNIT,
        awaiting: 4 * UNIT,
        free: 10 * UNIT,
        private: 0,
        stranded: 6 * UNIT,
        largest_free: 7 * UNIT,
        fixed: 3 * UNIT,
        obstacles: vec![strands(1, 3), strands(0, 2), strands(3, 1)],
    };
    assert_eq!(books.planner().shortage(PoolId::DEFAULT, OURS), expected);
    books.space.set_pinned(books.blocks[3], true);
    assert_eq!(books.planner().shortage(PoolId::DEFAULT, OURS).fixed, 4 * UNIT);
}

#[test]
fn free_bytes_at_the_end_of_the_addresses_are_stranded_too() {
    let mut books = Books::drawn("F4");
    books.add_free_chunks(SMALL, 1);
    books.space.take(SMALL, OURS, 512, BlockFlags::empty()).unwrap();
    let shortage = books.planner().shortage(PoolId::DEFAULT, OURS);
    assert_eq!((shortage.stranded, shortage.fixed), ((2 << 20) - 512, 0));
}

#[test]
fn a_frozen_pool_gives_up_only_the_chunks_that_have_left_their_homes() {
    let (mut books, other) = (Books::drawn("U1 F11"), PoolId(1));
    books.space.apply_all(&plan(&[Vacate(slots(2, 1))]));
    books.space.add_pool();
    books.space.add_range(other.large(), 8);
    assert_eq!([PoolId::DEFAULT, other].map(|pool| books.planner().upper_bound(pool)), [11 * UNIT; 2]);
    books.space.set_frozen(PoolId::DEFAULT, true);
    assert_eq!([PoolId::DEFAULT, other].map(|pool| books.planner().upper_bound(pool)), [11 * UNIT, CHUNK]);
    assert_eq!(books.planner().available(other, OURS), CHUNK);
    assert_eq!(
        [PoolId::DEFAULT, other].map(|pool| books.planner().shortage(pool, OURS).private),
        [0, 7 * UNIT]
    );
}

#[test]
fn the_shortfall_allows_for_copying_and_is_none_without_addresses() {
    let books = Books::drawn("M1 F3 M1 F3 M1 F3 M4");
    let without_copying = books.with(Permissions { copy: false, ..Permissions::ALL });
    assert_eq!(without_copying.planner().shortfall(request(12 * UNIT)), Some(3 * CHUNK));
    assert_eq!(books.planner().shortfall(request(12 * UNIT)), Some(CHUNK));
    assert_eq!(books.planner().shortfall(request(32 * CHUNK)), Some(30 * CHUNK));
    let without_addresses = books.with(Permissions { extend: false, ..Permissions::ALL });
    assert_eq!(without_addresses.planner().shortfall(request(32 * CHUNK)), None);
}

#[test]
fn the_shortfall_is_the_least_extra_capacity_that_serves_the_request() {
    // It has free bytes enough, but fixed blocks strand most of them.
    let stranded = Books::drawn("U1 F3 U1 F3 U1 F3 M1 F3 U4");
    let mut beside_another_pool = Books::drawn("U4");
    let other = beside_another_pool.add_pool();
    beside_another_pool.add_free_chunks(other.large(), 1);
    for mut books in [stranded, beside_another_pool] {
        assert_eq!(books.planner().shortfall(request(2 * CHUNK)), Some(CHUNK));
        books.add_capacity(CHUNK - 512);
        assert_eq!(books.planner().shortfall(request(2 * CHUNK)), Some(512));
        assert_eq!(books.make_room(2 * CHUNK), None);
        books.add_capacity(512);
        assert!(books.make_room(2 * CHUNK).is_some());
    }
}

#[test]
fn what_is_available_can_be_had_and_no_more() {
    let mut with_a_spare = Books::drawn("U1 F3 U1 F3 U1 F3 U4");
    with_a_spare.add_spare_chunk(LARGE);
    for mut books in [with_a_spare, Books::drawn("M1 F3 U1 F3 U4")] {
        assert_eq!(books.planner().available(PoolId::DEFAULT, OURS), CHUNK);
        assert_eq!(books.make_room(CHUNK + 512), None);
        assert!(books.make_room(CHUNK).is_some());
    }
}

#[test]
fn with_room_only_in_the_small_arena_the_largest_small_request_is_available() {
    let limit = 1 << 20;
    let mut books = Books::with_rules(&parse("U4"), |rules| rules.small_limit = limit);
    books.add_free_chunks(SMALL, 1);
    assert_eq!(books.planner().available(PoolId::DEFAULT, OURS), limit - 512);
}

#[test]
fn a_shortage_counts_the_chunks_that_an_unfinished_sleep_has_left() {
    let mut books = Books::drawn("U5 F7");
    books.space.set_asleep(LARGE, true);
    let mut sleep = plan_sleep(&books.space, LARGE, OURS).unwrap();
    sleep.steps.pop();
    books.space.apply_all(&sleep);
    let other = books.add_pool();
    assert_eq!(books.planner().shortage(other, OURS), Shortage { awaiting: CHUNK, ..Shortage::default() });
}

#[test]
fn copying_is_on_offer_only_while_there_is_a_movable_block() {
    let mut books = Books::drawn("M1 U1");
    assert!(books.planner().may_copy_in(LARGE));
    books.space.free(books.blocks[0]);
    assert!(!books.planner().may_copy_in(LARGE));
}

#[test]
fn the_copies_of_a_move_cover_its_block_and_nothing_beyond() {
    let block = Books::drawn("M1").blocks[0].span;
    let motion = Move { block, from: units(2, 5), to: Offset::ZERO, piece: 2 * UNIT };
    let expected = [(units(2, 2), 0), (units(4, 2), 2), (units(6, 1), 4)];
    assert_eq!(Vec::from_iter(motion.copies()), expected.map(|(from, to)| (from, Offset(to * UNIT))));
}

#[test]
fn extents_and_runs_of_slots_exclude_their_ends() {
    assert_eq!([0, 1, 3, 4].map(|start| units(start, 2).overlaps(units(2, 2))), [false, true, true, false]);
    assert_eq!([1, 2, 3, 4].map(|slot| slots(2, 2).contains(Slot(slot))), [false, true, true, false]);
}

#[test]
fn particular_bytes_are_claimed_after_their_work_unless_a_block_is_there() {
    let mut books = Books::drawn("U4 F28");
    let work = books.use_elsewhere(8, 4);
    let mut steps = |extent| plan_claim(&mut books.space, LARGE, OURS, extent).map(|plan| plan.steps);
    assert_eq!(steps(units(4, 4)), Some(vec![Step::Claim(units(4, 4))]));
    assert_eq!(steps(units(7, 2)), Some(vec![Wait(work), Step::Claim(units(7, 2))]));
    assert_eq!([units(3, 2), units(31, 2), units(256, 1)].map(steps), [None, None, None]);

    books.add_free_chunks(SMALL, 1);
    assert!(
        plan_claim(&mut books.space, SMALL, OURS, Extent::at(Offset::ZERO, 2 << 20)).is_some(),
        "up to the last address"
    );
}

#[test]
fn a_freed_block_is_reusable_once_all_its_streams_have_finished() {
    let Books { mut space, blocks, .. } = Books::drawn("U2 U2");
    let first = space.timeline().now(THEIRS);
    space.use_until_now(blocks[0], THEIRS);
    space.use_until_freed(blocks[1], THEIRS);
    assert!(space.timeline().has_users(THEIRS) && !space.arena(LARGE).has_pins());
    assert_eq!(space.close_epoch(THEIRS), first);
    assert!(blocks.iter().all(|&block| space.free(block).awaiting));
    let mut reusable_after = |mark| {
        space.finish(mark);
        let freed: Vec<_> = space.take_reusable().iter().map(|it| it.extent).collect();
        (freed, space.timeline().outstanding(THEIRS))
    };
    let (freed, second) = reusable_after(first);
    assert_eq!(freed, [units(0, 2)]);
    assert_eq!(reusable_after(second.unwrap()), (vec![units(2, 2)], None));
    assert!(space.timeline().now(THEIRS) > second.unwrap());
    assert!(space.take(LARGE, OURS, CHUNK, BlockFlags::empty()).is_some());
}
