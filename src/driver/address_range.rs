//! The driver's side of an arena: its ranges of addresses, and the handles of its chunks.

use smallvec::SmallVec;
use vmheap_planner::{Bytes, ChunkId, Extent, Offset, Slot, Slots};

use super::address_budget::AddressBudget;
use super::{Address, Driver, Handle, Queue};
use crate::error::DriverError;

/// Some bytes by their device address. It is only a number: it keeps nothing mapped.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DeviceBytes {
    pub(crate) address: Address,
    pub(crate) size: Bytes,
}

/// Addresses that the driver has reserved, and that count against the budget.
#[derive(Debug)]
pub(crate) struct Reservation {
    base: Address,
    size: Bytes,
}

impl Reservation {
    /// Reserves `wanted` slots, or fewer down to `needed` if the budget or the driver refuses.
    pub(crate) fn new(
        driver: &dyn Driver,
        budget: &AddressBudget,
        (needed, wanted): (u32, u32),
        chunk_size: Bytes,
    ) -> Result<Self, DriverError> {
        let mut slots = wanted;
        loop {
            match Self::exactly(driver, budget, u64::from(slots) * chunk_size) {
                Err(error) if slots == needed || error.is_context_lost() => return Err(error),
                Err(_) => slots = needed.max(slots / 2),
                Ok(reservation) if slots == wanted || slots / 2 < needed => return Ok(reservation),
                Ok(reservation) => {
                    // Twice this was refused, so it is most of what the process has left. The program keeps half.
                    // SAFETY: it was only just reserved, and is dropped here if this succeeds.
                    if unsafe { reservation.give_back(driver, budget) }.is_err() {
                        // It is still ours, and serves as well as a smaller one.
                        return Ok(reservation);
                    }
                    return Self::exactly(driver, budget, u64::from(slots / 2) * chunk_size);
                }
            }
        }
    }

    fn exactly(driver: &dyn Driver, budget: &AddressBudget, size: Bytes) -> Result<Self, DriverError> {
        if !budget.take(size) {
            let reason = "the rest of the address space is the program's; raise its limit (ulimit -v)";
            return Err(DriverError::out_of_memory("reserving addresses", 0, reason));
        }
        let base = driver.reserve(size).inspect_err(|_| budget.give_back(size))?;
        Ok(Self { base, size })
    }

    pub(crate) fn slot_count(&self, chunk_size: Bytes) -> u32 {
        (self.size / chunk_size) as u32
    }

    /// # Safety
    /// Nothing is mapped in it, and if this succeeds it is not used again.
    unsafe fn give_back(&self, driver: &dyn Driver, budget: &AddressBudget) -> Result<(), DriverError> {
        // SAFETY: it is a whole reservation, and the caller vouches for the rest.
        unsafe { driver.unreserve(self.base, self.size) }?;
        budget.give_back(self.size);
        Ok(())
    }
}

#[derive(Debug, Default)]
pub(crate) struct AddressRanges {
    /// Each range with the offset of its first byte, in order of those.
    ranges: Vec<(Offset, Reservation)>,
    /// By chunk. One that is in the books has none only while its pool sleeps.
    handles: Vec<Option<Handle>>,
}

impl AddressRanges {
    /// Makes `reservation` the addresses of the offsets from `start`.
    pub(crate) fn add(&mut self, start: Offset, reservation: Reservation) {
        self.ranges.insert(self.ranges.partition_point(|range| range.0 < start), (start, reservation));
    }

    /// Gives back the range that begins at `start`.
    ///
    /// # Safety
    /// Nothing is mapped in it.
    pub(crate) unsafe fn remove(
        &mut self,
        driver: &dyn Driver,
        budget: &AddressBudget,
        start: Offset,
    ) -> Result<(), DriverError> {
        let index = self.ranges.binary_search_by_key(&start, |range| range.0).expect("a range begins there");
        // SAFETY: the caller says that nothing is mapped in it, and it is forgotten here.
        unsafe { self.ranges[index].1.give_back(driver, budget) }?;
        self.ranges.remove(index);
        Ok(())
    }

    /// The address of an offset that lies in one of the ranges.
    #[inline]
    pub(crate) fn address_of(&self, offset: Offset) -> Address {
        let (start, range) = match &self.ranges[..] {
            [only] => only,
            all => &all[all.partition_point(|range| range.0 <= offset) - 1],
        };
        debug_assert!(offset - *start < range.size, "{offset:?} has no address");
        range.base + (offset - *start)
    }

    /// How many chunks exist on the device.
    pub(crate) fn chunk_count(&self) -> u64 {
        self.handles.iter().flatten().count() as u64
    }

    /// The handle of a chunk that exists on the device.
    pub(crate) fn handle(&self, chunk: ChunkId) -> Handle {
        self.handles[chunk.index()].expect("a chunk is created before it is used")
    }

    pub(crate) fn create(
        &mut self,
        driver: &dyn Driver,
        chunk: ChunkId,
        size: Bytes,
    ) -> Result<(), DriverError> {
        self.handles.resize(self.handles.len().max(chunk.index() + 1), None);
        debug_assert!(self.handles[chunk.index()].is_none());
        self.handles[chunk.index()] = Some(driver.create(size)?);
        Ok(())
    }

    /// Releases a chunk, if it exists.
    ///
    /// # Safety
    /// The chunk was created with this size, and is mapped nowhere.
    pub(crate) unsafe fn release(
        &mut self,
        driver: &dyn Driver,
        chunk: ChunkId,
        size: Bytes,
    ) -> Result<(), DriverError> {
        if let Some(handle) = self.handles[chunk.index()] {
            // SAFETY: the caller says that it is mapped nowhere, and its handle is forgotten here.
            unsafe { driver.release(handle, size) }?;
            self.handles[chunk.index()] = None;
        }
        Ok(())
    }

    /// Maps `chunks` at adjacent slots from `first`: all of them, or none.
    ///
    /// # Safety
    /// The chunks were created with this size, and the slots are within one range and unmapped.
    pub(crate) unsafe fn map(
        &self,
        driver: &dyn Driver,
        first: Slot,
        chunks: &[ChunkId],
        chunk_size: Bytes,
    ) -> Result<(), DriverError> {
        let handles: SmallVec<[Handle; 16]> = chunks.iter().map(|&chunk| self.handle(chunk)).collect();
        // SAFETY: the handles are live, and the caller vouches for the rest.
        unsafe { driver.map(self.address_of(first.start(chunk_size)), chunk_size, &handles) }
    }

    /// # Safety
    /// Every slot is mapped, and the host has seen all work that uses it finish.
    pub(crate) unsafe fn unmap(
        &self,
        driver: &dyn Driver,
        slots: Slots,
        chunk_size: Bytes,
    ) -> Result<(), DriverError> {
        let extent = slots.extent(chunk_size);
        // SAFETY: slots are whole mappings, and the caller vouches for the rest.
        unsafe { driver.unmap(self.address_of(extent.start), extent.size()) }
    }

    /// Queues a copy.
    ///
    /// # Safety
    /// Both ranges are mapped and share no physical byte, and `queue` is ordered after all their uses.
    pub(crate) unsafe fn copy(
        &self,
        driver: &dyn Driver,
        from: Extent,
        to: Offset,
        queue: &Queue,
    ) -> Result<(), DriverError> {
        // SAFETY: the caller's conditions are the driver's.
        unsafe { driver.copy(self.address_of(to), self.address_of(from.start), from.size(), queue) }
    }
}
