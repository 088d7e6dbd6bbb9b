//! The examination on the strict test driver, which fails a test on any broken rule or leak.

use std::time::Duration;

use strict_gpu::{Gpu, Pace};
use vmheap_trace::Trace;

use crate::bench::Bench;
use crate::cuda::Raw;
use crate::error::Result;
use crate::replay::allocator::Allocator;
use crate::replay::course::Course;
use crate::report::{Ending, Finding, Outcome};
use crate::{Options, Report, examine};

fn options(rows: &str) -> Options {
    let trace = Some(Trace::read(format!("op,id,bytes,stream,batch\n{rows}").as_bytes()).unwrap());
    Options { trace, ..Options::default() }
}

fn run(options: &Options) -> Report {
    examine(options, |_, report| assert!(!report.finished))
}

fn outcome<'a>(findings: &'a [Finding], name: &str) -> &'a Outcome {
    &findings.iter().find(|finding| finding.name.contains(name)).unwrap().outcome
}

#[test]
fn the_test_driver_passes_everything() {
    let gpu = Gpu::new();
    gpu.set_devices(2).set("compute_major", 9);
    let report = run(&Options { device: 1, ..Options::default() });
    assert!(report.is_healthy() && report.finished && report.no_gpu.is_none(), "{report}");
    assert!(
        report.conformance.iter().chain(&report.heap).all(|finding| finding.outcome == Outcome::Passed),
        "{report}"
    );
    assert!(report.probes.iter().all(|finding| matches!(finding.outcome, Outcome::Observed(_))), "{report}");
    assert_eq!(gpu.current_context(), None);

    for replay in &report.replays {
        assert_eq!((&replay.ending, replay.rows), (&Ending::Completed, report.replays[0].rows));
        assert!((25 << 30..40 << 30).contains(&replay.peak_requested_bytes), "{report}");
        assert!(replay.peak_reserved_bytes >= replay.peak_requested_bytes && replay.verified_blocks > 1000);
    }
    let json = serde_json::to_value(&report).unwrap();
    assert_eq!(json["device"]["peers"], serde_json::json!([0]));
    assert_eq!(
        (&json["conformance"][0]["outcome"], &json["replays"][0]["ending"]),
        (&"passed".into(), &"completed".into())
    );
    let flag = json["prices"]["flag"].as_str().unwrap();
    let names: Vec<_> = flag.split(',').map(|price| price.trim_end_matches(char::is_numeric)).collect();
    assert_eq!(names, ["create=", "map=", "unmap=", "release=", "copy=", "copy_per_gib="]);
    assert!(report.to_string().contains(&format!("FLAGS_vmm_prices={flag}\n")));
}

#[test]
fn a_small_plain_device_skips_what_it_lacks() {
    let gpu = Gpu::new();
    gpu.set_memory(256 << 20).set_rdma(false).set_pace(Pace::Random(1));
    let report = run(&options(
        "alloc,1,0,0,\nalloc,2,3,5,\nuse,1,,5,\nfree,1,,,\nempty_cache,,,,\nalloc,3,999999999,0,\n",
    ));
    assert!(report.is_healthy(), "{report}");
    for skipped in [
        outcome(&report.conformance, "RDMA"),
        outcome(&report.conformance, "peer"),
        outcome(&report.probes, "dependent"),
    ] {
        assert!(matches!(skipped, Outcome::Skipped(_)));
    }
    assert!(report.replays.iter().all(|replay| replay.ending == Ending::OutOfMemory { line: 7 }), "{report}");
}

