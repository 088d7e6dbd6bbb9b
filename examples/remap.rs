//! A fragmented heap, where growing fails and remapping succeeds. It needs no GPU.
//!
//!     cargo run --example remap

use vmheap::{Block, Config, Heap, Result};

const GIB: u64 = 1 << 30;

/// Fills an 8 GiB device and frees every other block: half is free, but no piece exceeds 1 GiB.
fn fragment(config: Config) -> Result<(Heap, Vec<Block>)> {
    let heap = Heap::host(config.with_capacity(8 * GIB))?;
    let mut kept: Vec<Block> = heap.alloc_batch(&[GIB; 8][..])?.into_iter().step_by(2).collect();
    for block in &mut kept {
        block.write(0, &block.address().to_le_bytes())?;
    }
    Ok((heap, kept))
}

fn main() -> Result<()> {
    let (heap, _kept) = fragment(Config::default().growth_only())?;
    let refusal = heap.alloc(4 * GIB).expect_err("no free piece is large enough");
    println!("With growth alone:\n{refusal}\n");

    let (heap, kept) = fragment(Config::default())?;
    let mut large = heap.alloc(4 * GIB)?;
    large.write(4 * GIB - 3, b"end")?;
    let work = heap.work();
    println!(
        "With remapping it fits: {} GiB remapped, {} bytes copied, {} GiB reserved.",
        work.remapped_bytes / GIB,
        work.copied_bytes,
        heap.memory_reserved() / GIB
    );

    for block in &kept {
        let mut bytes = [0; 8];
        block.read(0, &mut bytes)?;
        assert_eq!(u64::from_le_bytes(bytes), block.address());
    }
    println!("The {} live blocks have kept their addresses and contents.", kept.len());
    Ok(())
}

#[test]
fn runs() -> Result<()> {
    main()
}
