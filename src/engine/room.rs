//! The slow path: asks the planner for the next move until a request fits.
//!
//! It runs on a [`Site`], which is either the heap or a rehearsal on a copy of its books, so that
//! `plan` reports exactly what `compact_for` would do.

use vmheap_planner::{
    ArenaId, BlockFlags, Bytes, Cost, Marks, Plan, PoolId, Request, Route, Space, Step, StreamId, round_size,
};

use super::Grant;
use super::allocate::total_of;
use crate::error::Result;

/// A lone thread needs a few rounds for each arena that lends. The bound is for when other threads
/// take what it has waited for, time after time.
const ROUNDS: usize = 256;

/// An asker, as the books know it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Client {
    pub(super) pool: PoolId,
    pub(super) stream: StreamId,
    pub(super) flags: BlockFlags,
    /// What was reserved when the driver refused more during this call.
    pub(super) ceiling: Bytes,
}

impl Client {
    #[inline]
    pub(super) fn new(pool: PoolId, stream: StreamId, flags: BlockFlags) -> Self {
        Self { pool, stream, flags, ceiling: Bytes::MAX }
    }
}

/// How many streams to ask about their progress.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Poll {
    None,
    Few,
    All,
}

/// How far a plan got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    Done,
    /// The driver would not create a chunk. Those that it did create are spare.
    Refused,
    /// It was not begun.
    OverBudget,
}

pub(super) trait Site {
    fn space(&mut self) -> &mut Space;

    fn may_copy(&self) -> bool;

    /// Readies a pool for planning, again after each wait.
    fn admit(&mut self, pool: PoolId) -> Result<()>;

    /// Returns whether any work was seen to have finished.
    fn poll(&mut self, how: Poll) -> Result<bool>;

    /// Carries out a plan that is meant to leave `room` free bytes in a row.
    fn carry_out(&mut self, plan: &Plan, room: Bytes) -> Result<Outcome>;

    fn host_wait(&mut self, marks: &Marks) -> Result<()>;
}

/// A copy of the books, on which the driver does as it is told and streams finish only when waited for.
pub(super) struct Rehearsal {
    pub(super) space: Space,
    pub(super) may_copy: bool,
    pub(super) cost: Cost,
}

impl Site for Rehearsal {
    fn space(&mut self) -> &mut Space {
        &mut self.space
    }

    fn may_copy(&self) -> bool {
        self.may_copy
    }

    fn admit(&mut self, _: PoolId) -> Result<()> {
        Ok(())
    }

    fn poll(&mut self, _: Poll) -> Result<bool> {
        Ok(false)
    }

    fn carry_out(&mut self, plan: &Plan, _: Bytes) -> Result<Outcome> {
        self.cost += plan.cost(self.space.arena(plan.arena).chunk_size());
        self.space.charge(plan);
        self.cost.moved_blocks += self.space.rehearse(plan);
        Ok(Outcome::Done)
    }

    fn host_wait(&mut self, marks: &Marks) -> Result<()> {
        for mark in marks.iter() {
            self.cost.host_waits += 1;
            self.space.finish(mark);
        }
        Ok(())
    }
}

/// How much it is worth asking the driver before taking `route`.
fn worth_polling(route: &Route, arena: ArenaId) -> Poll {
    match route {
        Route::Room(plan) if plan.arena == arena => {
            let worth = |step: &Step| match step {
                Step::Claim(_) | Step::Vacate(_) | Step::Settle(_) => Poll::None,
                Step::Create | Step::Release | Step::Map { .. } | Step::Unmap(_) => Poll::Few,
                Step::Wait(_) | Step::Move(_) | Step::Shift { .. } => Poll::All,
            };
            plan.steps.iter().map(worth).max().unwrap_or(Poll::None)
        }
        _ => Poll::All,
    }
}

/// Returns the arena in which the hot path now serves the request, if any.
#[cold]
pub(super) fn make_room(site: &mut impl Site, request: &mut Request) -> Result<Option<ArenaId>> {
    let mut polled = Poll::None;
    if site.space().is_shared() || site.space().arena(request.arena).awaiting_bytes() > 0 {
        site.poll(Poll::Few)?;
        polled = Poll::Few;
    }
    let rounds = ROUNDS + 4 * site.space().arenas().len();
    for _ in 0..rounds {
        site.admit(request.arena.pool())?;
        request.may_copy &= site.may_copy();
        if site.space().arena(request.arena).largest_free(request.stream) >= request.size {
            return Ok(Some(request.arena));
        }
        let route = site.space().route(*request);
        let worth = worth_polling(&route, request.arena);
        if worth > polled {
            polled = worth;
            if site.poll(worth)? {
                continue;
            }
        }
        let (plan, room) = match route {
            Route::Room(plan) => (plan, request.size),
            Route::Prepare(plan) => (plan, 0),
            Route::HostWait(marks) => {
                site.host_wait(&marks)?;
                continue;
            }
            Route::Exhausted => break,
        };
        match site.carry_out(&plan, room)? {
            Outcome::Done if room > 0 => return Ok(Some(plan.arena)),
            Outcome::Done => {}
            Outcome::Refused => request.ceiling = site.space().reserved(),
            Outcome::OverBudget => break,
        }
    }
    Ok(None)
}

pub(super) fn room_for(
    site: &mut impl Site,
    client: &mut Client,
    arena: ArenaId,
    size: Bytes,
    may_copy: bool,
) -> Result<Option<ArenaId>> {
    let mut request = Request { arena, stream: client.stream, size, ceiling: client.ceiling, may_copy };
    let found = make_room(site, &mut request);
    client.ceiling = request.ceiling;
    found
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

pub(super) fn give_back(space: &mut Space, grants: &mut [Grant]) {
    for block in grants.iter_mut().rev().filter_map(|grant| grant.block.take()) {
        space.free(block);
    }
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
        give_back(site.space(), grants);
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
        give_back(site.space(), grants);
    }
    Ok(false)
}
