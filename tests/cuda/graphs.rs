//! Capture and replay.

use std::thread;

use strict_gpu::{CaptureMode, Gpu};
use vmheap::{Block, Error, Heap, Remedy, Rule, Sleep, Stream};

use crate::compaction::{Scene, Strategy};
use crate::rig::*;

/// What must wait until no capture is open.
const DEFERRED_CALLS: &str = "cuEventRecord,cuEventQuery,cuStreamQuery,cuStreamWaitEvent,cuEventSynchronize,cuStreamSynchronize,\
     cuCtxSynchronize,cuMemUnmap,cuMemRelease,cuMemAddressFree,cuMemGetInfo,cuMemcpy*";

/// Overwrites all the memory that the heap will part with, and gives it back to the driver.
fn overwrite_the_rest(gpu: &Gpu, heap: &Heap, stream: &Stream) {
    let on = heap.on(stream);
    let taken: Vec<_> = std::iter::from_fn(|| on.alloc(MIB).ok()).collect();
    taken.iter().for_each(|block| gpu.stamp(stream, block, u32::MAX));
    drop(taken);
    heap.trim().unwrap();
}

/// Replays on a stream that the heap has never seen.
fn replay_after(gpu: &Gpu, captured: &Captured, stream: &Stream) -> strict_gpu::Stream {
    let launcher = gpu.stream();
    gpu.order(raw(stream), launcher);
    gpu.launch(captured.executable, launcher);
    launcher
}

#[test]
fn a_capture_grows_the_heap_in_every_mode_and_reuses_what_it_frees() {
    for mode in [CaptureMode::Global, CaptureMode::ThreadLocal, CaptureMode::Relaxed] {
        let gpu = Gpu::new();
        let (heap, stream) = heap_of(8);
        let capture = heap.new_pool().unwrap().begin_capture(&stream).unwrap();
        gpu.begin_capture(raw(&stream), mode);
        for (size, seed) in [KIB, 6 * CHUNK].repeat(5).into_iter().zip(0..) {
            gpu.verify(&stream, &gpu.stamped(heap.on(&stream), size, seed), seed);
        }
        let executable = gpu.end_capture(raw(&stream)).unwrap();
        let _graph = capture.end();
        gpu.launch(executable, raw(&stream));
        assert_eq!(heap.memory_reserved(), 7 * CHUNK);
    }
}

#[test]
fn what_a_graph_captured_stays_backed_and_private_until_its_last_graph_is_gone() {
    for has_own_pool in [true, false] {
        let gpu = Gpu::new();
        let (heap, stream) = heap_of(8);
        let pool = if has_own_pool { heap.new_pool().unwrap() } else { heap.default_pool() };
        let scratch = || gpu.verify(&stream, &gpu.stamped(heap.on(&stream), 3 * CHUNK, 1), 1);
        let [first, second] = [(); 2].map(|()| gpu.capture(&pool, &stream, scratch).0);
        // Graphs that share a pool share its memory too.
        assert_eq!(heap.memory_reserved(), if has_own_pool { 3 * CHUNK } else { 6 * CHUNK });
        drop((pool, first));

        replay_after(&gpu, &second, &stream);
        overwrite_the_rest(&gpu, &heap, &stream);
        assert_eq!(heap.memory_reserved(), 3 * CHUNK);
        drop(second);
        assert_empty(&gpu, &heap);
    }
}

#[test]
fn a_graph_in_the_default_pool_keeps_an_output_that_is_dropped_later() {
    let gpu = Gpu::new();
    let (heap, stream) = heap_of(8);
    let (captured, output) =
        gpu.capture(&heap.default_pool(), &stream, || gpu.stamped(heap.on(&stream), CHUNK, 1));
    drop(output);
    replay_after(&gpu, &captured, &stream);
    overwrite_the_rest(&gpu, &heap, &stream);
}

