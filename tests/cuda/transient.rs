//! Blocks and pins that outlive a stream which is destroyed without notice, and pins that are shared with streams
//! that the heap never hears of. The driver fails a test on any use of a dead handle, and on any race.

use std::thread;

use strict_gpu::{CaptureMode, Gpu};
use vmheap::{AdoptedStreams, CaptureStatus, Error, Heap, RawStream, Stream};

use crate::rig::*;
use crate::scene::{Scene, Strategy};

/// A driver with and without events for the whole context, and a heap with and without PyTorch's rules.
const KINDS_OF_HEAP: [(u32, bool); 4] = [(12080, false), (12080, true), (12040, false), (12040, true)];

fn each_kind_of_heap(chunks: u64, test: impl Fn(&Gpu, &Heap)) {
    for (driver_version, pytorch_semantics) in KINDS_OF_HEAP {
        let gpu = Gpu::new();
        gpu.set("driver_version", driver_version);
        let mut config = config(chunks);
        config.pytorch_semantics = pytorch_semantics;
        let heap = heap_with(config);
        test(&gpu, &heap);
        assert_empty(&gpu, &heap);
    }
}

/// Runs `body` on a new transient stream, and destroys the stream with its work unfinished.
fn on_short_lived<T>(gpu: &Gpu, heap: &Heap, body: impl FnOnce(&Stream) -> T) -> T {
    let handle = gpu.stream();
    // SAFETY: the handle is valid during `body`, and no test records a block on it.
    let stream = AdoptedStreams::new(heap)
        .get(unsafe { RawStream::transient(0, handle.as_ptr()) })
        .unwrap()
        .into_owned();
    let result = body(&stream);
    gpu.destroy_stream(handle);
    result
}

#[test]
fn a_block_outlives_the_stream_that_allocated_it() {
    each_kind_of_heap(1, |gpu, heap| {
        let (reader, taker) = (heap.new_stream().unwrap(), heap.new_stream().unwrap());
        let block = on_short_lived(gpu, heap, |stream| gpu.stamped(heap.on(stream), CHUNK, 1));
        gpu.verify(&reader, &block.pin(&reader).unwrap(), 1);
        drop(block);

        let block = on_short_lived(gpu, heap, |stream| gpu.stamped(heap.on(stream), CHUNK, 2));
        let mut bytes = [0; 8];
        block.read(0, &mut bytes).unwrap();
        assert_eq!(bytes[..], gpu.peek(block.address(), 8));
        drop(block);

        drop(on_short_lived(gpu, heap, |stream| gpu.stamped(heap.on(stream), CHUNK, 3)));
        drop(gpu.stamped(heap.on(&taker), CHUNK, 4));
    });
}

#[test]
fn a_pin_outlives_its_stream_and_its_block() {
    each_kind_of_heap(1, |gpu, heap| {
        let on = heap.on(heap.default_stream());
        let block = gpu.stamped_movable(on, CHUNK, 1);
        let pinned = on_short_lived(gpu, heap, |stream| {
            let pinned = block.pin(stream).unwrap();
            gpu.stamp(stream, &pinned, 2);
            pinned
        });
        drop(block);
        assert_out_of_memory(on.alloc(CHUNK));

        // A consumer is ordered after the pin's stream even now.
        let consumer = heap.new_stream().unwrap();
        pinned.share(Some(&consumer)).unwrap();
        gpu.verify(&consumer, &pinned, 2);
        let calls = gpu.calls("cu*");
        drop(pinned);
        assert_eq!(gpu.calls("cu*"), calls);
        drop(gpu.stamped(on, CHUNK, 3));
    });
}

