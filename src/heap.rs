//! The heap: making one, and everything about it that concerns no particular stream.

use std::fmt;
use std::sync::Arc;

use crate::block::{Block, Movable};
use crate::breakdown::Breakdown;
use crate::compaction::{Budget, Compaction, Prediction};
use crate::config::{Config, MODELLED_CAPACITY};
use crate::device::Device;
use crate::driver::Driver;
use crate::driver::host::Host;
use crate::driver::sim::Sim;
use crate::engine::{Engine, compact, inspect, raw, trim};
use crate::error::{Error, Result};
use crate::on::On;
use crate::raw::Raw;
use crate::sizes::Sizes;
use crate::snapshot::Snapshot;
use crate::stats::{Metric, Metrics, Stats, Work};
use crate::stream::Stream;

/// The memory of one device. Clones are the same heap, which lives until they and all its blocks,
/// pools and graphs are gone.
///
/// Its calls that allocate or make room act on its default stream; [`on`](Self::on) offers them on
/// another, and documents them.
///
/// ```
/// use vmheap::{Config, Heap};
///
/// let heap = Heap::host(Config::from_env()?)?;
/// let sizes = [64 << 20, 64 << 20, 4096];
/// if heap.needs_compact(&sizes) {
///     heap.compact_for(&sizes)?;
/// }
/// let [q, k, v] = heap.alloc_batch(sizes)?;
/// assert_eq!(heap.memory_allocated(), q.size() + k.size() + v.size());
/// # Ok::<(), vmheap::Error>(())
/// ```
#[derive(Clone)]
pub struct Heap {
    pub(crate) engine: Arc<Engine>,
}

/// Making a heap.
impl Heap {
    /// A heap on the GPU that `stream` belongs to, with `stream` as its default.
    #[cfg(feature = "cuda")]
    pub fn cuda(stream: Stream, config: Config) -> Result<Self> {
        let driver = stream.while_alive(|queue| crate::driver::cuda::Cuda::new(queue, config.exportable))?;
        Ok(Self { engine: Arc::new(Engine::new(Arc::new(driver), stream, config)?) })
    }

    /// A heap of real host memory. It is sparse: only the pages that are touched cost anything.
    pub fn host(config: Config) -> Result<Self> {
        Self::modelled(Arc::new(Host::new(config.capacity.unwrap_or(MODELLED_CAPACITY))?), config)
    }

    /// A heap with no memory behind its addresses. It makes the same decisions as a host heap.
    pub fn sim(config: Config) -> Result<Self> {
        Self::modelled(Arc::new(Sim::new(config.capacity.unwrap_or(MODELLED_CAPACITY))), config)
    }

    fn modelled(driver: Arc<dyn Driver>, config: Config) -> Result<Self> {
        let stream = Stream::on(&*driver)?;
        Ok(Self { engine: Arc::new(Engine::new(driver, stream, config)?) })
    }
}

/// Streams and devices.
impl Heap {
    /// The stream of the calls that name none.
    pub fn default_stream(&self) -> &Stream {
        &self.engine.default_stream
    }

    /// Another stream on the heap's device.
    pub fn new_stream(&self) -> Result<Stream> {
        self.engine.new_stream()
    }

    /// The calls that allocate and make room, on `stream`.
    #[inline]
    pub fn on<'a>(&'a self, stream: &'a Stream) -> On<'a> {
        On::new(&self.engine, stream)
    }

    #[inline]
    fn on_default(&self) -> On<'_> {
        self.on(&self.engine.default_stream)
    }

    /// What the heap runs on.
    pub fn device(&self) -> Device {
        self.engine.device
    }

    /// Lets GPU number `peer` read and write all the heap's memory and [imports](Self::import), present and
    /// future. The runtime's own peer access does not cover them.
    pub fn allow_peer(&self, peer: u32) -> Result<()> {
        self.engine.run(|state| Ok(state.add_peer(peer)?))?;
        self.engine.importer.open_to_peers()
    }
}

/// Allocating and making room, on the default stream.
impl Heap {
    /// See [`On::alloc`].
    #[inline]
    pub fn alloc(&self, size: u64) -> Result<Block> {
        self.on_default().alloc(size)
    }

