//! What can be done to a block: uses on other streams, pins, transfers, and frees that need care.

use parking_lot::MutexGuard;
use smallvec::SmallVec;
use vmheap_planner::{BlockId, Cost, Freed, Marks, StreamId};

use super::outbox::number;
use super::streams::Witness;
use super::{Books, Engine, Session};
use crate::driver::address_range::Still;
use crate::driver::{Address, Driver, Queue};
use crate::error::{Error, Result};
use crate::event::EventKind;
use crate::stream::Stream;

impl Engine {
    /// A free with a listener, in a capture, or with the context lost.
    #[cold]
    pub(super) fn free_with_care(&self, books: MutexGuard<'_, Books>, block: BlockId, requested: u64) {
        let _ = self.resume(books, |session| {
            session.free(block, requested);
            Ok(())
        });
    }

    #[inline(never)]
    pub(super) fn finish_free(&self, books: MutexGuard<'_, Books>, block: BlockId, freed: Freed) {
        let _ = self.resume(books, |session| {
            session.follow_up_free(block, freed);
            Ok(())
        });
    }

    pub(crate) fn record_stream(&self, block: BlockId, stream: &Stream) -> Result<()> {
        self.session(|session| {
            let user = session.register(stream)?;
            session.note_captured_use(stream, block);
            if !session.is_own(block, user) {
                session.books.space.use_until_freed(block, user);
                session.emit_block(|block| EventKind::Use { block }, block, user);
            }
            Ok(())
        })
    }

    pub(crate) fn finish_on(&self, block: BlockId, stream: &Stream) -> Result<()> {
        self.session(|session| {
            let user = session.register(stream)?;
            session.note_captured_use(stream, block);
            // Listeners hear of a use before the fence that follows it.
            session.emit_block(|block| EventKind::FinishOn { block }, block, user);
            session.finish_on(block, user);
            session.ensure_alive()
        })
    }

    /// Frees a block that `witness` may have used. Unlike a declared use, that does not keep the block
    /// from its own stream.
    pub(crate) fn free_from(&self, block: BlockId, requested: u64, witness: &Stream) {
        let _ = self.bookkeeping(|session| {
            session.note_captured_use(witness, block);
            let owner = session.books.space.born(block).map(|born| born.stream);
            match (owner, session.register(witness)) {
                (Some(owner), Ok(user)) if owner != user && witness.is_eager() => {
                    session.finish_on(block, user)
                }
                (Some(owner), Ok(user)) if owner != user => {
                    let epoch = session.books.space.timeline.now(owner).epoch;
                    let witnesses = &mut session.books.streams.entries[owner.index()].witnesses;
                    witnesses.retain(|it| it.stream != *witness);
                    witnesses.push(Witness { stream: witness.clone(), epoch });
                }
                _ => {}
            }
            session.free(block, requested);
            Ok(())
        });
    }

    /// Holds the block still for work on `stream`, which is ordered after the block's own.
    pub(crate) fn pin(&self, block: BlockId, stream: &Stream) -> Result<Address> {
        self.session(|session| {
            session.books.pools[block.arena.pool().index()].ensure_awake()?;
            let user = session.register(stream)?;
            session.books.space.set_pinned(block, true);
            let ordered = session.order_after_owner(block, user);
            ordered.inspect_err(|_| session.books.space.set_pinned(block, false))?;
            session.note_captured_pin(stream, block);
            session.emit_block(|block| EventKind::Pin { block }, block, user);
            Ok(session.books.address_of(block))
        })
    }

    /// The block may have been freed meanwhile.
    pub(crate) fn unpin(&self, block: BlockId, stream: &Stream) {
        let _ = self.bookkeeping(|session| {
            let user = session.register(stream)?;
            // The stream may have joined a capture since the pin.
            session.note_captured_pin(stream, block);
            session.emit_block(|block| EventKind::Unpin { block }, block, user);
            session.finish_on(block, user);
            session.books.space.set_pinned(block, false);
            session.note_reusable();
            Ok(())
        });
    }

