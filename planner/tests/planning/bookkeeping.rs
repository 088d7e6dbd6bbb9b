//! What the books note, and what they forbid, for the heap that relies on them.

use vmheap_planner::Step::{Create, Map, Vacate};
use vmheap_planner::{
    BlockFlags, ChunkId, Cost, Permissions, PoolId, Request, Route, Rules, Slot, State, Sweep, Totals,
    plan_sleep, plan_wake,
};

use crate::books::{Books, CHUNK, LARGE, OURS, SMALL, THEIRS, UNIT, plan, request, rules, slots};

#[test]
fn a_block_remembers_its_padding_pins_and_ordered_streams() {
    let mut books = Books::drawn("F4");
    let space = &mut books.space;
    let block = space.take(LARGE, OURS, 1000, BlockFlags::empty()).unwrap();
    assert!(matches!(space.block(block).state, State::Live { padding: 24, .. }));
    space.set_pinned(block, true);
    space.set_ordered(block, THEIRS, 7);
    assert!(space.arena(LARGE).has_pins());
    assert_eq!(space.refs(block).unwrap().uses[0].ordered_as, Some(7));
    assert_eq!(space.free(block).requested, 1000);
    space.set_pinned(block, false);
    assert_eq!(space.take_reusable()[0].requested, 1000);
}

#[test]
fn the_newest_spare_chunk_is_mapped_first() {
    let mut space = Books::drawn("F8").space;
    space.apply_all(&plan(&[Create, Create]));
    assert_eq!(space.arena(LARGE).spare_chunks(), [ChunkId(2), ChunkId(3)]);
    space.apply_all(&plan(&[Map { slot: Slot(2), source: None }]));
    assert_eq!(space.arena(LARGE).backing(Slot(2)).chunk(), Some(ChunkId(3)));
}

#[test]
fn with_room_and_several_streams_a_large_older_span_stays_apart() {
    for (older, has_room, is_shared, spans) in
        [(256, true, true, 2), (255, true, true, 1), (256, false, true, 1), (256, true, false, 1)]
    {
        let mut books = Books::drawn(&format!("U{older} U{}", 260 - older));
        books.add_capacity(if has_room { CHUNK } else { CHUNK - 512 });
        books.space.set_shared(is_shared);
        books.space.free(books.blocks[0]);
        books.space.close_epoch(OURS);
        books.space.free(books.blocks[1]);
        books.space.set_shared(is_shared);
        assert_eq!(books.space.is_shared(), is_shared);
        assert_eq!(books.free_spans().len(), spans);
        books.space.set_shared(false);
        assert_eq!(books.free_spans().len(), 1);
    }
}

#[test]
fn nothing_is_given_back_in_a_capture_or_by_a_sleeping_pool() {
    let mut awake = Books::drawn("F8");
    awake.space.apply_all(&plan(&[Create, Vacate(slots(1, 1))]));
    awake.space.add_pool();
    awake.space.add_range(PoolId(1).large(), 8);
    let (capturing, mut asleep) = (awake.with(Permissions::CAPTURE), awake.clone());
    asleep.space.set_asleep(LARGE, true);
    for (books, gives) in [(&awake, true), (&capturing, false), (&asleep, false)] {
        let planner = books.planner();
        let plans = [planner.plan_sweep(LARGE, OURS, Sweep::All), planner.plan_release_spare(LARGE, OURS)];
        assert_eq!(plans.map(|it| it.is_some()), [gives; 2]);
        assert_eq!(planner.route_release(&[LARGE], OURS, CHUNK) != Route::Exhausted, gives);
        assert_eq!(planner.available(PoolId(1), OURS), if gives { 2 * CHUNK } else { 0 });
    }
    assert_eq!(asleep.planner().upper_bound(PoolId(1)), 0);
}

