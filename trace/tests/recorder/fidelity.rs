//! A replay reserves what the recorded run did.

use std::collections::VecDeque;

use strict_gpu::{CaptureMode, Gpu};
use vmheap::{Block, Config, Heap, Stream};
use vmheap_trace::{Op, Replay, Trace};

use crate::{MIB, Tape};

const STEPS: u64 = 8;

/// Where the run's kernels go: to the strict test driver, or to modelled streams.
#[derive(Clone, Copy)]
struct Kernels<'a>(Option<&'a Gpu>);

fn raw(stream: &Stream) -> strict_gpu::Stream {
    strict_gpu::Stream::from_ptr(stream.as_raw().unwrap())
}

impl Kernels<'_> {
    fn write(self, stream: &Stream, block: &Block) {
        stream.model_work();
        self.0.inspect(|gpu| gpu.write(raw(stream), block.address(), block.size()));
    }

    fn read(self, stream: &Stream, block: &Block) {
        stream.model_work();
        self.0.inspect(|gpu| gpu.read(raw(stream), block.address(), block.size()));
    }
}

/// Training with a prefetching stream, a reducing stream and a captured optimiser. The host runs two
/// steps ahead of the device, so how much is reserved depends on what the heap has seen complete.
fn train(heap: &Heap, kernels: Kernels) {
    let (compute, prefetch, reduce) =
        (heap.default_stream(), heap.new_stream().unwrap(), heap.new_stream().unwrap());
    let filled = |stream: &Stream, size: u64| {
        let block = heap.on(stream).alloc(size).unwrap();
        kernels.write(stream, &block);
        block
    };
    let weights = filled(compute, 96 * MIB);

    let capture = heap.new_pool().unwrap().begin_capture(compute).unwrap();
    kernels.0.inspect(|gpu| gpu.begin_capture(raw(compute), CaptureMode::Global));
    capture.keep(&weights).unwrap();
    kernels.write(compute, &weights);
    drop([filled(compute, 40 * MIB), filled(compute, 9 * MIB)]);
    let _output = filled(compute, 33 * MIB);
    let executable = kernels.0.map(|gpu| gpu.end_capture(raw(compute)).unwrap());
    let _graph = capture.end();

    let mut in_flight = VecDeque::new();
    for step in 0..STEPS {
        let mut activations = Vec::new();
        for layer in 0..6 {
            let size = (5 + (step * 7 + layer * 13) % 29) * MIB + 1000 * layer;
            let shard = filled(&prefetch, size);
            let lent = shard.pin(compute).unwrap();
            kernels.read(compute, &shard);
            drop(lent);
            let batch = heap.alloc_batch([size * 2, size / 2, 3000]).unwrap();
            batch.iter().for_each(|block| kernels.write(compute, block));
            activations.extend(batch);
        }
        while let Some(activation) = activations.pop() {
            let gradient = filled(compute, activation.size());
            reduce.wait(&compute.fence().unwrap()).unwrap();
            kernels.read(&reduce, &gradient);
            match activations.len() % 2 {
                0 => gradient.record_stream(&reduce).unwrap(),
                _ => gradient.finish_on(&reduce).unwrap(),
            }
            drop(filled(&reduce, gradient.size() / 4));
        }
        kernels.0.zip(executable).inspect(|(gpu, graph)| gpu.launch(*graph, raw(compute)));
        heap.mark_step();
        in_flight.push_back([compute, &prefetch, &reduce].map(|stream| stream.fence().unwrap()));
        if in_flight.len() > 2 {
            in_flight.pop_front().iter().flatten().for_each(|fence| fence.synchronize().unwrap());
        }
    }
}

fn config() -> Config {
    Config::default().with_capacity(16 << 30)
}

fn assert_replay_follows(heap: &Heap, kernels: Kernels) {
    let tape = Tape::start(heap);
    train(heap, kernels);
    let (text, recorded) = (tape.text(), heap.stats());
    let trace = Trace::read(text.as_bytes()).unwrap();
    assert_eq!((trace.stream_slots(), trace.graph_slots(), trace.steps() as u64), (3, 1, STEPS));
    assert!(trace.rows().iter().any(|row| matches!(row.op, Op::Done { .. })));
    assert_eq!(trace.peak_requested_bytes(), recorded.requested.peak);

    let error = |text: &str| {
        let outcome = Replay::host(config()).run(&Trace::read(text.as_bytes()).unwrap()).unwrap();
        (outcome.peak_reserved_bytes as f64 / recorded.reserved.peak as f64 - 1.0).abs()
    };
    assert!(error(&text) <= 0.02, "off by {}", error(&text));
    // The run is a fair test: with more completions than the heap saw, or fewer, the replay is far off.
    assert!(error(&text.replace("mark_step", "step")) > 0.2);
    assert!(error(&text.replace("\ndone,", "\n# done,")) > 0.2);
}

#[test]
fn on_the_host_driver() {
    assert_replay_follows(&Heap::host(config()).unwrap(), Kernels(None));
}

#[test]
fn on_the_strict_test_driver() {
    let gpu = Gpu::new();
    let heap = Heap::cuda(Stream::cuda(0).unwrap(), config()).unwrap();
    assert_replay_follows(&heap, Kernels(Some(&gpu)));
}
