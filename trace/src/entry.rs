//! A row as a file holds it.

/// A row under its writer's own ids, not yet checked. [`Op`](crate::Op) says what each one means.
///
/// Stream 0 and pool 0 are the defaults. Streams and pools come into being at first mention. A block's
/// id may be used again after `Free`, a graph's after `DropGraph`, a pool's after `DropPool` and a
/// fence's at any time. Each `Fence` takes at most one `Done`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "`Op` documents the variants")]
pub enum Entry {
    Alloc { block: u64, bytes: u64, stream: u64, pool: u64, batch: Option<u64>, movable: bool },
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
    /// An ordinary allocation: in the default pool, in no batch, not movable.
    pub const fn alloc(block: u64, bytes: u64, stream: u64) -> Self {
        Self::Alloc { block, bytes, stream, pool: 0, batch: None, movable: false }
    }

    /// The first format version that can hold this row.
    pub(crate) fn version(&self) -> u64 {
        match self {
            Self::Alloc { pool: 0, movable: false, .. }
            | Self::Free { .. }
            | Self::Use { .. }
            | Self::Sync { .. }
            | Self::Step
            | Self::EmptyCache => 1,
            _ => 2,
        }
    }
}
