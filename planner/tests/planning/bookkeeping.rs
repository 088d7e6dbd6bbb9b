//! What the books note, and what they forbid, for the heap that relies on them.

use vmheap_planner::Step::{Create, Map, Settle, Vacate};
use vmheap_planner::{ArenaId, BlockFlags, ChunkId, Cost, Policy, PoolId, Request, Route, Slot, State};

use crate::books::{Books, CHUNK, LARGE, OURS, THEIRS, UNIT, make_room, parse, plan, request, slots};

#[test]
fn a_block_remembers_its_padding_pins_and_ordered_streams() {
    let mut space = Books::drawn("F4").space;
    let block = space.take(LARGE, OURS, 1000, BlockFlags::empty()).unwrap();
    assert!(matches!(space.block(block).state, State::Live { padding: 24, .. }) && !space.may_copy_in(LARGE));
    space.set_pinned(block, true);
    space.set_ordered(block, THEIRS, 7);
    assert!(space.arena(LARGE).has_pins());
    assert_eq!(space.ties(block).unwrap().uses[0].ordered_as, Some(7));
}

#[test]
fn a_step_names_its_twins_chunk_or_the_newest_spare() {
    let mut space = Books::drawn("F8").space;
    space.rehearse(&plan(&[Create, Create]));
    let sources = [Some(Slot(1)), None].map(|twin| space.arena(LARGE).source_chunk(twin));
    assert_eq!(sources, [Some(ChunkId(1)), Some(ChunkId(3))]);
}

#[test]
fn with_room_and_several_streams_an_older_chunk_stays_apart() {
    for (older, has_room, is_shared, spans) in
        [(4, true, true, 2), (3, true, true, 1), (4, false, true, 1), (4, true, false, 1)]
    {
        let Books { mut space, blocks } = Books::drawn(&format!("U{older} U{}", 8 - older));
        space.rules.capacity += if has_room { CHUNK } else { CHUNK - 512 };
        if is_shared {
            space.share();
        }
        space.free(blocks[0]);
        space.timeline.close(OURS);
        space.free(blocks[1]);
        assert_eq!(space.is_shared(), is_shared);
        assert_eq!(Books { space, blocks }.free_spans().len(), spans);
    }
}

#[test]
fn nothing_is_given_back_in_a_capture_or_by_a_sleeping_pool() {
    let mut awake = Books::drawn("F8").space;
    awake.rehearse(&plan(&[Create, Vacate(slots(1, 1))]));
    awake.add_pool();
    awake.open_arena(PoolId(1).large(), 8);
    let (mut capturing, mut asleep) = (awake.clone(), awake.clone());
    capturing.capturing = true;
    asleep.set_asleep(LARGE, true);
    asleep.rules.capacity = 0;
    for (space, gives) in [(&awake, true), (&capturing, false), (&asleep, false)] {
        let plans = [space.plan_sweep(LARGE, OURS, true), space.plan_release(LARGE, OURS)];
        assert_eq!(plans.map(|it| it.is_some()), [gives; 2]);
        assert_eq!(space.route_shed(&[LARGE], OURS, CHUNK, true) != Route::Exhausted, gives);
        assert_eq!(space.available(PoolId(1), OURS, u64::MAX, false), if gives { 2 * CHUNK } else { 0 });
    }
    assert_eq!(asleep.upper_bound(PoolId(1)), 0);
}

#[test]
fn a_chunk_on_its_way_out_is_waited_for_and_used_again() {
    let Books { mut space, blocks } = Books::drawn("U4 U4");
    space.free(blocks[0]);
    space.rehearse(&plan(&[Vacate(slots(0, 1))]));
    assert_eq!(space.available(PoolId::DEFAULT, OURS, u64::MAX, false), CHUNK);
    let mut cost = Cost::default();
    assert_eq!(make_room(&mut space, request(CHUNK), &mut cost), Some(LARGE));
    assert_eq!((cost.host_waits, cost.created), (1, 0));
}

#[test]
fn a_small_arenas_free_chunk_is_given_up_so_that_copying_can_succeed() {
    let mut space = Books::drawn("M2 F2 M2 F2").space;
    let small = ArenaId(0);
    space.rules.capacity += CHUNK;
    space.open_arena(small, 8);
    make_room(&mut space, Request { arena: small, ..request(512) }, &mut Cost::default()).unwrap();
    let mut cost = Cost::default();
    assert_eq!(make_room(&mut space, request(8 * UNIT), &mut cost), Some(LARGE));
    assert_eq!((cost.released, cost.created, cost.moved_blocks), (1, 1, 1));
}

/// Whether a miss grows the heap, after `maps` remaps, `revivals` returns to an old address, and `allocations`.
fn grows_after(maps: u32, revivals: u32, allocations: u32) -> bool {
    // One chunk is free, so growing by all that is asked takes a chunk of slack: 0.49%.
    let mut space = Books::with_policy(&parse("U400 F4 U400"), Policy::new(0.003)).space;
    space.rules.capacity *= 2;
    let remap = [Map { slot: Slot(0), twin: Some(Slot(0)) }, Settle(slots(0, 1))];
    (0..maps).for_each(|_| space.charge(&plan(&remap)));
    space.charge(&plan(&[Map { slot: Slot(0), twin: None }, Settle(slots(0, revivals + 1))]));
    (0..allocations).for_each(|_| space.count_allocation(512));
    let mut cost = Cost::default();
    make_room(&mut space, request(4 * CHUNK), &mut cost).unwrap();
    cost.created == 4
}

#[test]
fn remapping_buys_slack_and_allocations_forgive_it() {
    let cases = [(4095, 9, 0), (4095, 10, 0), (4096, 0, 0), (4096, 0, 1)];
    assert_eq!(
        cases.map(|(maps, revivals, allocations)| grows_after(maps, revivals, allocations)),
        [false, true, true, false]
    );
}
