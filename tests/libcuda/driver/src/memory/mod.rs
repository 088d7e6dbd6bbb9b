//! Device memory: what is mapped where, and who may touch it.

mod addresses;
mod contents;
mod malloc;
mod pointers;
mod sharing;
mod store;
mod stores;
mod vmm;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

pub use contents::{Extents, Words};
pub use malloc::pool_handle;

use crate::abi::Handle;
use crate::context::Device;
use crate::handles::Table;
use crate::races::{Access, History};
use crate::settings::{MAX_DEVICES, Settings};
use crate::status::{Result, refuse, require, violation};
use crate::work::Span;

/// `CUmemAccess_flags`.
type Rights = u8;
const READ: Rights = 1;
const READ_WRITE: Rights = 3;

/// Who touches memory.
#[derive(Clone, Copy)]
pub enum Accessor<'a> {
    /// A kernel on this device, whose context has enabled these peers.
    Kernel(Device, &'a [Device]),
    Copy(Device),
    /// Whichever device holds the memory.
    Owner,
}

pub struct Mapping {
    len: u64,
    /// Where its physical bytes start.
    physical: u64,
    /// None for memory from `cuMemAlloc`.
    handle: Option<Handle>,
    device: Device,
    rights: [Rights; MAX_DEVICES],
    /// Each lane's last access through these addresses.
    pub last_uses: Vec<Access>,
}

impl Mapping {
    fn allows(&self, accessor: Accessor, writes: bool) -> bool {
        let device = match accessor {
            // Enabling a peer covers only `cuMemAlloc` memory, and the driver can copy that from anywhere.
            Accessor::Kernel(_, peers) if self.handle.is_none() && peers.contains(&self.device) => {
                self.device
            }
            Accessor::Copy(_) if self.handle.is_none() => self.device,
            Accessor::Owner => self.device,
            Accessor::Kernel(device, _) | Accessor::Copy(device) => device,
        };
        self.rights[device] >= if writes { READ_WRITE } else { READ }
    }
}

#[derive(Default)]
pub struct DeviceMemory {
    pub used: u64,
    pub peak: u64,
    /// The bytes of addresses that `cuMemMap` has put its memory behind.
    mapped: u64,
    pool: malloc::Pool,
}

impl DeviceMemory {
    /// The memory that page tables take, in whole granules, if `more` bytes are mapped as well.
    pub fn page_tables(&self, more: u64, settings: &Settings) -> u64 {
        let free_mapping = settings.free_mapping.unwrap_or(settings.memory.saturating_add(1 << 30));
        let granules = (self.mapped + more).saturating_sub(free_mapping) / settings.granularity;
        (granules * settings.mapping_cost).next_multiple_of(settings.granularity)
    }
}

pub struct Memory {
    pub devices: [DeviceMemory; MAX_DEVICES],
    pub handles: Table<vmm::Physical>,
    /// By address, as are the next three.
    pub mappings: BTreeMap<u64, Mapping>,
    /// Their lengths.
    pub reservations: BTreeMap<u64, u64>,
    pub allocations: BTreeMap<u64, malloc::Allocation>,
    pub pinned: BTreeMap<u64, Box<[malloc::HostPage]>>,
    /// The sum of `reservations`.
    pub reserved_addresses: u64,
    pub contents: contents::Contents,
    pub history: History,
    addresses: addresses::Addresses,
    /// Exported handles that the program has released and unmapped, and that a descriptor or an importer kept alive.
    lingering: BTreeSet<Handle>,
    /// Other processes' handles, by where their physical bytes start.
    imported: BTreeMap<u64, Handle>,
    /// Other processes' `cuMemAlloc` memory, by address.
    pub opened: BTreeMap<u64, sharing::Opened>,
}

impl Memory {
    pub fn new() -> Self {
        Self {
            devices: Default::default(),
            handles: Table::new("memory handle", 0xa1),
            mappings: BTreeMap::new(),
            reservations: BTreeMap::new(),
            allocations: BTreeMap::new(),
            pinned: BTreeMap::new(),
            reserved_addresses: 0,
            contents: Default::default(),
            history: History::default(),
            addresses: Default::default(),
            lingering: BTreeSet::new(),
            imported: BTreeMap::new(),
            opened: BTreeMap::new(),
        }
    }

