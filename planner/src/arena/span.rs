//! Spans tile an arena's addresses, as a doubly linked list in one table.

use std::ops::{Index, IndexMut};

use bitflags::bitflags;

use super::bins::Bin;
use super::free::Kind;
use super::refs::RefsId;
use super::tree::Links;
use crate::timeline::Mark;
use crate::units::{Bytes, Extent, Offset, SpanId, round_size};

bitflags! {
    /// What a block's owner said of it.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct BlockFlags: u8 {
        /// Its address is known only while it is pinned.
        const MOVABLE = 1;
        /// It came through the external block interface.
        const EXTERNAL = 2;
    }
}

/// What a span's bytes are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Whole slots that have no address: between the arena's ranges, and after the last.
    Unreserved,
    /// Whole slots that are no chunk's home.
    Gap,
    /// Reusable at once on the mark's stream, and on any other once the mark has finished.
    Free(Mark),
    /// A block.
    Live {
        /// Its stream, and that stream's work when the block came to this address.
        born: Mark,
        /// What its owner said of it.
        flags: BlockFlags,
        /// What rounding added to the request.
        padding: u16,
        /// Its other streams, pins and graphs, if it ever had any.
        refs: Option<RefsId>,
    },
    /// A freed block that other streams, or graphs, may still use.
    Awaiting {
        /// Its own stream's work when it was freed.
        freed: Mark,
        /// What its owner said of it.
        flags: BlockFlags,
        /// What rounding added to the request.
        padding: u16,
        /// What it waits for.
        refs: RefsId,
    },
}

impl State {
    /// A new block of `requested` bytes, before rounding.
    #[inline(always)]
    pub(super) fn live(requested: Bytes, born: Mark, flags: BlockFlags) -> Self {
        Self::Live { born, flags, padding: (round_size(requested) - requested) as u16, refs: None }
    }
}

/// A run of bytes in one state.
#[derive(Clone, Copy, Debug)]
#[repr(align(64))]
pub struct Span {
    /// Its first byte.
    pub offset: Offset,
    /// How many bytes.
    pub size: Bytes,
    /// What they are.
    pub state: State,
    pub(crate) prev: SpanId,
    pub(crate) next: SpanId,
    /// Its place in a tree, while it is free, awaiting or a gap.
    pub(super) links: Links,
    /// Where its stream keeps it, while it is free.
    pub(super) kind: Kind,
    /// Its bin, while it is free and enclosed.
    pub(super) bin: Bin,
}

// The hot path touches a handful of spans, and each should cost one cache line and a shift to find.
const _: () = assert!(size_of::<Span>() == 64);

impl Span {
    #[inline(always)]
    fn new(extent: Extent, state: State, [prev, next]: [SpanId; 2]) -> Self {
        let (offset, size) = (extent.start, extent.size());
        Self {
            offset,
            size,
            state,
            prev,
            next,
            links: Links::ALONE,
            kind: Kind::Enclosed,
            bin: Bin::default(),
        }
    }

    /// Its bytes.
    #[inline]
    pub fn extent(&self) -> Extent {
        Extent::at(self.offset, self.size)
    }
}

/// An entry that is not in use is an unreserved span of no bytes, so an id that has outlived its span matches nothing.
/// A `Slab` would say the same with a tag, which the hot path would then check a dozen times.
#[derive(Clone, Debug)]
pub(crate) struct Spans {
    table: Vec<Span>,
    first: SpanId,
    /// The first entry that is not in use. Each names another as its `next`.
    unused: SpanId,
    count: usize,
}

impl Spans {
    /// One unreserved span of `size` bytes.
    pub(super) fn new(size: Bytes) -> Self {
        let all = Span::new(Extent::at(Offset::ZERO, size), State::Unreserved, [SpanId::NONE; 2]);
        Self { table: vec![all], first: SpanId(0), unused: SpanId::NONE, count: 1 }
    }

    #[inline(always)]
    fn insert(&mut self, span: Span) -> SpanId {
        if self.unused == SpanId::NONE {
            self.add_entry();
        }
        let id = self.unused;
        self.unused = std::mem::replace(&mut self[id], span).next;
        self.count += 1;
        id
    }

    #[cold]
    fn add_entry(&mut self) {
        self.unused = SpanId(self.table.len() as u32);
        self.table.push(Span::new(Extent::at(Offset::ZERO, 0), State::Unreserved, [SpanId::NONE; 2]));
    }

