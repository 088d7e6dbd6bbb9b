//! Carries plans out: each step goes to the driver, and then into the books.
//!
//! Steps that map or unmap adjacent slots go to the driver together, since it can grant access to a run of mappings, or
//! unmap one, in a single call. Such a call does all or nothing, so a plan still stops between two steps.
//!
//! # What must stay true
//!
//! The driver's state is the books': a slot is mapped exactly when the books say so, to the chunk that they name. This
//! is where the heap takes on the driver's safety conditions. Those that one look at the books can settle are asserted
//! here. That a copy comes after every use of its bytes is a rule of plans, which the planner's checker enforces.

use std::sync::Arc;
use std::time::Instant;

use smallvec::SmallVec;
use vmheap_planner::{
    Arena, ArenaId, Backing, BlockFlags, BlockId, Bytes, ChunkId, Cost, Extent, Move, Offset, Plan, PoolId,
    Slot, Slots, Space, State, Step, StreamId,
};

use super::fences::Fences;
use super::journal::{Journal, Subject};
use crate::driver::address_budget::{AddressBudget, Demand};
use crate::driver::address_range::{AddressRanges, DeviceBytes, Reservation};
use crate::driver::{Address, Driver, Handle, retry};
use crate::error::{DriverError, Error, Result};
use crate::event::EventKind;

/// The other parts that a plan changes.
pub(super) struct Parts<'a> {
    pub(super) space: &'a mut Space,
    pub(super) fences: &'a mut Fences,
    pub(super) journal: &'a mut Journal,
    /// The id of the plan's pool, for events.
    pub(super) pool: u64,
}

pub(super) struct Executor {
    driver: Arc<dyn Driver>,
    budget: AddressBudget,
    /// By arena. Those beyond its end have no addresses yet.
    ranges: Vec<AddressRanges>,
    /// The most that the heap can ever reserve.
    full_capacity: Bytes,
}

impl Executor {
    pub(super) fn new(driver: Arc<dyn Driver>, full_capacity: Bytes) -> Self {
        Self { budget: AddressBudget::of(driver.device().backend), driver, ranges: Vec::new(), full_capacity }
    }

    #[inline]
    pub(super) fn address_of(&self, arena: ArenaId, offset: Offset) -> Address {
        self.ranges[arena.index()].address_of(offset)
    }

    pub(super) fn bytes_at(&self, arena: ArenaId, extent: Extent) -> DeviceBytes {
        DeviceBytes { address: self.address_of(arena, extent.start), size: extent.size() }
    }

    pub(super) fn device_size(&self) -> Bytes {
        self.driver.device().total_bytes
    }

    /// The capacity before any memory fraction.
    pub(super) fn full_capacity(&self) -> Bytes {
        self.full_capacity
    }

    /// The handles of the chunks at some mapped slots.
    pub(super) fn handles_at(&self, arena: ArenaId, slots: Slots, space: &Space) -> Vec<Handle> {
        let chunk_at = |slot| space.arena(arena).backing(slot).chunk().expect("the slot is mapped");
        slots.iter().map(|slot| self.ranges[arena.index()].handle(chunk_at(slot))).collect()
    }

    /// How many of an arena's chunks exist on the device.
    pub(super) fn chunks_on_device(&self, arena: ArenaId) -> u64 {
        self.ranges.get(arena.index()).map_or(0, AddressRanges::chunk_count)
    }

    /// The memory that nobody holds, if others may use the device too.
    pub(super) fn free_on_device(&self) -> Result<Option<Bytes>> {
        Ok(self.driver.free_memory()?)
    }

    /// Whether the driver would give out `bytes` more, found by asking for them in one piece. Where the device shares
    /// the host's memory, that can be more than it reports as free.
    pub(super) fn driver_would_grant(&self, bytes: Bytes) -> Result<bool> {
        let chunk = match self.driver.create(bytes) {
            Err(error) if error.is_out_of_memory() => return Ok(false),
            created => created?,
        };
        // SAFETY: the chunk was just created with this size, and is neither mapped nor named again.
        retry(|| unsafe { self.driver.release(chunk, bytes) })?;
        Ok(true)
    }

