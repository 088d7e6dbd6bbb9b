//! What a copying strategy proposes, and the search for its best.

use super::layout::Layout;
use crate::plan::Move;
use crate::units::{Extent, Slots};

/// What a strategy proposes.
#[derive(Clone, Debug, Default)]
pub(super) struct Draft {
    /// The holes that it writes to or shifts, as indices of pieces.
    pub(super) holes: Vec<usize>,
    /// Chunks to give new homes with their blocks, before any copy.
    pub(super) shifts: Vec<(Slots, Slots)>,
    pub(super) moves: Vec<Move>,
    /// The span that it leaves, if that takes no further mapping.
    pub(super) in_place: Option<Extent>,
    /// Its modelled time, with the mappings still to come.
    pub(super) micros: f64,
}

impl Draft {
    /// The cheaper of the two.
    pub(super) fn min(best: Option<Self>, other: Option<Self>) -> Option<Self> {
        best.into_iter().chain(other).min_by(|a, b| a.micros.total_cmp(&b.micros))
    }
}

/// Tries the starting points with the lowest estimates, and returns the best draft.
///
/// An estimate is a lower bound. Small layouts get every start that could still win, and large ones
/// the first few, which keeps planning linear.
pub(super) fn best_of(
    layout: &Layout,
    mut starts: Vec<(f64, usize)>,
    mut draft: impl FnMut(usize) -> Option<Draft>,
) -> Option<Draft> {
    let tries = (4096 / layout.pieces.len().max(1)).max(2);
    let order = |a: &(f64, usize), b: &(f64, usize)| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1));
    if starts.len() > tries {
        starts.select_nth_unstable_by(tries, order);
        starts.truncate(tries);
    }
    starts.sort_unstable_by(order);
    let mut best: Option<Draft> = None;
    for (estimate, start) in starts {
        if best.as_ref().is_none_or(|best| estimate < best.micros) {
            best = Draft::min(best, draft(start));
        }
    }
    best
}
