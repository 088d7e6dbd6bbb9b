//! A map from disjoint ranges of numbers to values.

use std::collections::BTreeMap;
use std::ops::Range;

#[derive(Clone, Debug)]
pub(super) struct Ranges<T>(BTreeMap<u64, (u64, T)>);

impl<T> Default for Ranges<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T: Clone> Ranges<T> {
    /// The entries that overlap `range`, unclipped and in order.
    pub(super) fn overlapping(&self, range: Range<u64>) -> Vec<(Range<u64>, T)> {
        let before = self.0.range(..range.end).rev().take_while(|(_, (end, _))| *end > range.start);
        let mut found: Vec<_> = before.map(|(&start, (end, value))| (start..*end, value.clone())).collect();
        found.reverse();
        found
    }

    /// Whether every entry that overlaps `range` has this value.
    pub(super) fn has_only(&self, range: Range<u64>, wanted: &T) -> bool
    where
        T: PartialEq,
    {
        let before = self.0.range(..range.end).rev();
        before.take_while(|(_, (end, _))| *end > range.start).all(|(_, (_, value))| value == wanted)
    }

    /// The entries that tile `range`, clipped to it, or `None` if part of it has none.
    pub(super) fn tiling(&self, range: Range<u64>) -> Option<Vec<(Range<u64>, T)>> {
        let mut found = self.overlapping(range.clone());
        for (it, _) in &mut found {
            *it = it.start.max(range.start)..it.end.min(range.end);
        }
        let covered: u64 = found.iter().map(|(it, _)| it.end - it.start).sum();
        (covered == range.end - range.start).then_some(found)
    }

    pub(super) fn clear(&mut self, range: Range<u64>) {
        for (old, value) in self.overlapping(range.clone()) {
            self.0.remove(&old.start);
            if old.start < range.start {
                self.0.insert(old.start, (range.start, value.clone()));
            }
            if old.end > range.end {
                self.0.insert(range.end, (old.end, value));
            }
        }
    }

    pub(super) fn set(&mut self, range: Range<u64>, value: T) {
        self.clear(range.clone());
        self.0.insert(range.start, (range.end, value));
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (Range<u64>, &T)> {
        self.0.iter().map(|(&start, (end, value))| (start..*end, value))
    }
}

#[cfg(test)]
mod tests {
    use super::Ranges;

    #[test]
    fn clearing_keeps_what_lies_outside_and_leaves_no_empty_entry() {
        let mut ranges = Ranges::default();
        ranges.set(0..10, 'a');
        for cleared in [0..2, 4..6, 8..10] {
            ranges.clear(cleared);
        }
        assert_eq!(Vec::from_iter(ranges.iter()), [(2..4, &'a'), (6..8, &'a')]);
    }
}
