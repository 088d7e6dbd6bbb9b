//! Where a command's trace comes from, and where its output goes.

use std::fs::{self, File, Permissions};
use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use clap::{Args, ValueHint};
use vmheap_trace::{Limits, ReadErrorKind, ReadOptions, Trace, Warning};

use crate::Failure;

#[derive(Args)]
pub(crate) struct Input {
    /// A CSV trace or a PyTorch memory snapshot, gzipped or not; - for standard input
    #[arg(value_hint = ValueHint::FilePath)]
    trace: PathBuf,
    /// Which of a snapshot's devices to read [default: the one with the most events]
    #[arg(long, value_name = "N", value_parser = parse_device)]
    device: Option<usize>,
    /// Lift the limits on the input's size, for a file that you trust
    #[arg(long)]
    no_limits: bool,
}

fn parse_device(text: &str) -> Result<usize, &'static str> {
    text.strip_prefix("cuda:")
        .unwrap_or(text)
        .parse()
        .map_err(|_| "a device is a number, such as 1 or cuda:1")
}

fn is_standard_stream(path: &Path) -> bool {
    path == Path::new("-")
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
    pub(crate) fn read(&self) -> Result<Trace, Failure> {
        let mut options = ReadOptions::default();
        options.device = self.device;
        if self.no_limits {
            options.limits = Limits::none();
        }
        let (path, result) = if !is_standard_stream(&self.trace) {
            (self.trace.display().to_string(), Trace::open_with(&self.trace, &options))
        } else if io::stdin().is_terminal() {
            return Err(Failure::Usage(
                "standard input is a terminal: pipe a trace in, or name a file".into(),
            ));
        } else {
            (self.name(), Trace::read_with(io::stdin().lock(), &options))
        };
        let trace = result.map_err(|error| {
            if error.kind() == ReadErrorKind::TooLarge && !self.no_limits {
                Failure::Usage(format!("{path}: {error} (--no-limits lifts the limits on total size)"))
            } else {
                Failure::Trace { path, error }
            }
        })?;
        trace.warnings().iter().for_each(|warning| eprintln!("warning: {}", advice(warning)));
        Ok(trace)
    }

    /// Refuses, before any work is done, an output that would destroy the input or has nowhere to go.
    pub(crate) fn check_output(&self, output: &Path) -> Result<(), Failure> {
        let identity =
            |path: &Path| fs::metadata(path).ok().filter(|it| it.is_file()).map(|it| (it.dev(), it.ino()));
        let input = if is_standard_stream(&self.trace) { Path::new("/dev/stdin") } else { &self.trace };
        let fault = if identity(output).is_some_and(|output| Some(output) == identity(input)) {
            "it is the input"
        } else if output.is_dir() {
            "it is a folder"
        } else if !folder_of(output).is_dir() {
            "its folder does not exist"
        } else {
            return Ok(());
        };
        Err(Failure::Usage(format!("cannot write {}: {fault}", output.display())))
    }
}

/// A warning, with the option that deals with it.
pub(crate) fn advice(warning: &Warning) -> String {
    match warning {
        Warning::OomOnAnotherDevice { device, .. } => format!("{warning}: pass --device {device}"),
        _ => warning.to_string(),
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Writes to standard output for `-`. A plain file is replaced only once the new one is whole.
pub(crate) fn write(path: &Path, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<(), Failure> {
    let attempt = || {
        if is_standard_stream(path) {
            // A reader that has seen enough, as `head` does, is no failure.
            return fill(&mut io::stdout().lock()).or_else(|error| {
                if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) }
            });
        }
        let permissions = match fs::symlink_metadata(path) {
            Ok(existing) if !existing.is_file() => return fill(&mut File::create(path)?),
            Ok(existing) => existing.permissions(),
            Err(_) => Permissions::from_mode(0o666),
        };
        let mut file = tempfile::Builder::new().permissions(permissions).tempfile_in(folder_of(path))?;
        fill(file.as_file_mut())?;
        file.persist(path).map(drop).map_err(|failure| failure.error)
    };
    let name = if is_standard_stream(path) { Path::new("the result") } else { path };
    attempt().map_err(|error| Failure::Usage(format!("cannot write {}: {error}", name.display())))
}

pub(crate) fn print(text: &str) -> Result<(), Failure> {
    write(Path::new("-"), |out| writeln!(out, "{text}"))
}
