//! Finding, describing and freeing the blocks that foreign code knows by their addresses.

use vmheap_planner::{BlockId, Bytes, PoolId, State as SpanState};

use super::State;
use crate::driver::Address;
use crate::error::{Error, Result};
use crate::raw::RawBlock;

/// Makes a live block raw.
#[inline(always)]
pub(crate) fn add(state: &mut State, block: BlockId, address: Address, requested: Bytes) {
    state.raw_blocks.insert(address, block);
    if !state.space.arena(block.arena).is_asleep() {
        state.raw_blocks.count_in(requested, state.journal.counters().awaiting());
    }
}

pub(crate) fn find(state: &State, address: Address) -> Result<BlockId> {
    state.raw_blocks.get(address).ok_or(Error::UnknownAddress(address))
}

pub(crate) fn describe(state: &State, block: BlockId) -> RawBlock {
    let span = state.space.block(block);
    let SpanState::Live { born, padding, .. } = span.state else { unreachable!("a raw block is live") };
    RawBlock {
        address: state.address_of(block),
        size: span.size,
        requested: span.size - u64::from(padding),
        stream: state.fences.stream(born.stream).id(),
        pool: state.pools.id(block.arena.pool()),
    }
}

/// Returns whether a raw block started there.
#[inline(always)]
pub(crate) fn free(state: &mut State, address: Address) -> bool {
    let Some(block) = state.raw_blocks.remove(address) else { return false };
    let is_counted = !state.space.arena(block.arena).is_asleep();
    let requested = state.free(block);
    if is_counted {
        state.raw_blocks.count_out(requested);
    }
    true
}

pub(crate) fn free_all(state: &mut State) {
    for address in state.raw_blocks.addresses() {
        free(state, address);
    }
}

/// The raw blocks of a pool: the small arena's and then the large one's, each by address.
pub(crate) fn in_pool(state: &State, pool: PoolId) -> Vec<RawBlock> {
    let is_raw = |block: &BlockId| state.raw_blocks.get(state.address_of(*block)) == Some(*block);
    state.space.live_blocks(pool).filter(is_raw).map(|block| describe(state, block)).collect()
}
