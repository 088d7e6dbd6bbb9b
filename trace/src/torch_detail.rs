//! PyTorch's segments, blocks and source lines, which the `vmheap` command draws its report from.

use std::sync::Arc;

/// What a snapshot says beyond its figures.
#[derive(Clone, Debug, Default)]
pub struct Detail {
    /// What PyTorch held from each index into the rows onwards. The first index is 0.
    pub reserved: Vec<(usize, u64)>,
    /// PyTorch's memory at the last request that failed, worked out from the events.
    pub state_at_last_oom: Option<MemoryState>,
    /// PyTorch's memory when the snapshot was taken.
    pub final_state: MemoryState,
    /// By index into the rows, ascending.
    pub(crate) stacks: Vec<(u32, Stack)>,
}

impl Detail {
    /// Where the `Alloc` or `Oom` at this index into the rows was requested, if the snapshot says.
    pub fn stack(&self, row: usize) -> Option<&Stack> {
        let found = self.stacks.binary_search_by_key(&row, |&(row, _)| row as usize).ok()?;
        Some(&self.stacks[found].1)
    }
}

/// PyTorch's memory on one device at one moment.
#[derive(Clone, Debug, Default)]
pub struct MemoryState {
    /// Its segments, by address.
    pub segments: Vec<RecordedSegment>,
}

impl MemoryState {
    /// Bytes held from the driver.
    pub fn reserved_bytes(&self) -> u64 {
        total(self.segments.iter().map(|segment| segment.bytes))
    }

    /// Bytes in live blocks, as rounded.
    pub fn allocated_bytes(&self) -> u64 {
        total(self.blocks().filter(|block| !block.awaiting).map(|block| block.bytes))
    }

    /// Bytes freed but still awaiting another stream.
    pub fn awaiting_bytes(&self) -> u64 {
        total(self.blocks().filter(|block| block.awaiting).map(|block| block.bytes))
    }

    /// Bytes held and not in use.
    pub fn free_bytes(&self) -> u64 {
        total(self.segments.iter().map(RecordedSegment::free_bytes))
    }

    /// The largest free piece of any segment.
    pub fn largest_free_bytes(&self) -> u64 {
        self.segments.iter().flat_map(RecordedSegment::gaps).max().unwrap_or(0)
    }

    fn blocks(&self) -> impl Iterator<Item = &RecordedBlock> {
        self.segments.iter().flat_map(|segment| &segment.blocks)
    }
}

/// One piece of memory that PyTorch got from the driver. It can go back only when wholly free.
#[derive(Clone, Debug)]
pub struct RecordedSegment {
    /// Its first address.
    pub address: u64,
    /// Its size.
    pub bytes: u64,
    /// The blocks in use, by address. The rest is free.
    pub blocks: Vec<RecordedBlock>,
}

impl RecordedSegment {
    /// Bytes in no block.
    pub fn free_bytes(&self) -> u64 {
        total(self.gaps())
    }

    fn gaps(&self) -> impl Iterator<Item = u64> {
        let ends = self.blocks.iter().map(|block| block.address.saturating_add(block.bytes));
        let starts = self.blocks.iter().map(|block| block.address);
        let from = [self.address].into_iter().chain(ends);
        let to = starts.chain([self.address.saturating_add(self.bytes)]);
        from.zip(to).map(|(from, to)| to.saturating_sub(from))
    }
}

/// A block in use.
#[derive(Clone, Debug)]
pub struct RecordedBlock {
    /// Its first address.
    pub address: u64,
    /// Its size, as rounded.
    pub bytes: u64,
    /// Whether it has been freed and awaits another stream.
    pub awaiting: bool,
    /// Where it was allocated.
    pub stack: Option<Stack>,
}

/// Source lines, innermost first: the Python ones, or the C++ ones where there are none. Equal
/// stacks of one snapshot share their memory. Never empty.
pub type Stack = Arc<[Arc<Frame>]>;

/// One source line. The text is the snapshot's, so escape it before showing it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Frame {
    /// The file's path.
    pub file: Arc<str>,
    /// The line in it; 0 if unknown.
    pub line: u64,
    /// The function's name.
    pub function: Arc<str>,
}

pub(crate) fn total(bytes: impl Iterator<Item = u64>) -> u64 {
    bytes.fold(0, u64::saturating_add)
}
