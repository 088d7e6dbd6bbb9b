//! The loan of a buffer to a stream: the only thing that gives cudarc an address.

use std::sync::Arc;

use cudarc::driver::sys::{CUdeviceptr, CUresult};
use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, DriverError, LaunchArgs, PushKernelArg, SyncOnDrop,
};

use super::order::Access;
use super::stream_of;
use super::streams::Identity;
use super::view::Region;
use crate::block::Pinned;
use crate::error::Result;
use crate::stream::Stream;

/// Elements lent to one stream for reading. Dropping it is [`finish_on`](crate::Block::finish_on).
///
/// Given to a cudarc call on another stream it is safe but slow: the host waits for its own stream
/// before the call, and for the other afterwards. A kernel argument cannot see the stream, so the
/// `unsafe` of a launch includes that it is the guard's. If the guard is leaked, so is the memory.
///
/// cudarc's `memcpy_dtod` hides a stream of another GPU from its source, so lend the source to that stream.
#[derive(Debug)]
#[must_use = "the elements are lent only while the guard lives"]
pub struct Guard<'a, T> {
    region: Region<'a, T>,
    /// A launch reads the address through a reference.
    address: CUdeviceptr,
    stream: Stream,
    cuda_stream: Arc<CudaStream>,
    identity: Identity,
    _pin: Pinned,
}

/// A [`Guard`] that can be written through.
#[derive(Debug)]
#[must_use = "the elements are lent only while the guard lives"]
pub struct GuardMut<'a, T>(Guard<'a, T>);

impl<'a, T> Guard<'a, T> {
    pub(super) fn new(region: Region<'a, T>, stream: &Arc<CudaStream>) -> Result<Self> {
        Self::lend(region, stream, Access::Read)
    }

    fn lend(region: Region<'a, T>, cuda_stream: &Arc<CudaStream>, access: Access) -> Result<Self> {
        let stream = stream_of(cuda_stream)?;
        ensure_fenced(&stream)?;
        let pin = region.storage.block.pin(&stream)?;
        region.storage.loans.lock().begin(&stream, access)?;
        Ok(Self {
            region,
            address: pin.address() + (region.start * size_of::<T>()) as u64,
            stream,
            cuda_stream: cuda_stream.clone(),
            identity: Identity::of(cuda_stream),
            _pin: pin,
        })
    }

    /// The address for a call on `caller`, and what must follow that call.
    fn address_for<'s>(&self, caller: &'s CudaStream) -> (CUdeviceptr, SyncOnDrop<'s>) {
        if Identity::of(caller) == self.identity && ensure_fenced(&self.stream).is_ok() {
            return (self.address, SyncOnDrop::Sync(None));
        }
        // A borrowed stream cannot be kept for a later fence, so its work must end within the loan.
        match self.stream.synchronize() {
            Ok(()) => (self.address, SyncOnDrop::sync_stream(caller)),
            Err(error) => {
                // cudarc makes the call whatever happens here. A null address fails it, and races with nothing.
                tracing::error!("a guard was used on another stream, and its own cannot be awaited: {error}");
                caller.context().record_err::<()>(Err(DriverError(CUresult::CUDA_ERROR_ILLEGAL_STATE)));
                (0, SyncOnDrop::Sync(None))
            }
        }
    }
}

/// No fence of the heap's covers what is queued on a stream after it has been retired.
fn ensure_fenced(stream: &Stream) -> Result<()> {
    stream.while_alive(|_| Result::<()>::Ok(()))
}

impl<'a, T> GuardMut<'a, T> {
    pub(super) fn new(region: Region<'a, T>, stream: &Arc<CudaStream>) -> Result<Self> {
        Guard::lend(region, stream, Access::Write).map(Self)
    }
}

impl<T> Drop for Guard<'_, T> {
    fn drop(&mut self) {
        self.region.storage.loans.lock().end(&self.stream);
    }
}

impl<T> DeviceSlice<T> for Guard<'_, T> {
    fn len(&self) -> usize {
        self.region.len
    }

    fn stream(&self) -> &Arc<CudaStream> {
        &self.cuda_stream
    }
}

impl<T> DeviceSlice<T> for GuardMut<'_, T> {
    fn len(&self) -> usize {
        self.0.len()
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.0.stream()
    }
}

impl<T> DevicePtr<T> for Guard<'_, T> {
    fn device_ptr<'s>(&'s self, stream: &'s CudaStream) -> (CUdeviceptr, SyncOnDrop<'s>) {
        self.address_for(stream)
    }
}

impl<T> DevicePtr<T> for GuardMut<'_, T> {
    fn device_ptr<'s>(&'s self, stream: &'s CudaStream) -> (CUdeviceptr, SyncOnDrop<'s>) {
        self.0.address_for(stream)
    }
}

impl<T> DevicePtrMut<T> for GuardMut<'_, T> {
    fn device_ptr_mut<'s>(&'s mut self, stream: &'s CudaStream) -> (CUdeviceptr, SyncOnDrop<'s>) {
        self.0.address_for(stream)
    }
}

// SAFETY: the argument is a device address, and the guard that holds it is borrowed until the launch.
unsafe impl<'a, 'g: 'a, T> PushKernelArg<&'g Guard<'_, T>> for LaunchArgs<'a> {
    fn arg(&mut self, guard: &'g Guard<'_, T>) -> &mut Self {
        self.arg(&guard.address)
    }
}

// SAFETY: as for `Guard`.
unsafe impl<'a, 'g: 'a, T> PushKernelArg<&'g GuardMut<'_, T>> for LaunchArgs<'a> {
    fn arg(&mut self, guard: &'g GuardMut<'_, T>) -> &mut Self {
        self.arg(&guard.0.address)
    }
}

// SAFETY: as for `Guard`.
unsafe impl<'a, 'g: 'a, T> PushKernelArg<&'g mut GuardMut<'_, T>> for LaunchArgs<'a> {
    fn arg(&mut self, guard: &'g mut GuardMut<'_, T>) -> &mut Self {
        self.arg(&guard.0.address)
    }
}
