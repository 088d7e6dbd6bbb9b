//! Random programs of several shapes, and the work that they take.
//!
//! A worse choice among valid plans breaks no rule, so only these totals show it. They are what the planner
//! does, not what it must do: change them with a heuristic, once the traces show that to be no worse.

use fastrand::Rng;
use vmheap_planner::{Cost, Prices, Rules};

use crate::books::{Books, CHUNK, Kind, LARGE};
use crate::program::{Shape, Totals, run};

const SEEDS: u64 = 6;
const STEPS: u32 = 500;

#[track_caller]
fn assert_totals(shape: Shape, expected: &str) {
    let mut totals = Totals::default();
    (0..SEEDS).for_each(|seed| run(shape, seed, STEPS, &mut totals));
    let Cost { created, mapped, unmapped, released, moved_blocks, copies, stream_waits, host_waits, .. } =
        totals.cost;
    let Totals { refusals, cost, .. } = totals;
    let [settled, copied, available, shortfall, gathered] =
        [cost.settled_bytes, cost.copied_bytes, totals.available, totals.shortfall, totals.gathered]
            .map(|it| it >> 10);
    let found = format!(
        "chunks {created} created, {mapped} mapped, {unmapped} unmapped, {released} released, {settled} KiB settled
        {moved_blocks} moves, {copies} copies, {copied} KiB; waits {stream_waits} device, {host_waits} host
        {refusals} refusals, {available} KiB available, {shortfall} KiB short; {gathered} KiB gathered"
    );
    assert_eq!(found, expected, "the totals have changed");
}

fn busy() -> Shape {
    Shape { streams: 3, movable: 0.8, pools: true, ..Shape::default() }
}

fn without_aliases(shape: Shape) -> Shape {
    Shape { rules: Rules { late_unmap: false, ..shape.rules }, ..shape }
}

fn without_remapping(shape: Shape) -> Shape {
    Shape { rules: Rules { remap: false, ..shape.rules }, ..shape }
}

#[test]
fn fixed_blocks_on_one_stream() {
    let expected = "\
        chunks 126 created, 152 mapped, 35 unmapped, 22 released, 2189312 KiB settled
        0 moves, 0 copies, 0 KiB; waits 0 device, 8 host
        209 refusals, 3493152 KiB available, 4093952 KiB short; 295185 KiB gathered";
    assert_totals(Shape::default(), expected);
}

#[test]
fn fixed_blocks_on_three_streams() {
    let expected = "\
        chunks 145 created, 168 mapped, 41 unmapped, 33 released, 2295808 KiB settled
        0 moves, 0 copies, 0 KiB; waits 266 device, 24 host
        212 refusals, 3346186 KiB available, 4780032 KiB short; 383943 KiB gathered";
    assert_totals(Shape { streams: 3, ..Shape::default() }, expected);
}

#[test]
fn movable_blocks_on_one_stream() {
    let expected = "\
        chunks 134 created, 169 mapped, 43 unmapped, 32 released, 2467840 KiB settled
        414 moves, 815 copies, 4346621 KiB; waits 0 device, 10 host
        201 refusals, 2560245 KiB available, 3330048 KiB short; 1639305 KiB gathered";
    assert_totals(Shape { movable: 1.0, ..Shape::default() }, expected);
}

#[test]
fn mostly_movable_blocks_on_two_streams() {
    let expected = "\
        chunks 145 created, 213 mapped, 55 unmapped, 38 released, 3182592 KiB settled
        247 moves, 305 copies, 2173811 KiB; waits 210 device, 20 host
        208 refusals, 2902653 KiB available, 4311040 KiB short; 751849 KiB gathered";
    assert_totals(Shape { streams: 2, movable: 0.9, ..Shape::default() }, expected);
}

#[test]
fn pools_and_graphs() {
    let expected = "\
        chunks 223 created, 283 mapped, 55 unmapped, 37 released, 4007936 KiB settled
        177 moves, 299 copies, 1807305 KiB; waits 359 device, 31 host
        214 refusals, 2951952 KiB available, 4524032 KiB short; 356239 KiB gathered";
    assert_totals(busy(), expected);
}

