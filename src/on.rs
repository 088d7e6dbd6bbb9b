//! A heap's calls on one stream.

use std::fmt;
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};
use vmheap_planner::BlockFlags;

use crate::block::{Block, Movable};
use crate::compaction::{Budget, Compaction, Prediction};
use crate::engine::allocate::{self, Call};
use crate::engine::{Engine, Grant, HeapRef, Requester, State, compact, predict, raw};
use crate::error::{Error, Result};
use crate::sizes::Sizes;
use crate::stream::Stream;

/// A heap's calls on one stream, from [`Heap::on`](crate::Heap::on) or [`Pool::on`](crate::Pool::on).
///
/// Work queued on the stream after an allocation is ordered after every earlier declared use of that
/// memory. Sizes are in bytes and round up to 512.
#[derive(Clone, Copy)]
pub struct On<'a> {
    engine: &'a Arc<Engine>,
    pub(crate) requester: Requester<'a>,
}

impl<'a> On<'a> {
    #[inline]
    pub(crate) fn new(engine: &'a Arc<Engine>, stream: &'a Stream) -> Self {
        Self { engine, requester: Requester { stream, pool: None, flags: BlockFlags::empty() } }
    }

    #[inline]
    fn with_flags(self, flags: BlockFlags) -> Self {
        Self { requester: Requester { flags: self.requester.flags | flags, ..self.requester }, ..self }
    }

    /// The same calls, for blocks that foreign code will own. Their [events](crate::Event::external) say so.
    #[inline]
    #[must_use]
    pub fn external(self) -> Self {
        self.with_flags(BlockFlags::EXTERNAL)
    }

