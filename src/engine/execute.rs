//! Carries plans out: each step goes to the driver, and then into the books.

use vmheap_planner::{ArenaId, Bytes, Cost, Marks, Move, Plan, PoolId, Space, State, Step, StreamId};

use super::site::{Outcome, Poll, Site};
use super::{Books, Session};
use crate::driver::insist;
use crate::error::{DriverError, Error, Result};
use crate::event::EventKind;

impl Site for Session<'_> {
    fn space(&mut self) -> &mut Space {
        &mut self.books.space
    }

    fn may_copy(&self) -> bool {
        Session::may_copy(self)
    }

    fn admit(&mut self, pool: PoolId) -> Result<()> {
        self.pay_debts()?;
        self.ensure_alive()?;
        self.books.pools[pool.index()].ensure_awake()?;
        self.open_pool(pool)
    }

    fn note_stamp(&mut self, stream: StreamId) {
        Session::note_stamp(self, stream);
    }

    fn poll(&mut self, how: Poll) -> Result<bool> {
        self.poll_streams(how)
    }

    fn carry_out(&mut self, plan: &Plan, room: Bytes) -> Result<Outcome> {
        let space = &self.books.space;
        if cfg!(debug_assertions)
            && let Err(rejection) = vmheap_planner::check::check(space, plan, room)
        {
            panic!("{rejection}: {plan:?}");
        }
        if self.budget.is_bounded() {
            let mut cost = self.spent;
            cost += plan.cost(space.arena(plan.arena).chunk_size());
            if !self.budget.covers(&cost, &space.rules.prices) {
                return Ok(Outcome::OverBudget);
            }
        }
        self.books.space.charge(plan);
        let outcome = self.perform_all(plan);
        // An eager stream that has inherited another's work cannot be fenced by whoever waits for it next.
        if plan.steps.iter().any(|step| matches!(step, Step::Wait(_) | Step::Claim(_))) {
            self.note_stamp(plan.stream);
        }
        outcome
    }

    fn host_wait(&mut self, marks: &Marks) -> Result<()> {
        Session::host_wait(self, marks)
    }
}

impl Session<'_> {
    fn perform_all(&mut self, plan: &Plan) -> Result<Outcome> {
        for step in &plan.steps {
            match self.perform(plan.arena, plan.stream, step) {
                Err(Error::Driver(error)) if *step == Step::Create && error.is_out_of_memory() => {
                    return Ok(Outcome::Refused);
                }
                result => result?,
            }
        }
        Ok(Outcome::Done)
    }

    fn perform(&mut self, id: ArenaId, stream: StreamId, step: &Step) -> Result<()> {
        let (driver, ledger) = (&*self.engine.driver, &self.engine.ledger);
        let Books { space, ranges, .. } = &mut *self.books;
        let (arena, range) = (space.arena(id), &mut ranges[id.index()]);
        let chunk = arena.chunk_size();
        let mut shifted = Vec::new();
        match *step {
            Step::Create => {
                range.create(driver, arena.next_chunk(), chunk)?;
                ledger.reserve(chunk);
                self.emit_chunk(EventKind::Reserve, id, None);
            }
            Step::Release => {
                range.release(driver, arena.source_chunk(None), chunk)?;
                ledger.reserved.subtract(chunk);
                self.emit_chunk(EventKind::Release, id, None);
            }
            Step::Map { slot, twin } => {
                range.map(driver, slot, arena.source_chunk(twin), chunk)?;
                self.emit_chunk(EventKind::Map, id, Some(slot));
            }
            Step::Unmap(slot) => {
                range.unmap(driver, slot, chunk)?;
                self.emit_chunk(EventKind::Unmap, id, Some(slot));
            }
            Step::Wait(mark) => self.device_wait_for(stream, mark)?,
            Step::Move(motion) => {
                self.copy(id, stream, motion)?;
                shifted.push((motion.block, motion.from.start));
            }
            Step::Shift { from, .. } if self.books.outbox.is_heard() => {
                let from = from.extent(chunk);
                let spans =
                    self.books.space.arena(id).spans().filter(|(_, span)| span.extent().overlaps(from));
                let blocks = spans.filter(|(_, span)| matches!(span.state, State::Live { .. }));
                shifted.extend(blocks.map(|(block, span)| (block, span.offset)));
            }
            Step::Claim(_) | Step::Vacate(_) | Step::Settle(_) | Step::Shift { .. } => {}
        }
        let mut cost = Cost { moved_blocks: self.books.space.apply(id, stream, step), ..Cost::default() };
        step.charge(chunk, &mut cost);
        self.spend(cost);
        self.note_reusable();
        shifted.into_iter().for_each(|(span, from)| self.emit_move(id, span, from, stream));
        Ok(())
    }

    fn copy(&mut self, id: ArenaId, stream: StreamId, motion: Move) -> Result<()> {
        let (range, stream) = (&self.books.ranges[id.index()], self.books.streams.get(stream));
        let mut copied = 0;
        let result = stream.while_alive(|queue| {
            motion.copies().try_for_each(|(from, to)| {
                let copy = || range.copy(&*self.engine.driver, from, to, queue);
                if copied == 0 { copy() } else { insist(copy) }?;
                copied += 1;
                Ok::<_, DriverError>(())
            })
        });
        match result {
            // A block that slides over itself is now whole at neither address.
            Err(Error::Driver(error)) if copied > 0 => Err(error.into_lost().into()),
            result => result,
        }
    }
}
