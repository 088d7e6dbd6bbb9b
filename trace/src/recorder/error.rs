//! Why a recording stopped.

use std::io;
use std::path::PathBuf;

/// Why a recording could not start, or is incomplete.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RecordError {
    /// The folder or the file could not be made or written. The rows before that can still be read.
    #[error("cannot record to {}: {error}", path.display())]
    #[non_exhaustive]
    Write {
        /// The folder or the file.
        path: PathBuf,
        /// What the operating system said.
        error: io::Error,
    },
    /// The heap cannot be listened to, or an argument is not allowed.
    #[error("cannot record: {0}")]
    Heap(#[from] vmheap::Error),
}
