//! Times the calls that the planner's cost model puts a price on.

use std::time::{Duration, Instant};

use crate::bench::Bench;
use crate::error::{Code, Result};
use crate::report::{Prices, Timing};

const MIB: u64 = 1 << 20;
/// The allocator's chunks are at most this large, so its prices are taken at this size.
const CHUNK: u64 = 16 * MIB;
const SAMPLES: u64 = 33;
/// Under load a call may wait for the whole kernel, so fewer are timed.
const BUSY_SAMPLES: u64 = 5;
const BUSY: Duration = Duration::from_millis(100);

#[derive(Default)]
struct Samples(Vec<Duration>);

impl Samples {
    fn time<T>(&mut self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let start = Instant::now();
        call().inspect(|_| self.0.push(start.elapsed()))
    }

    fn median_us(mut self) -> f64 {
        self.0.sort();
        self.0.get(self.0.len() / 2).map_or(0.0, |time| time.as_nanos() as f64 / 1e3)
    }
}

/// Times each call over many live handles, as in a heap, rather than on one that the driver could cache.
fn time_calls(
    bench @ Bench { api, device, kernels, stream, .. }: &Bench,
    handle_bytes: u64,
    busy: bool,
) -> Result<Timing> {
    let count =
        (bench.info.free_bytes / 4 / handle_bytes).clamp(1, if busy { BUSY_SAMPLES } else { SAMPLES });
    let reservation = device.reserve(count * handle_bytes, bench.granule)?;
    let slots = (0..count).map(|index| reservation.region.piece(index, handle_bytes));
    let [mut create, mut map, mut set_access, mut unmap, mut release]: [Samples; 5] = Default::default();
    let load = || match busy && Code::of(api.cuStreamQuery(stream.raw()))? != Code::NOT_READY {
        true => kernels.spin(stream, BUSY),
        false => Ok(()),
    };
    let (mut handles, mut mappings) = (Vec::new(), Vec::new());
    for slot in slots {
        let handle = load().and_then(|()| create.time(|| device.create(handle_bytes)))?;
        mappings.push(load().and_then(|()| map.time(|| device.map_with(slot, 0, handle.raw, 0)))?);
        load().and_then(|()| set_access.time(|| device.grant(slot, device.location())))?;
        handles.push(handle);
    }
    mappings
        .into_iter()
        .try_for_each(|mapping| load().and_then(|()| unmap.time(|| device.unmap(mapping))))?;
    handles.into_iter().try_for_each(|handle| load().and_then(|()| release.time(|| handle.destroy())))?;
    stream.synchronize()?;
    let [create_us, map_us, set_access_us, unmap_us, release_us] =
        [create, map, set_access, unmap, release].map(Samples::median_us);
    Ok(Timing { handle_bytes, busy, create_us, map_us, set_access_us, unmap_us, release_us })
}

/// Microseconds for a tiny copy, and per GiB of a large one.
fn time_copies(bench @ Bench { device, stream, .. }: &Bench, chunk: u64) -> Result<(f64, f64)> {
    let chunks = (bench.info.free_bytes / 4).min(512 * MIB).div_ceil(chunk).max(1);
    let memory = device.backed(2 * chunks, chunk)?;
    let per_copy = |bytes, copies: u32| -> Result<f64> {
        let (from, to) = (memory.region.piece(0, bytes), memory.region.piece(1, chunks * chunk).address);
        let mut samples = Samples::default();
        for _ in 0..7 {
            samples.time(|| {
                (0..copies).try_for_each(|_| stream.copy(to, from)).and_then(|()| stream.synchronize())
            })?;
        }
        Ok(samples.median_us() / f64::from(copies))
    };
    let (fixed, large) = (per_copy(512, 200)?, per_copy(chunks * chunk, 4)?);
    Ok((fixed, (large - fixed).max(0.0) * (1024 * MIB) as f64 / (chunks * chunk) as f64))
}

pub fn measure(bench: &Bench) -> Result<Prices> {
    let chunk_bytes = CHUNK.next_multiple_of(bench.granule);
    let mut sizes = vec![bench.granule, chunk_bytes, 8 * chunk_bytes];
    sizes.dedup();
    sizes.retain(|&bytes| bytes <= bench.info.free_bytes / 4);
    // The first calls of each kind pay for set-up.
    time_calls(bench, chunk_bytes, false)?;
    let idle = time_calls(bench, chunk_bytes, false)?;
    let mut timings = Vec::new();
    for (bytes, busy) in
        [false, true].into_iter().flat_map(|busy| sizes.iter().map(move |&bytes| (bytes, busy)))
    {
        timings.push(if bytes == chunk_bytes && !busy { idle } else { time_calls(bench, bytes, busy)? });
    }
    let (copy_us, copy_us_per_gib) = time_copies(bench, chunk_bytes)?;
    let Timing { create_us, map_us, set_access_us, unmap_us, release_us, .. } = idle;
    // Whole microseconds, and never 0: nothing is free.
    let [create, map, unmap, release, copy, copy_per_gib] =
        [create_us, map_us + set_access_us, unmap_us, release_us, copy_us, copy_us_per_gib]
            .map(|us| us.round().max(1.0));
    let flag = format!(
        "create={create},map={map},unmap={unmap},release={release},copy={copy},copy_per_gib={copy_per_gib}"
    );
    Ok(Prices { flag, chunk_bytes, copy_us, copy_us_per_gib, timings })
}
