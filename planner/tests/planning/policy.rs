//! The choice between growing and remapping, growing buffers, and consolidation.

use vmheap_planner::Step::{Claim, Create, ExpectGrowth, Map, Release, Vacate};
use vmheap_planner::{BlockFlags, BlockId, Bytes, Cost, Permissions, Plan, Policy, PoolId, Slot, Step};

use crate::books::{Books, CHUNK, LARGE, OURS, SMALL, THEIRS, UNIT, plan, slots, units};

fn with_room(layout: &str) -> Books {
    let mut books = Books::drawn(layout);
    books.add_capacity(10_000 * CHUNK);
    books
}

fn allocate(books: &mut Books, size: Bytes) -> (BlockId, Cost) {
    let cost = books.make_room(size).unwrap();
    let block = books.space.take(LARGE, OURS, size, BlockFlags::empty()).unwrap();
    books.policy.note_allocation(&books.space, size);
    (block, cost)
}

/// The unit at which a block of `count` units is placed.
fn place(books: &mut Books, count: u64) -> u64 {
    let (block, _) = allocate(books, count * UNIT);
    books.space.block(block).offset.0 / UNIT
}

/// Tells the policy that requests have remapped this many chunks.
fn note_remaps(books: &mut Books, count: usize) {
    books.policy.note_plan(&books.space, &plan(&vec![Map { slot: Slot(0), source: Some(Slot(0)) }; count]));
}

fn remaps(mut books: Books) -> bool {
    let cost = books.make_room(100 * CHUNK).unwrap();
    cost.mapped > cost.created
}

#[test]
fn with_room_a_run_is_remapped_only_if_it_strands_little() {
    // Each of these runs would strand half a chunk at either end.
    assert!(!remaps(with_room("U2 F32 U2")));
    assert!(remaps(with_room("U2 F80 U2")));
    // This one strands nothing.
    assert!(remaps(with_room("U4 F4 U4")));
}

#[test]
fn within_the_slack_the_heap_grows_rather_than_remap() {
    let created = |slack_ratio| {
        let mut books = Books { policy: Policy::new(slack_ratio), ..with_room("U4 F4 U4") };
        books.make_room(2 * CHUNK).unwrap().created
    };
    assert_eq!([0.0, 0.25].map(created), [1, 2]);
}

#[test]
fn on_a_full_device_any_run_is_remapped() {
    let mut books = Books::drawn("U2 F8 U2 F8 U4");
    assert_eq!(books.make_room(3 * CHUNK).map(|cost| cost.mapped), Some(3));
}

#[test]
fn the_price_rises_as_the_device_fills_and_as_a_loop_keeps_remapping() {
    let books = with_room("U4002 F80 U2");
    assert!(remaps(books.clone()));

    let mut nearly_full = books.clone();
    nearly_full.space.set_capacity(1200 * CHUNK);
    assert!(!remaps(nearly_full));

    let mut restless = books;
    note_remaps(&mut restless, 1000);
    assert!(remaps(restless.clone()));
    note_remaps(&mut restless, 2000);
    assert!(!remaps(restless));
}

#[test]
fn a_span_that_ends_at_a_gap_is_used_last() {
    let mut books = Books::drawn("U1 F6 U3 F2");
    assert_eq!([1, 5, 1].map(|count| place(&mut books, count)), [1, 2, 10]);
}

#[test]
fn once_there_are_gaps_a_huge_block_takes_the_smallest_span_of_either_kind() {
    assert_eq!(place(&mut Books::drawn("F132 U4 F128"), 128), 0);
    assert_eq!(place(&mut Books::drawn("F132 U4 F128 G4 U4"), 128), 136);
    assert_eq!(place(&mut Books::drawn("F132 U4 F128 G4 U4"), 127), 0, "it is not huge");
    assert_eq!(place(&mut Books::drawn("F128 U4 F132 G4 U4"), 128), 0);
}

#[test]
fn a_block_about_as_large_as_a_growing_buffer_takes_the_high_end_of_a_span_that_it_nearly_fills() {
    let start = |span: u64, count| {
        let mut books = Books::drawn(&format!("F{span}"));
        books.space.apply(LARGE, OURS, &ExpectGrowth(256 * UNIT));
        place(&mut books, count)
    };
    assert_eq!(start(228, 224), 4);
    assert_eq!(start(232, 224), 0, "it leaves too much");
    assert_eq!(start(224, 220), 0, "it is too small to be the buffer");
}

#[test]
fn a_buffer_that_has_outgrown_its_span_leaves_the_block_below_it_room_to_double() {
    // The second takes one more chunk than it would right above the last block.
    for layout in ["U4 F256 U4", "U4 F256 U1 F3"] {
        assert!(place(&mut with_room(layout), 257) >= 264 + 257, "{layout}");
    }
    assert_eq!(place(&mut with_room("U4 F128 U4 F128 U4"), 257), 268, "no span was nearly as large");
}

#[test]
fn a_growing_buffer_is_moved_once_although_small_blocks_are_kept_beside_it() {
    let mut books = with_room("U4");
    books.space.add_range(LARGE, 1000);
    let mut remapped = 0;
    for step in 0..50 {
        let (buffer, cost) = allocate(&mut books, 64 * CHUNK + step * 3 * UNIT / 2);
        remapped += cost.mapped - cost.created;
        allocate(&mut books, UNIT / 4);
        books.space.free(buffer);
    }
    assert!((60..80).contains(&remapped), "{remapped} chunks");
}

