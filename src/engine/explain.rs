//! Running out of memory: saying why, where the memory is, and what would help.
//!
//! Every such error is made here, so each is counted, logged and reported to listeners exactly once.

use vmheap_planner::{ALIGNMENT, Bytes, Permissions, PoolId, Request, StreamId};

use super::restrictions::Urgency;
use super::workspace::Workspace;
use super::{State, events};
use crate::error::{DriverError, Error};
use crate::oom::{Diagnosis, Limit, Obstacle, OutOfMemory, Remedy};

/// For a call that the driver failed for lack of memory, where nothing could be tried instead.
pub(super) fn driver_out_of_memory(state: &mut State, cause: &DriverError) -> Error {
    let (pool, stream) = (PoolId::DEFAULT, state.last_allocating_stream());
    let mut failure = explain(state, pool, stream, ALIGNMENT, state.permissions(pool, Urgency::Routine));
    (failure.diagnosis, failure.remedies) = match cause.call() {
        "cuMemAddressReserve" => (Diagnosis::TooFewAddresses, vec![Remedy::MoreAddresses]),
        _ => (Diagnosis::DriverRefused, vec![Remedy::FreeTheDevice]),
    };
    report(state, pool, stream, failure)
}

/// For `requested` bytes that no plan within `permissions` could find.
pub(super) fn out_of_memory(
    state: &mut State,
    pool: PoolId,
    stream: StreamId,
    requested: Bytes,
    permissions: Permissions,
) -> Error {
    let failure = explain(state, pool, stream, requested, permissions);
    report(state, pool, stream, failure)
}

fn report(state: &mut State, pool: PoolId, stream: StreamId, failure: OutOfMemory) -> Error {
    let subject = events::subject(state, pool, Some(stream));
    state.journal.report_failure(&failure, subject);
    Error::OutOfMemory(Box::new(failure))
}

/// The most that the driver would let the heap reserve. A request that exceeds the capacity is refused without asking
/// the driver, but how far it falls short depends on the answer.
fn device_ceiling(state: &State, permissions: Permissions) -> Bytes {
    if permissions.ceiling < Bytes::MAX || state.is_capturing() {
        return permissions.ceiling;
    }
    match state.executor.free_on_device() {
        Ok(Some(free)) => state.space.reserved().saturating_add(free),
        Ok(None) | Err(_) => Bytes::MAX,
    }
}

fn limit(state: &State) -> Limit {
    let (capacity, device_size) = (state.space.rules().capacity, state.executor.device_size());
    if capacity < state.executor.full_capacity() {
        Limit::MemoryFraction(capacity as f64 / device_size as f64)
    } else if capacity < device_size {
        Limit::Configured
    } else {
        Limit::Device
    }
}

fn explain(
    state: &State,
    pool: PoolId,
    stream: StreamId,
    requested: Bytes,
    permissions: Permissions,
) -> OutOfMemory {
    let ceiling = device_ceiling(state, permissions);
    let (space, planner) = (&state.space, state.planner(Permissions { ceiling, ..permissions }));
    let (rules, shortage) = (space.rules(), planner.shortage(pool, stream));
    let was_refused = permissions.ceiling < rules.capacity;
    // A limit may have been lowered below what the heap holds, which it can still use.
    let obtainable = rules.capacity.min(ceiling).max(space.reserved());
    let unused = obtainable - space.reserved() + shortage.free - shortage.private;
    let is_fragmented = requested <= unused;
    let is_frozen = space.arena(pool.large()).is_frozen();
    let shortfall =
        planner.shortfall(Request { arena: space.arena_for(pool, requested), stream, size: requested });
    let lacks_addresses = shortfall.is_none() && is_fragmented;
    let lacking = shortfall.unwrap_or(requested.saturating_sub(unused));

    let needed = shortage.live.saturating_add(requested);
    let may_join = rules.remap && permissions.remap && !is_frozen;
    let diagnosis = if lacks_addresses {
        Diagnosis::TooFewAddresses
    } else if needed > obtainable {
        Diagnosis::TooLittleMemory { short: needed - obtainable }
    } else if !is_fragmented {
        Diagnosis::HeldBack { short: requested - unused }
    } else if was_refused && may_join && requested <= shortage.free - shortage.private - shortage.stranded {
        Diagnosis::DriverRefused
    } else {
        Diagnosis::Fragmentation { unused }
    };

    let mut remedies = Vec::new();
    if lacks_addresses {
        remedies.push(Remedy::MoreAddresses);
    }
    if was_refused {
        remedies.push(Remedy::FreeTheDevice);
    }
    if state.is_capturing() && requested <= unused + shortage.awaiting {
        remedies.push(Remedy::EndTheCapture);
    }
    if is_fragmented && !rules.remap {
        remedies.push(Remedy::EnableRemapping);
    }
    if is_fragmented && !lacks_addresses && shortage.stranded > 0 && rules.remap {
        if shortage.fixed > 0 || !planner.may_copy_in(pool.large()) {
            remedies.push(Remedy::MovableBlocks);
        }
        if rules.large_chunk > rules.small_chunk {
            remedies.push(Remedy::SmallerChunks);
        }
    }
    let graphs_keep_enough = lacking <= shortage.private + shortage.awaiting || (is_fragmented && is_frozen);
    if state.captures.has_live_graphs() && graphs_keep_enough {
        remedies.push(Remedy::DropGraphs);
    }
    let kept_by_fraction = state.executor.full_capacity().min(ceiling).saturating_sub(rules.capacity);
    if !lacks_addresses && lacking.max(ALIGNMENT) <= kept_by_fraction {
        remedies.push(Remedy::RaiseMemoryFraction);
    }
    if !lacks_addresses {
        remedies.push(Remedy::MoreCapacity { bytes: lacking.max(ALIGNMENT) });
    }

    let obstacles = shortage.obstacles.iter().map(|it| Obstacle {
        address: state.address_of(it.block),
        size: space.block(it.block).size,
        strands: it.strands,
    });
    OutOfMemory {
        diagnosis,
        requested,
        capacity: rules.capacity,
        limit: limit(state),
        held_by_others: rules.capacity.saturating_sub(obtainable),
        reserved: space.reserved(),
        live: shortage.live,
        awaiting: shortage.awaiting,
        free: shortage.free,
        largest_free: shortage.largest_free,
        stranded: shortage.stranded,
        private: shortage.private,
        obstacles: obstacles.collect(),
        remedies,
    }
}
