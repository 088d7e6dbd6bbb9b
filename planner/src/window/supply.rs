//! What a window may draw on.

use crate::space::Space;
use crate::units::{ArenaId, Bytes};

/// Where the chunks for a window may come from, besides the free ones.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Supply {
    /// Chunks that exist and have no address.
    pub(crate) spare: u32,
    /// Chunks that may be created.
    pub(crate) growth: u32,
    /// How many of those the policy prefers to remapping.
    pub(crate) allowed: u32,
    /// Free chunks may change home.
    pub(crate) remap: bool,
    /// Which stale slots may be unmapped to make way.
    pub(crate) evict: Evict,
    /// Stale slots will be wanted again, so one is unmapped only if no window avoids that.
    pub(crate) keep_stale: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Evict {
    Never,
    Finished,
    /// As if the host had waited. Such a window answers a question, and cannot be carried out.
    All,
}

impl Space {
    /// What `id` can draw on now for a request of `size`, if it may grow by `headroom` bytes.
    pub(crate) fn supply(&self, id: ArenaId, size: Bytes, headroom: Bytes) -> Supply {
        let arena = self.arena(id);
        let chunks = |bytes: Bytes| (bytes / arena.chunk_size()).min(arena.slot_count().into()) as u32;
        Supply {
            spare: arena.chunks.spare().len() as u32,
            growth: chunks(headroom),
            allowed: chunks(headroom.min(self.allowance(size))),
            remap: self.rules.remap && !arena.is_frozen() && !self.capturing,
            evict: if self.capturing { Evict::Never } else { Evict::Finished },
            keep_stale: self.rhythm.is_kept(),
        }
    }
}
