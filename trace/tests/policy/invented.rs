//! Workloads made to trip the policy up.

use fastrand::Rng;
use vmheap::{Block, Config, Heap};

use crate::{GIB, MIB};

type Workload = fn(&Heap, &mut Rng);

fn log_uniform(rng: &mut Rng, least: u64, most: u64) -> u64 {
    (least as f64 * (most as f64 / least as f64).powf(rng.f64())) as u64
}

fn churn(heap: &Heap, rng: &mut Rng, live: usize, rounds: usize, least: u64, most: u64) -> Vec<Option<Block>> {
    let mut blocks: Vec<Option<Block>> = (0..live).map(|_| None).collect();
    for round in 0..rounds {
        let slot = rng.usize(..live);
        blocks[slot] = None;
        blocks[slot] = Some(heap.alloc(log_uniform(rng, least, most)).unwrap());
        heap.default_stream().model_work();
        if round % 20 == 0 {
            heap.default_stream().synchronize().unwrap();
        }
    }
    blocks
}

fn random_huge_sizes(heap: &Heap, rng: &mut Rng) {
    churn(heap, rng, 12, 300, 64 * MIB, 2 * GIB);
}

fn random_mixed_sizes(heap: &Heap, rng: &mut Rng) {
    churn(heap, rng, 200, 3000, 4096, 256 * MIB);
}

/// Like a cache that grows by concatenation: each new buffer is made before the old one goes.
fn ever_growing_buffers(heap: &Heap, rng: &mut Rng) {
    let mut buffers: Vec<Block> = (0..rng.usize(1..8)).map(|_| heap.alloc(MIB).unwrap()).collect();
    for _ in 0..60 {
        for buffer in &mut buffers {
            *buffer = heap.alloc(buffer.size() + rng.u64(..16 * MIB)).unwrap();
        }
        heap.default_stream().synchronize().unwrap();
    }
}

fn phases_that_alternate_between_the_arenas(heap: &Heap, rng: &mut Rng) {
    let mut survivors = Vec::new();
    for _ in 0..3 {
        survivors.push(churn(heap, rng, 1500, 2000, 64 << 10, MIB - 512).swap_remove(0));
        survivors.push(churn(heap, rng, 20, 60, 8 * MIB, 256 * MIB).swap_remove(0));
    }
}

/// Growth alone ends with almost no waste here, since what follows fills every hole.
fn fragmentation_and_then_a_pile_of_equal_blocks(heap: &Heap, rng: &mut Rng) {
    let _early = churn(heap, rng, 12, 100, 16 * MIB, 256 * MIB);
    let size = rng.u64(MIB..8 * MIB);
    let _pile: Vec<Block> = (0..2000).map(|_| heap.alloc(size).unwrap()).collect();
}

fn peak_reserved(workload: Workload, seed: u64, config: Config) -> u64 {
    let heap = Heap::sim(config.with_capacity(160 * GIB)).unwrap();
    workload(&heap, &mut Rng::with_seed(seed));
    assert_eq!((heap.work().host_waits, heap.work().stream_waits), (0, 0));
    heap.max_memory_reserved()
}

#[test]
fn with_room_the_policy_reserves_no_more_than_growth_alone() {
    let workloads: [(&str, Workload); 5] = [
        ("huge", random_huge_sizes),
        ("mixed", random_mixed_sizes),
        ("growing", ever_growing_buffers),
        ("phases", phases_that_alternate_between_the_arenas),
        ("pile", fragmentation_and_then_a_pile_of_equal_blocks),
    ];
    let seeds = std::env::var("VMHEAP_POLICY_SEEDS").map_or(3, |seeds| seeds.parse().unwrap());
    let mut worse = Vec::new();
    for (name, workload) in workloads {
        for seed in 0..seeds {
            let policy = peak_reserved(workload, seed, Config::default());
            let growth = peak_reserved(workload, seed, Config::default().growth_only());
            if policy > growth {
                worse.push(format!("{name} {seed}: {} MiB against {}", policy / MIB, growth / MIB));
            }
        }
    }
    assert!(worse.is_empty(), "{worse:#?}");
}

/// A step with fixed shapes and lifetimes, on a device just large enough.
#[test]
fn a_repeating_step_soon_needs_no_mapping() {
    let mut restless = Vec::new();
    for seed in 0..std::env::var("VMHEAP_POLICY_SEEDS").map_or(3, |seeds| seeds.parse().unwrap()) {
        let step = |heap: &Heap| drop(churn(heap, &mut Rng::with_seed(seed), 12, 100, 16 * MIB, GIB));
        let roomy = Heap::sim(Config::default()).unwrap();
        step(&roomy);
        let heap = Heap::sim(Config::default().with_capacity(roomy.max_memory_allocated() / 50 * 51)).unwrap();
        let mapped: Vec<u64> = (0..40).map(|_| { let b = heap.work().mapped; step(&heap); heap.work().mapped - b }).collect();
        if mapped[30..].iter().sum::<u64>() > 0 {
            restless.push(format!("{seed} {mapped:?}"));
        }
    }
    assert!(restless.is_empty(), "{restless:#?}");
}
