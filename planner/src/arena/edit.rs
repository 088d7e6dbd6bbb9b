//! Edits by address, which is how plans speak. None is on the hot path.

use std::cmp::Reverse;

use super::{Arena, BlockFlags, Span, State};
use crate::timeline::{Epoch, Mark, StreamId, Timeline};
use crate::units::{Bytes, Extent, Offset, Slot, Slots, SpanId};

impl Arena {
    /// The span that holds `offset`, found by walking up from the nearest hint that is still true.
    fn locate(&mut self, offset: Offset) -> SpanId {
        let slot = offset.slot(self.chunk).index();
        self.hints.resize(self.hints.len().max(slot + 1), SpanId::NONE);
        let is_true = |&(slot, id): &(usize, &SpanId)| {
            let bounds = Slots::at(Slot(slot as u32), 1).extent(self.chunk);
            self.spans
                .get(*id)
                .is_some_and(|it| it.size > 0 && it.offset <= offset && it.extent().overlaps(bounds))
        };
        let nearest = self.hints[..=slot].iter().enumerate().rev().find(is_true);
        let mut id = nearest.map_or(self.spans.first(), |(_, id)| *id);
        while self.spans[id].extent().end <= offset {
            self.hints[self.spans[id].offset.slot(self.chunk).index()] = id;
            id = self.spans[id].next;
        }
        self.hints[slot] = id;
        id
    }

    /// The spans that overlap `extent`.
    pub(crate) fn overlapping(&mut self, extent: Extent) -> impl Iterator<Item = (SpanId, &Span)> {
        let first = self.locate(extent.start);
        self.spans.iter_from(first).take_while(move |(_, span)| span.offset < extent.end)
    }

    /// Enters a span that is no block in its bins or tree as it is, without merging.
    fn index(&mut self, id: SpanId) {
        match self.spans[id].state {
            State::Free(mark) => {
                self.free_count.add(self.spans[id].extent(), self.chunk);
                self.free[mark.stream.index()].get_or_insert_default().insert(&mut self.spans, id);
            }
            State::Gap => self.gaps.insert(&mut self.spans, id),
            State::Unreserved => {}
            State::Live { .. } | State::Awaiting { .. } => unreachable!("a plan cuts no block"),
        }
    }

    fn unindex(&mut self, id: SpanId) {
        match self.spans[id].state {
            State::Free(mark) => {
                self.free_count.remove(self.spans[id].extent(), self.chunk);
                let bins = self.free[mark.stream.index()].as_mut().expect("a free span is in its bins");
                bins.remove(&mut self.spans, id);
            }
            State::Gap => self.gaps.remove(&mut self.spans, id),
            State::Unreserved => {}
            State::Live { .. } | State::Awaiting { .. } => unreachable!("a plan cuts no block"),
        }
    }

    /// Where a new range of `count` slots goes: the lowest place that leaves a slot on either side.
    pub(crate) fn place_range(&self, count: u32) -> Slots {
        let mut start = Slot(0);
        for range in &self.ranges {
            if start.0 + count < range.start.0 {
                break;
            }
            start = Slot(range.end.0 + 1);
        }
        Slots::at(start, count)
    }

    /// Makes unreserved slots a range, and one gap.
    pub(crate) fn add_range(&mut self, slots: Slots) {
        debug_assert!(slots.count() > 0 && slots.end <= self.unreserved().end);
        self.ranges.insert(self.ranges.partition_point(|range| range.start < slots.start), slots);
        let id = self.cut(slots.extent(self.chunk), |_| {});
        self.put_unused(id, State::Gap);
    }

    /// Makes an empty range unreserved.
    pub(crate) fn remove_range(&mut self, slots: Slots) {
        debug_assert!(self.empty_ranges().any(|range| range == slots), "only an empty range is removed");
        self.ranges.retain(|&range| range != slots);
        let id = self.cut(slots.extent(self.chunk), |_| {});
        self.put_unused(id, State::Unreserved);
    }

    /// Merges each stream's free spans that touch.
    pub(crate) fn merge_free_spans(&mut self) {
        let mut free = Vec::new();
        for (_, bins) in self.all_free_spans() {
            bins.visit_from(&self.spans, 0, &mut |id| free.push(id));
        }
        // From the top down, so that a span is absorbed only after its own turn.
        free.sort_unstable_by_key(|&id| Reverse(self.spans[id].offset));
        for id in free {
            let Span { state, next, .. } = self.spans[id];
            if let State::Free(ours) = state
                && let Some(&Span { state: State::Free(theirs), .. }) = self.spans.get(next)
                && ours.stream == theirs.stream
            {
                self.unindex(id);
                self.unindex(next);
                self.spans.absorb_next(id);
                self.spans[id].state = State::Free(ours.max(theirs));
                self.index(id);
            }
        }
    }

