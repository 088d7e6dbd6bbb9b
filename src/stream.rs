//! Streams, and points in their work.

#[cfg(feature = "cuda")]
#[allow(unsafe_code, reason = "adopting a raw handle")]
mod cuda;
#[cfg(feature = "cudarc-0-19")]
pub(crate) mod weak;

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use parking_lot::RwLock;

use crate::driver::fork::Process;
use crate::driver::{Driver, Event, Queue};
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
    lifetime: Lifetime,
    process: Process,
    /// Once retired, the end of all its work. Read-locked while the handle is in use.
    last_event: RwLock<Option<Event>>,
    /// How many of its clones are [`TrackedStream`]s.
    tracked: AtomicUsize,
}

/// For how long a stream's handle is known to be valid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lifetime {
    /// Until the stream is retired, so the heap can fence it whenever it needs to.
    Lasting,
    /// While a block is live on it. The handle may be gone by the time of a late fence, so each free records one.
    #[cfg_attr(not(feature = "cuda"), allow(dead_code, reason = "only a CUDA stream can be adopted"))]
    Eager,
    /// Only during a call that names it, and while a live block has been recorded on it. The blocks that it allocates,
    /// moves or pins are therefore followed by fences on the whole device, which need no handle.
    Transient,
}

/// A point in a stream's work, from [`Stream::fence`].
#[derive(Clone, Debug)]
pub struct Fence {
    event: Event,
    process: Process,
}

impl Stream {
    pub(crate) fn on(driver: &dyn Driver) -> Result<Self> {
        Ok(Self::new(driver.new_queue()?, Lifetime::Lasting))
    }

    /// A stream that stands for all of a device's streams. Nothing is queued on it, and as it is transient, its fences
    /// cover the whole device.
    pub(crate) fn for_whole_device(driver: &dyn Driver) -> Result<Self> {
        Ok(Self::new(driver.new_queue()?, Lifetime::Transient))
    }

    fn new(queue: Queue, lifetime: Lifetime) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let id = NEXT_ID.fetch_add(1, Relaxed);
        Self(Arc::new(Inner {
            id,
            queue,
            lifetime,
            process: Process::current(),
            last_event: RwLock::new(None),
            tracked: AtomicUsize::new(0),
        }))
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
        self.while_alive(|queue| queue.wait(event))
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
        self.0.queue.model_work();
    }

    /// Fences the stream for the last time. From then on its handle is not touched, so an adopted one
    /// may be destroyed. Its blocks stay valid, and can be pinned elsewhere and freed. Nothing more can
    /// be queued on it, not even their `read` or `write`.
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
    pub(crate) fn while_alive<T, E: Into<Error>>(
        &self,
        calls: impl FnOnce(&Queue) -> Result<T, E>,
    ) -> Result<T> {
        self.ensure_same_process()?;
        match *self.0.last_event.read_recursive() {
            None => calls(&self.0.queue).map_err(Into::into),
            Some(_) => Err(Error::RetiredStream),
        }
    }

    pub(crate) fn record(&self) -> Result<Event, DriverError> {
        self.0.last_event.read_recursive().clone().map_or_else(|| self.0.queue.record(), Ok)
    }

    /// Makes later work on this stream wait for the work so far on `earlier`, in a capture or outside.
    pub(crate) fn follow(&self, earlier: &Self) -> Result<()> {
        self.while_alive(|queue| match &*earlier.0.last_event.read_recursive() {
            Some(event) => queue.wait(event),
            None => queue.follow(&earlier.0.queue),
        })
    }

    pub(crate) fn capture_id(&self) -> Result<Option<u64>, DriverError> {
        self.0.last_event.read_recursive().as_ref().map_or_else(|| self.0.queue.capture_id(), |_| Ok(None))
    }

    /// The number of its GPU.
    pub(crate) fn ordinal(&self) -> Option<u32> {
        self.0.queue.ordinal()
    }

    pub(crate) fn is_eager(&self) -> bool {
        self.0.lifetime != Lifetime::Lasting
    }

    #[inline]
    pub(crate) fn is_transient(&self) -> bool {
        self.0.lifetime == Lifetime::Transient
    }

    /// Whether its handle lasts only as long as the blocks that its owner knows to be on it.
    pub(crate) fn may_vanish(&self) -> bool {
        match &self.0.queue {
            Queue::Model(_) => false,
            #[cfg(feature = "cuda")]
            Queue::Cuda(queue) => self.is_eager() && !queue.is_per_thread(),
        }
    }
}

/// A heap's own clone of a stream. These are counted apart from the user's, so that each of several heaps can tell when
/// the user's are gone.
#[derive(Debug)]
pub(crate) struct TrackedStream(Stream);

impl TrackedStream {
    pub(crate) fn new(stream: &Stream) -> Self {
        let clone = stream.clone();
        clone.0.tracked.fetch_add(1, Relaxed);
        Self(clone)
    }

    /// Whether nobody can allocate on it any more. While another heap is taking or dropping its clone, the answer may
    /// be a wrong yes. That does no harm: a heap forgets only a stream with no blocks and no unfinished work.
    pub(crate) fn is_abandoned(&self) -> bool {
        let inner = &self.0.0;
        Arc::strong_count(inner) <= inner.tracked.load(Relaxed) || inner.last_event.read_recursive().is_some()
    }
}

impl Deref for TrackedStream {
    type Target = Stream;

    #[inline]
    fn deref(&self) -> &Stream {
        &self.0
    }
}

impl Drop for TrackedStream {
    fn drop(&mut self) {
        self.0.0.tracked.fetch_sub(1, Relaxed);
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

#[cfg(test)]
mod tests {
    use super::TrackedStream;
    use crate::{Config, Heap};

    #[test]
    fn a_stream_is_abandoned_once_only_heaps_have_it_however_many_have_come_and_gone() {
        let stream = Heap::sim(Config::default()).unwrap().new_stream().unwrap();
        let [first, second, third] = [(); 3].map(|()| TrackedStream::new(&stream));
        drop(third);
        assert!(!first.is_abandoned());
        drop(stream);
        assert!(first.is_abandoned() && second.is_abandoned());
    }
}
