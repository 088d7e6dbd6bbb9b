//! Operator code: ask `needs_compact` before allocating a batch, so that making room is paid for
//! between kernels. It needs no GPU.
//!
//!     cargo run --example predict

use vmheap::{Block, Config, Heap, Result};

const GIB: u64 = 1 << 30;

/// Allocates an attention layer's outputs, and says whether it had to make room first.
fn attention(heap: &Heap) -> Result<([Block; 3], bool)> {
    let sizes = [3 * GIB; 3];
    // Until the heap is nearly full this is a few loads, with no lock.
    let is_fragmented = heap.needs_compact(&sizes);
    println!("  needs_compact: {is_fragmented}, by {:?}", heap.predict(&sizes).rule);
    if is_fragmented {
        println!("  compacted {}", heap.compact_for(&sizes)?);
        assert!(heap.try_alloc_batch(&sizes), "allocating now makes no driver call");
    }
    Ok((heap.alloc_batch(sizes)?, is_fragmented))
}

fn main() -> Result<()> {
    // An 80 GiB device in sparse host memory. On a GPU: `Heap::cuda(Stream::cuda(0)?, config)`.
    let heap = Heap::host(Config::default())?;

    println!("On an empty device:");
    let (_, compacted) = attention(&heap)?;
    assert!(!compacted);

    println!("On a full one, with 16 GiB free in pieces of 1 GiB:");
    let mut tensors = heap.alloc_batch([GIB; 80])?.map(Some);
    tensors.iter_mut().step_by(5).for_each(|tensor| *tensor = None);
    let ([q, k, v], compacted) = attention(&heap)?;
    assert!(compacted);

    println!("The same again, now that the memory has been gathered:");
    drop((q, k, v));
    let (_, compacted) = attention(&heap)?;
    assert!(!compacted);
    Ok(())
}

#[test]
fn runs() -> Result<()> {
    main()
}
