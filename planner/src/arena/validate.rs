//! Recounts an arena's books.

use super::{Arena, Backing, BlockFlags, FreeCount, FreeSpans, Location, Presence, State, key_of};
use crate::units::{ALIGNMENT, Extent, Offset, Slots, SpanId};

/// The books contradict themselves. That is always a bug in vmheap.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct BrokenInvariant(pub &'static str);

impl BrokenInvariant {
    /// An error that names `invariant`, unless it holds.
    pub fn unless(holds: bool, invariant: &'static str) -> Result<(), Self> {
        if holds { Ok(()) } else { Err(Self(invariant)) }
    }
}

impl Arena {
    pub(crate) fn validate(&self, shared: bool) -> Result<(), BrokenInvariant> {
        self.validate_spans(shared)?;
        self.validate_chunks()
    }

    fn validate_spans(&self, shared: bool) -> Result<(), BrokenInvariant> {
        let ensure = BrokenInvariant::unless;
        let (mut end, mut prev, mut count) = (Offset::ZERO, SpanId::NONE, 0);
        let (mut free, mut awaiting_blocks) = (FreeCount::default(), 0);
        let (mut live, mut awaiting, mut movable, mut with_refs, mut indexed) = (0, 0, 0, 0, 0);
        let mut ranges: Vec<Extent> = Vec::new();
        for (id, span) in self.spans() {
            ensure(span.offset == end && span.prev == prev, "spans tile the range")?;
            ensure(span.size > 0 && span.size % ALIGNMENT == 0, "spans are aligned")?;
            let before = self.spans.get(prev).map(|span| span.state);
            let is_gap = matches!(span.state, State::Gap | State::Unreserved);
            let slots = span.extent().touched_slots(self.chunk);
            let used_slots = slots.iter().take_while(|&slot| !is_gap || slot < self.chunks.frontier());
            for slot in used_slots {
                ensure(
                    matches!(self.backing(slot), Backing::Home(_)) != is_gap,
                    "exactly the gaps lack homes",
                )?;
            }
            let is_indexed = match span.state {
                State::Unreserved | State::Gap => {
                    ensure(before != Some(span.state), "no two gaps touch")?;
                    ensure(slots.extent(self.chunk) == span.extent(), "gaps are whole slots")?;
                    span.state == State::Unreserved || self.gaps.contains(&self.spans, id)
                }
                State::Free(mark) => {
                    let touches = matches!(before, Some(State::Free(other)) if other.stream == mark.stream);
                    ensure(shared || !touches, "a lone stream's free spans do not touch")?;
                    free.spans += 1;
                    free.whole_chunk_bytes += span.extent().whole_slots(self.chunk).extent(self.chunk).size();
                    let found =
                        |bins: &FreeSpans| bins.first_from(&self.spans, span.kind, key_of(&self.spans, id));
                    self.free_spans(mark.stream)
                        .is_some_and(|bins| bins.contains(&self.spans, id) && found(bins) == Some(id))
                }
                State::Live { flags, .. } => {
                    live += span.size;
                    movable += u64::from(flags.contains(BlockFlags::MOVABLE));
                    true
                }
                State::Awaiting { .. } => {
                    awaiting += span.size;
                    awaiting_blocks += 1;
                    self.awaiting_spans.contains(&self.spans, id)
                }
            };
            ensure(is_indexed, "free spans and gaps are in their bins")?;
            indexed += usize::from(!matches!(span.state, State::Live { .. } | State::Unreserved));
            match ranges.last_mut() {
                _ if span.state == State::Unreserved => {}
                Some(last) if last.end == span.offset => last.end += span.size,
                _ => ranges.push(span.extent()),
            }
            with_refs += usize::from(self.refs(span).is_some());
            (end, prev, count) = (span.extent().end, id, count + 1);
        }
        let mut binned: usize =
            self.all_free_spans().map(|(_, bins)| bins.descending(&self.spans).count()).sum();
        for tree in [self.gaps, self.awaiting_spans] {
            tree.visit_from(&self.spans, 0, &mut |_| binned += 1);
        }
        ensure(
            self.ranges.iter().map(|it| it.extent(self.chunk)).eq(ranges),
            "exactly the ranges are reserved",
        )?;
        ensure(end == self.unreserved().end.start(self.chunk), "spans reach the end of the range")?;
        ensure(count == self.spans.count(), "every span is in the list")?;
        ensure(binned == indexed, "bins hold nothing else")?;
        ensure(with_refs == self.refs.len(), "every entry of references has its block")?;
        ensure(free == self.free_count, "the free spans add up")?;
        ensure(awaiting_blocks == self.awaiting_blocks, "the awaiting blocks add up")?;
        ensure(
            (live, awaiting, movable) == (self.live.bytes, self.awaiting, self.live.movable_blocks),
            "the totals add up",
        )
    }

    fn validate_chunks(&self) -> Result<(), BrokenInvariant> {
        let ensure = BrokenInvariant::unless;
        let (mut homes, mut stale, mut spare, mut released) = (0, 0, 0, 0);
        for (id, chunk) in self.chunks.iter() {
            ensure(
                self.asleep || chunk.presence == Presence::Mapped,
                "only sleep takes chunks off the device",
            )?;
            released += u32::from(chunk.presence == Presence::Released);
            match chunk.location {
                Location::Home(slot) => {
                    ensure(self.backing(slot) == Backing::Home(id), "a chunk's home names it")?;
                    homes += 1;
                }
                Location::NoHome(_) => spare += usize::from(chunk.stale_slots().len() == 0),
            }
            for slot in chunk.stale_slots() {
                let names_it = matches!(self.backing(slot), Backing::Stale { chunk, .. } if chunk == id);
                ensure(names_it, "a chunk's stale slots name it")?;
                stale += 1;
            }
        }
        ensure(self.mappings().count() == (homes + stale) as usize, "every mapping has its chunk")?;
        ensure((homes, stale) == (self.chunks.home_count(), self.stale_count()), "the slot counts add up")?;
        ensure(released == self.chunks.released_count(), "the released chunks add up")?;
        let runs = Slots::group(self.homes().map(|(slot, _)| slot)).len();
        ensure(runs == self.chunks.home_run_count() as usize, "the runs of homes add up")?;
        ensure(spare == self.chunks.spare().len(), "exactly the chunks with no address are spare")
    }
}

#[cfg(test)]
mod tests {
    use super::super::bins::Bin;
    use super::*;
    use crate::timeline::Timeline;
    use crate::units::Slot;

    #[test]
    fn a_free_span_that_names_the_wrong_bin_is_found() {
        let (mut arena, mut timeline) = (Arena::new(1 << 20), Timeline::default());
        let (stream, slots) = (timeline.add_stream(), Slots::at(Slot(0), 1));
        arena.add_range(slots);
        arena.chunks.create(stream);
        arena.chunks.map(slots.start, None, stream);
        arena.settle(slots, stream, &mut timeline);
        assert_eq!(arena.validate(false), Ok(()));
        let span = arena.spans.first();
        arena.spans[span].bin = Bin::of(ALIGNMENT);
        assert_eq!(arena.validate(false), Err(BrokenInvariant("free spans and gaps are in their bins")));
    }
}
