//! Work that no fence covers: replays of graphs that have been dropped, and the work of eager streams
//! that missed a fence. A wait for the whole device pays for it all, as soon as no capture is open.

use vmheap_planner::PoolId;

use super::Session;
use super::capture::GraphRecord;
use crate::error::Result;

#[derive(Debug, Default)]
pub(super) struct Debts {
    /// A replay of these may still be running.
    dropped: Vec<GraphRecord>,
    /// Sessions that have taken some of those, and are waiting for the device.
    paying: u32,
    missed_fences: u64,
    /// How many of those a wait for the device has covered.
    covered_fences: u64,
}

impl Debts {
    pub(super) fn drop_graph(&mut self, graph: GraphRecord) {
        self.dropped.push(graph);
    }

    pub(super) fn miss_fence(&mut self) {
        self.missed_fences += 1;
    }

    /// Whether a dropped graph has yet to unfreeze `pool`, whose record must stay until then.
    pub(super) fn concern(&self, pool: PoolId) -> bool {
        self.paying > 0 || self.dropped.iter().any(|record| record.pool == pool)
    }

    fn are_due(&self) -> bool {
        !self.dropped.is_empty() || self.missed_fences > self.covered_fences
    }
}

impl Session<'_> {
    pub(super) fn pay_debts(&mut self) -> Result<()> {
        while !self.books.space.capturing && self.books.debts.are_due() {
            self.pay_debts_so_far()?;
        }
        Ok(())
    }

    fn pay_debts_so_far(&mut self) -> Result<()> {
        let debts = &mut self.books.debts;
        let (dropped, missed) = (std::mem::take(&mut debts.dropped), debts.missed_fences);
        debts.paying += 1;
        let waited = self.wait_for_device();
        let debts = &mut self.books.debts;
        debts.paying -= 1;
        if let Err(error) = waited {
            debts.dropped.extend(dropped);
            return Err(error);
        }
        debts.covered_fences = debts.covered_fences.max(missed);
        for GraphRecord { pool, kept } in dropped {
            kept.into_iter().for_each(|block| self.books.space.set_held(block, false));
            if pool != PoolId::DEFAULT {
                self.books.space.set_frozen(pool, false);
            }
        }
        self.note_reusable();
        Ok(())
    }
}
