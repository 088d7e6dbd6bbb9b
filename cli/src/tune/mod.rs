//! `vmheap tune`. All that it prints but the `export` lines is comment, so a shell can `eval` it.

mod search;
mod thresholds;

use std::process::ExitCode;
use std::thread;

use clap::Args;
use rayon::ThreadPoolBuilder;
use serde_json::{Map, Value, json};
use vmheap::{Config, Heap};
use vmheap_trace::{ReplayError, Trace};

use self::search::{KNOBS, Search, Trial, values_of};
use self::thresholds::Suggestion;
use crate::capacity::Capacity;
use crate::error::Error;
use crate::input::Input;
use crate::job::Job;
use crate::words::{self, millis, place, size};
use crate::{json, output};

/// Without a budget for driver time, memory within this factor of the least is as good as the least.
const NEAR_ENOUGH: f64 = 1.005;
/// Nor may less memory cost a job that already fits more than this factor in driver time.
const SLOWDOWN: f64 = 1.1;
/// More memory must cut driver time to this share to be worth showing.
const WORTHWHILE: f64 = 0.95;
/// Each thread holds a heap and a replay's tables.
const MAX_THREADS: usize = 8;

#[derive(Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    input: Input,
    /// The size of the device to tune for, such as 40GiB, or `recorded` for the one that the job had
    #[arg(long, value_name = "SIZE", value_parser = Capacity::parse)]
    capacity: Capacity,
    /// Choose the flags that need the least memory, among those whose driver calls take at most this long
    #[arg(long, value_name = "MS", value_parser = words::parse_millis)]
    max_driver_ms: Option<f64>,
    /// Let the heap copy any block to make room. It never does that to PyTorch's tensors
    #[arg(long)]
    movable: bool,
    /// Print one JSON object instead of shell lines
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(arguments: &Arguments) -> Result<ExitCode, Error> {
    let config = Config::from_env()?;
    let recorded = arguments.input.read()?;
    let job = Job::new(&recorded);
    let capacity = arguments.capacity.bytes(&job)?;
    let config = config.with_capacity(capacity);

    let mut notes = Vec::new();
    let without_request;
    let trace = if job.refusal.is_none() {
        &*job.demand
    } else if job.demand.peak_requested_bytes() <= capacity {
        notes.push(
            "The request that failed in the recording is included. The job may need more after it."
                .to_owned(),
        );
        &*job.demand
    } else {
        notes
            .push("The request that failed in the recording is left out: no flags could make it fit.".into());
        without_request = recorded.with_private_pools();
        without_request.as_ref().unwrap_or(&recorded)
    };
    if let Some(other) = job.failed_devices().first() {
        notes.push(format!(
            "Device {other} ran out of memory, and these flags are not for it: pass --device {other}."
        ));
    }
    let peak = trace.peak_requested_bytes();
    if peak > capacity {
        eprintln!(
            "vmheap: no flags can help: the tensors alone peak at {}, {} over the capacity",
            size(peak),
            size(peak - capacity)
        );
        if arguments.json {
            output::print(&format!(
                "{:#}",
                json!({ "current": null, "front": [], "chosen": null, "thresholds": null })
            ))?;
        }
        return Ok(ExitCode::FAILURE);
    }

    let threads = thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
    let pool = ThreadPoolBuilder::new().num_threads(threads).build()?;
    let search = pool.install(|| Search::run(trace, config, arguments.movable))?;
    let chosen = choose(&search, arguments.max_driver_ms);
    let suggestion = match chosen {
        Some(chosen) => Suggestion::find(trace, &chosen.config, arguments.movable)?,
        None => None,
    };
    output::print(&if arguments.json {
        let front: Vec<_> = search.front().into_iter().map(trial_json).collect();
        format!(
            "{:#}",
            json!({
                "current": trial_json(&search.trials[0]),
                "front": front,
                "chosen": chosen.map(trial_json),
                "thresholds": suggestion.as_ref().map(Suggestion::json),
            })
        )
    } else {
        let opening = verdict(trace, &search, chosen, capacity);
        let comments = [opening].into_iter().chain(notes).chain(trade(trace, &search, chosen));
        let comments = comments.chain(suggestion.iter().flat_map(Suggestion::lines));
        let mut lines: Vec<_> = comments.map(|line| format!("# {line}").trim_end().to_owned()).collect();
        if let Some(chosen) = chosen {
            lines.extend(exports(&search, chosen, capacity)?);
        }
        lines.join("\n")
    })?;
    Ok(ExitCode::from(u8::from(chosen.is_none())))
}

fn worthwhile(mut front: Vec<&Trial>) -> Vec<&Trial> {
    front.dedup_by(|later, kept| later.work.modelled_ms > WORTHWHILE * kept.work.modelled_ms);
    front
}

fn choose<'a>(search: &'a Search, max_driver_ms: Option<f64>) -> Option<&'a Trial> {
    let mut front = search.front();
    if let Some(budget) = max_driver_ms {
        return front.into_iter().find(|trial| trial.work.modelled_ms <= budget);
    }
    let current = Some(&search.trials[0]).filter(|trial| trial.oom_line.is_none());
    if let Some(current) = current {
        front.retain(|trial| trial.work.modelled_ms <= SLOWDOWN * current.work.modelled_ms);
    }
    let least = front.first()?.reserved as f64;
    let is_near_enough = |trial: &Trial| trial.reserved as f64 <= least * NEAR_ENOUGH;
    let best = worthwhile(front).into_iter().rfind(|trial| is_near_enough(trial))?;
    // A change of flags has to gain something that can be noticed.
    let is_as_good = |current: &&Trial| {
        is_near_enough(current) && best.work.modelled_ms > WORTHWHILE * current.work.modelled_ms
    };
    current.filter(is_as_good).or(Some(best))
}

