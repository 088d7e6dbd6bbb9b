//! The slow path: asks the planner for the next move until a request fits.

use vmheap_planner::{ArenaId, Bytes, Request, Route, Step};

use super::site::{Client, Outcome, Poll, Site};
use crate::error::Result;

/// A lone thread needs a few rounds for each arena that lends. The bound is for when other threads
/// take what it has waited for, time after time.
const ROUNDS: usize = 256;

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
fn make_room(site: &mut impl Site, request: &mut Request) -> Result<Option<ArenaId>> {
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
