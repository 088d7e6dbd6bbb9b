//! Measures how long the heap holds its callers up.
//!
//! A *stall* is one call to the heap that has the driver create, map, unmap, release or copy memory, or that waits for
//! the device. Its length is the time spent on those, added up over the call. The clock is read only around such work,
//! so a request that finds a free span never reads it.

use std::time::Duration;

/// What a thread spent time on.
#[derive(Clone, Copy, Debug)]
pub(in crate::engine) enum Delay {
    Driver(Duration),
    Wait(Duration),
}

/// The length of one call's stall so far, or `None` if it has not stalled.
pub(super) type Stall = Option<Duration>;

/// The totals over all calls.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Stalls {
    pub(super) count: u64,
    pub(super) in_driver: Duration,
    pub(super) waiting: Duration,
    /// Since the peaks were last reset.
    pub(super) longest: Duration,
}

impl Stalls {
    /// Adds `delay` to the totals, and to the stall of the call that met it.
    pub(super) fn add(&mut self, delay: Delay, stall: &mut Stall) {
        let (total, time) = match delay {
            Delay::Driver(time) => (&mut self.in_driver, time),
            Delay::Wait(time) => (&mut self.waiting, time),
        };
        *total += time;
        if stall.is_none() {
            self.count += 1;
        }
        let length = stall.unwrap_or_default() + time;
        *stall = Some(length);
        self.longest = self.longest.max(length);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delays_of_one_call_make_one_stall_even_if_another_call_comes_between() {
        let ms = Duration::from_millis;
        let (mut stalls, mut first, mut second) = (Stalls::default(), None, None);
        stalls.add(Delay::Driver(ms(2)), &mut first);
        stalls.add(Delay::Driver(ms(4)), &mut second);
        stalls.add(Delay::Wait(ms(3)), &mut first);
        assert_eq!(
            (stalls.count, stalls.in_driver, stalls.waiting, stalls.longest),
            (2, ms(6), ms(3), ms(5))
        );
    }
}
