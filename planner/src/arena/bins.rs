//! Size bins, for exact best fit in constant time.
//!
//! Sizes fall into bins like floating-point numbers, sixteen to each power of two, and two bit scans find the next bin
//! that holds anything. Each bin is a [`Tree`], and most hold one span.

use super::span::Spans;
use super::tree::{Key, Tree};
use crate::units::{ALIGNMENT, Bytes, SpanId};

const MANTISSA_BITS: u32 = 4;
const WORDS: usize = 16;
/// Enough for any `u64` size.
const BINS: usize = WORDS * 64;

/// One of the bins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Bin(u16);

impl Bin {
    #[inline(always)]
    pub(super) fn of(size: Bytes) -> Self {
        let units = size / ALIGNMENT;
        let shift = (units | 1 << MANTISSA_BITS).ilog2() - MANTISSA_BITS;
        Self(((shift << MANTISSA_BITS) + (units >> shift) as u32) as u16)
    }

    #[inline(always)]
    fn at(word: usize, bit: u32) -> Self {
        Self((word * 64) as u16 + bit as u16)
    }

    /// The remainder changes nothing, but it spares the hot path a bounds check.
    #[inline(always)]
    fn index(self) -> usize {
        usize::from(self.0) % BINS
    }

    /// Its word of the bitmap, and its bit there.
    #[inline(always)]
    fn position(self) -> (usize, usize) {
        (self.index() / 64, self.index() % 64)
    }
}

/// A bin's bit in `words` is set exactly when its tree has a span, and bit `w` of `summary` when `words[w] != 0`.
#[derive(Clone, Debug)]
pub(super) struct Bins {
    summary: u32,
    words: [u64; WORDS],
    trees: [Tree; BINS],
}

impl Default for Bins {
    fn default() -> Self {
        Self { summary: 0, words: [0; WORDS], trees: [Tree::EMPTY; BINS] }
    }
}

impl Bins {
    /// `bin` is that of the span's size.
    #[inline(always)]
    pub(super) fn insert(&mut self, spans: &mut Spans, id: SpanId, bin: Bin) {
        let (word, bit) = bin.position();
        self.words[word] |= 1 << bit;
        self.summary |= 1 << word;
        self.trees[bin.index()].insert(spans, id);
    }

    /// `bin` is the one that the span was inserted in.
    #[inline(always)]
    pub(super) fn remove(&mut self, spans: &mut Spans, id: SpanId, bin: Bin) {
        let tree = &mut self.trees[bin.index()];
        tree.remove(spans, id);
        if tree.is_empty() {
            let (word, bit) = bin.position();
            self.words[word] &= !(1 << bit);
            self.summary &= !(u32::from(self.words[word] == 0) << word);
        }
    }

    /// The span with the least key that is at least `key`.
    #[inline(always)]
    pub(super) fn first_from(&self, spans: &Spans, key: Key) -> Option<SpanId> {
        let bin = Bin::of(key.0);
        match self.trees[bin.index()].first_from(spans, key) {
            Some(id) => Some(id),
            None => self.trees[self.above(bin)?.index()].first(spans),
        }
    }

    /// The span with the greatest key that is less than `key`.
    pub(super) fn last_before(&self, spans: &Spans, key: Key) -> Option<SpanId> {
        let bin = Bin::of(key.0);
        match self.trees[bin.index()].last_before(spans, key) {
            Some(id) => Some(id),
            None => self.trees[self.below(bin)?.index()].last(spans),
        }
    }

    /// Whether the span is in the bin of its size.
    pub(super) fn contains(&self, spans: &Spans, id: SpanId) -> bool {
        self.trees[Bin::of(spans[id].size).index()].contains(spans, id)
    }

    /// Visits the spans of at least `size` bytes, in no order.
    pub(super) fn visit_from(&self, spans: &Spans, size: Bytes, visit: &mut impl FnMut(SpanId)) {
        let mut next = Some(Bin::of(size));
        while let Some(bin) = next {
            self.trees[bin.index()].visit_from(spans, size, visit);
            next = self.above(bin);
        }
    }

    /// The next higher bin that holds a span.
    #[inline(always)]
    fn above(&self, bin: Bin) -> Option<Bin> {
        let (word, bit) = bin.position();
        let bits = self.words[word] & (!1 << bit);
        if bits != 0 {
            return Some(Bin::at(word, bits.trailing_zeros()));
        }
        let word = (self.summary & (!1 << word)).trailing_zeros() as usize;
        Some(Bin::at(word, self.words.get(word)?.trailing_zeros()))
    }

    /// The next lower bin that holds a span.
    fn below(&self, bin: Bin) -> Option<Bin> {
        let (word, bit) = bin.position();
        if let Some(bit) = (self.words[word] & ((1 << bit) - 1)).checked_ilog2() {
            return Some(Bin::at(word, bit));
        }
        let word = (self.summary & ((1 << word) - 1)).checked_ilog2()? as usize;
        Some(Bin::at(word, self.words[word].ilog2()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sixteen_bins_share_each_power_of_two() {
        let bins = [1, 15, 16, 31, 32, 33, 34, 64, 1 << 40].map(|units| Bin::of(units * ALIGNMENT).0);
        assert_eq!(bins, [1, 15, 16, 31, 32, 32, 33, 48, 37 * 16]);
        assert!(usize::from(Bin::of(Bytes::MAX).0) < BINS);
    }
}
