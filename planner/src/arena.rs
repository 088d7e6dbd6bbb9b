//! One address range: its spans, and the hot path over them.

mod bins;
mod chunks;
mod edit;
mod span;
mod ties;
mod validate;

use slab::Slab;

pub(crate) use self::bins::{Bins, Key, key_of};
pub use self::chunks::Backing;
pub(crate) use self::chunks::{Chunks, Residence};
pub(crate) use self::span::Spans;
pub use self::span::{BlockFlags, Span, State};
use self::ties::TiesId;
pub use self::ties::{Ties, Use};
pub use self::validate::BrokenInvariant;
use crate::timeline::{Mark, StreamId};
use crate::units::{Bytes, ChunkId, Slot, SpanId, round_size};

/// The books of one address range. `live + awaiting + free == homes * chunk`.
#[derive(Clone, Debug)]
pub struct Arena {
    chunk: Bytes,
    slot_count: u32,
    pub(crate) spans: Spans,
    /// Each stream's free spans.
    free: Vec<Option<Box<Bins>>>,
    gaps: Option<Box<Bins>>,
    pub(crate) chunks: Chunks,
    ties: Slab<Ties>,
    /// For each slot, a span that overlapped it when it was last looked up. The hot path leaves
    /// these alone, so each is checked before use.
    landmarks: Vec<SpanId>,
    live: Bytes,
    awaiting: Bytes,
    movable_blocks: u64,
    /// A free does not merge with a neighbour of another epoch if the older of the two is this large.
    /// Merging would give both the later epoch, and so keep the older from other streams.
    pub(crate) keep_apart_from: Bytes,
    /// Graphs and checkpoints that need every address to keep its memory.
    pub(crate) freezes: u32,
    /// Its chunks are in the books, but not on the device.
    pub(crate) asleep: bool,
}

impl Arena {
    /// An arena with no addresses yet.
    pub(crate) fn new(chunk: Bytes, keeps_apart: bool) -> Self {
        Self {
            chunk,
            slot_count: 0,
            spans: Spans::default(),
            free: Vec::new(),
            gaps: None,
            chunks: Chunks::default(),
            ties: Slab::new(),
            landmarks: Vec::new(),
            live: 0,
            awaiting: 0,
            movable_blocks: 0,
            keep_apart_from: if keeps_apart { chunk } else { Bytes::MAX },
            freezes: 0,
            asleep: false,
        }
    }

    /// Gives it its addresses, once.
    pub(crate) fn open(&mut self, slot_count: u32) {
        let gap;
        (self.spans, gap) = Spans::new(u64::from(slot_count) * self.chunk);
        self.slot_count = slot_count;
        self.index(gap);
    }

    /// The size of its chunks.
    pub fn chunk_size(&self) -> Bytes {
        self.chunk
    }

    /// The size of its address range, in slots.
    pub fn slot_count(&self) -> u32 {
        self.slot_count
    }

    /// Bytes in blocks.
    pub fn live_bytes(&self) -> Bytes {
        self.live
    }

    /// Bytes in free spans.
    pub fn free_bytes(&self) -> Bytes {
        u64::from(self.chunks.home_count()) * self.chunk - self.live - self.awaiting
    }

    /// Bytes in freed blocks that are not yet reusable.
    pub fn awaiting_bytes(&self) -> Bytes {
        self.awaiting
    }

    /// Bytes in its chunks, asleep or not.
    pub fn held_bytes(&self) -> Bytes {
        u64::from(self.chunks.count()) * self.chunk
    }

    /// Bytes in its chunks that have no home: spare, or on their way out.
    pub(crate) fn homeless_bytes(&self) -> Bytes {
        u64::from(self.chunks.count() - self.chunks.home_count()) * self.chunk
    }

    /// How many stale slots are still mapped.
    pub fn stale_count(&self) -> u32 {
        self.chunks.stale_count()
    }

