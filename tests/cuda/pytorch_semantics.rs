//! What a program may lean on under PyTorch's allocator. Besides the assertions here, the test driver fails a test whose
//! kernels race, or touch an address that is not mapped.

use strict_gpu::{CaptureMode, Gpu};
use vmheap::{Heap, Stream};

use crate::rig::*;
use crate::scene::{Scene, Strategy};

fn heap_of(chunks: u64) -> (Heap, Stream) {
    let mut config = config(chunks);
    config.pytorch_semantics = true;
    let heap = heap_with(config);
    let stream = heap.default_stream().clone();
    (heap, stream)
}

/// Runs `test` on a driver that can fence the whole device, and on one that cannot.
fn on_both_drivers(test: impl Fn(&Gpu)) {
    for version in [12080, 12040] {
        let gpu = Gpu::new();
        gpu.set("driver_version", version);
        test(&gpu);
    }
}

#[test]
fn memory_changes_stream_only_after_a_reader_that_never_declared_itself() {
    for chunks in [1, 8] {
        on_both_drivers(|gpu| {
            let (heap, main) = heap_of(chunks);
            let ([copy], reader) = (streams(&heap), gpu.stream());
            let block = gpu.stamped(heap.on(&copy), CHUNK, 1);
            copy.synchronize().unwrap();
            gpu.check(reader, block.address(), CHUNK, 1);
            drop(block);
            let taken = heap.on(&main).alloc(CHUNK).unwrap();
            // A stream that has never waited for `main` may be the first to use the new block.
            gpu.fill(gpu.stream(), taken.address(), CHUNK, 2);
            assert_eq!((heap.work().stream_waits, heap.work().host_waits), (0, u64::from(chunks == 1)));
            gpu.finish_all();
        });
    }
}

#[test]
fn memory_that_the_whole_device_has_passed_changes_stream_with_no_wait() {
    let gpu = Gpu::new();
    let (heap, main) = heap_of(8);
    let [copy] = streams(&heap);
    drop(gpu.stamped(heap.on(&copy), CHUNK, 1));
    gpu.finish_all();
    let _taken = gpu.stamped(heap.on(&main), CHUNK, 2);
    assert_eq!((heap.memory_reserved(), heap.work().host_waits), (CHUNK, 0));
}

#[test]
fn a_recorded_block_goes_back_to_its_stream_while_an_unrelated_one_is_busy() {
    on_both_drivers(|gpu| {
        let (heap, main) = heap_of(8);
        let ([reader], unrelated) = (streams(&heap), gpu.stream());
        gpu.stall(unrelated);
        gpu.noop(unrelated);
        let block = heap.on(&main).alloc(CHUNK).unwrap();
        block.record_stream(&reader).unwrap();
        gpu.stamp(&reader, &block, 1);
        drop(block);
        reader.synchronize().unwrap();
        let _again = gpu.stamped(heap.on(&main), CHUNK, 2);
        assert_eq!(heap.memory_reserved(), CHUNK);
        gpu.resume_all();
    });
}

#[test]
fn a_trim_waits_for_work_that_was_queued_after_the_free() {
    let gpu = Gpu::new();
    let (heap, _) = heap_of(8);
    let address = heap.alloc(CHUNK).unwrap().address();
    poll(&heap);
    gpu.write(gpu.stream(), address, CHUNK);
    assert_eq!(heap.trim().unwrap(), CHUNK);
}

#[test]
fn freed_memory_stays_with_its_stream_while_a_graph_lives() {
    let gpu = Gpu::new();
    let (heap, main) = heap_of(8);
    let ([side], pool) = (streams(&heap), heap.new_pool().unwrap());
    let workspace = heap.on(&side).alloc(CHUNK).unwrap();
    let (graph, ()) = gpu.capture(&pool, &side, || gpu.stamp(&side, &workspace, 1));
    drop((workspace, side));
    gpu.finish_all();
    // Nor does a new stream inherit it from the one that is gone.
    let newcomers = streams::<6>(&heap);
    let blocks = newcomers.each_ref().map(|stream| gpu.stamped(heap.on(stream), CHUNK, 2));
    replay_after(&gpu, &graph, &main);
    gpu.verify(&newcomers[0], &blocks[0], 2);
    assert_eq!(heap.memory_reserved(), 7 * CHUNK);

    // A request that would fail gets it, after a wait for the replay.
    let _last = gpu.stamped(heap.on(&main), 2 * CHUNK, 3);
}

#[test]
fn a_block_that_dies_in_a_capture_is_not_kept() {
    let gpu = Gpu::new();
    let (heap, main) = heap_of(8);
    let (pool, garbage) = (heap.new_pool().unwrap(), gpu.stamped(heap.on(&main), 8 * CHUNK, 1));
    let _graph = gpu.capture(&pool, &main, || drop(garbage));
    assert_eq!(heap.trim().unwrap(), 8 * CHUNK);
}

