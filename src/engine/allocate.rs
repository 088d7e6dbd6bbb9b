//! Allocation when the hot path will not do: a miss, another stream or pool, or a listener.

use parking_lot::MutexGuard;
use vmheap_planner::{BlockFlags, PoolId, StreamId, round_size};

use super::batch::{self, total_of};
use super::room;
use super::site::{Client, Site};
use super::{Asker, Books, Engine, Grant, Session};
use crate::compaction::Cause;
use crate::error::{Error, Result};
use crate::event::EventKind;

impl Engine {
    /// Goes on from whatever the hot path has placed. If it placed anything, the asker is known to be good.
    #[inline(never)]
    pub(super) fn allocate(
        &self,
        books: MutexGuard<'_, Books>,
        asker: Asker,
        sizes: &[u64],
        is_batch: bool,
        grants: &mut [Grant],
    ) -> Result<()> {
        self.resume(books, |session| {
            session.ensure_alive()?;
            let mut client = session.client(asker)?;
            session.switch_to(client.stream);
            session.place_all(&mut client, sizes, grants)?;
            session.hand_out(client, asker, sizes, is_batch, grants);
            Ok(())
        })
    }
}

impl Session<'_> {
    /// Finds the asker's stream and pool in the books.
    pub(super) fn client(&mut self, asker: Asker) -> Result<Client> {
        if !self.is_here(asker.stream) {
            return Err(Error::ForeignStream);
        }
        self.learn_capture(asker.stream)?;
        self.may_adopt_blocks = !asker.stream.may_vanish();
        let (stream, pool) = (self.register(asker.stream)?, self.books.pool_for(asker)?);
        self.books.pools[pool.index()].ensure_awake()?;
        Ok(Client::new(pool, stream, asker.flags))
    }

    fn place_all(&mut self, client: &mut Client, sizes: &[u64], grants: &mut [Grant]) -> Result<()> {
        if batch::take_all(&mut self.books.space, client, sizes, grants)
            || self.take_earmarked(client, sizes, grants)?
        {
            return Ok(());
        }
        let oom = match self.recall_refusal(client, sizes) {
            Some(oom) => {
                batch::give_back(self, grants);
                oom
            }
            None => {
                let before = self.begin_compaction(client);
                let placed = self.admit(client.pool).inspect_err(|_| batch::give_back(self, grants));
                let placed = placed.and_then(|()| batch::place_all(self, client, sizes, grants));
                self.tidy(client.stream, client.pool);
                if self.spent.settled_bytes > self.spent.created_bytes || self.spent.moved_blocks > 0 {
                    self.end_compaction(
                        before,
                        Cause::Allocation,
                        total_of(sizes),
                        matches!(placed, Ok(true)),
                    );
                }
                if placed? {
                    return Ok(());
                }
                self.explain(client, sizes)
            }
        };
        self.engine.ledger.failures.add(1);
        self.emit_for(
            EventKind::OutOfMemory,
            Some(client.stream),
            client.pool,
            oom.requested.min(i64::MAX as u64) as i64,
        );
        Err(Error::OutOfMemory(oom))
    }

    /// Counts placed blocks as the caller's.
    pub(super) fn hand_out(
        &mut self,
        client: Client,
        asker: Asker,
        sizes: &[u64],
        is_batch: bool,
        grants: &mut [Grant],
    ) {
        let batch = is_batch.then(|| self.books.next_serial());
        for (grant, &requested) in grants.iter_mut().zip(sizes) {
            let Some(block) = grant.block else { continue };
            *grant = self.engine.count(&mut self.books, block, requested);
            let movable = client.flags.contains(BlockFlags::MOVABLE);
            self.emit_block(
                |block| EventKind::Allocate { block, requested, movable, batch },
                block,
                client.stream,
            );
            self.note_captured_allocation(asker.stream, block);
        }
    }

    pub(super) fn pre_allocate(&mut self) -> Result<()> {
        let (pool, size) = (PoolId::DEFAULT, round_size(self.engine.config.pre_alloc));
        let mut client = Client::new(pool, StreamId(0), BlockFlags::empty());
        if size == 0 || room::room_for(self, &mut client, pool.large(), size, false)?.is_some() {
            return Ok(());
        }
        Err(Error::OutOfMemory(self.explain(&client, &[size])))
    }
}
