//! Orders the loans of one buffer on the device, as the borrow checker has on the host.
//!
//! A pin protects a block from the memory's other tenants. This protects it from itself: a read waits
//! for earlier writes, and a write for everything earlier. No step relies on a guard being dropped.

use smallvec::SmallVec;

use crate::error::Result;
use crate::stream::{Fence, Stream};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Access {
    Read,
    Write,
}

/// One stream's loans that later ones may have to wait for.
#[derive(Debug)]
struct Borrower {
    stream: Stream,
    has_written: bool,
    /// It is ordered after every write by another stream.
    is_current: bool,
    /// Its guards that have not been dropped, and so may still queue work.
    open: usize,
    /// Where its loans ended. Without it, others wait for all the stream's work so far.
    end: Option<Fence>,
}

#[derive(Debug, Default)]
pub(super) struct Loans {
    borrowers: SmallVec<[Borrower; 1]>,
    /// A second stream has borrowed it. Until then no event is worth recording.
    is_shared: bool,
}

impl Loans {
    pub(super) fn begin(&mut self, stream: &Stream, access: Access) -> Result<()> {
        let is_current = match self.find(stream).map(|it| it.is_current) {
            Some(true) if access == Access::Read => true,
            _ if self.borrowers.iter().all(|it| it.stream == *stream) => true,
            _ => self.wait_for_others(stream, access)?,
        };
        let has_written = access == Access::Write;
        match self.find(stream) {
            Some(it) => {
                (it.has_written, it.is_current) = (it.has_written || has_written, is_current);
                (it.open, it.end) = (it.open + 1, None);
            }
            None => {
                let stream = stream.clone();
                self.borrowers.push(Borrower { stream, has_written, is_current, open: 1, end: None });
            }
        }
        Ok(())
    }

    pub(super) fn end(&mut self, stream: &Stream) {
        let is_shared = self.is_shared;
        if let Some(it) = self.find(stream) {
            it.open -= 1;
            // A stream that is being captured refuses, which only makes a later wait longer.
            it.end = (is_shared && it.open == 0).then(|| stream.fence().ok()).flatten();
        }
    }

    fn find(&mut self, stream: &Stream) -> Option<&mut Borrower> {
        self.borrowers.iter_mut().find(|it| it.stream == *stream)
    }

    /// Returns whether `stream` is then ordered after all the others' writes, for good.
    fn wait_for_others(&mut self, stream: &Stream, access: Access) -> Result<bool> {
        self.is_shared = true;
        // Weights that a new stream reads for each request must not gather them all.
        self.borrowers.retain(|it| !it.end.as_ref().is_some_and(|end| end.is_complete().unwrap_or(false)));

        // A wait inside a capture orders only the graph, so it settles nothing for later loans.
        let capture = stream.capture_id()?;
        let mut is_current = capture.is_none();
        for other in self.borrowers.iter_mut().filter(|it| it.stream != *stream) {
            if other.has_written || access == Access::Write {
                other.hold_up(stream, capture)?;
            }
            is_current &= !other.has_written || other.open == 0;
            other.is_current &= access == Access::Read;
        }
        if access == Access::Write && capture.is_none() {
            // Whoever waits for this write now waits for those too.
            self.borrowers.retain(|it| it.open > 0 || it.stream == *stream);
        }
        Ok(is_current)
    }
}

impl Borrower {
    /// Makes later work on `waiter`, which is in `capture`, come after these loans.
    fn hold_up(&self, waiter: &Stream, capture: Option<u64>) -> Result<()> {
        match &self.end {
            Some(end) if capture.is_none() => waiter.wait(end),
            _ if capture.is_none() || capture == self.stream.capture_id()? => waiter.follow(&self.stream),
            // No event can cross the edge of a capture.
            Some(end) => end.synchronize(),
            None => self.stream.fence()?.synchronize(),
        }
    }
}