#[test]
fn scarce_addresses() {
    let expected = "\
        chunks 146 created, 157 mapped, 46 unmapped, 38 released, 2146304 KiB settled
        155 moves, 261 copies, 1603318 KiB; waits 363 device, 28 host
        201 refusals, 3058821 KiB available, 466944 KiB short; 395683 KiB gathered";
    assert_totals(Shape { addresses: 1, pools: false, ..busy() }, expected);
}

#[test]
fn late_unmap_off() {
    let expected = "\
        chunks 222 created, 252 mapped, 63 unmapped, 33 released, 3483648 KiB settled
        154 moves, 237 copies, 1532214 KiB; waits 347 device, 41 host
        214 refusals, 3067953 KiB available, 4751360 KiB short; 372389 KiB gathered";
    assert_totals(without_aliases(busy()), expected);
}

#[test]
fn late_unmap_off_on_one_stream() {
    let expected = "\
        chunks 142 created, 161 mapped, 58 unmapped, 39 released, 2322432 KiB settled
        314 moves, 678 copies, 3583718 KiB; waits 0 device, 24 host
        204 refusals, 2420846 KiB available, 3618816 KiB short; 1524888 KiB gathered";
    assert_totals(without_aliases(Shape { movable: 1.0, ..Shape::default() }), expected);
}

#[test]
fn remapping_off() {
    let expected = "\
        chunks 187 created, 187 mapped, 11 unmapped, 11 released, 2433024 KiB settled
        178 moves, 282 copies, 1695987 KiB; waits 359 device, 6 host
        216 refusals, 3477148 KiB available, 5859328 KiB short; 360816 KiB gathered";
    assert_totals(without_remapping(busy()), expected);
}

/// Islands of blocks and small holes, in sixteenths of a chunk.
fn fragmented(rng: &mut Rng, fixed: f64, most: u32) -> Books {
    let (mut parts, mut end) = (Vec::new(), 0);
    let (most_hole, most_block) = (rng.u64(2..24), rng.u64(2..40));
    for _ in 0..rng.u32(1..most) {
        for _ in 0..rng.u32(1..most) {
            let kind = if rng.f64() < fixed { Kind::Fixed } else { Kind::Movable };
            let (hole, block) = (rng.u64(..most_hole), rng.u64(1..most_block));
            parts.extend([(Kind::Free, hole), (kind, block)]);
            end += hole + block;
        }
        parts.extend([(Kind::Free, end.next_multiple_of(16) - end), (Kind::Gap, rng.u64(..3) * 16)]);
        end = 0;
    }
    parts.retain(|part| part.1 > 0);
    Books::new(&Vec::from_iter(parts.into_iter().map(|(kind, size)| (kind, size * CHUNK / 16))))
}

/// The microseconds, copies and refusals for one request in each of `heaps` heaps.
fn copying_totals(heaps: u32, mut heap: impl FnMut(&mut Rng) -> Books) -> (u64, u64, u64) {
    let (mut rng, mut total, mut refusals) = (Rng::with_seed(1), Cost::default(), 0);
    for _ in 0..heaps {
        let mut books = heap(&mut rng);
        books.space.rules.capacity += rng.u64(..3) / 2 * CHUNK;
        let unused = books.space.arena(LARGE).free_bytes() + books.space.headroom();
        match books.make_room(rng.u64(..=unused.min(16 * CHUNK)).next_multiple_of(CHUNK / 16)) {
            Some(cost) => total += cost,
            None => refusals += 1,
        }
    }
    (Prices::default().micros(&total) as u64, total.copies, refusals)
}

#[test]
fn copying_in_small_heaps() {
    let shapes = [(0.0, true, true), (0.2, true, true), (0.1, false, true), (0.1, true, false)];
    let totals = shapes.map(|(fixed, late_unmap, remap)| {
        copying_totals(400, |rng| {
            let mut books = fragmented(rng, fixed, 8);
            books.space.rules = Rules { late_unmap, remap, ..books.space.rules };
            books
        })
    });
    assert_eq!(
        totals,
        [(123901, 2744, 5), (65840, 1296, 95), (65997, 1363, 87), (7181, 553, 157)],
        "the totals have changed"
    );
}

/// Here only the starting points with the best estimates are tried.
#[test]
fn copying_in_large_heaps() {
    let totals = [0.0, 0.1].map(|fixed| copying_totals(60, |rng| fragmented(rng, fixed, 50)));
    assert_eq!(totals, [(18387, 1392, 0), (22496, 689, 1)], "the totals have changed");
}
