//! The checker rejects each kind of wrong plan, at the step that is wrong, and accepts its nearest right one.

use vmheap_planner::Step::{
    Claim, Create, CreateHome, MapHome, Release, ReleaseHome, Settle, Shift, Unmap, UnmapHome, Vacate, Wait,
};
use vmheap_planner::check::{Fault, Rejection, check};
use vmheap_planner::{BlockFlags, Mark, Move, Offset, Permissions, PoolId, Slot, Step};

use crate::books::{Books, CHUNK, LARGE, OURS, THEIRS, UNIT, parse, plan, slots, units};

#[track_caller]
fn accepts(books: &Books, steps: &[Step]) {
    assert_eq!(check(&books.space, books.permissions, &plan(steps), 0), Ok(()));
}

/// Its last step is the wrong one.
#[track_caller]
fn rejects(books: &Books, steps: &[Step], fault: Fault) {
    assert_eq!(
        check(&books.space, books.permissions, &plan(steps), 0),
        Err(Rejection { step: steps.len() - 1, fault })
    );
}

fn alias(slot: u32, source: u32) -> Step {
    Step::Map { slot: Slot(slot), source: Some(Slot(source)) }
}

fn map_spare(slot: u32) -> Step {
    Step::Map { slot: Slot(slot), source: None }
}

/// Moves a block to the unit `to`, in pieces of `piece` units.
fn motion(books: &Books, block: usize, to: u64, piece: u64) -> Move {
    let block = books.blocks[block];
    Move {
        block: block.span,
        from: books.space.block(block).extent(),
        to: Offset(to * UNIT),
        piece: piece * UNIT,
    }
}

#[test]
fn chunks_must_exist_and_fit_the_capacity() {
    let mut books = Books::drawn("F4");
    rejects(&books, &[Create], Fault::ExceedsCapacity);
    rejects(&books, &[Release], Fault::NoSuchChunk);
    rejects(&books, &[map_spare(1)], Fault::NoSuchChunk);
    rejects(&books, &[alias(1, 2)], Fault::NoSuchChunk);
    rejects(&books, &[alias(1, 0), alias(2, 1)], Fault::NoSuchChunk);
    rejects(&books, &[alias(1, 0), Unmap(Slot(1)), Release], Fault::NoSuchChunk);
    rejects(&books, &[Vacate(slots(0, 1)), Unmap(Slot(0)), Release, Create, Create], Fault::ExceedsCapacity);
    books.add_capacity(CHUNK);
    accepts(&books, &[Create, map_spare(1), Settle(slots(1, 1))]);
    rejects(&books, &[Create, Create], Fault::ExceedsCapacity);
}

#[test]
fn only_unmapped_slots_of_the_arena_are_mapped() {
    let books = Books::drawn("F4 U4");
    accepts(&books, &[alias(15, 0)]);
    rejects(&books, &[alias(16, 0)], Fault::SlotUnavailable);
    rejects(&books, &[alias(1, 0)], Fault::SlotUnavailable);
    let books = Books::with_rules(&parse("F4 U4"), |rules| rules.late_unmap = false);
    rejects(&books, &[alias(2, 0)], Fault::Aliases);
    accepts(&books, &[Vacate(slots(0, 1)), Unmap(Slot(0)), map_spare(2), Settle(slots(2, 1))]);
}

#[test]
fn only_stale_and_finished_slots_are_unmapped() {
    let mut books = Books::drawn("U4 F4");
    rejects(&books, &[Unmap(Slot(1))], Fault::UnmapsNonStale);
    rejects(&books, &[Unmap(Slot(2))], Fault::UnmapsNonStale);
    let work = books.use_elsewhere(4, 4);
    // A wait on the device tells the host nothing.
    rejects(
        &books,
        &[Wait(work), Claim(units(4, 4)), Vacate(slots(1, 1)), Unmap(Slot(1))],
        Fault::UnmapsInUse,
    );
    books.space.apply_all(&plan(&[Vacate(slots(1, 1))]));
    rejects(&books, &[Unmap(Slot(1))], Fault::UnmapsInUse);
    books.space.finish(work);
    accepts(&books, &[Unmap(Slot(1)), Release]);
}

