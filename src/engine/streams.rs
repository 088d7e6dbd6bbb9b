//! The streams that a heap has seen.

use std::collections::{BTreeSet, HashMap, VecDeque};

use smallvec::SmallVec;
use vmheap_planner::{Epoch, StreamId};

use super::Session;
use crate::driver::Event;
use crate::error::{Error, Result};
use crate::stream::Stream;

/// How many entries a new stream looks at for one that it can take over.
const RECYCLE_PROBES: usize = 4;

/// The end of an epoch: an event on its stream, and one on each witness.
#[derive(Clone, Debug)]
pub(super) struct Fence {
    pub(super) epoch: Epoch,
    pub(super) events: SmallVec<[Event; 2]>,
}

/// Another stream that may have used, without saying so, what a stream freed up to `epoch`.
#[derive(Debug)]
pub(super) struct Witness {
    pub(super) stream: Stream,
    pub(super) epoch: Epoch,
}

#[derive(Debug)]
pub(super) struct Entry {
    pub(super) stream: Stream,
    /// Those not yet seen to complete, oldest first.
    pub(super) fences: VecDeque<Fence>,
    /// Those whose epochs are not yet finished.
    pub(super) witnesses: SmallVec<[Witness; 2]>,
    /// It is in `Streams::watched`.
    pub(super) watched: bool,
    /// A free needs no follow-up: the stream is watched and not eager.
    pub(super) quiet: bool,
}

#[derive(Debug, Default)]
pub(super) struct Streams {
    /// The first is the default stream.
    pub(super) entries: Vec<Entry>,
    by_id: HashMap<u64, StreamId>,
    /// The streams that the books may be waiting on, in the order that they will be polled.
    pub(super) watched: VecDeque<StreamId>,
    /// The stream that allocated last, and its id.
    current: Option<(StreamId, u64)>,
    recycle_cursor: usize,
    /// Entries found beyond the one that was needed. They make up for the times when none can be found.
    recyclable: BTreeSet<StreamId>,
}

impl Streams {
    pub(super) fn get(&self, stream: StreamId) -> &Stream {
        &self.entries[stream.index()].stream
    }

    #[inline]
    pub(super) fn current(&self) -> StreamId {
        self.current.map_or(StreamId::NOBODY, |current| current.0)
    }

    pub(super) fn current_id(&self) -> u64 {
        self.current.map_or(0, |current| current.1)
    }

    #[inline]
    pub(super) fn frees_quietly(&self, stream: StreamId) -> bool {
        self.entries[stream.index()].quiet
    }

    #[inline]
    pub(super) fn find_or_nobody(&self, stream: &Stream) -> StreamId {
        match self.current {
            Some((current, id)) if id == stream.id() => current,
            _ => self.by_id.get(&stream.id()).copied().unwrap_or(StreamId::NOBODY),
        }
    }
}

impl Session<'_> {
    /// The stream's number in the books. It may be of another GPU, but not of another kind of driver.
    pub(super) fn register(&mut self, stream: &Stream) -> Result<StreamId> {
        let known = self.books.streams.find_or_nobody(stream);
        if known != StreamId::NOBODY {
            return Ok(known);
        } else if stream.ordinal().is_some() != self.engine.default_stream.ordinal().is_some() {
            return Err(Error::ForeignStream);
        }
        let recycled = self.find_abandoned();
        let id = recycled.unwrap_or_else(|| self.books.space.add_stream());
        let streams = &mut self.books.streams;
        if let Some(entry) = streams.entries.get_mut(id.index()) {
            streams.by_id.remove(&entry.stream.id());
            (entry.stream, entry.quiet) = (stream.clone(), false);
            entry.fences.clear();
        } else {
            let (fences, witnesses) = Default::default();
            streams.entries.push(Entry {
                stream: stream.clone(),
                fences,
                witnesses,
                watched: false,
                quiet: false,
            });
        }
        streams.by_id.insert(stream.id(), id);
        Ok(id)
    }

    /// An entry whose stream nobody can use again, and whose work has all finished. Its successor
    /// inherits its free spans, so a program that makes a stream for each call piles nothing up.
    fn find_abandoned(&mut self) -> Option<StreamId> {
        let others = self.books.streams.entries.len().saturating_sub(1);
        for _ in 0..RECYCLE_PROBES.min(others) {
            let streams = &mut self.books.streams;
            streams.recycle_cursor = streams.recycle_cursor % others + 1;
            let id = StreamId(streams.recycle_cursor as u32);
            if self.is_deserted(id) && !self.books.space.capturing {
                let observed = self.observe(id);
                self.tolerate(observed);
            }
            if self.is_recyclable(id) {
                self.books.streams.recyclable.insert(id);
            }
        }
        // A retired stream may have been used again since it was found.
        while let Some(id) = self.books.streams.recyclable.pop_first() {
            if self.is_recyclable(id) {
                return Some(id);
            }
        }
        None
    }

    fn is_deserted(&self, id: StreamId) -> bool {
        let streams = &self.books.streams;
        id != streams.current() && streams.get(id).is_abandoned() && !self.books.space.timeline.has_users(id)
    }

    fn is_recyclable(&self, id: StreamId) -> bool {
        self.is_deserted(id) && self.books.space.timeline.outstanding(id).is_none()
    }

    /// Notes who allocates. The stream that did until now is fenced, so that what it freed can soon
    /// be seen to be finished.
    pub(super) fn switch_to(&mut self, stream: StreamId) {
        let id = self.books.streams.get(stream).id();
        let Some((previous, _)) =
            self.books.streams.current.replace((stream, id)).filter(|it| it.0 != stream)
        else {
            return;
        };
        if !self.books.space.is_shared() {
            self.books.space.share();
        }
        if !self.books.streams.get(previous).is_eager() {
            self.fence_if_needed(previous);
        }
    }
}
