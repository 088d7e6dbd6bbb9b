//! Making room on request, and reporting on it.
//!
//! Room for a batch is made request by request. Once it is all there, best fit may put an early request in the room
//! made for a later one, which then has none. So the heap tries for one span for them all. If that cannot be had
//! either, it remembers where each request went, as a [`PreparedBatch`], and allocates the batch there.

use smallvec::smallvec;
use vmheap_planner::{
    ArenaId, Bytes, Cost, Extent, Gathering, Permissions, PoolId, Request, Route, Space, Step, StreamId,
    plan_claim, predictor,
};

use super::dry_run::DryRun;
use super::fences::Poll;
use super::placer::{Copying, Placements, Placer, give_back, total_of};
use super::wait::{Attempt, Stop, Wait};
use super::workspace::Workspace;
use super::{Engine, Requester, State, events, predict, trim};
use crate::compaction::{Budget, Cause, Compaction};
use crate::error::Result;
use crate::event::EventKind;
use crate::stats::Work;

/// The heap before a compaction, as one requester sees it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Baseline {
    pool: PoolId,
    stream: StreamId,
    largest_free: Bytes,
    reserved: Bytes,
}

fn largest_free(space: &Space, pool: PoolId, stream: StreamId) -> Bytes {
    space.arena(pool.small()).largest_free(stream).max(space.arena(pool.large()).largest_free(stream))
}

impl Baseline {
    pub(super) fn new(space: &Space, placer: &Placer) -> Self {
        let (pool, stream) = (placer.pool, placer.stream);
        Self { pool, stream, largest_free: largest_free(space, pool, stream), reserved: space.reserved() }
    }

    fn compare(self, after: &impl Workspace, cause: Cause, requested_bytes: Bytes, fits: bool) -> Compaction {
        let (space, cost) = (after.space(), after.spent());
        Compaction {
            cause,
            requested_bytes,
            fits,
            work: Work::new(&cost, cost.created_bytes, 0, &space.rules().prices),
            relocated_bytes: cost.settled_bytes.saturating_sub(cost.created_bytes),
            moved_blocks: cost.moved_blocks,
            largest_free_before: self.largest_free,
            largest_free_after: largest_free(space, self.pool, self.stream),
            reserved_before: self.reserved,
            reserved_after: space.reserved(),
        }
    }

    /// Reports what this call has done, to listeners, to the log and to the caller.
    pub(super) fn report(self, state: &mut State, cause: Cause, requested: Bytes, fits: bool) -> Compaction {
        let mut report = self.compare(state, cause, requested, fits);
        report.work.events_recorded = state.journal.call().events_recorded;
        state.journal.report_compaction(report, events::subject(state, self.pool, Some(self.stream)));
        report
    }
}

/// Where a batch fits although best fit would not find it. Others may still take those bytes.
#[derive(Clone, Debug)]
pub(super) struct PreparedBatch {
    pool: PoolId,
    stream: StreamId,
    sizes: Vec<u64>,
    /// `None` for an empty request.
    places: Vec<Option<(ArenaId, Extent)>>,
}

/// Making room for a batch without allocating it.
struct Preparation<'a> {
    placer: Placer,
    sizes: &'a [u64],
    /// Set once each request has had room, but best fit would not find it.
    fallback: Option<PreparedBatch>,
}

impl Preparation<'_> {
    /// Returns whether the batch now fits. If so, and `fallback` is set, it fits only there.
    fn attempt(&mut self, workspace: &mut impl Workspace) -> Attempt<bool> {
        if self.is_served_by_hot_path(workspace) {
            self.fallback = None;
            return Ok(true);
        }
        if self.fallback.is_none() {
            let Some(mut placements) = self.placer.place(workspace, self.sizes)? else { return Ok(false) };
            let place_of =
                |block: vmheap_planner::BlockId| (block.arena, workspace.space().block(block).extent());
            let places = placements.iter().map(|placement| placement.map(place_of)).collect();
            give_back(workspace, &mut placements);
            if self.is_served_by_hot_path(workspace) {
                return Ok(true);
            }
            let Placer { pool, stream, .. } = self.placer;
            self.fallback = Some(PreparedBatch { pool, stream, sizes: self.sizes.to_vec(), places });
            // A try that fails may have taken the room apart, so it is made on a copy first.
            let mut trial = Preparation { placer: self.placer.clone(), sizes: self.sizes, fallback: None };
            if !DryRun::of(workspace).run(|copy| trial.make_one_span(copy))? {
                return Ok(true);
            }
        }
        if self.make_one_span(workspace)? {
            self.fallback = None;
        }
        Ok(true)
    }

    fn is_served_by_hot_path(&self, workspace: &impl Workspace) -> bool {
        predictor::fits(workspace.space(), self.placer.pool, self.placer.stream, self.sizes)
    }

    /// Makes one span for each arena's share of the batch. Returns whether the hot path then serves it all.
    fn make_one_span(&mut self, workspace: &mut impl Workspace) -> Attempt<bool> {
        for arena in self.placer.pool.arenas() {
            if !predictor::fits_in(workspace.space(), arena, self.placer.stream, self.sizes) {
                let share = predictor::share_of(workspace.space(), arena, self.sizes).sum();
                self.placer.make_room(workspace, arena, share, Copying::No, self.sizes.len())?;
            }
        }
        Ok(self.is_served_by_hot_path(workspace))
    }
}

