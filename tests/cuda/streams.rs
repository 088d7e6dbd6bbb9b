//! Reuse across streams: never too early, and no later than it need be.

use strict_gpu::{ANY_CALL, Gpu, Pace};
use vmheap::{Block, Heap, Stream};

use crate::rig::*;

/// The stream's work so far is done, and what comes next never is.
fn finish_and_stall(gpu: &Gpu, stream: &Stream) {
    gpu.finish(raw(stream));
    gpu.stall(raw(stream));
}

#[test]
fn a_freed_block_serves_its_own_stream_at_once() {
    let gpu = Gpu::new();
    let (heap, stream) = heap_of(8);
    gpu.stall(raw(&stream));
    let address = gpu.stamped(heap.on(&stream), 256, 1).address();
    assert_eq!(gpu.stamped(heap.on(&stream), 256, 2).address(), address);
    assert_eq!(gpu.calls("cuEventRecord"), 0);
    gpu.resume_all();
}

#[test]
fn the_hot_path_makes_no_driver_call() {
    let gpu = Gpu::new();
    let (heap, _) = heap_of(64);
    let sizes = [512, 100 * KIB, MIB, 9 * MIB];
    drop(heap.alloc_batch(sizes).unwrap());
    let calls = gpu.calls(ANY_CALL);
    for _ in 0..100 {
        assert!(heap.try_alloc_batch(&sizes) && !heap.needs_compact(&sizes));
        drop(heap.alloc_batch(sizes).unwrap());
        drop(sizes.map(|size| heap.alloc(size).unwrap()));
        drop(heap.alloc_movable(MIB).unwrap().pin(heap.default_stream()).unwrap());
    }
    assert_eq!(gpu.calls(ANY_CALL), calls);
}

#[test]
fn an_empty_block_can_be_recorded() {
    let _gpu = Gpu::new();
    let (heap, _) = heap_of(8);
    let ([other], block) = (streams(&heap), heap.alloc(0).unwrap());
    assert!(block.as_ptr().is_null());
    block.record_stream(&other).unwrap();
    block.finish_on(&other).unwrap();
}

#[test]
fn a_full_device_waits_on_the_device_for_another_streams_memory() {
    let gpu = Gpu::new();
    let (heap, first) = heap_of(8);
    let [second] = streams(&heap);
    gpu.stall(raw(&first));
    drop(gpu.stamped(heap.on(&first), 6 * CHUNK, 1));
    drop(gpu.stamped(heap.on(&second), 6 * CHUNK, 2));
    assert_eq!((heap.work().host_waits, heap.work().stream_waits), (0, 1));
    gpu.resume_all();
}

#[test]
fn with_room_no_stream_waits_for_another() {
    let gpu = Gpu::new();
    let (heap, first) = heap_of(16);
    let [second] = streams(&heap);
    gpu.stall(raw(&first));
    drop(gpu.stamped(heap.on(&first), 6 * CHUNK, 1));
    drop(gpu.stamped(heap.on(&second), 6 * CHUNK, 2));
    assert_eq!(gpu.calls("cuStreamWaitEvent,cuEventSynchronize,cuStreamSynchronize,cuCtxSynchronize"), 0);
    gpu.resume_all();
}

#[test]
fn sixty_four_streams_read_their_neighbours_buffers() {
    let gpu = Gpu::new();
    gpu.set_pace(Pace::Random(1));
    let (heap, _) = heap_of(40);
    let streams: [_; 64] = streams(&heap);
    for seed in 0..4 {
        let buffers = streams.each_ref().map(|stream| gpu.stamped(heap.on(stream), 131_072 * 4, seed));
        for (nth, buffer) in buffers.into_iter().enumerate() {
            let reader = &streams[(nth + 1) % streams.len()];
            gpu.order(raw(&streams[nth]), raw(reader));
            buffer.record_stream(reader).unwrap();
            gpu.verify(reader, &buffer, seed);
        }
    }
    assert_empty(&gpu, &heap);
}

#[test]
fn a_stalled_stream_holds_up_only_its_own_blocks() {
    let gpu = Gpu::new();
    let (heap, _) = heap_of(16);
    let [stalled, lively] = streams(&heap);
    gpu.stall(raw(&stalled));
    for reader in [&stalled, &lively, &lively] {
        let block = heap.alloc(CHUNK).unwrap();
        block.record_stream(reader).unwrap();
        gpu.stamp(reader, &block, 1);
    }
    assert_eq!(awaiting(&heap), 3 * CHUNK);
    gpu.finish_all();
    poll(&heap);
    assert_eq!(awaiting(&heap), CHUNK);
    drop(gpu.stamped(heap.on(heap.default_stream()), 2 * CHUNK, 2));
    assert_eq!((heap.memory_reserved(), heap.work().stream_waits), (3 * CHUNK, 0));
    gpu.resume_all();
}

