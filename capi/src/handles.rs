//! The objects that C holds, by handle.
//!
//! A handle is never followed as a pointer. It is a kind, a slot's index and that slot's generation, so a
//! stale, foreign or made-up one is an error. No operation takes a lock, which also makes `fork` harmless.
//!
//! ```text
//! handle:       | 0x76 (8) | kind (4) | generation (28) | index (24) |
//! slot's state: | generation (32) | live (1) | borrowers (31) |
//! ```
//!
//! A call *borrows* the object, by adding itself to the slot's state if the generation is the handle's and
//! the slot is live. Destroying a handle only clears `live`. Whoever then ends the last borrow drops the
//! object and frees the slot, under the next generation. So a call that races with a destroy either fails
//! cleanly or finishes first, and a destroy never waits, not even when a listener makes it in mid-call.
//!
//! What must stay true:
//! - The object is written only by a thread that has the slot to itself: one that has just taken it from a
//!   free list, or has ended the last borrow of a slot that is not live.
//! - A slot's generation only rises. When it has none left, the slot is not used again.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Mutex, PoisonError};

use crate::status::vmheap_status::{VMHEAP_OUT_OF_MEMORY, VMHEAP_UNKNOWN_POINTER};
use crate::status::{Failure, Result};

const INDEX_BITS: u32 = 24;
const GENERATION_BITS: u32 = 28;
const KIND_SHIFT: u32 = INDEX_BITS + GENERATION_BITS;
/// No address and no small integer begins with this byte.
const PREFIX: u64 = 0x76 << 56;
const LAST_GENERATION: u64 = (1 << GENERATION_BITS) - 1;

const LIVE: u64 = 1 << 31;
const BORROWERS: u64 = LIVE - 1;

/// Threads share out this many free lists, so that those of different GPUs do not contend for one.
const FREE_LISTS: usize = 16;

/// What a handle stands for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Kind {
    Heap,
    Stream,
    Block,
    Movable,
    Pin,
    Pool,
    Checkpoint,
    Capture,
    Graph,
    Guard,
    Listener,
    Recorder,
    Import,
    Registration,
}

/// The objects of type `T`, which C knows as pointers to `C`.
pub(crate) struct Table<C, T> {
    kind: Kind,
    slots: boxcar::Vec<Slot<T>>,
    free_lists: [FreeList; FREE_LISTS],
    c_type: PhantomData<fn() -> C>,
}

/// It has a cache line to itself, since every call on its object writes `state`.
#[repr(align(64))]
struct Slot<T> {
    state: AtomicU64,
    object: UnsafeCell<Option<T>>,
    /// While the slot is in a free list, the link to the next one.
    next_free: AtomicU32,
    /// The free list of the thread that made it, to which it always returns.
    free_list: usize,
}

// SAFETY: any thread may read the object or drop it, and `state` keeps those two apart.
unsafe impl<T: Send + Sync> Sync for Slot<T> {}

/// A lock-free stack. The low half links to the top slot, as its index plus one. The high half counts the
/// pops, so that a pop cannot succeed with the link of a slot that has left and come back meanwhile.
#[repr(align(64))]
struct FreeList(AtomicU64);

/// Keeps an object alive during a call.
pub(crate) struct Borrowed<'a, C, T> {
    table: &'a Table<C, T>,
    slot: &'a Slot<T>,
    index: u32,
}

impl<C, T> Table<C, T> {
    pub(crate) const fn new(kind: Kind) -> Self {
        assert!((kind as u64) < 1 << (56 - KIND_SHIFT), "a handle has no bits for another kind");
        let free_lists = [const { FreeList(AtomicU64::new(0)) }; FREE_LISTS];
        Self { kind, slots: boxcar::Vec::new(), free_lists, c_type: PhantomData }
    }

    pub(crate) fn insert(&self, object: T) -> Result<*mut C> {
        let free_list = free_list_of_this_thread();
        let index = match self.pop_free(free_list) {
            Some(index) => index,
            None => self.add_slot(free_list)?,
        };
        let slot = &self.slots[index];
        // SAFETY: the slot is new or just out of a free list, so it is not live and nobody else has it.
        unsafe { *slot.object.get() = Some(object) };
        let generation = slot.state.load(Relaxed) >> 32;
        slot.state.store(generation << 32 | LIVE, Release);
        let handle = self.tag() | generation << INDEX_BITS | index as u64;
        Ok(std::ptr::without_provenance_mut(handle as usize))
    }

