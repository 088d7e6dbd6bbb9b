//! An arena with several ranges of addresses.

use vmheap_planner::Step::{Map, Settle, Vacate};
use vmheap_planner::check::{Fault, check};
use vmheap_planner::{BlockFlags, Bytes, Cost, Permissions, PoolId, Route, Slot, Sweep};

use crate::books::{Books, CHUNK, LARGE, OURS, UNIT, plan, request, rules, slots};

fn without_addresses(capacity: Bytes) -> Books {
    let mut books = Books::empty(rules(capacity));
    books.space.add_stream();
    books
}

#[test]
fn a_range_is_asked_for_only_if_it_would_let_the_request_succeed() {
    let books = without_addresses(4 * CHUNK);
    assert_eq!(books.planner().route(request(2 * CHUNK + 512)), Route::Extend { arena: LARGE, slots: 3 });
    assert_eq!(books.planner().route(request(4 * CHUNK + 512)), Route::Exhausted);
    assert_eq!(books.planner().available(PoolId::DEFAULT, OURS), 4 * CHUNK);
    let refused = books.with(Permissions { extend: false, ..Permissions::ALL });
    assert_eq!(refused.planner().route(request(512)), Route::Exhausted);
    assert_eq!(refused.planner().available(PoolId::DEFAULT, OURS), 0);
}

#[test]
fn a_request_may_take_every_address_that_an_arena_can_have_but_no_more() {
    let books = without_addresses(Bytes::MAX);
    let all = books.space.arena(LARGE).unreserved();
    let size = all.extent(CHUNK).size();
    assert_eq!(books.planner().route(request(size)), Route::Extend { arena: LARGE, slots: all.count() });
    assert_eq!(books.planner().route(request(size + 512)), Route::Exhausted);
}

#[test]
fn nothing_reaches_from_one_range_into_the_next() {
    let mut books = without_addresses(2 * CHUNK);
    let blocks = [(); 2].map(|()| {
        books.make_room(CHUNK).unwrap();
        books.space.take(LARGE, OURS, CHUNK, BlockFlags::empty()).unwrap()
    });
    for block in blocks {
        books.space.free(block);
    }
    let arena = books.space.arena(LARGE);
    assert_eq!((arena.ranges(), arena.largest_free(OURS)), (&[slots(0, 1), slots(2, 1)][..], CHUNK));
    assert_eq!([0, 1, 2, 3].map(|slot| arena.has_address(Slot(slot))), [true, false, true, false]);
    assert_eq!((arena.slot_count(), arena.unreserved().start), (2, Slot(4)));
    let between = plan(&[Map { slot: Slot(1), source: Some(Slot(0)) }]);
    assert_eq!(check(&books.space, Permissions::ALL, &between, 0).unwrap_err().fault, Fault::SlotUnavailable);
    assert_eq!(books.make_room(2 * CHUNK).map(|cost| (cost.created, cost.mapped)), Some((0, 2)));
}

#[test]
fn an_empty_range_goes_back_and_its_slots_are_used_again() {
    let mut books = Books::drawn("F4");
    let second = books.space.add_range(LARGE, 1);
    let away = [Map { slot: second.start, source: Some(Slot(0)) }, Vacate(slots(0, 1)), Settle(second)];
    books.carry_out(&plan(&away), 0, &mut Cost::default());
    assert_eq!(books.space.arena(LARGE).empty_ranges().count(), 0, "a stale slot is still mapped");
    let sweep = books.planner().plan_sweep(LARGE, OURS, Sweep::All).unwrap();
    books.carry_out(&sweep, 0, &mut Cost::default());
    assert_eq!(Vec::from_iter(books.space.arena(LARGE).empty_ranges()), [slots(0, 8)]);
    books.space.remove_range(LARGE, slots(0, 8));
    assert_eq!([9, 8].map(|count| books.space.add_range(LARGE, count)), [slots(11, 9), slots(0, 8)]);
    books.space.validate().unwrap();
}

#[test]
fn islands_are_joined_in_a_new_range_if_there_is_no_room_between_them() {
    let mut books = without_addresses(6 * CHUNK);
    for _ in 0..3 {
        books.make_room(6 * UNIT).unwrap();
        books.space.take(LARGE, OURS, 6 * UNIT, BlockFlags::MOVABLE).unwrap();
    }
    assert_eq!(books.with(Permissions { extend: false, ..Permissions::ALL }).make_room(6 * UNIT), None);
    assert_eq!(books.planner().route(request(6 * UNIT)), Route::Extend { arena: LARGE, slots: 6 });
    assert!(books.make_room(6 * UNIT).is_some_and(|cost| cost.copies > 0));
}
