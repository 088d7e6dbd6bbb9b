use crate::*;

#[test]
fn calls_need_init_and_a_device() {
    let gpu = Gpu::new();
    let mut out = 0_u64;
    assert_eq!(cu!(cuDeviceGetCount(&raw mut out)), 3);
    gpu.set_devices(0);
    assert_eq!((cu!(cuInit(0)), cu!(cuDeviceGetCount(&raw mut out))), (100, 3));
    gpu.set_devices(2);
    ok!(cuInit(0));
    assert_eq!((get!(cuDeviceGetCount()), cu!(cuDeviceGet(&raw mut out, 2))), (2, 101));
}

#[test]
fn a_device_may_lack_vmm() {
    let gpu = Bound::new();
    assert_eq!(get!(cuDeviceGetAttribute(102, 0)), 1);
    gpu.set_vmm(false);
    let mut out = 0_u64;
    assert_eq!(
        (get!(cuDeviceGetAttribute(102, 0)), cu!(cuMemAddressReserve(&raw mut out, G, 0, 0, 0))),
        (0, 801)
    );
}

#[test]
fn retaining_does_not_make_a_context_current() {
    let gpu = Gpu::new();
    let (stream, mut out) = (gpu.stream(), 0_u64);
    assert_eq!(gpu.current_context(), None);
    rejects!(gpu, 201, "no context", cuEventCreate(&raw mut out, 2));
    rejects!(gpu, 201, "no context", cuMemCreate(&raw mut out, G, prop(0).as_ptr(), 0));
    rejects!(gpu, 201, "no context", cuMemGetInfo_v2(&raw mut out, &raw mut out));
    rejects!(gpu, 201, "no context", cuStreamQuery(stream.0));
    ok!(cuStreamGetCtx(stream.0, &raw mut out));
    assert_eq!(out as usize, gpu.context(0));
}

#[test]
fn each_thread_has_a_stack() {
    let gpu = Gpu::new();
    gpu.set_devices(3);
    let [a, b, c] = [0, 1, 2].map(|device| gpu.context(device));
    ok!(cuCtxPushCurrent_v2(a));
    ok!(cuCtxPushCurrent_v2(b));
    ok!(cuCtxSetCurrent(c));
    assert_eq!(std::thread::scope(|scope| scope.spawn(|| gpu.current_context()).join().unwrap()), None);
    assert_eq!([get!(cuCtxPopCurrent_v2()), get!(cuCtxPopCurrent_v2())], [c as u64, a as u64]);
    rejects!(gpu, 201, "empty", cuCtxPopCurrent_v2(0));
    rejects!(gpu, 201, "not a context", cuCtxPushCurrent_v2(0));
}

#[test]
fn the_last_release_destroys_streams_but_not_vmm_memory() {
    let gpu = Gpu::new();
    gpu.allow_leaks();
    ok!(cuInit(0));
    ok!(cuCtxSetCurrent(get!(cuDevicePrimaryCtxRetain(0))));
    let (stream, handle) = (get!(cuStreamCreate(1)), create(G));
    ok!(cuDevicePrimaryCtxRelease_v2(0));
    assert_eq!(gpu.get("abandoned"), 1);
    rejects!(gpu, 709, "last reference", cuMemRelease(handle));
    rejects!(gpu, 201, "more often", cuDevicePrimaryCtxRelease_v2(0));
    get!(cuDevicePrimaryCtxRetain(0));
    rejects!(gpu, 400, "not a live stream", cuStreamQuery(stream));
    ok!(cuMemRelease(handle));
}

#[test]
fn a_reset_loss_or_shutdown_is_not_the_callers_fault() {
    type Ending = fn(&Gpu);
    let endings: [(u32, Ending); 3] =
        [(709, |_| ok!(cuDevicePrimaryCtxReset_v2(0))), (700, Gpu::lose_context), (4, Gpu::shut_down)];
    for (code, end) in endings {
        let gpu = Gpu::new();
        ok!(cuCtxSetCurrent(gpu.context(0)));
        let (handle, event) = (create(G), gpu.record(gpu.stream()));
        end(&gpu);
        assert_eq!(
            [cu!(cuMemRelease(handle)), cu!(cuEventQuery(event.0)), cu!(cuCtxSynchronize())],
            [code; 3]
        );
    }
}
