//! The counters and their peaks.

use proptest::prelude::*;
use vmheap::{Backend, Heap, Metric, Usage};

use crate::shadow::{Shadow, ops, setup};
use crate::support::{GIB, MIB, PAGE, config, layout, trials};

fn figures(heap: &Heap, of: fn(Usage) -> u64) -> [u64; 4] {
    let stats = heap.stats();
    [stats.requested, stats.allocated, stats.active, stats.reserved].map(of)
}

#[test]
fn every_way_of_allocating_is_counted() {
    let heap = Heap::sim(config(GIB, PAGE)).unwrap();
    let (pool, stream) = (heap.new_pool().unwrap(), heap.new_stream().unwrap());
    let blocks = (
        heap.alloc(1).unwrap(),
        heap.alloc_batch([2, 0, 3]).unwrap(),
        heap.alloc_movable(4).unwrap(),
        heap.alloc_movable_batch([5]).unwrap(),
        heap.on(&stream).external().alloc(6).unwrap(),
        pool.on(&stream).alloc(513).unwrap(),
    );
    assert_eq!(figures(&heap, |it| it.current)[..3], [534, 4096, 4096]);
    drop(blocks);
    heap.alloc(2 * GIB).unwrap_err();
    let stats = heap.stats();
    assert_eq!((stats.allocations, stats.frees, stats.failures), (7, 7, 1));
    assert_eq!((heap.memory_allocated(), heap.max_memory_allocated()), (0, 4096));
}

#[test]
fn a_block_is_active_until_its_streams_are_done() {
    let heap = Heap::sim(config(GIB, PAGE)).unwrap();
    let (block, other) = (heap.alloc(3 * MIB - 1).unwrap(), heap.new_stream().unwrap());
    other.model_work();
    block.record_stream(&other).unwrap();
    drop(block);
    assert_eq!(figures(&heap, |it| it.current), [0, 0, 3 * MIB, 4 * MIB]);
    heap.trim().unwrap();
    assert_eq!(figures(&heap, |it| it.current), [0; 4]);
    assert_eq!(figures(&heap, |it| it.peak), [3 * MIB - 1, 3 * MIB, 3 * MIB, 4 * MIB]);
    assert_eq!((heap.memory_reserved(), heap.max_memory_reserved()), (0, 4 * MIB));
}

#[test]
fn each_peak_resets_by_itself() {
    let heap = Heap::sim(config(GIB, PAGE)).unwrap();
    let _kept = heap.alloc(1).unwrap();
    drop(heap.alloc(8 * MIB));
    heap.trim().unwrap();
    let mut expected = figures(&heap, |it| it.peak);
    let metrics = [Metric::Requested, Metric::Allocated, Metric::Active, Metric::Reserved];
    for (nth, (metric, now)) in metrics.into_iter().zip([1, 512, 512, PAGE]).enumerate() {
        assert!(std::mem::replace(&mut expected[nth], now) > now);
        heap.reset_peak(metric);
        assert_eq!(figures(&heap, |it| it.peak), expected);
    }
}

#[test]
fn taking_the_breakdown_starts_its_own_peaks_again_and_no_others() {
    let heap = Heap::sim(config(GIB, PAGE)).unwrap();
    let address = heap.on(heap.default_stream()).alloc_raw(8 * MIB).unwrap();
    heap.raw(address).free().unwrap();
    heap.trim().unwrap();
    let peaks = || {
        let all = heap.take_breakdown().all;
        [all.allocated_bytes.peak, all.reserved_bytes.peak]
    };
    assert_eq!((peaks(), peaks()), ([8 * MIB; 2], [0; 2]));
    assert_eq!(figures(&heap, |it| it.peak), [8 * MIB; 4]);
}

proptest! {
    #![proptest_config(trials(30))]

    #[test]
    fn resetting_peaks_changes_no_decision(setup in setup(32), ops in ops(100)) {
        let [mut plain, mut reset] = [(); 2].map(|()| Shadow::new(&setup, Backend::Sim));
        for op in &ops {
            plain.apply(op);
            reset.apply(op);
            reset.heap.reset_peaks();
            prop_assert_eq!(figures(&reset.heap, |it| it.peak), figures(&reset.heap, |it| it.current));
            let view = |heap| (layout(heap), heap.work(), heap.predict(&[5 * MIB]));
            prop_assert_eq!(view(&plain.heap), view(&reset.heap));
        }
    }
}