    #[inline(always)]
    fn remove(&mut self, id: SpanId) -> Span {
        let unused = std::mem::replace(&mut self.unused, id);
        self.count -= 1;
        let entry = &mut self[id];
        let span = *entry;
        (entry.size, entry.state, entry.next) = (0, State::Unreserved, unused);
        span
    }

    /// `None` for [`SpanId::NONE`].
    #[inline(always)]
    pub(crate) fn get(&self, id: SpanId) -> Option<&Span> {
        self.table.get(id.index())
    }

    #[inline(always)]
    pub(super) fn get_mut(&mut self, id: SpanId) -> Option<&mut Span> {
        self.table.get_mut(id.index())
    }

    pub(crate) fn count(&self) -> usize {
        self.count
    }

    pub(super) fn first(&self) -> SpanId {
        self.first
    }

    /// The spans from `id` upwards.
    pub(crate) fn iter_from(&self, mut id: SpanId) -> impl Iterator<Item = (SpanId, &Span)> {
        std::iter::from_fn(move || {
            let span = self.get(id)?;
            Some((std::mem::replace(&mut id, span.next), span))
        })
    }

    /// Keeps the first `size` bytes in `id`, and returns a span of the rest in the same state.
    pub(super) fn split(&mut self, id: SpanId, size: Bytes) -> SpanId {
        let whole = self[id];
        let extent = Extent::at(whole.offset + size, whole.size - size);
        let rest = self.insert(Span::new(extent, whole.state, [id, whole.next]));
        self.link(rest);
        self[id].size = size;
        rest
    }

    /// Returns a span of the first `size` bytes of `id`, in `state`, and keeps the rest in `id`.
    #[inline(always)]
    pub(super) fn split_off_low_end(&mut self, id: SpanId, size: Bytes, state: State) -> SpanId {
        let Span { offset, prev, .. } = self[id];
        let low = self.insert(Span::new(Extent::at(offset, size), state, [prev, id]));
        let rest = &mut self[id];
        (rest.offset, rest.size, rest.prev) = (offset + size, rest.size - size, low);
        self.set_next(prev, low);
        low
    }

    /// Extends `id` over the span after it.
    pub(super) fn absorb_next(&mut self, id: SpanId) {
        let gone = self.remove(self[id].next);
        let span = &mut self[id];
        span.size += gone.size;
        span.next = gone.next;
        self.link(id);
    }

    /// Extends `id` over `prev`, which is the span before it.
    #[inline(always)]
    pub(super) fn absorb_prev(&mut self, id: SpanId, prev: SpanId) {
        let gone = self.remove(prev);
        let span = &mut self[id];
        debug_assert_eq!(span.prev, prev);
        (span.offset, span.size, span.prev) = (gone.offset, gone.size + span.size, gone.prev);
        self.set_next(gone.prev, id);
    }

    /// Takes `id` out of the list and returns the new span that stands in its place.
    pub(super) fn lift(&mut self, id: SpanId) -> SpanId {
        let stand_in = self.insert(self[id]);
        self.link(stand_in);
        self[id].size = 0;
        stand_in
    }

    /// Puts the lifted span `id` where `stand_in` is.
    pub(super) fn lower(&mut self, id: SpanId, stand_in: SpanId) {
        self[id] = Span { state: self[id].state, ..self.remove(stand_in) };
        self.link(id);
    }

    /// Makes both neighbours of `id` point to it.
    fn link(&mut self, id: SpanId) {
        let Span { prev, next, .. } = self[id];
        self.set_next(prev, id);
        if let Some(next) = self.get_mut(next) {
            next.prev = id;
        }
    }

    #[inline(always)]
    fn set_next(&mut self, id: SpanId, next: SpanId) {
        match self.get_mut(id) {
            Some(span) => span.next = next,
            None => self.first = next,
        }
    }
}

impl Index<SpanId> for Spans {
    type Output = Span;

    #[inline(always)]
    fn index(&self, id: SpanId) -> &Span {
        &self.table[id.index()]
    }
}

impl IndexMut<SpanId> for Spans {
    #[inline(always)]
    fn index_mut(&mut self, id: SpanId) -> &mut Span {
        &mut self.table[id.index()]
    }
}
