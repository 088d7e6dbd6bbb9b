//! The driver's own allocators: `cuMemAlloc`, the stream-ordered pool and pinned host memory.
//!
//! They keep the real ones' rules, but not their footprint: nothing here ever fragments.

use std::ops::Range;

use super::addresses::host_page;
use super::{DeviceMemory, Mapping, Memory, READ_WRITE};
use crate::abi::Handle;
use crate::context::Device;
use crate::driver::Driver;
use crate::settings::MAX_DEVICES;
use crate::status::{Result, refuse, require, violation};
use crate::work::{Span, Work};

const FIRST_POOL: Handle = 0x90 << 32;

pub fn pool_handle(device: Device) -> Handle {
    FIRST_POOL + device as Handle
}

/// A device's default pool. `used <= reserved`, and `reserved` is charged to the device.
#[derive(Default)]
pub struct Pool {
    threshold: u64,
    reserved: u64,
    reserved_high: u64,
    used: u64,
    used_high: u64,
}

pub struct Allocation {
    device: Device,
    /// In whole host pages; its mapping has the exact length.
    pub(super) len: u64,
    pub(super) pooled: bool,
    /// A legacy handle has been taken of it.
    pub(super) exported: bool,
}

#[derive(Clone, Copy)]
#[repr(C, align(4096))]
pub struct HostPage([u8; 4096]);

impl DeviceMemory {
    fn trim_pool(&mut self, keep: u64) {
        let reserved = keep.clamp(self.pool.used, self.pool.reserved);
        self.used -= self.pool.reserved - reserved;
        self.pool.reserved = reserved;
    }
}

impl Memory {
    /// What a synchronisation does to the pools.
    pub fn trim_pools_to_threshold(&mut self) {
        self.devices.iter_mut().for_each(|device| device.trim_pool(device.pool.threshold));
    }

    fn owner_of_pool(&mut self, pool: Handle) -> Result<&mut DeviceMemory> {
        match self.devices.get_mut(pool.wrapping_sub(FIRST_POOL) as usize) {
            Some(device) => Ok(device),
            None => violation!(INVALID_VALUE, "{pool:#x} is not a memory pool"),
        }
    }

    pub fn trim_pool(&mut self, pool: Handle, keep: u64) -> Result {
        self.owner_of_pool(pool).map(|device| device.trim_pool(keep))
    }

    pub fn pool_attribute(&mut self, pool: Handle, attribute: u32) -> Result<u64> {
        let pool = &self.owner_of_pool(pool)?.pool;
        Ok(match attribute {
            4 => pool.threshold,
            5 => pool.reserved,
            6 => pool.reserved_high,
            7 => pool.used,
            8 => pool.used_high,
            _ => refuse!(NOT_SUPPORTED),
        })
    }

    pub fn set_pool_attribute(&mut self, pool: Handle, attribute: u32, value: u64) -> Result {
        let pool = &mut self.owner_of_pool(pool)?.pool;
        match (attribute, value) {
            (4, _) => pool.threshold = value,
            (6, 0) => pool.reserved_high = pool.reserved,
            (8, 0) => pool.used_high = pool.used,
            _ => violation!(INVALID_VALUE, "pool attribute {attribute} cannot be set to {value}"),
        }
        Ok(())
    }

    /// Addresses for memory that is in no reservation.
    pub(super) fn take_whole(&mut self, len: u64) -> Result<u64> {
        match self.addresses.take(len, host_page()) {
            Some(address) => Ok(address),
            None => refuse!(OUT_OF_MEMORY),
        }
    }

    pub(super) fn map_whole(&mut self, address: u64, len: u64, physical: u64, device: Device) {
        self.addresses.show(
            address..address + len.next_multiple_of(host_page()),
            self.contents.stores(),
            physical,
        );
        let mut rights = [0; MAX_DEVICES];
        rights[device] = READ_WRITE;
        self.mappings
            .insert(address, Mapping { len, physical, handle: None, device, rights, last_uses: Vec::new() });
    }

    /// Undoes both of the above.
    pub(super) fn remove_whole(&mut self, address: u64, bytes: Range<u64>) {
        let addresses = address..address + (bytes.end - bytes.start);
        self.mappings.remove(&address);
        self.addresses.hide(addresses.clone());
        self.addresses.give_back(addresses);
        self.destroy_bytes(bytes);
    }

    fn free_allocation(&mut self, address: u64) -> Result {
        let Some(Allocation { device, len, pooled, exported }) = self.allocations.remove(&address) else {
            violation!(
                INVALID_VALUE,
                "{address:#x} is not a live allocation from cuMemAlloc or cuMemAllocAsync"
            );
        };
        let device = &mut self.devices[device];
        *(if pooled { &mut device.pool.used } else { &mut device.used }) -= len;
        let physical = self.mappings[&address].physical;
        self.remove_whole(address, physical..physical + len);
        if exported { self.withdraw_legacy_handle(address, physical) } else { Ok(()) }
    }

