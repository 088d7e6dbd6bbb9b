//! Spans ordered by size and then address, as a treap that is threaded through the spans themselves.
//!
//! A million equal holes cost a logarithm, and nothing is ever allocated. Each span knows its parent, so removing one
//! needs no search, and its size may already have changed by then.
//!
//! What must stay true: keys rise from the lower side to the higher, and no span has a higher priority than its parent.

use super::span::Spans;
use crate::units::{Bytes, Offset, SpanId};

const LOWER: usize = 0;
const HIGHER: usize = 1;

/// The order of best fit.
pub(crate) type Key = (Bytes, Offset);

#[inline]
pub(crate) fn key_of(spans: &Spans, id: SpanId) -> Key {
    let span = &spans[id];
    (span.size, span.offset)
}

/// A key as one number, which compares without a branch. Among equal holes that branch cannot be predicted.
#[inline(always)]
fn packed((size, offset): Key) -> u128 {
    u128::from(size) << 64 | u128::from(offset.0)
}

/// Distinct for distinct ids. One multiplication is not enough: a regular layout has evenly spaced ids,
/// whose priorities would then rise in long runs and make the treap a list.
#[inline]
fn priority(id: SpanId) -> u32 {
    let mixed = id.0.wrapping_mul(0x9E37_79B1);
    (mixed ^ mixed >> 15).wrapping_mul(0x85EB_CA6B)
}

/// A span's place in its tree.
#[derive(Clone, Copy, Debug)]
pub(super) struct Links {
    children: [SpanId; 2],
    parent: SpanId,
}

impl Links {
    /// The links of a span that is all of its tree.
    pub(super) const ALONE: Self = Self { children: [SpanId::NONE; 2], parent: SpanId::NONE };

    #[inline(always)]
    pub(super) fn is_alone(self) -> bool {
        // `NONE` is all ones, so this takes one branch instead of three.
        self.children[LOWER].0 & self.children[HIGHER].0 & self.parent.0 == SpanId::NONE.0
    }
}

/// The root of a tree. A span is in at most one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tree(SpanId);

impl Tree {
    pub(super) const EMPTY: Self = Self(SpanId::NONE);

    #[inline(always)]
    pub(super) fn is_empty(self) -> bool {
        self.0 == SpanId::NONE
    }

    #[inline(always)]
    pub(super) fn insert(&mut self, spans: &mut Spans, id: SpanId) {
        spans[id].links = Links::ALONE;
        if self.is_empty() {
            self.0 = id;
        } else {
            self.insert_among_others(spans, id);
        }
    }

    /// Adds the span as a leaf, and rotates it up to its priority.
    #[inline(never)]
    fn insert_among_others(&mut self, spans: &mut Spans, id: SpanId) {
        let (key, mut parent) = (packed(key_of(spans, id)), self.0);
        loop {
            let span = &mut spans[parent];
            let child = &mut span.links.children[usize::from(key > packed((span.size, span.offset)))];
            if *child == SpanId::NONE {
                *child = id;
                break;
            }
            parent = *child;
        }
        while parent != SpanId::NONE && priority(id) > priority(parent) {
            parent = self.rotate_up(spans, id, parent);
        }
        spans[id].links.parent = parent;
    }

    /// Makes `id` the parent of its `parent`. Returns its new parent, which the caller notes in it.
    #[inline(always)]
    fn rotate_up(&mut self, spans: &mut Spans, id: SpanId, parent: SpanId) -> SpanId {
        let Links { children, parent: grandparent } = spans[parent].links;
        let side = usize::from(children[HIGHER] == id);
        let between = std::mem::replace(&mut spans[id].links.children[1 - side], parent);
        let links = &mut spans[parent].links;
        (links.children[side], links.parent) = (between, id);
        set_parent(spans, between, parent);
        self.replace_child(spans, grandparent, parent, id);
        grandparent
    }

    #[inline(always)]
    fn replace_child(&mut self, spans: &mut Spans, parent: SpanId, old: SpanId, new: SpanId) {
        match spans.get_mut(parent) {
            Some(span) => span.links.children[usize::from(span.links.children[HIGHER] == old)] = new,
            None => self.0 = new,
        }
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, spans: &mut Spans, id: SpanId) {
        if spans[id].links.is_alone() {
            debug_assert_eq!(self.0, id, "the span is in another tree");
            *self = Self::EMPTY;
        } else {
            self.remove_among_others(spans, id);
        }
    }