    /// Makes one unindexed span of `extent`, which holds no block. Each span in it that is free shows
    /// `seen` its mark.
    fn cut(&mut self, extent: Extent, mut seen: impl FnMut(Mark)) -> SpanId {
        let mut id = self.locate(extent.start);
        self.unindex(id);
        let below = extent.start - self.spans[id].offset;
        if below > 0 {
            let rest = self.spans.split(id, below);
            self.index(std::mem::replace(&mut id, rest));
        }
        let mut last = self.spans[id].state;
        loop {
            if let State::Free(mark) = last {
                seen(mark);
            }
            if self.spans[id].size >= extent.size() {
                break;
            }
            let next = self.spans[id].next;
            last = self.spans[next].state;
            self.unindex(next);
            self.spans.absorb_next(id);
        }
        if self.spans[id].size > extent.size() {
            let rest = self.spans.split(id, extent.size());
            self.spans[rest].state = last;
            self.index(rest);
        }
        id
    }

    /// Makes an unindexed span a gap or unreserved, and merges it with its like.
    fn put_unused(&mut self, mut id: SpanId, state: State) {
        let Span { prev, next, .. } = self.spans[id];
        let is_alike = |span: Option<&Span>| span.is_some_and(|span| span.state == state);
        if is_alike(self.spans.get(next)) {
            self.unindex(next);
            self.spans.absorb_next(id);
        }
        if is_alike(self.spans.get(prev)) {
            self.unindex(prev);
            self.spans.absorb_next(prev);
            id = prev;
        }
        self.spans[id].state = state;
        self.index(id);
        self.refile(self.spans[id].prev);
    }

    /// Files a span again if it is free, because a gap has appeared above it or gone.
    fn refile(&mut self, id: SpanId) {
        if self.spans.get(id).is_some_and(|span| matches!(span.state, State::Free(_))) {
            self.unindex(id);
            self.index(id);
        }
    }

    /// Gives free bytes to `stream`, which has waited for whatever of their uses is unfinished.
    pub(crate) fn claim(&mut self, extent: Extent, stream: StreamId, timeline: &mut Timeline) {
        let mut epoch = Epoch::NONE;
        let id = self.cut(extent, |mark| epoch = epoch.max(inherit(mark, stream, timeline)));
        self.put_free(id, Mark { stream, epoch });
    }

    /// Takes free chunks out of their homes. At most one stream has unfinished uses of them.
    pub(crate) fn vacate(&mut self, slots: Slots, stream: StreamId, timeline: &Timeline) {
        let mut last_use = None;
        let id = self.cut(slots.extent(self.chunk), |mark| {
            last_use = last_use.max((!timeline.is_finished(mark)).then_some(mark));
        });
        self.put_unused(id, State::Gap);
        for slot in slots.iter() {
            self.chunks.vacate(slot, last_use.unwrap_or(Mark::clean(stream)));
        }
    }

    /// Makes stale slots homes, and free to `stream`.
    pub(crate) fn settle(&mut self, slots: Slots, stream: StreamId, timeline: &mut Timeline) {
        let mut epoch = Epoch::NONE;
        for slot in slots.iter() {
            epoch = epoch.max(inherit(self.chunks.settle(slot), stream, timeline));
        }
        let mark = Mark { stream, epoch };
        let id = self.cut(slots.extent(self.chunk), |_| {});
        self.spans[id].state = State::Free(mark);
        self.refile(self.spans[id].prev);
        self.put_free(id, mark);
    }

    /// Takes a block off its address and gives it to `now.stream`, which has waited for all its uses.
    /// Its bytes are free, and it has none until it is lowered.
    pub(crate) fn lift(&mut self, block: SpanId, now: Mark, timeline: &mut Timeline) {
        let State::Live { born, flags, padding, refs } = self.spans[block].state else {
            unreachable!("only a live block moves")
        };
        if let Some(refs) = refs {
            self.drop_refs(refs);
        }
        timeline.remove_user(born.stream);
        timeline.add_user(now.stream);
        let stand_in = self.spans.lift(block);
        self.spans[block].state = State::Live { born: now, flags, padding, refs: None };
        self.put_free(stand_in, now);
    }

    /// Puts a lifted block on free bytes of its stream.
    pub(crate) fn lower(&mut self, block: SpanId, extent: Extent) {
        let stand_in = self.cut(extent, |_| {});
        self.spans.lower(block, stand_in);
    }

    /// Makes a block of particular free bytes of `born.stream`.
    pub(crate) fn take_at(
        &mut self,
        extent: Extent,
        requested: Bytes,
        born: Mark,
        flags: BlockFlags,
    ) -> SpanId {
        let id = self.cut(extent, |_| {});
        self.spans[id].state = State::live(requested, born, flags);
        self.live.add(extent.size(), flags);
        id
    }
}

/// The epoch of `stream` that follows `mark`, given that `stream` has waited for it if need be.
fn inherit(mark: Mark, stream: StreamId, timeline: &mut Timeline) -> Epoch {
    if mark.stream == stream {
        mark.epoch
    } else if timeline.is_finished(mark) {
        Epoch::NONE
    } else {
        timeline.stamp(stream).epoch
    }
}
