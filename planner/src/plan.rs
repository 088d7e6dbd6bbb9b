//! A plan is data: steps in one arena, each of which leaves the heap valid.
//!
//! A step makes driver calls of one kind or edits the books. Mapping only gives a chunk one more
//! address; its home changes in the books, where nothing can fail. So a plan that the driver cuts
//! short needs no undoing.

use crate::cost::Cost;
use crate::timeline::{Mark, Marks, StreamId};
use crate::units::{ArenaId, Bytes, Extent, Offset, Slot, Slots, SpanId};

/// One edit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Create a spare chunk: one with no address.
    Create,
    /// Release a spare chunk.
    Release,
    /// Map a chunk at an unmapped slot, which becomes stale.
    Map {
        /// Where.
        slot: Slot,
        /// The home of the chunk, or `None` for a spare one.
        twin: Option<Slot>,
    },
    /// Unmap a stale slot whose uses have finished. A chunk that loses its last address is spare.
    Unmap(Slot),
    /// Make the plan's stream wait, on the device, for another's work.
    Wait(Mark),
    /// Give free bytes to the plan's stream, as one span. Their uses have finished or been waited for.
    Claim(Extent),
    /// Take wholly free chunks out of their homes, which become stale.
    Vacate(Slots),
    /// Make stale slots the homes of their homeless chunks, and free to the plan's stream.
    Settle(Slots),
    /// Copy a block into claimed bytes.
    Move(Move),
    /// Give chunks new homes together with the blocks in them, copying nothing.
    Shift {
        /// Their homes. No block crosses either end, and the free bytes are claimed.
        from: Slots,
        /// The first of the stale slots where they are also mapped, in the same order.
        to: Slot,
    },
}

/// A block's change of address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Move {
    /// Which block.
    pub block: SpanId,
    /// Where it is.
    pub from: Extent,
    /// Where it will start. If that overlaps `from`, it is lower.
    pub to: Offset,
    /// The most that one copy carries, so that none overlaps itself.
    pub piece: Bytes,
}

impl Move {
    pub(crate) fn new(block: SpanId, from: Extent, to: Offset) -> Self {
        Self { block, from, to, piece: from.size().min(from.start.abs_diff(to)) }
    }

    /// Where it will be.
    pub fn destination(&self) -> Extent {
        Extent::at(self.to, self.from.size())
    }

    /// How many copies it takes.
    pub fn copy_count(&self) -> u64 {
        self.from.size().div_ceil(self.piece)
    }

    /// The source and destination of each copy, in the order that they must run.
    pub fn copies(&self) -> impl Iterator<Item = (Extent, Offset)> + use<> {
        let Self { from, to, piece, .. } = *self;
        (0..self.copy_count()).map(move |nth| {
            let done = nth * piece;
            (Extent::at(from.start + done, piece.min(from.size() - done)), to + done)
        })
    }
}

/// Steps to carry out in order, without letting go of the heap's lock.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    /// Where.
    pub arena: ArenaId,
    /// The stream that waits, copies and receives the memory.
    pub stream: StreamId,
    /// What to do.
    pub steps: Vec<Step>,
}

/// The next thing to do for a request, or towards some other goal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Route {
    /// After this, the hot path serves the request in the plan's arena.
    Room(Plan),
    /// Do this and ask again.
    Prepare(Plan),
    /// Let go of the lock, wait for this work and ask again.
    HostWait(Marks),
    /// Nothing would help.
    Exhausted,
}

impl Plan {
    pub(crate) fn new(arena: ArenaId, stream: StreamId) -> Self {
        Self { arena, stream, steps: Vec::new() }
    }

    pub(crate) fn unless_empty(
        arena: ArenaId,
        stream: StreamId,
        steps: impl Iterator<Item = Step>,
    ) -> Option<Self> {
        Some(Self { arena, stream, steps: steps.collect() }).filter(|plan| !plan.steps.is_empty())
    }

    pub(crate) fn wait_for(&mut self, marks: &Marks) {
        self.steps.extend(marks.iter().map(Step::Wait));
    }

    /// The driver work in it, given the arena's chunk size.
    pub fn cost(&self, chunk: Bytes) -> Cost {
        let mut cost = Cost::default();
        self.steps.iter().for_each(|step| step.charge(chunk, &mut cost));
        cost
    }
}

impl Step {
    /// Adds its work to `cost`, given the arena's chunk size.
    #[inline]
    pub fn charge(&self, chunk: Bytes, cost: &mut Cost) {
        match self {
            Self::Create => {
                cost.created += 1;
                cost.created_bytes += chunk;
            }
            Self::Release => cost.released += 1,
            Self::Map { .. } => {
                cost.mapped += 1;
                cost.mapped_bytes += chunk;
            }
            Self::Unmap(_) => cost.unmapped += 1,
            Self::Wait(_) => cost.stream_waits += 1,
            Self::Settle(slots) | Self::Shift { from: slots, .. } => {
                cost.settled_bytes += slots.extent(chunk).size();
            }
            Self::Move(motion) => {
                cost.moved_blocks += 1;
                cost.copies += motion.copy_count();
                cost.copied_bytes += motion.from.size();
            }
            Self::Claim(_) | Self::Vacate(_) => {}
        }
    }
}
