//! The stages of the examination, in order.

use crate::bench::Bench;
use crate::cuda::{Api, Device, out};
use crate::error::{Code, Error, Result, ensure};
use crate::options::Options;
use crate::report::{DriverInfo, Report};
use crate::{conformance, heap, prices, probes, replay};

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
        match replay::on_host(options) {
            Ok(replay) => report.replays.push(replay),
            Err(error) => report.errors.push(format!("replay: {error}")),
        }
    }
    report.finished = true;
    report
}

pub(crate) fn open(ordinal: u32, report: &mut Report) -> Result<Device> {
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
    report.replays = replay::on_gpu(&bench, options)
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
