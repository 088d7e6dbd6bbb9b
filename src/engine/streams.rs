//! The streams that a heap has seen, and which of them allocates.
//!
//! The books know a stream by its *clock*, which is a [`StreamId`]. This module finds the clock for a stream, and passes
//! the clock of one that is gone to a new one. [`Fences`] follows each clock's work on the device.
//!
//! # What must stay true
//!
//! - A stream has at most one clock of each scope, and `ids` has all that are not vacant.
//! - A clock passes to another stream only when nothing can be stamped with it, and all its work has finished.

use std::collections::{BTreeSet, VecDeque};

use foldhash::HashMap;
use vmheap_planner::{Space, StreamId, Timeline};

use super::fences::{DEFAULT_STREAM, Fences, Scope};
use super::journal::Journal;
use crate::error::{Error, Result};
use crate::stream::Stream;

/// After a miss that had to map or wait, this many switches from one allocating stream to another fence the stream that
/// is left. That lets the next miss see which of its frees have finished. A heap that has settled needs no such
/// knowledge, so there alternating streams stay on the hot path.
const FENCED_SWITCHES_AFTER_A_MISS: u32 = 256;
/// After this many misses with no switch between them, the heap takes it that one stream allocates again. Its free
/// spans then merge, and its misses need not poll.
const MISSES_ALONE: u32 = 64;
/// How many clocks a new stream looks at, to find those whose stream is gone.
const RECYCLING_PROBES: usize = 4;

/// What a stream does with a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// It allocates the block, and gets the memory back.
    Owner,
    /// It is declared to use another stream's block.
    User,
}

pub(super) struct Streams {
    /// By [`Stream::id`].
    ids: HashMap<(u64, Scope), StreamId>,
    /// The stream that allocated last.
    current: Option<Owner>,
    /// The one before it. Streams often take turns in pairs, and this spares them the table.
    previous: Option<Owner>,
    fenced_switches_left: u32,
    misses_since_switch: u32,
    /// The clocks that have a stream, but for the default one, in the order in which they will be probed.
    occupied: VecDeque<StreamId>,
    /// The clocks whose stream has been let go. The default stream stands in for it until a new one takes over.
    vacant: BTreeSet<StreamId>,
}

/// A stream that has allocated.
#[derive(Clone, Copy)]
struct Owner {
    /// Its [`Stream::id`].
    name: u64,
    clock: StreamId,
}

/// Which streams there are.
impl Streams {
    pub(super) fn new(default: &Stream, fences: &mut Fences, space: &mut Space) -> Self {
        let mut streams = Self {
            ids: HashMap::default(),
            current: None,
            previous: None,
            fenced_switches_left: 0,
            misses_since_switch: 0,
            occupied: VecDeque::new(),
            vacant: BTreeSet::new(),
        };
        streams.insert(space.add_stream(), default, fences.scope_as_owner(default), fences);
        streams
    }

    /// The stream that allocated last.
    pub(super) fn current(&self) -> Option<StreamId> {
        self.current.map(|current| current.clock)
    }

