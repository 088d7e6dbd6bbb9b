//! A registered range keeps its physical memory, whatever else the heap does.

use strict_gpu::Gpu;
use vmheap::{Error, Registration, Sleep};

use crate::rig::*;
use crate::scene::{Scene, Strategy};

impl Memory for Registration {
    fn range(&self) -> (u64, u64) {
        (self.address(), self.size())
    }
}

/// What a network card would have noted: the physical memory behind each chunk.
pub fn physical_chunks(gpu: &Gpu, registration: &Registration) -> Vec<u64> {
    let chunks = registration.chunks();
    (0..chunks.count).map(|index| gpu.physical(chunks.address + index * chunks.chunk_size).unwrap()).collect()
}

#[test]
fn a_freed_block_stays_while_everything_around_it_is_remapped_and_trimmed() {
    let gpu = Gpu::new();
    let (heap, stream) = heap_of(8);
    let [before, block, after] = [(3 * MIB, 1), (2 * MIB, 2), (11 * MIB, 3)]
        .map(|(size, seed)| gpu.stamped(heap.on(&stream), size, seed));
    let [first, second] = [(); 2].map(|()| block.register().unwrap());
    let physical = physical_chunks(&gpu, &first);
    assert_eq!((first.chunks().address, physical.len()), (before.address() + CHUNK, 2));
    drop((before, block, after, first));

    assert_out_of_memory(heap.alloc(7 * CHUNK));
    drop(gpu.stamped(heap.on(&stream), 6 * CHUNK, 4));
    heap.trim().unwrap();
    assert_eq!((heap.memory_reserved(), physical_chunks(&gpu, &second)), (2 * CHUNK, physical));
    gpu.verify(&stream, &second, 2);
    stream.synchronize().unwrap();
    drop(second);
    assert_empty(&gpu, &heap);
}

#[test]
fn no_way_of_copying_moves_a_registered_block() {
    for (strategy, late_unmap) in Strategy::cases().filter(|case| case.0 != Strategy::Remap) {
        let gpu = Gpu::new();
        let scene = Scene::new(&gpu, strategy, late_unmap);
        let guards: Vec<_> = scene.movable.iter().map(|(block, _)| block.register().unwrap()).collect();
        assert_out_of_memory(scene.heap.on(&scene.asker).alloc(scene.request));
        drop(guards);
        drop(scene.heap.on(&scene.asker).alloc(scene.request).unwrap());

        // The copies that made room have not finished, and a network card waits for no stream.
        for (block, seed) in &scene.movable {
            let (registration, card) = (block.register().unwrap(), gpu.stream());
            gpu.check(card, registration.address(), registration.size(), *seed);
            gpu.synchronize(card);
        }
    }
}

#[test]
fn a_pool_does_not_sleep_or_go_while_a_range_of_it_is_registered() {
    let gpu = Gpu::new();
    let (heap, stream) = heap_of(4);
    let pool = heap.new_pool().unwrap();
    let [block, sleeper] = [1, 2].map(|seed| gpu.stamped(pool.on(&stream), CHUNK, seed));
    pool.sleep(Sleep::SaveContents).unwrap();
    assert!(matches!(sleeper.register(), Err(Error::PoolAsleep)));
    pool.wake().unwrap();

    let registration = block.register().unwrap();
    drop((block, sleeper));
    let refusal = pool.sleep(Sleep::DiscardContents);
    assert!(matches!(refusal, Err(Error::InvalidArgument(why)) if why.contains("is registered")));
    drop(pool);
    heap.trim().unwrap();
    assert_eq!(heap.memory_reserved(), CHUNK);
    gpu.verify(&stream, &registration, 1);
    stream.synchronize().unwrap();
    drop(registration);
    assert_empty(&gpu, &heap);
}