    /// Gives an arena another range of addresses, of at least `needed` slots.
    pub(super) fn add_range(
        &mut self,
        id: ArenaId,
        needed: u32,
        space: &mut Space,
    ) -> Result<(), DriverError> {
        let arena = space.arena(id);
        let chunk_size = arena.chunk_size();
        let size = self.budget.size_for(Demand {
            needed: u64::from(needed) * chunk_size,
            preferred: preferred_range(id, self.full_capacity),
            held: u64::from(arena.slot_count()) * chunk_size,
            pool: id.pool(),
        });
        let wanted = size.div_ceil(chunk_size).min(arena.unreserved().count().into()) as u32;
        let reservation = Reservation::new(&*self.driver, &self.budget, (needed, wanted), chunk_size)?;
        let slots = space.add_range(id, reservation.slot_count(chunk_size));
        if self.ranges.len() <= id.index() {
            self.ranges.resize_with(id.index() + 1, AddressRanges::default);
        }
        self.ranges[id.index()].add(slots.start.start(chunk_size), reservation);
        Ok(())
    }

    /// Gives back the ranges of an arena in which the books have no mapping.
    pub(super) fn remove_empty_ranges(&mut self, id: ArenaId, space: &mut Space) -> Result<()> {
        for slots in Vec::from_iter(space.arena(id).empty_ranges()) {
            let start = slots.start.start(space.arena(id).chunk_size());
            // SAFETY: the driver has no mapping that the books lack.
            unsafe { self.ranges[id.index()].remove(&*self.driver, &self.budget, start) }?;
            space.remove_range(id, slots);
        }
        Ok(())
    }

    /// Empties the books of an arena that has no chunk on the device, and gives back its addresses.
    pub(super) fn release_addresses(&mut self, id: ArenaId, space: &mut Space) -> Result<()> {
        assert_eq!(self.chunks_on_device(id), 0);
        space.reset_arena(id);
        self.remove_empty_ranges(id, space)
    }

    /// Lets device `peer` use all mappings, present and future.
    pub(super) fn add_peer(&self, peer: u32, space: &Space) -> Result<()> {
        let mut mappings = Vec::new();
        for (id, arena) in space.arenas() {
            for slots in mapped_runs(arena) {
                let DeviceBytes { address, size } = self.bytes_at(id, slots.extent(arena.chunk_size()));
                mappings.push((address, size));
            }
        }
        self.driver.add_peer(peer, &mappings)
    }

    /// Gives back all that it can, for a heap that is going. The host has seen all work finish.
    pub(super) fn dismantle(&mut self, space: &Space) {
        for ((_, arena), range) in space.arenas().zip(&mut self.ranges) {
            let (driver, chunk_size) = (&*self.driver, arena.chunk_size());
            // SAFETY: the books say that these are mapped, and no work is left to use them.
            let unmap = |slots| unsafe { range.unmap(driver, slots, chunk_size) }.is_ok();
            if mapped_runs(arena).into_iter().all(unmap) {
                for chunk in arena.chunk_ids() {
                    // SAFETY: nothing is mapped any more.
                    let _ = unsafe { range.release(driver, chunk, chunk_size) };
                }
                for slots in arena.ranges() {
                    // SAFETY: nothing is mapped any more.
                    let _ = unsafe { range.remove(driver, &self.budget, slots.start.start(chunk_size)) };
                }
            }
        }
    }

    /// Carries out a plan that was made for the books as they are. If it fails, the steps before the failure have been
    /// carried out.
    pub(super) fn execute(&mut self, plan: &Plan, parts: Parts) -> Result<()> {
        let mut execution = Execution {
            driver: &*self.driver,
            range: &mut self.ranges[plan.arena.index()],
            chunk_size: parts.space.arena(plan.arena).chunk_size(),
            arena: plan.arena,
            stream: plan.stream,
            parts,
        };
        if plan.steps.iter().all(|step| matches!(step, Step::Claim(_) | Step::Vacate(_) | Step::Settle(_))) {
            return execution.run(&plan.steps);
        }
        let mut result = Ok(());
        self.driver.in_context(&mut || result = execution.run(&plan.steps));
        execution.parts.journal.count_remapping();
        result
    }
}

/// The addresses that an arena would like in one range. Windows need unused addresses, and remembered mappings take up
/// more. Those matter most in the default pool, since other pools are often frozen.
fn preferred_range(arena: ArenaId, capacity: Bytes) -> Bytes {
    match (arena.pool() == PoolId::DEFAULT, arena.is_small()) {
        (true, false) => capacity * 8,
        (true, true) | (false, false) => capacity * 2,
        (false, true) => capacity / 16,
    }
}

/// The runs of adjacent slots that the driver has mapped.
fn mapped_runs(arena: &Arena) -> Vec<Slots> {
    Slots::group(arena.mappings().map(|(slot, _)| slot).filter(|&slot| arena.is_mapped(slot)))
}

