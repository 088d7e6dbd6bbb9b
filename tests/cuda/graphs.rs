//! What graphs and checkpoints keep: memory that a replay may touch stays backed, private and in place.

use strict_gpu::{CaptureMode, Gpu};
use vmheap::{Block, Error, Heap, Stream};

use crate::rig::*;

/// Overwrites all the memory that the heap will part with, and gives it back to the driver.
fn overwrite_the_rest(gpu: &Gpu, heap: &Heap, stream: &Stream) {
    let on = heap.on(stream);
    let taken: Vec<_> = std::iter::from_fn(|| on.alloc(MIB).ok()).collect();
    taken.iter().for_each(|block| gpu.stamp(stream, block, u32::MAX));
    drop(taken);
    heap.trim().unwrap();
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
