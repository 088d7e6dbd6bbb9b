//! `PoolRouter`: which pool an allocation goes to, and what becomes of captures that fail.

use std::sync::Barrier;
use std::thread;

use strict_gpu::{CaptureMode, Gpu};
use vmheap::{Block, Error, Heap, PoolName, PoolRouter, Result, Stream};

use crate::rig::{CHUNK, Kernels, assert_out_of_memory, config, raw};

const POOL: PoolName = PoolName(0, 1);
const OTHER_POOL: PoolName = PoolName(0, 2);

struct Rig {
    router: PoolRouter,
    heap: Heap,
    /// It is not the heap's default.
    stream: Stream,
    gpu: Gpu,
}

impl Rig {
    fn new(chunks: u64) -> Self {
        let (gpu, mut config) = (Gpu::new(), config(chunks));
        config.pytorch_semantics = true;
        let heap = Heap::cuda(Stream::cuda(0).unwrap(), config).unwrap();
        Self { router: PoolRouter::new(&heap), stream: heap.new_stream().unwrap(), heap, gpu }
    }

    fn alloc(&self, chunks: u64) -> Result<Block> {
        self.router.allocate(&self.stream, |on| on.alloc(chunks * CHUNK))
    }

    /// The name of the pool that an allocation goes to now.
    fn destination(&self, stream: &Stream) -> Option<PoolName> {
        let address = self.router.allocate(stream, |on| on.alloc_raw(512)).unwrap();
        let pool = self.heap.raw(address).describe().unwrap().pool;
        self.heap.raw(address).free().unwrap();
        self.router.name_of(pool)
    }

    fn route_this_thread(&self, name: PoolName) {
        let id = thread::current().id();
        self.router.begin(name, &self.stream, move |_| thread::current().id() == id).unwrap();
    }

    /// Begins a capture that writes `chunks` of scratch memory.
    fn begin_capture(&self, name: PoolName, chunks: u64) {
        self.router.begin_capture(name, &self.stream, |_| false).unwrap();
        self.gpu.begin_capture(raw(&self.stream), CaptureMode::Relaxed);
        if chunks > 0 {
            self.gpu.stamp(&self.stream, &self.alloc(chunks).unwrap(), 1);
        }
    }

    fn end_capture_in_the_driver(&self) -> strict_gpu::Graph {
        self.gpu.end_capture(raw(&self.stream)).expect("the capture is still valid")
    }

    /// All that the router can tell of a failure is that the capture is over and its route was never ended.
    fn fail_a_capture(&self, name: PoolName, chunks: u64) {
        self.begin_capture(name, chunks);
        assert!(self.router.is_capturing().unwrap());
        self.gpu.destroy_graph(self.end_capture_in_the_driver());
        assert!(!self.router.is_capturing().unwrap());
    }

    fn on_another_thread(&self, body: impl FnOnce() + Send) {
        thread::scope(|scope| scope.spawn(body).join().unwrap());
    }
}

#[test]
fn the_newest_route_that_takes_an_allocation_wins() {
    let rig = Rig::new(8);
    let (side, main) = (rig.stream.clone(), rig.heap.default_stream());
    rig.route_this_thread(POOL);
    rig.router.begin(OTHER_POOL, main, move |stream| *stream == side).unwrap();
    assert_eq!((rig.destination(&rig.stream), rig.destination(main)), (Some(OTHER_POOL), Some(POOL)));
    rig.router.end(POOL).unwrap();
    assert_eq!((rig.destination(&rig.stream), rig.destination(main)), (Some(OTHER_POOL), None));
    assert_eq!([&rig.stream, main].map(|it| rig.router.routed_pool(it).unwrap()), [Some(OTHER_POOL), None]);

    assert_eq!(rig.router.users(POOL).unwrap(), 1);
    rig.router.release(POOL).unwrap();
    for refused in [rig.router.end(POOL), rig.router.release(POOL), rig.router.set_fallback(POOL, true)] {
        assert!(matches!(refused, Err(Error::InvalidArgument(_))), "{refused:?}");
    }
}

#[test]
fn a_thread_that_leaves_a_pool_ends_only_its_own_route() {
    let rig = Rig::new(8);
    let turns = Barrier::new(2);
    rig.route_this_thread(POOL);
    thread::scope(|scope| {
        let second = scope.spawn(|| {
            rig.route_this_thread(POOL);
            turns.wait();
            turns.wait();
            rig.destination(&rig.stream)
        });
        turns.wait();
        rig.router.end(POOL).unwrap();
        rig.router.release(POOL).unwrap();
        turns.wait();
        assert_eq!((rig.destination(&rig.stream), second.join().unwrap()), (None, Some(POOL)));
    });
}

