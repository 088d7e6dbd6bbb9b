//! Where a heap's state and lock live, and how its blocks keep the heap alive.
//!
//! A block must be able to free itself after every other handle to its heap has gone. If it held an `Arc`, each
//! allocation and each free would make a second atomic instruction besides the lock's. So blocks are counted under the
//! lock instead, and the heap holds one `Arc` to itself for all of them.
//!
//! A block then needs another way to reach the lock. The lock is in a [`StaticCell`] that is never freed, so a plain `'static`
//! reference will do. When a heap goes, its state is dropped, and the empty cell waits for the next heap. A process
//! thus keeps a few kilobytes for each heap that it has had at one time.
//!
//! # What must stay true
//!
//! - Each [`HeapRef`] has been counted once, and is released once.
//! - While any is counted, the engine is alive, and so its cell has not passed to another heap.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use once_cell::race::OnceBox;
use vmheap_planner::BlockId;

use super::lock::Lock;
use super::{Engine, Grant, Requester, State};
use crate::driver::fork::Process;
use crate::error::{Error, Result};

/// The first of all the cells that the process has made. The list grows without a lock, which a fork could leave held.
static CELLS: OnceBox<StaticCell> = OnceBox::new();

struct StaticCell {
    /// `None` between one heap and the next.
    contents: Lock<Option<Contents>>,
    process: Process,
    is_taken: AtomicBool,
    next: OnceBox<StaticCell>,
}

struct Contents {
    state: State,
    refs: RefCount,
}

/// How many [`HeapRef`]s there are.
#[derive(Default)]
struct RefCount {
    count: usize,
    /// It is there exactly while the count is not zero.
    engine: Option<Arc<Engine>>,
}

impl RefCount {
    #[inline(always)]
    fn add(&mut self, count: usize, engine: &Arc<Engine>) {
        if self.count == 0 && count > 0 {
            self.engine = Some(engine.clone());
        }
        self.count += count;
    }

    /// Returns the engine if that was the last. Drop it without the lock.
    #[inline(always)]
    #[must_use]
    fn remove_one(&mut self) -> Option<Arc<Engine>> {
        self.count -= 1;
        if self.count == 0 { self.engine.take() } else { None }
    }
}

/// Puts the heap out of service if it is dropped, which only a panic does.
struct PoisonOnPanic<'a>(&'a mut State);

impl Drop for PoisonOnPanic<'_> {
    fn drop(&mut self) {
        self.0.poison();
    }
}

impl StaticCell {
    fn new() -> Box<Self> {
        let (contents, process) = (Lock::new(None), Process::current());
        Box::new(Self { contents, process, is_taken: AtomicBool::new(false), next: OnceBox::new() })
    }

    /// The one place that takes a live heap's lock. `None` in a forked child, which must not take a lock whose holder
    /// may not have survived the fork.
    #[inline(always)]
    fn locked<T>(&self, call: impl FnOnce(&mut State, &mut RefCount) -> T) -> Option<T> {
        if !self.process.is_current() {
            return None;
        }
        let mut contents = self.contents.lock();
        let Contents { state, refs } = contents.as_mut().expect("a cell is filled while its heap lives");
        let guard = PoisonOnPanic(state);
        let result = call(guard.0, refs);
        std::mem::forget(guard);
        Some(result)
    }
}

