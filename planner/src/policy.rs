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

#[cfg(test)]
mod tests {
    use super::Policy;

    /// The slack, in 1024ths, of a heap of `chunks` chunks.
    fn slack(policy: &Policy, chunks: u64, allocations: u64) -> u64 {
        policy.limit(chunks << 20, 1 << 20, allocations).div_ceil(chunks << 10) - 1024
    }

    fn after(remapped: u64, revived: u64) -> Policy {
        let mut policy = Policy::new(1.0 / 1024.0);
        policy.charge(remapped, revived, 0);
        policy
    }

    #[test]
    fn the_slack_doubles_with_each_heap_and_a_half_up_to_six_times() {
        let slacks = [0, 14_999, 15_000, 30_000, 90_000, 900_000].map(|it| slack(&after(it, 0), 10_000, 0));
        assert_eq!(slacks, [1, 1, 2, 4, 64, 64]);
    }

    #[test]
    fn a_small_heap_counts_as_4096_chunks_and_a_revival_as_a_tenth() {
        assert_eq!([after(4095, 9), after(4095, 10)].map(|it| slack(&it, 10, 0)), [1, 2]);
    }

    #[test]
    fn each_allocation_forgives_a_hundredth_of_a_chunk_once() {
        let mut policy = after(4097, 0);
        assert_eq!([100, 101].map(|allocations| slack(&policy, 10, allocations)), [2, 1]);
        policy.charge(1, 0, 150);
        assert_eq!([200, 201].map(|allocations| slack(&policy, 10, allocations)), [2, 1]);
    }
}
