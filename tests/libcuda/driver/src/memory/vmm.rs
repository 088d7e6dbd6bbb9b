//! The virtual memory management calls.

use std::ops::Range;

use super::addresses::host_page;
use super::stores::is_imported;
use super::{Mapping, Memory, READ, READ_WRITE, Rights};
use crate::abi::{AccessDesc, AllocationProp, Handle, Location};
use crate::clock::Clock;
use crate::context::Device;
use crate::driver::Driver;
use crate::status::{Result, refuse, require, violation};
use crate::work::Span;

const PINNED: u32 = 1;
const ON_DEVICE: u32 = 1;
const ON_HOST_NODE: u32 = 3;
pub(super) const POSIX_FD: u32 = 1;

/// What `cuMemCreate` makes. It lives while it has a reference, a mapping, an open descriptor or an importer.
pub struct Physical {
    pub prop: AllocationProp,
    pub(super) device: Device,
    pub(super) bytes: Range<u64>,
    references: u64,
    mappings: u64,
    pub(super) exported: bool,
}

impl Physical {
    pub(super) fn new(prop: AllocationProp, device: Device, bytes: Range<u64>) -> Self {
        Self { prop, device, bytes, references: 1, mappings: 0, exported: false }
    }
}

impl AllocationProp {
    pub(super) fn exportable(location: Location, rdma_capable: u8) -> Self {
        let (kind, handle_types) = (PINNED, POSIX_FD);
        Self {
            kind,
            handle_types,
            location,
            win32_metadata: 0,
            compression: 0,
            rdma_capable,
            usage: 0,
            reserved: [0; 4],
        }
    }

    /// Host memory is not charged, and every device may be given access. In all else it counts as device 0's.
    fn is_on_host(&self) -> bool {
        self.location.kind == ON_HOST_NODE
    }
}

impl Memory {
    /// A handle that the program still owns.
    pub(super) fn referenced(&mut self, handle: Handle) -> Result<&mut Physical> {
        match self.handles.get_mut(handle) {
            Ok(physical) if physical.references > 0 => Ok(physical),
            _ => violation!(INVALID_VALUE, "{handle:#x} is not a memory handle, or has been released"),
        }
    }

    pub(super) fn add_reference(&mut self, handle: Handle) -> Handle {
        self.handles[handle].references += 1;
        self.lingering.remove(&handle);
        handle
    }

    pub(super) fn destroy_if_unused(&mut self, handle: Handle) {
        let physical = &self.handles[handle];
        if physical.references > 0 || physical.mappings > 0 {
            return;
        }
        if self.is_held_outside(physical) {
            self.lingering.insert(handle);
        } else if let Ok(Physical { prop, device, bytes, .. }) = self.handles.remove(handle) {
            if is_imported(bytes.start) {
                self.imported.remove(&bytes.start);
            } else if !prop.is_on_host() {
                self.devices[device].used -= bytes.end - bytes.start;
            }
            self.destroy_bytes(bytes);
        }
    }

    pub fn release(&mut self, handle: Handle) -> Result {
        self.referenced(handle)?.references -= 1;
        self.destroy_if_unused(handle);
        Ok(())
    }

    pub fn properties(&mut self, handle: Handle) -> Result<AllocationProp> {
        Ok(self.referenced(handle)?.prop)
    }

    pub fn retain(&mut self, address: u64) -> Result<Handle> {
        let Some(handle) = self.mapping_at(address).and_then(|(_, mapping)| mapping.handle) else {
            violation!(INVALID_VALUE, "{address:#x} is not mapped");
        };
        Ok(self.add_reference(handle))
    }

    pub fn free_addresses(&mut self, span: Span) -> Result {
        let Span { address, len } = span;
        require!(
            self.reservations.get(&address) == Some(&len),
            "{len} bytes at {address:#x} are not exactly one reservation"
        );
        if let Some((mapped, _)) = self.mappings.range(span.range()).next() {
            violation!(INVALID_VALUE, "{mapped:#x} is still mapped");
        }
        self.reservations.remove(&address);
        self.reserved_addresses -= len;
        self.addresses.give_back(span.range());
        Ok(())
    }

