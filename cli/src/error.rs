//! Why a command gave no result.

use vmheap_trace::{ReadError, ReplayError};

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("{path}: {error}")]
    Trace { path: String, error: ReadError },
    /// A file or an argument is at fault.
    #[error("{0}")]
    Usage(String),
    #[error(transparent)]
    Flag(#[from] vmheap::ConfigError),
    #[error(transparent)]
    Replay(#[from] ReplayError),
    #[error("cannot start threads: {0}")]
    Threads(#[from] rayon::ThreadPoolBuildError),
    #[error("cannot write the result: {0}")]
    Output(#[from] std::io::Error),
}

impl Error {
    pub(crate) fn exit_status(&self) -> u8 {
        if matches!(self, Self::Replay(ReplayError::Corrupted { .. })) { 3 } else { 2 }
    }
}
