use vmheap_trace::{Batch, Op, ReadError, ReadErrorKind, Trace, Warning};

use crate::{VERSION_1, VERSION_2, gzip, ops, written};

fn read_v1(rows: &str) -> Result<Trace, ReadError> {
    Trace::read(format!("# a comment\nop,id,bytes,stream,batch\n{rows}").as_bytes())
}

fn read_v2(rows: &str) -> Result<Trace, ReadError> {
    Trace::read(format!("op,id,bytes,stream,batch,pool,graph\nversion,2\n{rows}").as_bytes())
}

#[test]
fn version_1_opens() {
    let trace = Trace::read(VERSION_1.as_bytes()).unwrap();
    let expected = "alloc,0,4194304,0,1 alloc,1,1000,0,1 alloc,2,158602240,1,2 use,2,,0 free,0 alloc,0,0,0 \
                    sync,,,1 free,2 sync step empty_cache";
    assert_eq!(written(&trace).join(" "), expected);
    assert_eq!((trace.rows()[0].line, trace.rows()[10].line), (3, 13));
    assert_eq!((trace.block_slots(), trace.stream_slots(), trace.pool_slots()), (3, 2, 1));
    assert_eq!((trace.peak_requested_bytes(), trace.steps()), (162_797_544, 1));
    assert_eq!(trace.warnings(), []);
}

#[test]
fn version_2_opens() {
    let trace = Trace::read(VERSION_2.as_bytes()).unwrap();
    let expected = "alloc_movable,0,8388608,0 pin,0,,1 pin,0,,1 unpin,0,,1 unpin,0,,1 alloc,1,2097152,0 \
                    finish_on,1,,1 fence,0,,1 fence,1,,1 done,1 begin_capture,,,1,,1,0 join_capture,,,2,,,0 \
                    alloc,2,4194304,1,1,1 end_capture,,,,,,0 keep,1,,,,,0 sleep,,,,,1 wake,,,,,1 \
                    oom,,1099511627776,2 free,2 drop_graph,,,,,,0 drop_pool,,,,,1";
    assert_eq!(written(&trace).join(" "), expected);
    assert_eq!(
        (trace.stream_slots(), trace.pool_slots(), trace.graph_slots(), trace.fence_slots()),
        (3, 2, 1, 2)
    );
    assert_eq!(trace.peak_requested_bytes(), 14 << 20);
}

#[test]
fn what_is_written_reads_back_in_the_oldest_version_that_holds_it() {
    for (text, declares_version) in [(VERSION_1, false), (VERSION_2, true)] {
        let trace = Trace::read(text.as_bytes()).unwrap();
        let mut out = Vec::new();
        trace.write_csv(&mut out).unwrap();
        assert_eq!(ops(&Trace::read(gzip(&out).as_slice()).unwrap()), ops(&trace));
        assert_eq!(String::from_utf8(out).unwrap().contains("version,2"), declares_version);
    }
}

#[test]
fn a_batch_is_consecutive_rows_with_one_number_stream_and_pool() {
    let rows =
        "alloc,1,1,0,5\nalloc,2,1,0,5\nalloc,3,1,1,5\nfree,1\nalloc,4,1,1,5\nalloc,5,1,1,5,9\nalloc,6,1\n";
    let batches: Vec<_> = ops(&read_v2(rows).unwrap())
        .into_iter()
        .filter_map(|op| if let Op::Alloc { batch, .. } = op { Some(batch) } else { None })
        .collect();
    assert_eq!(
        batches,
        [Batch::First, Batch::Continued, Batch::First, Batch::First, Batch::First, Batch::None]
    );
}

