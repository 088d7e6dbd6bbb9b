//! A driver that fails: each call in turn, and then for good.

use strict_gpu::{ANY_CALL, Gpu};
use vmheap::{Block, Budget, Error, Heap, Pool, Result, Sleep, Stream};

use crate::rig::*;
use crate::scene::{Scene, Strategy};

/// Fails each driver call of `act` in turn, each time in a new scene. After the failure, and after a second
/// try that must succeed, the heap validates and `verify` holds. At the end nothing has leaked.
fn fail_each_call<S>(
    set_up: impl Fn(&Gpu) -> (Heap, S),
    act: impl Fn(&Gpu, &Heap, &S) -> Result<()>,
    verify: impl Fn(&Gpu, &S),
) {
    for (filter, code) in [(ANY_CALL, UNKNOWN_ERROR), ("cuMem*", OUT_OF_MEMORY)] {
        for nth in 1.. {
            let gpu = Gpu::new();
            let (heap, scene) = set_up(&gpu);
            gpu.fail_nth(filter, nth, code);
            let result = act(&gpu, &heap, &scene);
            gpu.stop_failing();
            if gpu.failures_injected() == 0 {
                assert!(result.is_ok() && nth > 1, "{result:?}");
                break;
            }
            println!("call {nth} of {filter}: {result:?}");
            assert!(matches!(result, Ok(()) | Err(Error::Driver(_) | Error::OutOfMemory(_))));
            heap.validate().unwrap();
            assert_eq!(heap.memory_reserved(), gpu.live().bytes);
            act(&gpu, &heap, &scene).unwrap();
            heap.validate().unwrap();
            verify(&gpu, &scene);
            drop(scene);
            assert_empty(&gpu, &heap);
        }
    }
}

#[test]
fn each_call_of_each_way_to_make_room() {
    for (strategy, late_unmap) in Strategy::cases() {
        println!("{strategy:?}, late unmap {late_unmap}");
        fail_each_call(
            |gpu| {
                let scene = Scene::new(gpu, strategy, late_unmap);
                (scene.heap.clone(), scene)
            },
            |gpu, heap, scene| {
                heap.on(&scene.asker).alloc(scene.request).map(|it| gpu.stamp(&scene.asker, &it, 99))
            },
            |gpu, scene| scene.verify_on(gpu, scene.heap.default_stream()),
        );
    }
}

#[test]
fn copies_that_keep_failing_lose_the_heap_only_within_a_slide_over_itself() {
    for (strategy, late_unmap) in Strategy::cases() {
        let mut losses = 0;
        for nth in 1.. {
            let gpu = Gpu::new();
            let scene = Scene::new(&gpu, strategy, late_unmap);
            gpu.fail_from("cuMemcpyDtoDAsync", nth, UNKNOWN_ERROR);
            match scene.heap.on(&scene.asker).alloc(scene.request) {
                Ok(_) => break,
                Err(Error::ContextLost(_)) => {
                    losses += 1;
                    assert!(matches!(scene.heap.alloc(1), Err(Error::ContextLost(_))));
                }
                Err(error) => {
                    assert!(matches!(error, Error::Driver(_)), "{error}");
                    scene.verify_on(&gpu, &scene.asker);
                    assert_empty(&gpu, &scene.into_heap());
                }
            }
        }
        assert_eq!(losses > 0, matches!(strategy, Strategy::Slide | Strategy::Join), "{strategy:?}");
    }
}

/// Blocks of both arenas with holes between them, and a stale mapping, all under unfinished work.
struct Sleeper {
    pool: Pool,
    stream: Stream,
    blocks: Vec<(Block, u32)>,
}

impl Sleeper {
    fn new(gpu: &Gpu) -> (Heap, Self) {
        // Contents are saved byte by byte, so the chunks are small.
        const CHUNK: u64 = 64 * KIB;
        gpu.set_granularity(CHUNK);
        let mut config = vmheap::Config::default().with_capacity(6 * CHUNK);
        (config.chunk_size, config.small_threshold) = (Some(CHUNK), KIB);
        let heap = heap_with(config);
        let (pool, stream) = (heap.new_pool().unwrap(), heap.new_stream().unwrap());
        let make = |size, seed| (gpu.stamped(pool.on(&stream), size, seed), seed);
        let mut blocks: Vec<_> = (0..5).map(|seed| make(CHUNK, seed)).chain([make(512, 5)]).collect();
        blocks.retain(|(_, seed)| seed % 2 == 1);
        blocks.push(make(2 * CHUNK, 6));
        (heap, Self { pool, stream, blocks })
    }

    fn verify(gpu: &Gpu, scene: &Self) {
        scene.pool.wake().unwrap();
        scene.blocks.iter().for_each(|(block, seed)| gpu.verify(&scene.stream, block, *seed));
    }
}

#[test]
fn each_call_of_trim() {
    fail_each_call(Sleeper::new, |_, heap, _| heap.trim().map(drop), Sleeper::verify);
}

#[test]
fn each_call_of_sleep() {
    fail_each_call(Sleeper::new, |_, _, scene| scene.pool.sleep(Sleep::SaveContents), Sleeper::verify);
    // Waking mends a sleep that failed just as well as sleeping again.
    let sleep_and_wake = |_: &Gpu, _: &Heap, scene: &Sleeper| {
        scene.pool.wake()?;
        scene.pool.sleep(Sleep::SaveContents)
    };
    fail_each_call(Sleeper::new, sleep_and_wake, Sleeper::verify);
}

