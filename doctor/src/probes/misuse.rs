//! What the driver answers to each kind of bad call. None passes a dead handle, which is undefined behaviour.

use super::Probe;
use crate::bench::Bench;
use crate::cuda::{AllocationProp, Backed, Held, Location, Region};
use crate::error::{Code, Error, Result};

pub const PROBES: &[Probe] = &[
    ("reserve: size not a multiple of the page", |b| code(b.device.reserve(b.granule + 1, 0))),
    ("reserve: address not a multiple of the page", |b| code(b.device.reserve_with(b.granule, 0, 1, 0))),
    ("reserve: alignment not a power of two", |b| code(b.device.reserve(b.granule, 3 * b.granule))),
    ("reserve: flags not 0", |b| code(b.device.reserve_with(b.granule, 0, 0, 1))),
    ("create: size not a multiple of the granularity", |b| code(b.device.create(b.granule / 2))),
    ("create: flags not 0", |b| code(b.device.create_with(b.granule, &b.device.prop(), 1))),
    ("create: no such device", |b| {
        let location = Location { id: 1000, ..b.device.location() };
        code(b.device.create_with(b.granule, &AllocationProp { location, ..b.device.prop() }, 0))
    }),
    ("map: address not a multiple of the granularity", |b| map(b, [1, 4, 0], 0)),
    ("map: size not a multiple of the granularity", |b| map(b, [0, 3, 0], 0)),
    ("map: shorter than the handle", |b| map(b, [0, 2, 0], 0)),
    ("map: longer than the handle", |b| map(b, [0, 6, 0], 0)),
    ("map: offset not 0", |b| map(b, [0, 2, 2], 0)),
    ("map: flags not 0", |b| map(b, [0, 4, 0], 1)),
    ("map: not reserved", |b| {
        let (handle, freed) = (b.device.create(b.granule)?, b.device.reserve(b.granule, 0)?.region);
        code(b.device.map_with(freed, 0, handle.raw, 0))
    }),
    ("map: already mapped", |b| {
        let (memory, handle) = (b.device.backed(1, b.granule)?, b.device.create(b.granule)?);
        code(b.device.map_with(memory.region, 0, handle.raw, 0))
    }),
    ("retain: not mapped", |b| {
        let empty = b.device.reserve(b.granule, 0)?;
        code(b.device.retain(empty.region.address))
    }),
    ("export: type not requested", |b| code(b.device.export(&b.device.create(b.granule)?))),
    ("set-access: part of a mapping", |b| {
        let memory = b.device.backed(1, 2 * b.granule)?;
        code(b.device.grant(memory.region.piece(0, b.granule), b.device.location()))
    }),
    ("set-access: over a hole", |b| code(b.device.grant(with_hole(b)?.region, b.device.location()))),
    ("unmap: part of a mapping", |b| {
        let memory = b.device.backed(1, 2 * b.granule)?;
        code(b.api.cuMemUnmap(memory.region.address, b.granule))
    }),
    ("unmap: over a hole", |b| {
        let memory = with_hole(b)?;
        code(b.api.cuMemUnmap(memory.region.address, memory.region.bytes))
    }),
    ("free: part of a reservation", |b| free(b, b.device.reserve(2 * b.granule, 0)?, b.granule)),
    ("free: still mapped", |b| {
        let (reservation, handle) = (b.device.reserve(b.granule, 0)?, b.device.create(b.granule)?);
        let mapping = b.device.map(reservation.region, &handle)?;
        let freed = b.api.cuMemAddressFree(reservation.region.address, b.granule);
        if freed.is_ok() {
            mapping.forget();
            reservation.forget();
        }
        code(freed)
    }),
    ("memset across two reservations", |b| across(b, |seam| b.stream.memset(seam, 0x5a))),
    ("copy across two reservations", |b| {
        let source = b.device.backed(2, b.granule)?;
        b.stream.memset(source.region, 0x5a)?;
        across(b, |seam| b.stream.copy(seam.address, source.region))
    }),
];

fn code<T>(result: Result<T>) -> Result<String> {
    Code::of(result).map(|code| code.to_string())
}

/// Maps a handle of two granules. The address, size and offset are in half granules.
fn map(bench: &Bench, halves: [u64; 3], flags: u64) -> Result<String> {
    let (reservation, handle) =
        (bench.device.reserve(4 * bench.granule, 0)?, bench.device.create(2 * bench.granule)?);
    let [start, bytes, offset] = halves.map(|halves| halves * bench.granule / 2);
    code(bench.device.map_with(
        Region { address: reservation.region.address + start, bytes },
        offset,
        handle.raw,
        flags,
    ))
}

fn with_hole<'a>(bench: &Bench<'a>) -> Result<Backed<'a>> {
    let mut memory = bench.device.backed(3, bench.granule)?;
    bench.device.unmap(memory.mappings.remove(1)).map(|()| memory)
}

fn free(bench: &Bench, reservation: Held, bytes: u64) -> Result<String> {
    code(bench.api.cuMemAddressFree(reservation.region.address, bytes).map(|()| reservation.forget()))
}

/// Has `write` put 0x5a over the seam between two adjacent reservations, and reads each side alone.
fn across(
    bench @ &Bench { device, granule, .. }: &Bench,
    write: impl FnOnce(Region) -> Result,
) -> Result<String> {
    let mut reservations = vec![device.reserve(granule, 0)?];
    for index in 0..16 {
        reservations.push(device.reserve_with(granule, 0, reservations[index].region.end(), 0)?);
    }
    reservations.sort_by_key(|reservation| reservation.region.address);
    let Some(pair) = reservations.windows(2).find(|pair| pair[0].region.end() == pair[1].region.address)
    else {
        return Err(Error::NotApplicable("the driver gave no adjacent reservations".into()));
    };
    let handles = [device.create(granule)?, device.create(granule)?];
    let sides = [device.map(pair[0].region, &handles[0])?, device.map(pair[1].region, &handles[1])?];
    sides.iter().try_for_each(|side| bench.stream.memset(side.region, 0))?;
    let code =
        Code::of(write(pair[0].region.piece(0, 2 * granule)).and_then(|()| bench.stream.synchronize()))?;
    if code != Code::SUCCESS {
        return Ok(code.to_string());
    }
    let written = [bench.stream.download(sides[0].region)?, bench.stream.download(sides[1].region)?].concat();
    Ok(format!("{code}, with {} wrong bytes", written.iter().filter(|&&byte| byte != 0x5a).count()))
}
