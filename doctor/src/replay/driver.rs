//! The driver's own two allocators.

use super::allocator::Allocator;
use crate::bench::Bench;
use crate::cuda::{Api, Device, Owned, Raw, Stream, out};
use crate::error::{Error, Result};

const RELEASE_THRESHOLD: u32 = 4;
const RESERVED_HIGH: u32 = 6;

fn unless_full(block: Result<Owned<'_>>) -> Result<Option<(Owned<'_>, Raw)>> {
    match block {
        Ok(block @ Owned { raw, .. }) => Ok(Some((block, raw))),
        Err(error) if error.is_out_of_memory() => Ok(None),
        Err(error) => Err(error),
    }
}

/// `cuMemAlloc`. It keeps no statistics, so its peak is the fall in the device's free memory.
pub struct Malloc<'a> {
    device: &'a Device,
    free_at_start: u64,
    least_free: u64,
}

impl<'a> Malloc<'a> {
    pub fn new(device: &'a Device) -> Result<Self> {
        device.free_bytes().map(|free| Self { device, free_at_start: free, least_free: free })
    }
}

impl<'a> Allocator for Malloc<'a> {
    type Block = Owned<'a>;

    fn allocate(&mut self, bytes: u64, _: usize) -> Result<Option<(Owned<'a>, Raw)>> {
        unless_full(self.device.allocate(bytes))
    }

    /// Waits for the device, which covers every user.
    fn free(&mut self, block: Owned, _: usize, _: &[usize]) -> Result {
        block.destroy()
    }

    fn trim(&mut self) -> Result {
        Ok(())
    }

    fn peak_reserved(&mut self) -> Result<u64> {
        self.least_free = self.least_free.min(self.device.free_bytes()?);
        Ok(self.free_at_start - self.least_free)
    }
}

/// `cuMemAllocAsync`, told to keep all it has at a synchronisation, as a caching allocator does.
pub struct StreamOrdered<'a> {
    api: &'a Api,
    streams: &'a [Stream<'a>],
    pool: Raw,
    old_threshold: u64,
}

impl<'a> StreamOrdered<'a> {
    pub fn new(bench @ &Bench { api, .. }: &Bench<'a>, streams: &'a [Stream<'a>]) -> Result<Self> {
        if !bench.info.memory_pools {
            return Err(Error::NotApplicable("the device has no memory pools".into()));
        }
        let pool = out(|pool| api.cuDeviceGetMemPool(pool, bench.device.id))?;
        let old_threshold = out(|bytes| api.cuMemPoolGetAttribute(pool, RELEASE_THRESHOLD, bytes))?;
        api.cuMemPoolSetAttribute(pool, RESERVED_HIGH, &0)?;
        api.cuMemPoolSetAttribute(pool, RELEASE_THRESHOLD, &u64::MAX)?;
        Ok(Self { api, streams, pool, old_threshold })
    }
}

impl<'a> Allocator for StreamOrdered<'a> {
    type Block = Owned<'a>;

    fn allocate(&mut self, bytes: u64, stream: usize) -> Result<Option<(Owned<'a>, Raw)>> {
        unless_full(self.streams[stream].allocate(bytes))
    }

    fn free(&mut self, block: Owned, stream: usize, users: &[usize]) -> Result {
        let stream = &self.streams[stream];
        users.iter().try_for_each(|&user| stream.follow(&self.streams[user]))?;
        self.api.cuMemFreeAsync(block.raw, stream.raw()).map(|()| block.forget())
    }

    fn trim(&mut self) -> Result {
        self.api.cuCtxSynchronize().and_then(|()| self.api.cuMemPoolTrimTo(self.pool, 0))
    }

    fn peak_reserved(&mut self) -> Result<u64> {
        out(|bytes| self.api.cuMemPoolGetAttribute(self.pool, RESERVED_HIGH, bytes))
    }
}

impl Drop for StreamOrdered<'_> {
    fn drop(&mut self) {
        let _ = self.api.cuMemPoolSetAttribute(self.pool, RELEASE_THRESHOLD, &self.old_threshold);
        let _ = self.trim();
    }
}