    /// Checks that a range is exactly some whole, adjacent mappings in one reservation.
    fn check_whole_mappings(&self, span: Span) -> Result {
        require!(span.len > 0, "the size is 0");
        self.check_bounds(span, false)?;
        let Range { start: mut address, end } = span.range();
        while address < end {
            let Some((start, mapping)) = self.mapping_at(address) else {
                violation!(INVALID_VALUE, "the range has a hole: {address:#x} is not mapped");
            };
            require!(
                start == address && mapping.len <= end - start,
                "the range covers only part of the mapping at {start:#x}"
            );
            address += mapping.len;
        }
        Ok(())
    }
}

impl Driver {
    fn device_at(&self, location: Location) -> Result<Device> {
        require!(location.kind == ON_DEVICE, "location type {} is not a device", location.kind);
        match self.device(location.id) {
            Ok(device) => Ok(device),
            Err(_) => violation!(INVALID_DEVICE, "there is no device {}", location.id),
        }
    }

    fn check_properties(&self, prop: &AllocationProp) -> Result<Device> {
        require!(prop.kind == PINNED, "allocation type {} is not pinned", prop.kind);
        require!(prop.win32_metadata == 0, "win32HandleMetaData must be null");
        require!(prop.reserved == [0; 4], "the reserved bytes of the properties must be 0");
        require!(prop.rdma_capable == 0 || self.settings.rdma, "the device does not allow the RDMA flag");
        let allowed = if self.settings.posix_handles { POSIX_FD } else { 0 };
        if prop.handle_types & !allowed != 0 {
            refuse!(NOT_SUPPORTED);
        }
        if prop.is_on_host() {
            require!(prop.location.id == 0, "there is no NUMA node {}", prop.location.id);
            require!(prop.rdma_capable == 0, "host memory cannot have the RDMA flag");
            return Ok(0);
        }
        self.device_at(prop.location)
    }

    pub fn granularity(&self, prop: &AllocationProp, option: u32) -> Result<u64> {
        require!(option <= 1, "{option} is not a kind of granularity");
        self.check_properties(prop).map(|_| self.settings.granularity)
    }

    fn check_granular(&self, what: &str, value: u64) -> Result {
        let granularity = self.settings.granularity;
        require!(
            value > 0 && value.is_multiple_of(granularity),
            "{what} {value:#x} is not a positive multiple of the granularity {granularity:#x}"
        );
        Ok(())
    }

    /// The hint is never followed, which the real driver is free to do too.
    pub fn reserve(&mut self, len: u64, alignment: u64, hint: u64, flags: u64) -> Result<u64> {
        require!(flags == 0, "flags must be 0");
        require!(
            len > 0 && (len | hint).is_multiple_of(host_page()),
            "size {len:#x} and address {hint:#x} must be multiples of the host page"
        );
        require!(
            alignment == 0 || alignment.is_power_of_two(),
            "alignment {alignment:#x} is not a power of two"
        );
        let memory = &mut self.memory;
        if len > self.settings.address_space.saturating_sub(memory.reserved_addresses) {
            refuse!(OUT_OF_MEMORY);
        }
        let alignment = if alignment == 0 { self.settings.granularity } else { alignment.max(host_page()) };
        let Some(address) = memory.addresses.take(len, alignment) else { refuse!(OUT_OF_MEMORY) };
        memory.reservations.insert(address, len);
        memory.reserved_addresses += len;
        Ok(address)
    }

    pub fn create(&mut self, len: u64, prop: AllocationProp, flags: u64) -> Result<Handle> {
        require!(flags == 0, "flags must be 0");
        self.check_granular("size", len)?;
        let device = self.check_properties(&prop)?;
        if self.settings.posix_broken && prop.handle_types == POSIX_FD {
            refuse!(NOT_SUPPORTED);
        }
        if !prop.is_on_host() {
            self.memory.charge(device, len, &self.settings)?;
        }
        let bytes = self.memory.contents.create(len);
        Ok(self.memory.handles.insert(Physical::new(prop, device, bytes)))
    }

