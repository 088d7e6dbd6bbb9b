//! Captures and graphs: which pool a capturing stream allocates from, and what a graph keeps.
//!
//! A graph relies on addresses in two ways. Its own pool is frozen, so every address there keeps its
//! memory while blocks come and go. Any other block that it may use is held, so that even once freed
//! its memory goes to nobody.

use std::collections::{BTreeMap, BTreeSet};

use vmheap_planner::{BlockId, PoolId};

use super::room::{Poll, Site};
use super::{Asker, Books, Engine, Session};
use crate::error::{Error, Result};
use crate::event::EventKind;
use crate::stream::Stream;

#[derive(Debug)]
struct GraphRecord {
    pool: PoolId,
    kept: BTreeSet<BlockId>,
}

#[derive(Debug)]
struct CaptureRecord {
    graph: u64,
    pool: PoolId,
    /// The one that it began on, and those known to have joined.
    streams: Vec<Stream>,
    /// The live blocks that it has allocated.
    allocated: BTreeSet<BlockId>,
}

impl CaptureRecord {
    /// Whether the frozen pool protects the block. The default pool serves everyone, so it is never frozen.
    fn shelters(&self, block: BlockId) -> bool {
        self.pool != PoolId::DEFAULT && block.arena.pool() == self.pool
    }
}

#[derive(Debug, Default)]
pub(super) struct Graphs {
    live: BTreeMap<u64, GraphRecord>,
    open: Vec<CaptureRecord>,
    /// Dropped, but a replay may still be running.
    dropped: Vec<GraphRecord>,
    /// Sessions that have taken some of those, and are waiting for the device.
    settling: u32,
    /// The fences that eager streams have missed, and how many of those a wait for the device has covered.
    missed_fences: u64,
    covered_fences: u64,
}

impl Graphs {
    pub(super) fn is_empty(&self) -> bool {
        self.live.is_empty()
    }

    /// Whether a dropped graph has yet to unfreeze `pool`, whose record must stay until then.
    pub(super) fn awaits_release(&self, pool: PoolId) -> bool {
        self.settling > 0 || self.dropped.iter().any(|record| record.pool == pool)
    }

    pub(super) fn owe_device_wait(&mut self) {
        self.missed_fences += 1;
    }
}

impl Books {
    /// The place in `Graphs::open` of the capture that `stream` is in. A stream joins one by waiting
    /// for an event, which only the driver sees.
    pub(super) fn capture_of(&self, stream: &Stream) -> Result<Option<usize>> {
        let open = &self.graphs.open;
        let known = open.iter().position(|capture| capture.streams.contains(stream));
        if open.is_empty() || known.is_some() {
            return Ok(known);
        }
        let Some(id) = stream.capture_id()? else { return Ok(None) };
        for (index, capture) in open.iter().enumerate() {
            if capture.streams[0].capture_id()? == Some(id) {
                return Ok(Some(index));
            }
        }
        Ok(None)
    }

    pub(super) fn pool_for(&self, asker: Asker) -> Result<PoolId> {
        match asker.pool {
            Some(pool) => Ok(pool),
            None => Ok(self
                .capture_of(asker.stream)?
                .map_or(PoolId::DEFAULT, |index| self.graphs.open[index].pool)),
        }
    }
}

impl Engine {
    /// Returns the graph's number.
    pub(crate) fn begin_capture(&self, pool: PoolId, stream: &Stream) -> Result<u64> {
        self.session(|session| {
            while session.books.device_waits > 0 {
                self.calm.wait(&mut session.books);
            }
            let client = session.client(Asker { stream, pool: Some(pool), flags: Default::default() })?;
            if session.books.graphs.open.iter().any(|capture| capture.streams.contains(stream)) {
                return Err(Error::InvalidArgument("the stream is already in a capture".into()));
            }
            if !session.books.space.capturing {
                session.fence_all()?;
            }
            let graph = session.books.next_serial();
            let books = &mut *session.books;
            books.graphs.live.insert(graph, GraphRecord { pool, kept: BTreeSet::new() });
            books.graphs.open.push(CaptureRecord {
                graph,
                pool,
                streams: vec![stream.clone()],
                allocated: BTreeSet::new(),
            });
            books.space.capturing = true;
            if pool != PoolId::DEFAULT {
                books.space.set_frozen(pool, true);
            }
            session.shut_gate(true);
            session.emit_for(EventKind::BeginCapture { graph }, Some(client.stream), pool, 0);
            Ok(graph)
        })
    }

    pub(crate) fn join_capture(&self, graph: u64, stream: &Stream) -> Result<()> {
        self.session(|session| {
            match session.books.graphs.open.iter().position(|capture| capture.graph == graph) {
                Some(index) => session.join(index, stream),
                None => Ok(()),
            }
        })
    }

    pub(crate) fn end_capture(&self, graph: u64) {
        let _ = self.bookkeeping(|session| {
            let books = &mut *session.books;
            let Some(index) = books.graphs.open.iter().position(|capture| capture.graph == graph) else {
                return Ok(());
            };
            let pool = books.graphs.open.remove(index).pool;
            books.space.capturing = !books.graphs.open.is_empty();
            session.shut_gate(false);
            session.emit_for(EventKind::EndCapture { graph }, None, pool, 0);
            session.ensure_alive()?;
            session.settle_debts()?;
            session.poll(Poll::All).map(drop)
        });
    }

    pub(crate) fn keep(&self, graph: u64, block: BlockId) -> Result<()> {
        self.session(|session| {
            session.keep(graph, block);
            Ok(())
        })
    }

