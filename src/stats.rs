//! What a heap holds, the driver work that it has done, and what that work gained and cost.

use vmheap_planner::{Cost, Prices};

/// A number of bytes, and the most that it has been since the last reset.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Now.
    pub current: u64,
    /// The most.
    pub peak: u64,
}

/// A heap's memory. `requested <= allocated <= active`, and `active <= reserved` unless a pool is asleep.
///
/// It is read without the lock: each figure is true, but while other threads allocate they may not
/// all be of one moment. An [`Event`](crate::Event)'s are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// What live blocks asked for.
    pub requested: Usage,
    /// What they got, after rounding.
    pub allocated: Usage,
    /// Allocated, plus freed blocks that await a stream or a graph.
    pub active: Usage,
    /// Physical memory held.
    pub reserved: Usage,
    /// Non-empty blocks ever allocated.
    pub allocations: u64,
    /// Those freed.
    pub frees: u64,
    /// Requests that ran out of memory.
    pub failures: u64,
}

/// Which of the figures in [`Stats`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields of the same names say it")]
pub enum Metric {
    Requested,
    Allocated,
    Active,
    Reserved,
}

/// Driver work, counted where the heap calls the driver.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Work {
    /// Chunks created.
    pub created: u64,
    /// Chunks mapped.
    pub mapped: u64,
    /// Chunks unmapped.
    pub unmapped: u64,
    /// Chunks released.
    pub released: u64,
    /// Memory mapped again, by whatever route: all bytes mapped, less the growth of peak reserved. That includes growing
    /// back after a trim, which [`Metrics::defrag_remapped_bytes`] leaves out.
    pub remapped_bytes: u64,
    /// Bytes copied to move blocks.
    pub copied_bytes: u64,
    /// Times that the heap made the host wait for the device.
    pub host_waits: u64,
    /// Times that it made a stream wait for another.
    pub stream_waits: u64,
    /// Events that it recorded.
    pub events_recorded: u64,
    /// The time that all this takes at the configured [`Prices`](crate::Prices). Not measured.
    pub modelled_ms: f64,
}

impl Work {
    pub(crate) fn new(cost: &Cost, grown: u64, events_recorded: u64, prices: &Prices) -> Self {
        let Cost { created, mapped, unmapped, released, copied_bytes, host_waits, stream_waits, .. } = *cost;
        let (remapped_bytes, modelled_ms) =
            (cost.mapped_bytes.saturating_sub(grown), prices.micros(cost) / 1000.0);
        Self {
            created,
            mapped,
            unmapped,
            released,
            remapped_bytes,
            copied_bytes,
            host_waits,
            stream_waits,
            events_recorded,
            modelled_ms,
        }
    }

    /// The work done after `earlier` was read from the same heap.
    #[must_use]
    pub fn since(&self, earlier: &Self) -> Self {
        Self {
            created: self.created.saturating_sub(earlier.created),
            mapped: self.mapped.saturating_sub(earlier.mapped),
            unmapped: self.unmapped.saturating_sub(earlier.unmapped),
            released: self.released.saturating_sub(earlier.released),
            remapped_bytes: self.remapped_bytes.saturating_sub(earlier.remapped_bytes),
            copied_bytes: self.copied_bytes.saturating_sub(earlier.copied_bytes),
            host_waits: self.host_waits.saturating_sub(earlier.host_waits),
            stream_waits: self.stream_waits.saturating_sub(earlier.stream_waits),
            events_recorded: self.events_recorded.saturating_sub(earlier.events_recorded),
            modelled_ms: (self.modelled_ms - earlier.modelled_ms).max(0.0),
        }
    }
}

/// The figures that say whether vmheap helped a job, and what it cost. From [`Heap::metrics`](crate::Heap::metrics).
///
/// They are all of one moment, and have the same names in C and Python. Each is a single number, so they can go straight
/// to a metrics system. Those described as totals never fall.
///
/// ```
/// const GIB: u64 = 1 << 30;
/// let heap = vmheap::Heap::sim(vmheap::Config::default().with_capacity(4 * GIB))?;
/// let [a, _b, c, _d] = heap.alloc_batch([GIB; 4])?;
/// drop((a, c));
/// let _large = heap.alloc(2 * GIB)?;
/// assert_eq!(heap.metrics().rescued_requests, 1);
/// # Ok::<(), vmheap::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Metrics {
    /// The most that the heap may reserve.
    pub capacity_bytes: u64,
    /// Physical memory held.
    pub reserved_bytes: u64,
    /// The most of that since the peaks were reset.
    pub peak_reserved_bytes: u64,
    /// Bytes in live blocks, after rounding.
    pub allocated_bytes: u64,
    /// The most of those since the peaks were reset.
    pub peak_allocated_bytes: u64,
    /// Bytes in freed blocks that a stream or a graph may still be using.
    pub awaiting_bytes: u64,
    /// Free bytes that share a chunk with something else, and so cannot be remapped or given back.
    pub stranded_bytes: u64,
    /// The total of non-empty blocks allocated.
    pub allocations: u64,
    /// The total of requests that ran out of memory.
    pub failures: u64,
    /// The total of requests that only defragmenting could serve: no free span held them, and the heap could not have
    /// grown by enough. A batch counts once.
    pub rescued_requests: u64,
    /// The total of calls that moved free chunks or blocks to make room, whether asked to or for an allocation.
    pub compactions: u64,
    /// The total of bytes in free chunks that the driver mapped at a new address. Unlike [`Work::remapped_bytes`], it
    /// leaves out memory that was given back, by a trim or a sleep, and later taken again.
    pub defrag_remapped_bytes: u64,
    /// The total of bytes copied to move blocks.
    pub copied_bytes: u64,
    /// The total of movable blocks that were given another address.
    pub moved_blocks: u64,
    /// The total of times that the heap made the host wait for the device.
    pub host_waits: u64,
    /// The total of times that it made a stream wait for another.
    pub stream_waits: u64,
    /// The total of stalls: calls to the heap that spent time in the driver, or waited for the device.
    pub stalls: u64,
    /// The total measured time in the driver's calls that create, map, unmap, release, copy or count memory.
    pub driver_seconds: f64,
    /// The total measured time for which the host waited for the device.
    pub wait_seconds: f64,
    /// The most of both that one call has taken since the peaks were reset.
    pub longest_stall_seconds: f64,
}
