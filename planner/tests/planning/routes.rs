//! Which way a miss is served when there are several, and that it is served when there is only one.

use vmheap_planner::Step::{Claim, Create, Map, Settle};
use vmheap_planner::{BlockFlags, Cost, Offset, Permissions, Route, Slot};

use crate::books::{Books, CHUNK, LARGE, OURS, THEIRS, UNIT, parse, plan, request, rules, slots, units};

const NO_WAITING: Permissions = Permissions { wait: false, ..Permissions::ALL };
const NO_UNMAPPING: Permissions = Permissions { unmap: false, ..Permissions::ALL };
const NO_SHARING: Permissions = Permissions { share: false, ..Permissions::ALL };

/// Makes some free units the other stream's, with no work on them.
fn give_away(books: &mut Books, start: u64, count: u64) {
    books.space.set_shared(true);
    books.space.apply(LARGE, THEIRS, &Claim(units(start, count)));
}

#[test]
fn a_full_device_waits_for_another_stream_rather_than_remap() {
    let mut books = Books::drawn("F4 U4 F4 U4 F8 U4");
    books.use_elsewhere(16, 8);
    assert_eq!(books.make_room(2 * CHUNK), Some(Cost { stream_waits: 1, ..Cost::default() }));
}

#[test]
fn a_spare_chunk_is_mapped_rather_than_wait_for_another_stream() {
    let mut books = Books::drawn("F4 U4");
    books.use_elsewhere(0, 4);
    books.add_spare_chunk(LARGE);
    assert_eq!(books.make_room(CHUNK).map(|cost| (cost.mapped, cost.stream_waits)), Some((1, 0)));
}

#[test]
fn on_a_full_device_a_stream_takes_no_more_of_anothers_memory_than_it_needs() {
    let mut books = Books::drawn("F32 U4");
    give_away(&mut books, 0, 32);
    books.make_room(CHUNK).unwrap();
    assert_eq!(books.space.arena(LARGE).largest_free(THEIRS), 7 * CHUNK);
}

#[test]
fn another_streams_small_idle_span_is_taken_rather_than_grow() {
    let mut books = Books::drawn("F2 U2");
    books.add_capacity(CHUNK);
    give_away(&mut books, 0, 2);
    assert_eq!(books.make_room(UNIT), Some(Cost::default()));
}

#[test]
fn small_idle_spans_of_two_streams_are_joined_before_another_pool_is_disturbed() {
    let mut books = Books::drawn("F2 U2");
    let other = books.add_pool();
    books.add_free_chunks(other.large(), 1);
    give_away(&mut books, 0, 1);
    // A stream that has stopped allocating keeps its spans.
    for is_shared in [true, false] {
        books.space.set_shared(is_shared);
        for permissions in [Permissions::ALL, NO_WAITING] {
            assert_eq!(books.with(permissions).make_room(2 * UNIT), Some(Cost::default()));
        }
    }
}

#[test]
fn a_stream_that_may_not_share_still_remaps_its_own_chunks() {
    let mut books = Books::drawn("F4 U4 F4 U4").with(NO_SHARING);
    assert_eq!(books.make_room(2 * CHUNK).map(|cost| cost.mapped), Some(2));
}

#[test]
fn among_many_streams_the_best_fit_is_taken_over_up_to_the_end_of_a_chunk() {
    let mut books = Books::drawn("F32 U4 F16 U4");
    books.add_capacity(CHUNK);
    let streams = [(); 20].map(|()| books.space.add_stream());
    give_away(&mut books, 0, 32);
    books.space.apply(LARGE, streams[19], &Claim(units(36, 16)));
    assert_eq!(books.planner().route(request(5 * UNIT)), Route::Room(plan(&[Claim(units(36, 8))])));
    assert_eq!(books.with(NO_SHARING).make_room(5 * UNIT), None);
}

#[test]
fn without_late_unmap_a_remap_needs_permission_both_to_wait_and_to_unmap() {
    let books = Books::with_rules(&parse("F4 U4 F4 U4"), |rules| rules.late_unmap = false);
    assert!(books.clone().make_room(2 * CHUNK).is_some());
    for permissions in [NO_WAITING, NO_UNMAPPING] {
        assert_eq!(books.with(permissions).planner().route(request(2 * CHUNK)), Route::Exhausted);
    }
}

#[test]
fn of_two_windows_with_as_many_mappings_the_one_that_moves_fewer_chunks_wins() {
    let mut books = Books::drawn("U4 G8 U4 F4 G4 U4 F4 U4");
    books.space.apply_all(&plan(&[Map { slot: Slot(1), source: Some(Slot(7)) }]));
    assert_eq!(books.make_room(2 * CHUNK).map(|cost| (cost.mapped, cost.settled_bytes)), Some((1, CHUNK)));
}

#[test]
fn a_window_that_needs_no_new_chunk_wins_although_it_takes_more_driver_calls() {
    let mut books = Books::drawn("U4 F4 G4 U5 F3 G4 U4");
    books.add_capacity(CHUNK);
    books.space.apply_all(&plan(&[Map { slot: Slot(5), source: Some(Slot(0)) }]));
    assert_eq!(books.make_room(7 * UNIT).map(|cost| (cost.created, cost.unmapped)), Some((0, 1)));
}

/// An arena of three slots that can get no more. Two have a chunk with a block of `size` units at its start. The last
/// is stale and still in use, and the capacity allows a chunk for it.
fn short_of_addresses(size: u64, flags: BlockFlags) -> Books {
    let mut books = Books::empty(rules(3 * CHUNK)).with(Permissions { extend: false, ..Permissions::ALL });
    books.space.add_stream();
    books.space.add_range(LARGE, 3);
    for slot in [1, 2] {
        books.space.apply_all(&plan(&[
            Create,
            Map { slot: Slot(slot), source: None },
            Settle(slots(slot, 1)),
        ]));
    }
    let block = books.space.take(LARGE, OURS, 2 * CHUNK, BlockFlags::empty()).unwrap();
    books.space.free(block);
    books.remap(2, 0);
    for start in [0, CHUNK] {
        books.space.take_at(LARGE, OURS, Offset(start), size * UNIT, flags);
    }
    books
}

#[test]
fn the_host_waits_for_a_stale_slot_if_there_is_no_other_address() {
    let mut books = short_of_addresses(4, BlockFlags::empty());
    assert_eq!(books.with(Permissions { wait: false, ..books.permissions }).make_room(CHUNK), None);
    assert_eq!(books.make_room(CHUNK).map(|cost| (cost.host_waits, cost.unmapped)), Some((1, 1)));
}

#[test]
fn the_host_waits_for_a_stale_slot_that_is_in_the_way_of_a_copy() {
    let mut books = short_of_addresses(2, BlockFlags::MOVABLE);
    assert_eq!(books.make_room(2 * CHUNK).map(|cost| (cost.host_waits, cost.moved_blocks)), Some((1, 1)));
}

#[test]
fn the_host_does_not_wait_for_a_request_that_would_fail_anyway() {
    let mut books = short_of_addresses(2, BlockFlags::MOVABLE);
    assert_eq!(books.planner().route(request(2 * CHUNK + 512)), Route::Exhausted);
    // The same, if the last chunk that the capacity allows exists already.
    books.space.apply(LARGE, OURS, &Create);
    assert_eq!(books.planner().route(request(2 * CHUNK + 512)), Route::Exhausted);
}
