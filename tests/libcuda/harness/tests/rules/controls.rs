use std::panic::catch_unwind;

use strict_gpu::ANY_CALL;

use crate::*;

fn syncs(count: usize) -> Vec<u32> {
    (0..count).map(|_| cu!(cuCtxSynchronize())).collect()
}

#[test]
fn the_nth_selected_call_fails_and_changes_nothing() {
    let gpu = Bound::new();
    gpu.fail_nth(ANY_CALL, 2, 999);
    gpu.stream();
    assert_eq!(syncs(3), [0, 999, 0]);
    gpu.fail_from("cuMem*,!cuMemCreate,!cuMemAddress*", 1, 2);
    let (base, handle) = (reserve(G), create(G));
    assert_eq!([cu!(cuMemMap(base, G, 0, handle, 0)), cu!(cuMemRelease(handle))], [2, 2]);
    assert_eq!((gpu.live().mappings, gpu.live().handles, gpu.failures_injected()), (0, 1, 3));
    gpu.stop_failing();
    map(base, G, handle);
    assert_eq!([gpu.calls("cuMemMap"), gpu.calls("cuMem*"), gpu.calls("cuStream*")], [2, 6, 0]);
    gpu.fail_nth("cuCtxSynchronize", 2, 719);
    assert_eq!(syncs(3), [0, 719, 719]);
}

#[test]
fn random_failures_repeat_with_their_seed() {
    let run = |seed| {
        let gpu = Bound::new();
        gpu.fail_randomly(ANY_CALL, 4, 2, seed);
        syncs(64)
    };
    assert!(run(1).contains(&2) && run(1).contains(&0) && run(1) == run(1) && run(1) != run(2));
}

#[test]
fn a_bad_setting_is_a_violation() {
    let gpu = Gpu::new();
    rejects!(gpu, 1, "no setting", strict_cuda_set(c"memroy", c"1"));
    rejects!(gpu, 1, "whole number", strict_cuda_set(c"memory", c"lots"));
    rejects!(gpu, 1, "calls:n:code", strict_cuda_set(c"fail", c"*:0:2"));
}

#[test]
fn the_guard_fails_the_test_on_a_violation_or_leak() {
    let cases: [(&str, fn()); 6] = [
        ("not a live event", || assert_eq!(cu!(cuEventQuery(5)), 400)),
        ("handles=1", || _ = create(G)),
        ("reservations=1", || _ = reserve(G)),
        ("abandoned=1", || _ = get!(cuEventCreate(2))),
        ("context_retains=1", || _ = get!(cuDevicePrimaryCtxRetain(0))),
        ("thread_changes=1", || ok!(cuThreadExchangeStreamCaptureMode([2_u32].as_mut_ptr()))),
    ];
    for (words, mistake) in cases {
        let panic = catch_unwind(|| Gpu::new().on_device(0, mistake)).unwrap_err();
        assert!(panic.downcast_ref::<String>().unwrap().contains(words), "{words}");
    }
}

#[test]
fn calls_can_be_found_by_name_and_version() {
    let _gpu = Gpu::new();
    // SAFETY: the name resolves to the test driver, which is already loaded.
    let library = unsafe { libloading::Library::new("libcuda.so.1") }.unwrap();
    for (name, version, symbol) in [
        (c"cuMemGetInfo", 12000, "cuMemGetInfo_v2"),
        (c"cuStreamGetCaptureInfo", 12000, "cuStreamGetCaptureInfo_v2"),
        (c"cuStreamGetCaptureInfo", 12030, "cuStreamGetCaptureInfo_v3"),
    ] {
        let (mut found, mut missing) = (0_usize, 9_u32);
        ok!(cuGetProcAddress_v2(name, &raw mut found, version, 0, &raw mut missing));
        // SAFETY: only the symbol's address is used.
        assert_eq!((found, missing), (*unsafe { library.get::<usize>(symbol) }.unwrap(), 0));
    }
}
