//! Sleep and wake. The pool's blocks and addresses stay as they are; only the chunks behind them leave the device.
//!
//! Both take the lock several times, since they wait for the device and copy to or from the host in between. For all
//! that time the pool is in a state of its own, which keeps other calls out, and captures are held off.
//!
//! The books know how much of each chunk is on the device, so either can stop at a driver failure and be taken up again.

use vmheap_planner::{
    ArenaId, Bytes, Marks, Permissions, PoolId, State as SpanState, Sweep, plan_sleep, plan_wake,
};

use super::fences::{DEFAULT_STREAM, Poll};
use super::pools::{Contents, PoolState};
use super::restrictions::Urgency;
use super::wait::{Attempt, Wait};
use super::workspace::Workspace;
use super::{Engine, State, events, explain, raw, trim};
use crate::device::Backend;
use crate::driver::address_range::DeviceBytes;
use crate::error::{Error, Result};
use crate::event::EventKind;

pub(crate) fn sleep(engine: &Engine, pool: PoolId, saves_contents: bool) -> Result<()> {
    if pool == PoolId::DEFAULT {
        return Err(Error::InvalidArgument(
            "the default pool cannot sleep; allocate from a pool of your own".into(),
        ));
    }
    let was_awake = engine.run(|state| {
        take_turn(state, pool, "put a pool to sleep")?;
        if !state.pools.is_awake(pool) {
            // An earlier sleep may have failed part of the way.
            take_off_device(state, pool)?;
            return Ok(false);
        }
        if pool.arenas().iter().any(|&id| state.space.arena(id).has_pins()) {
            return Err(Error::InvalidArgument(
                "a pool cannot sleep while one of its blocks is pinned".into(),
            )
            .into());
        }
        if pool.arenas().iter().any(|&id| state.space.arena(id).has_registrations()) {
            return Err(Error::InvalidArgument(
                "a pool cannot sleep while any of its memory is registered, or imported by another process"
                    .into(),
            )
            .into());
        }
        state.pools.set_state(pool, PoolState::Draining, &mut state.space);
        state.captures.hold_off();
        Ok(true)
    })?;
    if !was_awake {
        return Ok(());
    }

    let contents = drain(engine, pool).and_then(|used| match saves_contents {
        // SAFETY: the pool is saving, so it is frozen and mapped, and nothing may touch its blocks.
        true => unsafe { save(engine, &used) },
        false => Ok(Contents::default()),
    });
    engine.conclude(|state| {
        state.captures.stop_holding_off();
        let contents =
            contents.inspect_err(|_| _ = state.pools.set_state(pool, PoolState::Awake, &mut state.space))?;
        state.pools.set_state(pool, PoolState::Asleep(contents), &mut state.space);
        events::report(state, EventKind::Sleep, pool, None);
        take_off_device(state, pool)
    })
}

/// Waits for another thread's sleep or wake of the same pool to end.
fn take_turn(state: &State, pool: PoolId, purpose: &'static str) -> Attempt<()> {
    if matches!(state.pools.state(pool), PoolState::Draining | PoolState::Saving | PoolState::Waking) {
        return Err(Wait::OtherThread.into());
    }
    if state.is_capturing() { Err(Error::CaptureOpen(purpose).into()) } else { Ok(()) }
}

/// Leaves the pool saving, with no unfinished work, and with no chunk or mapping that it can do without. Returns the
/// bytes that are in use.
fn drain(engine: &Engine, pool: PoolId) -> Result<Vec<DeviceBytes>> {
    // Replays of graphs are work that the heap never sees.
    engine.wait_once(|_| Wait::Device)?;
    engine.wait_once(|state| Wait::Work(uses_by_peers(state, pool)))?;
    engine.run(|state| {
        let permissions = state.permissions(PoolId::DEFAULT, Urgency::LastResort);
        trim::release_idle_chunks(state, pool, permissions)?;
        // During any wait another arena may take more chunks, which leaves more stale slots.
        state.wait_for(trim::stale_waits(state, &pool.arenas()))?;
        let mut used = Vec::new();
        for arena in pool.arenas() {
            trim::sweep(state, arena, Sweep::All, permissions)?;
            for (_, span) in state.space.arena(arena).spans() {
                if matches!(span.state, SpanState::Live { .. } | SpanState::Awaiting { .. }) {
                    used.push(state.executor.bytes_at(arena, span.extent()));
                }
            }
        }
        state.pools.set_state(pool, PoolState::Saving, &mut state.space);
        Ok(used)
    })
}

/// The work that a wait for this device has left, which includes all that other GPUs do with the pool.
fn uses_by_peers(state: &State, pool: PoolId) -> Marks {
    let timeline = state.space.timeline();
    let mut marks = timeline.all_outstanding();
    for refs in state.space.live_blocks(pool).filter_map(|block| state.space.refs(block)) {
        for it in &refs.uses {
            if it.until_freed && !state.fences.is_local(state.fences.stream(it.stream)) {
                marks.add(timeline.now(it.stream));
            }
        }
    }
    marks
}

/// # Safety
/// The bytes stay mapped, and nothing writes them, until this returns.
unsafe fn save(engine: &Engine, used: &[DeviceBytes]) -> Result<Contents> {
    let mut contents = Contents::default();
    if engine.device.backend == Backend::Sim {
        return Ok(contents);
    }
    let queue = engine.driver.new_queue()?;
    for &bytes in used {
        let (size, mut copy) = (bytes.size as usize, Vec::new());
        if copy.try_reserve_exact(size).is_err() {
            return Err(Error::InvalidArgument(format!(
                "the host has no memory to save a block of {size} bytes"
            )));
        }
        copy.resize(size, 0);
        // SAFETY: the caller vouches for the bytes.
        unsafe { engine.driver.read(bytes.address, &mut copy, &queue) }?;
        contents.0.push((bytes, copy));
    }
    Ok(contents)
}

