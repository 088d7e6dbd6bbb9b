//! `replay --report`: one page that needs nothing else. This side gathers the data, from simulated
//! replays of its own, and `page.js` draws it.

mod failure;
mod map;
mod origin;
mod timeline;
mod tour;
mod watch;

use serde_json::json;
use vmheap_trace::{ReplayError, Trace};

use self::timeline::Timeline;
use self::tour::Survey;
use crate::answer::Answer;
use crate::findings::{Findings, Simulator};
use crate::words;

/// A snapshot can name thousands of devices.
const MAX_WARNINGS: usize = 20;

pub(crate) fn page(
    name: &str,
    trace: &Trace,
    simulator: &Simulator,
    findings: &Findings,
    answer: &Answer,
) -> Result<String, ReplayError> {
    let capacity = findings.outcome.capacity_bytes;
    let (replay, timeline) = (simulator.vmheap(capacity), Timeline::new(trace));
    let survey = Survey::take(trace, &replay, &timeline)?;
    let tour = survey.tour(trace, &replay, &timeline)?;

    let mut failures = Vec::new();
    if let Some(retry) = &findings.retry {
        failures.extend(failure::of_pytorch(trace, retry));
        if let Some(device) = retry.on_recorded_device.filter(|it| it.shortfall == 0 && !it.survives) {
            match failure::of_vmheap(&retry.trace, &simulator.vmheap(device.bytes)) {
                Err(ReplayError::Setup(vmheap::Error::Config(_))) => {}
                result => failures.extend(result?),
            }
        }
    }
    if findings.outcome.oom.is_some() {
        failures.extend(failure::of_vmheap(trace, &replay)?);
    }
    failures.extend(failure::final_state(trace));

    let warnings =
        trace.warnings().iter().take(MAX_WARNINGS).map(|it| format!("Warning: {}.", words::advice(it)));
    let data = json!({
        "name": name,
        "unit": words::unit(trace),
        "verdict": answer.verdict,
        "explanation": answer.explanation,
        "comparison": answer.comparison,
        "notes": answer.caveat.iter().cloned().chain(warnings).collect::<Vec<_>>(),
        "failures": failures,
        "timeline": timeline.json(survey.reserved, &simulator.growth_alone(capacity), findings)?,
        "frames": tour.frames,
        "first_frame": tour.first_frame,
        "compactions": tour.compactions,
        "costliest_compaction": tour.costliest_compaction,
        "compaction_note": tour.compaction_note,
    });
    // With no `<` in it, nothing can end the element that holds the data. It goes in last, so that
    // nothing in it is taken for a placeholder.
    let data = data.to_string().replace('<', "\\u003c");
    Ok(include_str!("page.html")
        .replacen("/*STYLE*/", include_str!("page.css"), 1)
        .replacen("/*SCRIPT*/", include_str!("page.js"), 1)
        .replacen("/*DATA*/", &data, 1))
}
