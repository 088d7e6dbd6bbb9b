//! How the time of one call depends on the size of the heap, on the sim driver.
//!
//! Criterion reports means of many calls. This times each call, to show the tail, so every figure
//! includes a reading of the clock.

use std::time::Instant;

use fastrand::Rng;
use vmheap::{Block, Config, Heap, Stream};

const MIB: u64 = 1 << 20;

fn report(label: &str, calls: usize, mut call: impl FnMut(usize)) {
    let time = |nth| {
        let start = Instant::now();
        call(nth);
        start.elapsed().as_nanos()
    };
    let mut nanos: Vec<u128> = (0..calls).map(time).collect();
    nanos.sort_unstable();
    let (mean, tail) = (nanos.iter().sum::<u128>() / calls as u128, nanos[calls * 999 / 1000]);
    println!("{label:<48} median {:>9} ns   mean {mean:>9} ns   99.9% {tail:>9} ns", nanos[calls / 2]);
}

fn roomy_heap() -> Heap {
    Heap::sim(Config::default().with_capacity(1 << 40)).unwrap()
}

/// A heap with `count` live blocks, and a hole after each.
fn blocks_and_holes(count: usize) {
    let (heap, mut rng) = (roomy_heap(), Rng::with_seed(0));
    let blocks: Vec<Block> = (0..2 * count).map(|_| heap.alloc(rng.u64(512..16 << 10)).unwrap()).collect();
    let mut live: Vec<Option<Block>> = blocks.into_iter().step_by(2).map(Some).collect();
    report(&format!("{count} blocks: free and allocate"), 200_000, |_| {
        let slot = &mut live[rng.usize(..count)];
        *slot = None;
        *slot = Some(heap.alloc(rng.u64(512..16 << 10)).unwrap());
    });
    let mut grown = Vec::with_capacity(1000);
    report(&format!("{count} blocks: a miss in their arena"), 1000, |_| {
        grown.push(heap.alloc_batch([MIB - 512; 2]).unwrap())
    });
}

/// Each stream has freed memory that its unfinished work keeps from the others.
fn busy_streams(count: usize) {
    let heap = roomy_heap();
    let streams: Vec<Stream> = (0..count).map(|_| heap.new_stream().unwrap()).collect();
    let touch = |stream: &Stream| {
        let block = heap.on(stream).alloc(8 * MIB).unwrap();
        stream.model_work();
        drop(block);
    };
    streams.iter().for_each(touch);
    report(&format!("{count} busy streams: switch, allocate and free"), 50_000, |nth| {
        touch(&streams[nth % count])
    });
    let mut grown = Vec::with_capacity(1000);
    report(&format!("{count} busy streams: a miss"), 1000, |_| grown.push(heap.alloc(16 * MIB).unwrap()));
}

fn main() {
    // `cargo test --all-targets` runs benchmarks too, without this argument.
    if std::env::args().any(|argument| argument == "--bench") {
        report("reading the clock", 200_000, |_| {});
        [100, 10_000, 1_000_000].into_iter().for_each(blocks_and_holes);
        [1, 40, 400, 4000].into_iter().for_each(busy_streams);
    }
}
