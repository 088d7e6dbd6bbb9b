//! Questions with no particular request: how much could be had, and how to gather what is free.

use crate::plan::Plan;
use crate::route::Route;
use crate::space::Space;
use crate::timeline::StreamId;
use crate::units::{ALIGNMENT, ArenaId, Bytes, PoolId};
use crate::window::{Standing, Survey};

/// The greatest size in `low..=high`, to within `grain`, for which `works` holds. It is taken to
/// hold for `low`.
fn greatest(mut low: Bytes, mut high: Bytes, grain: Bytes, mut works: impl FnMut(Bytes) -> bool) -> Bytes {
    if high > low && works(high) {
        return high;
    }
    while high > low + grain {
        let middle = (low + (high - low) / 2).next_multiple_of(ALIGNMENT);
        *(if works(middle) { &mut low } else { &mut high }) = middle;
    }
    low
}

impl Space {
    /// The largest request that would succeed by any route, if the heap may reserve up to `ceiling`.
    pub fn available(&self, pool: PoolId, stream: StreamId, ceiling: Bytes, may_copy: bool) -> Bytes {
        let bound = self.upper_bound(pool) / ALIGNMENT * ALIGNMENT;
        let reach = if self.capturing { Standing::Finished } else { Standing::Busy };
        let by_window = |id: ArenaId, low: Bytes, high: Bytes| {
            let survey = Survey::new(self, self.arena(id), stream, reach, crate::window::Depth::Full);
            let supply = self.utmost_supply(id, ceiling);
            greatest(low, high, ALIGNMENT, |size| survey.choose(size, supply).is_some())
        };
        let mut size = by_window(pool.large(), 0, bound);
        if may_copy && self.may_copy_in(pool.large()) {
            let supply = self.utmost_supply(pool.large(), ceiling);
            size = greatest(size, bound, ALIGNMENT, |size| {
                self.copying_reaches(pool.large(), stream, size, supply)
            });
        }
        by_window(
            pool.small(),
            size,
            bound.min(self.rules.small_limit.saturating_sub(1) / ALIGNMENT * ALIGNMENT),
        )
    }

    /// The largest span that remapping and copying can make for `stream`, without growing and by a
    /// plan that `affordable` accepts. `None` if that is no larger than what it has.
    pub fn gatherable(
        &self,
        id: ArenaId,
        stream: StreamId,
        may_copy: bool,
        affordable: impl Fn(&Plan) -> bool,
    ) -> Option<Bytes> {
        let arena = self.arena(id);
        let works = |size, may_copy| match self.route_gather(id, stream, size, may_copy) {
            Route::Room(plan) | Route::Prepare(plan) => affordable(&plan),
            Route::HostWait(_) => true,
            Route::Exhausted => false,
        };
        let at_once = arena.largest_free(stream);
        let mut size = greatest(at_once, arena.free_bytes(), ALIGNMENT, |size| works(size, false));
        if may_copy && self.may_copy_in(id) {
            // Each try plans a copy, and the last few bytes are not worth a dozen more.
            size = greatest(size, arena.free_bytes(), arena.chunk_size() / 16, |size| works(size, true));
        }
        (size > at_once).then_some(size)
    }

    /// The next thing to do towards a span of `size`, with no growth and no other stream's busy bytes.
    pub fn route_gather(&self, id: ArenaId, stream: StreamId, size: Bytes, may_copy: bool) -> Route {
        if let Some(plan) = self.plan_sweep(id, stream, false).filter(|_| !self.rules.late_unmap) {
            return Route::Prepare(plan);
        }
        let arena = self.arena(id);
        let supply = self.supply(id, size, 0);
        let survey = Survey::new(self, arena, stream, Standing::Finished, self.full_depth(arena, size));
        let departures = self.departure_waits(id);
        match survey.choose(size, supply) {
            Some(window) if self.rules.late_unmap => Route::Room(survey.back(id, window, supply)),
            Some(window) => self.complete_without_aliases(&survey, id, window, supply),
            None if !self.rules.late_unmap && !departures.is_empty() => Route::HostWait(departures),
            None if may_copy && self.may_copy_in(id) => {
                self.route_copy(id, stream, size, supply, Standing::Finished).unwrap_or(Route::Exhausted)
            }
            None => Route::Exhausted,
        }
    }
}
