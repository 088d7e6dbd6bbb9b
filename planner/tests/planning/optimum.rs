//! The cost of copying plans against a brute-force bound, on heaps of six chunks of four units.
//!
//! The search tries every set of blocks in every final place, and then every window. It does not ask
//! in what order the blocks could move, so its cost is a bound that may be out of any plan's reach.

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use vmheap_planner::{Cost, Prices};

use crate::books::{Books, Kind, UNIT};

const CHUNKS: u64 = 6;
const UNITS: u64 = 4 * CHUNKS;

/// A bit for each unit.
fn bits(start: u64, count: u64) -> u64 {
    ((1 << count) - 1) << start
}

/// The fewest mappings that make a span of `size`, around the units in `used`.
fn fewest_maps(used: u64, size: u64) -> Option<u64> {
    let maps_for = |start: u64| {
        let window = bits(start, size);
        let loose = (0..CHUNKS).filter(|chunk| (used | window) & bits(4 * chunk, 4) == 0).count() as u64;
        let maps = (start + size).saturating_sub(UNITS).div_ceil(4);
        (used & window == 0 && maps <= loose).then_some(maps)
    };
    (0..=UNITS).filter_map(maps_for).min()
}

fn least_micros(parts: &[(Kind, u64)], size: u64) -> Option<f64> {
    let (mut end, mut used, mut movable) = (0, 0, Vec::new());
    for &(kind, count) in parts {
        used |= if kind == Kind::Free { 0 } else { bits(end, count) };
        movable.extend((kind == Kind::Movable).then_some((end, count)));
        end += count;
    }
    let mut least: Option<f64> = None;
    for set in 0..1u32 << movable.len() {
        let moved = || movable.iter().enumerate().filter(|(nth, _)| set >> nth & 1 == 1).map(|(_, it)| *it);
        let copied_bytes = moved().map(|(_, count)| count * UNIT).sum();
        let cost = Cost { copies: moved().count() as u64, copied_bytes, ..Cost::default() };
        if least.is_some_and(|least| least <= Prices::default().micros(&cost)) {
            continue;
        }
        // Each arrangement of the blocks placed so far, with the fewest copies that reach it.
        let mut layouts =
            BTreeMap::from([(moved().fold(used, |used, (from, count)| used & !bits(from, count)), 0)]);
        for (from, count) in moved() {
            let mut next = BTreeMap::new();
            for (&used, &copies) in &layouts {
                for to in (0..=UNITS - count).filter(|&to| to != from && used & bits(to, count) == 0) {
                    let fewest = next.entry(used | bits(to, count)).or_insert(u64::MAX);
                    *fewest = (copies + count.div_ceil(from.abs_diff(to))).min(*fewest);
                }
            }
            layouts = next;
        }
        for (used, copies) in layouts {
            let micros = fewest_maps(used, size)
                .map(|mapped| Prices::default().micros(&Cost { mapped, copies, ..cost }));
            least = least.into_iter().chain(micros).reduce(f64::min);
        }
    }
    least
}

#[derive(Debug)]
struct Gap {
    /// Of the requests that the search can serve, the share that the planner cannot.
    missed: f64,
    /// Of the rest, the share that it serves at no more than the search's cost.
    optimal: f64,
    /// Its total cost over the search's.
    overall: f64,
    worst: f64,
}

/// Over 500 random heaps with a request that takes copying, where `fixed` of the blocks cannot move.
fn measure(fixed: f64) -> Gap {
    let pairs = prop::collection::vec((0..4u64, 1..6u64, prop::bool::weighted(fixed)), 12);
    let (cases, mut runner) = ((pairs, 2..12u64), TestRunner::deterministic());
    let (mut costs, mut missed) = (Vec::new(), 0);
    while costs.len() + missed < 500 {
        let (pairs, size) = cases.new_tree(&mut runner).unwrap().current();
        let mut parts = Vec::new();
        let mut left = UNITS;
        for (hole, block, is_fixed) in pairs {
            for (kind, count) in
                [(Kind::Free, hole), (if is_fixed { Kind::Fixed } else { Kind::Movable }, block)]
            {
                parts.extend(Some((kind, count.min(left))).filter(|part| part.1 > 0));
                left -= count.min(left);
            }
        }
        let free = left + parts.iter().filter(|part| part.0 == Kind::Free).map(|part| part.1).sum::<u64>();
        let in_bytes: Vec<_> = parts.iter().map(|&(kind, count)| (kind, count * UNIT)).collect();
        let cost = Books::new(&in_bytes).make_room(size * UNIT);
        if left > 0 || free < size || cost.is_some_and(|cost| cost.copies == 0) {
            continue;
        }
        match (cost, least_micros(&parts, size)) {
            (Some(cost), Some(least)) => costs.push((Prices::default().micros(&cost), least)),
            (None, Some(_)) => missed += 1,
            (_, None) => {}
        }
    }
    let gap = Gap {
        missed: missed as f64 / 500.0,
        optimal: costs.iter().filter(|(ours, least)| ours <= least).count() as f64 / costs.len() as f64,
        overall: costs.iter().map(|it| it.0).sum::<f64>() / costs.iter().map(|it| it.1).sum::<f64>(),
        worst: costs.iter().map(|(ours, least)| ours / least).fold(0.0, f64::max),
    };
    println!("{fixed} fixed: {gap:.3?}");
    gap
}

// The bounds are the figures in docs/compaction.md. Tighten both when a strategy improves.

#[test]
fn with_every_block_movable() {
    let gap = measure(0.0);
    assert!(gap.missed == 0.0 && gap.optimal >= 0.81 && gap.overall <= 1.18 && gap.worst <= 3.9, "{gap:?}");
}

#[test]
fn with_a_quarter_of_the_blocks_fixed() {
    let gap = measure(0.25);
    assert!(gap.missed <= 0.12 && gap.optimal >= 0.83 && gap.overall <= 1.26 && gap.worst <= 15.0, "{gap:?}");
}
