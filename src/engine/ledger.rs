//! The counters behind the statistics.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::stats::{Metric, Stats, Usage};

/// A number that is written under the heap's lock and read without it. With one writer at a time,
/// an update needs no atomic instruction.
#[derive(Debug, Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub(crate) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    #[inline]
    pub(crate) fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    #[inline]
    pub(crate) fn add(&self, amount: u64) {
        self.set(self.get() + amount);
    }
}

#[derive(Debug, Default)]
pub(crate) struct Gauge {
    current: Counter,
    peak: Counter,
}

impl Gauge {
    #[inline]
    pub(crate) fn get(&self) -> u64 {
        self.current.get()
    }

    #[inline]
    pub(crate) fn set(&self, bytes: u64) {
        self.current.set(bytes);
        self.peak.set(self.peak.get().max(bytes));
    }

    #[inline]
    pub(crate) fn add(&self, bytes: u64) {
        self.set(self.get() + bytes);
    }

    #[inline]
    pub(crate) fn subtract(&self, bytes: u64) {
        self.current.set(self.get() - bytes);
    }

    pub(crate) fn reset_peak(&self) {
        self.peak.set(self.get());
    }

    fn usage(&self) -> Usage {
        let current = self.get();
        Usage { current, peak: self.peak.get().max(current) }
    }
}

/// The live side of [`Stats`].
#[derive(Debug, Default)]
pub(crate) struct Ledger {
    pub(crate) requested: Gauge,
    pub(crate) allocated: Gauge,
    pub(crate) active: Gauge,
    pub(crate) reserved: Gauge,
    pub(crate) allocations: Counter,
    pub(crate) frees: Counter,
    pub(crate) failures: Counter,
    /// The predictor's own peak, which no reset touches.
    pub(crate) most_reserved: Counter,
}

impl Ledger {
    #[inline]
    pub(crate) fn allocate(&self, requested: u64, size: u64) {
        self.requested.add(requested);
        self.allocated.add(size);
        self.active.add(size);
        self.allocations.add(1);
    }

    /// The block stays active until the caller says otherwise.
    #[inline]
    pub(crate) fn free(&self, requested: u64, size: u64) {
        self.requested.subtract(requested);
        self.allocated.subtract(size);
        self.frees.add(1);
    }

    pub(crate) fn reserve(&self, bytes: u64) {
        self.reserved.add(bytes);
        self.most_reserved.set(self.most_reserved.get().max(self.reserved.get()));
    }

    pub(crate) fn gauge(&self, metric: Metric) -> &Gauge {
        match metric {
            Metric::Requested => &self.requested,
            Metric::Allocated => &self.allocated,
            Metric::Active => &self.active,
            Metric::Reserved => &self.reserved,
        }
    }

    pub(crate) fn read(&self) -> Stats {
        Stats {
            requested: self.requested.usage(),
            allocated: self.allocated.usage(),
            active: self.active.usage(),
            reserved: self.reserved.usage(),
            allocations: self.allocations.get(),
            frees: self.frees.get(),
            failures: self.failures.get(),
        }
    }
}
