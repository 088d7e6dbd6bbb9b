//! The external block interface: memory that another library owns through a handle.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use vmheap::Block;

use crate::arguments::answer;
use crate::handles::{Kind, Table};
use crate::heap::{on, vmheap_heap};
use crate::pin::{self, vmheap_pinned};
use crate::status::{run, vmheap_status};
use crate::stream::{STREAMS, vmheap_stream};

/// Memory owned through a handle, which keeps the heap's memory alive even past `vmheap_heap_destroy`.
/// Unlike an address, a handle is never used again, so a second free is always caught.
pub struct vmheap_block;

pub(crate) static BLOCKS: Table<vmheap_block, Block> = Table::new(Kind::Block);

/// Allocates a block. Size 0 gives a handle too, whose pointer is null.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_block_alloc(
    heap: *mut vmheap_heap,
    stream: *mut vmheap_stream,
    size: u64,
    block: Option<&mut MaybeUninit<*mut vmheap_block>>,
) -> vmheap_status {
    answer(block, || BLOCKS.insert(on(heap, stream, |on| on.external().alloc(size))?))
}

/// Its first byte, which never moves.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_block_pointer(
    block: *mut vmheap_block,
    pointer: Option<&mut MaybeUninit<*mut c_void>>,
) -> vmheap_status {
    answer(pointer, || Ok(BLOCKS.borrow(block)?.as_ptr().cast()))
}

/// The size that was asked for.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_block_size(
    block: *mut vmheap_block,
    size: Option<&mut MaybeUninit<u64>>,
) -> vmheap_status {
    answer(size, || Ok(BLOCKS.borrow(block)?.size()))
}

/// Declares that `stream`, which may not be null, uses the block until it is freed.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_block_record_stream(
    block: *mut vmheap_block,
    stream: *mut vmheap_stream,
) -> vmheap_status {
    run(|| Ok(BLOCKS.borrow(block)?.record_stream(&*STREAMS.borrow(stream)?)?))
}

/// `vmheap_pin` for a block. `stream` may not be null.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_block_pin(
    block: *mut vmheap_block,
    stream: *mut vmheap_stream,
    pinned: Option<&mut MaybeUninit<*mut vmheap_pinned>>,
) -> vmheap_status {
    answer(pinned, || pin::insert(BLOCKS.borrow(block)?.pin(&*STREAMS.borrow(stream)?)?))
}

/// Frees the block.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_block_free(block: *mut vmheap_block) -> vmheap_status {
    run(|| BLOCKS.remove(block).map(drop))
}
