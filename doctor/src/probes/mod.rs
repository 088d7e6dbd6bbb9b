//! Questions that the driver's documentation leaves open. A probe reports what it saw, and has no right answer.

mod capture;
mod lawful;
mod misuse;

use crate::bench::Bench;
use crate::error::Result;
use crate::report::{Finding, Outcome};

type Probe = (&'static str, fn(&Bench) -> Result<String>);

fn observe(bench: &Bench, name: &str, probe: impl FnOnce() -> Result<String>) -> Finding {
    bench.attempt(name, || probe().map(Outcome::Observed))
}

fn observe_all(bench: &Bench, probes: &[Probe]) -> Vec<Finding> {
    probes.iter().map(|(name, probe)| observe(bench, name, || probe(bench))).collect()
}

/// The probes that break no rule.
pub fn lawful(bench: &Bench) -> Vec<Finding> {
    observe_all(bench, lawful::PROBES)
}

/// The probes that break a rule to see what happens. They may lose the context, so the likeliest to do that
/// come last, and nothing else should follow them.
pub fn provoking(bench: &Bench) -> Vec<Finding> {
    let mut findings = capture::run(bench);
    findings.extend(observe_all(bench, misuse::PROBES));
    findings
}