#[test]
fn bad_rows_name_their_line_and_cause() {
    for (rows, line, cause) in [
        ("free,9\n", 3, "block 9 is unknown"),
        ("alloc,1,8\nfree,1\n# note\n\nfree,1\n", 7, "already freed"),
        ("alloc,1,8\nalloc,1,8\n", 4, "live since line 3"),
        ("use,4,,1\n", 3, "block 4 is unknown"),
        ("alloc,1\n", 3, "needs a number in the `bytes` column"),
        ("alloc,1,-5\n", 3, "is negative"),
        ("alloc,1,1.58602E+08\n", 3, "lost digits"),
        ("alloc,1,99999999999999999999\n", 3, "64 bits"),
        ("alloc,1,1,048,576,0,1,1\n", 3, "more cells than the header"),
        ("malloc\x1b,1,8\n", 3, "unknown op \"malloc\\u{1b}\""),
        (",1,8\n", 3, "`op` is empty"),
        ("alloc,1,\"8\nstep\n", 3, "never closed"),
        ("op,bytes,id\n", 3, "differs from the first"),
        ("version,3\n", 3, "version 3"),
        ("alloc,1,8\npin,1,,2\nunpin,1,,3\n", 5, "not pinned on stream 3"),
        ("alloc,1,8\npin,1\npin,1\nunpin,1\nfree,1\n", 7, "freed while pinned"),
        ("fence,1\ndone,1\ndone,1\n", 5, "fence 1 is unknown"),
        ("end_capture,,,,,,1\n", 3, "graph 1 is unknown"),
        ("begin_capture,,,,,,1\nbegin_capture,,,,,,1\n", 4, "captured twice"),
        ("begin_capture,,,,,,1\nend_capture,,,,,,1\njoin_capture,,,2,,,1\n", 5, "already ended"),
        ("sleep,,,,,0\n", 3, "default pool cannot sleep"),
    ] {
        let error = read_v2(rows).unwrap_err();
        assert_eq!(error.line(), Some(line), "{error}");
        assert!(error.to_string().contains(cause), "{error}");
    }
    assert!(
        read_v1("fence,1,,,\n").unwrap_err().to_string().contains("line 3: this row needs format version 2")
    );
}

#[test]
fn huge_sizes_saturate_the_peak() {
    let rows = format!("alloc,1,{0}\nalloc,2,{0}\nfree,1\nfree,2\nalloc,3,1\n", u64::MAX);
    assert_eq!(read_v1(&rows).unwrap().peak_requested_bytes(), u64::MAX);
}

#[test]
fn several_streams_need_completions() {
    let two = "alloc,1,8,1\nalloc,2,8,2\n";
    assert!(matches!(read_v1(two).unwrap().warnings(), [Warning::NoCompletions { streams: 2, .. }]));
    assert_eq!(read_v1("alloc,1,8,5\n").unwrap().warnings(), []);
    assert_eq!(read_v1("").unwrap().warnings(), [Warning::NoRows]);
    for completion in ["step\n", "sync,,,1\n", "fence,1,,1\ndone,1\n"] {
        assert_eq!(read_v2(&format!("{two}{completion}")).unwrap().warnings(), []);
    }
}

#[test]
fn a_recording_cut_at_any_byte_reads_as_a_prefix() {
    let whole = ops(&Trace::read(VERSION_2.as_bytes()).unwrap());
    for end in VERSION_2.find("alloc").unwrap()..VERSION_2.len() {
        let text = &VERSION_2[..end];
        let trace = Trace::read(text.as_bytes()).unwrap();
        assert!(whole.starts_with(&ops(&trace)), "{text}");
        let warned = trace.warnings().iter().any(|warning| matches!(warning, Warning::CutLastLine { .. }));
        assert_eq!(trace.rows().len() + usize::from(warned), text.lines().count() - 3, "{text}");
    }
}

#[test]
fn a_cut_row_of_version_1_is_refused() {
    let error = read_v1("alloc,1,1586").unwrap_err();
    assert_eq!((error.kind(), error.line()), (ReadErrorKind::Cut, Some(3)));
    assert_eq!(read_v1("alloc,1,1586,0,").unwrap().peak_requested_bytes(), 1586);
}

#[test]
fn gzip_cut_at_any_byte_is_refused() {
    let packed = gzip(VERSION_2.as_bytes());
    for end in 2..packed.len() {
        let error = Trace::read(&packed[..end]).unwrap_err();
        assert_eq!(error.kind(), ReadErrorKind::Cut, "{error}");
    }
    assert!(Trace::read(&packed[..packed.len() - 20]).unwrap_err().line().is_some());
}

#[test]
fn the_last_failed_request_can_be_made_again() {
    let trace = read_v2("alloc,1,100\noom,,5000\nalloc,2,20\nfree,1\noom,,700,3\nalloc,3,1\n").unwrap();
    let retried = trace.with_failed_request().unwrap();
    let expected = "alloc,0,100,0 oom,,5000,0 alloc,1,20,0 free,0 alloc,2,700,1 free,2 alloc,0,1,0";
    assert_eq!(written(&retried).join(" "), expected);
    assert_eq!((trace.peak_requested_bytes(), retried.peak_requested_bytes()), (120, 720));
    assert!(read_v1("step\n").unwrap().with_failed_request().is_none());
}
