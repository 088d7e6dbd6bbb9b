//! For tables of streams that must not keep them alive.

use std::sync::{Arc, Weak};

use super::{Inner, Stream};

pub(crate) struct WeakStream(Weak<Inner>);

impl WeakStream {
    pub(crate) fn new(stream: &Stream) -> Self {
        Self(Arc::downgrade(&stream.0))
    }

    pub(crate) fn upgrade(&self) -> Option<Stream> {
        self.0.upgrade().map(Stream)
    }

    pub(crate) fn is_alive(&self) -> bool {
        self.0.strong_count() > 0
    }
}
