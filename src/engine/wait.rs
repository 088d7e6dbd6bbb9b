//! How an operation asks the host to wait, and how that wait begins and ends.
//!
//! A [`Wait`] is only a request, so an operation may drop one. [`Blocked::begin`] turns it into something that can be
//! waited for without the lock, and every `begin` is followed by one [`Blocked::end`].

use std::thread;
use std::time::Duration;

use vmheap_planner::Marks;

use super::State;
use super::captures::DroppedGraphs;
use super::ended_pins::PinCount;
use super::fences::{CoveredWork, PendingFences};
use crate::driver::Driver;
use crate::error::{DriverError, Error, Result};

/// How often a call looks whether another thread has finished. Only beginning a capture, and putting to sleep or
/// waking one pool from two threads, wait like this, and what they wait for takes milliseconds.
const LOOK_AGAIN_AFTER: Duration = Duration::from_micros(200);

/// What an operation needs before it can go on.
#[derive(Debug)]
pub(crate) enum Wait {
    /// This work has finished.
    Work(Marks),
    /// The whole device has been idle. No capture may be open, since this would invalidate it.
    Device,
    /// Another thread's call has got further.
    OtherThread,
}

/// Why an operation stopped before its end.
#[derive(Debug)]
pub(crate) enum Stop {
    Wait(Wait),
    Failed(Error),
}

/// The result of one try at an operation, under the lock.
pub(crate) type Attempt<T> = Result<T, Stop>;

impl From<Wait> for Stop {
    fn from(wait: Wait) -> Self {
        Self::Wait(wait)
    }
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl From<DriverError> for Stop {
    fn from(error: DriverError) -> Self {
        Self::Failed(error.into())
    }
}

/// A wait that has begun.
pub(super) enum Blocked {
    Fences(PendingFences),
    /// With what is known to be over once the device has been idle.
    Device(CoveredWork, DroppedGraphs, PinCount),
    OtherThread,
}

impl Blocked {
    pub(super) fn begin(state: &mut State, wait: Wait) -> Result<Self> {
        match wait {
            Wait::Work(marks) => {
                match state.fences.fences_for(&marks, &mut state.space, &mut state.journal)? {
                    Some(fences) => {
                        state.journal.begin_host_waits(fences.count());
                        Ok(Self::Fences(fences))
                    }
                    None => Self::begin(state, Wait::Device),
                }
            }
            Wait::Device => {
                if state.is_capturing() {
                    return Err(Error::CaptureOpen("wait for the device"));
                }
                state.captures.hold_off();
                state.journal.begin_host_waits(1);
                let work = state.fences.begin_device_wait(&mut state.space, &mut state.journal);
                Ok(Self::Device(work, state.captures.dropped_so_far(), state.ended_pins.so_far()))
            }
            Wait::OtherThread => Ok(Self::OtherThread),
        }
    }

    /// Blocks the calling thread, which does not hold the lock.
    pub(super) fn block(&self, driver: &dyn Driver) -> Result<()> {
        match self {
            Self::Fences(fences) => fences.synchronize()?,
            Self::Device(..) => driver.synchronize()?,
            Self::OtherThread => thread::sleep(LOOK_AGAIN_AFTER),
        }
        Ok(())
    }

    /// Enters what the wait has shown, given the `outcome` of [`block`](Self::block).
    pub(super) fn end(self, state: &mut State, outcome: Result<()>) -> Result<()> {
        state.journal.end_host_waits();
        match self {
            Self::Fences(fences) => {
                outcome?;
                state.fences.end_fence_wait(fences, &mut state.space, &mut state.journal);
            }
            Self::Device(work, graphs, pins) => {
                state.captures.stop_holding_off();
                outcome?;
                state.fences.end_device_wait(work, &mut state.space, &mut state.journal);
                state.ended_pins.end_device_wait(pins);
                state.forget_graphs(graphs);
            }
            Self::OtherThread => {}
        }
        state.count_reusable();
        Ok(())
    }
}
