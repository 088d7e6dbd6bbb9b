//! An arena as a flat list, which is what the copying strategies read.

use std::ops::Range;

use crate::access::{Access, hazards_of_moving};
use crate::arena::{Arena, State};
use crate::context::Context;
use crate::cost::Prices;
use crate::permissions::Permissions;
use crate::space::Space;
use crate::timeline::StreamId;
use crate::units::{Bytes, Extent, Offset, Slots, SpanId};
use crate::window::Supply;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Gap,
    /// Free spans that touch, all within reach.
    Hole,
    Movable,
    Fixed,
    /// Between two ranges of addresses.
    Boundary,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Piece {
    pub(super) extent: Extent,
    pub(super) kind: Kind,
    /// Its span, or the first of them.
    pub(super) span: SpanId,
}

/// Partly used chunks that blocks hold together: the least that can be emptied or shifted.
#[derive(Clone, Debug)]
pub(super) struct Cluster {
    pub(super) slots: Slots,
    /// From its first block to its last.
    pub(super) pieces: Range<usize>,
    pub(super) blocks: u64,
    pub(super) used: Bytes,
    pub(super) largest_block: Bytes,
    pub(super) is_movable: bool,
}

impl Cluster {
    /// The free bytes in its chunks.
    pub(super) fn stranded(&self, chunk: Bytes) -> Bytes {
        self.slots.extent(chunk).size() - self.used
    }
}

pub(super) struct Layout<'a> {
    pub(super) space: &'a Space,
    pub(super) arena: &'a Arena,
    pub(super) permissions: Permissions,
    pub(super) prices: Prices,
    pub(super) supply: Supply,
    pub(super) chunk: Bytes,
    /// The span to make.
    pub(super) size: Bytes,
    pub(super) pieces: Vec<Piece>,
    pub(super) free: Bytes,
    pub(super) largest_hole: Bytes,
    /// The chunks that could back a gap, before any copying.
    pub(super) loose_chunks: u64,
}

impl<'a> Layout<'a> {
    pub(super) fn new(
        cx: Context<'a>,
        arena: &'a Arena,
        stream: StreamId,
        size: Bytes,
        supply: Supply,
        reach: Access,
    ) -> Self {
        let (space, timeline) = (cx.space, cx.space.timeline());
        // Moving a block takes a wait for every other stream that uses it.
        let may_touch = |span| {
            cx.permissions.wait
                || hazards_of_moving(timeline, arena, span, stream, cx.permissions).next().is_none()
        };
        let mut pieces: Vec<Piece> = Vec::with_capacity(arena.spans.count());
        for (id, span) in arena.spans() {
            let kind = match Access::to(timeline, arena, span, stream) {
                Some(access) if access <= reach => Kind::Hole,
                _ if span.state == State::Gap => Kind::Gap,
                _ if span.state == State::Unreserved => Kind::Boundary,
                _ if arena.can_move(span) && may_touch(span) => Kind::Movable,
                _ => Kind::Fixed,
            };
            match pieces.last_mut() {
                Some(last) if kind == Kind::Hole && last.kind == kind => last.extent.end += span.size,
                _ => pieces.push(Piece { extent: span.extent(), kind, span: id }),
            }
        }
        let (chunk, prices) = (arena.chunk_size(), space.rules().prices);
        let mut layout = Self {
            space,
            arena,
            permissions: cx.permissions,
            prices,
            supply,
            chunk,
            size,
            pieces,
            free: 0,
            largest_hole: 0,
            loose_chunks: 0,
        };
        let (mut free, mut largest, mut loose) = (0, 0, u64::from(supply.spare + supply.growth));
        for (_, hole) in layout.holes() {
            free += hole.size();
            largest = hole.size().max(largest);
            loose += layout.loose_in(hole);
        }
        (layout.free, layout.largest_hole, layout.loose_chunks) = (free, largest, loose);
        layout
    }

    pub(super) fn holes(&self) -> impl Iterator<Item = (usize, Extent)> {
        self.pieces
            .iter()
            .enumerate()
            .filter(|(_, it)| it.kind == Kind::Hole)
            .map(|(index, it)| (index, it.extent))
    }

    /// How many chunks of a hole could change home.
    #[inline]
    pub(super) fn loose_in(&self, hole: Extent) -> u64 {
        if self.supply.remap && hole.size() >= self.chunk {
            hole.whole_slots(self.chunk).count().into()
        } else {
            0
        }
    }

    /// What the loose chunks leave for copying to find.
    pub(super) fn deficit(&self) -> Bytes {
        self.size.saturating_sub(self.loose_chunks * self.chunk)
    }

    pub(super) fn mapping_price(&self, chunks: u64) -> f64 {
        self.prices.map * chunks as f64
    }

    pub(super) fn clusters(&self) -> Vec<Cluster> {
        let mut clusters: Vec<Cluster> = Vec::new();
        let mut end = Offset::ZERO;
        for (index, piece) in
            self.pieces.iter().enumerate().filter(|(_, it)| matches!(it.kind, Kind::Movable | Kind::Fixed))
        {
            if piece.extent.start >= end {
                let slots = piece.extent.touched_slots(self.chunk);
                clusters.push(Cluster {
                    slots,
                    pieces: index..index,
                    blocks: 0,
                    used: 0,
                    largest_block: 0,
                    is_movable: true,
                });
            }
            let cluster = clusters.last_mut().expect("the first block starts a cluster");
            if piece.extent.end > end {
                cluster.slots.end = piece.extent.touched_slots(self.chunk).end;
                end = cluster.slots.extent(self.chunk).end;
            }
            cluster.pieces.end = index + 1;
            cluster.blocks += 1;
            cluster.used += piece.extent.size();
            cluster.largest_block = cluster.largest_block.max(piece.extent.size());
            cluster.is_movable &= piece.kind == Kind::Movable;
        }
        clusters
    }

    /// The pieces that share a byte with a cluster's chunks.
    pub(super) fn around(&self, cluster: &Cluster) -> impl Iterator<Item = (usize, &Piece)> {
        let extent = cluster.slots.extent(self.chunk);
        let indices = cluster.pieces.start.saturating_sub(1)..(cluster.pieces.end + 1).min(self.pieces.len());
        indices
            .map(|index| (index, &self.pieces[index]))
            .filter(move |(_, piece)| piece.extent.overlaps(extent))
    }
}
