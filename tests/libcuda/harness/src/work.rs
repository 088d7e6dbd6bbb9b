//! Playing the application: streams, kernels, events and graphs.

use std::ffi::c_void;

use crate::Gpu;
use crate::gpu::Owned;
use crate::raw::{must, quietly};

/// A `CUstream`, whoever made it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stream(pub usize);

impl Stream {
    /// The legacy stream of the current context, or else of device 0.
    pub const LEGACY: Self = Self(1);
    /// The calling thread's default stream there.
    pub const PER_THREAD: Self = Self(2);

    /// Wraps a handle.
    pub fn from_ptr<T>(stream: *mut T) -> Self {
        Self(stream as usize)
    }

    /// The handle.
    pub fn as_ptr(self) -> *mut c_void {
        self.0 as *mut c_void
    }

    pub(crate) fn is_built_in(self) -> bool {
        self.0 <= Self::PER_THREAD.0
    }
}

/// A `CUevent`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event(pub usize);

/// A `CUgraphExec`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Graph(pub usize);

/// `CUstreamCaptureMode`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CaptureMode {
    /// Forbids unsafe calls on every thread in the default mode.
    Global,
    /// Forbids them on the capturing thread.
    ThreadLocal,
    /// Forbids none.
    Relaxed,
}

/// The step of the pattern that a seed stands for. It is odd, so a shift by under 16 GiB shows.
const STEP: u32 = 0x9e37_79b1;

impl Gpu {
    /// A device's primary context, which the guard keeps retained from now on.
    pub fn context(&self, device: u32) -> usize {
        let mut owned = self.owned();
        if let Some(&(_, context)) = owned.iter().find(|(object, _)| *object == Owned::Context(device)) {
            return context;
        }
        let mut context = 0;
        must!(self, cuInit(0));
        must!(self, cuDevicePrimaryCtxRetain(&raw mut context, device));
        owned.push((Owned::Context(device), context));
        context
    }

    /// This thread's current context.
    pub fn current_context(&self) -> Option<usize> {
        let mut context = 0_usize;
        quietly!(cuCtxGetCurrent(&raw mut context));
        (context != 0).then_some(context)
    }

    /// Runs `body` with a device's context current.
    pub fn on_device<T>(&self, device: u32, body: impl FnOnce() -> T) -> T {
        self.in_context(self.context(device), body)
    }

    fn in_context<T>(&self, context: usize, body: impl FnOnce() -> T) -> T {
        must!(self, cuCtxPushCurrent_v2(context));
        let result = body();
        must!(self, cuCtxPopCurrent_v2(0));
        result
    }

    fn context_of(&self, stream: Stream) -> usize {
        if stream.is_built_in() {
            return self.current_context().unwrap_or_else(|| self.context(0));
        }
        let mut context = 0_usize;
        must!(self, cuStreamGetCtx(stream.0, &raw mut context));
        context
    }

    pub(crate) fn in_context_of<T>(&self, stream: Stream, body: impl FnOnce() -> T) -> T {
        self.in_context(self.context_of(stream), body)
    }

    /// Takes charge of an object in a stream's context, and keeps that context alive for it.
    fn adopt(&self, object: Owned, stream: Stream) {
        let mut device = 0_u32;
        self.in_context_of(stream, || must!(self, cuCtxGetDevice(&raw mut device)));
        let context = self.context(device);
        self.owned().push((object, context));
    }

    fn create_stream(&self, device: u32, flags: u32) -> Stream {
        let mut stream = 0_usize;
        self.on_device(device, || must!(self, cuStreamCreate(&raw mut stream, flags)));
        self.adopt(Owned::Stream(stream), Stream(stream));
        Stream(stream)
    }

    /// A new non-blocking stream on device 0. Like all that the guard makes, it is destroyed with the guard.
    pub fn stream(&self) -> Stream {
        self.stream_on(0)
    }

    /// A new non-blocking stream on this device.
    pub fn stream_on(&self, device: u32) -> Stream {
        self.create_stream(device, 1)
    }

    /// A new stream on device 0 that is ordered against the legacy stream.
    pub fn blocking_stream(&self) -> Stream {
        self.create_stream(0, 0)
    }

    /// Destroys one of the guard's streams early. The next stream made gets its handle.
    pub fn destroy_stream(&self, stream: Stream) {
        self.destroy(Owned::Stream(stream.0));
    }

    /// Memory from `cuMemAlloc` on device 0.
    pub fn alloc(&self, bytes: u64) -> u64 {
        let mut address = 0_u64;
        self.on_device(0, || {
            must!(self, cuMemAlloc_v2(&raw mut address, bytes));
            self.adopt(Owned::Allocation(address), Stream::LEGACY);
        });
        address
    }

