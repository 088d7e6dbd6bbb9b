//! Making streams on a GPU, and adopting them.

use std::ffi::c_void;

use super::{Lifetime, Stream};
use crate::driver::{Queue, cuda};
use crate::error::Result;

/// Streams on a GPU. Each belongs to its device's primary context, as the CUDA runtime's do.
///
/// With no driver, or no such device, each constructor returns [`Error::Unavailable`](crate::Error::Unavailable).
impl Stream {
    /// Creates a non-blocking stream on GPU number `device`.
    pub fn cuda(device: u32) -> Result<Self> {
        Ok(Self::from_cuda(cuda::Queue::create(device)?, Lifetime::Lasting))
    }

    /// The legacy default stream of a GPU.
    pub fn cuda_legacy(device: u32) -> Result<Self> {
        Ok(Self::from_cuda(cuda::Queue::legacy(device)?, Lifetime::Lasting))
    }

    /// The calling thread's default stream. It goes with its thread, so each free records an event.
    pub fn cuda_per_thread(device: u32) -> Result<Self> {
        Ok(Self::from_cuda(cuda::Queue::per_thread(device)?, Lifetime::Eager))
    }

    /// Adopts a `CUstream` or `cudaStream_t`.
    ///
    /// # Safety
    /// `handle` is a stream of the primary context of `device`, and stays valid until
    /// [`retire`](Self::retire) succeeds, or else until this `Stream`, its clones and every heap that
    /// has seen it are gone.
    pub unsafe fn from_raw(device: u32, handle: *mut c_void) -> Result<Self> {
        // SAFETY: the caller keeps the handle valid for as long as it is used.
        Ok(Self::from_cuda(unsafe { cuda::Queue::adopt(device, handle.cast(), None) }?, Lifetime::Lasting))
    }

    /// Adopts a stream that may be destroyed without notice. Each free then records an event, and
    /// no call on it moves a block, which would then belong to it.
    ///
    /// # Safety
    /// `handle` is a stream of the primary context of `device`. It is valid during every call that is
    /// given this `Stream`, until the last block allocated, recorded or pinned on it is freed, the last
    /// [`Pinned`](crate::Pinned) on it is dropped and the last checkpoint of such a block is gone, and for as long as it
    /// is a heap's default stream.
    pub unsafe fn from_raw_eager(device: u32, handle: *mut c_void) -> Result<Self> {
        // SAFETY: an eager stream's handle is used only at the times that the caller vouches for.
        Ok(Self::from_cuda(unsafe { cuda::Queue::adopt(device, handle.cast(), None) }?, Lifetime::Eager))
    }

    /// Adopts a stream for [`RawStream::transient`](crate::RawStream::transient).
    ///
    /// # Safety
    /// As for that function.
    pub(crate) unsafe fn from_raw_transient(device: u32, handle: *mut c_void) -> Result<Self> {
        // SAFETY: a transient stream's handle is used only at the times that the caller vouches for.
        Ok(Self::from_cuda(unsafe { cuda::Queue::adopt(device, handle.cast(), None) }?, Lifetime::Transient))
    }

    /// Its `CUstream`, or `None` for a modelled stream.
    pub fn as_raw(&self) -> Option<*mut c_void> {
        match &self.0.queue {
            Queue::Cuda(queue) => Some(queue.raw().cast()),
            Queue::Model(_) => None,
        }
    }

    /// See [`cuda::Queue::driver_id`].
    pub(crate) fn driver_id(&self) -> Result<Option<u64>> {
        match &self.0.queue {
            Queue::Cuda(queue) => Ok(queue.driver_id()?),
            Queue::Model(_) => Ok(None),
        }
    }

    pub(crate) fn from_cuda(queue: cuda::Queue, lifetime: Lifetime) -> Self {
        // Once a per-thread stream's thread has ended, the legacy stream stands in for it.
        let lifetime = if queue.is_per_thread() { Lifetime::Eager } else { lifetime };
        Self::new(Queue::Cuda(queue), lifetime)
    }
}
