//! The object that `replay --json` prints. Programs read it, so fields are only ever added.

use serde_json::{Map, Value, json};
use vmheap::Work;
use vmheap_trace::{ExpandableOutcome, RecordedAllocator, ReplayError, TorchRecording};

use crate::findings::{Findings, Retry};
use crate::job::{Cause, Job, Refusal};
use crate::simulator::Simulator;
use crate::stalls::Score;

pub(crate) fn of(job: &Job, simulator: &Simulator, findings: &Findings) -> Result<Value, ReplayError> {
    let trace = job.recorded;
    let outcome = &findings.outcome;
    let settings = outcome.config.settings().into_iter().map(|it| (it.name.to_owned(), setting(it.value)));
    let capacity = ("capacity_bytes".to_owned(), json!(outcome.capacity_bytes));
    let mut object = json!({
        "peak_requested_bytes": outcome.peak_requested_bytes,
        "peak_reserved_bytes": outcome.peak_reserved_bytes,
        "final_reserved_bytes": outcome.final_reserved_bytes,
        "utilisation": outcome.utilisation(),
        "oom": outcome.oom.is_some(),
        "oom_line": outcome.oom.as_ref().map(|oom| oom.line),
        "oom_message": outcome.oom.as_ref().map(|oom| oom.cause.to_string()),
        "settings": Map::from_iter([capacity].into_iter().chain(settings)),
        "verified_blocks": outcome.verified_blocks,
        "predictor": Score::of(outcome).json(),
        "work": work(&outcome.work),
        "work_second_half": outcome.work_second_half.as_ref().map(work),
        "recording": trace.recording().map(recording),
        "recorded_oom": job.refusal.as_ref().zip(findings.retry.as_ref()).map(|(it, retry)| refusal(job, it, retry)),
        "expandable_segments": expandable(&simulator.expandable(outcome.capacity_bytes).run(trace)),
        "with_instant_work": null,
        "warnings": trace.warnings().iter().map(ToString::to_string).collect::<Value>(),
        "exceeded": findings.exceeded.iter().map(|exceeded| exceeded.option).collect::<Value>(),
    });
    if job.has_untimed_streams() {
        let instant = simulator.vmheap(outcome.capacity_bytes).instant_work(true).run(trace)?;
        object["with_instant_work"] = json!({
            "peak_reserved_bytes": instant.peak_reserved_bytes,
            "oom": instant.oom.is_some(),
            "work": work(&instant.work),
        });
    }
    if let Some(ns_per_op) = findings.ns_per_op {
        object["ns_per_op"] = json!(ns_per_op);
    }
    if let Some(bytes) = findings.min_capacity {
        object["min_capacity_bytes"] = json!(bytes);
    }
    Ok(object)
}

fn recording(recording: &TorchRecording) -> Value {
    let state = &recording.detail.final_state;
    json!({
        "device": recording.device,
        "allocator": match recording.allocator {
            RecordedAllocator::Vmheap => "vmheap",
            RecordedAllocator::ExpandableSegments => "expandable_segments",
            _ => "pytorch",
        },
        "events": recording.events,
        "has_history": recording.has_history,
        "peak_reserved_bytes": recording.peak_reserved_bytes,
        "warm_cache_bytes": recording.warm_cache_bytes(),
        "final_state": {
            "segments": state.segments.len(),
            "reserved_bytes": state.reserved_bytes(),
            "allocated_bytes": state.allocated_bytes(),
            "awaiting_bytes": state.awaiting_bytes(),
            "free_bytes": state.free_bytes(),
            "largest_free_bytes": state.largest_free_bytes(),
        },
    })
}

fn refusal(job: &Job, refusal: &Refusal, retry: &Retry) -> Value {
    let survives = match refusal.device {
        None => None,
        // The real limit may have been high enough.
        Some(_) if refusal.cause == Cause::Limit && !retry.fits_recorded_device() => None,
        // The job itself did not, and nothing says whether the flags have changed since.
        Some(_) if job.ran_under_vmheap() && retry.fits_recorded_device() => None,
        Some(_) => Some(retry.fits_recorded_device()),
    };
    json!({
        "line": refusal.line,
        "bytes": refusal.bytes,
        "fits": retry.on_capacity.oom.is_none(),
        "device_bytes": refusal.device.map(|device| device.total),
        "allowed_bytes": refusal.device.map(|device| device.allowed),
        "private_free_bytes": refusal.kept,
        "fragmentation": refusal.was_fragmentation(),
        "survives": survives,
        "min_capacity_bytes": retry.min_capacity,
        "expandable_segments": retry.expandable_on_recorded_device.as_ref().map(expandable),
    })
}

fn expandable(outcome: &ExpandableOutcome) -> Value {
    json!({
        "peak_reserved_bytes": outcome.peak_reserved_bytes,
        "oom": outcome.oom_line.is_some(),
        "oom_line": outcome.oom_line,
        "flushes": outcome.flushes,
        "host_waits": outcome.host_waits,
        "remapped_bytes": outcome.remapped_bytes,
        "modelled_ms": outcome.modelled_ms,
    })
}

pub(crate) fn setting(value: vmheap::Value) -> Value {
    match value {
        vmheap::Value::Unset => Value::Null,
        vmheap::Value::Bool(value) => json!(value),
        vmheap::Value::Number(value) if value.fract() == 0.0 && value < u64::MAX as f64 => {
            json!(value as u64)
        }
        vmheap::Value::Number(value) => json!(value),
        other => json!(other.to_string()),
    }
}

pub(crate) fn work(work: &Work) -> Value {
    json!({
        "created": work.created,
        "mapped": work.mapped,
        "unmapped": work.unmapped,
        "released": work.released,
        "remapped_bytes": work.remapped_bytes,
        "copied_bytes": work.copied_bytes,
        "host_waits": work.host_waits,
        "stream_waits": work.stream_waits,
        "events_recorded": work.events_recorded,
        "modelled_ms": work.modelled_ms,
    })
}
