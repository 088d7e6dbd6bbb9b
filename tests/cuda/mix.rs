//! Seeded random programs that use everything at once, and keep the rules while they do.
//!
//! Every block is written when it is allocated and checked whenever it is read or freed, so memory that
//! is reused, moved or unmapped too early shows as a race, a fault or wrong contents.
//!
//! `VMHEAP_SEEDS=FIRST..END` runs other seeds than the usual few.

mod program;

use std::ops::Range;

use strict_gpu::{ANY_CALL, Gpu, Pace};
use vmheap::{Config, Heap};

pub use self::program::Program;
use crate::rig::{KIB, MIB, OUT_OF_MEMORY, UNKNOWN_ERROR, assert_empty, heap_with};

/// Small, so that saving a pool costs little.
const GRANULARITY: u64 = 128 * KIB;
const CHUNK: u64 = 4 * GRANULARITY;

fn seeds(usual: Range<u64>) -> Range<u64> {
    let Ok(seeds) = std::env::var("VMHEAP_SEEDS") else { return usual };
    let (first, end) = seeds.split_once("..").expect("VMHEAP_SEEDS is FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

/// Shapes the device and the heap by the seed's bits, so that a run of seeds has every combination.
pub fn heap_for(gpu: &Gpu, seed: u64, capacity: u64) -> Heap {
    let bit = |nth: u32| seed >> nth & 1 == 1;
    gpu.set_granularity(GRANULARITY).set_memory(capacity);
    gpu.set_pace(if bit(0) { Pace::Random(seed) } else { Pace::Slow });
    let mut config = Config::default();
    (config.chunk_size, config.small_threshold) = (Some(CHUNK), 64 * KIB);
    (config.late_unmap, config.undeclared_uses) = (!bit(1), bit(2));
    let heap = heap_with(config);
    if bit(3) {
        gpu.fail_randomly(ANY_CALL, 150, UNKNOWN_ERROR, seed);
        gpu.fail_randomly("cuMemCreate,cuMemMap,cuMemSetAccess", 100, OUT_OF_MEMORY, seed);
    }
    heap
}

#[test]
fn one_thread() {
    for seed in seeds(0..32) {
        println!("seed {seed}");
        let gpu = Gpu::new();
        let heap = heap_for(&gpu, seed, 24 * MIB);
        let _listening = (seed & 16 > 0).then(|| heap.listen(|_| {}).unwrap());
        let mut program = Program::alone(&gpu, &heap, seed);
        for _ in 0..500 {
            program.step();
            heap.validate().unwrap();
            gpu.assert_clean();
        }
        program.finish();
        assert_empty(&gpu, &heap);
    }
}

#[test]
fn several_threads() {
    // Those from 16 on have a listener.
    for seed in seeds(0..20) {
        println!("seed {seed}");
        let gpu = Gpu::new();
        let heap = heap_for(&gpu, seed, 48 * MIB);
        // Other threads run wherever a listener is called, as well as wherever the heap waits.
        let _listening = (seed & 16 > 0).then(|| heap.listen(|_| std::thread::yield_now()).unwrap());
        std::thread::scope(|scope| {
            for thread in 0..4 {
                let (gpu, heap) = (&gpu, &heap);
                scope.spawn(move || {
                    let mut program = Program::among_others(gpu, heap, seed * 4 + thread);
                    for _ in 0..250 {
                        program.step();
                        heap.validate().unwrap();
                    }
                    program.finish();
                });
            }
        });
        assert_empty(&gpu, &heap);
    }
}
