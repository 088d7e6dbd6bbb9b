//! What to do about a miss. The heap carries out the answer, and asks again until there is room.
//!
//! The routes, from the cheapest:
//!
//! 1. Complete a window by growing or remapping, with a wait on the device if the heap is full. If
//!    the arena has no addresses for one, reserve another range first.
//! 2. Have other arenas release their idle chunks, so that this one can grow.
//! 3. Put a small request in the large arena.
//! 4. Wait on the host, for stale slots or other arenas' chunks that stand in the way.
//! 5. Copy movable blocks.
//!
//! A route that only prepares is taken only if a window is known to lie at its end, so a request that
//! cannot succeed disturbs nothing.

use crate::access::Access;
use crate::context::Context;
use crate::copy;
use crate::plan::{Plan, Route, Step};
use crate::sweep::{self, Sweep};
use crate::timeline::{Marks, StreamId};
use crate::units::{ArenaId, Bytes, Extent};
use crate::window::{Depth, Search, Supply, Survey, Window};

/// With more streams than this, a miss first looks for a span that it can simply take over.
const MANY_STREAMS: u32 = 16;
/// How many such spans it compares.
const STREAMS_COMPARED: usize = 4;
/// While there is room, a stream that takes another's idle memory takes enough for this many such requests.
const REQUESTS_PER_HANDOVER: u64 = 4;

/// A request that the hot path could not serve.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    /// The arena to try first.
    pub arena: ArenaId,
    /// Who asks.
    pub stream: StreamId,
    /// How many bytes, rounded.
    pub size: Bytes,
}

impl Request {
    /// The same request in the large arena, if it is a small one.
    pub(crate) fn fallback(self) -> Option<Self> {
        self.arena.is_small().then(|| Self { arena: self.arena.pool().large(), ..self })
    }
}

/// The next thing to do for `request`.
pub(crate) fn route(cx: Context, request: Request) -> Route {
    if let Some(plan) = sweep::plan(cx.space, cx.permissions, request.arena, request.stream, Sweep::Surplus) {
        return Route::Prepare(plan);
    }
    if cx.permissions.may_drain() {
        let waits = sweep::overflow_waits(cx.space, request.arena);
        if !waits.is_empty() {
            return Route::HostWait(waits);
        }
    }
    // Only a request that would otherwise copy or fail pays for a walk over every block.
    find_window(Context { search: Search::Bounded, ..cx }, request)
        .or_else(|| find_window(cx, request))
        .or_else(|| move_blocks(cx, request.fallback().unwrap_or(request)))
        .unwrap_or(Route::Exhausted)
}

/// The first of the routes that move no block.
fn find_window(cx: Context, request: Request) -> Option<Route> {
    if let Some(route) = claim_finished_span(cx, request).or_else(|| complete_window(cx, request)) {
        return Some(route);
    }
    let needed = chunks_needed(cx, request);
    let fallback = request.fallback();
    needed
        .and_then(|chunks| make_way(cx.without_waiting(), request, chunks))
        .or_else(|| complete_window(cx, fallback?))
        .or_else(|| make_way(cx, request, needed?))
        .or_else(|| make_way(cx, fallback?, chunks_needed(cx, fallback?)?))
}

/// A shortcut for heaps with many streams, where a survey of them all would cost far more than the rest of a
/// miss: takes the best fit among a few streams that have finished with a span that is large enough.
fn claim_finished_span(cx: Context, request: Request) -> Option<Route> {
    let Request { arena: id, stream, size } = request;
    let (arena, timeline) = (cx.space.arena(id), cx.space.timeline());
    let streams = timeline.streams().len() as u32;
    if !cx.permissions.share || streams <= MANY_STREAMS {
        return None;
    }
    let finished_fit = |owner: StreamId| {
        let best = arena.span(arena.free_spans(owner)?.best_fit(&arena.spans, size, || false)?);
        (Access::to(timeline, arena, best, stream) == Some(Access::Finished)).then(|| best.extent())
    };
    // Each stream starts with the one after it, so that they do not all take from the same few.
    let others = (stream.0 + 1..streams).chain(0..stream.0).map(StreamId);
    let span = others.filter_map(finished_fit).take(STREAMS_COMPARED).min_by_key(|span| span.size())?;
    // The rest of the last chunk comes too, or a run of small requests would each miss.
    let end = (span.start + size).align_up(arena.chunk_size()).min(span.end);
    Some(Route::Room(Plan { arena: id, stream, steps: vec![Step::Claim(Extent { end, ..span })] }))
}

