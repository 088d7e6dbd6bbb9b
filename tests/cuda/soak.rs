//! A long run of the random mix, to show that nothing grows. `tests/soak` runs it.
//!
//! The run is cut into rounds, and each ends with every block freed. What the process holds then is what the heap has kept.
//! In the middle of a round that would be hidden by chance: one sleeping pool's saved contents can be ten times as much.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Instant;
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
const ROUNDS: u64 = 20;
const FIGURES: [&str; 7] =
    ["host KiB", "host maps", "descriptors", "reserved MiB", "mappings", "events", "streams"];

/// The bytes that the heap and the tests have allocated on the host and not freed. The test driver's are not among them.
///
/// Resident memory would not do. It includes what malloc keeps after a free, and so follows the largest burst so far.
static HOST_BYTES: AtomicU64 = AtomicU64::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: both calls go on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's conditions are the same.
        let pointer = unsafe { System.alloc(layout) };
        if !pointer.is_null() {
            HOST_BYTES.fetch_add(layout.size() as u64, Relaxed);
        }
        pointer
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HOST_BYTES.fetch_sub(layout.size() as u64, Relaxed);
        // SAFETY: the caller's conditions are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// The process's maps and descriptors include the test driver's own.
fn sample(gpu: &Gpu) -> [u64; FIGURES.len()] {
    let live = gpu.live();
    [
        HOST_BYTES.load(Relaxed) / KIB,
        fs::read_to_string("/proc/self/maps").unwrap().lines().count() as u64,
        fs::read_dir("/proc/self/fd").unwrap().count() as u64,
        gpu.get("reserved_addresses") / MIB,
        live.mappings,
        live.events,
        live.streams,
    ]
}

/// One thread's program. For each total that it is sent, it works until all threads together have done that many
/// operations, frees its blocks, and says that it rests.
fn work(mut program: Program, done: &AtomicU64, totals: Receiver<u64>, rests: Sender<()>) {
    for total in totals {
        while done.load(Relaxed) < total {
            program.step();
            done.fetch_add(1 + program.churn(BURST), Relaxed);
        }
        program.free_all();
        rests.send(()).unwrap();
    }
    program.finish();
}

#[test]
#[ignore = "it takes minutes"]
fn nothing_grows() {
    let total = env::var("VMHEAP_SOAK_OPERATIONS").map_or(100_000_000, |it| it.parse().unwrap());
    let gpu = Gpu::new();
    let (heap, done, start) = (heap_for(&gpu, SEED, 64 * MIB), AtomicU64::new(0), Instant::now());
    let mut samples = Vec::new();
    println!("\n{:>13}{:>9}{}", "operations", "seconds", FIGURES.map(|it| format!("{it:>13}")).concat());
    thread::scope(|scope| {
        let (gpu, heap, done) = (&gpu, &heap, &done);
        // Unlike a barrier, these channels leave nobody waiting for a thread that has failed.
        let mut workers = Vec::new();
        for seed in 0..THREADS {
            let ((go, totals), (rests, has_rested)) = (channel(), channel());
            scope.spawn(move || work(Program::among_others(gpu, heap, seed), done, totals, rests));
            workers.push((go, has_rested));
        }
        for round in 1..=ROUNDS {
            workers.iter().for_each(|(go, _)| go.send(total * round / ROUNDS).unwrap());
            workers.iter().for_each(|(_, has_rested)| has_rested.recv().expect("a thread has failed"));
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

    // Each figure also goes up and down by chance, for several rounds at a time. One that keeps growing does not come back.
    let (first_half, last_quarter) = (&samples[..samples.len() / 2], &samples[samples.len() * 3 / 4..]);
    for (nth, figure) in FIGURES.iter().enumerate() {
        let most = first_half.iter().map(|it| it[nth]).max().unwrap();
        let least = last_quarter.iter().map(|it| it[nth]).min().unwrap();
        assert!(
            least <= most + most / 10,
            "{figure}: at most {most} at first, and at least {least} in the end"
        );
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
