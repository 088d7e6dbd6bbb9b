//! Creating and mapping chunks of device memory. The context must be current for every call here.

use std::ffi::{c_int, c_uint};

use cudarc::driver::sys::{
    CUdevice, CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationHandleType, CUmemAllocationProp,
    CUmemAllocationProp_st__bindgen_ty_1 as AllocationFlags, CUmemAllocationType, CUmemLocation,
};

use super::api::{Api, call};
use crate::driver::{Address, Handle, retry};
use crate::error::DriverError;

const GRANULARITY_MINIMUM: c_uint = 0;

/// The properties that a chunk is created with.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct ChunkKind {
    pub(super) device: CUdevice,
    /// Whether network cards may reach it directly (GPUDirect RDMA).
    pub(super) rdma: bool,
    /// Whether it can be exported as a file descriptor.
    pub(super) exportable: bool,
}

impl ChunkKind {
    /// The same, with none of the optional properties.
    pub(super) fn plain(self) -> Self {
        Self { rdma: false, exportable: false, ..self }
    }

    fn properties(self) -> CUmemAllocationProp {
        CUmemAllocationProp {
            type_: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            requestedHandleTypes: match self.exportable {
                true => CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                false => CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE,
            },
            location: location(self.device),
            win32HandleMetaData: std::ptr::null_mut(),
            allocFlags: AllocationFlags {
                compressionType: 0,
                gpuDirectRDMACapable: self.rdma.into(),
                usage: 0,
                reserved: [0; 4],
            },
        }
    }

    pub(super) fn granularity(self, api: &Api) -> Result<u64, DriverError> {
        let (properties, mut bytes) = (self.properties(), 0);
        // SAFETY: it reads the properties and writes one integer.
        unsafe { call!(api, cuMemGetAllocationGranularity(&mut bytes, &properties, GRANULARITY_MINIMUM)) }?;
        Ok(bytes as u64)
    }

    pub(super) fn create(self, api: &Api, size: u64) -> Result<Handle, DriverError> {
        let (properties, mut handle) = (self.properties(), 0);
        // SAFETY: it reads the properties and writes one handle.
        unsafe { call!(api, cuMemCreate(&mut handle, size as usize, &properties, 0)) }?;
        Ok(Handle(handle))
    }

    /// Creates one chunk of this kind, maps it, and gives everything back.
    pub(super) fn try_out(self, api: &Api, granularity: u64) -> Result<(), DriverError> {
        let address = reserve(api, granularity, granularity)?;
        let size = granularity as usize;
        let result = self.create(api, granularity).and_then(|chunk| {
            // SAFETY: the chunk and the reservation are new and of one size, and no work ever uses them.
            unsafe {
                let mapped = map(api, address, granularity, &[chunk], &[self.device])
                    .and_then(|()| retry(|| call!(api, cuMemUnmap(address, size))));
                mapped.and(retry(|| call!(api, cuMemRelease(chunk.0))))
            }
        });
        // SAFETY: it is the reservation made above. The driver refuses if the chunk is still mapped.
        result.and(retry(|| unsafe { call!(api, cuMemAddressFree(address, size)) }))
    }
}

fn location(device: CUdevice) -> CUmemLocation {
    const ON_DEVICE: c_int = 1;
    // SAFETY: it is a kind and an id in every CUDA version, though the id's field has changed its name.
    unsafe { std::mem::transmute::<[c_int; 2], CUmemLocation>([ON_DEVICE, device]) }
}

pub(super) fn reserve(api: &Api, size: u64, alignment: u64) -> Result<Address, DriverError> {
    let mut address = 0;
    // SAFETY: it writes one address.
    unsafe { call!(api, cuMemAddressReserve(&mut address, size as usize, alignment as usize, 0, 0)) }?;
    Ok(address)
}

/// Lets `devices` read and write a run of whole mappings.
pub(super) fn grant(api: &Api, address: Address, size: u64, devices: &[CUdevice]) -> Result<(), DriverError> {
    let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    let rights: Vec<_> =
        devices.iter().map(|&device| CUmemAccessDesc { location: location(device), flags }).collect();
    // SAFETY: it reads `rights`, and takes no access away.
    unsafe { call!(api, cuMemSetAccess(address, size as usize, rights.as_ptr(), rights.len())) }
}

/// Maps `chunks` side by side and opens them to `devices`, or leaves the range unmapped.
///
/// # Safety
/// The chunks exist and have this size, and the range lies unmapped in one reservation.
pub(super) unsafe fn map(
    api: &Api,
    address: Address,
    chunk_size: u64,
    chunks: &[Handle],
    devices: &[CUdevice],
) -> Result<(), DriverError> {
    let mut mapped = 0;
    let mut result = chunks.iter().try_for_each(|chunk| {
        // SAFETY: the caller says that the chunk has this size and that the range is vacant.
        unsafe { call!(api, cuMemMap(address + mapped, chunk_size as usize, 0, chunk.0, 0)) }?;
        mapped += chunk_size;
        Ok(())
    });
    if mapped == 0 {
        return result;
    }
    if result.is_ok() {
        result = grant(api, address, mapped, devices);
    }
    if result.is_err() {
        // If this fails too, the heap believes addresses to be vacant that are not, and cannot go on.
        // SAFETY: these are the mappings just made, which nothing can have used.
        retry(|| unsafe { call!(api, cuMemUnmap(address, mapped as usize)) })
            .map_err(DriverError::into_lost)?;
    }
    result
}
