//! The seam between the heap and a device. All `unsafe` that touches memory is behind it.

pub(crate) mod address_budget;
pub(crate) mod address_range;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
pub(crate) mod fork;
pub(crate) mod host;
pub(crate) mod model;
pub(crate) mod share;
pub(crate) mod sim;

use self::share::Share;
use crate::device::Device;
use crate::error::{DriverError, Error};

/// A byte's address, on the device or the host.
pub(crate) type Address = u64;

/// A driver's name for a chunk of physical memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Handle(pub(crate) u64);

/// Addresses and sizes of chunks are multiples of the granularity. A call that fails changes nothing,
/// and only `synchronize`, `read` and `write` wait for the device.
pub(crate) trait Driver: Send + Sync {
    fn device(&self) -> Device;

    /// The memory that nobody holds, if others may use the device too.
    fn free_memory(&self) -> Result<Option<u64>, DriverError> {
        Ok(None)
    }

    fn new_queue(&self) -> Result<Queue, Error>;

    /// Waits for all work on the device.
    fn synchronize(&self) -> Result<(), DriverError>;

    /// Runs `calls` with the device's context current and the thread's capture mode relaxed, so that the
    /// driver, queue and event calls in it need not each arrange that. If it cannot be arranged, `calls`
    /// still runs, and each call reports the failure. `calls` must leave the thread's context alone.
    fn in_context(&self, calls: &mut dyn FnMut()) {
        calls();
    }

    /// An event after all the work now queued on the device, on any stream, or `None` if the driver has no
    /// such call. While any stream of the device is being captured, it fails *and invalidates the capture*.
    fn record_all(&self) -> Result<Option<Event>, DriverError>;

    /// Whether `record_all` is worth calling. It turns false for good once that has returned `None`.
    fn can_record_all(&self) -> bool {
        true
    }

    fn reserve(&self, size: u64) -> Result<Address, DriverError>;

    /// # Safety
    /// It is exactly one reservation, with nothing mapped in it.
    unsafe fn unreserve(&self, address: Address, size: u64) -> Result<(), DriverError>;

    fn create(&self, size: u64) -> Result<Handle, DriverError>;

    /// # Safety
    /// The chunk has this size, is mapped nowhere, and is not named again.
    unsafe fn release(&self, chunk: Handle, size: u64) -> Result<(), DriverError>;

    /// Maps whole chunks side by side from `address`, for reading and writing by the device and its peers.
    /// It maps all of them or none. Page tables take device memory, so it can run out of memory.
    ///
    /// # Safety
    /// The chunks exist and have this size, and the range lies unmapped in one reservation.
    unsafe fn map(&self, address: Address, chunk_size: u64, chunks: &[Handle]) -> Result<(), DriverError>;

    /// # Safety
    /// The range is one or more whole mappings of one reservation, with no hole between them, and the host
    /// has seen all work that uses them finish.
    unsafe fn unmap(&self, address: Address, size: u64) -> Result<(), DriverError>;

    /// Lets device `peer` use these mappings, and all later ones.
    fn add_peer(&self, peer: u32, _mappings: &[(Address, u64)]) -> Result<(), Error> {
        Err(Error::InvalidArgument(format!("device {peer} cannot be a peer of a heap that is not on a GPU")))
    }

    /// The calls that share chunks with other processes, unless there is no memory to share.
    fn share(&self) -> Option<&dyn Share> {
        None
    }

    /// Queues a copy.
    ///
    /// # Safety
    /// Both ranges are mapped and share no physical byte, and `queue` is ordered after all their uses.
    unsafe fn copy(&self, to: Address, from: Address, size: u64, queue: &Queue) -> Result<(), DriverError>;

    /// Copies to the host after the work on `queue`, and returns when that is done.
    ///
    /// # Safety
    /// The range stays mapped, and no other thread writes it, until then.
    unsafe fn read(&self, from: Address, into: &mut [u8], queue: &Queue) -> Result<(), Error>;

    /// Copies from the host after the work on `queue`, and returns when that is done.
    ///
    /// # Safety
    /// The range stays mapped, and no other thread touches it, until then.
    unsafe fn write(&self, to: Address, bytes: &[u8], queue: &Queue) -> Result<(), Error>;
}

/// A driver's side of a stream.
#[derive(Debug)]
pub(crate) enum Queue {
    Model(model::Queue),
    #[cfg(feature = "cuda")]
    Cuda(cuda::Queue),
}

/// A point in a queue's work.
#[derive(Clone, Debug)]
pub(crate) enum Event {
    Model(model::Event),
    #[cfg(feature = "cuda")]
    Cuda(cuda::Event),
}

/// Runs the same expression on either variant.
macro_rules! on_either {
    ($value:expr, $inner:ident => $body:expr) => {
        match $value {
            Self::Model($inner) => $body,
            #[cfg(feature = "cuda")]
            Self::Cuda($inner) => $body,
        }
    };
}

impl Queue {
    /// Fails, and does no harm, if the queue is being captured.
    pub(crate) fn record(&self) -> Result<Event, DriverError> {
        on_either!(self, queue => queue.record())
    }

    /// Makes later work on this queue wait for `event`.
    pub(crate) fn wait(&self, event: &Event) -> Result<(), DriverError> {
        on_either!(self, queue => queue.wait(event))
    }

    /// Makes later work on this queue wait for the work on `other`, which may be in the same capture.
    pub(crate) fn follow(&self, other: &Self) -> Result<(), DriverError> {
        on_either!(self, queue => queue.follow(other))
    }

    pub(crate) fn synchronize(&self) -> Result<(), DriverError> {
        on_either!(self, queue => queue.synchronize())
    }

    /// The driver's number for the capture that the queue is in.
    pub(crate) fn capture_id(&self) -> Result<Option<u64>, DriverError> {
        match self {
            Self::Model(_) => Ok(None),
            #[cfg(feature = "cuda")]
            Self::Cuda(queue) => queue.capture_id(),
        }
    }

    /// Notes that a modelled queue has work.
    #[inline]
    pub(crate) fn model_work(&self) {
        match self {
            Self::Model(queue) => queue.add_work(),
            #[cfg(feature = "cuda")]
            Self::Cuda(_) => {}
        }
    }

    /// The number of its GPU.
    pub(crate) fn ordinal(&self) -> Option<u32> {
        match self {
            Self::Model(_) => None,
            #[cfg(feature = "cuda")]
            Self::Cuda(queue) => Some(queue.ordinal()),
        }
    }
}

impl Event {
    pub(crate) fn is_complete(&self) -> Result<bool, DriverError> {
        on_either!(self, event => event.is_complete())
    }

    pub(crate) fn synchronize(&self) -> Result<(), DriverError> {
        on_either!(self, event => event.synchronize())
    }
}

/// Tries a few times, for calls that clean up or that finish what cannot be undone.
pub(crate) fn retry(mut call: impl FnMut() -> Result<(), DriverError>) -> Result<(), DriverError> {
    const ATTEMPTS: usize = 8;
    for _ in 1..ATTEMPTS {
        match call() {
            Err(error) if !error.is_context_lost() => {}
            result => return result,
        }
    }
    call()
}
