//! PyTorch's memory snapshots: read as traces, and written from live heaps.

mod read;
mod write;

pub(crate) use self::read::read;
pub use self::write::{MemoryHistory, TorchSnapshot};
