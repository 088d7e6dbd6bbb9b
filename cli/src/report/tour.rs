//! Maps of the heap along the trace and around its compactions.
//!
//! A compaction is known only once it has happened, and a map's scale only at the end. So a first replay
//! surveys the run, and a second draws it.

use std::collections::HashMap;

use serde_json::{Value, json};
use vmheap::{ArenaSnapshot, Cause, Compaction, EventKind, Rule, Work};
use vmheap_trace::{Progress, Replay, ReplayError};

use super::map::{self, Scale, Strip};
use super::timeline::{Axis, Series};
use super::watch::{watch, watch_events};
use crate::job::{Job, Refusal};
use crate::words::{count, millis, place, size};

// These two keep the page under 5 MB: a frame takes at most 10 kB, and a compaction 4 kB.
const FRAMES: usize = 100;
const MAX_COMPACTIONS: usize = 800;

struct Sighting {
    /// The observation just after it.
    observation: usize,
    rows_done: usize,
    line: u32,
    pool: u64,
    compaction: Compaction,
}

type ArenaKey = (u64, bool);

fn key(arena: &ArenaSnapshot) -> ArenaKey {
    (arena.pool, arena.small)
}

/// A moment is the number of rows that have run.
#[derive(Default)]
pub(super) struct Survey {
    /// Those that get a map, ascending.
    moments: Vec<usize>,
    /// When the most memory is in use.
    peak: usize,
    /// Just after the request that failed in the recording, if the replay serves it.
    rescue: Option<usize>,
    /// Where the replay ran out of memory, with the line of the request.
    failure: Option<(usize, u32)>,
    extents: HashMap<ArenaKey, u64>,
    /// The costliest, in order of time.
    sightings: Vec<Sighting>,
    compactions: usize,
    compaction_ms: f64,
    small_threshold: u64,
}

pub(super) struct Tour<'a> {
    pub(super) reserved: Series<'a>,
    /// One for each of the survey's moments.
    pub(super) frames: Vec<Value>,
    pub(super) compactions: Vec<Value>,
    /// The section on how vmheap serves the request that failed in the recording.
    pub(super) rescue: Option<Value>,
}

impl Survey {
    pub(super) fn take(job: &Job, replay: &Replay) -> Result<Self, ReplayError> {
        let rows = job.demand.rows();
        let (mut survey, mut rows_before, mut most_in_use) = (Self::default(), 0, 0);
        let stretch = |rows_done: usize| rows_done * FRAMES / rows.len().max(1);
        let outcome =
            watch_events(&job.demand, replay, |observation, Progress { rows_done, heap, .. }, events| {
                for event in events {
                    if let (EventKind::Compaction(compaction), Some(row)) =
                        (event.kind, rows.get(rows_before))
                    {
                        let (line, pool) = (row.line, event.pool);
                        survey.note(Sighting { observation, rows_done, line, pool, compaction: *compaction });
                    }
                }
                if heap.memory_allocated() > most_in_use {
                    (survey.peak, most_in_use) = (rows_done, heap.memory_allocated());
                }
                if observation == 0 || stretch(rows_done) > stretch(rows_before) {
                    survey.moments.push(rows_done);
                    for arena in heap.snapshot()?.arenas {
                        let extent = survey.extents.entry(key(&arena)).or_default();
                        *extent = Strip::of_arena(&arena).extent().max(*extent);
                    }
                }
                rows_before = rows_done;
                Ok(())
            })?;
        survey.failure = outcome.oom.map(|failure| (rows_before, failure.line));
        survey.rescue =
            job.refusal.as_ref().map(|refusal| refusal.row + 1).filter(|&after| after <= rows_before);
        survey.small_threshold = outcome.config.small_threshold;
        survey.keep_costliest();

        let costliest = survey.costliest_compaction().map(|at| survey.sightings[at].rows_done);
        survey
            .moments
            .extend([Some(rows_before), Some(survey.peak), survey.rescue, costliest].into_iter().flatten());
        survey.moments.sort_unstable();
        survey.moments.dedup();
        Ok(survey)
    }

    fn note(&mut self, sighting: Sighting) {
        self.compactions += 1;
        self.compaction_ms += sighting.compaction.work.modelled_ms;
        self.sightings.push(sighting);
        if self.sightings.len() >= 2 * MAX_COMPACTIONS {
            self.keep_costliest();
        }
    }

