//! Writes a live heap as a PyTorch memory snapshot. It needs no GPU.
//!
//!     cargo run -p vmheap-trace --example dump_snapshot -- heap.pickle
//!     python -m torch.cuda._memory_viz stats heap.pickle

use std::error::Error;
use std::fs::File;

use vmheap::{Config, Heap};
use vmheap_trace::{MemoryHistory, TorchSnapshot};

const MIB: u64 = 1 << 20;

fn main() -> Result<(), Box<dyn Error>> {
    let path = std::env::args_os().nth(1).ok_or("usage: dump_snapshot OUT.pickle")?;
    let heap = Heap::sim(Config::default().with_capacity(1024 * MIB))?;
    let history = MemoryHistory::start(&heap, 100_000)?;

    let _weights = heap.alloc_batch([100 * MIB, 1000])?;
    let activations = heap.alloc(60 * MIB)?;
    let _gradients = heap.alloc(40 * MIB)?;
    drop(activations);

    // Freed, but a side stream is still reading it.
    let (side, input) = (heap.new_stream()?, heap.alloc(8 * MIB)?);
    input.record_stream(&side)?;
    side.model_work();
    drop(input);

    if let Err(error) = heap.alloc(2048 * MIB) {
        println!("{error}");
    }
    TorchSnapshot::default().with_history(&history)?.write(File::create(path)?)?;
    Ok(())
}
