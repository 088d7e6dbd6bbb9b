//! Exporting chunks of device memory as file descriptors, and mapping those of other processes.

use std::ffi::{c_int, c_uint};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr;

use cudarc::driver::sys::CUdevice;
use rustix::io::{FdFlags, fcntl_setfd};

use super::api::{Api, call};
use super::context::find_device;
use super::{Cuda, chunks};
use crate::driver::share::{ChunkFile, DeviceUuid, Share};
use crate::driver::{Address, Handle, retry};
use crate::error::{DriverError, Error};
use crate::sharing::SharingError;

const HANDLE_TYPE_POSIX_FD: c_uint = 1;

fn uuid_of(api: &Api, device: CUdevice) -> Result<DeviceUuid, DriverError> {
    let mut uuid = [0; 16];
    // SAFETY: it writes 16 bytes.
    unsafe { call!(api, cuDeviceGetUuid_v2(&mut uuid, device)) }?;
    Ok(DeviceUuid(uuid))
}

/// The number that this process has for a GPU.
pub(crate) fn ordinal_of(uuid: DeviceUuid) -> Result<u32, Error> {
    if uuid == DeviceUuid::HOST {
        return Err(SharingError::Unreachable("it is host memory, which only a host heap can import").into());
    }
    let (api, mut count) = (Api::load()?, 0);
    api.init()?;
    // SAFETY: it writes one integer.
    unsafe { call!(api, cuDeviceGetCount(&mut count)) }?;
    for ordinal in 0..count as u32 {
        if uuid_of(api, find_device(api, ordinal)?)? == uuid {
            return Ok(ordinal);
        }
    }
    Err(SharingError::Unreachable("this process cannot see its GPU; check CUDA_VISIBLE_DEVICES").into())
}

fn import(api: &Api, file: BorrowedFd) -> Result<Handle, DriverError> {
    // The call takes the descriptor itself in place of a pointer.
    let (descriptor, mut handle) = (ptr::without_provenance_mut(file.as_raw_fd() as usize), 0);
    // SAFETY: it writes one handle, and leaves the descriptor open.
    unsafe { call!(api, cuMemImportFromShareableHandle(&mut handle, descriptor, HANDLE_TYPE_POSIX_FD)) }?;
    Ok(Handle(handle))
}

impl Share for Cuda {
    fn uuid(&self) -> Result<DeviceUuid, DriverError> {
        uuid_of(self.context.api, self.context.device)
    }

    fn ensure_exportable(&self, chunks: &[Handle]) -> Result<(), Error> {
        match self.factory.are_exportable(chunks) {
            true => Ok(()),
            false => Err(SharingError::NotExportable(
                "its chunks were created without a handle type, because the GPU's driver refused one",
            )
            .into()),
        }
    }

    unsafe fn export(&self, chunk: Handle) -> Result<ChunkFile<OwnedFd>, DriverError> {
        let mut descriptor: c_int = -1;
        // SAFETY: it writes one descriptor, and the caller vouches for the chunk.
        self.context.enter(|api| unsafe {
            call!(api, cuMemExportToShareableHandle(&mut descriptor, chunk.0, HANDLE_TYPE_POSIX_FD, 0))
        })?;
        if descriptor < 0 {
            return Err(DriverError::failed("cuMemExportToShareableHandle", 0, "it gave no descriptor"));
        }
        // SAFETY: the driver has opened it for us.
        let file = unsafe { OwnedFd::from_raw_fd(descriptor) };
        // The driver does not promise this, and a program that inherited the descriptor would keep the memory.
        let _ = fcntl_setfd(&file, FdFlags::CLOEXEC);
        Ok(ChunkFile { file, offset: 0 })
    }

    fn ensure_reachable(&self, owner: DeviceUuid) -> Result<(), Error> {
        let api = self.context.api;
        match super::can_access(api, self.context.device, find_device(api, ordinal_of(owner)?)?)? {
            true => Ok(()),
            false => Err(SharingError::Unreachable(
                "it is on another GPU, to which the importing heap's has no peer access",
            )
            .into()),
        }
    }

    unsafe fn map_imported(
        &self,
        address: Address,
        chunk_size: u64,
        files: &[ChunkFile<BorrowedFd>],
    ) -> Result<(), DriverError> {
        self.context.enter(|api| {
            let mut handles = Vec::with_capacity(files.len());
            let imported = files.iter().try_for_each(|it| import(api, it.file).map(|it| handles.push(it)));
            // SAFETY: the chunks were just imported, and the caller vouches for the range.
            let mapped = imported.and_then(|()| unsafe {
                chunks::map(api, address, chunk_size, &handles, &[self.context.device])
            });
            // A mapping keeps its chunk alive without a handle, so unmapping is all that is left to do later.
            for handle in handles {
                // SAFETY: the handle is valid, and is not named again.
                if let Err(error) = retry(|| unsafe { call!(api, cuMemRelease(handle.0)) }) {
                    tracing::warn!("an imported chunk stays on the device until this process ends: {error}");
                }
            }
            mapped
        })
    }

    fn open_to_peers(&self, address: Address, size: u64) -> Result<(), DriverError> {
        match &self.readers.lock()[1..] {
            [] => Ok(()),
            peers => self.context.enter(|api| chunks::grant(api, address, size, peers)),
        }
    }
}
