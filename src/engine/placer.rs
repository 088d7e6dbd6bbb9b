//! The slow path: finding room for requests that the hot path could not serve.
//!
//! A [`Placer`] asks the planner for the next move and has it carried out, until the request fits or nothing would
//! help. It lasts for one call, across that call's waits, and remembers what the call has learnt about the device.
//!
//! It works on a [`Workspace`]: the heap itself, or a dry run on a copy of the books. So `plan` reports exactly what
//! `compact_for` would do.

use smallvec::{SmallVec, smallvec};
use vmheap_planner::{
    ArenaId, BlockFlags, BlockId, Bytes, Permissions, Plan, PoolId, Request, Route, Space, Step, StreamId,
    round_size,
};

use super::device_limits::DeviceLimits;
use super::fences::Poll;
use super::rescue::Rescue;
use super::restrictions::Urgency;
use super::state::{Requester, State};
use super::wait::{Attempt, Stop, Wait};
use super::workspace::Workspace;
use crate::compaction::Budget;
use crate::error::{Error, Result};

/// A lone thread needs a few rounds for each arena that gives up chunks. This many more are for when other threads take
/// what it has waited for, time after time.
const SPARE_ROUNDS: usize = 256;

/// Where each request of a batch has been placed. `None` for one that is empty, or not yet placed.
pub(super) type Placements = SmallVec<[Option<BlockId>; 8]>;

/// The rounded total of a batch.
pub(super) fn total_of(sizes: &[u64]) -> Bytes {
    sizes.iter().fold(0, |total: Bytes, &size| total.saturating_add(round_size(size)))
}

/// Finds room for the requests of one call.
#[derive(Clone, Debug)]
pub(super) struct Placer {
    pub(super) pool: PoolId,
    pub(super) stream: StreamId,
    pub(super) flags: BlockFlags,
    /// Blocks can be moved on the stream and then belong to it: its handle will last, or their fences will not need it.
    can_own_moved_blocks: bool,
    budget: Budget,
    urgency: Urgency,
    has_emptied_other_pools: bool,
    /// The process has no addresses for another range.
    lacks_addresses: bool,
    rescue: Rescue,
    limits: DeviceLimits,
    waits: usize,
}

impl Placer {
    /// It works for the default stream, in the default pool, until it [admits](Self::admit) a requester.
    pub(super) fn new(budget: Budget) -> Self {
        Self {
            pool: PoolId::DEFAULT,
            stream: super::fences::DEFAULT_STREAM,
            flags: BlockFlags::empty(),
            can_own_moved_blocks: true,
            budget,
            urgency: Urgency::Routine,
            has_emptied_other_pools: false,
            lacks_addresses: false,
            rescue: Rescue::default(),
            limits: DeviceLimits::UNKNOWN,
            waits: 0,
        }
    }

    pub(super) fn without_budget(&self) -> Self {
        Self { budget: Budget::default(), ..self.clone() }
    }

    /// Call it at the start of each attempt: during a wait the pool may have gone to sleep, or a capture begun.
    pub(super) fn admit(&mut self, state: &mut State, requester: Requester) -> Result<()> {
        (self.pool, self.stream) = state.admit(requester)?;
        self.flags = requester.flags;
        self.can_own_moved_blocks = !requester.stream.may_vanish() || requester.stream.is_transient();
        Ok(())
    }

    /// What its plans may do.
    pub(super) fn permissions(&self, workspace: &impl Workspace) -> Permissions {
        self.permissions_at(workspace, self.urgency)
    }

    /// What its plans could do if a request would otherwise fail.
    pub(super) fn utmost_permissions(&self, workspace: &impl Workspace) -> Permissions {
        self.permissions_at(workspace, Urgency::LastResort)
    }

    fn permissions_at(&self, workspace: &impl Workspace, urgency: Urgency) -> Permissions {
        let may = workspace.restrictions().permissions(workspace.space(), self.pool, urgency);
        Permissions {
            copy: may.copy && self.can_own_moved_blocks,
            extend: !self.lacks_addresses,
            ceiling: self.limits.ceiling(),
            ..may
        }
    }