#[test]
fn the_work_of_a_pin_on_a_dead_stream_comes_before_reuse() {
    each_kind_of_heap(1, |gpu, heap| {
        let on = heap.on(heap.default_stream());
        let address = on.alloc_raw(CHUNK).unwrap();
        let pinned = on_short_lived(gpu, heap, |stream| {
            let pinned = heap.raw(address).pin(stream).unwrap();
            gpu.stamp(stream, &pinned, 1);
            pinned
        });
        assert_eq!(pinned.range(), (address, CHUNK));
        drop(pinned);
        heap.raw(address).free().unwrap();
        drop(gpu.stamped(on, CHUNK, 2));
    });
}

#[test]
fn a_shared_pin_covers_streams_that_nobody_named() {
    each_kind_of_heap(1, |gpu, heap| {
        let (on, consumer, unnamed) =
            (heap.on(heap.default_stream()), heap.new_stream().unwrap(), gpu.stream());
        let block = on.alloc_movable(CHUNK).unwrap();
        let pinned = block.pin(on.stream()).unwrap();
        gpu.stamp(on.stream(), &pinned, 1);
        pinned.share(Some(&consumer)).unwrap();
        gpu.order(raw(&consumer), unnamed);
        gpu.check(unnamed, pinned.address(), CHUNK, 1);
        drop((pinned, block));
        drop(gpu.stamped(on, CHUNK, 2));
    });
}

#[test]
fn a_transient_stream_moves_blocks_and_may_then_die() {
    for (strategy, driver_version) in Strategy::ALL.into_iter().flat_map(|it| [(it, 12080), (it, 12040)]) {
        let gpu = Gpu::new();
        gpu.set("driver_version", driver_version);
        let scene = Scene::new(&gpu, strategy, true);
        // A move must also wait for the streams that a shared pin never named.
        for (block, seed) in &scene.movable {
            let (pinned, unnamed) = (block.pin(&scene.reader).unwrap(), gpu.stream());
            pinned.share(None).unwrap();
            gpu.order(raw(&scene.reader), unnamed);
            gpu.check(unnamed, pinned.address(), pinned.size(), *seed);
        }
        let heap = &scene.heap;
        drop(on_short_lived(&gpu, heap, |stream| gpu.stamped(heap.on(stream), scene.request, 99)));
        assert_eq!(heap.work().copied_bytes > 0, strategy != Strategy::Remap);
        scene.verify_on(&gpu, &heap.new_stream().unwrap());
        assert_empty(&gpu, &scene.into_heap());
    }
}

/// Those are the streams whose fences cover the device: transient ones, and all under PyTorch's rules.
#[test]
fn one_stream_moves_the_blocks_of_another_that_is_fenced_with_the_device() {
    for (driver_version, pytorch_semantics) in KINDS_OF_HEAP {
        let gpu = Gpu::new();
        gpu.set("driver_version", driver_version);
        let mut config = config(4);
        (config.small_threshold, config.pre_alloc, config.pytorch_semantics) =
            (0, 4 * CHUNK, pytorch_semantics);
        let heap = heap_with(config);
        let [mover, reader] = streams(&heap);
        let blocks = on_short_lived(&gpu, &heap, |stream| {
            let all = (0..8).map(|seed| (gpu.stamped_movable(heap.on(stream), CHUNK / 2, seed), seed));
            let kept: Vec<_> = all.collect::<Vec<_>>().into_iter().step_by(2).collect();
            // Once the holes are idle, only the blocks themselves call for a wait.
            heap.trim().unwrap();
            gpu.finish_all();
            poll(&heap);
            kept.iter().for_each(|(block, seed)| gpu.stamp(stream, &block.pin(stream).unwrap(), *seed));
            kept
        });
        let planned = heap.on(&mover).plan(&[CHUNK]).unwrap();
        let report = heap.on(&mover).compact_for(&[CHUNK]).unwrap();
        assert!(
            report.fits && report.moved_blocks == planned.moved_blocks && report.work.host_waits <= 3,
            "{report}"
        );
        assert!(heap.on(&reader).compact_for(&[2 * CHUNK]).unwrap().fits);
        blocks.iter().for_each(|(block, seed)| gpu.verify(&reader, &block.pin(&reader).unwrap(), *seed));
    }
}

