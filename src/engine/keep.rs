//! What a graph keeps.
//!
//! A graph relies on addresses in two ways. Its own pool is frozen, so every address there keeps its
//! memory while blocks come and go. Any other block that it may use is held, so that even once freed
//! its memory goes to nobody.

use vmheap_planner::{BlockId, PoolId};

use super::capture::CaptureRecord;
use super::{Books, Engine, Session};
use crate::error::Result;
use crate::event::EventKind;
use crate::stream::Stream;

impl CaptureRecord {
    /// Whether the frozen pool protects the block. The default pool serves everyone, so it is never frozen.
    fn shelters(&self, block: BlockId) -> bool {
        self.pool != PoolId::DEFAULT && block.arena.pool() == self.pool
    }
}

impl Engine {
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
            session.books.debts.drop_graph(record);
            session.ensure_alive()?;
            session.pay_debts()
        });
    }
}

impl Session<'_> {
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
