//! Remembered mappings: how many are kept, and how windows use them.

use vmheap_planner::Step::{Map, Settle, Unmap, Vacate};
use vmheap_planner::{BlockFlags, Epoch, Mark, Marks, Permissions, Route, Slot, Slots, Sweep};

use crate::books::{Books, CHUNK, LARGE, OURS, plan, request, slots};

/// Free chunks that have left `count` stale slots behind them, 128 in each epoch.
fn wanderers(count: u32) -> Books {
    let mut books = Books::drawn("F512 G80000");
    for from in (0..count).step_by(128) {
        let block = books.space.take(LARGE, OURS, 128 * CHUNK, BlockFlags::empty()).unwrap();
        books.space.free(block);
        let [old, new] = [from, from + 128].map(|start| slots(start, (count - from).min(128)));
        let maps = old.iter().zip(new.iter()).map(|(source, slot)| Map { slot, source: Some(source) });
        books.space.apply_all(&plan(&Vec::from_iter(maps.chain([Vacate(old), Settle(new)]))));
        books.space.close_epoch(OURS);
    }
    books
}

/// Makes these slots stale, with no work on them.
fn alias_first_chunk(books: &mut Books, stale: Slots) {
    books
        .space
        .apply_all(&plan(&Vec::from_iter(stale.iter().map(|slot| Map { slot, source: Some(Slot(0)) }))));
}

#[test]
fn past_the_cap_the_oldest_finished_sixteenth_is_unmapped() {
    let swept = |count| {
        let mut books = wanderers(count);
        assert_eq!(books.planner().plan_sweep(LARGE, OURS, Sweep::All), None);
        books.space.finish(books.space.timeline().now(OURS));
        books.planner().plan_sweep(LARGE, OURS, Sweep::Surplus).map(|plan| plan.steps)
    };
    assert_eq!(swept(12_288), None);
    assert_eq!(swept(12_289), Some((0..769).map(|slot| Unmap(Slot(slot))).collect()));
}

#[test]
fn the_slots_of_chunks_on_their_way_out_do_not_count_towards_the_cap() {
    let mut books = Books::drawn("F8 G50000");
    alias_first_chunk(&mut books, slots(2, 12_288));
    books.space.apply_all(&plan(&[Vacate(slots(1, 1))]));
    assert_eq!(books.planner().plan_sweep(LARGE, OURS, Sweep::Surplus), Some(plan(&[Unmap(Slot(1))])));
}

#[test]
fn at_the_limit_the_host_waits_for_those_past_the_cap() {
    assert_eq!(wanderers(16_383).planner().route(request(129 * CHUNK)), Route::Exhausted);
    let mut books = wanderers(16_384);
    let oldest = Mark { stream: OURS, epoch: Epoch(32) };
    assert_eq!(books.planner().route(request(129 * CHUNK)), Route::HostWait(Marks::from_iter([oldest])));
    books.permissions = Permissions::CAPTURE;
    assert_eq!(books.planner().route(request(129 * CHUNK)), Route::Exhausted);
}

#[test]
fn a_chunk_that_is_remembered_twice_in_a_window_serves_once() {
    let mut books = Books::drawn("U4 G8 U4 F4 U4 F4 U4");
    books.space.apply_all(&plan(&[1, 2].map(|slot| Map { slot: Slot(slot), source: Some(Slot(4)) })));
    assert_eq!(books.make_room(2 * CHUNK).map(|cost| (cost.mapped, cost.unmapped)), Some((1, 1)));
}

#[test]
fn a_window_that_remembers_two_chunks_beats_one_that_remembers_one_twice() {
    let mut books = Books::drawn("U4 G8 U4 G8 U4 F4 U4 F4 U4");
    let aliases = [(1, 7), (2, 7), (4, 7), (5, 9)]
        .map(|(slot, source)| Map { slot: Slot(slot), source: Some(Slot(source)) });
    books.space.apply_all(&plan(&aliases));
    assert_eq!(books.make_room(2 * CHUNK).map(|cost| (cost.mapped, cost.unmapped)), Some((0, 0)));
}

#[test]
fn a_window_avoids_a_chunk_that_is_still_in_use_at_two_of_its_slots() {
    let mut books = Books::drawn("U4 U4 G4 U4 G4 U4 F4 U4");
    books.space.free(books.blocks[1]);
    books.remap(1, 2);
    books.remap(2, 4);
    assert_eq!(books.make_room(2 * CHUNK).map(|cost| (cost.mapped, cost.unmapped)), Some((2, 0)));
}

#[test]
fn an_unmapping_is_worth_it_if_it_saves_a_mapping() {
    let mut books = Books::drawn("U4 G8 U4 G8 U4 F4 U4 F4 U4");
    let aliases = [(4, 7), (5, 0)].map(|(slot, source)| Map { slot: Slot(slot), source: Some(Slot(source)) });
    books.space.apply_all(&plan(&aliases));
    assert_eq!(books.make_room(2 * CHUNK).map(|cost| (cost.mapped, cost.unmapped)), Some((1, 1)));
}

#[test]
fn a_window_goes_round_stale_slots_that_can_neither_go_nor_serve() {
    let mut books = Books::drawn("U4 U4 G4 U4 U4 G4 U4 G4 U4 F8 U4");
    books.add_capacity(CHUNK);
    [1, 2].into_iter().for_each(|block| _ = books.space.free(books.blocks[block]));
    // One chunk is free and was in use at slots 1 and 2. The one that was at 3 is in a block again.
    for (from, to) in [(1, 2), (3, 7), (2, 5)] {
        books.remap(from, to);
    }
    books.space.take_at(LARGE, OURS, Slot(7).start(CHUNK), CHUNK, BlockFlags::empty());
    assert_eq!(books.make_room(3 * CHUNK).map(|cost| (cost.mapped, cost.unmapped)), Some((3, 0)));
}

#[test]
fn at_the_limit_nothing_is_remapped_without_permission_to_unmap() {
    let remaps = |count| {
        let mut books =
            Books::drawn("F4 U4 F4 U4 G80000").with(Permissions { unmap: false, ..Permissions::ALL });
        alias_first_chunk(&mut books, slots(8, count));
        books.make_room(2 * CHUNK).is_some()
    };
    assert_eq!([16_383, 16_384].map(remaps), [true, false]);
}

#[test]
fn a_join_goes_round_a_stale_slot_that_is_still_in_use() {
    let mut books = Books::drawn("M6 F2 G4 M6 F2 G4 M6 F2 U4");
    books.space.free(books.blocks[3]);
    books.remap(8, 55);
    books.space.take(LARGE, OURS, CHUNK, BlockFlags::empty()).unwrap();
    assert_eq!(books.make_room(3 * CHUNK / 2).map(|cost| (cost.unmapped, cost.host_waits)), Some((0, 0)));
}
