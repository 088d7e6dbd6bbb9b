//! Runs a trace against a heap, as operator code would.

mod error;
mod memory;
mod outcome;
mod player;
mod search;
mod stalls;
mod stamps;
mod verifier;

use rustix::time::{ClockId, clock_gettime};
use vmheap::{Backend, Config, Heap};

pub use self::error::ReplayError;
use self::error::Stop;
pub use self::outcome::{BatchOutcome, Failure, Forecast, Outcome, Stall};
use self::player::{Care, Player};
use self::search::Probe;
use crate::{Op, Trace};

/// How many passes [`Replay::time`] takes the best of.
const TIMED_PASSES: usize = 5;
/// No heap can be made on a larger device.
const GREATEST_CAPACITY: u64 = 16 << 40;
const PRE_ALLOC_FLAG: &str = "FLAGS_vmm_pre_alloc_in_mb";

/// A way to run traces. It reads no environment variable, so a test gives the same result anywhere.
///
/// For each batch it asks `needs_compact`, calls `compact_for` if so, and then `alloc_batch`, which
/// alone decides whether memory ran out. On real memory it stamps every block, in every chunk that the
/// block touches, and checks the stamps when the block is freed and at the end.
///
/// ```
/// use vmheap::Config;
/// use vmheap_trace::{Replay, Trace};
///
/// let trace = Trace::read("op,id,bytes,stream,batch\nalloc,1,3000000,0,\nfree,1,,,\n".as_bytes())?;
/// let outcome = Replay::host(Config::default().with_capacity(1 << 30)).run(&trace)?;
/// assert!(outcome.oom.is_none() && outcome.peak_reserved_bytes <= 4 << 20);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Replay {
    backend: Backend,
    config: Config,
    movable: bool,
    instant_work: bool,
}

/// Where a replay has got to. See [`Replay::run_observed`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// How many rows have been run.
    pub rows_done: usize,
    /// The heap that they ran on.
    pub heap: &'a Heap,
}

impl Replay {
    /// On real host memory.
    pub fn host(config: Config) -> Self {
        Self { backend: Backend::Host, config, movable: false, instant_work: false }
    }

    /// With no memory. It decides as on the host, and is faster.
    pub fn sim(config: Config) -> Self {
        Self { backend: Backend::Sim, ..Self::host(config) }
    }

    /// On GPU 0.
    #[cfg(feature = "cuda")]
    pub fn cuda(config: Config) -> Self {
        Self { backend: Backend::Cuda, ..Self::host(config) }
    }

    /// Makes every block [`Movable`](vmheap::Movable), or only those that the trace says are.
    pub fn movable(self, movable: bool) -> Self {
        Self { movable, ..self }
    }

    /// Completes a stream's work after each of its allocations and frees, or only where the trace says so.
    ///
    /// A snapshot does not say when work completes, and until it does, memory cannot pass to another stream
    /// without a wait. A real job lies between the two replays. Blocks that await another stream's use are
    /// held as long in both. [`time`](Self::time) ignores this.
    pub fn instant_work(self, instant_work: bool) -> Self {
        Self { instant_work, ..self }
    }

    fn new_heap(&self) -> Result<Heap, ReplayError> {
        let config = self.config.clone();
        let heap = match self.backend {
            Backend::Host => Heap::host(config),
            #[cfg(feature = "cuda")]
            Backend::Cuda => vmheap::Stream::cuda(0).and_then(|stream| Heap::cuda(stream, config)),
            _ => Heap::sim(config),
        };
        heap.map_err(ReplayError::Setup)
    }

    /// Runs the trace on a new heap, up to its end or the first request that runs out of memory.
    pub fn run(&self, trace: &Trace) -> Result<Outcome, ReplayError> {
        self.run_observed(trace, |_| {})
    }

