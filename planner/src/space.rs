//! The books of a heap: all its arenas, under one capacity and one timeline.
//!
//! [`Space`] is state and makes no choice beyond best fit. It changes in three ways: blocks are taken and
//! freed, streams make progress, and the steps of plans are entered once the driver has carried them out.
//!
//! A freed block is normally free at once, to its own stream. If another stream has used it, or a pin or
//! a graph still knows its address, it *awaits* them first:
//!
//! ```text
//!        take          free
//! free ───────► live ───────► free
//!                 └─────────► awaiting ───────► free, and reported by `take_reusable`
//! ```
//!
//! What must stay true, and `validate` recounts: `reserved` is the sum of the chunks that exist on the
//! device, `resident` that of the live blocks in arenas that are awake, and no block awaits work that the
//! host has seen finish.

mod arenas;
mod validate;

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};

use self::arenas::Arenas;
use crate::arena::{Arena, BlockFlags, BlockRefs, Presence, Span, State, Totals};
use crate::cost::Prices;
use crate::plan::{Plan, Step};
use crate::timeline::{Epoch, Mark, StreamId, Timeline};
use crate::units::{ArenaId, Bytes, Extent, Offset, PoolId, Slots, SpanId, round_size};

/// The settings that planning obeys.
#[derive(Clone, Copy, Debug)]
pub struct Rules {
    /// The most bytes that may be reserved.
    pub capacity: Bytes,
    /// The chunk size of small arenas.
    pub small_chunk: Bytes,
    /// The chunk size of large arenas.
    pub large_chunk: Bytes,
    /// Requests that round to less than this are small.
    pub small_limit: Bytes,
    /// Free chunks may change home.
    pub remap: bool,
    /// A chunk may have several addresses at once.
    pub late_unmap: bool,
    /// What chooses among plans that copy.
    pub prices: Prices,
}

/// A block, wherever it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BlockId {
    /// Its arena.
    pub arena: ArenaId,
    /// Its span there.
    pub span: SpanId,
}

impl BlockId {
    /// Both parts as one number, which is what events and snapshots call the block.
    #[inline(always)]
    pub fn number(self) -> u64 {
        u64::from(self.arena.0) << 32 | u64::from(self.span.0)
    }

    /// The inverse of [`number`](Self::number).
    #[inline(always)]
    pub fn from_number(number: u64) -> Self {
        Self { arena: ArenaId((number >> 32) as u32), span: SpanId(number as u32) }
    }
}

/// What a freed block was.
#[derive(Clone, Copy, Debug)]
pub struct Freed {
    /// Its arena.
    pub arena: ArenaId,
    /// Its bytes.
    pub extent: Extent,
    /// The size that was asked for, before rounding.
    pub requested: Bytes,
    /// Its stream.
    pub stream: StreamId,
    /// What its owner said of it.
    pub flags: BlockFlags,
    /// It is not yet reusable.
    pub awaiting: bool,
}

/// The books of a heap.
#[derive(Clone, Debug)]
pub struct Space {
    rules: Rules,
    timeline: Timeline,
    arenas: Arenas,
    /// The arenas that have a chunk in the books, asleep or not.
    with_chunks: BTreeSet<ArenaId>,
    /// For each stream, the freed blocks that await it, soonest first. An entry may outlive its
    /// block, since it only prompts a look at what the block awaits.
    waiters: Vec<BinaryHeap<Reverse<(Epoch, BlockId)>>>,
    /// Blocks that have stopped awaiting since the heap last asked.
    reusable: Vec<Freed>,
    shared: bool,
    reserved: Bytes,
    resident: Bytes,
}

/// Streams, pools and totals.
impl Space {
    /// Books with the default pool, no addresses and no streams.
    pub fn new(rules: Rules) -> Self {
        Self {
            rules,
            timeline: Timeline::default(),
            arenas: Arenas::new([rules.small_chunk, rules.large_chunk]),
            with_chunks: BTreeSet::new(),
            waiters: Vec::new(),
            reusable: Vec::new(),
            shared: false,
            reserved: 0,
            resident: 0,
        }
    }

    /// The settings.
    #[inline]
    pub fn rules(&self) -> &Rules {
        &self.rules
    }

    /// Changes the most bytes that may be reserved. It may be less than is reserved now.
    pub fn set_capacity(&mut self, capacity: Bytes) {
        self.rules.capacity = capacity;
        self.choose_merging();
    }

    /// Each stream's progress.
    #[inline]
    pub fn timeline(&self) -> &Timeline {
        &self.timeline
    }

    /// Starts the books of one more stream.
    pub fn add_stream(&mut self) -> StreamId {
        self.waiters.push(BinaryHeap::new());
        self.timeline.add_stream()
    }

