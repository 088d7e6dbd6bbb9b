//! What the replay asks of an allocator.

use crate::cuda::Raw;
use crate::error::Result;

/// Streams are indices into the list that it was made with.
pub trait Allocator {
    /// Dropping one frees it, however slowly.
    type Block;

    /// None if memory has run out. `bytes` is not 0.
    fn allocate(&mut self, bytes: u64, stream: usize) -> Result<Option<(Self::Block, Raw)>>;

    /// Frees a block of `stream`. Its `users` are other streams whose queued work may still touch it.
    fn free(&mut self, block: Self::Block, stream: usize, users: &[usize]) -> Result;

    /// Gives free memory back to the driver.
    fn trim(&mut self) -> Result;

    /// The most physical memory held so far. Asked at each new peak of live bytes, and at the end.
    fn peak_reserved(&mut self) -> Result<u64>;
}
