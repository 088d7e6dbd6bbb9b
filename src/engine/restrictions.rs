//! What the heap's situation lets a plan do.

use vmheap_planner::{Marks, Permissions, Plan, PoolId, Space, Step};

/// How much is at stake for the call that plans.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Urgency {
    #[default]
    Routine,
    /// The program has asked for memory to be given back, or a request would otherwise fail. If
    /// [`graphs_may_use_free_memory`](Restrictions::graphs_may_use_free_memory), the device has been idle since.
    LastResort,
}

/// The facts from which a plan's [`Permissions`] follow.
#[derive(Clone, Copy, Debug)]
pub(super) struct Restrictions {
    /// A capture is open, so the heap may only grow.
    pub(super) is_capturing: bool,
    /// Compaction is off, by the flag or by a guard.
    pub(super) forbids_copying: bool,
    /// The program follows PyTorch's rules, under which a private pool's memory never changes stream.
    pub(super) pytorch_semantics: bool,
    /// Under those rules a graph does not say which memory it uses, and may go on using a block that has been freed.
    /// PyTorch keeps such memory mapped and private to its stream until it empties its cache, so the heap does too.
    pub(super) graphs_may_use_free_memory: bool,
    /// See [`EndedPins`](super::ended_pins::EndedPins).
    pub(super) movable_blocks_are_idle: bool,
}

impl Restrictions {
    /// What a plan for `pool` may do.
    pub(super) fn permissions(self, space: &Space, pool: PoolId, urgency: Urgency) -> Permissions {
        let mut may = Permissions {
            copy: !self.forbids_copying,
            movable_blocks_are_idle: self.movable_blocks_are_idle,
            ..Permissions::ALL
        };
        if self.pytorch_semantics && space.arena(pool.large()).is_frozen() {
            may.share = false;
        }
        if self.graphs_may_use_free_memory && (urgency == Urgency::Routine || self.is_capturing) {
            may = Permissions { share: false, unmap: false, wait: false, copy: false, ..may };
        }
        if self.is_capturing {
            may = Permissions { remap: false, unmap: false, wait: false, copy: false, ..may };
        }
        may
    }

    /// The waits of `plan` that the host must do before the plan can run.
    ///
    /// PyTorch hands one stream's memory to another only after the host has waited. A program may rely on that, by
    /// using a new tensor first on a stream that never waits for the one that allocated it.
    ///
    /// A plan that moves blocks waits for all the work so far of their streams. The host can never catch up with that,
    /// since more may have been queued by the time that it has the lock again. So such a plan waits on the device, and
    /// the host waits [afterwards](Self::host_waits_after).
    pub(super) fn host_waits_before(self, plan: &Plan, space: &Space) -> Marks {
        let mut marks = Marks::default();
        if moves_blocks(plan) {
            return marks;
        }
        for step in &plan.steps {
            if let Step::Wait(mark) = *step
                && self.pytorch_semantics
                && !space.timeline().is_finished(mark)
            {
                marks.add(mark);
            }
        }
        marks
    }

    /// The work that the host must see finish once `plan` has run. A new tensor that is first used on another stream
    /// would otherwise overwrite a moved block before it has been copied.
    pub(super) fn host_waits_after(self, plan: &Plan, space: &Space) -> Marks {
        let must_wait = self.pytorch_semantics && moves_blocks(plan);
        space.timeline().outstanding(plan.stream).filter(|_| must_wait).into_iter().collect()
    }

    /// Whether waiting for the device and planning as a last resort would allow more.
    pub(super) fn last_resort_allows_more(self) -> bool {
        self.graphs_may_use_free_memory && !self.is_capturing
    }
}

fn moves_blocks(plan: &Plan) -> bool {
    plan.steps.iter().any(|step| matches!(step, Step::Move(_) | Step::Shift { .. }))
}