    /// Ends the open epoch of `stream`, once a fence has been recorded, and returns it.
    pub fn close_epoch(&mut self, stream: StreamId) -> Mark {
        self.timeline.close(stream)
    }

    /// Whether several streams allocate.
    #[inline]
    pub fn is_shared(&self) -> bool {
        self.shared
    }

    /// Notes whether several streams allocate. Going back to one visits every free span, to merge those
    /// that were kept apart.
    pub fn set_shared(&mut self, shared: bool) {
        if self.shared && !shared {
            for &id in &self.with_chunks {
                self.arenas[id].merge_free_spans();
            }
        }
        self.shared = shared;
        self.choose_merging();
    }

    /// Merging a span that was just freed with an idle one makes both look busy to other streams, which
    /// would then grow the heap. So while there is room, large idle spans stay apart. On a full device
    /// those streams can wait instead, and merged spans save remapping.
    fn choose_merging(&mut self) {
        self.arenas.set_keeps_apart(self.shared && self.headroom() >= self.rules.large_chunk);
    }

    /// Adds the arenas of one more pool.
    pub fn add_pool(&mut self) {
        self.arenas.add_pool();
    }

    /// Notes that the driver has reserved addresses for `count` more slots, at most as many as
    /// [`Arena::unreserved`] has. Returns which slots they are.
    pub fn add_range(&mut self, id: ArenaId, count: u32) -> Slots {
        let slots = self.arena(id).place_range(count);
        self.add_range_at(id, slots);
        slots
    }

    pub(crate) fn add_range_at(&mut self, id: ArenaId, slots: Slots) {
        self.arenas[id].add_range(slots);
    }

    /// Notes that the addresses of one of [`Arena::empty_ranges`] have been given back.
    pub fn remove_range(&mut self, id: ArenaId, slots: Slots) {
        self.arenas[id].remove_range(slots);
    }

    /// Forgets all about an arena but its ranges, which are then empty. It has no block, and no chunk on the device.
    pub fn reset_arena(&mut self, id: ArenaId) {
        let arena = self.arena(id);
        debug_assert_eq!([arena.live_bytes(), arena.awaiting_bytes(), arena.reserved_bytes()], [0; 3]);
        self.arenas.reset(id);
        self.with_chunks.remove(&id);
    }

    /// Chooses whether every address of `pool` must keep its memory.
    pub fn set_frozen(&mut self, pool: PoolId, frozen: bool) {
        for id in pool.arenas() {
            self.arenas[id].frozen = frozen;
        }
    }

    /// Notes one more, or one fewer, registration of a mapped range in which blocks may come and go. Its pool must be
    /// frozen meanwhile.
    pub fn set_range_registered(&mut self, id: ArenaId, range: Extent, registered: bool) {
        let ranges = &mut self.arenas[id].registered_ranges;
        if registered {
            ranges.push(range);
        } else {
            ranges.swap_remove(ranges.iter().position(|&it| it == range).expect("the range is registered"));
        }
    }

    /// Closes an arena before its chunks leave the device, or opens it once they are all back.
    pub fn set_asleep(&mut self, id: ArenaId, asleep: bool) {
        let arena = &mut self.arenas[id];
        if arena.asleep == asleep {
            return;
        }
        arena.asleep = asleep;
        if asleep {
            self.resident -= arena.live_bytes();
        } else {
            debug_assert!(arena.homes().all(|(slot, _)| arena.is_mapped(slot)), "an arena wakes whole");
            self.resident += arena.live_bytes();
        }
    }

    /// One arena.
    #[inline]
    pub fn arena(&self, id: ArenaId) -> &Arena {
        &self.arenas[id]
    }

    /// Every arena.
    pub fn arenas(&self) -> impl ExactSizeIterator<Item = (ArenaId, &Arena)> {
        self.arenas.iter()
    }

    /// The arenas that have a chunk in the books, asleep or not, in order. It does not visit the others.
    pub fn arenas_with_chunks(&self) -> impl ExactSizeIterator<Item = (ArenaId, &Arena)> {
        self.with_chunks.iter().map(|&id| (id, self.arena(id)))
    }

    /// The arenas that may have a chunk to give back, in order. It does not visit the others.
    pub(crate) fn arenas_with_unused_chunks(&self) -> impl Iterator<Item = ArenaId> {
        self.arenas.with_unused_chunks()
    }

    /// The sum of [`Arena::unused_bytes`]. It takes constant time.
    pub(crate) fn unused_bytes(&self) -> Bytes {
        self.arenas.unused_bytes()
    }

