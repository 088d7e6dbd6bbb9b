//! Making room for a batch ahead of its allocation, in a way that the allocation cannot miss.
//!
//! Room is made request by request. Once it is all there, best fit may put an early request in the
//! room made for a later one, which then has none. Where one span for them all cannot be had either,
//! the heap remembers where each request went.

use smallvec::{SmallVec, smallvec};
use vmheap_planner::{ArenaId, Cost, Extent, PoolId, Step, StreamId};

use super::site::{Client, Rehearsal, Site};
use super::{Grant, Session, batch, room};
use crate::error::Result;

/// Where a batch fits although best fit would not find it. Others may still take those bytes.
pub(super) struct Earmark {
    asked: (PoolId, StreamId, Vec<u64>),
    /// `None` for an empty request.
    places: Vec<Option<(ArenaId, Extent)>>,
}

pub(super) enum Prepared {
    NoRoom,
    /// The hot path serves the batch.
    Fits,
    Earmarked(Earmark),
}

impl Prepared {
    pub(super) fn fits(&self) -> bool {
        !matches!(self, Self::NoRoom)
    }
}

/// Makes room for a batch without allocating it.
pub(super) fn prepare(site: &mut impl Site, client: &mut Client, sizes: &[u64]) -> Result<Prepared> {
    let Client { pool, stream, .. } = *client;
    let mut grants: SmallVec<[Grant; 8]> = smallvec![Grant::default(); sizes.len()];
    if site.space().fits(pool, stream, sizes) {
        return Ok(Prepared::Fits);
    } else if !batch::place_all(site, client, sizes, &mut grants)? {
        return Ok(Prepared::NoRoom);
    }
    let space = site.space();
    let places = grants.iter().map(|it| it.block.map(|block| (block.arena, space.block(block).extent())));
    let places = places.collect();
    batch::give_back(site, &mut grants);
    let space = site.space();
    if space.fits(pool, stream, sizes) {
        return Ok(Prepared::Fits);
    }
    // A try that fails may have taken the room apart, so it is made on a copy first.
    let mut trial = Rehearsal { space: space.clone(), may_copy: false, cost: Cost::default() };
    if make_one_span(&mut trial, &mut client.clone(), sizes)? && make_one_span(site, client, sizes)? {
        return Ok(Prepared::Fits);
    }
    Ok(Prepared::Earmarked(Earmark { asked: (pool, stream, sizes.to_vec()), places }))
}

/// Makes one span for each arena's share of the batch. Returns whether the hot path then serves it all.
fn make_one_span(site: &mut impl Site, client: &mut Client, sizes: &[u64]) -> Result<bool> {
    for arena in client.pool.arenas() {
        if !site.space().fits_in(arena, client.stream, sizes) {
            let share = site.space().share_of(arena, sizes).sum();
            room::room_for(site, client, arena, share, false)?;
        }
    }
    Ok(site.space().fits(client.pool, client.stream, sizes))
}

impl Session<'_> {
    /// Places a batch that has missed where it was earmarked, if it was and those bytes are still free.
    pub(super) fn take_earmarked(
        &mut self,
        client: &Client,
        sizes: &[u64],
        grants: &mut [Grant],
    ) -> Result<bool> {
        let is_same = |Earmark { asked: (pool, stream, asked), .. }: &mut Earmark| {
            (*pool, *stream, &asked[..]) == (client.pool, client.stream, sizes)
        };
        let Some(Earmark { places, .. }) = self.books.earmark.take_if(is_same) else { return Ok(false) };
        batch::give_back(self, grants);
        for (nth, place) in places.into_iter().enumerate() {
            let Some((arena, extent)) = place else { continue };
            let claim = self.books.space.plan_claim(arena, client.stream, extent);
            let Some(claim) = claim.filter(|plan| matches!(plan.steps[..], [Step::Claim(_)])) else {
                batch::give_back(self, grants);
                return Ok(false);
            };
            self.carry_out(&claim, extent.size()).inspect_err(|_| batch::give_back(self, grants))?;
            let space = &mut self.books.space;
            grants[nth].block =
                Some(space.take_at(arena, client.stream, extent.start, sizes[nth], client.flags));
        }
        Ok(true)
    }
}
