//! Sharing memory between processes: handles as file descriptors, and the legacy handles of `cuMemAlloc` memory.
//!
//! Memory stays charged to the process that created it, for as long as any process keeps it alive.

use std::ops::Range;
use std::os::fd::{AsRawFd, IntoRawFd, RawFd};

use super::store::{self, Holder, Label, Store};
use super::stores::is_imported;
use super::vmm::{POSIX_FD, Physical};
use super::{Mapping, Memory};
use crate::abi::{AllocationProp, Handle, IpcHandle, Location};
use crate::context::Device;
use crate::driver::Driver;
use crate::status::{Result, refuse, require, violation};

/// The first words of labels and legacy handles.
const VMM_MEMORY: u64 = u64::from_le_bytes(*b"vmm mem.");
const LEGACY_MEMORY: u64 = u64::from_le_bytes(*b"ipc mem.");
const LAZY_ENABLE_PEER_ACCESS: u32 = 1;

/// What `cuIpcOpenMemHandle` has mapped.
pub struct Opened {
    pub(super) bytes: Range<u64>,
    /// The context that opened it.
    pub(super) device: Device,
    opens: u64,
}

impl Memory {
    /// Whether an exported descriptor is still open, or another process has imported the memory.
    pub(super) fn is_held_outside(&self, physical: &Physical) -> bool {
        // Descriptors come first, since an importer takes its hold before it closes the descriptor.
        self.is_held_by(physical, Holder::Descriptor) || self.is_held_by(physical, Holder::Importer)
    }

    fn is_held_by(&self, physical: &Physical, holder: Holder) -> bool {
        physical.exported && self.contents.stores().own().is_held(physical.bytes.start, holder)
    }

    /// Destroys the released memory that the last descriptor or importer has since let go.
    pub fn collect_lingering(&mut self) {
        for handle in std::mem::take(&mut self.lingering) {
            self.destroy_if_unused(handle);
        }
    }

    /// The handles that only other processes keep alive. They are not this one's leak.
    pub fn handles_kept_by_importers(&self) -> usize {
        let is_kept = |&&handle: &&Handle| !self.is_held_by(&self.handles[handle], Holder::Descriptor);
        self.lingering.iter().filter(is_kept).count()
    }

    pub fn imported_bytes(&self) -> u64 {
        let handles = self.imported.values().map(|&handle| &self.handles[handle].bytes);
        handles
            .chain(self.opened.values().map(|opened| &opened.bytes))
            .map(|bytes| bytes.end - bytes.start)
            .sum()
    }

    /// Freeing memory that another process has open is undefined behaviour.
    pub(super) fn withdraw_legacy_handle(&self, address: u64, physical: u64) -> Result {
        let store = self.contents.stores().own();
        store.set_label(physical, Label::default());
        require!(!store.is_held(physical, Holder::Importer), "another process still has {address:#x} open");
        Ok(())
    }

    pub(super) fn close_opened(&mut self, address: u64) {
        if let Some(Opened { bytes, .. }) = self.opened.remove(&address) {
            self.remove_whole(address, bytes);
        }
    }
}

impl Driver {
    pub fn export(&mut self, handle: Handle, kind: u32, flags: u64) -> Result<RawFd> {
        require!(flags == 0, "flags must be 0");
        let physical = self.memory.referenced(handle)?;
        let (prop, bytes) = (physical.prop, physical.bytes.clone());
        require!(
            kind == POSIX_FD && prop.handle_types == kind,
            "handle type {kind} was not requested at creation"
        );
        require!(!is_imported(bytes.start), "{handle:#x} was imported, and only its creator may export it");
        let device = self.settings.machine_number(physical.device);
        if !std::mem::replace(&mut physical.exported, true) {
            let (place, rdma) = (prop.location.kind.into(), prop.rdma_capable.into());
            let label = [VMM_MEMORY, bytes.end - bytes.start, device, place, rdma, handle, 0, 0];
            self.memory.contents.share(bytes.clone(), label);
        }
        match self.memory.contents.stores().own().descriptor(bytes.start) {
            Ok(file) => Ok(file.into_raw_fd()),
            Err(_) => refuse!(OPERATING_SYSTEM),
        }
    }

    /// Importing the same memory again gives the same handle, with one more reference.
    pub fn import(&mut self, descriptor: usize, kind: u32) -> Result<Handle> {
        if kind != POSIX_FD || !self.settings.posix_handles {
            refuse!(NOT_SUPPORTED);
        }
        let path = format!("/proc/self/fd/{descriptor}");
        let (Some(identity), Some(offset)) =
            (Store::identity_at(&path), store::position_of(descriptor as RawFd))
        else {
            violation!(INVALID_VALUE, "descriptor {descriptor} is not exported memory");
        };
        let memory = &mut self.memory;
        let known = match memory.contents.stores().find(identity, offset) {
            Some(start) if is_imported(start) => memory.imported.get(&start).copied(),
            Some(start) => match memory.contents.label(start) {
                [VMM_MEMORY, .., handle, _, _] => Some(handle),
                _ => violation!(INVALID_VALUE, "descriptor {descriptor} is not exported memory"),
            },
            None => None,
        };
        match known {
            Some(handle) => Ok(memory.add_reference(handle)),
            None => self.import_anew(&path, identity, offset),
        }
    }