    /// The clock under which `stream` allocates, if it has one.
    #[inline]
    pub(super) fn find_owner(&self, stream: &Stream, fences: &Fences) -> Option<StreamId> {
        match [self.current, self.previous].into_iter().flatten().find(|recent| recent.name == stream.id()) {
            Some(recent) => Some(recent.clock),
            None => self.ids.get(&(stream.id(), fences.scope_as_owner(stream))).copied(),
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
        fences: &mut Fences,
        space: &mut Space,
        journal: &mut Journal,
    ) -> Result<StreamId> {
        let scope = if role == Role::Owner { fences.scope_as_owner(stream) } else { Scope::Stream };
        if let Some(&known) = self.ids.get(&(stream.id(), scope)) {
            return Ok(known);
        }
        if stream.ordinal().is_some() != fences.stream(DEFAULT_STREAM).ordinal().is_some() {
            return Err(Error::ForeignStream);
        }
        let recycled = if may_recycle { self.take_vacant(fences, space, journal)? } else { None };
        let id = recycled.unwrap_or_else(|| space.add_stream());
        self.insert(id, stream, scope, fences);
        self.occupied.push_back(id);
        Ok(id)
    }

    fn insert(&mut self, id: StreamId, stream: &Stream, scope: Scope, fences: &mut Fences) {
        fences.start_clock(id, stream, scope);
        self.ids.insert((stream.id(), scope), id);
    }

    fn take_vacant(
        &mut self,
        fences: &mut Fences,
        space: &mut Space,
        journal: &mut Journal,
    ) -> Result<Option<StreamId>> {
        for _ in 0..RECYCLING_PROBES.min(self.occupied.len()) {
            let id = self.occupied[0];
            if self.is_unused(id, fences, space.timeline()) {
                fences.poll_one(id, space, journal)?;
            }
            self.probe_next(fences, space.timeline());
        }
        Ok(self.vacant.pop_first())
    }

    /// Lets go of every stream that the program has dropped, and whose work is known to have finished.
    pub(super) fn release_abandoned(&mut self, fences: &mut Fences, timeline: &Timeline) {
        for _ in 0..self.occupied.len() {
            self.probe_next(fences, timeline);
        }
    }

    /// Lets the next stream go if it is done with. That is not left until its clock is needed, or the heap would keep
    /// as many CUDA streams, each with its spare events, as the program ever had at once.
    fn probe_next(&mut self, fences: &mut Fences, timeline: &Timeline) {
        let Some(id) = self.occupied.pop_front() else { return };
        if !self.is_recyclable(id, fences, timeline) {
            self.occupied.push_back(id);
            return;
        }
        self.ids.remove(&(fences.stream(id).id(), fences.scope(id)));
        self.previous.take_if(|previous| previous.clock == id);
        let default = fences.stream(DEFAULT_STREAM).clone();
        fences.start_clock(id, &default, Scope::Stream);
        self.vacant.insert(id);
    }

    /// Whether nothing more can be stamped with the stream.
    fn is_unused(&self, id: StreamId, fences: &Fences, timeline: &Timeline) -> bool {
        self.current() != Some(id) && fences.is_abandoned(id) && !timeline.has_users(id)
    }

    fn is_recyclable(&self, id: StreamId, fences: &Fences, timeline: &Timeline) -> bool {
        self.is_unused(id, fences, timeline) && timeline.outstanding(id).is_none()
    }
}

/// Which of them allocates.
impl Streams {
    /// The hot path's [`switch_to`](Self::switch_to): it gives up if that would take more than noting the stream.
    #[inline(always)]
    pub(super) fn try_switch_to(
        &mut self,
        stream: &Stream,
        fences: &Fences,
        space: &Space,
    ) -> Option<StreamId> {
        match self.current {
            Some(current) if current.name == stream.id() => Some(current.clock),
            _ => self.try_switch_to_other(stream, fences, space),
        }
    }

    fn try_switch_to_other(&mut self, stream: &Stream, fences: &Fences, space: &Space) -> Option<StreamId> {
        let (previous, id) = (self.current()?, self.find_owner(stream, fences)?);
        if !fences.has_local_stream(id)
            || !space.is_shared()
            || self.wants_fence_at_switch(previous, fences, space)
        {
            return None;
        }
        self.make_current(stream, id);
        Some(id)
    }

    /// Notes who allocates.
    pub(super) fn switch_to(
        &mut self,
        id: StreamId,
        fences: &mut Fences,
        space: &mut Space,
        journal: &mut Journal,
    ) -> Result<()> {
        let previous = self.current();
        if previous == Some(id) {
            return Ok(());
        }
        self.make_current(fences.stream(id), id);
        let Some(previous) = previous else { return Ok(()) };
        space.set_shared(true);
        if self.wants_fence_at_switch(previous, fences, space) {
            self.fenced_switches_left -= 1;
            fences.fence_if_needed(previous, space, journal)?;
        }
        Ok(())
    }

    fn make_current(&mut self, stream: &Stream, clock: StreamId) {
        self.previous = self.current.replace(Owner { name: stream.id(), clock });
        self.misses_since_switch = 0;
    }

    fn wants_fence_at_switch(&self, previous: StreamId, fences: &Fences, space: &Space) -> bool {
        self.fenced_switches_left > 0 && fences.could_use_fence(previous, space.timeline())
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
}