    /// See [`On::alloc_batch`].
    pub fn alloc_batch<S: Sizes>(&self, sizes: S) -> Result<S::Each<Block>> {
        self.on_default().alloc_batch(sizes)
    }

    /// See [`On::alloc_movable`].
    pub fn alloc_movable(&self, size: u64) -> Result<Movable> {
        self.on_default().alloc_movable(size)
    }

    /// See [`On::alloc_movable_batch`].
    pub fn alloc_movable_batch<S: Sizes>(&self, sizes: S) -> Result<S::Each<Movable>> {
        self.on_default().alloc_movable_batch(sizes)
    }

    /// See [`On::try_alloc_batch`].
    pub fn try_alloc_batch(&self, sizes: &[u64]) -> bool {
        self.on_default().try_alloc_batch(sizes)
    }

    /// See [`On::needs_compact`].
    #[inline]
    pub fn needs_compact(&self, sizes: &[u64]) -> bool {
        self.on_default().needs_compact(sizes)
    }

    /// See [`On::predict`].
    pub fn predict(&self, sizes: &[u64]) -> Prediction {
        self.on_default().predict(sizes)
    }

    /// See [`On::plan`].
    pub fn plan(&self, sizes: &[u64]) -> Result<Compaction> {
        self.on_default().plan(sizes)
    }

    /// See [`On::compact_for`].
    pub fn compact_for(&self, sizes: &[u64]) -> Result<Compaction> {
        self.on_default().compact_for(sizes)
    }

    /// See [`On::compact_for_within`].
    pub fn compact_for_within(&self, sizes: &[u64], budget: Budget) -> Result<Compaction> {
        self.on_default().compact_for_within(sizes, budget)
    }

    /// See [`On::compact`].
    pub fn compact(&self) -> Result<Compaction> {
        self.on_default().compact()
    }

    /// See [`On::compact_within`].
    pub fn compact_within(&self, budget: Budget) -> Result<Compaction> {
        self.on_default().compact_within(budget)
    }

    /// See [`On::available`].
    pub fn available(&self) -> Result<u64> {
        self.on_default().available()
    }
}

/// Blocks that are known by their addresses.
impl Heap {
    /// The calls on the block that [`On::alloc_raw`] or [`Block::into_raw`] gave out at `address`.
    #[inline]
    pub fn raw(&self, address: u64) -> Raw<'_> {
        Raw { engine: &self.engine, address }
    }

    /// Frees every raw block.
    pub fn free_all_raw(&self) {
        let _ = self.engine.edit(raw::free_all);
    }
}

/// Limits.
impl Heap {
    /// Gives every wholly free chunk back to the driver, and returns how many bytes that was.
    ///
    /// It blocks until the work that used them has finished, but other threads can allocate meanwhile.
    /// It spares the pools that graphs need, and does nothing while a capture is open.
    pub fn trim(&self) -> Result<u64> {
        trim::trim(&self.engine, trim::Pools::All)
    }

    /// [`trim`](Self::trim) for the pool with this [id](crate::Pool::id) alone, even if its last handle is gone.
    pub fn trim_pool(&self, id: u64) -> Result<u64> {
        trim::trim(&self.engine, trim::Pools::One(id))
    }

    /// While any such guard lives, the predictor says no and nothing is copied. Growing and remapping
    /// go on. It is for calls into operators that keep addresses and know nothing of vmheap.
    pub fn no_compact(&self) -> NoCompact {
        // Taking the lock lets a copy that is under way end first.
        let _ = self.engine.edit(|state| state.count_guard(true));
        NoCompact { heap: self.clone() }
    }

    /// The most that the heap may reserve.
    pub fn capacity(&self) -> u64 {
        self.engine.inspect(inspect::rules).map_or(0, |rules| rules.capacity)
    }

