//! What `replay` prints for people.

use crate::answer::{Answer, without_capacity};
use crate::backend::Backend;
use crate::comparison::Comparison;
use crate::findings::Findings;
use crate::job::Job;
use crate::stalls::Score;
use crate::words::{columns, place};

pub(crate) fn of(
    job: &Job,
    findings: &Findings,
    comparison: &Comparison,
    answer: &Answer,
    backend: Backend,
) -> String {
    let opening: Vec<_> = [&answer.verdict].into_iter().chain(&answer.doubts).map(String::as_str).collect();
    let mut paragraphs = vec![
        opening.join(" "),
        answer.variable.clone(),
        columns(&answer.table, |column| column == 0).join("\n"),
        answer.key.join("\n"),
        answer.advice.join("\n"),
    ];
    // Where no allocator could have served the request, the heap's account adds nothing to the verdict.
    if let Some(failure) = &comparison.vmheap.oom
        && job.demand.peak_requested_bytes() <= comparison.capacity()
    {
        paragraphs.push(format!(
            "At {}, {}",
            place(job.recorded, failure.line),
            without_capacity(&failure.cause)
        ));
    }
    paragraphs.push(checks(findings, backend).join("\n"));
    paragraphs.retain(|paragraph| !paragraph.is_empty());
    paragraphs.join("\n\n")
}

fn checks(findings: &Findings, backend: Backend) -> Vec<String> {
    let outcome = &findings.outcome;
    let mut checks = vec![match backend {
        Backend::Sim => "Simulated: no contents were verified.".to_owned(),
        Backend::Host => format!("Contents of {} blocks verified on host memory.", outcome.verified_blocks),
        Backend::Cuda => format!("Contents of {} blocks verified on the GPU.", outcome.verified_blocks),
    }];
    checks.extend(Score::of(outcome).lines());
    let timing = findings.ns_per_op.flatten();
    checks.extend(timing.map(|ns| format!("{ns:.0} ns of host CPU time per operation on the warm heap.")));
    checks
}
