//! The predictor, and making room.

use std::mem::MaybeUninit;
use std::time::Duration;

use vmheap::{Budget, Compaction, NoCompact, Prediction};

use crate::arguments::{Growing, answer, answer_struct, size_list};
use crate::handles::{Kind, Table};
use crate::heap::{HEAPS, on, vmheap_heap};
use crate::pool::{POOLS, vmheap_pool};
use crate::stats::vmheap_work;
use crate::status::{run, vmheap_status};
use crate::stream::vmheap_stream;

/// Holds off compaction.
pub struct vmheap_guard;

static GUARDS: Table<vmheap_guard, NoCompact> = Table::new(Kind::Guard);

/// For a limit of a budget: there is none.
pub const VMHEAP_UNLIMITED: u64 = 0xffff_ffff_ffff_ffff;

fn budget(max_copied_bytes: u64, max_modelled_us: u64) -> Budget {
    let mut budget = Budget::default();
    if max_copied_bytes != VMHEAP_UNLIMITED {
        budget = budget.copied_bytes(max_copied_bytes);
    }
    if max_modelled_us != VMHEAP_UNLIMITED {
        budget = budget.modelled_time(Duration::from_micros(max_modelled_us));
    }
    budget
}

/// What the predictor says of a batch, and why. The figures are 0 where rule 0, 1 or 2 decided.
#[repr(C)]
pub struct vmheap_prediction {
    /// The answer.
    pub needs_compact: bool,
    /// The number of the rule that gave it, as in the operator guide.
    pub rule: u32,
    /// The rounded total requested.
    pub requested_bytes: u64,
    /// The stream's largest free span.
    pub largest_free_bytes: u64,
}

impl Growing for vmheap_prediction {
    const NAME: &str = "vmheap_prediction";
    const FIRST_SIZE: usize = 24;
}

impl From<Prediction> for vmheap_prediction {
    fn from(prediction: Prediction) -> Self {
        Self {
            needs_compact: prediction.needs_compact,
            rule: prediction.rule.number().into(),
            requested_bytes: prediction.requested_bytes,
            largest_free_bytes: prediction.largest_free_bytes,
        }
    }
}

/// What making room did or, from `vmheap_plan`, would do.
#[repr(C)]
pub struct vmheap_compaction {
    /// The request now fits.
    pub fits: bool,
    /// Bytes in the free chunks that changed address.
    pub relocated_bytes: u64,
    /// The stream's largest free span before.
    pub largest_free_before: u64,
    /// The same afterwards.
    pub largest_free_after: u64,
    /// Reserved bytes before.
    pub reserved_before: u64,
    /// The same afterwards.
    pub reserved_after: u64,
    /// What it cost.
    pub work: vmheap_work,
    /// The rounded total that room was wanted for, or 0 if no sizes were given.
    pub requested_bytes: u64,
    /// Bytes of movable blocks that were copied.
    pub copied_bytes: u64,
    /// Movable blocks that changed address.
    pub moved_blocks: u64,
}

impl Growing for vmheap_compaction {
    const NAME: &str = "vmheap_compaction";
    const FIRST_SIZE: usize = 120;
}

impl From<Compaction> for vmheap_compaction {
    fn from(report: Compaction) -> Self {
        Self {
            fits: report.fits,
            relocated_bytes: report.relocated_bytes,
            largest_free_before: report.largest_free_before,
            largest_free_after: report.largest_free_after,
            reserved_before: report.reserved_before,
            reserved_after: report.reserved_after,
            work: report.work.into(),
            requested_bytes: report.requested_bytes,
            copied_bytes: report.work.copied_bytes,
            moved_blocks: report.moved_blocks,
        }
    }
}

/// Whether to call `vmheap_compact_for` before allocating `sizes`. Allocation makes room by itself, so this
/// only chooses when to pay.
///
/// # Safety
/// `sizes` has `count` elements, and `prediction` has `prediction_size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmheap_predict(
    heap: *mut vmheap_heap,
    stream: *mut vmheap_stream,
    sizes: *const u64,
    count: usize,
    prediction: *mut vmheap_prediction,
    prediction_size: usize,
) -> vmheap_status {
    // SAFETY: the caller vouches for the array and the struct.
    unsafe {
        answer_struct(prediction, prediction_size, || {
            let sizes = size_list(sizes, count)?;
            on(heap, stream, |on| Ok(on.predict(sizes).into()))
        })
    }
}

/// Whether allocating `sizes` in order would find a free span every time. It changes nothing.
///
/// # Safety
/// `sizes` has `count` elements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmheap_try_alloc_batch(
    heap: *mut vmheap_heap,
    stream: *mut vmheap_stream,
    sizes: *const u64,
    count: usize,
    fits: Option<&mut MaybeUninit<bool>>,
) -> vmheap_status {
    answer(fits, || {
        // SAFETY: the caller vouches for the array.
        let sizes = unsafe { size_list(sizes, count) }?;
        on(heap, stream, |on| Ok(on.try_alloc_batch(sizes)))
    })
}

