//! Why a step of the examination stopped.

use crate::cuda::Code;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("{call} gave {code}")]
    Driver { call: &'static str, code: Code },
    #[error("the driver has no {0}")]
    Missing(&'static str),
    #[error(transparent)]
    Heap(#[from] vmheap::Error),
    /// The step ran, and saw something wrong.
    #[error("{0}")]
    Wrong(String),
    /// The step makes no sense on this machine.
    #[error("{0}")]
    NotApplicable(String),
}

pub(crate) type Result<T = ()> = std::result::Result<T, Error>;

impl Error {
    pub fn is_out_of_memory(&self) -> bool {
        matches!(self, Self::Driver { code: Code::OUT_OF_MEMORY, .. })
    }
}

/// Fails the step with this message unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::error::Error::Wrong(format!($($message)+)));
        }
    };
}

pub(crate) use ensure;
