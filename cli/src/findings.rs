//! All that `replay` works out, before any of it is put into words.

use vmheap::Config;
use vmheap_trace::{Op, Outcome, RecordedOom, Replay, ReplayError, Trace};

/// The search for the smallest device takes dozens of replays. Up to this many rows it needs no asking.
const QUICK_SEARCH_ROWS: usize = 300_000;
/// PyTorch asks the driver for up to 20 MiB more than a request, and the driver keeps a little back.
const PYTORCH_SEGMENT_SLACK: u64 = 64 << 20;

/// The simulated replays that stand beside the one asked for.
pub(crate) struct Simulator {
    pub(crate) config: Config,
    pub(crate) movable: bool,
    /// The smallest device was asked for, so it is searched for however long that takes.
    pub(crate) is_patient: bool,
}

impl Simulator {
    pub(crate) fn vmheap(&self, capacity: u64) -> Replay {
        Replay::sim(self.config.clone().with_capacity(capacity)).movable(self.movable)
    }

    pub(crate) fn growth_alone(&self, capacity: u64) -> Replay {
        Replay::sim(self.config.clone().growth_only().with_capacity(capacity))
    }

    /// `None` if it was not searched for.
    pub(crate) fn smallest_device(&self, trace: &Trace) -> Result<Option<Option<u64>>, ReplayError> {
        let replay = Replay::sim(self.config.clone()).movable(self.movable);
        (self.is_patient || trace.rows().len() <= QUICK_SEARCH_ROWS)
            .then(|| replay.min_capacity(trace))
            .transpose()
    }
}

/// An outer `Option` says whether a figure was sought.
pub(crate) struct Findings {
    pub(crate) outcome: Outcome,
    pub(crate) retry: Option<Retry>,
    pub(crate) min_capacity: Option<Option<u64>>,
    pub(crate) ns_per_op: Option<Option<f64>>,
    pub(crate) exceeded: Vec<Exceeded>,
}

/// A threshold that the run went past.
pub(crate) struct Exceeded {
    pub(crate) option: &'static str,
    pub(crate) message: String,
}

/// The last request that failed in the recording, made again. It has replays of its own, so that it
/// does not touch the peaks of the main one.
pub(crate) struct Retry {
    /// The trace with that request in it.
    pub(crate) trace: Trace,
    pub(crate) line: u32,
    pub(crate) bytes: u64,
    /// What a snapshot says of it. CSV says nothing.
    pub(crate) recorded: Option<RecordedOom>,
    /// Whether it fits the capacity of the main replay.
    pub(crate) fits: bool,
    pub(crate) on_recorded_device: Option<OnRecordedDevice>,
    pub(crate) min_capacity: Option<Option<u64>>,
}

#[derive(Clone, Copy)]
pub(crate) struct OnRecordedDevice {
    /// What PyTorch held, and what the driver had left.
    pub(crate) bytes: u64,
    /// By how much the live blocks and the request exceed that: 0 if fragmentation was to blame.
    pub(crate) shortfall: u64,
    /// The driver had room, so PyTorch stopped at a limit of its own and `bytes` is too generous.
    pub(crate) was_capped: bool,
    pub(crate) survives: bool,
}

impl OnRecordedDevice {
    pub(crate) fn was_fragmentation(&self) -> Option<bool> {
        (!self.was_capped).then_some(self.shortfall == 0)
    }
}

impl Retry {
    pub(crate) fn of(
        trace: &Trace,
        simulator: &Simulator,
        capacity: u64,
    ) -> Result<Option<Self>, ReplayError> {
        let last = trace.rows().iter().rev().find_map(|row| match row.op {
            Op::Oom { bytes, .. } => Some((row.line, bytes)),
            _ => None,
        });
        let Some(((line, bytes), retried)) = last.zip(trace.with_failed_request()) else { return Ok(None) };
        let fits = |capacity| match simulator.vmheap(capacity).run(&retried) {
            // The recording's figures may describe a device that no heap can be made on.
            Err(ReplayError::Setup(vmheap::Error::Config(_))) => Ok(false),
            result => result.map(|outcome| outcome.oom.is_none()),
        };
        let recorded = trace.recording().and_then(|recording| recording.ooms.last().copied());
        let on_recorded_device = match recorded.and_then(|oom| Some((oom, oom.usable_device_bytes()?))) {
            Some((oom, usable)) => Some(OnRecordedDevice {
                bytes: usable,
                shortfall: oom.requested_bytes.saturating_add(bytes).saturating_sub(usable),
                was_capped: oom.device_free_bytes >= Some(bytes.saturating_add(PYTORCH_SEGMENT_SLACK)),
                survives: fits(usable)?,
            }),
            None => None,
        };
        let (fits, min_capacity) = (fits(capacity)?, simulator.smallest_device(&retried)?);
        Ok(Some(Self { trace: retried, line, bytes, recorded, fits, on_recorded_device, min_capacity }))
    }
}