#[test]
fn a_graphs_scratch_goes_to_no_other_stream_even_when_memory_runs_out() {
    let gpu = Gpu::new();
    let (heap, _) = heap_of(1);
    let ([first, second], pool) = (streams(&heap), heap.new_pool().unwrap());
    let _graph = gpu.capture(&pool, &first, || drop(gpu.stamped(heap.on(&first), CHUNK, 1)));
    assert_out_of_memory(pool.on(&second).alloc(CHUNK));
    pool.on(&first).alloc(CHUNK).unwrap();
}

#[test]
fn a_second_pool_in_a_capture_reuses_its_blocks_and_stays_mapped() {
    let gpu = Gpu::new();
    let (heap, main) = heap_of(8);
    let [pool, second] = [(); 2].map(|()| heap.new_pool().unwrap());
    let layers = || (0..20).for_each(|seed| drop(gpu.stamped(second.on(&main), CHUNK, seed)));
    let (graph, ()) = gpu.capture(&pool, &main, layers);
    assert_eq!((heap.trim().unwrap(), heap.memory_reserved()), (0, CHUNK));
    replay_after(&gpu, &graph, &main);
}

#[test]
fn dropping_a_graph_waits_for_nothing_and_its_memory_comes_back_when_it_is_needed() {
    let gpu = Gpu::new();
    let (heap, main) = heap_of(4);
    let pool = heap.new_pool().unwrap();
    let (graph, ()) = gpu.capture(&pool, &main, || drop(gpu.stamped(heap.on(&main), 3 * CHUNK, 1)));
    replay_after(&gpu, &graph, &main);
    drop((graph, pool));
    assert_eq!((heap.work().host_waits, heap.memory_reserved()), (0, 3 * CHUNK));
    drop(gpu.stamped(heap.on(&main), 4 * CHUNK, 2));
    assert_empty(&gpu, &heap);
}

#[test]
fn a_miss_in_a_capture_that_nobody_announced_leaves_it_valid() {
    let gpu = Gpu::new();
    let (heap, main) = heap_of(8);
    let external = eager(&gpu);
    drop(gpu.stamped(heap.on(&main), CHUNK, 1));
    gpu.begin_capture(raw(&external), CaptureMode::Relaxed);
    let _block = gpu.stamped(heap.on(&external), 2 * CHUNK, 2);
    gpu.end_capture(raw(&external)).unwrap();
}

#[test]
fn an_eager_stream_may_be_destroyed_before_its_blocks_are_freed() {
    on_both_drivers(|gpu| {
        let (heap, main) = heap_of(1);
        let stream = eager(gpu);
        let block = gpu.stamped(heap.on(&stream), CHUNK, 1);
        gpu.destroy_stream(raw(&stream));
        drop(block);
        drop(gpu.stamped(heap.on(&main), CHUNK, 2));
    });
}

#[test]
fn another_librarys_capture_survives_what_other_streams_do() {
    let gpu = Gpu::new();
    let (heap, main) = heap_of(8);
    let [captured] = streams(&heap);
    let last_of_its_pool = heap.new_pool().unwrap().on(&main).alloc(CHUNK).unwrap();
    for stream in [&main, &captured] {
        drop(gpu.stamped(heap.on(stream), CHUNK, 1));
    }
    gpu.begin_capture(raw(&captured), CaptureMode::Relaxed);
    let _hit_and_miss = [CHUNK, 2 * CHUNK].map(|size| heap.on(&main).alloc(size).unwrap());
    drop(last_of_its_pool);
    gpu.end_capture(raw(&captured)).unwrap();
}

#[test]
fn a_capture_may_end_for_the_heap_before_it_ends_in_the_driver() {
    let gpu = Gpu::new();
    let (heap, main) = heap_of(8);
    let block = heap.alloc(CHUNK).unwrap();
    block.record_stream(&eager(&gpu)).unwrap();
    let capture = heap.new_pool().unwrap().begin_capture(&main).unwrap();
    gpu.begin_capture(raw(&main), CaptureMode::Global);
    drop(block);
    drop(capture.end());
    gpu.end_capture(raw(&main)).unwrap();
}

#[test]
fn a_driver_that_refuses_to_fence_the_device_is_treated_as_one_that_cannot() {
    let gpu = Gpu::new();
    let (heap, main) = heap_of(1);
    gpu.fail_from("cuCtxRecordEvent", 1, 801);
    let block = gpu.stamped(heap.on(&main), CHUNK, 1);
    gpu.capture(&heap.new_pool().unwrap(), &main, || drop(block));
    drop(gpu.stamped(heap.on(&heap.new_stream().unwrap()), CHUNK, 2));
}

