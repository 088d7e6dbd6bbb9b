//! What every check and probe works with.

use std::time::Duration;

use crate::cuda::{Api, Device, Kernels, Region, Stream, Tally};
use crate::error::{Error, Result};
use crate::report::{DeviceInfo, Finding, Outcome};

/// Far longer than a few driver calls, so that work queued behind it is still pending after them.
pub const A_WHILE: Duration = Duration::from_millis(20);

/// A device whose context is current, with the kernels loaded and a stream to use.
pub struct Bench<'a> {
    pub device: &'a Device,
    pub api: &'a Api,
    pub info: &'a DeviceInfo,
    /// The minimum granularity.
    pub granule: u64,
    pub kernels: Kernels<'a>,
    pub stream: Stream<'a>,
}

impl<'a> Bench<'a> {
    pub fn new(device: &'a Device, info: &'a DeviceInfo) -> Result<Self> {
        let (kernels, stream) = (Kernels::load(device)?, device.stream()?);
        Ok(Self { device, api: &device.api, info, granule: info.granularity, kernels, stream })
    }

    pub fn tally(&self) -> Result<Tally<'a>> {
        Tally::new(self.device, &self.stream)
    }

    /// Checks a region in the stream's order, and waits. Making a tally may wait for the device, so a check
    /// of ordering makes its own beforehand.
    pub fn verify(&self, region: Region, seed: u32) -> Result {
        let tally = self.tally()?;
        self.kernels.check(&self.stream, region, seed, &tally)?;
        tally.expect_none(&self.stream)
    }

    /// Runs a step, unless an earlier one has lost the context.
    pub fn attempt(&self, name: &str, step: impl FnOnce() -> Result<Outcome>) -> Finding {
        let healthy = self
            .device
            .synchronize()
            .map_err(|error| Error::NotApplicable(format!("the context is lost: {error}")));
        Finding::new(name, healthy.and_then(|()| step()))
    }
}