    fn keep_costliest(&mut self) {
        self.sightings
            .sort_by(|a, b| b.compaction.work.modelled_ms.total_cmp(&a.compaction.work.modelled_ms));
        self.sightings.truncate(MAX_COMPACTIONS);
        self.sightings.sort_by_key(|sighting| sighting.observation);
    }

    /// Its place among the tour's compactions.
    pub(super) fn costliest_compaction(&self) -> Option<usize> {
        let cost = |at: &usize| self.sightings[*at].compaction.work.modelled_ms;
        (0..self.sightings.len()).max_by(|a, b| cost(a).total_cmp(&cost(b)))
    }

    fn frame(&self, moment: usize) -> usize {
        self.moments.partition_point(|&earlier| earlier < moment)
    }

    pub(super) fn first_frame(&self) -> usize {
        self.frame(self.failure.map(|(moment, _)| moment).or(self.rescue).unwrap_or(self.peak))
    }

    /// The moments that the chart points out. One that the replay never reached has no frame to go to.
    pub(super) fn marks(&self, job: &Job, axis: Axis) -> Vec<Value> {
        let mark = |kind: &str, label: &str, moment: usize| {
            let frame = self.moments.binary_search(&moment).ok();
            json!({ "kind": kind, "label": label, "point": axis.point(moment), "frame": frame })
        };
        let mut marks = vec![mark("peak", "the peak", self.peak)];
        if let Some(at) = self.costliest_compaction() {
            marks.push(mark("compaction", "the costliest compaction", self.sightings[at].rows_done));
        }
        let failed_at = self.failure.map(|(_, line)| line);
        if let Some(refusal) = job.refusal.as_ref().filter(|refusal| Some(refusal.line) != failed_at) {
            marks.push(mark("oom", "the request that failed", refusal.row + 1));
        }
        marks.extend(self.failure.map(|(moment, _)| mark("oom", "vmheap's failure", moment)));
        marks
    }

    pub(super) fn tour<'a>(
        &'a self,
        job: &Job,
        replay: &Replay,
        axis: Axis<'a>,
    ) -> Result<Tour<'a>, ReplayError> {
        let reserved = Series::new(axis, &self.moments);
        let mut tour = Tour { reserved, frames: Vec::new(), compactions: Vec::new(), rescue: None };
        let (mut before, mut work_before) = (Vec::new(), None);
        let mut sightings = self.sightings.iter().peekable();
        watch(&job.demand, replay, |now, Progress { rows_done, heap, .. }| {
            tour.reserved.note(rows_done, heap.memory_reserved());
            let frame = self.moments.binary_search(&rows_done).ok();
            let is_next_wanted = self.rescue == Some(rows_done + 1)
                || sightings.peek().is_some_and(|next| next.observation <= now + 1);
            if frame.is_none() && !is_next_wanted {
                return Ok(());
            }
            let arenas = heap.snapshot()?.arenas;
            if let Some(frame) = frame {
                // A request that fails is observed again with no more rows done, and that is the heap to show.
                tour.frames.truncate(frame);
                let place = match self.failure {
                    Some((moment, line)) if moment == rows_done => place(job.recorded, line),
                    _ => axis.place(rows_done),
                };
                let map = map::of_heap(&arenas, |arena| self.extents.get(&key(arena)).copied().unwrap_or(0));
                tour.frames.push(json!({ "point": axis.point(rows_done), "place": place, "map": map }));
            }
            while let Some(sighting) = sightings.next_if(|next| next.observation <= now) {
                tour.compactions.push(self.draw(job, sighting, &before, &arenas));
            }
            if let (Some(refusal), Some(work_before)) = (&job.refusal, &work_before)
                && self.rescue == Some(rows_done)
                && tour.rescue.is_none()
            {
                tour.rescue = Some(rescue(refusal, &heap.work().since(work_before), &before, &arenas));
            }
            (before, work_before) = (arenas, Some(heap.work()));
            Ok(())
        })?;
        Ok(tour)
    }

    fn draw(
        &self,
        job: &Job,
        sighting: &Sighting,
        before: &[ArenaSnapshot],
        after: &[ArenaSnapshot],
    ) -> Value {
        let compaction = &sighting.compaction;
        let wanted = (sighting.pool, compaction.requested_bytes < self.small_threshold);
        // An arena that outgrew its addresses has several ranges. The one to show is the last that changed.
        let is_unchanged = |range: &ArenaSnapshot| before.iter().any(|old| old.spans == range.spans);
        let ranges = after.iter().filter(|range| key(range) == wanted);
        let address = ranges.max_by_key(|range| !is_unchanged(range)).map(|range| range.address);
        let strips = [before, after]
            .map(|ranges| ranges.iter().find(|range| Some(range.address) == address).map(Strip::of_arena));
        let scale = Scale { extent: strips.iter().flatten().map(Strip::extent).max().unwrap_or(0), rows: 1 };
        let [before, after] =
            strips.each_ref().map(|strip| map::json(strip.as_ref().map(|it| (it, scale)).as_slice()));
        json!({
            "place": place(job.recorded, sighting.line),
            "cause": cause(compaction),
            "work": work(compaction),
            "cost": millis(compaction.work.modelled_ms),
            "before": before,
            "after": after,
        })
    }

    pub(super) fn compaction_note(&self) -> String {
        let total = format!("{} in all, for {} of driver time", self.compactions, millis(self.compaction_ms));
        match self.compactions {
            0 if self.failure.is_some() => "None was made before memory ran out.".to_owned(),
            0 => "None was needed.".to_owned(),
            1..=MAX_COMPACTIONS => {
                format!("{total}. Choose one from the list to see it.")
            }
            _ => format!("{total}. The list has the {MAX_COMPACTIONS} costliest."),
        }
    }
}

