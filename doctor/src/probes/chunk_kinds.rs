//! New chunks, the cost of exportable ones, and host memory, which the heap does not use yet.

use crate::bench::Bench;
use crate::cuda::{AllocationProp, Backed, POSIX_DESCRIPTOR, Region, out};
use crate::error::{Error, Result};
use crate::report::Timing;
use crate::timing::{self, Samples, median_us};

pub fn new_memory(Bench { device, kernels, stream, granule, .. }: &Bench) -> Result<String> {
    let used = device.backed(1, *granule)?;
    kernels.fill(stream, used.region, 1)?;
    drop(used);
    let nonzero =
        stream.download(device.backed(1, *granule)?.region)?.iter().filter(|&&byte| byte != 0).count();
    Ok(format!("{nonzero} of {granule} bytes are not zero"))
}

fn describe(Timing { create_us, map_us, set_access_us, unmap_us, release_us, .. }: Timing) -> String {
    let map = map_us + set_access_us;
    format!("create {create_us:.1}, map with access {map:.1}, unmap {unmap_us:.1}, release {release_us:.1}")
}

/// A chunk can be shared with another process only if it was created for that, so the heap creates all its chunks
/// so, unless `FLAGS_vmm_exportable` is off. This shows what that costs.
pub fn exportable(bench: &Bench) -> Result<String> {
    let &Bench { device, chunk, .. } = bench;
    if !bench.info.posix_export {
        return Err(Error::NotApplicable("the device cannot export memory as a file descriptor".into()));
    }
    let plain = bench.chunk_prop();
    let exportable = AllocationProp { handle_types: POSIX_DESCRIPTOR, ..plain };
    let free_before = device.free_bytes()?;
    let count = (free_before / 4 / chunk).clamp(1, 33);
    let memory = unless_refused(device.backed_with(count, chunk, &exportable))?;
    let overhead = free_before.saturating_sub(device.free_bytes()?).saturating_sub(count * chunk);

    let (mut export, mut import) = (Samples::default(), Samples::default());
    let slot = device.reserve(chunk, bench.granule)?;
    for (index, handle) in (0..).zip(&memory.handles) {
        let descriptor = export.time(|| device.export(handle))?;
        let imported = import.time(|| device.import(&descriptor))?;
        let mapping = device.map(slot.region, &imported)?;
        bench.kernels.fill(&bench.stream, memory.region.piece(index, chunk), index as u32)?;
        bench.verify(mapping.region, index as u32)?;
    }
    drop(memory);
    Ok(format!(
        "µs: {}, export {:.1}, import {:.1}; plain chunks: {}; {count} took {} KiB beyond their size",
        describe(timing::memory_calls(bench, chunk, &exportable, false)?),
        export.median_us(),
        import.median_us(),
        describe(timing::memory_calls(bench, chunk, &plain, false)?),
        overhead >> 10
    ))
}

/// The heap works without these kinds of chunk, so a driver that refuses them has not failed.
fn unless_refused<T>(result: Result<T>) -> Result<T> {
    result.map_err(|error| match error {
        Error::Driver { .. } => Error::NotApplicable(format!("the driver refuses: {error}")),
        error => error,
    })
}

/// One buffer: a device chunk, some chunks of host memory, and another device chunk.
struct Mixed<'a> {
    memory: Backed<'a>,
    on_host: Region,
    host_prop: AllocationProp,
}

impl<'a> Mixed<'a> {
    fn new(bench: &Bench<'a>, host_chunks: u64) -> Result<Self> {
        let &Bench { device, chunk, .. } = bench;
        let (on_device, host_prop) = (bench.chunk_prop(), device.host_prop());
        let granularity =
            unless_refused(out(|bytes| bench.api.cuMemGetAllocationGranularity(bytes, &host_prop, 0)))?;
        if !chunk.is_multiple_of(granularity) {
            return Err(Error::NotApplicable(format!("host memory comes in pieces of {granularity} bytes")));
        }
        let mut props = vec![on_device];
        props.extend((0..host_chunks).map(|_| host_prop));
        props.push(on_device);
        let memory = unless_refused(device.backed_by(&props, chunk))?;
        let on_host = Region { address: memory.region.address + chunk, bytes: host_chunks * chunk };
        Ok(Self { memory, on_host, host_prop })
    }
}

/// Whether a block could spill into host memory without moving, and how slow it would then be.
pub fn host_memory(bench: &Bench) -> Result<String> {
    let &Bench { device, ref kernels, ref stream, chunk, .. } = bench;
    // Several times any GPU's cache.
    let chunks = ((256 << 20).min(device.free_bytes()? / 4) / chunk).max(1);
    let (mixed, tally) = (Mixed::new(bench, chunks)?, bench.tally()?);
    kernels.fill(stream, mixed.memory.region, 1)?;
    bench.verify(mixed.memory.region, 1)?;

    let bandwidth = |region: Region| -> Result<String> {
        let write = median_us(5, || kernels.fill(stream, region, 2).and_then(|()| stream.synchronize()))?;
        let read =
            median_us(5, || kernels.check(stream, region, 2, &tally).and_then(|()| stream.synchronize()))?;
        tally.expect_none(stream)?;
        let [read, write] = [read, write].map(|us| region.bytes as f64 / us / 1e3);
        Ok(format!("reads {read:.1} and writes {write:.1} GB/s"))
    };
    let (on_host, on_device) = (bandwidth(mixed.on_host)?, bandwidth(device.backed(chunks, chunk)?.region)?);
    let costs = describe(timing::memory_calls(bench, chunk, &mixed.host_prop, false)?);
    Ok(format!("a kernel {on_host}, and in device memory {on_device}; µs: {costs}"))
}

/// The driver picks a copy's method by where its memory is, and here that has two answers.
pub fn copies_across_host_memory(bench: &Bench) -> Result<String> {
    let &Bench { device, ref kernels, ref stream, chunk, .. } = bench;
    let (mixed, plain) = (Mixed::new(bench, 1)?, device.backed(3, chunk)?);
    let (whole, tally) = (mixed.memory.region, bench.tally()?);
    let wrong_after = |copy: Result, to: Region, seed| -> Result<String> {
        if let Err(error) = copy {
            return Ok(error.to_string());
        }
        let before = tally.read(stream)?;
        kernels.check(stream, to, seed, &tally)?;
        Ok(format!("{} wrong words", tally.read(stream)?.saturating_sub(before)))
    };
    kernels.fill(stream, plain.region, 1)?;
    let into = wrong_after(stream.copy(whole.address, plain.region), whole, 1)?;
    kernels.fill(stream, whole, 2)?;
    let out_of = wrong_after(stream.copy(plain.region.address, whole), plain.region, 2)?;
    let memset = match stream.memset(whole, 0x5a).and_then(|()| stream.download(whole)) {
        Ok(bytes) => format!("{} wrong bytes", bytes.iter().filter(|&&byte| byte != 0x5a).count()),
        Err(error) => error.to_string(),
    };
    Ok(format!("into it: {into}; out of it: {out_of}; a memset and a copy to the host: {memset}"))
}
