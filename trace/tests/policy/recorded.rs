//! The figures of docs/performance.md for the traces that the project carries. A change that moves
//! one should move it there too.

use vmheap::Config;
use vmheap_trace::{Outcome, Replay, Trace};

use crate::{GIB, MIB};

fn open(name: &str) -> Trace {
    Trace::open(format!("{}/../traces/{name}.csv.gz", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn completed(trace: &Trace, config: Config, movable: bool) -> Outcome {
    let outcome = Replay::sim(config).movable(movable).run(trace).unwrap();
    assert!(outcome.oom.is_none(), "{:?}", outcome.oom);
    outcome
}

fn device(trace: &Trace, ratio: f64) -> Config {
    Config::default()
        .with_capacity(((trace.peak_requested_bytes() as f64 * ratio) as u64).next_multiple_of(2 * MIB))
}

/// Peak reserved in MiB and modelled driver time with room, and GiB mapped again on a full device.
fn figures(name: &str) -> (u64, u64, u64) {
    let trace = open(name);
    let roomy = completed(&trace, Config::default().with_capacity(160 * GIB), false);
    assert_eq!((roomy.work.host_waits, roomy.work.stream_waits, roomy.work.copied_bytes), (0, 0, 0));
    let mut until_full = device(&trace, 1.02);
    until_full.slack_ratio = 100.0;
    let full = completed(&trace, until_full, false);
    assert_eq!(full.work.host_waits, 0);
    (roomy.peak_reserved_bytes / MIB, roomy.work.modelled_ms as u64, full.work.remapped_bytes / GIB)
}

#[test]
fn gpt2_train() {
    assert_eq!(figures("gpt2-train"), (36_860, 447, 3));
}

#[test]
fn moe_train() {
    assert_eq!(figures("moe-train"), (61_544, 1136, 6));
}

#[test]
fn fsdp_train() {
    assert_eq!(figures("fsdp-train"), (48_358, 1581, 39));
}

#[test]
fn the_readme_trace_fits_a_device_barely_larger_than_its_peak_and_growth_alone_does_not() {
    let trace = open("moe-train");
    assert_eq!(completed(&trace, device(&trace, 1.01), false).work.copied_bytes, 0);
    completed(&trace, device(&trace, 1.005), true);
    assert!(Replay::sim(device(&trace, 1.02).growth_only()).run(&trace).unwrap().oom.is_some());
}

#[test]
fn fixed_shapes_need_no_driver_call_after_warm_up_and_host_memory_decides_as_the_simulator_does() {
    let trace = open("gpt2-train");
    let simulated = completed(&trace, Config::default(), false);
    assert_eq!(simulated.work_second_half, Some(vmheap::Work::default()));
    let real = Replay::host(Config::default()).run(&trace).unwrap();
    assert_eq!((real.peak_reserved_bytes, real.work), (simulated.peak_reserved_bytes, simulated.work));
    assert_eq!((real.verified_blocks, simulated.verified_blocks), (23_748, 0));
}
