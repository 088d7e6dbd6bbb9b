//! `vmheap doctor` as a user runs it.

use std::fs;
use std::process::Command;

use serde_json::Value;
use strict_gpu::{EXIT_VIOLATION, on_test_driver};
use tempfile::TempDir;

const TRACE: &str = "op,id,bytes,stream,batch\nalloc,1,5000000,0,\nuse,1,,1,\nfree,1,,,\nstep,,,,\n";

struct Visit(TempDir);

impl Visit {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("trace.csv"), TRACE).unwrap();
        Self(folder)
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_vmheap"));
        on_test_driver(&mut command).current_dir(&self.0).arg("doctor").args(arguments.split_whitespace());
        // The doctor fills the device several times.
        command.env("STRICT_CUDA_MEMORY", "1GiB");
        command
    }

    fn report(&self) -> Value {
        serde_json::from_slice(&fs::read(self.0.path().join("vmheap-doctor.json")).unwrap()).unwrap()
    }
}

#[track_caller]
fn expect(command: &mut Command, status: i32, words: &str) {
    let output = command.output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.code() == Some(status) && text.contains(words), "{}\n{text}", output.status);
}

fn column<'a>(list: &'a Value, name: &str) -> Vec<&'a str> {
    list.as_array().unwrap().iter().map(|item| item[name].as_str().unwrap()).collect()
}

#[test]
fn it_examines_a_gpu_and_the_flag_loads_its_prices() {
    let visit = Visit::new();
    expect(&mut visit.command("--no-provoke --trace trace.csv"), 0, "Nothing failed.\n");
    let report = visit.report();
    assert_eq!(
        (&report["finished"], &report["device"]["name"]),
        (&true.into(), &"Strict test device".into())
    );
    assert_eq!(column(&report["replays"], "allocator"), ["vmheap", "cuMemAllocAsync", "cuMemAlloc"]);
    assert_eq!(column(&report["replays"], "ending"), ["completed"; 3]);

    let flag = report["prices"]["flag"].as_str().unwrap();
    let mut replay = Command::new(env!("CARGO_BIN_EXE_vmheap"));
    replay.current_dir(&visit.0).args(["replay", "trace.csv", "--json"]).env("FLAGS_vmm_prices", flag);
    expect(&mut replay, 0, flag);
}

#[test]
fn by_default_it_ends_by_breaking_rules() {
    let visit = Visit::new();
    expect(&mut visit.command("--trace trace.csv"), EXIT_VIOLATION, "unmap: over a hole: 1 (invalid value)");
    assert_eq!(visit.report()["finished"], true);
}

#[test]
fn a_driver_that_kills_the_process_leaves_the_report_so_far() {
    let visit = Visit::new();
    expect(
        visit.command("--trace trace.csv").env("STRICT_CUDA_FATAL", "1"),
        EXIT_VIOLATION,
        "break the rules...",
    );
    let report = visit.report();
    assert!(report["finished"] == false && report["prices"].is_object() && report["probes"][0].is_object());
}

#[test]
fn a_step_that_loses_the_context_takes_no_other_with_it() {
    let visit = Visit::new();
    let mut command = visit.command("--no-provoke --trace trace.csv");
    expect(command.env("STRICT_CUDA_FAIL", "cuMemRetainAllocationHandle:1:700"), 1, "gave 700");
    let report = visit.report();
    let outcomes = ["conformance", "heap", "probes"].map(|list| column(&report[list], "outcome")).concat();
    assert_eq!(outcomes.iter().filter(|&&outcome| outcome == "failed").count(), 1);
    assert_eq!(column(&report["heap"], "outcome"), ["passed"; 9]);
    assert_eq!(column(&report["replays"], "ending"), ["completed"; 3]);
    let exit = report["probes"].as_array().unwrap().last().unwrap();
    assert!(exit["detail"].as_str().unwrap().ends_with("256 chunks at 563 addresses"), "{exit}");
}

#[test]
fn with_no_driver_it_says_so_and_checks_the_host() {
    let visit = Visit::new();
    // The loader stops at a broken library, so this hides a real driver too.
    fs::write(visit.0.path().join("libcuda.so.1"), "").unwrap();
    expect(visit.command("").env("LD_LIBRARY_PATH", visit.0.path()), 0, "nothing was run on a GPU");
    let report = visit.report();
    assert!(report["no_gpu"].as_str().unwrap().contains("no CUDA driver") && report["prices"].is_null());
    assert_eq!(column(&report["heap"], "outcome").iter().filter(|&&outcome| outcome == "passed").count(), 7);
    assert_eq!(column(&report["replays"], "ending"), ["completed"]);
    assert!(report["replays"][0]["verified_blocks"].as_u64() > Some(1000));
}

#[test]
fn a_failure_or_bad_input_is_named() {
    let visit = Visit::new();
    let mut failing = visit.command("--no-provoke --trace trace.csv");
    expect(failing.env("STRICT_CUDA_FAIL", "cuMemMap:1:801"), 1, "cuMemMap gave 801");
    expect(&mut visit.command("--device 7 --trace trace.csv"), 1, "no device 7");
    expect(&mut visit.command("--trace absent.csv"), 2, "absent.csv");
    expect(&mut visit.command("--report absent/report.json"), 2, "absent/report.json");
    expect(visit.command("").env("FLAGS_vmm_remap", "perhaps"), 2, "FLAGS_vmm_remap");
    expect(&mut visit.command("--trace trace.csv --report ./trace.csv"), 2, "overwrite the trace");
    fs::hard_link(visit.0.path().join("trace.csv"), visit.0.path().join("link")).unwrap();
    expect(&mut visit.command("--trace trace.csv --report link"), 2, "overwrite the trace");
    assert_eq!(fs::read_to_string(visit.0.path().join("trace.csv")).unwrap(), TRACE);
}
