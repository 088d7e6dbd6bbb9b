//! Giving memory back to the driver, and pools coming and going.
//!
//! A chunk goes back in three stages: it leaves its home, then it is unmapped, and then it is released. Between the
//! first two the host may have to wait for the work that used it. The chunk is out of the free lists by then, so other
//! threads can allocate meanwhile.

use vmheap_planner::{ArenaId, Bytes, Marks, Permissions, PoolId, Route, Sweep};

use super::device_limits::drivers_share;
use super::fences::{DEFAULT_STREAM, Poll};
use super::placer::Placer;
use super::pools::PoolState;
use super::restrictions::Urgency;
use super::wait::{Attempt, Stop, Wait};
use super::workspace::Workspace;
use super::{Engine, State, events, sleep};
use crate::error::Result;
use crate::event::EventKind;

/// Giving back an arena's chunks takes at most four plans and waits for those that are idle, and four for the rest. The
/// bound is for when other threads keep freeing.
const MOST_ROUNDS: usize = 24;

/// What to trim.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Pools {
    All,
    /// The one with this id, even if its last handle is gone.
    One(u64),
}

/// Gives back every wholly free chunk, and returns how many bytes that was.
pub(crate) fn trim(engine: &Engine, pools: Pools) -> Result<Bytes> {
    engine.importer.finish_closing(engine);
    engine.run(|state| {
        if let Some(pool) = find(state, pools) {
            events::report(state, EventKind::Trim, pool, None);
        }
        Ok(())
    })?;
    release_free_chunks(engine, pools)
}

/// The pool, or the default one for all of them.
fn find(state: &State, pools: Pools) -> Option<PoolId> {
    match pools {
        Pools::All => Some(PoolId::DEFAULT),
        Pools::One(id) => state.pools.find(id),
    }
}

fn release_free_chunks(engine: &Engine, pools: Pools) -> Result<Bytes> {
    let mut has_waited_for_device = false;
    // How many arenas are done, and how often the call has waited for the next.
    let (mut done, mut waits) = (0, 0);
    engine.run(|state| {
        let Some(pool) = find(state, pools) else {
            return Ok(state.journal.call().released_bytes);
        };
        // As PyTorch does before it frees memory. That covers work queued after the free, and graphs' replays.
        let must_wait =
            state.restrictions().pytorch_semantics && state.space.reserved() > state.space.resident();
        if must_wait && !state.is_capturing() && !std::mem::replace(&mut has_waited_for_device, true) {
            return Err(Wait::Device.into());
        }
        state.wait_for_unfenced_work()?;
        state.poll(Poll::All)?;
        let arenas: Vec<ArenaId> = match pools {
            Pools::All => state.space.arenas().map(|(id, _)| id).collect(),
            Pools::One(_) => pool.arenas().into(),
        };
        let urgency = if has_waited_for_device { Urgency::LastResort } else { Urgency::Routine };
        let permissions = state.permissions(PoolId::DEFAULT, urgency);
        while let Some(&arena) = arenas.get(done) {
            let permissions = Permissions { wait: permissions.wait && waits < MOST_ROUNDS, ..permissions };
            release_down_to(state, &[arena], 0, permissions).inspect_err(|_| waits += 1)?;
            sweep(state, arena, Sweep::All, permissions)?;
            (done, waits) = (done + 1, 0);
        }
        match pools {
            Pools::All => remove_emptied_pools(state, urgency),
            Pools::One(_) => remove_if_emptied(state, pool, urgency),
        }
        state.streams.release_abandoned(&mut state.fences, state.space.timeline());
        Ok(state.journal.call().released_bytes)
    })
}

