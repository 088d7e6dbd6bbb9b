//! Statistics.

use std::mem::MaybeUninit;

use vmheap::{Breakdown, Metrics, SizeClass, Stats, Tally, Usage, Work};

use crate::arguments::{Growing, answer, answer_struct};
use crate::heap::{HEAPS, vmheap_heap};
use crate::status::{run, vmheap_status};

/// A number of bytes. It is part of other structs, so it never grows.
#[repr(C)]
pub struct vmheap_usage {
    /// Now.
    pub current: u64,
    /// The most since the last reset.
    pub peak: u64,
}

/// A heap's memory.
#[repr(C)]
pub struct vmheap_stats {
    /// What live blocks asked for.
    pub requested: vmheap_usage,
    /// What they got, after rounding.
    pub allocated: vmheap_usage,
    /// Allocated, plus freed blocks that await a stream or a graph.
    pub active: vmheap_usage,
    /// Physical memory held.
    pub reserved: vmheap_usage,
    /// Non-empty blocks ever allocated.
    pub allocations: u64,
    /// Those freed.
    pub frees: u64,
    /// Requests that ran out of memory.
    pub failures: u64,
}

impl Growing for vmheap_stats {
    const NAME: &str = "vmheap_stats";
    const FIRST_SIZE: usize = 88;
}

/// Driver work. It is part of another struct, so it never grows.
#[repr(C)]
pub struct vmheap_work {
    /// Chunks created.
    pub created: u64,
    /// Chunks mapped.
    pub mapped: u64,
    /// Chunks unmapped.
    pub unmapped: u64,
    /// Chunks released.
    pub released: u64,
    /// Bytes mapped beyond the growth of peak reserved.
    pub remapped_bytes: u64,
    /// Times that the heap made the host wait for the device.
    pub host_waits: u64,
    /// Times that it made a stream wait for another.
    pub stream_waits: u64,
    /// Events that it recorded.
    pub events_recorded: u64,
    /// The time that all this takes by the cost model. Not measured.
    pub modelled_ms: f64,
}

/// A figure that rises and falls. It is part of other structs, so it never grows.
#[repr(C)]
pub struct vmheap_tally {
    /// Now.
    pub current: u64,
    /// The most since the last reset.
    pub peak: u64,
    /// The sum of all its rises.
    pub added: u64,
    /// The sum of all its falls.
    pub removed: u64,
}

/// The figures for a range of sizes. It is part of another struct, so it never grows.
#[repr(C)]
pub struct vmheap_size_class {
    /// Live pointers.
    pub blocks: vmheap_tally,
    /// Their bytes, after rounding.
    pub allocated_bytes: vmheap_tally,
    /// Their bytes, before rounding.
    pub requested_bytes: vmheap_tally,
    /// Live pointers, and freed ones that await a stream or a graph.
    pub active_blocks: vmheap_tally,
    /// The bytes of those.
    pub active_bytes: vmheap_tally,
    /// Physical memory held.
    pub reserved_bytes: vmheap_tally,
    /// Runs of mapped addresses.
    pub segments: vmheap_tally,
    /// Runs of free bytes.
    pub free_spans: vmheap_tally,
    /// Free bytes that share a chunk with a block, and so cannot be given back.
    pub stranded_bytes: vmheap_tally,
}

/// A heap's pointers and memory by size, as PyTorch's `memory_stats` has them. Sleeping pools are left out.
#[repr(C)]
pub struct vmheap_breakdown {
    /// All sizes.
    pub all: vmheap_size_class,
    /// Up to 1 MiB.
    pub small: vmheap_size_class,
    /// The rest.
    pub large: vmheap_size_class,
}

impl Growing for vmheap_breakdown {
    const NAME: &str = "vmheap_breakdown";
    const FIRST_SIZE: usize = 864;
}

