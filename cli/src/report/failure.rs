//! The sections that explain an out-of-memory: the recorded one, and vmheap's own.

use std::collections::HashMap;

use serde_json::{Value, json};
use vmheap::{ArenaSnapshot, EventKind, OutOfMemory, Span, SpanState};
use vmheap_trace::unstable::MemoryState;
use vmheap_trace::{Op, Replay, ReplayError, Trace};

use super::map::{self, Scale, Strip};
use super::origin::{self, Holder};
use super::watch::watch_events;
use crate::findings::Retry;
use crate::words::{place, size};

const BY_SIZE: &str = "Grouped by where they were allocated, largest first.";

/// Two bars on one scale: what there was, and what was needed.
fn bars(live: u64, awaiting: u64, free: u64, unreserved: u64, request: u64) -> Value {
    let part = |kind: &str, label: &str, bytes: u64| json!({ "kind": kind, "label": label, "bytes": bytes });
    let had = [
        part("live", "in use", live),
        part("awaiting", "awaiting a stream", awaiting),
        part("free", "held by the allocator but free", free),
        part("unmapped", "not yet taken from the GPU", unreserved),
    ];
    let needed = [part("live", "in use", live), part("refused", "the request", request)];
    json!([{ "label": "What there was", "parts": had }, { "label": "What the job needed", "parts": needed }])
}

/// A segment goes back to the driver only when empty, so its blocks share the blame for what is free in it.
fn recorded_section(state: &MemoryState, by_stranded: bool) -> Value {
    let holders = state.segments.iter().flat_map(|segment| {
        let stranded = segment.free_bytes() / segment.blocks.len().max(1) as u64;
        segment.blocks.iter().map(move |block| Holder {
            stack: block.stack.clone(),
            fallback: "no source line in the snapshot".to_owned(),
            bytes: block.bytes,
            stranded,
        })
    });
    let strip = Strip::of_recording(state);
    let order = if by_stranded { "Grouped by where they were allocated, worst first." } else { BY_SIZE };
    json!({
        "map": map::json(&[(&strip, Scale { extent: strip.extent(), rows: 2 })]),
        "pins": origin::table(holders, by_stranded),
        "pins_note": format!(
            "PyTorch takes memory from the GPU in segments, and can give one back only when all of it is free. \
             So a block pins the free memory in its segment. {order}"
        ),
    })
}

pub(super) fn of_pytorch(trace: &Trace, retry: &Retry) -> Option<Value> {
    let (recording, oom) = (trace.recording()?, retry.recorded?);
    let state = recording.detail.state_at_last_oom.as_ref()?;
    let (free, left) = (state.free_bytes(), oom.device_free_bytes);
    let mut paragraphs = vec![format!(
        "The job asked for {} in one piece. PyTorch held {} of the GPU's memory, and {} of that was free, in \
         pieces of at most {}.{}",
        size(oom.bytes),
        size(state.reserved_bytes()),
        size(free),
        size(state.largest_free_bytes()),
        left.map_or(String::new(), |left| format!(" The GPU had another {} to give.", size(left))),
    )];
    let device = retry.on_recorded_device;
    let was_fragmentation = device.and_then(|device| device.was_fragmentation());
    paragraphs.extend(was_fragmentation.zip(device).map(|(was_fragmentation, device)| match was_fragmentation {
        true => "Together that was enough, but no single piece was: that is fragmentation. vmheap can join free \
                 pieces by mapping them to new addresses, which PyTorch did not do here."
            .to_owned(),
        false => format!(
            "Fragmentation is when enough memory is free but no single piece of it is large enough. Here, even \
             with every free byte joined into one piece, the request would have been {} too large. It takes a \
             smaller request, fewer live tensors or a larger GPU.",
            size(device.shortfall)
        ),
    }));
    if recording.ooms.len() > 1 {
        paragraphs.push(format!("This is the last of {} requests that failed.", recording.ooms.len()));
    }
    let mut section = recorded_section(state, was_fragmentation != Some(false));
    section["title"] = json!(format!("PyTorch ran out of memory at {}", place(trace, retry.line)));
    section["paragraphs"] = json!(paragraphs);
    section["request"] = json!(recording.detail.stack(oom.row).map(origin::of));
    section["bars"] =
        bars(state.allocated_bytes(), state.awaiting_bytes(), free, left.unwrap_or(0), oom.bytes);
    section["map_title"] = json!("PyTorch's memory at that moment");
    Some(section)
}

/// All that a snapshot with no history has to show.
pub(super) fn final_state(trace: &Trace) -> Option<Value> {
    let mut section =
        recorded_section(&trace.recording().filter(|it| !it.has_history)?.detail.final_state, true);
    section["title"] = json!("When the snapshot was taken");
    section["map_title"] = json!("PyTorch's memory");
    Some(section)
}