#[test]
fn a_range_of_the_default_pool_lies_within_one_live_block() {
    let _gpu = Gpu::new();
    let (heap, stream) = heap_of(8);
    let (_small, owned) = (heap.alloc(512).unwrap(), heap.alloc(3 * CHUNK).unwrap());
    let raw = heap.on(&stream).alloc_raw(CHUNK).unwrap();
    let view = heap.register(owned.address() + CHUNK + 8, CHUNK - 8).unwrap();
    assert_eq!((view.chunks().address, view.chunks().count), (owned.address() + CHUNK, 1));
    assert_eq!((view.address(), view.size()), (owned.address() + CHUNK + 8, CHUNK - 8));
    assert_eq!(heap.register(raw, CHUNK).unwrap().chunks().count, 1);
    for (address, size) in [(owned.address(), 0), (owned.address() + 8, 3 * CHUNK), (raw, u64::MAX)] {
        assert!(matches!(heap.register(address, size), Err(Error::InvalidArgument(_))));
    }

    let freed = owned.address();
    drop(owned);
    for address in [0, u64::MAX, freed, raw + CHUNK] {
        assert!(matches!(heap.register(address, 1), Err(Error::UnknownAddress(it)) if it == address));
    }
    assert!(matches!(heap.alloc(0).unwrap().register(), Err(Error::InvalidArgument(_))));
}

/// The test driver's reservations are adjacent, so one arena's first byte is just past another's last.
#[test]
fn the_first_block_of_every_arena_is_found_by_its_address() {
    let _gpu = Gpu::new();
    let (heap, stream) = heap_of(6);
    let pools = [heap.default_pool(), heap.new_pool().unwrap(), heap.new_pool().unwrap()];
    let blocks = pools.each_ref().map(|pool| [KIB, CHUNK].map(|size| pool.on(&stream).alloc(size).unwrap()));
    for block in blocks.as_flattened() {
        assert_eq!(heap.register(block.address(), block.size()).unwrap().range(), block.range());
    }
}

#[test]
fn a_range_of_a_pool_keeps_its_memory_while_blocks_come_and_go_in_it() {
    let gpu = Gpu::new();
    let (heap, stream) = heap_of(6);
    let pool = heap.new_pool().unwrap();
    let start = pool.on(&stream).alloc(4 * CHUNK).unwrap().address();
    for (address, size) in [(start, 4 * CHUNK + 1), (start + CHUNK, 4 * CHUNK), (start, u64::MAX)] {
        assert!(
            matches!(heap.register(address, size), Err(Error::InvalidArgument(why)) if why.contains("no memory"))
        );
    }
    let registration = heap.register(start, 4 * CHUNK).unwrap();
    let physical = physical_chunks(&gpu, &registration);

    let [a, b, c] = [1, 2, 3].map(|seed| gpu.stamped(pool.on(&stream), CHUNK, seed));
    assert_eq!(a.address(), start);
    drop((a, c));
    assert_out_of_memory(heap.alloc(3 * CHUNK));
    drop((pool.on(&stream).alloc(4 * CHUNK).unwrap(), b));
    assert!(matches!(pool.sleep(Sleep::DiscardContents), Err(Error::InvalidArgument(_))));
    drop(pool);
    heap.trim().unwrap();
    assert_eq!(physical_chunks(&gpu, &registration), physical);
    drop(registration);
    assert_empty(&gpu, &heap);
}

#[test]
fn a_driver_that_reports_success_but_gives_no_descriptor_is_an_error() {
    let gpu = Gpu::new();
    let registration = heap_of(1).0.alloc(CHUNK).unwrap().register().unwrap();
    gpu.fail_nth("cuMemExportToShareableHandle", 1, 0);
    assert!(registration.export_chunk(0).unwrap_err().to_string().contains("it gave no descriptor"));
}

#[test]
fn a_chunks_descriptor_keeps_its_memory_until_it_is_closed() {
    let gpu = Gpu::new();
    let (heap, _) = heap_of(2);
    let registration = heap.alloc(2 * CHUNK).unwrap().register().unwrap();
    assert!(matches!(registration.export_chunk(2), Err(Error::InvalidArgument(_))));
    let descriptor = registration.export_chunk(1).unwrap();
    drop(registration);
    assert_eq!((heap.trim().unwrap(), gpu.live().bytes), (2 * CHUNK, CHUNK));
    drop(descriptor);
    assert_empty(&gpu, &heap);
}
