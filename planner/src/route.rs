//! What to do about a miss. The heap carries out the answer, and asks again until there is room.
//!
//! The routes, from the cheapest: grow or remap; wait on the device; take over another arena's
//! capacity; put a small request in the large arena; wait on the host; copy.

use crate::plan::{Plan, Route, Step};
use crate::space::{Space, Standing};
use crate::timeline::{Marks, StreamId};
use crate::units::{ArenaId, Bytes};
use crate::window::{Depth, Supply, Survey, Window};

/// A request that the hot path could not serve.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    /// The arena to try first.
    pub arena: ArenaId,
    /// Who asks.
    pub stream: StreamId,
    /// How many bytes, rounded.
    pub size: Bytes,
    /// The most that the driver has shown it will let the heap reserve.
    pub ceiling: Bytes,
    /// Movable blocks may be copied.
    pub may_copy: bool,
}

impl Space {
    /// The next thing to do for `request`.
    pub fn route(&self, request: Request) -> Route {
        let fallback = Request { arena: request.arena.pool().large(), ..request };
        let fallback = request.arena.is_small().then_some(fallback);
        let route = (self.plan_sweep(request.arena, request.stream, false).map(Route::Prepare))
            .or_else(|| self.overflow_waits(request.arena).map(Route::HostWait))
            .or_else(|| self.complete_window(request))
            .or_else(|| self.unblock_window(request, false))
            .or_else(|| self.complete_window(fallback?))
            .or_else(|| self.unblock_window(request, true))
            .or_else(|| self.unblock_window(fallback?, true))
            .or_else(|| self.copy(fallback.unwrap_or(request)));
        route.unwrap_or(Route::Exhausted)
    }

    fn supply_for(&self, request: Request) -> Supply {
        self.supply(
            request.arena,
            request.size,
            self.limit_under(request.ceiling).saturating_sub(self.reserved()),
        )
    }

    /// Grows or remaps. Makes the stream wait only if capacity cannot cover the shortfall.
    fn complete_window(&self, request: Request) -> Option<Route> {
        let Request { arena: id, stream, size, .. } = request;
        let arena = self.arena(id);
        let supply = self.supply_for(request);
        let attempt = |reach, depth| {
            let survey = Survey::new(self, arena, stream, reach, depth);
            survey.choose(size, supply).map(|window| (survey, window))
        };
        let mut best = attempt(Standing::Finished, Depth::Quick(size));
        let has_room = best.as_ref().is_some_and(|(_, window)| window.maps <= supply.spare + supply.growth);
        if !has_room && Depth::enough(self, arena, size) == Depth::Full {
            best = best.or_else(|| attempt(Standing::Finished, Depth::Full));
            let waiting = if self.capturing { None } else { attempt(Standing::Busy, Depth::Full) };
            // A wait on the device is cheaper than a mapping.
            best = best.into_iter().chain(waiting).min_by_key(|(_, window)| window.maps);
        }
        let (survey, window) = best?;
        Some(self.route_window(&survey, id, window, supply))
    }

    /// The next stage of completing `window`. With late unmap off, the donors first lose their addresses,
    /// so that no chunk ever has two.
    pub(crate) fn route_window(&self, survey: &Survey, id: ArenaId, window: Window, supply: Supply) -> Route {
        let donors = if self.rules.late_unmap { Vec::new() } else { survey.donors_for(window, supply) };
        if donors.is_empty() {
            return Route::Room(survey.back(id, window, supply));
        }
        let departures = self.departure_waits(id);
        if !departures.is_empty() {
            return Route::HostWait(departures);
        }
        let extents = || donors.iter().map(|slots| slots.extent(survey.arena.chunk_size()));
        let mut waits = Marks::default();
        extents().for_each(|extent| survey.add_hazards(extent, &mut waits));
        let mut plan = Plan::new(id, survey.stream);
        plan.wait_for(&waits);
        plan.steps.extend(extents().map(Step::Claim).chain(donors.iter().copied().map(Step::Vacate)));
        Route::Prepare(plan)
    }

    /// Clears what stands between a request and a window: other arenas' chunks, or stale slots.
    fn unblock_window(&self, request: Request, may_wait: bool) -> Option<Route> {
        let Request { arena: id, stream, size, .. } = request;
        (!self.capturing).then_some(())?;
        let arena = self.arena(id);
        let survey = Survey::thorough(self, arena, stream, Standing::Busy, size);
        let window = survey.choose(size, self.utmost_supply(id, request.ceiling))?;
        self.unblock(request, window.must_create, may_wait)
    }

    /// The next stage of making way for `chunks` new ones.
    fn unblock(&self, request: Request, chunks: u32, may_wait: bool) -> Option<Route> {
        let Request { arena: id, stream, .. } = request;
        let wanted = self.reserved() + u64::from(chunks) * self.arena(id).chunk_size();
        let excess = wanted.saturating_sub(self.limit_under(request.ceiling));
        let lenders: Vec<_> = self.lenders(id).filter(|_| excess > 0).collect();
        let waits = || if excess > 0 { None } else { Some(self.stale_waits(id)).filter(|it| !it.is_empty()) };
        match self.route_shed(&lenders, stream, excess, may_wait) {
            Route::Exhausted => waits().filter(|_| may_wait).map(Route::HostWait),
            route => Some(route),
        }
    }

    fn copy(&self, request: Request) -> Option<Route> {
        let Request { arena: id, stream, size, .. } = request;
        (request.may_copy && self.may_copy_in(id)).then_some(())?;
        let supply = self.supply_for(request);
        let utmost = self.utmost_supply(id, request.ceiling);
        if let Some(route) = self.route_copy(id, stream, size, supply, Standing::Busy) {
            return Some(route);
        }
        let is_more =
            utmost.growth + utmost.spare > supply.growth + supply.spare || self.arena(id).stale_count() > 0;
        (is_more && self.copying_reaches(id, stream, size, utmost)).then_some(())?;
        self.unblock(request, utmost.growth, true)
    }
}
