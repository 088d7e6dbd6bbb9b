//! Fences: how the heap learns what streams have finished.

use smallvec::{SmallVec, smallvec};
use vmheap_planner::{Mark, PoolId, StreamId};

use super::Session;
use super::site::Poll;
use super::streams::Fence;
use crate::driver::Event;
use crate::error::Result;
use crate::event::EventKind;
use crate::stream::Stream;

/// A miss stops polling when this many streams have had nothing to report.
const FRUITLESS_POLLS: usize = 8;
/// With this many fences outstanding, a stream that gets another is polled as well.
const FENCES_UNPOLLED: usize = 32;
/// With this many, a new fence takes the place of the newest, since it covers the same work and more.
const FENCE_LIMIT: usize = 1024;

impl Fence {
    pub(super) fn is_complete(&self) -> Result<bool> {
        self.events.iter().try_fold(true, |all, event| Ok(all && event.is_complete()?))
    }
}

impl Session<'_> {
    /// The streams besides its own that must pass a fence of `stream`.
    pub(super) fn witnesses(&self, stream: StreamId) -> impl Iterator<Item = &Stream> {
        let entry = &self.books.streams.entries[stream.index()];
        let default = Some(&self.engine.default_stream)
            .filter(|it| self.engine.config.undeclared_uses && **it != entry.stream);
        default.into_iter().chain(entry.witnesses.iter().map(|it| &it.stream))
    }

    /// Closes the open epoch of a stream whose handle is known to be valid.
    pub(super) fn fence(&mut self, stream: StreamId) -> Result<Fence> {
        let mut events: SmallVec<[Event; 2]> = smallvec![self.books.streams.get(stream).record()?];
        for witness in self.witnesses(stream) {
            events.push(witness.record()?);
        }
        self.count_events(events.len());
        let fence = Fence { epoch: self.close_epoch(stream).epoch, events };
        let entry = &mut self.books.streams.entries[stream.index()];
        entry.fences.truncate(FENCE_LIMIT - 1);
        entry.fences.push_back(fence.clone());
        let is_crowded = entry.fences.len() > FENCES_UNPOLLED;
        self.watch(stream);
        if is_crowded {
            self.retire_fences(stream)?;
        }
        Ok(fence)
    }

    pub(super) fn count_events(&mut self, count: usize) {
        self.events_recorded += count as u64;
        self.books.events_recorded += count as u64;
    }

    pub(super) fn close_epoch(&mut self, stream: StreamId) -> Mark {
        let closed = self.books.space.timeline.close(stream);
        self.emit_for(EventKind::Fence { fence: closed.epoch.0 }, Some(stream), PoolId::DEFAULT, 0);
        closed
    }

    /// The work before the newest fence that has not been seen to complete.
    pub(super) fn last_fence(&self, stream: StreamId) -> Option<Mark> {
        self.books.streams.entries[stream.index()]
            .fences
            .back()
            .map(|fence| Mark { stream, epoch: fence.epoch })
    }

    /// The earliest fence that follows `mark`.
    pub(super) fn fence_after(&self, mark: Mark) -> Option<&Fence> {
        let fences = &self.books.streams.entries[mark.stream.index()].fences;
        fences.get(fences.partition_point(|fence| fence.epoch < mark.epoch))
    }

    /// Whether the books wait on work of `stream` that no fence follows.
    fn needs_fence(&self, stream: StreamId) -> bool {
        self.books.space.timeline.outstanding(stream).is_some_and(|mark| self.fence_after(mark).is_none())
    }

    /// Whether the stream's handle is valid although the caller has not named it.
    pub(super) fn is_reachable(&self, stream: StreamId) -> bool {
        !self.books.streams.get(stream).is_eager() || self.books.space.timeline.has_users(stream)
    }

    /// Fences a stream whose handle is valid, if the books wait on it. A failure only means a later
    /// fence, or for an eager stream, which may be gone by then, a wait for the whole device.
    pub(super) fn fence_if_needed(&mut self, stream: StreamId) {
        self.watch(stream);
        if !self.needs_fence(stream) {
            return;
        }
        let may_fence = !self.books.space.capturing && self.books.lost.is_none();
        let fenced = may_fence.then(|| self.fence(stream)).and_then(|result| self.tolerate(result));
        if fenced.is_none() && self.books.streams.get(stream).is_eager() {
            self.books.debts.miss_fence();
        }
    }

    /// Follows up on a stream's open epoch having gone into the books.
    pub(super) fn note_stamp(&mut self, stream: StreamId) {
        match self.books.streams.get(stream).is_eager() {
            true => self.fence_if_needed(stream),
            false => self.watch(stream),
        }
    }

    fn watch(&mut self, stream: StreamId) {
        let streams = &mut self.books.streams;
        let entry = &mut streams.entries[stream.index()];
        entry.quiet = !entry.stream.is_eager();
        if !std::mem::replace(&mut entry.watched, true) {
            streams.watched.push_back(stream);
        }
    }

    /// Notes that the host has seen `mark` complete.
    pub(super) fn finish(&mut self, mark: Mark) {
        if self.books.space.timeline.is_finished(mark) {
            return;
        }
        self.books.space.finish(mark);
        let entry = &mut self.books.streams.entries[mark.stream.index()];
        entry.fences.drain(..entry.fences.partition_point(|fence| fence.epoch <= mark.epoch));
        entry.witnesses.retain(|witness| witness.epoch > mark.epoch);
        self.emit_for(EventKind::Complete { fence: mark.epoch.0 }, Some(mark.stream), PoolId::DEFAULT, 0);
        self.note_reusable();
    }

    fn retire_fences(&mut self, stream: StreamId) -> Result<bool> {
        let mut complete = None;
        for fence in &self.books.streams.entries[stream.index()].fences {
            if !fence.is_complete()? {
                break;
            }
            complete = Some(Mark { stream, epoch: fence.epoch });
        }
        Ok(complete.map(|mark| self.finish(mark)).is_some())
    }

    /// Asks the driver about one stream, and fences it if it is busy. Returns whether work has finished.
    pub(super) fn observe(&mut self, stream: StreamId) -> Result<bool> {
        if self.needs_fence(stream) && self.is_reachable(stream) {
            let mut all = std::iter::once(self.books.streams.get(stream)).chain(self.witnesses(stream));
            let is_idle = all.try_fold(true, |idle, stream| stream.is_idle().map(|it| idle && it))?;
            drop(all);
            if is_idle {
                let closed = self.close_epoch(stream);
                self.finish(closed);
                return Ok(true);
            }
            let progressed = self.retire_fences(stream)?;
            return self.fence(stream).map(|_| progressed);
        }
        self.retire_fences(stream)
    }

    /// Observes the watched streams in turn. One that cannot be asked counts as busy.
    pub(super) fn poll_streams(&mut self, how: Poll) -> Result<bool> {
        let mut patience = match how {
            _ if self.books.space.capturing => 0,
            Poll::None => 0,
            Poll::Few => FRUITLESS_POLLS,
            Poll::All => usize::MAX,
        };
        let mut progressed = false;
        for _ in 0..self.books.streams.watched.len() {
            let Some(&stream) = self.books.streams.watched.front().filter(|_| patience > 0) else { break };
            let observed = self.observe(stream);
            match self.tolerate(observed) {
                Some(true) => progressed = true,
                _ => patience -= 1,
            }
            let is_awaited = self.books.space.timeline.outstanding(stream).is_some();
            let streams = &mut self.books.streams;
            streams.watched.pop_front();
            if is_awaited {
                streams.watched.push_back(stream);
            } else {
                let entry = &mut streams.entries[stream.index()];
                (entry.watched, entry.quiet) = (false, false);
            }
        }
        self.ensure_alive().map(|()| progressed)
    }
}
