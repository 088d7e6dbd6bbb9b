//! Addresses with chunks of one size: their spans, and the hot path over them.
//!
//! An arena's addresses are cut in two ways. *Slots* are chunk-sized, and say what the driver has mapped
//! (`chunks`). *Spans* are of any size, and say who may use the bytes (`span`):
//!
//! ```text
//! slots  │  home   │  home   │  stale  │unmapped │  home   │
//! spans  │live│  free  │live │        gap        │  free   │
//! ```
//!
//! Offsets are not addresses. An arena starts with none, and gains *ranges* of slots as the driver reserves
//! addresses for them. Ranges lie anywhere in the address space, so at least one unreserved slot stays
//! between any two. No block, window, copy or run of slots can then reach from one into another.
//!
//! What must stay true, and `validate` recounts:
//!
//! - Spans tile all offsets. A slot is a chunk's home exactly if it is in a range and outside every gap.
//! - Every free span is in the bins of its stream, and every gap and awaiting block in its tree.
//! - No two gaps touch. Two free spans of one stream touch only while several streams allocate.
//!
//! This file has the hot path, which finds spans by size. `edit` has what plans do, by address.

mod bins;
mod chunks;
mod edit;
mod free;
mod refs;
mod span;
mod totals;
mod tree;
mod validate;

use slab::Slab;

pub use self::chunks::Backing;
pub(crate) use self::chunks::{Chunks, Location, Presence};
pub(crate) use self::free::{FreeSpans, Kind};
use self::refs::RefsId;
pub use self::refs::{BlockRefs, Use};
pub(crate) use self::span::Spans;
pub use self::span::{BlockFlags, Span, State};
pub use self::totals::Totals;
use self::totals::{FreeCount, LiveCount, whole_chunks_touched};
pub(crate) use self::tree::{Key, Tree, key_of};
pub use self::validate::BrokenInvariant;
use crate::timeline::{Mark, StreamId};
use crate::units::{Bytes, ChunkId, Extent, Slot, Slots, SpanId, round_size};

/// How many slots an arena's offsets span. Some tables have an entry for each slot up to the highest in use.
const MOST_SLOTS: u64 = 1 << 24;

/// While several streams allocate, an idle span of this many chunks does not merge with one that was just freed. A
/// smaller number saves a little memory, but its own stream misses whenever it wants the two together.
const CHUNKS_KEPT_APART: u64 = 64;
/// A block of this many chunks is *huge*: remapping it takes milliseconds, and a chunk is a small share of it.
const HUGE_CHUNKS: u64 = 32;

/// The books of one arena. `live + awaiting + free == homes * chunk`.
#[derive(Clone, Debug)]
pub struct Arena {
    chunk: Bytes,
    /// The slots that have addresses, in order.
    ranges: Vec<Slots>,
    pub(crate) spans: Spans,
    /// Each stream's free spans.
    free: Vec<Option<Box<FreeSpans>>>,
    free_count: FreeCount,
    pub(crate) gaps: Tree,
    pub(crate) awaiting_spans: Tree,
    pub(crate) chunks: Chunks,
    refs: Slab<BlockRefs>,
    /// For each slot, a span that overlapped it when it was last looked up. The hot path leaves
    /// these alone, so each is checked before use.
    hints: Vec<SpanId>,
    live: LiveCount,
    awaiting: Bytes,
    awaiting_blocks: u64,
    /// A free does not merge with a neighbour of another epoch if the older of the two is this large.
    /// Merging would give both the later epoch, and so keep the older from other streams.
    keep_apart_from: Bytes,
    /// Blocks this large are taken for buffers that grow. See `window::growing`.
    growing_from: Bytes,
    /// Every address must keep its memory, as a graph or a checkpoint needs.
    pub(crate) frozen: bool,
    /// Registered ranges that are not within one block. Whoever adds one freezes the arena, which the checker verifies.
    pub(crate) registered_ranges: Vec<Extent>,
    /// Its chunks stay in the books, but may be off the device.
    pub(crate) asleep: bool,
}

impl Arena {
    /// An arena with no addresses yet.
    pub(crate) fn new(chunk: Bytes) -> Self {
        Self {
            chunk,
            ranges: Vec::new(),
            spans: Spans::new(slot_limit(chunk).start(chunk).0),
            free: Vec::new(),
            free_count: FreeCount::default(),
            gaps: Tree::EMPTY,
            awaiting_spans: Tree::EMPTY,
            chunks: Chunks::default(),
            refs: Slab::new(),
            hints: Vec::new(),
            live: LiveCount::default(),
            awaiting: 0,
            awaiting_blocks: 0,
            keep_apart_from: Bytes::MAX,
            growing_from: Bytes::MAX,
            frozen: false,
            registered_ranges: Vec::new(),
            asleep: false,
        }
    }

