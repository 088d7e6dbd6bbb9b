//! Allocation traces for vmheap: formats, recorder and replay.
//!
//! A trace is a sequence of allocator calls. Replaying one needs no GPU and gives the same figures on any
//! machine, so a job's trace makes a regression test:
//!
//! ```
//! use vmheap::Config;
//! use vmheap_trace::{Replay, Trace};
//!
//! // From a file: Trace::open("job.csv.gz")? or Trace::open("job.pickle")?
//! let trace = Trace::read("op,id,bytes\nalloc,1,30000000\nfree,1\nalloc,2,50000000\n".as_bytes())?;
//! let outcome = Replay::sim(Config::default().with_capacity(64 << 20)).run(&trace)?;
//! assert!(outcome.oom.is_none() && outcome.peak_reserved_bytes <= 48 << 20);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! | To | Start at |
//! |---|---|
//! | read CSV or a PyTorch memory snapshot | [`Trace`] |
//! | run a trace, or find the smallest device for it | [`Replay`] |
//! | see what PyTorch's expandable segments would do with it | [`ExpandableSegments`] |
//! | record what a heap is asked to do | [`Recorder`] |
//! | write a trace of another allocator's calls | [`RowWriter`] |
//! | write a heap as a PyTorch memory snapshot | [`TorchSnapshot`] |

#![forbid(unsafe_code)]

// Each group uses only itself and those above it.

mod entry;
mod error;
mod frame;
mod options;
mod row;
mod torch_detail;
mod torch_recording;
mod trace;
mod warning;

mod builder;
mod pickle;
mod rerun;
mod sniff;

mod csv;
mod snapshot;

mod expandable;
mod input;
mod recorder;
mod replay;

pub use crate::csv::RowWriter;
pub use crate::entry::{Allocation, Entry};
pub use crate::error::{ReadError, ReadErrorKind};
pub use crate::expandable::{ExpandableOutcome, ExpandableSegments};
pub use crate::options::{Limits, ReadOptions};
pub use crate::recorder::{RecordError, Recorder};
pub use crate::replay::{BatchOutcome, Failure, Forecast, Outcome, Progress, Replay, ReplayError, Stall};
pub use crate::row::{Batch, BlockSlot, FenceSlot, GraphSlot, Op, PoolSlot, Row, StreamSlot};
pub use crate::snapshot::{MemoryHistory, TorchSnapshot};
pub use crate::torch_recording::{RecordedAllocator, RecordedOom, TorchRecording};
pub use crate::trace::Trace;
pub use crate::warning::Warning;

/// For the `vmheap` command alone. This, like `TorchRecording::detail`, may change in any release.
#[doc(hidden)]
pub mod unstable {
    pub use crate::frame::{Author, Frame, Stack};
    pub use crate::torch_detail::{Detail, MemoryState, RecordedBlock, RecordedSegment};
}

#[cfg(doctest)]
mod manual;
