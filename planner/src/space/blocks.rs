//! A block's life: taken, used on streams, freed, and reusable.

use std::cmp::Reverse;

use super::Space;
use crate::arena::{BlockFlags, Span, State, Ties};
use crate::timeline::{Mark, StreamId};
use crate::units::{ArenaId, Bytes, Extent, Offset, SpanId, round_size};

/// A block, wherever it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BlockId {
    /// Its arena.
    pub arena: ArenaId,
    /// Its span there.
    pub span: SpanId,
}

/// What a freed block was.
#[derive(Clone, Copy, Debug)]
pub struct Freed {
    /// Its arena.
    pub arena: ArenaId,
    /// Its bytes.
    pub extent: Extent,
    /// Its stream.
    pub stream: StreamId,
    /// What its owner said of it.
    pub flags: BlockFlags,
    /// It is not yet reusable.
    pub awaiting: bool,
}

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
    pub fn ties(&self, block: BlockId) -> Option<&Ties> {
        self.arena(block.arena).ties(self.block(block))
    }

    /// The hot path: best fit among the free spans of `stream`, in an arena that is awake.
    #[inline]
    pub fn take(
        &mut self,
        arena: ArenaId,
        stream: StreamId,
        requested: Bytes,
        flags: BlockFlags,
    ) -> Option<BlockId> {
        let span = self.arenas[arena.index()].take(requested, self.timeline.now(stream), flags)?;
        self.timeline.add_user(stream);
        self.resident += round_size(requested);
        Some(BlockId { arena, span })
    }

    /// Tells the policy that a taken block went to the caller. Trial placements do not.
    #[inline]
    pub fn count_allocation(&mut self, size: Bytes) {
        self.rhythm.note_allocation(size);
        self.allocations += 1;
        self.peak_resident = self.peak_resident.max(self.resident);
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
        let span = self.arenas[arena.index()].take_at(extent, requested, self.timeline.now(stream), flags);
        self.timeline.add_user(stream);
        self.resident += extent.size();
        BlockId { arena, span }
    }

    /// Frees a live block. It is reusable at once unless another stream or a graph may still use it.
    #[inline]
    pub fn free(&mut self, block: BlockId) -> Option<Freed> {
        let span = self.block(block);
        let extent = span.extent();
        let State::Live { born, flags, ties, .. } = span.state else { return None };
        let freed = self.timeline.stamp(born.stream);
        self.timeline.remove_user(born.stream);
        let awaiting = ties.is_some() && self.close_uses(block);
        let arena = &mut self.arenas[block.arena.index()];
        if let (Some(ties), false) = (ties, awaiting) {
            arena.drop_ties(ties);
        }
        arena.give_back(block.span, freed, flags, ties.filter(|_| awaiting));
        self.resident -= if arena.asleep { 0 } else { extent.size() };
        Some(Freed { arena: block.arena, extent, stream: born.stream, flags, awaiting })
    }

    /// Ends the uses that last until the free, and says whether the block must await anything.
    #[cold]
    fn close_uses(&mut self, block: BlockId) -> bool {
        let Some(ties) = self.arenas[block.arena.index()].ties_mut(block.span) else { return false };
        for it in &mut ties.uses {
            if it.until_freed {
                self.timeline.remove_user(it.stream);
                it.last = self.timeline.stamp(it.stream).epoch;
            }
        }
        for mark in ties.marks().filter(|&mark| !self.timeline.is_finished(mark)) {
            self.waiters[mark.stream.index()].push(Reverse((mark.epoch, block)));
        }
        self.ties(block).is_some_and(|ties| self.is_binding(ties))
    }

    /// Whether a freed block with these ties is not yet reusable.
    pub(super) fn is_binding(&self, ties: &Ties) -> bool {
        ties.is_held() || ties.marks().any(|mark| !self.timeline.is_finished(mark))
    }

    fn edit_ties(&mut self, block: BlockId, edit: impl FnOnce(&mut Ties)) {
        self.arenas[block.arena.index()].ties_mut(block.span).map(edit);
    }

    /// Another stream uses the block until it is freed.
    pub fn use_until_freed(&mut self, block: BlockId, stream: StreamId) {
        let Some(ties) = self.arenas[block.arena.index()].ties_mut(block.span) else { return };
        if !std::mem::replace(&mut ties.use_by(stream).until_freed, true) {
            self.timeline.add_user(stream);
        }
    }

    /// The work queued so far on `stream` uses the block, which may be freed and still pinned.
    pub fn use_until_now(&mut self, block: BlockId, stream: StreamId) {
        let now = self.timeline.stamp(stream);
        self.edit_ties(block, |ties| ties.use_by(stream).last = now.epoch);
        if self.born(block).is_none() {
            self.waiters[stream.index()].push(Reverse((now.epoch, block)));
        }
    }

    /// Another stream has been made to wait for the block's own.
    pub fn set_ordered(&mut self, block: BlockId, stream: StreamId, name: u64) {
        self.edit_ties(block, |ties| ties.use_by(stream).ordered_as = Some(name));
    }

    /// Counts one more, or one fewer, guard that knows the block's address.
    pub fn set_pinned(&mut self, block: BlockId, pinned: bool) {
        self.edit_ties(block, |ties| ties.pins = if pinned { ties.pins + 1 } else { ties.pins - 1 });
        self.review(block);
    }

    /// Counts one more, or one fewer, graph that knows the block's address.
    pub fn set_held(&mut self, block: BlockId, held: bool) {
        self.edit_ties(block, |ties| ties.holds = if held { ties.holds + 1 } else { ties.holds - 1 });
        self.review(block);
    }

    /// Notes that the host has seen `mark` complete, and frees the blocks that awaited only that.
    pub fn finish(&mut self, mark: Mark) {
        self.timeline.finish(mark);
        while let Some(&Reverse((epoch, block))) = self.waiters[mark.stream.index()].peek()
            && epoch <= mark.epoch
        {
            self.waiters[mark.stream.index()].pop();
            self.review(block);
        }
    }

    fn review(&mut self, block: BlockId) {
        let arena = self.arena(block.arena);
        if let Some(span) = arena.spans.get(block.span)
            && let State::Awaiting { freed, .. } = span.state
            && !arena.ties(span).is_some_and(|ties| self.is_binding(ties))
        {
            self.stop_awaiting(block, freed);
        }
    }

    pub(super) fn stop_awaiting(&mut self, block: BlockId, last_use: Mark) {
        let span = self.block(block);
        let State::Awaiting { freed, flags, ties } = span.state else { return };
        let extent = span.extent();
        self.reusable.push(Freed {
            arena: block.arena,
            extent,
            stream: freed.stream,
            flags,
            awaiting: false,
        });
        self.arenas[block.arena.index()].stop_awaiting(block.span, ties, last_use);
    }

    /// The blocks that have stopped awaiting since the last call.
    pub fn take_reusable(&mut self) -> Vec<Freed> {
        std::mem::take(&mut self.reusable)
    }
}
