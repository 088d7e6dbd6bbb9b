//! Checks that a GPU and its driver behave as vmheap assumes, and measures their prices.
//!
//! ```no_run
//! let report = vmheap_doctor::examine(&vmheap_doctor::Options::default(), |stage, _| eprintln!("{stage}"));
//! print!("{report}");
//! assert!(report.is_healthy());
//! ```

mod bench;
mod conformance;
mod cuda;
mod display;
mod error;
mod heap;
mod prices;
mod probes;
mod replay;
mod report;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::time::Duration;

use vmheap::Config;
use vmheap_trace::Trace;

use crate::bench::Bench;
use crate::cuda::{Api, Code, Device, out};
use crate::error::{Error, Result, ensure};
use crate::replay::{Course, Malloc, StreamOrdered, Vmheap};
pub use crate::report::{DeviceInfo, DriverInfo, Ending, Finding, Outcome, Prices, Replay, Report, Timing};

/// What the built-in trace may take on the host, where memory is sparse.
const HOST_BUDGET: u64 = 8 << 30;

/// What to examine.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The GPU's ordinal. Default 0.
    pub device: u32,
    /// The trace to replay. By default a made-up training run that takes under half of the free memory.
    pub trace: Option<Trace>,
    /// vmheap's settings in the replay.
    pub config: Config,
    /// When to stop each allocator's replay. Default 60 s, which keeps the whole within five minutes.
    pub replay_limit: Duration,
    /// Whether to end with calls that break the driver's rules, to see what it answers. They may leave CUDA
    /// unusable in this process. Default false.
    pub provoke: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            device: 0,
            trace: None,
            config: Config::default(),
            replay_limit: Duration::from_secs(60),
            provoke: false,
        }
    }
}

impl Options {
    fn trace(&self, budget: u64) -> Result<Cow<'_, Trace>> {
        match &self.trace {
            Some(trace) => Ok(Cow::Borrowed(trace)),
            None => {
                replay::synthetic(budget).map(Cow::Owned).map_err(|error| Error::Wrong(error.to_string()))
            }
        }
    }
}

/// Runs the examination: of the GPU, or with none, of the host driver. Whatever goes wrong is in the report.
///
/// `progress` gets each stage's name before it begins, and the report so far: worth saving, since a driver
/// can take the process down with it.
pub fn examine(options: &Options, mut progress: impl FnMut(&str, &Report)) -> Report {
    let mut report = Report { version: env!("CARGO_PKG_VERSION"), ..Report::default() };
    if let Err(error) = examine_gpu(options, &mut report, &mut progress) {
        if !matches!(error, Error::NotApplicable(_)) {
            report.errors.push(error.to_string());
        }
        report.no_gpu = Some(error.to_string());
        progress("the host driver", &report);
        report.heap = heap::run(None);
        match options.trace(HOST_BUDGET) {
            Ok(trace) => report.replays.push(replay::on_host(&trace, options.config.clone())),
            Err(error) => report.errors.push(format!("replay: {error}")),
        }
    }
    report.finished = true;
    report
}

fn open(ordinal: u32, report: &mut Report) -> Result<Device> {
    let api = Api::load().map_err(|error| {
        let cause = std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
        Error::NotApplicable(format!("no CUDA driver could be loaded ({cause})"))
    })?;
    let version = out(|version| api.cuDriverGetVersion(version))?;
    let module = std::fs::read_to_string("/proc/driver/nvidia/version").unwrap_or_default();
    let driver = report.driver.insert(DriverInfo {
        cuda_version: format!("{}.{}", version / 1000, version % 1000 / 10),
        kernel_module: module.lines().next().map(Into::into),
        devices: 0,
    });
    match api.cuInit(0) {
        Err(Error::Driver { code: Code::NO_DEVICE, .. }) => {
            Err(Error::NotApplicable("the driver finds no device".into()))
        }
        other => other,
    }?;
    driver.devices = out(|count| api.cuDeviceGetCount(count))?.unsigned_abs();
    ensure!(ordinal < driver.devices, "there is no device {ordinal}: the driver finds {}", driver.devices);
    Device::open(api, ordinal as i32)
}

/// An error means that no stage could begin.
fn examine_gpu(options: &Options, report: &mut Report, progress: &mut dyn FnMut(&str, &Report)) -> Result {
    let device = open(options.device, report)?;
    let _bound = device.bind()?;
    let info = report.device.insert(device.describe(options.device)?).clone();
    ensure!(
        info.vmm && info.granularity > 0,
        "the device has no virtual memory management, which vmheap needs"
    );
    let bench = Bench::new(&device, &info)?;

    progress("driver conformance", report);
    report.conformance = conformance::run(&bench);
    progress("heap", report);
    report.heap = heap::run(Some(&bench));
    progress("prices", report);
    report.prices =
        prices::measure(&bench).map_err(|error| report.errors.push(format!("prices: {error}"))).ok();
    progress("replay", report);
    report.replays = replays(&bench, options)
        .map_err(|error| report.errors.push(format!("replay: {error}")))
        .unwrap_or_default();
    progress("probes", report);
    report.probes = probes::lawful(&bench);
    if let Err(error) = device.synchronize() {
        report.errors.push(format!("the context was lost: {error}"));
    } else if options.provoke {
        progress("calls that break the rules", report);
        report.provocations = probes::provoking(&bench);
    }
    Ok(())
}

fn replays(bench: &Bench, options: &Options) -> Result<Vec<Replay>> {
    let trace = &options.trace(bench.info.free_bytes / 2)?;
    let streams = &(0..trace.stream_slots()).map(|_| bench.device.stream()).collect::<Result<Vec<_>>>()?;
    let course = Course { bench, trace, streams, limit: options.replay_limit };
    // SAFETY: the streams are this device's, and `run` drops the allocator and its blocks before it returns.
    let vmheap = || unsafe { Vmheap::new(bench.info.ordinal, streams, options.config.clone()) };
    Ok(vec![
        course.run("vmheap", vmheap),
        course.run("cuMemAllocAsync", || StreamOrdered::new(bench, streams)),
        course.run("cuMemAlloc", || Malloc::new(bench.device)),
    ])
}