    #[inline]
    pub(crate) fn borrow(&self, handle: *const C) -> Result<Borrowed<'_, C, T>> {
        let bits = handle.addr() as u64;
        let index = (bits % (1 << INDEX_BITS)) as u32;
        let live_state = (bits >> INDEX_BITS & LAST_GENERATION) << 32 | LIVE;
        if bits >> KIND_SHIFT == self.tag() >> KIND_SHIFT
            && let Some(slot) = self.slots.get(index as usize)
        {
            let add_borrower = |state| (state & !BORROWERS == live_state).then_some(state + 1);
            if slot.state.fetch_update(Acquire, Relaxed, add_borrower).is_ok() {
                return Ok(Borrowed { table: self, slot, index });
            }
        }
        Err(self.unknown(handle))
    }

    /// Makes the handle stale. The object is dropped with the result, or after the calls that still use it.
    pub(crate) fn remove(&self, handle: *const C) -> Result<Borrowed<'_, C, T>> {
        let borrowed = self.borrow(handle)?;
        let another_thread_was_first = borrowed.slot.state.fetch_and(!LIVE, Relaxed) & LIVE == 0;
        if another_thread_was_first {
            return Err(self.unknown(handle));
        }
        Ok(borrowed)
    }

    #[inline]
    fn tag(&self) -> u64 {
        PREFIX | (self.kind as u64) << KIND_SHIFT
    }

    #[cold]
    fn unknown(&self, handle: *const C) -> Failure {
        let name = self.name();
        if handle.is_null() {
            return Failure::null(&name);
        }
        let message = format!("{handle:p} is no live {name}: it is gone already, or never was one");
        Failure::new(VMHEAP_UNKNOWN_POINTER, message)
    }

    fn name(&self) -> String {
        format!("{:?}", self.kind).to_lowercase()
    }

    #[cold]
    fn add_slot(&self, free_list: usize) -> Result<usize> {
        let (state, next_free) = Default::default();
        let index = self.slots.push(Slot { state, object: UnsafeCell::new(None), next_free, free_list });
        if index >> INDEX_BITS != 0 {
            let message = format!("the process has all the {} handles that there are", self.name());
            return Err(Failure::new(VMHEAP_OUT_OF_MEMORY, message));
        }
        Ok(index)
    }

    fn pop_free(&self, free_list: usize) -> Option<usize> {
        let index_of_top = |list: u64| (list as u32 as usize).checked_sub(1);
        let before = self.free_lists[free_list].0.fetch_update(Acquire, Acquire, |list| {
            let next = self.slots[index_of_top(list)?].next_free.load(Relaxed);
            Some(((list >> 32) + 1) << 32 | u64::from(next))
        });
        index_of_top(before.ok()?)
    }

    fn push_free(&self, slot: &Slot<T>, index: u32) {
        let pushed = self.free_lists[slot.free_list].0.fetch_update(Release, Relaxed, |list| {
            slot.next_free.store(list as u32, Relaxed);
            Some(list >> 32 << 32 | u64::from(index + 1))
        });
        debug_assert!(pushed.is_ok());
    }
}

fn free_list_of_this_thread() -> usize {
    static THREADS: AtomicUsize = AtomicUsize::new(0);
    thread_local!(static FREE_LIST: usize = THREADS.fetch_add(1, Relaxed) % FREE_LISTS);
    FREE_LIST.with(|list| *list)
}

impl<C, T> Borrowed<'_, C, T> {
    /// Drops the object and frees the slot.
    ///
    /// # Safety
    /// The caller has ended the last borrow, and the slot is not live.
    #[inline(never)]
    unsafe fn vacate(&self, generation: u64) {
        // SAFETY: nobody has a borrow, and nobody can get one until the slot has been inserted into again.
        let object = unsafe { (*self.slot.object.get()).take() };
        if generation < LAST_GENERATION {
            self.slot.state.store((generation + 1) << 32, Relaxed);
            self.table.push_free(self.slot, self.index);
        }
        // Last, because it may wait for the device, or run a listener that calls back.
        drop(object);
    }
}

impl<C, T> Deref for Borrowed<'_, C, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the object is not written while the slot has a borrower.
        unsafe { &*self.slot.object.get() }.as_ref().expect("a borrowed slot has an object")
    }
}

