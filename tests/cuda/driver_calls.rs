//! What the heap asks of the driver, and how it copes with a driver that is short of memory or lacks a feature.

use strict_gpu::{CaptureMode, Gpu};
use vmheap::{Block, Config, Error, Heap, Remedy, Sleep, Stream};

use crate::rig::*;

const GROWTH_CALLS: [&str; 3] = ["cuMemCreate", "cuMemMap", "cuMemSetAccess"];

/// How many calls of each filter `act` makes.
fn count_calls<const N: usize>(gpu: &Gpu, filters: [&str; N], act: impl FnOnce()) -> [u64; N] {
    let before = filters.map(|filter| gpu.calls(filter));
    act();
    std::array::from_fn(|nth| gpu.calls(filters[nth]) - before[nth])
}

/// Allocates up to `count` blocks, stops if memory runs out, and frees every other one.
fn fragment(gpu: &Gpu, heap: &Heap, count: u32, size: u64) -> Vec<(Block, u32)> {
    let mut blocks = Vec::new();
    for seed in 0..count {
        let block = match heap.alloc(size) {
            Err(Error::OutOfMemory(_)) => break,
            block => block.unwrap(),
        };
        gpu.stamp(heap.default_stream(), &block, seed);
        blocks.push((block, seed));
    }
    blocks.retain(|(_, seed)| seed % 2 == 1);
    blocks
}

fn verify_all(gpu: &Gpu, heap: &Heap, blocks: Vec<(Block, u32)>) {
    heap.validate().unwrap();
    assert_eq!(heap.memory_reserved(), gpu.live().bytes);
    for (block, seed) in blocks {
        gpu.verify(heap.default_stream(), &block, seed);
    }
}

#[test]
fn one_refusal_of_a_mapping_is_retried() {
    for (call, nth) in [("cuMemMap", 1), ("cuMemMap", 3), ("cuMemSetAccess", 1)] {
        let gpu = Gpu::new();
        let (heap, stream) = heap_of(8);
        let blocks = fragment(&gpu, &heap, 8, CHUNK);
        gpu.fail_nth(call, nth, OUT_OF_MEMORY);
        drop(gpu.stamped(heap.on(&stream), 4 * CHUNK, 99));
        assert_eq!(gpu.failures_injected(), 1, "{call}");
        verify_all(&gpu, &heap, blocks);
        assert_empty(&gpu, &heap);
    }
}

#[test]
fn a_refused_chunk_is_replaced_by_remapping() {
    let gpu = Gpu::new();
    let mut config = config(16);
    config.slack_ratio = 100.0;
    let heap = heap_with(config);
    let blocks = fragment(&gpu, &heap, 8, CHUNK);
    gpu.fail_from("cuMemCreate", 2, OUT_OF_MEMORY);
    drop(gpu.stamped(heap.on(heap.default_stream()), 5 * CHUNK, 99));
    assert_eq!((gpu.failures_injected(), heap.memory_reserved()), (1, 9 * CHUNK));
    verify_all(&gpu, &heap, blocks);
}

#[test]
fn lasting_refusals_are_out_of_memory_and_lose_nothing() {
    for (call, late_unmap) in GROWTH_CALLS.into_iter().flat_map(|call| [(call, true), (call, false)]) {
        let gpu = Gpu::new();
        let mut config = config(16);
        config.late_unmap = late_unmap;
        let heap = heap_with(config);
        let blocks = fragment(&gpu, &heap, 8, CHUNK);
        gpu.fail_from(call, 1, OUT_OF_MEMORY);
        let error = heap.alloc(8 * CHUNK).unwrap_err();
        let details = error.as_out_of_memory().unwrap_or_else(|| panic!("{call}: {error}"));
        assert!(details.remedies.contains(&Remedy::FreeTheDevice), "{call}: {error}");
        assert_eq!(details.requested, 8 * CHUNK);

        gpu.stop_failing();
        drop(gpu.stamped(heap.on(heap.default_stream()), 12 * CHUNK, 99));
        verify_all(&gpu, &heap, blocks);
        assert_empty(&gpu, &heap);
    }
}

