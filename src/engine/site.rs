//! Where the slow path runs: on the heap, or in a rehearsal on a copy of its books, so that `plan`
//! reports exactly what `compact_for` would do.

use vmheap_planner::{BlockFlags, Bytes, Cost, Marks, Plan, PoolId, Space, StreamId};

use crate::error::Result;

/// An asker, as the books know it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Client {
    pub(super) pool: PoolId,
    pub(super) stream: StreamId,
    pub(super) flags: BlockFlags,
    /// What was reserved when the driver refused more during this call.
    pub(super) ceiling: Bytes,
}

impl Client {
    #[inline]
    pub(super) fn new(pool: PoolId, stream: StreamId, flags: BlockFlags) -> Self {
        Self { pool, stream, flags, ceiling: Bytes::MAX }
    }
}

/// How many streams to ask about their progress.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Poll {
    None,
    Few,
    All,
}

/// How far a plan got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    Done,
    /// The driver would not create a chunk. Those that it did create are spare.
    Refused,
    /// It was not begun.
    OverBudget,
}

pub(super) trait Site {
    fn space(&mut self) -> &mut Space;

    fn may_copy(&self) -> bool;

    /// Readies a pool for planning, again after each wait.
    fn admit(&mut self, pool: PoolId) -> Result<()>;

    /// Follows up on a stream's open epoch having gone into the books.
    fn note_stamp(&mut self, stream: StreamId);

    /// Returns whether any work was seen to have finished.
    fn poll(&mut self, how: Poll) -> Result<bool>;

    /// Carries out a plan that is meant to leave `room` free bytes in a row.
    fn carry_out(&mut self, plan: &Plan, room: Bytes) -> Result<Outcome>;

    fn host_wait(&mut self, marks: &Marks) -> Result<()>;
}

/// A copy of the books, on which the driver does as it is told and streams finish only when waited for.
pub(super) struct Rehearsal {
    pub(super) space: Space,
    pub(super) may_copy: bool,
    pub(super) cost: Cost,
}

impl Site for Rehearsal {
    fn space(&mut self) -> &mut Space {
        &mut self.space
    }

    fn may_copy(&self) -> bool {
        self.may_copy
    }

    fn admit(&mut self, _: PoolId) -> Result<()> {
        Ok(())
    }

    fn note_stamp(&mut self, _: StreamId) {}

    fn poll(&mut self, _: Poll) -> Result<bool> {
        Ok(false)
    }

    fn carry_out(&mut self, plan: &Plan, _: Bytes) -> Result<Outcome> {
        self.cost += plan.cost(self.space.arena(plan.arena).chunk_size());
        self.space.charge(plan);
        self.cost.moved_blocks += self.space.rehearse(plan);
        Ok(Outcome::Done)
    }

    fn host_wait(&mut self, marks: &Marks) -> Result<()> {
        for mark in marks.iter() {
            self.cost.host_waits += 1;
            self.space.finish(mark);
        }
        Ok(())
    }
}