    /// Queues a kernel that touches nothing.
    pub fn noop(&self, stream: Stream) {
        self.in_context_of(stream, || must!(self, strict_cuda_launch_noop(stream.0)));
    }

    /// Queues a kernel that reads a range.
    pub fn read(&self, stream: Stream, address: u64, bytes: u64) {
        self.in_context_of(stream, || must!(self, strict_cuda_access(stream.0, address, bytes, 0)));
    }

    /// Queues a kernel that counts as writing a range, but leaves its contents.
    pub fn write(&self, stream: Stream, address: u64, bytes: u64) {
        self.in_context_of(stream, || must!(self, strict_cuda_access(stream.0, address, bytes, 1)));
    }

    /// Queues a kernel that fills a range with a pattern that depends on `seed` and on the offset in the
    /// range. Gigabytes cost no more than kilobytes.
    pub fn fill(&self, stream: Stream, address: u64, bytes: u64, seed: u32) {
        self.in_context_of(stream, || must!(self, strict_cuda_fill(stream.0, address, bytes, seed, STEP)));
    }

    /// Queues a kernel that reads a range. Anything but [`fill`](Self::fill)'s pattern is a violation.
    pub fn check(&self, stream: Stream, address: u64, bytes: u64, seed: u32) {
        self.in_context_of(stream, || must!(self, strict_cuda_expect(stream.0, address, bytes, seed, STEP)));
    }

    /// Queues a copy from the host.
    pub fn upload(&self, stream: Stream, address: u64, data: &[u8]) {
        self.in_context_of(stream, || {
            must!(self, cuMemcpyHtoDAsync_v2(address, data.as_ptr(), data.len(), stream.0))
        });
    }

    /// Copies to the host in a stream's order, which waits for that stream.
    pub fn download(&self, stream: Stream, address: u64, bytes: usize) -> Vec<u8> {
        let mut data = vec![0_u8; bytes];
        self.in_context_of(stream, || {
            must!(self, cuMemcpyDtoHAsync_v2(data.as_mut_ptr(), address, bytes, stream.0))
        });
        data
    }

    /// The host waits for a stream, and so has seen its work finish.
    pub fn synchronize(&self, stream: Stream) {
        self.in_context_of(stream, || must!(self, cuStreamSynchronize(stream.0)));
    }

    /// The host waits for a device.
    pub fn synchronize_device(&self, device: u32) {
        self.on_device(device, || must!(self, cuCtxSynchronize()));
    }

    /// Whether the stream's work has finished. If so, the host has now seen that.
    pub fn is_idle(&self, stream: Stream) -> bool {
        let code = self.in_context_of(stream, || quietly!(cuStreamQuery(stream.0)));
        assert!(matches!(code, 0 | 600), "cuStreamQuery gave {code}");
        code == 0
    }

    /// A new event, recorded on `stream`.
    pub fn record(&self, stream: Stream) -> Event {
        let mut event = 0_usize;
        self.in_context_of(stream, || {
            must!(self, cuEventCreate(&raw mut event, 2));
            must!(self, cuEventRecord(event, stream.0));
        });
        self.adopt(Owned::Event(event), stream);
        Event(event)
    }

    /// Makes the stream's later work wait for an event.
    pub fn wait(&self, stream: Stream, event: Event) {
        self.in_context_of(stream, || must!(self, cuStreamWaitEvent(stream.0, event.0, 0)));
    }

    /// Makes the later work of `then` wait for the work of `first` so far. In a capture this forks or joins.
    pub fn order(&self, first: Stream, then: Stream) {
        let event = self.record(first);
        self.wait(then, event);
        self.destroy(Owned::Event(event.0));
    }

    /// Begins a capture.
    pub fn begin_capture(&self, stream: Stream, mode: CaptureMode) {
        self.in_context_of(stream, || must!(self, cuStreamBeginCapture_v2(stream.0, mode as u32)));
    }

    /// Ends a capture and instantiates its graph. The error is the `CUresult`: 901 if it was invalidated.
    pub fn end_capture(&self, stream: Stream) -> Result<Graph, u32> {
        let (mut graph, mut executable) = (0_usize, 0_usize);
        self.in_context_of(stream, || match quietly!(cuStreamEndCapture(stream.0, &raw mut graph)) {
            0 => {
                must!(self, cuGraphInstantiateWithFlags(&raw mut executable, graph, 0));
                must!(self, cuGraphDestroy(graph));
                self.adopt(Owned::Graph(executable), stream);
                Ok(Graph(executable))
            }
            code => Err(code),
        })
    }

    /// Queues a replay.
    pub fn launch(&self, graph: Graph, stream: Stream) {
        self.in_context_of(stream, || must!(self, cuGraphLaunch(graph.0, stream.0)));
    }

    /// Destroys a graph early.
    pub fn destroy_graph(&self, graph: Graph) {
        self.destroy(Owned::Graph(graph.0));
    }
}
