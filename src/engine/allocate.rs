//! Allocating a batch, or a block that the hot path could not serve.

use vmheap_planner::{
    ALIGNMENT, BlockFlags, BlockId, Bytes, Permissions, PoolId, Step, StreamId, predictor, round_size,
};

use super::compact::{self, Baseline};
use super::fences::{DEFAULT_STREAM, Poll};
use super::placer::{Copying, Placements, Placer, give_back, total_of};
use super::restrictions::Urgency;
use super::wait::{Attempt, Stop};
use super::workspace::Workspace;
use super::{Engine, Grant, Requester, State, events, explain, graphs, trim};
use crate::compaction::{Budget, Cause};
use crate::error::{Error, Result};
use crate::event::EventKind;

/// Whether the blocks of a call are reported as one batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Call {
    Single,
    Batch,
}

/// Allocates all of `sizes` or none, by any route. `grants` is as long as `sizes`.
pub(crate) fn allocate(
    engine: &Engine,
    requester: Requester,
    sizes: &[u64],
    call: Call,
    grants: &mut [Grant],
) -> Result<()> {
    let mut placer = Placer::new(Budget::default());
    let mut baseline = None;
    engine.run(|state| {
        placer.admit(state, requester)?;
        state.wait_for_moves()?;
        state.switch_to(placer.stream)?;
        if state.policy.wants_to_consolidate(&state.space) {
            consolidate(state, &placer, total_of(sizes))?;
        }
        let mut placements = match placer.place_without_plans(state, sizes) {
            Some(placements) => placements,
            None => place_after_miss(state, &mut placer, &mut baseline, sizes)?,
        };
        // A plan may have failed after its first copies, and another have found room.
        state.wait_for_moves().inspect_err(|_| give_back(state, &mut placements))?;
        let batch = (call == Call::Batch).then(|| state.next_number());
        for (nth, placement) in placements.into_iter().enumerate() {
            if let Some(block) = placement {
                grants[nth] = hand_out(state, requester, placer.stream, block, sizes[nth], batch);
            }
        }
        Ok(())
    })
}

/// The hot path for a batch: all of it, or none.
pub(crate) fn take_batch(
    state: &mut State,
    requester: Requester,
    sizes: &[u64],
    grants: &mut [Grant],
) -> Option<()> {
    let (pool, stream) = state.admit_quickly(requester)?;
    if state.policy.wants_to_consolidate(&state.space) || !predictor::fits(&state.space, pool, stream, sizes)
    {
        return None;
    }
    for (grant, &size) in grants.iter_mut().zip(sizes) {
        if size > 0 {
            let (block, address) = state
                .take_admitted(pool, stream, requester.flags, size)
                .expect("the simulation of best fit is exact");
            *grant = Grant::new(block, address);
        }
    }
    Some(())
}

/// Makes the free runs one span again, before `wanted` bytes are allocated. The request does not depend on it, so
/// only a lost context is an error.
fn consolidate(state: &mut State, placer: &Placer, wanted: Bytes) -> Result<()> {
    let permissions = Permissions { wait: false, ..state.permissions(PoolId::DEFAULT, Urgency::Routine) };
    let mut plan = None;
    if placer.pool == PoolId::DEFAULT && permissions.remap && state.space.rules().remap {
        let make_plan = |state: &State| state.planner(permissions).plan_consolidation(placer.stream, wanted);
        // Polling records an event, which a lone stream that only returns to remembered mappings can do without.
        let is_shared = state.space.is_shared();
        if is_shared {
            state.poll(Poll::Few)?;
        }
        plan = make_plan(state);
        let maps = plan.iter().flat_map(|plan| &plan.steps).any(|step| matches!(step, Step::Map { .. }));
        if maps && !is_shared && state.poll(Poll::Few)? {
            plan = make_plan(state);
        }
    }
    if let Some(plan) = &plan {
        let executed = state.execute_now(plan, permissions, 0);
        state.tolerate(executed);
    }
    state.policy.note_consolidation(&state.space, plan.as_ref());
    state.ensure_alive()
}

