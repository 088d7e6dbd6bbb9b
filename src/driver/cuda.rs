//! A GPU, through the CUDA driver's virtual memory management calls.

mod api;
mod context;
mod queue;

use std::ffi::{c_int, c_uint};
use std::sync::Arc;

use cudarc::driver::sys::{
    CUdevice, CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationHandleType, CUmemAllocationProp,
    CUmemAllocationProp_st__bindgen_ty_1 as AllocationFlags, CUmemAllocationType, CUmemLocation,
};
use parking_lot::Mutex;

use self::api::{Api, call};
use self::context::{Context, find_device};
pub(crate) use self::queue::{Event, Queue};
use super::{Address, Driver, Handle, insist};
use crate::device::{Backend, Device};
use crate::error::{DriverError, Error, Unavailable};

const ATTRIBUTE_VMM_SUPPORTED: c_uint = 102;
const ATTRIBUTE_RDMA_WITH_VMM: c_uint = 110;
const GRANULARITY_MINIMUM: c_uint = 0;

pub(crate) struct Cuda {
    context: Arc<Context>,
    device: Device,
    rdma: bool,
    /// The devices that may use a mapping, ours first.
    readers: Mutex<Vec<CUdevice>>,
}

fn location(device: CUdevice) -> CUmemLocation {
    const ON_DEVICE: c_int = 1;
    // SAFETY: it is a kind and an id in every CUDA version, though the id's field has changed its name.
    unsafe { std::mem::transmute::<[c_int; 2], CUmemLocation>([ON_DEVICE, device]) }
}

fn properties(device: CUdevice, rdma: bool) -> CUmemAllocationProp {
    CUmemAllocationProp {
        type_: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE,
        location: location(device),
        win32HandleMetaData: std::ptr::null_mut(),
        allocFlags: AllocationFlags {
            compressionType: 0,
            gpuDirectRDMACapable: rdma.into(),
            usage: 0,
            reserved: [0; 4],
        },
    }
}

fn grant(api: &Api, address: Address, size: u64, readers: &[CUdevice]) -> Result<(), DriverError> {
    let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    let rights: Vec<_> =
        readers.iter().map(|&device| CUmemAccessDesc { location: location(device), flags }).collect();
    // SAFETY: it reads `rights`, and takes no access away.
    unsafe { call!(api, cuMemSetAccess(address, size as usize, rights.as_ptr(), rights.len())) }
}

fn memory_info(api: &Api) -> Result<(u64, u64), DriverError> {
    let (mut free, mut total) = (0, 0);
    // SAFETY: it writes two integers.
    unsafe { call!(api, cuMemGetInfo_v2(&mut free, &mut total)) }?;
    Ok((free as u64, total as u64))
}

fn on_gpu(queue: &super::Queue) -> Result<&Queue, DriverError> {
    match queue {
        super::Queue::Cuda(queue) => Ok(queue),
        super::Queue::Model(_) => Err(DriverError::mismatch()),
    }
}

impl Cuda {
    /// The device that `queue` belongs to.
    pub(crate) fn new(queue: &super::Queue) -> Result<Self, Error> {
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
        let rdma = has(ATTRIBUTE_RDMA_WITH_VMM)?;
        let (wanted, mut granularity) = (properties(context.device, rdma), 0);
        let (_, total_bytes) = context.enter(|api| {
            // SAFETY: it reads the properties and writes one integer.
            unsafe {
                call!(api, cuMemGetAllocationGranularity(&mut granularity, &wanted, GRANULARITY_MINIMUM))
            }?;
            memory_info(api)
        })?;
        let device = Device {
            backend: Backend::Cuda,
            ordinal: context.ordinal,
            total_bytes,
            granularity: granularity as u64,
        };
        Ok(Self { readers: Mutex::new(vec![context.device]), context, device, rdma })
    }

    /// Queues a copy between the device and pageable host memory, and waits for it.
    fn transfer(
        queue: &super::Queue,
        copy: impl FnOnce(&Api, &Queue) -> Result<(), DriverError>,
    ) -> Result<(), Error> {
        let queue = on_gpu(queue)?;
        queue.outside_capture(|api| copy(api, queue))?;
        // The buffer is only borrowed and the block only pinned, so the copy must be over by the return.
        Ok(insist(|| queue.synchronize()).map_err(DriverError::into_lost)?)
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

    fn reserve(&self, size: u64) -> Result<Address, DriverError> {
        let (mut address, alignment) = (0, self.device.granularity as usize);
        // SAFETY: it writes one address.
        self.context.enter(|api| unsafe {
            call!(api, cuMemAddressReserve(&mut address, size as usize, alignment, 0, 0))
        })?;
        Ok(address)
    }

    unsafe fn unreserve(&self, address: Address, size: u64) -> Result<(), DriverError> {
        // SAFETY: the caller says that this is one empty reservation.
        self.context.enter(|api| unsafe { call!(api, cuMemAddressFree(address, size as usize)) })
    }

    fn create(&self, size: u64) -> Result<Handle, DriverError> {
        let (wanted, mut handle) = (properties(self.context.device, self.rdma), 0);
        self.context.enter(|api| {
            // SAFETY: it reads the properties and writes one handle.
            unsafe { call!(api, cuMemCreate(&mut handle, size as usize, &wanted, 0)) }
        })?;
        Ok(Handle(handle))
    }

    unsafe fn release(&self, chunk: Handle, _: u64) -> Result<(), DriverError> {
        // SAFETY: the caller says that the handle is valid and is not named again.
        self.context.enter(|api| unsafe { call!(api, cuMemRelease(chunk.0)) })
    }

    unsafe fn map(&self, address: Address, size: u64, chunk: Handle) -> Result<(), DriverError> {
        self.context.enter(|api| {
            // SAFETY: the caller says that the chunk has this size and that the range is vacant.
            unsafe { call!(api, cuMemMap(address, size as usize, 0, chunk.0, 0)) }?;
            grant(api, address, size, &self.readers.lock()).map_err(|error| {
                // SAFETY: it is the mapping just made, which nothing can have used.
                let undone = insist(|| unsafe { call!(api, cuMemUnmap(address, size as usize)) });
                undone.map_or_else(DriverError::into_lost, |()| error)
            })
        })
    }

    unsafe fn unmap(&self, address: Address, size: u64) -> Result<(), DriverError> {
        // SAFETY: the caller says that this is one mapping whose uses have finished.
        self.context.enter(|api| unsafe { call!(api, cuMemUnmap(address, size as usize)) })
    }

    fn add_peer(&self, peer: u32, mappings: &[(Address, u64)]) -> Result<(), Error> {
        let api = self.context.api;
        let (device, mut readers, mut reachable) = (find_device(api, peer)?, self.readers.lock(), 0);
        if readers.contains(&device) {
            return Ok(());
        }
        // SAFETY: it writes one integer.
        unsafe { call!(api, cuDeviceCanAccessPeer(&mut reachable, device, self.context.device)) }?;
        if reachable == 0 {
            return Err(Error::InvalidArgument(format!(
                "device {peer} cannot access device {}",
                self.device.ordinal
            )));
        }
        self.context.enter(|api| {
            mappings.iter().try_for_each(|&(address, size)| grant(api, address, size, &[device]))
        })?;
        readers.push(device);
        Ok(())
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
