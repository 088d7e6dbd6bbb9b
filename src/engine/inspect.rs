//! Reading a heap's figures and layout, and recounting its books.

use vmheap_planner::{
    ArenaId, Backing, BlockFlags, BlockId, BrokenInvariant, Bytes, PoolId, Rules, State as SpanState,
};

use super::State;
use crate::breakdown::Breakdown;
use crate::error::{Error, Result};
use crate::snapshot::{self, ArenaSnapshot, Snapshot, Span};
use crate::stats::{Metric, Metrics, Work};

pub(crate) fn rules(state: &State) -> Rules {
    *state.space.rules()
}

pub(crate) fn work(state: &State) -> Work {
    state.journal.work(&state.space.rules().prices)
}

pub(crate) fn metrics(state: &State) -> Metrics {
    state.journal.metrics(&state.space)
}

/// The physical bytes that one pool holds.
pub(crate) fn reserved_by(state: &State, pool: PoolId) -> Bytes {
    pool.arenas().iter().map(|&id| state.space.arena(id)).map(|arena| arena.reserved_bytes()).sum()
}

pub(crate) fn breakdown(state: &mut State) -> Breakdown {
    state.raw_blocks.read(&state.space, state.journal.reserved())
}

pub(crate) fn reset_peak(state: &mut State, metric: Metric) {
    state.journal.counters().reset_peak(metric);
}

pub(crate) fn reset_peaks(state: &mut State) {
    for metric in [Metric::Requested, Metric::Allocated, Metric::Active, Metric::Reserved] {
        reset_peak(state, metric);
    }
    state.journal.reset_longest_stall();
    take_breakdown(state);
}

pub(crate) fn take_breakdown(state: &mut State) -> Breakdown {
    let taken = breakdown(state);
    state.journal.reset_reserved_peaks();
    state.raw_blocks.reset_peaks();
    taken
}

pub(crate) fn snapshot(state: &State, device: u32) -> Snapshot {
    let mut arenas = Vec::new();
    for (id, _) in state.space.arenas() {
        add_snapshots_of(state, id, &mut arenas);
    }
    Snapshot {
        device,
        next_event: state.journal.next_sequence(),
        stats: state.journal.counters().stats(),
        arenas,
    }
}

/// Adds one snapshot for each range of an arena.
fn add_snapshots_of(state: &State, id: ArenaId, snapshots: &mut Vec<ArenaSnapshot>) {
    let arena = state.space.arena(id);
    let mut ranges = arena.ranges().iter().peekable();
    let mut stale =
        arena.mappings().filter(|(_, backing)| matches!(backing, Backing::Stale { .. })).peekable();
    let mut spans = Vec::new();
    for (span_id, span) in arena.spans() {
        let (span_state, mark) = match span.state {
            SpanState::Unreserved => continue,
            SpanState::Gap => (snapshot::SpanState::Unmapped, None),
            SpanState::Free(mark) => (snapshot::SpanState::Free, Some(mark)),
            SpanState::Awaiting { freed, .. } => (snapshot::SpanState::Awaiting, Some(freed)),
            SpanState::Live { born, flags, padding, .. } => {
                let live = snapshot::SpanState::Live {
                    block: BlockId { arena: id, span: span_id }.number(),
                    requested: span.size - u64::from(padding),
                    movable: flags.contains(BlockFlags::MOVABLE),
                };
                (live, Some(born))
            }
        };
        spans.push(Span {
            address: state.executor.address_of(id, span.offset),
            size: span.size,
            state: span_state,
            stream: mark.map(|mark| state.fences.stream(mark.stream).id()),
        });
        let Some(range) = ranges.next_if(|it| it.end.start(arena.chunk_size()) == span.extent().end) else {
            continue;
        };
        snapshots.push(ArenaSnapshot {
            pool: state.pools.id(id.pool()),
            small: id.is_small(),
            asleep: arena.is_asleep(),
            address: spans[0].address,
            chunk_size: arena.chunk_size(),
            stale_mappings: std::iter::from_fn(|| stale.next_if(|(slot, _)| range.contains(*slot))).count()
                as u64,
            spans: std::mem::take(&mut spans),
        });
    }
}

pub(crate) fn validate(state: &State) -> Result<()> {
    state.ensure_alive()?;
    let recounted = state.space.validate().and_then(|()| validate_counters(state));
    recounted.map_err(|BrokenInvariant(invariant)| Error::Corrupt(invariant))
}

fn validate_counters(state: &State) -> Result<(), BrokenInvariant> {
    let ensure = BrokenInvariant::unless;
    let (mut live, mut awaiting) = (0, 0);
    for (id, arena) in state.space.arenas() {
        let on_device = state.executor.chunks_on_device(id) * arena.chunk_size();
        ensure(on_device == arena.reserved_bytes(), "the driver has the chunks that the books name")?;
        ensure(
            !(arena.is_asleep() && state.pools.is_awake(id.pool())),
            "a pool that is awake has all its chunks",
        )?;
        live += arena.live_bytes();
        awaiting += arena.awaiting_bytes();
    }
    let stats = state.journal.counters().stats();
    ensure(stats.reserved.current == state.space.reserved(), "reserved bytes are those on the device")?;
    ensure(stats.allocated.current == live, "allocated bytes are those in blocks")?;
    ensure(stats.active.current == live + awaiting, "active bytes are allocated or awaiting")?;
    ensure(stats.requested.current <= live, "rounding only adds")
}