/// How many of the first steps are of one kind and name adjacent slots, so that one driver call serves them all.
fn run_length(steps: &[Step]) -> usize {
    let follows = |pair: &[Step]| match (pair[0], pair[1]) {
        (Step::Map { slot, .. }, Step::Map { slot: next, .. })
        | (Step::Unmap(slot), Step::Unmap(next))
        | (Step::MapHome(slot), Step::MapHome(next))
        | (Step::UnmapHome(slot), Step::UnmapHome(next)) => next.0 == slot.0 + 1,
        _ => false,
    };
    1 + steps.windows(2).take_while(|pair| follows(pair)).count()
}

/// Whether a step has the driver work on memory. The others edit the books, or only queue a wait on a stream.
fn is_timed(step: &Step) -> bool {
    !matches!(
        step,
        Step::Claim(_)
            | Step::Vacate(_)
            | Step::Settle(_)
            | Step::Shift { .. }
            | Step::ExpectGrowth(_)
            | Step::Wait(_)
    )
}

/// One plan on its way through the driver.
struct Execution<'a> {
    driver: &'a dyn Driver,
    range: &'a mut AddressRanges,
    chunk_size: Bytes,
    arena: ArenaId,
    stream: StreamId,
    parts: Parts<'a>,
}

impl Execution<'_> {
    fn run(&mut self, mut steps: &[Step]) -> Result<()> {
        while !steps.is_empty() {
            let run;
            (run, steps) = steps.split_at(run_length(steps));
            if is_timed(&run[0]) {
                let began = Instant::now();
                let called = self.call_driver(run);
                self.parts.journal.count_driver_time(began.elapsed());
                called?;
            } else {
                self.call_driver(run)?;
            }
            for step in run {
                self.enter_in_books(step);
            }
        }
        Ok(())
    }

    fn books(&self) -> &Arena {
        self.parts.space.arena(self.arena)
    }

    fn chunk_at(&self, slot: Slot) -> ChunkId {
        self.books().backing(slot).chunk().expect("a plan names a slot that has a chunk")
    }

    fn call_driver(&mut self, run: &[Step]) -> Result<()> {
        let (driver, chunk_size) = (self.driver, self.chunk_size);
        match run[0] {
            Step::Create => self.range.create(driver, self.books().next_chunk(), chunk_size)?,
            Step::CreateHome(slot) => self.range.create(driver, self.chunk_at(slot), chunk_size)?,
            Step::Release => {
                let chunk =
                    *self.books().spare_chunks().last().expect("a plan releases a chunk that is spare");
                // SAFETY: a spare chunk is mapped nowhere.
                unsafe { self.range.release(driver, chunk, chunk_size) }?;
            }
            Step::ReleaseHome(slot) => {
                assert!(!self.books().is_mapped(slot) && self.books().stale_count() == 0);
                // SAFETY: its home is not mapped, and the arena has no other address for any chunk.
                unsafe { self.range.release(driver, self.chunk_at(slot), chunk_size) }?;
            }
            Step::Map { slot, .. } | Step::MapHome(slot) => self.map(slot, run)?,
            Step::Unmap(slot) | Step::UnmapHome(slot) => self.unmap(Slots::at(slot, run.len() as u32))?,
            Step::Wait(mark) => {
                self.parts.fences.make_wait(self.stream, mark, self.parts.space, self.parts.journal)?;
            }
            Step::Move(motion) => self.copy(motion)?,
            Step::Claim(_)
            | Step::Vacate(_)
            | Step::Settle(_)
            | Step::Shift { .. }
            | Step::ExpectGrowth(_) => {}
        }
        Ok(())
    }

    fn map(&mut self, first: Slot, run: &[Step]) -> Result<(), DriverError> {
        let mut spare = self.books().spare_chunks().iter().rev();
        let mut chunks: SmallVec<[ChunkId; 16]> = SmallVec::new();
        for step in run {
            let (slot, chunk) = match *step {
                Step::Map { slot, source: Some(source) } => (slot, self.chunk_at(source)),
                Step::Map { slot, source: None } => {
                    (slot, *spare.next().expect("a plan maps a chunk that is spare"))
                }
                Step::MapHome(slot) => (slot, self.chunk_at(slot)),
                _ => unreachable!("a run has steps of one kind"),
            };
            assert!(self.books().has_address(slot) && !self.books().is_mapped(slot));
            chunks.push(chunk);
        }
        // SAFETY: the slots are unmapped. They are adjacent and have addresses, so they lie in one range.
        unsafe { self.range.map(self.driver, first, &chunks, self.chunk_size) }
    }

    fn unmap(&mut self, slots: Slots) -> Result<(), DriverError> {
        for slot in slots.iter() {
            let is_unused = match self.books().backing(slot) {
                Backing::Stale { last_use, .. } => self.parts.space.timeline().is_finished(last_use),
                Backing::Home(_) => self.books().is_asleep(),
                Backing::Unmapped => false,
            };
            assert!(is_unused && self.books().is_mapped(slot));
        }
        // SAFETY: each slot is mapped. The host has seen its uses finish, or has put its pool to sleep.
        unsafe { self.range.unmap(self.driver, slots, self.chunk_size) }
    }

    fn copy(&mut self, motion: Move) -> Result<()> {
        let mut pieces_copied = 0;
        let result = self.parts.fences.stream(self.stream).while_alive(|queue| {
            for (from, to) in motion.copies() {
                // SAFETY: a move is of an unpinned block to claimed bytes, both at their chunks' only homes, in pieces
                // that do not overlap themselves, and after waits for every other stream's uses.
                let copy = || unsafe { self.range.copy(self.driver, from, to, queue) };
                if pieces_copied == 0 { copy() } else { retry(copy) }?;
                pieces_copied += 1;
            }
            Ok::<_, DriverError>(())
        });
        match result {
            // A block that slides over itself is now whole at neither address.
            Err(Error::Driver(error)) if pieces_copied > 0 => Err(error.into_lost().into()),
            result => result,
        }
    }

    fn enter_in_books(&mut self, step: &Step) {
        let moved = if self.parts.journal.has_listeners() { self.blocks_moved_by(step) } else { Vec::new() };
        let mut cost =
            Cost { moved_blocks: self.parts.space.apply(self.arena, self.stream, step), ..Cost::default() };
        step.charge(self.chunk_size, &mut cost);
        self.parts.journal.count_cost(cost);

        let size = self.chunk_size as i64;
        match *step {
            Step::Create | Step::CreateHome(_) => {
                self.parts.journal.count_reserved(self.arena, self.chunk_size);
                self.report_chunk(EventKind::Reserve, None, size);
            }
            Step::Release | Step::ReleaseHome(_) => {
                self.parts.journal.count_released(self.arena, self.chunk_size);
                self.report_chunk(EventKind::Release, None, -size);
            }
            Step::Map { slot, .. } | Step::MapHome(slot) => {
                self.report_chunk(EventKind::Map, Some(slot), size)
            }
            Step::Unmap(slot) | Step::UnmapHome(slot) => {
                self.report_chunk(EventKind::Unmap, Some(slot), -size)
            }
            _ => {}
        }
        for (block, from) in moved {
            self.report_move(block, from);
        }
    }

    /// The blocks that `step` will give another address, with the one that they have now.
    fn blocks_moved_by(&self, step: &Step) -> Vec<(BlockId, Offset)> {
        let block = |span| BlockId { arena: self.arena, span };
        match *step {
            Step::Move(motion) => vec![(block(motion.block), motion.from.start)],
            Step::Shift { from, .. } => {
                let mut moved = Vec::new();
                for (id, span) in self.books().spans() {
                    if matches!(span.state, State::Live { .. })
                        && span.extent().overlaps(from.extent(self.chunk_size))
                    {
                        moved.push((block(id), span.offset));
                    }
                }
                moved
            }
            _ => Vec::new(),
        }
    }

    fn report_chunk(&mut self, kind: EventKind, slot: Option<Slot>, size: i64) {
        let address = slot.map_or(0, |slot| self.range.address_of(slot.start(self.chunk_size)));
        self.parts.journal.emit(kind, Subject { address, size, pool: self.parts.pool, ..Subject::default() });
    }

    fn report_move(&mut self, block: BlockId, from: Offset) {
        let span = self.parts.space.block(block);
        let subject = Subject {
            address: self.range.address_of(span.offset),
            size: span.size as i64,
            stream: Some(self.parts.fences.stream(self.stream).id()),
            pool: self.parts.pool,
            external: matches!(span.state, State::Live { flags, .. } if flags.contains(BlockFlags::EXTERNAL)),
        };
        let kind = EventKind::Move { block: block.number(), from: self.range.address_of(from) };
        self.parts.journal.emit(kind, subject);
    }
}
