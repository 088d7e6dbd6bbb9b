use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use strict_gpu::CaptureMode::{self, Global, Relaxed, ThreadLocal};
use strict_gpu::Stream;

use crate::*;

fn status(stream: Stream) -> u32 {
    let mut status = 9_u32;
    ok!(cuStreamIsCapturing(stream.0, &raw mut status));
    status
}

fn capturing(gpu: &Gpu, mode: CaptureMode) -> Stream {
    let stream = gpu.stream();
    gpu.begin_capture(stream, mode);
    stream
}

#[test]
fn captured_work_runs_at_launch_on_whatever_is_then_mapped() {
    let gpu = Bound::new();
    let (base, stream) = (mapped(1), capturing(&gpu, Global));
    let junk = gpu.peek(base, 8);
    gpu.fill(stream, base, G, 3);
    let graph = gpu.end_capture(stream).unwrap();
    assert!(gpu.peek(base, 8) == junk && gpu.is_idle(stream));
    ok!(cuMemUnmap(base, G));
    gpu.launch(graph, stream);
    gpu.expect_crash("not mapped");
    map(base, G, create(G));
    gpu.launch(graph, gpu.stream());
    gpu.launch(graph, stream);
    gpu.check(stream, base, G, 3);
    gpu.assert_clean();
    gpu.read(gpu.stream(), base, G);
    gpu.expect_violation("race");
}

#[test]
fn capture_info_gives_status_and_a_unique_id() {
    let gpu = Bound::new();
    let (first, second, forked) = (capturing(&gpu, Relaxed), capturing(&gpu, Relaxed), gpu.stream());
    assert_eq!((status(first), status(forked)), (1, 0));
    gpu.order(first, forked);
    let (mut state, mut ids) = (0_u32, [0_u64; 3]);
    ok!(cuStreamGetCaptureInfo_v2(first.0, &raw mut state, &raw mut ids[0], 0, 0, 0));
    ok!(cuStreamGetCaptureInfo_v3(forked.0, &raw mut state, &raw mut ids[1], 0, 0, 0, 0));
    ok!(cuStreamGetCaptureInfo_v3(second.0, &raw mut state, &raw mut ids[2], 0, 0, 0, 0));
    assert!(state == 1 && ids[0] == ids[1] && ids[1] != ids[2]);
    rejects!(gpu, 401, "already", cuStreamBeginCapture_v2(forked.0, 0));
    rejects!(gpu, 900, "legacy", cuStreamBeginCapture_v2(0, 0));
    gpu.order(forked, first);
    assert!(gpu.end_capture(first).is_ok() && gpu.end_capture(second).is_ok() && status(forked) == 0);
    assert_eq!(gpu.end_capture(first), Err(401));
    gpu.expect_violation("not capturing");
}

#[test]
fn branches_of_a_graph_race_unless_ordered() {
    for ordered in [true, false] {
        let gpu = Bound::new();
        let (base, side, origin) = (mapped(1), gpu.stream(), capturing(&gpu, Global));
        gpu.order(origin, side);
        gpu.write(origin, base, 4);
        if ordered {
            gpu.order(origin, side);
        }
        gpu.read(side, base, 4);
        gpu.order(side, origin);
        gpu.launch(gpu.end_capture(origin).unwrap(), origin);
        assert_eq!(gpu.take_violations().is_empty(), ordered);
    }
}

#[test]
fn a_capture_ends_joined_on_its_own_stream_and_thread() {
    let gpu = Bound::new();
    let (origin, side) = (capturing(&gpu, Global), gpu.stream());
    gpu.order(origin, side);
    assert_eq!(gpu.end_capture(origin), Err(904));
    gpu.expect_violation("not joined");

    gpu.begin_capture(origin, Global);
    gpu.order(origin, side);
    assert_eq!((gpu.end_capture(side), gpu.end_capture(origin)), (Err(903), Err(901)));
    gpu.expect_violation("did not begin");

    for (mode, error) in [(Relaxed, None), (ThreadLocal, Some(908)), (Global, Some(908))] {
        gpu.begin_capture(origin, mode);
        assert_eq!(
            std::thread::scope(|scope| scope.spawn(|| gpu.end_capture(origin).err()).join().unwrap()),
            error
        );
        assert_eq!(gpu.take_violations().is_empty(), error.is_none());
    }
}

