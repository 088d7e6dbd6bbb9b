//! How much of each stream's work has finished, and the events by which the heap finds out.
//!
//! # How it works
//!
//! Each stream has a clock in the planner's timeline, which counts *epochs*. A free only stamps the span with the
//! stream's open epoch, so it makes no driver call. Later, when the heap wants to know whether that work is over, it
//! records a *fence*: an event that closes the epoch. Once the host has seen the fence complete, the epoch is finished,
//! and its spans may change stream or be unmapped.
//!
//! ```text
//! stream A:  kernel(x)  free(x)  kernel(y)  |fence|  ...
//!            '--------- epoch 1 ------------'  '- epoch 2
//! ```
//!
//! A can reuse `x` at once, since its later work runs after `kernel(x)`. Stream B can have `x` once the fence has
//! completed, or by waiting for the fence on the device.
//!
//! # Work that nobody declared
//!
//! A fence can cover more than its own stream. A *witness* is another stream that may have used the freed memory, and
//! gets an event of its own in each fence. Under [`Config::pytorch_semantics`] any stream may have, so the fences of
//! allocating streams cover the whole device. A stream then has a second clock for the uses that were declared on it.
//! That clock's fences cover the stream alone, so a block goes back to its owner as early as it does in PyTorch.
//!
//! On any heap, the clock under which a transient stream allocates covers the whole device too. That stream's handle may
//! be gone before its blocks are, and such a fence needs none.
//!
//! # What must stay true
//!
//! - An epoch is finished only when the host has seen a fence after it complete, or the whole device idle.
//! - A stream whose unfinished work the books wait on is in the poll queue.
//! - No event is recorded or queried while fences are paused, as they are during a capture. Waits that the caller asks
//!   for are its own responsibility.
//! - An eager stream's handle is touched only during a call that names it, or while a block is live on it. So its fence
//!   is recorded at the free. If that fails, only a wait for the whole device can finish its work.

use std::collections::VecDeque;
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};
use vmheap_planner::{Epoch, Mark, Marks, Space, StreamId, Timeline};

use super::journal::{Journal, Subject};
use crate::config::Config;
use crate::driver::{Driver, Event};
use crate::error::{DriverError, Error, Result};
use crate::event::EventKind;
use crate::stream::{Stream, TrackedStream};

/// The heap's default stream, which is registered first and never recycled.
pub(super) const DEFAULT_STREAM: StreamId = StreamId(0);

/// [`Poll::Few`] stops when this many streams have had nothing to report.
const FRUITLESS_POLLS: usize = 8;
/// A stream with more fences outstanding than this is polled whenever it gets another.
const MOST_UNPOLLED_FENCES: usize = 32;
/// With this many outstanding, a new fence takes the place of the newest, since it covers the same work and more.
const MOST_FENCES: usize = 1024;

/// How many streams to ask about their progress.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Poll {
    None,
    Few,
    All,
}

/// Whose work a clock's fences follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Scope {
    /// Its own stream's, and its witnesses'.
    Stream,
    /// That of every stream on the device.
    Device,
}

/// The end of an epoch. It is complete when all its events are.
#[derive(Clone, Debug)]
struct EpochFence {
    epoch: Epoch,
    events: SmallVec<[Event; 2]>,
}