    /// The arena of `pool` that a request goes to first.
    #[inline]
    pub fn arena_for(&self, pool: PoolId, requested: Bytes) -> ArenaId {
        if round_size(requested) < self.rules.small_limit { pool.small() } else { pool.large() }
    }

    /// Physical bytes held.
    pub fn reserved(&self) -> Bytes {
        self.reserved
    }

    /// What capacity still allows.
    pub fn headroom(&self) -> Bytes {
        self.rules.capacity.saturating_sub(self.reserved)
    }

    /// Bytes in the live blocks of the arenas that are awake.
    #[inline]
    pub fn resident(&self) -> Bytes {
        self.resident
    }

    /// The sums over the small arenas, or the large ones, that are awake. It takes constant time.
    pub fn totals(&self, small: bool) -> Totals {
        self.arenas.totals(small)
    }
}

/// A block's life.
impl Space {
    /// A block's span.
    #[inline]
    pub fn block(&self, block: BlockId) -> &Span {
        self.arena(block.arena).span(block.span)
    }

    /// A live block's stream, and that stream's work when the block came to its address.
    #[inline]
    pub fn born(&self, block: BlockId) -> Option<Mark> {
        match self.block(block).state {
            State::Live { born, .. } => Some(born),
            _ => None,
        }
    }

    /// A block's other streams, pins and graphs.
    pub fn refs(&self, block: BlockId) -> Option<&BlockRefs> {
        self.arena(block.arena).refs(self.block(block))
    }

    /// The live blocks of a pool: the small arena's and then the large one's, each by address.
    pub fn live_blocks(&self, pool: PoolId) -> impl Iterator<Item = BlockId> {
        pool.arenas().into_iter().flat_map(|arena| {
            let live = self.arena(arena).spans().filter(|(_, span)| matches!(span.state, State::Live { .. }));
            live.map(move |(span, _)| BlockId { arena, span })
        })
    }

    /// Best fit among the free spans of `stream`, in an arena that is awake.
    pub fn take(
        &mut self,
        arena: ArenaId,
        stream: StreamId,
        requested: Bytes,
        flags: BlockFlags,
    ) -> Option<BlockId> {
        self.take_and_locate(arena, stream, requested, flags).map(|(block, _)| block)
    }

    /// The hot path: [`take`](Self::take), and where the block begins.
    #[inline(always)]
    pub fn take_and_locate(
        &mut self,
        id: ArenaId,
        stream: StreamId,
        requested: Bytes,
        flags: BlockFlags,
    ) -> Option<(BlockId, Offset)> {
        let arena = &mut self.arenas[id];
        debug_assert!(!arena.is_asleep(), "a sleeping arena serves no request");
        let Some(span) = arena.take(requested, self.timeline.begin_use(stream), flags) else {
            self.timeline.remove_user(stream);
            return None;
        };
        self.resident += round_size(requested);
        Some((BlockId { arena: id, span }, arena.span(span).offset))
    }

    /// Makes a block of bytes that `stream` has just claimed.
    pub fn take_at(
        &mut self,
        arena: ArenaId,
        stream: StreamId,
        start: Offset,
        requested: Bytes,
        flags: BlockFlags,
    ) -> BlockId {
        let extent = Extent::at(start, round_size(requested));
        let span = self.arenas[arena].take_at(extent, requested, self.timeline.begin_use(stream), flags);
        self.resident += extent.size();
        BlockId { arena, span }
    }

    /// The hot path of [`free`](Self::free), for a block that is reusable at once. It does nothing if anything refers to
    /// the block, if its arena sleeps, or if its stream is not `accepted`.
    ///
    /// It repeats the plain case of `free` on purpose. With no other case, its result can stay in registers.
    #[inline(always)]
    pub fn free_if(&mut self, block: BlockId, accepted: impl FnOnce(StreamId) -> bool) -> Option<Freed> {
        let arena = &mut self.arenas[block.arena];
        let span = arena.span(block.span);
        let State::Live { born, flags, padding, refs: None } = span.state else { return None };
        if arena.is_asleep() || !accepted(born.stream) {
            return None;
        }
        let extent = span.extent();
        self.resident -= extent.size();
        arena.give_back(block.span, extent.size(), flags, self.timeline.end_use(born.stream));
        let requested = extent.size() - Bytes::from(padding);
        Some(Freed { arena: block.arena, extent, requested, stream: born.stream, flags, awaiting: false })
    }

