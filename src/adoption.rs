//! Stream adoption: finding the one [`Stream`] for a CUDA stream that a framework names by its handle.
//!
//! A handle is not an identity. Once a stream is destroyed, the driver may give its handle to the next
//! one, while the old stream's kernels are still running. If the heap took the two for one stream, the
//! new one would get the old one's memory without waiting. So there are two kinds of stream:
//!
//! - A *permanent* stream is never destroyed, like those of PyTorch's pool. Its handle does identify it,
//!   and it is found in a table that is only ever added to, with no lock and no driver call.
//! - A *transient* stream may be destroyed at any time, without notice. Each look-up asks the driver for
//!   the stream's id, which is never used twice. Nobody tells us when such a stream dies, so only the most
//!   recently used are remembered. Forgetting one that is still alive is safe: it comes back as a new
//!   `Stream`, and its old memory reaches it as any other stream's would. The heap learns that a transient
//!   stream's work has finished from fences on the whole device, so the stream may die before its blocks.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::OnceLock;
use std::thread::{self, ThreadId};

use parking_lot::Mutex;

use crate::driver::fork::Process;
use crate::engine::graphs;
use crate::error::{Error, Result};
use crate::heap::Heap;
use crate::stream::Stream;

/// `CU_STREAM_LEGACY`, which is another name for the null stream.
const LEGACY_HANDLE: usize = 1;
/// `CU_STREAM_PER_THREAD`, which means a different stream on each thread.
const PER_THREAD_HANDLE: usize = 2;

/// The table of permanent streams has this many slots. PyTorch has at most 129 streams on a GPU.
const PERMANENT_SLOTS: usize = 1024;
/// Probing stays short while half of the slots are empty. Further streams are treated as transient.
const MAX_PERMANENT: usize = PERMANENT_SLOTS / 2;
/// How many transient streams are remembered.
const MAX_TRANSIENT: usize = 256;

/// A CUDA stream that someone else owns, for [`AdoptedStreams::get`].
#[derive(Clone, Copy, Debug)]
pub struct RawStream {
    handle: *mut c_void,
    device: u32,
    is_permanent: bool,
}

impl RawStream {
    /// A `CUstream` or `cudaStream_t` that is never destroyed.
    ///
    /// # Safety
    /// As for [`Stream::from_raw`].
    #[inline]
    pub unsafe fn permanent(device: u32, handle: *mut c_void) -> Self {
        Self { handle, device, is_permanent: true }
    }

    /// A `CUstream` or `cudaStream_t` that may be destroyed without notice, even while blocks that it has
    /// allocated or moved are live, or pinned on it.
    ///
    /// # Safety
    /// `handle` is a stream of the primary context of `device`. It is valid whenever this value is passed to
    /// [`AdoptedStreams::get`], during every call that is given the `Stream` which that returns, until the
    /// blocks that were [recorded](crate::Block::record_stream) on it are freed, and while a checkpoint holds a block of its.
    /// For another GPU's blocks, the
    /// contract of [`Stream::from_raw_eager`] holds.
    #[inline]
    pub unsafe fn transient(device: u32, handle: *mut c_void) -> Self {
        Self { handle, device, is_permanent: false }
    }

