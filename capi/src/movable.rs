//! Movable blocks: memory that compaction may copy elsewhere, and that has an address only while it is pinned.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::{PoisonError, RwLock, RwLockReadGuard};

use vmheap::{Movable, Stream};

use crate::arguments::{answer, size_list};
use crate::handles::{Kind, Table};
use crate::heap::{HEAPS, on, vmheap_heap};
use crate::pin::{self, vmheap_pinned};
use crate::status::{Failure, Result, run, vmheap_status};
use crate::stream::{STREAMS, vmheap_stream};

/// Memory that compaction may move whenever it is not pinned, so only a pin tells its address. It keeps the
/// heap's memory alive even past `vmheap_heap_destroy`.
pub struct vmheap_movable;

static MOVABLES: Table<vmheap_movable, MovableEntry> = Table::new(Kind::Movable);

struct MovableEntry {
    /// Only `vmheap_movable_write` needs it exclusively.
    block: RwLock<Movable>,
    /// What a null stream means, also once the heap's handle is gone.
    default_stream: Stream,
}

impl MovableEntry {
    fn block(&self) -> RwLockReadGuard<'_, Movable> {
        self.block.read().unwrap_or_else(PoisonError::into_inner)
    }
}

fn insert(heap: *const vmheap_heap, block: Movable) -> Result<*mut vmheap_movable> {
    let default_stream = HEAPS.borrow(heap)?.heap.default_stream().clone();
    MOVABLES.insert(MovableEntry { block: RwLock::new(block), default_stream })
}

/// Allocates a movable block, making room if need be. Size 0 gives a handle too.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_movable_alloc(
    heap: *mut vmheap_heap,
    stream: *mut vmheap_stream,
    size: u64,
    movable: Option<&mut MaybeUninit<*mut vmheap_movable>>,
) -> vmheap_status {
    answer(movable, || insert(heap, on(heap, stream, |on| on.alloc_movable(size))?))
}

/// Allocates a movable block for each size, in order, or none.
///
/// # Safety
/// `sizes` and `movables` each have `count` elements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmheap_movable_alloc_batch(
    heap: *mut vmheap_heap,
    stream: *mut vmheap_stream,
    sizes: *const u64,
    count: usize,
    movables: *mut *mut vmheap_movable,
) -> vmheap_status {
    run(|| {
        // SAFETY: the caller vouches for the array.
        let sizes = unsafe { size_list(sizes, count) }?;
        if count > 0 && movables.is_null() {
            return Err(Failure::null("array for the movable blocks"));
        }
        let mut handles = Vec::with_capacity(count);
        for block in on(heap, stream, |on| on.alloc_movable_batch(sizes))? {
            match insert(heap, block) {
                Ok(handle) => handles.push(handle),
                Err(failure) => {
                    handles.into_iter().for_each(|handle| drop(MOVABLES.remove(handle)));
                    return Err(failure);
                }
            }
        }
        for (nth, handle) in handles.into_iter().enumerate() {
            // SAFETY: there is a handle for each size, and the caller has room for as many.
            unsafe { movables.add(nth).write(handle) };
        }
        Ok(())
    })
}

/// The size that was asked for.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_movable_size(
    movable: *mut vmheap_movable,
    size: Option<&mut MaybeUninit<u64>>,
) -> vmheap_status {
    answer(size, || Ok(MOVABLES.borrow(movable)?.block().size()))
}

/// Holds the block still for work on `stream`, until `vmheap_unpin`. That work comes after every earlier move.
/// A null stream is the heap's default stream.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_movable_pin(
    movable: *mut vmheap_movable,
    stream: *mut vmheap_stream,
    pinned: Option<&mut MaybeUninit<*mut vmheap_pinned>>,
) -> vmheap_status {
    answer(pinned, || {
        let entry = MOVABLES.borrow(movable)?;
        let stream = if stream.is_null() { &entry.default_stream } else { &*STREAMS.borrow(stream)? };
        pin::insert(entry.block().pin(stream)?)
    })
}

/// Copies `count` bytes at `offset` to the host, after the work of the block's own stream, and waits for them.
///
/// # Safety
/// `into` has `count` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmheap_movable_read(
    movable: *mut vmheap_movable,
    offset: u64,
    into: *mut c_void,
    count: usize,
) -> vmheap_status {
    run(|| {
        let entry = MOVABLES.borrow(movable)?;
        let block = entry.block();
        if !has_bytes_to_copy(&block, offset, into, count)? {
            return Ok(());
        }
        // SAFETY: the caller has `count` bytes, which are initialised before a slice is made of them.
        let into = unsafe {
            into.write_bytes(0, count);
            std::slice::from_raw_parts_mut(into.cast(), count)
        };
        Ok(block.read(offset, into)?)
    })
}

/// Copies `count` bytes from the host to `offset`, after the work of the block's own stream, and waits for them.
///
/// # Safety
/// `from` has `count` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmheap_movable_write(
    movable: *mut vmheap_movable,
    offset: u64,
    from: *const c_void,
    count: usize,
) -> vmheap_status {
    run(|| {
        let entry = MOVABLES.borrow(movable)?;
        let mut block = entry.block.write().unwrap_or_else(PoisonError::into_inner);
        if !has_bytes_to_copy(&block, offset, from, count)? {
            return Ok(());
        }
        // SAFETY: the caller has `count` bytes.
        Ok(block.write(offset, unsafe { std::slice::from_raw_parts(from.cast(), count) })?)
    })
}

/// Checks a copy's arguments before the caller's buffer is touched.
fn has_bytes_to_copy(block: &Movable, offset: u64, buffer: *const c_void, count: usize) -> Result<bool> {
    if offset.checked_add(count as u64).is_none_or(|end| end > block.size()) {
        let message = format!("{count} bytes at {offset} are outside a block of {}", block.size());
        return Err(vmheap::Error::InvalidArgument(message).into());
    }
    if count > 0 && buffer.is_null() {
        return Err(Failure::null("buffer"));
    }
    Ok(count > 0)
}

/// Frees the block. If it is pinned, its memory stays where it is, and goes to nobody, until the last unpin.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_movable_free(movable: *mut vmheap_movable) -> vmheap_status {
    run(|| MOVABLES.remove(movable).map(drop))
}