#[test]
fn only_free_bytes_are_taken() {
    let mut books = Books::drawn("M1 F3 U1 F3 U4");
    accepts(&books, &[Claim(units(1, 3))]);
    rejects(&books, &[Claim(units(1, 4))], Fault::NotFree);
    rejects(&books, &[Claim(units(12, 1))], Fault::NotFree);
    rejects(&books, &[Vacate(slots(1, 1))], Fault::NotFree);
    rejects(&books, &[Step::Move(motion(&books, 0, 4, 1))], Fault::NotFree);
    books.space.set_held(books.blocks[2], true);
    books.space.free(books.blocks[2]);
    rejects(&books, &[Claim(units(8, 4))], Fault::NotFree);
}

#[test]
fn another_streams_bytes_take_a_wait_for_all_their_work() {
    let mut books = Books::drawn("M1 F7");
    let earlier = books.space.close_epoch(THEIRS);
    let work = books.use_elsewhere(4, 4);
    let ours = Mark { stream: OURS, ..work };
    rejects(&books, &[Claim(units(4, 1))], Fault::MissingWait);
    rejects(&books, &[Wait(earlier), Wait(ours), Claim(units(4, 1))], Fault::MissingWait);
    rejects(&books, &[Wait(work), Step::Move(motion(&books, 0, 4, 1))], Fault::NotFree);
    accepts(&books, &[Wait(work), Claim(units(4, 1)), Step::Move(motion(&books, 0, 4, 1))]);
    // A chunk carries its uses to its next home.
    rejects(&books, &[alias(2, 1), Vacate(slots(1, 1)), Settle(slots(2, 1))], Fault::MissingWait);
    accepts(&books, &[alias(2, 1), Vacate(slots(1, 1)), Wait(work), Settle(slots(2, 1))]);
    books.space.apply_all(&plan(&[Vacate(slots(1, 1))]));
    rejects(&books, &[Settle(slots(1, 1))], Fault::MissingWait);
}

#[test]
fn a_chunk_that_settles_with_unfinished_uses_cannot_be_unmapped() {
    let mut books = Books::drawn("U4 F4");
    books.space.free(books.blocks[0]);
    let there_and_away =
        [alias(2, 0), Vacate(slots(0, 1)), Settle(slots(2, 1)), Vacate(slots(2, 1)), Unmap(Slot(2))];
    rejects(&books, &there_and_away, Fault::UnmapsInUse);
    accepts(&Books::drawn("F8"), &there_and_away);
}

#[test]
fn a_block_used_on_another_stream_takes_a_wait_freed_or_not() {
    let mut books = Books::drawn("M4 F4");
    books.space.use_until_now(books.blocks[0], THEIRS);
    let (work, step) = (books.space.timeline().now(THEIRS), Step::Move(motion(&books, 0, 4, 4)));
    rejects(&books, &[step], Fault::MissingWait);
    accepts(&books, &[Wait(work), step]);
    books.space.free(books.blocks[0]);
    rejects(&books, &[Claim(units(0, 1))], Fault::MissingWait);
    rejects(&books, &[Wait(work), Vacate(slots(0, 1))], Fault::NotFree);
    accepts(&books, &[Wait(work), Claim(units(0, 1)), Vacate(slots(0, 1))]);
}

