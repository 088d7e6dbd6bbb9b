//! What a replay found.

use std::fmt;

use vmheap::{Compaction, Config, OutOfMemory, Rule, Work};

/// The result of a replay. Running out of memory is one too.
#[derive(Clone)]
#[non_exhaustive]
pub struct Outcome {
    /// The most unrounded bytes live at once, in the rows that ran.
    pub peak_requested_bytes: u64,
    /// The most physical memory held.
    pub peak_reserved_bytes: u64,
    /// The physical memory held after the last row.
    pub final_reserved_bytes: u64,
    /// The most that the heap was allowed.
    pub capacity_bytes: u64,
    /// The request that failed, where the replay stopped.
    pub oom: Option<Failure>,
    /// Blocks whose stamps were checked: on real memory, every non-empty one.
    pub verified_blocks: u64,
    /// Each batch that the predictor judged.
    pub batches: Vec<BatchOutcome>,
    /// Each time that making room for a request called the driver or made the host wait, in order.
    pub stalls: Vec<Stall>,
    /// The heap's own driver work, up to the last row.
    pub work: Work,
    /// The part of it after step number `steps / 2`, if there are two steps and the trace completed.
    pub work_second_half: Option<Work>,
    /// Every setting in effect.
    pub config: Config,
}

impl Outcome {
    /// Peak requested over peak reserved, unless nothing was reserved.
    pub fn utilisation(&self) -> Option<f64> {
        (self.peak_reserved_bytes > 0)
            .then(|| self.peak_requested_bytes as f64 / self.peak_reserved_bytes as f64)
    }

    /// The batches that the predictor said needed compaction.
    pub fn compacted_batches(&self) -> impl Iterator<Item = &BatchOutcome> {
        self.batches.iter().filter(|batch| batch.compaction.is_some())
    }
}

/// The figures only: a long trace has millions of batches, and a failed test prints this.
impl fmt::Debug for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outcome")
            .field("oom_line", &self.oom.as_ref().map(|oom| oom.line))
            .field("capacity_bytes", &self.capacity_bytes)
            .field("peak_requested_bytes", &self.peak_requested_bytes)
            .field("peak_reserved_bytes", &self.peak_reserved_bytes)
            .field("batches", &self.batches.len())
            .field("host_waits", &self.work.host_waits)
            .field("modelled_ms", &self.work.modelled_ms)
            .finish_non_exhaustive()
    }
}

/// A request that ran out of memory.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Failure {
    /// Its line, or its batch's first.
    pub line: u32,
    /// The heap's explanation.
    pub cause: OutOfMemory,
}

/// What the predictor said of one batch.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BatchOutcome {
    /// The batch's first line.
    pub line: u32,
    /// The rule that decided.
    pub rule: Rule,
    /// What `compact_for` did, if the answer was yes.
    pub compaction: Option<Box<Compaction>>,
}

/// A call that mapped or copied memory, or made the host wait, to make room for a request.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Stall {
    /// The request's line, or its batch's first.
    pub line: u32,
    /// Whether the predictor saw it coming.
    pub forecast: Forecast,
    /// It remapped free chunks or copied blocks. Otherwise the heap only grew, or waited.
    pub is_compaction: bool,
    /// Its driver time at the configured prices. Not measured.
    pub modelled_ms: f64,
    /// The most that had been reserved before it, which [`Rule::LittleReserved`] compares with its threshold.
    pub peak_reserved_bytes: u64,
    /// What was allocated before it, which [`Rule::LittleAllocated`] compares with its threshold.
    pub allocated_bytes: u64,
}

/// What the predictor had said before a [`Stall`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Forecast {
    /// It said yes, so the stall came in `compact_for`, at a time that an operator could choose.
    Foreseen,
    /// The stall came in the allocation, although the predictor had been asked and had decided by this rule.
    Missed(Rule),
    /// The request was in no batch, so the predictor was not asked.
    NotAsked,
}
