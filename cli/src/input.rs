//! Where a command's trace comes from.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use clap::{Args, ValueHint};
use vmheap_trace::{Limits, ReadErrorKind, ReadOptions, Trace};

use crate::error::Error;
use crate::output::{self, is_standard_stream};
use crate::words::advice;

#[derive(Args)]
pub(crate) struct Input {
    /// The recorded job: a PyTorch memory snapshot (pickle or JSON) or a CSV trace. It may be gzipped.
    /// Give - to read standard input
    #[arg(value_hint = ValueHint::FilePath)]
    trace: PathBuf,
    /// Which GPU to read, if the snapshot has several [default: the one with the most events]
    #[arg(long, value_name = "N", value_parser = parse_device)]
    device: Option<usize>,
    /// Read the input however large it is. Use this only for a file that you trust
    #[arg(long)]
    no_limits: bool,
}

fn parse_device(text: &str) -> Result<usize, &'static str> {
    text.strip_prefix("cuda:")
        .unwrap_or(text)
        .parse()
        .map_err(|_| "a device is a number, such as 1 or cuda:1")
}

impl Input {
    /// For people who may not be on this machine, so without its folder.
    pub(crate) fn name(&self) -> String {
        match self.trace.file_name() {
            Some(name) if !is_standard_stream(&self.trace) => name.to_string_lossy().into_owned(),
            _ => "standard input".to_owned(),
        }
    }

    /// Reads the trace, and prints its warnings.
    pub(crate) fn read(&self) -> Result<Trace, Error> {
        let mut options = ReadOptions::default();
        options.device = self.device;
        if self.no_limits {
            options.limits = Limits::none();
        }
        let (path, result) = if !is_standard_stream(&self.trace) {
            (self.trace.display().to_string(), Trace::open_with(&self.trace, &options))
        } else if io::stdin().is_terminal() {
            return Err(Error::Usage("standard input is a terminal: pipe a trace in, or name a file".into()));
        } else {
            (self.name(), Trace::read_with(io::stdin().lock(), &options))
        };
        let trace = result.map_err(|error| {
            if error.kind() == ReadErrorKind::TooLarge && !self.no_limits {
                Error::Usage(format!("{path}: {error} (--no-limits lifts the limits on total size)"))
            } else {
                Error::Trace { path, error }
            }
        })?;
        trace.warnings().iter().for_each(|warning| eprintln!("warning: {}", advice(warning)));
        Ok(trace)
    }

    /// Refuses, before any work is done, an output that would destroy the input or has nowhere to go.
    pub(crate) fn check_output(&self, path: &Path) -> Result<(), Error> {
        let input = if is_standard_stream(&self.trace) { Path::new("/dev/stdin") } else { &self.trace };
        output::check(path, input)
    }
}
