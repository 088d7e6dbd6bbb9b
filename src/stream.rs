//! Streams, and points in their work.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::RwLock;

use crate::driver::fork::Process;
use crate::driver::{Event, Queue};
use crate::error::{DriverError, Error, Result};

/// A queue of device work. Clones are the same stream.
///
/// The heap fences a stream long after a block was freed on it, so a `Stream` keeps its CUDA stream
/// alive. Make one `Stream` for each CUDA stream and clone it: two would be treated as two streams,
/// which is safe but shares memory less well.
///
/// The streams of a host or sim heap come from [`Heap::new_stream`](crate::Heap::new_stream). They
/// are a model, and have work only after [`model_work`](Self::model_work).
#[derive(Clone, Debug)]
pub struct Stream(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    id: u64,
    queue: Queue,
    /// The handle may be gone by the time of a late fence, so each free records one.
    eager: bool,
    process: Process,
    /// Once retired, the end of all its work. Read-locked while the handle is in use.
    last_event: RwLock<Option<Event>>,
}

/// A point in a stream's work, from [`Stream::fence`].
#[derive(Clone, Debug)]
pub struct Fence {
    event: Event,
    process: Process,
}

impl Stream {
    pub(crate) fn new(queue: Queue, eager: bool) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let id = NEXT_ID.fetch_add(1, Relaxed);
        Self(Arc::new(Inner { id, queue, eager, process: Process::current(), last_event: RwLock::new(None) }))
    }

    /// A number that no other stream of this process has, by which events and snapshots name it.
    #[inline]
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// Marks the work queued so far. Fails while the stream is being captured.
    pub fn fence(&self) -> Result<Fence> {
        self.ensure_same_process()?;
        Ok(Fence { event: self.record()?, process: self.0.process })
    }

    /// Makes later work on this stream wait, on the device, for `fence`.
    pub fn wait(&self, fence: &Fence) -> Result<()> {
        let event = fence.event()?;
        self.while_alive(|| self.0.queue.wait(event))
    }

    /// Blocks until the work queued so far has completed.
    pub fn synchronize(&self) -> Result<()> {
        self.ensure_same_process()?;
        let last_event = self.0.last_event.read_recursive();
        Ok(last_event.as_ref().map_or_else(|| self.0.queue.synchronize(), Event::synchronize)?)
    }

    /// Notes that a modelled stream has work, which completes only when something waits for it.
    /// Does nothing to a CUDA stream.
    #[inline]
    pub fn model_work(&self) {
        match &self.0.queue {
            Queue::Model(queue) => queue.queue_work(),
            #[cfg(feature = "cuda")]
            Queue::Cuda(_) => {}
        }
    }

    /// Fences the stream for the last time. From then on its handle is not touched, so an adopted one
    /// may be destroyed. Its blocks stay valid and can be freed; nothing more can be queued on it.
    pub fn retire(&self) -> Result<()> {
        self.ensure_same_process()?;
        let mut last_event = self.0.last_event.write();
        if last_event.is_none() {
            *last_event = Some(self.0.queue.record()?);
        }
        Ok(())
    }

    fn ensure_same_process(&self) -> Result<()> {
        if self.0.process.is_current() { Ok(()) } else { Err(Error::Forked) }
    }

    /// Runs calls that queue work, unless the stream is retired.
    pub(crate) fn while_alive<T>(&self, calls: impl FnOnce() -> Result<T, DriverError>) -> Result<T> {
        self.ensure_same_process()?;
        match *self.0.last_event.read_recursive() {
            None => Ok(calls()?),
            Some(_) => Err(Error::RetiredStream),
        }
    }

    pub(crate) fn record(&self) -> Result<Event, DriverError> {
        self.0.last_event.read_recursive().clone().map_or_else(|| self.0.queue.record(), Ok)
    }

    pub(crate) fn is_idle(&self) -> Result<bool, DriverError> {
        self.0.last_event.read_recursive().as_ref().map_or_else(|| self.0.queue.is_idle(), Event::is_complete)
    }

    /// Makes later work on this stream wait for the work so far on `earlier`, in a capture or outside.
    pub(crate) fn follow(&self, earlier: &Self) -> Result<()> {
        self.while_alive(|| match &*earlier.0.last_event.read_recursive() {
            Some(event) => self.0.queue.wait(event),
            None => self.0.queue.follow(&earlier.0.queue),
        })
    }

    pub(crate) fn capture_id(&self) -> Result<Option<u64>, DriverError> {
        self.0.last_event.read_recursive().as_ref().map_or_else(|| self.0.queue.capture_id(), |_| Ok(None))
    }

    pub(crate) fn queue(&self) -> &Queue {
        &self.0.queue
    }

    pub(crate) fn is_eager(&self) -> bool {
        self.0.eager
    }

    /// Whether its handle lasts only as long as the blocks that its owner knows to be on it.
    pub(crate) fn may_vanish(&self) -> bool {
        match &self.0.queue {
            Queue::Model(_) => false,
            #[cfg(feature = "cuda")]
            Queue::Cuda(queue) => self.0.eager && !queue.is_per_thread(),
        }
    }

    /// Whether nobody else can allocate on it any more.
    pub(crate) fn is_abandoned(&self) -> bool {
        Arc::strong_count(&self.0) == 1 || self.0.last_event.read_recursive().is_some()
    }
}

