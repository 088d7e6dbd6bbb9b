//! Growing and remapping: completing a window of addresses from whole chunks.

mod back;
mod choose;
mod survey;

pub(crate) use self::choose::{Evict, Supply, Window};
pub(crate) use self::survey::{Depth, Standing, Survey};
use crate::space::Space;
use crate::units::{ArenaId, Bytes};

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