/// `None` if this replay does not run out of memory.
pub(super) fn of_vmheap(trace: &Trace, replay: &Replay) -> Result<Option<Value>, ReplayError> {
    let rows = trace.rows();
    let (mut row_of_block, mut rows_before, mut arenas) = (HashMap::new(), 0, Vec::new());
    let outcome = watch_events(trace, replay, |observation, progress, events| {
        // Empty blocks have no events. The others' come in the order of their rows.
        let allocs = (rows_before..progress.rows_done)
            .filter(|&at| matches!(rows[at].op, Op::Alloc { bytes: 1.., .. }));
        let blocks = events.filter_map(|event| match event.kind {
            EventKind::Allocate { block, .. } => Some(block),
            _ => None,
        });
        row_of_block.extend(blocks.zip(allocs));
        if observation > 0 && progress.rows_done == rows_before {
            arenas = progress.heap.snapshot()?.arenas;
        }
        rows_before = progress.rows_done;
        Ok(())
    })?;
    let Some(failure) = outcome.oom else { return Ok(None) };
    let cause = &failure.cause;

    let stack_of = |row: usize| trace.recording()?.detail.stack(row);
    let holders = arenas.iter().flat_map(stranded_by_span).filter_map(|(span, stranded)| {
        let SpanState::Live { block, .. } = span.state else { return None };
        let row = *row_of_block.get(&block)?;
        Some(Holder {
            stack: stack_of(row).cloned(),
            fallback: place(trace, rows[row].line),
            bytes: span.size,
            stranded,
        })
    });
    let unreserved = cause.capacity.saturating_sub(cause.reserved);
    let is_fragmented = cause.requested <= cause.free + unreserved;
    let order = if is_fragmented { "These are the worst." } else { BY_SIZE };
    Ok(Some(json!({
        "title": format!("vmheap runs out of memory at {}, on {}", place(trace, failure.line), size(cause.capacity)),
        "paragraphs": explain(cause, is_fragmented),
        "request": stack_of(rows_before).map(origin::of),
        "bars": bars(cause.live, cause.awaiting, cause.free, unreserved, cause.requested),
        "map_title": "vmheap's memory at that moment",
        "map": map::of_heap(&arenas, |_| 0),
        "pins": origin::table(holders, is_fragmented),
        "pins_note": format!("vmheap moves memory in whole chunks, so a block pins the free memory in its chunks. {order}"),
    })))
}

/// Each live span with its share of the free bytes in its chunks. Only a span's end chunks can be shared.
fn stranded_by_span(arena: &ArenaSnapshot) -> impl Iterator<Item = (&Span, u64)> {
    let chunk = arena.chunk_size;
    let ends = move |span: &Span| {
        let (start, end) = (span.address - arena.address, span.address - arena.address + span.size);
        let (first, last) = (start / chunk, (end - 1) / chunk);
        let overlap = move |index: u64| (index, end.min((index + 1) * chunk) - start.max(index * chunk));
        [first].into_iter().chain((last > first).then_some(last)).map(overlap)
    };
    let live = || arena.spans.iter().filter(|span| matches!(span.state, SpanState::Live { .. }));
    let (mut free, mut blocks) = (HashMap::<u64, u64>::new(), HashMap::<u64, u64>::new());
    for (index, bytes) in arena.spans.iter().filter(|span| span.state == SpanState::Free).flat_map(ends) {
        *free.entry(index).or_default() += bytes;
    }
    live().flat_map(ends).for_each(|(index, _)| *blocks.entry(index).or_default() += 1);
    live().map(move |span| {
        (span, ends(span).map(|(index, _)| free.get(&index).unwrap_or(&0) / blocks[&index]).sum())
    })
}

fn explain(cause: &OutOfMemory, is_fragmented: bool) -> [String; 2] {
    let reason = match is_fragmented {
        true => format!(
            "That would be enough, but it cannot all be joined: {} shares chunks with live blocks.",
            size(cause.stranded)
        ),
        false => "Even joined into one piece, that is not enough.".to_owned(),
    };
    let remedies: Vec<_> = cause.remedies.iter().map(ToString::to_string).collect();
    [
        format!(
            "The job asks for {}. The heap has {} free, in pieces of at most {}, and may take {} more. {reason}",
            size(cause.requested),
            size(cause.free),
            size(cause.largest_free),
            size(cause.capacity.saturating_sub(cause.reserved)),
        ),
        format!("What would help: {}.", remedies.join("; or ")),
    ]
}
