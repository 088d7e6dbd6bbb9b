//! Random heaps, and random things to do to them.

use std::time::Duration;

use proptest::prelude::*;
use vmheap::{Budget, Config};

use super::GRAIN;
use crate::support::{MIB, PAGE, config};

#[derive(Clone, Debug)]
pub struct Setup {
    pub capacity: u64,
    pub chunk: u64,
    pub streams: usize,
    /// The default pool counts.
    pub pools: usize,
    pub remap: bool,
    pub late_unmap: bool,
    pub one_arena: bool,
    pub slack_ratio: f64,
    /// A listener takes every call off the hot path, so only some heaps have one.
    pub listening: bool,
    /// No block is fixed and none stays pinned.
    pub all_movable: bool,
}

impl Setup {
    pub fn config(&self) -> Config {
        let mut config = config(self.capacity, self.chunk);
        (config.remap, config.late_unmap, config.slack_ratio) =
            (self.remap, self.late_unmap, self.slack_ratio);
        config.small_threshold = if self.one_arena { 0 } else { MIB };
        config
    }
}

/// A heap of up to `pages` pages.
pub fn setup(pages: u64) -> impl Strategy<Value = Setup> {
    let often = prop::bool::weighted;
    let shape = (12..=pages, 1..=3u64, 1..=3usize, prop::sample::select(&[1, 1, 3][..]));
    let flags = (often(0.85), often(0.7), often(0.3), often(0.2), often(0.3), often(0.4));
    (shape, flags).prop_map(|((pages, chunk, streams, pools), flags)| {
        let (remap, late_unmap, one_arena, is_slack, listening, all_movable) = flags;
        Setup {
            capacity: pages * PAGE,
            chunk: chunk * PAGE,
            streams,
            pools,
            remap,
            late_unmap,
            one_arena,
            slack_ratio: if is_slack { 100.0 } else { 0.005 },
            listening,
            all_movable,
        }
    })
}

/// Which pool and stream. Like every index here, each is taken modulo what there is.
#[derive(Clone, Copy, Debug, Default)]
pub struct Who {
    pub pool: usize,
    pub stream: usize,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Limit {
    pub bytes: Option<u64>,
    pub micros: Option<u64>,
}

impl Limit {
    pub fn budget(self) -> Budget {
        let budget = self.bytes.map_or(Budget::default(), |bytes| Budget::default().copied_bytes(bytes));
        self.micros.map_or(budget, |micros| budget.modelled_time(Duration::from_micros(micros)))
    }
}

#[derive(Clone, Debug)]
pub enum Op {
    Alloc {
        who: Who,
        sizes: Vec<u64>,
        movable: bool,
    },
    /// Asks for 512 bytes more than is available, and then for just that.
    TakeAvailable {
        who: Who,
        keep: bool,
    },
    Free(usize),
    Record {
        block: usize,
        stream: usize,
    },
    FinishOn {
        block: usize,
        stream: usize,
    },
    Pin {
        block: usize,
        stream: usize,
    },
    Unpin(usize),
    Sync(usize),
    Trim,
    Compact {
        who: Who,
        limit: Limit,
    },
    /// Plans, compacts, and allocates if that says it fits.
    CompactFor {
        who: Who,
        sizes: Vec<u64>,
        limit: Limit,
    },
    Sleep {
        pool: usize,
        save: bool,
    },
    Wake(usize),
    ToggleGuard,
}

pub fn size() -> impl Strategy<Value = u64> + Clone {
    prop_oneof![
        12 => (1..24u64).prop_map(|grains| grains * GRAIN),
        2 => (24..80u64).prop_map(|grains| grains * GRAIN),
        2 => (1..4u64).prop_map(|pages| pages * PAGE),
        2 => 1..3 * MIB,
        1 => prop::sample::select(&[0, 1, 512, MIB - 512, MIB - 511, PAGE + 1][..]),
    ]
}

pub fn ops(most: usize) -> impl Strategy<Value = Vec<Op>> {
    let index = || 0..60usize;
    let who =
        || (0..5usize, 0..3usize).prop_map(|(pool, stream)| Who { pool: pool.saturating_sub(2), stream });
    let sizes =
        || prop_oneof![3 => size().prop_map(|size| vec![size]), 1 => prop::collection::vec(size(), 0..5)];
    let limit = || {
        (prop::option::weighted(0.3, 0..12 * MIB), prop::option::weighted(0.3, 0..600u64))
            .prop_map(|(bytes, micros)| Limit { bytes, micros })
    };
    let op = prop_oneof![
        30 => (who(), sizes(), any::<bool>()).prop_map(|(who, sizes, movable)| Op::Alloc { who, sizes, movable }),
        4 => (who(), prop::bool::weighted(0.2)).prop_map(|(who, keep)| Op::TakeAvailable { who, keep }),
        26 => index().prop_map(Op::Free),
        3 => (index(), index()).prop_map(|(block, stream)| Op::Record { block, stream }),
        3 => (index(), index()).prop_map(|(block, stream)| Op::FinishOn { block, stream }),
        5 => (index(), index()).prop_map(|(block, stream)| Op::Pin { block, stream }),
        6 => index().prop_map(Op::Unpin),
        6 => index().prop_map(Op::Sync),
        2 => Just(Op::Trim),
        3 => (who(), limit()).prop_map(|(who, limit)| Op::Compact { who, limit }),
        5 => (who(), sizes(), limit()).prop_map(|(who, sizes, limit)| Op::CompactFor { who, sizes, limit }),
        1 => (index(), any::<bool>()).prop_map(|(pool, save)| Op::Sleep { pool, save }),
        3 => index().prop_map(Op::Wake),
        1 => Just(Op::ToggleGuard),
    ];
    prop::collection::vec(op, 1..most)
}