/// Places a batch where room was prepared for it, if it was and those bytes are still free.
pub(super) fn take_prepared_batch(
    state: &mut State,
    placer: &Placer,
    sizes: &[u64],
) -> Result<Option<Placements>> {
    let Placer { pool, stream, flags, .. } = *placer;
    let is_same =
        |batch: &mut PreparedBatch| (batch.pool, batch.stream, &batch.sizes[..]) == (pool, stream, sizes);
    let Some(batch) = state.prepared_batch.take_if(is_same) else { return Ok(None) };
    let permissions = placer.permissions(state);
    if !permissions.share {
        // Another stream may have had those bytes since, and a claim would take them from it.
        return Ok(None);
    }
    let mut placements: Placements = smallvec![None; sizes.len()];
    for (nth, place) in batch.places.into_iter().enumerate() {
        let Some((arena, extent)) = place else { continue };
        let claim = plan_claim(&mut state.space, arena, stream, extent);
        let Some(claim) = claim.filter(|plan| matches!(plan.steps[..], [Step::Claim(_)])) else {
            give_back(state, &mut placements);
            return Ok(None);
        };
        state
            .execute_now(&claim, permissions, extent.size())
            .inspect_err(|_| give_back(state, &mut placements))?;
        placements[nth] = Some(state.space.take_at(arena, stream, extent.start, sizes[nth], flags));
    }
    Ok(Some(placements))
}

/// What making room for a batch would do, worked out on a copy of the books.
fn dry_run(state: &mut State, placer: &Placer, sizes: &[u64], cause: Cause) -> Result<(Compaction, Cost)> {
    if !predictor::fits(&state.space, placer.pool, placer.stream, sizes) {
        state.poll(Poll::All)?;
    }
    let baseline = Baseline::new(&state.space, placer);
    let mut copy = DryRun::of(state);
    if state.streams.current().is_some_and(|current| current != placer.stream) {
        copy.space_mut().set_shared(true);
    }
    let mut preparation = Preparation { placer: placer.without_budget(), sizes, fallback: None };
    let fits = copy.run(|copy| preparation.attempt(copy))?;
    Ok((baseline.compare(&copy, cause, total_of(sizes), fits), copy.spent()))
}

pub(crate) fn plan(engine: &Engine, requester: Requester, sizes: &[u64]) -> Result<Compaction> {
    let mut placer = Placer::new(Budget::default());
    engine.run(|state| {
        let cause = Cause::Batch(predict::rule_for(engine, state, requester, sizes));
        placer.admit(state, requester)?;
        state.wait_for_unfenced_work()?;
        Ok(dry_run(state, &placer, sizes, cause)?.0)
    })
}

pub(crate) fn compact_for(
    engine: &Engine,
    requester: Requester,
    sizes: &[u64],
    budget: Budget,
) -> Result<Compaction> {
    let mut preparation = Preparation { placer: Placer::new(budget), sizes, fallback: None };
    let mut begun: Option<(Baseline, Cause)> = None;
    engine.run(|state| {
        let cause = Cause::Batch(predict::rule_for(engine, state, requester, sizes));
        let placer = &mut preparation.placer;
        placer.admit(state, requester)?;
        state.wait_for_unfenced_work()?;
        state.switch_to(placer.stream)?;
        state.policy.postpone_consolidation();
        let is_first_attempt = begun.is_none();
        let (baseline, cause) = *begun.get_or_insert_with(|| (Baseline::new(&state.space, placer), cause));
        // Half a plan gains nothing, so a batch that the budget cannot cover is not begun.
        let mut is_affordable = true;
        if is_first_attempt && budget.is_bounded() {
            let (_, cost) = dry_run(state, placer, sizes, cause)?;
            is_affordable = budget.covers(&cost, &state.space.rules().prices);
        }
        let fits = match if is_affordable { preparation.attempt(state) } else { Ok(false) } {
            Err(wait @ Stop::Wait(_)) => return Err(wait),
            fits => fits,
        };
        trim::tidy(state, &preparation.placer);
        let report = baseline.report(state, cause, total_of(sizes), matches!(fits, Ok(true)));
        if fits? && preparation.fallback.is_some() {
            state.prepared_batch = preparation.fallback.take();
        }
        Ok(report)
    })
}

