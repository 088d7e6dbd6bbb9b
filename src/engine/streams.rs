//! The streams that a heap has seen, and how much of their work has finished.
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

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use foldhash::HashMap;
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

/// After a miss that had to map or wait, this many switches from one allocating stream to another fence the stream that
/// is left. That lets the next miss see which of its frees have finished. A heap that has settled needs no such
/// knowledge, so there alternating streams stay on the hot path.
const FENCED_SWITCHES_AFTER_A_MISS: u32 = 256;
/// After this many misses with no switch between them, the heap takes it that one stream allocates again. Its free
/// spans then merge, and its misses need not poll.
const MISSES_ALONE: u32 = 64;
/// [`Poll::Few`] stops when this many streams have had nothing to report.
const FRUITLESS_POLLS: usize = 8;
/// A stream with more fences outstanding than this is polled whenever it gets another.
const MOST_UNPOLLED_FENCES: usize = 32;
/// With this many outstanding, a new fence takes the place of the newest, since it covers the same work and more.
const MOST_FENCES: usize = 1024;
/// How many entries a new stream looks at, to find those whose stream is gone.
const RECYCLING_PROBES: usize = 4;

/// How many streams to ask about their progress.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Poll {
    None,
    Few,
    All,
}

/// What a stream does with a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// It allocates the block, and gets the memory back.
    Owner,
    /// It is declared to use another stream's block.
    User,
}

/// Whose work a clock's fences follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Scope {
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
    ended_pins: u64,
}

pub(super) struct Streams {
    driver: Arc<dyn Driver>,
    /// By [`StreamId`].
    entries: Vec<Entry>,
    ids: HashMap<(u64, Scope), StreamId>,
    owner_scope: Scope,
    /// See [`whole_device`](Self::whole_device).
    whole_device: Option<Stream>,
    default_is_witness: bool,
    /// The stream that allocated last: its [`Stream::id`] and its clock.
    current: Option<(u64, StreamId)>,
    fenced_switches_left: u32,
    misses_since_switch: u32,
    poll_queue: VecDeque<StreamId>,
    fences_are_paused: bool,
    /// How many fences of eager streams could not be recorded, and how many of those a wait for the device has covered.
    missed_fences: u64,
    covered_fences: u64,
    /// How many pins have ended.
    ended_pins: u64,
    /// The operation that holds the lock has just waited for the device, and no pin has ended since that wait began.
    ended_pins_are_finished: bool,
    /// The entries that have a stream, but for the default one, in the order in which they will be probed.
    occupied: VecDeque<StreamId>,
    /// The entries whose stream has been let go. The default stream stands in for it until a new one takes over.
    vacant: BTreeSet<StreamId>,
}

/// Which streams there are.
impl Streams {
    pub(super) fn new(driver: Arc<dyn Driver>, default: &Stream, config: &Config, space: &mut Space) -> Self {
        let mut streams = Self {
            driver,
            entries: Vec::new(),
            ids: HashMap::default(),
            owner_scope: if config.pytorch_semantics { Scope::Device } else { Scope::Stream },
            whole_device: None,
            default_is_witness: config.undeclared_uses && !config.pytorch_semantics,
            current: None,
            fenced_switches_left: 0,
            misses_since_switch: 0,
            poll_queue: VecDeque::new(),
            fences_are_paused: false,
            missed_fences: 0,
            covered_fences: 0,
            ended_pins: 0,
            ended_pins_are_finished: false,
            occupied: VecDeque::new(),
            vacant: BTreeSet::new(),
        };
        let scope = streams.scope_as_owner(default);
        streams.set_entry(space.add_stream(), default, scope, true);
        streams.ids.insert((default.id(), scope), DEFAULT_STREAM);
        streams
    }

    pub(super) fn get(&self, id: StreamId) -> &Stream {
        &self.entries[id.index()].stream
    }

    /// Whether the stream is of the heap's own device.
    pub(super) fn is_local(&self, stream: &Stream) -> bool {
        stream.ordinal() == self.get(DEFAULT_STREAM).ordinal()
    }

    /// The stream under whose name a block is used on streams that nobody names. It is made when first needed.
    pub(super) fn whole_device(&mut self) -> Result<Stream> {
        match &self.whole_device {
            Some(stream) => Ok(stream.clone()),
            None => Ok(self.whole_device.insert(Stream::for_whole_device(&*self.driver)?).clone()),
        }
    }

    #[inline]
    fn scope_as_owner(&self, stream: &Stream) -> Scope {
        if stream.is_transient() { Scope::Device } else { self.owner_scope }
    }

    /// The stream that allocated last.
    pub(super) fn current(&self) -> Option<StreamId> {
        self.current.map(|(_, id)| id)
    }