#[test]
fn blocks_outlive_their_graph_and_pool() {
    let gpu = Gpu::new();
    let (heap, stream) = heap_of(8);
    let pool = heap.new_pool().unwrap();
    let (captured, output) = gpu.capture(&pool, &stream, || gpu.stamped(heap.on(&stream), CHUNK, 1));
    replay_after(&gpu, &captured, &stream);
    drop((captured, pool));
    overwrite_the_rest(&gpu, &heap, &stream);
    gpu.verify(&stream, &output, 1);
    drop(output);
    assert_empty(&gpu, &heap);
}

#[test]
fn a_forked_stream_allocates_from_the_graphs_pool_and_its_uses_are_respected() {
    let gpu = Gpu::new();
    let (heap, stream) = heap_of(8);
    let (pool, fork) = (heap.new_pool().unwrap(), heap.new_stream().unwrap());
    let (captured, outputs) = gpu.capture(&pool, &stream, || {
        let shared = gpu.stamped(heap.on(&stream), CHUNK, 1);
        gpu.order(raw(&stream), raw(&fork));
        shared.record_stream(&fork).unwrap();
        gpu.verify(&fork, &shared, 1);
        drop(shared);
        let outputs = [&stream, &fork].map(|it| gpu.stamped(heap.on(it), CHUNK, 10));
        gpu.order(raw(&fork), raw(&stream));
        outputs
    });
    let arenas = heap.snapshot().unwrap().arenas;
    let arena_of =
        |block: &Block| arenas.iter().filter(|it| it.address <= block.address()).max_by_key(|it| it.address);
    for _ in 0..10 {
        gpu.launch(captured.executable, raw(&stream));
        for output in &outputs {
            gpu.verify(&stream, output, 10);
            assert_eq!(arena_of(output).unwrap().pool, pool.id());
        }
    }
    gpu.finish_all();
    poll(&heap);
    assert_eq!(awaiting(&heap), 0);
}

#[test]
fn a_graph_keeps_the_persistent_buffers_that_it_uses() {
    let ways = [
        "keep",
        "pin",
        "pin that outlasts the capture",
        "pin from before",
        "record_stream",
        "finish_on",
        "free_from",
        "free on its own stream",
        "free after an earlier record_stream",
        "record_stream while the driver fails",
    ];
    for way in ways {
        println!("{way}");
        let gpu = Gpu::new();
        let (heap, main) = heap_of(8);
        let (stream, fork) = (heap.new_stream().unwrap(), heap.new_stream().unwrap());
        let owner = if way == "free on its own stream" { &fork } else { &main };
        let block = gpu.stamped(heap.on(owner), CHUNK, 1);
        let mut pinned = (way == "pin from before").then(|| block.pin(&fork).unwrap());
        if way == "free after an earlier record_stream" {
            block.record_stream(&fork).unwrap();
        }
        gpu.synchronize_device(0);

        let capture = heap.new_pool().unwrap().begin_capture(&stream).unwrap();
        gpu.begin_capture(raw(&stream), CaptureMode::Global);
        gpu.order(raw(&stream), raw(&fork));
        gpu.verify(&fork, &block, 1);
        match way {
            "keep" => capture.keep(&block).unwrap(),
            "pin" => drop(block.pin(&fork).unwrap()),
            "pin that outlasts the capture" => pinned = Some(block.pin(&fork).unwrap()),
            "pin from before" => pinned = None,
            "record_stream" => block.record_stream(&fork).unwrap(),
            "finish_on" => block.finish_on(&fork).unwrap(),
            "record_stream while the driver fails" => {
                gpu.fail_nth("cuStreamGetCaptureInfo", 1, UNKNOWN_ERROR);
                block.record_stream(&fork).unwrap();
            }
            _ => {}
        }
        let mut block = Some(block);
        match block.take_if(|_| way.starts_with("free")) {
            Some(block) if way == "free_from" => block.free_from(&fork),
            block => drop(block),
        }
        gpu.order(raw(&fork), raw(&stream));
        let captured = Captured { executable: gpu.end_capture(raw(&stream)).unwrap(), graph: capture.end() };

        drop((block, pinned));
        overwrite_the_rest(&gpu, &heap, &main);
        replay_after(&gpu, &captured, &stream);
        drop(captured);
        assert_empty(&gpu, &heap);
    }
}

