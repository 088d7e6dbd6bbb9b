//! `vmheap replay`.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use bytesize::ByteSize;
use clap::{Args, ValueEnum};
use indicatif::{ProgressBar, ProgressStyle};
use vmheap::Config;
use vmheap_trace::{Outcome, Replay, Trace};

use crate::{Failure, json, summary};

/// How many rows pass between looks at the progress bar.
const ROWS_PER_TICK: usize = 1024;

#[derive(Args)]
pub(crate) struct Arguments {
    /// A trace file
    trace: PathBuf,
    /// What the heap runs on
    #[arg(long, value_enum, default_value_t = Backend::Host)]
    backend: Backend,
    /// The device's size, in B, KiB..TiB or kB..TB. On cuda it caps the GPU's own [default: 80GiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    capacity: Option<u64>,
    /// Make every block movable, so that compaction may copy it
    #[arg(long)]
    movable: bool,
    /// Also find the smallest device on which the trace completes
    #[arg(long)]
    min_capacity: bool,
    /// Also time each operation on the warm heap
    #[arg(long)]
    time: bool,
    /// Print one JSON object instead of a summary
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Backend {
    /// Real, sparse host memory, with contents verified
    Host,
    /// Counts only
    Sim,
    /// GPU 0, with contents verified
    Cuda,
}

/// All that a run found. The outer `Option`s say whether it was asked.
pub(crate) struct Findings {
    pub(crate) outcome: Outcome,
    pub(crate) min_capacity: Option<Option<u64>>,
    pub(crate) ns_per_op: Option<Option<f64>>,
}

/// A bare `80G` could mean either kind of gigabyte, so a unit is spelled out or absent.
fn parse_size(text: &str) -> Result<u64, String> {
    let is_spelled_out =
        text.trim().ends_with(|last: char| last.is_ascii_digit() || last.eq_ignore_ascii_case(&'b'));
    let size = text.trim().parse::<ByteSize>().ok().filter(|_| is_spelled_out);
    size.map(|size| size.0)
        .ok_or_else(|| "a size is a number with B, KiB..TiB or kB..TB, such as 79.5GiB".into())
}

pub(crate) fn run(arguments: &Arguments) -> Result<ExitCode, Failure> {
    let mut config = Config::from_env()?;
    config.capacity = arguments.capacity;
    let path = arguments.trace.display().to_string();
    let trace = Trace::open(&arguments.trace).map_err(|error| Failure::Trace { path, error })?;
    trace.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));

    let on_backend = match arguments.backend {
        Backend::Host => Replay::host,
        Backend::Sim => Replay::sim,
        Backend::Cuda => Replay::cuda,
    };
    let replay = on_backend(config.clone()).movable(arguments.movable);
    let findings = Findings {
        outcome: run_with_progress(&replay, &trace)?,
        min_capacity: arguments.min_capacity.then(|| replay.min_capacity(&trace)).transpose()?,
        ns_per_op: arguments.time.then(|| replay.time(&trace)).transpose()?,
    };

    let text = if arguments.json {
        format!("{:#}\n", json::of(&findings))
    } else {
        let baseline =
            Replay::sim(config.growth_only().with_capacity(findings.outcome.capacity_bytes)).run(&trace)?;
        summary::of(&findings, &baseline, arguments.backend)
    };
    std::io::stdout().write_all(text.as_bytes())?;
    Ok(ExitCode::from(u8::from(findings.outcome.oom.is_some())))
}

/// The bar draws only on a terminal.
fn run_with_progress(replay: &Replay, trace: &Trace) -> Result<Outcome, Failure> {
    let style = ProgressStyle::with_template("{wide_bar} {percent:>3}%  {msg:24}")
        .unwrap_or(ProgressStyle::default_bar());
    let bar = ProgressBar::new(trace.rows().len() as u64).with_style(style);
    let mut next_tick = 0;
    let outcome = replay.run_observed(trace, |progress| {
        if progress.rows_done >= next_tick {
            next_tick += ROWS_PER_TICK;
            bar.set_message(format!("{} reserved", ByteSize(progress.heap.memory_reserved())));
            bar.set_position(progress.rows_done as u64);
        }
    });
    bar.finish_and_clear();
    Ok(outcome?)
}
