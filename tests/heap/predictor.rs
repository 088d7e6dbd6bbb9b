//! Each rule of the predictor, and the edge where its comparison is an equality.

use vmheap::{Block, Config, Heap, Rule, Work};

use crate::support::{GIB, KIB, MIB, PAGE, Scene, config, eager, layout};

/// A heap with holes of 8, 6 and 4 MiB: 22 MiB reserved and 4 allocated.
fn holes(change: impl FnOnce(&mut Config)) -> Scene {
    let mut config = eager(config(GIB, PAGE));
    change(&mut config);
    Scene::new(Heap::sim, config, MIB, "F8 U2 F6 U2 F4")
}

fn verdict(heap: &Heap, sizes: &[u64]) -> (u8, bool) {
    let prediction = heap.predict(sizes);
    assert_eq!(prediction.needs_compact, heap.needs_compact(sizes));
    (prediction.rule.number(), prediction.needs_compact)
}

const TOO_BIG: &[u64] = &[9 * MIB];

#[test]
fn rule_0_says_no_when_off_capturing_or_asked_nothing() {
    assert_eq!(verdict(&holes(|it| it.enable_compact = false).heap, TOO_BIG), (0, false));
    let heap = &holes(|_| {}).heap;
    assert_eq!(verdict(heap, &[]), (0, false));
    assert_eq!(verdict(heap, &[0, 0]), (0, false));
    let capture = heap.new_pool().unwrap().begin_capture(&heap.new_stream().unwrap()).unwrap();
    assert_eq!(verdict(heap, TOO_BIG), (0, false));
    let _graph = capture.end();
    assert_eq!(verdict(heap, TOO_BIG), (4, true));
}

#[test]
fn guards_are_counted_and_belong_to_one_heap() {
    let (heap, other) = (&holes(|_| {}).heap, &holes(|_| {}).heap);
    let (first, second) = (heap.no_compact(), heap.no_compact());
    drop(first);
    assert_eq!([verdict(heap, TOO_BIG), verdict(other, TOO_BIG)], [(0, false), (4, true)]);
    std::thread::spawn(|| drop(second)).join().unwrap();
    assert_eq!(verdict(heap, TOO_BIG), (4, true));
}

#[test]
fn rule_1_compares_peak_reserved_strictly() {
    let below = holes(|it| it.max_reserved_threshold = Some(22 * MIB + 1));
    assert_eq!(verdict(&below.heap, TOO_BIG), (1, false));
    let equal = holes(|it| it.max_reserved_threshold = Some(22 * MIB));
    assert_eq!(verdict(&equal.heap, TOO_BIG), (4, true));
    equal.heap.trim().unwrap();
    equal.heap.reset_peaks();
    assert_eq!(verdict(&equal.heap, TOO_BIG), (4, true), "it keeps a peak of its own");
}

#[test]
fn rule_2_compares_what_is_allocated_now_strictly() {
    let below = holes(|it| it.cur_allocated_threshold = Some(4 * MIB + 1));
    assert_eq!(verdict(&below.heap, TOO_BIG), (2, false));
    let mut equal = holes(|it| it.cur_allocated_threshold = Some(4 * MIB));
    assert_eq!(verdict(&equal.heap, TOO_BIG), (4, true));
    equal.fixed.pop();
    assert_eq!(verdict(&equal.heap, &[GIB]), (2, false));
}

#[test]
fn rule_3_needs_a_span_larger_than_the_rounded_total() {
    let heap = &holes(|_| {}).heap;
    assert_eq!(verdict(heap, &[4 * MIB, 4 * MIB - 512]), (3, false));
    assert_eq!(verdict(heap, &[4 * MIB, 4 * MIB - 511]), (5, false));
}

#[test]
fn rule_4_needs_the_largest_spans_to_fall_short() {
    let heap = &holes(|_| {}).heap;
    assert_eq!(verdict(heap, &[8 * MIB, 6 * MIB]), (5, false));
    assert_eq!(verdict(heap, &[2 * MIB + 1; 9]), (4, true));
    let it = heap.predict(&[8 * MIB, 0, 6 * MIB + 1]);
    assert_eq!((it.rule, it.needs_compact, it.requests), (Rule::LargestSpansFallShort, true, 2));
    assert_eq!((it.requested_bytes, it.largest_free_bytes), (14 * MIB + 512, 8 * MIB));
    assert_eq!(it.largest_spans_bytes, Some(14 * MIB));
    assert_eq!(verdict(heap, &[u64::MAX, u64::MAX]), (4, true));
}