impl<C, T> Drop for Borrowed<'_, C, T> {
    #[inline]
    fn drop(&mut self) {
        let state = self.slot.state.fetch_sub(1, AcqRel);
        if state & (LIVE | BORROWERS) == 1 {
            // SAFETY: the state was that of a slot which is not live, with this as its only borrower.
            unsafe { self.vacate(state >> 32) };
        }
    }
}

/// An object that is consumed by the call which destroys its handle.
pub(crate) struct TakeOnce<T>(Mutex<Option<T>>);

impl<T> TakeOnce<T> {
    pub(crate) fn new(object: T) -> Self {
        Self(Mutex::new(Some(object)))
    }

    /// Only for the caller whose `Table::remove` succeeded, so the lock is never contended.
    pub(crate) fn take(&self) -> T {
        let mut object = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        object.take().expect("a handle is removed only once")
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::thread;

    use super::*;

    #[test]
    fn a_handle_is_good_only_in_its_own_table_and_generation() {
        let (heaps, pools) = (Table::<(), u32>::new(Kind::Heap), Table::<(), u32>::new(Kind::Pool));
        let (old, pool) = (heaps.insert(1).unwrap(), pools.insert(2).unwrap());
        assert!(heaps.borrow(pool).is_err());
        assert!(heaps.borrow(old.wrapping_byte_add(1)).is_err());

        assert_eq!(*heaps.remove(old).unwrap(), 1);
        let new = heaps.insert(3).unwrap();
        assert_eq!(heaps.slots.count(), 1);
        assert!(heaps.borrow(old).is_err() && heaps.remove(old).is_err());
        assert_eq!(*heaps.borrow(new).unwrap(), 3);
    }

    #[test]
    fn an_object_that_is_destroyed_in_mid_call_lasts_until_the_call_ends() {
        let (table, object) = (Table::<(), _>::new(Kind::Heap), Arc::new(()));
        let handle = table.insert(object.clone()).unwrap();
        let call = table.borrow(handle).unwrap();
        table.remove(handle).unwrap();
        assert!(table.borrow(handle).is_err());
        assert_eq!(Arc::strong_count(&object), 2);
        drop(call);
        assert_eq!(Arc::strong_count(&object), 1);
    }

    #[test]
    fn a_slot_with_no_generation_left_is_not_used_again() {
        let table = Table::<(), u32>::new(Kind::Block);
        let first = table.insert(0).unwrap();
        table.remove(first).unwrap();
        table.slots[0].state.store(LAST_GENERATION << 32, Relaxed);
        let last = table.insert(1).unwrap();
        assert_eq!(*table.remove(last).unwrap(), 1);

        table.insert(2).unwrap();
        assert_eq!(table.slots.count(), 2);
        assert!(table.borrow(first).is_err() && table.borrow(last).is_err());
    }

    #[test]
    fn racing_threads_destroy_each_object_once_and_never_see_another() {
        const THREADS: usize = 4;
        const ROUNDS: usize = 20_000;
        // Each object learns its own handle, and holds a share of `alive`.
        let table = Table::<(), (AtomicUsize, Arc<()>)>::new(Kind::Block);
        let (alive, newest, destroyed) = (Arc::new(()), AtomicUsize::new(0), AtomicUsize::new(0));
        let destroy = |handle| {
            if table.remove(std::ptr::without_provenance(handle)).is_ok() {
                destroyed.fetch_add(1, Relaxed);
            }
        };
        thread::scope(|scope| {
            for _ in 0..THREADS {
                scope.spawn(|| {
                    for _ in 0..ROUNDS {
                        let own = table.insert((AtomicUsize::new(0), alive.clone())).unwrap();
                        table.borrow(own).unwrap().0.store(own.addr(), Relaxed);
                        let other = newest.swap(own.addr(), AcqRel);
                        if let Ok(object) = table.borrow(std::ptr::without_provenance(other)) {
                            destroy(other);
                            assert_eq!(object.0.load(Relaxed), other);
                        }
                        destroy(own.addr());
                    }
                });
            }
        });
        assert_eq!((destroyed.into_inner(), Arc::strong_count(&alive)), (THREADS * ROUNDS, 1));
        assert!(table.slots.count() <= THREADS * (THREADS + 1));
    }
}
