//! Keeps the newest rows in memory, and writes them out when asked.
//!
//! A job may run out of memory thousands of times and recover each time, and there is no telling which failure is its
//! last. So every failure is saved, and saving is made cheap instead: if the file already ends inside the ring, only the
//! rows since are appended. It is written anew only after as many rows again as the ring holds.

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::ops::Range;

use super::error::RecordError;
use super::file::TraceFile;
use super::past::Past;
use crate::Entry;

// The documentation says what an event costs.
const _: () = assert!(size_of::<Entry>() == 56);

pub(super) struct Ring {
    /// Oldest first. It grows as rows come, so a large limit costs nothing until it is used.
    rows: VecDeque<Entry>,
    limit: usize,
    past: Past,
    /// How many rows have gone into `past`.
    forgotten: u64,
    /// The rows that the file holds after its prelude, numbered from the start of the recording.
    saved: Option<Range<u64>>,
}

/// How a save changed the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Saved {
    Appended,
    Rewritten,
}

impl Ring {
    pub(super) fn new(limit: NonZeroUsize) -> Self {
        Self { rows: VecDeque::new(), limit: limit.get(), past: Past::default(), forgotten: 0, saved: None }
    }

    pub(super) fn push(&mut self, row: Entry) {
        let count = self.rows.len();
        if count == self.limit {
            if let Some(oldest) = self.rows.pop_front() {
                self.past.apply(oldest);
                self.forgotten += 1;
            }
        } else if count == self.rows.capacity() {
            // Doubling could overshoot the limit by nearly as much again.
            self.rows.reserve_exact(count.max(1).min(self.limit - count));
        }
        self.rows.push_back(row);
    }

    /// Brings the file up to date. After a failure the next save starts afresh.
    pub(super) fn save(&mut self, file: &mut TraceFile) -> Result<Saved, RecordError> {
        let end = self.forgotten + self.rows.len() as u64;
        if let Some(saved) = self.saved.take()
            && saved.end >= self.forgotten
            && end - saved.start <= (self.limit as u64).saturating_mul(2)
            && file.is_in_place()
        {
            file.append_all(self.rows.range((saved.end - self.forgotten) as usize..).copied())?;
            self.saved = Some(saved.start..end);
            return Ok(Saved::Appended);
        }
        let prelude = self.past.prelude();
        let note = format!(
            "{} older events were not kept. What they left behind takes the first {} rows.",
            self.forgotten,
            prelude.len()
        );
        file.replace(&note, prelude.into_iter().chain(self.rows.iter().copied()))?;
        self.saved = Some(self.forgotten..end);
        Ok(Saved::Rewritten)
    }
}