    /// Whether this call has found less on the device than it wanted and the driver's share.
    pub(super) fn found_device_nearly_full(&self) -> bool {
        self.limits.is_nearly_full()
    }

    pub(super) fn is_within_budget(&self, workspace: &impl Workspace, plan: &Plan) -> bool {
        let (space, mut cost) = (workspace.space(), workspace.spent());
        if self.budget.is_bounded() {
            cost += plan.cost(space.arena(plan.arena).chunk_size());
        }
        self.budget.covers(&cost, &space.rules().prices)
    }
}

/// Batches.
impl Placer {
    /// Places a batch by the hot path's own rule: all of it, or none.
    pub(super) fn place_without_plans(
        &self,
        workspace: &mut impl Workspace,
        sizes: &[u64],
    ) -> Option<Placements> {
        if !vmheap_planner::predictor::fits(workspace.space(), self.pool, self.stream, sizes) {
            return None;
        }
        let mut placements = smallvec![None; sizes.len()];
        let missed = self.take_until_miss(workspace.space_mut(), sizes, &mut placements);
        assert!(missed.is_none(), "the simulation of best fit is exact");
        Some(placements)
    }

    /// Places a batch by any route: all of it, or none. Nothing stays placed while the call waits.
    pub(super) fn place(
        &mut self,
        workspace: &mut impl Workspace,
        sizes: &[u64],
    ) -> Attempt<Option<Placements>> {
        let mut placements = smallvec![None; sizes.len()];
        let is_placed = self.place_each(workspace, sizes, &mut placements);
        if !matches!(is_placed, Ok(true)) {
            give_back(workspace, &mut placements);
        }
        if is_placed? {
            self.rescue.note_success(workspace);
            return Ok(Some(placements));
        }
        if self.urgency == Urgency::Routine && workspace.restrictions().last_resort_allows_more() {
            self.urgency = Urgency::LastResort;
            return Err(Wait::Device.into());
        }
        if self.empty_other_pools(workspace)? {
            return self.place(workspace, sizes);
        }
        Ok(None)
    }

    /// A pool that may not share has plans that touch no other stream's memory, even in another pool that could give it
    /// up. So before its request fails, all such memory goes back to the driver. Returns whether that was done now.
    fn empty_other_pools(&mut self, workspace: &mut impl Workspace) -> Attempt<bool> {
        let own = self.permissions(workspace);
        if own.share || !own.unmap || self.has_emptied_other_pools {
            return Ok(false);
        }
        let others = workspace.restrictions().permissions(workspace.space(), PoolId::DEFAULT, self.urgency);
        workspace.relieve_driver(Permissions { ceiling: 0, ..others })?;
        self.has_emptied_other_pools = true;
        Ok(true)
    }

    /// Takes the unplaced requests in order. Returns the first that misses.
    fn take_until_miss(
        &self,
        space: &mut Space,
        sizes: &[u64],
        placements: &mut Placements,
    ) -> Option<usize> {
        for (nth, &size) in sizes.iter().enumerate() {
            if size > 0 && placements[nth].is_none() {
                placements[nth] = space.take(space.arena_for(self.pool, size), self.stream, size, self.flags);
                if placements[nth].is_none() {
                    return Some(nth);
                }
            }
        }
        None
    }