    /// The clock under which `stream` allocates, if it has one.
    #[inline]
    pub(super) fn find_owner(&self, stream: &Stream) -> Option<StreamId> {
        match self.current {
            Some((current, id)) if current == stream.id() => Some(id),
            _ => self.ids.get(&(stream.id(), self.scope_as_owner(stream))).copied(),
        }
    }

    /// The stream's clock, started if need be. The stream may be of another GPU, but not of another kind of driver.
    ///
    /// With `may_recycle`, a new stream takes over the clock and the free spans of one that is gone, so a program that
    /// makes a stream for each request piles nothing up.
    pub(super) fn register(
        &mut self,
        stream: &Stream,
        role: Role,
        may_recycle: bool,
        space: &mut Space,
        journal: &mut Journal,
    ) -> Result<StreamId> {
        let scope = if role == Role::Owner { self.scope_as_owner(stream) } else { Scope::Stream };
        if let Some(&known) = self.ids.get(&(stream.id(), scope)) {
            return Ok(known);
        }
        if stream.ordinal().is_some() != self.get(DEFAULT_STREAM).ordinal().is_some() {
            return Err(Error::ForeignStream);
        }
        let recycled = if may_recycle { self.take_vacant(space, journal)? } else { None };
        let id = recycled.unwrap_or_else(|| space.add_stream());
        self.set_entry(id, stream, scope, self.is_local(stream));
        self.ids.insert((stream.id(), scope), id);
        self.occupied.push_back(id);
        Ok(id)
    }

    fn set_entry(&mut self, id: StreamId, stream: &Stream, scope: Scope, is_local: bool) {
        let mut entry = Entry {
            stream: TrackedStream::new(stream),
            scope,
            is_local,
            is_eager: stream.is_eager() && scope == Scope::Stream,
            fences: VecDeque::new(),
            witnesses: SmallVec::new(),
            is_in_poll_queue: false,
        };
        match self.entries.get_mut(id.index()) {
            Some(old) => {
                entry.is_in_poll_queue = old.is_in_poll_queue;
                *old = entry;
            }
            None => self.entries.push(entry),
        }
    }

    fn take_vacant(&mut self, space: &mut Space, journal: &mut Journal) -> Result<Option<StreamId>> {
        for _ in 0..RECYCLING_PROBES.min(self.occupied.len()) {
            let id = self.occupied[0];
            if self.is_unused(id, space.timeline()) && !self.fences_are_paused {
                // Recycling is not worth the risk that a fence on the whole device has for captures.
                unless_lost(match self.entries[id.index()].scope {
                    Scope::Stream => self.observe(id, space, journal),
                    Scope::Device => self.query_fences(id, space, journal),
                })?;
            }
            self.probe_next(space.timeline());
        }
        Ok(self.vacant.pop_first())
    }

    /// Lets go of every stream that the program has dropped, and whose work is known to have finished.
    pub(super) fn release_abandoned(&mut self, timeline: &Timeline) {
        for _ in 0..self.occupied.len() {
            self.probe_next(timeline);
        }
    }

    /// Lets the next stream go if it is done with. That is not left until its entry is needed, or the heap would keep
    /// as many CUDA streams, each with its spare events, as the program ever had at once.
    fn probe_next(&mut self, timeline: &Timeline) {
        let Some(id) = self.occupied.pop_front() else { return };
        if !self.is_recyclable(id, timeline) {
            self.occupied.push_back(id);
            return;
        }
        let (entry, default) = (&self.entries[id.index()], self.get(DEFAULT_STREAM).clone());
        self.ids.remove(&(entry.stream.id(), entry.scope));
        self.set_entry(id, &default, Scope::Stream, true);
        self.vacant.insert(id);
    }

    /// Whether nothing more can be stamped with the stream.
    fn is_unused(&self, id: StreamId, timeline: &Timeline) -> bool {
        self.current() != Some(id)
            && self.entries[id.index()].stream.is_abandoned()
            && !timeline.has_users(id)
    }

    fn is_recyclable(&self, id: StreamId, timeline: &Timeline) -> bool {
        self.is_unused(id, timeline) && timeline.outstanding(id).is_none()
    }
}

/// Allocating and freeing.
impl Streams {
    /// The hot path's [`switch_to`](Self::switch_to): it gives up if that would take more than noting the stream.
    #[inline]
    pub(super) fn try_switch_to(&mut self, stream: &Stream, space: &Space) -> Option<StreamId> {
        match self.current {
            Some((current, id)) if current == stream.id() => Some(id),
            _ => self.try_switch_to_other(stream, space),
        }
    }

    fn try_switch_to_other(&mut self, stream: &Stream, space: &Space) -> Option<StreamId> {
        let (previous, id) = (self.current()?, self.find_owner(stream)?);
        if !self.entries[id.index()].is_local
            || !space.is_shared()
            || self.wants_fence_at_switch(previous, space)
        {
            return None;
        }
        self.current = Some((stream.id(), id));
        self.misses_since_switch = 0;
        Some(id)
    }

