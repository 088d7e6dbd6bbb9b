//! A page table over physical memory that holds symbols instead of bytes.
//!
//! A byte's symbol is the physical place that it had before the plan. So a block has kept its contents if its addresses
//! now lead to the symbols that its old addresses led to then.

use std::ops::Range;

use super::fault::Fault;
use super::ranges::Ranges;
use super::table::Table;

/// The physical byte `p` holds what the byte `p - displacement` held before the plan. It wraps.
type Displacement = u64;

#[derive(Debug)]
pub(super) struct Memory {
    chunk: u64,
    /// From slots to chunks.
    pub(super) pages: Table<u64>,
    pages_before: Table<u64>,
    /// It covers every physical byte.
    contents: Ranges<Displacement>,
}

impl Memory {
    pub(super) fn new(chunk: u64, pages: Table<u64>) -> Self {
        let mut contents = Ranges::default();
        contents.set(0..u64::MAX, 0);
        Self { chunk, pages_before: pages.clone(), pages, contents }
    }

    /// The physical range from `address` to the end of its chunk, or `most` bytes of that.
    fn locate(&self, pages: &Table<u64>, address: u64, most: u64) -> Result<Range<u64>, Fault> {
        let (slot, within) = (address / self.chunk, address % self.chunk);
        let start = pages.get(slot).ok_or(Fault::TouchesUnmapped)? * self.chunk + within;
        Ok(start..start + most.min(self.chunk - within))
    }

    /// The physical ranges behind some addresses, each with its distance from their start.
    fn translate(&self, addresses: &Range<u64>) -> Result<Vec<(u64, Range<u64>)>, Fault> {
        let mut parts = Vec::new();
        let mut at = addresses.start;
        while at < addresses.end {
            let physical = self.locate(&self.pages, at, addresses.end - at)?;
            parts.push((at - addresses.start, physical.clone()));
            at += physical.end - physical.start;
        }
        Ok(parts)
    }

    /// Whether `addresses` hold what those from `old_start` held before the plan.
    pub(super) fn holds(&self, addresses: &Range<u64>, old_start: u64) -> Result<bool, Fault> {
        let (size, mut done) = (addresses.end - addresses.start, 0);
        while done < size {
            let old = self.locate(&self.pages_before, old_start + done, size - done)?;
            let new = self.locate(&self.pages, addresses.start + done, old.end - old.start)?;
            if !self.contents.has_only(new.clone(), &new.start.wrapping_sub(old.start)) {
                return Ok(false);
            }
            done += new.end - new.start;
        }
        Ok(true)
    }

    /// One driver copy, which is undefined if it overlaps itself in physical memory.
    pub(super) fn copy(&mut self, from: Range<u64>, to: u64) -> Result<(), Fault> {
        let sources = self.translate(&from)?;
        let mut read = Ranges::default();
        for (_, physical) in &sources {
            read.set(physical.clone(), ());
        }
        for (_, physical) in self.translate(&(to..to + (from.end - from.start)))? {
            if !read.overlapping(physical).is_empty() {
                return Err(Fault::CopyOverlapsItself);
            }
        }
        for (distance, source) in sources {
            for (range, displacement) in self.contents.overlapping(source.clone()) {
                let (start, end) = (range.start.max(source.start), range.end.min(source.end));
                let address = to + distance + (start - source.start);
                for (within, physical) in self.translate(&(address..address + (end - start)))? {
                    let moved_by = physical.start.wrapping_sub(start + within);
                    self.contents.set(physical, displacement.wrapping_add(moved_by));
                }
            }
        }
        Ok(())
    }
}