    fn place_each(
        &mut self,
        workspace: &mut impl Workspace,
        sizes: &[u64],
        placements: &mut Placements,
    ) -> Attempt<bool> {
        let planner = workspace.planner(self.permissions(workspace));
        if total_of(sizes) > planner.upper_bound(self.pool) {
            return Ok(false);
        }
        // Each request alone may fit the device, and take all that it has, although the batch does not.
        let space = workspace.space();
        let (reserved, granularity) = (space.reserved(), space.rules().small_chunk);
        let least_growth = total_of(sizes).saturating_sub(reserved - space.resident());
        if sizes.len() > 1 && least_growth > 0 {
            self.limits.ask_device(workspace, least_growth.next_multiple_of(granularity))?;
            if reserved + least_growth > self.limits.ceiling() {
                return Ok(false);
            }
        }
        while let Some(nth) = self.take_until_miss(workspace.space_mut(), sizes, placements) {
            let arena = workspace.space().arena_for(self.pool, sizes[nth]);
            let Some(arena) =
                self.make_room(workspace, arena, round_size(sizes[nth]), Copying::No, sizes.len())?
            else {
                return self.place_by_copying(workspace, sizes, placements);
            };
            placements[nth] = Some(self.take_from(workspace.space_mut(), arena, sizes[nth]));
        }
        Ok(true)
    }

    fn take_from(&self, space: &mut Space, arena: ArenaId, size: Bytes) -> BlockId {
        space.take(arena, self.stream, size, self.flags).expect("a plan leaves the room that it promised")
    }

    /// Makes one span for all that is unplaced, or else for the whole batch. With one plan for it all, a batch that
    /// cannot fit moves nothing.
    fn place_by_copying(
        &mut self,
        workspace: &mut impl Workspace,
        sizes: &[u64],
        placements: &mut Placements,
    ) -> Attempt<bool> {
        let arena = self.pool.large();
        if !workspace.planner(self.permissions(workspace)).may_copy_in(arena) {
            return Ok(false);
        }
        loop {
            let unplaced: SmallVec<[usize; 8]> =
                (0..sizes.len()).filter(|&nth| sizes[nth] > 0 && placements[nth].is_none()).collect();
            let wanted = unplaced.iter().map(|&nth| round_size(sizes[nth])).sum();
            if self.make_room(workspace, arena, wanted, Copying::IfNeeded, sizes.len())?.is_some() {
                for nth in unplaced {
                    placements[nth] = Some(self.take_from(workspace.space_mut(), arena, sizes[nth]));
                }
                return Ok(true);
            }
            if wanted == total_of(sizes) {
                return Ok(false);
            }
            give_back(workspace, placements);
        }
    }
}

/// Frees what has been placed, the last first.
pub(super) fn give_back(workspace: &mut impl Workspace, placements: &mut Placements) {
    for placement in placements.iter_mut().rev() {
        if let Some(block) = placement.take() {
            workspace.give_back(block);
        }
    }
}

/// Whether making room may move blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Copying {
    No,
    IfNeeded,
}

/// One request.
impl Placer {
    /// Makes a free span of `size` bytes, for one of `batch_size` requests. Returns the arena that has it: `arena`, or
    /// the large one in place of the small.
    pub(super) fn make_room(
        &mut self,
        workspace: &mut impl Workspace,
        arena: ArenaId,
        size: Bytes,
        copying: Copying,
        batch_size: usize,
    ) -> Attempt<Option<ArenaId>> {
        let most_rounds = SPARE_ROUNDS + 4 * (workspace.space().arenas().len() + batch_size);
        if self.waits > most_rounds {
            return Ok(None);
        }
        let request = Request { arena, stream: self.stream, size };
        let found = self.follow_routes(workspace, request, copying, most_rounds);
        if let Err(Stop::Wait(_)) = found {
            self.waits += 1;
        }
        found
    }