#[test]
fn a_persistent_buffer_in_the_graphs_own_pool_is_not_reused_by_the_capture() {
    let gpu = Gpu::new();
    let (heap, stream) = heap_of(8);
    let pool = heap.new_pool().unwrap();
    let block = gpu.stamped(pool.on(&stream), CHUNK, 1);
    let (captured, _output) = gpu.capture(&pool, &stream, || {
        gpu.verify(&stream, &block.pin(&stream).unwrap(), 1);
        drop(block);
        gpu.stamped(heap.on(&stream), CHUNK, 2)
    });
    (0..2).for_each(|_| gpu.launch(captured.executable, raw(&stream)));
}

#[test]
fn a_graphs_pool_is_neither_remapped_nor_compacted() {
    let _gpu = Gpu::new();
    let (heap, stream) = heap_of(3);
    let pool = heap.new_pool().unwrap();
    let [low, _block, high] = pool.on(&stream).alloc_movable_batch([CHUNK; 3]).unwrap();
    let graph = pool.begin_capture(&stream).unwrap().end();
    drop((low, high));
    assert_out_of_memory(pool.on(&stream).alloc(2 * CHUNK));
    drop(graph);
    pool.on(&stream).alloc(2 * CHUNK).unwrap();
}

#[test]
fn a_movable_block_that_a_graph_uses_stays_put() {
    let gpu = Gpu::new();
    let (heap, stream) = heap_of(2);
    let [first, block, last] = [MIB, 2 * MIB, MIB].map(|size| gpu.stamped_movable(heap.on(&stream), size, 1));
    drop((first, last));
    let read = || gpu.verify(&stream, &block.pin(&stream).unwrap(), 1);
    let (captured, ()) = gpu.capture(&heap.new_pool().unwrap(), &stream, read);
    assert_eq!(heap.compact().unwrap().moved_blocks, 0);
    replay_after(&gpu, &captured, &stream);
    drop(captured);
    assert_eq!(heap.compact().unwrap().moved_blocks, 1);
}

#[test]
fn a_pin_across_the_edge_of_a_capture_follows_the_owners_earlier_work() {
    for is_owner_captured in [true, false] {
        let gpu = Gpu::new();
        let (heap, owner) = heap_of(8);
        let user = heap.new_stream().unwrap();
        let block = gpu.stamped(heap.on(&owner), CHUNK, 1);
        let read = || gpu.verify(&user, &block.pin(&user).unwrap(), 1);
        let (captured, ()) =
            gpu.capture(&heap.default_pool(), if is_owner_captured { &owner } else { &user }, read);
        gpu.launch(captured.executable, gpu.stream());
    }
}

#[test]
fn a_pin_within_a_capture_orders_the_graphs_branches() {
    let gpu = Gpu::new();
    let (heap, owner) = heap_of(8);
    let user = heap.new_stream().unwrap();
    let (captured, ()) = gpu.capture(&heap.new_pool().unwrap(), &owner, || {
        gpu.order(raw(&owner), raw(&user));
        gpu.verify(&user, &gpu.stamped(heap.on(&owner), CHUNK, 1).pin(&user).unwrap(), 1);
        gpu.order(raw(&user), raw(&owner));
    });
    gpu.launch(captured.executable, raw(&owner));
}

#[test]
fn a_pin_within_a_capture_orders_nothing_after_it() {
    let gpu = Gpu::new();
    let (heap, owner) = heap_of(8);
    let user = heap.new_stream().unwrap();
    let block = gpu.stamped(heap.on(&owner), CHUNK, 1);
    let read = || gpu.verify(&user, &block.pin(&user).unwrap(), 1);
    let _graph = gpu.capture(&heap.default_pool(), &owner, || {
        read();
        gpu.order(raw(&owner), raw(&user));
        read();
        gpu.order(raw(&user), raw(&owner));
    });
    gpu.order(raw(&user), raw(&owner));
    gpu.stamp(&owner, &block, 1);
    read();
}

