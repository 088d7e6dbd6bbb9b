//! Grow or remap: how far reserved memory may run ahead of the most ever allocated.

use crate::units::Bytes;

/// Debt is counted in hundredths of a remapped chunk, and each allocation forgives one.
const REMAP: u64 = 100;
/// Going back to a remembered mapping needs no driver, but it is still a miss.
const REVIVAL: u64 = 10;
/// The least number of remapped chunks that doubles the slack.
const LEAST_PERIOD: u64 = 4096;
/// Without a bound, a loop that never settles would grow until the device is full.
const MOST_DOUBLINGS: u64 = 6;

/// The slack starts small, and doubles each time another one and a half heaps have been remapped.
/// So a loop that would thrash buys some memory instead.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    slack_ratio: f64,
    debt: u64,
    /// The allocation count up to which debt has been forgiven.
    forgiven: u64,
}

impl Policy {
    /// A policy with no debt.
    pub fn new(slack_ratio: f64) -> Self {
        Self { slack_ratio, debt: 0, forgiven: 0 }
    }

    fn debt(&self, allocations: u64) -> u64 {
        self.debt.saturating_sub(allocations - self.forgiven)
    }

    /// Notes that chunks changed home, with and without a new mapping.
    pub(crate) fn charge(&mut self, remapped: u64, revived: u64, allocations: u64) {
        self.debt = self.debt(allocations) + remapped * REMAP + revived * REVIVAL;
        self.forgiven = allocations;
    }

    /// The reserved bytes beyond which remapping is preferred to growing.
    pub(crate) fn limit(&self, peak_allocated: Bytes, chunk: Bytes, allocations: u64) -> Bytes {
        let period = (peak_allocated / chunk * 3 / 2).max(LEAST_PERIOD) * REMAP;
        let doublings = (self.debt(allocations) / period).min(MOST_DOUBLINGS);
        let slack = self.slack_ratio * (1u64 << doublings) as f64;
        (peak_allocated as f64 * (1.0 + slack)) as Bytes
    }
}
