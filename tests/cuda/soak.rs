//! A long run of the random mix, to show that nothing grows. `tests/soak` runs it.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use strict_gpu::Gpu;
use vmheap::Heap;

use crate::mix::{Program, heap_for};
use crate::rig::{KIB, Kernels, MIB, assert_empty, heap_of};

const THREADS: u64 = 4;
/// Random pace, late unmap, undeclared uses and injected failures.
const SEED: u64 = 0b1101;
/// As in a real program, most operations only allocate and free: this many for each step of the mix.
const BURST: u64 = 200;
const SAMPLES: u64 = 20;
const FIGURES: [&str; 8] =
    ["host KiB", "virtual MiB", "host maps", "descriptors", "reserved MiB", "mappings", "events", "streams"];

/// The process's figures include the test driver's own.
fn sample(gpu: &Gpu) -> [u64; 8] {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let kib = |field| -> u64 {
        let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
        line.trim().trim_end_matches(" kB").parse().unwrap()
    };
    let live = gpu.live();
    [
        kib("VmRSS:"),
        kib("VmSize:") / KIB,
        fs::read_to_string("/proc/self/maps").unwrap().lines().count() as u64,
        fs::read_dir("/proc/self/fd").unwrap().count() as u64,
        gpu.get("reserved_addresses") / MIB,
        live.mappings,
        live.events,
        live.streams,
    ]
}

fn work(gpu: &Gpu, heap: &Heap, seed: u64, done: &AtomicU64, total: u64) {
    let mut program = Program::among_others(gpu, heap, seed);
    while done.load(Relaxed) < total {
        program.step();
        done.fetch_add(1 + program.churn(BURST), Relaxed);
    }
    program.finish();
}

#[test]
#[ignore = "it takes minutes"]
fn nothing_grows() {
    let total = env::var("VMHEAP_SOAK_OPERATIONS").map_or(100_000_000, |it| it.parse().unwrap());
    // Each connection from an importer starts a thread. glibc would give new threads malloc arenas of their own, up to
    // eight for each core, and each arena keeps its own peak. The process could then grow although nothing leaks.
    #[cfg(target_env = "gnu")]
    {
        // SAFETY: it has no precondition.
        let is_set = unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
        assert_eq!(is_set, 1);
    }
    let gpu = Gpu::new();
    let (heap, done, start) = (heap_for(&gpu, SEED, 64 * MIB), AtomicU64::new(0), Instant::now());
    let mut samples = Vec::new();
    println!("\n{:>13}{:>9}{}", "operations", "seconds", FIGURES.map(|it| format!("{it:>13}")).concat());
    thread::scope(|scope| {
        let (gpu, heap, done) = (&gpu, &heap, &done);
        let workers: Vec<_> =
            (0..THREADS).map(|seed| scope.spawn(move || work(gpu, heap, seed, done, total))).collect();
        for nth in 1..SAMPLES {
            while done.load(Relaxed) < total / SAMPLES * nth && !workers.iter().all(|it| it.is_finished()) {
                thread::sleep(Duration::from_millis(10));
            }
            heap.validate().unwrap();
            gpu.assert_clean();
            let figures = sample(gpu);
            let row = figures.map(|it| format!("{it:>13}")).concat();
            println!("{:>13}{:>9}{row}", done.load(Relaxed), start.elapsed().as_secs());
            samples.push(figures);
        }
    });
    let (injected, stats) = (gpu.failures_injected(), heap.stats());
    println!("{injected} driver calls failed on purpose; {stats:?}; {:?}", heap.work());
    assert_empty(&gpu, &heap);

    let (early, late) = samples.split_at(samples.len() / 2);
    for (nth, figure) in FIGURES.iter().enumerate() {
        let [early, late] = [early, late].map(|half| half.iter().map(|it| it[nth]));
        let (most, usual) = (early.max().unwrap(), late.clone().sum::<u64>() / late.len() as u64);
        assert!(usual <= most + most / 10, "{figure}: at most {most} at first, and {usual} on average later");
    }
}

/// A heap that has had a hundred streams at once, which are all dropped and finished.
fn after_a_burst_of_streams(gpu: &Gpu) -> Heap {
    let (heap, _) = heap_of(256);
    let streams: Vec<_> = (0..100).map(|_| heap.new_stream().unwrap()).collect();
    for stream in &streams {
        drop(gpu.stamped(heap.on(stream), KIB, 1));
    }
    drop(heap.alloc(KIB).unwrap());
    gpu.finish_all();
    heap
}

/// If they stayed, their number would follow the largest burst so far, and creep up for as long as a program runs.
#[test]
fn the_streams_of_a_burst_go_as_new_ones_come() {
    let gpu = Gpu::new();
    let heap = after_a_burst_of_streams(&gpu);
    for _ in 0..60 {
        drop(gpu.stamped(heap.on(&heap.new_stream().unwrap()), KIB, 2));
        gpu.finish_all();
    }
    let live = gpu.live();
    assert!(live.streams <= 5 && live.events <= 10, "{live:?}");
}

#[test]
fn the_streams_of_a_burst_go_at_a_trim() {
    let gpu = Gpu::new();
    let heap = after_a_burst_of_streams(&gpu);
    heap.trim().unwrap();
    let live = gpu.live();
    assert!(live.streams == 1 && live.events <= 4, "{live:?}");
}
