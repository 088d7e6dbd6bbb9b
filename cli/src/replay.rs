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
use crate::capacity::{Capacity, unknown_device};
use crate::comparison::Comparison;
use crate::error::Error;
use crate::findings::{Exceeded, Findings, Retry, least_that_fits};
use crate::input::Input;
use crate::job::Job;
use crate::simulator::Simulator;
use crate::words::{millis, parse_millis, parse_size, place, size};
use crate::{json, output, report, summary};

/// How many rows pass between looks at the progress bar.
const ROWS_PER_TICK: usize = 1024;

#[derive(Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    input: Input,
    /// The memory to replay on
    #[arg(long, value_enum, default_value_t = Backend::Host)]
    backend: Backend,
    /// The size of the device to replay on, such as 40GiB, or `recorded` for the one that the job had. With
    /// --backend cuda it limits the real GPU [default: 80GiB, but a recorded failure is explained on the
    /// job's own device]
    #[arg(long, value_name = "SIZE", value_parser = Capacity::parse)]
    capacity: Option<Capacity>,
    /// Let the heap copy any block to make room. It never does that to PyTorch's tensors
    #[arg(long)]
    movable: bool,
    /// Also find the smallest device on which the job completes
    #[arg(long)]
    min_capacity: bool,
    /// Also measure the CPU time of an allocator call, once the heap has warmed up
    #[arg(long)]
    time: bool,
    /// Also write a web page that shows memory over time, how room was made, and any failure
    #[arg(long, value_name = "OUT.html", value_hint = ValueHint::FilePath)]
    report: Option<PathBuf>,
    /// Fail if the heap ever holds more memory than this
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_reserved: Option<u64>,
    /// Fail if driver calls would take longer than this in all, at the costs in FLAGS_vmm_prices
    #[arg(long, value_name = "MS", value_parser = parse_millis)]
    max_driver_ms: Option<f64>,
    /// Fail unless vmheap gets past the request that failed in the recording
    #[arg(long)]
    require_rescue: bool,
    /// Print one JSON object instead of a summary
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(arguments: &Arguments) -> Result<ExitCode, Error> {
    let mut config = Config::from_env()?;
    if let Some(path) = &arguments.report {
        if path == Path::new("-") {
            return Err(Error::Usage(
                "--report needs a file, since the result goes to standard output".into(),
            ));
        }
        arguments.input.check_output(path)?;
    }
    let trace = arguments.input.read()?;
    let job = Job::new(&trace);
    config.capacity = arguments.capacity.map(|capacity| capacity.bytes(&job)).transpose()?;
    // A pass on the default device would say nothing about the job's.
    if arguments.require_rescue
        && job.refusal.is_some()
        && config.capacity.or(job.recorded_capacity()).is_none()
    {
        return Err(unknown_device(&job, "--require-rescue"));
    }

    let replay = arguments.backend.replay(config.clone()).movable(arguments.movable);
    let outcome = run_with_progress(&replay, &trace)?;
    let simulator = Simulator { config, movable: arguments.movable };
    // Only the replay that was asked for logs its compactions.
    let findings = tracing::subscriber::with_default(NoSubscriber::new(), || {
        let mut findings = investigate(arguments, &job, &replay, &simulator, outcome)?;
        present(arguments, &job, &simulator, &mut findings).map(|()| findings)
    })?;

    findings.exceeded.iter().for_each(|exceeded| eprintln!("vmheap: {}", exceeded.message));
    if findings.outcome.oom.is_some() && arguments.capacity.is_none() && job.failed_on().is_some() {
        eprintln!(
            "vmheap: the exit status is for the default device of {}, which the trace does not fit; \
             --capacity recorded uses the job's own",
            size(findings.outcome.capacity_bytes)
        );
    }
    Ok(ExitCode::from(match findings.outcome.oom {
        Some(_) => 1,
        None if findings.exceeded.is_empty() => 0,
        None => 4,
    }))
}

fn investigate(
    arguments: &Arguments,
    job: &Job,
    replay: &Replay,
    simulator: &Simulator,
    outcome: Outcome,
) -> Result<Findings, Error> {
    let retry =
        job.refusal.as_ref().map(|_| Retry::of(job, simulator, outcome.capacity_bytes)).transpose()?;
    let mut exceeded = exceeded(arguments, &outcome);
    if arguments.require_rescue {
        let message = no_rescue(job, retry.as_ref(), arguments.capacity.is_some());
        exceeded.extend(message.map(|message| Exceeded { option: "require_rescue", message }));
    }
    let found = arguments.min_capacity.then(|| simulator.smallest_device(job.recorded)).transpose()?;
    Ok(Findings {
        min_capacity: found.map(|found| least_that_fits(found, [&outcome])),
        ns_per_op: arguments.time.then(|| replay.time(job.recorded)).transpose()?,
        retry,
        exceeded,
        outcome,
    })
}

/// Why `--require-rescue` fails, if it does. A recording with no failure passes.
fn no_rescue(job: &Job, retry: Option<&Retry>, has_capacity: bool) -> Option<String> {
    if let Some(retry) = retry {
        let outcome = if has_capacity { Some(&retry.on_capacity) } else { retry.on_recorded_device.as_ref() };
        let Some(outcome) = outcome else {
            return Some("--require-rescue: these settings allow no heap on the recorded device".to_owned());
        };
        if let Some(failure) = &outcome.oom {
            return Some(format!(
                "--require-rescue: the recorded failure is not cured, since vmheap runs out of memory at {} on {}",
                place(job.recorded, failure.line),
                size(outcome.capacity_bytes)
            ));
        }
        return None;
    }
    let other = *job.failed_devices().first()?;
    Some(format!("--require-rescue: it was device {other} that ran out of memory; pass --device {other}"))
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
    job: &Job,
    simulator: &Simulator,
    findings: &mut Findings,
) -> Result<(), Error> {
    let is_for_people = !arguments.json || arguments.report.is_some();
    let comparison = is_for_people.then(|| Comparison::new(job, simulator, findings)).transpose()?;
    if arguments.json {
        // The report's search is the JSON's too, where both are of the same trace.
        if job.demand_is_as_recorded() {
            let found = comparison.as_ref().and_then(|comparison| comparison.smallest_device);
            findings.min_capacity = findings.min_capacity.or(found);
        }
        output::print(&format!("{:#}", json::of(job, simulator, findings)?))?;
    }
    let Some(comparison) = comparison else { return Ok(()) };
    let answer = Answer::new(job, &comparison);
    if !arguments.json {
        output::print(&summary::of(job, findings, &comparison, &answer, arguments.backend))?;
    }
    if let Some(path) = &arguments.report {
        let page = report::page(&arguments.input.name(), job, simulator, &comparison, &answer)?;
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
