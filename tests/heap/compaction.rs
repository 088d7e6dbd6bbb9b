//! Making room on request: plans, budgets, what may move, and the log.

use std::time::Duration;

use proptest::prelude::*;
use vmheap::{Budget, Cause, Heap, Rule};

use crate::shadow::{Limit, Setup, Shadow, Who, counts, ops, setup, size};
use crate::support::{GIB, KIB, MIB, PAGE, Scene, config, eager, layout, logged, trials};

/// Half free, with no wholly free chunk.
const SIEVE: &str = "M1 F1 M1 F1 M1 F1 M1 F1 M1 F1 M1 F1 M1 F1 M1 F1";

#[test]
fn copying_is_the_last_resort_of_any_allocation() {
    let scene = Scene::new(Heap::sim, config(4 * MIB, PAGE), MIB, SIEVE);
    let _grown = scene.heap.alloc(4 * MIB).unwrap();
    assert_eq!(scene.heap.work().copied_bytes, 0);
    let _copied_for = scene.heap.alloc(5 * MIB).unwrap();
    assert_eq!(scene.heap.work().copied_bytes, 2 * MIB);
}

#[test]
fn a_guard_or_the_flag_stops_copying_but_not_remapping() {
    for by_flag in [true, false] {
        let mut config = config(0, PAGE);
        config.enable_compact = !by_flag;
        let scene = Scene::new(Heap::sim, config, MIB, "F2 M2 F2 M1 F1 M1 F1 M2");
        let guard = (!by_flag).then(|| scene.heap.no_compact());
        assert_eq!(scene.heap.available().unwrap(), 4 * MIB);
        let _remapped = scene.heap.alloc(4 * MIB).unwrap();
        assert!(scene.heap.alloc(2 * MIB).is_err());
        assert_eq!(scene.heap.compact().unwrap().moved_blocks, 0);
        drop(guard);
        assert_eq!(scene.heap.alloc(2 * MIB).is_ok(), !by_flag);
    }
}

#[test]
fn pinned_and_ordinary_blocks_never_move() {
    let scene = Scene::full(MIB, PAGE, "F1 U1 F1 M1 F1 U1");
    let pin = scene.movable[0].pin(scene.heap.default_stream()).unwrap();
    assert!(scene.heap.alloc(2 * MIB).is_err());
    scene.heap.compact().unwrap();
    assert_eq!(scene.draw(), "F1 U1 F1 M1 F1 U1");
    drop(pin);
    let _block = scene.heap.alloc(3 * MIB).unwrap();
    assert_eq!(scene.draw(), "M1 U1 U3 U1");
}

#[test]
fn a_move_is_ordered_between_pins_without_the_host_waiting() {
    let scene = Scene::full(MIB, PAGE, "F1 M1 F1 U1");
    let [before, after] = [(); 2].map(|()| scene.heap.new_stream().unwrap());
    let pin = scene.movable[0].pin(&before).unwrap();
    before.model_work();
    let (old_address, earlier) = (pin.address(), before.fence().unwrap());
    drop(pin);
    let report = scene.heap.compact().unwrap();
    assert_eq!((report.moved_blocks, report.work.host_waits), (1, 0));
    let copied = scene.heap.default_stream().fence().unwrap();
    assert_ne!(scene.movable[0].pin(&after).unwrap().address(), old_address);
    assert!(!earlier.is_complete().unwrap() && !copied.is_complete().unwrap());
    after.synchronize().unwrap();
    assert!(earlier.is_complete().unwrap() && copied.is_complete().unwrap());
}

#[test]
fn a_hopeless_request_moves_nothing_however_often_it_is_made() {
    let scene = Scene::full(MIB, PAGE, "M1 F1 M1 F1 U1 F1 U1 F1 U1 F1");
    scene.heap.plan(&[5 * MIB]).unwrap(); // records the one event with which the heap learns that the stream is idle
    let before = (layout(&scene.heap), scene.heap.work());
    for sizes in [&[5 * MIB][..], &[5 * MIB], &[6 * MIB], &[3 * MIB, 2 * MIB]] {
        assert!(scene.heap.alloc_batch(sizes).is_err() && !scene.heap.compact_for(sizes).unwrap().fits);
    }
    assert_eq!((layout(&scene.heap), scene.heap.work()), before);
}

#[test]
fn a_small_hole_before_a_huge_block_does_not_become_millions_of_copies() {
    let heap = Heap::sim(config(8 * GIB, 8 * PAGE)).unwrap();
    let [hole, _huge] = [MIB + 512, 8 * GIB - 2 * MIB - 512].map(|size| heap.alloc_movable(size).unwrap());
    drop(hole);
    // Sliding would take 8,000 copies of a MiB, where the device has 512 chunks.
    assert!(heap.alloc(2 * MIB).is_err());
    assert_eq!((heap.compact().unwrap().moved_blocks, heap.work().copied_bytes), (0, 0));
}

#[test]
fn a_batch_said_to_fit_does_although_best_fit_would_now_misplace_it() {
    let scene = Scene::new(Heap::sim, config(6 * MIB, PAGE).growth_only(), MIB, "F8 U2");
    let sizes = [3 * MIB, 5 * MIB, 6 * MIB];
    assert!(scene.heap.compact_for(&sizes).unwrap().fits);
    assert_eq!(scene.draw(), "F8 U2 F6");
    let work = scene.heap.work();
    scene.heap.alloc_batch(sizes).unwrap();
    assert_eq!(scene.heap.work(), work);
}

