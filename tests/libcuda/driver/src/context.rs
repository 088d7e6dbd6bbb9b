//! Devices, their primary contexts, and each thread's stack of contexts.

use std::collections::HashMap;

use crate::abi::Handle;
use crate::capture::Mode;
use crate::clock::Clock;
use crate::driver::Driver;
use crate::status::{Result, refuse, require, violation};

pub type ThreadId = u64;
/// A device's ordinal, checked.
pub type Device = usize;

const FIRST_CONTEXT: Handle = 0xc7 << 32;

pub fn context_handle(device: Device) -> Handle {
    FIRST_CONTEXT + device as Handle
}

#[derive(Default)]
pub struct Context {
    pub retains: u64,
    pub active: bool,
    /// Anyone may reset a context, so meeting one that was is not the caller's fault.
    pub was_reset: bool,
    pub legacy_stream: Option<Handle>,
    pub per_thread_streams: HashMap<ThreadId, Handle>,
    /// All work queued in the context.
    pub work: Clock,
    /// The work of its blocking streams, which the legacy stream follows.
    pub blocking_work: Clock,
    /// The work of the legacy stream, which blocking streams follow.
    pub legacy_work: Clock,
    /// The devices whose `cuMemAlloc` memory its kernels may use.
    pub peers: Vec<Device>,
}

#[derive(Default)]
pub struct Thread {
    pub contexts: Vec<Device>,
    /// Pushes not yet popped.
    pushes: usize,
    pub capture_mode: Mode,
}

impl Thread {
    /// Whether something that should have been restored was not.
    pub fn is_changed(&self) -> bool {
        self.pushes > 0 || self.capture_mode != Mode::Global
    }
}

impl Driver {
    pub fn thread(&mut self) -> &mut Thread {
        self.threads.entry(self.call.thread).or_default()
    }

    pub fn device(&self, ordinal: i32) -> Result<Device> {
        match Device::try_from(ordinal) {
            Ok(device) if device < self.settings.devices => Ok(device),
            _ => refuse!(INVALID_DEVICE),
        }
    }

    pub fn uuid(&self, ordinal: i32) -> Result<[u8; 16]> {
        Ok([self.settings.machine_number(self.device(ordinal)?) as u8 + 1; 16])
    }

    pub fn device_of_context(&self, context: Handle) -> Result<Device> {
        let device = context.wrapping_sub(FIRST_CONTEXT) as Device;
        if device >= self.settings.devices {
            violation!(INVALID_CONTEXT, "{context:#x} is not a context");
        }
        Ok(device)
    }

    pub fn current_device(&mut self) -> Result<Device> {
        let Some(&device) = self.thread().contexts.last() else {
            violation!(INVALID_CONTEXT, "no context is current on this thread");
        };
        match self.contexts[device] {
            Context { active: true, .. } => Ok(device),
            Context { was_reset: true, .. } => refuse!(CONTEXT_IS_DESTROYED),
            _ => violation!(CONTEXT_IS_DESTROYED, "the current context's last reference has been released"),
        }
    }

    pub fn attribute(&self, attribute: u32) -> Result<i32> {
        Ok(match attribute {
            1..=3 => 1024,                            // threads in a block
            4 => 64,                                  // block depth
            5 => i32::MAX,                            // grid width
            6 | 7 => 65535,                           // grid height and depth
            8 => 48 << 10,                            // shared memory in a block
            10 => 32,                                 // warp size
            16 => 108,                                // multiprocessors
            39 => 2048,                               // threads in a multiprocessor
            41 | 115 | 125 => 1,                      // unified addressing, memory pools, interprocess events
            75 => self.settings.compute_major.into(), // compute capability, major
            102 => self.settings.vmm.into(),          // virtual memory management
            103 => self.settings.posix_handles.into(),
            110 | 116 => self.settings.rdma.into(),
            _ if (1..=160).contains(&attribute) => 0,
            _ => refuse!(INVALID_VALUE),
        })
    }

    pub fn are_peers(&self, device: Device, other: Device) -> bool {
        device != other && self.settings.peer_access
    }

    pub fn enable_peer(&mut self, context: Handle, flags: u32) -> Result {
        require!(flags == 0, "flags must be 0");
        let (device, peer) = (self.current_device()?, self.device_of_context(context)?);
        if !self.are_peers(device, peer) {
            refuse!(PEER_ACCESS_UNSUPPORTED);
        }
        if self.contexts[device].peers.contains(&peer) {
            refuse!(PEER_ACCESS_ALREADY_ENABLED);
        }
        self.contexts[device].peers.push(peer);
        Ok(())
    }

    pub fn retain_context(&mut self, device: Device) -> Handle {
        self.contexts[device].retains += 1;
        self.contexts[device].active = true;
        context_handle(device)
    }

    pub fn release_context(&mut self, device: Device) -> Result {
        let context = &mut self.contexts[device];
        if context.retains == 0 {
            violation!(
                INVALID_CONTEXT,
                "the context of device {device} is released more often than retained"
            );
        }
        context.retains -= 1;
        if context.retains == 0 {
            self.abandoned += self.destroy_context(device) as u64;
        }
        Ok(())
    }

    pub fn reset_context(&mut self, device: Device) {
        self.destroy_context(device);
        self.contexts[device].was_reset = true;
    }

    /// Destroys what belongs to a context, and says how many such objects the program had made.
    fn destroy_context(&mut self, device: Device) -> usize {
        let objects = |driver: &Self| {
            let streams = driver.streams.values().filter(|stream| !stream.built_in).count();
            streams + driver.events.len() + driver.modules.len() + driver.memory.allocations.len()
        };
        let before = objects(self);
        self.streams.retain(|stream| stream.device != device);
        self.events.retain(|event| event.device != device);
        self.modules.retain(|module| module.device != device);
        self.captures.retain(|_, capture| self.streams.get(capture.origin).is_ok());
        self.memory.free_allocations_of(device);
        let Context { retains, was_reset, .. } = self.contexts[device];
        let old = std::mem::replace(
            &mut self.contexts[device],
            Context { retains, was_reset, ..Context::default() },
        );
        // The work is not reported as seen, since nothing promises that destruction waits for it; but a later
        // context's synchronisation covers it.
        self.contexts[device].work = old.work;
        before - objects(self)
    }

    pub fn push_context(&mut self, context: Handle) -> Result {
        let device = self.device_of_context(context)?;
        self.thread().contexts.push(device);
        self.thread().pushes += 1;
        Ok(())
    }

    pub fn pop_context(&mut self) -> Result<Handle> {
        let thread = self.thread();
        let Some(device) = thread.contexts.pop() else {
            violation!(INVALID_CONTEXT, "this thread's context stack is empty");
        };
        thread.pushes = thread.pushes.saturating_sub(1);
        Ok(context_handle(device))
    }

    /// Replaces the top of the stack; null pops it.
    pub fn set_context(&mut self, context: Handle) -> Result {
        let device = (context != 0).then(|| self.device_of_context(context)).transpose()?;
        let thread = self.thread();
        thread.contexts.pop();
        thread.contexts.extend(device);
        thread.pushes = thread.pushes.min(thread.contexts.len());
        Ok(())
    }

    pub fn synchronize_context(&mut self) -> Result {
        let device = self.current_device()?;
        if self.invalidate_captures_of(|stream| stream.device == device) {
            violation!(STREAM_CAPTURE_UNSUPPORTED, "a stream of this context is capturing");
        }
        self.awaited = Some(self.contexts[device].work.clone());
        Ok(())
    }
}
