//! One stream's free spans, in the order in which requests take them.
//!
//! A request takes the smallest span that fits, and the lowest among equals. But a span that ends at a gap is
//! normally used only if no other fits. One more chunk can extend it, and a small block placed there would cut
//! off all that is below from all that is mapped above later. PyTorch's expandable segments choose in the same
//! way, so a heap that only grows has about their layout. `Arena::prefers_enclosed` has the exception.

use super::bins::{Bin, Bins};
use super::span::{Spans, State};
use super::tree::{Key, Tree, key_of};
use crate::units::{Bytes, Offset, SpanId};

/// What lies just above a free span.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// A block, another free span, or the end of the addresses.
    Enclosed,
    /// A gap.
    Extendable,
}

impl Kind {
    #[inline(always)]
    pub(super) fn of(spans: &Spans, id: SpanId) -> Self {
        match spans.get(spans[id].next) {
            Some(above) if matches!(above.state, State::Gap) => Self::Extendable,
            _ => Self::Enclosed,
        }
    }
}

/// Each span is filed under its [`Kind`], so it must be filed again when a gap appears above it or goes.
#[derive(Clone, Debug)]
pub(crate) struct FreeSpans {
    enclosed: Bins,
    /// There is at most one for each gap, and usually just one.
    extendable: Tree,
}

impl Default for FreeSpans {
    fn default() -> Self {
        Self { enclosed: Bins::default(), extendable: Tree::EMPTY }
    }
}

impl FreeSpans {
    #[inline(always)]
    pub(super) fn insert(&mut self, spans: &mut Spans, id: SpanId) {
        let kind = Kind::of(spans, id);
        let span = &mut spans[id];
        let bin = Bin::of(span.size);
        (span.kind, span.bin) = (kind, bin);
        match kind {
            Kind::Enclosed => self.enclosed.insert(spans, id, bin),
            Kind::Extendable => self.extendable.insert(spans, id),
        }
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, spans: &mut Spans, id: SpanId) {
        let span = &spans[id];
        match (span.kind, span.bin) {
            (Kind::Enclosed, bin) => self.enclosed.remove(spans, id, bin),
            (Kind::Extendable, _) => self.extendable.remove(spans, id),
        }
    }

    /// Follows a span whose low end has moved. Its kind is the same, and if it has its tree to itself and still belongs
    /// there, nothing needs doing. That is the usual case for the large span that a burst of requests is carved from.
    #[inline(always)]
    pub(super) fn note_resized(&mut self, spans: &mut Spans, id: SpanId) {
        let span = &mut spans[id];
        let is_alone = span.links.is_alone();
        match span.kind {
            Kind::Extendable if is_alone => {}
            Kind::Extendable => {
                self.extendable.remove(spans, id);
                self.extendable.insert(spans, id);
            }
            Kind::Enclosed => {
                let bin = Bin::of(span.size);
                let old_bin = std::mem::replace(&mut span.bin, bin);
                if bin != old_bin || !is_alone {
                    self.enclosed.remove(spans, id, old_bin);
                    self.enclosed.insert(spans, id, bin);
                }
            }
        }
    }

    /// Whether the span is where it should be.
    pub(super) fn contains(&self, spans: &Spans, id: SpanId) -> bool {
        let span = &spans[id];
        let is_filed = match span.kind {
            Kind::Enclosed => span.bin == Bin::of(span.size) && self.enclosed.contains(spans, id),
            Kind::Extendable => self.extendable.contains(spans, id),
        };
        is_filed && span.kind == Kind::of(spans, id)
    }

    /// Whether any span has at least `size` bytes.
    #[inline]
    pub(crate) fn can_serve(&self, spans: &Spans, size: Bytes) -> bool {
        let key = (size, Offset::ZERO);
        self.extendable.first_from(spans, key).is_some() || self.enclosed.first_from(spans, key).is_some()
    }

    /// The span that a request of `size` bytes takes.
    #[inline(always)]
    pub(crate) fn best_fit(
        &self,
        spans: &Spans,
        size: Bytes,
        prefers_enclosed: impl FnOnce() -> bool,
    ) -> Option<SpanId> {
        let key = (size, Offset::ZERO);
        let enclosed = self.enclosed.first_from(spans, key);
        if enclosed.is_some() && prefers_enclosed() {
            return enclosed;
        }
        match (enclosed, self.extendable.first_from(spans, key)) {
            (Some(enclosed), Some(other)) if key_of(spans, enclosed) < key_of(spans, other) => Some(enclosed),
            (enclosed, extendable) => extendable.or(enclosed),
        }
    }

    /// The span of that kind with the least key that is at least `key`.
    #[inline]
    pub(crate) fn first_from(&self, spans: &Spans, kind: Kind, key: Key) -> Option<SpanId> {
        match kind {
            Kind::Enclosed => self.enclosed.first_from(spans, key),
            Kind::Extendable => self.extendable.first_from(spans, key),
        }
    }

    /// The spans of at least `size` bytes, best fit first.
    pub(crate) fn ascending<'a>(
        &'a self,
        spans: &'a Spans,
        size: Bytes,
    ) -> impl Iterator<Item = SpanId> + 'a {
        [Kind::Enclosed, Kind::Extendable].into_iter().flat_map(move |kind| {
            let mut from = (size, Offset::ZERO);
            std::iter::from_fn(move || {
                let id = self.first_from(spans, kind, from)?;
                from = (spans[id].size, spans[id].offset + 1);
                Some(id)
            })
        })
    }

    /// Visits the spans of at least `size` bytes, in no order, which is faster than `ascending`.
    pub(crate) fn visit_from(&self, spans: &Spans, size: Bytes, visit: &mut impl FnMut(SpanId)) {
        self.enclosed.visit_from(spans, size, visit);
        self.extendable.visit_from(spans, size, visit);
    }

    /// The sizes of all spans, largest first.
    pub(crate) fn descending<'a>(&'a self, spans: &'a Spans) -> impl Iterator<Item = Bytes> + 'a {
        let key_of = |id| key_of(spans, id);
        let mut before = (Bytes::MAX, Offset::ZERO);
        std::iter::from_fn(move || {
            let enclosed = self.enclosed.last_before(spans, before).map(key_of);
            before = enclosed.max(self.extendable.last_before(spans, before).map(key_of))?;
            Some(before.0)
        })
    }
}
