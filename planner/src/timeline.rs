//! What the host knows of each stream's progress.
//!
//! Fences cut a stream's work into numbered *epochs*, of which the last is open. A [`Mark`] names a
//! stream's work up to the end of an epoch. Freeing a block only notes the mark of the open epoch, so
//! it costs no event: the fence that closes the epoch can be recorded at any later time.
//!
//! For example, stream A frees a block in its epoch 3. A may reuse the bytes at once, since its work
//! runs in order. When stream B wants them, the heap records a fence on A, which closes epoch 3. B then
//! either waits for that fence on the device, or takes the bytes once the host has seen it complete.

use smallvec::SmallVec;

use crate::units::index_type;

index_type! {
    /// A stream, numbered within its heap.
    StreamId
}

impl StreamId {
    /// No stream: it owns nothing.
    pub const NOBODY: Self = Self(u32::MAX);
}

/// The work queued on a stream between two fences.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Epoch(pub u64);

impl Epoch {
    /// Before any work: always finished.
    pub const NONE: Self = Self(0);
}

/// A stream's work up to the end of an epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Mark {
    /// Whose work.
    pub stream: StreamId,
    /// How much of it.
    pub epoch: Epoch,
}

impl Mark {
    /// Belongs to `stream`, and depends on no work.
    pub fn clean(stream: StreamId) -> Self {
        Self { stream, epoch: Epoch::NONE }
    }
}

/// The latest of some marks, one for each stream.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Marks(SmallVec<[Mark; 2]>);

impl Marks {
    /// Adds a mark, unless a later one of its stream is there.
    pub fn add(&mut self, mark: Mark) {
        match self.0.binary_search_by_key(&mark.stream, |held| held.stream) {
            Ok(at) => self.0[at] = self.0[at].max(mark),
            Err(at) => self.0.insert(at, mark),
        }
    }

    /// Whether there is none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Each mark, by stream.
    pub fn iter(&self) -> impl Iterator<Item = Mark> + '_ {
        self.0.iter().copied()
    }
}

impl Extend<Mark> for Marks {
    fn extend<I: IntoIterator<Item = Mark>>(&mut self, marks: I) {
        for mark in marks {
            self.add(mark);
        }
    }
}

impl FromIterator<Mark> for Marks {
    fn from_iter<I: IntoIterator<Item = Mark>>(marks: I) -> Self {
        let mut all = Self::default();
        all.extend(marks);
        all
    }
}

/// `finished < open` and `stamped <= open`.
#[derive(Clone, Copy, Debug)]
struct Clock {
    open: Epoch,
    /// The latest epoch that something in the books waits on.
    stamped: Epoch,
    finished: Epoch,
    /// Live blocks that will stamp this stream when they are freed.
    users: u64,
}

/// The clocks of all streams.
#[derive(Clone, Debug, Default)]
pub struct Timeline {
    clocks: Vec<Clock>,
}

impl Timeline {
    /// Starts a clock for one more stream.
    pub(crate) fn add_stream(&mut self) -> StreamId {
        self.clocks.push(Clock { open: Epoch(1), stamped: Epoch::NONE, finished: Epoch::NONE, users: 0 });
        StreamId(self.clocks.len() as u32 - 1)
    }

    /// Every stream.
    pub fn streams(&self) -> impl ExactSizeIterator<Item = StreamId> + use<> {
        (0..self.clocks.len() as u32).map(StreamId)
    }

    /// All the work queued on `stream` so far.
    #[inline]
    pub fn now(&self, stream: StreamId) -> Mark {
        Mark { stream, epoch: self.clocks[stream.index()].open }
    }

    /// Like [`now`](Self::now), for a mark that goes into the books and so will need a fence.
    #[inline]
    pub(crate) fn stamp(&mut self, stream: StreamId) -> Mark {
        let clock = &mut self.clocks[stream.index()];
        clock.stamped = clock.open;
        Mark { stream, epoch: clock.open }
    }

    /// Ends the open epoch, once a fence has been recorded, and returns it.
    pub(crate) fn close(&mut self, stream: StreamId) -> Mark {
        let closed = self.now(stream);
        self.clocks[stream.index()].open.0 += 1;
        closed
    }

    /// Notes that the host has seen `mark` complete, which also closes its epoch.
    pub(crate) fn finish(&mut self, mark: Mark) {
        let clock = &mut self.clocks[mark.stream.index()];
        clock.finished = clock.finished.max(mark.epoch);
        clock.open = clock.open.max(Epoch(mark.epoch.0 + 1));
    }

    /// Whether the host has seen `mark` complete.
    #[inline]
    pub fn is_finished(&self, mark: Mark) -> bool {
        mark.epoch <= self.clocks[mark.stream.index()].finished
    }

    /// The unfinished work of `stream` that the books wait on.
    pub fn outstanding(&self, stream: StreamId) -> Option<Mark> {
        let clock = &self.clocks[stream.index()];
        (clock.stamped > clock.finished).then_some(Mark { stream, epoch: clock.stamped })
    }

    /// The unfinished work of all streams that the books wait on.
    pub fn all_outstanding(&self) -> Marks {
        self.streams().filter_map(|stream| self.outstanding(stream)).collect()
    }

    /// Whether a live block was allocated on `stream` or is recorded as used by it.
    pub fn has_users(&self, stream: StreamId) -> bool {
        self.clocks[stream.index()].users > 0
    }

    #[inline]
    pub(crate) fn add_user(&mut self, stream: StreamId) {
        self.clocks[stream.index()].users += 1;
    }

    /// A block is allocated on `stream`: [`add_user`](Self::add_user) and [`now`](Self::now) in one.
    #[inline]
    pub(crate) fn begin_use(&mut self, stream: StreamId) -> Mark {
        let clock = &mut self.clocks[stream.index()];
        clock.users += 1;
        Mark { stream, epoch: clock.open }
    }

    /// A user of `stream` is freed: [`stamp`](Self::stamp) and [`remove_user`](Self::remove_user) in one.
    #[inline]
    pub(crate) fn end_use(&mut self, stream: StreamId) -> Mark {
        let clock = &mut self.clocks[stream.index()];
        clock.users -= 1;
        clock.stamped = clock.open;
        Mark { stream, epoch: clock.open }
    }

    pub(crate) fn remove_user(&mut self, stream: StreamId) {
        self.clocks[stream.index()].users -= 1;
    }
}
