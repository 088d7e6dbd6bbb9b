//! Captures: when one begins and ends, which streams are in it, and which pool they allocate from.

use std::collections::{BTreeMap, BTreeSet};

use vmheap_planner::{BlockId, PoolId};

use super::site::{Poll, Site};
use super::{Asker, Books, Engine, Session};
use crate::error::{Error, Result};
use crate::event::EventKind;
use crate::stream::Stream;

#[derive(Debug)]
pub(super) struct GraphRecord {
    pub(super) pool: PoolId,
    pub(super) kept: BTreeSet<BlockId>,
}

#[derive(Debug)]
pub(super) struct CaptureRecord {
    pub(super) graph: u64,
    pub(super) pool: PoolId,
    /// The one that it began on, and those known to have joined.
    pub(super) streams: Vec<Stream>,
    /// The live blocks that it has allocated.
    pub(super) allocated: BTreeSet<BlockId>,
}

#[derive(Debug, Default)]
pub(super) struct Graphs {
    pub(super) live: BTreeMap<u64, GraphRecord>,
    pub(super) open: Vec<CaptureRecord>,
}

impl Graphs {
    pub(super) fn is_empty(&self) -> bool {
        self.live.is_empty()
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
            session.pay_debts()?;
            session.poll(Poll::All).map(drop)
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
}
