//! What `replay` prints for people.

use bytesize::ByteSize;
use vmheap_trace::Outcome;

use crate::replay::{Backend, Findings};

fn size(bytes: u64) -> String {
    format!("{:.2}", ByteSize(bytes))
}

pub(crate) fn of(findings: &Findings, baseline: &Outcome, backend: Backend) -> String {
    let outcome = &findings.outcome;
    let row = |label: &str, cell: &dyn Fn(&Outcome) -> String| {
        format!("{label:<24}{:>20}{:>20}", cell(outcome), cell(baseline))
    };
    let mut lines = vec![
        format!(
            "{:<24}{:>20}{:>20}",
            format!("capacity {}", size(outcome.capacity_bytes)),
            "vmheap",
            "growth alone"
        ),
        row("result", &|it| {
            it.oom.as_ref().map_or("completed".into(), |oom| format!("fails at line {}", oom.line))
        }),
        row("peak requested", &|it| size(it.peak_requested_bytes)),
        row("peak reserved", &|it| size(it.peak_reserved_bytes)),
        row("utilisation", &|it| {
            it.utilisation().map_or("-".into(), |share| format!("{:.1}%", share * 100.0))
        }),
        row("remapped", &|it| size(it.work.remapped_bytes)),
        row("copied", &|it| size(it.work.copied_bytes)),
        row("host / stream waits", &|it| format!("{} / {}", it.work.host_waits, it.work.stream_waits)),
        row("driver time (modelled)", &|it| format!("{:.0} ms", it.work.modelled_ms)),
        String::new(),
        match backend {
            Backend::Sim => "Simulated: no contents were verified.".into(),
            Backend::Host => {
                format!("Contents of {} blocks verified on host memory.", outcome.verified_blocks)
            }
            Backend::Cuda => format!("Contents of {} blocks verified on the GPU.", outcome.verified_blocks),
        },
        format!(
            "The predictor judged {} batches; {} needed compaction.",
            outcome.batches.len(),
            outcome.compacted_batches().count()
        ),
    ];
    lines.extend(
        findings.min_capacity.map(|bytes| format!("Smallest device: {}.", bytes.map_or("none".into(), size))),
    );
    lines.extend(
        findings
            .ns_per_op
            .flatten()
            .map(|ns| format!("{ns:.0} ns of host CPU time per operation on the warm heap.")),
    );
    lines.extend(outcome.oom.iter().map(|oom| format!("\nLine {}: {}", oom.line, oom.cause)));
    lines.join("\n") + "\n"
}