    /// Rotates the span down until it has at most one child, which then takes its place.
    #[inline(never)]
    fn remove_among_others(&mut self, spans: &mut Spans, id: SpanId) {
        loop {
            let Links { children: [lower, higher], parent } = spans[id].links;
            if lower == SpanId::NONE || higher == SpanId::NONE {
                let child = if lower == SpanId::NONE { higher } else { lower };
                set_parent(spans, child, parent);
                return self.replace_child(spans, parent, id, child);
            }
            let child = if priority(lower) > priority(higher) { lower } else { higher };
            spans[child].links.parent = self.rotate_up(spans, child, id);
        }
    }

    /// The span with the least key that is at least `key`.
    #[inline(always)]
    pub(super) fn first_from(self, spans: &Spans, key: Key) -> Option<SpanId> {
        let (mut best, mut at) = (SpanId::NONE, self.0);
        while let Some(span) = spans.get(at) {
            let fits = (span.size, span.offset) >= key;
            if fits {
                best = at;
            }
            at = span.links.children[usize::from(!fits)];
        }
        best.some()
    }

    /// The span with the greatest key that is less than `key`.
    pub(super) fn last_before(self, spans: &Spans, key: Key) -> Option<SpanId> {
        let (mut best, mut at) = (SpanId::NONE, self.0);
        while let Some(span) = spans.get(at) {
            let below = (span.size, span.offset) < key;
            if below {
                best = at;
            }
            at = span.links.children[usize::from(below)];
        }
        best.some()
    }

    /// The span with the least key.
    #[inline(always)]
    pub(super) fn first(self, spans: &Spans) -> Option<SpanId> {
        self.outermost(spans, LOWER)
    }

    /// The span with the greatest key.
    pub(super) fn last(self, spans: &Spans) -> Option<SpanId> {
        self.outermost(spans, HIGHER)
    }

    #[inline(always)]
    fn outermost(self, spans: &Spans, side: usize) -> Option<SpanId> {
        let (mut last, mut at) = (SpanId::NONE, self.0);
        while let Some(span) = spans.get(at) {
            (last, at) = (at, span.links.children[side]);
        }
        last.some()
    }

    /// Whether a search finds the span, by way of spans that each know their parent.
    pub(super) fn contains(self, spans: &Spans, id: SpanId) -> bool {
        let (mut parent, mut at) = (SpanId::NONE, self.0);
        while spans.get(at).is_some_and(|span| span.links.parent == parent) {
            if at == id {
                return true;
            }
            let side = usize::from(key_of(spans, id) > key_of(spans, at));
            (parent, at) = (at, spans[at].links.children[side]);
        }
        false
    }

    /// Visits the spans of at least `size` bytes, in no order.
    pub(crate) fn visit_from(self, spans: &Spans, size: Bytes, visit: &mut impl FnMut(SpanId)) {
        let mut at = self.0;
        while let Some(span) = spans.get(at) {
            if span.size >= size {
                visit(at);
                Self(span.links.children[LOWER]).visit_from(spans, size, visit);
            }
            at = span.links.children[HIGHER];
        }
    }
}

#[inline(always)]
fn set_parent(spans: &mut Spans, child: SpanId, parent: SpanId) {
    if let Some(span) = spans.get_mut(child) {
        span.links.parent = parent;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::units::ALIGNMENT;

    fn depth(spans: &Spans, at: SpanId) -> u32 {
        let children = spans.get(at).map(|span| span.links.children);
        children.map_or(0, |[lower, higher]| 1 + depth(spans, lower).max(depth(spans, higher)))
    }

    #[test]
    fn evenly_spaced_equal_holes_make_a_shallow_tree() {
        for stride in [1, 2, 3, 8, 34] {
            let mut spans = Spans::new(1 << 40);
            let mut rest = spans.first();
            let mut next = || {
                let after = spans.split(rest, ALIGNMENT);
                std::mem::replace(&mut rest, after)
            };
            let holes: Vec<_> = (0..2048).filter_map(|_| (0..stride).map(|_| next()).max()).collect();
            let mut tree = Tree::EMPTY;
            holes.iter().for_each(|&id| tree.insert(&mut spans, id));
            assert!(depth(&spans, tree.0) <= 33, "stride {stride}");
            // Taking the root each time is the worst case for removal.
            (0..1024).for_each(|_| tree.remove(&mut spans, tree.0));
            assert!(depth(&spans, tree.0) <= 30, "stride {stride}");
            assert_eq!(holes.iter().filter(|&&id| tree.contains(&spans, id)).count(), 1024);
        }
    }
}
