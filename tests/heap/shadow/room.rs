//! The steps that make room or give it back: trimming, compaction and sleep.

use vmheap::{Compaction, Sleep, Work};

use super::{Limit, Shadow, Who, counts, stamps};

impl Shadow {
    pub(super) fn trim(&mut self) {
        let before = self.heap.memory_reserved();
        assert_eq!(self.heap.trim().unwrap(), before - self.heap.memory_reserved());
        assert_eq!(self.heap.memory_reserved(), self.chunks_in_use(), "trim left a wholly free chunk");
    }

    /// Checks a report against its budget and against what the heap counted.
    fn check_report(&mut self, who: Who, report: &Compaction, limit: Limit, before: &Work) {
        assert_eq!(counts(report.work), counts(self.heap.work().since(before)));
        assert_eq!(report.reserved_after, self.heap.memory_reserved());
        assert!(limit.bytes.is_none_or(|most| report.work.copied_bytes <= most), "{report}");
        assert!(limit.micros.is_none_or(|most| report.work.modelled_ms <= most as f64 / 1000.0), "{report}");
        self.check_unmappings();
        self.follow_moves(who);
    }

    pub fn compact(&mut self, who: Who, limit: Limit) -> Compaction {
        let before = self.heap.work();
        let report = self.on(who).compact_within(limit.budget()).unwrap();
        self.check_report(who, &report, limit, &before);
        assert!(report.reserved_after <= report.reserved_before, "gathering grew the heap");
        report
    }

    pub(super) fn compact_for(&mut self, who: Who, sizes: &[u64], limit: Limit) {
        let before = self.heap.work();
        let plan = self.on(who).plan(sizes).unwrap();
        assert_eq!(counts(self.heap.work()), counts(before), "planning did work");
        let report = self.on(who).compact_for_within(sizes, limit.budget()).unwrap();
        self.check_report(who, &report, limit, &before);
        assert!(plan.fits || !report.fits, "{plan} but {report}");
        if limit.bytes.is_none() && limit.micros.is_none() {
            assert_eq!(plan.fits, report.fits, "{plan} but {report}");
        }
        assert!(report.fits || report.work.copied_bytes == 0, "blocks moved in vain: {report}");
        assert!(!report.fits || self.alloc(who, sizes, false), "it was said to fit");
    }

    pub(super) fn sleep(&mut self, pool: usize, save: bool) {
        let was_asleep = self.pools[pool].is_asleep();
        let slept = self.pools[pool].sleep(if save { Sleep::SaveContents } else { Sleep::DiscardContents });
        assert_eq!(slept.is_ok(), pool > 0 && self.pins.iter().all(|pin| pin.pool != pool), "{slept:?}");
        assert_eq!(slept.is_ok(), self.pools[pool].is_asleep());
        self.blank[pool] |= slept.is_ok() && !was_asleep && !save;
    }

    pub(super) fn wake(&mut self, pool: usize) {
        if let Err(error) = self.pools[pool].wake() {
            let oom = error.as_out_of_memory().expect("only memory can run out");
            assert!(self.pools[pool].is_asleep());
            assert!(oom.requested + self.chunks_in_use() > self.setup.capacity, "it could have woken: {oom}");
        } else if std::mem::take(&mut self.blank[pool]) && self.is_host {
            for tenant in self.blocks.iter().filter(|tenant| tenant.pool == pool) {
                // SAFETY: the block is live, and its pool has just woken.
                unsafe { stamps::write(self.history.range(tenant.stay), tenant.stay) };
            }
        }
    }
}
