//! What the tests share: a small heap, and kernels that work on whole blocks.

use strict_gpu::{CaptureMode, Gpu};
use vmheap::{Block, Config, Graph, Heap, Movable, Pinned, Pool, Stream};

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;
/// The size of every chunk, small or large, under [`config`].
pub const CHUNK: u64 = 2 * MIB;

/// A `CUresult` that is neither sticky nor a refusal of memory.
pub const UNKNOWN_ERROR: u32 = 999;
pub const OUT_OF_MEMORY: u32 = 2;

pub fn config(chunks: u64) -> Config {
    let mut config = Config::default().with_capacity(chunks * CHUNK);
    config.chunk_size = Some(CHUNK);
    config
}

pub fn heap_with(config: Config) -> Heap {
    Heap::cuda(Stream::cuda(0).unwrap(), config).unwrap()
}

/// A heap of `chunks` chunks, and its default stream.
pub fn heap_of(chunks: u64) -> (Heap, Stream) {
    let heap = heap_with(config(chunks));
    let stream = heap.default_stream().clone();
    (heap, stream)
}

pub fn streams<const N: usize>(heap: &Heap) -> [Stream; N] {
    std::array::from_fn(|_| heap.new_stream().unwrap())
}

pub fn raw(stream: &Stream) -> strict_gpu::Stream {
    strict_gpu::Stream::from_ptr(stream.as_raw().unwrap())
}

/// One of the guard's streams, adopted. Retire it or drop the heap before destroying the handle.
pub fn adopted(gpu: &Gpu) -> Stream {
    // SAFETY: the guard outlives the heap, and the tests keep to the line above.
    unsafe { Stream::from_raw(0, gpu.stream().as_ptr()) }.unwrap()
}

/// One of the guard's streams, as an eager one. Free its blocks before destroying the handle.
pub fn eager(gpu: &Gpu) -> Stream {
    // SAFETY: the guard outlives the heap, and the tests keep to the line above.
    unsafe { Stream::from_raw_eager(0, gpu.stream().as_ptr()) }.unwrap()
}

/// Has the heap ask every stream how far it has got, and wait for none.
pub fn poll(heap: &Heap) {
    assert!(!heap.plan(&[heap.capacity() + CHUNK]).unwrap().fits);
}

/// Bytes that are freed but not yet reusable.
pub fn awaiting(heap: &Heap) -> u64 {
    heap.stats().active.current - heap.memory_allocated()
}

#[track_caller]
pub fn assert_out_of_memory<T: std::fmt::Debug>(result: vmheap::Result<T>) {
    assert!(matches!(result, Err(vmheap::Error::OutOfMemory(_))), "{result:?}");
}

/// With no failure and nothing left alive, all memory goes back and can be had in one piece.
#[track_caller]
pub fn assert_empty(gpu: &Gpu, heap: &Heap) {
    gpu.stop_failing();
    gpu.set_taken_by_others(0);
    heap.trim().unwrap();
    heap.validate().unwrap();
    let (stats, live) = (heap.stats(), gpu.live());
    assert_eq!((stats.active.current, stats.reserved.current), (0, 0));
    assert_eq!((live.bytes, live.mappings, live.reservations), (0, 0, 2));
    heap.alloc(heap.capacity()).unwrap();
}

/// Memory whose address is known.
pub trait Memory {
    fn range(&self) -> (u64, u64);
}

impl Memory for Block {
    fn range(&self) -> (u64, u64) {
        (self.address(), self.size())
    }
}

impl Memory for Pinned {
    fn range(&self) -> (u64, u64) {
        (self.address(), self.size())
    }
}

/// The application's side.
pub trait Kernels {
    /// Queues a write of the pattern for `seed`.
    fn stamp(&self, stream: &Stream, memory: &impl Memory, seed: u32);

    /// Queues a read, for which any other pattern is a violation.
    fn verify(&self, stream: &Stream, memory: &impl Memory, seed: u32);

    /// Announces and captures what `body` queues on `stream`.
    fn capture<T>(&self, pool: &Pool, stream: &Stream, body: impl FnOnce() -> T) -> (Captured, T);

    /// A block that has a write queued on its stream.
    fn stamped(&self, on: vmheap::On, size: u64, seed: u32) -> Block {
        let block = on.alloc(size).unwrap();
        self.stamp(on.stream(), &block, seed);
        block
    }

    fn stamped_movable(&self, on: vmheap::On, size: u64, seed: u32) -> Movable {
        let block = on.alloc_movable(size).unwrap();
        self.stamp(on.stream(), &block.pin(on.stream()).unwrap(), seed);
        block
    }
}

/// Both sides of a graph.
pub struct Captured {
    pub executable: strict_gpu::Graph,
    pub graph: Graph,
}

/// Replays after the work of `stream`, on a stream that the heap has never seen.
pub fn replay_after(gpu: &Gpu, captured: &Captured, stream: &Stream) {
    let launcher = gpu.stream();
    gpu.order(raw(stream), launcher);
    gpu.launch(captured.executable, launcher);
}

impl Kernels for Gpu {
    fn stamp(&self, stream: &Stream, memory: &impl Memory, seed: u32) {
        let (address, size) = memory.range();
        self.fill(raw(stream), address, size, seed);
    }

    fn verify(&self, stream: &Stream, memory: &impl Memory, seed: u32) {
        let (address, size) = memory.range();
        self.check(raw(stream), address, size, seed);
    }

    fn capture<T>(&self, pool: &Pool, stream: &Stream, body: impl FnOnce() -> T) -> (Captured, T) {
        let capture = pool.begin_capture(stream).unwrap();
        self.begin_capture(raw(stream), CaptureMode::Global);
        let result = body();
        let executable = self.end_capture(raw(stream)).expect("the capture is still valid");
        (Captured { executable, graph: capture.end() }, result)
    }
}
