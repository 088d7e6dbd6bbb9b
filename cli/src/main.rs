//! The `vmheap` command.

#![forbid(unsafe_code)]

mod answer;
mod backend;
mod blame;
mod capacity;
mod comparison;
mod convert;
mod doctor;
mod error;
mod findings;
mod flags;
mod input;
mod job;
mod json;
mod output;
mod replay;
mod report;
mod simulator;
mod stalls;
mod summary;
mod tune;
mod words;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::error::Error;

const EXAMPLES: &str = "\
Examples:
  vmheap replay job.pickle --report job.html    Why did this job run out of memory?
  vmheap tune job.csv --capacity 80GiB          Which flags suit this job?
  vmheap doctor                                 Does this GPU behave as vmheap assumes?

Only `doctor` and `replay --backend cuda` use a GPU. Environment variables named FLAGS_* set how the
allocator behaves, and `vmheap flags` lists them. To run a PyTorch program under vmheap, see
`python -m vmheap --help`.";

const REPLAY_NOTES: &str = "\
To record a PyTorch job, call torch.cuda.memory._record_memory_history() when it starts, and
torch.cuda.memory._dump_snapshot(\"job.pickle\") when it ends or fails. A job that runs under vmheap
writes a CSV trace if FLAGS_vmm_record_dir names a folder.

Exit status:
  0  the replay completed
  1  it ran out of memory
  2  the input, an option or a flag is wrong, or the driver failed
  3  a block's contents were corrupted
  4  it completed, but failed --max-reserved, --max-driver-ms or --require-rescue

The status leaves out any request that failed in the recording, so a snapshot of a dead job normally
gives 0. To fail unless vmheap gets past that request, add --require-rescue.";

const DOCTOR_NOTES: &str = "\
Use an idle GPU: the checks fill its memory several times.

Exit status:
  0  nothing failed; with no GPU, only host memory was checked
  1  a check failed
  2  the input, an option or a flag is wrong";

const TUNE_NOTES: &str = "\
To use the result: eval \"$(vmheap tune job.csv --capacity 80GiB)\"

Exit status:
  0  flags were found
  1  the job does not fit with any flags
  2  the input, an option or a flag is wrong";

/// Tools for vmheap, a GPU memory allocator that defragments
#[derive(Parser)]
#[command(name = "vmheap", version, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Log to standard error each time the heap remaps or copies to make room
    #[arg(long, short, global = true)]
    verbose: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Repeat a recorded job's allocations, and say how much memory it needs or why it ran out
    #[command(after_help = REPLAY_NOTES)]
    Replay(replay::Arguments),
    /// Check that a GPU behaves as vmheap assumes, and measure what its driver calls cost
    #[command(after_help = DOCTOR_NOTES)]
    Doctor(doctor::Arguments),
    /// Search for the flags that suit a recorded job, and print them as `export` lines
    #[command(after_help = TUNE_NOTES)]
    Tune(tune::Arguments),
    /// Turn a PyTorch memory snapshot or any readable trace into a CSV trace
    Convert(convert::Arguments),
    /// Print the value of each FLAGS_* variable, and where it came from
    Flags(flags::Arguments),
    /// Print a completion script for a shell
    Completions {
        /// The shell to write the script for
        shell: clap_complete::Shell,
    },
}

fn completions(shell: clap_complete::Shell) -> Result<ExitCode, Error> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "vmheap", &mut script);
    output::print(&String::from_utf8_lossy(&script)).map(|()| ExitCode::SUCCESS)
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
        Command::Tune(arguments) => tune::run(&arguments),
        Command::Convert(arguments) => convert::run(&arguments),
        Command::Flags(arguments) => flags::run(&arguments),
        Command::Completions { shell } => completions(shell),
    };
    result.unwrap_or_else(|error| {
        eprintln!("vmheap: {error}");
        ExitCode::from(error.exit_status())
    })
}