    /// Runs a copy to or from the host with the block held still, on its own stream.
    pub(crate) fn transfer(
        &self,
        block: BlockId,
        copy: impl FnOnce(Still, &dyn Driver, &Queue) -> Result<()>,
    ) -> Result<()> {
        self.session(|session| {
            session.books.pools[block.arena.pool().index()].ensure_awake()?;
            let Some(born) = session.books.space.born(block) else { return Ok(()) };
            let still =
                session.books.ranges[block.arena.index()].still(session.books.space.block(block).extent());
            let stream = session.books.streams.get(born.stream).clone();
            session.books.space.set_pinned(block, true);
            let result = session.unlocked(|| stream.while_alive(|queue| copy(still, &*self.driver, queue)));
            session.books.space.set_pinned(block, false);
            result
        })
    }
}

impl Session<'_> {
    /// Whether the block is live and of `stream`, whose work its free will cover.
    fn is_own(&self, block: BlockId, stream: StreamId) -> bool {
        self.books.space.born(block).is_some_and(|born| born.stream == stream)
    }

    fn finish_on(&mut self, block: BlockId, stream: StreamId) {
        if !self.is_own(block, stream) {
            self.books.space.use_until_now(block, stream);
            self.fence_if_needed(stream);
        }
    }

    fn free(&mut self, block: BlockId, requested: u64) {
        self.note_captured_free(block);
        if let Some(freed) = self.books.space.free(block) {
            self.engine.ledger.free(requested, freed.extent.size());
            self.emit_freed(EventKind::Free { block: number(block), requested }, freed);
            self.follow_up_free(block, freed);
        }
    }

    fn follow_up_free(&mut self, block: BlockId, freed: Freed) {
        if freed.awaiting {
            let uses = self.books.space.ties(block).into_iter().flat_map(|ties| &ties.uses);
            let open: SmallVec<[StreamId; 2]> =
                uses.filter(|it| it.until_freed).map(|it| it.stream).collect();
            open.into_iter().for_each(|stream| self.fence_if_needed(stream));
        } else {
            self.count_reusable(freed);
        }
        self.note_stamp(freed.stream);
        if self.books.pools[block.arena.pool().index()].is_abandoned() {
            self.reap_pools();
        }
    }

    /// Counts the blocks that have stopped awaiting.
    pub(super) fn note_reusable(&mut self) {
        self.books.space.take_reusable().into_iter().for_each(|freed| self.count_reusable(freed));
    }

    fn count_reusable(&mut self, freed: Freed) {
        self.engine.ledger.active.subtract(freed.extent.size());
        self.emit_freed(EventKind::Reusable, freed);
    }

    /// Makes `stream` wait, once, for the work that came before the block was at its address.
    fn order_after_owner(&mut self, block: BlockId, stream: StreamId) -> Result<()> {
        let space = &self.books.space;
        let name = self.books.streams.get(stream).id();
        let is_ordered =
            space.ties(block).is_some_and(|ties| ties.uses.iter().any(|it| it.ordered_as == Some(name)));
        let Some(born) = space.born(block).filter(|born| born.stream != stream && !is_ordered) else {
            return Ok(());
        };
        let (user, owner) = (self.books.streams.get(stream), self.books.streams.get(born.stream));
        let (user_capture, owner_capture) = (self.books.capture_of(user)?, self.books.capture_of(owner)?);
        if user_capture == owner_capture {
            user.follow(owner)?;
            self.count_events(1);
        } else if let Some(fenced) = self.last_fence(born.stream).filter(|it| it.epoch >= born.epoch) {
            // No event can cross the edge of a capture. The fence from before it began must do.
            match user_capture {
                Some(_) => self.host_wait(&Marks::from_iter([fenced]))?,
                None => self.device_wait_for(stream, fenced)?,
            }
        } else if !space.timeline.is_finished(born) {
            return Err(Error::CaptureOpen("share a block this new between a captured stream and another"));
        }
        self.spend(Cost { stream_waits: 1, ..Cost::default() });
        // An order within a graph, or after an old fence, does nothing for the pins after the capture.
        if user_capture.is_none() && owner_capture.is_none() {
            self.books.space.set_ordered(block, stream, name);
        }
        Ok(())
    }
}