fn verdict(trace: &Trace, search: &Search, chosen: Option<&Trial>, capacity: u64) -> String {
    let describe = |trial: &Trial| match trial.oom_line {
        Some(line) => format!("out of memory at {}", place(trace, line)),
        None => format!("{} for {} of driver time", size(trial.reserved), millis(trial.work.modelled_ms)),
    };
    let (current, tried, capacity) = (&search.trials[0], search.trials.len(), size(capacity));
    match (chosen, search.front().last()) {
        (Some(best), _) if best.config == current.config => {
            format!("Keep the current flags. On {capacity} they give {}.", describe(best))
        }
        (Some(best), _) => {
            format!("On {capacity}, the flags below give {} (now: {}).", describe(best), describe(current))
        }
        (None, Some(quickest)) => {
            format!("Nothing fits within --max-driver-ms; the quickest is {}.", describe(quickest))
        }
        (None, None) => format!(
            "None of {tried} settings fits {capacity}; `vmheap replay --min-capacity` finds a size that does."
        ),
    }
}

/// The front as a table, with a column for each flag that changes this trace's result.
fn trade(trace: &Trace, search: &Search, chosen: Option<&Trial>) -> Vec<String> {
    let (matter, idle): (Vec<_>, Vec<_>) = (0..KNOBS.len()).partition(|&knob| search.matters(knob));
    let (current, mut shown) = (&search.trials[0], worthwhile(search.front()));
    for marked in chosen.into_iter().chain(current.oom_line.is_none().then_some(current)) {
        if shown.iter().all(|trial| trial.config != marked.config) {
            shown.insert(shown.partition_point(|trial| trial.reserved <= marked.reserved), marked);
        }
    }
    if shown.is_empty() {
        return Vec::new();
    }
    let headings = ["", "reserved", "utilisation", "driver time", "waits"];
    let mut rows = vec![
        headings.into_iter().chain(matter.iter().map(|&at| KNOBS[at].heading)).map(String::from).collect(),
    ];
    rows.extend(shown.into_iter().map(|trial| {
        let mark = match chosen {
            Some(chosen) if chosen.config == trial.config => "chosen",
            _ if trial.config == current.config => "current",
            _ => "",
        };
        let (values, work) = (trial.values(), trial.work);
        let figures = [
            mark.to_owned(),
            size(trial.reserved),
            words::utilisation(trace.peak_requested_bytes(), trial.reserved),
            millis(work.modelled_ms),
            (work.host_waits + work.stream_waits).to_string(),
        ];
        figures.into_iter().chain(matter.iter().map(|&at| values[at].clone())).collect::<Vec<_>>()
    }));
    let mut lines = vec![String::new()];
    lines.extend(words::columns(&rows, |column| column == 0));
    lines.extend([
        String::new(),
        format!("{} settings were replayed; driver time is modelled.", search.trials.len()),
    ]);
    if let (Some(chosen), Some(leanest)) = (chosen, search.front().first())
        && chosen.reserved as f64 > leanest.reserved as f64 * NEAR_ENOUGH
    {
        let budget = leanest.work.modelled_ms.ceil();
        lines
            .push(format!("Less memory costs more driver time: --max-driver-ms {budget} chooses the least."));
    }
    if !idle.is_empty() {
        let flags: Vec<_> = idle.iter().map(|&at| KNOBS[at].flag).collect();
        lines.push(format!("These made no difference: {}.", flags.join(", ")));
    }
    lines
}

/// The flags that differ from their defaults. One that the environment has moved off its default is set to
/// nothing, which puts it back.
fn exports(search: &Search, chosen: &Trial, capacity: u64) -> Result<Vec<String>, ReplayError> {
    // The default chunk size depends on the capacity and on the limit.
    let mut plain = Config::default().with_capacity(capacity);
    plain.memory_limit = chosen.config.memory_limit;
    let defaults = values_of(&Heap::sim(plain).map_err(ReplayError::Setup)?.config());
    let (values, current) = (chosen.values(), search.trials[0].values());
    let mut lines = Vec::new();
    for (at, knob) in KNOBS.iter().enumerate() {
        if values[at] != defaults[at] {
            lines.push(format!("export {}={}", knob.flag, values[at]));
        } else if current[at] != defaults[at] {
            lines.push(format!("# Back to its default, {}:", defaults[at]));
            lines.push(format!("export {}=", knob.flag));
        }
    }
    Ok(lines)
}

fn trial_json(trial: &Trial) -> Value {
    let searched =
        trial.config.settings().into_iter().filter(|it| KNOBS.iter().any(|knob| knob.flag == it.name));
    json!({
        "flags": Map::from_iter(searched.map(|it| (it.name.to_owned(), json::setting(it.value)))),
        "oom": trial.oom_line.is_some(),
        "peak_reserved_bytes": trial.reserved,
        "work": json::work(&trial.work),
    })
}
