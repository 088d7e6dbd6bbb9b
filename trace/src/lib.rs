//! Allocation traces for vmheap: formats, recorder and replay.
//!
//! ```
//! use vmheap_trace::Trace;
//!
//! let csv = "op,id,bytes,stream,batch\nalloc,7,4096,0,\nfree,7,,,\nstep,,,,\n";
//! let trace = Trace::read(csv.as_bytes())?;
//! assert_eq!((trace.peak_requested_bytes(), trace.steps()), (4096, 1));
//! # Ok::<(), vmheap_trace::ReadError>(())
//! ```

mod builder;
mod csv;
mod entry;
mod error;
mod input;
mod pickle;
mod record;
mod recording;
mod replay;
mod row;
mod snapshot;
mod torch_snapshot;
mod trace;
mod warning;

pub use crate::csv::RowWriter;
pub use crate::entry::Entry;
pub use crate::error::{ReadError, ReadErrorKind};
pub use crate::input::{Limits, ReadOptions};
pub use crate::record::{RecordError, Recorder};
pub use crate::recording::{
    Frame, MemoryState, RecordedBlock, RecordedOom, RecordedSegment, Recording, Stack,
};
pub use crate::replay::{BatchOutcome, Failure, Outcome, Progress, Replay, ReplayError};
pub use crate::row::{Batch, BlockSlot, FenceSlot, GraphSlot, Op, PoolSlot, Row, StreamSlot};
pub use crate::torch_snapshot::{MemoryHistory, TorchSnapshot};
pub use crate::trace::Trace;
pub use crate::warning::Warning;