    /// Frees a live block. It is reusable at once unless another stream or a graph may still use it.
    pub fn free(&mut self, block: BlockId) -> Freed {
        let arena = &mut self.arenas[block.arena];
        let span = arena.span(block.span);
        let extent = span.extent();
        let State::Live { born, flags, padding, refs } = span.state else {
            unreachable!("only a live block is freed")
        };
        if !arena.is_asleep() {
            self.resident -= extent.size();
        }
        let freed = self.timeline.end_use(born.stream);
        let awaiting = match refs {
            None => {
                arena.give_back(block.span, extent.size(), flags, freed);
                false
            }
            Some(_) => self.free_referenced(block, freed),
        };
        let requested = extent.size() - Bytes::from(padding);
        Freed { arena: block.arena, extent, requested, stream: born.stream, flags, awaiting }
    }

    /// Ends the uses that last until the free, and frees the block. Returns whether it must await anything.
    #[cold]
    fn free_referenced(&mut self, block: BlockId, freed: Mark) -> bool {
        let refs = self.arenas[block.arena].refs_mut(block.span);
        for it in &mut refs.uses {
            if it.until_freed {
                it.last = self.timeline.end_use(it.stream).epoch;
            }
        }
        for mark in refs.marks().filter(|&mark| !self.timeline.is_finished(mark)) {
            self.waiters[mark.stream.index()].push(Reverse((mark.epoch, block)));
        }
        let must_wait = refs.outlast_free(&self.timeline);
        self.arenas[block.arena].give_back_referenced(block.span, freed, must_wait);
        must_wait
    }

    fn refs_mut(&mut self, block: BlockId) -> &mut BlockRefs {
        self.arenas[block.arena].refs_mut(block.span)
    }

    /// Another stream uses the block until it is freed.
    pub fn use_until_freed(&mut self, block: BlockId, stream: StreamId) {
        if !std::mem::replace(&mut self.refs_mut(block).use_by(stream).until_freed, true) {
            self.timeline.add_user(stream);
        }
    }

    /// The work queued so far on `stream` uses the block, which may be freed and still pinned.
    pub fn use_until_now(&mut self, block: BlockId, stream: StreamId) {
        let now = self.timeline.stamp(stream);
        self.refs_mut(block).use_by(stream).last = now.epoch;
        if self.born(block).is_none() {
            self.waiters[stream.index()].push(Reverse((now.epoch, block)));
        }
    }

    /// Another stream has been made to wait for the block's own.
    pub fn set_ordered(&mut self, block: BlockId, stream: StreamId, name: u64) {
        self.refs_mut(block).use_by(stream).ordered_as = Some(name);
    }

    /// Counts one more, or one fewer, guard that knows the block's address.
    pub fn set_pinned(&mut self, block: BlockId, pinned: bool) {
        let refs = self.refs_mut(block);
        refs.pins = if pinned { refs.pins + 1 } else { refs.pins - 1 };
        self.reuse_if_ready(block);
    }

    /// Counts one more, or one fewer, graph or export that knows the block's address.
    pub fn set_held(&mut self, block: BlockId, held: bool) {
        let refs = self.refs_mut(block);
        refs.holds = if held { refs.holds + 1 } else { refs.holds - 1 };
        self.reuse_if_ready(block);
    }

    /// Counts one more, or one fewer, registration: somebody who knows the block's physical memory.
    pub fn set_registered(&mut self, block: BlockId, registered: bool) {
        let refs = self.refs_mut(block);
        refs.registrations = if registered { refs.registrations + 1 } else { refs.registrations - 1 };
        self.reuse_if_ready(block);
    }

    /// Notes that the host has seen `mark` complete, and frees the blocks that awaited only that.
    pub fn finish(&mut self, mark: Mark) {
        self.timeline.finish(mark);
        while let Some(&Reverse((epoch, block))) = self.waiters[mark.stream.index()].peek()
            && epoch <= mark.epoch
        {
            self.waiters[mark.stream.index()].pop();
            self.reuse_if_ready(block);
        }
    }

    /// Makes `block` reusable if it is a freed one with nothing left to await. It may be long gone.
    fn reuse_if_ready(&mut self, block: BlockId) {
        let arena = self.arena(block.arena);
        if let Some(span) = arena.spans.get(block.span)
            && let State::Awaiting { freed, .. } = span.state
            && !arena.refs(span).is_some_and(|refs| refs.outlast_free(&self.timeline))
        {
            self.stop_awaiting(block, freed);
        }
    }

    fn stop_awaiting(&mut self, block: BlockId, last_use: Mark) {
        let span = self.block(block);
        let State::Awaiting { freed, flags, padding, refs } = span.state else {
            unreachable!("{block:?} awaits nothing")
        };
        let extent = span.extent();
        self.reusable.push(Freed {
            arena: block.arena,
            extent,
            requested: extent.size() - Bytes::from(padding),
            stream: freed.stream,
            flags,
            awaiting: false,
        });
        self.arenas[block.arena].stop_awaiting(block.span, refs, last_use);
    }

