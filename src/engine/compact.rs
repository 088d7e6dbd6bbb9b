//! Making room on request, and reporting on it.

use vmheap_planner::{Bytes, Cost, Gathering, PoolId, Route, Space, StreamId};

use super::batch::total_of;
use super::earmark::{Prepared, prepare};
use super::site::{Client, Outcome, Poll, Rehearsal, Site};
use super::{Asker, Engine, Session};
use crate::compaction::{Budget, Cause, Compaction};
use crate::error::Result;
use crate::event::EventKind;
use crate::stats::Work;

/// What a report compares with.
#[derive(Clone, Copy)]
pub(super) struct Before {
    client: Client,
    largest_free: Bytes,
    reserved: Bytes,
}

fn largest_free(space: &Space, client: &Client) -> Bytes {
    client
        .pool
        .arenas()
        .into_iter()
        .map(|arena| space.arena(arena).largest_free(client.stream))
        .max()
        .unwrap_or(0)
}

impl Before {
    fn report(
        self,
        after: &Space,
        cost: &Cost,
        cause: Cause,
        requested_bytes: Bytes,
        fits: bool,
    ) -> Compaction {
        Compaction {
            cause,
            requested_bytes,
            fits,
            work: Work::new(cost, cost.created_bytes, 0, &after.rules.prices),
            relocated_bytes: cost.settled_bytes.saturating_sub(cost.created_bytes),
            moved_blocks: cost.moved_blocks,
            largest_free_before: self.largest_free,
            largest_free_after: largest_free(after, &self.client),
            reserved_before: self.reserved,
            reserved_after: after.reserved(),
        }
    }
}

impl Engine {
    pub(crate) fn plan(&self, asker: Asker, sizes: &[u64]) -> Result<Compaction> {
        self.session(|session| {
            let (client, cause) = session.begin_batch(asker, sizes)?;
            Ok(session.rehearse(client, sizes, cause)?.0)
        })
    }

    pub(crate) fn compact_for(&self, asker: Asker, sizes: &[u64], budget: Budget) -> Result<Compaction> {
        self.session(|session| {
            let (mut client, cause) = session.begin_batch(asker, sizes)?;
            session.switch_to(client.stream);
            let before = session.begin_compaction(&client);
            // Half a plan gains nothing, so a batch that the budget cannot cover is not begun.
            let is_affordable = !budget.is_bounded() || {
                let (_, cost) = session.rehearse(client, sizes, cause)?;
                budget.covers(&cost, &session.books.space.rules.prices)
            };
            session.budget = budget;
            let prepared =
                if is_affordable { prepare(session, &mut client, sizes) } else { Ok(Prepared::NoRoom) };
            session.tidy(client.stream, client.pool);
            let report = session.end_compaction(
                before,
                cause,
                total_of(sizes),
                prepared.as_ref().is_ok_and(Prepared::fits),
            );
            if let Prepared::Earmarked(earmark) = prepared? {
                session.books.earmark = Some(earmark);
            }
            Ok(report)
        })
    }

    pub(crate) fn compact(&self, asker: Asker, budget: Budget) -> Result<Compaction> {
        self.session(|session| {
            let client = session.ready_client(asker)?;
            session.switch_to(client.stream);
            session.poll(Poll::All)?;
            let before = session.begin_compaction(&client);
            session.budget = budget;
            let gathered = session.gather(client);
            session.tidy(client.stream, client.pool);
            let report = session.end_compaction(before, Cause::Explicit, 0, true);
            gathered.map(|()| report)
        })
    }

    pub(crate) fn mark_step(&self) {
        let _ = self.session(|session| {
            session.emit_for(EventKind::Step, None, PoolId::DEFAULT, 0);
            let stream = session.books.streams.current();
            let rewind = session.books.space.end_step(stream);
            rewind.map(|plan| session.carry_out(&plan, 0)).transpose()
        });
    }

    pub(crate) fn available(&self, asker: Asker) -> Result<u64> {
        self.session(|session| {
            let client = session.ready_client(asker)?;
            let space = &session.books.space;
            let free_on_device = if space.capturing { None } else { self.driver.free_memory()? };
            let ceiling = free_on_device.map_or(Bytes::MAX, |free| space.reserved().saturating_add(free));
            Ok(space.available(client.pool, client.stream, ceiling, session.may_copy()))
        })
    }
}

impl Session<'_> {
    fn ready_client(&mut self, asker: Asker) -> Result<Client> {
        let client = self.client(asker)?;
        self.admit(client.pool).map(|()| client)
    }

    fn begin_batch(&mut self, asker: Asker, sizes: &[u64]) -> Result<(Client, Cause)> {
        let rule = self
            .engine
            .closed_gate(sizes)
            .unwrap_or_else(|| self.engine.judge(&self.books, asker, sizes).rule);
        Ok((self.ready_client(asker)?, Cause::Batch(rule)))
    }

    fn rehearse(&mut self, mut client: Client, sizes: &[u64], cause: Cause) -> Result<(Compaction, Cost)> {
        if !self.books.space.fits(client.pool, client.stream, sizes) {
            self.poll(Poll::All)?;
        }
        let before = self.begin_compaction(&client);
        let mut site =
            Rehearsal { space: self.books.space.clone(), may_copy: self.may_copy(), cost: Cost::default() };
        if ![StreamId::NOBODY, client.stream].contains(&self.books.streams.current()) {
            site.space.share();
        }
        let fits = prepare(&mut site, &mut client, sizes)?.fits();
        Ok((before.report(&site.space, &site.cost, cause, total_of(sizes), fits), site.cost))
    }

    fn gather(&mut self, client: Client) -> Result<()> {
        let (arena, space) = (client.pool.large(), &self.books.space);
        let is_affordable = |cost: &Cost| self.budget.covers(cost, &space.rules.prices);
        let Some(gathering) = space.gatherable(arena, client.stream, self.may_copy(), is_affordable) else {
            return Ok(());
        };
        for _ in 0..Gathering::MOST_STAGES {
            self.admit(client.pool)?;
            let outcome = match self.books.space.route_gather(gathering, self.may_copy()) {
                Route::Room(plan) => return self.carry_out(&plan, gathering.size).map(drop),
                Route::Prepare(plan) => self.carry_out(&plan, 0)?,
                Route::HostWait(marks) => self.host_wait(&marks).map(|()| Outcome::Done)?,
                Route::Exhausted => break,
            };
            if outcome != Outcome::Done {
                break;
            }
        }
        Ok(())
    }

    pub(super) fn begin_compaction(&self, client: &Client) -> Before {
        let space = &self.books.space;
        Before { client: *client, largest_free: largest_free(space, client), reserved: space.reserved() }
    }

    /// Reports what this session has done, to listeners, to the log and to the caller.
    pub(super) fn end_compaction(
        &mut self,
        before: Before,
        cause: Cause,
        requested: Bytes,
        fits: bool,
    ) -> Compaction {
        let mut report = before.report(&self.books.space, &self.spent, cause, requested, fits);
        report.work.events_recorded = self.events_recorded;
        let Client { stream, pool, .. } = before.client;
        self.emit_for(EventKind::Compaction(Box::new(report)), Some(stream), pool, 0);
        self.compaction = Some(Box::new(report));
        report
    }
}
