//! The hot path and the predictor, on the sim driver, beside allocators that do nothing but keep books.

#![allow(missing_docs, reason = "criterion's macros make public functions")]

use std::alloc::Layout;
use std::hint::black_box;
use std::mem::MaybeUninit;
use std::time::Instant;

use criterion::{BenchmarkId, Criterion, criterion_group, criterion_main};
use fastrand::Rng;
use vmheap::{Block, Config, Heap, Rule};

const MIB: u64 = 1 << 20;
const LIVE_BLOCKS: usize = 1024;

/// Which block to replace and with what size, drawn beforehand so that drawing is not timed.
fn script(seed: u64, mixed: bool) -> Vec<(usize, u64)> {
    let mut rng = Rng::with_seed(seed);
    let mut draw =
        || (rng.usize(..LIVE_BLOCKS), if mixed { (256.0 * 16384f64.powf(rng.f64())) as u64 } else { 4096 });
    (0..1 << 16).map(|_| draw()).collect()
}

/// A warm routine that frees one of the live blocks and allocates another.
fn pairs<T>(script: Vec<(usize, u64)>, mut replace: impl FnMut(Option<T>, u64) -> T) -> impl FnMut() {
    let (mut live, mut next): (Vec<Option<T>>, _) = ((0..LIVE_BLOCKS).map(|_| None).collect(), 0);
    let warm_up = script.len();
    let mut pair = move || {
        let (slot, size) = script[next % script.len()];
        live[slot] = Some(replace(live[slot].take(), size));
        next += 1;
    };
    (0..warm_up).for_each(|_| pair());
    pair
}

fn heap_pairs(heap: &Heap, seed: u64, mixed: bool) -> impl FnMut() {
    pairs(script(seed, mixed), |old: Option<Block>, size| {
        drop(old);
        heap.alloc(size).unwrap()
    })
}

fn free_and_allocate(criterion: &mut Criterion) {
    for (name, mixed) in [("fixed", false), ("mixed", true)] {
        let mut group = criterion.benchmark_group(format!("pair/{name}"));
        let heap = Heap::sim(Config::default()).unwrap();
        let mut pair = heap_pairs(&heap, 0, mixed);
        group.bench_function("vmheap", |bencher| bencher.iter(&mut pair));

        let mut both = [heap_pairs(&heap, 1, mixed), heap_pairs(&heap, 2, mixed)];
        group.bench_function("vmheap, two threads", |bencher| {
            bencher.iter_custom(|count| {
                let start = Instant::now();
                std::thread::scope(|scope| {
                    for pair in &mut both {
                        scope.spawn(move || (0..count.div_ceil(2)).for_each(|_| pair()));
                    }
                });
                start.elapsed()
            });
        });

        let mut offsets = offset_allocator::Allocator::<u32>::new(u32::MAX);
        let mut pair = pairs(script(0, mixed), |old, size| {
            old.into_iter().for_each(|old| offsets.free(old));
            offsets.allocate(size.div_ceil(512) as u32).unwrap()
        });
        group.bench_function("offset-allocator", |bencher| bencher.iter(&mut pair));

        // It keeps its books in the memory itself, so it is given a 512th of each size.
        let mut tlsf = rlsf::Tlsf::<u32, u16, 24, 16>::new();
        tlsf.insert_free_block(vec![MaybeUninit::uninit(); 64 << 20].leak());
        let mut pair = pairs(script(0, mixed), |old, size| {
            // SAFETY: the block came from this allocator, with this alignment, and is freed once.
            old.into_iter().for_each(|old| unsafe { tlsf.deallocate(old, 8) });
            tlsf.allocate(Layout::from_size_align(size.div_ceil(512) as usize, 8).unwrap()).unwrap()
        });
        group.bench_function("rlsf", |bencher| bencher.iter(&mut pair));
    }
}

fn predictor(criterion: &mut Criterion) {
    let mut open = Config::default();
    (open.max_reserved_threshold, open.cur_allocated_threshold) = (Some(0), Some(0));
    let cases = [
        (Config::default(), [4 * MIB; 4], Rule::LittleReserved),
        (open.clone(), [4 * MIB; 4], Rule::OneSpanSuffices),
        (open.clone(), [80 * MIB; 4], Rule::LargestSpansFallShort),
        (open, [20 * MIB, 30 * MIB, 25 * MIB, 10 * MIB], Rule::Simulated),
    ];
    for (config, sizes, rule) in cases {
        let (heap, mut rng) = (Heap::sim(config).unwrap(), Rng::with_seed(0));
        let blocks = heap.alloc_batch((0..1000).map(|_| rng.u64(MIB..64 * MIB)).collect::<Vec<_>>()).unwrap();
        let _between_holes: Vec<Block> = blocks.into_iter().step_by(2).collect();
        assert_eq!(heap.predict(&sizes).rule, rule);
        let id = BenchmarkId::new("needs_compact", format!("rule {}", rule.number()));
        criterion.bench_with_input(id, &sizes, |bencher, sizes| {
            bencher.iter(|| heap.needs_compact(black_box(sizes)))
        });
    }
}

criterion_group!(benches, free_and_allocate, predictor);
criterion_main!(benches);