    fn import_anew(&mut self, path: &str, identity: u64, offset: u64) -> Result<Handle> {
        let Ok(start) = self.memory.contents.hold(path, identity, offset) else { refuse!(OPERATING_SYSTEM) };
        let [VMM_MEMORY, len, device, place, rdma, ..] = self.memory.contents.label(start) else {
            self.memory.contents.let_go(start);
            violation!(INVALID_VALUE, "{path} is not exported memory");
        };
        let Some(device) = self.settings.ordinal_of(device) else {
            self.memory.contents.let_go(start);
            refuse!(INVALID_DEVICE);
        };
        let location = Location { kind: place as u32, id: device as i32 };
        let prop = AllocationProp::exportable(location, rdma as u8);
        let handle = self.memory.handles.insert(Physical::new(prop, device, start..start + len));
        self.memory.imported.insert(start, handle);
        Ok(handle)
    }

    /// Programs try this to learn what kind of memory they have, so a refusal is no violation.
    pub fn legacy_handle(&mut self, address: u64) -> Result<IpcHandle> {
        let memory = &mut self.memory;
        let Some((base, &Mapping { physical, len, device, .. })) = memory.mapping_at(address) else {
            refuse!(INVALID_VALUE);
        };
        let Some(allocation) = memory.allocations.get_mut(&base).filter(|allocation| !allocation.pooled)
        else {
            refuse!(INVALID_VALUE);
        };
        if !std::mem::replace(&mut allocation.exported, true) {
            let label =
                [LEGACY_MEMORY, allocation.len, self.settings.machine_number(device), len, 0, 0, 0, 0];
            memory.contents.share(physical..physical + allocation.len, label);
        }
        let store = memory.contents.stores().own();
        let (process, descriptor) = (std::process::id().into(), store.file().as_raw_fd() as u64);
        Ok(IpcHandle([LEGACY_MEMORY, process, descriptor, store.identity, physical, 0, 0, 0]))
    }

    /// A handle whose memory has been freed, or whose process has ended, is refused.
    pub fn open_legacy(&mut self, handle: IpcHandle, flags: u32) -> Result<u64> {
        require!(flags <= LAZY_ENABLE_PEER_ACCESS, "unknown flags {flags:#x}");
        let IpcHandle([LEGACY_MEMORY, process, descriptor, identity, offset @ ..store::CAPACITY, ..]) =
            handle
        else {
            refuse!(INVALID_VALUE);
        };
        let device = self.current_device()?;
        let memory = &mut self.memory;
        let known = memory.contents.stores().find(identity, offset);
        if known.is_some_and(|start| !is_imported(start)) {
            violation!(INVALID_CONTEXT, "a process cannot open its own handle");
        }
        if let Some((&address, opened)) =
            memory.opened.iter_mut().find(|(_, it)| Some(it.bytes.start) == known)
        {
            opened.opens += 1;
            return Ok(address);
        }
        let path = format!("/proc/{process}/fd/{descriptor}");
        if Store::identity_at(&path) != Some(identity) {
            refuse!(INVALID_HANDLE);
        }
        let Ok(start) = memory.contents.hold(&path, identity, offset) else { refuse!(OPERATING_SYSTEM) };
        self.map_legacy(start, device).inspect_err(|_| self.memory.contents.let_go(start))
    }

    fn map_legacy(&mut self, start: u64, device: Device) -> Result<u64> {
        let [LEGACY_MEMORY, len, owner, requested, ..] = self.memory.contents.label(start) else {
            refuse!(INVALID_HANDLE);
        };
        if owner != self.settings.machine_number(device) && !self.settings.peer_access {
            refuse!(PEER_ACCESS_UNSUPPORTED);
        }
        let address = self.memory.take_whole(len)?;
        self.memory.map_whole(address, requested, start, device);
        self.memory.opened.insert(address, Opened { bytes: start..start + len, device, opens: 1 });
        Ok(address)
    }

    /// Waits for the context, as freeing does.
    pub fn close_legacy(&mut self, address: u64) -> Result {
        let Some(opened) = self.memory.opened.get_mut(&address) else {
            violation!(INVALID_VALUE, "{address:#x} is not open from cuIpcOpenMemHandle");
        };
        opened.opens -= 1;
        if opened.opens == 0 {
            self.awaited = Some(self.contexts[opened.device].work.clone());
            self.memory.close_opened(address);
        }
        Ok(())
    }
}