/// Gives back free chunks of `arenas` until the heap holds no more than `target`, or they have no more.
pub(super) fn release_down_to(
    state: &mut State,
    arenas: &[ArenaId],
    target: Bytes,
    permissions: Permissions,
) -> Attempt<()> {
    for _ in 0..MOST_ROUNDS * arenas.len() {
        let excess = state.space.reserved().saturating_sub(target);
        if excess == 0 {
            break;
        }
        match state.planner(permissions).route_release(arenas, DEFAULT_STREAM, excess) {
            Route::Room(plan) | Route::Prepare(plan) => state.execute_now(&plan, permissions, 0)?,
            Route::PrepareAll(plans) => {
                for plan in &plans {
                    state.execute_now(plan, permissions, 0)?;
                }
            }
            Route::Extend { .. } => unreachable!("giving back takes no addresses"),
            Route::HostWait(marks) => return Err(Wait::Work(marks).into()),
            Route::Exhausted => break,
        }
    }
    Ok(())
}

/// [`release_down_to`] nothing, for as far as that goes without a wait.
pub(super) fn release_idle_chunks(state: &mut State, pool: PoolId, permissions: Permissions) -> Result<()> {
    match release_down_to(state, &pool.arenas(), 0, Permissions { wait: false, ..permissions }) {
        Ok(()) => Ok(()),
        Err(Stop::Failed(error)) => Err(error),
        Err(Stop::Wait(_)) => unreachable!("the planner was not allowed to wait"),
    }
}

/// Unmaps an arena's finished stale slots, and releases the chunks that then have no address.
pub(super) fn sweep(state: &mut State, arena: ArenaId, which: Sweep, permissions: Permissions) -> Result<()> {
    if let Some(plan) = state.planner(permissions).plan_sweep(arena, DEFAULT_STREAM, which) {
        state.execute_now(&plan, permissions, 0)?;
    }
    if let Some(plan) = state.planner(permissions).plan_release_spare(arena, DEFAULT_STREAM) {
        state.execute_now(&plan, permissions, 0)?;
    }
    Ok(())
}

/// The work that keeps any stale slot of `arenas` mapped.
pub(super) fn stale_waits(state: &State, arenas: &[ArenaId]) -> Marks {
    let mut marks = Marks::default();
    for &arena in arenas {
        marks.extend(state.planner(Permissions::ALL).stale_waits(arena).iter());
    }
    marks
}

/// Makes room for the driver's own needs, such as page tables: unmaps every stale slot, and releases free chunks down
/// to `permissions.ceiling`.
pub(super) fn relieve_driver(state: &mut State, permissions: Permissions) -> Attempt<()> {
    let arenas: Vec<ArenaId> = state.space.arenas().map(|(id, _)| id).collect();
    state.poll(Poll::All)?;
    if permissions.wait && permissions.unmap {
        state.wait_for(stale_waits(state, &arenas))?;
    }
    for &arena in &arenas {
        if let Some(plan) = state.planner(permissions).plan_sweep(arena, DEFAULT_STREAM, Sweep::All) {
            state.execute_now(&plan, permissions, 0)?;
        }
    }
    release_down_to(state, &arenas, permissions.ceiling, permissions)
}

/// Gives back every range of addresses that has no block, if that takes no wait. Its free chunks go too.
pub(super) fn release_unused_addresses(state: &mut State, permissions: Permissions) -> Result<()> {
    state.poll(Poll::All)?;
    let pool_count = state.space.arenas().len() as u32 / 2;
    for pool in (0..pool_count).map(PoolId) {
        release_idle_chunks(state, pool, permissions)?;
        for arena in pool.arenas() {
            sweep(state, arena, Sweep::All, permissions)?;
            state.executor.remove_empty_ranges(arena, &mut state.space)?;
        }
    }
    Ok(())
}

