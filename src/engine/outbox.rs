//! Events: numbered and totalled under the lock, and delivered in order outside it.
//!
//! One thread delivers at a time. Others, and listeners that call back into the heap, only add to
//! the queue, so nobody ever waits for a listener.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use vmheap_planner::{ArenaId, BlockFlags, BlockId, Freed, Offset, PoolId, Slot, SpanId, State, StreamId};

use super::{Engine, Session};
use crate::error::Result;
use crate::event::{Event, EventKind};

#[derive(Clone)]
struct Listener {
    id: u64,
    /// The first event that is for it.
    since: u64,
    hear: Arc<dyn Fn(&Event) + Send + Sync>,
}

#[derive(Default)]
pub(super) struct Outbox {
    listeners: Vec<Listener>,
    queue: Vec<Event>,
    next_sequence: u64,
    delivering: bool,
}

impl Outbox {
    #[inline]
    pub(super) fn is_heard(&self) -> bool {
        !self.listeners.is_empty()
    }

    pub(super) fn next_sequence(&self) -> u64 {
        self.next_sequence
    }
}

/// What events and snapshots call a block.
pub(super) fn number(block: BlockId) -> u64 {
    u64::from(block.arena.0) << 32 | u64::from(block.span.0)
}

/// Where something happened.
struct Place {
    pool: PoolId,
    address: u64,
    size: i64,
    stream: Option<StreamId>,
    flags: BlockFlags,
}

impl Engine {
    pub(crate) fn subscribe(&self, hear: Arc<dyn Fn(&Event) + Send + Sync>) -> Result<u64> {
        self.session(|session| {
            let (id, since) = (session.books.next_serial(), session.books.outbox.next_sequence);
            session.books.outbox.listeners.push(Listener { id, since, hear: hear.clone() });
            Ok(id)
        })
    }

    pub(crate) fn unsubscribe(&self, id: u64) {
        // The listener is the user's code even as it drops, so it leaves the session first.
        let _listener = self.bookkeeping(|session| {
            let listeners = &mut session.books.outbox.listeners;
            Ok(listeners.iter().position(|it| it.id == id).map(|at| listeners.remove(at)))
        });
    }
}

impl Session<'_> {
    #[inline]
    fn emit(&mut self, describe: impl FnOnce(&Self) -> (EventKind, Place)) {
        if self.books.outbox.is_heard() {
            let (kind, place) = describe(self);
            self.post(kind, place);
        }
    }

    fn post(&mut self, kind: EventKind, place: Place) {
        let (books, ledger) = (&mut *self.books, &self.engine.ledger);
        books.outbox.queue.push(Event {
            sequence: books.outbox.next_sequence,
            device: self.engine.device.ordinal,
            kind,
            address: place.address,
            size: place.size,
            stream: place.stream.map(|stream| books.streams.get(stream).id()),
            pool: books.pools[place.pool.index()].id,
            external: place.flags.contains(BlockFlags::EXTERNAL),
            allocated: ledger.allocated.get(),
            active: ledger.active.get(),
            reserved: ledger.reserved.get(),
        });
        books.outbox.next_sequence += 1;
    }

    /// An event that has no address.
    pub(super) fn emit_for(&mut self, kind: EventKind, stream: Option<StreamId>, pool: PoolId, size: i64) {
        self.emit(|_| (kind, Place { pool, address: 0, size, stream, flags: BlockFlags::empty() }));
    }

    pub(super) fn emit_block(
        &mut self,
        kind: impl FnOnce(u64) -> EventKind,
        block: BlockId,
        stream: StreamId,
    ) {
        self.emit(|session| {
            let span = session.books.space.block(block);
            let flags = match span.state {
                State::Live { flags, .. } | State::Awaiting { flags, .. } => flags,
                State::Gap | State::Free(_) => BlockFlags::empty(),
            };
            let (pool, address) = (block.arena.pool(), session.books.address_of(block));
            (
                kind(number(block)),
                Place { pool, address, size: span.size as i64, stream: Some(stream), flags },
            )
        });
    }

    pub(super) fn emit_move(&mut self, arena: ArenaId, span: SpanId, from: Offset, stream: StreamId) {
        let from = self.books.ranges[arena.index()].base() + from;
        self.emit_block(|block| EventKind::Move { block, from }, BlockId { arena, span }, stream);
    }

    pub(super) fn emit_freed(&mut self, kind: EventKind, freed: Freed) {
        self.emit(|session| {
            let Freed { arena, extent, stream, flags, .. } = freed;
            let address = session.books.ranges[arena.index()].base() + extent.start;
            (
                kind,
                Place {
                    pool: arena.pool(),
                    address,
                    size: -(extent.size() as i64),
                    stream: Some(stream),
                    flags,
                },
            )
        });
    }

    pub(super) fn emit_chunk(&mut self, kind: EventKind, arena: ArenaId, slot: Option<Slot>) {
        self.emit(|session| {
            let chunk = session.books.space.arena(arena).chunk_size();
            let address = slot.map_or(0, |slot| session.books.ranges[arena.index()].address_of(slot, chunk));
            let size =
                chunk as i64 * if matches!(kind, EventKind::Release | EventKind::Unmap) { -1 } else { 1 };
            (kind, Place { pool: arena.pool(), address, size, stream: None, flags: BlockFlags::empty() })
        });
    }

    /// Delivers the queue, unless another call is doing so.
    pub(super) fn deliver(&mut self) {
        while !self.books.outbox.queue.is_empty() && !self.books.outbox.delivering {
            let outbox = &mut self.books.outbox;
            let (events, listeners) = (std::mem::take(&mut outbox.queue), outbox.listeners.clone());
            outbox.delivering = true;
            self.unlocked(move || {
                for event in &events {
                    for listener in listeners.iter().filter(|listener| listener.since <= event.sequence) {
                        // The panic hook has reported it, and the heap had no part in it.
                        let _ = catch_unwind(AssertUnwindSafe(|| (listener.hear)(event)));
                    }
                }
                let _ = catch_unwind(AssertUnwindSafe(|| drop(listeners)));
            });
            self.books.outbox.delivering = false;
        }
    }
}