    /// The stream.
    pub fn stream(&self) -> &'a Stream {
        self.requester.stream
    }

    /// Allocates a block, making room for it if need be. Size 0 gives an empty block.
    #[inline(always)]
    pub fn alloc(&self, size: u64) -> Result<Block> {
        let (heap, grant) = match HeapRef::take_block(self.engine, &self.requester, size) {
            Some(taken) => taken,
            None => {
                let grant = self.alloc_by_any_route(size).map_err(|error| *error)?;
                (HeapRef::new(self.engine), grant)
            }
        };
        Ok(Block::new(heap, grant, size))
    }

    /// Allocates a [raw](crate::Raw) block and returns its address. Size 0 gives 0, which is not to be freed.
    #[inline]
    pub fn alloc_raw(&self, size: u64) -> Result<u64> {
        let taken = self.engine.try_take(|state| {
            let (block, address) = state.take(self.requester, size)?;
            raw::add(state, block, address, size);
            Some(address)
        });
        match taken {
            Some(address) => Ok(address),
            None => self.alloc_raw_by_any_route(size).map_err(|error| *error),
        }
    }

    #[cold]
    fn alloc_raw_by_any_route(&self, size: u64) -> Result<u64, Box<Error>> {
        let grant = self.alloc_by_any_route(size)?;
        if let Some(block) = grant.block() {
            self.engine.edit(|state| raw::add(state, block, grant.address, size))?;
        }
        Ok(grant.address)
    }

    /// The error is boxed so that the hot path's result stays in registers.
    #[cold]
    fn alloc_by_any_route(&self, size: u64) -> Result<Grant, Box<Error>> {
        let mut grant = [Grant::EMPTY];
        allocate::allocate(self.engine, self.requester, &[size], Call::Single, &mut grant)?;
        Ok(grant[0])
    }

    /// Allocates all the blocks in order, or none.
    pub fn alloc_batch<S: Sizes>(&self, sizes: S) -> Result<S::Each<Block>> {
        self.alloc_each(&sizes, |block| block)
    }

    /// Allocates a block that compaction may move.
    pub fn alloc_movable(&self, size: u64) -> Result<Movable> {
        self.with_flags(BlockFlags::MOVABLE).alloc(size).map(Movable)
    }

    /// Allocates all the movable blocks in order, or none.
    pub fn alloc_movable_batch<S: Sizes>(&self, sizes: S) -> Result<S::Each<Movable>> {
        self.with_flags(BlockFlags::MOVABLE).alloc_each(&sizes, Movable)
    }

    fn alloc_each<S: Sizes, T>(&self, batch: &S, wrap: impl Fn(Block) -> T) -> Result<S::Each<T>> {
        let sizes = batch.as_ref();
        let mut grants: SmallVec<[Grant; 8]> = smallvec![Grant::EMPTY; sizes.len()];
        let take = |state: &mut State| allocate::take_batch(state, self.requester, sizes, &mut grants);
        let mut refs = match HeapRef::count_if(self.engine, sizes.len(), take) {
            Some(((), refs)) => refs,
            None => {
                allocate::allocate(self.engine, self.requester, sizes, Call::Batch, &mut grants)?;
                HeapRef::count_many(self.engine, sizes.len())
            }
        };
        Ok(batch.each(|nth| wrap(Block::new(refs.take_one(), grants[nth], sizes[nth]))))
    }

    /// Whether allocating `sizes` in order would find a free span every time. It is a simulation, and
    /// changes nothing. If not, allocating may still succeed by making room.
    pub fn try_alloc_batch(&self, sizes: &[u64]) -> bool {
        predict::try_alloc_batch(self.engine, self.requester, sizes)
    }

    /// Whether to call [`compact_for`](Self::compact_for) before allocating `sizes`.
    ///
    /// Allocation makes room by itself, so this only chooses when to pay. Until the heap is nearly
    /// full it says no without taking the lock.
    #[inline]
    pub fn needs_compact(&self, sizes: &[u64]) -> bool {
        predict::needs_compact(self.engine, self.requester, sizes)
    }

    /// [`needs_compact`](Self::needs_compact), with the rule that decided and its figures.
    #[inline]
    pub fn predict(&self, sizes: &[u64]) -> Prediction {
        predict::predict(self.engine, self.requester, sizes)
    }

    /// What [`compact_for`](Self::compact_for) would cost and gain, if the driver refused nothing. It
    /// works on a copy of the books, so it takes time in proportion to their size.
    pub fn plan(&self, sizes: &[u64]) -> Result<Compaction> {
        compact::plan(self.engine, self.requester, sizes)
    }

    /// Makes room for `sizes` now, as allocating them would: by growing, remapping, or last by copying.
    /// If there is none to be made, the report's [`fits`](Compaction::fits) says so.
    pub fn compact_for(&self, sizes: &[u64]) -> Result<Compaction> {
        self.compact_for_within(sizes, Budget::default())
    }

    /// [`compact_for`](Self::compact_for), unless that would exceed `budget`. Then it does nothing.
    pub fn compact_for_within(&self, sizes: &[u64], budget: Budget) -> Result<Compaction> {
        compact::compact_for(self.engine, self.requester, sizes, budget)
    }

    /// Gathers as much of the large arena's free memory as it can into one span, without growing. To
    /// move another stream's block it makes this stream wait for that one, on the device.
    pub fn compact(&self) -> Result<Compaction> {
        self.compact_within(Budget::default())
    }

    /// Gathers as much as `budget` pays for. Calling it again goes on from there.
    pub fn compact_within(&self, budget: Budget) -> Result<Compaction> {
        compact::compact(self.engine, self.requester, budget)
    }

    /// The largest request that would succeed now, by any route. On a GPU it allows for the memory
    /// that others hold, which can change at any time. Copying is planned by heuristics, so where it takes
    /// copying, a somewhat smaller request may on rare occasions fail.
    pub fn available(&self) -> Result<u64> {
        compact::available(self.engine, self.requester)
    }
}

impl fmt::Debug for On<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("On").field("stream", &self.requester.stream.id()).finish_non_exhaustive()
    }
}