#[test]
fn some_calls_invalidate_a_capture_in_every_mode() {
    type Illegal = fn(&Gpu, Stream) -> u32;
    let cases: [(u32, Illegal); 9] = [
        (900, |_, stream| cu!(cuStreamQuery(stream.0))),
        (900, |_, stream| cu!(cuStreamSynchronize(stream.0))),
        (900, |_, _| cu!(cuCtxSynchronize())),
        (907, |gpu, stream| cu!(cuEventQuery(gpu.record(stream).0))),
        (907, |gpu, stream| cu!(cuEventSynchronize(gpu.record(stream).0))),
        (905, |gpu, stream| cu!(cuStreamWaitEvent(stream.0, gpu.record(gpu.stream()).0, 0))),
        (902, |gpu, stream| {
            let other = capturing(gpu, Relaxed);
            let code = cu!(cuStreamWaitEvent(stream.0, gpu.record(other).0, 0));
            assert_eq!(gpu.end_capture(other), Err(901));
            code
        }),
        (906, |_, _| cu!(cuEventRecord(get!(cuEventCreate(2)), 0))),
        (401, |_, stream| cu!(cuStreamDestroy_v2(stream.0))),
    ];
    for (code, illegal) in cases {
        let gpu = Bound::new();
        let stream = gpu.blocking_stream();
        gpu.begin_capture(stream, Relaxed);
        assert_eq!(illegal(&gpu, stream), code);
        assert_eq!(gpu.take_violations().len(), 1);
        assert_eq!((status(stream), cu!(strict_cuda_launch_noop(stream.0))), (2, 901));
        assert_eq!((gpu.end_capture(stream), status(stream)), (Err(901), 0));
    }
}

#[test]
fn asking_about_the_legacy_stream_harms_no_capture() {
    let gpu = Bound::new();
    let (independent, blocking, mut out) = (capturing(&gpu, Global), gpu.blocking_stream(), 0_u32);
    gpu.noop(Stream::LEGACY);
    assert_eq!(status(Stream::LEGACY), 0);
    gpu.begin_capture(blocking, Global);
    assert_eq!(cu!(cuStreamIsCapturing(0, &raw mut out)), 906);
    assert!(gpu.end_capture(blocking).is_ok() && gpu.end_capture(independent).is_ok());
}

#[test]
fn an_external_wait_is_replayed() {
    let gpu = Bound::new();
    let (base, outside) = (mapped(1), gpu.stream());
    let (event, stream) = (gpu.record(outside), capturing(&gpu, Global));
    ok!(cuStreamWaitEvent(stream.0, event.0, 1));
    gpu.check(stream, base, G, 1);
    let graph = gpu.end_capture(stream).unwrap();
    gpu.fill(outside, base, G, 1);
    ok!(cuEventRecord(event.0, outside.0));
    gpu.launch(graph, stream);
}

#[test]
fn unsafe_calls_follow_the_table_of_modes() {
    let forbidden = [
        // (the caller's mode, the capture's, whether the capture is the caller's own)
        (Global, Global, true),
        (Global, ThreadLocal, true),
        (Global, Global, false),
        (ThreadLocal, Global, true),
        (ThreadLocal, ThreadLocal, true),
    ];
    let modes = [Global, ThreadLocal, Relaxed];
    for case in
        modes.into_iter().flat_map(|a| modes.into_iter().flat_map(move |b| [(a, b, true), (a, b, false)]))
    {
        let gpu = Bound::new();
        let (event, stream) = (gpu.record(gpu.stream()), capturing(&gpu, case.1));
        let query = || {
            let mut mode = case.0 as u32;
            ok!(cuThreadExchangeStreamCaptureMode(&raw mut mode));
            assert_eq!(mode, Global as u32);
            gpu.on_device(0, || cu!(cuEventQuery(event.0)))
        };
        let code =
            if case.2 { query() } else { std::thread::scope(|scope| scope.spawn(query).join().unwrap()) };
        let outcome = (code, gpu.end_capture(stream).err(), gpu.take_violations().len());
        assert_eq!(
            outcome,
            if forbidden.contains(&case) { (900, Some(901), 1) } else { (0, None, 0) },
            "{case:?}"
        );
    }
}

#[test]
fn every_vmm_call_and_host_wait_is_unsafe() {
    let gpu = Bound::new();
    let calls = "cuMemGetAllocationGranularity cuMemAddressReserve cuMemAddressFree cuMemCreate cuMemRelease cuMemMap \
                 cuMemSetAccess cuMemUnmap cuMemRetainAllocationHandle cuMemGetInfo_v2 cuMemAlloc_v2 cuMemFree_v2 \
                 cuEventQuery cuEventSynchronize cuStreamQuery cuStreamSynchronize";
    for call in calls.split(' ') {
        let stream = capturing(&gpu, Global);
        assert_eq!((crate::call(call, &[]), gpu.end_capture(stream)), (900, Err(901)), "{call}");
        gpu.expect_violation("potentially unsafe");
    }
}

#[test]
fn a_user_object_outlives_its_graph_and_launches() {
    extern "C" fn destroy(gone: &AtomicBool) {
        gone.store(true, SeqCst);
    }
    let gpu = Bound::new();
    let (stream, gone, mut state, mut graph) =
        (capturing(&gpu, Global), AtomicBool::new(false), 0_u32, 0_u64);
    ok!(cuStreamGetCaptureInfo_v2(stream.0, &raw mut state, 0, &raw mut graph, 0, 0));
    ok!(cuGraphRetainUserObject(
        graph,
        get!(cuUserObjectCreate(&raw const gone, destroy as *const (), 1, 1)),
        1,
        1
    ));
    gpu.noop(stream);
    let executable = gpu.end_capture(stream).unwrap();
    gpu.launch(executable, stream);
    gpu.destroy_graph(executable);
    assert!(!gone.load(SeqCst));
    gpu.synchronize(stream);
    assert!(gone.load(SeqCst));
}
