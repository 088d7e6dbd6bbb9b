//! The planner with many pools and many blocks. The benchmarks time it; these tests count.

use std::cell::Cell;

use vmheap_planner::{BlockFlags, Cost, Extent, Offset, PoolId, Request, Route, Step};

use crate::books::{Books, CHUNK, Kind, LARGE, OURS, THEIRS, plan, request, rules, units};

#[test]
fn chunks_are_taken_from_many_pools_in_a_few_rounds_and_from_no_more_than_needed() {
    const POOLS: u32 = 100;
    let mut books = Books::empty(rules(u64::from(POOLS) * CHUNK));
    books.space.add_stream();
    for pool in (1..=POOLS).map(PoolId) {
        books.space.add_pool();
        books.serve(Request { arena: pool.large(), ..request(CHUNK) }, &mut Cost::default()).unwrap();
    }
    let (rounds, mut cost) = (Cell::new(0), Cost::default());
    let next = |books: &Books| {
        rounds.set(rounds.get() + 1);
        books.planner().route(request(80 * CHUNK))
    };
    assert_eq!(books.follow(80 * CHUNK, &mut cost, next), Some(LARGE));
    assert!(cost.released == 80 && rounds.get() <= 5, "{cost:?} in {rounds:?}");
}

#[test]
fn among_many_blocks_the_small_spans_of_two_streams_are_still_joined_before_a_request_fails() {
    let mut books = Books::crowded(&[(Kind::Free, CHUNK / 2), (Kind::Fixed, CHUNK / 2)]);
    books.space.set_shared(true);
    books.space.apply(LARGE, THEIRS, &Step::Claim(Extent::at(Offset::ZERO, CHUNK / 4)));
    assert_eq!(books.make_room(CHUNK / 2), Some(Cost::default()));
}

#[test]
fn among_many_blocks_one_that_awaits_another_stream_is_waited_for_on_the_device() {
    let mut books = Books::crowded(&[(Kind::Free, CHUNK)]);
    let block = books.space.take(LARGE, OURS, CHUNK, BlockFlags::empty()).unwrap();
    books.space.use_until_freed(block, THEIRS);
    books.space.free(block);
    // Taking this pool's chunk instead would cost four driver calls.
    let other = books.add_pool();
    books.add_free_chunks(other.large(), 1);
    assert_eq!(books.make_room(CHUNK), Some(Cost { stream_waits: 1, ..Cost::default() }));
}

#[test]
fn among_many_streams_a_span_is_taken_over_only_once_its_work_has_finished() {
    let mut books = Books::drawn("U4 F8");
    for _ in 0..100 {
        books.space.add_stream();
    }
    let work = books.use_elsewhere(4, 8);
    let claim = Step::Claim(units(4, 4));
    assert_eq!(books.planner().route(request(512)), Route::Room(plan(&[Step::Wait(work), claim])));
    books.space.finish(work);
    assert_eq!(books.planner().route(request(512)), Route::Room(plan(&[claim])));
}
