//! The external block interface: memory that another library owns through a handle.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;

use crate::arguments::answer;
use crate::heap::{on, vmheap_heap};
use crate::registry;
use crate::status::{run, vmheap_status};
use crate::stream::vmheap_stream;

/// Memory owned through a handle, which keeps the heap's memory alive even past `vmheap_heap_destroy`.
/// Unlike an address, a handle is never used again, so a second free is always caught.
pub struct vmheap_block;

/// Allocates a block. Size 0 gives a handle too, whose pointer is null.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_block_alloc(
    heap: *mut vmheap_heap,
    stream: *mut vmheap_stream,
    size: u64,
    block: Option<&mut MaybeUninit<*mut vmheap_block>>,
) -> vmheap_status {
    answer(block, || Ok(registry::add(Arc::new(on(heap, stream, |on| on.external().alloc(size))?))))
}

/// Its first byte, which never moves.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_block_pointer(
    block: *mut vmheap_block,
    pointer: Option<&mut MaybeUninit<*mut c_void>>,
) -> vmheap_status {
    answer(pointer, || Ok(registry::get(block)?.as_ptr().cast()))
}

/// The size that was asked for.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_block_size(
    block: *mut vmheap_block,
    size: Option<&mut MaybeUninit<u64>>,
) -> vmheap_status {
    answer(size, || Ok(registry::get(block)?.size()))
}

/// Declares that `stream`, which may not be null, uses the block until it is freed.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_block_record_stream(
    block: *mut vmheap_block,
    stream: *mut vmheap_stream,
) -> vmheap_status {
    run(|| Ok(registry::get(block)?.record_stream(&registry::get(stream)?)?))
}

/// Frees the block.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_block_free(block: *mut vmheap_block) -> vmheap_status {
    run(|| registry::take(block).map(drop))
}
