//! The commands that work on traces, as a user runs them. `post_mortem.rs` has the verdicts on
//! failed jobs, and `report.test.js` looks at the report's page.

mod desk;

use std::fs;

use serde_json::{Value, json};

use crate::desk::Desk;

const MIB: u64 = 1 << 20;
const HEADER: &str = "op,id,bytes,stream,batch\n";
/// PyTorch refuses 400 MiB with 32 MiB live and 64 MiB left on a 1 GiB device.
const SNAPSHOT: &[u8] = include_bytes!("../../trace/tests/fixtures/fragmented-protocol-2.pickle");

/// Ten blocks of which every other is freed, and then one as large as four.
fn comb(tooth: u64) -> String {
    let teeth = (0..10).map(|id| format!("alloc,{id},{tooth},0,\n"));
    let gaps = (0..10).step_by(2).map(|id| format!("free,{id},,,\n"));
    format!("{HEADER}{}alloc,10,{},0,\n", teeth.chain(gaps).collect::<String>(), 4 * tooth)
}

#[test]
fn the_summary_opens_with_the_answer() {
    let desk = Desk::with(comb(64 * MIB));
    for (line, status, answer) in [
        ("replay in", 0, "vmheap reserves 640.00 MiB, 256.00 MiB less than growth alone (896.00 MiB), for"),
        (
            "replay in --capacity 700MiB",
            0,
            "vmheap reserves 640.00 MiB, where growth alone runs out of memory (line 17)",
        ),
        ("replay in --capacity 600MiB", 1, "at line 11 on a device of 600.00 MiB; so would any allocator"),
        ("FLAGS_vmm_remap=0 replay in --capacity 700MiB", 1, "at line 17 on a device of 700.00 MiB."),
    ] {
        let run = desk.run(&format!("FLAGS_vmm_slack_ratio=0 {line}"));
        assert!(run.first_line().contains(answer) && run.status == status, "{line}: {}", run.out);
    }
    assert!(desk.run("replay in --capacity 600MiB").out.contains("runs the trace is 640.00 MiB"));
}

#[test]
fn a_recorded_out_of_memory_is_judged_apart_from_the_peak() {
    let result = Desk::with(SNAPSHOT).run("replay in --json").json();
    assert_eq!((&result["oom"], &result["peak_requested_bytes"]), (&json!(false), &json!(960 * MIB)));
    assert_eq!(result["recording"]["peak_reserved_bytes"], 960 * MIB);
    let expected = json!({
        "line": 65, "bytes": 400 * MIB, "fits": true, "device_bytes": 1024 * MIB,
        "fragmentation": true, "survives": true, "min_capacity_bytes": 960 * MIB,
    });
    for (field, value) in expected.as_object().unwrap() {
        assert_eq!(&result["recorded_oom"][field], value, "{field}");
    }
}

#[test]
fn an_unfair_comparison_says_so() {
    let renamed = |from: &str, to: &str| {
        let at = SNAPSHOT.windows(from.len()).position(|bytes| bytes == from.as_bytes()).unwrap();
        Desk::with([&SNAPSHOT[..at], to.as_bytes(), &SNAPSHOT[at + to.len()..]].concat())
    };
    // With no segment events, all that PyTorch held was there from the start.
    assert!(
        renamed("segment_alloc", "unknown")
            .run("replay in")
            .out
            .contains("began with a warm cache, 960.00 MiB")
    );

    let run = renamed("device_traces", "unknown").run("replay in --report out.html");
    let account = "960.00 MiB in 8 segments, of which 32.00 MiB was allocated, 0 B awaited a stream and 928.00 MiB was free";
    assert!(run.first_line().contains(account) && run.out.contains("unfair"), "{}", run.out);
    assert!(run.err.contains("_record_memory_history") && run.status == 0);
}

#[test]
fn standard_input_takes_every_format() {
    let desk = Desk::with(SNAPSHOT);
    assert_eq!(desk.run("convert in out.csv.gz").status, 0);
    let packed = desk.read("out.csv.gz");
    assert!(packed.starts_with(b"\x1f\x8b"));
    for input in [SNAPSHOT, desk.run("convert in").out.as_bytes(), &packed] {
        let result = desk.pipe(input, "replay - --json").json();
        assert_eq!(result["peak_requested_bytes"], 960 * MIB);
        assert_eq!(result["recorded_oom"]["bytes"], 400 * MIB);
    }
}

#[test]
fn convert_cleans_what_a_spreadsheet_saved() {
    let run = Desk::with("\u{feff}My run\r\nBytes;OP;Id\r\n1.048.576;Alloc;7\r\n;;\r\n;free;7\r\n")
        .run("convert in");
    assert_eq!(run.out, format!("{HEADER}alloc,0,1048576,0,\nfree,0,,,\n"));
}

