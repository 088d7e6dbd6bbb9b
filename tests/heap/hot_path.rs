//! Once warm, the hot path allocates nothing on the host.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use vmheap::{Block, Heap};

use crate::support::{GIB, KIB, MIB, PAGE, config, eager};

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every call goes on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's conditions are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's conditions are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn host_allocations(call: impl FnOnce()) -> u64 {
    let before = ALLOCATIONS.get();
    call();
    ALLOCATIONS.get() - before
}

#[test]
fn a_warm_loop_touches_neither_the_host_allocator_nor_the_driver() {
    let mut config = eager(config(4 * GIB, PAGE));
    config.pre_alloc = 2 * GIB;
    let heap = Heap::host(config).unwrap();
    let step = || {
        let mut live: [Option<Block>; 61] = [const { None }; 61];
        for nth in 0..1000 {
            live[nth as usize * 37 % 61] = Some(heap.alloc(1 + nth * 7919 % 97 * 80 * KIB).unwrap());
            let sizes = [3 * MIB, 0, 100, 5 * MIB];
            if heap.try_alloc_batch(&sizes) {
                assert!(!heap.needs_compact(&sizes));
            }
            drop((heap.alloc_batch(sizes).unwrap(), heap.alloc_movable(MIB).unwrap(), heap.stats()));
        }
    };
    assert!(host_allocations(step) > 0, "a cold heap does allocate");
    step();
    let work = heap.work();
    assert_eq!((host_allocations(step), heap.work()), (0, work));
}

#[test]
fn asking_again_for_what_was_refused_plans_nothing() {
    let heap = Heap::sim(config(64 * PAGE, PAGE)).unwrap();
    let mut blocks = heap.alloc_batch(vec![MIB; 128]).unwrap();
    blocks.sort_by_key(Block::address);
    let _every_other: Vec<_> = blocks.into_iter().step_by(2).collect();
    let ask = || assert!(heap.alloc(8 * MIB).is_err());
    let (first, again) = (host_allocations(ask), host_allocations(ask));
    assert!(
        again <= 4 && first > 4 * again,
        "planning allocates, and only the error should: {first}, {again}"
    );
}
