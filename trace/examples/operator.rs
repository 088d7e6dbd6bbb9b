//! An operator and its regression test, as `docs/operators.md` shows them. It needs no GPU.
//!
//!     cargo run -p vmheap-trace --example operator

use vmheap::{Block, Config, Heap};

const MIB: u64 = 1 << 20;

/// An attention layer, reduced to its memory: three temporaries and one output.
fn attention(heap: &Heap, tokens: u64) -> vmheap::Result<Block> {
    let sizes = [tokens * 16 * 1024; 4];
    // The previous layer's kernels are still running, so this is a cheap time to make room.
    if heap.needs_compact(&sizes) {
        heap.compact_for(&sizes)?;
    }
    let [q, k, v, output] = heap.alloc_batch(sizes)?;
    // On a GPU, launch the kernels here, on `heap.default_stream()`.
    println!("reading {:#x}, {:#x} and {:#x}", q.address(), k.address(), v.address());
    // `q`, `k` and `v` are freed on return. That is safe even while the kernels run.
    Ok(output)
}

/// Four steps of a model with eight layers, on ever longer inputs.
fn run_model(heap: &Heap) -> vmheap::Result<()> {
    for tokens in [1000, 2500, 3000, 4096] {
        let mut outputs = Vec::new();
        for _layer in 0..8 {
            outputs.push(attention(heap, tokens)?);
        }
        heap.mark_step();
    }
    Ok(())
}

fn main() -> vmheap::Result<()> {
    // On a GPU: Heap::cuda(vmheap::Stream::cuda(0)?, Config::from_env()?)?
    let heap = Heap::host(Config::from_env()?)?;
    run_model(&heap)?;
    println!("peak reserved: {} MiB", heap.max_memory_reserved() / MIB);
    Ok(())
}

#[test]
fn the_model_fits_a_small_device() -> Result<(), Box<dyn std::error::Error>> {
    use vmheap_trace::{Recorder, Replay, Trace};

    // Record the model's requests once, on a simulated device with plenty of room.
    let heap = Heap::sim(Config::default())?;
    let recorder = Recorder::start(&heap, std::env::temp_dir())?;
    run_model(&heap)?;
    let path = recorder.finish()?;
    let trace = Trace::open(&path)?;
    std::fs::remove_file(path)?;

    // Replay them on the device that the model has to fit.
    let outcome = Replay::sim(Config::default().with_capacity(720 * MIB)).run(&trace)?;
    assert!(outcome.oom.is_none(), "{:?}", outcome.oom);
    assert!(outcome.work.modelled_ms < 100.0, "{outcome:?}");
    assert_eq!(outcome.work.host_waits, 0);
    Ok(())
}

#[test]
fn the_guide_shows_this_code_and_it_runs() -> vmheap::Result<()> {
    let listings = include_str!("../../docs/operators.md").split("```rust\n").skip(1).take(2);
    for listing in listings {
        let code = listing.split("```").next().unwrap();
        assert!(include_str!("operator.rs").contains(code), "{code}");
    }
    main()
}
