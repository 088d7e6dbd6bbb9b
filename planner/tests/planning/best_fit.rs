//! Best fit and its simulation, against a plain search.

use fastrand::Rng;
use proptest::prelude::*;
use vmheap_planner::{Backing, BlockFlags, Bytes, Extent, PoolId, Step, Verdict, predictor};

use crate::books::{Books, CHUNK, Kind, LARGE, OURS, UNIT, trials};

const HUGE: Bytes = 32 * CHUNK;

/// Many sizes share each of a few bins, some are far apart, and some are huge and differ by less than a chunk.
fn size() -> impl Strategy<Value = Bytes> {
    let huge = (0..4u64).prop_map(|more| (HUGE + more * UNIT) / 512);
    prop_oneof![8 => 1024..1100u64, 4 => 1..40u64, 2 => (0..17u32).prop_map(|power| 1 << power), 1 => huge]
        .prop_map(|units| units * 512)
}

/// Holes of these sizes. With `has_gaps` every third ends at a gap, and huge blocks are taken to be growing.
fn holes(sizes: &[Bytes], has_gaps: bool) -> Books {
    let (mut parts, mut end) = (Vec::new(), 0);
    for (nth, &size) in sizes.iter().enumerate() {
        if has_gaps && nth % 3 == 0 {
            let block = CHUNK - (end + size) % CHUNK;
            parts.extend([(Kind::Fixed, block), (Kind::Free, size), (Kind::Gap, CHUNK), (Kind::Fixed, 512)]);
            end = 512;
        } else {
            parts.extend([(Kind::Free, size), (Kind::Fixed, 512)]);
            end += size + 512;
        }
    }
    let mut books = Books::new(&parts);
    if has_gaps {
        books.space.apply(LARGE, OURS, &Step::ExpectGrowth(HUGE));
    }
    books
}

#[test]
fn a_span_that_grows_past_another_in_its_bin_is_no_longer_the_best_fit() {
    let parts =
        [(Kind::Fixed, 30), (Kind::Free, 1030), (Kind::Fixed, 1), (Kind::Free, 1050), (Kind::Fixed, 1)];
    let mut books = Books::new(&parts.map(|(kind, count)| (kind, count * 512)));
    books.space.free(books.blocks[0]);
    books.space.validate().unwrap();
    let block = books.space.take(LARGE, OURS, 1040 * 512, BlockFlags::empty()).unwrap();
    assert_eq!(books.space.block(block).offset.0, 1061 * 512);
}

/// Whether a batch fits shows only its last placement. The largest request that could follow it shows more of them.
#[test]
fn the_simulation_leaves_the_same_largest_span_as_real_allocation() {
    let mut rng = Rng::with_seed(0);
    let size = |rng: &mut Rng| rng.u64(0..3) * HUGE + rng.u64(1..8) * UNIT;
    for round in 0..60 {
        let sizes = [(); 5].map(|()| size(&mut rng));
        let before = holes(&sizes, round % 4 > 0).space;
        for _ in 0..10 {
            let (mut space, mut batch) = (before.clone(), Vec::new());
            while let largest @ 1.. = space.arena(LARGE).largest_free(OURS) {
                let fits =
                    |last| predictor::fits(&before, PoolId::DEFAULT, OURS, &[&batch, &[last][..]].concat());
                assert!(fits(largest) && !fits(largest + 512), "{batch:?} in {sizes:?}");
                let next = size(&mut rng).min(largest);
                space.take(LARGE, OURS, next, BlockFlags::empty()).unwrap();
                batch.push(next);
            }
        }
    }
}

proptest! {
    #![proptest_config(trials(200))]

    #[test]
    fn takes_the_smallest_span_and_then_the_lowest_but_one_at_a_gap_last(
        sizes in prop::collection::vec(size(), 1..200),
        steps in prop::collection::vec((size(), prop::option::weighted(0.4, any::<usize>())), 1..200),
        has_gaps in any::<bool>(),
    ) {
        let mut books = holes(&sizes, has_gaps);
        for (size, freed) in steps {
            let free = books.free_spans();
            let is_last = |span: &Extent| {
                let above = books.space.arena(LARGE).backing(span.end.slot(CHUNK));
                above == Backing::Unmapped && (size < HUGE || !has_gaps)
            };
            let fitting = free.iter().filter(|it| it.size() >= size);
            let best = fitting.min_by_key(|it| (is_last(it), it.size(), it.start));
            let largest = free.iter().map(|it| it.size()).max().unwrap_or(0);
            prop_assert_eq!(books.space.arena(LARGE).largest_free(OURS), largest);
            let block = books.space.take(LARGE, OURS, size, BlockFlags::empty());
            let taken = block.map(|block| books.space.block(block).extent());
            prop_assert_eq!(taken.and_then(|taken| free.iter().find(|it| it.overlaps(taken))), best);
            books.blocks.extend(block);
            if let Some(index) = freed.and_then(|index| index.checked_rem(books.blocks.len())) {
                books.space.free(books.blocks.swap_remove(index));
            }
        }
        books.space.validate().unwrap();
    }

    #[test]
    fn the_simulation_stops_where_real_allocation_does(
        sizes in prop::collection::vec(size(), 1..30),
        batch in prop::collection::vec(size(), 1..60),
        fill in any::<bool>(),
        has_gaps in any::<bool>(),
    ) {
        let mut books = holes(&sizes, has_gaps);
        if let Some(last) = books.free_spans().pop().filter(|_| fill) {
            books.space.take_at(LARGE, OURS, last.start, last.size(), BlockFlags::empty());
        }
        let mut free: Vec<_> = books.free_spans().iter().map(|it| it.size()).collect();
        free.sort_unstable_by(|a, b| b.cmp(a));
        let (before, mut all_fit) = (books.space.clone(), true);
        for count in 1..=batch.len() {
            let (batch, total) = (&batch[..count], batch[..count].iter().sum::<Bytes>());
            all_fit &= books.space.take(LARGE, OURS, batch[count - 1], BlockFlags::empty()).is_some();
            prop_assert_eq!(predictor::fits(&before, PoolId::DEFAULT, OURS, batch), all_fit);
            let expected = match all_fit {
                _ if free.first().is_some_and(|&largest| largest > total) => Verdict::OneSpanSuffices,
                _ if free.iter().take(count).sum::<Bytes>() < total => Verdict::LargestSpansFallShort,
                true => Verdict::SimulationFits,
                false => Verdict::SimulationFails,
            };
            prop_assert_eq!(predictor::judge(&before, PoolId::DEFAULT, OURS, batch, true).verdict, expected);
        }
    }
}