    /// Whether its pool is asleep.
    pub fn is_asleep(&self) -> bool {
        self.asleep
    }

    /// Whether every address must keep its memory.
    pub fn is_frozen(&self) -> bool {
        self.freezes > 0
    }

    /// Whether any block in it is pinned.
    pub fn has_pins(&self) -> bool {
        self.ties.iter().any(|(_, ties)| ties.pins > 0)
    }

    pub(crate) fn has_movable_blocks(&self) -> bool {
        self.movable_blocks > 0
    }

    /// One span.
    #[inline]
    pub fn span(&self, id: SpanId) -> &Span {
        &self.spans[id]
    }

    /// Every span, by address.
    pub fn spans(&self) -> impl Iterator<Item = (SpanId, &Span)> {
        self.spans.iter_from(self.spans.first())
    }

    /// What is behind a slot.
    pub fn backing(&self, slot: Slot) -> Backing {
        self.chunks.backing(slot)
    }

    /// Every slot with a chunk behind it, by address.
    pub fn mappings(&self) -> impl Iterator<Item = (Slot, Backing)> {
        let slots = (0..self.chunks.frontier().0).map(Slot);
        slots.map(|slot| (slot, self.backing(slot))).filter(|(_, backing)| *backing != Backing::Unmapped)
    }

    /// Every chunk that has a home, by address.
    pub fn homes(&self) -> impl Iterator<Item = (Slot, ChunkId)> {
        self.mappings().filter_map(|(slot, backing)| match backing {
            Backing::Home(chunk) => Some((slot, chunk)),
            Backing::Unmapped | Backing::Stale { .. } => None,
        })
    }

    /// Every chunk.
    pub fn chunk_ids(&self) -> impl Iterator<Item = ChunkId> {
        self.chunks.iter().map(|(id, _)| id)
    }

    /// The id that the next chunk created will have.
    pub fn next_chunk(&self) -> ChunkId {
        self.chunks.next_id()
    }

    /// The chunk at home in `twin`, or else the spare one that the next step will map or release.
    pub fn source_chunk(&self, twin: Option<Slot>) -> Option<ChunkId> {
        self.chunks.source(twin)
    }

    /// What ties down a block, freed or not.
    pub fn ties(&self, span: &Span) -> Option<&Ties> {
        match span.state {
            State::Live { ties: Some(ties), .. } | State::Awaiting { ties, .. } => {
                Some(&self.ties[ties.index()])
            }
            _ => None,
        }
    }

    /// Whether `span` is a block whose address nobody relies on.
    pub fn can_move(&self, span: &Span) -> bool {
        matches!(span.state, State::Live { flags, .. } if flags.contains(BlockFlags::MOVABLE))
            && !self.ties(span).is_some_and(Ties::is_fixed)
    }

    #[inline]
    pub(crate) fn free_spans(&self, stream: StreamId) -> Option<&Bins> {
        self.free.get(stream.index())?.as_deref()
    }

    pub(crate) fn all_free_spans(&self) -> impl Iterator<Item = (StreamId, &Bins)> {
        self.free
            .iter()
            .enumerate()
            .filter_map(|(index, bins)| Some((StreamId(index as u32), bins.as_deref()?)))
    }

    pub(crate) fn visit_gaps(&self, visit: &mut impl FnMut(SpanId)) {
        self.gaps.iter().for_each(|gaps| gaps.visit_from(&self.spans, 0, visit));
    }

    /// The size of the largest span that `stream` can take at once.
    pub fn largest_free(&self, stream: StreamId) -> Bytes {
        self.free_spans(stream).and_then(|bins| bins.descending(&self.spans).next()).unwrap_or(0)
    }

