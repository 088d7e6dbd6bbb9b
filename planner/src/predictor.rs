//! The predictor's rules that look at free spans. The gates before them need no books.

use crate::fit;
use crate::space::Space;
use crate::timeline::StreamId;
use crate::units::{ArenaId, Bytes, PoolId, round_size};

/// The rule that decided, from the least to the most alarming.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    /// Rule 0: there is no request.
    NoRequest,
    /// Rule 3: the largest free span exceeds the total.
    OneSpanSuffices,
    /// Rule 6: nothing says that the batch will not fit.
    Undecided,
    /// Rule 5: the simulation places every request.
    SimulationFits,
    /// Rule 5: it does not.
    SimulationFails,
    /// Rule 4: as many spans as there are requests fall short of the total.
    LargestSpansFallShort,
}

impl Verdict {
    /// Whether the batch needs compaction.
    pub fn is_yes(self) -> bool {
        self >= Self::SimulationFails
    }
}

/// One arena's verdict on its requests, with the figures behind it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Evidence {
    /// The rule that decided.
    pub verdict: Verdict,
    /// How many non-empty requests.
    pub requests: usize,
    /// Their rounded total.
    pub requested: Bytes,
    /// The asking stream's largest free span.
    pub largest: Bytes,
    /// The sum of its `requests` largest, if it came to that.
    pub largest_sum: Option<Bytes>,
}

/// The rounded sizes that go to `arena`, in order.
pub fn share_of(space: &Space, arena: ArenaId, sizes: &[Bytes]) -> impl Iterator<Item = Bytes> + Clone {
    let belongs = move |&&size: &&Bytes| size > 0 && space.arena_for(arena.pool(), size) == arena;
    sizes.iter().filter(belongs).map(|&size| round_size(size))
}

/// Whether the hot path would serve all of those.
pub fn fits_in(space: &Space, arena: ArenaId, stream: StreamId, sizes: &[Bytes]) -> bool {
    fit::serves_all(space.arena(arena), stream, share_of(space, arena, sizes))
}

/// Whether allocating `sizes` in order would take the hot path every time.
pub fn fits(space: &Space, pool: PoolId, stream: StreamId, sizes: &[Bytes]) -> bool {
    pool.arenas().into_iter().all(|arena| fits_in(space, arena, stream, sizes))
}

/// The more alarming of the two arenas' verdicts.
pub fn judge(space: &Space, pool: PoolId, stream: StreamId, sizes: &[Bytes], simulate: bool) -> Evidence {
    let [small, large] = pool.arenas().map(|arena| judge_in(space, arena, stream, sizes, simulate));
    if small.verdict > large.verdict { small } else { large }
}

fn judge_in(space: &Space, id: ArenaId, stream: StreamId, sizes: &[Bytes], simulate: bool) -> Evidence {
    let tally = |(count, total): (usize, Bytes), size| (count + 1, total.saturating_add(size));
    let (requests, requested) = share_of(space, id, sizes).fold((0, 0), tally);
    let mut evidence =
        Evidence { verdict: Verdict::NoRequest, requests, requested, largest: 0, largest_sum: None };
    if requests == 0 {
        return evidence;
    }
    let arena = space.arena(id);
    let mut free = arena.free_spans(stream).map(|bins| bins.descending(&arena.spans));
    evidence.largest = free.as_mut().and_then(Iterator::next).unwrap_or(0);
    evidence.verdict = if evidence.largest > requested {
        Verdict::OneSpanSuffices
    } else {
        let sum = evidence.largest + free.map_or(0, |rest| rest.take(requests - 1).sum());
        evidence.largest_sum = Some(sum);
        if sum < requested {
            Verdict::LargestSpansFallShort
        } else if !simulate {
            Verdict::Undecided
        } else if fits_in(space, id, stream, sizes) {
            Verdict::SimulationFits
        } else {
            Verdict::SimulationFails
        }
    };
    evidence
}
