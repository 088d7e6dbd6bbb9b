//! How far the device has got, and how much of that the host knows.

use crate::abi::Handle;
use crate::clock::{Clock, Tick};

/// When queued work finishes, if the host does not wait for it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pace {
    /// Never.
    Slow,
    /// At once.
    Prompt,
    /// At seeded random moments.
    Random,
}

/// `seen` ⊆ `finished` ⊆ `queued`, and nothing at or behind a stall is in `finished`.
pub struct Progress {
    pub pace: Pace,
    pub random: fastrand::Rng,
    queued: Clock,
    finished: Clock,
    seen: Clock,
    stalls: Vec<(Handle, Tick)>,
    lanes: usize,
    retired: Vec<usize>,
}

impl Progress {
    pub fn new() -> Self {
        Self {
            pace: Pace::Slow,
            random: fastrand::Rng::with_seed(0),
            queued: Clock::default(),
            finished: Clock::default(),
            seen: Clock::default(),
            stalls: Vec::new(),
            lanes: 0,
            retired: Vec::new(),
        }
    }

    /// A lane for a new stream. To keep clocks short it takes over a destroyed stream's lane, but only one
    /// whose work the host has seen finish: sharing a lane orders the new work after the old.
    pub fn open_lane(&mut self) -> usize {
        match self.retired.iter().position(|&lane| self.seen.count(lane) == self.queued.count(lane)) {
            Some(index) => self.retired.swap_remove(index),
            None => {
                self.lanes += 1;
                self.lanes - 1
            }
        }
    }

    pub fn retire_lane(&mut self, lane: usize) {
        self.retired.push(lane);
    }

    pub fn queue(&mut self, lane: usize) -> Tick {
        self.queued.advance(lane)
    }

    /// The work whose completion some call has reported to the host, on any thread.
    pub fn seen(&self) -> &Clock {
        &self.seen
    }

    pub fn stall(&mut self, stream: Handle, at: Tick) {
        self.stalls.push((stream, at));
    }

    pub fn resume(&mut self, stream: Option<Handle>) {
        self.stalls.retain(|&(stalled, _)| stream.is_some_and(|stream| stream != stalled));
    }

    pub fn is_stalled(&self, work: &Clock) -> bool {
        self.stalls.iter().any(|&(_, at)| work.contains(at))
    }

    /// Lets the device finish `work`, unless a stall holds it up. The host is not told.
    pub fn finish(&mut self, work: &Clock) {
        if !self.is_stalled(work) {
            self.finished.join(work);
        }
    }

    /// Gives the device a chance to finish `work` by itself, and says whether it is finished.
    pub fn poll(&mut self, work: &Clock) -> bool {
        if self.pace == Pace::Prompt || (self.pace == Pace::Random && self.random.u8(..4) == 0) {
            self.finish(work);
        }
        self.finished.covers(work)
    }

    /// Tells the host that `work` has finished.
    pub fn report(&mut self, work: &Clock) {
        self.finished.join(work);
        self.seen.join(work);
    }
}
