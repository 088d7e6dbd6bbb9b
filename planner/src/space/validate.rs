//! Recounts a heap's books.

use super::Space;
use crate::arena::{Arena, BrokenInvariant, State};
use crate::units::Bytes;

impl Space {
    /// Recounts everything.
    pub fn validate(&self) -> Result<(), BrokenInvariant> {
        let ensure = BrokenInvariant::unless;
        self.arenas.iter().try_for_each(|arena| arena.validate(self.shared))?;
        let awake = || self.arenas.iter().filter(|arena| !arena.asleep);
        ensure(awake().map(Arena::held_bytes).sum::<Bytes>() == self.reserved, "reserved bytes add up")?;
        ensure(awake().map(Arena::live_bytes).sum::<Bytes>() == self.resident, "resident bytes add up")?;
        for arena in &self.arenas {
            for (_, span) in arena.spans() {
                if let (State::Awaiting { .. }, Some(ties)) = (span.state, arena.ties(span)) {
                    ensure(self.is_binding(ties), "a block awaits only what is unfinished")?;
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{ArenaId, BlockFlags, BlockId, Mark, Policy, Prices, Rules, Slot, Slots, Step, StreamId};

    const CHUNK: Bytes = 1 << 20;

    /// What `validate` says of a block, free bytes and a gap, after `spoil`.
    fn complaint(spoil: impl FnOnce(&mut Space, BlockId)) -> &'static str {
        let rules = Rules {
            capacity: CHUNK,
            small_chunk: CHUNK,
            large_chunk: CHUNK,
            small_limit: 0,
            remap: true,
            late_unmap: true,
            prices: Prices::default(),
        };
        let mut space = Space::new(rules, Policy::new(0.0));
        let (arena, stream, slot) = (ArenaId(0), space.add_stream(), Slot(0));
        space.open_arena(arena, 4);
        for step in [Step::Create, Step::Map { slot, twin: None }, Step::Settle(Slots::at(slot, 1))] {
            space.apply(arena, stream, &step);
        }
        let block = space.take(arena, stream, 512, BlockFlags::empty()).unwrap();
        space.validate().unwrap();
        spoil(&mut space, block);
        space.validate().unwrap_err().0
    }

    #[test]
    fn wrong_totals_are_found() {
        assert_eq!(complaint(|space, _| space.reserved += 1), "reserved bytes add up");
        assert_eq!(complaint(|space, _| space.resident += 1), "resident bytes add up");
    }

    #[test]
    fn wrong_spans_are_found() {
        let resized = |size| complaint(|space, block| space.arenas[0].spans[block.span].size = size);
        assert_eq!(
            [0, 513, 1024].map(resized),
            ["spans are aligned", "spans are aligned", "spans tile the range"]
        );
        let changed = |state| complaint(|space, block| space.arenas[0].spans[block.span].state = state);
        assert_eq!(changed(State::Gap), "exactly the gaps lack homes");
        assert_eq!(changed(State::Free(Mark::clean(StreamId(0)))), "free spans and gaps are in their bins");
    }

    #[test]
    fn a_span_that_has_lost_its_link_is_found() {
        let found = complaint(|space, block| space.arenas[0].spans[block.span].prev = block.span);
        assert_eq!(found, "spans tile the range");
    }

    #[test]
    fn a_slot_mapped_twice_is_found() {
        let found = complaint(|space, _| {
            let chunks = &mut space.arenas[0].chunks;
            for _ in 0..2 {
                chunks.create(StreamId(0));
                chunks.map(Slot(1), None, StreamId(0));
            }
        });
        assert_eq!(found, "a chunk's stale slots name it");
    }

    #[test]
    fn a_block_that_awaits_nothing_is_found() {
        let found = complaint(|space, block| {
            space.set_pinned(block, true);
            space.free(block);
            space.arenas[0].ties_mut(block.span).unwrap().pins = 0;
        });
        assert_eq!(found, "a block awaits only what is unfinished");
    }
}
