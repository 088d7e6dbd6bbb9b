//! Memory that C knows by its address.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;

use vmheap::Block;

use crate::arguments::{answer, size_list};
use crate::heap::{on, vmheap_heap};
use crate::registry;
use crate::status::vmheap_status::VMHEAP_UNKNOWN_POINTER;
use crate::status::{Failure, Result, run, vmheap_status};
use crate::stream::vmheap_stream;

/// Keeps the block until C frees its address.
#[inline]
pub(crate) fn hand_over(heap: *const vmheap_heap, block: Block) -> Result<*mut c_void> {
    let pointer = block.as_ptr().cast();
    if !block.is_empty() {
        let block = Arc::new(block);
        let mut registry = registry::lock();
        registry.find(heap)?.pointers.insert(block.address(), block);
    }
    Ok(pointer)
}

#[cold]
fn not_live(pointer: *const c_void) -> Failure {
    if pointer.is_null() {
        return Failure::null("pointer");
    }
    let message =
        format!("{pointer:p} starts no live block of this heap: it was freed already, or is foreign");
    Failure::new(VMHEAP_UNKNOWN_POINTER, message)
}

pub(crate) fn block_at(heap: *const vmheap_heap, pointer: *const c_void) -> Result<Arc<Block>> {
    let mut registry = registry::lock();
    registry.find(heap)?.pointers.get(&(pointer.addr() as u64)).cloned().ok_or_else(|| not_live(pointer))
}

#[inline]
fn take_block_at(heap: *const vmheap_heap, pointer: *const c_void) -> Result<Arc<Block>> {
    let mut registry = registry::lock();
    registry.find(heap)?.pointers.remove(&(pointer.addr() as u64)).ok_or_else(|| not_live(pointer))
}

/// Allocates `size` bytes for work on `stream`, making room if need be. The pointer is a multiple of 512.
/// Size 0 gives null, which is not to be freed.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_alloc(
    heap: *mut vmheap_heap,
    stream: *mut vmheap_stream,
    size: u64,
    pointer: Option<&mut MaybeUninit<*mut c_void>>,
) -> vmheap_status {
    answer(pointer, || hand_over(heap, on(heap, stream, |on| on.alloc(size))?))
}

/// Allocates all the sizes in order, or none.
///
/// # Safety
/// `sizes` and `pointers` each have `count` elements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmheap_alloc_batch(
    heap: *mut vmheap_heap,
    stream: *mut vmheap_stream,
    sizes: *const u64,
    count: usize,
    pointers: *mut *mut c_void,
) -> vmheap_status {
    run(|| {
        // SAFETY: the caller vouches for the array.
        let sizes = unsafe { size_list(sizes, count) }?;
        if count > 0 && pointers.is_null() {
            return Err(Failure::null("array for the pointers"));
        }
        for (nth, block) in on(heap, stream, |on| on.alloc_batch(sizes))?.into_iter().enumerate() {
            // SAFETY: there is a block for each size, and the caller has room for as many pointers.
            unsafe { pointers.add(nth).write(hand_over(heap, block)?) };
        }
        Ok(())
    })
}

/// Frees a pointer. The stream that allocated it can reuse it at once, unless another was recorded on it.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_free(heap: *mut vmheap_heap, pointer: *mut c_void) -> vmheap_status {
    run(|| take_block_at(heap, pointer).map(drop))
}

/// Frees a pointer that `current` may have used without saying so. Its own stream can reuse it at once, but
/// it changes stream, or is unmapped, only after the work now queued on `current`.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_free_from(
    heap: *mut vmheap_heap,
    pointer: *mut c_void,
    current: *mut vmheap_stream,
) -> vmheap_status {
    run(|| {
        let current = on(heap, current, |on| Ok(on.stream().clone()))?;
        match Arc::try_unwrap(take_block_at(heap, pointer)?) {
            Ok(block) => block.free_from(&current),
            // Another thread is in a call about it, and will be the one to free it.
            Err(shared) => shared.finish_on(&current)?,
        }
        Ok(())
    })
}

/// Declares that `stream` uses the memory until it is freed, as in PyTorch.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_record_stream(
    heap: *mut vmheap_heap,
    pointer: *mut c_void,
    stream: *mut vmheap_stream,
) -> vmheap_status {
    run(|| {
        let block = block_at(heap, pointer)?;
        on(heap, stream, |on| block.record_stream(on.stream()))
    })
}

/// Declares that the work queued on `stream` so far uses the memory, as in Paddle.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_finish_on(
    heap: *mut vmheap_heap,
    pointer: *mut c_void,
    stream: *mut vmheap_stream,
) -> vmheap_status {
    run(|| {
        let block = block_at(heap, pointer)?;
        on(heap, stream, |on| block.finish_on(on.stream()))
    })
}
