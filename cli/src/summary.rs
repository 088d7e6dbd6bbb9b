//! What `replay` prints for people.

use vmheap_trace::Trace;

use crate::answer::Answer;
use crate::backend::Backend;
use crate::findings::Findings;
use crate::words::{columns, place};

pub(crate) fn of(trace: &Trace, findings: &Findings, answer: &Answer, backend: Backend) -> String {
    let outcome = &findings.outcome;
    let mut checks = vec![match backend {
        Backend::Sim => "Simulated: no contents were verified.".to_owned(),
        Backend::Host => format!("Contents of {} blocks verified on host memory.", outcome.verified_blocks),
        Backend::Cuda => format!("Contents of {} blocks verified on the GPU.", outcome.verified_blocks),
    }];
    if !outcome.batches.is_empty() {
        let (judged, compacted) = (outcome.batches.len(), outcome.compacted_batches().count());
        checks.push(format!("The predictor judged {judged} batches; {compacted} needed compaction."));
    }
    let timing = findings.ns_per_op.flatten();
    checks.extend(timing.map(|ns| format!("{ns:.0} ns of host CPU time per operation on the warm heap.")));

    let paragraphs = [
        Some(answer.verdict.clone()),
        Some(columns(&answer.comparison, |column| column == 0).join("\n")),
        (!answer.explanation.is_empty()).then(|| answer.explanation.join("\n")),
        answer.caveat.clone(),
        outcome.oom.as_ref().map(|oom| format!("At {}, {}", place(trace, oom.line), oom.cause)),
        Some(checks.join("\n")),
    ];
    paragraphs.into_iter().flatten().collect::<Vec<_>>().join("\n\n")
}
