//! A regression test from one's own trace: does the job still fit its device, and at what cost? It needs
//! no GPU. Record a trace with `Recorder`, or dump a PyTorch snapshot, and copy this into a `#[test]`.
//!
//!     cargo run -p vmheap-trace --example regression

use std::error::Error;

use vmheap::Config;
use vmheap_trace::{Replay, Trace};

const TRACE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../traces/gpt2-train.csv.gz");

fn main() -> Result<(), Box<dyn Error>> {
    let trace = Trace::open(TRACE)?;
    // Replay reads no flag from the environment, so these figures are the same on any machine.
    let device = Config::default().with_capacity(trace.peak_requested_bytes() / 100 * 102);

    let outcome = Replay::sim(device.clone()).run(&trace)?;
    if let Some(failure) = &outcome.oom {
        return Err(format!("line {} no longer fits: {}", failure.line, failure.cause).into());
    }
    let utilisation = outcome.utilisation().ok_or("the trace allocates nothing")?;
    println!(
        "It fits a device 2% larger than its peak, and uses {:.1}% of what it reserves.",
        utilisation * 100.0
    );
    assert!(utilisation >= 0.98);

    let steady = outcome.work_second_half.ok_or("the trace has fewer than two steps")?;
    println!("Once warm it spends {:.1} ms in the driver (modelled).", steady.modelled_ms);
    assert!(steady.modelled_ms < 1.0 && steady.host_waits == 0);

    let failure = Replay::sim(device.growth_only()).run(&trace)?.oom.ok_or("growth alone now fits too")?;
    println!("With growth alone it runs out of memory at line {}.", failure.line);
    Ok(())
}

#[test]
fn runs() -> Result<(), Box<dyn Error>> {
    main()
}
