//! The hot path: a lock, best fit and the counters. No driver call, and no host allocation once warm.

use vmheap_planner::{BlockFlags, BlockId, PoolId, round_size};

use super::batch::take_all;
use super::site::Client;
use super::{Books, Engine};
use crate::driver::Address;
use crate::error::Result;
use crate::stream::Stream;

/// Who asks for memory, and what for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Asker<'a> {
    pub(crate) stream: &'a Stream,
    /// `None` is the default pool, or that of the capture that the stream is in.
    pub(crate) pool: Option<PoolId>,
    pub(crate) flags: BlockFlags,
}

/// A block as the books know it. An empty one is not in them.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Grant {
    pub(crate) block: Option<BlockId>,
    pub(crate) address: Address,
}

impl Books {
    /// The asker, if it is the one that allocated last and nothing else needs doing.
    #[inline]
    fn hot_client(&self, asker: Asker) -> Option<Client> {
        let is_hot = self.hot_stream == asker.stream.id() && asker.pool.is_none();
        is_hot.then(|| Client::new(PoolId::DEFAULT, self.streams.current(), asker.flags))
    }

    #[inline]
    pub(super) fn address_of(&self, block: BlockId) -> Address {
        self.ranges[block.arena.index()].base() + self.space.block(block).offset
    }
}

impl Engine {
    /// Serves a request if that takes nothing but best fit.
    #[inline]
    pub(crate) fn take(&self, asker: Asker, requested: u64) -> Option<Grant> {
        let mut books = self.process.is_current().then(|| self.books.lock())?;
        let client = books.hot_client(asker).filter(|_| requested > 0)?;
        let arena = books.space.arena_for(client.pool, requested);
        let block = books.space.take(arena, client.stream, requested, client.flags)?;
        Some(self.count(&mut books, block, requested))
    }

    /// All or nothing, by any route. `grants` is as long as `sizes`.
    pub(crate) fn alloc_all(
        &self,
        asker: Asker,
        sizes: &[u64],
        is_batch: bool,
        grants: &mut [Grant],
    ) -> Result<()> {
        let mut books = self.lock()?;
        if !books.hot_client(asker).is_some_and(|client| take_all(&mut books.space, &client, sizes, grants)) {
            return self.allocate(books, asker, sizes, is_batch, grants);
        }
        for (grant, &requested) in grants.iter_mut().zip(sizes) {
            *grant = grant.block.map_or(*grant, |block| self.count(&mut books, block, requested));
        }
        Ok(())
    }

    /// Counts a placed block as the caller's.
    #[inline]
    pub(super) fn count(&self, books: &mut Books, block: BlockId, requested: u64) -> Grant {
        books.space.count_allocation(round_size(requested));
        self.ledger.allocate(requested, round_size(requested));
        Grant { block: Some(block), address: books.address_of(block) }
    }

    #[inline]
    pub(crate) fn free(&self, block: BlockId, requested: u64) {
        let Ok(mut guard) = self.lock() else { return };
        let books = &mut *guard;
        if !books.plain {
            return self.free_with_care(guard, block, requested);
        }
        let Some(freed) = books.space.free(block) else { return };
        self.ledger.free(requested, freed.extent.size());
        if freed.awaiting
            || !books.streams.frees_quietly(freed.stream)
            || block.arena.pool() != PoolId::DEFAULT
        {
            return self.finish_free(guard, block, freed);
        }
        self.ledger.active.subtract(freed.extent.size());
    }
}
