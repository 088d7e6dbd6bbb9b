//! Full devices under running work, one for each way to make room.

use strict_gpu::Gpu;
use vmheap::{Block, Config, Heap, Movable, Stream};

use crate::rig::*;

/// An eighth of a chunk.
pub const UNIT: u64 = CHUNK / 8;

/// A way to make room, with a layout that leaves no cheaper one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Strategy {
    Remap,
    Clear,
    Slide,
    EmptyChunks,
    Join,
}

impl Strategy {
    pub const ALL: [Self; 5] = [Self::Remap, Self::Clear, Self::Slide, Self::EmptyChunks, Self::Join];

    /// Spans that are free, movable or fixed (x), and the request, in units.
    fn layout(self) -> (&'static str, u64) {
        match self {
            Self::Remap => ("f8 x8 f8 x8", 16),
            Self::Clear => ("x4 f2 m1 f2 x5 f2", 5),
            Self::Slide => ("f1 m3 f1 x3 x24", 2),
            Self::EmptyChunks => ("x1 f3 x4 m1 f7 x8 m1 f7 x8", 16),
            Self::Join => ("m5 f3 x8 m5 f3 x8 m5 f3", 8),
        }
    }

    /// Each with late unmap on and off, but for joining, which needs it.
    pub fn cases() -> impl Iterator<Item = (Self, bool)> {
        let all = Self::ALL.into_iter().flat_map(|strategy| [(strategy, true), (strategy, false)]);
        all.filter(|&case| case != (Self::Join, false))
    }
}

/// A full device. One stream has unfinished writes to every span, and another reads the movable blocks.
pub struct Scene {
    pub heap: Heap,
    /// The stream to make room on, which has had no part so far.
    pub asker: Stream,
    pub request: u64,
    pub reader: Stream,
    fixed: Vec<(Block, u32)>,
    pub movable: Vec<(Movable, u32)>,
}

impl Scene {
    pub fn new(gpu: &Gpu, strategy: Strategy, late_unmap: bool) -> Self {
        Self::configured(gpu, strategy, |config| config.late_unmap = late_unmap)
    }

    pub fn configured(gpu: &Gpu, strategy: Strategy, configure: impl FnOnce(&mut Config)) -> Self {
        let (layout, request) = strategy.layout();
        let spans = layout.split(' ').map(|span| (&span[..1], span[1..].parse::<u64>().unwrap() * UNIT));
        let total: u64 = spans.clone().map(|(_, size)| size).sum();
        let mut config = config(total / CHUNK);
        (config.small_threshold, config.pre_alloc) = (0, total);
        configure(&mut config);
        let heap = heap_with(config);
        let [asker, reader, scribbler] = streams(&heap);
        let on = heap.on(heap.default_stream());
        let (mut free, mut fixed, mut movable) = (Vec::new(), Vec::new(), Vec::new());
        for ((kind, size), seed) in spans.zip(1..) {
            match kind {
                "f" => free.push(gpu.stamped(on, size, seed)),
                "x" => fixed.push((gpu.stamped(on, size, seed), seed)),
                _ => movable.push((gpu.stamped_movable(on, size, seed), seed)),
            }
        }
        // So that waiting for the blocks' streams does not cover the holes.
        free.iter().for_each(|block| gpu.stamp(&scribbler, &block.pin(&scribbler).unwrap(), 0));
        let scene = Self { heap, asker, request: request * UNIT, reader, fixed, movable };
        scene.verify_on(gpu, &scene.reader);
        scene
    }

    pub fn verify_on(&self, gpu: &Gpu, stream: &Stream) {
        self.fixed.iter().for_each(|(block, seed)| gpu.verify(stream, &block.pin(stream).unwrap(), *seed));
        self.movable.iter().for_each(|(block, seed)| gpu.verify(stream, &block.pin(stream).unwrap(), *seed));
    }

    pub fn into_heap(self) -> Heap {
        self.heap
    }
}
