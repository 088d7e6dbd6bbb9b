//! Pools: addresses of their own, which graphs can keep and which can sleep.

use std::sync::Arc;

use vmheap_planner::PoolId;

use crate::block::Block;
use crate::engine::checkpoint::{self, SavedBlock};
use crate::engine::{HeapRef, inspect, raw, sleep, trim};
use crate::error::{Error, Result};
use crate::heap::Heap;
use crate::on::On;
use crate::raw::RawBlock;
use crate::stream::Stream;

/// Addresses of their own, sharing a heap's capacity. Clones are the same pool.
///
/// Dropping the last handle waits for the pool's free memory and gives it back. Its blocks stay valid.
///
/// ```
/// use vmheap::{Config, Heap, Sleep};
///
/// let heap = Heap::host(Config::default())?;
/// let pool = heap.new_pool()?;
/// let mut weights = pool.on(heap.default_stream()).alloc(4 << 20)?;
/// weights.write(0, b"kept")?;
///
/// pool.sleep(Sleep::SaveContents)?;
/// assert_eq!(heap.memory_reserved(), 0);
/// pool.wake()?;
///
/// let mut bytes = [0; 4];
/// weights.read(0, &mut bytes)?;
/// assert_eq!(&bytes, b"kept");
/// # Ok::<(), vmheap::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Pool(pub(crate) Arc<PoolHandle>);

/// What the clones of a [`Pool`] share. The pool is dropped with it.
#[derive(Debug)]
pub(crate) struct PoolHandle {
    pub(crate) heap: Heap,
    pub(crate) place: PoolId,
    id: u64,
}

/// What becomes of a pool's contents while it sleeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sleep {
    /// They are undefined on waking.
    DiscardContents,
    /// They wait in host memory.
    SaveContents,
}

impl Heap {
    /// Another pool. It reserves addresses when it is first used.
    pub fn new_pool(&self) -> Result<Pool> {
        let (place, id) = trim::new_pool(&self.engine)?;
        Ok(Pool(Arc::new(PoolHandle { heap: self.clone(), place, id })))
    }

    /// The pool of the calls that name none. It cannot sleep.
    pub fn default_pool(&self) -> Pool {
        Pool(Arc::new(PoolHandle { heap: self.clone(), place: PoolId::DEFAULT, id: 0 }))
    }
}

impl Pool {
    /// A number that no other pool of the heap ever has. The default pool's is 0.
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// The calls that allocate and make room, in this pool and on `stream`.
    #[inline]
    pub fn on<'a>(&'a self, stream: &'a Stream) -> On<'a> {
        let mut on = self.0.heap.on(stream);
        on.requester.pool = Some(self.0.place);
        on
    }

    /// [`Heap::trim`] for this pool alone.
    pub fn trim(&self) -> Result<u64> {
        self.0.heap.trim_pool(self.id())
    }

    /// Physical bytes that it holds.
    pub fn memory_reserved(&self) -> u64 {
        self.0.heap.engine.inspect(|state| inspect::reserved_by(state, self.0.place)).unwrap_or(0)
    }

    /// Its [raw](crate::Raw) blocks, by address.
    pub fn raw_blocks(&self) -> Result<Vec<RawBlock>> {
        let mut blocks = self.0.heap.engine.inspect(|state| raw::in_pool(state, self.0.place))?;
        blocks.sort_unstable_by_key(|block| block.address);
        Ok(blocks)
    }

    /// Waits for the device, and gives back the pool's physical memory. Its addresses stay reserved and
    /// its blocks can be dropped, but until it wakes nothing may touch them or replay its graphs.
    ///
    /// It fails if a block is pinned or a capture is open. If the driver fails part of the way, the
    /// pool is asleep and still holds some memory: call this again.
    pub fn sleep(&self, contents: Sleep) -> Result<()> {
        sleep::sleep(&self.0.heap.engine, self.0.place, contents == Sleep::SaveContents)
    }

    /// Backs the same addresses with memory again, so that graphs replay as before. Other pools give up
    /// free chunks if need be. If it fails, the pool is still asleep and nothing saved is lost.
    pub fn wake(&self) -> Result<()> {
        sleep::wake(&self.0.heap.engine, self.0.place)
    }

    /// Whether it is asleep, or on its way there or back.
    pub fn is_asleep(&self) -> bool {
        sleep::is_asleep(&self.0.heap.engine, self.0.place)
    }

    /// Saves which blocks are live, and where. While the checkpoint lives, every address of the pool
    /// keeps its memory, as for a graph.
    pub fn checkpoint(&self) -> Result<Checkpoint> {
        Ok(Checkpoint {
            blocks: checkpoint::checkpoint(&self.0.heap.engine, self.0.place)?,
            pool: self.clone(),
        })
    }

    /// Allocates again, at the same addresses and on the same streams, the checkpoint's blocks that have
    /// been freed since. It restores no contents.
    ///
    /// Drop the blocks allocated since the checkpoint first: if one is in the way, nothing is restored.
    pub fn restore(&self, checkpoint: &Checkpoint) -> Result<Vec<Block>> {
        let engine = &self.0.heap.engine;
        if !Arc::ptr_eq(engine, &checkpoint.pool.0.heap.engine) || self.id() != checkpoint.pool.id() {
            return Err(Error::Foreign("checkpoint"));
        }
        let restored = checkpoint::restore(engine, self.0.place, &checkpoint.blocks)?
            .into_iter()
            .zip(&checkpoint.blocks);
        let restored = restored.filter(|(grant, _)| grant.block().is_some());
        Ok(restored.map(|(grant, saved)| Block::new(HeapRef::new(engine), grant, saved.requested)).collect())
    }
}

impl Drop for PoolHandle {
    fn drop(&mut self) {
        if self.place != PoolId::DEFAULT {
            trim::drop_pool(&self.heap.engine, self.place, self.id);
        }
    }
}

/// A pool's live blocks at one moment. From [`Pool::checkpoint`].
#[derive(Debug)]
pub struct Checkpoint {
    pool: Pool,
    blocks: Vec<SavedBlock>,
}

impl Checkpoint {
    /// The address and requested size of each block.
    pub fn blocks(&self) -> impl ExactSizeIterator<Item = (u64, u64)> {
        self.blocks.iter().map(|block| (block.address, block.requested))
    }
}

impl Drop for Checkpoint {
    fn drop(&mut self) {
        checkpoint::drop_checkpoint(&self.pool.0.heap.engine, self.pool.0.place);
    }
}
