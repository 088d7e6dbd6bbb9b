//! Asking `needs_compact` early, so that the heap makes room while the GPU is busy instead of while it waits.
//!
//! A server runs in steps. It launches a step's kernels, waits for the tokens that they produce, and then allocates the
//! cache of the next request. The GPU is idle from the end of one step's kernels to the launch of the next, so any time
//! that the allocation spends in the driver is lost. But the request's size is known a whole step earlier.
//!
//! It needs no GPU: the heap's decisions are real, and all times are modelled. The model takes the driver's time from
//! `FLAGS_vmm_prices`' defaults, and assumes that mapping memory does not wait for running kernels. `vmheap doctor`
//! measures both on a GPU.
//!
//!     cargo run --example predict

use vmheap::{Block, Config, Heap, Result};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
const STEPS: usize = 400;
/// How long one step's kernels run.
const STEP_MS: f64 = 25.0;
/// The caches may take this much beside the weights, which keeps the 80 GiB device nearly full.
const CACHE_BYTES: u64 = 14 * GIB;

#[derive(Clone, Copy, PartialEq)]
enum Ask {
    Never,
    JustBeforeAllocating,
    WhileKernelsRun,
}

/// The time that the GPU lost to the heap.
#[derive(Default)]
struct Idle {
    steps: usize,
    total_ms: f64,
    longest_ms: f64,
}

fn make_room(heap: &Heap, sizes: &[u64]) -> Result<()> {
    if heap.needs_compact(sizes) {
        heap.compact_for(sizes)?;
    }
    Ok(())
}

fn serve(ask: Ask) -> Result<Idle> {
    // On a GPU: `Heap::cuda(Stream::cuda(0)?, Config::from_env()?)`.
    let heap = Heap::sim(Config::default())?;
    let _weights = heap.alloc(62 * GIB)?;
    // The server has been up for a while, so the heap has grown already.
    drop(heap.alloc(CACHE_BYTES)?);

    let driver_ms = || heap.work().modelled_ms;
    let (mut random, mut idle) = (fastrand::Rng::with_seed(1), Idle::default());
    let mut caches: Vec<[Block; 2]> = Vec::new();
    for _ in 0..STEPS {
        // The next request's keys and values. Requests that have ended leave holes of other sizes.
        let sizes = [random.u64(64..=768) * MIB; 2];
        while caches.iter().flatten().map(Block::size).chain(sizes).sum::<u64>() > CACHE_BYTES {
            caches.swap_remove(random.usize(..caches.len()));
        }

        // The step's kernels are launched here, and the host is free until they end.
        let at_launch = driver_ms();
        if ask == Ask::WhileKernelsRun {
            make_room(&heap, &sizes)?;
        }
        let overrun_ms = (driver_ms() - at_launch - STEP_MS).max(0.0);

        // The host waits for the tokens here. From now until the next launch, the GPU has nothing to do.
        let at_end = driver_ms();
        if ask == Ask::JustBeforeAllocating {
            make_room(&heap, &sizes)?;
        }
        caches.push(heap.alloc_batch(sizes)?);
        let idle_ms = overrun_ms + driver_ms() - at_end;

        idle.steps += usize::from(idle_ms > 0.0);
        idle.total_ms += idle_ms;
        idle.longest_ms = idle.longest_ms.max(idle_ms);
    }
    Ok(idle)
}

fn main() -> Result<()> {
    let never = serve(Ask::Never)?;
    let late = serve(Ask::JustBeforeAllocating)?;
    let early = serve(Ask::WhileKernelsRun)?;

    println!("GPU time lost to the heap in {STEPS} steps of {STEP_MS} ms (modelled):\n");
    println!("{:28}{:>14}{:>10}{:>10}", "the server asks", "steps delayed", "in all", "longest");
    for (when, idle) in
        [("never", &never), ("just before allocating", &late), ("while the kernels run", &early)]
    {
        println!("{when:28}{:>14}{:>7.0} ms{:>7.1} ms", idle.steps, idle.total_ms, idle.longest_ms);
    }
    assert!(late.total_ms > never.total_ms / 2.0, "asking late only moves the stall by a line");
    assert!(early.total_ms < never.total_ms / 10.0, "asking early hides it behind the kernels");
    Ok(())
}

#[test]
fn runs() -> Result<()> {
    main()
}
