//! Why a replay could not go on.

/// Why a replay could not go on.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReplayError {
    /// The heap could not be made.
    #[error(transparent)]
    Setup(vmheap::Error),
    /// The heap refused a row, for another reason than memory.
    #[error("line {line}: {error}")]
    #[non_exhaustive]
    Row {
        /// The row's line.
        line: u32,
        /// What the heap said.
        error: vmheap::Error,
    },
    /// A block did not keep its contents. That is a bug in vmheap or the driver.
    #[error(
        "line {line}: data was corrupted: the block of line {allocated_at} has changed at offset {offset}"
    )]
    #[non_exhaustive]
    Corrupted {
        /// Where it was noticed.
        line: u32,
        /// The line that allocated the block.
        allocated_at: u32,
        /// Where in the block.
        offset: u64,
    },
}

/// A [`ReplayError`] or an out-of-memory, before its line is known.
pub(super) enum Stop {
    Heap(vmheap::Error),
    Corrupted { allocated_at: u32, offset: u64 },
}

impl From<vmheap::Error> for Stop {
    fn from(error: vmheap::Error) -> Self {
        Self::Heap(error)
    }
}

impl Stop {
    pub(super) fn at(self, line: u32) -> ReplayError {
        match self {
            Self::Heap(error) => ReplayError::Row { line, error },
            Self::Corrupted { allocated_at, offset } => ReplayError::Corrupted { line, allocated_at, offset },
        }
    }
}