    #[inline]
    fn key(self) -> Key {
        let handle = if self.handle.addr() == LEGACY_HANDLE { 0 } else { self.handle.addr() };
        Key { handle, device: self.device }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Key {
    handle: usize,
    device: u32,
}

/// The [`Stream`]s for the CUDA streams that one heap is asked about, on its own GPU or another.
///
/// ```
/// # let gpu = strict_gpu::Gpu::new();
/// # let handle = gpu.stream().as_ptr();
/// use vmheap::{AdoptedStreams, Config, Heap, RawStream, Stream};
///
/// let heap = Heap::cuda(Stream::cuda_legacy(0)?, Config::default())?;
/// let streams = AdoptedStreams::new(&heap);
/// // SAFETY: the stream outlives the block.
/// let stream = streams.get(unsafe { RawStream::transient(0, handle) })?;
/// let block = heap.on(&stream).alloc(1 << 20)?;
/// # Ok::<(), vmheap::Error>(())
/// ```
#[derive(Debug)]
pub struct AdoptedStreams {
    /// A hash table with linear probing. Slots are filled under the lock of `state`, and never emptied.
    permanent: Box<[OnceLock<(Key, Stream)>; PERMANENT_SLOTS]>,
    state: Mutex<State>,
    process: Process,
}

#[derive(Debug, Default)]
struct State {
    permanent_count: usize,
    /// The thread is part of the key only for the per-thread stream.
    transient: HashMap<(Key, Option<ThreadId>), Transient>,
    /// The handle of each stream in either table, by [`Stream::id`].
    handles: HashMap<u64, usize>,
    /// Counts the look-ups of transient streams.
    clock: u64,
}

#[derive(Debug)]
struct Transient {
    stream: Stream,
    /// `None` if it was adopted during a capture, when the driver may not be asked.
    driver_id: Option<u64>,
    last_used: u64,
}

impl AdoptedStreams {
    /// A table that holds only the heap's default stream.
    pub fn new(heap: &Heap) -> Self {
        let streams = Self {
            permanent: Box::new([const { OnceLock::new() }; PERMANENT_SLOTS]),
            state: Mutex::default(),
            process: Process::current(),
        };
        let default = heap.default_stream();
        if let Some(handle) = default.as_raw().filter(|handle| handle.addr() != PER_THREAD_HANDLE) {
            let raw = RawStream { handle, device: heap.device().ordinal, is_permanent: true };
            streams.add_permanent(&mut streams.state.lock(), raw.key(), default.clone());
        }
        streams
    }

    /// The `Stream` for `raw`, which is adopted the first time that it is seen. For a permanent stream,
    /// later calls take no lock and return a borrow.
    #[inline]
    pub fn get(&self, raw: RawStream) -> Result<Cow<'_, Stream>> {
        match self.slot_for(raw.key()).get() {
            Some((key, stream)) if *key == raw.key() => Ok(Cow::Borrowed(stream)),
            _ => self.adopt(raw).map(Cow::Owned),
        }
    }

    /// The CUDA handle of the stream that has this [id](Stream::id), unless it has been forgotten.
    pub fn handle_of(&self, id: u64) -> Option<*mut c_void> {
        if !self.process.is_current() {
            return None;
        }
        self.state.lock().handles.get(&id).copied().map(std::ptr::without_provenance_mut)
    }

    /// The slot that holds `key`, or else the first empty one on its probe sequence. Without the lock,
    /// another thread may fill that one at any moment.
    #[inline]
    fn slot_for(&self, key: Key) -> &OnceLock<(Key, Stream)> {
        // Fibonacci hashing, since handles are aligned addresses and differ only in their middle bits.
        let hash = (key.handle ^ key.device as usize).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let mut index = hash >> (usize::BITS - PERMANENT_SLOTS.ilog2());
        while self.permanent[index].get().is_some_and(|(other, _)| *other != key) {
            index = (index + 1) % PERMANENT_SLOTS;
        }
        &self.permanent[index]
    }

    #[inline(never)]
    fn adopt(&self, raw: RawStream) -> Result<Stream> {
        if !self.process.is_current() {
            return Err(Error::Forked);
        }
        let (key, mut state) = (raw.key(), self.state.lock());
        if let Some((_, stream)) = self.slot_for(key).get() {
            return Ok(stream.clone());
        }
        let never_dies = key.handle == 0 || (raw.is_permanent && key.handle != PER_THREAD_HANDLE);
        if !never_dies || state.permanent_count == MAX_PERMANENT {
            return state.get_transient(raw);
        }
        let stream = if state.transient.contains_key(&(key, None)) {
            // It has been named by its bare handle before, and must stay the same `Stream`.
            let stream = state.get_transient(raw)?;
            state.transient.remove(&(key, None));
            stream
        } else {
            // SAFETY: the maker of `raw` promised that the stream lives on, as the null stream always does.
            unsafe { Stream::from_raw(raw.device, raw.handle) }?
        };
        self.add_permanent(&mut state, key, stream.clone());
        Ok(stream)
    }

    fn add_permanent(&self, state: &mut State, key: Key, stream: Stream) {
        state.permanent_count += 1;
        state.handles.insert(stream.id(), key.handle);
        let added = self.slot_for(key).set((key, stream));
        debug_assert!(added.is_ok(), "{key:?} is adopted twice");
    }
}

/// Whether a stream is being captured into a graph. From [`Heap::capture_status`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CaptureStatus {
    /// It is not.
    NotCaptured,
    /// It is, and the heap was told of the capture.
    Announced,
    /// It is, and the heap was not told. A block that is allocated there is not kept for the graph, so replays would
    /// use its memory after it has gone to someone else.
    Unannounced,
}

impl Heap {
    /// Asks the driver whether `stream` is being captured.
    pub fn capture_status(&self, stream: &Stream) -> Result<CaptureStatus> {
        if stream.while_alive(|queue| queue.capture_id())?.is_none() {
            return Ok(CaptureStatus::NotCaptured);
        }
        let is_announced = self.engine.inspect(|state| graphs::is_announced(state, stream))??;
        Ok(if is_announced { CaptureStatus::Announced } else { CaptureStatus::Unannounced })
    }
}

impl State {
    fn get_transient(&mut self, raw: RawStream) -> Result<Stream> {
        let thread = (raw.handle.addr() == PER_THREAD_HANDLE).then(|| thread::current().id());
        let key = (raw.key(), thread);
        self.clock += 1;

        if let Some(known) = self.transient.get_mut(&key) {
            // The old `Stream` holds the same handle, so this asks about whichever stream has it now.
            // During a capture there is no answer, and the handle has to do, as it does for PyTorch.
            let driver_id = known.stream.driver_id()?;
            if driver_id.is_none() || driver_id == known.driver_id {
                known.last_used = self.clock;
                return Ok(known.stream.clone());
            }
            self.forget(key);
        } else if self.transient.len() == MAX_TRANSIENT {
            let oldest = self.transient.iter().min_by_key(|(_, entry)| entry.last_used);
            if let Some((&oldest, _)) = oldest {
                self.forget(oldest);
            }
        }

        // SAFETY: the maker of `raw` made the same promise.
        let stream = unsafe { Stream::from_raw_transient(raw.device, raw.handle) }?;
        let driver_id = stream.driver_id()?;
        self.handles.insert(stream.id(), raw.handle.addr());
        self.transient.insert(key, Transient { stream: stream.clone(), driver_id, last_used: self.clock });
        Ok(stream)
    }

    fn forget(&mut self, key: (Key, Option<ThreadId>)) {
        if let Some(entry) = self.transient.remove(&key) {
            self.handles.remove(&entry.stream.id());
        }
    }
}