    pub fn map(&mut self, span: Span, offset: u64, handle: Handle, flags: u64) -> Result {
        let Span { address, len } = span;
        require!(flags == 0, "flags must be 0");
        require!(offset == 0, "offset must be 0");
        self.check_granular("address", address)?;
        self.check_granular("size", len)?;
        let memory = &mut self.memory;
        memory.check_bounds(span, false)?;
        let taken =
            memory.mapping_at(address).is_some() || memory.mappings.range(span.range()).next().is_some();
        require!(!taken, "part of the {len} bytes at {address:#x} is already mapped");
        let Physical { device, ref bytes, .. } = *memory.referenced(handle)?;
        let bytes = bytes.clone();
        require!(
            len == bytes.end - bytes.start,
            "size {len} is not the handle's, {}",
            bytes.end - bytes.start
        );
        memory.charge_mapping(device, len, &self.settings)?;
        memory.handles[handle].mappings += 1;
        let (physical, handle) = (bytes.start, Some(handle));
        let mapping =
            Mapping { len, physical, handle, device, rights: Default::default(), last_uses: Vec::new() };
        memory.mappings.insert(address, mapping);
        Ok(())
    }

    /// These calls never wait, so taking addresses away from unfinished work is a fault.
    fn check_idle(&mut self, span: Span) {
        if let Some(access) = self.unfinished_use(span.range(), &Clock::default()) {
            let Span { address, len } = span;
            self.crash(&format!(
                "{len} bytes at {address:#x} are taken away before the host has seen the {access} finish"
            ));
        }
    }

    pub fn set_access(&mut self, span: Span, grants: &[AccessDesc]) -> Result {
        require!(!grants.is_empty(), "no device is named");
        self.memory.check_whole_mappings(span)?;
        let (mut changes, mut reduces) = (Vec::new(), false);
        for grant in grants {
            require!(
                [0, READ.into(), READ_WRITE.into()].contains(&grant.flags),
                "{} is not a kind of access",
                grant.flags
            );
            let (device, rights) = (self.device_at(grant.location)?, grant.flags as Rights);
            for (_, mapping) in self.memory.mappings.range(span.range()) {
                let prop = mapping.handle.map(|handle| self.memory.handles[handle].prop);
                let is_on_host = prop.is_some_and(|prop| prop.is_on_host());
                if !is_on_host && device != mapping.device && !self.are_peers(device, mapping.device) {
                    violation!(INVALID_DEVICE, "device {device} cannot access its peer {}", mapping.device);
                }
                if self.settings.rdma_broken && prop.is_some_and(|prop| prop.rdma_capable != 0) {
                    refuse!(UNKNOWN);
                }
                reduces |= rights < mapping.rights[device];
            }
            changes.push((device, rights));
        }
        if reduces {
            self.check_idle(span);
        }
        let Memory { mappings, addresses, contents, .. } = &mut self.memory;
        for (&start, mapping) in mappings.range_mut(span.range()) {
            changes.iter().for_each(|&(device, rights)| mapping.rights[device] = rights);
            addresses.show(start..start + mapping.len, contents.stores(), mapping.physical);
        }
        Ok(())
    }

    pub fn access(&self, location: Location, address: u64) -> Result<u64> {
        match self.memory.mapping_at(address) {
            Some((_, mapping)) => Ok(mapping.rights[self.device_at(location)?].into()),
            None => refuse!(INVALID_VALUE),
        }
    }

    pub fn unmap(&mut self, span: Span) -> Result {
        self.memory.check_whole_mappings(span)?;
        self.check_idle(span);
        if self.settings.unmap_waits {
            self.synchronize_context()?;
        }
        let memory = &mut self.memory;
        memory.addresses.hide(span.range());
        while let Some((&start, _)) = memory.mappings.range(span.range()).next() {
            if let Some(Mapping { handle: Some(handle), device, len, .. }) = memory.mappings.remove(&start) {
                memory.devices[device].mapped -= len;
                memory.handles[handle].mappings -= 1;
                memory.destroy_if_unused(handle);
            }
        }
        Ok(())
    }
}