    /// The blocks that have stopped awaiting since the last call.
    pub fn take_reusable(&mut self) -> Vec<Freed> {
        std::mem::take(&mut self.reusable)
    }
}

/// Entering plans.
impl Space {
    /// Enters one step, which the driver has carried out. Returns how many blocks it shifted.
    pub fn apply(&mut self, id: ArenaId, stream: StreamId, step: &Step) -> u64 {
        let arena = &mut self.arenas[id];
        let chunk = arena.chunk_size();
        match *step {
            Step::Create => {
                arena.chunks.create(stream);
                self.with_chunks.insert(id);
                self.set_reserved(self.reserved + chunk);
            }
            Step::Release => {
                arena.chunks.release();
                if arena.held_bytes() == 0 {
                    self.with_chunks.remove(&id);
                }
                self.set_reserved(self.reserved - chunk);
            }
            Step::Map { slot, source } => arena.chunks.map(slot, source, stream),
            Step::Unmap(slot) => arena.chunks.unmap(slot),
            Step::Wait(_) => {}
            Step::ExpectGrowth(size) => arena.expect_growth(size),
            Step::Claim(extent) => self.claim(id, stream, extent),
            Step::Vacate(slots) => arena.vacate(slots, stream, &self.timeline),
            Step::Settle(slots) => arena.settle(slots, stream, &mut self.timeline),
            Step::Move(motion) => {
                arena.lift(motion.block, self.timeline.stamp(stream), &mut self.timeline);
                arena.lower(motion.block, motion.destination());
            }
            Step::Shift { from, to } => return self.shift(id, stream, from, Slots::at(to, from.count())),
            Step::UnmapHome(slot) => arena.chunks.change_presence(slot, Presence::Mapped, Presence::Unmapped),
            Step::ReleaseHome(slot) => {
                arena.chunks.change_presence(slot, Presence::Unmapped, Presence::Released);
                self.set_reserved(self.reserved - chunk);
            }
            Step::CreateHome(slot) => {
                arena.chunks.change_presence(slot, Presence::Released, Presence::Unmapped);
                self.set_reserved(self.reserved + chunk);
            }
            Step::MapHome(slot) => arena.chunks.change_presence(slot, Presence::Unmapped, Presence::Mapped),
        }
        0
    }

    /// The spans that overlap `extent`. Finding them updates the arena's search hints.
    pub(crate) fn spans_in(&mut self, id: ArenaId, extent: Extent) -> Vec<Span> {
        self.arenas[id].overlapping(extent).map(|(_, span)| *span).collect()
    }

    /// Enters every step, as if the driver had carried them out. Returns how many blocks it shifted.
    pub fn apply_all(&mut self, plan: &Plan) -> u64 {
        plan.steps.iter().map(|step| self.apply(plan.arena, plan.stream, step)).sum()
    }

    fn set_reserved(&mut self, reserved: Bytes) {
        self.reserved = reserved;
        self.choose_merging();
    }

    fn claim(&mut self, id: ArenaId, stream: StreamId, extent: Extent) {
        let arena = &mut self.arenas[id];
        if arena.awaiting_bytes() > 0 {
            let awaiting =
                arena.overlapping(extent).filter(|(_, span)| matches!(span.state, State::Awaiting { .. }));
            for span in awaiting.map(|(span, _)| span).collect::<Vec<_>>() {
                let after_the_waits = self.timeline.stamp(stream);
                self.stop_awaiting(BlockId { arena: id, span }, after_the_waits);
            }
        }
        self.arenas[id].claim(extent, stream, &mut self.timeline);
    }

    fn shift(&mut self, id: ArenaId, stream: StreamId, from: Slots, to: Slots) -> u64 {
        let arena = &mut self.arenas[id];
        let [old, new] = [from, to].map(|slots| slots.extent(arena.chunk_size()));
        let live = arena.overlapping(old).filter(|(_, span)| matches!(span.state, State::Live { .. }));
        let blocks: Vec<_> = live
            .map(|(block, span)| (block, Extent::at(new.start + (span.offset - old.start), span.size)))
            .collect();
        let now = self.timeline.stamp(stream);
        for &(block, _) in &blocks {
            arena.lift(block, now, &mut self.timeline);
        }
        arena.vacate(from, stream, &self.timeline);
        arena.settle(to, stream, &mut self.timeline);
        for &(block, extent) in &blocks {
            arena.lower(block, extent);
        }
        blocks.len() as u64
    }
}
