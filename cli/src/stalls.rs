//! How many of a replay's stalls the predictor foresaw, in words and as JSON.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use vmheap::Rule;
use vmheap_trace::{Forecast, Outcome, Stall};

use crate::words::{count, millis};

/// Some stalls, added up.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tally {
    pub(crate) stalls: u64,
    /// Those that remapped or copied. The rest only grew the heap, or waited.
    pub(crate) compactions: u64,
    pub(crate) modelled_ms: f64,
}

impl Tally {
    fn add(&mut self, stall: &Stall) {
        self.stalls += 1;
        self.compactions += u64::from(stall.is_compaction);
        self.modelled_ms += stall.modelled_ms;
    }

    fn json(&self) -> Value {
        json!({ "stalls": self.stalls, "compactions": self.compactions, "modelled_ms": self.modelled_ms })
    }

    /// Such as `3 stalls (1 to remap or copy; 12 ms)`.
    fn words(&self) -> String {
        match self.stalls {
            0 => "no stall".to_owned(),
            stalls => {
                format!(
                    "{} ({} to remap or copy; {})",
                    count(stalls, "stall"),
                    self.compactions,
                    millis(self.modelled_ms)
                )
            }
        }
    }
}

/// Whether a lower threshold would have let the predictor look at the free spans before this compaction.
pub(crate) fn is_hidden_by_threshold(stall: &Stall) -> bool {
    stall.is_compaction
        && matches!(stall.forecast, Forecast::Missed(Rule::LittleReserved | Rule::LittleAllocated))
}

/// The predictor's record over one replay.
#[derive(Debug, Default)]
pub(crate) struct Score {
    batches: usize,
    yeses: usize,
    pub(crate) foreseen: Tally,
    pub(crate) missed: Tally,
    not_asked: Tally,
    /// The missed stalls, by the name of the rule that had decided.
    missed_by_rule: BTreeMap<&'static str, u64>,
    hidden_by_thresholds: u64,
}

impl Score {
    pub(crate) fn of(outcome: &Outcome) -> Self {
        let mut score = Self {
            batches: outcome.batches.len(),
            yeses: outcome.compacted_batches().count(),
            ..Self::default()
        };
        for stall in &outcome.stalls {
            match stall.forecast {
                Forecast::Foreseen => score.foreseen.add(stall),
                Forecast::Missed(rule) => {
                    score.missed.add(stall);
                    *score.missed_by_rule.entry(rule.name()).or_default() += 1;
                }
                _ => score.not_asked.add(stall),
            }
            score.hidden_by_thresholds += u64::from(is_hidden_by_threshold(stall));
        }
        score
    }

    pub(crate) fn json(&self) -> Value {
        json!({
            "asked": self.batches,
            "compact": self.yeses,
            "foreseen": self.foreseen.json(),
            "missed": self.missed.json(),
            "not_asked": self.not_asked.json(),
            "missed_by_rule": self.missed_by_rule,
        })
    }

    /// Nothing for a trace with no batches, in which the predictor is never asked.
    pub(crate) fn lines(&self) -> Vec<String> {
        if self.batches == 0 {
            return Vec::new();
        }
        let mut lines = vec![
            format!("The predictor judged {} batches; {} needed compaction.", self.batches, self.yeses),
            format!(
                "It foresaw {} and missed {}, in modelled time.",
                self.foreseen.words(),
                self.missed.words()
            ),
        ];
        if self.hidden_by_thresholds > 0 {
            lines.push(format!(
                "Its thresholds kept it from looking before {} of those that remapped or copied; `vmheap tune` \
                 suggests lower ones.",
                self.hidden_by_thresholds
            ));
        }
        if self.not_asked.stalls > 0 {
            lines.push(format!(
                "Requests in no batch, which it is not asked about, had {}.",
                self.not_asked.words()
            ));
        }
        lines
    }
}
