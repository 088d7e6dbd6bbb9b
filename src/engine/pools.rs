//! Each pool's stage of life, and whether it is frozen.
//!
//! ```text
//!   Vacant ──► Awake ──► Draining ──► Saving ──► Asleep ──► Waking ──► Awake
//!     ▲          │                                  │
//!     └──────── Dropped ◄───────────────────────────┘
//! ```
//!
//! A sleep or wake that fails goes back to where it began.
//!
//! A *frozen* pool keeps the memory behind each of its addresses: its free chunks are not remapped or given back.
//!
//! # What must stay true
//!
//! - The books say that a pool is frozen exactly when [`Pools::must_be_frozen`] does.
//! - Only the thread that put a pool in `Draining`, `Saving` or `Waking` takes it out again.
//! - A pool's place is reused only when nothing refers to it: no handle, block, graph or chunk.

use std::collections::BTreeSet;

use foldhash::HashMap;
use vmheap_planner::{ArenaId, BlockId, Extent, PoolId, Space};

use crate::driver::address_range::DeviceBytes;
use crate::error::{Error, Result};

/// What a pool's blocks held when it went to sleep.
#[derive(Debug, Default)]
pub(super) struct Contents(pub(super) Vec<(DeviceBytes, Vec<u8>)>);

/// A pool's stage of life. Every free reads it, so `repr(u8)` gives it a plain tag, which takes one comparison.
#[derive(Debug)]
#[repr(u8)]
pub(super) enum PoolState {
    Awake,
    /// On its way to sleep. It serves no request, and is giving back the chunks that it can do without.
    Draining,
    /// On its way to sleep. Its contents are being copied to the host, without the lock.
    Saving,
    Asleep(Contents),
    /// Its chunks and contents are coming back.
    Waking,
    /// No handle is left, but blocks, chunks or graphs are.
    Dropped,
    /// Its place is there for the next pool.
    Vacant,
}

/// Tells a block that a checkpoint saved from a later one at the same address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct SavedId(u64);

#[derive(Debug)]
struct Pool {
    /// What users know it by. Unlike its place in the books, it is never used again.
    id: u64,
    state: PoolState,
    graphs: u32,
    checkpoints: u32,
    /// The live blocks that its checkpoints have saved.
    saved: HashMap<BlockId, SavedId>,
}

impl Pool {
    fn new(id: u64, state: PoolState) -> Self {
        Self { id, state, graphs: 0, checkpoints: 0, saved: HashMap::default() }
    }
}

#[derive(Debug)]
pub(super) struct Pools {
    /// By [`PoolId`].
    pools: Vec<Pool>,
    places: HashMap<u64, PoolId>,
    vacant: BTreeSet<PoolId>,
    /// Dropped pools with no live block, which only have to give back their memory.
    emptied: BTreeSet<PoolId>,
    /// Every pool that has a handle is frozen, but for the default one.
    freezes_all: bool,
    blocks_saved: u64,
}

impl Pools {
    /// The default pool alone.
    pub(super) fn new() -> Self {
        Self {
            pools: vec![Pool::new(0, PoolState::Awake)],
            places: HashMap::from_iter([(0, PoolId::DEFAULT)]),
            vacant: BTreeSet::new(),
            emptied: BTreeSet::new(),
            freezes_all: false,
            blocks_saved: 0,
        }
    }

    /// Adds a pool that users know as `id`, and returns its place.
    pub(super) fn add(&mut self, id: u64, space: &mut Space) -> PoolId {
        let pool = self.vacant.pop_first().unwrap_or_else(|| {
            space.add_pool();
            self.pools.push(Pool::new(0, PoolState::Vacant));
            PoolId(self.pools.len() as u32 - 1)
        });
        self.pools[pool.index()].id = id;
        self.places.insert(id, pool);
        self.set_state(pool, PoolState::Awake, space);
        pool
    }

    #[inline]
    pub(super) fn id(&self, pool: PoolId) -> u64 {
        self.pools[pool.index()].id
    }

    /// The place of the pool that users know as `id`, unless nothing is left of it.
    pub(super) fn find(&self, id: u64) -> Option<PoolId> {
        self.places.get(&id).copied()
    }

    #[inline]
    pub(super) fn state(&self, pool: PoolId) -> &PoolState {
        &self.pools[pool.index()].state
    }

    #[inline]
    pub(super) fn is_awake(&self, pool: PoolId) -> bool {
        matches!(self.state(pool), PoolState::Awake)
    }

    /// Fails unless the pool's blocks can be used.
    pub(super) fn ensure_usable(&self, pool: PoolId, space: &Space) -> Result<()> {
        match self.state(pool) {
            PoolState::Awake => Ok(()),
            PoolState::Dropped if !space.arena(pool.large()).is_asleep() => Ok(()),
            _ => Err(Error::PoolAsleep),
        }
    }

    /// Moves the pool on to `next`, and returns the state that it was in.
    pub(super) fn set_state(&mut self, pool: PoolId, next: PoolState, space: &mut Space) -> PoolState {
        use PoolState::{Asleep, Awake, Draining, Dropped, Saving, Vacant, Waking};
        let state = &mut self.pools[pool.index()].state;
        debug_assert!(
            matches!(
                (&*state, &next),
                (Vacant | Draining | Saving | Waking, Awake)
                    | (Awake, Draining)
                    | (Draining, Saving)
                    | (Saving | Waking, Asleep(_))
                    | (Asleep(_), Waking)
                    | (Awake | Asleep(_), Dropped)
            ),
            "a pool cannot go from {state:?} to {next:?}"
        );
        let previous = std::mem::replace(state, next);
        self.update_frozen(pool, space);
        self.note_if_emptied(pool, space);
        previous
    }

