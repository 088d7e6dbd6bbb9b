//! Pools: their memory, sleep and checkpoints.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;

use vmheap::{Pool, Sleep};

use crate::arguments::answer;
use crate::heap::{heap_of, on, vmheap_heap};
use crate::memory::hand_over;
use crate::registry;
use crate::status::{run, vmheap_status};
use crate::stream::vmheap_stream;

/// Addresses of their own, sharing a heap's capacity.
pub struct vmheap_pool;

/// A pool's live pointers at one moment.
pub struct vmheap_checkpoint;

#[derive(Clone)]
pub(crate) struct PoolEntry {
    pub(crate) pool: Pool,
    heap: usize,
}

impl PoolEntry {
    pub(crate) fn heap(&self) -> *const vmheap_heap {
        std::ptr::without_provenance(self.heap)
    }
}

/// Makes a pool.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_pool_create(
    heap: *mut vmheap_heap,
    pool: Option<&mut MaybeUninit<*mut vmheap_pool>>,
) -> vmheap_status {
    answer(pool, || Ok(registry::add(PoolEntry { pool: heap_of(heap)?.new_pool()?, heap: heap.addr() })))
}

/// Gives up the handle, and the pool's free memory unless a graph needs it. Its pointers stay valid.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_pool_destroy(pool: *mut vmheap_pool) -> vmheap_status {
    run(|| registry::take(pool).map(drop))
}

/// The number by which spans and events name it. The heap's default pool is 0.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_pool_id(pool: *mut vmheap_pool, id: Option<&mut MaybeUninit<u64>>) -> vmheap_status {
    answer(id, || Ok(registry::get(pool)?.pool.id()))
}

/// `vmheap_alloc` in a pool. Free the pointer with `vmheap_free`.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_pool_alloc(
    pool: *mut vmheap_pool,
    stream: *mut vmheap_stream,
    size: u64,
    pointer: Option<&mut MaybeUninit<*mut c_void>>,
) -> vmheap_status {
    answer(pointer, || {
        let entry = registry::get(pool)?;
        hand_over(entry.heap(), on(entry.heap(), stream, |on| entry.pool.on(on.stream()).alloc(size))?)
    })
}

/// `vmheap_trim` for one pool.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_pool_trim(
    pool: *mut vmheap_pool,
    released: Option<&mut MaybeUninit<u64>>,
) -> vmheap_status {
    answer(released, || Ok(registry::get(pool)?.pool.trim()?))
}

/// Waits for the device and gives back the pool's physical memory. Its addresses stay, but nothing may touch
/// them until it wakes. With `save_contents`, the bytes wait in host memory.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_pool_sleep(pool: *mut vmheap_pool, save_contents: bool) -> vmheap_status {
    let contents = if save_contents { Sleep::SaveContents } else { Sleep::DiscardContents };
    run(|| Ok(registry::get(pool)?.pool.sleep(contents)?))
}

/// Backs the same addresses with memory again. If it fails, the pool is still asleep and nothing is lost.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_pool_wake(pool: *mut vmheap_pool) -> vmheap_status {
    run(|| Ok(registry::get(pool)?.pool.wake()?))
}

/// Whether it is asleep.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_pool_is_asleep(
    pool: *mut vmheap_pool,
    asleep: Option<&mut MaybeUninit<bool>>,
) -> vmheap_status {
    answer(asleep, || Ok(registry::get(pool)?.pool.is_asleep()))
}

/// Saves which of the pool's pointers are live. While it lives, every address of the pool keeps its memory.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_checkpoint_create(
    pool: *mut vmheap_pool,
    checkpoint: Option<&mut MaybeUninit<*mut vmheap_checkpoint>>,
) -> vmheap_status {
    answer(checkpoint, || {
        let entry = registry::get(pool)?;
        let saved = Arc::new(entry.pool.checkpoint()?);
        Ok(registry::add((entry, saved)))
    })
}

/// Makes the saved pointers live again, without their contents. Free the newer ones first: if one is in the
/// way, nothing is restored.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_checkpoint_restore(checkpoint: *mut vmheap_checkpoint) -> vmheap_status {
    run(|| {
        let (entry, saved) = registry::get(checkpoint)?;
        entry.pool.restore(&saved)?.into_iter().try_for_each(|block| hand_over(entry.heap(), block).map(drop))
    })
}

/// Forgets a checkpoint.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_checkpoint_destroy(checkpoint: *mut vmheap_checkpoint) -> vmheap_status {
    run(|| registry::take(checkpoint).map(drop))
}
