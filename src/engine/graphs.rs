//! Beginning and ending captures, dropping graphs, and deciding which blocks a graph keeps.
//!
//! A graph keeps a block from outside its pool when a captured stream may have used it. Under PyTorch's rules it keeps
//! only what it is told to: there [`Restrictions`](super::restrictions::Restrictions) protect all freed memory at once.

use smallvec::SmallVec;
use vmheap_planner::{BlockFlags, BlockId, PoolId};

use super::captures::{Capture, GraphId};
use super::fences::Poll;
use super::streams::Role;
use super::trim::{self, Pools};
use super::wait::Wait;
use super::{Engine, Requester, State, events};
use crate::error::{Error, Result};
use crate::event::EventKind;
use crate::stream::Stream;

/// Before a capture, free memory is given back if it is more than the room that is left, divided by this.
const ROOM_PER_FREE_BYTE: u64 = 20;

pub(crate) fn begin_capture(engine: &Engine, pool: PoolId, stream: &Stream) -> Result<GraphId> {
    if engine.config.pytorch_semantics && engine.run(|state| Ok(should_trim_first(state, stream)?))? {
        trim::trim(engine, Pools::All)?;
    }
    engine.run(|state| {
        if state.captures.are_held_off() {
            return Err(Wait::OtherThread.into());
        }
        let (_, id) = state.admit(Requester { stream, pool: Some(pool), flags: BlockFlags::empty() })?;
        if state.captures.known_capture_of(stream).is_some() {
            return Err(Error::InvalidArgument("the stream is already in a capture".into()).into());
        }
        // No block moves during a capture, and its allocations could not wait for an earlier move.
        state.wait_for_moves()?;
        state.fences.fence_before_capture(&mut state.space, &mut state.journal)?;
        let graph = state.next_number();
        state.captures.begin(graph, pool, stream);
        state.pools.add_graph(pool, &mut state.space);
        events::report(state, EventKind::BeginCapture { graph }, pool, Some(id));
        Ok(graph)
    })
}

/// A capture can only grow, so it cannot have the memory that other pools keep free. PyTorch's cannot either, but its
/// allocator may have emptied its cache earlier, for a request that the heap served by remapping. A trim makes up for
/// that. It is safe only while no graph lives, since a graph may be using freed memory.
fn should_trim_first(state: &State, stream: &Stream) -> Result<bool> {
    if state.captures.has_live_graphs() || state.is_capturing() || stream.capture_id()?.is_some() {
        return Ok(false);
    }
    let room = state.space.headroom().min(state.executor.free_on_device()?.unwrap_or(u64::MAX));
    Ok(state.space.reserved().saturating_sub(state.space.resident()) > room / ROOM_PER_FREE_BYTE)
}

/// Notes that `stream` is part of an open capture.
pub(crate) fn join(state: &mut State, graph: GraphId, stream: &Stream) -> Result<()> {
    let id = state.register(stream, Role::Owner)?;
    if let Some(pool) = state.captures.join(graph, stream) {
        events::report(state, EventKind::JoinCapture { graph }, pool, Some(id));
    }
    Ok(())
}

/// The graph and the pool of the capture that `stream` is in. The answer is remembered, since the driver forgets it
/// when the capture ends.
pub(super) fn learn_capture(state: &mut State, stream: &Stream) -> Result<Option<(GraphId, PoolId)>> {
    let Some(capture) = state.captures.capture_of(stream)? else { return Ok(None) };
    let (graph, pool) = (capture.graph(), capture.pool());
    join(state, graph, stream)?;
    Ok(Some((graph, pool)))
}

/// Whether `stream` is in a capture that has been announced.
#[cfg(feature = "cuda")]
pub(crate) fn is_announced(state: &State, stream: &Stream) -> Result<bool> {
    Ok(state.captures.capture_of(stream)?.is_some())
}

