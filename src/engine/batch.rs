//! Placing a batch: all of it, or none.

use smallvec::SmallVec;
use vmheap_planner::{Bytes, Space, StreamId, round_size};

use super::Grant;
use super::room::room_for;
use super::site::{Client, Site};
use crate::error::Result;

/// The rounded total of a batch.
pub(super) fn total_of(sizes: &[u64]) -> Bytes {
    sizes.iter().fold(0, |total: Bytes, &size| total.saturating_add(round_size(size)))
}

/// The requests that are neither empty nor placed.
fn unplaced<'a>(sizes: &'a [u64], grants: &'a mut [Grant]) -> impl Iterator<Item = (u64, &'a mut Grant)> {
    sizes.iter().copied().zip(grants).filter(|(size, grant)| *size > 0 && grant.block.is_none())
}

/// Places requests in order by the hot path, up to the first miss. Returns whether there was none.
#[inline]
pub(super) fn take_all(space: &mut Space, client: &Client, sizes: &[u64], grants: &mut [Grant]) -> bool {
    unplaced(sizes, grants).all(|(size, grant)| {
        grant.block = space.take(space.arena_for(client.pool, size), client.stream, size, client.flags);
        grant.block.is_some()
    })
}

/// Frees what has been placed. As after any free, an eager stream is fenced at once: the call may yet
/// let go of the lock, and no other may touch the stream's handle.
pub(super) fn give_back(site: &mut impl Site, grants: &mut [Grant]) {
    let placed = grants.iter_mut().rev().filter_map(|grant| grant.block.take());
    let streams: SmallVec<[StreamId; 8]> =
        placed.filter_map(|block| Some(site.space().free(block)?.stream)).collect();
    streams.into_iter().for_each(|stream| site.note_stamp(stream));
}

/// Places the rest of a batch. Unless all of it fits, none of it stays placed.
pub(super) fn place_all(
    site: &mut impl Site,
    client: &mut Client,
    sizes: &[u64],
    grants: &mut [Grant],
) -> Result<bool> {
    let wanted =
        unplaced(sizes, grants).fold(0, |total: Bytes, (size, _)| total.saturating_add(round_size(size)));
    let placed = match wanted <= site.space().upper_bound(client.pool) {
        true => place_each(site, client, sizes, grants),
        false => Ok(false),
    };
    if !matches!(placed, Ok(true)) {
        give_back(site, grants);
    }
    placed
}

fn place_each(
    site: &mut impl Site,
    client: &mut Client,
    sizes: &[u64],
    grants: &mut [Grant],
) -> Result<bool> {
    while !take_all(site.space(), client, sizes, grants) {
        let Some((size, grant)) = unplaced(sizes, grants).next() else { break };
        let arena = site.space().arena_for(client.pool, size);
        let Some(arena) = room_for(site, client, arena, round_size(size), false)? else {
            return place_by_copying(site, client, sizes, grants);
        };
        grant.block = site.space().take(arena, client.stream, size, client.flags);
        if grant.block.is_none() {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Makes one span for all that is unplaced, or else for the whole batch. With one plan for it all, a
/// batch that cannot fit moves nothing.
fn place_by_copying(
    site: &mut impl Site,
    client: &mut Client,
    sizes: &[u64],
    grants: &mut [Grant],
) -> Result<bool> {
    let arena = client.pool.large();
    while site.may_copy() && site.space().may_copy_in(arena) {
        let wanted = unplaced(sizes, grants).map(|(size, _)| round_size(size)).sum();
        if room_for(site, client, arena, wanted, true)?.is_some() {
            return Ok(unplaced(sizes, grants).all(|(size, grant)| {
                grant.block = site.space().take(arena, client.stream, size, client.flags);
                grant.block.is_some()
            }));
        } else if wanted == total_of(sizes) {
            break;
        }
        give_back(site, grants);
    }
    Ok(false)
}
