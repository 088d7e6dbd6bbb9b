//! The object that `replay --json` prints. Programs read it, so fields are only ever added.

use serde_json::{Map, Value, json};
use vmheap::Work;
use vmheap_trace::{TorchRecording, Trace};

use crate::findings::{Findings, Retry};

pub(crate) fn of(trace: &Trace, findings: &Findings) -> Value {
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
        "predictor": { "asked": outcome.batches.len(), "compact": outcome.compacted_batches().count() },
        "work": work(&outcome.work),
        "work_second_half": outcome.work_second_half.as_ref().map(work),
        "recording": trace.recording().map(recording),
        "recorded_oom": findings.retry.as_ref().map(retry),
        "warnings": trace.warnings().iter().map(ToString::to_string).collect::<Value>(),
        "exceeded": findings.exceeded.iter().map(|exceeded| exceeded.option).collect::<Value>(),
    });
    if let Some(ns_per_op) = findings.ns_per_op {
        object["ns_per_op"] = json!(ns_per_op);
    }
    if let Some(bytes) = findings.min_capacity {
        object["min_capacity_bytes"] = json!(bytes);
    }
    object
}

fn recording(recording: &TorchRecording) -> Value {
    let state = &recording.detail.final_state;
    json!({
        "device": recording.device,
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

fn retry(retry: &Retry) -> Value {
    let device = retry.on_recorded_device;
    json!({
        "line": retry.line,
        "bytes": retry.bytes,
        "fits": retry.fits,
        "device_bytes": device.map(|device| device.bytes),
        "fragmentation": device.and_then(|device| device.was_fragmentation()),
        "survives": device.map(|device| device.survives),
        "min_capacity_bytes": retry.min_capacity.flatten(),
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
