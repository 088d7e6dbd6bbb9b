//! Marks in host memory. They show that contents are kept, and who had a physical byte before,
//! whatever its address was then.

use std::ops::Range;

use super::GRAIN;

const MAGIC: u64 = 0x57A3 << 48;

/// The start of each grain and the last word, with a count that tells them apart.
fn places(range: Range<u64>) -> impl Iterator<Item = (u64, *mut u64)> {
    let last = range.end - 8;
    let addresses = range.step_by(GRAIN as usize).chain([last]);
    (0..).zip(addresses.map(|address| std::ptr::with_exposed_provenance_mut(address as usize)))
}

/// # Safety
/// `range` is a live block of a host heap that is awake, and no other thread uses the heap.
pub unsafe fn write(range: Range<u64>, stay: usize) {
    // SAFETY: each place is an aligned word of the block.
    places(range).for_each(|(nth, place)| unsafe { place.write(MAGIC | nth << 32 | stay as u64) });
}

/// The stay that stamped each place, if any, and whether the stamp was made for that place.
///
/// # Safety
/// As for [`write`].
pub unsafe fn read(range: Range<u64>) -> Vec<Option<(usize, bool)>> {
    let decode = |(nth, place): (u64, *mut u64)| {
        // SAFETY: each place is an aligned word of the block.
        let word = unsafe { place.read() };
        (word >> 48 == MAGIC >> 48).then_some((word as u32 as usize, u64::from((word >> 32) as u16) == nth))
    };
    places(range).map(decode).collect()
}
