//! The driver's part in sharing chunks with other processes.

use std::os::fd::{BorrowedFd, OwnedFd};

use super::{Address, Handle};
use crate::error::{DriverError, Error};

/// Names a device in every process. Its number does not, since that follows `CUDA_VISIBLE_DEVICES`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct DeviceUuid(pub(crate) [u8; 16]);

impl DeviceUuid {
    /// Stands for host memory. No GPU has it.
    pub(crate) const HOST: Self = Self([0; 16]);
}

/// A chunk as it travels between processes: a file descriptor, and where the chunk lies in that file.
#[derive(Debug)]
pub(crate) struct ChunkFile<F> {
    pub(crate) file: F,
    /// Always 0 on a GPU, where each chunk has a file of its own.
    pub(crate) offset: u64,
}

/// As for [`Driver`](super::Driver), a call that fails changes nothing, and none waits for the device.
pub(crate) trait Share {
    fn uuid(&self) -> Result<DeviceUuid, DriverError>;

    /// Fails unless all these chunks can be exported.
    fn ensure_exportable(&self, chunks: &[Handle]) -> Result<(), Error>;

    /// A new descriptor, which keeps the chunk's memory alive until it is closed.
    ///
    /// # Safety
    /// The chunk exists and is exportable.
    unsafe fn export(&self, chunk: Handle) -> Result<ChunkFile<OwnedFd>, DriverError>;

    /// Fails unless this device can use the memory of another device, `owner`.
    fn ensure_reachable(&self, owner: DeviceUuid) -> Result<(), Error>;

    /// Maps exported chunks side by side from `address`, for this device alone: all of them, or none. From then on the
    /// mappings keep the memory alive, so the descriptors may be closed.
    ///
    /// # Safety
    /// The range lies unmapped in one reservation.
    unsafe fn map_imported(
        &self,
        address: Address,
        chunk_size: u64,
        chunks: &[ChunkFile<BorrowedFd>],
    ) -> Result<(), DriverError>;

    /// Lets the devices that have been added as peers use a run of imported mappings.
    fn open_to_peers(&self, _address: Address, _size: u64) -> Result<(), DriverError> {
        Ok(())
    }
}
