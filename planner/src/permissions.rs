//! What a plan may do at this moment.

use crate::space::Space;
use crate::units::Bytes;

/// What the heap allows a plan to do, besides growing within the capacity. Any combination is valid.
///
/// The [`Rules`](crate::Rules), and an arena that is frozen, restrict plans further.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Permissions {
    /// Free chunks may change home within their arena.
    pub remap: bool,
    /// Slots may be unmapped and chunks released, which includes those that other arenas give up.
    pub unmap: bool,
    /// A stream, or the host, may be made to wait.
    pub wait: bool,
    /// Movable blocks may get another address.
    pub copy: bool,
    /// Another stream's free bytes may be taken. Without this only the asking stream's own are.
    pub share: bool,
    /// An arena may ask for another range of addresses.
    pub extend: bool,
    /// The whole device has been idle since the program last knew a movable block's address. A move then waits only
    /// for the work that the books know of, and not for all that the block's stream has queued.
    pub movable_blocks_are_idle: bool,
    /// The most that the driver has shown it will let the heap reserve.
    pub ceiling: Bytes,
}

impl Permissions {
    /// No restriction, and no knowledge that movable blocks are idle.
    pub const ALL: Self = Self {
        remap: true,
        unmap: true,
        wait: true,
        copy: true,
        share: true,
        extend: true,
        movable_blocks_are_idle: false,
        ceiling: Bytes::MAX,
    };

    /// What is left while a graph is being captured: growing, and taking bytes that others have finished with.
    pub const CAPTURE: Self = Self { remap: false, unmap: false, wait: false, copy: false, ..Self::ALL };

    /// The most that may be reserved.
    pub(crate) fn limit(self, space: &Space) -> Bytes {
        space.rules().capacity.min(self.ceiling)
    }

    /// Whether a stale slot that is still in use can be got rid of, by waiting and then unmapping it.
    pub(crate) fn may_drain(self) -> bool {
        self.unmap && self.wait
    }
}