    pub fn free_allocations_of(&mut self, device: Device) {
        let owned = self.allocations.iter().filter(|(_, allocation)| allocation.device == device);
        for address in owned.map(|(&address, _)| address).collect::<Vec<_>>() {
            // It is freed even if another process has it open, and a context's end is not to blame for that.
            self.free_allocation(address).ok();
        }
        let opened = self.opened.iter().filter(|(_, opened)| opened.device == device);
        for address in opened.map(|(&address, _)| address).collect::<Vec<_>>() {
            self.close_opened(address);
        }
        self.devices[device].trim_pool(0);
    }

    pub fn allocate_pinned(&mut self, len: u64) -> Result<u64> {
        let count = (len as usize).div_ceil(size_of::<HostPage>()).max(1);
        let mut pages = Vec::new();
        if pages.try_reserve_exact(count).is_err() {
            refuse!(OUT_OF_MEMORY);
        }
        pages.resize(count, HostPage([0xa5; 4096]));
        let mut pages = pages.into_boxed_slice();
        let address = pages.as_mut_ptr() as u64;
        self.pinned.insert(address, pages);
        Ok(address)
    }

    pub fn free_pinned(&mut self, address: u64) -> Result {
        require!(self.pinned.remove(&address).is_some(), "{address:#x} is not a live pinned allocation");
        Ok(())
    }

    pub fn is_pinned(&self, address: u64) -> bool {
        let below = self.pinned.range(..=address).next_back();
        below.is_some_and(|(start, pages)| address - start < size_of_val(&pages[..]) as u64)
    }
}

impl Driver {
    fn allocate_on(&mut self, device: Device, requested: u64, pooled: bool) -> Result<u64> {
        let memory = &mut self.memory;
        let Some(len) = requested.checked_next_multiple_of(host_page()) else { refuse!(OUT_OF_MEMORY) };
        let address = memory.take_whole(len)?;
        let Pool { reserved, used, .. } = memory.devices[device].pool;
        let growth = if pooled { len.saturating_sub(reserved - used) } else { len };
        memory
            .charge(device, growth, &self.settings)
            .inspect_err(|_| memory.addresses.give_back(address..address + len))?;
        if pooled {
            let pool = &mut memory.devices[device].pool;
            (pool.reserved, pool.used) = (reserved + growth, used + len);
            (pool.reserved_high, pool.used_high) =
                (pool.reserved_high.max(pool.reserved), pool.used_high.max(pool.used));
        }
        let physical = memory.contents.create(len).start;
        memory.map_whole(address, requested, physical, device);
        memory.allocations.insert(address, Allocation { device, len, pooled, exported: false });
        Ok(address)
    }

    pub fn allocate(&mut self, len: u64) -> Result<u64> {
        require!(len > 0, "the size is 0");
        let device = self.current_device()?;
        self.allocate_on(device, len, false)
    }

    /// Waits for the context, as the real call does.
    pub fn free(&mut self, address: u64) -> Result {
        if address != 0 {
            self.memory.free_allocation(address)?;
            let device = self.current_device()?;
            self.awaited = Some(self.contexts[device].work.clone());
        }
        Ok(())
    }

    /// Graphs' own allocation nodes are not emulated.
    fn pool_stream(&mut self, stream: Handle) -> Result<Handle> {
        let stream = self.usable(stream)?;
        if self.streams[stream].capture.is_some() {
            refuse!(NOT_SUPPORTED);
        }
        Ok(stream)
    }

    pub fn allocate_async(&mut self, len: u64, stream: Handle) -> Result<u64> {
        let stream = self.pool_stream(stream)?;
        if len == 0 {
            return Ok(0);
        }
        let address = self.allocate_on(self.streams[stream].device, len, true)?;
        // The memory exists only from this point of the stream, so a use not ordered after it is a race.
        self.submit(stream, Work::Declared { span: Span { address, len }, writes: true })?;
        Ok(address)
    }

    pub fn free_async(&mut self, address: u64, stream: Handle) -> Result {
        let stream = self.pool_stream(stream)?;
        if address == 0 {
            return Ok(());
        }
        self.enqueue(stream);
        let racing = self.unfinished_use(Span { address, len: 1 }.range(), &self.streams[stream].work);
        self.memory.free_allocation(address)?;
        if let Some(access) = racing {
            self.report(&format!("race: the free on stream {stream:#x} is not ordered after the {access}"));
        }
        Ok(())
    }
}
