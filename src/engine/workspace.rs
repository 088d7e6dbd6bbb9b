//! What the slow path works on: the heap itself, or a [dry run](super::dry_run) on a copy of its books.

use vmheap_planner::{ArenaId, BlockId, Bytes, Cost, Permissions, Plan, Planner, Policy, Space};

use super::fences::Poll;
use super::journal::Journal;
use super::restrictions::Restrictions;
use super::wait::Attempt;
use super::{State, trim};
use crate::error::Result;

/// What the slow path needs of the heap.
pub(super) trait Workspace {
    fn space(&self) -> &Space;

    fn space_mut(&mut self) -> &mut Space;

    fn policy(&self) -> &Policy;

    fn restrictions(&self) -> Restrictions;

    fn planner(&self, permissions: Permissions) -> Planner<'_> {
        Planner::new(self.space(), self.policy(), permissions)
    }

    /// The driver work of this call so far.
    fn spent(&self) -> Cost;

    /// Frees a block that was placed and never handed out.
    fn give_back(&mut self, block: BlockId);

    /// Returns whether any work was seen to have finished.
    fn poll(&mut self, how: Poll) -> Result<bool>;

    /// Carries out a plan that is meant to leave `room` free bytes in a row.
    fn execute(&mut self, plan: &Plan, permissions: Permissions, room: Bytes) -> Attempt<()>;

    /// Gives an arena a range of at least `slots` slots. Returns whether there were addresses for it.
    fn extend(&mut self, arena: ArenaId, slots: u32, permissions: Permissions) -> Result<bool>;

    /// How much more the device has, if it has a limit of its own. It is not less than `wanted` if that much can be had.
    fn room_on_device(&self, wanted: Bytes) -> Result<Option<Bytes>>;

    /// Makes room for the driver's own needs: unmaps stale slots, and releases free chunks down to `permissions.ceiling`.
    fn relieve_driver(&mut self, permissions: Permissions) -> Attempt<()>;

    /// Where the heap's metrics are kept. A dry run has none.
    fn journal(&mut self) -> Option<&mut Journal> {
        None
    }
}

impl Workspace for State {
    fn space(&self) -> &Space {
        &self.space
    }

    fn space_mut(&mut self) -> &mut Space {
        &mut self.space
    }

    fn policy(&self) -> &Policy {
        &self.policy
    }

    fn restrictions(&self) -> Restrictions {
        State::restrictions(self)
    }

    fn spent(&self) -> Cost {
        self.journal.call().cost
    }

    fn give_back(&mut self, block: BlockId) {
        let freed = self.space.free(block);
        self.note_stamp(freed.stream);
    }

    fn poll(&mut self, how: Poll) -> Result<bool> {
        State::poll(self, how)
    }

    fn execute(&mut self, plan: &Plan, permissions: Permissions, room: Bytes) -> Attempt<()> {
        State::execute(self, plan, permissions, room)
    }

    fn extend(&mut self, arena: ArenaId, slots: u32, permissions: Permissions) -> Result<bool> {
        State::extend(self, arena, slots, permissions)
    }

    fn room_on_device(&self, wanted: Bytes) -> Result<Option<Bytes>> {
        if self.is_capturing() {
            return Ok(None);
        }
        match self.executor.free_on_device()? {
            Some(free) if free < wanted && self.executor.driver_would_grant(wanted)? => Ok(Some(wanted)),
            free => Ok(free),
        }
    }

    fn relieve_driver(&mut self, permissions: Permissions) -> Attempt<()> {
        trim::relieve_driver(self, permissions)
    }

    fn journal(&mut self) -> Option<&mut Journal> {
        Some(&mut self.journal)
    }
}
