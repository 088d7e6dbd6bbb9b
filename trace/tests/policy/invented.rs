//! Workloads made to trip the policy up.

use fastrand::Rng;
use vmheap::{Block, Config, Heap};

use crate::{GIB, MIB};

type Workload = fn(&Heap, &mut Rng);

fn log_uniform(rng: &mut Rng, least: u64, most: u64) -> u64 {
    (least as f64 * (most as f64 / least as f64).powf(rng.f64())) as u64
}

fn churn(
    heap: &Heap,
    rng: &mut Rng,
    live: usize,
    rounds: usize,
    least: u64,
    most: u64,
) -> Vec<Option<Block>> {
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

/// The most by which the policy's peak exceeds that of growth alone, as a ratio, over some seeds.
fn worst_ratio(workload: Workload) -> f64 {
    let ratio = |seed| {
        let [policy, growth] =
            [Config::default(), Config::default().growth_only()].map(|it| peak_reserved(workload, seed, it));
        policy as f64 / growth as f64
    };
    seeds().map(ratio).fold(0.0, f64::max)
}

fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("VMHEAP_POLICY_SEEDS").map_or(2, |count| count.parse().unwrap())
}

#[test]
fn with_room_the_policy_reserves_no_more_than_growth_alone() {
    assert!(worst_ratio(random_huge_sizes) <= 1.0);
    assert!(worst_ratio(random_mixed_sizes) <= 1.0);
    assert!(worst_ratio(ever_growing_buffers) <= 1.0);
    assert!(worst_ratio(phases_that_alternate_between_the_arenas) <= 1.0);
}

/// The known exception: each gap that early remapping left ends in a sliver that no later block fits.
#[test]
fn where_growth_alone_wastes_nothing_the_policy_loses_less_than_its_slack() {
    assert!(
        worst_ratio(fragmentation_and_then_a_pile_of_equal_blocks) <= 1.0 + Config::default().slack_ratio
    );
}

#[test]
fn a_repeating_step_makes_no_driver_call_after_warm_up() {
    for seed in seeds() {
        let step = |heap: &Heap| {
            drop(churn(heap, &mut Rng::with_seed(seed), 12, 100, 16 * MIB, GIB));
            heap.mark_step();
        };
        let probe = Heap::sim(Config::default()).unwrap();
        step(&probe);
        for capacity in [probe.max_memory_allocated() / 50 * 51, 80 * GIB] {
            let heap = Heap::sim(Config::default().with_capacity(capacity)).unwrap();
            (0..8).for_each(|_| step(&heap));
            let warm = heap.work();
            assert!(warm.remapped_bytes > 0);
            (0..4).for_each(|_| step(&heap));
            assert_eq!(heap.work(), warm, "seed {seed}, capacity {capacity}");
            heap.validate().unwrap();
        }
    }
}
