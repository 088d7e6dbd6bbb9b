//! Saving a pool's set of live blocks, and allocating them again at the same addresses.

use foldhash::HashSet;
use smallvec::smallvec;
use vmheap_planner::{
    ArenaId, BlockFlags, BlockId, Extent, Permissions, PoolId, State as SpanState, Step, StreamId, plan_claim,
};

use super::placer::{Placements, give_back};
use super::pools::SavedId;
use super::restrictions::Urgency;
use super::wait::Attempt;
use super::{Engine, Grant, Requester, State, allocate};
use crate::error::{Error, Result};
use crate::stream::Stream;

#[derive(Clone, Debug)]
pub(crate) struct SavedBlock {
    pub(crate) address: u64,
    pub(crate) requested: u64,
    id: SavedId,
    arena: ArenaId,
    extent: Extent,
    stream: Stream,
    flags: BlockFlags,
}

impl SavedBlock {
    fn requester(&self) -> Requester<'_> {
        Requester { stream: &self.stream, pool: Some(self.arena.pool()), flags: self.flags }
    }
}

/// Freezes the pool until [`drop_checkpoint`], so that the addresses keep their memory.
pub(crate) fn checkpoint(engine: &Engine, pool: PoolId) -> Result<Vec<SavedBlock>> {
    engine.run(|state| {
        state.pools.add_checkpoint(pool, &mut state.space);
        let live: Vec<BlockId> = state.space.live_blocks(pool).collect();
        Ok(live.into_iter().map(|block| save(state, block)).collect())
    })
}

fn save(state: &mut State, block: BlockId) -> SavedBlock {
    let span = state.space.block(block);
    let SpanState::Live { born, flags, padding, .. } = span.state else { unreachable!("the block is live") };
    SavedBlock {
        address: state.address_of(block),
        requested: span.size - u64::from(padding),
        arena: block.arena,
        extent: span.extent(),
        stream: state.fences.stream(born.stream).clone(),
        flags: flags - BlockFlags::MOVABLE,
        id: state.pools.save(block),
    }
}

pub(crate) fn drop_checkpoint(engine: &Engine, pool: PoolId) {
    let _ = engine.edit(|state| state.pools.remove_checkpoint(pool, &mut state.space));
}

/// All or nothing. The saved blocks that are still live get an empty grant.
pub(crate) fn restore(engine: &Engine, pool: PoolId, saved: &[SavedBlock]) -> Result<Vec<Grant>> {
    engine.run(|state| {
        state.wait_for_unfenced_work()?;
        let live: HashSet<SavedId> = state.pools.live_saved(pool).collect();
        let mut placements: Placements = smallvec![None; saved.len()];
        let mut streams = Vec::new();
        for (nth, block) in saved.iter().enumerate() {
            let placed = state.admit(block.requester()).map_err(Into::into).and_then(|(_, stream)| {
                streams.push(stream);
                if live.contains(&block.id) { Ok(None) } else { place_again(state, block, stream).map(Some) }
            });
            placements[nth] = placed.inspect_err(|_| give_back(state, &mut placements))?;
        }

        let mut grants = vec![Grant::EMPTY; saved.len()];
        for (nth, block) in saved.iter().enumerate() {
            if let Some(placed) = placements[nth] {
                grants[nth] =
                    allocate::hand_out(state, block.requester(), streams[nth], placed, block.requested, None);
                state.pools.note_restored(placed, block.id);
            }
        }
        Ok(grants)
    })
}

fn place_again(state: &mut State, block: &SavedBlock, stream: StreamId) -> Attempt<BlockId> {
    let SavedBlock { address, requested, arena, extent, flags, .. } = *block;
    let Some(plan) = plan_claim(&mut state.space, arena, stream, extent) else {
        let size = extent.size();
        return Err(Error::InvalidArgument(format!(
            "cannot restore the {size} bytes at {address:#x}: a newer block is there, or a graph keeps the old one"
        ))
        .into());
    };
    if state.is_capturing() && plan.steps.iter().any(|step| matches!(step, Step::Wait(_))) {
        return Err(Error::CaptureOpen("restore a block that another stream still uses").into());
    }
    // The caller has named these very bytes, so they change stream even where others would not.
    let permissions = Permissions { share: true, ..state.permissions(arena.pool(), Urgency::LastResort) };
    state.execute(&plan, permissions, extent.size())?;
    Ok(state.space.take_at(arena, stream, extent.start, requested, flags))
}
