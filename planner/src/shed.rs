//! Giving memory back: chunks leave their homes, then lose their addresses, and then are released.
//!
//! Between the first stage and the second the host may have to wait. The chunks are out of the
//! books by then, so it can do that without the lock.

use crate::arena::{Arena, Backing, Residence, State};
use crate::plan::{Plan, Step};
use crate::space::Space;
use crate::timeline::{Mark, Marks, StreamId};
use crate::units::{ArenaId, Bytes, Slot, Slots};
use crate::window::{Depth, Standing, Survey};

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

fn non_empty(id: ArenaId, stream: StreamId, steps: impl IntoIterator<Item = Step>) -> Option<Plan> {
    let plan = Plan { steps: steps.into_iter().collect(), ..Plan::new(id, stream) };
    (!plan.steps.is_empty()).then_some(plan)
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

    fn may_shed(&self, arena: &Arena) -> bool {
        !(self.capturing || arena.is_asleep() || arena.is_frozen() || arena.held_bytes() == 0)
    }

    fn survey_for_all<'a>(&'a self, arena: &'a Arena, reach: Standing) -> Survey<'a> {
        Survey::new(self, arena, StreamId::NOBODY, reach, self.full_depth(arena, Bytes::MAX))
    }

    /// The bytes that an arena could give back if the host waited for every stream.
    pub(crate) fn sheddable(&self, id: ArenaId) -> Bytes {
        let arena = self.arena(id);
        if self.capturing || arena.is_asleep() {
            return 0;
        }
        let free =
            if self.may_shed(arena) { self.survey_for_all(arena, Standing::Busy).whole_chunks() } else { 0 };
        u64::from(free + arena.chunks.count() - arena.chunks.home_count()) * arena.chunk_size()
    }

    /// Takes up to `bytes` of free chunks out of their homes: those whose uses have finished if
    /// `finished`, or else those that lie within one stream's span.
    pub fn plan_vacate(&self, id: ArenaId, stream: StreamId, bytes: Bytes, finished: bool) -> Option<Plan> {
        let arena = self.arena(id);
        self.may_shed(arena).then_some(())?;
        let chunk = arena.chunk_size();
        let mut free: Vec<_> = if finished {
            self.survey_for_all(arena, Standing::Finished).stretches.iter().map(|it| it.extent).collect()
        } else {
            let spans = arena.all_free_spans().flat_map(|(_, bins)| bins.ascending(&arena.spans, chunk));
            spans
                .map(|id| arena.span(id))
                .filter(|it| matches!(it.state, State::Free(_)))
                .map(|it| it.extent())
                .collect()
        };
        free.sort_unstable_by_key(|extent| (extent.size(), extent.start));
        let mut wanted = bytes.div_ceil(chunk);
        let steps = free.into_iter().filter_map(|extent| {
            let slots = extent.whole_slots(chunk);
            let count = wanted.min(slots.count().into()) as u32;
            wanted -= u64::from(count);
            (count > 0).then(|| Step::Vacate(Slots::at(Slot(slots.end.0 - count), count)))
        });
        non_empty(id, stream, steps)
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
        non_empty(id, stream, slots.into_iter().map(Step::Unmap))
    }

    /// Releases an arena's spare chunks.
    pub fn plan_release(&self, id: ArenaId, stream: StreamId) -> Option<Plan> {
        let arena = self.arena(id);
        let spare = if self.capturing || arena.is_asleep() { &[] } else { arena.chunks.spare() };
        non_empty(id, stream, spare.iter().map(|_| Step::Release))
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

    /// The depth at which a survey misses nothing. A lone stream's free spans never touch.
    pub(crate) fn full_depth(&self, arena: &Arena, size: Bytes) -> Depth {
        let is_plain =
            !self.is_shared() && arena.awaiting_bytes() == 0 && arena.all_free_spans().count() <= 1;
        if is_plain { Depth::Quick(size) } else { Depth::Full }
    }
}
