//! The arenas share one capacity: what one of them could have from the others.

use crate::arena::Arena;
use crate::space::Space;
use crate::units::{ArenaId, Bytes, PoolId};
use crate::window::{Evict, Supply};

impl Space {
    pub(crate) fn lenders(&self, borrower: ArenaId) -> impl Iterator<Item = ArenaId> {
        let others = self.arenas().filter(move |&(id, arena)| id != borrower && arena.held_bytes() > 0);
        others.map(|(id, _)| id).filter(|_| self.rules.remap)
    }

    /// What would be reserved if the other arenas gave up their free chunks.
    pub(crate) fn reserved_after_lending(&self, borrower: ArenaId) -> Bytes {
        self.reserved() - self.lenders(borrower).map(|lender| self.sheddable(lender)).sum::<Bytes>()
    }

    /// What an arena could draw on if the host waited, and the others gave up their free chunks.
    pub(crate) fn utmost_supply(&self, id: ArenaId, ceiling: Bytes) -> Supply {
        let headroom = self.limit_under(ceiling).saturating_sub(self.reserved_after_lending(id));
        let supply = self.supply(id, 0, headroom);
        match self.capturing {
            true => supply,
            false => Supply {
                spare: supply.spare + self.arena(id).chunks.departing_count(),
                allowed: 0,
                evict: Evict::All,
                ..supply
            },
        }
    }

    /// More than any request in `pool` could get, without looking at a single span.
    pub fn upper_bound(&self, pool: PoolId) -> Bytes {
        let unused = |(id, arena): (ArenaId, &Arena)| match id.pool() != pool && arena.is_frozen() {
            _ if arena.is_asleep() => 0,
            true => arena.homeless_bytes(),
            false => arena.held_bytes() - arena.live_bytes(),
        };
        self.headroom() + self.arenas().map(unused).sum::<Bytes>()
    }
}
