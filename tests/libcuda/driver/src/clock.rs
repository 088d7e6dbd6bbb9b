//! Vector clocks over lanes of work. A lane is one stream's queue.

/// One piece of work: the `count`th of its lane, from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tick {
    pub lane: usize,
    pub count: u64,
}

/// A set of work: for each lane, everything up to some count.
#[derive(Clone, Debug, Default)]
pub struct Clock(Vec<u64>);

impl Clock {
    pub fn count(&self, lane: usize) -> u64 {
        self.0.get(lane).copied().unwrap_or(0)
    }

    pub fn contains(&self, tick: Tick) -> bool {
        self.count(tick.lane) >= tick.count
    }

    pub fn covers(&self, other: &Clock) -> bool {
        other.ticks().all(|tick| self.contains(tick))
    }

    /// The last work of each lane.
    pub fn ticks(&self) -> impl Iterator<Item = Tick> {
        self.0.iter().enumerate().map(|(lane, &count)| Tick { lane, count })
    }

    pub fn add(&mut self, tick: Tick) {
        if self.0.len() <= tick.lane {
            self.0.resize(tick.lane + 1, 0);
        }
        self.0[tick.lane] = self.0[tick.lane].max(tick.count);
    }

    pub fn join(&mut self, other: &Clock) {
        other.ticks().for_each(|tick| self.add(tick));
    }

    /// Adds the next work of `lane`.
    pub fn advance(&mut self, lane: usize) -> Tick {
        let tick = Tick { lane, count: self.count(lane) + 1 };
        self.add(tick);
        tick
    }
}