    /// Chooses whether large free spans stay apart from neighbours of a later epoch.
    pub(crate) fn set_keeps_apart(&mut self, keeps_apart: bool) {
        self.keep_apart_from =
            if keeps_apart { self.chunk.saturating_mul(CHUNKS_KEPT_APART) } else { Bytes::MAX };
    }

    /// Expects a buffer of `size` bytes, and any of about that size, to be asked for again a little larger.
    pub(crate) fn expect_growth(&mut self, size: Bytes) {
        self.growing_from = size - size / 8;
    }

    /// Whether a block of `size` bytes is huge.
    #[inline]
    pub(crate) fn is_huge(&self, size: Bytes) -> bool {
        size / HUGE_CHUNKS >= self.chunk
    }

    /// Whether a request leaves extendable spans for last. Once remapping has made gaps, most large spans end at
    /// one, and a huge request that passed them over would split a span that a still larger one needs.
    #[inline]
    pub(crate) fn prefers_enclosed(&self, size: Bytes) -> bool {
        !self.is_huge(size) || self.chunks.home_run_count() == 1
    }

    /// Whether a block of `size` bytes takes the high end of an extendable span of `span_size`: a growing buffer
    /// that leaves next to nothing of it.
    #[inline]
    pub(crate) fn takes_high_end(&self, size: Bytes, span_size: Bytes) -> bool {
        size >= self.growing_from && (1..size / HUGE_CHUNKS).contains(&(span_size - size))
    }

    /// The size of its chunks.
    pub fn chunk_size(&self) -> Bytes {
        self.chunk
    }

    /// The slots that have addresses, in order. No two ranges touch.
    pub fn ranges(&self) -> &[Slots] {
        &self.ranges
    }

    /// Whether `slot` is in one of its ranges.
    pub fn has_address(&self, slot: Slot) -> bool {
        self.ranges
            .get(self.ranges.partition_point(|range| range.end <= slot))
            .is_some_and(|it| it.contains(slot))
    }

    /// How many slots have addresses.
    pub fn slot_count(&self) -> u32 {
        self.ranges.iter().map(|range| range.count()).sum()
    }

    /// The ranges in which nothing is mapped, which could be given back.
    pub fn empty_ranges(&self) -> impl Iterator<Item = Slots> {
        let is_empty = |range: &Slots| {
            let mut used = range.iter().take_while(|&slot| slot < self.chunks.frontier());
            used.all(|slot| self.backing(slot) == Backing::Unmapped)
        };
        self.ranges.iter().copied().filter(is_empty)
    }

    /// The slots after its last range that a new one could take. No new range can be larger.
    pub fn unreserved(&self) -> Slots {
        let end = slot_limit(self.chunk);
        let start = self.ranges.last().map_or(Slot(0), |last| Slot(last.end.0 + 1));
        Slots { start: start.min(end), end }
    }

    /// Bytes in blocks.
    pub fn live_bytes(&self) -> Bytes {
        self.live.bytes
    }

    /// Bytes in free spans.
    pub fn free_bytes(&self) -> Bytes {
        u64::from(self.chunks.home_count()) * self.chunk - self.live.bytes - self.awaiting
    }

    /// Bytes in freed blocks that are not yet reusable.
    pub fn awaiting_bytes(&self) -> Bytes {
        self.awaiting
    }

    /// Bytes in its chunks, asleep or not.
    pub fn held_bytes(&self) -> Bytes {
        u64::from(self.chunks.count()) * self.chunk
    }

    /// Bytes in its chunks that sleep has released, which is what waking must create.
    pub fn absent_bytes(&self) -> Bytes {
        u64::from(self.chunks.released_count()) * self.chunk
    }

    /// Bytes in its chunks that exist on the device.
    pub fn reserved_bytes(&self) -> Bytes {
        self.held_bytes() - self.absent_bytes()
    }

    /// Its figures, or zeros while it sleeps.
    pub fn totals(&self) -> Totals {
        if self.asleep {
            return Totals::default();
        }
        Totals {
            reserved: self.held_bytes(),
            stranded_bytes: self.free_bytes() - self.free_count.whole_chunk_bytes,
            free_spans: self.free_count.spans,
            mapped_runs: self.chunks.home_run_count().into(),
            awaiting_bytes: self.awaiting,
            awaiting_blocks: self.awaiting_blocks,
        }
    }

    /// Bytes in its spare and detached chunks.
    pub(crate) fn bytes_without_home(&self) -> Bytes {
        u64::from(self.chunks.count() - self.chunks.home_count()) * self.chunk
    }

