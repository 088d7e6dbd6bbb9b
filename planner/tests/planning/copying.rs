//! Each copying strategy where it is the best, and promise 3 on layouts that are hard for all of them.

use proptest::prelude::*;
use vmheap_planner::{Bytes, Cost, Permissions, PoolId, Prices, Route, Step};

use crate::books::{Books, CHUNK, Kind, LARGE, OURS, THEIRS, UNIT, parse, request, trials};

/// Units copied, copies, and chunks mapped.
fn work(mut books: Books, units: u64) -> Option<(u64, u64, u64)> {
    books.make_room(units * UNIT).map(|cost| (cost.copied_bytes / UNIT, cost.copies, cost.mapped))
}

/// Asserts that a span of `units` is made in no more modelled time than some [`work`] takes. The work is that of the
/// best plan known, so a planner that finds a better one still passes.
#[track_caller]
fn costs_at_most(mut books: Books, units: u64, (copied, copies, mapped): (u64, u64, u64)) {
    let bound = Cost { copied_bytes: copied * UNIT, copies, mapped, ..Cost::default() };
    let cost = books.make_room(units * UNIT).expect("there is a plan");
    let moving = Cost { created: 0, unmapped: 0, ..cost };
    assert!(Prices::default().micros(&moving) <= Prices::default().micros(&bound), "{cost:?}");
}

/// The capacity allows one more chunk.
fn nearly_full(layout: &str) -> Books {
    Books::with_rules(&parse(layout), |rules| rules.capacity += CHUNK)
}

fn without_remapping(books: Books) -> Books {
    books.with(Permissions { remap: false, ..Permissions::ALL })
}

#[test]
fn remapping_comes_before_a_cheaper_copy() {
    assert_eq!(work(Books::drawn("F4 M1 F7"), 8), Some((0, 0, 1)));
}

#[test]
fn a_window_is_cleared_of_its_cheapest_blocks() {
    assert_eq!(work(Books::drawn("F2 M2 F2 U1 F2 M1 F2 U1 F2 U1"), 5), Some((1, 1, 0)));
}

#[test]
fn a_block_that_fits_no_hole_slides_in_pieces() {
    assert_eq!(work(Books::drawn("U1 F2 M9 F2 U1 F1 M3 F2 U3"), 3), Some((3, 3, 0)));
    assert_eq!(work(Books::drawn("U1 F2 M5 F2 U2"), 4), Some((5, 3, 0)));
}

#[test]
fn a_block_that_fits_elsewhere_leaves_a_slide() {
    assert_eq!(work(Books::drawn("F1 U1 F2 M3 M1 F1 U3"), 4), Some((4, 3, 0)));
}

#[test]
fn a_slide_towards_a_gap_is_finished_by_mapping() {
    assert_eq!(work(Books::drawn("F4 U1 F2 M8 F1"), 7), Some((8, 4, 1)));
}

#[test]
fn chunks_are_emptied_into_the_holes_beside_fixed_blocks() {
    assert_eq!(work(Books::drawn("M1 F3 U1 F2 U1 M2 F2 U1 F2 U1 M1 F3 U4"), 8), Some((2, 2, 2)));
}

#[test]
fn several_runs_slide_for_a_chunk_each() {
    let books = Books::drawn("F2 M4 F2 U4 F2 M4 F2 U4 F3 M7 F2 U4");
    assert_eq!(work(books, 8), Some((8, 4, 2)));
}

#[test]
fn islands_that_hold_no_whole_free_chunk_are_joined() {
    let islands = parse("M6 F2 G4 M6 F2 G4 M6 F2");
    assert!(work(Books::new(&islands), 6).is_some());
    let without_aliases = Books::with_rules(&islands, |rules| rules.late_unmap = false);
    assert_eq!(work(without_aliases, 6), None);
}

#[test]
fn clearing_a_window_moves_no_more_blocks_than_it_must() {
    costs_at_most(Books::drawn("F3 M1 M2 F2"), 4, (1, 1, 0));
    costs_at_most(Books::drawn("F2 M1 M1 M1 F3"), 5, (2, 2, 0));
    costs_at_most(Books::drawn("F2 M1 M2 M1 F2"), 4, (3, 2, 0));
    costs_at_most(Books::drawn("F1 M4 M2 F5 M2 F2"), 8, (6, 5, 0));
}

#[test]
fn a_window_does_not_extend_over_a_hole_that_one_of_its_blocks_has_moved_into() {
    assert!(work(Books::drawn("F1 M1 M3 F1 M8 F1 U1"), 3).is_some());
}