    fn follow_routes(
        &mut self,
        workspace: &mut impl Workspace,
        request: Request,
        copying: Copying,
        most_rounds: usize,
    ) -> Attempt<Option<ArenaId>> {
        let mut polled = Poll::None;
        if workspace.space().is_shared() || workspace.space().arena(request.arena).awaiting_bytes() > 0 {
            workspace.poll(Poll::Few)?;
            polled = Poll::Few;
        }
        let mut has_asked_device = false;
        for _ in 0..most_rounds {
            if workspace.space().arena(request.arena).largest_free(request.stream) >= request.size {
                return Ok(Some(request.arena));
            }
            let mut permissions = self.permissions(workspace);
            permissions.copy &= copying == Copying::IfNeeded;
            if !self.limits.relieve_driver(workspace, permissions)? {
                break;
            }
            let route = self.choose_route(workspace, request, permissions);
            let worth = worth_polling(&route, workspace.space(), request.arena);
            if worth > polled {
                polled = worth;
                if workspace.poll(worth)? {
                    continue;
                }
            }
            let (plan, room) = match route {
                Route::Room(plan) => (plan, request.size),
                Route::Prepare(plan) => (plan, 0),
                Route::PrepareAll(plans) => {
                    for plan in &plans {
                        if !self.is_within_budget(workspace, plan) {
                            return Ok(None);
                        }
                        self.rescue.note_plan(workspace, request, plan, self.limits.ceiling());
                        workspace.execute(plan, permissions, 0)?;
                    }
                    continue;
                }
                Route::Extend { arena, slots } => {
                    self.lacks_addresses = !workspace.extend(arena, slots, permissions)?;
                    continue;
                }
                Route::HostWait(marks) => return Err(Wait::Work(marks).into()),
                Route::Exhausted => break,
            };
            if !self.is_within_budget(workspace, &plan) {
                break;
            }
            let growth = growth_in(&plan, workspace.space());
            if growth > 0
                && !std::mem::replace(&mut has_asked_device, true)
                && !self.limits.ask_device(workspace, growth)?
            {
                continue;
            }
            self.rescue.note_plan(workspace, request, &plan, self.limits.ceiling());
            let reserved_before = workspace.space().reserved();
            match workspace.execute(&plan, permissions, room) {
                Ok(()) if room > 0 => return Ok(Some(plan.arena)),
                Ok(()) => {}
                Err(Stop::Failed(Error::Driver(error))) if error.is_out_of_memory() => {
                    self.limits.note_refusal(workspace.space(), reserved_before + growth);
                }
                Err(stop) => return Err(stop),
            }
        }
        Ok(None)
    }

    /// The planner's route, within the comfortable ceiling if a single plan can keep to that.
    fn choose_route(&self, workspace: &impl Workspace, request: Request, permissions: Permissions) -> Route {
        let route = |permissions| workspace.planner(permissions).route(request);
        if self.limits.comfortable_ceiling() < permissions.ceiling {
            let modest = Permissions {
                ceiling: self.limits.comfortable_ceiling(),
                wait: false,
                copy: false,
                ..permissions
            };
            if let Route::Room(plan) = route(modest)
                && plan.arena == request.arena
            {
                return Route::Room(plan);
            }
        }
        route(permissions)
    }
}

/// The bytes in the chunks that a plan creates.
fn growth_in(plan: &Plan, space: &Space) -> Bytes {
    plan.steps.iter().filter(|&&step| step == Step::Create).count() as u64
        * space.arena(plan.arena).chunk_size()
}

/// How much it is worth asking the driver about streams before taking `route`: the dearer the route, the more.
fn worth_polling(route: &Route, space: &Space, arena: ArenaId) -> Poll {
    // A lone stream can use all its free spans already. Polling could only let it unmap a stale slot.
    let can_gain = space.is_shared() || space.arena(arena).stale_count() > 0;
    let worth = |step: &Step| match step {
        Step::Claim(_) | Step::Vacate(_) | Step::Settle(_) | Step::ExpectGrowth(_) => Poll::None,
        Step::Wait(_) | Step::Move(_) | Step::Shift { .. } => Poll::All,
        _ if can_gain => Poll::Few,
        _ => Poll::None,
    };
    match route {
        Route::Room(plan) if plan.arena == arena => plan.steps.iter().map(worth).max().unwrap_or(Poll::None),
        Route::Extend { .. } => Poll::Few,
        _ => Poll::All,
    }
}