#[test]
fn a_move_waits_for_all_the_work_of_a_blocks_stream_unless_the_block_is_known_to_be_idle() {
    let mut books = Books::drawn("U1 F1 U1 F1");
    books.space.apply(LARGE, THEIRS, &Claim(units(1, 1)));
    books.blocks = vec![books.space.take_at(LARGE, THEIRS, Offset(UNIT), UNIT, BlockFlags::MOVABLE)];
    let (step, open) = (Step::Move(motion(&books, 0, 3, 1)), books.space.timeline().now(THEIRS));
    rejects(&books, &[step], Fault::MissingWait);
    accepts(&books, &[Wait(open), step]);

    books.permissions.movable_blocks_are_idle = true;
    accepts(&books, &[step]);
    // Work that the books know of may be an earlier move of this block.
    let another = books.space.live_blocks(PoolId::DEFAULT).next().unwrap();
    books.space.use_until_now(another, THEIRS);
    rejects(&books, &[step], Fault::MissingWait);
    accepts(&books, &[Wait(open), step]);
}

#[test]
fn a_chunk_keeps_one_streams_uses_and_one_home() {
    let mut books = Books::drawn("U2 F2");
    books.space.free(books.blocks[0]);
    rejects(&books, &[alias(1, 0), Settle(slots(1, 1))], Fault::SecondHome);
    rejects(&books, &[Settle(slots(0, 1))], Fault::SecondHome);
    rejects(&books, &[Settle(slots(1, 1))], Fault::TouchesUnmapped);
    books.use_elsewhere(2, 2);
    rejects(&books, &[Vacate(slots(0, 1))], Fault::ForgetsUse);
}

#[test]
fn blocks_whose_address_is_known_stay() {
    let books = Books::drawn("U1 M1 F2");
    let step = Step::Move(motion(&books, 1, 2, 1));
    accepts(&books, &[step]);
    rejects(&books, &[Step::Move(motion(&books, 0, 2, 1))], Fault::MovesFixed);
    rejects(&books, &[alias(1, 0), Shift { from: slots(0, 1), to: Slot(1) }], Fault::MovesFixed);
    rejects(&books, &[step, step], Fault::MovesFixed);
    let refs: [fn(&mut Books); 3] = [
        |books| books.space.set_pinned(books.blocks[1], true),
        |books| books.space.set_held(books.blocks[1], true),
        |books| books.space.use_until_freed(books.blocks[1], THEIRS),
    ];
    for add_ref in refs {
        let mut books = books.clone();
        add_ref(&mut books);
        rejects(&books, &[step], Fault::MovesFixed);
    }
}

#[test]
fn a_registered_block_keeps_its_physical_memory_even_once_it_is_freed() {
    let unregistered = Books::drawn("F3 M2 F3 F4");
    let (block, copy) = (unregistered.blocks[0], Step::Move(motion(&unregistered, 0, 0, 2)));
    let mut registered = unregistered.clone();
    registered.space.set_registered(block, true);
    let shift = [alias(4, 0), alias(5, 1), Shift { from: slots(0, 2), to: Slot(4) }];
    accepts(&unregistered, &[copy]);
    accepts(&unregistered, &shift);
    rejects(&registered, &[copy], Fault::DisturbsRegistration);
    rejects(&registered, &shift[2..], Fault::DisturbsRegistration);

    let (mut freed, mut withdrawn) = (registered.clone(), registered.clone());
    freed.space.free(block);
    withdrawn.space.free(block);
    withdrawn.space.set_registered(block, false);
    // The rest of its chunks, and the next chunk, are the heap's as before.
    accepts(&freed, &[Claim(units(0, 3)), Claim(units(5, 3)), alias(4, 2), Vacate(slots(2, 1))]);
    for step in [Claim(units(4, 1)), alias(4, 0), alias(4, 1), Vacate(slots(0, 1)), Vacate(slots(1, 2))] {
        accepts(&withdrawn, &[step]);
        rejects(&freed, &[step], Fault::DisturbsRegistration);
    }
    for books in [&mut registered, &mut freed] {
        books.space.set_asleep(LARGE, true);
        rejects(books, &[UnmapHome(Slot(1))], Fault::DisturbsRegistration);
    }
}