pub(crate) fn end_capture(engine: &Engine, graph: GraphId) {
    let _ = engine.conclude(|state| {
        let pool = state.captures.end(graph);
        events::report(state, EventKind::EndCapture { graph }, pool, None);
        Ok(())
    });
    // PyTorch may end a capture before the driver does, so under its rules the next miss catches up.
    if !engine.config.pytorch_semantics {
        let _ = engine.run(|state| {
            state.wait_for_unfenced_work()?;
            Ok(state.poll(Poll::All)?)
        });
        engine.importer.finish_closing(engine);
    }
}

pub(crate) fn drop_graph(engine: &Engine, graph: GraphId) {
    let _ = engine.conclude(|state| {
        let pool = state.captures.drop_graph(graph);
        events::report(state, EventKind::DropGraph { graph }, pool, None);
        Ok(())
    });
    if !engine.config.pytorch_semantics {
        let _ = engine.run(|state| state.wait_for_unfenced_work());
    }
}

/// Has the graph keep a block for its life.
pub(crate) fn keep(state: &mut State, graph: GraphId, block: BlockId) {
    if state.captures.keep(graph, block, &mut state.space)
        && let Some(born) = state.space.born(block)
    {
        events::report_block(state, |block| EventKind::Keep { block, graph }, block, born.stream);
    }
}

fn keeps_blocks_unasked(state: &State) -> bool {
    !state.captures.open().is_empty() && !state.restrictions().pytorch_semantics
}

/// Has the graph that `stream` is captured into keep the block, unless `is_safe` says that it need not. If the driver
/// cannot say which graph that is, or may not be asked because the stream's handle may be gone, they all keep it.
fn keep_unless(state: &mut State, stream: &Stream, block: BlockId, is_safe: impl Fn(&Capture) -> bool) {
    if !keeps_blocks_unasked(state) {
        return;
    }
    let mut found = None;
    if !stream.is_transient() {
        let learnt = learn_capture(state, stream);
        found = state.tolerate(learnt);
    }
    let mut keepers: SmallVec<[GraphId; 2]> = SmallVec::new();
    for capture in state.captures.open() {
        let may_use_block = match found {
            Some(found) => found.is_some_and(|(graph, _)| graph == capture.graph()),
            None => true,
        };
        if may_use_block && !is_safe(capture) {
            keepers.push(capture.graph());
        }
    }
    for graph in keepers {
        keep(state, graph, block);
    }
}

/// The stream has been admitted, so its capture is known and the driver is not asked.
pub(super) fn note_allocation(state: &mut State, stream: &Stream, block: BlockId) {
    if keeps_blocks_unasked(state)
        && let Some(capture) = state.captures.note_allocation(stream, block)
        && !capture.is_in_own_pool(block)
    {
        let graph = capture.graph();
        keep(state, graph, block);
    }
}

pub(super) fn note_use(state: &mut State, stream: &Stream, block: BlockId) {
    keep_unless(state, stream, block, |capture| capture.is_in_own_pool(block));
}

/// A pinned block from before the capture is a persistent buffer, whichever pool it is in.
pub(super) fn note_pin(state: &mut State, stream: &Stream, block: BlockId) {
    keep_unless(state, stream, block, |capture| {
        capture.is_in_own_pool(block) && capture.has_allocated(block)
    });
}

/// A block's own stream declares no uses, so if that is being captured the graph may use the block. So may a stream
/// that was recorded on it before the capture.
pub(super) fn note_free(state: &mut State, block: BlockId) {
    if !keeps_blocks_unasked(state) {
        return;
    }
    let owner = state.space.born(block).expect("the block is live").stream;
    let uses = state.space.refs(block).into_iter().flat_map(|refs| &refs.uses);
    let recorded = uses.filter(|it| it.until_freed).map(|it| it.stream);
    let users: SmallVec<[Stream; 2]> =
        recorded.chain([owner]).map(|id| state.fences.stream(id).clone()).collect();
    for stream in &users {
        note_use(state, stream, block);
    }
    state.captures.note_free(block);
}
