//! Blocks, movable and not, and the guard that holds one still.

use std::fmt;
use std::sync::{Arc, OnceLock};

use vmheap_planner::BlockId;

use crate::device::Device;
use crate::driver::Address;
use crate::engine::{Engine, Grant, HeapRef, State, blocks, raw, transfer};
use crate::error::{Error, Result};
use crate::stream::Stream;

/// Memory that keeps its address and contents until it is dropped, unless its pool sleeps.
///
/// Work on the stream that allocated it needs no declaring. Work on any other must be declared, by
/// [`record_stream`](Self::record_stream), [`finish_on`](Self::finish_on) or [`pin`](Self::pin), or
/// the memory may be reused under it.
pub struct Block {
    pub(crate) heap: HeapRef,
    grant: Grant,
    size: u64,
}

impl Block {
    #[inline]
    pub(crate) fn new(heap: HeapRef, grant: Grant, size: u64) -> Self {
        Self { heap, grant, size }
    }

    /// `None` if it is empty.
    #[inline]
    pub(crate) fn id(&self) -> Option<BlockId> {
        self.grant.block()
    }

    /// Its first byte's address: a multiple of 512, and 0 if it is empty.
    #[inline]
    pub fn address(&self) -> u64 {
        self.grant.address
    }

    /// Its address as a pointer. The host may follow it only if the heap is a host heap.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.grant.address as usize)
    }

    /// The size that was asked for.
    #[inline]
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Whether that was 0.
    pub fn is_empty(&self) -> bool {
        self.size == 0
    }

    /// Declares that `stream` uses the block until it is dropped, as in PyTorch.
    pub fn record_stream(&self, stream: &Stream) -> Result<()> {
        let Some(id) = self.id() else { return Ok(()) };
        self.heap.engine()?.run(|state| blocks::record_stream(state, id, stream))
    }

    /// Declares that the work queued on `stream` so far uses the block, as in Paddle.
    pub fn finish_on(&self, stream: &Stream) -> Result<()> {
        let Some(id) = self.id() else { return Ok(()) };
        self.heap.engine()?.run(|state| blocks::finish_on(state, id, stream))
    }

    /// Lends the block to `stream`, ordering both ends of the loan. The first pin on a stream other
    /// than the block's own makes it wait for that one; dropping the guard is
    /// [`finish_on`](Self::finish_on). If `stream` is being captured, the graph keeps the block.
    pub fn pin(&self, stream: &Stream) -> Result<Pinned> {
        let engine = self.heap.engine()?;
        match self.id() {
            Some(id) => Pinned::acquire(&engine, stream, |_| Ok((id, self.size))),
            None => Ok(Pinned::empty(&engine, stream)),
        }
    }

    /// Frees the block, which `current` may have used without declaring it.
    ///
    /// Its own stream can reuse it at once, as PyTorch code expects. But it changes stream, or is
    /// unmapped, only after `current` has passed a fence too.
    pub fn free_from(mut self, current: &Stream) {
        if let (Some(id), Ok(engine)) = (self.take_grant().block(), self.heap.engine()) {
            let _ = engine.edit(|state| {
                blocks::note_undeclared_use(state, id, current);
                state.free(id);
            });
        }
    }

    /// Hands the block to its heap, which then knows it by its address: see [`Raw`](crate::Raw). Returns that address,
    /// or 0 for an empty block, which is not to be freed.
    pub fn into_raw(mut self) -> Result<u64> {
        let grant = self.take_grant();
        if let Some(id) = grant.block() {
            self.heap.engine()?.edit(|state| raw::add(state, id, grant.address, self.size))?;
        }
        Ok(grant.address)
    }

    /// Leaves the block empty, so that dropping it frees nothing.
    fn take_grant(&mut self) -> Grant {
        std::mem::replace(&mut self.grant, Grant::EMPTY)
    }

    /// Copies bytes from `offset` to the host, after the work on the block's own stream, and waits.
    pub fn read(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        let Some(id) = self.within(offset, into.len())? else { return Ok(()) };
        transfer::read(&*self.heap.engine()?, id, offset, into)
    }

    /// Copies bytes from the host to `offset`, after the work on the block's own stream, and waits.
    #[allow(unsafe_code, reason = "only the borrow shows that no other thread touches the block")]
    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        let Some(id) = self.within(offset, bytes.len())? else { return Ok(()) };
        let engine = self.heap.engine()?;
        // SAFETY: the block is borrowed exclusively.
        unsafe { transfer::write(&engine, id, offset, bytes) }
    }

    /// The block, if the range is in it and not empty.
    fn within(&self, offset: u64, length: usize) -> Result<Option<BlockId>> {
        match offset.checked_add(length as u64) {
            Some(end) if end <= self.size => Ok(self.id().filter(|_| length > 0)),
            _ => Err(Error::InvalidArgument(format!(
                "{length} bytes at {offset} are outside a block of {}",
                self.size
            ))),
        }
    }
}