/// Streams on a GPU. Each belongs to its device's primary context, as the CUDA runtime's do.
///
/// With no driver, or no such device, each constructor returns [`Error::Unavailable`].
#[cfg(feature = "cuda")]
impl Stream {
    /// Creates a non-blocking stream on GPU number `device`.
    pub fn cuda(device: u32) -> Result<Self> {
        Ok(Self::from_cuda(crate::driver::cuda::Queue::create(device)?, false))
    }

    /// The legacy default stream of a GPU.
    pub fn cuda_legacy(device: u32) -> Result<Self> {
        Ok(Self::from_cuda(crate::driver::cuda::Queue::legacy(device)?, false))
    }

    /// The calling thread's default stream. It goes with its thread, so each free records an event.
    pub fn cuda_per_thread(device: u32) -> Result<Self> {
        Ok(Self::from_cuda(crate::driver::cuda::Queue::per_thread(device)?, true))
    }

    /// Adopts a `CUstream` or `cudaStream_t`.
    ///
    /// # Safety
    /// `handle` is a stream of the primary context of `device`, and stays valid until
    /// [`retire`](Self::retire) succeeds, or else until this `Stream`, its clones and every heap that
    /// has seen it are gone.
    pub unsafe fn from_raw(device: u32, handle: *mut std::ffi::c_void) -> Result<Self> {
        // SAFETY: the caller keeps the handle valid for as long as it is used.
        Ok(Self::from_cuda(unsafe { crate::driver::cuda::Queue::adopt(device, handle.cast(), None) }?, false))
    }

    /// Adopts a stream that may be destroyed without notice. Each free then records an event, and
    /// no call on it moves a block, which would then belong to it.
    ///
    /// # Safety
    /// `handle` is a stream of the primary context of `device`. It is valid during every call that is
    /// given this `Stream`, until the last block allocated, recorded or pinned on it is freed and the last
    /// checkpoint of such a block is gone, and for as long as it is a heap's default stream.
    pub unsafe fn from_raw_eager(device: u32, handle: *mut std::ffi::c_void) -> Result<Self> {
        // SAFETY: an eager stream's handle is used only at the times that the caller vouches for.
        Ok(Self::from_cuda(unsafe { crate::driver::cuda::Queue::adopt(device, handle.cast(), None) }?, true))
    }

    /// Its `CUstream`, or `None` for a modelled stream.
    pub fn as_raw(&self) -> Option<*mut std::ffi::c_void> {
        match &self.0.queue {
            Queue::Cuda(queue) => Some(queue.raw().cast()),
            Queue::Model(_) => None,
        }
    }

    pub(crate) fn from_cuda(queue: crate::driver::cuda::Queue, eager: bool) -> Self {
        let eager = eager || queue.is_per_thread();
        Self::new(Queue::Cuda(queue), eager)
    }
}

/// A stream that this does not keep alive.
#[cfg(feature = "cuda")]
pub(crate) struct WeakStream(std::sync::Weak<Inner>);

#[cfg(feature = "cuda")]
impl WeakStream {
    pub(crate) fn new(stream: &Stream) -> Self {
        Self(Arc::downgrade(&stream.0))
    }

    pub(crate) fn upgrade(&self) -> Option<Stream> {
        self.0.upgrade().map(Stream)
    }

    pub(crate) fn is_alive(&self) -> bool {
        self.0.strong_count() > 0
    }
}

impl PartialEq for Stream {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Stream {}

impl Fence {
    /// Whether the work before it has completed.
    pub fn is_complete(&self) -> Result<bool> {
        Ok(self.event()?.is_complete()?)
    }

    /// Blocks until the work before it has completed.
    pub fn synchronize(&self) -> Result<()> {
        Ok(self.event()?.synchronize()?)
    }

    fn event(&self) -> Result<&Event> {
        if self.process.is_current() { Ok(&self.event) } else { Err(Error::Forked) }
    }
}
