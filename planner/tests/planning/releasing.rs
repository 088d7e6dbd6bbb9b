//! Giving chunks back, for a trim or so that another arena can grow.

use vmheap_planner::Step::Release;
use vmheap_planner::{Bytes, Cost, Permissions, PoolId, Route};

use crate::books::{Books, CHUNK, LARGE, OURS, THEIRS, parse, plan, request};

/// Gives back `bytes` from the large arena, or as many as it can.
fn release(books: &mut Books, bytes: Bytes) -> Cost {
    let (goal, mut cost) = (books.space.reserved().saturating_sub(bytes), Cost::default());
    books.follow(0, &mut cost, |books| {
        books.planner().route_release(&[LARGE], OURS, books.space.reserved().saturating_sub(goal))
    });
    cost
}

#[test]
fn no_more_is_released_than_was_asked_for_and_the_smallest_run_goes_first() {
    let mut books = Books::drawn("F12 U4 F8 U4");
    assert_eq!(release(&mut books, 3 * CHUNK).released, 3);
    assert_eq!(books.space.arena(LARGE).largest_free(OURS), 2 * CHUNK);
}

#[test]
fn a_release_stops_at_the_first_arena_that_has_enough() {
    let mut books = Books::drawn("U4");
    let arenas = [LARGE, books.add_pool().large()];
    for arena in arenas {
        books.add_spare_chunk(arena);
    }
    assert_eq!(books.planner().route_release(&arenas, OURS, CHUNK), Route::Prepare(plan(&[Release])));
}

#[test]
fn the_host_does_not_wait_if_nothing_is_to_be_released() {
    let mut books = Books::drawn("U4");
    books.space.free(books.blocks[0]);
    assert_eq!(books.planner().route_release(&[LARGE], OURS, 0), Route::Exhausted);
    books.add_spare_chunk(LARGE);
    books.space.set_asleep(LARGE, true);
    assert_eq!(books.planner().route_release(&[LARGE], OURS, Bytes::MAX), Route::Exhausted);
}

#[test]
fn a_stream_that_may_not_share_releases_only_its_own_busy_chunks() {
    let mut books = Books::drawn("U4 U4 F8");
    books.space.free(books.blocks[0]);
    books.use_elsewhere(8, 8);
    assert_eq!(release(&mut books.clone(), Bytes::MAX).released, 3);
    books.permissions.share = false;
    assert_eq!(release(&mut books, Bytes::MAX).released, 1);
    assert_eq!(books.space.arena(LARGE).largest_free(THEIRS), 2 * CHUNK);
}

#[test]
fn another_pool_gives_up_only_the_chunks_that_a_request_lacks() {
    let mut books = Books::drawn("U4 F4");
    let other = books.add_pool();
    books.add_free_chunks(other.large(), 4);
    assert_eq!(books.make_room(2 * CHUNK).map(|cost| (cost.released, cost.created)), Some((1, 1)));
}

#[test]
fn another_pools_spare_chunk_is_had_without_permission_to_wait() {
    let mut books = Books::drawn("U4").with(Permissions { wait: false, ..Permissions::ALL });
    let other = books.add_pool();
    books.add_spare_chunk(other.large());
    assert_eq!(books.make_room(CHUNK).map(|cost| cost.released), Some(1));
}

#[test]
fn enough_small_chunks_are_given_up_for_a_whole_large_one_however_little_is_asked_for() {
    let mut books = Books::drawn("U4");
    for _ in 0..10 {
        let pool = books.add_pool();
        books.add_free_chunks(pool.small(), 1);
    }
    assert_eq!(books.make_room(512).map(|cost| (cost.released, cost.created)), Some((8, 1)));
}

#[test]
fn with_remapping_switched_off_each_pool_keeps_its_chunks() {
    let mut books = Books::with_rules(&parse("U4"), |rules| rules.remap = false);
    let other = books.add_pool();
    books.add_free_chunks(other.large(), 1);
    assert_eq!(books.planner().route(request(CHUNK)), Route::Exhausted);
    assert_eq!(books.planner().available(PoolId::DEFAULT, OURS), 0);
}