#[test]
fn under_pytorchs_rules_the_room_that_a_move_makes_is_safe_on_any_stream() {
    for (strategy, driver_version) in Strategy::ALL.into_iter().flat_map(|it| [(it, 12080), (it, 12040)]) {
        let gpu = Gpu::new();
        gpu.set("driver_version", driver_version);
        let scene = Scene::configured(&gpu, strategy, |config| config.pytorch_semantics = true);
        let block = scene.heap.on(&scene.asker).alloc(scene.request).unwrap();
        gpu.fill(gpu.stream(), block.address(), block.size(), 99);
        scene.verify_on(&gpu, &scene.reader);
    }
}

#[test]
fn a_pin_that_ends_during_the_wait_for_the_device_is_waited_for_too() {
    let gpu = Gpu::new();
    gpu.set("driver_version", 12040);
    let scene = Scene::configured(&gpu, Strategy::Slide, |config| config.pytorch_semantics = true);
    let (owner, (block, seed)) = (scene.heap.default_stream(), &scene.movable[0]);
    gpu.synchronize_device(0);
    gpu.stall(raw(owner));
    gpu.noop(raw(owner));
    thread::scope(|scope| {
        let mover = scope.spawn(|| scene.heap.on(&scene.asker).alloc(scene.request).unwrap());
        gpu.wait_until_blocked(1);
        gpu.stamp(owner, &block.pin(owner).unwrap(), *seed);
        gpu.resume_all();
        mover.join().unwrap();
    });
    scene.verify_on(&gpu, &scene.reader);
}

#[test]
fn under_pytorchs_rules_another_thread_does_not_get_a_block_that_is_yet_to_be_copied() {
    let gpu = Gpu::new();
    let scene = Scene::configured(&gpu, Strategy::Slide, |config| config.pytorch_semantics = true);
    let (on, prefetcher) = (scene.heap.on(&scene.asker), gpu.stream());
    gpu.stall(raw(&scene.asker));
    thread::scope(|scope| {
        scope.spawn(|| assert!(on.compact_for(&[scene.request]).unwrap().moved_blocks > 0));
        gpu.wait_until_blocked(1);
        scope.spawn(|| {
            let block = on.alloc(scene.request).unwrap();
            gpu.fill(prefetcher, block.address(), block.size(), 99);
        });
        gpu.wait_until_blocked(2);
        gpu.resume_all();
    });
    scene.verify_on(&gpu, &scene.reader);
}

#[test]
fn under_pytorchs_rules_a_capture_does_not_begin_while_a_block_is_yet_to_be_copied() {
    let gpu = Gpu::new();
    let scene = Scene::configured(&gpu, Strategy::Slide, |config| {
        (config.pytorch_semantics, config.capacity) = (true, None);
    });
    let full = scene.heap.memory_reserved() as f64 / scene.heap.device().total_bytes as f64;
    scene.heap.set_memory_fraction(full * 1.001).unwrap();
    let (on, prefetcher) = (scene.heap.on(&scene.asker), gpu.stream());
    let (pool, origin) = (scene.heap.new_pool().unwrap(), scene.heap.new_stream().unwrap());
    gpu.stall(raw(&scene.asker));
    thread::scope(|scope| {
        scope.spawn(|| assert!(on.compact_for(&[scene.request]).unwrap().moved_blocks > 0));
        gpu.wait_until_blocked(1);
        // On a full device a capture begins with a trim, which would wait anyway.
        scene.heap.set_memory_fraction(1.0).unwrap();
        scope.spawn(|| {
            let _capture = pool.begin_capture(&origin).unwrap();
            let block = on.alloc(scene.request).unwrap();
            gpu.fill(prefetcher, block.address(), block.size(), 99);
        });
        gpu.wait_until_blocked(2);
        gpu.resume_all();
    });
    scene.verify_on(&gpu, &scene.reader);
}

