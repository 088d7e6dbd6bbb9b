//! `vmheap replay`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use bytesize::ByteSize;
use clap::{Args, ValueHint};
use indicatif::{ProgressBar, ProgressStyle};
use tracing::subscriber::NoSubscriber;
use vmheap::Config;
use vmheap_trace::{Outcome, Replay, Trace};

use crate::answer::Answer;
use crate::backend::Backend;
use crate::error::Error;
use crate::findings::{Exceeded, Findings, Retry, Simulator};
use crate::input::Input;
use crate::words::{millis, parse_millis, parse_size, size};
use crate::{json, output, report, summary};

/// How many rows pass between looks at the progress bar.
const ROWS_PER_TICK: usize = 1024;

#[derive(Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    input: Input,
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
    /// Also write a page that shows the memory over time, each compaction, and any out-of-memory
    #[arg(long, value_name = "OUT.html", value_hint = ValueHint::FilePath)]
    report: Option<PathBuf>,
    /// Fail if peak reserved memory exceeds this
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_reserved: Option<u64>,
    /// Fail if modelled driver time exceeds this
    #[arg(long, value_name = "MS", value_parser = parse_millis)]
    max_driver_ms: Option<f64>,
    /// Print one JSON object instead of a summary
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(arguments: &Arguments) -> Result<ExitCode, Error> {
    let mut config = Config::from_env()?;
    config.capacity = arguments.capacity;
    if let Some(path) = &arguments.report {
        if path == Path::new("-") {
            return Err(Error::Usage(
                "--report needs a file, since the result goes to standard output".into(),
            ));
        }
        arguments.input.check_output(path)?;
    }
    let trace = arguments.input.read()?;

    let replay = arguments.backend.replay(config.clone()).movable(arguments.movable);
    let outcome = run_with_progress(&replay, &trace)?;
    let simulator = Simulator { config, movable: arguments.movable, is_patient: arguments.min_capacity };
    // Only the replay that was asked for logs its compactions.
    let findings = tracing::subscriber::with_default(NoSubscriber::new(), || {
        let findings = investigate(arguments, &trace, &replay, &simulator, outcome)?;
        present(arguments, &trace, &simulator, &findings).map(|()| findings)
    })?;

    findings.exceeded.iter().for_each(|exceeded| eprintln!("vmheap: {}", exceeded.message));
    Ok(ExitCode::from(match findings.outcome.oom {
        Some(_) => 1,
        None if findings.exceeded.is_empty() => 0,
        None => 4,
    }))
}

fn investigate(
    arguments: &Arguments,
    trace: &Trace,
    replay: &Replay,
    simulator: &Simulator,
    outcome: Outcome,
) -> Result<Findings, Error> {
    // Someone who brings a snapshot, or whose trace does not fit, wants to know what would.
    let is_for_people = !arguments.json || arguments.report.is_some();
    let has_history = trace.recording().is_some_and(|recording| recording.has_history);
    let wants_device = arguments.min_capacity || is_for_people && (has_history || outcome.oom.is_some());
    Ok(Findings {
        retry: Retry::of(trace, simulator, outcome.capacity_bytes)?,
        min_capacity: if wants_device { simulator.smallest_device(trace)? } else { None },
        ns_per_op: arguments.time.then(|| replay.time(trace)).transpose()?,
        exceeded: exceeded(arguments, &outcome),
        outcome,
    })
}

fn exceeded(arguments: &Arguments, outcome: &Outcome) -> Vec<Exceeded> {
    let (reserved, time) = (outcome.peak_reserved_bytes, outcome.work.modelled_ms);
    let memory = arguments.max_reserved.filter(|&most| reserved > most).map(|most| Exceeded {
        option: "max_reserved",
        message: format!(
            "peak reserved is {}, which is {} over --max-reserved",
            size(reserved),
            size(reserved - most)
        ),
    });
    let driver = arguments.max_driver_ms.filter(|&most| time > most).map(|most| Exceeded {
        option: "max_driver_ms",
        message: format!(
            "modelled driver time is {}, which is {} over --max-driver-ms",
            millis(time),
            millis(time - most)
        ),
    });
    memory.into_iter().chain(driver).collect()
}

fn present(
    arguments: &Arguments,
    trace: &Trace,
    simulator: &Simulator,
    findings: &Findings,
) -> Result<(), Error> {
    if arguments.json {
        output::print(&format!("{:#}", json::of(trace, findings)))?;
        if arguments.report.is_none() {
            return Ok(());
        }
    }
    let baseline = simulator.growth_alone(findings.outcome.capacity_bytes).run(trace)?;
    let answer = Answer::new(trace, findings, &baseline);
    if !arguments.json {
        output::print(&summary::of(trace, findings, &answer, arguments.backend))?;
    }
    if let Some(path) = &arguments.report {
        let page = report::page(&arguments.input.name(), trace, simulator, findings, &answer)?;
        output::write(path, |out| out.write_all(page.as_bytes()))?;
        eprintln!("The report is in {}", path.display());
    }
    Ok(())
}

/// The bar draws only on a terminal.
fn run_with_progress(replay: &Replay, trace: &Trace) -> Result<Outcome, Error> {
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
