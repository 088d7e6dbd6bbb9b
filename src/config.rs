//! Settings. FLAGS.md says when to change each.

mod flags;

use std::path::PathBuf;
use std::time::Duration;

pub use self::flags::{Setting, Value};
use crate::device::Device;
use crate::error::ConfigError;

pub(crate) const MIB: u64 = 1 << 20;
pub(crate) const GIB: u64 = 1 << 30;

/// The size of a host or sim device, unless the configuration gives one.
pub(crate) const MODELLED_CAPACITY: u64 = 80 * GIB;
/// Several times this must still fit an address space.
const GREATEST_CAPACITY: u64 = 1 << 44;
const GREATEST_DEFAULT_CHUNK: u64 = 8 * MIB;

/// How a heap behaves. Sizes are in bytes.
///
/// ```
/// let mut config = vmheap::Config::default().with_capacity(24 << 30);
/// config.slack_ratio = 0.02;
/// let heap = vmheap::Heap::sim(config)?;
/// # Ok::<(), vmheap::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// The size of a host or sim device, 80 GiB if `None`. On a GPU it caps the device's own.
    pub capacity: Option<u64>,
    /// `FLAGS_gpu_memory_limit_mb`: caps the capacity.
    pub memory_limit: Option<u64>,
    /// `FLAGS_enable_compact_mem`: the predictor, and copying of movable blocks.
    pub enable_compact: bool,
    /// `FLAGS_max_reserved_threshold_in_gb`: the predictor says no until peak reserved reaches this.
    /// If `None`, the lesser of 70 GiB and 70/80 of capacity.
    pub max_reserved_threshold: Option<u64>,
    /// `FLAGS_cur_allocated_threshold_in_gb`: the predictor says no while less than this is allocated.
    /// If `None`, the lesser of 55 GiB and 55/80 of capacity.
    pub cur_allocated_threshold: Option<u64>,
    /// `FLAGS_try_allocate`: the predictor simulates a batch that its other rules cannot judge.
    pub try_allocate: bool,
    /// `FLAGS_vmm_remap`: free chunks may move to where they are needed.
    pub remap: bool,
    /// `FLAGS_vmm_late_unmap`: a remapped chunk keeps its old address for a time, so the host need not wait.
    pub late_unmap: bool,
    /// `FLAGS_vmm_slack_ratio`: how far reserved may exceed peak allocated before the heap prefers remapping.
    pub slack_ratio: f64,
    /// `FLAGS_vmm_chunk_size_in_mb`: the large arena's chunk size, chosen from the capacity if `None`.
    pub chunk_size: Option<u64>,
    /// `FLAGS_vmm_small_pool_size_in_mb`: smaller requests have an arena of their own. 0 means one arena.
    pub small_threshold: u64,
    /// `FLAGS_vmm_pre_alloc_in_mb`: mapped at the start, for the default stream.
    pub pre_alloc: u64,
    /// `FLAGS_vmm_prices`: the cost model.
    pub prices: Prices,
    /// `FLAGS_vmm_record_dir`: where a recorder from `vmheap-trace` writes. The heap itself does not read it.
    pub record_dir: Option<PathBuf>,
    /// `FLAGS_vmm_record_last_events`: that recorder keeps only this many of the newest events, and writes them when
    /// memory runs out. With 0 it writes every event at once.
    pub record_last_events: usize,
    /// `FLAGS_vmm_exportable`: chunks are created so that other processes can import them, where the device allows.
    pub exportable: bool,
    /// `FLAGS_vmm_share_dir`: a folder for the sockets of exporting heaps, which containers can have in common. If `None`
    /// the sockets are abstract, and reach only as far as the network namespace.
    pub share_dir: Option<PathBuf>,
    /// `FLAGS_vmm_share_timeout_in_s`: how long an import waits for each of the exporter's answers.
    pub share_timeout: Duration,
    /// The program may use a block on the default stream without saying so, as PyTorch's FSDP2 does.
    /// Memory then changes stream, or is unmapped, only once the default stream has passed a fence too.
    pub undeclared_uses: bool,
    /// The program is written for PyTorch's allocator, and may lean on all that it does. Freed memory then changes
    /// stream, or is unmapped, only once the host has seen the whole device pass the free. While a graph lives, it does
    /// so only at a trim or when a request would otherwise fail. `docs/streams.md` has the rules.
    pub pytorch_semantics: bool,
}

