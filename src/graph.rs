//! Captures, and the graphs that they leave.

use std::sync::Arc;

use crate::block::Block;
use crate::engine::{Engine, graphs, raw};
use crate::error::{Error, Result};
use crate::pool::Pool;
use crate::raw::Raw;
use crate::stream::Stream;

/// An announced capture. From [`Pool::begin_capture`]. Dropping it gives the capture up.
///
/// While any is open on a heap, on any thread, the heap does nothing that would invalidate it: it
/// only grows, uses on other streams are settled afterwards, and `needs_compact` says no.
#[derive(Debug)]
#[must_use = "the capture is announced only while this lives"]
pub struct Capture {
    announcement: Announcement,
    graph: Graph,
}

#[derive(Debug)]
struct Announcement {
    pool: Pool,
    graph: u64,
}

/// The heap's side of a captured graph: keep it for as long as the graph can be launched.
///
/// What the capture allocated stays backed, and private to its pool, until the pool's last graph is
/// gone. The heap never sees a launch, so dropping this waits for the device, or has the end of the
/// open captures do so.
#[derive(Debug)]
#[must_use = "the graph's memory is kept only while this lives"]
pub struct Graph {
    pool: Pool,
    id: u64,
}

impl Pool {
    /// Announces a capture. Call it before the driver's capture begins, and [`Capture::end`] after that
    /// has ended. In between, `stream` and the streams that join its capture allocate from this pool.
    ///
    /// Memory freed in a capture is used again by that capture, by later ones into the same pool, and by
    /// [`Pool::on`]. So graphs that share a pool must not run at the same time. The default pool serves
    /// everyone, so there the graph keeps every block instead, and nothing is used again.
    ///
    /// ```
    /// # let heap = vmheap::Heap::sim(Default::default())?;
    /// let (pool, stream) = (heap.new_pool()?, heap.new_stream()?);
    /// let input = heap.alloc(1 << 20)?;
    ///
    /// let capture = pool.begin_capture(&stream)?;
    /// capture.keep(&input)?;
    /// let output = heap.on(&stream).alloc(8 << 20)?; // between cuStreamBeginCapture and cuStreamEndCapture
    /// let graph = capture.end();
    /// # Ok::<(), vmheap::Error>(())
    /// ```
    pub fn begin_capture(&self, stream: &Stream) -> Result<Capture> {
        let id = graphs::begin_capture(self.engine(), self.0.place, stream)?;
        Ok(Capture {
            announcement: Announcement { pool: self.clone(), graph: id },
            graph: Graph { pool: self.clone(), id },
        })
    }

    fn engine(&self) -> &Arc<Engine> {
        &self.0.heap.engine
    }
}

impl Capture {
    /// Says that `stream` is part of the capture. Only modelled streams need it: on a GPU the heap asks
    /// the driver.
    pub fn join(&self, stream: &Stream) -> Result<()> {
        self.graph.pool.engine().run(|state| Ok(graphs::join(state, self.graph.id, stream)?))
    }

    /// See [`Graph::keep`].
    pub fn keep(&self, block: &Block) -> Result<()> {
        self.graph.keep(block)
    }

    /// Says that the driver's capture has ended.
    pub fn end(self) -> Graph {
        drop(self.announcement);
        self.graph
    }
}

impl Drop for Announcement {
    fn drop(&mut self) {
        graphs::end_capture(self.pool.engine(), self.graph);
    }
}

impl Graph {
    /// The number that [events](crate::EventKind) know it by.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Holds the memory of a block from outside the capture for the graph's life, even if the block is
    /// dropped. Pinning, recording or dropping a block on a stream that is being captured does the same.
    pub fn keep(&self, block: &Block) -> Result<()> {
        if !block.heap.is_to(self.pool.engine()) {
            return Err(Error::Foreign("block"));
        }
        let Some(id) = block.id() else { return Ok(()) };
        self.pool.engine().run(|state| {
            graphs::keep(state, self.id, id);
            Ok(())
        })
    }

    /// [`keep`](Self::keep), for a raw block.
    pub fn keep_raw(&self, block: Raw) -> Result<()> {
        if !Arc::ptr_eq(self.pool.engine(), block.engine) {
            return Err(Error::Foreign("block"));
        }
        block.engine.run(|state| {
            graphs::keep(state, self.id, raw::find(state, block.address)?);
            Ok(())
        })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        graphs::drop_graph(self.pool.engine(), self.id);
    }
}
