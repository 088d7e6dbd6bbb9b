//! Giving memory back: chunks leave their homes, then lose their addresses, and then are released.
//!
//! Between the first stage and the second the host may have to wait. The chunks are out of the
//! books by then, so it can do that without the lock.

use crate::arena::Arena;
use crate::plan::{Plan, Route, Step};
use crate::space::{Space, Standing};
use crate::timeline::{Marks, StreamId};
use crate::units::{ArenaId, Bytes, Slot, Slots};
use crate::window::Survey;

impl Space {
    /// The next stage of giving back `bytes` from `arenas`.
    pub fn route_shed(&self, arenas: &[ArenaId], stream: StreamId, bytes: Bytes, may_wait: bool) -> Route {
        let each = || arenas.iter().copied();
        let departing = |id| u64::from(self.arena(id).chunks.departing_count()) * self.arena(id).chunk_size();
        let to_vacate = bytes.saturating_sub(each().map(departing).sum());
        let vacate = |finished| each().find_map(|id| self.plan_vacate(id, stream, to_vacate, finished));
        let plan = each()
            .find_map(|id| self.plan_release(id, stream).or_else(|| self.plan_sweep(id, stream, false)))
            .or_else(|| vacate(true))
            .or_else(|| vacate(false).filter(|_| may_wait));
        if let Some(plan) = plan {
            return Route::Prepare(plan);
        }
        let mut waits: Marks =
            each().flat_map(|id| self.departure_waits(id).iter().collect::<Vec<_>>()).collect();
        // What is left awaits other streams, or lies across the spans of several.
        if waits.is_empty() && to_vacate > 0 && each().any(|id| self.sheddable(id) > 0) {
            waits = self.timeline.all_outstanding();
        }
        if may_wait && !self.capturing && !waits.is_empty() {
            Route::HostWait(waits)
        } else {
            Route::Exhausted
        }
    }

    fn may_shed(&self, arena: &Arena) -> bool {
        !(self.capturing || arena.is_asleep() || arena.is_frozen() || arena.held_bytes() == 0)
    }

    fn survey_for_all<'a>(&'a self, arena: &'a Arena, reach: Standing) -> Survey<'a> {
        Survey::thorough(self, arena, StreamId::NOBODY, reach, Bytes::MAX)
    }

    /// The bytes that an arena could give back if the host waited for every stream.
    pub(crate) fn sheddable(&self, id: ArenaId) -> Bytes {
        let arena = self.arena(id);
        if self.capturing || arena.is_asleep() {
            return 0;
        }
        let free =
            if self.may_shed(arena) { self.survey_for_all(arena, Standing::Busy).whole_chunks() } else { 0 };
        u64::from(free) * arena.chunk_size() + arena.homeless_bytes()
    }

    /// Takes up to `bytes` of free chunks out of their homes: those whose uses have finished if
    /// `finished`, or else those that lie within one stream's span.
    fn plan_vacate(&self, id: ArenaId, stream: StreamId, bytes: Bytes, finished: bool) -> Option<Plan> {
        let arena = self.arena(id);
        self.may_shed(arena).then_some(())?;
        let chunk = arena.chunk_size();
        let mut free: Vec<_> = if finished {
            self.survey_for_all(arena, Standing::Finished).stretches.iter().map(|it| it.extent).collect()
        } else {
            let spans = arena.all_free_spans().flat_map(|(_, bins)| bins.ascending(&arena.spans, chunk));
            spans.map(|id| arena.span(id).extent()).collect()
        };
        free.sort_unstable_by_key(|extent| (extent.size(), extent.start));
        let mut wanted = bytes.div_ceil(chunk);
        let steps = free.into_iter().filter_map(|extent| {
            let slots = extent.whole_slots(chunk);
            let count = wanted.min(slots.count().into()) as u32;
            wanted -= u64::from(count);
            (count > 0).then(|| Step::Vacate(Slots::at(Slot(slots.end.0 - count), count)))
        });
        Plan::unless_empty(id, stream, steps)
    }

    /// Releases an arena's spare chunks.
    pub fn plan_release(&self, id: ArenaId, stream: StreamId) -> Option<Plan> {
        let arena = self.arena(id);
        let spare = if self.capturing || arena.is_asleep() { &[] } else { arena.chunks.spare() };
        Plan::unless_empty(id, stream, spare.iter().map(|_| Step::Release))
    }
}
