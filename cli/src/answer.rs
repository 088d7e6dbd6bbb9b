//! The findings in words, for the summary and the report alike.

use vmheap_trace::{Failure, Outcome, TorchRecording, Trace};

use crate::findings::{Findings, OnRecordedDevice, Retry};
use crate::words::{device, millis, place, size, utilisation};

/// A warm cache smaller than this share of PyTorch's peak does not tilt the comparison.
const NEGLIGIBLE_CACHE: f64 = 0.005;

pub(crate) struct Answer {
    /// One sentence.
    pub(crate) verdict: String,
    /// What else there is to say, a paragraph each.
    pub(crate) explanation: Vec<String>,
    /// A table, headings first.
    pub(crate) comparison: Vec<Vec<String>>,
    /// Why the comparison with PyTorch is unfair, if it is.
    pub(crate) caveat: Option<String>,
}

impl Answer {
    pub(crate) fn new(trace: &Trace, findings: &Findings, baseline: &Outcome) -> Self {
        let mut sentences = Vec::new();
        if let Some(retry) = &findings.retry {
            sentences.extend([on_failed_request(trace, retry, &findings.outcome), device_for_request(retry)]);
        }
        let on_replay = match &findings.outcome.oom {
            Some(failure) => on_failure(trace, failure),
            None => on_completion(trace, &findings.outcome, baseline),
        };
        let lead = if findings.retry.is_some() { "Leaving that request out, " } else { "" };
        sentences.push(format!("{lead}{on_replay}"));
        if let Some(recording) = trace.recording().filter(|recording| !recording.has_history) {
            sentences.insert(0, on_final_state(recording));
        }
        let subject = if findings.retry.is_some() { "the rest" } else { "the trace" };
        let is_news =
            |bytes: &Option<u64>| findings.retry.as_ref().is_none_or(|it| it.min_capacity != Some(*bytes));
        sentences.extend(findings.min_capacity.filter(is_news).map(|bytes| match bytes {
            Some(bytes) => {
                format!("The smallest device on which vmheap runs {subject} is {}.", device(bytes))
            }
            None => format!("No device that the settings allow is large enough for {subject}."),
        }));
        Self {
            verdict: sentences.remove(0),
            explanation: sentences,
            comparison: comparison(trace, &findings.outcome, baseline),
            caveat: trace.recording().and_then(|recording| caveat(trace, recording)),
        }
    }
}

fn on_failed_request(trace: &Trace, retry: &Retry, outcome: &Outcome) -> String {
    let (bytes, at) = (size(retry.bytes), place(trace, retry.line));
    let Some((device, oom)) = retry.on_recorded_device.zip(retry.recorded) else {
        let verb = if retry.fits { "serves" } else { "cannot serve" };
        return format!(
            "On a device of {}, vmheap {verb} the request for {bytes} that failed at {at}.",
            size(outcome.capacity_bytes)
        );
    };
    let (room, live) = (size(device.bytes), size(oom.requested_bytes));
    match device {
        OnRecordedDevice { was_capped: true, survives, .. } => format!(
            "PyTorch refused {bytes} at {at} although the GPU had room, so it was probably held to a memory \
             fraction; given all {room}, vmheap {} it.",
            if survives { "serves" } else { "still cannot serve" }
        ),
        OnRecordedDevice { shortfall: 0, survives: true, .. } => format!(
            "It was fragmentation, and vmheap would have survived: in the same {room}, it serves the request \
             for {bytes} that PyTorch refused at {at}."
        ),
        OnRecordedDevice { shortfall: 0, .. } => format!(
            "It was fragmentation, but with these settings vmheap would not have survived either: PyTorch \
             refused {bytes} at {at}, with {live} in use out of {room}."
        ),
        OnRecordedDevice { shortfall, .. } => format!(
            "It was not fragmentation: at {at} the job asked for {bytes} with {live} already in use, together \
             {} more than the GPU had, so no allocator could have served it.",
            size(shortfall)
        ),
    }
}

fn device_for_request(retry: &Retry) -> String {
    let need = match retry.min_capacity {
        Some(Some(bytes)) => format!("To serve that request, vmheap needs a device of {}", device(bytes)),
        Some(None) => "No device that the settings allow could serve that request".to_owned(),
        None => format!(
            "To serve that request, vmheap needs a device of at least {} (--min-capacity finds how much)",
            size(retry.trace.peak_requested_bytes())
        ),
    };
    match retry.on_recorded_device {
        Some(OnRecordedDevice { bytes, shortfall: 0, survives: false, .. }) => {
            format!(
                "{need}. `vmheap tune --capacity {bytes}` looks for flags with which it fits the recorded one."
            )
        }
        Some(recorded) => format!("{need}; the job had {}.", device(recorded.bytes)),
        None => format!("{need}."),
    }
}