/// What `vmheap_compact_for` would cost and gain. It changes nothing, and takes time in proportion to the number
/// of blocks.
///
/// # Safety
/// `sizes` has `count` elements, and `report` has `report_size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmheap_plan(
    heap: *mut vmheap_heap,
    stream: *mut vmheap_stream,
    sizes: *const u64,
    count: usize,
    report: *mut vmheap_compaction,
    report_size: usize,
) -> vmheap_status {
    // SAFETY: the caller vouches for the array and the struct.
    unsafe {
        answer_struct(report, report_size, || {
            let sizes = size_list(sizes, count)?;
            on(heap, stream, |on| on.plan(sizes)).map(Into::into)
        })
    }
}

/// Makes room for `sizes` now. If there is none to be made, the call succeeds and `fits` is false.
///
/// # Safety
/// `sizes` has `count` elements, and `report` has `report_size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmheap_compact_for(
    heap: *mut vmheap_heap,
    stream: *mut vmheap_stream,
    sizes: *const u64,
    count: usize,
    report: *mut vmheap_compaction,
    report_size: usize,
) -> vmheap_status {
    let any = VMHEAP_UNLIMITED;
    // SAFETY: the caller vouches for the array and the struct.
    unsafe { vmheap_compact_for_within(heap, stream, sizes, count, any, any, report, report_size) }
}

/// `vmheap_compact_for`, unless it would copy more bytes, or take more microseconds by the cost model, than these
/// limits. Then it does nothing, and `fits` is false. Either limit may be `VMHEAP_UNLIMITED`.
///
/// # Safety
/// `sizes` has `count` elements, and `report` has `report_size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmheap_compact_for_within(
    heap: *mut vmheap_heap,
    stream: *mut vmheap_stream,
    sizes: *const u64,
    count: usize,
    max_copied_bytes: u64,
    max_modelled_us: u64,
    report: *mut vmheap_compaction,
    report_size: usize,
) -> vmheap_status {
    let budget = budget(max_copied_bytes, max_modelled_us);
    // SAFETY: the caller vouches for the array and the struct.
    unsafe {
        answer_struct(report, report_size, || {
            let sizes = size_list(sizes, count)?;
            on(heap, stream, |on| on.compact_for_within(sizes, budget)).map(Into::into)
        })
    }
}

/// Gathers as much free memory as it can into one span, without growing.
///
/// # Safety
/// `report` has `report_size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmheap_compact(
    heap: *mut vmheap_heap,
    stream: *mut vmheap_stream,
    report: *mut vmheap_compaction,
    report_size: usize,
) -> vmheap_status {
    // SAFETY: the caller vouches for the struct.
    unsafe { vmheap_compact_within(heap, stream, VMHEAP_UNLIMITED, VMHEAP_UNLIMITED, report, report_size) }
}

/// Gathers as much free memory as it can while copying at most `max_copied_bytes`, and taking at most
/// `max_modelled_us` microseconds by the cost model. Either may be `VMHEAP_UNLIMITED`. The next call goes on from there.
///
/// # Safety
/// `report` has `report_size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmheap_compact_within(
    heap: *mut vmheap_heap,
    stream: *mut vmheap_stream,
    max_copied_bytes: u64,
    max_modelled_us: u64,
    report: *mut vmheap_compaction,
    report_size: usize,
) -> vmheap_status {
    let budget = budget(max_copied_bytes, max_modelled_us);
    let compact = || on(heap, stream, |on| on.compact_within(budget)).map(Into::into);
    // SAFETY: the caller vouches for the struct.
    unsafe { answer_struct(report, report_size, compact) }
}

/// Another handle to the pool's heap, with which the calls that allocate, predict or make room act in the pool.
/// The other calls act on the whole heap. Give it up with `vmheap_heap_destroy`, which then frees no pointer.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_pool_as_heap(
    pool: *mut vmheap_pool,
    heap: Option<&mut MaybeUninit<*mut vmheap_heap>>,
) -> vmheap_status {
    answer(heap, || {
        let entry = POOLS.borrow(pool)?;
        HEAPS.insert(HEAPS.borrow(entry.heap())?.in_pool(entry.pool.clone()))
    })
}

/// The largest request that would succeed now, by any route.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_available(
    heap: *mut vmheap_heap,
    stream: *mut vmheap_stream,
    bytes: Option<&mut MaybeUninit<u64>>,
) -> vmheap_status {
    answer(bytes, || on(heap, stream, |on| on.available()))
}

/// While any guard lives, the predictor says no and no block moves. Growing and remapping go on.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_no_compact(
    heap: *mut vmheap_heap,
    guard: Option<&mut MaybeUninit<*mut vmheap_guard>>,
) -> vmheap_status {
    answer(guard, || GUARDS.insert(HEAPS.borrow(heap)?.heap.no_compact()))
}

/// Ends a guard.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_guard_destroy(guard: *mut vmheap_guard) -> vmheap_status {
    run(|| GUARDS.remove(guard).map(drop))
}
