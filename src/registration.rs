//! The guard that keeps a block's physical memory in place, for whoever reaches it without its address.

use std::fmt;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use crate::block::{Block, Movable};
use crate::device::Backend;
use crate::engine::registrations::{self, Registered};
use crate::engine::{Engine, State};
use crate::error::{Error, Result};
use crate::heap::Heap;
use crate::sharing;

/// Keeps the same physical memory behind some bytes of a block, for as long as NCCL or a network card has them
/// registered.
///
/// Until it is dropped the block is not moved, its pool refuses to sleep, and its chunks are neither remapped nor given
/// back. It may outlive the block, whose memory then goes to nobody. Make it before registering the range, and drop it
/// after deregistering.
///
/// ```
/// # let heap = vmheap::Heap::sim(Default::default())?;
/// let buffer = heap.alloc(64 << 20)?;
/// let registration = buffer.register()?;
/// // ncclCommRegister(comm, registration.address(), registration.size(), ...)
/// drop(buffer);
/// assert_eq!(heap.trim()?, 0);
/// // ncclCommDeregister(comm, ...)
/// drop(registration);
/// assert_eq!(heap.trim()?, 64 << 20);
/// # Ok::<(), vmheap::Error>(())
/// ```
#[must_use = "the memory stays in place only while the guard lives"]
pub struct Registration {
    engine: Arc<Engine>,
    registered: Registered,
}

/// The chunks under a [`Registration`]. They lie side by side, and each is one physical allocation of the driver's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Chunks {
    /// Where the first begins, which is at or below the registered bytes.
    pub address: u64,
    /// The size of each.
    pub chunk_size: u64,
    /// How many there are.
    pub count: u64,
}

impl Registration {
    fn new(engine: &Arc<Engine>, register: impl Fn(&mut State) -> Result<Registered>) -> Result<Self> {
        let registered = engine.run(|state| Ok(register(state)?))?;
        Ok(Self { engine: engine.clone(), registered })
    }

    /// The first registered byte.
    pub fn address(&self) -> u64 {
        self.registered.address
    }

    /// How many bytes are registered.
    pub fn size(&self) -> u64 {
        self.registered.size
    }

    /// The chunks that those bytes touch.
    pub fn chunks(&self) -> Chunks {
        self.registered.chunks
    }

    /// A new file descriptor for one of the [`chunks`](Self::chunks) of a heap on a GPU, as
    /// `cuMemImportFromShareableHandle` takes it.
    ///
    /// It is for sending memory to a program that does not use vmheap. The heap cannot know when that program has
    /// finished, so keep the guard until it has.
    #[allow(unsafe_code, reason = "only the guard shows that the chunk exists")]
    pub fn export_chunk(&self, index: u64) -> Result<OwnedFd> {
        self.engine.run(|_| Ok(()))?;
        if self.engine.device.backend != Backend::Cuda {
            return Err(Error::InvalidArgument("only a GPU's chunks have descriptors of their own".into()));
        }
        let Some(&chunk) = self.registered.handles.get(index as usize) else {
            let count = self.registered.chunks.count;
            return Err(Error::InvalidArgument(format!("no chunk {index}: the registration has {count}")));
        };
        let share = sharing::exporting_driver(&self.engine)?;
        share.ensure_exportable(&[chunk])?;
        // SAFETY: the chunk is exportable, and exists for as long as it is registered.
        Ok(unsafe { share.export(chunk) }?.file)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let _ = self.engine.edit(|state| registrations::withdraw(state, &self.registered));
    }
}

impl fmt::Debug for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Registration({} bytes at {:#x})", self.size(), self.address())
    }
}

/// Registration.
impl Block {
    /// Keeps the block's physical memory in place until the guard is dropped. An empty block has none, which is an error.
    pub fn register(&self) -> Result<Registration> {
        let block = self.id_if_not_empty()?;
        Registration::new(&self.heap.engine()?, |state| registrations::register(state, block))
    }

    pub(crate) fn id_if_not_empty(&self) -> Result<vmheap_planner::BlockId> {
        self.id().ok_or_else(|| {
            Error::InvalidArgument("an empty block has no memory to register or export".into())
        })
    }
}

/// Registration.
impl Movable {
    /// See [`Block::register`]. It waits for the work on the block, since a copy may still be on its way to the address
    /// that the guard gives.
    pub fn register(&self) -> Result<Registration> {
        let registration = self.0.register()?;
        registrations::wait_for_uses(&registration.engine, |_| self.0.id_if_not_empty())?;
        Ok(registration)
    }
}

/// Registration.
impl Heap {
    /// [`Block::register`] for `size` bytes from `address`, which lie anywhere within one live block, raw or not. If no
    /// live block has that address, it is [`Error::UnknownAddress`].
    ///
    /// In a [pool](crate::Pool) other than the default one the range may also span blocks and free memory, and blocks
    /// go on being allocated and freed in it. Every address of that pool then keeps its memory, as under a graph.
    pub fn register(&self, address: u64, size: u64) -> Result<Registration> {
        Registration::new(&self.engine, |state| registrations::register_range(state, address, size))
    }
}