/// An engine's own cell. Dropping this drops the state.
pub(super) struct StateCell(&'static StaticCell);

impl StateCell {
    /// It takes time in proportion to the number of heaps that are alive.
    pub(super) fn new(state: State) -> Self {
        let mut cell: &'static StaticCell = CELLS.get_or_init(StaticCell::new);
        while !cell.process.is_current() || cell.is_taken.swap(true, Acquire) {
            cell = cell.next.get_or_init(StaticCell::new);
        }
        *cell.contents.lock() = Some(Contents { state, refs: RefCount::default() });
        Self(cell)
    }

    pub(super) fn is_of_this_process(&self) -> bool {
        self.0.process.is_current()
    }

    /// Runs `call` under the lock, whatever the heap's health. `None` in a forked child.
    #[inline(always)]
    pub(super) fn locked<T>(&self, call: impl FnOnce(&mut State) -> T) -> Option<T> {
        self.0.locked(|state, _| call(state))
    }
}

impl Drop for StateCell {
    fn drop(&mut self) {
        if self.is_of_this_process() {
            let contents = self.0.contents.lock().take();
            self.0.is_taken.store(false, Release);
            drop(contents);
        }
    }
}

/// A block's reference to its heap. Whoever owns one must [release](Self::release) it.
pub(crate) struct HeapRef(&'static StaticCell);

impl HeapRef {
    /// Runs `take` under the lock, and if it succeeds makes `count` references in the same turn.
    #[inline(always)]
    pub(crate) fn count_if<T, F: FnOnce(&mut State) -> Option<T>>(
        engine: &Arc<Engine>,
        count: usize,
        take: F,
    ) -> Option<(T, HeapRefs)> {
        let taken = engine.state.0.locked(
            #[inline(always)]
            |state, refs| {
                let taken = take(state)?;
                refs.add(count, engine);
                Some(taken)
            },
        );
        Some((taken??, HeapRefs { cell: engine.state.0, left: count }))
    }

    /// The hot path of one allocation: [`State::take`], and a reference for the block.
    #[inline(always)]
    pub(crate) fn take_block(
        engine: &Arc<Engine>,
        requester: &Requester,
        size: u64,
    ) -> Option<(Self, Grant)> {
        let grant = take_and_count(engine, requester, size);
        grant.block().map(|_| (Self(engine.state.0), grant))
    }

    pub(crate) fn new(engine: &Arc<Engine>) -> Self {
        Self::count_many(engine, 1).take_one()
    }

    pub(crate) fn count_many(engine: &Arc<Engine>, count: usize) -> HeapRefs {
        // A forked child neither counts references nor releases them.
        engine.state.0.locked(|_, refs| refs.add(count, engine));
        HeapRefs { cell: engine.state.0, left: count }
    }

    pub(crate) fn is_to(&self, engine: &Engine) -> bool {
        std::ptr::eq(self.0, engine.state.0)
    }

    /// The engine, for any call but a free.
    pub(crate) fn engine(&self) -> Result<Arc<Engine>> {
        let engine = self.0.locked(|_, refs| refs.engine.clone()).ok_or(Error::Forked)?;
        Ok(engine.expect("a counted reference keeps the engine"))
    }

    /// Frees the owner's block if it has one, and gives up the reference, which must not be used again. A poisoned heap
    /// leaves the block alone.
    #[inline(always)]
    pub(crate) fn release(&mut self, block: Option<BlockId>) {
        match block {
            Some(block) => free_and_release(self.0, block),
            None => drop(self.0.locked(|_, refs| refs.remove_one())),
        }
    }
}

/// The grant is empty if no free span fits. Unlike an `Option`, that is returned in registers.
#[inline(never)]
fn take_and_count(engine: &Arc<Engine>, requester: &Requester, size: u64) -> Grant {
    match HeapRef::count_if(engine, 1, |state| state.take(*requester, size)) {
        Some(((block, address), _)) => Grant::new(block, address),
        None => Grant::EMPTY,
    }
}

/// It takes its arguments by value, so that the caller's block can stay in registers.
#[inline(never)]
fn free_and_release(cell: &StaticCell, block: BlockId) {
    // It is declared out here so that the engine is dropped without the lock, even after a panic.
    let mut engine = None;
    cell.locked(|state, refs| {
        engine = refs.remove_one();
        if state.try_free(block).is_none() && !state.is_poisoned() {
            state.free_and_report(block);
            if engine.is_none() && state.journal.has_undelivered_events() {
                // Another thread may free the last block as soon as the lock is free.
                engine.clone_from(&refs.engine);
            }
        }
    });
    if let Some(engine) = engine {
        engine.deliver_events();
    }
}

/// References that have been counted. Each must be [taken](Self::take_one).
pub(crate) struct HeapRefs {
    cell: &'static StaticCell,
    left: usize,
}

impl HeapRefs {
    #[inline(always)]
    pub(crate) fn take_one(&mut self) -> HeapRef {
        self.left = self.left.checked_sub(1).expect("a reference has been counted for each block");
        HeapRef(self.cell)
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};
    use std::sync::atomic::AtomicU64;
    use std::sync::atomic::Ordering::Relaxed;
    use std::sync::{Arc, Barrier};
    use std::thread;

    use crate::{Block, Config, EventKind, Heap};

    fn heap() -> Heap {
        Heap::sim(Config::default()).unwrap()
    }

    #[test]
    fn a_heap_lasts_exactly_as_long_as_its_last_block_however_that_was_made() {
        let ways: [fn(&Heap) -> Vec<Block>; 5] = [
            |heap| vec![heap.alloc(0).unwrap()],
            |heap| vec![heap.alloc(512).unwrap(), heap.alloc(512).unwrap()],
            |heap| heap.alloc_batch(vec![512, 0, 4 << 20]).unwrap(),
            |heap| {
                drop(heap.alloc(512).unwrap());
                heap.alloc_batch(vec![512, 0, 512]).unwrap()
            },
            |heap| {
                let pool = heap.new_pool().unwrap();
                let saved = pool.on(heap.default_stream()).alloc_batch([512, 512]).unwrap();
                let checkpoint = pool.checkpoint().unwrap();
                drop(saved);
                pool.restore(&checkpoint).unwrap()
            },
        ];
        for allocate in ways {
            let heap = heap();
            let (mut blocks, engine) = (allocate(&heap), Arc::downgrade(&heap.engine));
            drop(heap);
            blocks.truncate(1);
            assert_eq!(engine.strong_count(), 1);
            drop(blocks);
            assert_eq!(engine.strong_count(), 0);
        }
    }

    #[test]
    fn a_block_that_is_gone_or_was_never_made_does_not_keep_its_heap() {
        let heap = heap();
        heap.alloc(512).unwrap().into_raw().unwrap();
        heap.alloc(512).unwrap().free_from(heap.default_stream());
        assert!(heap.alloc(u64::MAX).is_err() && heap.alloc_batch([512, u64::MAX]).is_err());
        assert!(heap.alloc_batch([]).unwrap().is_empty());
        assert_eq!((heap.memory_allocated(), Arc::strong_count(&heap.engine)), (512, 1));
    }

    #[test]
    fn a_poisoned_heap_goes_with_its_last_block() {
        let heap = heap();
        let (block, engine) = (heap.alloc(512).unwrap(), Arc::downgrade(&heap.engine));
        heap.engine.state.locked(|state| state.poison());
        drop((heap, block));
        assert_eq!(engine.strong_count(), 0);
    }

    #[test]
    fn a_free_that_panics_still_lets_go_of_its_heap() {
        let heap = heap();
        let (block, engine) = (heap.alloc(512).unwrap(), Arc::downgrade(&heap.engine));
        heap.engine.edit(|state| state.free(block.id().unwrap())).unwrap();
        drop(heap);
        assert!(catch_unwind(AssertUnwindSafe(|| drop(block))).is_err());
        assert_eq!(engine.strong_count(), 0);
    }

    #[test]
    fn heaps_that_come_and_go_use_the_same_cells() {
        // Other tests take cells meanwhile, but only a few at a time.
        let mut cells: Vec<_> = (0..1000).map(|_| std::ptr::from_ref(heap().engine.state.0)).collect();
        cells.sort_unstable();
        cells.dedup();
        assert!(cells.len() < 500, "{} cells", cells.len());
    }

    #[test]
    fn threads_that_race_to_free_the_last_block_report_every_free_to_its_own_heap() {
        const THREADS: u64 = 3;
        for _ in 0..100 {
            let (first, frees) = (heap(), Arc::new(AtomicU64::new(0)));
            let heard = frees.clone();
            let count = move |event: &crate::Event| {
                heard.fetch_add(matches!(event.kind, EventKind::Free { .. }).into(), Relaxed);
            };
            let _subscription = first.listen(count).unwrap();
            let blocks = first.alloc_batch([512; THREADS as usize]).unwrap();
            let (engine, start) = (Arc::downgrade(&first.engine), &Barrier::new(THREADS as usize));
            drop(first);
            thread::scope(|scope| {
                for block in blocks {
                    scope.spawn(move || {
                        start.wait();
                        drop(block);
                        let next = heap();
                        let _own = next.alloc(512).unwrap();
                        assert_eq!((next.stats().frees, next.memory_allocated()), (0, 512));
                    });
                }
            });
            assert_eq!((frees.load(Relaxed), engine.strong_count()), (THREADS, 0));
        }
    }
}
