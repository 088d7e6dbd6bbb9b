//! Enters the steps of a plan in the books.

use super::{BlockId, Space};
use crate::arena::State;
use crate::plan::{Plan, Step};
use crate::timeline::StreamId;
use crate::units::{ArenaId, Extent, Slots};

impl Space {
    /// Enters one step, which the driver has carried out. Returns how many blocks it shifted.
    pub fn apply(&mut self, id: ArenaId, stream: StreamId, step: &Step) -> u64 {
        let arena = &mut self.arenas[id.index()];
        let chunk = arena.chunk_size();
        match *step {
            Step::Create => {
                arena.chunks.create(stream);
                self.reserved += chunk;
                self.choose_merging();
            }
            Step::Release => {
                arena.chunks.release();
                self.reserved -= chunk;
                self.choose_merging();
            }
            Step::Map { slot, twin } => arena.chunks.map(slot, twin, stream),
            Step::Unmap(slot) => arena.chunks.unmap(slot),
            Step::Wait(_) => {}
            Step::Claim(extent) => self.claim(id, stream, extent),
            Step::Vacate(slots) => arena.vacate(slots, stream, &self.timeline),
            Step::Settle(slots) => arena.settle(slots, stream, &mut self.timeline),
            Step::Move(motion) => {
                arena.lift(motion.block, self.timeline.stamp(stream), &mut self.timeline);
                arena.lower(motion.block, motion.destination());
            }
            Step::Shift { from, to } => return self.shift(id, stream, from, Slots::at(to, from.count())),
        }
        0
    }

    /// Enters every step, as if the driver had carried them out. Returns how many blocks it shifted.
    pub fn rehearse(&mut self, plan: &Plan) -> u64 {
        plan.steps.iter().map(|step| self.apply(plan.arena, plan.stream, step)).sum()
    }

    /// Tells the policy of a plan that is about to be carried out.
    pub fn charge(&mut self, plan: &Plan) {
        let (mut remapped, mut mapped, mut settled) = (0, 0, 0);
        for step in &plan.steps {
            match step {
                Step::Map { twin, .. } => {
                    (remapped, mapped) = (remapped + u64::from(twin.is_some()), mapped + 1)
                }
                Step::Settle(slots) => settled += u64::from(slots.count()),
                _ => {}
            }
        }
        if remapped > 0 {
            self.rhythm.note_remap();
        }
        self.policy.charge(remapped, settled.saturating_sub(mapped), self.allocations);
    }

    fn claim(&mut self, id: ArenaId, stream: StreamId, extent: Extent) {
        let arena = &mut self.arenas[id.index()];
        if arena.awaiting_bytes() > 0 {
            let awaiting =
                arena.overlapping(extent).filter(|(_, span)| matches!(span.state, State::Awaiting { .. }));
            for span in awaiting.map(|(span, _)| span).collect::<Vec<_>>() {
                let after_the_waits = self.timeline.stamp(stream);
                self.stop_awaiting(BlockId { arena: id, span }, after_the_waits);
            }
        }
        self.arenas[id.index()].claim(extent, stream, &mut self.timeline);
    }

    fn shift(&mut self, id: ArenaId, stream: StreamId, from: Slots, to: Slots) -> u64 {
        let arena = &mut self.arenas[id.index()];
        let [old, new] = [from, to].map(|slots| slots.extent(arena.chunk_size()));
        let live = arena.overlapping(old).filter(|(_, span)| matches!(span.state, State::Live { .. }));
        let blocks: Vec<_> = live
            .map(|(block, span)| (block, Extent::at(span.offset - old.start + new.start, span.size)))
            .collect();
        let now = self.timeline.stamp(stream);
        blocks.iter().for_each(|&(block, _)| arena.lift(block, now, &mut self.timeline));
        arena.vacate(from, stream, &self.timeline);
        arena.settle(to, stream, &mut self.timeline);
        blocks.iter().for_each(|&(block, extent)| arena.lower(block, extent));
        blocks.len() as u64
    }
}