#[test]
fn a_graph_can_use_a_block_of_a_dead_stream() {
    each_kind_of_heap(2, |gpu, heap| {
        let (pool, origin) = (heap.new_pool().unwrap(), heap.new_stream().unwrap());
        let block = on_short_lived(gpu, heap, |stream| gpu.stamped(heap.on(stream), CHUNK, 1));
        let other = on_short_lived(gpu, heap, |stream| heap.on(stream).alloc(CHUNK).unwrap());
        gpu.synchronize_device(0);
        let (captured, ()) = gpu.capture(&pool, &origin, || {
            match block.pin(&origin) {
                Ok(pinned) => gpu.verify(&origin, &pinned, 1),
                // With no event for the whole device, the heap has not seen the dead stream finish.
                Err(error) => {
                    assert!(matches!(error, Error::CaptureOpen(_)) && gpu.calls("cuEventQuery") == 0)
                }
            }
            drop(other);
        });
        replay_after(gpu, &captured, &origin);
    });
}

#[test]
fn an_unannounced_capture_is_recognised_and_left_valid() {
    each_kind_of_heap(4, |gpu, heap| {
        // This leaves work that the next miss would like to fence.
        drop(on_short_lived(gpu, heap, |stream| gpu.stamped(heap.on(stream), CHUNK, 1)));
        on_short_lived(gpu, heap, |stream| {
            assert_eq!(heap.capture_status(stream).unwrap(), CaptureStatus::NotCaptured);
            gpu.begin_capture(raw(stream), CaptureMode::Global);
            assert_eq!(heap.capture_status(stream).unwrap(), CaptureStatus::Unannounced);
            let block = heap.on(stream).alloc(2 * CHUNK).unwrap();
            gpu.end_capture(raw(stream)).expect("the capture is still valid");
            drop(block);
        });
        let (pool, origin) = (heap.new_pool().unwrap(), heap.new_stream().unwrap());
        gpu.capture(&pool, &origin, || {
            assert_eq!(heap.capture_status(&origin).unwrap(), CaptureStatus::Announced)
        });
    });
}

#[test]
fn following_a_dead_stream_stops_the_host_only_on_a_driver_with_no_event_for_the_device() {
    for (driver_version, waits) in [(12080, (2, 0)), (12040, (0, 2))] {
        let gpu = Gpu::new();
        gpu.set("driver_version", driver_version);
        let (heap, main) = heap_of(2);
        let (block, pinned) = on_short_lived(&gpu, &heap, |stream| {
            let block = gpu.stamped(heap.on(stream), CHUNK, 1);
            let pinned = block.pin(stream).unwrap();
            (block, pinned)
        });
        let consumer = heap.new_stream().unwrap();
        pinned.share(Some(&consumer)).unwrap();
        gpu.verify(&consumer, &pinned, 1);
        gpu.verify(&main, &block.pin(&main).unwrap(), 1);
        assert_eq!((heap.work().stream_waits, heap.work().host_waits), waits);
    }
}

#[test]
fn following_a_dead_stream_is_refused_where_it_would_spoil_a_capture_and_reports_a_drivers_failure() {
    let gpu = Gpu::new();
    let (heap, main) = heap_of(2);
    let pinned =
        on_short_lived(&gpu, &heap, |stream| heap.on(stream).alloc(CHUNK).unwrap().pin(stream).unwrap());
    let consumer = heap.new_stream().unwrap();
    let is_refused = || matches!(pinned.share(Some(&consumer)), Err(Error::CaptureOpen(_)));
    gpu.capture(&heap.default_pool(), &main, || assert!(is_refused()));
    gpu.begin_capture(raw(&consumer), CaptureMode::Global);
    assert!(is_refused());
    gpu.end_capture(raw(&consumer)).expect("the capture is still valid");

    gpu.fail_nth("cuCtxRecordEvent", 1, UNKNOWN_ERROR);
    assert!(matches!(pinned.share(Some(&consumer)), Err(Error::Driver(_))));
}
