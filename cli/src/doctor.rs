//! `vmheap doctor`.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Args;
use vmheap::Config;
use vmheap_doctor::{Options, Report, examine, work};
use vmheap_trace::Trace;

use crate::error::Error;
use crate::output;

#[derive(Args)]
pub(crate) struct Arguments {
    /// The GPU to examine
    #[arg(long, value_name = "N", default_value_t = 0)]
    device: u32,
    /// A recorded job to run on the GPU, under vmheap and under CUDA's own allocators
    /// [default: a made-up training run sized to the GPU]
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Where to write the JSON report
    #[arg(long, value_name = "FILE", default_value = "vmheap-doctor.json")]
    report: PathBuf,
    /// Skip the last stage, which makes invalid driver calls on purpose to see what the driver answers
    #[arg(long)]
    no_provoke: bool,
    /// Run some of the checks for another `vmheap doctor`
    #[arg(long, value_name = "TASK", hide = true)]
    worker: Option<String>,
}

fn save(report: &Report, path: &Path) -> io::Result<()> {
    let json = serde_json::to_string_pretty(report)? + "\n";
    std::fs::write(path, json)
        .map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", path.display())))
}

fn open_trace(path: &Path, report: &Path) -> Result<Trace, Error> {
    let trace =
        Trace::open(path).map_err(|error| Error::Trace { path: path.display().to_string(), error })?;
    if output::is_same_file(report, path) {
        return Err(io::Error::other("the report would overwrite the trace").into());
    }
    trace.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
    Ok(trace)
}

/// This program again. If it cannot be found, the checks run in this process.
fn worker_command(device: u32) -> Option<Vec<OsString>> {
    let program = std::env::current_exe().ok().filter(|path| path.exists())?;
    Some(vec![program.into(), "doctor".into(), format!("--device={device}").into(), "--worker".into()])
}

pub(crate) fn run(arguments: &Arguments) -> Result<ExitCode, Error> {
    let mut options = Options::default();
    options.config = Config::from_env()?;
    options.device = arguments.device;
    if let Some(task) = &arguments.worker {
        work(&options, task)?;
        return Ok(ExitCode::SUCCESS);
    }
    options.worker = worker_command(arguments.device);
    options.provoke = !arguments.no_provoke;
    options.trace = arguments.trace.as_deref().map(|path| open_trace(path, &arguments.report)).transpose()?;
    // Finds a bad path before minutes are spent.
    save(&Report::default(), &arguments.report)?;

    let report = examine(&options, |stage, so_far| {
        // Neither failure should stop the examination, and one that lasts is met again below.
        let _ = writeln!(io::stderr(), "vmheap doctor: {stage}...");
        let _ = save(so_far, &arguments.report);
    });
    let saved = save(&report, &arguments.report);
    write!(io::stdout(), "{report}")?;
    saved?;
    writeln!(io::stdout(), "The report is in {}", arguments.report.display())?;
    Ok(ExitCode::from(u8::from(!report.is_healthy())))
}