#[test]
fn a_block_newer_than_the_capture_cannot_be_pinned_across_its_edge() {
    let gpu = Gpu::new();
    let (heap, stream) = heap_of(8);
    let outsider = heap.new_stream().unwrap();
    gpu.capture(&heap.new_pool().unwrap(), &stream, || {
        for (owner, user) in [(&stream, &outsider), (&outsider, &stream)] {
            assert!(matches!(heap.on(owner).alloc(CHUNK).unwrap().pin(user), Err(Error::CaptureOpen(_))));
        }
    });
}

#[test]
fn a_capture_on_one_thread_survives_whatever_another_does() {
    let gpu = Gpu::new();
    let mut config = config(24);
    (config.max_reserved_threshold, config.cur_allocated_threshold) = (Some(0), Some(0));
    let heap = heap_with(config);
    let main = heap.default_stream();
    let ([stream, side], fleeting) = ([(); 2].map(|()| heap.new_stream().unwrap()), eager(&gpu));
    let [graph_pool, old_pool, dying_pool] = [(); 3].map(|()| heap.new_pool().unwrap());
    let (old_graph, ()) = gpu.capture(&old_pool, &stream, || drop(gpu.stamped(heap.on(&stream), CHUNK, 1)));
    let doomed = [dying_pool.on(main), heap.on(&fleeting)].map(|on| gpu.stamped(on, CHUNK, 2));
    drop(gpu.stamped(heap.on(&heap.new_stream().unwrap()), CHUNK, 3));
    let mut blocks: Vec<_> = (0..8).map(|seed| gpu.stamped_movable(heap.on(main), 3 * MIB, seed)).collect();
    replay_after(&gpu, &old_graph, &stream);

    let _graph = gpu.capture(&graph_pool, &stream, || {
        let calls = gpu.calls(DEFERRED_CALLS);
        let meddle = || {
            let shared = gpu.stamped(heap.on(main), CHUNK, 4);
            shared.finish_on(&side).unwrap();
            shared.record_stream(&side).unwrap();
            drop((shared, doomed, dying_pool, old_graph));
            [6, 4, 2, 0].into_iter().for_each(|at| drop(blocks.remove(at)));
            drop(gpu.stamped(heap.on(&heap.new_stream().unwrap()), KIB, 5));
            assert_eq!(heap.predict(&[24 * CHUNK]).rule, Rule::Off);
            assert_eq!((heap.trim().unwrap(), heap.compact().unwrap().moved_blocks), (0, 0));
            assert!(matches!(old_pool.sleep(Sleep::DiscardContents), Err(Error::CaptureOpen(_))));
            let most = heap.on(&side).available().unwrap();
            assert_out_of_memory(heap.on(&side).alloc(most + CHUNK));
            drop(gpu.stamped(heap.on(&side), most, 6));
            assert_out_of_memory(heap.alloc(most));
        };
        thread::scope(|scope| scope.spawn(meddle).join().unwrap());
        assert_eq!(gpu.calls(DEFERRED_CALLS), calls);
    });
    assert!(heap.needs_compact(&[24 * CHUNK]));
    drop((blocks, _graph, graph_pool, old_pool));
    assert_empty(&gpu, &heap);
}

#[test]
fn a_capture_can_take_what_other_streams_finished_with_before_it() {
    let gpu = Gpu::new();
    let (heap, main) = heap_of(8);
    drop(gpu.stamped(heap.on(&main), 8 * CHUNK, 1));
    gpu.finish_all();
    let stream = heap.new_stream().unwrap();
    gpu.capture(&heap.default_pool(), &stream, || gpu.stamped(heap.on(&stream), 8 * CHUNK, 2));
}