#[test]
fn a_recorded_stream_holds_a_block_for_its_work_up_to_the_free() {
    let gpu = Gpu::new();
    let (heap, _) = heap_of(8);
    let ([other], block) = (streams(&heap), heap.alloc(CHUNK).unwrap());
    block.record_stream(&other).unwrap();
    gpu.finish(raw(&other));
    gpu.stamp(&other, &block, 1);
    drop(block);
    assert_eq!(awaiting(&heap), CHUNK);
    finish_and_stall(&gpu, &other);
    poll(&heap);
    assert_eq!(awaiting(&heap), 0);
    gpu.resume_all();
}

#[test]
fn finish_on_holds_a_block_for_the_work_so_far() {
    let gpu = Gpu::new();
    let (heap, _) = heap_of(8);
    let ([other], [early, late]) = (streams(&heap), heap.alloc_batch([CHUNK, 2 * CHUNK]).unwrap());
    gpu.stamp(&other, &early, 1);
    early.finish_on(&other).unwrap();
    finish_and_stall(&gpu, &other);
    gpu.stamp(&other, &late, 2);
    late.finish_on(&other).unwrap();
    drop((early, late));
    poll(&heap);
    assert_eq!(awaiting(&heap), 2 * CHUNK);
    gpu.resume_all();
}

#[test]
fn a_stream_that_is_never_idle_still_gives_up_what_it_has_finished_with() {
    // It is fenced when another stream allocates after it, and when a miss finds it busy.
    for frees_before_the_switch in [true, false] {
        let gpu = Gpu::new();
        let (heap, busy) = heap_of(8);
        let [other] = streams(&heap);
        let mut block = Some(gpu.stamped(heap.on(&busy), 6 * CHUNK, 1));
        block.take_if(|_| frees_before_the_switch);
        let _switch = heap.on(&other).alloc(0).unwrap();
        if block.take().is_some() {
            poll(&heap);
        }
        finish_and_stall(&gpu, &busy);
        drop(gpu.stamped(heap.on(&other), 6 * CHUNK, 2));
        assert_eq!(heap.work().stream_waits, 0);
        gpu.resume_all();
    }
}

#[test]
fn a_miss_does_not_poll_every_stream() {
    let gpu = Gpu::new();
    let (heap, _) = heap_of(1024);
    let busy: [_; 200] = streams(&heap);
    for stream in &busy {
        drop(gpu.stamped(heap.on(stream), CHUNK, 1));
    }
    let queries = || gpu.calls("cuEventQuery,cuStreamQuery");
    let (before, created) = (queries(), heap.work().created);
    let _block = heap.alloc(CHUNK).unwrap();
    assert!(heap.work().created > created && queries() - before <= 40, "{} queries", queries() - before);
}

#[test]
fn a_stream_for_each_call_piles_nothing_up() {
    let gpu = Gpu::new();
    let (heap, main) = heap_of(1024);
    let (weights, mut last) = (gpu.stamped(heap.on(&main), CHUNK, 0), None::<Block>);
    for call in 0..500 {
        let stream = heap.new_stream().unwrap();
        gpu.verify(&stream, &weights.pin(&stream).unwrap(), 0);
        let scratch = gpu.stamped(heap.on(&stream), CHUNK, call);
        gpu.stamped(heap.on(&stream), KIB, call).record_stream(&main).unwrap();
        // The main stream always has a free that no fence follows.
        gpu.finish_all();
        last.replace(gpu.stamped(heap.on(&main), CHUNK, call))
            .into_iter()
            .for_each(|it| it.free_from(&stream));
        drop(scratch);
    }
    let live = gpu.live();
    assert!(live.streams <= 50 && live.events <= 1000 && live.bytes <= 32 * CHUNK, "{live:?}");
}

#[test]
fn streams_that_are_first_seen_in_a_capture_pile_nothing_up() {
    let gpu = Gpu::new();
    let (heap, main) = heap_of(64);
    let call = || drop(gpu.stamped(heap.on(&heap.new_stream().unwrap()), KIB, 1));
    for _ in 0..100 {
        let capture = heap.default_pool().begin_capture(&main).unwrap();
        call();
        drop(capture);
    }
    assert!(gpu.live().streams <= 10, "{:?}", gpu.live());
}

