//! The predictor: its gates, which need no lock, and then the planner's verdict.

use vmheap_planner::{PoolId, StreamId};

use super::{Asker, Books, Engine};
use crate::compaction::{Prediction, Rule};

impl Books {
    /// The asker's pool and stream. The gates were open just now, so no capture's pool is looked for.
    #[inline]
    fn place_of(&self, asker: Asker) -> (PoolId, StreamId) {
        (asker.pool.unwrap_or(PoolId::DEFAULT), self.streams.find_or_nobody(asker.stream))
    }
}

impl Engine {
    /// The rule among the first three that says no. It takes no lock.
    #[inline]
    pub(super) fn closed_gate(&self, sizes: &[u64]) -> Option<Rule> {
        if self.gates.shut.get() > 0 || sizes.iter().all(|&size| size == 0) {
            Some(Rule::Off)
        } else if self.ledger.most_reserved.get() < self.gates.reserved.get() {
            Some(Rule::LittleReserved)
        } else if self.ledger.allocated.get() < self.gates.allocated.get() {
            Some(Rule::LittleAllocated)
        } else {
            None
        }
    }

    #[inline]
    pub(crate) fn predict(&self, asker: Asker, sizes: &[u64]) -> Prediction {
        match self.closed_gate(sizes) {
            Some(rule) => Prediction::gated(rule),
            None => {
                self.lock().map_or(Prediction::gated(Rule::Off), |books| self.judge(&books, asker, sizes))
            }
        }
    }

    /// The answer of `predict` alone. Rules 3 and 4 are shortcuts to what the simulation would say,
    /// and rule 4 takes longer than it.
    #[inline]
    pub(crate) fn needs_compact(&self, asker: Asker, sizes: &[u64]) -> bool {
        let answer = |books: &Books| match self.config.try_allocate {
            true => {
                let (pool, stream) = books.place_of(asker);
                !books.space.fits(pool, stream, sizes)
            }
            false => self.judge(books, asker, sizes).needs_compact,
        };
        self.closed_gate(sizes).is_none() && self.lock().is_ok_and(|books| answer(&books))
    }

    pub(super) fn judge(&self, books: &Books, asker: Asker, sizes: &[u64]) -> Prediction {
        let (pool, stream) = books.place_of(asker);
        Prediction::new(books.space.judge(pool, stream, sizes, self.config.try_allocate))
    }

    pub(crate) fn try_alloc_batch(&self, asker: Asker, sizes: &[u64]) -> bool {
        let Ok(books) = self.lock() else { return false };
        let Ok(pool) = books.pool_for(asker) else { return false };
        let is_usable = books.lost.is_none() && books.pools[pool.index()].is_awake();
        is_usable && books.space.fits(pool, books.streams.find_or_nobody(asker.stream), sizes)
    }
}
