//! A copy of the books to plan on. The driver does as it is told, and streams finish only when they are waited for.

use vmheap_planner::{ArenaId, BlockId, Bytes, Cost, Permissions, Plan, Policy, Space};

use super::fences::Poll;
use super::restrictions::Restrictions;
use super::wait::{Attempt, Stop, Wait};
use super::workspace::Workspace;
use crate::error::Result;

pub(super) struct DryRun {
    space: Space,
    policy: Policy,
    restrictions: Restrictions,
    cost: Cost,
}

impl DryRun {
    /// It takes time in proportion to the size of the books.
    pub(super) fn of(workspace: &impl Workspace) -> Self {
        Self {
            space: workspace.space().clone(),
            policy: workspace.policy().clone(),
            restrictions: workspace.restrictions(),
            cost: Cost::default(),
        }
    }

    /// Runs an operation as the engine would, again after each wait that it asks for.
    pub(super) fn run<T>(&mut self, mut operation: impl FnMut(&mut Self) -> Attempt<T>) -> Result<T> {
        loop {
            let marks = match operation(self) {
                Ok(answer) => return Ok(answer),
                Err(Stop::Failed(error)) => return Err(error),
                Err(Stop::Wait(Wait::Work(marks))) => {
                    self.restrictions.movable_blocks_are_idle = false;
                    self.cost.host_waits += marks.iter().count() as u64;
                    marks
                }
                Err(Stop::Wait(Wait::Device)) => {
                    self.restrictions.movable_blocks_are_idle = true;
                    self.cost.host_waits += 1;
                    self.space.timeline().all_outstanding()
                }
                Err(Stop::Wait(Wait::OtherThread)) => unreachable!("no other thread has this copy"),
            };
            for mark in marks.iter() {
                self.space.finish(mark);
            }
        }
    }
}

impl Workspace for DryRun {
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
        self.restrictions
    }

    fn spent(&self) -> Cost {
        self.cost
    }

    fn give_back(&mut self, block: BlockId) {
        self.space.free(block);
    }

    fn poll(&mut self, _: Poll) -> Result<bool> {
        Ok(false)
    }

    fn execute(&mut self, plan: &Plan, _: Permissions, _: Bytes) -> Attempt<()> {
        let host_waits = self.restrictions.host_waits_before(plan, &self.space);
        if !host_waits.is_empty() {
            return Err(Wait::Work(host_waits).into());
        }
        self.cost += plan.cost(self.space.arena(plan.arena).chunk_size());
        self.policy.note_plan(&self.space, plan);
        self.cost.moved_blocks += self.space.apply_all(plan);
        let host_waits = self.restrictions.host_waits_after(plan, &self.space);
        if host_waits.is_empty() { Ok(()) } else { Err(Wait::Work(host_waits).into()) }
    }

    /// The range is a large one, as a real one is while addresses are plentiful.
    fn extend(&mut self, id: ArenaId, slots: u32, _: Permissions) -> Result<bool> {
        self.space.add_range(id, slots.max(self.space.arena(id).unreserved().count() / 2));
        Ok(true)
    }

    fn room_on_device(&self, _: Bytes) -> Result<Option<Bytes>> {
        Ok(None)
    }

    /// Only the real call that this one continues can have been refused, and that will relieve the driver itself.
    fn relieve_driver(&mut self, _: Permissions) -> Attempt<()> {
        Ok(())
    }
}
