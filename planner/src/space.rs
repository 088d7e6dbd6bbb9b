//! All arenas of a heap, under one capacity and one timeline.

mod apply;
mod blocks;
mod hazards;
mod validate;

use std::cmp::Reverse;
use std::collections::BinaryHeap;

pub use self::blocks::{BlockId, Freed};
pub(crate) use self::hazards::Standing;
use crate::arena::Arena;
use crate::cost::Prices;
use crate::policy::Policy;
use crate::rhythm::Rhythm;
use crate::timeline::{Epoch, StreamId, Timeline};
use crate::units::{ArenaId, Bytes, PoolId, round_size};

/// The settings that planning obeys.
#[derive(Clone, Copy, Debug)]
pub struct Rules {
    /// The most bytes that may be reserved.
    pub capacity: Bytes,
    /// The chunk size of small arenas.
    pub small_chunk: Bytes,
    /// The chunk size of large arenas.
    pub large_chunk: Bytes,
    /// Requests that round to less than this are small.
    pub small_limit: Bytes,
    /// Free chunks may change home.
    pub remap: bool,
    /// A chunk may have several addresses at once.
    pub late_unmap: bool,
    /// What chooses among plans that copy.
    pub prices: Prices,
}

/// The books of a heap. `reserved` is the sum of the chunks of the arenas that are awake.
#[derive(Clone, Debug)]
pub struct Space {
    /// The settings. Only the capacity may change.
    pub rules: Rules,
    /// Each stream's progress.
    pub timeline: Timeline,
    /// A graph is being captured: nothing may be fenced, unmapped or copied.
    pub capturing: bool,
    arenas: Vec<Arena>,
    /// For each stream, the freed blocks that await it, soonest first. An entry may outlive its
    /// block, since it only prompts a look at the block's ties.
    waiters: Vec<BinaryHeap<Reverse<(Epoch, BlockId)>>>,
    /// Blocks that have stopped awaiting since the heap last asked, with their streams and flags.
    reusable: Vec<Freed>,
    policy: Policy,
    pub(crate) rhythm: Rhythm,
    shared: bool,
    keeps_apart: bool,
    reserved: Bytes,
    /// Bytes in the blocks of the arenas that are awake.
    resident: Bytes,
    /// The most that `resident` has been. Resetting statistics does not touch it.
    peak_resident: Bytes,
    allocations: u64,
}

impl Space {
    /// Books with the default pool, no addresses and no streams.
    pub fn new(rules: Rules, policy: Policy) -> Self {
        let mut space = Self {
            rules,
            timeline: Timeline::default(),
            capturing: false,
            arenas: Vec::new(),
            waiters: Vec::new(),
            reusable: Vec::new(),
            policy,
            rhythm: Rhythm::default(),
            shared: false,
            keeps_apart: false,
            reserved: 0,
            resident: 0,
            peak_resident: 0,
            allocations: 0,
        };
        space.add_pool();
        space
    }

    /// Starts the books of one more stream.
    pub fn add_stream(&mut self) -> StreamId {
        self.waiters.push(BinaryHeap::new());
        self.timeline.add_stream()
    }

    /// Notes that a second stream allocates.
    pub fn share(&mut self) {
        self.shared = true;
        self.choose_merging();
    }

    /// While there is room, free spans that another stream could take stay apart from their
    /// neighbours, or that stream would grow instead. On a full device it can wait for them, and
    /// merged spans save remapping.
    fn choose_merging(&mut self) {
        let keeps_apart = self.shared && self.headroom() >= self.rules.large_chunk;
        if std::mem::replace(&mut self.keeps_apart, keeps_apart) != keeps_apart {
            for arena in &mut self.arenas {
                arena.keep_apart_from = if keeps_apart { arena.chunk_size() } else { Bytes::MAX };
            }
        }
    }

    /// Whether several streams have allocated.
    pub fn is_shared(&self) -> bool {
        self.shared
    }

    /// Adds the arenas of one more pool.
    pub fn add_pool(&mut self) {
        self.arenas.extend(
            [self.rules.small_chunk, self.rules.large_chunk].map(|chunk| Arena::new(chunk, self.keeps_apart)),
        );
    }

    /// Empties an arena that has no block and no chunk on the device.
    pub fn reset_arena(&mut self, id: ArenaId) {
        self.arenas[id.index()] = Arena::new(self.arena(id).chunk_size(), self.keeps_apart);
    }

    /// Gives an arena its addresses, once.
    pub fn open_arena(&mut self, arena: ArenaId, slot_count: u32) {
        self.arenas[arena.index()].open(slot_count);
    }

    /// One arena.
    #[inline]
    pub fn arena(&self, id: ArenaId) -> &Arena {
        &self.arenas[id.index()]
    }

    /// Every arena.
    pub fn arenas(&self) -> impl ExactSizeIterator<Item = (ArenaId, &Arena)> {
        self.arenas.iter().enumerate().map(|(index, arena)| (ArenaId(index as u32), arena))
    }

    /// The arena of `pool` that a request goes to first.
    #[inline]
    pub fn arena_for(&self, pool: PoolId, requested: Bytes) -> ArenaId {
        if round_size(requested) < self.rules.small_limit { pool.small() } else { pool.large() }
    }

    /// Physical bytes held.
    pub fn reserved(&self) -> Bytes {
        self.reserved
    }

    /// What capacity still allows.
    pub fn headroom(&self) -> Bytes {
        self.rules.capacity.saturating_sub(self.reserved)
    }

    /// The most that may be reserved, if the driver allows no more than `ceiling`.
    pub(crate) fn limit_under(&self, ceiling: Bytes) -> Bytes {
        self.rules.capacity.min(ceiling)
    }

    /// How much the policy would rather grow by than remap, for `wanted` more allocated bytes.
    pub(crate) fn allowance(&self, wanted: Bytes) -> Bytes {
        let peak = self.peak_resident.max(self.resident.saturating_add(wanted));
        self.policy.limit(peak, self.rules.large_chunk, self.allocations).saturating_sub(self.reserved)
    }

    /// Counts one more, or one fewer, reason why every address of `pool` must keep its memory.
    pub fn set_frozen(&mut self, pool: PoolId, frozen: bool) {
        for id in pool.arenas() {
            let arena = &mut self.arenas[id.index()];
            arena.freezes = if frozen { arena.freezes + 1 } else { arena.freezes - 1 };
        }
    }

    /// Notes that an arena's chunks have left the device, or come back.
    pub fn set_asleep(&mut self, id: ArenaId, asleep: bool) {
        let arena = &mut self.arenas[id.index()];
        match (std::mem::replace(&mut arena.asleep, asleep), asleep) {
            (false, true) => {
                self.reserved -= arena.held_bytes();
                self.resident -= arena.live_bytes();
            }
            (true, false) => {
                self.reserved += arena.held_bytes();
                self.resident += arena.live_bytes();
            }
            _ => {}
        }
        self.choose_merging();
    }
}