    /// Whether its free and awaiting bytes come to a chunk, and may leave their addresses.
    pub(crate) fn may_have_chunks_to_vacate(&self) -> bool {
        !self.asleep && !self.frozen && self.free_bytes() + self.awaiting >= self.chunk
    }

    /// At least as many bytes as other arenas could get from it.
    pub(crate) fn unused_bytes(&self) -> Bytes {
        match (self.asleep, self.frozen) {
            (true, _) => 0,
            (false, true) => self.bytes_without_home(),
            (false, false) => self.held_bytes() - self.live.bytes,
        }
    }

    /// Whether it may have a chunk to give back.
    pub(crate) fn has_unused_chunks(&self) -> bool {
        self.may_have_chunks_to_vacate() || !self.asleep && self.bytes_without_home() > 0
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
        self.frozen
    }

    /// Whether any block in it is pinned.
    pub fn has_pins(&self) -> bool {
        self.refs.iter().any(|(_, refs)| refs.pins > 0)
    }

    /// Whether it has a registered range in which blocks may come and go.
    pub fn has_registered_ranges(&self) -> bool {
        !self.registered_ranges.is_empty()
    }

    /// Whether any range of it, or any block, live or freed, is registered.
    pub fn has_registrations(&self) -> bool {
        self.has_registered_ranges() || self.refs.iter().any(|(_, refs)| refs.registrations > 0)
    }