#[test]
fn a_batch_beyond_its_budget_is_not_begun() {
    let scene = Scene::full(MIB, PAGE, SIEVE);
    let (sizes, plan) = ([5 * MIB], scene.heap.plan(&[5 * MIB]).unwrap());
    let time = Duration::from_secs_f64(plan.work.modelled_ms / 1000.0);
    for budget in [Budget::default().copied_bytes(2 * MIB - 1), Budget::default().modelled_time(time / 2)] {
        assert!(!scene.heap.compact_for_within(&sizes, budget).unwrap().fits);
        assert_eq!(scene.draw(), SIEVE);
    }
    let just_enough = Budget::default().copied_bytes(2 * MIB).modelled_time(time * 2);
    assert_eq!(scene.heap.compact_for_within(&sizes, just_enough).unwrap(), plan);
}

#[test]
fn a_little_at_a_time_gathers_everything() {
    let remappable = "F2 U2 F2 U2 F2 U2 F2 U2 F2 U2 F2 U2 F2 U2";
    let cases = [
        (SIEVE, Budget::default().copied_bytes(MIB), 8 * MIB),
        (SIEVE, Budget::default().modelled_time(Duration::from_micros(4)), 8 * MIB),
        (remappable, Budget::default().modelled_time(Duration::from_micros(230)), 14 * MIB),
    ];
    for ((text, budget, free), late_unmap) in cases.into_iter().flat_map(|case| [(case, true), (case, false)])
    {
        let mut config = config(0, PAGE);
        config.late_unmap = late_unmap;
        let scene = Scene::new(Heap::sim, config, MIB, text);
        let mut calls = 0;
        while !scene.heap.try_alloc_batch(&[free]) {
            let report = scene.heap.compact_within(budget).unwrap();
            assert!(report.largest_free_after > report.largest_free_before, "{report} on {}", scene.draw());
            calls += 1;
        }
        assert!(calls > 2, "the budget did not bind");
    }
}

#[test]
fn each_compaction_is_logged_with_its_cause_and_result() {
    let scene = || Scene::new(Heap::sim, eager(config(0, PAGE)), MIB, "F2 U2 F2");
    let [explicit, batch, refused, allocation] = [(); 4].map(|()| scene());
    let report = scene().heap.compact_for(&[4 * MIB]).unwrap();
    assert_eq!(report.cause, Cause::Batch(Rule::LargestSpansFallShort));
    assert_eq!((report.requested_bytes, report.relocated_bytes), (4 * MIB, 2 * MIB));
    let result =
        "relocated 2.0 MiB, copied 0 B, reserved 6.0 MiB -> 6.0 MiB, largest free span 2.0 MiB -> 4.0 MiB";
    let cases = [
        (logged(|| explicit.heap.compact()), format!("on request: {result}")),
        (
            logged(|| batch.heap.compact_for(&[4 * MIB])),
            format!("for a batch of 4.0 MiB (rule largest_spans_fall_short): {result}"),
        ),
        (logged(|| refused.heap.compact_for(&[5 * MIB])), "it does not fit".into()),
        (logged(|| allocation.heap.alloc(4 * MIB)), "for an allocation of 4.0 MiB: relocated 2.0 MiB".into()),
    ];
    for (lines, expected) in cases {
        assert!(
            lines.len() == 1 && lines[0].starts_with("INFO") && lines[0].contains(&expected),
            "{lines:?}"
        );
    }
    let growing = Heap::sim(config(GIB, PAGE)).unwrap();
    assert_eq!(logged(|| (growing.alloc(KIB), growing.plan(&[MIB]))), [""; 0]);
}

proptest! {
    #![proptest_config(trials(100))]

    #[test]
    fn questions_change_nothing_and_a_plan_is_what_happens(
        setup in setup(32),
        ops in ops(60),
        sizes in prop::collection::vec(size(), 1..4),
    ) {
        let heap = &Shadow::after(&setup, &ops).heap;
        // The first plan asks the streams how far they are, after which blocks may stop awaiting them.
        let plan = heap.plan(&sizes).unwrap();
        let state = || (heap.snapshot().unwrap(), heap.work());
        let before = state();
        _ = (heap.try_alloc_batch(&sizes), heap.predict(&sizes), heap.available());
        prop_assert_eq!(heap.plan(&sizes).unwrap(), plan);
        prop_assert_eq!(state(), before);
        let report = heap.compact_for(&sizes).unwrap();
        prop_assert_eq!(counts(report.work), counts(plan.work));
        prop_assert_eq!(report.to_string(), plan.to_string());
    }

    #[test]
    fn budgeted_gathering_only_gains_and_comes_to_an_end(
        setup in setup(32),
        ops in ops(60),
        bytes in 0..8 * MIB,
        micros in prop::option::of(0..600u64),
    ) {
        // The report's largest span is of either arena, and only the large one is gathered.
        let mut shadow = Shadow::after(&Setup { one_arena: true, ..setup }, &ops);
        let is_over = (0..200).any(|_| {
            let report = shadow.compact(Who::default(), Limit { bytes: Some(bytes), micros });
            let is_idle = report.work.copied_bytes == 0 && report.relocated_bytes == 0;
            assert!(is_idle || report.largest_free_after > report.largest_free_before, "{report}");
            is_idle
        });
        prop_assert!(is_over);
    }
}
