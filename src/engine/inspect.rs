//! Looking at the books without changing them.

use vmheap_planner::{ArenaId, BlockFlags, BlockId, BrokenInvariant, State};

use super::outbox::number;
use super::{Books, Engine};
use crate::config::Config;
use crate::error::{Error, Result};
use crate::snapshot::{ArenaSnapshot, Snapshot, Span, SpanState};
use crate::stats::{Metric, Work};

impl Engine {
    pub(crate) fn capacity(&self) -> u64 {
        self.lock().map_or(0, |books| books.space.rules.capacity)
    }

    /// The configuration, with what was left to the heap filled in.
    pub(crate) fn resolved_config(&self) -> Config {
        Config {
            max_reserved_threshold: Some(self.gates.reserved.get()),
            cur_allocated_threshold: Some(self.gates.allocated.get()),
            chunk_size: self
                .lock()
                .map_or(self.config.chunk_size, |books| Some(books.space.rules.large_chunk)),
            ..self.config.clone()
        }
    }

    pub(crate) fn work(&self) -> Work {
        let grown = || self.ledger.most_reserved.get();
        let of =
            |books: &Books| Work::new(&books.cost, grown(), books.events_recorded, &books.space.rules.prices);
        self.lock().map(|books| of(&books)).unwrap_or_default()
    }

    pub(crate) fn reset_peaks(&self, metrics: &[Metric]) {
        if let Ok(_writer) = self.lock() {
            metrics.iter().for_each(|&metric| self.ledger.gauge(metric).reset_peak());
        }
    }

    pub(crate) fn snapshot(&self) -> Result<Snapshot> {
        let books = self.lock()?;
        let open = books.space.arenas().filter(|(_, arena)| arena.slot_count() > 0);
        Ok(Snapshot {
            device: self.device.ordinal,
            next_event: books.outbox.next_sequence(),
            stats: self.ledger.read(),
            arenas: open.map(|(id, _)| books.snapshot_of(id)).collect(),
        })
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let books = self.lock()?;
        if let Some(cause) = books.lost.clone() {
            return Err(Error::ContextLost(cause));
        }
        let recounted = books.space.validate().and_then(|()| self.validate_ledger(&books));
        recounted.map_err(|BrokenInvariant(invariant)| Error::Corrupt(invariant))
    }

    fn validate_ledger(&self, books: &Books) -> Result<(), BrokenInvariant> {
        let ensure = BrokenInvariant::unless;
        let (mut live, mut awaiting, mut on_device) = (0, 0, 0);
        for (id, arena) in books.space.arenas() {
            let range = &books.ranges[id.index()];
            let existing =
                arena.chunk_ids().filter(|&chunk| range.exists(chunk)).count() as u64 * arena.chunk_size();
            let is_whole =
                existing == arena.held_bytes() && !arena.chunk_ids().any(|chunk| range.is_dormant(chunk));
            ensure(
                is_whole || !books.pools[id.pool().index()].is_awake(),
                "a pool that is awake has all its chunks",
            )?;
            (live, awaiting, on_device) =
                (live + arena.live_bytes(), awaiting + arena.awaiting_bytes(), on_device + existing);
        }
        let stats = self.ledger.read();
        ensure(stats.reserved.current == on_device, "reserved bytes are those on the device")?;
        // A batch holds its first blocks, not yet counted, while it waits for room for the rest.
        let uncounted = live.checked_sub(stats.allocated.current);
        ensure(
            uncounted == Some(0) || uncounted.is_some() && books.absent > 0,
            "allocated bytes are those in blocks",
        )?;
        ensure(
            stats.active.current == stats.allocated.current + awaiting,
            "active bytes are allocated or awaiting",
        )?;
        ensure(stats.requested.current <= stats.allocated.current, "rounding only adds")
    }
}

impl Books {
    fn snapshot_of(&self, id: ArenaId) -> ArenaSnapshot {
        let (arena, base) = (self.space.arena(id), self.ranges[id.index()].base());
        let spans = arena.spans().map(|(span_id, span)| {
            let (state, mark) = match span.state {
                State::Gap => (SpanState::Unmapped, None),
                State::Free(mark) => (SpanState::Free, Some(mark)),
                State::Awaiting { freed, .. } => (SpanState::Awaiting, Some(freed)),
                State::Live { born, flags, padding, .. } => {
                    let (block, requested) =
                        (number(BlockId { arena: id, span: span_id }), span.size - u64::from(padding));
                    (
                        SpanState::Live { block, requested, movable: flags.contains(BlockFlags::MOVABLE) },
                        Some(born),
                    )
                }
            };
            let stream = mark.map(|mark| self.streams.get(mark.stream).id());
            Span { address: base + span.offset, size: span.size, state, stream }
        });
        ArenaSnapshot {
            pool: self.pools[id.pool().index()].id,
            small: id.is_small(),
            asleep: arena.is_asleep(),
            address: base,
            chunk_size: arena.chunk_size(),
            stale_mappings: arena.stale_count().into(),
            spans: spans.collect(),
        }
    }
}