    pub(crate) fn drop_graph(&self, graph: u64) {
        let _ = self.bookkeeping(|session| {
            let Some(record) = session.books.graphs.live.remove(&graph) else { return Ok(()) };
            session.emit_for(EventKind::DropGraph { graph }, None, record.pool, 0);
            session.books.graphs.dropped.push(record);
            session.ensure_alive()?;
            session.settle_debts()
        });
    }
}

impl Session<'_> {
    /// The last chance to learn anything before a capture, and to mark where each stream stood.
    fn fence_all(&mut self) -> Result<()> {
        self.poll(Poll::All)?;
        for stream in self.books.space.timeline.streams() {
            if self.books.space.timeline.has_users(stream) {
                match self.fence(stream) {
                    // A stream whose capture began before it was announced refuses, and is none the worse.
                    Err(Error::Driver(error)) if error.is_due_to_capture() => {}
                    fenced => drop(fenced?),
                }
            }
        }
        self.ensure_alive()
    }

    /// Makes the wait for the whole device that dropped graphs and unfenced eager streams call for,
    /// unless a capture is open.
    pub(super) fn settle_debts(&mut self) -> Result<()> {
        let is_in_debt =
            |graphs: &Graphs| !graphs.dropped.is_empty() || graphs.missed_fences > graphs.covered_fences;
        while !self.books.space.capturing && is_in_debt(&self.books.graphs) {
            self.settle_debts_so_far()?;
        }
        Ok(())
    }

    fn settle_debts_so_far(&mut self) -> Result<()> {
        let graphs = &mut self.books.graphs;
        let (dropped, missed) = (std::mem::take(&mut graphs.dropped), graphs.missed_fences);
        graphs.settling += 1;
        let waited = self.wait_for_device();
        self.books.graphs.settling -= 1;
        if let Err(error) = waited {
            self.books.graphs.dropped.extend(dropped);
            return Err(error);
        }
        self.books.graphs.covered_fences = self.books.graphs.covered_fences.max(missed);
        for GraphRecord { pool, kept } in dropped {
            kept.into_iter().for_each(|block| self.books.space.set_held(block, false));
            if pool != PoolId::DEFAULT {
                self.books.space.set_frozen(pool, false);
            }
        }
        self.note_reusable();
        Ok(())
    }

    fn join(&mut self, index: usize, stream: &Stream) -> Result<()> {
        let id = self.register(stream)?;
        let capture = &mut self.books.graphs.open[index];
        if !capture.streams.contains(stream) {
            capture.streams.push(stream.clone());
            let (graph, pool) = (capture.graph, capture.pool);
            self.emit_for(EventKind::JoinCapture { graph }, Some(id), pool, 0);
        }
        Ok(())
    }

    /// Like `capture_of`, and remembers the answer, since the driver forgets it when the capture ends.
    pub(super) fn learn_capture(&mut self, stream: &Stream) -> Result<Option<usize>> {
        let index = self.books.capture_of(stream)?;
        index.map_or(Ok(()), |index| self.join(index, stream)).map(|()| index)
    }

    fn keep(&mut self, graph: u64, block: BlockId) {
        if self.books.graphs.live.get_mut(&graph).is_some_and(|record| record.kept.insert(block)) {
            self.books.space.set_held(block, true);
            if let Some(born) = self.books.space.born(block) {
                self.emit_block(|block| EventKind::Keep { block, graph }, block, born.stream);
            }
        }
    }

    /// Has the graph that `stream` is captured into keep the block, unless `is_safe` says it need not.
    /// If the driver cannot say which graph that is, they all keep it.
    fn keep_unless(&mut self, stream: &Stream, block: BlockId, is_safe: impl Fn(&CaptureRecord) -> bool) {
        let found = self.learn_capture(stream);
        let suspects = match self.tolerate(found) {
            Some(index) => index.map_or(0..0, |index| index..index + 1),
            None => 0..self.books.graphs.open.len(),
        };
        for index in suspects {
            let capture = &self.books.graphs.open[index];
            if !is_safe(capture) {
                self.keep(capture.graph, block);
            }
        }
    }

    /// The stream is known by now, so the driver is not asked and this cannot fail.
    pub(super) fn note_captured_allocation(&mut self, stream: &Stream, block: BlockId) {
        let Some(capture) = self.books.graphs.open.iter_mut().find(|it| it.streams.contains(stream)) else {
            return;
        };
        capture.allocated.insert(block);
        if !capture.shelters(block) {
            let graph = capture.graph;
            self.keep(graph, block);
        }
    }

    pub(super) fn note_captured_use(&mut self, stream: &Stream, block: BlockId) {
        self.keep_unless(stream, block, |capture| capture.shelters(block));
    }

    /// A pinned block from before the capture is a persistent buffer, whichever pool it is in.
    pub(super) fn note_captured_pin(&mut self, stream: &Stream, block: BlockId) {
        self.keep_unless(stream, block, |capture| {
            capture.shelters(block) && capture.allocated.contains(&block)
        });
    }

    /// A block's own stream declares no uses, so if that is being captured the graph may use the block.
    /// So may a stream that was recorded on it before the capture.
    pub(super) fn note_captured_free(&mut self, block: BlockId) {
        let Books { space, streams, .. } = &*self.books;
        let Some(born) = space.born(block).filter(|_| space.capturing) else { return };
        let recorded = space.ties(block).into_iter().flat_map(|ties| &ties.uses).filter(|it| it.until_freed);
        let users: Vec<Stream> =
            recorded.map(|it| it.stream).chain([born.stream]).map(|it| streams.get(it).clone()).collect();
        users.iter().for_each(|stream| self.note_captured_use(stream, block));
        self.books.graphs.open.iter_mut().for_each(|capture| _ = capture.allocated.remove(&block));
    }
}
