//! A GPU, through the CUDA driver's virtual memory management calls.

mod api;
mod chunks;
mod context;
mod factory;
mod queue;
mod share;

use std::ffi::c_uint;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use cudarc::driver::sys::CUdevice;
use parking_lot::Mutex;

use self::api::{Api, call};
use self::chunks::ChunkKind;
use self::context::{Context, find_device};
use self::factory::ChunkFactory;
pub(crate) use self::queue::{Event, Queue};
pub(crate) use self::share::ordinal_of;
use super::share::Share;
use super::{Address, Driver, Handle, retry};
use crate::device::{Backend, Device};
use crate::error::{DriverError, Error, Unavailable};

const ATTRIBUTE_VMM_SUPPORTED: c_uint = 102;
const ATTRIBUTE_POSIX_FD_EXPORT: c_uint = 103;
const ATTRIBUTE_RDMA_WITH_VMM: c_uint = 110;

pub(crate) struct Cuda {
    context: Arc<Context>,
    device: Device,
    factory: ChunkFactory,
    has_context_events: AtomicBool,
    /// The devices that may use a mapping, ours first.
    readers: Mutex<Vec<CUdevice>>,
}

fn memory_info(api: &Api) -> Result<(u64, u64), DriverError> {
    let (mut free, mut total) = (0, 0);
    // SAFETY: it writes two integers.
    unsafe { call!(api, cuMemGetInfo_v2(&mut free, &mut total)) }?;
    Ok((free as u64, total as u64))
}

/// Whether `device` can use the memory of `owner`.
fn can_access(api: &Api, device: CUdevice, owner: CUdevice) -> Result<bool, DriverError> {
    let mut reachable = 0;
    // SAFETY: it writes one integer.
    unsafe { call!(api, cuDeviceCanAccessPeer(&mut reachable, device, owner)) }?;
    Ok(reachable != 0)
}

fn on_gpu(queue: &super::Queue) -> Result<&Queue, DriverError> {
    match queue {
        super::Queue::Cuda(queue) => Ok(queue),
        super::Queue::Model(_) => Err(DriverError::mismatch()),
    }
}

impl Cuda {
    /// The device that `queue` belongs to. Its chunks are `exportable` if that is asked for and works.
    pub(crate) fn new(queue: &super::Queue, exportable: bool) -> Result<Self, Error> {
        let context = on_gpu(queue).map_err(|_| Error::ForeignStream)?.context.clone();
        let has = |attribute| {
            let mut value = 0;
            // SAFETY: it writes one integer.
            unsafe { call!(context.api, cuDeviceGetAttribute(&mut value, attribute, context.device)) }
                .map(|()| value != 0)
        };
        if !has(ATTRIBUTE_VMM_SUPPORTED)? {
            return Err(Unavailable::NoVmm { ordinal: context.ordinal }.into());
        }
        let wanted = ChunkKind {
            device: context.device,
            rdma: has(ATTRIBUTE_RDMA_WITH_VMM)?,
            exportable: exportable && has(ATTRIBUTE_POSIX_FD_EXPORT)?,
        };
        let ((_, total_bytes), factory) =
            context.enter(|api| Ok((memory_info(api)?, ChunkFactory::new(api, wanted)?)))?;
        let granularity = factory.granularity();
        Ok(Self {
            device: Device { backend: Backend::Cuda, ordinal: context.ordinal, total_bytes, granularity },
            factory,
            has_context_events: context.api.has_context_events()?.into(),
            readers: Mutex::new(vec![context.device]),
            context,
        })
    }

    /// Queues a copy between the device and pageable host memory, and waits for it.
    fn transfer(
        queue: &super::Queue,
        copy: impl FnOnce(&Api, &Queue) -> Result<(), DriverError>,
    ) -> Result<(), Error> {
        let queue = on_gpu(queue)?;
        queue.outside_capture(|api| copy(api, queue))?;
        // The buffer is only borrowed and the block only pinned, so the copy must be over by the return.
        Ok(retry(|| queue.synchronize()).map_err(DriverError::into_lost)?)
    }
}

impl Driver for Cuda {
    fn device(&self) -> Device {
        self.device
    }

    fn free_memory(&self) -> Result<Option<u64>, DriverError> {
        self.context.enter(memory_info).map(|(free, _)| Some(free))
    }

    fn new_queue(&self) -> Result<super::Queue, Error> {
        Queue::create_in(self.context.clone()).map(super::Queue::Cuda)
    }