    /// Whether [`note_free`](Self::note_free) would have nothing to do.
    #[inline]
    pub(super) fn frees_need_no_follow_up(&self, pool: PoolId) -> bool {
        let pool = &self.pools[pool.index()];
        pool.checkpoints == 0 && !matches!(pool.state, PoolState::Dropped)
    }

    pub(super) fn note_free(&mut self, block: BlockId, space: &Space) {
        self.pools[block.arena.pool().index()].saved.remove(&block);
        self.note_if_emptied(block.arena.pool(), space);
    }

    fn note_if_emptied(&mut self, pool: PoolId, space: &Space) {
        let has_blocks = pool.arenas().iter().any(|&arena| space.arena(arena).live_bytes() > 0);
        if matches!(self.state(pool), PoolState::Dropped)
            && self.pools[pool.index()].graphs == 0
            && !has_blocks
        {
            self.emptied.insert(pool);
        }
    }

    /// The dropped pools that no block or graph needs any more.
    pub(super) fn emptied(&self) -> Vec<PoolId> {
        self.emptied.iter().copied().collect()
    }

    pub(super) fn is_emptied(&self, pool: PoolId) -> bool {
        self.emptied.contains(&pool)
    }

    /// Frees the place of an emptied pool that has given back its memory and its addresses.
    pub(super) fn remove(&mut self, pool: PoolId) {
        let was_emptied = self.emptied.remove(&pool);
        debug_assert!(was_emptied);
        self.places.remove(&self.id(pool));
        self.pools[pool.index()] = Pool::new(0, PoolState::Vacant);
        self.vacant.insert(pool);
    }
}

/// Freezing.
impl Pools {
    fn must_be_frozen(&self, id: PoolId, space: &Space) -> bool {
        let (pool, is_private) = (&self.pools[id.index()], id != PoolId::DEFAULT);
        let has_registered_ranges =
            id.arenas().iter().any(|&arena| space.arena(arena).has_registered_ranges());
        let by_state = match pool.state {
            PoolState::Awake | PoolState::Draining => self.freezes_all && is_private,
            PoolState::Saving | PoolState::Asleep(_) | PoolState::Waking => true,
            PoolState::Dropped | PoolState::Vacant => false,
        };
        by_state || has_registered_ranges || pool.checkpoints > 0 || (pool.graphs > 0 && is_private)
    }

    fn update_frozen(&self, pool: PoolId, space: &mut Space) {
        space.set_frozen(pool, self.must_be_frozen(pool, space));
    }

    /// Freezes every pool that has a handle, but for the default one, or stops doing so.
    pub(super) fn set_freezes_all(&mut self, freezes_all: bool, space: &mut Space) {
        if std::mem::replace(&mut self.freezes_all, freezes_all) != freezes_all {
            for index in 0..self.pools.len() {
                self.update_frozen(PoolId(index as u32), space);
            }
        }
    }

    pub(super) fn add_graph(&mut self, pool: PoolId, space: &mut Space) {
        self.pools[pool.index()].graphs += 1;
        self.update_frozen(pool, space);
    }

    pub(super) fn remove_graph(&mut self, pool: PoolId, space: &mut Space) {
        self.pools[pool.index()].graphs -= 1;
        self.update_frozen(pool, space);
        self.note_if_emptied(pool, space);
    }

    /// Counts one more, or one fewer, registered range that is not within one block.
    pub(super) fn set_range_registered(
        &self,
        id: ArenaId,
        range: Extent,
        registered: bool,
        space: &mut Space,
    ) {
        space.set_range_registered(id, range, registered);
        self.update_frozen(id.pool(), space);
    }

    pub(super) fn add_checkpoint(&mut self, pool: PoolId, space: &mut Space) {
        self.pools[pool.index()].checkpoints += 1;
        self.update_frozen(pool, space);
    }

    pub(super) fn remove_checkpoint(&mut self, id: PoolId, space: &mut Space) {
        let pool = &mut self.pools[id.index()];
        pool.checkpoints -= 1;
        if pool.checkpoints == 0 {
            pool.saved = HashMap::default();
        }
        self.update_frozen(id, space);
    }

    /// What the pool's checkpoints know a live block by. They all use the same id for it.
    pub(super) fn save(&mut self, block: BlockId) -> SavedId {
        self.blocks_saved += 1;
        *self.pools[block.arena.pool().index()].saved.entry(block).or_insert(SavedId(self.blocks_saved))
    }

    /// Notes that `block` is the saved one, allocated again.
    pub(super) fn note_restored(&mut self, block: BlockId, id: SavedId) {
        self.pools[block.arena.pool().index()].saved.insert(block, id);
    }

    /// The saved blocks that are live.
    pub(super) fn live_saved(&self, pool: PoolId) -> impl Iterator<Item = SavedId> {
        self.pools[pool.index()].saved.values().copied()
    }
}
