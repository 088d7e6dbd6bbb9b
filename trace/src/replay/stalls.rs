//! Tells which calls of a replay stalled, from the heap's count of its work before and after each.

use vmheap::{Heap, Work};

use super::outcome::{Forecast, Stall};

/// The heap just before a call that may have to make room.
pub(super) struct Before {
    work: Work,
    peak_reserved_bytes: u64,
    allocated_bytes: u64,
}

impl Before {
    pub(super) fn read(heap: &Heap) -> Self {
        let stats = heap.stats();
        Self {
            work: heap.work(),
            peak_reserved_bytes: stats.reserved.peak,
            allocated_bytes: stats.allocated.current,
        }
    }

    /// The stall of the call that has been made since, if it had one.
    pub(super) fn stall(self, heap: &Heap, line: u32, forecast: Forecast) -> Option<Stall> {
        let work = heap.work().since(&self.work);
        if work.mapped == 0 && work.copied_bytes == 0 && work.host_waits == 0 {
            return None;
        }
        Some(Stall {
            line,
            forecast,
            is_compaction: work.mapped > work.created || work.copied_bytes > 0,
            modelled_ms: work.modelled_ms,
            peak_reserved_bytes: self.peak_reserved_bytes,
            allocated_bytes: self.allocated_bytes,
        })
    }
}
