//! Moving live blocks under running work.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread;

use strict_gpu::{Gpu, Pace};
use vmheap::EventKind;

use crate::rig::*;
use crate::scene::{Scene, Strategy, UNIT};

#[test]
fn each_layout_calls_for_its_strategy() {
    for strategy in Strategy::ALL {
        let gpu = Gpu::new();
        let scene = Scene::new(&gpu, strategy, true);
        let moves = Arc::new(Mutex::new(Vec::new()));
        let heard = moves.clone();
        let _listening = scene.heap.listen(move |event| {
            if let EventKind::Move { from, .. } = event.kind {
                heard.lock().unwrap().push(from.abs_diff(event.address) < event.size as u64);
            }
        });
        let before = scene.heap.work();
        scene.heap.on(&scene.asker).alloc(scene.request).unwrap();
        let (work, moves) = (scene.heap.work().since(&before), moves.lock().unwrap());
        let seen = match (!moves.is_empty(), moves.contains(&true), work.mapped > 0) {
            (false, ..) => Strategy::Remap,
            (true, false, false) => Strategy::Clear,
            (true, true, false) => Strategy::Slide,
            (true, false, true) => Strategy::EmptyChunks,
            (true, true, true) => Strategy::Join,
        };
        assert_eq!(seen, strategy);
    }
}

#[test]
fn a_move_is_ordered_on_every_stream_and_the_host_does_not_wait() {
    for (strategy, late_unmap) in Strategy::cases() {
        let gpu = Gpu::new();
        let scene = Scene::new(&gpu, strategy, late_unmap);
        let block = gpu.stamped(scene.heap.on(&scene.asker), scene.request, 99);
        for stream in [&scene.reader, scene.heap.default_stream(), &scene.heap.new_stream().unwrap()] {
            scene.verify_on(&gpu, stream);
        }
        gpu.verify(&scene.asker, &block, 99);
        let host_waits = gpu.calls("cuEventSynchronize,cuStreamSynchronize,cuCtxSynchronize");
        assert!(host_waits == 0 || !late_unmap, "{strategy:?}");
    }
}

#[test]
fn room_made_for_one_stream_is_safe_to_take_on_another_or_to_give_back() {
    for ((strategy, late_unmap), is_trimmed) in Strategy::cases().flat_map(|it| [(it, true), (it, false)]) {
        let gpu = Gpu::new();
        let scene = Scene::new(&gpu, strategy, late_unmap);
        let (heap, taker) = (&scene.heap, scene.heap.new_stream().unwrap());
        assert!(heap.on(&scene.asker).compact_for(&[scene.request]).unwrap().fits);
        if is_trimmed {
            heap.trim().unwrap();
        }
        drop(gpu.stamped(heap.on(&taker), scene.request, 99));
        scene.verify_on(&gpu, &taker);
    }
}

#[test]
fn a_moved_blocks_old_address_stays_mapped_for_its_readers() {
    for (strategy, late_unmap) in Strategy::cases() {
        let gpu = Gpu::new();
        let scene = Scene::new(&gpu, strategy, late_unmap);
        // Now only the blocks have unfinished work, and the holes have none.
        gpu.finish_all();
        poll(&scene.heap);
        for (block, seed) in &scene.movable {
            let reader = scene.heap.new_stream().unwrap();
            gpu.verify(&reader, &block.pin(&reader).unwrap(), *seed);
        }
        assert!(scene.heap.on(&scene.asker).compact_for(&[scene.request]).unwrap().fits);
        scene.heap.trim().unwrap();
    }
}

#[test]
fn a_join_keeps_clear_of_an_old_mapping_that_is_still_in_use() {
    let gpu = Gpu::new();
    gpu.set_memory(11 * CHUNK);
    let mut config = config(11);
    (config.small_threshold, config.pre_alloc) = (0, 11 * CHUNK);
    let heap = heap_with(config);
    let on = heap.on(heap.default_stream());
    let islands = [1, 2, 3].map(|seed| {
        (gpu.stamped_movable(on, 5 * UNIT, seed), on.alloc(3 * UNIT).unwrap(), on.alloc(CHUNK).unwrap())
    });
    let [below, gap, above, _wall, last] = [4, 5, 6, 7, 8].map(|seed| gpu.stamped(on, CHUNK, seed));
    drop(gap);
    heap.trim().unwrap();
    heap.set_memory_fraction(0.95).unwrap();
    // The last chunk fills the gap, and its old address begins the unused range.
    gpu.verify(on.stream(), &last, 8);
    drop((below, above, last));
    let _filler = on.alloc(3 * CHUNK).unwrap();
    let _kept = islands.map(|(block, _hole, wall)| (block, wall));
    drop(gpu.stamped(on, CHUNK, 9));
    assert!(heap.work().copied_bytes > 0);
}

#[test]
fn a_pinned_block_stays_where_it_is() {
    let gpu = Gpu::new();
    let scene = Scene::new(&gpu, Strategy::Slide, true);
    let pinned = scene.movable[0].0.pin(&scene.reader).unwrap();
    assert_out_of_memory(scene.heap.alloc(scene.request));
    gpu.verify(&scene.reader, &pinned, scene.movable[0].1);
    drop(pinned);
    drop(gpu.stamped(scene.heap.on(&scene.asker), scene.request, 99));
}

/// Raises a flag, also if the test panics.
struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn threads_pin_while_another_compacts() {
    let gpu = Gpu::new();
    gpu.set_pace(Pace::Random(3));
    let mut config = config(16);
    config.small_threshold = 0;
    let heap = heap_with(config);
    let on = heap.on(heap.default_stream());
    let mut random = fastrand::Rng::with_seed(3);
    let mut make = |seed| gpu.stamped_movable(on, random.u64(1..5) * UNIT, seed);
    let blocks: Vec<_> = (0..32).map(|seed| Mutex::new(Arc::new(make(seed)))).collect();
    let (is_over, reads) = (AtomicBool::new(false), AtomicU64::new(0));
    let mut moved = 0;
    thread::scope(|scope| {
        let _ends_the_readers = SetOnDrop(&is_over);
        for _ in 0..3 {
            scope.spawn(|| {
                let stream = heap.new_stream().unwrap();
                while !is_over.load(Relaxed) {
                    let seed = reads.fetch_add(1, Relaxed) as usize * 7 % blocks.len();
                    let block = blocks[seed].lock().unwrap().clone();
                    let pinned = block.pin(&stream).unwrap();
                    thread::yield_now();
                    gpu.verify(&stream, &pinned, seed as u32);
                }
            });
        }
        let mover = heap.new_stream().unwrap();
        for round in 0..2000 {
            let seed = round * 5 % 32;
            let block = Arc::new(make(seed));
            *blocks[seed as usize].lock().unwrap() = block;
            moved += heap.on(&mover).compact().map_or(0, |report| report.moved_blocks);
            thread::yield_now();
            if moved >= 200 && reads.load(Relaxed) >= 1000 {
                break;
            }
        }
    });
    assert!(moved >= 200, "only {moved} blocks moved");
    drop(blocks);
    assert_empty(&gpu, &heap);
}
