//! Pools coming and going.

use vmheap_planner::{Bytes, PoolId};

use super::site::{Poll, Site};
use super::sleep::Contents;
use super::{Books, Engine, Session};
use crate::driver::address_range::AddressRange;
use crate::error::{Error, Result};
use crate::event::EventKind;

/// The pools after this many get few addresses, since a process has only 128 TiB of them.
const ROOMY_POOLS: u32 = 16;
const MODEST_RANGE: Bytes = 64 << 30;
/// Slots are numbered in 32 bits, and some planning visits them all.
const MOST_SLOTS: u64 = 1 << 24;

#[derive(Debug)]
pub(super) enum Phase {
    Awake,
    /// Going to sleep or waking, in a session that has let go of the lock.
    Stirring,
    Asleep(Contents),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Tenure {
    Owned,
    /// No handle is left, but blocks or chunks are.
    Abandoned,
    /// The record is there for the next pool.
    Vacant,
}

#[derive(Debug)]
pub(super) struct PoolRecord {
    /// What users know it by. Unlike its place in the books, it is never used again.
    pub(super) id: u64,
    pub(super) phase: Phase,
    tenure: Tenure,
}

impl PoolRecord {
    pub(super) fn new(id: u64) -> Self {
        Self { id, phase: Phase::Awake, tenure: Tenure::Owned }
    }

    pub(super) fn is_awake(&self) -> bool {
        matches!(self.phase, Phase::Awake)
    }

    pub(super) fn ensure_awake(&self) -> Result<()> {
        if self.is_awake() { Ok(()) } else { Err(Error::PoolAsleep) }
    }

    pub(super) fn is_abandoned(&self) -> bool {
        self.tenure == Tenure::Abandoned
    }
}

impl Engine {
    /// Returns its place in the books and its id.
    pub(crate) fn new_pool(&self) -> Result<(PoolId, u64)> {
        self.session(|session| {
            let books = &mut *session.books;
            let record = PoolRecord::new(books.next_serial());
            let (id, vacant) = (record.id, books.pools.iter().position(|it| it.tenure == Tenure::Vacant));
            let pool = PoolId(vacant.unwrap_or(books.pools.len()) as u32);
            match vacant {
                Some(index) => books.pools[index] = record,
                None => {
                    books.pools.push(record);
                    books.ranges.extend(pool.arenas().map(|_| AddressRange::default()));
                    books.space.add_pool();
                }
            }
            Ok((pool, id))
        })
    }

    pub(crate) fn abandon_pool(&self, pool: PoolId) {
        let _ = self.bookkeeping(|session| {
            session.emit_for(EventKind::DropPool, None, pool, 0);
            let trimmed = session.ensure_alive().and_then(|()| session.trim(&pool.arenas()));
            // Only now may another thread reap it, and give its place to a new pool.
            session.books.pools[pool.index()].tenure = Tenure::Abandoned;
            session.reap_pools();
            trimmed
        });
    }
}

impl Session<'_> {
    /// Reserves a pool's addresses, unless it has them.
    pub(super) fn open_pool(&mut self, pool: PoolId) -> Result<()> {
        let Books { space, ranges, full_capacity, .. } = &mut *self.books;
        // Where addresses are scarce, the large arena has first pick: it can serve small requests too.
        for id in [pool.large(), pool.small()] {
            if space.arena(id).slot_count() > 0 {
                continue;
            }
            // Windows need unused addresses, and remembered mappings take up more.
            let size = match (id.is_small(), pool.0 < ROOMY_POOLS) {
                (false, true) => *full_capacity * 8,
                (true, true) => *full_capacity * 2,
                (false, false) => (*full_capacity * 2).min(MODEST_RANGE),
                (true, false) => (*full_capacity).min(MODEST_RANGE / 16),
            };
            let chunk = space.arena(id).chunk_size();
            let slots = size.div_ceil(chunk).min(MOST_SLOTS) as u32;
            space.open_arena(id, ranges[id.index()].reserve(&*self.engine.driver, slots, chunk)?);
        }
        Ok(())
    }

    /// Gives back what abandoned pools have finished with, without waiting.
    pub(super) fn reap_pools(&mut self) {
        for pool in (0..self.books.pools.len() as u32).map(PoolId) {
            if self.books.pools[pool.index()].is_abandoned()
                && !self.books.space.capturing
                && self.books.lost.is_none()
            {
                let reaped = self.reap(pool);
                self.tolerate(reaped);
            }
        }
    }

    fn reap(&mut self, pool: PoolId) -> Result<()> {
        let is_awake = self.books.pools[pool.index()].is_awake();
        let arenas = pool.arenas().map(|id| self.books.space.arena(id));
        // While blocks remain, its free chunks wait for a trim or for another arena to need them.
        if arenas.iter().any(|arena| arena.live_bytes() > 0) || self.books.debts.concern(pool) {
            return Ok(());
        }
        self.poll(Poll::Few)?;
        if is_awake {
            self.shed(&pool.arenas(), Bytes::MAX, false)?;
        } else {
            self.withdraw(pool)?;
        }
        let arenas = pool.arenas().map(|id| self.books.space.arena(id));
        if arenas
            .iter()
            .all(|arena| arena.awaiting_bytes() == 0 && (arena.is_asleep() || arena.held_bytes() == 0))
        {
            for id in pool.arenas() {
                self.books.ranges[id.index()].unreserve(&*self.engine.driver)?;
                self.books.space.reset_arena(id);
            }
            self.books.pools[pool.index()] = PoolRecord { tenure: Tenure::Vacant, ..PoolRecord::new(0) };
        }
        Ok(())
    }
}
