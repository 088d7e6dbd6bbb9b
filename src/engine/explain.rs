//! Running out of memory: saying why, and remembering the answer.

use smallvec::SmallVec;
use vmheap_planner::{ALIGNMENT, PoolId, Request, StreamId};

use super::Session;
use super::batch::total_of;
use super::site::Client;
use crate::oom::{Obstacle, OutOfMemory, Remedy};

/// The last failure. It stands until the books change, so a caller who asks again pays nothing.
/// Every session clears it but those of allocating and freeing, which `blocks` gives away.
pub(super) struct Refusal {
    asked: (PoolId, StreamId, SmallVec<[u64; 4]>),
    /// Allocations and frees so far.
    blocks: (u64, u64),
    answer: OutOfMemory,
}

impl Session<'_> {
    fn block_counts(&self) -> (u64, u64) {
        (self.engine.ledger.allocations.get(), self.engine.ledger.frees.get())
    }

    pub(super) fn recall_refusal(&self, client: &Client, sizes: &[u64]) -> Option<Box<OutOfMemory>> {
        let Refusal { asked: (pool, stream, asked), blocks, answer } = self.books.refusal.as_ref()?;
        let is_same =
            (*pool, *stream, &asked[..], *blocks) == (client.pool, client.stream, sizes, self.block_counts());
        is_same.then(|| Box::new(answer.clone()))
    }

    pub(super) fn explain(&mut self, client: &Client, sizes: &[u64]) -> Box<OutOfMemory> {
        let space = &self.books.space;
        let shortage = space.shortage(client.pool, client.stream);
        let (requested, was_refused) = (total_of(sizes), client.ceiling < space.rules.capacity);
        let headroom = if was_refused { 0 } else { space.headroom() };
        let unused = headroom + shortage.free - shortage.private;
        let is_fragmented = requested <= unused;
        let is_all_movable = self.may_copy() && shortage.fixed == 0 && space.may_copy_in(client.pool.large());
        let shortfall = space.shortfall(Request {
            arena: space.arena_for(client.pool, requested),
            stream: client.stream,
            size: requested,
            ceiling: client.ceiling,
            may_copy: self.may_copy(),
        });
        let lacks_addresses = shortfall.is_none() && is_fragmented;
        let lacking = shortfall.unwrap_or(requested.saturating_sub(unused));
        let is_frozen = space.arena(client.pool.large()).is_frozen();
        let is_stranded = is_fragmented && !lacks_addresses && shortage.stranded > 0 && space.rules.remap;
        let graphs_keep = shortage.private + shortage.awaiting;
        let remedies = [
            (lacks_addresses, Remedy::MoreAddresses),
            (was_refused, Remedy::FreeTheDevice),
            (space.capturing && requested <= unused + shortage.awaiting, Remedy::EndTheCapture),
            (is_fragmented && !space.rules.remap, Remedy::EnableRemapping),
            (is_stranded && !is_all_movable, Remedy::MovableBlocks),
            (is_stranded && space.rules.large_chunk > space.rules.small_chunk, Remedy::SmallerChunks),
            (
                !self.books.graphs.is_empty() && (lacking <= graphs_keep || is_fragmented && is_frozen),
                Remedy::DropGraphs,
            ),
            (!lacks_addresses, Remedy::MoreCapacity { bytes: lacking.max(ALIGNMENT) }),
        ];
        let obstacles = shortage.obstacles.iter().map(|it| Obstacle {
            address: self.books.address_of(it.block),
            size: space.block(it.block).size,
            strands: it.strands,
        });
        let answer = OutOfMemory {
            requested,
            capacity: space.rules.capacity,
            reserved: space.reserved(),
            live: shortage.live,
            awaiting: shortage.awaiting,
            free: shortage.free,
            largest_free: shortage.largest_free,
            stranded: shortage.stranded,
            private: shortage.private,
            obstacles: obstacles.collect(),
            remedies: remedies
                .into_iter()
                .filter_map(|(applies, remedy)| applies.then_some(remedy))
                .collect(),
        };
        // The driver may relent at any time, and a call that waited may have lost a race.
        if !was_refused && self.spent.host_waits == 0 {
            let asked = (client.pool, client.stream, sizes.into());
            self.books.refusal = Some(Refusal { asked, blocks: self.block_counts(), answer: answer.clone() });
        }
        Box::new(answer)
    }
}