/// Grows or remaps. Makes the stream wait only if capacity cannot cover the shortfall.
fn complete_window(cx: Context, request: Request) -> Option<Route> {
    let Request { arena: id, stream, size } = request;
    let arena = cx.space.arena(id);
    let supply = cx.supply(id, size);
    let attempt = |reach, depth| {
        let survey = Survey::new(cx.space, arena, stream, reach, depth);
        survey.choose(size, supply).map(|window| (survey, window))
    };
    if cx.space.is_shared() && cx.policy.prefers_own_memory(cx.space, size) {
        let own = Survey::new(cx.space, arena, stream, Access::Own, Depth::Quick(size));
        let growing = Supply { remap: false, extend: false, ..supply };
        if let Some(window) = own.choose(size, growing) {
            return Some(route_window(&own, id, window, growing));
        }
    }
    let idle = Survey::new(cx.space, arena, stream, cx.reach_without_waiting(), Depth::Quick(size));
    // While the heap can grow instead, it remaps only what is worth its price.
    let thrifty = Supply { price: cx.policy.price(cx.space, size), ..supply };
    if supply.growth > 0
        && let Some(window) = idle.choose(size, thrifty)
    {
        return Some(route_request(&idle, id, generous_handover(&idle, size).unwrap_or(window), thrifty));
    }
    let mut best = idle.choose(size, supply).map(|window| (idle, window));
    let has_room = best.as_ref().is_some_and(|(_, window)| window.maps <= supply.spare + supply.growth);
    if !has_room && Search::Exhaustive.depth(cx.space, arena, size) == Depth::Full {
        let depth = cx.search.depth(cx.space, arena, size);
        if best.is_none() && depth == Depth::Full {
            best = attempt(cx.reach_without_waiting(), depth);
        }
        if cx.reach() > cx.reach_without_waiting() {
            // A wait on the device is cheaper than a mapping.
            let waiting = attempt(cx.reach(), depth);
            best = best.into_iter().chain(waiting).min_by_key(|(_, window)| window.maps);
        }
    }
    let (survey, window) = best?;
    Some(route_request(&survey, id, window, supply))
}

/// If another stream's idle bytes would serve the request where they are, a window that takes several times as
/// many from the largest run of them. A stream that took just what it needed would miss again on its next request,
/// perhaps when nothing is idle, and taking from the smallest run would leave a third stream short.
fn generous_handover(idle: &Survey, size: Bytes) -> Option<Window> {
    let fitting = || idle.stretches.iter().filter(|stretch| stretch.extent.size() >= size);
    if fitting().any(|stretch| stretch.access == Access::Own) {
        return None;
    }
    let largest = fitting().max_by_key(|stretch| stretch.extent.size())?.extent;
    let extent = Extent::at(largest.start, largest.size().min(size.saturating_mul(REQUESTS_PER_HANDOVER)));
    Some(Window { extent, maps: 0, must_create: 0 })
}

/// The next stage of completing `window`, or a more spacious one if the request is a growing buffer.
fn route_request(survey: &Survey, id: ArenaId, window: Window, supply: Supply) -> Route {
    if !survey.is_outgrown(window, supply) {
        return route_window(survey, id, window, supply);
    }
    let size = window.extent.size();
    let spacious = survey.choose_spacious(size, supply).filter(|it| it.must_create <= window.must_create + 1);
    let mut route = route_window(survey, id, spacious.unwrap_or(window), supply);
    if let Route::Room(plan) = &mut route {
        plan.steps.push(Step::ExpectGrowth(size));
    }
    route
}