    /// Carves a block from the low end of the best fit among the spans of `born.stream`.
    #[inline]
    pub(crate) fn take(&mut self, requested: Bytes, born: Mark, flags: BlockFlags) -> Option<SpanId> {
        let size = round_size(requested);
        let bins = self.free.get_mut(born.stream.index())?.as_deref_mut()?;
        let id = bins.first_from(&self.spans, (size, 0))?;
        bins.remove(&mut self.spans, id);
        if self.spans[id].size > size {
            let rest = self.spans.split(id, size);
            bins.insert(&mut self.spans, rest);
        }
        self.occupy(id, requested, born, flags);
        Some(id)
    }

    #[inline]
    fn occupy(&mut self, id: SpanId, requested: Bytes, born: Mark, flags: BlockFlags) {
        let span = &mut self.spans[id];
        span.state = State::Live { born, flags, padding: (span.size - requested) as u16, ties: None };
        self.live += span.size;
        self.movable_blocks += u64::from(flags.contains(BlockFlags::MOVABLE));
    }

    /// Frees a block. With `ties`, it awaits them.
    #[inline]
    pub(crate) fn give_back(&mut self, id: SpanId, freed: Mark, flags: BlockFlags, ties: Option<TiesId>) {
        let size = self.spans[id].size;
        self.live -= size;
        self.movable_blocks -= u64::from(flags.contains(BlockFlags::MOVABLE));
        if let Some(ties) = ties {
            self.awaiting += size;
            self.spans[id].state = State::Awaiting { freed, flags, ties };
        } else {
            self.put_free(id, freed);
        }
    }

    /// Frees a span that awaited its ties.
    pub(crate) fn stop_awaiting(&mut self, id: SpanId, ties: TiesId, last_use: Mark) {
        self.ties.remove(ties.index());
        self.awaiting -= self.spans[id].size;
        self.put_free(id, last_use);
    }

    /// Makes an unindexed span free, and merges it with its stream's neighbours.
    #[inline]
    fn put_free(&mut self, mut id: SpanId, mut mark: Mark) {
        if self.free_spans(mark.stream).is_none() {
            self.add_bins(mark.stream);
        }
        let Some(bins) = self.free[mark.stream.index()].as_deref_mut() else { return };
        let Span { prev, next, size, .. } = self.spans[id];
        let freed = mark;
        let keep_from = self.keep_apart_from;
        let joins = |neighbour: Option<&Span>| match neighbour {
            Some(&Span { state: State::Free(theirs), size: their_size, .. })
                if theirs.stream == freed.stream =>
            {
                let older_size = if theirs.epoch < freed.epoch { their_size } else { size };
                (older_size < keep_from || theirs.epoch == freed.epoch).then_some(theirs.epoch)
            }
            _ => None,
        };
        if let Some(epoch) = joins(self.spans.get(next)) {
            mark.epoch = mark.epoch.max(epoch);
            bins.remove(&mut self.spans, next);
            self.spans.absorb_next(id);
        }
        if let Some(epoch) = joins(self.spans.get(prev)) {
            mark.epoch = mark.epoch.max(epoch);
            bins.remove(&mut self.spans, prev);
            self.spans.absorb_next(prev);
            id = prev;
        }
        self.spans[id].state = State::Free(mark);
        bins.insert(&mut self.spans, id);
    }

    #[cold]
    fn add_bins(&mut self, stream: StreamId) {
        self.free.resize(self.free.len().max(stream.index() + 1), None);
        self.free[stream.index()] = Some(Box::default());
    }

    /// The ties of a block, freed or not, made if it has none.
    pub(crate) fn ties_mut(&mut self, id: SpanId) -> Option<&mut Ties> {
        let ties = match &mut self.spans[id].state {
            State::Live { ties, .. } => {
                *ties.get_or_insert_with(|| TiesId::new(self.ties.insert(Ties::default())))
            }
            State::Awaiting { ties, .. } => *ties,
            State::Gap | State::Free(_) => return None,
        };
        Some(&mut self.ties[ties.index()])
    }

    pub(crate) fn drop_ties(&mut self, ties: TiesId) {
        self.ties.remove(ties.index());
    }
}
