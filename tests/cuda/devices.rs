//! Several GPUs, and sharing one with other processes.

use strict_gpu::Gpu;
use vmheap::{Config, Error, Heap, Remedy, Sleep, Stream};

use crate::rig::*;

#[test]
fn each_gpu_has_its_own_heap_and_the_callers_context_stays() {
    let gpu = Gpu::new();
    gpu.set_devices(2);
    let heaps = [0, 1].map(|device| Heap::cuda(Stream::cuda(device).unwrap(), config(8)).unwrap());
    gpu.on_device(0, || {
        let _block = gpu.stamped(heaps[1].on(heaps[1].default_stream()), 3 * CHUNK, 1);
        assert_eq!(gpu.current_context(), Some(gpu.context(0)));
    });
    assert_eq!((gpu.get("bytes.0"), gpu.get("bytes.1"), gpu.current_context()), (0, 3 * CHUNK, None));
    assert!(matches!(heaps[0].on(heaps[1].default_stream()).alloc(1), Err(Error::ForeignStream)));
}

#[test]
fn a_peer_reaches_old_new_remapped_and_woken_memory() {
    let gpu = Gpu::new();
    gpu.set_devices(2);
    let ((heap, stream), peer) = (heap_of(5), Stream::cuda(1).unwrap());
    let pool = heap.new_pool().unwrap();
    let [a, old, c] = [1, 2, 3].map(|seed| gpu.stamped(heap.on(&stream), CHUNK, seed));
    let sleeper = gpu.stamped(pool.on(&stream), CHUNK, 4);
    pool.sleep(Sleep::SaveContents).unwrap();

    heap.allow_peer(1).unwrap();
    pool.wake().unwrap();
    let new = gpu.stamped(heap.on(&stream), CHUNK, 5);
    drop((a, c));
    let remapped = gpu.stamped(heap.on(&stream), 2 * CHUNK, 6);
    for (block, seed) in [(old, 2), (sleeper, 4), (new, 5), (remapped, 6)] {
        gpu.verify(&peer, &block.pin(&peer).unwrap(), seed);
    }
    drop(pool);
    assert_empty(&gpu, &heap);
}

#[test]
fn sleep_waits_for_a_peers_uses() {
    for way in ["record_stream", "finish_on", "free_from"] {
        let gpu = Gpu::new();
        gpu.set_devices(2);
        let ((heap, stream), peer) = (heap_of(8), Stream::cuda(1).unwrap());
        heap.allow_peer(1).unwrap();
        let pool = heap.new_pool().unwrap();
        let block = pool.on(&stream).alloc(CHUNK).unwrap();
        gpu.stamp(&peer, &block, 1);
        match way {
            "record_stream" => block.record_stream(&peer).unwrap(),
            "finish_on" => block.finish_on(&peer).unwrap(),
            _ => block.free_from(&peer),
        }
        pool.sleep(Sleep::DiscardContents).unwrap();
        assert_eq!(gpu.live().bytes, 0);
    }
}

#[test]
fn a_peer_that_cannot_be_had_is_an_error() {
    let gpu = Gpu::new();
    gpu.set_devices(2).set_peer_access(false);
    let (heap, _) = heap_of(8);
    assert!(matches!(heap.allow_peer(1), Err(Error::InvalidArgument(why)) if why.contains("cannot access")));
    assert!(matches!(heap.allow_peer(2), Err(Error::Unavailable(_))));
    heap.alloc(CHUNK).unwrap();
}

#[test]
fn chunks_are_rdma_capable_where_the_device_allows() {
    for allowed in [true, false] {
        let gpu = Gpu::new();
        gpu.set_rdma(allowed);
        let _block = heap_of(8).0.alloc(3 * CHUNK).unwrap();
        assert_eq!(gpu.get("rdma_handles"), if allowed { 3 } else { 0 });
    }
}