#[test]
fn what_was_deferred_is_done_when_the_last_capture_ends() {
    for is_kept_by_a_graph in [true, false] {
        let gpu = Gpu::new();
        let (heap, main) = heap_of(8);
        let (pool, [first, second]) = (heap.default_pool(), [(); 2].map(|()| heap.new_stream().unwrap()));
        let (block, _other) = (heap.alloc(CHUNK).unwrap(), heap.on(&first).alloc(CHUNK).unwrap());
        let old_graph = is_kept_by_a_graph.then(|| pool.begin_capture(&main).unwrap().end());
        let _graphs = gpu.capture(&pool, &first, || {
            let calls = gpu.calls(DEFERRED_CALLS);
            let inner = pool.begin_capture(&second).unwrap();
            match old_graph {
                Some(graph) => graph.keep(&block).unwrap(),
                None => block.record_stream(&heap.new_stream().unwrap()).unwrap(),
            }
            drop(block);
            let inner = inner.end();
            assert_eq!((awaiting(&heap), gpu.calls(DEFERRED_CALLS)), (CHUNK, calls));
            inner
        });
        assert_eq!(awaiting(&heap), 0);
    }
}

#[test]
fn a_capture_leaves_old_mappings_spare_chunks_and_empty_pools_alone() {
    for is_finished in [true, false] {
        let gpu = Gpu::new();
        // Eight slots for large blocks, so that growing soon meets an old mapping.
        gpu.set_memory(8 * CHUNK).set_address_space(9 * CHUNK);
        let (heap, stream) = heap_of(8);
        gpu.set_address_space(GIB).set_taken_by_others(3 * CHUNK);
        let (empty_pool, other) = (heap.new_pool().unwrap(), heap.new_stream().unwrap());
        empty_pool.on(&stream).available().unwrap();
        let [a, b, c, _d, _e] = [1, 2, 3, 4, 5].map(|seed| gpu.stamped(heap.on(&stream), CHUNK, seed));
        drop((a, c));
        let _remapped = gpu.stamped(heap.on(&stream), 2 * CHUNK, 6);
        if is_finished {
            gpu.finish_all();
        }
        poll(&heap);
        gpu.verify(&stream, &b, 2);
        drop(b);
        gpu.capture(&heap.default_pool(), &other, || {
            let calls = gpu.calls(DEFERRED_CALLS);
            drop(empty_pool);
            gpu.set_taken_by_others(0);
            for size in [3 * CHUNK, 2 * CHUNK] {
                assert_out_of_memory(heap.alloc(size));
            }
            let _last_slot = heap.on(&other).alloc(CHUNK).unwrap();
            assert_out_of_memory(heap.on(&other).alloc(CHUNK));
            // The driver gives one chunk of the two.
            gpu.set_taken_by_others(CHUNK);
            assert_out_of_memory(heap.new_pool().unwrap().on(&stream).alloc(2 * CHUNK));
            assert_eq!((heap.trim().unwrap(), gpu.calls(DEFERRED_CALLS)), (0, calls));
        });
    }
}

#[test]
fn a_capture_does_not_wait_for_the_chunks_that_a_failed_trim_left() {
    let gpu = Gpu::new();
    let (heap, stream) = heap_of(8);
    drop(gpu.stamped(heap.on(&stream), CHUNK, 1));
    gpu.fail_nth("cuEventSynchronize", 1, UNKNOWN_ERROR);
    heap.trim().unwrap_err();
    gpu.capture(&heap.default_pool(), &stream, || {
        let calls = gpu.calls(DEFERRED_CALLS);
        assert_eq!((heap.trim().unwrap(), gpu.calls(DEFERRED_CALLS)), (0, calls));
    });
}

