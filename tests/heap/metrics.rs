//! Whether the metrics say what helped, and what it cost.

use vmheap::{Heap, Sleep};

use crate::support::{MIB, PAGE, Scene, config, logged};

fn rescues(room: u64, layout: &str, size: u64) -> u64 {
    let mut config = config(room, PAGE);
    config.slack_ratio = 0.0;
    let scene = Scene::new(Heap::sim, config, MIB, layout);
    scene.heap.alloc(size).unwrap();
    scene.heap.metrics().rescued_requests
}

#[test]
fn a_request_is_rescued_exactly_when_growth_alone_fails() {
    for layout in ["F2 U2 F2", "F2 U2 F2 U2", "F4 U2 F4 U2 F2", "F4 U2 G2 F2 U2 F4 U2"] {
        for (room, size) in (0..5).flat_map(|room| (2..6).map(move |size| (room * PAGE, size * PAGE))) {
            let scene = |config| Scene::new(Heap::sim, config, MIB, layout).heap.alloc(size).is_ok();
            if scene(config(room, PAGE)) {
                let growth_fails = !scene(config(room, PAGE).growth_only());
                assert_eq!(rescues(room, layout, size), u64::from(growth_fails), "{layout}, {room}, {size}");
            }
        }
    }
}

#[test]
fn copying_and_taking_another_pools_chunks_are_rescues_too() {
    let scene = Scene::full(MIB, PAGE, "F1 M1 F1 U1");
    assert_eq!(scene.heap.metrics().stranded_bytes, 2 * MIB);
    let _block = scene.heap.alloc(2 * MIB).unwrap();
    let metrics = scene.heap.metrics();
    assert_eq!((metrics.rescued_requests, metrics.compactions), (1, 1));
    assert_eq!((metrics.copied_bytes, metrics.moved_blocks, metrics.stranded_bytes), (MIB, 1, 0));

    let heap = Heap::sim(config(2 * PAGE, PAGE)).unwrap();
    drop(heap.alloc(2 * PAGE).unwrap());
    heap.new_pool().unwrap().on(heap.default_stream()).alloc(PAGE).unwrap();
    assert_eq!(heap.metrics().rescued_requests, 1);
}

#[test]
fn a_batch_counts_once_and_a_plan_or_a_failure_not_at_all() {
    let scene = Scene::full(MIB, PAGE, "F2 U2 F2 U2 F2 U2 F2");
    let (heap, sizes) = (&scene.heap, [4 * MIB; 2]);
    let before = heap.metrics();
    assert!(heap.plan(&sizes).unwrap().fits);
    assert_eq!(heap.metrics(), before);
    assert!(heap.alloc(10 * MIB).is_err() && !heap.compact_for(&[10 * MIB]).unwrap().fits);

    let report = heap.compact_for(&sizes).unwrap();
    let _blocks = heap.alloc_batch(sizes).unwrap();
    let after = heap.metrics();
    assert_eq!((after.rescued_requests, after.compactions, after.failures), (1, 1, 1));
    assert_eq!(after.defrag_remapped_bytes, report.work.remapped_bytes);
    assert!(after.defrag_remapped_bytes >= 4 * MIB);
    assert_eq!(after.stalls, before.stalls + 1);
}

#[test]
fn growing_back_after_a_trim_or_a_sleep_is_not_remapping() {
    let heap = Heap::sim(config(64 * MIB, PAGE)).unwrap();
    drop(heap.alloc(8 * MIB).unwrap());
    heap.trim().unwrap();
    let pool = heap.new_pool().unwrap();
    let _block = pool.on(heap.default_stream()).alloc(8 * MIB).unwrap();
    pool.sleep(Sleep::DiscardContents).unwrap();
    pool.wake().unwrap();
    assert_eq!((heap.work().remapped_bytes, heap.metrics().defrag_remapped_bytes), (16 * MIB, 0));
}

#[test]
fn only_a_miss_or_a_wait_takes_time() {
    let heap = Heap::host(config(64 * MIB, PAGE)).unwrap();
    drop(heap.alloc(8 * MIB).unwrap());
    let grown = heap.metrics();
    assert!(grown.stalls == 1 && grown.driver_seconds > 0.0 && grown.wait_seconds == 0.0, "{grown:?}");
    assert_eq!(grown.longest_stall_seconds, grown.driver_seconds);

    heap.reset_peaks();
    heap.default_stream().model_work();
    drop(heap.alloc(8 * MIB).unwrap());
    let warm = heap.metrics();
    assert_eq!(
        (warm.stalls, warm.driver_seconds, warm.longest_stall_seconds),
        (1, grown.driver_seconds, 0.0)
    );

    heap.trim().unwrap();
    let trimmed = heap.metrics();
    assert!(trimmed.stalls == 2 && trimmed.host_waits == 1 && trimmed.wait_seconds > 0.0, "{trimmed:?}");
    assert!(trimmed.longest_stall_seconds > trimmed.wait_seconds);
}

#[test]
fn a_wake_that_runs_out_is_counted_and_logged_like_a_request() {
    let heap = Heap::sim(config(8 * MIB, PAGE)).unwrap();
    let pool = heap.new_pool().unwrap();
    let _asleep = pool.on(heap.default_stream()).alloc(6 * MIB).unwrap();
    pool.sleep(Sleep::DiscardContents).unwrap();
    let _awake = heap.alloc(4 * MIB).unwrap();
    let lines = logged(|| pool.wake().unwrap_err());
    assert!(lines[0].contains("device 0 is out of memory: not fragmentation: 2.00 MiB short."), "{lines:?}");
    assert_eq!((lines.len(), heap.metrics().failures), (1, 1));
}
