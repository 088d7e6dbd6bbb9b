//! Tells a forked child from its parent, for the price of one load.
//!
//! A child must take no lock, since its holder may not have survived the fork, and must leave the
//! parent's memory and CUDA context alone.

use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

static FORKS: AtomicU32 = AtomicU32::new(0);

extern "C" fn note_fork() {
    FORKS.fetch_add(1, Relaxed);
}

/// The process that made something.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Process(u32);

impl Process {
    pub(crate) fn current() -> Self {
        static HOOK: Once = Once::new();
        // SAFETY: the handler only adds to an atomic, which a child of a threaded process may do.
        HOOK.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(note_fork)) });
        Self(FORKS.load(Relaxed))
    }

    #[inline]
    pub(crate) fn is_current(self) -> bool {
        self.0 == FORKS.load(Relaxed)
    }
}
