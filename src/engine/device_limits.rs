//! What one call learns when the device is fuller than the heap's capacity says.
//!
//! Other processes, and the driver itself, hold memory too. So before the heap grows it asks what is free:
//!
//! - If growing would leave the driver next to nothing, the heap remaps instead where it can. The driver needs memory
//!   for page tables, and to load kernels.
//! - If there is not enough at all, the heap plans under that ceiling. A request that cannot fit is then refused
//!   without first taking all that the device has.
//!
//! The driver may still refuse. If it refuses a chunk, what the heap holds becomes the ceiling. If it refuses anything
//! else, such as a mapping, the heap unmaps its stale slots and tries again, and then gives back more and more chunks.

use std::time::Instant;

use vmheap_planner::{Bytes, Permissions, Space};

use super::wait::Attempt;
use super::workspace::Workspace;
use crate::error::Result;

/// The share of the capacity that the heap would rather leave to the driver, and the most that this comes to.
const DRIVER_SHARE: Bytes = 256;
const MOST_FOR_DRIVER: Bytes = 256 << 20;
/// How often one call tries again when the driver has no memory for something other than a chunk. Each time it gives
/// back twice as many chunks, so in all that is a thousand.
const MOST_RETRIES: u32 = 11;

/// The memory that the heap would rather leave free on the device.
pub(super) fn drivers_share(space: &Space) -> Bytes {
    (space.rules().capacity / DRIVER_SHARE).min(MOST_FOR_DRIVER)
}

#[derive(Clone, Copy, Debug)]
pub(super) struct DeviceLimits {
    ceiling: Bytes,
    comfortable_ceiling: Bytes,
    /// How often the driver has had no memory for something other than a chunk.
    retries: u32,
    driver_needs_relief: bool,
}

impl DeviceLimits {
    /// Before the call has asked the driver anything.
    pub(super) const UNKNOWN: Self =
        Self { ceiling: Bytes::MAX, comfortable_ceiling: Bytes::MAX, retries: 0, driver_needs_relief: false };

    /// The most that the heap can reserve.
    pub(super) fn ceiling(&self) -> Bytes {
        self.ceiling
    }

    /// The most that it can reserve and still leave the driver its share.
    pub(super) fn comfortable_ceiling(&self) -> Bytes {
        self.comfortable_ceiling
    }

    /// Whether the device has had less than the call wanted and the driver's share.
    pub(super) fn is_nearly_full(&self) -> bool {
        self.comfortable_ceiling.min(self.ceiling) < Bytes::MAX
    }

    /// Returns whether the heap can grow by `growth` in comfort. If not, the limits are lower now.
    pub(super) fn ask_device(&mut self, workspace: &mut impl Workspace, growth: Bytes) -> Result<bool> {
        let asked_at = Instant::now();
        let Some(room) = workspace.room_on_device(growth)? else { return Ok(true) };
        let ceiling = workspace.space().reserved().saturating_add(room);
        if let Some(journal) = workspace.journal() {
            journal.count_driver_time(asked_at.elapsed());
            journal.note_device_ceiling(ceiling);
        }
        let space = workspace.space();
        let comfortable_room = room.saturating_sub(drivers_share(space));
        if growth <= comfortable_room {
            return Ok(true);
        }
        self.comfortable_ceiling = space.reserved() + comfortable_room;
        if growth > room {
            self.ceiling = self.ceiling.min(ceiling);
        }
        Ok(false)
    }

    /// The driver has run out of memory in a plan that would have left the heap with `planned` bytes reserved.
    pub(super) fn note_refusal(&mut self, space: &Space, planned: Bytes) {
        if space.reserved() < planned {
            // It refused a chunk. Those that it did create are spare, and the next plan uses them.
            self.ceiling = space.reserved();
            return;
        }
        self.retries += 1;
        self.driver_needs_relief = true;
        if self.retries > 1 {
            let to_give_back = space.rules().large_chunk << (self.retries - 2);
            self.ceiling = self.ceiling.min(space.reserved()).saturating_sub(to_give_back);
        }
    }

    /// Makes room for the driver, if it has refused something since the last time. Returns whether it is worth going on.
    pub(super) fn relieve_driver(
        &mut self,
        workspace: &mut impl Workspace,
        permissions: Permissions,
    ) -> Attempt<bool> {
        if !self.driver_needs_relief {
            return Ok(true);
        }
        if self.retries > MOST_RETRIES || (self.retries > 1 && !permissions.unmap) {
            return Ok(false);
        }
        // The first time, nothing is given back and nothing is waited for.
        workspace
            .relieve_driver(Permissions { wait: permissions.wait && self.retries > 1, ..permissions })?;
        self.driver_needs_relief = false;
        Ok(true)
    }
}
