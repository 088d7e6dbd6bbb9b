//! Best fit for a batch, simulated: the hot path's own lookups, over notes of what is already taken.

use smallvec::SmallVec;

use crate::arena::{Arena, FreeSpans, Key, Kind, key_of};
use crate::timeline::StreamId;
use crate::units::{Bytes, Offset};

/// Whether the hot path would serve requests of these rounded sizes, in order.
#[inline]
pub(crate) fn serves_all(
    arena: &Arena,
    stream: StreamId,
    sizes: impl Iterator<Item = Bytes> + Clone,
) -> bool {
    // A span that could hold them all stays large enough for those that are left, wherever the others go.
    let total = sizes.clone().fold(0, Bytes::saturating_add);
    if total == 0 || arena.free_spans(stream).is_some_and(|free| free.can_serve(&arena.spans, total)) {
        return true;
    }
    let mut simulation = Simulation::new(arena, stream);
    sizes.into_iter().all(|size| simulation.take(size))
}

/// An imagined sequence of allocations by one stream in one arena.
pub(crate) struct Simulation<'a> {
    arena: &'a Arena,
    free: Option<&'a FreeSpans>,
    enclosed: Notes,
    extendable: Notes,
}

impl<'a> Simulation<'a> {
    pub(crate) fn new(arena: &'a Arena, stream: StreamId) -> Self {
        Self {
            arena,
            free: arena.free_spans(stream),
            enclosed: Notes::default(),
            extendable: Notes::default(),
        }
    }

    /// Whether the hot path would now serve a request of this rounded size.
    pub(crate) fn take(&mut self, size: Bytes) -> bool {
        let Some(free) = self.free else { return false };
        let spans = &self.arena.spans;
        let first_from = |kind, key| free.first_from(spans, kind, key).map(|id| key_of(spans, id));
        let enclosed = self.enclosed.best_fit(size, |key| first_from(Kind::Enclosed, key));
        let mut extendable = None;
        if enclosed.is_none() || !self.arena.prefers_enclosed(size) {
            extendable = self.extendable.best_fit(size, |key| first_from(Kind::Extendable, key));
        }
        match (enclosed, extendable) {
            (Some(fit), other) if other.is_none_or(|other| fit.key < other.key) => {
                let (found, offset) = self.enclosed.take(fit, size);
                self.enclosed.leave((found - size, offset + size));
            }
            (_, Some(fit)) => {
                let (found, offset) = self.extendable.take(fit, size);
                if self.arena.takes_high_end(size, found) {
                    self.enclosed.leave((found - size, offset));
                } else {
                    self.extendable.leave((found - size, offset + size));
                }
            }
            (_, None) => return false,
        }
        true
    }
}

/// The best fit among the spans of one kind.
#[derive(Clone, Copy)]
struct Fit {
    key: Key,
    source: Source,
}

#[derive(Clone, Copy)]
enum Source {
    /// It is at this index of `remainders`.
    Remainder(usize),
    /// It is a real span, found after skipping these ranges of `taken`.
    Untouched { first_range: usize, end_range: usize },
}

/// What has happened to the spans of one kind.
#[derive(Default)]
struct Notes {
    /// Ranges of keys, in order and apart, in which every real span is taken.
    taken: SmallVec<[(Key, Key); 8]>,
    /// What is left of the taken spans, in order.
    remainders: SmallVec<[Key; 8]>,
}

impl Notes {
    /// `first_from` finds the real span with the least key that is at least the one given.
    fn best_fit(&self, size: Bytes, first_from: impl Fn(Key) -> Option<Key>) -> Option<Fit> {
        let wanted = (size, Offset::ZERO);
        let first_range = self.taken.partition_point(|range| range.1 < wanted);
        let (untouched, end_range) = self.first_untouched(wanted, first_range, first_from);
        let at = self.remainders.partition_point(|&key| key < wanted);
        match self.remainders.get(at) {
            Some(&key) if untouched.is_none_or(|other| key < other) => {
                Some(Fit { key, source: Source::Remainder(at) })
            }
            _ => Some(Fit { key: untouched?, source: Source::Untouched { first_range, end_range } }),
        }
    }

    /// Takes what was found for a request of `size` bytes.
    fn take(&mut self, fit: Fit, size: Bytes) -> Key {
        match fit.source {
            Source::Remainder(at) => _ = self.remainders.remove(at),
            Source::Untouched { first_range, end_range } => {
                let wanted = (size, Offset::ZERO);
                let start = self.taken.get(first_range).map_or(wanted, |range| range.0.min(wanted));
                if first_range < end_range {
                    self.taken.drain(first_range..end_range);
                }
                self.taken.insert(first_range, (start, fit.key));
            }
        }
        fit.key
    }

    fn leave(&mut self, remainder: Key) {
        if remainder.0 > 0 {
            self.remainders.insert(self.remainders.partition_point(|&key| key < remainder), remainder);
        }
    }

    /// The best fit among the real spans, and the first range of `taken` above it.
    fn first_untouched(
        &self,
        mut from: Key,
        mut range: usize,
        first_from: impl Fn(Key) -> Option<Key>,
    ) -> (Option<Key>, usize) {
        loop {
            match (first_from(from), self.taken.get(range)) {
                (Some(key), Some(&(start, end))) if key >= start => from = (end.0, end.1 + 1),
                (key, _) => return (key, range),
            }
            range += 1;
        }
    }
}
