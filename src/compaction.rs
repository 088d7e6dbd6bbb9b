//! Predicting compaction, bounding it, and reporting on it.

use std::fmt;
use std::time::Duration;

use bytesize::ByteSize;
use vmheap_planner::{Cost, Evidence, Prices, Verdict};

use crate::stats::Work;

/// The predictor's rules, in the order that they are tried. They have the same names in C, Python and JSON, each in its
/// own case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rule {
    /// 0: compaction is off, a `no_compact` guard is held, a capture is open, or there is no request.
    Off,
    /// 1: peak reserved is under its threshold.
    LittleReserved,
    /// 2: allocated is under its threshold.
    LittleAllocated,
    /// 3: the largest free span exceeds the total requested.
    OneSpanSuffices,
    /// 4: the N largest free spans, for N requests, fall short of the total.
    LargestSpansFallShort,
    /// 5: the batch was simulated.
    Simulated,
    /// 6: nothing says that the batch will not fit.
    Undecided,
}

impl Rule {
    /// Its number, from 0 to 6.
    pub fn number(self) -> u8 {
        self as u8
    }

    /// Its name as the log and JSON spell it, such as `little_reserved`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Off => "off",
            Self::LittleReserved => "little_reserved",
            Self::LittleAllocated => "little_allocated",
            Self::OneSpanSuffices => "one_span_suffices",
            Self::LargestSpansFallShort => "largest_spans_fall_short",
            Self::Simulated => "simulated",
            Self::Undecided => "undecided",
        }
    }
}

/// What the predictor says of a batch, and why.
///
/// The small and the large arena each judge their own requests. The figures are those of the one
/// with the more alarming answer, and are 0 where rule 0, 1 or 2 decided.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Prediction {
    /// The answer.
    pub needs_compact: bool,
    /// The rule that gave it.
    pub rule: Rule,
    /// The non-empty requests.
    pub requests: usize,
    /// Their rounded total.
    pub requested_bytes: u64,
    /// The asking stream's largest free span.
    pub largest_free_bytes: u64,
    /// The sum of its `requests` largest, if rule 4 was reached.
    pub largest_spans_bytes: Option<u64>,
}

impl Prediction {
    pub(crate) const fn gated(rule: Rule) -> Self {
        Self {
            needs_compact: false,
            rule,
            requests: 0,
            requested_bytes: 0,
            largest_free_bytes: 0,
            largest_spans_bytes: None,
        }
    }

    #[inline]
    pub(crate) fn new(evidence: Evidence) -> Self {
        Self {
            needs_compact: evidence.verdict.is_yes(),
            rule: match evidence.verdict {
                Verdict::NoRequest => Rule::Off,
                Verdict::OneSpanSuffices => Rule::OneSpanSuffices,
                Verdict::LargestSpansFallShort => Rule::LargestSpansFallShort,
                Verdict::SimulationFits | Verdict::SimulationFails => Rule::Simulated,
                Verdict::Undecided => Rule::Undecided,
            },
            requests: evidence.requests,
            requested_bytes: evidence.requested,
            largest_free_bytes: evidence.largest,
            largest_spans_bytes: evidence.largest_sum,
        }
    }
}

/// The most that a compaction may do. The default has no bounds.
///
/// ```
/// # use std::time::Duration;
/// let between_requests = vmheap::Budget::default().copied_bytes(256 << 20).modelled_time(Duration::from_millis(2));
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Budget {
    copied_bytes: Option<u64>,
    modelled_time: Option<Duration>,
}

impl Budget {
    /// Bounds the bytes copied.
    pub fn copied_bytes(self, bytes: u64) -> Self {
        Self { copied_bytes: Some(bytes), ..self }
    }

    /// Bounds the driver's time, at the configured [`Prices`](crate::Prices).
    pub fn modelled_time(self, time: Duration) -> Self {
        Self { modelled_time: Some(time), ..self }
    }

    pub(crate) fn is_bounded(&self) -> bool {
        *self != Self::default()
    }

    pub(crate) fn covers(&self, cost: &Cost, prices: &Prices) -> bool {
        self.copied_bytes.is_none_or(|most| cost.copied_bytes <= most)
            && self.modelled_time.is_none_or(|most| prices.micros(cost) <= most.as_nanos() as f64 / 1000.0)
    }
}

/// What led to a compaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// An allocation found no free span.
    Allocation,
    /// `compact_for`, with the rule that decides on that batch.
    Batch(Rule),
    /// `compact`.
    Explicit,
}

/// What making room did, or from [`plan`](crate::Heap::plan), would do.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Compaction {
    /// What led to it.
    pub cause: Cause,
    /// The rounded total that room was wanted for. 0 for `compact`.
    pub requested_bytes: u64,
    /// That request now fits.
    pub fits: bool,
    /// Its cost. Here `remapped_bytes` leaves out all new chunks.
    pub work: Work,
    /// Bytes in the free chunks that changed address, with or without a new mapping.
    pub relocated_bytes: u64,
    /// Movable blocks that changed address.
    pub moved_blocks: u64,
    /// The asking stream's largest free span before.
    pub largest_free_before: u64,
    /// The same afterwards. After an allocation, that is without the new block.
    pub largest_free_after: u64,
    /// Reserved bytes before.
    pub reserved_before: u64,
    /// Reserved bytes afterwards.
    pub reserved_after: u64,
}

impl fmt::Display for Compaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let requested = ByteSize(self.requested_bytes);
        match self.cause {
            Cause::Allocation => write!(f, "for an allocation of {requested}")?,
            Cause::Batch(rule) => write!(f, "for a batch of {requested} (rule {})", rule.name())?,
            Cause::Explicit => write!(f, "on request")?,
        }
        write!(
            f,
            ": relocated {}, copied {}, reserved {} -> {}, largest free span {} -> {}, {:.2} ms modelled{}",
            ByteSize(self.relocated_bytes),
            ByteSize(self.work.copied_bytes),
            ByteSize(self.reserved_before),
            ByteSize(self.reserved_after),
            ByteSize(self.largest_free_before),
            ByteSize(self.largest_free_after),
            self.work.modelled_ms,
            if self.fits { "" } else { "; it does not fit" },
        )
    }
}