    /// [`run`](Self::run), calling `observe` before the first row, after each row or batch, and with
    /// the heap as it was when memory ran out.
    pub fn run_observed(
        &self,
        trace: &Trace,
        mut observe: impl FnMut(Progress),
    ) -> Result<Outcome, ReplayError> {
        let heap = self.new_heap()?;
        let care = if self.backend == Backend::Sim { Care::Predict } else { Care::PredictAndStamp };
        let mut player = Player::new(&heap, trace, self.movable).map_err(ReplayError::Setup)?;
        let (mut rows_done, mut steps, mut halfway, mut oom) = (0, 0, None, None);
        observe(Progress { rows_done, heap: &heap });
        while let (Some(row), None) = (trace.rows().get(rows_done), &oom) {
            let rows = &trace.rows()[rows_done..];
            let played = if self.instant_work {
                player.play_to_completion(rows, care)
            } else {
                player.play(rows, care)
            };
            match played {
                Ok(rows) => rows_done += rows,
                Err(Stop::Heap(vmheap::Error::OutOfMemory(cause))) => {
                    oom = Some(Failure { line: row.line, cause: *cause })
                }
                Err(stop) => return Err(stop.at(row.line)),
            }
            if matches!(row.op, Op::Step | Op::MarkStep) {
                steps += 1;
                halfway = if steps == trace.steps() / 2 { Some(heap.work()) } else { halfway };
            }
            observe(Progress { rows_done, heap: &heap });
        }
        let (stats, work) = (heap.stats(), heap.work());
        let last_line = trace.rows().last().map_or(0, |row| row.line);
        let verified_blocks = player.verify_rest().map_err(|stop| stop.at(last_line))?;
        Ok(Outcome {
            peak_requested_bytes: stats.requested.peak,
            peak_reserved_bytes: stats.reserved.peak,
            final_reserved_bytes: stats.reserved.current,
            verified_blocks,
            batches: std::mem::take(&mut player.batches),
            stalls: std::mem::take(&mut player.stalls),
            work,
            work_second_half: halfway.filter(|_| oom.is_none()).map(|halfway| work.since(&halfway)),
            oom,
            capacity_bytes: heap.capacity(),
            config: heap.config(),
        })
    }

    /// The least CPU time, in nanoseconds, for each `alloc`, `free` and `use` row, over five passes on
    /// a heap that a first has warmed. It counts the public API and its lock, but no predictor or stamps.
    /// `None` if there is no such row, or memory runs out.
    pub fn time(&self, trace: &Trace) -> Result<Option<f64>, ReplayError> {
        let is_op = |op: &Op| matches!(op, Op::Alloc { .. } | Op::Free { .. } | Op::Use { .. });
        let ops = trace.rows().iter().filter(|row| is_op(&row.op)).count();
        let heap = self.new_heap()?;
        let mut player = Player::new(&heap, trace, self.movable).map_err(ReplayError::Setup)?;
        let mut times = Vec::new();
        for _ in 0..=TIMED_PASSES {
            let start = cpu_nanos();
            match player.play_quickly(trace.rows()) {
                Ok(()) => {}
                Err((Stop::Heap(vmheap::Error::OutOfMemory(_)), _)) => return Ok(None),
                Err((stop, line)) => return Err(stop.at(line)),
            }
            times.push((cpu_nanos() - start) / ops as f64);
            player.rewind().map_err(ReplayError::Setup)?;
        }
        Ok(times.into_iter().skip(1).reduce(f64::min).filter(|_| ops > 0))
    }

    /// The smallest simulated device on which the trace completes, or `None` if no allowed size does.
    ///
    /// A larger device can fail where a smaller one fits, so the search climbs from the trace's peak. Its step
    /// is 2 MiB, or a sixteenth of the way climbed if that is more. After 30 million rows in all, it finishes
    /// with about ten replays in longer steps: the answer still fits, but may be further above the least.
    /// A setting that no device could allow is an error, as it is for [`run`](Self::run).
    pub fn min_capacity(&self, trace: &Trace) -> Result<Option<u64>, ReplayError> {
        let chunk = self.config.chunk_size.unwrap_or(0);
        let least = trace.peak_requested_bytes().max(self.config.pre_alloc).max(chunk).max(1);
        let most = self.config.memory_limit.unwrap_or(u64::MAX).min(GREATEST_CAPACITY);
        search::smallest(least, most, |capacity| {
            let config = self.config.clone().with_capacity(capacity);
            let mut rows_done = 0;
            let replay = Self { backend: Backend::Sim, config, ..*self };
            match replay.run_observed(trace, |progress| rows_done = progress.rows_done) {
                Ok(outcome) if outcome.oom.is_none() => Ok(Probe::Fits),
                Ok(_) => Ok(Probe::TooSmall { rows_done }),
                // Only whole chunks are pre-allocated, so that may take a larger device.
                Err(ReplayError::Setup(vmheap::Error::Config(error))) if error.name == PRE_ALLOC_FLAG => {
                    Ok(Probe::TooSmall { rows_done })
                }
                Err(error) => Err(error),
            }
        })
    }
}

fn cpu_nanos() -> f64 {
    let now = clock_gettime(ClockId::ThreadCPUTime);
    now.tv_sec as f64 * 1e9 + now.tv_nsec as f64
}