#[test]
fn bad_input_is_named_and_nothing_is_lost() {
    let desk = Desk::with(SNAPSHOT);
    fs::write(desk.0.path().join("bad"), format!("{HEADER}free,3,,,\n")).unwrap();
    for (line, cause) in [
        ("replay absent", "absent: cannot open"),
        ("replay -", "standard input: the input is empty"),
        ("replay in --device cuda:2", "nothing on device 2; devices in use: 0"),
        ("replay in --report in", "it is the input"),
        ("replay in --report nowhere/out.html", "its folder does not exist"),
        ("replay in --max-reserved 80G", "a size is a number with"),
        ("replay in --max-driver-ms nan", "a time is a number"),
        ("convert in ./in", "it is the input"),
        ("convert bad in", "bad: line 2: block 3 is unknown"),
        ("FLAGS_vmm_remap=maybe flags", "FLAGS_vmm_remap=maybe is not allowed"),
    ] {
        let run = desk.run(line);
        assert!(run.err.contains(cause) && run.out.is_empty() && run.status == 2, "{line}: {}", run.err);
    }
    assert_eq!(desk.read("in"), SNAPSHOT);
}

#[test]
fn warnings_reach_people_and_programs() {
    let run = Desk::with(format!("{HEADER}alloc,1,8,1,\nalloc,2,8,2,\n")).run("replay in --json");
    assert!(run.err.starts_with("warning: the trace uses 2 streams"));
    assert_eq!(run.json()["warnings"].as_array().unwrap().len(), 1);
}

#[test]
fn thresholds_fail_the_run_only_when_exceeded() {
    let desk = Desk::with(comb(64 * MIB));
    let time = desk.run("replay in --json").json()["work"]["modelled_ms"].as_f64().unwrap();
    for (options, status, exceeded) in [
        (format!("--max-reserved 640MiB --max-driver-ms {}", time + 1e-9), 0, json!([])),
        (format!("--max-reserved {}", 640 * MIB - 1), 4, json!(["max_reserved"])),
        (format!("--max-driver-ms {}", time - 0.01), 4, json!(["max_driver_ms"])),
        ("--max-reserved 1MiB --capacity 600MiB".to_owned(), 1, json!(["max_reserved"])),
    ] {
        let run = desk.run(&format!("replay in --json {options}"));
        assert_eq!((run.status, &run.json()["exceeded"]), (status, &exceeded), "{options}");
        assert_eq!(run.err.contains("over --max-"), status != 0);
    }
}

#[test]
fn tuned_flags_rescue_a_trace_and_give_the_promised_result() {
    let desk = Desk::with(comb(6 * MIB));
    let setting = "FLAGS_vmm_chunk_size_in_mb=16 FLAGS_vmm_remap=off";
    assert_eq!(desk.run(&format!("{setting} replay in --capacity 64MiB")).status, 1);

    let run = desk.run(&format!("{setting} tune in --capacity 64MiB"));
    assert!(run.first_line().contains("(now: out of memory at line 17)") && run.status == 0, "{}", run.out);
    let lines = run.out.lines().filter(|line| !line.starts_with('#'));
    let exports: Vec<_> = lines.map(|line| line.strip_prefix("export ").unwrap()).collect();
    let result =
        desk.run(&format!("{setting} {} replay in --capacity 64MiB --json", exports.join(" "))).json();
    let chosen = &desk.run(&format!("{setting} tune in --capacity 64MiB --json")).json()["chosen"];
    assert_eq!((&result["oom"], &result["peak_reserved_bytes"]), (&json!(false), &json!(60 * MIB)));
    assert_eq!(result["work"], chosen["work"]);
}

#[test]
fn tune_trades_memory_for_driver_time() {
    let desk = Desk::with(comb(6 * MIB));
    let result = desk.run("tune in --capacity 1GiB --max-driver-ms 1 --json").json();
    let figures = |it: &Value| {
        (it["peak_reserved_bytes"].as_u64().unwrap(), it["work"]["modelled_ms"].as_f64().unwrap())
    };
    let front: Vec<_> = result["front"].as_array().unwrap().iter().map(figures).collect();
    assert!(front.len() > 2 && front.is_sorted_by(|a, b| a.0 < b.0 && a.1 > b.1), "{front:?}");
    assert_eq!(Some(figures(&result["chosen"])), front.into_iter().find(|trial| trial.1 <= 1.0));

    for hopeless in ["--capacity 58MiB", "--capacity 1GiB --max-driver-ms 0"] {
        let run = desk.run(&format!("tune in {hopeless}"));
        assert!(run.status == 1 && !run.out.contains("export"), "{hopeless}");
    }
}

