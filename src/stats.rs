//! What a heap holds, and the driver work that it has done.

use vmheap_planner::{Cost, Prices};

/// A number of bytes, and the most that it has been since the last reset.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Now.
    pub current: u64,
    /// The most.
    pub peak: u64,
}

/// A heap's memory. `requested <= allocated <= active`, and `active <= reserved` unless a pool is asleep.
///
/// It is read without the lock: each figure is true, but while other threads allocate they may not
/// all be of one moment. An [`Event`](crate::Event)'s are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// What live blocks asked for.
    pub requested: Usage,
    /// What they got, after rounding.
    pub allocated: Usage,
    /// Allocated, plus freed blocks that await a stream or a graph.
    pub active: Usage,
    /// Physical memory held.
    pub reserved: Usage,
    /// Non-empty blocks ever allocated.
    pub allocations: u64,
    /// Those freed.
    pub frees: u64,
    /// Requests that ran out of memory.
    pub failures: u64,
}

/// Which of the figures in [`Stats`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields of the same names say it")]
pub enum Metric {
    Requested,
    Allocated,
    Active,
    Reserved,
}

/// Driver work, counted where the heap calls the driver.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Work {
    /// Chunks created.
    pub created: u64,
    /// Chunks mapped.
    pub mapped: u64,
    /// Chunks unmapped.
    pub unmapped: u64,
    /// Chunks released.
    pub released: u64,
    /// Memory mapped again, by whatever route: all bytes mapped, less the growth of peak reserved.
    pub remapped_bytes: u64,
    /// Bytes copied to move blocks.
    pub copied_bytes: u64,
    /// Times that the heap made the host wait for the device.
    pub host_waits: u64,
    /// Times that it made a stream wait for another.
    pub stream_waits: u64,
    /// Events that it recorded.
    pub events_recorded: u64,
    /// The time that all this takes at the configured [`Prices`](crate::Prices). Not measured.
    pub modelled_ms: f64,
}

impl Work {
    pub(crate) fn new(cost: &Cost, grown: u64, events_recorded: u64, prices: &Prices) -> Self {
        let Cost { created, mapped, unmapped, released, copied_bytes, host_waits, stream_waits, .. } = *cost;
        let (remapped_bytes, modelled_ms) =
            (cost.mapped_bytes.saturating_sub(grown), prices.micros(cost) / 1000.0);
        Self {
            created,
            mapped,
            unmapped,
            released,
            remapped_bytes,
            copied_bytes,
            host_waits,
            stream_waits,
            events_recorded,
            modelled_ms,
        }
    }

    /// The work done after `earlier` was read from the same heap.
    #[must_use]
    pub fn since(&self, earlier: &Self) -> Self {
        Self {
            created: self.created.saturating_sub(earlier.created),
            mapped: self.mapped.saturating_sub(earlier.mapped),
            unmapped: self.unmapped.saturating_sub(earlier.unmapped),
            released: self.released.saturating_sub(earlier.released),
            remapped_bytes: self.remapped_bytes.saturating_sub(earlier.remapped_bytes),
            copied_bytes: self.copied_bytes.saturating_sub(earlier.copied_bytes),
            host_waits: self.host_waits.saturating_sub(earlier.host_waits),
            stream_waits: self.stream_waits.saturating_sub(earlier.stream_waits),
            events_recorded: self.events_recorded.saturating_sub(earlier.events_recorded),
            modelled_ms: (self.modelled_ms - earlier.modelled_ms).max(0.0),
        }
    }
}