#[test]
fn the_memory_fraction_changes_while_running() {
    let gpu = Gpu::new();
    gpu.set_memory(16 * CHUNK);
    let (heap, stream) = heap_of(16);
    let block = gpu.stamped(heap.on(&stream), 6 * CHUNK, 1);
    heap.set_memory_fraction(0.25).unwrap();
    assert_out_of_memory(heap.alloc(CHUNK));
    gpu.verify(&stream, &block, 1);
    heap.set_memory_fraction(0.5).unwrap();
    assert_eq!(heap.available().unwrap(), 2 * CHUNK);
    heap.set_memory_fraction(1.0).unwrap();
    heap.alloc(10 * CHUNK).unwrap();
    assert!(matches!(heap.set_memory_fraction(f64::NAN), Err(Error::InvalidArgument(_))));
}

#[test]
fn a_driver_that_refuses_below_the_capacity_is_met_by_remapping_and_asked_again() {
    let gpu = Gpu::new();
    gpu.set_memory(16 * CHUNK).set_taken_by_others(10 * CHUNK);
    let mut config = config(16);
    config.slack_ratio = 100.0;
    let heap = heap_with(config);
    let stream = heap.default_stream();
    let [a, b, c, d] = [1, 2, 3, 4].map(|seed| gpu.stamped(heap.on(stream), CHUNK, seed));
    drop((a, c));
    assert_eq!(heap.available().unwrap(), 4 * CHUNK);

    let error = heap.alloc(5 * CHUNK).unwrap_err();
    assert!(error.as_out_of_memory().unwrap().remedies.contains(&Remedy::FreeTheDevice), "{error}");
    assert_eq!(gpu.live().bytes, 4 * CHUNK, "the chunks obtained for a failed request go back");
    drop(gpu.stamped(heap.on(stream), 4 * CHUNK, 5));
    gpu.set_taken_by_others(0);
    drop(gpu.stamped(heap.on(stream), 14 * CHUNK, 6));
    gpu.verify(stream, &b, 2);
    gpu.verify(stream, &d, 4);
}

#[test]
fn a_refused_reservation_is_halved() {
    let gpu = Gpu::new();
    gpu.set_address_space(300 * GIB);
    let heap = heap_with(Config::default());
    assert!(gpu.calls("cuMemAddressReserve") > 2 && gpu.get("reserved_addresses") <= 300 * GIB);
    drop(gpu.stamped(heap.on(heap.default_stream()), 80 * GIB, 1));
}

#[test]
fn addresses_for_large_blocks_come_first() {
    let gpu = Gpu::new();
    gpu.set_address_space(21 * CHUNK);
    heap_of(10).0.alloc(10 * CHUNK).unwrap();
}

#[test]
fn no_addresses_at_all_is_an_error() {
    let gpu = Gpu::new();
    gpu.set_address_space(0);
    let refused = Heap::cuda(Stream::cuda(0).unwrap(), config(8));
    assert_eq!(refused.unwrap_err().as_out_of_memory().unwrap().remedies, [vmheap::Remedy::MoreAddresses]);
}

#[test]
fn a_range_that_cannot_be_exchanged_for_a_smaller_one_is_not_leaked() {
    let gpu = Gpu::new();
    let (heap, stream) = heap_of(8);
    let pool = heap.new_pool().unwrap();
    gpu.fail_nth("cuMemAddressReserve", 1, OUT_OF_MEMORY);
    gpu.fail_nth("cuMemAddressFree", 1, UNKNOWN_ERROR);
    drop(pool.on(&stream).alloc(CHUNK).unwrap());
    assert_eq!(gpu.failures_injected(), 2);
    drop(pool);
    assert_empty(&gpu, &heap);
}

#[test]
fn a_peers_stream_cannot_allocate_even_when_the_heap_knows_it_and_it_has_free_memory() {
    let gpu = Gpu::new();
    gpu.set_devices(2);
    let ((heap, main), peer) = (heap_of(8), Stream::cuda(1).unwrap());
    heap.allow_peer(1).unwrap();
    // The peer's stream takes over the free memory of one that is gone.
    let block = heap.on(&heap.new_stream().unwrap()).alloc(CHUNK).unwrap();
    let kept = heap.on(&main).alloc(CHUNK).unwrap();
    drop(block);
    poll(&heap);
    gpu.finish_all();
    poll(&heap);
    kept.record_stream(&peer).unwrap();
    assert!(matches!(heap.on(&peer).alloc(CHUNK), Err(Error::ForeignStream)));
}
