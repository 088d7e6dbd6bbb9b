//! The largest span that could be had: by any route, or by gathering what is free.

use std::borrow::Cow;

use crate::cost::Cost;
use crate::plan::Route;
use crate::space::{Space, Standing};
use crate::timeline::StreamId;
use crate::units::{ALIGNMENT, ArenaId, Bytes, PoolId};
use crate::window::{Depth, Survey};

/// A span to make with no growth and no other stream's busy bytes, and by what means.
#[derive(Clone, Copy, Debug)]
pub struct Gathering {
    arena: ArenaId,
    stream: StreamId,
    /// How large.
    pub size: Bytes,
    remap: bool,
    copy: bool,
}

impl Gathering {
    /// With late unmap off, it takes a stage each to copy, vacate, wait, unmap and map.
    pub const MOST_STAGES: usize = 16;
}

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
        let by_window = |id: ArenaId, low: Bytes, high: Bytes| {
            let survey = Survey::new(self, self.arena(id), stream, self.utmost_reach(), Depth::Full);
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

    /// The largest span that can be made for `stream` without growing, at a cost that `affordable`
    /// accepts. `None` if that is no larger than what it has.
    pub fn gatherable(
        &self,
        arena: ArenaId,
        stream: StreamId,
        may_copy: bool,
        affordable: impl Fn(&Cost) -> bool,
    ) -> Option<Gathering> {
        let books = self.arena(arena);
        let mut best = None;
        // A budget may cover a small copy and not the remapping that would otherwise come first.
        for (remap, copy) in [(true, false), (true, true), (false, true)] {
            if copy && !(may_copy && self.may_copy_in(arena)) {
                break;
            }
            let of = |size| Gathering { arena, stream, size, remap, copy };
            let so_far = best.map_or(books.largest_free(stream), |it: Gathering| it.size);
            // Each try plans a copy, and the last few bytes are not worth a dozen more.
            let grain = if copy { books.chunk_size() / 16 } else { ALIGNMENT };
            let works = |size| self.cost_of(of(size)).is_some_and(|cost| affordable(&cost));
            let size = greatest(so_far, books.free_bytes(), grain, works);
            best = if size > so_far { Some(of(size)) } else { best };
        }
        best
    }

    /// The cost of all its stages, if it comes to an end.
    fn cost_of(&self, gathering: Gathering) -> Option<Cost> {
        let chunk = self.arena(gathering.arena).chunk_size();
        let (mut space, mut cost) = (Cow::Borrowed(self), Cost::default());
        for _ in 0..Gathering::MOST_STAGES {
            match space.route_gather(gathering, true) {
                Route::Room(plan) => {
                    cost += plan.cost(chunk);
                    return Some(cost);
                }
                Route::Prepare(plan) => {
                    cost += plan.cost(chunk);
                    space.to_mut().rehearse(&plan);
                }
                Route::HostWait(marks) => marks.iter().for_each(|mark| space.to_mut().finish(mark)),
                Route::Exhausted => break,
            }
        }
        None
    }

    /// The next stage of a gathering.
    pub fn route_gather(&self, gathering: Gathering, may_copy: bool) -> Route {
        let Gathering { arena: id, stream, size, remap, copy } = gathering;
        if let Some(plan) = self.plan_sweep(id, stream, false).filter(|_| !self.rules.late_unmap) {
            return Route::Prepare(plan);
        }
        let arena = self.arena(id);
        let mut supply = self.supply(id, size, 0);
        supply.remap &= remap;
        let survey = Survey::thorough(self, arena, stream, Standing::Finished, size);
        let departures = self.departure_waits(id);
        match survey.choose(size, supply) {
            Some(window) => self.route_window(&survey, id, window, supply),
            None if !self.rules.late_unmap && !departures.is_empty() => Route::HostWait(departures),
            None if copy && may_copy && self.may_copy_in(id) => {
                self.route_copy(id, stream, size, supply, Standing::Finished).unwrap_or(Route::Exhausted)
            }
            None => Route::Exhausted,
        }
    }
}
