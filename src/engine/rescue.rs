//! Counting [rescued requests](crate::Metrics::rescued_requests): those that growing alone could not have served.
//!
//! It only watches. It goes by the driver's last answer about free memory, since counting must not cost a driver call.

use vmheap_planner::{Bytes, Permissions, Plan, Request, Step};

use super::workspace::Workspace;

/// Whether one call has moved memory because it could not grow.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Rescue {
    is_under_way: bool,
}

impl Rescue {
    /// `plan` is about to run for `request`, in a call that may reserve up to `ceiling`.
    pub(super) fn note_plan(
        &mut self,
        workspace: &mut impl Workspace,
        request: Request,
        plan: &Plan,
        ceiling: Bytes,
    ) {
        let moves_memory = |step: &Step| matches!(step, Step::Vacate(_) | Step::Move(_) | Step::Shift { .. });
        if !self.is_under_way
            && plan.steps.iter().any(moves_memory)
            && let Some(journal) = workspace.journal()
        {
            let ceiling = journal.device_ceiling().min(ceiling);
            self.is_under_way = !growing_would_serve(workspace, request, ceiling);
        }
    }

    /// All the call's requests have been placed.
    pub(super) fn note_success(&mut self, workspace: &mut impl Workspace) {
        if std::mem::take(&mut self.is_under_way)
            && let Some(journal) = workspace.journal()
        {
            journal.count_rescue();
        }
    }
}

/// Only a close call takes a look at the free spans.
fn growing_would_serve(workspace: &impl Workspace, request: Request, ceiling: Bytes) -> bool {
    let space = workspace.space();
    let chunk_size = space.arena(request.arena).chunk_size();
    let room = ceiling.min(space.rules().capacity).saturating_sub(space.reserved());
    if room >= request.size.next_multiple_of(chunk_size) {
        return true;
    }
    if room < chunk_size && !space.is_shared() {
        return false;
    }
    // A free span at the edge of the mapped memory, or another stream's, may make up the rest.
    let growing = Permissions { ceiling, remap: false, unmap: false, copy: false, ..Permissions::ALL };
    workspace.planner(growing).shortfall(request) == Some(0)
}
