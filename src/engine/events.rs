//! Making events. The books know pools, streams and blocks by their places, and listeners by ids and addresses.

use vmheap_planner::{BlockFlags, BlockId, Freed, PoolId, State as SpanState, StreamId};

use super::State;
use super::journal::Subject;
use crate::event::EventKind;

pub(super) fn subject(state: &State, pool: PoolId, stream: Option<StreamId>) -> Subject {
    Subject {
        pool: state.pools.id(pool),
        stream: stream.map(|id| state.fences.stream(id).id()),
        ..Subject::default()
    }
}

/// An event that has no address.
pub(super) fn report(state: &mut State, kind: EventKind, pool: PoolId, stream: Option<StreamId>) {
    state.journal.emit(kind, subject(state, pool, stream));
}

/// An event about a block that is live or awaiting. `kind` is given the block's number.
pub(super) fn report_block(
    state: &mut State,
    kind: impl FnOnce(u64) -> EventKind,
    block: BlockId,
    stream: StreamId,
) {
    if !state.journal.has_listeners() {
        return;
    }
    let span = state.space.block(block);
    let (SpanState::Live { flags, .. } | SpanState::Awaiting { flags, .. }) = span.state else {
        unreachable!("a block that is in use is live or awaiting")
    };
    let subject = Subject {
        address: state.address_of(block),
        size: span.size as i64,
        external: flags.contains(BlockFlags::EXTERNAL),
        ..subject(state, block.arena.pool(), Some(stream))
    };
    state.journal.emit(kind(block.number()), subject);
}

/// An event about a block that may be gone from the books.
pub(super) fn report_freed(state: &mut State, kind: EventKind, freed: Freed) {
    if !state.journal.has_listeners() {
        return;
    }
    let subject = Subject {
        address: state.executor.address_of(freed.arena, freed.extent.start),
        size: -(freed.extent.size() as i64),
        external: freed.flags.contains(BlockFlags::EXTERNAL),
        ..subject(state, freed.arena.pool(), Some(freed.stream))
    };
    state.journal.emit(kind, subject);
}
