//! Giving memory back to the driver.

use vmheap_planner::{ArenaId, Bytes, PoolId, Route, StreamId};

use super::site::{Poll, Site};
use super::{Engine, Session};
use crate::error::Result;
use crate::event::EventKind;

/// The stream in whose name chunks are given back. Nothing is queued on it.
pub(super) const JANITOR: StreamId = StreamId(0);

/// Vacating, waiting, unmapping and releasing, twice over, with some to spare. The bound is for when
/// other threads keep freeing.
const SHED_ROUNDS: usize = 24;

impl Engine {
    /// Trims one pool, or all. Returns the bytes released.
    pub(crate) fn trim(&self, pool: Option<PoolId>) -> Result<u64> {
        self.session(|session| {
            let chosen = session
                .books
                .space
                .arenas()
                .map(|(id, _)| id)
                .filter(|id| pool.is_none_or(|it| it == id.pool()));
            let chosen: Vec<ArenaId> = chosen.collect();
            session.emit_for(EventKind::Trim, None, pool.unwrap_or(PoolId::DEFAULT), 0);
            let released = session.trim(&chosen)?;
            session.reap_pools();
            Ok(released)
        })
    }
}

impl Session<'_> {
    pub(super) fn trim(&mut self, arenas: &[ArenaId]) -> Result<u64> {
        self.pay_debts()?;
        self.poll(Poll::All)?;
        arenas.iter().try_fold(0, |released, &arena| {
            let before = self.spent.released;
            self.shed(&[arena], Bytes::MAX, true)?;
            self.sweep(arena, JANITOR, true)?;
            Ok(released + (self.spent.released - before) * self.books.space.arena(arena).chunk_size())
        })
    }

    /// Gives back free chunks of `arenas` until the heap has `headroom`, or they have no more.
    pub(super) fn shed(&mut self, arenas: &[ArenaId], headroom: Bytes, may_wait: bool) -> Result<()> {
        for _ in 0..SHED_ROUNDS * arenas.len() {
            let space = &self.books.space;
            let wanted = space.reserved().saturating_add(headroom).saturating_sub(space.rules.capacity);
            if wanted == 0 {
                break;
            }
            match space.route_shed(arenas, JANITOR, wanted, may_wait) {
                Route::Room(plan) | Route::Prepare(plan) => drop(self.carry_out(&plan, 0)?),
                Route::HostWait(marks) => self.host_wait(&marks)?,
                Route::Exhausted => break,
            }
        }
        Ok(())
    }

    /// Ends a slow path: lets go of the chunks and mappings that it left with no purpose. Whatever
    /// fails or has not finished is left for the next.
    pub(super) fn tidy(&mut self, stream: StreamId, pool: PoolId) {
        if self.books.lost.is_some() {
            return;
        }
        for arena in pool.arenas() {
            let swept = self.sweep(arena, stream, false);
            self.tolerate(swept);
        }
        self.reap_pools();
    }

    /// Unmaps an arena's finished stale slots, all or just the useless ones, and releases its spare chunks.
    pub(super) fn sweep(&mut self, arena: ArenaId, stream: StreamId, all: bool) -> Result<()> {
        if let Some(plan) = self.books.space.plan_sweep(arena, stream, all) {
            self.carry_out(&plan, 0)?;
        }
        if let Some(plan) = self.books.space.plan_release(arena, stream) {
            self.carry_out(&plan, 0)?;
        }
        Ok(())
    }
}
