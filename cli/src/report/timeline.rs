//! Memory over time, thinned to as many points as a chart can show.

use serde_json::{Value, json};
use vmheap_trace::{Op, Replay, ReplayError, Trace};

use crate::answer::recorded_peak;
use crate::findings::Findings;

const MAX_POINTS: usize = 1200;

/// The highest value in each point's stretch of rows. It stops short where a replay did.
#[derive(Default)]
pub(super) struct Series {
    values: Vec<u64>,
    last: u64,
}

impl Series {
    /// The value holds until the next call, whose point is no earlier.
    pub(super) fn note(&mut self, point: usize, bytes: u64) {
        self.values.resize(self.values.len().max(point), self.last);
        match self.values.get_mut(point) {
            Some(highest) => *highest = bytes.max(*highest),
            None => self.values.push(bytes),
        }
        self.last = bytes;
    }
}

pub(super) struct Timeline<'a> {
    trace: &'a Trace,
    requested: Series,
    /// How many rows have run when requested bytes peak.
    pub(super) peak_at: usize,
}

impl<'a> Timeline<'a> {
    pub(super) fn new(trace: &'a Trace) -> Self {
        let mut timeline = Self { trace, requested: Series::default(), peak_at: 0 };
        let (mut sizes, mut live, mut peak) = (vec![0; trace.block_slots()], 0u128, 0);
        for (done, row) in (1..).zip(trace.rows()) {
            match row.op {
                Op::Alloc { block, bytes, .. } => {
                    sizes[block.index()] = bytes;
                    live += u128::from(bytes);
                }
                Op::Free { block, .. } => live -= u128::from(sizes[block.index()]),
                _ => {}
            }
            if live > peak {
                (peak, timeline.peak_at) = (live, done);
            }
            timeline.requested.note(timeline.point(done), live.try_into().unwrap_or(u64::MAX));
        }
        timeline.requested.note(0, 0);
        timeline
    }

    fn last_point(&self) -> usize {
        self.trace.rows().len().min(MAX_POINTS)
    }

    /// Point 0 is the start, and the last point the end.
    pub(super) fn point(&self, rows_done: usize) -> usize {
        (rows_done * self.last_point()).div_ceil(self.trace.rows().len().max(1))
    }

    /// The line of the last row run.
    pub(super) fn line(&self, rows_done: usize) -> u32 {
        rows_done.checked_sub(1).map_or(0, |last| self.trace.rows()[last].line)
    }

    fn point_of_line(&self, line: u32) -> usize {
        self.point(self.trace.rows().partition_point(|row| row.line < line))
    }

    fn recorded(&self) -> Option<Series> {
        let recording = recorded_peak(self.trace).and(self.trace.recording())?;
        let (mut series, mut bytes) = (Series::default(), recording.reserved_bytes_at_start);
        let mut changes = recording.detail.reserved.iter().peekable();
        for done in 0..=self.trace.rows().len() {
            // A change takes effect with the row that follows it.
            while let Some(change) = changes.next_if(|&&(row, _)| row < done) {
                bytes = change.1;
            }
            series.note(self.point(done), bytes);
        }
        Some(series)
    }

    pub(super) fn json(
        &self,
        vmheap: Series,
        growth_alone: &Replay,
        findings: &Findings,
    ) -> Result<Value, ReplayError> {
        let mut growth = Series::default();
        growth_alone.run_observed(self.trace, |at| {
            growth.note(self.point(at.rows_done), at.heap.memory_reserved())
        })?;
        let recorded = self.recorded();
        let series = [
            ("requested", "requested", Some(&self.requested)),
            ("growth", "reserved by growth alone", Some(&growth)),
            ("recorded", "reserved by PyTorch", recorded.as_ref()),
            ("vmheap", "reserved by vmheap", Some(&vmheap)),
        ];
        let series = series.into_iter().filter_map(|(kind, label, series)| {
            Some(json!({ "kind": kind, "label": label, "values": series?.values }))
        });
        let ooms = [
            findings.retry.as_ref().map(|retry| (retry.line, "the request that failed in the recording")),
            findings.outcome.oom.as_ref().map(|oom| (oom.line, "vmheap runs out of memory")),
        ];
        let ooms = ooms
            .into_iter()
            .flatten()
            .map(|(line, label)| json!({ "point": self.point_of_line(line), "label": label }));
        let (rows, last) = (self.trace.rows().len(), self.last_point());
        Ok(json!({
            "lines": (0..=last).map(|point| self.line(point * rows / last.max(1))).collect::<Value>(),
            "series": series.collect::<Value>(),
            "ooms": ooms.collect::<Value>(),
        }))
    }
}