    fn wants_fence_at_switch(&self, previous: StreamId, space: &Space) -> bool {
        self.fenced_switches_left > 0
            && !self.get(previous).is_eager()
            && self.needs_fence(previous, space.timeline())
            && self.can_fence(previous, space.timeline())
    }

    /// Notes who allocates.
    pub(super) fn switch_to(&mut self, id: StreamId, space: &mut Space, journal: &mut Journal) -> Result<()> {
        let previous = self.current();
        self.current = Some((self.get(id).id(), id));
        let Some(previous) = previous.filter(|&previous| previous != id) else { return Ok(()) };
        space.set_shared(true);
        self.misses_since_switch = 0;
        if self.wants_fence_at_switch(previous, space) {
            self.fenced_switches_left -= 1;
            self.fence_if_needed(previous, space, journal)?;
        }
        Ok(())
    }

    pub(super) fn note_miss(&mut self, space: &mut Space) {
        self.misses_since_switch = self.misses_since_switch.saturating_add(1);
        if self.misses_since_switch == MISSES_ALONE {
            space.set_shared(false);
        }
    }

    pub(super) fn note_costly_miss(&mut self) {
        self.fenced_switches_left = FENCED_SWITCHES_AFTER_A_MISS;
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
        let (entry, default) = (&self.entries[id.index()], self.get(DEFAULT_STREAM));
        let default = (self.default_is_witness && *entry.stream != *default).then_some(default);
        default.into_iter().chain(entry.witnesses.iter().map(|it| &it.stream))
    }
}

/// Fences, and what the heap learns from them.
impl Streams {
    pub(super) fn pause_fences(&mut self, are_paused: bool) {
        self.fences_are_paused = are_paused;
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

    /// Closes the open epoch of a stream whose handle is known to be valid.
    fn fence(&mut self, id: StreamId, space: &mut Space, journal: &mut Journal) -> Result<EpochFence> {
        let scope = self.entries[id.index()].scope;
        let event = match scope {
            Scope::Stream => self.get(id).record()?,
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
        let fenced =
            if self.fences_are_paused { Ok(None) } else { unless_lost(self.fence(id, space, journal)) };
        if !matches!(fenced, Ok(Some(_))) && self.entries[id.index()].is_eager {
            self.missed_fences += 1;
        }
        fenced.map(drop)
    }

    /// The last chance to learn anything before a capture, and to mark where each stream stood.
    pub(super) fn fence_before_capture(&mut self, space: &mut Space, journal: &mut Journal) -> Result<()> {
        if self.fences_are_paused {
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
            _ if self.fences_are_paused => 0,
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
        Subject { stream: Some(self.get(id).id()), ..Subject::default() }
    }
}

/// Waiting.
impl Streams {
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
                "an eager stream could not be fenced when its block was freed".into(),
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
        self.get(waiter).while_alive(|queue| fence.events.iter().try_for_each(|event| queue.wait(event)))
    }

    /// Makes later work on `waiter` wait, on the device, for the work of every stream. Returns false if the driver
    /// cannot do that, so that the host must wait for the device instead.
    pub(super) fn follow_whole_device(&self, waiter: &Stream, journal: &mut Journal) -> Result<bool> {
        if self.fences_are_paused || waiter.capture_id()?.is_some() {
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
        CoveredWork { marks, missed_fences: self.missed_fences, ended_pins: self.ended_pins }
    }

    pub(super) fn end_device_wait(&mut self, work: CoveredWork, space: &mut Space, journal: &mut Journal) {
        self.covered_fences = self.covered_fences.max(work.missed_fences);
        self.ended_pins_are_finished = work.ended_pins == self.ended_pins;
        for mark in work.marks {
            self.finish(mark, space, journal);
        }
    }

    pub(super) fn count_ended_pin(&mut self) {
        self.ended_pins += 1;
    }

    /// Whether a move can do without its wait for the open epoch of a block's stream.
    ///
    /// That matters where the driver has no fence for the stream, as for the whole device before CUDA 12.5. A wait on
    /// the host never finishes the open epoch. But a stream reaches a movable block only through a pin, so if the device
    /// has been idle since the last pin ended, nothing in that epoch uses the block.
    pub(super) fn has_no_work_on_movable_blocks(&self, id: StreamId, timeline: &Timeline) -> bool {
        if timeline.outstanding(id).is_some() {
            return false;
        }
        self.ended_pins_are_finished && self.is_covered_by_device_wait(id)
    }

    /// Call it before letting go of the lock.
    pub(super) fn forget_idle_device(&mut self) {
        self.ended_pins_are_finished = false;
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