#[test]
fn a_registered_range_keeps_its_chunks_but_its_bytes_are_handed_out() {
    let (mut books, range) = (Books::drawn("F12"), units(3, 2));
    books.space.set_range_registered(LARGE, range, true);
    let mut withdrawn = books.clone();
    withdrawn.space.set_range_registered(LARGE, range, false);
    accepts(&books, &[Claim(units(0, 8)), alias(4, 2), Vacate(slots(2, 1))]);
    for step in [alias(4, 0), Vacate(slots(0, 1)), Vacate(slots(1, 2))] {
        accepts(&withdrawn, &[step]);
        rejects(&books, &[step], Fault::DisturbsRegistration);
    }
    books.space.set_asleep(LARGE, true);
    rejects(&books, &[UnmapHome(Slot(1))], Fault::DisturbsRegistration);
}

#[test]
fn the_chunks_on_either_side_of_a_registered_range_may_leave() {
    let mut books = Books::drawn("F12");
    books.space.set_range_registered(LARGE, units(4, 4), true);
    accepts(&books, &[Vacate(slots(0, 1)), Vacate(slots(2, 1))]);
    rejects(&books, &[Vacate(slots(1, 1))], Fault::DisturbsRegistration);
}

#[test]
fn a_block_that_was_copied_in_pieces_keeps_its_contents_through_a_second_move() {
    let books = Books::drawn("F1 M2 F5");
    let first = motion(&books, 0, 0, 1);
    let second = Move { from: first.destination(), ..motion(&books, 0, 5, 2) };
    accepts(&books, &[Step::Move(first), Step::Move(second)]);
}

#[test]
fn copies_keep_contents() {
    let books = Books::drawn("F2 M5 F1");
    accepts(&books, &[Step::Move(motion(&books, 0, 0, 2))]);
    rejects(&books, &[Step::Move(motion(&books, 0, 0, 3))], Fault::CopyOverlapsItself);
    rejects(&books, &[Step::Move(motion(&books, 0, 0, 0))], Fault::CopyOverlapsItself);
    // Sliding up in this order overwrites each piece before it is read.
    let upwards = plan(&[Step::Move(motion(&books, 0, 3, 1))]);
    assert_eq!(
        check(&books.space, books.permissions, &upwards, 0),
        Err(Rejection { step: 1, fault: Fault::LosesContents })
    );
}

#[test]
fn a_shift_takes_whole_blocks_and_keeps_their_chunks_in_order() {
    let books = Books::drawn("F2 M5 F1");
    let shift = Shift { from: slots(0, 2), to: Slot(4) };
    accepts(&books, &[alias(4, 0), alias(5, 1), shift]);
    rejects(&books, &[alias(4, 0), shift], Fault::TouchesUnmapped);
    rejects(&books, &[alias(4, 0), Shift { from: slots(0, 1), to: Slot(4) }], Fault::LosesContents);
    rejects(&books, &[alias(4, 1), Shift { from: slots(1, 1), to: Slot(4) }], Fault::LosesContents);
    let swapped = plan(&[alias(4, 1), alias(5, 0), shift]);
    assert_eq!(
        check(&books.space, books.permissions, &swapped, 0),
        Err(Rejection { step: 3, fault: Fault::LosesContents })
    );
}

#[test]
fn captures_and_frozen_pools_only_grow() {
    let mut books = Books::drawn("M1 F7");
    books.add_capacity(CHUNK);
    let growth = [Create, map_spare(2), Settle(slots(2, 1)), Claim(units(1, 11))];
    let (capturing, mut frozen) = (books.with(Permissions::CAPTURE), books.clone());
    frozen.space.set_frozen(PoolId::DEFAULT, true);
    for (books, fault) in [(&capturing, Fault::NotPermitted), (&frozen, Fault::DisturbsGraph)] {
        accepts(books, &growth);
        rejects(books, &[Vacate(slots(1, 1))], fault);
        rejects(books, &[Step::Move(motion(books, 0, 1, 1))], fault);
    }
    let wait = Wait(books.space.timeline().now(THEIRS));
    accepts(&frozen, &[wait]);
    rejects(&capturing, &[wait], Fault::NotPermitted);
}

