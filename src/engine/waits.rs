//! Making a stream, or the host, wait.

use smallvec::SmallVec;
use vmheap_planner::{Cost, Mark, Marks, StreamId};

use super::Session;
use super::streams::Fence;
use crate::driver::Event;
use crate::error::{Error, Result};
use crate::stream::Stream;

impl Session<'_> {
    /// A fence that follows `mark`, recorded now if need be.
    fn ensure_fence(&mut self, mark: Mark) -> Result<Fence> {
        match self.fence_after(mark) {
            Some(fence) => Ok(fence.clone()),
            None if self.is_reachable(mark.stream) => self.fence(mark.stream),
            None => Err(Error::InvalidArgument(
                "an eager stream could not be fenced when its block was freed".into(),
            )),
        }
    }

    /// Makes later work on `stream` wait, on the device, for `mark`.
    pub(super) fn device_wait_for(&mut self, stream: StreamId, mark: Mark) -> Result<()> {
        if self.books.space.timeline.is_finished(mark) {
            return Ok(());
        }
        let fence = self.ensure_fence(mark)?;
        let waiter = self.books.streams.get(stream);
        waiter.while_alive(|queue| fence.events.iter().try_for_each(|event| queue.wait(event)))
    }

    /// Lets go of the lock until `marks` have completed.
    pub(super) fn host_wait(&mut self, marks: &Marks) -> Result<()> {
        // An eager stream may have missed its fence while this session was away.
        self.pay_debts()?;
        let mut pending: SmallVec<[(StreamId, Fence); 2]> = SmallVec::new();
        for mark in marks.iter() {
            if !self.books.space.timeline.is_finished(mark) {
                let fence = self.ensure_fence(mark)?;
                match fence.is_complete()? {
                    true => self.finish(Mark { epoch: fence.epoch, ..mark }),
                    false => pending.push((mark.stream, fence)),
                }
            }
        }
        if !pending.is_empty() {
            self.spend(Cost { host_waits: pending.len() as u64, ..Cost::default() });
            self.unlocked(|| {
                pending.iter().flat_map(|(_, fence)| &fence.events).try_for_each(Event::synchronize)
            })?;
        }
        pending.into_iter().for_each(|(stream, fence)| self.finish(Mark { stream, epoch: fence.epoch }));
        Ok(())
    }

    /// Whether the stream is of the heap's own device.
    pub(super) fn is_here(&self, stream: &Stream) -> bool {
        stream.ordinal() == self.engine.default_stream.ordinal()
    }

    /// Lets go of the lock until the whole device is idle. That would invalidate a capture, so none
    /// may be open, and none begins meanwhile.
    pub(super) fn wait_for_device(&mut self) -> Result<()> {
        let (engine, timeline) = (self.engine, &self.books.space.timeline);
        let is_here = |stream: &Stream| self.is_here(stream);
        let covered = timeline.streams().filter(|&stream| {
            let all_here = is_here(self.books.streams.get(stream)) && self.witnesses(stream).all(is_here);
            all_here && timeline.outstanding(stream).is_some()
        });
        let covered: Vec<StreamId> = covered.collect();
        let marks: Vec<Mark> = covered.into_iter().map(|stream| self.close_epoch(stream)).collect();
        self.spend(Cost { host_waits: 1, ..Cost::default() });
        self.keeping_captures_out(|session| Ok(session.unlocked(|| engine.driver.synchronize())?))?;
        marks.into_iter().for_each(|mark| self.finish(mark));
        Ok(())
    }

    /// Runs a call that lets go of the lock and relies on no capture beginning meanwhile.
    pub(super) fn keeping_captures_out<T>(&mut self, call: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.books.device_waits += 1;
        let result = call(self);
        self.books.device_waits -= 1;
        self.engine.calm.notify_all();
        result
    }
}