#[test]
fn a_stream_takes_enough_of_the_largest_idle_run_for_several_requests() {
    let mut books = with_room("F8 U4 F80 U4");
    books.space.set_shared(true);
    for extent in [units(0, 8), units(12, 80)] {
        books.space.apply(LARGE, THEIRS, &Claim(extent));
    }
    let (_, cost) = allocate(&mut books, CHUNK);
    assert_eq!((cost, books.space.arena(LARGE).largest_free(OURS)), (Cost::default(), 3 * CHUNK));
    assert_eq!(books.space.arena(LARGE).largest_free(THEIRS), 16 * CHUNK);
}

#[test]
fn after_many_handovers_a_stream_gets_memory_of_its_own_if_the_device_is_half_empty() {
    let grows_after = |steps: &[Step], was_shared, capacity| {
        let mut books = Books::drawn("F4");
        books.space.set_capacity(capacity);
        books.space.set_shared(was_shared);
        for _ in 0..100 {
            books.policy.note_plan(&books.space, &plan(steps));
        }
        books.space.set_shared(true);
        books.space.apply(LARGE, THEIRS, &Claim(units(0, 4)));
        books.make_room(CHUNK).unwrap().created > 0
    };
    let claim = Claim(units(0, 4));
    assert!(grows_after(&[claim], true, 4 * CHUNK));
    assert!(!grows_after(&[claim], true, 3 * CHUNK));
    // None of these hands memory over.
    assert!(!grows_after(&[claim], false, 4 * CHUNK));
    assert!(!grows_after(&[Create, claim], true, 4 * CHUNK));
    assert!(!grows_after(&[Release], true, 4 * CHUNK));
}

#[test]
fn consolidation_is_wanted_only_after_a_free_run_of_the_default_large_arena_was_cut() {
    let is_wanted_after = |arena, step, is_shared| {
        let mut books = Books::drawn("F4");
        books.space.set_shared(is_shared);
        books.policy.note_plan(&books.space, &Plan { arena, ..plan(&[step]) });
        let (block, _) = allocate(&mut books, CHUNK);
        books.space.free(block);
        books.policy.wants_to_consolidate(&books.space)
    };
    let (vacate, huge_claim) = (Vacate(slots(0, 1)), Claim(units(0, 128)));
    assert!(is_wanted_after(LARGE, vacate, false));
    assert!(is_wanted_after(LARGE, huge_claim, true));
    assert!(!is_wanted_after(SMALL, vacate, false));
    assert!(!is_wanted_after(LARGE, huge_claim, false));
    assert!(!is_wanted_after(LARGE, Claim(units(0, 127)), true));
}

fn consolidation(books: &Books, wanted: Bytes) -> Option<Plan> {
    books.planner().plan_consolidation(OURS, wanted)
}

/// Its two free runs hold six chunks and two.
fn scattered() -> Books {
    let mut books = Books::drawn("U4000 F24 G40 F8");
    note_remaps(&mut books, 4);
    books
}

#[test]
fn consolidation_makes_one_span_by_moving_the_smaller_run() {
    let (mut books, mut cost) = (scattered(), Cost::default());
    let plan = consolidation(&books, CHUNK).unwrap();
    books.carry_out(&plan, 8 * CHUNK, &mut cost);
    assert_eq!((books.free_spans(), cost.mapped), (vec![units(4000, 32)], 2));
}

#[test]
fn consolidation_may_remap_half_as_much_as_requests_have() {
    let mut books = Books::drawn("U4000 F24 G40 F8");
    note_remaps(&mut books, 3);
    assert_eq!(consolidation(&books, CHUNK), None);
    note_remaps(&mut books, 1);
    let plan = consolidation(&books, CHUNK).unwrap();
    books.policy.note_plan(&books.space, &plan);
    books.policy.note_consolidation(&books.space, Some(&plan));
    assert_eq!(consolidation(&books, CHUNK), None);
}

#[test]
fn a_loop_may_remap_a_quarter_of_its_peak_before_it_is_consolidated() {
    let mut books = scattered();
    books.policy.note_allocation(&books.space, CHUNK);
    note_remaps(&mut books, 245);
    assert_eq!(consolidation(&books, CHUNK), None);
    note_remaps(&mut books, 1);
    assert!(consolidation(&books, CHUNK).is_some());
}

#[test]
fn going_back_to_remembered_mappings_needs_no_budget() {
    let (mut books, mut cost) = (Books::drawn("U4 F32"), Cost::default());
    books.remap(4, 20);
    let plan = consolidation(&books, CHUNK).unwrap();
    books.carry_out(&plan, 8 * CHUNK, &mut cost);
    assert_eq!((books.free_spans(), cost.mapped), (vec![units(4, 32)], 0));
}

#[test]
fn consolidation_leaves_room_for_what_is_about_to_be_allocated() {
    assert!(consolidation(&scattered(), 8 * CHUNK).is_some());
    assert_eq!(consolidation(&scattered(), 8 * CHUNK + 512), None);
}

#[test]
fn consolidation_spares_frozen_pools_captures_and_busy_bytes() {
    let mut frozen = scattered();
    frozen.space.set_frozen(PoolId::DEFAULT, true);
    assert_eq!(consolidation(&frozen, CHUNK), None);
    assert_eq!(consolidation(&scattered().with(Permissions::CAPTURE), CHUNK), None);

    let mut busy = scattered();
    busy.use_elsewhere(4064, 8);
    assert_eq!(consolidation(&busy, CHUNK), Some(plan(&[Claim(units(4000, 24))])));
}