fn on_failure(trace: &Trace, failure: &Failure) -> String {
    let (peak, capacity) = (trace.peak_requested_bytes(), failure.cause.capacity);
    let reason = if peak > capacity {
        format!(
            "so would any allocator, since the tensors alone peak at {}, which is {} more",
            size(peak),
            size(peak - capacity)
        )
    } else {
        format!(
            "the tensors peak at only {}, so `vmheap tune` may find flags with which they fit",
            size(peak)
        )
    };
    format!(
        "vmheap runs out of memory at {} on a device of {}; {reason}.",
        place(trace, failure.line),
        size(capacity)
    )
}

fn on_completion(trace: &Trace, outcome: &Outcome, baseline: &Outcome) -> String {
    let ours = outcome.peak_reserved_bytes;
    let beside = |who: &str, theirs: u64| match theirs.abs_diff(ours) {
        0 => format!("the same as {who}"),
        gap => format!(
            "{} {} than {who} ({})",
            size(gap),
            if ours < theirs { "less" } else { "more" },
            size(theirs)
        ),
    };
    let rival = match (recorded_peak(trace), &baseline.oom) {
        (Some(theirs), _) => beside("PyTorch reserved", theirs),
        (None, Some(failure)) => {
            format!("where growth alone runs out of memory ({})", place(trace, failure.line))
        }
        (None, None) => beside("growth alone", baseline.peak_reserved_bytes),
    };
    format!(
        "vmheap needs {}, {rival}, for tensors that peak at {}.",
        size(ours),
        size(outcome.peak_requested_bytes)
    )
}

fn on_final_state(recording: &TorchRecording) -> String {
    let state = &recording.detail.final_state;
    format!(
        "The snapshot has no history, only a final state: PyTorch held {} in {} segments, of which {} was \
         allocated, {} awaited a stream and {} was free, the largest piece being {}.",
        size(state.reserved_bytes()),
        state.segments.len(),
        size(state.allocated_bytes()),
        size(state.awaiting_bytes()),
        size(state.free_bytes()),
        size(state.largest_free_bytes()),
    )
}

/// A snapshot made from the profiler may lack the segments that would account for its own blocks.
pub(crate) fn recorded_peak(trace: &Trace) -> Option<u64> {
    trace.recording().map(|it| it.peak_reserved_bytes).filter(|&peak| peak >= trace.peak_requested_bytes())
}

fn caveat(trace: &Trace, recording: &TorchRecording) -> Option<String> {
    let cache = recording.warm_cache_bytes();
    let Some(peak) = recorded_peak(trace) else {
        return Some(
            "The snapshot's segments do not cover its blocks, so what PyTorch reserved is unknown."
                .to_owned(),
        );
    };
    if !recording.has_history {
        let text = "The comparison is unfair to PyTorch: its figure is the result of the whole job, while vmheap \
                    only allocates what was left at the end.";
        return Some(text.to_owned());
    }
    (cache as f64 > NEGLIGIBLE_CACHE * peak as f64).then(|| {
        format!(
            "The comparison is unfair to PyTorch: the history began with a warm cache, {} beyond the {} then \
             in use, left by earlier work that vmheap is not asked to repeat. Record from the job's start to \
             compare on equal terms.",
            size(cache),
            size(recording.requested_bytes_at_start)
        )
    })
}

fn comparison(trace: &Trace, outcome: &Outcome, baseline: &Outcome) -> Vec<Vec<String>> {
    let ours = |heading: &str, it: &Outcome| {
        vec![
            heading.to_owned(),
            it.oom
                .as_ref()
                .map_or("completes".to_owned(), |oom| format!("fails at {}", place(trace, oom.line))),
            size(it.peak_requested_bytes),
            size(it.peak_reserved_bytes),
            utilisation(it.peak_requested_bytes, it.peak_reserved_bytes),
            size(it.work.remapped_bytes),
            size(it.work.copied_bytes),
            format!("{} / {}", it.work.host_waits, it.work.stream_waits),
            millis(it.work.modelled_ms),
        ]
    };
    let corner = format!("capacity {}", size(outcome.capacity_bytes));
    let labels = [
        corner.as_str(),
        "result",
        "peak requested",
        "peak reserved",
        "utilisation",
        "remapped",
        "copied",
        "host / stream waits",
        "driver time (modelled)",
    ];
    let mut columns =
        vec![labels.map(String::from).to_vec(), ours("vmheap", outcome), ours("growth alone", baseline)];
    columns.extend(recorded_peak(trace).zip(trace.recording()).map(|(reserved, recording)| {
        let (heading, requested) =
            (format!("PyTorch, device {}", recording.device), trace.peak_requested_bytes());
        vec![
            heading,
            "as recorded".to_owned(),
            size(requested),
            size(reserved),
            utilisation(requested, reserved),
        ]
    }));
    let row = |index| columns.iter().map(|column| column.get(index).cloned().unwrap_or_default()).collect();
    (0..labels.len()).map(row).collect()
}