/// Gives some idle memory back at a miss, if the heap has filled the device and no longer needs it all.
///
/// PyTorch would empty its cache here. That leaves room for what the allocator does not manage, such as a kernel that is
/// loaded on first use, or a new cuBLAS handle. A heap that only remapped would starve those.
pub(super) fn leave_room_on_device(state: &mut State, placer: &Placer, requested: Bytes) -> Attempt<()> {
    let permissions = placer.permissions(state);
    if !state.device_is_nearly_full || !permissions.unmap {
        return Ok(());
    }
    let (space, share) = (&state.space, drivers_share(&state.space));
    let stranded = space.totals(true).stranded_bytes + space.totals(false).stranded_bytes;
    let surplus = (space.reserved() - space.resident()).saturating_sub(stranded).saturating_sub(requested);
    if surplus < 2 * share {
        return Ok(());
    }
    if state.executor.free_on_device()?.is_some_and(|free| free < share) {
        // More than the share, so that the next growth does not bring the heap straight back here.
        let target = space.reserved() - (surplus / 2).min(4 * share);
        let arenas: Vec<ArenaId> = space.arenas_with_chunks().map(|(id, _)| id).collect();
        release_down_to(state, &arenas, target, permissions)?;
    }
    state.device_is_nearly_full = false;
    Ok(())
}

/// Ends a slow path: lets go of the chunks and mappings that it left with no purpose. Whatever fails, or has not
/// finished, is left for the next.
pub(super) fn tidy(state: &mut State, placer: &Placer) {
    if state.ensure_alive().is_err() {
        return;
    }
    let permissions = placer.permissions(state);
    for arena in placer.pool.arenas() {
        let swept = sweep(state, arena, Sweep::Surplus, permissions);
        state.tolerate(swept);
    }
    remove_emptied_pools(state, Urgency::Routine);
}

/// Returns its place in the books and its id.
pub(crate) fn new_pool(engine: &Engine) -> Result<(PoolId, u64)> {
    engine.run(|state| {
        let id = state.next_number();
        Ok((state.pools.add(id, &mut state.space), id))
    })
}

/// The pool's last handle is gone. Whatever cannot be given back now is left for a later trim or miss.
pub(crate) fn drop_pool(engine: &Engine, pool: PoolId, id: u64) {
    let _ = engine.edit(|state| events::report(state, EventKind::DropPool, pool, None));
    // PyTorch never waits when a pool is dropped.
    if !engine.config.pytorch_semantics {
        let _ = release_free_chunks(engine, Pools::One(id));
    }
    let _saved_contents = engine.edit(|state| {
        let previous = state.pools.set_state(pool, PoolState::Dropped, &mut state.space);
        note_pool_may_be_empty(state, pool);
        previous
    });
}

/// A pool has been dropped, or one of its blocks freed. Under PyTorch's rules neither may call the driver, so the pool
/// is left for a later trim or miss.
pub(super) fn note_pool_may_be_empty(state: &mut State, pool: PoolId) {
    if state.pools.is_emptied(pool) && !state.restrictions().pytorch_semantics {
        remove_if_emptied(state, pool, Urgency::Routine);
    }
}

/// Gives back what dropped pools have finished with, without waiting.
pub(super) fn remove_emptied_pools(state: &mut State, urgency: Urgency) {
    if state.permissions(PoolId::DEFAULT, urgency).unmap {
        for pool in state.pools.emptied() {
            remove_if_emptied(state, pool, urgency);
        }
    }
}

/// While a dropped pool has blocks, its free chunks wait for a trim, or for another arena to need them.
fn remove_if_emptied(state: &mut State, pool: PoolId, urgency: Urgency) {
    let permissions = state.permissions(PoolId::DEFAULT, urgency);
    if state.pools.is_emptied(pool) && permissions.unmap && state.ensure_alive().is_ok() {
        let removed = remove_pool(state, pool, permissions);
        state.tolerate(removed);
    }
}

fn remove_pool(state: &mut State, pool: PoolId, permissions: Permissions) -> Result<()> {
    state.poll(Poll::Few)?;
    if state.space.arena(pool.large()).is_asleep() {
        sleep::take_off_device(state, pool)?;
    } else {
        release_idle_chunks(state, pool, permissions)?;
    }
    let is_done = |&arena: &ArenaId| {
        state.space.arena(arena).awaiting_bytes() == 0 && state.executor.chunks_on_device(arena) == 0
    };
    if pool.arenas().iter().all(is_done) {
        for arena in pool.arenas() {
            state.executor.release_addresses(arena, &mut state.space)?;
        }
        state.pools.remove(pool);
    }
    Ok(())
}