#[test]
fn a_failed_capture_gives_its_memory_back_when_it_is_needed_or_trimmed() {
    let rig = Rig::new(4);
    rig.fail_a_capture(POOL, 3);
    drop(rig.alloc(4).unwrap());
    assert_eq!(rig.router.users(POOL).unwrap(), 0);

    rig.router.trim().unwrap();
    rig.on_another_thread(|| rig.fail_a_capture(OTHER_POOL, 3));
    assert_eq!(rig.router.trim().unwrap(), 3 * CHUNK);

    rig.fail_a_capture(POOL, 0);
    assert_eq!(rig.destination(&rig.stream), None);
}

#[test]
fn a_capture_that_another_thread_sees_end_keeps_its_memory() {
    let rig = Rig::new(4);
    rig.begin_capture(POOL, 3);
    let graph = rig.end_capture_in_the_driver();
    rig.on_another_thread(|| {
        assert_eq!(rig.router.trim().unwrap(), 0);
        assert_out_of_memory(rig.alloc(2));
    });
    rig.router.end(POOL).unwrap();
    assert_eq!(rig.router.trim().unwrap(), 0);
    rig.gpu.launch(graph, raw(&rig.stream));
    rig.router.release(POOL).unwrap();
    assert_eq!(rig.router.trim_pool(POOL).unwrap(), 3 * CHUNK);
}

#[test]
fn a_failed_capture_counts_once_in_a_pool_that_a_live_graph_shares() {
    let rig = Rig::new(4);
    rig.begin_capture(POOL, 3);
    let graph = rig.end_capture_in_the_driver();
    rig.router.end(POOL).unwrap();
    rig.fail_a_capture(POOL, 3);
    assert_eq!((rig.router.trim().unwrap(), rig.router.users(POOL).unwrap()), (0, 1));

    // A framework that cleans up after the failure, but late.
    rig.router.end(POOL).unwrap_err();
    rig.router.release(POOL).unwrap();
    assert_eq!((rig.router.trim().unwrap(), rig.router.users(POOL).unwrap()), (0, 1));
    rig.gpu.launch(graph, raw(&rig.stream));
    rig.gpu.synchronize_device(0);
}

#[test]
fn a_route_that_is_replaced_in_mid_capture_adds_no_user() {
    let rig = Rig::new(4);
    let body = rig.heap.new_stream().unwrap();
    rig.begin_capture(POOL, 1);
    rig.router.end(POOL).unwrap();
    let taken = body.clone();
    rig.router.begin(POOL, &rig.stream, move |stream| *stream == taken).unwrap();
    assert_eq!((rig.destination(&body), rig.destination(&rig.stream)), (Some(POOL), Some(POOL)));
    rig.end_capture_in_the_driver();
    rig.router.end(POOL).unwrap();
    assert_eq!((rig.destination(&rig.stream), rig.router.users(POOL).unwrap()), (None, 1));
}

#[test]
fn a_pool_that_is_used_in_a_foreign_capture_keeps_its_memory_and_its_count() {
    let rig = Rig::new(4);
    rig.router.acquire(POOL).unwrap();
    rig.gpu.begin_capture(raw(&rig.stream), CaptureMode::Global);
    for _ in 0..3 {
        rig.route_this_thread(POOL);
        rig.gpu.stamp(&rig.stream, &rig.alloc(2).unwrap(), 1);
        rig.router.end(POOL).unwrap();
        rig.router.release(POOL).unwrap();
    }
    let graph = rig.end_capture_in_the_driver();
    assert_eq!((rig.router.trim().unwrap(), rig.router.users(POOL).unwrap()), (0, 1));
    rig.gpu.launch(graph, raw(&rig.stream));
    rig.gpu.synchronize_device(0);
}

#[test]
fn a_fallback_pool_lends_only_to_the_default_pool() {
    let rig = Rig::new(1);
    rig.route_this_thread(POOL);
    let _pins_the_only_chunk = rig.router.allocate(&rig.stream, |on| on.alloc(512)).unwrap();
    rig.router.end(POOL).unwrap();
    let small = || rig.router.allocate(&rig.stream, |on| on.alloc(512));
    assert_out_of_memory(small());

    rig.router.set_fallback(POOL, true).unwrap();
    assert_eq!(rig.destination(&rig.stream), Some(POOL));
    rig.route_this_thread(OTHER_POOL);
    assert_out_of_memory(small());
}

#[test]
fn a_name_lasts_as_long_as_its_pool_has_blocks_and_not_for_ever() {
    let heap = Heap::sim(config(4)).unwrap();
    let (router, stream) = (PoolRouter::new(&heap), heap.default_stream());
    router.begin(POOL, stream, |_| true).unwrap();
    let (_block, id) = (router.allocate(stream, |on| on.alloc(1)), router.pool(POOL).unwrap().id());
    router.release(POOL).unwrap();

    let mut ids = Vec::new();
    for name in (0..1000).map(|number| PoolName(1, number)) {
        router.acquire(name).unwrap();
        ids.push(router.pool(name).unwrap().id());
        router.release(name).unwrap();
    }
    assert_eq!(router.name_of(id), Some(POOL));
    assert!(ids[..500].iter().all(|&id| router.name_of(id).is_none()));
}
