//! Pins, which hold a block still for work on a stream.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;

use vmheap::Pinned;

use crate::arguments::answer;
use crate::handles::{Kind, Table};
use crate::heap::{vmheap_heap, with_stream};
use crate::memory::address_of;
use crate::status::{Result, run, vmheap_status};
use crate::stream::{STREAMS, vmheap_stream};

/// A block held still for work on one stream. Queue that work before `vmheap_unpin`. The memory stays valid
/// until then, even if the block is freed, or the stream's or the heap's handle is destroyed.
pub struct vmheap_pinned;

/// Each DLPack tensor that is made of a pin holds another share of it.
pub(crate) static PINS: Table<vmheap_pinned, Arc<Pinned>> = Table::new(Kind::Pin);

pub(crate) fn insert(pinned: Pinned) -> Result<*mut vmheap_pinned> {
    PINS.insert(Arc::new(pinned))
}

/// Lends a pointer's memory to `stream`, until `vmheap_unpin`. The first pin on a stream other than the one that
/// allocated it makes `stream` wait for that one.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_pin(
    heap: *mut vmheap_heap,
    pointer: *mut c_void,
    stream: *mut vmheap_stream,
    pinned: Option<&mut MaybeUninit<*mut vmheap_pinned>>,
) -> vmheap_status {
    answer(pinned, || {
        let address = address_of(pointer)?;
        insert(with_stream(heap, stream, |heap, stream| heap.raw(address).pin(stream))?)
    })
}

/// The block's first byte while the pin lasts, or null if the block is empty.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_pinned_pointer(
    pinned: *mut vmheap_pinned,
    pointer: Option<&mut MaybeUninit<*mut c_void>>,
) -> vmheap_status {
    answer(pointer, || Ok(PINS.borrow(pinned)?.as_ptr().cast()))
}

/// The size that was asked for.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_pinned_size(
    pinned: *mut vmheap_pinned,
    size: Option<&mut MaybeUninit<u64>>,
) -> vmheap_status {
    answer(size, || Ok(PINS.borrow(pinned)?.size()))
}

/// Readies the pin for code that will not say which streams it uses: its end then waits for the work of every
/// stream of the GPU. Unless `consumer` is null, that stream waits for the work so far on the pin's stream.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_pinned_share(
    pinned: *mut vmheap_pinned,
    consumer: *mut vmheap_stream,
) -> vmheap_status {
    run(|| share(&*PINS.borrow(pinned)?, consumer))
}

pub(crate) fn share(pinned: &Pinned, consumer: *const vmheap_stream) -> Result<()> {
    if consumer.is_null() {
        return Ok(pinned.share(None)?);
    }
    Ok(pinned.share(Some(&*STREAMS.borrow(consumer)?))?)
}

/// Ends the pin, and does not wait. The block moves, or its memory is reused, only after the work that has been
/// queued on the pin's stream so far. If there are DLPack tensors of the pin, it ends with the last of them.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_unpin(pinned: *mut vmheap_pinned) -> vmheap_status {
    run(|| PINS.remove(pinned).map(drop))
}
