//! The driver's calls. Where `cuda.h` renames a call to a versioned symbol, only that symbol exists.

use std::ffi::c_char;

use crate::abi::{AccessDesc, AllocationProp, Handle, HostFn, IpcHandle, LaunchConfig, Location, Ptr};
use crate::callbacks::{Callback, UserObject};
use crate::capture::Mode;
use crate::clock::Clock;
use crate::context::context_handle;
use crate::driver::{Driver, Needs};
use crate::entry;
use crate::faults::unversioned;
use crate::memory::pool_handle;
use crate::status::{self, Code, Result, refuse, require};
use crate::stream::Kind;
use crate::work::{Span, Work};

/// Exports each call behind the checks that it `Needs`, and lists it for `cuGetProcAddress`.
macro_rules! calls {
    ($driver:ident; $($needs:ident $name:ident $arguments:tt $body:block)*) => {
        $(
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name $arguments -> Code {
                entry::call(stringify!($name), Needs::$needs, |#[allow(unused)] $driver| $body)
            }
        )*

        /// Later versions of a call come later.
        const CALLS: &[(&str, *const ())] = &[$((stringify!($name), $name as *const ())),*];
    };
}

calls! { d;
    Nothing cuInit(flags: u32) {
        require!(flags == 0, "flags must be 0");
        if d.settings.devices == 0 {
            refuse!(NO_DEVICE);
        }
        entry::watch_process();
        d.initialised = true;
        Ok(())
    }
    Nothing cuDriverGetVersion(out: Ptr<i32>) { out.set(d.settings.driver_version) }
    Nothing cuGetProcAddress(name: Ptr<c_char>, out: Ptr<usize>, version: i32, _flags: u64) {
        match lookup(d, &name.text()?, version) {
            Some(function) => out.set(function),
            None => refuse!(NOT_FOUND),
        }
    }
    Nothing cuGetProcAddress_v2(name: Ptr<c_char>, out: Ptr<usize>, version: i32, _flags: u64, missing: Ptr<u32>) {
        let function = lookup(d, &name.text()?, version);
        missing.offer(function.is_none().into())?;
        out.set(function.unwrap_or(0))
    }

    Init cuDeviceGetCount(out: Ptr<i32>) { out.set(d.settings.devices as i32) }
    Init cuDeviceGet(out: Ptr<i32>, ordinal: i32) { out.set(d.device(ordinal)? as i32) }
    Init cuDeviceGetName(out: Ptr<c_char>, capacity: i32, device: i32) {
        d.device(device)?;
        out.set_text("Strict test device", capacity.max(0) as usize)
    }
    Init cuDeviceGetUuid(out: Ptr<[u8; 16]>, device: i32) { out.set(d.uuid(device)?) }
    Init cuDeviceGetUuid_v2(out: Ptr<[u8; 16]>, device: i32) { out.set(d.uuid(device)?) }
    Init cuDeviceTotalMem_v2(out: Ptr<u64>, device: i32) { d.device(device).and_then(|_| out.set(d.settings.memory)) }
    Init cuDeviceGetAttribute(out: Ptr<i32>, attribute: u32, device: i32) {
        d.device(device)?;
        out.set(d.attribute(attribute)?)
    }
    Init cuDeviceCanAccessPeer(out: Ptr<i32>, device: i32, peer: i32) {
        out.set(d.are_peers(d.device(device)?, d.device(peer)?).into())
    }

    Health cuDevicePrimaryCtxRetain(out: Ptr<Handle>, device: i32) { out.set(d.retain_context(d.device(device)?)) }
    Init cuDevicePrimaryCtxRelease_v2(device: i32) { d.release_context(d.device(device)?) }
    Init cuDevicePrimaryCtxReset_v2(device: i32) { d.device(device).map(|device| d.reset_context(device)) }
    Init cuDevicePrimaryCtxGetState(device: i32, flags: Ptr<u32>, active: Ptr<i32>) {
        flags.set(0)?;
        active.set(d.contexts[d.device(device)?].active.into())
    }
    Init cuCtxPushCurrent_v2(context: Handle) { d.push_context(context) }
    Init cuCtxPopCurrent_v2(out: Ptr<Handle>) { out.offer(d.pop_context()?) }
    Init cuCtxSetCurrent(context: Handle) { d.set_context(context) }
    Init cuCtxGetCurrent(out: Ptr<Handle>) { out.set(d.thread().contexts.last().copied().map_or(0, context_handle)) }
    Init cuCtxGetDevice(out: Ptr<i32>) {
        // Programs ask this to learn whether there is a context, so none is no violation.
        match d.thread().contexts.last() {
            Some(&device) => out.set(device as i32),
            None => refuse!(INVALID_CONTEXT),
        }
    }
    Context cuCtxSynchronize() { d.synchronize_context() }
    Context cuCtxRecordEvent(context: Handle, event: Handle) { d.record_context(context, event) }
    Context cuCtxEnablePeerAccess(peer: Handle, flags: u32) { d.enable_peer(peer, flags) }
    Context cuCtxGetStreamPriorityRange(least: Ptr<i32>, greatest: Ptr<i32>) { least.offer(0).and(greatest.offer(-5)) }

    Vmm cuMemGetAllocationGranularity(out: Ptr<u64>, prop: Ptr<AllocationProp>, option: u32) {
        out.set(d.granularity(&prop.get()?, option)?)
    }
    Vmm cuMemAddressReserve(out: Ptr<u64>, len: u64, alignment: u64, hint: u64, flags: u64) {
        out.set(d.reserve(len, alignment, hint, flags)?)
    }
    Vmm cuMemAddressFree(address: u64, len: u64) { d.memory.free_addresses(Span { address, len }) }
    Vmm cuMemCreate(out: Ptr<Handle>, len: u64, prop: Ptr<AllocationProp>, flags: u64) {
        out.set(d.create(len, prop.get()?, flags)?)
    }
    Vmm cuMemRelease(handle: Handle) { d.memory.release(handle) }
    Vmm cuMemMap(address: u64, len: u64, offset: u64, handle: Handle, flags: u64) {
        d.map(Span { address, len }, offset, handle, flags)
    }
    Vmm cuMemUnmap(address: u64, len: u64) { d.unmap(Span { address, len }) }
    Vmm cuMemSetAccess(address: u64, len: u64, grants: Ptr<AccessDesc>, count: usize) {
        d.set_access(Span { address, len }, grants.slice(count)?)
    }
    Vmm cuMemGetAccess(out: Ptr<u64>, location: Ptr<Location>, address: u64) { out.set(d.access(location.get()?, address)?) }
    Vmm cuMemRetainAllocationHandle(out: Ptr<Handle>, address: u64) { out.set(d.memory.retain(address)?) }
    Vmm cuMemGetAllocationPropertiesFromHandle(out: Ptr<AllocationProp>, handle: Handle) {
        out.set(d.memory.properties(handle)?)
    }
    Vmm cuMemExportToShareableHandle(out: Ptr<i32>, handle: Handle, kind: u32, flags: u64) {
        out.set(d.export(handle, kind, flags)?)
    }
    Vmm cuMemImportFromShareableHandle(out: Ptr<Handle>, fd: usize, kind: u32) { out.set(d.import(fd, kind)?) }
    Context cuMemGetAddressRange_v2(base: Ptr<u64>, len: Ptr<u64>, address: u64) {
        let span = d.memory.address_range(address)?;
        base.offer(span.address).and(len.offer(span.len))
    }
    Health cuPointerGetAttribute(out: Ptr<u8>, attribute: u32, address: u64) {
        out.copy_from(&d.memory.pointer_attribute(attribute, address)?)
    }
    NoCapture cuMemGetInfo_v2(free: Ptr<u64>, total: Ptr<u64>) {
        let device = d.current_device()?;
        free.offer(d.memory.free_bytes(device, &d.settings)).and(total.offer(d.settings.memory))
    }

    NoCapture cuMemAlloc_v2(out: Ptr<u64>, len: u64) { out.set(d.allocate(len)?) }
    NoCapture cuMemFree_v2(address: u64) { d.free(address) }
    NoCapture cuMemAllocHost_v2(out: Ptr<u64>, len: u64) { out.set(d.memory.allocate_pinned(len)?) }
    NoCapture cuMemHostAlloc(out: Ptr<u64>, len: u64, _flags: u32) { out.set(d.memory.allocate_pinned(len)?) }
    NoCapture cuMemFreeHost(address: u64) { d.memory.free_pinned(address) }
    Context cuMemAllocAsync(out: Ptr<u64>, len: u64, stream: Handle) { out.set(d.allocate_async(len, stream)?) }
    Context cuMemFreeAsync(address: u64, stream: Handle) { d.free_async(address, stream) }
    Health cuDeviceGetDefaultMemPool(out: Ptr<Handle>, device: i32) { out.set(pool_handle(d.device(device)?)) }
    Health cuDeviceGetMemPool(out: Ptr<Handle>, device: i32) { out.set(pool_handle(d.device(device)?)) }
    Health cuMemPoolGetAttribute(pool: Handle, attribute: u32, out: Ptr<u64>) {
        out.set(d.memory.pool_attribute(pool, attribute)?)
    }
    Health cuMemPoolSetAttribute(pool: Handle, attribute: u32, value: Ptr<u64>) {
        // The reuse policies are ints, and change nothing in a pool that never reuses addresses early.
        if (1..=3).contains(&attribute) { Ok(()) } else { d.memory.set_pool_attribute(pool, attribute, value.get()?) }
    }
    Health cuMemPoolTrimTo(pool: Handle, keep: u64) { d.memory.trim_pool(pool, keep) }

    Context cuIpcGetMemHandle(out: Ptr<IpcHandle>, address: u64) { out.set(d.legacy_handle(address)?) }
    NoCapture cuIpcOpenMemHandle_v2(out: Ptr<u64>, handle: IpcHandle, flags: u32) { out.set(d.open_legacy(handle, flags)?) }
    NoCapture cuIpcCloseMemHandle(address: u64) { d.close_legacy(address) }
    Context cuIpcGetEventHandle(out: Ptr<IpcHandle>, event: Handle) { out.set(d.event_handle(event)?) }
    Context cuIpcOpenEventHandle(out: Ptr<Handle>, handle: IpcHandle) { out.set(d.open_event(handle)?) }

    Context cuMemcpyDtoDAsync_v2(to: u64, from: u64, len: u64, stream: Handle) { d.copy(to, from, len, stream, false) }
    Context cuMemcpyDtoD_v2(to: u64, from: u64, len: u64) { d.copy(to, from, len, 0, false) }
    Context cuMemcpyPeerAsync(to: u64, to_context: Handle, from: u64, from_context: Handle, len: u64, stream: Handle) {
        d.device_of_context(to_context).and(d.device_of_context(from_context))?;
        d.copy(to, from, len, stream, true)
    }
    Context cuMemcpyHtoDAsync_v2(to: u64, from: Ptr<u8>, len: u64, stream: Handle) { d.upload(to, &from, len, stream) }
    NoCapture cuMemcpyHtoD_v2(to: u64, from: Ptr<u8>, len: u64) { d.upload_and_wait(to, &from, len) }
    Context cuMemcpyDtoHAsync_v2(to: Ptr<u8>, from: u64, len: u64, stream: Handle) { d.download(&to, from, len, stream, true) }
    NoCapture cuMemcpyDtoH_v2(to: Ptr<u8>, from: u64, len: u64) { d.download(&to, from, len, 0, false) }
    Context cuMemcpyAsync(to: Ptr<u8>, from: Ptr<u8>, len: u64, stream: Handle) { d.copy_any(&to, &from, len, Some(stream)) }
    NoCapture cuMemcpy(to: Ptr<u8>, from: Ptr<u8>, len: u64) { d.copy_any(&to, &from, len, None) }
    Context cuMemsetD8Async(to: u64, value: u8, count: u64, stream: Handle) {
        d.memset(to, u32::from_le_bytes([value; 4]), 1, count, stream)
    }
    Context cuMemsetD8_v2(to: u64, value: u8, count: u64) { d.memset(to, u32::from_le_bytes([value; 4]), 1, count, 0) }
    Context cuMemsetD32Async(to: u64, value: u32, count: u64, stream: Handle) { d.memset(to, value, 4, count, stream) }
    Context cuMemsetD32_v2(to: u64, value: u32, count: u64) { d.memset(to, value, 4, count, 0) }

    Context cuStreamCreate(out: Ptr<Handle>, flags: u32) { out.set(d.create_stream(flags, 0)?) }
    Context cuStreamCreateWithPriority(out: Ptr<Handle>, flags: u32, priority: i32) { out.set(d.create_stream(flags, priority)?) }
    Context cuStreamDestroy_v2(stream: Handle) { d.destroy_stream(stream) }
    Health cuStreamGetId(stream: Handle, out: Ptr<u64>) { out.set(d.stream_id(stream)?) }
    Health cuStreamGetCtx(stream: Handle, out: Ptr<Handle>) { out.set(context_handle(d.stream(stream)?.device)) }
    Health cuStreamGetFlags(stream: Handle, out: Ptr<u32>) { out.set((d.stream(stream)?.kind == Kind::NonBlocking).into()) }
    Health cuStreamGetPriority(stream: Handle, out: Ptr<i32>) { out.set(d.stream(stream)?.priority) }
    NoCapture cuStreamQuery(stream: Handle) { d.work_of(stream).and_then(|work| d.query(&work)) }
    NoCapture cuStreamSynchronize(stream: Handle) { d.work_of(stream).map(|work| d.awaited = Some(work)) }
    Context cuStreamWaitEvent(stream: Handle, event: Handle, flags: u32) { d.wait_event(stream, event, flags) }
    Context cuLaunchHostFunc(stream: Handle, function: Option<HostFn>, data: usize) {
        d.submit(stream, Work::Host(Callback::new(function, data)?))
    }

    Context cuEventCreate(out: Ptr<Handle>, flags: u32) { out.set(d.create_event(flags)?) }
    Context cuEventDestroy_v2(event: Handle) { d.events.remove(event).map(drop) }
    Context cuEventRecord(event: Handle, stream: Handle) { d.record(event, stream) }
    Context cuEventRecordWithFlags(event: Handle, stream: Handle, flags: u32) {
        if flags != 0 {
            refuse!(NOT_SUPPORTED);
        }
        d.record(event, stream)
    }
    NoCapture cuEventQuery(event: Handle) { d.work_before(event).and_then(|work| d.query(&work)) }
    NoCapture cuEventSynchronize(event: Handle) { d.work_before(event).map(|work| d.awaited = Some(work)) }
    NoCapture cuEventElapsedTime(out: Ptr<f32>, start: Handle, end: Handle) { out.set(d.elapsed_ms(start, end)?) }
    NoCapture cuEventElapsedTime_v2(out: Ptr<f32>, start: Handle, end: Handle) { out.set(d.elapsed_ms(start, end)?) }

    Context cuStreamBeginCapture_v2(stream: Handle, mode: u32) { d.begin_capture(stream, Mode::from_raw(mode)?) }
    Context cuStreamEndCapture(stream: Handle, out: Ptr<Handle>) { out.set(0).and_then(|()| out.set(d.end_capture(stream)?)) }
    Health cuStreamIsCapturing(stream: Handle, out: Ptr<u32>) { out.set(d.capture_info(stream)?.status) }
    Health cuStreamGetCaptureInfo_v2(
        stream: Handle, status: Ptr<u32>, id: Ptr<u64>, graph: Ptr<Handle>, nodes: Ptr<usize>, count: Ptr<usize>
    ) {
        capture_info(d, stream, status, id, graph, &[nodes, count])
    }
    Health cuStreamGetCaptureInfo_v3(
        stream: Handle, status: Ptr<u32>, id: Ptr<u64>, graph: Ptr<Handle>, nodes: Ptr<usize>, edges: Ptr<usize>,
        count: Ptr<usize>
    ) {
        capture_info(d, stream, status, id, graph, &[nodes, edges, count])
    }
    Init cuThreadExchangeStreamCaptureMode(mode: Ptr<u32>) {
        mode.set(std::mem::replace(&mut d.thread().capture_mode, Mode::from_raw(mode.get()?)?) as u32)
    }

    Context cuGraphInstantiateWithFlags(out: Ptr<Handle>, graph: Handle, _flags: u64) { out.set(d.instantiate(graph)?) }
    Context cuGraphUpload(executable: Handle, stream: Handle) { d.usable(stream).and(d.executables.get(executable).map(drop)) }
    Context cuGraphLaunch(executable: Handle, stream: Handle) { d.launch_graph(executable, stream) }
    Health cuGraphExecDestroy(executable: Handle) { d.destroy_executable(executable) }
    Health cuGraphDestroy(graph: Handle) { d.destroy_graph(graph) }
    Health cuGraphGetNodes(graph: Handle, nodes: Ptr<Handle>, count: Ptr<usize>) {
        if nodes.address() != 0 {
            refuse!(NOT_SUPPORTED);
        }
        count.set(d.graphs.get(graph)?.nodes.len())
    }
    Health cuUserObjectCreate(out: Ptr<Handle>, data: usize, destructor: Option<HostFn>, references: u32, flags: u32) {
        require!(references > 0 && flags == 1, "a user object needs a reference and the flag NO_DESTRUCTOR_SYNC");
        let destructor = Callback::new(destructor, data)?;
        out.set(d.user_objects.insert(UserObject { references: references.into(), destructor }))
    }
    Health cuUserObjectRetain(object: Handle, count: u32) {
        d.user_objects.get_mut(object).map(|object| object.references += u64::from(count))
    }
    Health cuUserObjectRelease(object: Handle, count: u32) { d.release_user_object(object, count.into(), &Clock::default()) }
    Health cuGraphRetainUserObject(graph: Handle, object: Handle, count: u32, flags: u32) {
        d.give_to_graph(graph, object, count, flags == 1)
    }

    Context cuModuleLoadData(out: Ptr<Handle>, ptx: Ptr<c_char>) { out.set(d.load_module(ptx.text()?)?) }
    Context cuModuleLoadDataEx(out: Ptr<Handle>, ptx: Ptr<c_char>, _count: u32, _options: usize, _values: usize) {
        out.set(d.load_module(ptx.text()?)?)
    }
    Context cuModuleLoad(out: Ptr<Handle>, path: Ptr<c_char>) {
        let Ok(ptx) = std::fs::read_to_string(path.text()?) else { refuse!(NOT_FOUND) };
        out.set(d.load_module(ptx)?)
    }
    Context cuModuleUnload(module: Handle) { d.modules.remove(module).map(drop) }
    Health cuModuleGetFunction(out: Ptr<Handle>, module: Handle, name: Ptr<c_char>) { out.set(d.function(module, &name.text()?)?) }
    Context cuLaunchKernel(
        function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        _shared: u32, stream: Handle, arguments: Ptr<usize>, extra: usize
    ) {
        if extra != 0 {
            refuse!(NOT_SUPPORTED);
        }
        d.launch(function, [grid_x, grid_y, grid_z], [block_x, block_y, block_z], stream, &arguments)
    }
    Context cuLaunchKernelEx(config: Ptr<LaunchConfig>, function: Handle, arguments: Ptr<usize>, extra: usize) {
        if extra != 0 {
            refuse!(NOT_SUPPORTED);
        }
        let LaunchConfig { grid, block, stream, .. } = config.get()?;
        d.launch(function, grid, block, stream, &arguments)
    }
}

/// Nodes have no handles here, so the list of `dependencies` is always empty.
fn capture_info(
    d: &mut Driver,
    stream: Handle,
    status: Ptr<u32>,
    id: Ptr<u64>,
    graph: Ptr<Handle>,
    dependencies: &[Ptr<usize>],
) -> Result {
    let info = d.capture_info(stream)?;
    dependencies.iter().try_for_each(|out| out.offer(0))?;
    status.set(info.status).and(id.offer(info.id)).and(graph.offer(info.graph))
}

/// The latest form of a call that a program built for `version` knows.
fn lookup(d: &Driver, name: &str, version: i32) -> Option<usize> {
    let too_new = |symbol| match symbol {
        "cuStreamGetCaptureInfo_v3" => version < 12030,
        "cuGetProcAddress_v2" => version < 12000,
        "cuCtxRecordEvent" => version < 12050 || !d.settings.has_context_events(),
        _ => false,
    };
    let messages =
        [("cuGetErrorName", cuGetErrorName as *const ()), ("cuGetErrorString", cuGetErrorString as _)];
    let found =
        CALLS.iter().chain(&messages).rfind(|&&(symbol, _)| unversioned(symbol) == name && !too_new(symbol));
    found.map(|&(_, function)| function as usize)
}

/// Works in any state and never fails on purpose, since it is called while reporting a failure.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetErrorName(code: Code, out: Ptr<*const u8>) -> Code {
    let name = status::name(code);
    match (out.set(name.map_or(std::ptr::null(), str::as_ptr)), name) {
        (Ok(()), Some(_)) => status::SUCCESS,
        _ => status::INVALID_VALUE,
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetErrorString(code: Code, out: Ptr<*const u8>) -> Code {
    // SAFETY: the same contract.
    unsafe { cuGetErrorName(code, out) }
}
