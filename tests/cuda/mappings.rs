//! Old addresses that stay mapped: going back to them is free, and their number is bounded.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use strict_gpu::{ANY_CALL, Gpu, Pace};
use vmheap::{Block, EventKind};

use crate::rig::*;

#[test]
fn a_repeating_step_on_a_full_device_makes_no_driver_call_after_warm_up() {
    for pace in [Pace::Slow, Pace::Prompt] {
        let gpu = Gpu::new();
        gpu.set_pace(pace);
        let (heap, stream) = heap_of(20);
        let relocated = Arc::new(AtomicU64::new(0));
        let total = relocated.clone();
        let _listening = heap.listen(move |event| {
            if let EventKind::Compaction(report) = &event.kind {
                total.fetch_add(report.relocated_bytes, Relaxed);
            }
        });
        // As attention scores do: a block stays while larger ones cycle through the rest of the device.
        let make = |units: u64, seed| (gpu.stamped(heap.on(&stream), units * 4 * CHUNK, seed), seed);
        let free = |(block, seed): (Block, u32)| gpu.verify(&stream, &block, seed);
        let step = || {
            let [first, kept] = [make(1, 1), make(1, 2)];
            free(first);
            let [scores, weights] = [make(2, 3), make(2, 4)];
            free(scores);
            [make(1, 5), kept, weights].into_iter().for_each(free);
        };
        (0..10).for_each(|_| step());
        let calls = gpu.calls(ANY_CALL);
        relocated.store(0, Relaxed);
        (0..20).for_each(|_| step());
        assert_eq!(gpu.calls(ANY_CALL), calls, "{pace:?}");
        assert!(relocated.load(Relaxed) > 0, "the step no longer needs its chunks at two addresses");
    }
}

#[test]
fn the_mappings_kept_are_capped_even_if_no_work_is_ever_seen_to_finish() {
    const CHUNKS: u64 = 8192;
    /// One request can add a heap's worth before the next waits.
    const MOST_STALE: u64 = 16_384 + CHUNKS / 4;
    for pace in [Pace::Slow, Pace::Prompt] {
        let gpu = Gpu::new();
        gpu.set_pace(pace);
        let (heap, stream) = heap_of(CHUNKS);
        let (mut blocks, mut random, mut most) = (VecDeque::new(), fastrand::Rng::with_seed(7), 0);
        for seed in 0..160 {
            let size = random.u64(1..CHUNKS / 4) * CHUNK;
            while heap.memory_allocated() + size > heap.capacity() {
                let (block, seed) = blocks.swap_remove_back(random.usize(..blocks.len())).unwrap();
                gpu.verify(&stream, &block, seed);
            }
            blocks.push_back((gpu.stamped(heap.on(&stream), size, seed), seed));
            most = most.max(gpu.live().mappings - gpu.live().handles);
        }
        let work = heap.work();
        assert!(most <= MOST_STALE, "{most} stale mappings");
        assert!(work.mapped > CHUNKS + MOST_STALE, "too few remappings to reach the cap: {work:?}");
    }
}

#[test]
fn an_old_mapping_in_the_way_is_waited_for() {
    let gpu = Gpu::new();
    // Six slots for large blocks, and five chunks.
    gpu.set_memory(6 * CHUNK).set_address_space(7 * CHUNK);
    let (heap, stream) = heap_of(6);
    heap.set_memory_fraction(0.9).unwrap();
    let [a, b, _c, d, e] = [1, 2, 3, 4, 5].map(|seed| gpu.stamped(heap.on(&stream), CHUNK, seed));
    drop((a, e));
    let _first = gpu.stamped(heap.on(&stream), 2 * CHUNK, 6);
    drop((b, d));
    let _second = gpu.stamped(heap.on(&stream), 2 * CHUNK, 7);
    assert_eq!((heap.work().host_waits, heap.work().unmapped), (1, 1));
}

#[test]
fn without_late_unmap_no_chunk_has_two_addresses_and_none_leaves_needlessly() {
    let gpu = Gpu::new();
    let mut config = config(8);
    config.late_unmap = false;
    let heap = heap_with(config);
    let stream = heap.default_stream();
    let mut blocks: Vec<_> = (0..8).map(|seed| (gpu.stamped(heap.on(stream), CHUNK, seed), seed)).collect();
    blocks.retain(|(_, seed)| seed % 2 == 1);
    let _block = gpu.stamped(heap.on(stream), 2 * CHUNK, 8);
    assert_eq!((gpu.live().mappings, gpu.live().handles, heap.work().unmapped), (8, 8, 2));
}
