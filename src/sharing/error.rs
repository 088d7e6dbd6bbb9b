//! What can go wrong between two processes.

use std::time::Duration;

use rustix::io::Errno;

/// Why a block could not be exported or imported. Neither heap has changed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SharingError {
    /// The bytes are not a [`ShareHandle`](crate::ShareHandle).
    #[error("these bytes are not the handle of an exported block: {0}")]
    MalformedHandle(String),
    /// The heap, or this block of it, has no memory that another process could map.
    #[error("the block cannot be exported: {0}")]
    NotExportable(&'static str),
    /// The importing heap's device cannot use the memory.
    #[error("the block cannot be imported here: {0}")]
    Unreachable(&'static str),
    /// Nobody listens on the handle's socket, or the exporter has hung up.
    #[error(
        "the exporter cannot be reached: its process has ended or dropped its heap, or it is in another container and \
         the two have no FLAGS_vmm_share_dir in common"
    )]
    ExporterGone,
    /// The exporter is there, but has no block for the handle.
    #[error("the exporter does not know the handle: the block has been freed, or its export withdrawn")]
    NotExported,
    /// The exporter did not answer in time.
    #[error(
        "the exporter did not answer within {0:?} (FLAGS_vmm_share_timeout_in_s); it may have been stopped"
    )]
    TimedOut(Duration),
    /// The exporter runs as another user.
    #[error("the exporter runs as another user, and only its own user may import")]
    OtherUser,
    /// The exporter could not do its part.
    #[error("the exporter failed: {0}")]
    ExporterFailed(String),
    /// A call to the operating system failed in this process.
    #[error("{0}")]
    System(String),
}

impl SharingError {
    /// For an `errno` from the attempt to do `what`.
    pub(super) fn system(what: impl std::fmt::Display) -> impl Fn(Errno) -> Self {
        move |errno| {
            let lacks_descriptors = matches!(errno, Errno::MFILE | Errno::NFILE | Errno::TOOMANYREFS);
            let hint = if lacks_descriptors { "; raise the limit on open files (ulimit -n)" } else { "" };
            Self::System(format!("cannot {what}: {errno}{hint}"))
        }
    }

    pub(super) fn bad_reply() -> Self {
        Self::ExporterFailed("its reply makes no sense".into())
    }
}