impl Drop for Block {
    #[inline]
    fn drop(&mut self) {
        self.heap.release(self.grant.block());
    }
}

impl fmt::Debug for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Block({} bytes at {:#x})", self.size, self.grant.address)
    }
}

/// Memory that compaction may move whenever it is not pinned, so only a pin tells its address.
///
/// A move is ordered after every earlier pin's work and before every later one's, on any stream,
/// without the host waiting. The block then belongs to the stream that moved it.
///
/// ```
/// # let heap = vmheap::Heap::host(Default::default())?;
/// let cache = heap.alloc_movable(64 << 20)?;
/// {
///     let pinned = cache.pin(heap.default_stream())?;
///     assert_ne!(pinned.address(), 0); // queue work that uses this address
/// }
/// heap.compact()?; // which may move it
/// # Ok::<(), vmheap::Error>(())
/// ```
pub struct Movable(pub(crate) Block);

impl Movable {
    /// The size that was asked for.
    pub fn size(&self) -> u64 {
        self.0.size
    }

    /// Whether that was 0.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Holds the block still for work on `stream`, as [`Block::pin`] lends one.
    pub fn pin(&self, stream: &Stream) -> Result<Pinned> {
        self.0.pin(stream)
    }

    /// See [`Block::read`].
    pub fn read(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        self.0.read(offset, into)
    }

    /// See [`Block::write`].
    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.0.write(offset, bytes)
    }
}

impl fmt::Debug for Movable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Movable({} bytes)", self.size())
    }
}

/// A block held still for work on one stream. Queue that work before dropping the guard.
///
/// It may outlive its block, whose memory then goes to nobody until the guard is dropped too.
#[must_use = "the address is valid only while the guard lives"]
pub struct Pinned {
    engine: Arc<Engine>,
    id: Option<BlockId>,
    stream: Stream,
    /// Once the pin is [shared](Self::share), the stream that stands for all the device's.
    whole_device: OnceLock<Stream>,
    address: Address,
    size: u64,
}

impl Pinned {
    fn empty(engine: &Arc<Engine>, stream: &Stream) -> Self {
        let (engine, stream) = (engine.clone(), stream.clone());
        Self { engine, id: None, stream, whole_device: OnceLock::new(), address: 0, size: 0 }
    }

    /// Pins the block that `find` names, with its requested size.
    pub(crate) fn acquire(
        engine: &Arc<Engine>,
        stream: &Stream,
        find: impl Fn(&State) -> Result<(BlockId, u64)>,
    ) -> Result<Self> {
        let mut pinned = Self::empty(engine, stream);
        let order = engine.run(|state| {
            let (id, size) = find(state)?;
            let (address, order) = blocks::pin(state, id, stream)?;
            (pinned.id, pinned.address, pinned.size) = (Some(id), address, size);
            Ok(order)
        })?;
        order.complete(engine)?;
        Ok(pinned)
    }

    /// Readies the pin for code that will not say which streams it uses, as the importer of a DLPack tensor does
    /// not. Dropping the guard then declares the work queued so far on every stream of the heap's device.
    ///
    /// If there is a `consumer`, it waits for the work queued so far on the pin's stream. The heap makes no later
    /// use of the consumer's handle.
    pub fn share(&self, consumer: Option<&Stream>) -> Result<()> {
        let (whole_device, order) =
            self.engine.run(|state| blocks::share_pin(state, &self.stream, consumer))?;
        self.whole_device.get_or_init(|| whole_device);
        order.complete(&self.engine)
    }

    /// The device that the memory is on.
    pub fn device(&self) -> Device {
        self.engine.device
    }

    /// The block's address while the guard lives, and 0 if it is empty.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// That address as a pointer. The host may follow it only if the heap is a host heap.
    pub fn as_ptr(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address as usize)
    }

    /// The size that was asked for.
    pub fn size(&self) -> u64 {
        self.size
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            let _ = self.engine.conclude(|state| {
                if let Some(whole_device) = self.whole_device.get() {
                    blocks::end_shared_use(state, id, whole_device)?;
                }
                blocks::unpin(state, id, &self.stream)
            });
        }
    }
}

impl fmt::Debug for Pinned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pinned({} bytes at {:#x})", self.size, self.address)
    }
}
