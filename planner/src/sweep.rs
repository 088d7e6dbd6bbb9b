//! Stale slots: which to unmap, and what keeps the rest mapped.

use crate::arena::{Arena, Backing, Residence};
use crate::plan::{Plan, Step};
use crate::space::Space;
use crate::timeline::{Mark, Marks, StreamId};
use crate::units::{ArenaId, Slot};

/// Finished stale slots are kept for going back to, up to this many in an arena.
const REMEMBERED: u32 = 12_288;
/// With this many stale slots the host waits for the oldest, since a stream may never be seen to finish.
const STALE_LIMIT: u32 = 16_384;

fn last_use(arena: &Arena, slot: Slot) -> Option<Mark> {
    match arena.backing(slot) {
        Backing::Stale { last_use, .. } => Some(last_use),
        Backing::Unmapped | Backing::Home(_) => None,
    }
}

/// The stale slots of the chunks that have no home.
fn departing_slots(arena: &Arena) -> impl Iterator<Item = Slot> {
    let chunks = (arena.chunks.departing_count() > 0).then(|| arena.chunks.iter()).into_iter().flatten();
    let homeless = chunks.filter(|(_, chunk)| matches!(chunk.residence, Residence::Homeless(_)));
    homeless.flat_map(|(_, chunk)| chunk.stale_slots())
}

impl Space {
    fn can_unmap(&self, arena: &Arena, slot: Slot) -> bool {
        last_use(arena, slot).is_some_and(|mark| self.timeline.is_finished(mark))
    }

    fn unfinished(&self, arena: &Arena, slots: impl Iterator<Item = Slot>) -> Marks {
        slots
            .filter_map(|slot| last_use(arena, slot))
            .filter(|&mark| !self.timeline.is_finished(mark))
            .collect()
    }

    /// Unmaps the finished stale slots that serve no purpose: those of chunks with no home, and the
    /// oldest beyond the number worth remembering. With `all`, every finished one.
    pub fn plan_sweep(&self, id: ArenaId, stream: StreamId, all: bool) -> Option<Plan> {
        let arena = self.arena(id);
        if self.capturing || arena.is_asleep() || arena.stale_count() == 0 {
            return None;
        }
        let can_unmap = |&slot: &Slot| self.can_unmap(arena, slot);
        let mut slots: Vec<Slot> = departing_slots(arena).filter(can_unmap).collect();
        // Going a little below the cap shares the sort among many misses.
        let (cap, keep) =
            if all || !self.rules.late_unmap { (0, 0) } else { (REMEMBERED, REMEMBERED / 16 * 15) };
        if arena.stale_count() - slots.len() as u32 > cap {
            slots.extend(
                arena.chunks.stale_by_age().filter(can_unmap).take((arena.stale_count() - keep) as usize),
            );
            slots.sort_unstable();
            slots.dedup();
        }
        Plan::unless_empty(id, stream, slots.into_iter().map(Step::Unmap))
    }

    /// The work that keeps an arena's homeless chunks mapped.
    pub fn departure_waits(&self, id: ArenaId) -> Marks {
        self.unfinished(self.arena(id), departing_slots(self.arena(id)))
    }

    /// The work that keeps any of an arena's stale slots mapped.
    pub fn stale_waits(&self, id: ArenaId) -> Marks {
        let arena = self.arena(id);
        self.unfinished(arena, arena.chunks.iter().flat_map(|(_, chunk)| chunk.stale_slots()))
    }

    /// The work on the oldest stale slots, if an arena has too many.
    pub(crate) fn overflow_waits(&self, id: ArenaId) -> Option<Marks> {
        let arena = self.arena(id);
        (arena.stale_count() >= STALE_LIMIT && !self.capturing).then_some(())?;
        let oldest = arena.chunks.stale_by_age().take((arena.stale_count() - REMEMBERED) as usize);
        Some(self.unfinished(arena, oldest)).filter(|marks| !marks.is_empty())
    }
}
