//! Blocks that the heap keeps, for callers who have only an address.

use std::fmt;
use std::sync::Arc;

use crate::block::Pinned;
use crate::engine::{Engine, blocks, raw};
use crate::error::{Error, Result};
use crate::stream::Stream;

/// The calls on the raw block at some address, from [`Heap::raw`](crate::Heap::raw).
///
/// A raw block has no [`Block`](crate::Block) that owns it: it lives until its address is freed, or its heap is gone.
/// That suits C and PyTorch, which hand back nothing but a pointer. If no raw block starts at the address, each call
/// gives [`Error::UnknownAddress`].
///
/// ```
/// # let heap = vmheap::Heap::sim(Default::default())?;
/// let address = heap.on(heap.default_stream()).alloc_raw(1000)?;
/// assert_eq!(heap.raw(address).describe()?.size, 1024);
/// heap.raw(address).free()?;
/// assert!(heap.raw(address).free().is_err());
/// # Ok::<(), vmheap::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct Raw<'a> {
    pub(crate) engine: &'a Arc<Engine>,
    pub(crate) address: u64,
}

/// What a raw block is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RawBlock {
    /// Its first byte.
    pub address: u64,
    /// Its rounded size.
    pub size: u64,
    /// The size that was asked for.
    pub requested: u64,
    /// The [id](Stream::id) of its stream.
    pub stream: u64,
    /// The [id](crate::Pool::id) of its pool.
    pub pool: u64,
}

impl Raw<'_> {
    /// Frees the block, as dropping a [`Block`](crate::Block) does.
    #[inline(always)]
    pub fn free(self) -> Result<()> {
        let was_live = self.engine.edit(|state| raw::free(state, self.address))?;
        if was_live { Ok(()) } else { Err(Error::UnknownAddress(self.address)) }
    }

    /// See [`Block::free_from`](crate::Block::free_from).
    pub fn free_from(self, current: &Stream) -> Result<()> {
        self.engine.edit(|state| {
            blocks::note_undeclared_use(state, raw::find(state, self.address)?, current);
            raw::free(state, self.address);
            Ok(())
        })?
    }

    /// See [`Block::record_stream`](crate::Block::record_stream).
    pub fn record_stream(self, stream: &Stream) -> Result<()> {
        self.engine.run(|state| blocks::record_stream(state, raw::find(state, self.address)?, stream))
    }

    /// See [`Block::finish_on`](crate::Block::finish_on).
    pub fn finish_on(self, stream: &Stream) -> Result<()> {
        self.engine.run(|state| blocks::finish_on(state, raw::find(state, self.address)?, stream))
    }

    /// See [`Block::pin`](crate::Block::pin).
    pub fn pin(self, stream: &Stream) -> Result<Pinned> {
        Pinned::acquire(self.engine, stream, |state| {
            let block = raw::find(state, self.address)?;
            Ok((block, raw::describe(state, block).requested))
        })
    }

    /// What the block is.
    pub fn describe(self) -> Result<RawBlock> {
        self.engine.inspect(|state| Ok(raw::describe(state, raw::find(state, self.address)?)))?
    }
}

impl fmt::Debug for Raw<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Raw({:#x})", self.address)
    }
}