#[test]
fn a_refusal_in_a_capture_or_a_wake_is_out_of_memory_too() {
    for call in GROWTH_CALLS {
        let gpu = Gpu::new();
        let (heap, stream) = heap_of(8);
        let pool = heap.new_pool().unwrap();
        let block = gpu.stamped(pool.on(&stream), 2 * CHUNK, 1);
        gpu.fail_from(call, 1, OUT_OF_MEMORY);
        drop(gpu.capture(&pool, &stream, || assert_out_of_memory(pool.on(&stream).alloc(2 * CHUNK))));
        pool.sleep(Sleep::SaveContents).unwrap();
        assert_out_of_memory(pool.wake());
        gpu.stop_failing();
        pool.wake().unwrap();
        gpu.verify(&stream, &block, 1);
    }
}

/// Half of a full device is free but scattered, and the mappings that would join it need page tables.
#[test]
fn a_device_that_is_really_full_gives_chunks_back_for_page_tables() {
    for (late_unmap, pytorch_semantics) in [(true, false), (false, false), (true, true)] {
        let gpu = Gpu::new();
        gpu.set_memory(256 * CHUNK).set("free_mapping", 0).set("mapping_cost", CHUNK / 16);
        let mut config = config(256);
        (config.late_unmap, config.pytorch_semantics) = (late_unmap, pytorch_semantics);
        let heap = heap_with(config);
        let blocks = fragment(&gpu, &heap, 256, CHUNK);
        // What is left does not pay for one more chunk together with its page table.
        assert!(gpu.live().bytes + gpu.get("page_table_bytes") >= 255 * CHUNK);

        let large = gpu.stamped(heap.on(heap.default_stream()), 96 * CHUNK, 999);
        assert_out_of_memory(heap.alloc(32 * CHUNK));
        verify_all(&gpu, &heap, blocks.into_iter().chain([(large, 999)]).collect());
        gpu.set("mapping_cost", 0);
        assert_empty(&gpu, &heap);
    }
}

#[test]
fn a_request_that_cannot_fit_is_refused_without_taking_the_device() {
    for sizes in [&[75 * GIB][..], &[70 * GIB + 16 * MIB], &[40 * GIB, 35 * GIB]] {
        let gpu = Gpu::new();
        let heap = heap_with(Config::default());
        gpu.set_taken_by_others(10 * GIB);
        let [calls] = count_calls(&gpu, ["cuMem*"], || assert_out_of_memory(heap.alloc_batch(sizes)));
        assert!(calls <= 10 && gpu.get("peak_bytes") <= CHUNK, "{sizes:?} took {calls} calls");
    }
}

#[test]
fn a_run_of_chunks_takes_one_set_access_and_one_unmap() {
    let gpu = Gpu::new();
    let (heap, _) = heap_of(64);
    let mut block = None;
    assert_eq!(count_calls(&gpu, GROWTH_CALLS, || block = heap.alloc(32 * CHUNK).ok()), [32, 32, 1]);
    drop(block);
    assert_eq!(count_calls(&gpu, ["cuMemUnmap", "cuMemRelease"], || _ = heap.trim()), [1, 32]);

    let _blocks = fragment(&gpu, &heap, 64, CHUNK);
    assert_eq!(count_calls(&gpu, GROWTH_CALLS, || drop(heap.alloc(32 * CHUNK).unwrap())), [0, 32, 1]);
}

#[test]
fn sleeping_and_waking_take_a_call_for_each_run_too() {
    let gpu = Gpu::new();
    let (heap, stream) = heap_of(64);
    let pool = heap.new_pool().unwrap();
    let _block = pool.on(&stream).alloc(32 * CHUNK).unwrap();
    assert_eq!(count_calls(&gpu, ["cuMemUnmap"], || pool.sleep(Sleep::DiscardContents).unwrap()), [1]);
    assert_eq!(count_calls(&gpu, GROWTH_CALLS, || pool.wake().unwrap()), [32, 32, 1]);
}

