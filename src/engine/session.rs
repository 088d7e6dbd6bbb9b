//! One call's hold on the books.
//!
//! A session never waits for the device or calls the user's code with the lock held: it lets go
//! around waits, and speaks when it ends.

use parking_lot::MutexGuard;
use vmheap_planner::Cost;

use super::{Books, Engine};
use crate::compaction::{Budget, Compaction};
use crate::error::{Error, Result};

pub(super) struct Session<'a> {
    pub(super) engine: &'a Engine,
    pub(super) books: MutexGuard<'a, Books>,
    /// The work of this call alone, since others may run while it waits.
    pub(super) spent: Cost,
    pub(super) events_recorded: u64,
    pub(super) budget: Budget,
    /// The asker's stream will last, so blocks can be moved on it and then belong to it.
    pub(super) may_adopt_blocks: bool,
    /// Logged when the lock is gone, since a `tracing` subscriber is the user's code.
    pub(super) compaction: Option<Box<Compaction>>,
}

impl Engine {
    /// Runs a call that needs a working device.
    pub(super) fn session<T>(&self, call: impl FnOnce(&mut Session) -> Result<T>) -> Result<T> {
        self.bookkeeping(|session| {
            session.ensure_alive()?;
            call(session)
        })
    }

    /// Runs a call that must go through even if the context is lost.
    pub(super) fn bookkeeping<T>(&self, call: impl FnOnce(&mut Session) -> Result<T>) -> Result<T> {
        let mut books = self.lock()?;
        books.refusal = None;
        self.resume(books, call)
    }

    /// Goes on under a lock that the hot path took.
    pub(super) fn resume<T>(
        &self,
        books: MutexGuard<'_, Books>,
        call: impl FnOnce(&mut Session) -> Result<T>,
    ) -> Result<T> {
        let mut session = Session {
            engine: self,
            books,
            spent: Cost::default(),
            events_recorded: 0,
            budget: Budget::default(),
            may_adopt_blocks: true,
            compaction: None,
        };
        let result = call(&mut session);
        if let Err(error) = &result {
            session.note_if_lost(error);
        }
        session.end();
        result
    }
}

impl Session<'_> {
    pub(super) fn ensure_alive(&self) -> Result<()> {
        self.books.lost.clone().map_or(Ok(()), |cause| Err(Error::ContextLost(cause)))
    }

    fn note_if_lost(&mut self, error: &Error) {
        if let Error::ContextLost(cause) = error {
            self.books.lost.get_or_insert_with(|| cause.clone());
        }
    }

    /// For work that can be left for later: only a lost context is worth remembering.
    pub(super) fn tolerate<T>(&mut self, result: Result<T>) -> Option<T> {
        result.inspect_err(|error| self.note_if_lost(error)).ok()
    }

    /// Lets go of the lock around `wait`. The books may have changed in any way afterwards.
    pub(super) fn unlocked<T>(&mut self, wait: impl FnOnce() -> T) -> T {
        self.choose_path();
        self.books.absent += 1;
        let result = MutexGuard::unlocked(&mut self.books, wait);
        self.books.absent -= 1;
        self.books.refusal = None;
        result
    }

    pub(super) fn spend(&mut self, cost: Cost) {
        self.spent += cost;
        self.books.cost += cost;
    }

    pub(super) fn shut_gate(&mut self, shut: bool) {
        let reasons = &self.engine.gates.shut;
        reasons.set(if shut { reasons.get() + 1 } else { reasons.get() - 1 });
    }

    pub(super) fn may_copy(&self) -> bool {
        self.engine.gates.shut.get() == 0 && self.may_adopt_blocks
    }

    pub(super) fn set_capacity(&mut self, capacity: u64) {
        let (reserved, allocated) = self.engine.config.thresholds(capacity);
        self.books.space.rules.capacity = capacity;
        self.engine.gates.reserved.set(reserved);
        self.engine.gates.allocated.set(allocated);
    }

    /// Tells the hot path whether it may run.
    fn choose_path(&mut self) {
        let books = &mut *self.books;
        books.plain = books.lost.is_none() && !books.space.capturing && !books.outbox.is_heard();
        books.hot_stream = if books.plain { books.streams.current_id() } else { 0 };
    }

    fn end(mut self) {
        self.choose_path();
        self.deliver();
        drop(self.books);
        if let Some(compaction) = self.compaction {
            tracing::info!(cause = ?compaction.cause, fits = compaction.fits, "compaction {compaction}");
        }
    }
}