/// The next stage of completing `window`. With late unmap off, the donors first lose their addresses,
/// so that no chunk ever has two.
pub(crate) fn route_window(survey: &Survey, id: ArenaId, window: Window, supply: Supply) -> Route {
    if survey.arena.unreserved().contains(window.extent.start.slot(survey.arena.chunk_size())) {
        return Route::Extend { arena: id, slots: window.maps };
    }
    let donors = if survey.space.rules().late_unmap { Vec::new() } else { survey.donors_for(window, supply) };
    if donors.is_empty() {
        return Route::Room(survey.back(id, window, supply));
    }
    let detached = sweep::detached_waits(survey.space, id);
    if !detached.is_empty() {
        return Route::HostWait(detached);
    }
    let extents = || donors.iter().map(|slots| slots.extent(survey.arena.chunk_size()));
    let mut waits = Marks::default();
    for extent in extents() {
        survey.add_hazards(extent, &mut waits);
    }
    let mut plan = Plan::new(id, survey.stream);
    plan.wait_for(&waits);
    plan.steps.extend(extents().map(Step::Claim));
    plan.steps.extend(donors.iter().copied().map(Step::Vacate));
    Route::Prepare(plan)
}

/// How many new chunks the best window would need, once other arenas' free chunks and the stale slots
/// are out of its way. `None` if there would still be no window.
fn chunks_needed(cx: Context, request: Request) -> Option<u32> {
    let Request { arena: id, stream, size } = request;
    if !cx.permissions.unmap {
        return None;
    }
    let arena = cx.space.arena(id);
    let survey = Survey::new(cx.space, arena, stream, cx.reach(), cx.search.depth(cx.space, arena, size));
    let supply = cx.utmost_supply(id, stream, size.saturating_add(2 * arena.chunk_size()));
    Some(survey.choose(size, supply)?.must_create)
}

/// The next stage of making way for `chunks` new ones: first capacity, and then addresses.
fn make_way(cx: Context, request: Request, chunks: u32) -> Option<Route> {
    let Request { arena: id, stream, .. } = request;
    let wanted = cx.space.reserved() + u64::from(chunks) * cx.space.arena(id).chunk_size();
    if wanted > cx.limit() {
        let reclaim = |cx: Context| {
            let (others, _) = cx.reclaimable(id, stream, wanted - cx.limit());
            Some(cx.releaser(stream).route(&others, wanted - cx.limit())).filter(|it| *it != Route::Exhausted)
        };
        // Idle chunks go first, in whichever arena they are.
        let idle = reclaim(cx.without_waiting());
        return if idle.is_none() && cx.permissions.wait { reclaim(cx) } else { idle };
    }
    if !cx.permissions.may_drain() {
        return None;
    }
    let waits = sweep::stale_waits(cx.space, id);
    if waits.is_empty() { None } else { Some(Route::HostWait(waits)) }
}

/// Copies, or makes way for a copy that would succeed with more chunks or fewer stale slots.
fn move_blocks(cx: Context, request: Request) -> Option<Route> {
    let Request { arena: id, stream, size } = request;
    if !cx.may_copy_in(id) {
        return None;
    }
    let supply = cx.supply(id, size);
    if let Some(route) = copy::route(cx, id, stream, size, supply, cx.reach()) {
        return Some(route);
    }
    let utmost = cx.utmost_supply(id, stream, Bytes::MAX);
    let has_more_chunks = utmost.growth + utmost.spare > supply.growth + supply.spare;
    let could_help = has_more_chunks || cx.space.arena(id).stale_count() > 0;
    if could_help && copy::reaches(cx, id, stream, size, utmost) {
        make_way(cx, request, utmost.growth)
    } else {
        None
    }
}