#[test]
fn running_out_of_memory_in_a_capture_is_a_clean_error() {
    for (strategy, late_unmap) in Strategy::cases() {
        let gpu = Gpu::new();
        let scene = Scene::new(&gpu, strategy, late_unmap);
        let (heap, stream) = (&scene.heap, &scene.asker);
        gpu.capture(&heap.default_pool(), stream, || {
            let error = heap.on(stream).alloc(scene.request).unwrap_err();
            assert!(error.as_out_of_memory().unwrap().remedies.contains(&Remedy::EndTheCapture), "{error}");
        });
        heap.on(stream).alloc(scene.request).unwrap();
    }
}

#[test]
fn a_capture_that_nobody_announced_is_not_broken() {
    let gpu = Gpu::new();
    let (heap, stream) = heap_of(8);
    drop(gpu.stamped(heap.on(&stream), CHUNK, 1));
    gpu.begin_capture(raw(&stream), CaptureMode::Global);
    drop(heap.on(&heap.new_stream().unwrap()).alloc(CHUNK).unwrap());
    assert!(matches!(heap.trim(), Err(Error::Driver(error)) if error.code() == 900));
    let outside = heap.on(&heap.new_stream().unwrap()).alloc(CHUNK).unwrap();
    assert!(matches!(outside.pin(&stream), Err(Error::Driver(error)) if error.code() == 900));
    gpu.end_capture(raw(&stream)).unwrap();
}

#[test]
fn announcing_puts_up_with_a_capture_already_begun_but_not_with_a_failed_fence() {
    let gpu = Gpu::new();
    let (heap, stream) = heap_of(8);
    let (pool, _block) = (heap.new_pool().unwrap(), heap.alloc(CHUNK).unwrap());
    gpu.fail_nth("cuEventRecord", 1, UNKNOWN_ERROR);
    assert!(matches!(pool.begin_capture(&stream), Err(Error::Driver(error)) if error.code() == 999));

    gpu.begin_capture(raw(&stream), CaptureMode::Global);
    let capture = pool.begin_capture(&stream).unwrap();
    gpu.end_capture(raw(&stream)).unwrap();
    drop(capture);
}

#[test]
fn a_checkpoint_brings_back_a_graphs_outputs_for_the_next_capture() {
    let gpu = Gpu::new();
    let (heap, stream) = heap_of(8);
    let (pool, side) = (heap.new_pool().unwrap(), heap.new_stream().unwrap());
    let (first, output) = gpu.capture(&pool, &stream, || gpu.stamped(heap.on(&stream), CHUNK, 1));
    let (checkpoint, address) = (pool.checkpoint().unwrap(), output.address());
    output.record_stream(&side).unwrap();
    gpu.stamp(&side, &output, 0);
    drop(output);
    gpu.capture(&pool, &stream, || assert!(matches!(pool.restore(&checkpoint), Err(Error::CaptureOpen(_)))));

    // Dropping that graph waited for the device.
    let output = pool.restore(&checkpoint).unwrap().pop().unwrap();
    output.record_stream(&side).unwrap();
    gpu.stamp(&side, &output, 0);
    drop(output);
    let output = pool.restore(&checkpoint).unwrap().pop().unwrap();
    assert_eq!(output.address(), address);
    let (second, _next) = gpu.capture(&pool, &stream, || {
        let next = gpu.stamped(heap.on(&stream), CHUNK, 2);
        gpu.verify(&stream, &output, 1);
        next
    });
    gpu.launch(first.executable, raw(&stream));
    gpu.launch(second.executable, raw(&stream));
}

#[test]
fn a_checkpoint_keeps_its_addresses_backed() {
    let gpu = Gpu::new();
    let (heap, stream) = heap_of(8);
    let pool = heap.new_pool().unwrap();
    let block = gpu.stamped(pool.on(&stream), CHUNK, 1);
    let checkpoint = pool.checkpoint().unwrap();
    drop(block);
    overwrite_the_rest(&gpu, &heap, &stream);
    gpu.stamp(&stream, &pool.restore(&checkpoint).unwrap()[0], 2);
}