#[test]
fn a_slide_starts_and_stops_where_it_is_cheapest() {
    costs_at_most(Books::drawn("F3 M1 M5 F2 M6 M8 F3"), 5, (6, 3, 0));
    costs_at_most(Books::drawn("F8 M6 M16 M17 M12 F3 M2"), 11, (2, 1, 2));
    costs_at_most(without_remapping(nearly_full("F1 M1 F1 M1")), 5, (1, 1, 1));
}

#[test]
fn a_slide_goes_on_to_a_gap_if_that_saves_mappings() {
    costs_at_most(nearly_full("F1 M2 M1"), 5, (3, 3, 1));
    costs_at_most(nearly_full("F3 M4 F1 M12"), 7, (16, 5, 1));
    costs_at_most(nearly_full("F3 M4 M7 M6"), 7, (17, 7, 1));
    costs_at_most(nearly_full("M2 F2 M2 M2"), 6, (4, 2, 1));
}

#[test]
fn a_slide_counts_on_each_free_chunk_that_can_be_remapped_and_on_no_other() {
    costs_at_most(Books::drawn("F8 U1 F3 M1 F3"), 14, (1, 1, 2));
    costs_at_most(nearly_full("F6 M3 F1 M1 F2 M2 F1 U4"), 12, (3, 2, 3));
    costs_at_most(nearly_full("F2 U2 F1 M3 F1 M1 F8 M5 F3 M6 F1 U7"), 15, (12, 3, 4));
    costs_at_most(Books::drawn("F1 M2 M10 F2 M5 F1 U19"), 4, (17, 14, 0));
    costs_at_most(without_remapping(nearly_full("F5 M5 F1 U12 F3 M9 M14 F3")), 8, (23, 8, 1));
}

#[test]
fn blocks_slide_where_no_chunk_may_be_remapped() {
    costs_at_most(without_remapping(Books::drawn("F1 M2 M2 F3")), 4, (4, 4, 0));
    costs_at_most(without_remapping(nearly_full("M1 F1 M2")), 5, (2, 2, 1));
}

#[test]
fn the_chunks_that_are_cheapest_to_empty_go_first() {
    costs_at_most(Books::drawn("F6 M1 F3 U2 F3 M2 F3"), 12, (2, 1, 1));
    costs_at_most(nearly_full("M1 F3 G8 M2 F2"), 8, (1, 1, 1));
    costs_at_most(nearly_full("F3 U1 F1 M2 F1"), 8, (2, 1, 1));
    costs_at_most(nearly_full("M3 F2 M3 F3 U1 F3 M1 F2 U2 F7 M4 M1"), 13, (4, 2, 4));
}

#[test]
fn chunks_are_emptied_and_remapped_rather_than_slide_large_blocks() {
    costs_at_most(Books::drawn("F3 M100 F3 M100 F2 U4 M1 F3 U4 M1 F3 U5 F3 U4"), 8, (2, 2, 2));
}

#[test]
fn of_several_runs_the_cheapest_slide_and_each_no_further_than_needed() {
    costs_at_most(Books::drawn("F2 M7 F7 U3 F4 M5"), 12, (12, 6, 2));
    costs_at_most(Books::drawn("F3 M2 F3 G4 M4 F3 M8 F3 U9 M1 F5 M8 F6 M4 F1"), 16, (14, 4, 1));
    costs_at_most(nearly_full("F3 M7 F7 M8 F2 M8 F2 U1 U6 F3 M1 F3 M5 M2 F2"), 17, (15, 6, 3));
    let layout = parse("F2 M8 F2 M6 F2 G4 U6 M4 F2 M2 F2");
    costs_at_most(Books::with_rules(&layout, |rules| rules.late_unmap = false), 8, (10, 5, 1));
}

#[test]
fn a_join_takes_the_chunks_that_strand_the_most_for_their_contents_and_no_more() {
    costs_at_most(nearly_full("F1 M3 M4"), 5, (3, 3, 2));
    costs_at_most(Books::drawn("F1 M6 F3 M2"), 4, (8, 3, 3));
    costs_at_most(Books::drawn("F1 M7 F3 M7 F2"), 6, (14, 5, 5));
    costs_at_most(Books::drawn("F3 M9 G8 M7 F3 M6"), 5, (15, 5, 5));
    costs_at_most(nearly_full("F5 M2 F2 M4 U2 F1"), 10, (2, 2, 3));
}