#[test]
fn a_block_that_is_freed_from_another_gpus_stream_waits_for_it() {
    on_both_drivers(|gpu| {
        gpu.set_devices(2);
        let (heap, _) = heap_of(1);
        heap.allow_peer(1).unwrap();
        let (peer, block) = (Stream::cuda(1).unwrap(), heap.alloc(CHUNK).unwrap());
        gpu.stamp(&peer, &block, 1);
        block.free_from(&peer);
        drop(gpu.stamped(heap.on(&heap.new_stream().unwrap()), CHUNK, 2));
    });
}

#[test]
fn a_wake_that_needs_freed_memory_waits_for_the_replay_that_uses_it() {
    let gpu = Gpu::new();
    let (heap, main) = heap_of(2);
    let [sleeper, pool] = [(); 2].map(|()| heap.new_pool().unwrap());
    let _weights = sleeper.on(&main).alloc(2 * CHUNK).unwrap();
    sleeper.sleep(vmheap::Sleep::DiscardContents).unwrap();
    let workspace = heap.alloc(CHUNK).unwrap();
    let (graph, ()) = gpu.capture(&pool, &main, || gpu.stamp(&main, &workspace, 1));
    drop(workspace);
    poll(&heap);
    replay_after(&gpu, &graph, &main);
    sleeper.wake().unwrap();
}

#[test]
fn a_move_after_the_wait_for_a_graph_needs_no_other_wait_and_is_planned_so() {
    let gpu = Gpu::new();
    let scene = Scene::configured(&gpu, Strategy::Slide, |config| config.pytorch_semantics = true);
    let (pool, [origin]) = (scene.heap.new_pool().unwrap(), streams(&scene.heap));
    let _graph = gpu.capture(&pool, &origin, || ());
    let on = scene.heap.on(&scene.asker);
    let planned = on.plan(&[scene.request]).unwrap();
    let done = on.compact_for(&[scene.request]).unwrap();
    assert!(done.fits && done.moved_blocks > 0, "{done}");
    assert_eq!((planned.work.stream_waits, done.work.stream_waits), (0, 0));
    scene.verify_on(&gpu, &scene.reader);
}

#[test]
fn a_capture_begins_with_a_trim_only_if_free_memory_is_much_beside_the_room_that_is_left() {
    for (capacity, is_trimmed) in [(4, true), (40, true), (42, false), (1000, false)] {
        let gpu = Gpu::new();
        let (heap, main) = heap_of(capacity);
        drop(gpu.stamped(heap.on(&main), 2 * CHUNK, 1));
        gpu.capture(&heap.new_pool().unwrap(), &main, || ());
        assert_eq!(heap.memory_reserved() == 0, is_trimmed, "with {capacity} chunks");
    }
}

#[test]
fn a_second_capture_does_not_trim_what_the_first_graph_may_use() {
    let gpu = Gpu::new();
    let (heap, main) = heap_of(4);
    let workspace = heap.alloc(3 * CHUNK).unwrap();
    let (first, ()) = gpu.capture(&heap.new_pool().unwrap(), &main, || gpu.stamp(&main, &workspace, 1));
    drop(workspace);
    let _second = gpu.capture(&heap.new_pool().unwrap(), &main, || ());
    replay_after(&gpu, &first, &main);
    assert_eq!(heap.memory_reserved(), 3 * CHUNK);
}

#[test]
fn a_capture_that_is_announced_late_does_not_trim() {
    let gpu = Gpu::new();
    let (heap, main) = heap_of(4);
    drop(gpu.stamped(heap.on(&main), 3 * CHUNK, 1));
    gpu.begin_capture(raw(&main), CaptureMode::Global);
    let capture = heap.new_pool().unwrap().begin_capture(&main).unwrap();
    gpu.end_capture(raw(&main)).expect("the capture is still valid");
    assert_eq!(heap.memory_reserved(), 3 * CHUNK);
    drop(capture.end());
}

#[test]
fn one_event_on_the_whole_device_fences_every_stream_that_has_freed() {
    let gpu = Gpu::new();
    let (heap, main) = heap_of(16);
    let others = streams::<4>(&heap);
    drop(others.each_ref().map(|stream| gpu.stamped(heap.on(stream), CHUNK, 1)));
    let before = gpu.calls("cuCtxRecordEvent");
    poll(&heap);
    assert_eq!(gpu.calls("cuCtxRecordEvent") - before, 1);
    gpu.finish_all();
    let _all = gpu.stamped(heap.on(&main), 4 * CHUNK, 2);
    assert_eq!((heap.memory_reserved(), heap.work().host_waits), (4 * CHUNK, 0));
}
