//! The explanation that comes with running out of memory.

use std::fmt;

use bytesize::ByteSize;

/// What was asked for, where the memory is, and what would help. Sizes are in bytes, and
/// `live + awaiting + free == reserved`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OutOfMemory {
    /// The request, or the total of the batch.
    pub requested: u64,
    /// The most that the heap may reserve.
    pub capacity: u64,
    /// What it has reserved.
    pub reserved: u64,
    /// In blocks.
    pub live: u64,
    /// Freed, but perhaps still in use by a stream or a graph.
    pub awaiting: u64,
    /// In free spans.
    pub free: u64,
    /// The asking stream's largest free span.
    pub largest_free: u64,
    /// The part of `free` that shares chunks with blocks, and so cannot be remapped.
    pub stranded: u64,
    /// The part of `free` that other pools keep for their graphs.
    pub private: u64,
    /// The blocks that strand the most, worst first.
    pub obstacles: Vec<Obstacle>,
    /// What would help, most promising first.
    pub remedies: Vec<Remedy>,
}

/// A block that keeps free bytes from being remapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Obstacle {
    /// Where it is.
    pub address: u64,
    /// Its rounded size.
    pub size: u64,
    /// The free bytes beside it, in its chunks.
    pub strands: u64,
}

/// Something that would help a request to succeed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Remedy {
    /// The driver refused memory below the capacity: something else holds part of the device.
    FreeTheDevice,
    /// A capture is open, so the heap can only grow.
    EndTheCapture,
    /// `FLAGS_vmm_remap` is off.
    EnableRemapping,
    /// Blocks that could be copied would be enough: make them [`Movable`](crate::Movable), unpin
    /// them, and allow compaction.
    MovableBlocks,
    /// Smaller chunks would strand less.
    SmallerChunks,
    /// Graphs keep memory that would be enough.
    DropGraphs,
    /// There is memory enough, but no stretch of the pool's addresses that large. The process's limit cut
    /// them short, or it has many pools, or blocks are scattered all over them.
    MoreAddresses,
    /// A larger device or limit, or fewer live blocks.
    MoreCapacity {
        /// How much more would do.
        bytes: u64,
    },
}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            requested, capacity, reserved, live, awaiting, free, largest_free, stranded, private, ..
        } = *self;
        let [requested, capacity, reserved, live, awaiting, free, largest_free, stranded] =
            [requested, capacity, reserved, live, awaiting, free, largest_free, stranded].map(ByteSize);
        write!(
            f,
            "out of memory: cannot allocate {requested:.2}. Of a capacity of {capacity:.2}, {reserved:.2} is "
        )?;
        write!(
            f,
            "reserved: {live:.2} live, {awaiting:.2} awaiting streams or graphs, and {free:.2} free. "
        )?;
        write!(
            f,
            "The largest free span is {largest_free:.2}, and {stranded:.2} is stranded in partly used chunks"
        )?;
        for (nth, block) in self.obstacles.iter().take(3).enumerate() {
            let (lead, size) = (if nth == 0 { ":" } else { "," }, ByteSize(block.size));
            write!(
                f,
                "{lead} {:.2} by the {size:.2} block at {:#x}",
                ByteSize(block.strands),
                block.address
            )?;
        }
        if private > 0 {
            write!(f, ". Other pools keep {:.2} free for their graphs", ByteSize(private))?;
        }
        for (nth, remedy) in self.remedies.iter().enumerate() {
            write!(f, "{}{remedy}", if nth == 0 { ". What would help: " } else { "; or " })?;
        }
        f.write_str(".")
    }
}

impl std::error::Error for OutOfMemory {}

impl fmt::Display for Remedy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::FreeTheDevice => {
                "stopping whatever else holds memory on the device, since the driver refused more"
            }
            Self::EndTheCapture => "trimming before the capture, during which the heap can only grow",
            Self::EnableRemapping => "remapping (FLAGS_vmm_remap=true)",
            Self::MovableBlocks => "movable blocks, unpinned and with compaction allowed",
            Self::SmallerChunks => "smaller chunks (FLAGS_vmm_chunk_size_in_mb)",
            Self::DropGraphs => "dropping graphs, or putting their pools to sleep",
            Self::MoreAddresses => "more addresses: a higher limit (ulimit -v), fewer pools, or a fresh pool",
            Self::MoreCapacity { bytes } => return write!(f, "about {:.2} more capacity", ByteSize(*bytes)),
        })
    }
}
