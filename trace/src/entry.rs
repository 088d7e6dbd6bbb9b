//! A row as a file holds it.

/// A row under its writer's own ids, not yet checked. [`Op`](crate::Op) says what each one means.
///
/// Stream 0 and pool 0 are the defaults. Streams and pools come into being at first mention. A block's
/// id may be used again after `Free`, a graph's after `DropGraph`, a pool's after `DropPool` and a
/// fence's at any time. Each `Fence` takes at most one `Done`.
///
/// Writers must be able to build these, so only [`Allocation`] may gain fields. Whatever else a later
/// format version can say will be a new variant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "`Op` documents the variants")]
pub enum Entry {
    Alloc(Allocation),
    Free { block: u64 },
    Use { block: u64, stream: u64 },
    FinishOn { block: u64, stream: u64 },
    Pin { block: u64, stream: u64 },
    Unpin { block: u64, stream: u64 },
    Sync { stream: Option<u64> },
    Fence { fence: u64, stream: u64 },
    Done { fence: u64 },
    Step,
    MarkStep,
    EmptyCache,
    BeginCapture { graph: u64, stream: u64, pool: u64 },
    JoinCapture { graph: u64, stream: u64 },
    EndCapture { graph: u64 },
    Keep { block: u64, graph: u64 },
    DropGraph { graph: u64 },
    Sleep { pool: u64 },
    Wake { pool: u64 },
    DropPool { pool: u64 },
    Oom { bytes: u64, stream: u64 },
}

impl Entry {
    /// The row for [`Allocation::new`].
    pub const fn alloc(block: u64, bytes: u64, stream: u64) -> Self {
        Self::Alloc(Allocation::new(block, bytes, stream))
    }

    /// The first format version that can hold this row.
    pub(crate) fn version(&self) -> u64 {
        match self {
            Self::Alloc(Allocation { pool: 0, movable: false, .. })
            | Self::Free { .. }
            | Self::Use { .. }
            | Self::Sync { .. }
            | Self::Step
            | Self::EmptyCache => 1,
            _ => 2,
        }
    }
}

/// The cells of an [`Entry::Alloc`].
///
/// ```
/// use vmheap_trace::{Allocation, Entry, RowWriter};
///
/// let mut allocation = Allocation::new(7, 4096, 0);
/// (allocation.pool, allocation.movable) = (2, true);
///
/// let mut writer = RowWriter::new(Vec::new())?;
/// writer.write(Entry::Alloc(allocation))?;
/// assert!(writer.into_inner().ends_with(b"alloc_movable,7,4096,0,,2,\n"));
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Allocation {
    /// The block's id, which no live block has.
    pub block: u64,
    /// Its size, unrounded.
    pub bytes: u64,
    /// The stream that it is allocated on.
    pub stream: u64,
    /// The pool that it comes from.
    pub pool: u64,
    /// Consecutive rows that share this, their stream, pool and movability are one operator's outputs.
    pub batch: Option<u64>,
    /// Whether compaction may copy it.
    pub movable: bool,
}

impl Allocation {
    /// In the default pool, in no batch, and not movable.
    pub const fn new(block: u64, bytes: u64, stream: u64) -> Self {
        Self { block, bytes, stream, pool: 0, batch: None, movable: false }
    }
}
