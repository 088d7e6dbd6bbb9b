//! The `vmheap` command.

mod doctor;
mod json;
mod replay;
mod summary;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use vmheap_trace::ReplayError;

/// A GPU memory allocator that defragments. FLAGS_* variables tune it.
#[derive(Parser)]
#[command(name = "vmheap", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Log each compaction to standard error
    #[arg(long, short, global = true)]
    verbose: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Run an allocation trace, and compare the result with a heap that only grows
    #[command(
        after_help = "Exit status: 0 completed, 1 out of memory, 2 bad input, flag or driver, 3 data was corrupted."
    )]
    Replay(replay::Arguments),
    /// Check that a GPU behaves as vmheap assumes, and measure its prices
    #[command(after_help = "Exit status: 0 nothing failed, 1 something did, 2 bad input or flag.")]
    Doctor(doctor::Arguments),
}

/// Why a command gave no result.
#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error("{path}: {error}")]
    Trace { path: String, error: vmheap_trace::ReadError },
    #[error(transparent)]
    Flag(#[from] vmheap::ConfigError),
    #[error(transparent)]
    Replay(#[from] ReplayError),
    #[error("cannot write the result: {0}")]
    Output(#[from] std::io::Error),
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let level = if cli.verbose { tracing::Level::INFO } else { tracing::Level::WARN };
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_max_level(level)
        .without_time()
        .with_target(false)
        .init();
    let result = match cli.command {
        Command::Replay(arguments) => replay::run(&arguments),
        Command::Doctor(arguments) => doctor::run(&arguments),
    };
    result.unwrap_or_else(|failure| {
        eprintln!("vmheap: {failure}");
        ExitCode::from(if matches!(failure, Failure::Replay(ReplayError::Corrupted { .. })) { 3 } else { 2 })
    })
}