#[test]
fn each_call_of_wake() {
    let asleep = |gpu: &Gpu| {
        let (heap, scene) = Sleeper::new(gpu);
        scene.pool.sleep(Sleep::SaveContents).unwrap();
        // Waking has to take these chunks back.
        drop(gpu.stamped(heap.on(&scene.stream), heap.capacity() / 2, 7));
        (heap, scene)
    };
    let wake = |_: &Gpu, _: &Heap, scene: &Sleeper| {
        scene.pool.wake().inspect_err(|_| assert!(scene.pool.is_asleep()))
    };
    fail_each_call(asleep, wake, Sleeper::verify);
}

#[test]
fn each_call_of_making_a_heap() {
    for nth in 1.. {
        let gpu = Gpu::new();
        let mut config = config(4);
        config.pre_alloc = 2 * CHUNK;
        gpu.fail_nth(ANY_CALL, nth, UNKNOWN_ERROR);
        let heap = Stream::cuda(0).and_then(|stream| Heap::cuda(stream, config));
        gpu.stop_failing();
        assert!(matches!(heap, Ok(_) | Err(Error::Driver(_))), "{heap:?}");
        if gpu.failures_injected() == 0 {
            assert!(heap.is_ok() && nth > 1, "{heap:?}");
            break;
        }
    }
}

#[test]
fn a_batch_that_fails_before_it_plans_keeps_nothing() {
    let gpu = Gpu::new();
    let (heap, stream) = heap_of(8);
    drop(heap.alloc(CHUNK).unwrap());
    gpu.fail_from("cuCtxSynchronize", 1, UNKNOWN_ERROR);
    drop(gpu.capture(&heap.default_pool(), &stream, || {}));
    assert!(matches!(heap.alloc_batch([CHUNK, CHUNK]), Err(Error::Driver(_))));
    assert_empty(&gpu, &heap);
}

#[test]
fn once_the_context_is_seen_to_be_lost_every_call_says_so() {
    let gpu = Gpu::new();
    let (heap, stream) = heap_of(8);
    let (pool, other) = (heap.new_pool().unwrap(), heap.new_stream().unwrap());
    let checkpoint = pool.checkpoint().unwrap();
    let [mut block, free] = heap.alloc_batch([CHUNK, CHUNK]).unwrap();
    drop(free);
    gpu.lose_context();
    let results = [
        heap.alloc(4 * CHUNK).map(drop),
        // This one would have needed no driver.
        heap.alloc(CHUNK).map(drop),
        heap.alloc_batch([CHUNK]).map(drop),
        heap.alloc_movable(CHUNK).map(drop),
        heap.plan(&[CHUNK]).map(drop),
        heap.compact_for(&[CHUNK]).map(drop),
        heap.compact_within(Budget::default()).map(drop),
        heap.available().map(drop),
        heap.trim().map(drop),
        heap.validate(),
        heap.new_stream().map(drop),
        heap.new_pool().map(drop),
        heap.allow_peer(0),
        heap.set_memory_fraction(0.5),
        heap.listen(|_| {}).map(drop),
        block.record_stream(&other),
        block.finish_on(&other),
        block.pin(&stream).map(drop),
        block.read(0, &mut [0]),
        block.write(0, &[0]),
        pool.on(&stream).alloc(CHUNK).map(drop),
        pool.sleep(Sleep::DiscardContents),
        pool.wake(),
        pool.checkpoint().map(drop),
        pool.restore(&checkpoint).map(drop),
        pool.begin_capture(&stream).map(drop),
        stream.synchronize(),
        stream.fence().map(drop),
    ];
    for (nth, result) in results.iter().enumerate() {
        assert!(matches!(result, Err(Error::ContextLost(cause)) if cause.code() == 700), "{nth}: {result:?}");
    }
    assert!(!heap.try_alloc_batch(&[CHUNK]));
    drop(block);
    assert_eq!(heap.memory_allocated(), 0);
}

#[test]
fn a_dropped_graphs_failed_wait_is_made_by_the_next_call_that_needs_its_memory() {
    for call in ["alloc", "trim", "wake", "restore"] {
        let gpu = Gpu::new();
        let (heap, stream) = heap_of(8);
        let [pool, sleeper] = [(); 2].map(|()| heap.new_pool().unwrap());
        let _asleep = sleeper.on(&stream).alloc(4 * CHUNK).unwrap();
        sleeper.sleep(Sleep::DiscardContents).unwrap();
        let block = pool.on(&stream).alloc(6 * CHUNK).unwrap();
        let checkpoint = (call == "restore").then(|| pool.checkpoint().unwrap());
        let (captured, ()) = gpu.capture(&heap.default_pool(), &stream, || gpu.stamp(&stream, &block, 1));
        captured.graph.keep(&block).unwrap();
        gpu.launch(captured.executable, gpu.stream());
        gpu.fail_nth("cuCtxSynchronize", 1, UNKNOWN_ERROR);
        drop((block, captured));
        match checkpoint {
            Some(checkpoint) => gpu.stamp(&stream, &pool.restore(&checkpoint).unwrap()[0], 2),
            None if call == "alloc" => drop(gpu.stamped(heap.on(&stream), 8 * CHUNK, 2)),
            None if call == "trim" => assert_eq!(heap.trim().unwrap(), 6 * CHUNK),
            None => sleeper.wake().unwrap(),
        }
    }
}

#[test]
fn a_pool_stays_until_its_dropped_graph_has_been_waited_for() {
    let gpu = Gpu::new();
    let (heap, stream) = heap_of(8);
    gpu.fail_from("cuCtxSynchronize", 1, UNKNOWN_ERROR);
    drop(gpu.capture(&heap.new_pool().unwrap(), &stream, || {}));
    assert_empty(&gpu, &heap);
}
