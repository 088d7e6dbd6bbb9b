//! The cost model: what driver work takes, in microseconds.

use std::ops::AddAssign;

use crate::units::Bytes;

/// Microseconds for each kind of driver work. Mapping calls cost about the same for any chunk size.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Prices {
    /// Creating a chunk.
    pub create: f64,
    /// Mapping a chunk and granting access to it.
    pub map: f64,
    /// Unmapping a chunk.
    pub unmap: f64,
    /// Releasing a chunk.
    pub release: f64,
    /// Starting a copy.
    pub copy: f64,
    /// Copying one GiB.
    pub copy_per_gib: f64,
}

impl Default for Prices {
    /// Published figures for an H100.
    fn default() -> Self {
        Self { create: 20.0, map: 72.0, unmap: 38.0, release: 30.0, copy: 3.0, copy_per_gib: 800.0 }
    }
}

impl Prices {
    /// The time that `cost` takes.
    pub fn micros(&self, cost: &Cost) -> f64 {
        self.create * cost.created as f64
            + self.map * cost.mapped as f64
            + self.unmap * cost.unmapped as f64
            + self.release * cost.released as f64
            + self.copying(cost.copies, cost.copied_bytes)
    }

    #[inline]
    pub(crate) fn copying(&self, copies: u64, bytes: Bytes) -> f64 {
        self.copy * copies as f64 + self.copy_per_gib * bytes as f64 / (1u64 << 30) as f64
    }
}

/// Driver work, counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    /// Chunks created.
    pub created: u64,
    /// Chunks mapped.
    pub mapped: u64,
    /// Chunks unmapped.
    pub unmapped: u64,
    /// Chunks released.
    pub released: u64,
    /// Bytes in the chunks created.
    pub created_bytes: Bytes,
    /// Bytes in the chunks mapped.
    pub mapped_bytes: Bytes,
    /// Bytes in the chunks given a home, new or not, whether or not that took a mapping.
    pub settled_bytes: Bytes,
    /// Blocks given another address.
    pub moved_blocks: u64,
    /// Copies queued.
    pub copies: u64,
    /// Bytes in those copies.
    pub copied_bytes: Bytes,
    /// Times that a stream was made to wait for another.
    pub stream_waits: u64,
    /// Times that the host waited for the device.
    pub host_waits: u64,
}

impl AddAssign for Cost {
    fn add_assign(&mut self, more: Self) {
        self.created += more.created;
        self.mapped += more.mapped;
        self.unmapped += more.unmapped;
        self.released += more.released;
        self.created_bytes += more.created_bytes;
        self.mapped_bytes += more.mapped_bytes;
        self.settled_bytes += more.settled_bytes;
        self.moved_blocks += more.moved_blocks;
        self.copies += more.copies;
        self.copied_bytes += more.copied_bytes;
        self.stream_waits += more.stream_waits;
        self.host_waits += more.host_waits;
    }
}
