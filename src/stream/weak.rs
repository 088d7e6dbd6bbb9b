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

#[cfg(test)]
mod tests {
    use super::WeakStream;
    use crate::{Config, Heap};

    #[test]
    fn it_does_not_keep_its_stream_alive() {
        let stream = Heap::sim(Config::default()).unwrap().new_stream().unwrap();
        let weak = WeakStream::new(&stream);
        assert!(weak.is_alive() && weak.upgrade().as_ref() == Some(&stream));
        drop(stream);
        assert!(!weak.is_alive() && weak.upgrade().is_none());
    }
}