#[test]
fn sleep_and_wake_each_follow_any_prefix_of_the_other() {
    for (slept, woken) in (0..=6).flat_map(|slept| (0..=6).map(move |woken| (slept, woken))) {
        let (mut books, mut cost) = (Books::drawn("U5 F3 G4 U4"), Cost::default());
        books.space.set_asleep(LARGE, true);
        let stages = [(true, slept), (false, woken), (true, 6), (false, 6)];
        for (nth, (sleeps, steps)) in stages.into_iter().enumerate() {
            if let Some(mut plan) = if sleeps { plan_sleep } else { plan_wake }(&books.space, LARGE, OURS) {
                plan.steps.truncate(steps);
                books.carry_out(&plan, 0, &mut cost);
            }
            let arena = books.space.arena(LARGE);
            assert_eq!(arena.absent_bytes(), (cost.released - cost.created) * CHUNK);
            assert_eq!(books.space.reserved(), 3 * CHUNK - arena.absent_bytes());
            let mapped = slots(0, 4).iter().filter(|&slot| arena.is_mapped(slot)).count() as u64;
            assert_eq!(mapped, 3 + cost.mapped - cost.unmapped);
            assert!(nth != 2 || books.space.reserved() == 0);
        }
        books.space.set_asleep(LARGE, false);
        assert_eq!((books.space.reserved(), books.space.resident()), (3 * CHUNK, 9 * UNIT));
    }
}

#[test]
fn totals_count_the_arenas_that_are_awake() {
    let mut books = Books::drawn("F1 U1 F9 U1 G4 U2 F2");
    books.space.set_pinned(books.blocks[2], true);
    books.space.free(books.blocks[2]);
    let expected = Totals {
        reserved: 4 * CHUNK,
        stranded_bytes: 8 * UNIT,
        free_spans: 3,
        mapped_runs: 2,
        awaiting_bytes: 2 * UNIT,
        awaiting_blocks: 1,
    };
    assert_eq!([false, true].map(|small| books.space.totals(small)), [expected, Totals::default()]);
    books.space.add_pool();
    books.space.add_range(PoolId(1).large(), 1);
    assert_eq!(books.space.totals(false), expected);
    books.space.set_asleep(LARGE, true);
    assert_eq!(books.space.totals(false), Totals::default());
}

#[test]
fn a_chunk_on_its_way_out_is_waited_for_and_used_again() {
    let mut books = Books::drawn("U4 U4");
    books.space.free(books.blocks[0]);
    books.space.apply_all(&plan(&[Vacate(slots(0, 1))]));
    assert_eq!(books.planner().available(PoolId::DEFAULT, OURS), CHUNK);
    assert_eq!(books.make_room(CHUNK).map(|cost| (cost.host_waits, cost.created)), Some((1, 0)));
}

#[test]
fn a_small_arenas_free_chunk_is_given_up_so_that_copying_can_succeed() {
    let mut books = Books::drawn("M2 F2 M2 F2");
    books.add_capacity(CHUNK);
    books.space.add_range(SMALL, 8);
    books.serve(Request { arena: SMALL, ..request(512) }, &mut Cost::default()).unwrap();
    let cost = books.make_room(8 * UNIT).unwrap();
    assert_eq!((cost.released, cost.created, cost.moved_blocks), (1, 1, 1));
}

#[test]
fn a_stream_has_users_only_while_it_has_blocks() {
    let mut books = Books::drawn("M2 F2 M2 F2");
    let has_users = |books: &Books| [OURS, THEIRS].map(|stream| books.space.timeline().has_users(stream));
    assert_eq!(books.space.take(LARGE, THEIRS, UNIT, BlockFlags::empty()), None);
    assert_eq!(has_users(&books), [true, false]);
    // A block that is copied passes to the stream that copies it.
    books.space.set_shared(true);
    books.serve(Request { stream: THEIRS, ..request(CHUNK) }, &mut Cost::default()).unwrap();
    assert_eq!(has_users(&books), [true, true]);
    for &block in &books.blocks {
        books.space.free(block);
    }
    assert_eq!(has_users(&books), [false, false]);
}

#[test]
fn stranded_bytes_are_counted_with_a_chunk_size_that_is_no_power_of_two() {
    let mut books = Books::empty(Rules { large_chunk: 3 * UNIT, ..rules(0) });
    books.space.add_stream();
    books.add_free_chunks(LARGE, 4);
    let stranded = [1, 2, 4].map(|count| {
        books.space.take(LARGE, OURS, count * UNIT, BlockFlags::empty()).unwrap();
        books.space.totals(false).stranded_bytes / UNIT
    });
    assert_eq!(stranded, [2, 0, 2]);
}
