//! Reads a CSV trace or a PyTorch snapshot and says what is in it.
//!
//!     cargo run -p vmheap-trace --example describe -- traces/gpt2-train.csv.gz

use std::process::ExitCode;

use vmheap_trace::Trace;

fn main() -> ExitCode {
    let Some(path) = std::env::args_os().nth(1) else {
        eprintln!("usage: describe TRACE");
        return ExitCode::from(2);
    };
    match Trace::open(&path) {
        Ok(trace) => {
            describe(&trace);
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("{}: {error}", path.display());
            ExitCode::from(2)
        }
    }
}

fn describe(trace: &Trace) {
    println!("{} rows, {} steps, {} streams", trace.rows().len(), trace.steps(), trace.stream_slots());
    println!("peak requested: {} bytes", trace.peak_requested_bytes());
    if let Some(recording) = trace.recording() {
        println!(
            "PyTorch's peak reserved: {} bytes on device {}",
            recording.peak_reserved_bytes, recording.device
        );
        for oom in &recording.ooms {
            println!("PyTorch refused {} bytes with {} live", oom.bytes, oom.requested_bytes);
        }
    }
    for warning in trace.warnings() {
        println!("warning: {warning}");
    }
}