/// Gathers as much free memory into one span as `budget` pays for.
pub(crate) fn compact(engine: &Engine, requester: Requester, budget: Budget) -> Result<Compaction> {
    let mut placer = Placer::new(budget);
    let mut begun: Option<(Baseline, Option<Gathering>)> = None;
    let mut stages_left = Gathering::MOST_STAGES;
    engine.run(|state| {
        placer.admit(state, requester)?;
        state.wait_for_unfenced_work()?;
        state.switch_to(placer.stream)?;
        if begun.is_none() {
            state.poll(Poll::All)?;
        }
        let (baseline, gathering) = *begun.get_or_insert_with(|| {
            let is_affordable = |cost: &Cost| budget.covers(cost, &state.space.rules().prices);
            let planner = state.planner(placer.permissions(state));
            (
                Baseline::new(&state.space, &placer),
                planner.gatherable(placer.pool.large(), placer.stream, is_affordable),
            )
        });
        let gathered = match gathering.map_or(Ok(()), |it| gather(state, &placer, it, &mut stages_left)) {
            Err(wait @ Stop::Wait(_)) => return Err(wait),
            gathered => gathered,
        };
        trim::tidy(state, &placer);
        let report = baseline.report(state, Cause::Explicit, 0, true);
        gathered.map(|()| report)
    })
}

fn gather(state: &mut State, placer: &Placer, gathering: Gathering, stages_left: &mut usize) -> Attempt<()> {
    while *stages_left > 0 {
        *stages_left -= 1;
        let permissions = placer.permissions(state);
        let (plan, room) = match state.planner(permissions).route_gather(gathering) {
            Route::Room(plan) => (plan, gathering.size),
            Route::Prepare(plan) => (plan, 0),
            Route::PrepareAll(_) => unreachable!("a gathering stays in its arena"),
            Route::Extend { arena, slots } => match state.extend(arena, slots, permissions)? {
                true => continue,
                false => break,
            },
            Route::HostWait(marks) => return Err(Wait::Work(marks).into()),
            Route::Exhausted => break,
        };
        if !placer.is_within_budget(state, &plan) {
            break;
        }
        state.execute(&plan, permissions, room)?;
        if room > 0 {
            break;
        }
    }
    Ok(())
}

/// The largest request that would succeed now.
pub(crate) fn available(engine: &Engine, requester: Requester) -> Result<Bytes> {
    let mut placer = Placer::new(Budget::default());
    engine.run(|state| {
        placer.admit(state, requester)?;
        state.wait_for_unfenced_work()?;
        let free_on_device = if state.is_capturing() { None } else { state.executor.free_on_device()? };
        let ceiling = free_on_device.map_or(Bytes::MAX, |free| state.space.reserved().saturating_add(free));
        let permissions = Permissions { ceiling, ..placer.utmost_permissions(state) };
        let size = state.planner(permissions).available(placer.pool, placer.stream);
        // Only reserving new addresses shows that the process has them.
        let largest =
            Request { arena: state.space.arena_for(placer.pool, size), stream: placer.stream, size };
        if size > 0
            && let Route::Extend { arena, slots } = state.planner(permissions).route(largest)
            && !state.extend(arena, slots, placer.permissions(state))?
        {
            let planner = state.planner(Permissions { extend: false, ..permissions });
            return Ok(planner.available(placer.pool, placer.stream));
        }
        Ok(size)
    })
}

/// Tells listeners that a step of the program has ended. The policy finds that out for itself.
pub(crate) fn mark_step(engine: &Engine) {
    // The caller has no use for a failure.
    let _ = engine.edit(|state| events::report(state, EventKind::Step, PoolId::DEFAULT, None));
}
