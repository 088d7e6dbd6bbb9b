//! Events: snapshots of a stream's work.

use std::time::Instant;

use crate::abi::{Handle, IpcHandle};
use crate::clock::Clock;
use crate::context::Device;
use crate::driver::Driver;
use crate::status::{Result, refuse, require, violation};
use crate::work::Work;

const DISABLE_TIMING: u32 = 2;
const INTERPROCESS: u32 = 4;
/// The first word of an event's IPC handle.
const EVENT: u64 = u64::from_le_bytes(*b"ipc evnt");
const WAIT_EXTERNAL: u32 = 1;

#[derive(Clone)]
pub enum Snapshot {
    Never,
    Recorded {
        work: Clock,
        at: Instant,
    },
    /// `nodes` counts in the capture's own lanes.
    Captured {
        capture: u64,
        nodes: Clock,
    },
}

pub struct Event {
    pub device: Device,
    timed: bool,
    interprocess: bool,
    pub snapshot: Snapshot,
}

impl Driver {
    pub fn create_event(&mut self, flags: u32) -> Result<Handle> {
        require!(flags < 8, "unknown event flags {flags:#x}");
        let (timed, interprocess) = (flags & DISABLE_TIMING == 0, flags & INTERPROCESS != 0);
        require!(!(timed && interprocess), "an interprocess event must have timing disabled");
        let device = self.current_device()?;
        Ok(self.events.insert(Event { device, timed, interprocess, snapshot: Snapshot::Never }))
    }

    pub fn event_handle(&mut self, event: Handle) -> Result<IpcHandle> {
        require!(self.events.get(event)?.interprocess, "event {event:#x} was not created as interprocess");
        Ok(IpcHandle([EVENT, std::process::id().into(), event, 0, 0, 0, 0, 0]))
    }

    /// Another process's work has taken effect by the time it is queued, so here its event is always complete.
    pub fn open_event(&mut self, handle: IpcHandle) -> Result<Handle> {
        let IpcHandle([EVENT, process, ..]) = handle else { refuse!(INVALID_VALUE) };
        if process == u64::from(std::process::id()) {
            violation!(INVALID_CONTEXT, "a process cannot open its own handle");
        }
        self.create_event(DISABLE_TIMING | INTERPROCESS)
    }

    pub fn record(&mut self, event: Handle, stream: Handle) -> Result {
        let stream = self.usable(stream)?;
        if self.events.get(event)?.device != self.streams[stream].device {
            violation!(INVALID_HANDLE, "event {event:#x} and stream {stream:#x} are of different contexts");
        }
        self.events[event].snapshot = match &self.streams[stream].capture {
            Some(member) => Snapshot::Captured { capture: member.capture, nodes: member.nodes.clone() },
            None => {
                self.follow(stream, &Clock::default());
                Snapshot::Recorded { work: self.streams[stream].work.clone(), at: Instant::now() }
            }
        };
        Ok(())
    }

    /// Records the work of every stream of a context, destroyed ones included.
    pub fn record_context(&mut self, context: Handle, event: Handle) -> Result {
        if !self.settings.has_context_events() {
            refuse!(NOT_SUPPORTED);
        }
        let device = self.device_of_context(context)?;
        if self.events.get(event)?.device != device {
            violation!(INVALID_HANDLE, "event {event:#x} is of another context");
        }
        if self.invalidate_captures_of(|stream| stream.device == device) {
            violation!(STREAM_CAPTURE_UNSUPPORTED, "a stream of this context is capturing");
        }
        let work = self.contexts[device].work.clone();
        self.events[event].snapshot = Snapshot::Recorded { work, at: Instant::now() };
        Ok(())
    }

    /// What the host waits for or asks about when it names an event.
    pub fn work_before(&mut self, event: Handle) -> Result<Clock> {
        match self.events.get(event)?.snapshot.clone() {
            Snapshot::Never => Ok(Clock::default()),
            Snapshot::Recorded { work, .. } => Ok(work),
            Snapshot::Captured { capture, .. } => {
                self.invalidate(capture);
                violation!(CAPTURED_EVENT, "event {event:#x} was last recorded inside a capture")
            }
        }
    }

    pub fn wait_event(&mut self, stream: Handle, event: Handle, flags: u32) -> Result {
        require!(flags <= WAIT_EXTERNAL, "unknown wait flags {flags:#x}");
        let stream = self.usable(stream)?;
        let capturing = self.streams[stream].capture.as_ref().map(|member| member.capture);
        match (self.events.get(event)?.snapshot.clone(), capturing) {
            (Snapshot::Captured { capture, nodes }, _) => return self.join_capture(stream, capture, &nodes),
            (_, Some(_)) if flags == WAIT_EXTERNAL => return self.submit(stream, Work::Wait(event)),
            (_, Some(capture)) => {
                self.invalidate(capture);
                violation!(
                    STREAM_CAPTURE_ISOLATION,
                    "a capturing stream waits for an event outside its capture"
                )
            }
            (Snapshot::Recorded { work, .. }, None) => self.follow(stream, &work),
            (Snapshot::Never, None) => {}
        }
        Ok(())
    }

    /// The host time between the two records: work takes effect as it is queued.
    pub fn elapsed_ms(&mut self, start: Handle, end: Handle) -> Result<f32> {
        let mut time = |event| {
            let work = self.work_before(event)?;
            let Event { timed: true, snapshot: Snapshot::Recorded { at, .. }, .. } = self.events[event]
            else {
                violation!(
                    INVALID_HANDLE,
                    "event {event:#x} has no time: it is untimed or was never recorded"
                );
            };
            self.query(&work).map(|()| at)
        };
        let (start, end) = (time(start)?, time(end)?);
        Ok(end.saturating_duration_since(start).as_secs_f32() * 1e3)
    }
}