#[test]
fn rule_5_simulates_in_order_and_changes_nothing() {
    // The last span ends at a block, so that size alone decides which is used.
    let heap = &Scene::new(Heap::sim, eager(config(GIB, PAGE)), MIB, "F8 U2 F6 U2 F4 U2").heap;
    let before = (layout(heap), heap.stats(), heap.work());
    assert_eq!(verdict(heap, &[7 * MIB, 7 * MIB]), (5, true));
    assert_eq!(verdict(heap, &[8, 4, 3, 3].map(|mib| mib * MIB)), (5, false));
    assert_eq!(verdict(heap, &[8, 3, 4, 3].map(|mib| mib * MIB)), (5, true));
    assert_eq!((layout(heap), heap.stats(), heap.work()), before);
}

#[test]
fn rule_6_says_no_when_the_simulation_is_off() {
    let heap = &holes(|it| it.try_allocate = false).heap;
    assert_eq!(verdict(heap, &[7 * MIB, 7 * MIB]), (6, false));
    assert_eq!(verdict(heap, TOO_BIG), (4, true));
    assert!(!heap.try_alloc_batch(&[7 * MIB, 7 * MIB]));
}

#[test]
fn each_arena_judges_its_own_requests() {
    let heap = Heap::sim(eager(config(GIB, PAGE))).unwrap();
    drop(heap.alloc(8 * MIB));
    assert_eq!(verdict(&heap, &[MIB]), (3, false));
    assert_eq!(verdict(&heap, &[MIB, KIB]), (4, true));
    drop(heap.alloc(KIB));
    assert_eq!(verdict(&heap, &[MIB, KIB]), (3, false));
    assert_eq!(verdict(&heap, &[9 * MIB, KIB]), (4, true));
}

#[test]
fn only_the_asking_streams_spans_count() {
    let heap = &holes(|_| {}).heap;
    let other = heap.new_stream().unwrap();
    assert!(!heap.needs_compact(&[MIB]) && heap.try_alloc_batch(&[MIB]));
    assert!(heap.on(&other).needs_compact(&[MIB]) && !heap.on(&other).try_alloc_batch(&[MIB]));
}

/// Twenty chunks and a half.
const UNEVEN: u64 = 41 * PAGE / 2;

/// A heap with two free spans of `UNEVEN` bytes, and the blocks around them. Its next allocation would gather the whole
/// chunks of both into one span, which is too short for two such blocks.
fn due_for_consolidation() -> (Heap, [Block; 3]) {
    let heap = Heap::sim(eager(config(GIB, PAGE))).unwrap();
    // A consolidation may remap only half as much as requests have.
    for _ in 0..2 {
        let [a, b, c, d] = heap.alloc_batch([22 * PAGE, PAGE, 22 * PAGE, PAGE]).unwrap();
        drop((a, c));
        drop((heap.alloc(44 * PAGE).unwrap(), b, d));
        heap.trim().unwrap();
    }
    let [a, b, c, d] = heap.alloc_batch([UNEVEN, 3 * PAGE / 2, UNEVEN, 3 * PAGE / 2]).unwrap();
    // These teach the heap how little is usually in use, and the trim has it watch for less.
    for _ in 0..32 {
        drop(heap.alloc(2 * PAGE).unwrap());
    }
    heap.trim().unwrap();
    let e = heap.alloc(2 * PAGE).unwrap();
    drop((a, c));
    (heap, [b, d, e])
}

#[test]
fn a_consolidation_does_not_take_away_room_that_the_program_was_told_of() {
    const SIZES: [u64; 2] = [UNEVEN; 2];
    let work_after = |ask: fn(&Heap)| {
        let (heap, _kept) = due_for_consolidation();
        ask(&heap);
        let before = heap.work();
        let _blocks = SIZES.map(|size| heap.alloc(size).unwrap());
        heap.work().since(&before)
    };
    assert!(work_after(|_| {}).created > 0, "a heap that has promised nothing gives up the half chunks");
    assert!(work_after(|heap| assert!(!heap.try_alloc_batch(&[GIB]))).created > 0, "a no promises nothing");
    assert_eq!(work_after(|heap| assert!(heap.try_alloc_batch(&SIZES))), Work::default());
    assert_eq!(work_after(|heap| assert!(heap.compact_for(&SIZES).unwrap().fits)), Work::default());
}
