//! Probes that use the driver as documented.

use std::time::{Duration, Instant};

use super::Probe;
use crate::bench::Bench;
use crate::conformance;
use crate::cuda::Kernels;
use crate::error::{Code, Error, Result, ensure};

const ALIAS_ROUNDS: u32 = 5000;

pub const PROBES: &[Probe] = &[
    ("contents of new memory", new_memory),
    ("the largest reservation", largest_reservation),
    ("whether unmap waits for an unrelated kernel", unmap_under_kernel),
    ("graph replay after remapping", |bench| {
        conformance::replay_after_remap(bench).map(|()| "uses the new memory".into())
    }),
    ("write, event, read through an alias", |bench| aliases(bench, &bench.kernels, true)),
    ("write, read through an alias, with programmatic dependent launch", overlapped_aliases),
];

fn new_memory(Bench { device, kernels, stream, granule, .. }: &Bench) -> Result<String> {
    let used = device.backed(1, *granule)?;
    kernels.fill(stream, used.region, 1)?;
    drop(used);
    let nonzero =
        stream.download(device.backed(1, *granule)?.region)?.iter().filter(|&&byte| byte != 0).count();
    Ok(format!("{nonzero} of {granule} bytes are not zero"))
}

fn largest_reservation(bench: &Bench) -> Result<String> {
    let mut largest = "under 1 GiB".to_owned();
    // A process has 128 TiB of addresses in all.
    for gib in (0..=17).map(|power| 1_u64 << power) {
        match Code::of(bench.device.reserve(gib << 30, bench.granule))? {
            Code::SUCCESS => largest = format!("{gib} GiB"),
            code => return Ok(format!("{largest}; {gib} GiB gave {code}")),
        }
    }
    Ok(format!("at least {largest}"))
}

fn unmap_under_kernel(Bench { api, device, kernels, stream, granule, .. }: &Bench) -> Result<String> {
    let (mut memory, busy) = (device.backed(1, *granule)?, Duration::from_millis(200));
    kernels.spin(stream, busy)?;
    let start = Instant::now();
    memory.mappings.drain(..).try_for_each(|mapping| device.unmap(mapping))?;
    let took = start.elapsed();
    let state =
        if Code::of(api.cuStreamQuery(stream.raw()))? == Code::NOT_READY { "still running" } else { "over" };
    Ok(format!("it took {took:.1?}, after which a kernel of {busy:?} was {state}"))
}

fn overlapped_aliases(bench: &Bench) -> Result<String> {
    if bench.info.compute_capability.0 < 9 {
        return Err(Error::NotApplicable("it needs compute capability 9.0".into()));
    }
    aliases(bench, &Kernels::load_overlapped(bench.device)?, false)
}

/// The aliases swap roles every other round, so each reads lines that it has both read and written before.
/// Small regions stay in the caches, where stale data would be.
fn aliases(
    bench @ Bench { device, stream, granule, .. }: &Bench,
    kernels: &Kernels,
    two_streams: bool,
) -> Result<String> {
    let (memory, elsewhere) = (device.backed(1, *granule)?, device.reserve(*granule, *granule)?);
    let (alias, other, tally) =
        (device.map(elsewhere.region, &memory.handles[0])?, device.stream()?, bench.tally()?);
    let writer = if two_streams { &other } else { stream };
    let mut words = 0;
    for round in 0..ALIAS_ROUNDS {
        let bytes = [4096, 128 << 10, *granule][round as usize % 3].min(*granule);
        let (to, from) =
            if round & 2 == 0 { (memory.region, alias.region) } else { (alias.region, memory.region) };
        kernels.fill(writer, to.piece(0, bytes), round)?;
        if two_streams {
            stream.follow(writer)?;
        }
        kernels.check(stream, from.piece(0, bytes), round, &tally)?;
        if two_streams {
            writer.follow(stream)?;
        }
        words += bytes / 4;
    }
    let stale = tally.read(stream)?;
    ensure!(stale == 0, "{stale} of {words} words were stale: set FLAGS_vmm_late_unmap=0 on this machine");
    Ok(format!("none of {words} words was stale, in {ALIAS_ROUNDS} rounds"))
}