/// The cost model: microseconds for each kind of driver work. `vmheap doctor` measures them.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Prices {
    /// Creating a chunk.
    pub create: f64,
    /// Mapping a chunk and granting access to it.
    pub map: f64,
    /// Unmapping a chunk.
    pub unmap: f64,
    /// Releasing a chunk.
    pub release: f64,
    /// Starting a copy.
    pub copy: f64,
    /// Copying one GiB.
    pub copy_per_gib: f64,
}

impl Default for Prices {
    /// Published figures for an H100, not measured by us.
    fn default() -> Self {
        let vmheap_planner::Prices { create, map, unmap, release, copy, copy_per_gib } = Default::default();
        Self { create, map, unmap, release, copy, copy_per_gib }
    }
}

impl Prices {
    fn for_planner(self) -> vmheap_planner::Prices {
        let Self { create, map, unmap, release, copy, copy_per_gib } = self;
        vmheap_planner::Prices { create, map, unmap, release, copy, copy_per_gib }
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            capacity: None,
            memory_limit: None,
            enable_compact: true,
            max_reserved_threshold: None,
            cur_allocated_threshold: None,
            try_allocate: true,
            remap: true,
            late_unmap: true,
            slack_ratio: 0.005,
            chunk_size: None,
            small_threshold: MIB,
            pre_alloc: 0,
            prices: Prices::default(),
            record_dir: None,
            record_last_events: 0,
            exportable: true,
            share_dir: None,
            share_timeout: Duration::from_secs(30),
            undeclared_uses: false,
            pytorch_semantics: false,
        }
    }
}

impl Config {
    /// The same, with [`capacity`](Self::capacity) set.
    #[must_use]
    pub fn with_capacity(self, bytes: u64) -> Self {
        Self { capacity: Some(bytes), ..self }
    }

    /// The same, for a heap that only grows: the baseline.
    #[must_use]
    pub fn growth_only(self) -> Self {
        Self { remap: false, enable_compact: false, ..self }
    }

    /// The predictor's two gates, peak reserved and allocated, at some capacity.
    pub(crate) fn thresholds(&self, capacity: u64) -> (u64, u64) {
        let default = |gib: u64| (gib * GIB).min(capacity * gib / 80);
        (
            self.max_reserved_threshold.unwrap_or(default(70)),
            self.cur_allocated_threshold.unwrap_or(default(55)),
        )
    }

    /// Checks the settings against each other and the device.
    pub(crate) fn rules(&self, device: Device) -> Result<vmheap_planner::Rules, ConfigError> {
        let granularity = device.granularity;
        let in_mib = |bytes: u64| bytes as f64 / MIB as f64;
        let require = |holds: bool, flag: &str, bytes: u64, allowed: String| match holds {
            true => Ok(()),
            false => Err(ConfigError::new(flag, in_mib(bytes), allowed)),
        };
        let device_size = self.capacity.unwrap_or(u64::MAX).min(device.total_bytes);
        if !(granularity..=GREATEST_CAPACITY).contains(&device_size) {
            let allowed = format!("from {} MiB to 16 TiB", in_mib(granularity));
            return Err(ConfigError::new("capacity", format!("{device_size}B"), allowed));
        }
        let capacity = self.memory_limit.unwrap_or(u64::MAX).min(device_size);
        let allowed = format!("0, or at least {}", in_mib(granularity));
        require(capacity >= granularity, flags::MEMORY_LIMIT, capacity, allowed)?;

        let default_chunk = capacity.div_ceil(4096).next_power_of_two().min(GREATEST_DEFAULT_CHUNK);
        let chunk = self.chunk_size.unwrap_or(default_chunk.next_multiple_of(granularity));
        let allowed =
            format!("a multiple of {}, up to the capacity of {}", in_mib(granularity), in_mib(capacity));
        require(
            chunk > 0 && chunk.is_multiple_of(granularity) && chunk <= capacity,
            flags::CHUNK_SIZE,
            chunk,
            allowed,
        )?;
        let whole_chunks = capacity / chunk * chunk;
        let allowed = format!("at most {}, the whole chunks that the capacity holds", in_mib(whole_chunks));
        require(self.pre_alloc <= whole_chunks, flags::PRE_ALLOC, self.pre_alloc, allowed)?;
        self.check_numbers()?;
        if self.record_last_events > 0 && self.record_dir.is_none() {
            let allowed = "0, unless FLAGS_vmm_record_dir names a folder to write them in";
            return Err(ConfigError::new(flags::RECORD_LAST_EVENTS, self.record_last_events, allowed));
        }

        Ok(vmheap_planner::Rules {
            capacity,
            small_chunk: granularity,
            large_chunk: chunk,
            small_limit: self.small_threshold,
            remap: self.remap,
            late_unmap: self.late_unmap,
            prices: self.prices.for_planner(),
        })
    }
}
