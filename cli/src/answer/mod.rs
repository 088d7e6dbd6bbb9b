//! The findings in words, for the summary and the report alike.
//!
//! Each sentence claims only what the recording shows. In particular, a recording ends at the request that
//! failed, so a replay can show that an allocator gets past it, and never that the job would have finished.

mod doubts;
mod table;
mod variable;
mod verdict;

use vmheap::{OutOfMemory, Remedy};
use vmheap_trace::RecordedAllocator;

use crate::blame::{self, Order};
use crate::comparison::Comparison;
use crate::job::{Cause, Job};
use crate::words::{count, device, size};

pub(crate) struct Answer {
    pub(crate) verdict: String,
    /// What could undo the verdict. They are never shown apart from it.
    pub(crate) doubts: Vec<String>,
    /// Whether PyTorch's expandable segments would do.
    pub(crate) variable: String,
    /// What to do next, a paragraph each.
    pub(crate) advice: Vec<String>,
    /// Headings first.
    pub(crate) table: Vec<Vec<String>>,
    /// What the table's words mean, a sentence each.
    pub(crate) key: Vec<String>,
}

impl Answer {
    pub(crate) fn new(job: &Job, comparison: &Comparison) -> Self {
        let advice = [smallest_device(job, comparison), tuning(job, comparison), worst_line(job)];
        Self {
            verdict: verdict::of(job, comparison),
            doubts: doubts::of(job, comparison),
            variable: variable::of(job, comparison),
            advice: advice.into_iter().flatten().collect(),
            table: table::of(job, comparison),
            key: table::key(job, comparison),
        }
    }
}

/// The heap's own account of a failure, without its figure for more capacity. That figure covers the one
/// request, and the smallest device covers the whole trace.
pub(crate) fn without_capacity(cause: &OutOfMemory) -> OutOfMemory {
    let mut cause = cause.clone();
    cause.remedies.retain(|remedy| !matches!(remedy, Remedy::MoreCapacity { .. }));
    cause
}

fn smallest_device(job: &Job, comparison: &Comparison) -> Option<String> {
    let Some(bytes) = comparison.smallest_device? else {
        return Some("No device that the settings allow is large enough for the trace.".to_owned());
    };
    let context = if job.recorded.recording().is_some() { ", besides the CUDA context" } else { "" };
    Some(match job.refusal {
        None => format!("The smallest device on which vmheap runs the trace is {}{context}.", device(bytes)),
        Some(_) => format!(
            "The smallest device on which vmheap runs the recording and that request is {}{context}. For the \
             whole job that is a lower bound: to learn its need, record a whole step on a device where it fits.",
            device(bytes)
        ),
    })
}

fn tuning(job: &Job, comparison: &Comparison) -> Option<String> {
    let (peak, capacity) = (job.demand.peak_requested_bytes(), comparison.capacity());
    let option =
        if job.recorded_capacity() == Some(capacity) { "recorded".to_owned() } else { capacity.to_string() };
    // No flag frees what graphs keep.
    let kept = comparison.vmheap.oom.as_ref()?.cause.private;
    (peak.saturating_add(kept) <= capacity).then(|| {
        format!(
            "The job needs only {} at once, so `vmheap tune FILE --capacity {option}` may find flags with which it fits.",
            size(peak)
        )
    })
}

/// The source line that had most to do with the failure.
fn worst_line(job: &Job) -> Option<String> {
    let recording = job.recorded.recording()?;
    let state = recording.detail.state_at_last_oom.as_ref()?;
    let order = match job.refusal.as_ref()?.cause {
        Cause::Fragmentation => Order::Pinned,
        Cause::TooLarge { .. } => Order::Size,
        _ => return None,
    };
    let has_fixed_segments = recording.allocator == RecordedAllocator::PyTorch;
    let groups = blame::groups(blame::holders(state, has_fixed_segments), order);
    let worst = groups.first().filter(|group| group.example.is_some())?;
    let (line, blocks, bytes) = (&worst.headline, count(worst.blocks, "block"), size(worst.bytes));
    match order {
        Order::Pinned if worst.pinned == 0 => None,
        Order::Pinned => Some(format!(
            "The line most to blame kept {} of free memory from being used, with {blocks} ({bytes}): {line}.",
            size(worst.pinned)
        )),
        Order::Size => Some(format!("The line that held the most memory had {bytes} in {blocks}: {line}.")),
    }
}
