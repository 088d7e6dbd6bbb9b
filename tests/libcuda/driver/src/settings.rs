//! What a test can set and read by name.

use crate::context::Device;
use crate::driver::Driver;
use crate::faults::{Fault, Schedule};
use crate::progress::Pace;
use crate::status::{Code, Result, require, violation};

pub const MAX_DEVICES: usize = 16;
pub const ENV_PREFIX: &str = "STRICT_CUDA_";

/// The counts that are zero once a program has cleaned up.
const RESOURCES: [&str; 15] = [
    "handles",
    "mappings",
    "reservations",
    "allocations",
    "opened_allocations",
    "host_allocations",
    "events",
    "streams",
    "modules",
    "graphs",
    "user_objects",
    "captures",
    "context_retains",
    "abandoned",
    "thread_changes",
];

pub struct Settings {
    pub devices: usize,
    /// Which of the machine's devices this process sees as number 0.
    pub first_device: u64,
    pub memory: u64,
    pub granularity: u64,
    pub address_space: u64,
    /// Bytes that other processes hold on each device.
    pub taken: u64,
    /// The bytes of page tables that one mapped granule needs.
    pub mapping_cost: u64,
    /// How many bytes a device can map before it needs more page tables. By default, a little over its memory.
    pub free_mapping: Option<u64>,
    pub driver_version: i32,
    pub compute_major: u8,
    pub vmm: bool,
    pub posix_handles: bool,
    /// The device says that it has POSIX handles, and then refuses to create memory with one.
    pub posix_broken: bool,
    pub rdma: bool,
    /// The device says that it allows the RDMA flag, and then refuses access to memory that has it.
    pub rdma_broken: bool,
    pub peer_access: bool,
    /// Unmapping waits for all work of the context.
    pub unmap_waits: bool,
    pub stall_timeout_ms: u64,
    pub print: bool,
    pub fatal: bool,
    pub check_leaks: bool,
    pub shut_down_at_exit: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            devices: 1,
            first_device: 0,
            memory: 80 << 30,
            granularity: 2 << 20,
            address_space: u64::MAX,
            taken: 0,
            mapping_cost: 4 << 10,
            free_mapping: None,
            driver_version: 12080,
            compute_major: 8,
            vmm: true,
            posix_handles: true,
            posix_broken: false,
            rdma: true,
            rdma_broken: false,
            peer_access: true,
            unmap_waits: false,
            stall_timeout_ms: 30_000,
            print: true,
            fatal: false,
            check_leaks: false,
            shut_down_at_exit: false,
        }
    }
}

impl Settings {
    /// A device's number on the machine, on which all processes agree.
    pub fn machine_number(&self, device: Device) -> u64 {
        (self.first_device + device as u64) % MAX_DEVICES as u64
    }

    /// None if this process does not see the device.
    pub fn ordinal_of(&self, machine_number: u64) -> Option<Device> {
        (0..self.devices).find(|&device| self.machine_number(device) == machine_number)
    }

    /// Whether there is a `cuCtxRecordEvent`.
    pub fn has_context_events(&self) -> bool {
        self.driver_version >= 12050
    }
}

fn number(text: &str) -> Result<u64> {
    let units = [("KiB", 10), ("MiB", 20), ("GiB", 30), ("TiB", 40)];
    let with_unit = units.into_iter().find_map(|(unit, shift)| Some((text.strip_suffix(unit)?, shift)));
    let (digits, shift) = with_unit.unwrap_or((text, 0));
    match digits.trim().parse::<u64>().ok().and_then(|count| count.checked_mul(1 << shift)) {
        Some(value) => Ok(value),
        None => violation!(INVALID_VALUE, "{text:?} is not a whole number, with or without KiB..TiB"),
    }
}

/// Splits `name.3` into the name and the device.
fn per_device(name: &str) -> Result<(&str, Option<usize>)> {
    let Some((name, device)) = name.split_once('.') else { return Ok((name, None)) };
    let device = number(device)? as usize;
    require!(device < MAX_DEVICES, "there is no device {device}");
    Ok((name, Some(device)))
}

/// Reads `filter:nth:code[:times]`, or `filter:one_in:code[:seed]`.
fn fault(text: &str, random: bool) -> Result<Fault> {
    let mut fields = text.split(':');
    let filter = fields.next().unwrap_or_default().to_owned();
    let (when, code, last) = match fields.map(number).collect::<Result<Vec<_>>>()?[..] {
        [when @ (1..), code] => (when, code, 1),
        [when @ (1..), code, last] => (when, code, last),
        _ => violation!(INVALID_VALUE, "{text:?} is not calls:n:code[:extra] with n from 1"),
    };
    let schedule = match random {
        true => Schedule::Random { one_in: when, random: fastrand::Rng::with_seed(last) },
        false => Schedule::Counted { skip: when - 1, times: last },
    };
    Ok(Fault { filter, code: code as Code, schedule })
}

