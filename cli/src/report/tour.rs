//! Maps of the heap along the trace and around its compactions.
//!
//! A compaction is known only once it has happened, and a map's scale only at the end. So a first replay
//! surveys the run, and a second draws it.

use std::collections::{BTreeSet, HashMap};

use serde_json::{Value, json};
use vmheap::{ArenaSnapshot, Cause, Compaction, EventKind, Rule};
use vmheap_trace::{Progress, Replay, ReplayError, Trace};

use super::map::{self, Scale, Strip};
use super::timeline::{Series, Timeline};
use super::watch::{watch, watch_events};
use crate::words::{millis, size};

// These two keep the page under 5 MB: a frame takes at most 10 kB, and a compaction 4 kB.
const FRAMES: usize = 100;
const MAX_COMPACTIONS: usize = 800;

struct Sighting {
    /// The observation just after it.
    observation: usize,
    line: u32,
    pool: u64,
    compaction: Compaction,
}

type ArenaKey = (u64, bool);

fn key(arena: &ArenaSnapshot) -> ArenaKey {
    (arena.pool, arena.small)
}

#[derive(Default)]
pub(super) struct Survey {
    pub(super) reserved: Series,
    /// The observations to draw, and the one to show first.
    frames: BTreeSet<usize>,
    first_frame: usize,
    extents: HashMap<ArenaKey, u64>,
    /// The costliest, in order of time.
    sightings: Vec<Sighting>,
    compactions: usize,
    compaction_ms: f64,
    small_threshold: u64,
}

pub(super) struct Tour {
    pub(super) frames: Vec<Value>,
    pub(super) first_frame: usize,
    pub(super) compactions: Vec<Value>,
    pub(super) costliest_compaction: usize,
    pub(super) compaction_note: String,
}

impl Survey {
    pub(super) fn take(trace: &Trace, replay: &Replay, timeline: &Timeline) -> Result<Self, ReplayError> {
        let (mut survey, mut rows_before, mut last) = (Self::default(), 0, 0);
        let stretch = |rows_done: usize| rows_done * FRAMES / trace.rows().len().max(1);
        let outcome =
            watch_events(trace, replay, |observation, Progress { rows_done, heap, .. }, events| {
                survey.reserved.note(timeline.point(rows_done), heap.memory_reserved());
                for event in events {
                    if let (EventKind::Compaction(compaction), Some(row)) =
                        (event.kind, trace.rows().get(rows_before))
                    {
                        survey.note(Sighting {
                            observation,
                            line: row.line,
                            pool: event.pool,
                            compaction: *compaction,
                        });
                    }
                }
                let is_peak = rows_before < timeline.peak_at && timeline.peak_at <= rows_done;
                if observation == 0 || is_peak || stretch(rows_done) > stretch(rows_before) {
                    survey.frames.insert(observation);
                    for arena in heap.snapshot()?.arenas {
                        let extent = survey.extents.entry(key(&arena)).or_default();
                        *extent = Strip::of_arena(&arena).extent().max(*extent);
                    }
                }
                survey.first_frame = if is_peak { observation } else { survey.first_frame };
                (rows_before, last) = (rows_done, observation);
                Ok(())
            })?;
        survey.frames.insert(last);
        survey.first_frame = if outcome.oom.is_some() { last } else { survey.first_frame };
        survey.small_threshold = outcome.config.small_threshold;
        survey.keep_costliest();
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

    pub(super) fn tour(
        &self,
        trace: &Trace,
        replay: &Replay,
        timeline: &Timeline,
    ) -> Result<Tour, ReplayError> {
        let (mut frames, mut compactions, mut before) = (Vec::new(), Vec::new(), Vec::new());
        let mut sightings = self.sightings.iter().peekable();
        watch(trace, replay, |now, Progress { rows_done, heap, .. }| {
            let is_frame = self.frames.contains(&now);
            if !is_frame && sightings.peek().is_none_or(|next| next.observation > now + 1) {
                return Ok(());
            }
            let arenas = heap.snapshot()?.arenas;
            if is_frame {
                let map = map::of_heap(&arenas, |arena| self.extents.get(&key(arena)).copied().unwrap_or(0));
                let (point, line) = (timeline.point(rows_done), timeline.line(rows_done));
                frames.push(json!({ "point": point, "line": line, "map": map }));
            }
            while let Some(sighting) = sightings.next_if(|next| next.observation <= now) {
                compactions.push(self.draw(sighting, &before, &arenas));
            }
            before = arenas;
            Ok(())
        })?;
        let cost = |at: &usize| self.sightings[*at].compaction.work.modelled_ms;
        Ok(Tour {
            frames,
            first_frame: self.frames.range(..self.first_frame).count(),
            compactions,
            costliest_compaction: (0..self.sightings.len())
                .max_by(|a, b| cost(a).total_cmp(&cost(b)))
                .unwrap_or(0),
            compaction_note: self.compaction_note(),
        })
    }

    fn draw(&self, sighting: &Sighting, before: &[ArenaSnapshot], after: &[ArenaSnapshot]) -> Value {
        let compaction = &sighting.compaction;
        let wanted = (sighting.pool, compaction.requested_bytes < self.small_threshold);
        let strips = [before, after]
            .map(|arenas| arenas.iter().find(|arena| key(arena) == wanted).map(Strip::of_arena));
        let scale = Scale { extent: strips.iter().flatten().map(Strip::extent).max().unwrap_or(0), rows: 1 };
        let [before, after] =
            strips.each_ref().map(|strip| map::json(strip.as_ref().map(|it| (it, scale)).as_slice()));
        json!({
            "line": sighting.line,
            "cause": cause(compaction),
            "work": work(compaction),
            "cost": millis(compaction.work.modelled_ms),
            "before": before,
            "after": after,
        })
    }

    fn compaction_note(&self) -> String {
        let total = format!("{} in all, for {} of driver time", self.compactions, millis(self.compaction_ms));
        match self.compactions {
            0 => "None was needed.".to_owned(),
            1..=MAX_COMPACTIONS => {
                format!("{total}. Choose one from the list; the costliest is shown first.")
            }
            _ => format!("{total}. The list has the {MAX_COMPACTIONS} costliest."),
        }
    }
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
            format!("Predictor rule {}: {finding} a batch of {bytes}", rule.number())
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
