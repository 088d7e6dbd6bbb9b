//! Saving a pool's set of live blocks, and allocating them again at the same addresses.

use std::collections::BTreeSet;

use vmheap_planner::{ArenaId, BlockFlags, Extent, PoolId, State, Step, StreamId, round_size};

use super::batch;
use super::site::Site;
use super::{Asker, Engine, Grant, Session};
use crate::error::{Error, Result};
use crate::stream::Stream;

#[derive(Clone, Debug)]
pub(crate) struct SavedBlock {
    pub(crate) address: u64,
    pub(crate) requested: u64,
    arena: ArenaId,
    extent: Extent,
    stream: Stream,
    flags: BlockFlags,
}

impl SavedBlock {
    fn asker(&self) -> Asker<'_> {
        Asker { stream: &self.stream, pool: Some(self.arena.pool()), flags: self.flags }
    }
}

impl Engine {
    /// Freezes the pool until `drop_checkpoint`, so that the addresses keep their memory.
    pub(crate) fn checkpoint(&self, pool: PoolId) -> Result<Vec<SavedBlock>> {
        self.session(|session| {
            session.books.space.set_frozen(pool, true);
            Ok(session.live_blocks(pool).collect())
        })
    }

    pub(crate) fn drop_checkpoint(&self, pool: PoolId) {
        let _ = self.bookkeeping(|session| {
            session.books.space.set_frozen(pool, false);
            Ok(())
        });
    }

    /// All or nothing. Those that are still live get an empty grant.
    pub(crate) fn restore(&self, pool: PoolId, saved: &[SavedBlock]) -> Result<Vec<Grant>> {
        self.session(|session| {
            session.pay_debts()?;
            let live: BTreeSet<_> = session.live_blocks(pool).map(|it| (it.arena, it.extent)).collect();

            let mut clients = Vec::new();
            let mut grants = vec![Grant::default(); saved.len()];
            let claimed = saved.iter().zip(&mut grants).try_for_each(|(block, grant)| {
                let client = session.client(block.asker())?;
                clients.push(client);
                if !live.contains(&(block.arena, block.extent)) {
                    session.reclaim(block, client.stream)?;
                    let SavedBlock { arena, extent, requested, flags, .. } = *block;
                    grant.block = Some(session.books.space.take_at(
                        arena,
                        client.stream,
                        extent.start,
                        requested,
                        flags,
                    ));
                }
                Ok(())
            });
            if claimed.is_err() {
                batch::give_back(session, &mut grants);
            }
            for ((block, client), grant) in saved.iter().zip(clients).zip(grants.chunks_mut(1)) {
                session.hand_out(client, block.asker(), &[block.requested], false, grant);
            }
            claimed.map(|()| grants)
        })
    }
}

impl Session<'_> {
    fn live_blocks(&self, pool: PoolId) -> impl Iterator<Item = SavedBlock> {
        let books = &*self.books;
        pool.arenas().into_iter().flat_map(move |arena| {
            books.space.arena(arena).spans().filter_map(move |(_, span)| {
                let State::Live { born, flags, padding, .. } = span.state else { return None };
                Some(SavedBlock {
                    address: books.ranges[arena.index()].base() + span.offset,
                    requested: span.size - u64::from(padding),
                    arena,
                    extent: span.extent(),
                    stream: books.streams.get(born.stream).clone(),
                    flags: flags - BlockFlags::MOVABLE,
                })
            })
        })
    }

    fn reclaim(&mut self, block: &SavedBlock, stream: StreamId) -> Result<()> {
        let Some(plan) = self.books.space.plan_claim(block.arena, stream, block.extent) else {
            let (address, size) = (block.address, round_size(block.requested));
            return Err(Error::InvalidArgument(format!(
                "cannot restore the {size} bytes at {address:#x}: a newer block is there, or a graph keeps the old one"
            )));
        };
        if self.books.space.capturing && plan.steps.iter().any(|step| matches!(step, Step::Wait(_))) {
            return Err(Error::CaptureOpen("restore a block that another stream still uses"));
        }
        self.carry_out(&plan, block.extent.size()).map(drop)
    }
}