impl Driver {
    pub fn set(&mut self, name: &str, value: &str) -> Result {
        let settings = &mut self.settings;
        let switch = || number(value).map(|value| value != 0);
        match name {
            "devices" => {
                require!(number(value)? <= MAX_DEVICES as u64, "at most {MAX_DEVICES} devices");
                settings.devices = number(value)? as usize;
            }
            "granularity" => {
                let bytes = number(value)?;
                require!(
                    bytes.is_power_of_two() && bytes >= 64 << 10,
                    "granularity is a power of two from 64KiB"
                );
                settings.granularity = bytes;
            }
            "first_device" => settings.first_device = number(value)? % MAX_DEVICES as u64,
            "memory" => settings.memory = number(value)?,
            "address_space" => settings.address_space = number(value)?,
            "taken" => settings.taken = number(value)?,
            "mapping_cost" => settings.mapping_cost = number(value)?,
            "free_mapping" => settings.free_mapping = Some(number(value)?),
            "driver_version" => settings.driver_version = number(value)? as i32,
            "rdma_broken" => settings.rdma_broken = switch()?,
            "compute_major" => settings.compute_major = number(value)? as u8,
            "vmm" => settings.vmm = switch()?,
            "posix_handles" => settings.posix_handles = switch()?,
            "posix_broken" => settings.posix_broken = switch()?,
            "rdma" => settings.rdma = switch()?,
            "unmap_waits" => settings.unmap_waits = switch()?,
            "peer_access" => settings.peer_access = switch()?,
            "stall_timeout_ms" => settings.stall_timeout_ms = number(value)?,
            "print" => settings.print = switch()?,
            "fatal" => settings.fatal = switch()?,
            "check_leaks" => settings.check_leaks = switch()?,
            "shut_down_at_exit" => settings.shut_down_at_exit = switch()?,
            "shut_down" => self.shut_down = switch()?,
            "lost" => self.sticky = Some(number(value)? as Code).filter(|&code| code != 0),
            "seed" => self.progress.random.seed(number(value)?),
            "pace" => {
                self.progress.pace = match value {
                    "slow" => Pace::Slow,
                    "prompt" => Pace::Prompt,
                    "random" => Pace::Random,
                    _ => violation!(INVALID_VALUE, "pace is slow, prompt or random, not {value:?}"),
                }
            }
            "fail" if value.is_empty() => self.calls.faults.clear(),
            "fail" => self.calls.faults.push(fault(value, false)?),
            "fail_randomly" => self.calls.faults.push(fault(value, true)?),
            _ => violation!(INVALID_VALUE, "there is no setting {name:?}"),
        }
        Ok(())
    }

    pub fn get(&mut self, name: &str) -> Result<u64> {
        self.memory.collect_lingering();
        let memory = &self.memory;
        Ok(match per_device(name)? {
            ("bytes", None) => memory.devices.iter().map(|device| device.used).sum(),
            ("bytes", Some(device)) => memory.devices[device].used,
            ("imported_bytes", None) => memory.imported_bytes(),
            ("page_table_bytes", None) => memory.devices[0].page_tables(0, &self.settings),
            ("peak_bytes", None) => memory.devices[0].peak,
            ("reserved_addresses", None) => memory.reserved_addresses,
            ("failures_injected", None) => self.calls.failures_injected,
            ("abandoned", None) => self.abandoned,
            ("context_retains", None) => self.contexts.iter().map(|context| context.retains).sum(),
            (name, None) => self.count(name)? as u64,
            _ => violation!(INVALID_VALUE, "there is no figure {name:?}"),
        })
    }

    fn count(&self, name: &str) -> Result<usize> {
        let memory = &self.memory;
        Ok(match name {
            "handles" => memory.handles.len() - memory.handles_kept_by_importers(),
            "rdma_handles" => memory.handles.values().filter(|handle| handle.prop.rdma_capable != 0).count(),
            "mappings" => memory.mappings.len() - memory.allocations.len() - memory.opened.len(),
            "reservations" => memory.reservations.len(),
            "allocations" => memory.allocations.len(),
            "opened_allocations" => memory.opened.len(),
            "host_allocations" => memory.pinned.len(),
            "events" => self.events.len(),
            "streams" => self.streams.values().filter(|stream| !stream.built_in).count(),
            "modules" => self.modules.len(),
            "graphs" => self.graphs.len() + self.executables.len(),
            "user_objects" => self.user_objects.len(),
            "captures" => self.captures.len(),
            "thread_changes" => self.threads.values().filter(|thread| thread.is_changed()).count(),
            "blocked_threads" => self.blocked_threads,
            _ => violation!(INVALID_VALUE, "there is no figure {name:?}"),
        })
    }

    /// What has not been cleaned up, as `name=count` pairs. Nothing can be once the context is gone.
    pub fn leaks(&mut self) -> String {
        if self.shut_down || self.sticky.is_some() || self.contexts.iter().any(|context| context.was_reset) {
            return String::new();
        }
        let leak =
            |name| self.get(name).ok().filter(|&count| count > 0).map(|count| format!("{name}={count}"));
        RESOURCES.into_iter().filter_map(leak).collect::<Vec<_>>().join(" ")
    }
}