fn rescue(refusal: &Refusal, work: &Work, before: &[ArenaSnapshot], after: &[ArenaSnapshot]) -> Value {
    let mut steps = Vec::new();
    if work.remapped_bytes > 0 {
        steps.push(format!(
            "remaps {} of free memory to addresses where it makes one piece",
            size(work.remapped_bytes)
        ));
    }
    if work.copied_bytes > 0 {
        steps.push(format!("copies {} of movable blocks", size(work.copied_bytes)));
    }
    if work.created > work.released {
        steps.push("takes more memory from the GPU".to_owned());
    }
    if work.host_waits + work.stream_waits > 0 {
        steps.push(format!("makes {} for queued work", count(work.host_waits + work.stream_waits, "wait")));
    }
    if steps.is_empty() {
        steps.push(
            "has a free piece that is large enough, having placed the earlier blocks differently".to_owned(),
        );
    }
    let account = format!(
        "To serve the {}, vmheap {}. That takes {} of modelled driver time.",
        size(refusal.bytes),
        steps.join(", and "),
        millis(work.modelled_ms)
    );
    let extent = |arena: &ArenaSnapshot| {
        let same = before.iter().chain(after).filter(|other| key(other) == key(arena));
        same.map(|other| Strip::of_arena(other).extent()).max().unwrap_or(0)
    };
    json!({
        "title": "The rescue: vmheap serves that request",
        "paragraphs": [account],
        "maps": [
            { "title": "vmheap's memory before", "map": map::of_heap(before, extent) },
            { "title": "After, with the request in place", "map": map::of_heap(after, extent) },
        ],
    })
}

fn cause(compaction: &Compaction) -> String {
    let bytes = size(compaction.requested_bytes);
    match compaction.cause {
        Cause::Batch(rule) => {
            let finding = match rule {
                Rule::LargestSpansFallShort => "the largest free pieces fall short of",
                Rule::Simulated => "a simulation cannot place",
                _ => "room is wanted for",
            };
            format!("Predictor rule {}: {finding} a batch of {bytes}", rule.name())
        }
        Cause::Allocation => {
            format!("Grow-or-remap rule: no free piece holds {bytes}")
        }
        _ => "The program asked for it".to_owned(),
    }
}

fn work(compaction: &Compaction) -> String {
    let amounts = [
        ("remapped", compaction.relocated_bytes),
        ("copied", compaction.work.copied_bytes),
        ("grew by", compaction.reserved_after.saturating_sub(compaction.reserved_before)),
    ];
    let mut parts: Vec<_> = amounts
        .iter()
        .filter(|it| it.1 > 0)
        .map(|(verb, bytes)| format!("{verb} {}", size(*bytes)))
        .collect();
    let waits = compaction.work.host_waits + compaction.work.stream_waits;
    parts.extend((waits > 0).then(|| format!("waits: {waits}")));
    parts.extend((!compaction.fits).then(|| "it still does not fit".to_owned()));
    if parts.is_empty() { "moved nothing".to_owned() } else { parts.join(", ") }
}