/// Only the two starting points with the lowest estimates are tried there, so the estimates have to be right.
#[test]
fn among_many_blocks_the_cheapest_place_to_copy_is_still_found() {
    let crowded = |layout| Books::crowded(&parse(layout));
    costs_at_most(crowded("F2 M4 F2 M2 F2 M4 F1 U3"), 5, (2, 1, 0));
    costs_at_most(crowded("F3 M2 F2 M6 F6 U1 F2 U6"), 13, (8, 2, 0));
    costs_at_most(crowded("F7 M4 F3 M1 F1 M4 F1 M3"), 12, (9, 3, 0));
    costs_at_most(crowded("F3 M7 F1 M4 F6 M7 F2 M8 F2"), 9, (11, 4, 0));
    costs_at_most(crowded("F1 M9 F1 M12 F2 M15 F4 M16 F3 M1"), 6, (16, 4, 0));
    costs_at_most(crowded("F1 M6 F3 M11 F3 G4 M10 F3 M18 F1 G8 M6 F3 M10 F3 M10"), 6, (10, 4, 0));

    let mut with_whole_chunks = crowded("F8 M4 F3 M4 F2 M1 F5 M4 F7 M3 F1 M3 F3");
    with_whole_chunks.add_capacity(CHUNK);
    costs_at_most(with_whole_chunks, 30, (15, 6, 8));
}

#[test]
fn a_block_moves_into_the_spans_of_two_streams_if_it_may_wait_for_them() {
    let mut books = Books::drawn("F2 U2 M2 F2 U4");
    books.use_elsewhere(1, 1);
    assert_eq!(books.with(Permissions { wait: false, ..Permissions::ALL }).make_room(CHUNK), None);
    assert_eq!(books.make_room(CHUNK).map(|cost| (cost.copies, cost.stream_waits)), Some((1, 1)));
}

#[test]
fn a_copy_does_not_wait_for_the_users_of_a_neighbouring_block() {
    let mut books = Books::drawn("F2 U2 M2 F2 U4");
    books.space.use_until_now(books.blocks[0], THEIRS);
    assert_eq!(books.make_room(CHUNK).map(|cost| (cost.copies, cost.stream_waits)), Some((1, 0)));
}

#[test]
fn chunks_are_created_before_anything_moves_since_the_driver_may_refuse() {
    let mut books = Books::drawn("M1 F3 U1 F3 U4");
    books.add_capacity(CHUNK);
    let Route::Room(plan) = books.planner().route(request(2 * CHUNK)) else { panic!("it takes one plan") };
    assert_eq!((plan.steps[0], plan.cost(CHUNK).copies), (Step::Create, 1));
}

#[test]
fn a_small_hole_before_a_huge_block_is_left_alone() {
    let huge = 512 * CHUNK;
    let (free, movable) = (|size| (Kind::Free, size), |size| (Kind::Movable, size));
    let mut books = Books::new(&[free(512), movable(huge), free(UNIT - 512), movable(2 * UNIT), free(UNIT)]);
    assert_eq!(books.clone().make_room(2 * UNIT), None, "it would take 16 million copies");
    assert_eq!(books.make_room(2 * UNIT - 512).map(|cost| cost.copied_bytes), Some(2 * UNIT));
}

/// Holes and blocks of any scale, ending on a chunk's edge.
fn island() -> impl Strategy<Value = Vec<(Kind, Bytes)>> {
    let size = || prop_oneof![1..4u64, 1..CHUNK / 512, 1..6 * CHUNK / 512].prop_map(|units| units * 512);
    let hole = size().prop_map(|size| size % CHUNK);
    (prop::collection::vec((hole, size()), 1..5), 1..4u64).prop_map(|(pairs, gap)| {
        let mut parts: Vec<_> =
            pairs.iter().flat_map(|&(hole, block)| [(Kind::Free, hole), (Kind::Movable, block)]).collect();
        let total: Bytes = parts.iter().map(|part| part.1).sum();
        parts.extend([(Kind::Free, total.next_multiple_of(CHUNK) - total), (Kind::Gap, gap * CHUNK)]);
        parts.retain(|part| part.1 > 0);
        parts
    })
}

proptest! {
    #![proptest_config(trials(150))]

    #[test]
    fn all_but_two_chunks_of_any_islands_can_be_had(
        islands in prop::collection::vec(island(), 1..40),
        late_unmap in prop::bool::weighted(0.7),
        share in prop_oneof![Just(100), 0..100u64],
    ) {
        let mut books = Books::with_rules(&islands.concat(), |rules| rules.late_unmap = late_unmap);
        let spared = (2 + if late_unmap { 0 } else { islands.len() as u64 }) * CHUNK;
        let promised = books.space.arena(LARGE).free_bytes().saturating_sub(spared);
        let available = books.planner().available(PoolId::DEFAULT, OURS);
        prop_assert!(available >= promised);
        prop_assert!(books.clone().make_room(available).is_some());
        prop_assert!(books.clone().make_room(available + 512).is_none());
        prop_assert!(books.make_room(promised * share / 100 / 512 * 512).is_some());
    }
}
