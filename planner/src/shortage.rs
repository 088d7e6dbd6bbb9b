//! Why a request failed: where the memory is, and what holds it there.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::arena::State;
use crate::route::Request;
use crate::space::{BlockId, Space};
use crate::timeline::StreamId;
use crate::units::{ArenaId, Bytes, Offset, PoolId, SpanId};
use crate::window::{Depth, Supply, Survey};

/// How many obstacles are named.
const NAMED: usize = 8;

/// A block that keeps free bytes from being remapped, by sharing a chunk with them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Obstacle {
    /// Which block.
    pub block: BlockId,
    /// The free bytes beside it, in its chunks. A hole between two blocks counts for the smaller.
    pub strands: Bytes,
}

/// Where the memory of the arenas that are awake is.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Shortage {
    /// In blocks.
    pub live: Bytes,
    /// In freed blocks that await streams or graphs, and in chunks that await their unmapping.
    pub awaiting: Bytes,
    /// In free spans.
    pub free: Bytes,
    /// The part of `free` that is in other pools, whose graphs need it.
    pub private: Bytes,
    /// The part of `free` that is in partly used chunks.
    pub stranded: Bytes,
    /// The asking stream's largest free span.
    pub largest_free: Bytes,
    /// The part of `live` that is in large arenas and cannot move.
    pub fixed: Bytes,
    /// The blocks that strand the most, worst first.
    pub obstacles: Vec<Obstacle>,
}

impl Space {
    /// How much more the heap would have to be allowed to reserve for `request` to succeed. `None` if no
    /// amount would do, since the pool has no window of addresses that large.
    pub fn shortfall(&self, request: Request) -> Option<Bytes> {
        let Request { stream, size, ceiling, .. } = request;
        let in_arena = |id: ArenaId| {
            let (arena, supply) = (self.arena(id), self.utmost_supply(id, ceiling));
            let survey = Survey::new(self, arena, stream, self.utmost_reach(), Depth::Full);
            let mut chunks =
                survey.choose(size, Supply { growth: u32::MAX, allowed: 0, ..supply })?.must_create;
            if request.may_copy && self.may_copy_in(id) {
                // If copying can gather the free bytes at all, it gathers all but two chunks of them.
                let unused = arena.held_bytes() - arena.live_bytes();
                let least = size.saturating_sub(unused).div_ceil(arena.chunk_size()) as u32;
                let is_enough =
                    |&growth: &u32| self.copying_reaches(id, stream, size, Supply { growth, ..supply });
                chunks =
                    (least.max(supply.growth + 1)..chunks.min(least + 3)).find(is_enough).unwrap_or(chunks);
            }
            let wanted = self.reserved_after_lending(id) + u64::from(chunks) * arena.chunk_size();
            Some(wanted.saturating_sub(self.limit_under(ceiling)))
        };
        let fallback = request.arena.is_small().then(|| request.arena.pool().large());
        [request.arena].into_iter().chain(fallback).filter_map(in_arena).min()
    }

    /// Accounts for all reserved memory, as `stream` sees it from `pool`.
    pub fn shortage(&self, pool: PoolId, stream: StreamId) -> Shortage {
        let largest_free = pool.arenas().map(|id| self.arena(id).largest_free(stream)).into_iter().max();
        let mut shortage = Shortage { largest_free: largest_free.unwrap_or(0), ..Shortage::default() };
        let mut blame: BTreeMap<BlockId, Bytes> = BTreeMap::new();
        for (id, arena) in self.arenas().filter(|(_, arena)| !arena.is_asleep()) {
            shortage.live += arena.live_bytes();
            shortage.free += arena.free_bytes();
            shortage.awaiting += arena.held_bytes() - arena.live_bytes() - arena.free_bytes();
            if id.pool() != pool && arena.is_frozen() {
                shortage.private += arena.free_bytes();
                continue;
            }
            let chunk = arena.chunk_size();
            // The last block seen and its size, and where the free bytes after it start.
            let (mut below, mut hole): (Option<(Bytes, SpanId)>, Offset) = (None, 0);
            for (span_id, span) in arena.spans().filter(|(_, span)| !matches!(span.state, State::Free(_))) {
                let above = (span.state != State::Gap).then_some((span.size, span_id));
                let (head_end, tail_start) = (hole.next_multiple_of(chunk), span.offset / chunk * chunk);
                let parts = match head_end <= tail_start {
                    true => [(below, head_end - hole), (above, span.offset - tail_start)],
                    false => [(below.into_iter().chain(above).min(), span.offset - hole), (None, 0)],
                };
                for (block, bytes) in parts.into_iter().filter(|&(_, bytes)| bytes > 0) {
                    shortage.stranded += bytes;
                    block.inspect(|&(_, span)| {
                        *blame.entry(BlockId { arena: id, span }).or_default() += bytes
                    });
                }
                if matches!(span.state, State::Live { .. }) && !id.is_small() && !arena.can_move(span) {
                    shortage.fixed += span.size;
                }
                (below, hole) = (above, span.extent().end);
            }
            // Free bytes may reach the end of the addresses.
            shortage.stranded += hole.next_multiple_of(chunk) - hole;
        }
        shortage.obstacles = blame.into_iter().map(|(block, strands)| Obstacle { block, strands }).collect();
        shortage.obstacles.sort_by_key(|obstacle| Reverse(obstacle.strands));
        shortage.obstacles.truncate(NAMED);
        shortage
    }
}