#[test]
fn tune_prints_only_flags_that_differ_from_their_defaults() {
    let desk = Desk::with(comb(6 * MIB));
    let defaults = desk.run("flags --capacity 64MiB --json").json();
    let run = desk.run("FLAGS_vmm_remap=off tune in --capacity 64MiB");
    assert!(run.out.lines().any(|line| line == "export FLAGS_vmm_remap="), "{}", run.out);
    for (flag, value) in run.out.lines().filter_map(|line| line.strip_prefix("export ")?.split_once('=')) {
        assert_ne!(defaults[flag]["value"].to_string(), value, "{flag}");
    }
}

#[test]
fn tune_does_not_slow_a_job_that_fits_to_save_memory() {
    // Large chunks are the quickest by far, and leave part of the last one empty.
    let desk = Desk::with(format!("{HEADER}alloc,1,{},0,\n", 130 * MIB));
    let line = "FLAGS_vmm_chunk_size_in_mb=64 tune in --capacity 1GiB";
    let result = desk.run(&format!("{line} --json")).json();
    assert_eq!(result["front"][0]["peak_reserved_bytes"], 130 * MIB);
    assert_eq!(result["chosen"], result["current"]);
    let run = desk.run(line);
    assert!(run.first_line().contains("Keep the current flags") && run.out.contains("--max-driver-ms"));
}

#[test]
fn flags_say_where_each_setting_came_from() {
    let line = "FLAGS_vmm_remap=OFF FLAGS_try_allocate=1 FLAGS_vmm_late_unmap='' flags --capacity 8GiB";
    let flags = Desk::with("").run(&format!("{line} --json")).json();
    assert_eq!(flags["FLAGS_vmm_remap"], json!({ "value": false, "source": "environment" }));
    assert_eq!(flags["FLAGS_try_allocate"], json!({ "value": true, "source": "environment" }));
    assert_eq!(flags["FLAGS_vmm_late_unmap"], json!({ "value": true, "source": "default" }));
    assert_eq!(flags["FLAGS_max_reserved_threshold_in_gb"], json!({ "value": 7, "source": "capacity" }));
    assert_eq!(Desk::with("").run(line).out.matches("the environment").count(), 2);
}

#[test]
fn completions_know_the_options() {
    for shell in ["bash", "zsh", "fish"] {
        let script = Desk::with("").run(&format!("completions {shell}")).out;
        assert!(script.contains("max-reserved") && script.contains("convert"), "{shell}");
    }
}

#[test]
fn a_report_keeps_only_so_many_compactions() {
    let frees: String = [1, 3, 5, 7, 9, 10].map(|id| format!("free,{id},,,\n")).concat();
    let desk = Desk::with((comb(2 * MIB) + &frees).repeat(900));
    assert_eq!(desk.run("replay in --backend sim --capacity 20MiB --report out.html").status, 0);
    let page = String::from_utf8(desk.read("out.html")).unwrap();
    assert!(page.contains("The list has the 800 costliest"));
    assert_eq!(page.matches("\"before\":").count(), 800);
}

#[test]
fn replay_counts_the_stalls_that_the_predictor_missed_and_tune_finds_thresholds_that_foresee_them() {
    // The last two requests become batches. The first only grows the heap, and the second remaps.
    let trace = comb(128 * MIB).replace("alloc,9,134217728,0,", "alloc,9,134217728,0,1");
    let desk = Desk::with(trace.replace("alloc,10,536870912,0,", "alloc,10,536870912,0,2"));
    let replay = "replay in --backend sim --capacity 4GiB";
    let counts = |tally: &Value| [&tally["stalls"], &tally["compactions"]].map(|it| it.as_u64().unwrap());
    let result = desk.run(&format!("{replay} --json")).json();
    let tallies = ["foreseen", "missed", "not_asked"].map(|name| &result["predictor"][name]);
    assert_eq!(tallies.map(counts), [[0, 0], [2, 1], [9, 0]]);
    assert_eq!(result["predictor"]["missed_by_rule"], json!({ "little_reserved": 2 }));
    let total_ms: f64 = tallies.iter().map(|tally| tally["modelled_ms"].as_f64().unwrap()).sum();
    assert!((total_ms - result["work"]["modelled_ms"].as_f64().unwrap()).abs() < 1e-9);
    let text = desk.run(replay).out;
    assert!(
        text.contains("foresaw no stall and missed 2 stalls (1 to remap") && text.contains("`vmheap tune`"),
        "{text}"
    );

    let text = desk.run("tune in --capacity 4GiB").out;
    assert!(text.contains("#   export FLAGS_max_reserved_threshold_in_gb=1.25\n"), "{text}");
    let exports: Vec<_> =
        text.lines().filter_map(|line| line.trim_start_matches(['#', ' ']).strip_prefix("export ")).collect();
    let tuned = desk.run(&format!("{} {replay} --json", exports.join(" "))).json();
    assert_eq!(["foreseen", "missed"].map(|name| counts(&tuned["predictor"][name])), [[1, 1], [1, 0]]);
    assert_eq!(desk.run("tune in --capacity 4GiB --json").json()["thresholds"]["after"], tuned["predictor"]);
}
