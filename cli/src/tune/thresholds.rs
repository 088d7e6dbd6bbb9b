//! Suggests thresholds under which the predictor would have foreseen a trace's compactions.
//!
//! They matter only to a program that asks `needs_compact`, and they change when it stalls more than how much. So they are
//! no part of the search for memory and driver time, and are printed as comments that the user may take up.

use serde_json::{Value, json};
use vmheap::{Config, Rule};
use vmheap_trace::{Outcome, Replay, ReplayError, Trace};

use crate::stalls::{Score, is_hidden_by_threshold};
use crate::words::count;

const GIB: u64 = 1 << 30;
/// Thresholds are rounded down to this, which is an exact decimal number of GiB.
const STEP: u64 = GIB / 16;
/// Asking earlier changes where blocks go, and so may bring on a compaction below the new thresholds. This many replays
/// follow that down, and whatever is then still missed is reported.
const MOST_ROUNDS: usize = 4;

pub(super) struct Suggestion {
    /// With the flags that were chosen for memory and driver time.
    before: Score,
    /// With the thresholds too.
    after: Outcome,
    must_enable_predictor: bool,
}

impl Suggestion {
    /// `None` if no lower thresholds would foresee more compactions, or the trace would then not fit.
    pub(super) fn find(trace: &Trace, chosen: &Config, movable: bool) -> Result<Option<Self>, ReplayError> {
        let replay = |config: Config| Replay::sim(config).movable(movable).run(trace);
        let mut outcome = replay(chosen.clone())?;
        let before = Score::of(&outcome);
        if before.missed.compactions == 0 {
            return Ok(None);
        }
        if !chosen.enable_compact {
            let mut config = chosen.clone();
            config.enable_compact = true;
            outcome = replay(config)?;
        }
        for _ in 0..MOST_ROUNDS {
            let Some(config) = lowered(&outcome) else { break };
            outcome = replay(config)?;
        }
        let is_better =
            outcome.oom.is_none() && Score::of(&outcome).missed.compactions < before.missed.compactions;
        Ok(is_better.then_some(Self {
            before,
            after: outcome,
            must_enable_predictor: !chosen.enable_compact,
        }))
    }

    fn flags(&self) -> Vec<(&'static str, Value)> {
        let config = &self.after.config;
        let in_gib = |bytes: Option<u64>| json!(bytes.unwrap_or(0) as f64 / GIB as f64);
        let mut flags = vec![
            ("FLAGS_max_reserved_threshold_in_gb", in_gib(config.max_reserved_threshold)),
            ("FLAGS_cur_allocated_threshold_in_gb", in_gib(config.cur_allocated_threshold)),
        ];
        if self.must_enable_predictor {
            flags.push(("FLAGS_enable_compact_mem", json!(true)));
        }
        flags
    }

    /// The batches for which the predictor takes the heap's lock, which is what lower thresholds cost.
    fn batches_examined(&self) -> usize {
        let is_gate = |rule| matches!(rule, Rule::Off | Rule::LittleReserved | Rule::LittleAllocated);
        self.after.batches.iter().filter(|batch| !is_gate(batch.rule)).count()
    }

    pub(super) fn json(&self) -> Value {
        json!({
            "flags": Value::from_iter(self.flags()),
            "before": self.before.json(),
            "after": Score::of(&self.after).json(),
            "batches_examined": self.batches_examined(),
            "peak_reserved_bytes": self.after.peak_reserved_bytes,
            "work": crate::json::work(&self.after.work),
        })
    }

    pub(super) fn lines(&self) -> Vec<String> {
        let (before, after) = (&self.before, Score::of(&self.after));
        let mut lines = vec![
            String::new(),
            format!(
                "If your operators ask needs_compact: the predictor foresees {} and misses {}.",
                count(before.foreseen.compactions, "compaction"),
                before.missed.compactions,
            ),
            format!(
                "With the settings below it foresees {} and misses {}, and takes the heap's lock for {} of {} batches.",
                after.foreseen.compactions,
                after.missed.compactions,
                self.batches_examined(),
                self.after.batches.len(),
            ),
        ];
        lines.extend(self.flags().into_iter().map(|(flag, value)| format!("  export {flag}={value}")));
        lines
    }
}

/// The outcome's settings, with the highest thresholds that would have hidden none of its compactions. `None` if they hid
/// none.
fn lowered(outcome: &Outcome) -> Option<Config> {
    let hidden = || outcome.stalls.iter().filter(|stall| is_hidden_by_threshold(stall));
    let reserved = hidden().map(|stall| stall.peak_reserved_bytes).min()?;
    let allocated = hidden().map(|stall| stall.allocated_bytes).min()?;
    let lower =
        |threshold: Option<u64>, bytes: u64| Some(threshold.unwrap_or(bytes).min(bytes) / STEP * STEP);
    let mut config = outcome.config.clone();
    config.max_reserved_threshold = lower(config.max_reserved_threshold, reserved);
    config.cur_allocated_threshold = lower(config.cur_allocated_threshold, allocated);
    Some(config)
}