#[test]
fn provocations_report_the_drivers_answers_and_clean_up() {
    let gpu = Gpu::new();
    let mut options = options("alloc,1,8,0,\n");
    (options.provoke, options.replay_limit) = (true, Duration::ZERO);
    let report = examine(&options, |_, _| gpu.assert_clean());
    assert!(report.is_healthy() && report.replays[0].ending == Ending::OutOfTime, "{report}");
    for Finding { name, outcome, .. } in &report.provocations {
        let expected = match name {
            _ if name.ends_with("own capture") => {
                "Global 900 and invalidates; ThreadLocal 900 and invalidates; Relaxed 0"
            }
            _ if name.ends_with("capture") => "Global 900 and invalidates; ThreadLocal 0; Relaxed 0",
            _ if name.ends_with("context") => "201 (invalid context)",
            _ if name.ends_with("device") => "101 (invalid device)",
            _ => "1 (invalid value)",
        };
        assert_eq!(outcome, &Outcome::Observed(expected.into()), "{name}");
    }
    // One for each, and a second for the ten calls that two modes forbid.
    assert_eq!(gpu.take_violations().len(), report.provocations.len() + 10);
}

#[test]
fn an_unusable_gpu_is_explained() {
    for (setting, value, device, healthy, words) in [
        ("devices", "0", 0, true, "finds no device"),
        ("devices", "1", 3, false, "no device 3"),
        ("vmm", "0", 0, false, "no virtual memory management"),
        ("fail", "cuInit:1:803", 0, false, "cuInit gave 803"),
    ] {
        let gpu = Gpu::new();
        gpu.set(setting, value);
        let report = run(&Options { device, ..Options::default() });
        assert!(
            report.is_healthy() == healthy && report.no_gpu.as_ref().unwrap().contains(words),
            "{report}"
        );
    }
}

#[test]
fn a_failing_call_fails_its_check_and_a_lost_context_skips_the_rest() {
    let gpu = Gpu::new();
    gpu.fail_nth("cuMemRetainAllocationHandle", 1, 801);
    gpu.fail_nth("cuStreamGetId", 1, 700);
    let report = run(&Options::default());
    let failure = Outcome::Failed("cuMemRetainAllocationHandle gave 801 (not supported)".into());
    assert_eq!(outcome(&report.conformance, "released handle"), &failure);
    assert_eq!(outcome(&report.conformance, "slide"), &Outcome::Passed);
    assert!(matches!(outcome(&report.conformance, "graph"), Outcome::Skipped(_)));
    assert!(!report.is_healthy() && report.to_string().contains("the context was lost"));
}

#[test]
fn random_driver_failures_never_panic_or_pass() {
    for seed in 0..8 {
        let gpu = Gpu::new();
        gpu.allow_leaks();
        gpu.fail_randomly("*", 150, 999, seed);
        let mut options = options("alloc,1,8,0,\nuse,1,,1,\nfree,1,,,\nstep,,,,\n");
        options.provoke = true;
        assert!(!run(&options).is_healthy());
        // When cleaning up fails, what is cleaned up next can break a rule.
        gpu.take_violations();
    }
}

#[test]
fn the_replay_catches_an_allocator_that_overlaps_blocks() -> Result {
    struct OneAddress(Raw);
    impl Allocator for OneAddress {
        type Block = ();
        fn allocate(&mut self, _: u64, _: usize) -> Result<Option<((), Raw)>> {
            Ok(Some(((), self.0)))
        }
        fn free(&mut self, (): (), _: usize, _: &[usize]) -> Result {
            Ok(())
        }
        fn trim(&mut self) -> Result {
            Ok(())
        }
        fn peak_reserved(&mut self) -> Result<u64> {
            Ok(0)
        }
    }
    let (gpu, mut report) = (Gpu::new(), Report::default());
    let device = crate::examine::open(0, &mut report)?;
    let (_bound, info) = (device.bind()?, device.describe(0)?);
    let (bench, trace) =
        (Bench::new(&device, &info)?, options("alloc,1,400,0,\nalloc,2,40,0,\n").trace.unwrap());
    let course = Course { bench: &bench, trace: &trace, streams: &[device.stream()?], limit: Duration::MAX };
    report.replays.push(course.run("wrong", || Ok(OneAddress(gpu.alloc(400)))));
    assert!(!report.is_healthy() && report.to_string().contains("10 words corrupted"), "{report}");
    Ok(())
}
