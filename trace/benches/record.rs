//! What a recorder adds to a free and an allocation, on the sim driver.

#![allow(missing_docs, reason = "criterion's macros make public functions")]

use criterion::{Criterion, criterion_group, criterion_main};
use vmheap::{Config, Heap};
use vmheap_trace::Recorder;

const LIVE_BLOCKS: usize = 1024;
const KEPT_EVENTS: usize = 100_000;

fn free_and_allocate(criterion: &mut Criterion) {
    for name in ["no recorder", "the newest events", "every event"] {
        let (heap, folder) = (Heap::sim(Config::default()).unwrap(), tempfile::tempdir().unwrap());
        let _recorder = match name {
            "the newest events" => Some(Recorder::keep_last(&heap, folder.path(), KEPT_EVENTS).unwrap()),
            "every event" => Some(Recorder::start(&heap, folder.path()).unwrap()),
            _ => None,
        };
        let mut live: Vec<_> = (0..LIVE_BLOCKS).map(|_| heap.alloc(4096).ok()).collect();
        let mut next = 0;
        criterion.bench_function(&format!("pair/{name}"), |bencher| {
            bencher.iter(|| {
                next = (next + 7) % LIVE_BLOCKS;
                live[next] = None;
                live[next] = Some(heap.alloc(4096).unwrap());
            })
        });
    }
}

criterion_group!(benches, free_and_allocate);
criterion_main!(benches);