    fn synchronize(&self) -> Result<(), DriverError> {
        // SAFETY: it takes no argument.
        self.context.enter(|api| unsafe { call!(api, cuCtxSynchronize()) })
    }

    fn in_context(&self, calls: &mut dyn FnMut()) {
        let entered = self.context.enter(|_| {
            calls();
            Ok(())
        });
        if entered.is_err() {
            calls();
        }
    }

    fn record_all(&self) -> Result<Option<super::Event>, DriverError> {
        if !self.can_record_all() {
            return Ok(None);
        }
        let event = Event::after_all(&self.context)?;
        if event.is_none() {
            self.has_context_events.store(false, Relaxed);
        }
        Ok(event.map(super::Event::Cuda))
    }

    fn can_record_all(&self) -> bool {
        self.has_context_events.load(Relaxed)
    }

    fn reserve(&self, size: u64) -> Result<Address, DriverError> {
        self.context.enter(|api| chunks::reserve(api, size, self.device.granularity))
    }

    unsafe fn unreserve(&self, address: Address, size: u64) -> Result<(), DriverError> {
        // SAFETY: the caller says that this is one empty reservation.
        self.context.enter(|api| unsafe { call!(api, cuMemAddressFree(address, size as usize)) })
    }

    fn create(&self, size: u64) -> Result<Handle, DriverError> {
        self.context.enter(|api| self.factory.create(api, size))
    }

    unsafe fn release(&self, chunk: Handle, _: u64) -> Result<(), DriverError> {
        // SAFETY: the caller says that the handle is valid and is not named again.
        self.context.enter(|api| unsafe { call!(api, cuMemRelease(chunk.0)) })
    }

    unsafe fn map(&self, address: Address, chunk_size: u64, chunks: &[Handle]) -> Result<(), DriverError> {
        // SAFETY: the conditions are the caller's.
        self.context
            .enter(|api| unsafe { chunks::map(api, address, chunk_size, chunks, &self.readers.lock()) })
    }

    unsafe fn unmap(&self, address: Address, size: u64) -> Result<(), DriverError> {
        // SAFETY: the caller says that these are whole, adjacent mappings whose uses have finished.
        self.context.enter(|api| unsafe { call!(api, cuMemUnmap(address, size as usize)) })
    }

    fn add_peer(&self, peer: u32, mappings: &[(Address, u64)]) -> Result<(), Error> {
        let api = self.context.api;
        let (device, mut readers) = (find_device(api, peer)?, self.readers.lock());
        if readers.contains(&device) {
            return Ok(());
        }
        if !can_access(api, device, self.context.device)? {
            return Err(Error::InvalidArgument(format!(
                "device {peer} cannot access device {}",
                self.device.ordinal
            )));
        }
        self.context.enter(|api| {
            mappings.iter().try_for_each(|&(address, size)| chunks::grant(api, address, size, &[device]))
        })?;
        readers.push(device);
        Ok(())
    }

    fn share(&self) -> Option<&dyn Share> {
        Some(self)
    }

    unsafe fn copy(
        &self,
        to: Address,
        from: Address,
        size: u64,
        queue: &super::Queue,
    ) -> Result<(), DriverError> {
        let queue = on_gpu(queue)?;
        // SAFETY: the caller says that both ranges are mapped and apart, and that the stream is ordered.
        queue.outside_capture(|api| unsafe {
            call!(api, cuMemcpyDtoDAsync_v2(to, from, size as usize, queue.handle()))
        })
    }

    unsafe fn read(&self, from: Address, into: &mut [u8], queue: &super::Queue) -> Result<(), Error> {
        // SAFETY: the caller says that the range is mapped, and `into` is borrowed until the copy is over.
        Self::transfer(queue, |api, queue| unsafe {
            call!(api, cuMemcpyDtoHAsync_v2(into.as_mut_ptr().cast(), from, into.len(), queue.handle()))
        })
    }

    unsafe fn write(&self, to: Address, bytes: &[u8], queue: &super::Queue) -> Result<(), Error> {
        // SAFETY: the caller says that the range is mapped, and `bytes` is borrowed until the copy is over.
        Self::transfer(queue, |api, queue| unsafe {
            call!(api, cuMemcpyHtoDAsync_v2(to, bytes.as_ptr().cast(), bytes.len(), queue.handle()))
        })
    }
}