    pub fn free_bytes(&mut self, device: Device, settings: &Settings) -> u64 {
        self.collect_lingering();
        let device = &self.devices[device];
        let held = device.used + device.page_tables(0, settings);
        settings.memory.saturating_sub(settings.taken).saturating_sub(held)
    }

    fn charge_mapping(&mut self, device: Device, len: u64, settings: &Settings) -> Result {
        let tables = |more| self.devices[device].page_tables(more, settings);
        if tables(len) - tables(0) > self.free_bytes(device, settings) {
            refuse!(OUT_OF_MEMORY);
        }
        self.devices[device].mapped += len;
        Ok(())
    }

    fn charge(&mut self, device: Device, len: u64, settings: &Settings) -> Result {
        if len > self.free_bytes(device, settings) {
            refuse!(OUT_OF_MEMORY);
        }
        let device = &mut self.devices[device];
        device.used += len;
        device.peak = device.peak.max(device.used);
        Ok(())
    }

    fn destroy_bytes(&mut self, bytes: Range<u64>) {
        self.contents.destroy(bytes.clone());
        self.history.forget(bytes);
    }

    pub fn is_device(&self, address: u64) -> bool {
        self.addresses.contains(address)
    }

    /// The mapping under an address, and where it starts.
    fn mapping_at(&self, address: u64) -> Option<(u64, &Mapping)> {
        let (&start, mapping) = self.mappings.range(..=address).next_back()?;
        (address - start < mapping.len).then_some((start, mapping))
    }

    /// Describes only the one mapping, as the real call does.
    pub fn address_range(&self, address: u64) -> Result<Span> {
        match self.mapping_at(address) {
            Some((address, mapping)) => Ok(Span { address, len: mapping.len }),
            None => refuse!(NOT_FOUND),
        }
    }

    /// Checks that a range lies in one reservation, or in one allocation if `or_allocation`.
    fn check_bounds(&self, span: Span, or_allocation: bool) -> Result {
        let Span { address, len } = span;
        let end = match self.reservations.range(..=address).next_back() {
            Some((start, len)) if address < start + len => start + len,
            _ => match self.mapping_at(address) {
                Some((start, mapping)) if or_allocation => start + mapping.len,
                _ => violation!(INVALID_VALUE, "{address:#x} is not reserved"),
            },
        };
        require!(len <= end - address, "{len} bytes at {address:#x} cross the edge of their reservation");
        Ok(())
    }

    /// The physical bytes behind a range that is wholly mapped and open to `accessor`.
    pub fn translate(&self, span: Span, writes: bool, accessor: Accessor) -> Result<Extents> {
        let mut extents = Extents::new();
        let Range { start: mut address, end } = span.range();
        if span.len > 0 {
            self.check_bounds(span, true)?;
        }
        while address < end {
            let Some((start, mapping)) = self.mapping_at(address) else {
                violation!(INVALID_VALUE, "{address:#x} is not mapped");
            };
            let access = if writes { "write" } else { "read" };
            require!(mapping.allows(accessor, writes), "the device has no {access} access to {address:#x}");
            let next = end.min(start + mapping.len);
            let extent = mapping.physical + (address - start)..mapping.physical + (next - start);
            match extents.last_mut() {
                Some(last) if last.end == extent.start => last.end = extent.end,
                _ => extents.push(extent),
            }
            address = next;
        }
        Ok(extents)
    }

    /// Remembers an access, already translated, in the mappings that it goes through.
    pub fn note_use(&mut self, access: &Access) {
        let first = self.mapping_at(access.addresses.start).filter(|_| !access.addresses.is_empty());
        let Some((start, _)) = first else { return };
        for (_, mapping) in self.mappings.range_mut(start..access.addresses.end) {
            mapping.last_uses.retain(|earlier| earlier.tick.lane != access.tick.lane);
            mapping.last_uses.push(access.clone());
        }
    }
}
