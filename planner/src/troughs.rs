//! Finding the end of a program's step without being told.
//!
//! What matters about that moment is that the least memory is in use, so that the most chunks can move. A
//! *trough* is an allocation that finds about as little resident as any recent one did.
//!
//! ```text
//! resident    ╱╲      ╱╲    ╱╲╱╲
//!            ╱  ╲  ╱╲╱  ╲  ╱    ╲
//!     floor ╱    ╲╱      ╲╱      ╲╱      troughs
//! ```
//!
//! The length of a step is unknown, so "recent" is a *period* of allocations that grows with the age of the
//! heap until it spans several steps. The *floor* is the least that the last period saw. A wrong guess costs
//! only time: consolidating is safe at any moment.

use crate::units::Bytes;

/// A period is this share of the allocations so far, so that the floor soon forgets the empty heap at the
/// start of the program.
const AGE_PER_PERIOD: u64 = 4;
const SHORTEST_PERIOD: u64 = 8;
/// Long enough for several training steps, and short enough to follow a program into its next phase.
const LONGEST_PERIOD: u64 = 1 << 15;
/// A trough may be above the floor by this share of the way to the peak, since what a step keeps varies.
/// With a wide margin it would come while the step's last blocks are still in the way.
const SWING_PER_MARGIN: Bytes = 128;

#[derive(Clone, Debug, Default)]
pub(crate) struct Troughs {
    allocations: u64,
    /// The count of allocations at which this period ends.
    period_end: u64,
    /// The least that an allocation of this period has found resident.
    lowest: Bytes,
    /// Less than this is a trough.
    level: Bytes,
    is_watching: bool,
    /// `level` if a trough is wanted and memory use has been above it since, or else zero. So the hot path
    /// makes one comparison, and a run of allocations never meets a trough after its first.
    trigger: Bytes,
}

impl Troughs {
    /// An allocation has raised the resident bytes from `before` to `after`.
    #[inline]
    pub(crate) fn note_allocation(&mut self, before: Bytes, after: Bytes, peak: Bytes) {
        // This is on the hot path, where a branch is cheaper than a store that changes nothing.
        if before < self.lowest {
            self.lowest = before;
        }
        self.allocations += 1;
        if self.allocations >= self.period_end {
            self.end_period(peak);
        }
        if self.is_watching {
            self.trigger = if after >= self.level { self.level } else { 0 };
        }
    }

    #[cold]
    fn end_period(&mut self, peak: Bytes) {
        let floor = std::mem::replace(&mut self.lowest, Bytes::MAX);
        self.level = floor + (peak - floor) / SWING_PER_MARGIN;
        let length = (self.allocations / AGE_PER_PERIOD).clamp(SHORTEST_PERIOD, LONGEST_PERIOD);
        self.period_end = self.allocations + length;
    }

    /// Asks for the next trough.
    pub(crate) fn watch(&mut self) {
        self.is_watching = true;
    }

    pub(crate) fn stop_watching(&mut self) {
        self.is_watching = false;
        self.trigger = 0;
    }

    pub(crate) fn skip_this_one(&mut self) {
        self.trigger = 0;
    }

    /// Whether a trough was asked for, and this is one.
    #[inline]
    pub(crate) fn is_reached(&self, resident: Bytes) -> bool {
        resident < self.trigger
    }
}

#[cfg(test)]
mod tests {
    use super::Troughs;

    /// Runs steps that climb from `floor` by a hundred allocations and dip halfway once, asking for a trough at the
    /// top of each. Returns what was resident at each trough.
    fn troughs_of(troughs: &mut Troughs, floor: u64, steps: usize) -> Vec<u64> {
        let mut found = Vec::new();
        for _ in 0..steps {
            for height in (0..80).chain(40..60) {
                let resident = floor + height * 100;
                if troughs.is_reached(resident) {
                    found.push(resident);
                    troughs.stop_watching();
                }
                if height == 79 {
                    troughs.watch();
                }
                troughs.note_allocation(resident, resident + 100, floor + 8000);
            }
        }
        found
    }

    #[test]
    fn each_step_has_one_trough_at_its_start_even_after_the_floor_has_risen() {
        let mut troughs = Troughs::default();
        for floor in [5000, 50_000] {
            troughs_of(&mut troughs, floor, 20);
            assert_eq!(troughs_of(&mut troughs, floor, 5), [floor; 5]);
        }
    }

    #[test]
    fn a_trough_may_be_above_the_floor_by_a_small_share_of_the_way_to_the_peak() {
        let (mut troughs, floor, peak) = (Troughs::default(), 100_000, 200_000);
        troughs.watch();
        for _ in 0..100 {
            troughs.note_allocation(floor, peak, peak);
        }
        assert!(troughs.is_reached(floor + 500) && !troughs.is_reached(floor + 1000));
    }

    #[test]
    fn a_trough_comes_only_when_asked_for_and_after_a_descent() {
        let mut troughs = Troughs::default();
        troughs_of(&mut troughs, 5000, 20);
        assert!(troughs.is_reached(5000));
        troughs.skip_this_one();
        assert!(!troughs.is_reached(5000));
        troughs.note_allocation(5000, 5001, 13_000);
        assert!(!troughs.is_reached(5001));
        troughs.stop_watching();
        troughs.note_allocation(5001, 9000, 13_000);
        assert!(!troughs.is_reached(5000));
    }
}