    pub(crate) fn has_movable_blocks(&self) -> bool {
        self.live.movable_blocks > 0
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

    /// Whether the driver has a mapping at `slot` now. In a sleeping arena a home may have none.
    pub fn is_mapped(&self, slot: Slot) -> bool {
        self.backing(slot).chunk().is_some_and(|chunk| self.chunks.get(chunk).presence == Presence::Mapped)
    }

    /// Every slot with a chunk behind it in the books, by address.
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

    /// The chunks that have no address. Steps map or release them from the last to the first.
    pub fn spare_chunks(&self) -> &[ChunkId] {
        self.chunks.spare()
    }

    /// The other streams, pins and graphs of a block, freed or not.
    pub fn refs(&self, span: &Span) -> Option<&BlockRefs> {
        match span.state {
            State::Live { refs: Some(refs), .. } | State::Awaiting { refs, .. } => {
                Some(&self.refs[refs.index()])
            }
            _ => None,
        }
    }

    /// Whether `span` is a block whose address nobody relies on.
    pub fn can_move(&self, span: &Span) -> bool {
        matches!(span.state, State::Live { flags, .. } if flags.contains(BlockFlags::MOVABLE))
            && !self.refs(span).is_some_and(BlockRefs::is_fixed)
    }

    #[inline]
    pub(crate) fn free_spans(&self, stream: StreamId) -> Option<&FreeSpans> {
        self.free.get(stream.index())?.as_deref()
    }

    pub(crate) fn all_free_spans(&self) -> impl Iterator<Item = (StreamId, &FreeSpans)> {
        self.free
            .iter()
            .enumerate()
            .filter_map(|(index, bins)| Some((StreamId(index as u32), bins.as_deref()?)))
    }

    /// The size of the largest span that `stream` can take at once.
    pub fn largest_free(&self, stream: StreamId) -> Bytes {
        self.free_spans(stream).and_then(|bins| bins.descending(&self.spans).next()).unwrap_or(0)
    }

    /// Carves a block from the best fit among the spans of `born.stream`: from its low end, unless the block is a
    /// growing buffer.
    ///
    /// This and `put_free` are kept out of line. If they are inlined, the compiler no longer knows that nothing else points
    /// into the arena, and loads the table of spans again after every store.
    #[inline(never)]
    pub(crate) fn take(&mut self, requested: Bytes, born: Mark, flags: BlockFlags) -> Option<SpanId> {
        let size = round_size(requested);
        let id = self.free_spans(born.stream)?.best_fit(&self.spans, size, || self.prefers_enclosed(size))?;
        let found = self.spans[id].extent();
        if self.takes_high_end(size, found.size()) && self.spans[id].kind == Kind::Extendable {
            let high_end = Extent::at(found.start + (found.size() - size), size);
            return Some(self.take_at(high_end, requested, born, flags));
        }
        let free = self.free.get_mut(born.stream.index())?.as_deref_mut()?;
        let state = State::live(requested, born, flags);
        self.free_count.whole_chunk_bytes -=
            whole_chunks_touched(found, Extent::at(found.start, size), self.chunk);
        self.live.add(size, flags);
        if found.size() == size {
            self.free_count.spans -= 1;
            self.spans[id].state = state;
            free.remove(&mut self.spans, id);
            return Some(id);
        }
        let block = self.spans.split_off_low_end(id, size, state);
        free.note_resized(&mut self.spans, id);
        Some(block)
    }

    /// Frees a live block, of this size and these flags, that nothing refers to. It is reusable at once.
    #[inline(always)]
    pub(crate) fn give_back(&mut self, id: SpanId, size: Bytes, flags: BlockFlags, freed: Mark) {
        self.live.remove(size, flags);
        self.put_free(id, freed);
    }

    /// Frees a live block that has references. It is reusable at once, unless it `must_wait` for them.
    #[cold]
    pub(crate) fn give_back_referenced(&mut self, id: SpanId, freed: Mark, must_wait: bool) {
        let Span { size, state: State::Live { flags, padding, refs: Some(refs), .. }, .. } = self.spans[id]
        else {
            unreachable!("the block is live, and has references")
        };
        self.live.remove(size, flags);
        if must_wait {
            self.start_awaiting(id, State::Awaiting { freed, flags, padding, refs });
        } else {
            self.drop_refs(refs);
            self.put_free(id, freed);
        }
    }

    #[cold]
    fn start_awaiting(&mut self, id: SpanId, state: State) {
        self.awaiting += self.spans[id].size;
        self.awaiting_blocks += 1;
        self.spans[id].state = state;
        self.awaiting_spans.insert(&mut self.spans, id);
    }

    /// Frees a span that has been awaiting `refs`.
    pub(crate) fn stop_awaiting(&mut self, id: SpanId, refs: RefsId, last_use: Mark) {
        self.drop_refs(refs);
        self.awaiting -= self.spans[id].size;
        self.awaiting_blocks -= 1;
        self.awaiting_spans.remove(&mut self.spans, id);
        self.put_free(id, last_use);
    }

    /// Makes a span that is in no bins free, and merges it with its stream's neighbours.
    #[inline(never)]
    fn put_free(&mut self, id: SpanId, freed: Mark) {
        let free = match self.free.get_mut(freed.stream.index()) {
            Some(Some(free)) => free,
            _ => add_free_spans(&mut self.free, freed.stream),
        };
        let span = &self.spans[id];
        let (own, prev, next) = (span.extent(), span.prev, span.next);
        let keep_from = self.keep_apart_from;
        // The neighbour's epoch and size, if the two should merge.
        let joins = |neighbour: Option<&Span>| match neighbour {
            Some(&Span { state: State::Free(theirs), size, .. }) if theirs.stream == freed.stream => {
                let older_size = if theirs.epoch < freed.epoch { size } else { own.size() };
                (theirs.epoch == freed.epoch || older_size < keep_from).then_some((theirs.epoch, size))
            }
            _ => None,
        };
        let (mut merged, mut mark) = (own, freed);
        if let Some((epoch, size)) = joins(self.spans.get(prev)) {
            mark.epoch = mark.epoch.max(epoch);
            merged.start.0 -= size;
            self.free_count.spans -= 1;
            free.remove(&mut self.spans, prev);
            self.spans.absorb_prev(id, prev);
        }
        if let Some((epoch, size)) = joins(self.spans.get(next)) {
            mark.epoch = mark.epoch.max(epoch);
            merged.end += size;
            self.spans[next].state = State::Free(mark);
            self.spans.absorb_prev(next, id);
            free.note_resized(&mut self.spans, next);
        } else {
            self.free_count.spans += 1;
            self.spans[id].state = State::Free(mark);
            free.insert(&mut self.spans, id);
        }
        self.free_count.whole_chunk_bytes += whole_chunks_touched(merged, own, self.chunk);
    }

    /// What refers to a block, freed or not. An empty entry is made if it has none.
    pub(crate) fn refs_mut(&mut self, id: SpanId) -> &mut BlockRefs {
        let refs = match &mut self.spans[id].state {
            State::Live { refs, .. } => {
                *refs.get_or_insert_with(|| RefsId::new(self.refs.insert(BlockRefs::default())))
            }
            State::Awaiting { refs, .. } => *refs,
            State::Unreserved | State::Gap | State::Free(_) => unreachable!("{id:?} is not a block"),
        };
        &mut self.refs[refs.index()]
    }

    #[cold]
    fn drop_refs(&mut self, refs: RefsId) {
        self.refs.remove(refs.index());
    }
}

/// One past an arena's last slot. Huge chunks get fewer slots, so that offsets cannot overflow.
fn slot_limit(chunk: Bytes) -> Slot {
    Slot(MOST_SLOTS.min((1 << 62) / chunk) as u32)
}

#[cold]
fn add_free_spans(free: &mut Vec<Option<Box<FreeSpans>>>, stream: StreamId) -> &mut Box<FreeSpans> {
    free.resize(free.len().max(stream.index() + 1), None);
    free[stream.index()].insert(Box::default())
}