    /// Caps the capacity at a fraction of the device, from 0 to 1. Memory that is already reserved
    /// stays so until [`trim`](Self::trim).
    pub fn set_memory_fraction(&self, fraction: f64) -> Result<()> {
        if !(0.0..=1.0).contains(&fraction) {
            return Err(Error::InvalidArgument(format!("a memory fraction is from 0 to 1, not {fraction}")));
        }
        self.engine.run(|state| {
            state.limit_capacity((self.engine.device.total_bytes as f64 * fraction) as u64);
            Ok(())
        })
    }

    /// The settings in effect, with the chunk size and the thresholds filled in.
    pub fn config(&self) -> Config {
        let (engine, (reserved, allocated)) = (&self.engine, self.engine.counters.thresholds());
        Config {
            max_reserved_threshold: Some(reserved),
            cur_allocated_threshold: Some(allocated),
            chunk_size: engine
                .inspect(inspect::rules)
                .map_or(engine.config.chunk_size, |it| Some(it.large_chunk)),
            ..engine.config.clone()
        }
    }
}

/// Statistics.
impl Heap {
    /// The bytes requested, allocated, active and reserved, with their peaks. It takes no lock.
    #[inline]
    pub fn stats(&self) -> Stats {
        self.engine.counters.stats()
    }

    /// Bytes in live blocks, after rounding.
    #[inline]
    pub fn memory_allocated(&self) -> u64 {
        self.engine.counters.allocated()
    }

    /// The most of those since the last reset.
    pub fn max_memory_allocated(&self) -> u64 {
        self.stats().allocated.peak
    }

    /// Physical bytes held.
    #[inline]
    pub fn memory_reserved(&self) -> u64 {
        self.engine.counters.reserved()
    }

    /// The most of those since the last reset.
    pub fn max_memory_reserved(&self) -> u64 {
        self.stats().reserved.peak
    }

    /// Sets one peak to its current value. That changes no decision of the heap's.
    pub fn reset_peak(&self, metric: Metric) {
        let _ = self.engine.edit(|state| inspect::reset_peak(state, metric));
    }

    /// Sets all four peaks, and those of the [`breakdown`](Self::breakdown), to their current values. The longest stall
    /// in the [`metrics`](Self::metrics) goes back to zero.
    pub fn reset_peaks(&self) {
        let _ = self.engine.edit(inspect::reset_peaks);
    }

    /// What is on the device, by size class. It takes the lock, and constant time.
    pub fn breakdown(&self) -> Breakdown {
        self.engine.edit(inspect::breakdown).unwrap_or_default()
    }

    /// [`breakdown`](Self::breakdown), whose peaks then start again from the current values, with no call in
    /// between. Those of [`stats`](Self::stats) go on. It is for finding the peak of a sum with other memory.
    pub fn take_breakdown(&self) -> Breakdown {
        self.engine.edit(inspect::take_breakdown).unwrap_or_default()
    }

    /// What the heap has done for the job and what that cost, as figures of one moment. It takes the lock, and constant
    /// time.
    pub fn metrics(&self) -> Metrics {
        self.engine.inspect(inspect::metrics).unwrap_or_default()
    }

    /// The driver work done so far.
    pub fn work(&self) -> Work {
        self.engine.inspect(inspect::work).unwrap_or_default()
    }

    /// Every span of every arena.
    pub fn snapshot(&self) -> Result<Snapshot> {
        self.engine.inspect(|state| inspect::snapshot(state, self.engine.device.ordinal))
    }

    /// Recounts the books. It takes time in proportion to their size.
    pub fn validate(&self) -> Result<()> {
        self.engine.inspect(inspect::validate)?
    }

    /// Says that a training step or a request has ended. Listeners hear of it, and recordings note it. The heap
    /// itself finds the ends of steps without it.
    pub fn mark_step(&self) {
        compact::mark_step(&self.engine);
    }
}

impl fmt::Debug for Heap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Heap")
            .field("device", &self.device())
            .field("stats", &self.stats())
            .finish_non_exhaustive()
    }
}

/// Holds off compaction. From [`Heap::no_compact`].
#[derive(Debug)]
#[must_use = "compaction is held off only while the guard lives"]
pub struct NoCompact {
    heap: Heap,
}

impl Drop for NoCompact {
    fn drop(&mut self) {
        let _ = self.heap.engine.edit(|state| state.count_guard(false));
    }
}