impl EpochFence {
    fn is_complete(&self) -> Result<bool, DriverError> {
        for event in &self.events {
            if !event.is_complete()? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// Another stream that may have used, without saying so, what a stream freed up to `epoch`.
#[derive(Debug)]
struct Witness {
    stream: Stream,
    epoch: Epoch,
}

/// The driver's side of one clock.
#[derive(Debug)]
struct Entry {
    stream: TrackedStream,
    scope: Scope,
    /// The stream is of the heap's own device.
    is_local: bool,
    /// Its fences need a handle that may be gone later, so each free records one.
    is_eager: bool,
    /// Those not yet seen to complete, oldest first.
    fences: VecDeque<EpochFence>,
    witnesses: SmallVec<[Witness; 2]>,
    is_in_poll_queue: bool,
}

/// Fences for the host to wait for, without the lock.
pub(super) struct PendingFences(SmallVec<[(StreamId, EpochFence); 2]>);

impl PendingFences {
    pub(super) fn count(&self) -> u64 {
        self.0.len() as u64
    }

    pub(super) fn synchronize(&self) -> Result<(), DriverError> {
        self.0.iter().flat_map(|(_, fence)| &fence.events).try_for_each(Event::synchronize)
    }
}

/// The work that is finished once the whole device has been idle.
pub(super) struct CoveredWork {
    marks: Vec<Mark>,
    missed_fences: u64,
}

pub(super) struct Fences {
    driver: Arc<dyn Driver>,
    /// By [`StreamId`].
    entries: Vec<Entry>,
    owner_scope: Scope,
    /// See [`whole_device`](Self::whole_device).
    whole_device: Option<Stream>,
    default_is_witness: bool,
    poll_queue: VecDeque<StreamId>,
    are_paused: bool,
    /// How many fences of eager streams could not be recorded, and how many of those a wait for the device has covered.
    missed_fences: u64,
    covered_fences: u64,
}

/// The clocks, and whose work each follows.
impl Fences {
    /// The first clock to be [started](Self::start_clock) must be the default stream's.
    pub(super) fn new(driver: Arc<dyn Driver>, config: &Config) -> Self {
        Self {
            driver,
            entries: Vec::new(),
            owner_scope: if config.pytorch_semantics { Scope::Device } else { Scope::Stream },
            whole_device: None,
            default_is_witness: config.undeclared_uses && !config.pytorch_semantics,
            poll_queue: VecDeque::new(),
            are_paused: false,
            missed_fences: 0,
            covered_fences: 0,
        }
    }

    /// The scope of the clock under which a stream allocates.
    #[inline]
    pub(super) fn scope_as_owner(&self, stream: &Stream) -> Scope {
        if stream.is_transient() { Scope::Device } else { self.owner_scope }
    }

    pub(super) fn stream(&self, id: StreamId) -> &Stream {
        &self.entries[id.index()].stream
    }

    pub(super) fn scope(&self, id: StreamId) -> Scope {
        self.entries[id.index()].scope
    }

    /// Whether the stream is of the heap's own device.
    pub(super) fn is_local(&self, stream: &Stream) -> bool {
        self.entries.first().is_none_or(|default| default.stream.ordinal() == stream.ordinal())
    }

    /// Whether the clock's stream is of the heap's own device.
    #[inline]
    pub(super) fn has_local_stream(&self, id: StreamId) -> bool {
        self.entries[id.index()].is_local
    }

    /// Whether nobody but the heaps knows the clock's stream any more.
    pub(super) fn is_abandoned(&self, id: StreamId) -> bool {
        self.entries[id.index()].stream.is_abandoned()
    }

    /// Makes clock `id` follow `stream`. The clock is new, or all the work of its last stream has finished.
    pub(super) fn start_clock(&mut self, id: StreamId, stream: &Stream, scope: Scope) {
        let entry = Entry {
            stream: TrackedStream::new(stream),
            scope,
            is_local: self.is_local(stream),
            is_eager: stream.is_eager() && scope == Scope::Stream,
            fences: VecDeque::new(),
            witnesses: SmallVec::new(),
            is_in_poll_queue: self.entries.get(id.index()).is_some_and(|old| old.is_in_poll_queue),
        };
        match self.entries.get_mut(id.index()) {
            Some(old) => *old = entry,
            None => self.entries.push(entry),
        }
    }

    /// The stream under whose name a block is used on streams that nobody names. It is made when first needed.
    pub(super) fn whole_device(&mut self) -> Result<Stream> {
        match &self.whole_device {
            Some(stream) => Ok(stream.clone()),
            None => Ok(self.whole_device.insert(Stream::for_whole_device(&*self.driver)?).clone()),
        }
    }

    /// Whether [`note_stamp`](Self::note_stamp) would have nothing to do.
    #[inline]
    pub(super) fn stamps_need_no_follow_up(&self, id: StreamId) -> bool {
        let entry = &self.entries[id.index()];
        entry.is_in_poll_queue && !entry.is_eager
    }

    /// Follows up on the stream's open epoch having gone into the books. It fails only if the context is lost.
    pub(super) fn note_stamp(
        &mut self,
        id: StreamId,
        space: &mut Space,
        journal: &mut Journal,
    ) -> Result<()> {
        if self.entries[id.index()].is_eager {
            return self.fence_if_needed(id, space, journal);
        }
        self.enqueue(id);
        Ok(())
    }

    /// Makes the fences of `owner` cover `witness` too, until its open epoch has finished.
    pub(super) fn add_witness(&mut self, owner: StreamId, witness: &Stream, timeline: &Timeline) {
        debug_assert_eq!(self.owner_scope, Scope::Stream, "a fence on the whole device has no witnesses");
        let witnesses = &mut self.entries[owner.index()].witnesses;
        witnesses.retain(|it| it.stream != *witness);
        witnesses.push(Witness { stream: witness.clone(), epoch: timeline.now(owner).epoch });
    }

    /// The streams that get an event of their own in a fence of `id`, besides the stream itself.
    fn witnesses(&self, id: StreamId) -> impl Iterator<Item = &Stream> {
        let (entry, default) = (&self.entries[id.index()], self.stream(DEFAULT_STREAM));
        let default = (self.default_is_witness && *entry.stream != *default).then_some(default);
        default.into_iter().chain(entry.witnesses.iter().map(|it| &it.stream))
    }
}

/// Fences, and what the heap learns from them.
impl Fences {
    pub(super) fn set_paused(&mut self, are_paused: bool) {
        self.are_paused = are_paused;
    }

    /// Whether the books wait on work of the stream that no fence follows.
    fn needs_fence(&self, id: StreamId, timeline: &Timeline) -> bool {
        timeline.outstanding(id).is_some_and(|mark| self.fence_after(mark).is_none())
    }

    /// The earliest fence that follows `mark`.
    fn fence_after(&self, mark: Mark) -> Option<&EpochFence> {
        let fences = &self.entries[mark.stream.index()].fences;
        fences.get(fences.partition_point(|fence| fence.epoch < mark.epoch))
    }

    /// The work before the stream's newest fence, unless that has been seen to complete.
    pub(super) fn last_fence(&self, id: StreamId) -> Option<Mark> {
        self.entries[id.index()].fences.back().map(|fence| Mark { stream: id, epoch: fence.epoch })
    }

    /// Whether a fence can be recorded although the caller has not named the stream.
    fn can_fence(&self, id: StreamId, timeline: &Timeline) -> bool {
        let entry = &self.entries[id.index()];
        match entry.scope {
            Scope::Stream => !entry.is_eager || timeline.has_users(id),
            Scope::Device => self.driver.can_record_all(),
        }
    }

    /// Whether the books wait on work of the stream that no fence follows yet, and one could be recorded now.
    pub(super) fn could_use_fence(&self, id: StreamId, timeline: &Timeline) -> bool {
        !self.stream(id).is_eager() && self.needs_fence(id, timeline) && self.can_fence(id, timeline)
    }

    /// Closes the open epoch of a stream whose handle is known to be valid.
    fn fence(&mut self, id: StreamId, space: &mut Space, journal: &mut Journal) -> Result<EpochFence> {
        let scope = self.entries[id.index()].scope;
        let event = match scope {
            Scope::Stream => self.stream(id).record()?,
            Scope::Device => self.record_on_device()?,
        };
        let mut events: SmallVec<[Event; 2]> = smallvec![event.clone()];
        for witness in self.witnesses(id) {
            events.push(witness.record()?);
        }
        journal.count_events_recorded(events.len() as u64);
        let fence = self.add_fence(id, events, space, journal);
        if scope == Scope::Device {
            // The same event serves every other stream that waits for one.
            for index in 0..self.poll_queue.len() {
                let other = self.poll_queue[index];
                if self.entries[other.index()].scope == scope && self.needs_fence(other, space.timeline()) {
                    self.add_fence(other, smallvec![event.clone()], space, journal);
                }
            }
        }
        if self.entries[id.index()].fences.len() > MOST_UNPOLLED_FENCES {
            self.query_fences(id, space, journal)?;
        }
        Ok(fence)
    }

    /// An event on the whole device invalidates any capture, so first every stream whose handle is sure to be valid is
    /// asked whether another library is capturing it.
    fn record_on_device(&self) -> Result<Event, DriverError> {
        for entry in &self.entries {
            if entry.is_local && !entry.stream.may_vanish() && entry.stream.capture_id()?.is_some() {
                return Err(DriverError::failed("cuCtxRecordEvent", 900, "a stream is being captured"));
            }
        }
        self.driver.record_all()?.ok_or_else(DriverError::no_device_event)
    }

    fn add_fence(
        &mut self,
        id: StreamId,
        events: SmallVec<[Event; 2]>,
        space: &mut Space,
        journal: &mut Journal,
    ) -> EpochFence {
        let fence = EpochFence { epoch: self.close_epoch(id, space, journal).epoch, events };
        let fences = &mut self.entries[id.index()].fences;
        fences.truncate(MOST_FENCES - 1);
        fences.push_back(fence.clone());
        self.enqueue(id);
        fence
    }

    /// Fences a stream whose handle is valid, if the books wait on it. It fails only if the context is lost. Any other
    /// failure means a later fence, or for an eager stream a wait for the whole device.
    pub(super) fn fence_if_needed(
        &mut self,
        id: StreamId,
        space: &mut Space,
        journal: &mut Journal,
    ) -> Result<()> {
        self.enqueue(id);
        if !self.needs_fence(id, space.timeline()) {
            return Ok(());
        }
        let fenced = if self.are_paused { Ok(None) } else { unless_lost(self.fence(id, space, journal)) };
        if !matches!(fenced, Ok(Some(_))) && self.entries[id.index()].is_eager {
            self.missed_fences += 1;
        }
        fenced.map(drop)
    }

    /// The last chance to learn anything before a capture, and to mark where each stream stood.
    pub(super) fn fence_before_capture(&mut self, space: &mut Space, journal: &mut Journal) -> Result<()> {
        if self.are_paused {
            return Ok(());
        }
        self.poll(Poll::All, space, journal)?;
        for id in space.timeline().streams() {
            if space.timeline().has_users(id) && self.can_fence(id, space.timeline()) {
                match self.fence(id, space, journal) {
                    // A stream whose capture began before it was announced refuses, and is none the worse.
                    Err(Error::Driver(error)) if error.is_due_to_capture() => {}
                    // The driver has just shown that it has no such fence.
                    Err(Error::Driver(_)) if !self.can_fence(id, space.timeline()) => {}
                    fenced => drop(fenced?),
                }
            }
        }
        Ok(())
    }

    fn enqueue(&mut self, id: StreamId) {
        if !std::mem::replace(&mut self.entries[id.index()].is_in_poll_queue, true) {
            self.poll_queue.push_back(id);
        }
    }

    /// Asks streams in turn how far they have got. Returns whether any work was seen to have finished. A stream that
    /// cannot be asked counts as busy.
    pub(super) fn poll(&mut self, how: Poll, space: &mut Space, journal: &mut Journal) -> Result<bool> {
        let mut fruitless_left = match how {
            _ if self.are_paused => 0,
            Poll::None => 0,
            Poll::Few => FRUITLESS_POLLS,
            Poll::All => usize::MAX,
        };
        let mut has_progressed = false;
        for _ in 0..self.poll_queue.len() {
            if fruitless_left == 0 {
                break;
            }
            let id = self.poll_queue[0];
            match unless_lost(self.observe(id, space, journal))? {
                Some(true) => has_progressed = true,
                Some(false) | None => fruitless_left -= 1,
            }
            self.poll_queue.pop_front();
            match space.timeline().outstanding(id) {
                Some(_) => self.poll_queue.push_back(id),
                None => self.entries[id.index()].is_in_poll_queue = false,
            }
        }
        Ok(has_progressed)
    }

    /// Asks how far one stream has got, when nothing depends on the answer. That is not worth the risk that a fence on
    /// the whole device has for captures, so none is recorded. It fails only if the context is lost.
    pub(super) fn poll_one(&mut self, id: StreamId, space: &mut Space, journal: &mut Journal) -> Result<()> {
        if !self.are_paused {
            unless_lost(match self.scope(id) {
                Scope::Stream => self.observe(id, space, journal),
                Scope::Device => self.query_fences(id, space, journal),
            })?;
        }
        Ok(())
    }

    /// Fences one stream if it needs that, and queries its fences. Returns whether work has finished.
    ///
    /// Asking whether the stream is idle would save the event, but CUDA does not promise that a stream which only waits
    /// for another counts as busy.
    fn observe(&mut self, id: StreamId, space: &mut Space, journal: &mut Journal) -> Result<bool> {
        let mut has_progressed = self.query_fences(id, space, journal)?;
        if self.needs_fence(id, space.timeline()) && self.can_fence(id, space.timeline()) {
            let is_first = self.entries[id.index()].fences.is_empty();
            self.fence(id, space, journal)?;
            has_progressed |= is_first && self.query_fences(id, space, journal)?;
        }
        Ok(has_progressed)
    }

    fn query_fences(&mut self, id: StreamId, space: &mut Space, journal: &mut Journal) -> Result<bool> {
        let mut newest_complete = None;
        for fence in &self.entries[id.index()].fences {
            if !fence.is_complete()? {
                break;
            }
            newest_complete = Some(Mark { stream: id, epoch: fence.epoch });
        }
        if let Some(mark) = newest_complete {
            self.finish(mark, space, journal);
        }
        Ok(newest_complete.is_some())
    }

    fn close_epoch(&self, id: StreamId, space: &mut Space, journal: &mut Journal) -> Mark {
        let closed = space.close_epoch(id);
        journal.emit(EventKind::Fence { fence: closed.epoch.0 }, self.subject(id));
        closed
    }

    /// Notes that the host has seen `mark` complete.
    fn finish(&mut self, mark: Mark, space: &mut Space, journal: &mut Journal) {
        if space.timeline().is_finished(mark) {
            return;
        }
        space.finish(mark);
        let entry = &mut self.entries[mark.stream.index()];
        entry.fences.drain(..entry.fences.partition_point(|fence| fence.epoch <= mark.epoch));
        entry.witnesses.retain(|witness| witness.epoch > mark.epoch);
        journal.emit(EventKind::Complete { fence: mark.epoch.0 }, self.subject(mark.stream));
    }

    fn subject(&self, id: StreamId) -> Subject {
        Subject { stream: Some(self.stream(id).id()), ..Subject::default() }
    }
}

/// Waiting.
impl Fences {
    /// A fence that follows the unfinished `mark`. `None` if there is none to be had, so that the host must wait for the
    /// whole device instead.
    fn fence_or_device_wait(
        &mut self,
        mark: Mark,
        space: &mut Space,
        journal: &mut Journal,
    ) -> Result<Option<EpochFence>> {
        let error = match self.ensure_fence(mark, space, journal) {
            Ok(fence) => return Ok(Some(fence)),
            Err(error) => error,
        };
        let has_no_fence = match &error {
            Error::ContextLost(_) => false,
            // A full device may have no room for another event.
            Error::Driver(error) if error.is_out_of_memory() => true,
            _ => {
                self.entries[mark.stream.index()].scope == Scope::Device
                    || !self.can_fence(mark.stream, space.timeline())
            }
        };
        if has_no_fence && self.is_covered_by_device_wait(mark.stream) { Ok(None) } else { Err(error) }
    }

    /// Readies a wait for `mark` on the device. Returns false if only the host can wait for it.
    pub(super) fn prepare_wait(
        &mut self,
        mark: Mark,
        space: &mut Space,
        journal: &mut Journal,
    ) -> Result<bool> {
        Ok(space.timeline().is_finished(mark) || self.fence_or_device_wait(mark, space, journal)?.is_some())
    }

    /// A fence that follows `mark`, recorded now if need be.
    fn ensure_fence(&mut self, mark: Mark, space: &mut Space, journal: &mut Journal) -> Result<EpochFence> {
        match self.fence_after(mark) {
            Some(fence) => Ok(fence.clone()),
            None if self.can_fence(mark.stream, space.timeline()) => self.fence(mark.stream, space, journal),
            None => Err(Error::InvalidArgument(
                "an eager stream could not be fenced when its block was freed, so the heap cannot tell when that memory \
                 is safe to reuse. This lasts until the stream is next declared on a block"
                    .into(),
            )),
        }
    }

    /// Makes later work on `waiter` wait, on the device, for `mark`.
    pub(super) fn make_wait(
        &mut self,
        waiter: StreamId,
        mark: Mark,
        space: &mut Space,
        journal: &mut Journal,
    ) -> Result<()> {
        if space.timeline().is_finished(mark) {
            return Ok(());
        }
        let fence = self.ensure_fence(mark, space, journal)?;
        self.stream(waiter).while_alive(|queue| fence.events.iter().try_for_each(|event| queue.wait(event)))
    }

    /// Makes later work on `waiter` wait, on the device, for the work of every stream. Returns false if the driver
    /// cannot do that, so that the host must wait for the device instead.
    pub(super) fn follow_whole_device(&self, waiter: &Stream, journal: &mut Journal) -> Result<bool> {
        if self.are_paused || waiter.capture_id()?.is_some() {
            return Err(Error::CaptureOpen("wait for a stream that may have been destroyed"));
        }
        let event = match self.record_on_device() {
            Ok(event) => event,
            Err(error) if self.driver.can_record_all() || error.is_due_to_capture() => {
                return Err(error.into());
            }
            Err(_) => return Ok(false),
        };
        journal.count_events_recorded(1);
        waiter.while_alive(|queue| queue.wait(&event)).map(|()| true)
    }

    /// The incomplete fences after `marks`. `None` if the host must wait for the whole device instead.
    pub(super) fn fences_for(
        &mut self,
        marks: &Marks,
        space: &mut Space,
        journal: &mut Journal,
    ) -> Result<Option<PendingFences>> {
        let mut pending = SmallVec::new();
        for mark in marks.iter() {
            if space.timeline().is_finished(mark) {
                continue;
            }
            let Some(fence) = self.fence_or_device_wait(mark, space, journal)? else { return Ok(None) };
            match fence.is_complete()? {
                true => self.finish(Mark { epoch: fence.epoch, ..mark }, space, journal),
                false => pending.push((mark.stream, fence)),
            }
        }
        Ok(Some(PendingFences(pending)))
    }

    pub(super) fn end_fence_wait(&mut self, fences: PendingFences, space: &mut Space, journal: &mut Journal) {
        for (stream, fence) in fences.0 {
            self.finish(Mark { stream, epoch: fence.epoch }, space, journal);
        }
    }

    /// Whether an eager stream has work that no fence covers, and none ever may.
    pub(super) fn has_missed_fences(&self) -> bool {
        self.missed_fences > self.covered_fences
    }

    fn is_covered_by_device_wait(&self, id: StreamId) -> bool {
        self.entries[id.index()].is_local && self.witnesses(id).all(|witness| self.is_local(witness))
    }

    /// Closes the epochs that a wait for the whole device will finish.
    pub(super) fn begin_device_wait(&mut self, space: &mut Space, journal: &mut Journal) -> CoveredWork {
        let mut marks = Vec::new();
        for id in space.timeline().streams() {
            if space.timeline().outstanding(id).is_some() && self.is_covered_by_device_wait(id) {
                marks.push(self.close_epoch(id, space, journal));
            }
        }
        CoveredWork { marks, missed_fences: self.missed_fences }
    }

    pub(super) fn end_device_wait(&mut self, work: CoveredWork, space: &mut Space, journal: &mut Journal) {
        self.covered_fences = self.covered_fences.max(work.missed_fences);
        for mark in work.marks {
            self.finish(mark, space, journal);
        }
    }
}

/// For work that can be left for later: any failure but a lost context becomes `None`.
fn unless_lost<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error @ Error::ContextLost(_)) => Err(error),
        Err(_) => Ok(None),
    }
}