#[test]
fn the_span_asked_for_must_be_left() {
    let books = Books::drawn("F1 M1 F2");
    let slide = plan(&[Step::Move(motion(&books, 0, 0, 1))]);
    assert_eq!(check(&books.space, books.permissions, &slide, 3 * UNIT), Ok(()));
    assert_eq!(
        check(&books.space, books.permissions, &slide, 3 * UNIT + 512),
        Err(Rejection { step: 1, fault: Fault::NoRoom })
    );
    assert_eq!(
        check(&books.space, books.permissions, &plan(&[]), 3 * UNIT),
        Err(Rejection { step: 0, fault: Fault::NoRoom })
    );
}

#[test]
fn each_permission_guards_its_steps() {
    let mut books = Books::drawn("M1 F3 F4 F4");
    books.add_capacity(CHUNK);
    let work = books.use_elsewhere(8, 4);
    books.space.finish(work);
    let all = Permissions::ALL;
    let shift = [alias(3, 0), Shift { from: slots(0, 1), to: Slot(3) }];
    let cases: [(Permissions, &[Step]); 10] = [
        (Permissions { remap: false, ..all }, &[alias(3, 1)]),
        (
            Permissions { remap: false, ..all },
            &[Vacate(slots(1, 1)), Unmap(Slot(1)), map_spare(3), Settle(slots(3, 1))],
        ),
        (Permissions { remap: false, unmap: false, ..all }, &[Vacate(slots(1, 1))]),
        (Permissions { unmap: false, ..all }, &[Vacate(slots(1, 1)), Unmap(Slot(1))]),
        (Permissions { unmap: false, ..all }, &[Create, Release]),
        (Permissions { wait: false, ..all }, &[Wait(work)]),
        (Permissions { copy: false, ..all }, &[Step::Move(motion(&books, 0, 1, 1))]),
        (Permissions { copy: false, ..all }, &shift),
        (Permissions { share: false, ..all }, &[Claim(units(1, 7)), Claim(units(7, 2))]),
        (Permissions { share: false, ..all }, &[Vacate(slots(1, 1)), Vacate(slots(2, 1))]),
    ];
    for (permissions, steps) in cases {
        accepts(&books, steps);
        rejects(&books.with(permissions), steps, Fault::NotPermitted);
    }
    rejects(&books.with(Permissions { ceiling: 4 * CHUNK - 1, ..all }), &[Create], Fault::ExceedsCapacity);
}

#[test]
fn chunks_leave_and_return_in_order_and_only_in_a_quiet_sleeping_arena() {
    let (mut books, home) = (Books::drawn("U4 F4"), Slot(0));
    let round_trip = [UnmapHome(home), ReleaseHome(home), CreateHome(home), MapHome(home)];
    rejects(&books, &round_trip[..1], Fault::WrongSleepState);
    let (mut pinned, mut stale) = (books.clone(), books.clone());
    pinned.space.set_pinned(books.blocks[0], true);
    stale.space.apply_all(&plan(&[alias(2, 1)]));
    for books in [&mut books, &mut pinned, &mut stale] {
        books.space.set_asleep(LARGE, true);
    }
    accepts(&books, &round_trip);
    rejects(&pinned, &round_trip[..1], Fault::SleepsInUse);
    rejects(&stale, &round_trip[..1], Fault::SleepsInUse);
    rejects(&books, &[Claim(units(4, 1))], Fault::WrongSleepState);
    rejects(&books, &[UnmapHome(Slot(2))], Fault::NoSuchChunk);
    rejects(&books.with(Permissions::CAPTURE), &round_trip[..1], Fault::NotPermitted);
    for step in &round_trip[1..] {
        rejects(&books, &[*step], Fault::SkipsStage);
    }
    rejects(&books, &[UnmapHome(home), ReleaseHome(home), MapHome(home)], Fault::SkipsStage);
    books.space.set_capacity(2 * CHUNK - 1);
    rejects(&books, &round_trip[..3], Fault::ExceedsCapacity);
}
