//! Buffers that are freed and asked for again, a little larger each time.
//!
//! Batches sorted by length do that, and so does a result that is concatenated to itself. The freed span is
//! just too short. If a gap lies above it, one more chunk mends that. But if a small block has landed there,
//! every chunk of the buffer has to be remapped, and the next small block lands above it again.
//!
//! So a huge request that has outgrown a span is moved once, to where it has addresses to spare on both sides. From
//! then on the arena carves blocks that large from the high end of their span. What is left of a chunk is
//! then below the buffer, and small blocks do not get in its way.
//!
//! ```text
//! │ gap │ small │ free │       buffer       │ gap, to grow into │
//! ```

use super::choose::Window;
use super::supply::Supply;
use super::survey::Survey;
use crate::units::{Bytes, Extent};

/// A span that is short by less than this share of the request is taken for the buffer's last size.
const SIZE_PER_GROWTH: Bytes = 16;

impl Survey<'_> {
    /// Whether completing `window` would remap most of a span that is nearly as large.
    pub(crate) fn is_outgrown(&self, window: Window, supply: Supply) -> bool {
        let (size, chunk) = (window.extent.size(), self.arena.chunk_size());
        let remaps_most =
            window.maps > supply.allowed.saturating_mul(2) && u64::from(window.maps) * chunk > size / 2;
        supply.remap
            && self.arena.is_huge(size)
            && remaps_most
            && self.stretches.iter().any(|stretch| stretch.extent.size() > size - size / SIZE_PER_GROWTH)
    }

    /// A window that leaves the block below it room to double, and has as much above.
    pub(crate) fn choose_spacious(&self, size: Bytes, supply: Supply) -> Option<Window> {
        let chunk = self.arena.chunk_size();
        let run = self.runs.iter().find(|run| run.size() / 3 >= size + chunk)?;
        let middle = Extent::at((run.start + size).align_up(chunk), size);
        Survey { runs: vec![middle], ..self.clone() }.choose(size, Supply { extend: false, ..supply })
    }
}