/// # Safety
/// The bytes stay mapped, and nothing else touches them, until this returns.
unsafe fn restore(engine: &Engine, contents: &Contents) -> Result<()> {
    let queue = engine.driver.new_queue()?;
    for (bytes, copy) in &contents.0 {
        // SAFETY: the caller vouches for the bytes.
        unsafe { engine.driver.write(bytes.address, copy, &queue) }?;
    }
    Ok(())
}

/// Tells the books, and the tallies of raw blocks, that a pool's memory is leaving the device or has come back.
fn set_asleep(state: &mut State, pool: PoolId, is_asleep: bool) {
    if state.space.arena(pool.large()).is_asleep() == is_asleep {
        return;
    }
    for arena in pool.arenas() {
        state.space.set_asleep(arena, is_asleep);
    }
    for block in raw::in_pool(state, pool) {
        match is_asleep {
            true => state.raw_blocks.count_out(block.requested),
            false => state.raw_blocks.count_in(block.requested, 0),
        }
    }
}

/// Unmaps and releases whatever a sleeping pool has on the device.
pub(super) fn take_off_device(state: &mut State, pool: PoolId) -> Result<()> {
    set_asleep(state, pool, true);
    for arena in pool.arenas() {
        if let Some(plan) = plan_sleep(&state.space, arena, DEFAULT_STREAM) {
            state.execute_now(&plan, Permissions::ALL, 0)?;
        }
    }
    Ok(())
}

pub(crate) fn wake(engine: &Engine, pool: PoolId) -> Result<()> {
    let contents = engine.run(|state| {
        take_turn(state, pool, "wake a pool")?;
        if state.pools.is_awake(pool) {
            return Ok(None);
        }
        let PoolState::Asleep(contents) = state.pools.set_state(pool, PoolState::Waking, &mut state.space)
        else {
            unreachable!("a pool that has a handle, and is neither awake nor on its way, is asleep")
        };
        state.captures.hold_off();
        Ok(Some(contents))
    })?;
    let Some(contents) = contents else { return Ok(()) };

    // SAFETY: the pool is waking, so it is frozen and nothing may touch its blocks, and it has just been mapped.
    let woken = bring_back(engine, pool).and_then(|()| unsafe { restore(engine, &contents) });
    let mut unused_contents = Some(contents);
    engine.conclude(|state| {
        state.captures.stop_holding_off();
        if woken.is_ok() {
            set_asleep(state, pool, false);
            state.pools.set_state(pool, PoolState::Awake, &mut state.space);
            events::report(state, EventKind::Wake, pool, None);
        } else {
            let contents = unused_contents.take().unwrap_or_default();
            state.pools.set_state(pool, PoolState::Asleep(contents), &mut state.space);
            let taken_off = take_off_device(state, pool);
            state.tolerate(taken_off);
        }
        woken
    })
}

/// Creates and maps the chunks that a waking pool lacks, with other arenas' capacity if need be.
fn bring_back(engine: &Engine, pool: PoolId) -> Result<()> {
    let mut urgency = Urgency::Routine;
    let mut was_refused = false;
    engine.run(|state| {
        state.wait_for_unfenced_work()?;
        state.poll(Poll::All)?;
        loop {
            let wanted: Bytes = pool.arenas().iter().map(|&id| state.space.arena(id).absent_bytes()).sum();
            let needs_others = was_refused || wanted > state.space.headroom();
            if needs_others && urgency == Urgency::Routine && state.restrictions().last_resort_allows_more() {
                urgency = Urgency::LastResort;
                return Err(Wait::Device.into());
            }
            let mut permissions = state.permissions(PoolId::DEFAULT, urgency);
            if needs_others && wanted <= state.planner(permissions).upper_bound(pool) {
                // If the driver has refused, somebody else holds memory, and all that the heap can spare must go.
                let target =
                    if was_refused { 0 } else { state.space.rules().capacity.saturating_sub(wanted) };
                let others: Vec<ArenaId> =
                    state.space.arenas().map(|(id, _)| id).filter(|id| id.pool() != pool).collect();
                trim::release_down_to(state, &others, target, permissions)?;
            }
            if wanted <= state.space.headroom() {
                match put_on_device(state, pool) {
                    Err(Error::Driver(error)) if error.is_out_of_memory() => {}
                    result => return Ok(result?),
                }
                if !std::mem::replace(&mut was_refused, true) {
                    continue;
                }
                permissions.ceiling = state.space.reserved();
            }
            take_off_device(state, pool)?;
            let whole = pool.arenas().iter().map(|&id| state.space.arena(id).absent_bytes()).sum();
            return Err(
                explain::out_of_memory(state, PoolId::DEFAULT, DEFAULT_STREAM, whole, permissions).into()
            );
        }
    })
}

fn put_on_device(state: &mut State, pool: PoolId) -> Result<()> {
    for arena in pool.arenas() {
        if let Some(plan) = plan_wake(&state.space, arena, DEFAULT_STREAM) {
            state.execute_now(&plan, Permissions::ALL, 0)?;
        }
    }
    Ok(())
}

/// Whether it is asleep, or on its way there or back.
pub(crate) fn is_asleep(engine: &Engine, pool: PoolId) -> bool {
    engine.inspect(|state| !state.pools.is_awake(pool)).unwrap_or(false)
}
