//! An open capture: what the heap still does in it, what it refuses, and what it puts off.

use std::thread;

use strict_gpu::{CaptureMode, Gpu};
use vmheap::{Error, Remedy, Rule, Sleep};

use crate::rig::*;
use crate::scene::{Scene, Strategy};

/// What must wait until no capture is open.
const DEFERRED_CALLS: &str = "cuEventRecord,cuEventQuery,cuStreamQuery,cuStreamWaitEvent,cuEventSynchronize,cuStreamSynchronize,\
     cuCtxSynchronize,cuMemUnmap,cuMemRelease,cuMemAddressFree,cuMemGetInfo,cuMemcpy*";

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
    let ([stream, side], fleeting) = (streams(&heap), eager(&gpu));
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
        let (pool, [first, second]) = (heap.default_pool(), streams(&heap));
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
        gpu.set_memory(8 * CHUNK).set_address_space(17 * CHUNK);
        let (heap, stream) = heap_of(8);
        gpu.set_address_space(GIB).set_taken_by_others(3 * CHUNK);
        let (empty_pool, other) = (heap.new_pool().unwrap(), heap.new_stream().unwrap());
        empty_pool.on(&stream).available().unwrap();
        gpu.set_address_space(gpu.get("reserved_addresses"));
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
            gpu.set_address_space(GIB).set_taken_by_others(CHUNK);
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
fn pinning_a_block_of_a_captured_stream_elsewhere_does_not_stop_the_host() {
    let gpu = Gpu::new();
    let (heap, owner) = heap_of(8);
    let user = heap.new_stream().unwrap();
    let block = gpu.stamped(heap.on(&owner), CHUNK, 1);
    gpu.capture(&heap.default_pool(), &owner, || {
        gpu.verify(&user, &block.pin(&user).unwrap(), 1);
        assert_eq!((heap.work().stream_waits, heap.work().host_waits), (1, 0));
    });
}

#[test]
fn a_capture_reuses_the_blocks_that_it_has_allocated_even_if_they_were_pinned() {
    let gpu = Gpu::new();
    let (heap, stream) = heap_of(8);
    gpu.capture(&heap.new_pool().unwrap(), &stream, || {
        for seed in 0..4 {
            gpu.stamp(&stream, &heap.on(&stream).alloc(CHUNK).unwrap().pin(&stream).unwrap(), seed);
        }
        assert_eq!(heap.memory_reserved(), CHUNK);
    });
}