#[test]
fn a_plan_enters_the_context_once() {
    let gpu = Gpu::new();
    let (heap, _) = heap_of(64);
    let filters = ["cuCtxPushCurrent", "cuThreadExchangeStreamCaptureMode", "cuMemGetInfo"];
    let [entries, switches, queries] = count_calls(&gpu, filters, || drop(heap.alloc(64 * CHUNK).unwrap()));
    // Asking how much memory is free comes before the plan.
    assert_eq!((entries - queries, switches), (1, 2 * entries));
}

#[test]
fn chunks_go_without_an_rdma_flag_that_does_not_work() {
    let gpu = Gpu::new();
    gpu.set("rdma_broken", 1);
    let (heap, stream) = heap_of(8);
    let [creates] = count_calls(&gpu, ["cuMemCreate"], || drop(gpu.stamped(heap.on(&stream), 3 * CHUNK, 1)));
    assert_eq!((creates, gpu.live().handles, gpu.get("rdma_handles")), (3, 3, 0));
}

#[test]
fn the_rdma_flag_is_tried_later_if_the_device_is_full_at_first() {
    for is_broken in [false, true] {
        let gpu = Gpu::new();
        gpu.set("rdma_broken", u8::from(is_broken)).set_taken_by_others(80 * GIB);
        let (heap, stream) = heap_of(8);
        assert_out_of_memory(heap.alloc(CHUNK));
        gpu.set_taken_by_others(0);
        let _block = gpu.stamped(heap.on(&stream), 3 * CHUNK, 1);
        assert_eq!(gpu.get("rdma_handles"), if is_broken { 0 } else { 3 });
    }
}

#[test]
fn exactly_the_codes_that_need_a_restart_lose_the_heap() {
    let fatal = [214, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911];
    for code in fatal.into_iter().chain([1, 701, 720, 801, UNKNOWN_ERROR]) {
        let gpu = Gpu::new();
        let (heap, _) = heap_of(8);
        drop(heap.alloc(CHUNK).unwrap());
        gpu.fail_nth("cuMemMap", 1, code);
        let (first, second) = (heap.alloc(4 * CHUNK), heap.alloc(CHUNK));
        if fatal.contains(&code) {
            for result in [first, second] {
                assert!(
                    matches!(&result, Err(Error::ContextLost(it)) if it.code() == code as i32),
                    "{result:?}"
                );
            }
        } else {
            assert!(matches!(first, Err(Error::Driver(_))) && second.is_ok(), "{code}: {first:?}");
        }
    }
}

#[test]
fn a_heap_can_start_inside_a_capture() {
    let gpu = Gpu::new();
    let captured = gpu.stream();
    gpu.begin_capture(captured, CaptureMode::Global);
    let heap = Heap::cuda(Stream::cuda(0).unwrap(), config(8)).unwrap();
    let _block = heap.alloc(CHUNK).unwrap();
    gpu.end_capture(captured).expect("the capture is still valid");
}

#[test]
fn with_no_memory_for_an_event_the_host_waits_for_the_device() {
    let gpu = Gpu::new();
    let (heap, main) = heap_of(8);
    let [side] = streams(&heap);
    drop(gpu.stamped(heap.on(&main), 8 * CHUNK, 1));
    gpu.fail_from("cuEventCreate", 1, OUT_OF_MEMORY);
    let _block = gpu.stamped(heap.on(&side), 8 * CHUNK, 2);
    assert_eq!((heap.work().host_waits, heap.work().released), (1, 0));
}

#[test]
fn a_heap_that_filled_the_device_gives_some_back_once_it_can() {
    let gpu = Gpu::new();
    gpu.set_memory(2 * GIB);
    let heap = heap_with(Config::default());
    let mut blocks: Vec<_> = std::iter::from_fn(|| heap.alloc(32 * MIB).ok()).collect();
    blocks.iter().for_each(|block| gpu.stamp(heap.default_stream(), block, 1));
    assert_eq!(gpu.live().bytes, 2 * GIB);
    blocks = blocks.into_iter().step_by(2).collect();
    let _joined = gpu.stamped(heap.on(heap.default_stream()), 256 * MIB, 2);
    assert!(gpu.live().bytes <= 2 * GIB - 2 * GIB / 256, "the driver has its share again");
    blocks.iter().for_each(|block| gpu.verify(heap.default_stream(), block, 1));
}