#[test]
fn a_new_stream_does_not_inherit_a_dropped_ones_unfinished_memory() {
    let gpu = Gpu::new();
    let (heap, _) = heap_of(64);
    for call in 0..16 {
        drop(gpu.stamped(heap.on(&heap.new_stream().unwrap()), CHUNK, call));
    }
}

#[test]
fn a_dropped_stream_is_remembered_while_it_has_a_block() {
    let gpu = Gpu::new();
    let (heap, main) = heap_of(8);
    let block = gpu.stamped(heap.on(&heap.new_stream().unwrap()), 8 * CHUNK, 1);
    heap.alloc(0).unwrap();
    heap.on(&heap.new_stream().unwrap()).alloc(0).unwrap();
    drop(block);
    drop(gpu.stamped(heap.on(&main), 8 * CHUNK, 2));
}

#[test]
fn memory_keeps_its_unfinished_uses_through_streams_that_never_touch_it() {
    // The second stream may be the first, and the chunks may have to change home on the way.
    for (is_relayed, has_gap) in [(true, false), (true, true), (false, true)] {
        let gpu = Gpu::new();
        let (heap, first) = heap_of(4);
        let [second, third] = streams(&heap);
        let [a, b, c, _last] = heap.alloc_batch([CHUNK; 4]).unwrap();
        let (freed, _kept) = if has_gap { ([a, c], b) } else { ([a, b], c) };
        gpu.stamp(&first, &freed[0], 1);
        drop(freed);
        assert!(heap.on(if is_relayed { &second } else { &first }).compact_for(&[2 * CHUNK]).unwrap().fits);
        drop(gpu.stamped(heap.on(&third), 2 * CHUNK, 2));
    }
}

#[test]
fn a_block_that_stops_awaiting_does_not_make_its_neighbour_look_finished() {
    for is_below in [true, false] {
        let gpu = Gpu::new();
        let (heap, main) = heap_of(1);
        let [reader, taker] = streams(&heap);
        let [low, high] = heap.alloc_batch([MIB; 2]).unwrap();
        let (early, late) = if is_below { (low, high) } else { (high, low) };
        early.record_stream(&reader).unwrap();
        gpu.stamp(&reader, &early, 1);
        drop(early);
        poll(&heap);
        gpu.stamp(&main, &late, 2);
        drop(late);
        gpu.finish(raw(&reader));
        poll(&heap);
        drop(gpu.stamped(heap.on(&taker), CHUNK, 3));
    }
}

/// A reader that declares nothing has work on a block that is freed, and the owner has none.
fn check_undeclared_read(reader: fn(&Gpu, &Heap) -> Stream, free: fn(Block, &Stream)) {
    for ending in ["another stream takes it", "it is unmapped", "the owner is seen to be idle"] {
        let gpu = Gpu::new();
        let mut config = config(8);
        config.undeclared_uses = true;
        let heap = heap_with(config);
        let ([owner, taker], reader) = (streams(&heap), reader(&gpu, &heap));
        let [earlier, block] = heap.on(&owner).alloc_batch([2 * CHUNK, 6 * CHUNK]).unwrap();
        // An older fence of the owner completes, and says nothing of this reader.
        drop(earlier);
        let _switch = heap.on(&taker).alloc(0).unwrap();
        gpu.stamp(&reader, &block, 1);
        free(block, &reader);
        match ending {
            "it is unmapped" => assert_eq!(heap.trim().unwrap(), 8 * CHUNK),
            "the owner is seen to be idle" => poll(&heap),
            _ => {}
        }
        drop(gpu.stamped(heap.on(&taker), 8 * CHUNK, 2));
    }
}

#[test]
fn the_default_stream_may_use_blocks_undeclared_if_the_configuration_says_so() {
    check_undeclared_read(|_, heap| heap.default_stream().clone(), |block, _| drop(block));
}

#[test]
fn the_stream_that_is_current_at_a_free_may_have_used_the_block() {
    check_undeclared_read(|_, heap| heap.new_stream().unwrap(), Block::free_from);
    check_undeclared_read(|gpu, _| eager(gpu), Block::free_from);
}

#[test]
fn reading_and_writing_follow_the_blocks_stream_and_are_over_on_return() {
    let gpu = Gpu::new();
    let (heap, stream) = heap_of(8);
    let mut block = gpu.stamped(heap.on(&stream), KIB, 1);
    block.write(8, b"written").unwrap();
    assert!(gpu.is_idle(raw(&stream)));
    let mut bytes = [0; 7];
    block.read(8, &mut bytes).unwrap();
    assert_eq!(&bytes, b"written");
}
