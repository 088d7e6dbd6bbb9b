//! What stands in for the kernels on the host driver.
//!
//! Like a kernel, it goes by address, so that a block which has moved shows. Each region must be a live
//! block's on a host heap, and its size a multiple of 8.

use crate::cuda::Region;

/// Host memory is sparse, and writing one word in this many bytes keeps it so.
const STRIDE: usize = 64 << 10;

/// The words of a region that are used, each with its value.
fn words(region: Region, seed: u32) -> impl Iterator<Item = (*mut u64, u64)> {
    let offsets = (0..region.bytes).step_by(STRIDE);
    offsets.map(move |offset| ((region.address + offset) as *mut u64, offset << 32 | u64::from(seed)))
}

pub fn fill(region: Region, seed: u32) {
    // SAFETY: the words are aligned, and lie in a live block of a host heap.
    words(region, seed).for_each(|(word, value)| unsafe { word.write(value) });
}

/// Counts the words that differ from what `fill` wrote.
pub fn count_wrong(region: Region, seed: u32) -> usize {
    // SAFETY: the words are aligned, and lie in a live block of a host heap.
    words(region, seed).filter(|&(word, value)| unsafe { word.read() } != value).count()
}
