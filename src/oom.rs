//! The explanation that comes with running out of memory.
//!
//! The message is for somebody whose job has just died, so it goes from the most useful to the least: the diagnosis, what
//! would help, the figures, and then addresses. The PyTorch layer relies on the diagnosis being the whole first sentence.

use std::fmt;

use bytesize::ByteSize;

/// What was asked for, where the memory is, and what would help. Sizes are in bytes, and
/// `live + awaiting + free == reserved`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OutOfMemory {
    /// Why the request failed.
    pub diagnosis: Diagnosis,
    /// The request, or the total of the batch.
    pub requested: u64,
    /// The most that the heap may reserve.
    pub capacity: u64,
    /// What sets that capacity.
    pub limit: Limit,
    /// The part of the capacity that the driver cannot supply, because other programs or the CUDA context hold it.
    pub held_by_others: u64,
    /// What the heap has reserved.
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

/// Why a request failed. Sizes are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Diagnosis {
    /// The live blocks and the request exceed the memory that the heap can have, so no allocator could have served it.
    #[non_exhaustive]
    TooLittleMemory {
        /// By how much they exceed it.
        short: u64,
    },
    /// They would fit, but for freed memory that streams or graphs still hold.
    #[non_exhaustive]
    HeldBack {
        /// How much of that memory the request needs.
        short: u64,
    },
    /// Enough memory is unused, in pieces that could not be joined.
    #[non_exhaustive]
    Fragmentation {
        /// What is free, or could still be reserved.
        unused: u64,
    },
    /// There is memory enough, but no stretch of addresses to map it at.
    TooFewAddresses,
    /// The driver ran out of memory for its own needs, such as page tables.
    DriverRefused,
}

/// What sets a heap's capacity.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Limit {
    /// The size of the device.
    Device,
    /// [`Config::capacity`](crate::Config::capacity), or `FLAGS_gpu_memory_limit_mb`.
    Configured,
    /// This share of the device, from [`set_memory_fraction`](crate::Heap::set_memory_fraction) or PyTorch's
    /// `per_process_memory_fraction`.
    MemoryFraction(f64),
}

/// The heap never reports a fraction that is not a number.
impl Eq for Limit {}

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
    /// A memory fraction keeps enough of the device from the heap.
    RaiseMemoryFraction,
    /// A larger device or limit, or fewer live blocks.
    MoreCapacity {
        /// How much more would do.
        bytes: u64,
    },
}

/// How many obstacles the message names.
const OBSTACLES_SHOWN: usize = 3;

fn size(bytes: u64) -> String {
    format!("{:.2}", ByteSize(bytes))
}

impl OutOfMemory {
    fn write_diagnosis(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.diagnosis {
            Diagnosis::TooLittleMemory { short } => write!(f, "not fragmentation: {} short", size(short))?,
            Diagnosis::HeldBack { short } => write!(
                f,
                "not fragmentation: {} short while streams or graphs hold {} of freed memory",
                size(short),
                size(self.awaiting + self.private)
            )?,
            Diagnosis::Fragmentation { unused } => {
                write!(f, "fragmentation: {} is unused, but in pieces that cannot be joined", size(unused))?;
            }
            Diagnosis::TooFewAddresses => f.write_str("not fragmentation: too few virtual addresses")?,
            Diagnosis::DriverRefused => f.write_str("not fragmentation: the driver itself has run out")?,
        }
        let capacity = size(self.capacity);
        match self.limit {
            Limit::Device => {}
            Limit::Configured => write!(f, ", under a configured limit of {capacity}")?,
            Limit::MemoryFraction(fraction) => {
                let rounded = (fraction * 1e4).round() / 1e4;
                write!(f, ", under a memory fraction of {rounded} ({capacity})")?;
            }
        }
        f.write_str(".")
    }

    fn write_figures(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            " The request was for {}. Of a capacity of {}, {} is reserved: {} live, {} awaiting streams or graphs, and \
             {} free.",
            size(self.requested),
            size(self.capacity),
            size(self.reserved),
            size(self.live),
            size(self.awaiting),
            size(self.free),
        )?;
        if self.held_by_others > 0 {
            let held = size(self.held_by_others);
            write!(f, " Other programs, and the CUDA context, hold {held} of that capacity.")?;
        }
        if self.private > 0 {
            write!(f, " Other pools keep {} free for their graphs.", size(self.private))?;
        }
        write!(
            f,
            " The largest free span is {}, and {} is stranded in partly used chunks",
            size(self.largest_free),
            size(self.stranded)
        )?;
        for (nth, block) in self.obstacles.iter().take(OBSTACLES_SHOWN).enumerate() {
            let lead = if nth == 0 { ":" } else { "," };
            write!(
                f,
                "{lead} {} by the {} block at {:#x}",
                size(block.strands),
                size(block.size),
                block.address
            )?;
        }
        f.write_str(".")
    }
}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("out of memory: ")?;
        self.write_diagnosis(f)?;
        if !self.remedies.is_empty() {
            let remedies: Vec<String> = self.remedies.iter().map(Remedy::to_string).collect();
            write!(f, " What would help: {}.", remedies.join("; or "))?;
        }
        self.write_figures(f)
    }
}

impl std::error::Error for OutOfMemory {}

impl fmt::Display for Remedy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::FreeTheDevice => {
                "stopping whatever else holds memory on the device, since the driver refused more"
            }
            Self::EndTheCapture => {
                "trimming before the capture (empty_cache, under PyTorch), since during it the heap can only grow"
            }
            Self::EnableRemapping => "remapping (FLAGS_vmm_remap=true)",
            Self::MovableBlocks => {
                "movable blocks, unpinned and with compaction allowed (PyTorch's tensors cannot be movable)"
            }
            Self::SmallerChunks => "smaller chunks (FLAGS_vmm_chunk_size_in_mb)",
            Self::DropGraphs => "dropping graphs, or putting their pools to sleep",
            Self::MoreAddresses => "more addresses: a higher limit (ulimit -v), fewer pools, or a fresh pool",
            Self::RaiseMemoryFraction => "a higher memory fraction",
            Self::MoreCapacity { bytes } => return write!(f, "about {} more capacity", size(*bytes)),
        })
    }
}