/// `baseline` is the heap as the call first found it.
fn place_after_miss(
    state: &mut State,
    placer: &mut Placer,
    baseline: &mut Option<Baseline>,
    sizes: &[u64],
) -> Attempt<Placements> {
    if let Some(placements) = compact::take_prepared_batch(state, placer, sizes)? {
        return Ok(placements);
    }
    state.wait_for_unfenced_work()?;
    let baseline = *baseline.get_or_insert_with(|| Baseline::new(&state.space, placer));
    trim::leave_room_on_device(state, placer, total_of(sizes))?;
    let placed = placer.place(state, sizes);
    state.device_is_nearly_full |= placer.found_device_nearly_full();
    let placed = match placed {
        Err(wait @ Stop::Wait(_)) => return Err(wait),
        placed => placed,
    };
    trim::tidy(state, placer);
    let spent = state.journal.call().cost;
    state.streams.note_miss(&mut state.space);
    if spent.mapped > 0 || spent.stream_waits > 0 || spent.host_waits > 0 {
        state.streams.note_costly_miss();
    }
    if spent.settled_bytes > spent.created_bytes || spent.moved_blocks > 0 {
        baseline.report(state, Cause::Allocation, total_of(sizes), matches!(placed, Ok(Some(_))));
    }
    placed?.ok_or_else(|| out_of_memory(state, placer, sizes).into())
}

fn out_of_memory(state: &mut State, placer: &Placer, sizes: &[u64]) -> Error {
    explain::out_of_memory(state, placer.pool, placer.stream, total_of(sizes), placer.permissions(state))
}

/// Counts a placed block as the caller's, and reports it.
pub(super) fn hand_out(
    state: &mut State,
    requester: Requester,
    stream: StreamId,
    block: BlockId,
    requested: u64,
    batch: Option<u64>,
) -> Grant {
    state.count_reusable();
    state.count_allocation(requested);
    let movable = requester.flags.contains(BlockFlags::MOVABLE);
    events::report_block(
        state,
        |block| EventKind::Allocate { block, requested, movable, batch },
        block,
        stream,
    );
    graphs::note_allocation(state, requester.stream, block);
    Grant::new(block, state.address_of(block))
}

/// Reserves the default pool's addresses, and maps what the configuration asks for at the start.
pub(super) fn pre_allocate(engine: &Engine) -> Result<()> {
    let (pool, size) = (PoolId::DEFAULT, round_size(engine.config.pre_alloc));
    let mut placer = Placer::new(Budget::default());
    engine.run(|state| {
        // Where addresses are scarce, the large arena has first pick: it can serve small requests too.
        for arena in [pool.large(), pool.small()] {
            let permissions = Permissions { unmap: false, extend: false, ..Permissions::ALL };
            if state.space.arena(arena).slot_count() == 0
                && !state.extend(arena, 1, permissions)?
                && !arena.is_small()
            {
                return Err(
                    explain::out_of_memory(state, pool, DEFAULT_STREAM, ALIGNMENT, permissions).into()
                );
            }
        }
        if size == 0 || placer.make_room(state, pool.large(), size, Copying::No, 1)?.is_some() {
            return Ok(());
        }
        Err(explain::out_of_memory(state, pool, DEFAULT_STREAM, size, placer.permissions(state)).into())
    })
}

#[cfg(test)]
mod tests {
    use crate::{Config, Heap, On};

    const SIZE: u64 = 1 << 20;

    /// Whether the hot path serves both a request and its free.
    fn is_hot(heap: &Heap, on: On) -> bool {
        let pair = heap.engine.try_take(|state| {
            let (block, _) = state.take(on.requester, SIZE)?;
            state.try_free(block).or_else(|| {
                state.free(block);
                None
            })
        });
        on.stream().model_work();
        pair.is_some()
    }

    #[test]
    fn streams_and_pools_that_take_turns_stay_on_the_hot_path() {
        let heap = Heap::sim(Config { slack_ratio: 100.0, ..Config::default() }).unwrap();
        let (streams, pool) = ([(); 3].map(|()| heap.new_stream().unwrap()), heap.new_pool().unwrap());
        let callers: Vec<On> = streams.iter().flat_map(|stream| [heap.on(stream), pool.on(stream)]).collect();
        let _kept: Vec<_> = callers.iter().map(|on| on.alloc(SIZE).unwrap()).collect();
        // For a while after a miss, a switch fences the stream that it leaves.
        for on in callers.iter().cycle().take(1000) {
            drop(on.alloc(SIZE).unwrap());
            on.stream().model_work();
        }
        assert!(callers.iter().cycle().take(100).all(|&on| is_hot(&heap, on)));
    }

    #[test]
    fn so_does_a_switch_soon_after_a_miss_if_there_is_nothing_to_fence() {
        let heap = Heap::sim(Config::default()).unwrap();
        let [first, second] = [(); 2].map(|()| heap.new_stream().unwrap());
        // In a pool, so that it leaves the first stream's free span alone.
        let pool = heap.new_pool().unwrap();
        let _kept = [heap.on(&first), pool.on(&second)].map(|on| on.alloc(512).unwrap());
        assert!(heap.engine.try_take(|state| state.take(heap.on(&first).requester, 512)).is_some());
    }
}
