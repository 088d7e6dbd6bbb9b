//! Figures that are kept up to date as the books change, so that reading them takes constant time.

use std::ops::{AddAssign, SubAssign};

use super::span::BlockFlags;
use crate::units::{Bytes, Extent};

/// Figures of an arena, or their sum over several.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    /// Bytes in chunks.
    pub reserved: Bytes,
    /// Free bytes outside the whole chunks of their free span.
    pub stranded_bytes: Bytes,
    /// How many free spans there are.
    pub free_spans: u64,
    /// How many maximal runs of neighbouring home slots there are.
    pub mapped_runs: u64,
    /// Bytes in freed blocks that are not yet reusable.
    pub awaiting_bytes: Bytes,
    /// How many such blocks there are.
    pub awaiting_blocks: u64,
}

impl AddAssign for Totals {
    fn add_assign(&mut self, other: Self) {
        self.reserved += other.reserved;
        self.stranded_bytes += other.stranded_bytes;
        self.free_spans += other.free_spans;
        self.mapped_runs += other.mapped_runs;
        self.awaiting_bytes += other.awaiting_bytes;
        self.awaiting_blocks += other.awaiting_blocks;
    }
}

impl SubAssign for Totals {
    fn sub_assign(&mut self, other: Self) {
        self.reserved -= other.reserved;
        self.stranded_bytes -= other.stranded_bytes;
        self.free_spans -= other.free_spans;
        self.mapped_runs -= other.mapped_runs;
        self.awaiting_bytes -= other.awaiting_bytes;
        self.awaiting_blocks -= other.awaiting_blocks;
    }
}

/// A count of an arena's live blocks.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct LiveCount {
    pub(super) bytes: Bytes,
    pub(super) movable_blocks: u64,
}

impl LiveCount {
    #[inline(always)]
    pub(super) fn add(&mut self, size: Bytes, flags: BlockFlags) {
        self.bytes += size;
        if flags.contains(BlockFlags::MOVABLE) {
            self.movable_blocks += 1;
        }
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, size: Bytes, flags: BlockFlags) {
        self.bytes -= size;
        if flags.contains(BlockFlags::MOVABLE) {
            self.movable_blocks -= 1;
        }
    }
}

/// A count of an arena's free spans. It follows every span that enters or leaves a stream's bins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct FreeCount {
    pub(super) spans: u64,
    /// Bytes in the chunks that lie wholly inside one of them.
    pub(super) whole_chunk_bytes: Bytes,
}

impl FreeCount {
    pub(super) fn add(&mut self, span: Extent, chunk: Bytes) {
        self.spans += 1;
        self.whole_chunk_bytes += whole_chunks_touched(span, span, chunk);
    }

    pub(super) fn remove(&mut self, span: Extent, chunk: Bytes) {
        self.spans -= 1;
        self.whole_chunk_bytes -= whole_chunks_touched(span, span, chunk);
    }
}

/// The bytes in the chunks that lie wholly inside `span` and hold some of `part`. That is what the free spans lose when
/// `part` is taken from one, and what they gain when it is merged into one.
///
/// This is on the hot path, so only an unusual chunk size pays for division.
#[inline(always)]
pub(super) fn whole_chunks_touched(span: Extent, part: Extent, chunk: Bytes) -> Bytes {
    let mask = chunk - 1;
    // Rounding down keeps the order of two numbers, so the lesser or greater can be chosen first.
    let start = part.start.0.max(span.start.0 + mask);
    let end = span.end.0.min(part.end.0 + mask);
    if chunk & mask == 0 {
        (end & !mask).saturating_sub(start & !mask)
    } else {
        (end / chunk).saturating_sub(start / chunk) * chunk
    }
}
