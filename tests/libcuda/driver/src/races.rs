//! Finds accesses to the same physical bytes that nothing orders.

use std::fmt;
use std::ops::Range;

use rangemap::RangeMap;

use crate::clock::Tick;

/// One operation's use of one address range.
#[derive(Clone, PartialEq, Eq)]
pub struct Access {
    pub tick: Tick,
    pub writes: bool,
    pub addresses: Range<u64>,
    pub operation: &'static str,
    pub stream: u64,
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { addresses, operation, stream, .. } = self;
        let verb = if self.writes { "write" } else { "read" };
        write!(
            f,
            "{verb} of {:#x}..{:#x} by {operation} on stream {stream:#x}",
            addresses.start, addresses.end
        )
    }
}

/// For each physical byte, the last write and each lane's last read since. Earlier accesses were ordered
/// before those, or have been reported already.
#[derive(Default)]
pub struct History {
    writes: RangeMap<u64, Access>,
    /// By lane.
    reads: Vec<RangeMap<u64, Access>>,
}

impl History {
    /// Adds an access and returns an earlier one that it races with. `follows` says whether it is ordered
    /// after some work.
    pub fn record(
        &mut self,
        bytes: Range<u64>,
        access: &Access,
        follows: impl Fn(Tick) -> bool,
    ) -> Option<Access> {
        let reads = if access.writes { &self.reads[..] } else { &[] };
        let earlier = reads.iter().chain([&self.writes]).flat_map(|map| map.overlapping(&bytes));
        let rival = earlier.map(|(_, other)| other).find(|other| !follows(other.tick)).cloned();
        if access.writes {
            self.forget_reads(&bytes);
            self.writes.insert(bytes, access.clone());
        } else {
            if self.reads.len() <= access.tick.lane {
                self.reads.resize_with(access.tick.lane + 1, RangeMap::new);
            }
            self.reads[access.tick.lane].insert(bytes, access.clone());
        }
        rival
    }

    pub fn forget(&mut self, bytes: Range<u64>) {
        self.forget_reads(&bytes);
        self.writes.remove(bytes);
    }

    fn forget_reads(&mut self, bytes: &Range<u64>) {
        self.reads.iter_mut().filter(|map| !map.is_empty()).for_each(|map| map.remove(bytes.clone()));
    }
}