/// The figures that say whether vmheap helped a job, and what it cost. Those described as totals never fall.
#[repr(C)]
pub struct vmheap_metrics {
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
    /// The total of bytes in free chunks that the driver mapped at a new address. Unlike `remapped_bytes`, it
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

impl Growing for vmheap_metrics {
    const NAME: &str = "vmheap_metrics";
    const FIRST_SIZE: usize = 160;
}

impl From<Metrics> for vmheap_metrics {
    fn from(metrics: Metrics) -> Self {
        Self {
            capacity_bytes: metrics.capacity_bytes,
            reserved_bytes: metrics.reserved_bytes,
            peak_reserved_bytes: metrics.peak_reserved_bytes,
            allocated_bytes: metrics.allocated_bytes,
            peak_allocated_bytes: metrics.peak_allocated_bytes,
            awaiting_bytes: metrics.awaiting_bytes,
            stranded_bytes: metrics.stranded_bytes,
            allocations: metrics.allocations,
            failures: metrics.failures,
            rescued_requests: metrics.rescued_requests,
            compactions: metrics.compactions,
            defrag_remapped_bytes: metrics.defrag_remapped_bytes,
            copied_bytes: metrics.copied_bytes,
            moved_blocks: metrics.moved_blocks,
            host_waits: metrics.host_waits,
            stream_waits: metrics.stream_waits,
            stalls: metrics.stalls,
            driver_seconds: metrics.driver_seconds,
            wait_seconds: metrics.wait_seconds,
            longest_stall_seconds: metrics.longest_stall_seconds,
        }
    }
}

impl From<Tally> for vmheap_tally {
    fn from(tally: Tally) -> Self {
        Self { current: tally.current, peak: tally.peak, added: tally.added, removed: tally.removed }
    }
}

impl From<SizeClass> for vmheap_size_class {
    fn from(class: SizeClass) -> Self {
        Self {
            blocks: class.blocks.into(),
            allocated_bytes: class.allocated_bytes.into(),
            requested_bytes: class.requested_bytes.into(),
            active_blocks: class.active_blocks.into(),
            active_bytes: class.active_bytes.into(),
            reserved_bytes: class.reserved_bytes.into(),
            segments: class.segments.into(),
            free_spans: class.free_spans.into(),
            stranded_bytes: class.stranded_bytes.into(),
        }
    }
}

impl From<Breakdown> for vmheap_breakdown {
    fn from(breakdown: Breakdown) -> Self {
        Self { all: breakdown.all.into(), small: breakdown.small.into(), large: breakdown.large.into() }
    }
}

impl From<Usage> for vmheap_usage {
    fn from(usage: Usage) -> Self {
        Self { current: usage.current, peak: usage.peak }
    }
}

impl From<Stats> for vmheap_stats {
    fn from(stats: Stats) -> Self {
        Self {
            requested: stats.requested.into(),
            allocated: stats.allocated.into(),
            active: stats.active.into(),
            reserved: stats.reserved.into(),
            allocations: stats.allocations,
            frees: stats.frees,
            failures: stats.failures,
        }
    }
}

impl From<Work> for vmheap_work {
    fn from(work: Work) -> Self {
        Self {
            created: work.created,
            mapped: work.mapped,
            unmapped: work.unmapped,
            released: work.released,
            remapped_bytes: work.remapped_bytes,
            host_waits: work.host_waits,
            stream_waits: work.stream_waits,
            events_recorded: work.events_recorded,
            modelled_ms: work.modelled_ms,
        }
    }
}

/// Reads the statistics, without waiting for the heap's lock.
///
/// # Safety
/// `stats` has `stats_size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmheap_get_stats(
    heap: *mut vmheap_heap,
    stats: *mut vmheap_stats,
    stats_size: usize,
) -> vmheap_status {
    // SAFETY: the caller vouches for the struct.
    unsafe { answer_struct(stats, stats_size, || Ok(HEAPS.borrow(heap)?.heap.stats().into())) }
}

/// Reads the statistics by size, in constant time.
///
/// # Safety
/// `breakdown` has `breakdown_size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmheap_get_breakdown(
    heap: *mut vmheap_heap,
    breakdown: *mut vmheap_breakdown,
    breakdown_size: usize,
) -> vmheap_status {
    // SAFETY: the caller vouches for the struct.
    unsafe { answer_struct(breakdown, breakdown_size, || Ok(HEAPS.borrow(heap)?.heap.breakdown().into())) }
}

/// `vmheap_get_breakdown`, whose peaks then start again from the current values. Those of `vmheap_get_stats`
/// go on.
///
/// # Safety
/// `breakdown` has `breakdown_size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmheap_take_breakdown(
    heap: *mut vmheap_heap,
    breakdown: *mut vmheap_breakdown,
    breakdown_size: usize,
) -> vmheap_status {
    let take = || Ok(HEAPS.borrow(heap)?.heap.take_breakdown().into());
    // SAFETY: the caller vouches for the struct.
    unsafe { answer_struct(breakdown, breakdown_size, take) }
}

/// Reads the metrics, all of one moment, in constant time.
///
/// # Safety
/// `metrics` has `metrics_size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmheap_get_metrics(
    heap: *mut vmheap_heap,
    metrics: *mut vmheap_metrics,
    metrics_size: usize,
) -> vmheap_status {
    // SAFETY: the caller vouches for the struct.
    unsafe { answer_struct(metrics, metrics_size, || Ok(HEAPS.borrow(heap)?.heap.metrics().into())) }
}

/// The driver work done so far.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_get_work(
    heap: *mut vmheap_heap,
    work: Option<&mut MaybeUninit<vmheap_work>>,
) -> vmheap_status {
    answer(work, || Ok(HEAPS.borrow(heap)?.heap.work().into()))
}

/// Sets each peak to its current value, and the longest stall to zero.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_reset_peaks(heap: *mut vmheap_heap) -> vmheap_status {
    run(|| HEAPS.borrow(heap).map(|entry| entry.heap.reset_peaks()))
}
