//! Many threads on one heap of host memory, with its contents checked.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{scope, yield_now};

use vmheap::{Heap, Movable, Pinned, Sleep};

use crate::support::{KIB, MIB, PAGE, config};

/// Writes `tag` all along a block, or checks that it is there.
fn sign(pinned: &Pinned, tag: u64, check: bool) {
    for offset in (0..pinned.size()).step_by(256 * KIB as usize).chain([pinned.size() - 8]) {
        // SAFETY: it is an aligned word of a pinned block that only this thread uses.
        let word = unsafe { &mut *pinned.as_ptr().add(offset as usize).cast::<u64>() };
        assert!(!check || *word == tag + offset, "a block lost its contents");
        *word = tag + offset;
    }
}

/// Keeps three blocks alive on a stream of its own, and checks all of them in each round.
fn churn(heap: &Heap, thread: u64, rounds: u64, keep_pinned: bool) {
    let stream = heap.new_stream().unwrap();
    let mut live: VecDeque<(Movable, u64, Option<Pinned>)> = VecDeque::new();
    for round in 0..rounds {
        let tag = (thread * rounds + round + 1) << 32;
        let block = heap.on(&stream).alloc_movable(8 + (tag >> 32) * 7919 % 384 * 8 * KIB).unwrap();
        let pinned = block.pin(&stream).unwrap();
        sign(&pinned, tag, false);
        live.truncate(2);
        live.push_front((block, tag, keep_pinned.then_some(pinned)));
        for (block, tag, _) in &live {
            let pinned = block.pin(&stream).unwrap();
            yield_now();
            sign(&pinned, *tag, true);
            stream.model_work();
        }
        if round % 3 == 0 {
            stream.synchronize().unwrap();
        }
    }
}

/// Runs `work` on `threads` threads, and `meanwhile` over and over until they are done.
fn crowd(heap: &Heap, threads: u64, work: impl Fn(u64) + Sync, meanwhile: impl Fn() + Sync) {
    let (done, work) = (AtomicBool::new(false), &work);
    scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) {
                meanwhile();
                heap.validate().unwrap();
                yield_now();
            }
        });
        let workers: Vec<_> = (0..threads).map(|thread| scope.spawn(move || work(thread))).collect();
        let results: Vec<_> = workers.into_iter().map(|worker| worker.join()).collect();
        done.store(true, Relaxed);
        assert!(results.iter().all(Result::is_ok));
    });
    heap.trim().unwrap();
    assert_eq!((heap.memory_reserved(), heap.stats().active.current), (0, 0));
}

#[test]
fn sixteen_threads_allocate_while_another_trims() {
    for late_unmap in [true, false] {
        let mut config = config(256 * MIB, PAGE);
        config.late_unmap = late_unmap;
        let heap = Heap::host(config).unwrap();
        crowd(&heap, 16, |thread| churn(&heap, thread, 25, true), || _ = heap.trim().unwrap());
        assert_eq!((heap.stats().allocations, heap.stats().frees), (400, 400));
    }
}

#[test]
fn threads_pin_while_another_compacts() {
    let heap = Heap::host(config(96 * MIB, 2 * PAGE)).unwrap();
    let work = |thread| {
        // However the threads are scheduled, the test goes on until blocks have moved under it.
        let has_moved = (0..1000).any(|_| {
            churn(&heap, thread, 20, false);
            heap.work().copied_bytes > 50 * MIB
        });
        assert!(has_moved);
    };
    crowd(&heap, 4, work, || _ = heap.compact().unwrap());
}

#[test]
fn pools_sleep_and_wake_while_others_allocate() {
    let heap = Heap::host(config(128 * MIB, PAGE)).unwrap();
    let nap = || {
        let (pool, stream) = (heap.new_pool().unwrap(), heap.default_stream());
        let block = pool.on(stream).alloc(3 * MIB).unwrap();
        sign(&block.pin(stream).unwrap(), 1, false);
        pool.sleep(Sleep::SaveContents).and_then(|()| pool.wake()).unwrap();
        sign(&block.pin(stream).unwrap(), 1, true);
    };
    let work = |thread| if thread < 2 { (0..5).for_each(|_| nap()) } else { churn(&heap, thread, 25, false) };
    crowd(&heap, 5, work, nap);
}

/// Losing one of these would break programs, and nothing else would show it.
const _: fn() = || {
    use vmheap::*;
    fn is_shareable<T: Send + Sync + Unpin>() {}
    is_shareable::<(Heap, On, Block, Movable, Pinned, NoCompact, Subscription, Stream, Fence)>();
    is_shareable::<(Pool, Checkpoint, Capture, Graph, Config, Error, Event, Snapshot)>();
};
