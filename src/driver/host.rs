//! Real memory with no GPU. Chunks are ranges of one sparse memfd, mapped into reserved addresses,
//! so that a chunk can have two addresses and touching an unmapped one faults.

use std::collections::HashMap;
use std::ffi::c_void;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr;

use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, ftruncate, memfd_create};
use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous, munmap};
use rustix::process::{Resource, getrlimit};

use super::model::Queues;
use super::share::{ChunkFile, DeviceUuid, Share};
use super::{Address, Driver, Event, Handle, Queue};
use crate::device::{Backend, Device};
use crate::error::{DriverError, Error};
use crate::sharing::SharingError;

pub(crate) struct Host {
    device: Device,
    queues: Queues,
    file: OwnedFd,
    ranges: Mutex<FileRanges>,
}

/// A handle is an offset in the file.
#[derive(Default)]
struct FileRanges {
    end: u64,
    /// By size.
    vacant: HashMap<u64, Vec<Handle>>,
}

fn failure(call: &'static str) -> impl Fn(Errno) -> DriverError {
    move |errno| {
        let hint = match (call, errno) {
            ("memfd_create" | "dup", Errno::MFILE | Errno::NFILE) => {
                "; raise the limit on open files (ulimit -n)"
            }
            ("mmap", Errno::NOMEM) => "; raise vm.max_map_count or the address space limit (ulimit -v)",
            ("ftruncate", Errno::FBIG) => "; host memory is a file, so raise its size limit (ulimit -f)",
            _ => "",
        };
        DriverError::failed(call, errno.raw_os_error(), format!("{errno}{hint}"))
    }
}

fn pointer(address: Address) -> *mut c_void {
    ptr::with_exposed_provenance_mut(address as usize)
}

/// Takes addresses that fault when touched: anywhere, or with `at` in place of what is there.
///
/// # Safety
/// Nothing uses the range at `at`, which is the caller's.
unsafe fn map_nothing(at: Option<Address>, size: u64) -> Result<Address, DriverError> {
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | at.map_or(MapFlags::empty(), |_| MapFlags::FIXED);
    // SAFETY: the kernel picks unused addresses, or the caller vouches for these.
    let start = unsafe { mmap_anonymous(pointer(at.unwrap_or(0)), size as usize, ProtFlags::empty(), flags) };
    Ok(start.map_err(failure("mmap"))?.expose_provenance() as Address)
}

impl Host {
    pub(crate) fn new(total_bytes: u64) -> Result<Self, DriverError> {
        let file = memfd_create("vmheap", MemfdFlags::CLOEXEC).map_err(failure("memfd_create"))?;
        let device = Device::modelled(Backend::Host, total_bytes);
        Ok(Self { device, queues: Queues::default(), file, ranges: Mutex::default() })
    }
}

/// # Safety
/// The range is reserved and unmapped. After a failure it may be mapped all the same.
unsafe fn map_one(address: Address, size: u64, chunk: &ChunkFile<BorrowedFd>) -> Result<(), DriverError> {
    let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
    // SAFETY: the caller says that the range is reserved and unmapped, so `FIXED` replaces nothing in use.
    let start = unsafe { mmap(pointer(address), size as usize, access, flags, chunk.file, chunk.offset) };
    start.map_err(failure("mmap"))?.expose_provenance();
    // A shared mapping would let a forked child write to its parent's blocks.
    // SAFETY: the advice concerns only the mapping just made.
    unsafe { madvise(pointer(address), size as usize, Advice::LinuxDontFork) }.map_err(failure("madvise"))
}

/// Maps `chunks` side by side: all of them, or none.
///
/// # Safety
/// The range is reserved and unmapped.
unsafe fn map_all(
    address: Address,
    chunk_size: u64,
    chunks: &[ChunkFile<BorrowedFd>],
) -> Result<(), DriverError> {
    let mut size = 0;
    for chunk in chunks {
        // SAFETY: the caller says that the range is reserved and unmapped.
        let mapped = unsafe { map_one(address + size, chunk_size, chunk) };
        size += chunk_size;
        if mapped.is_err() {
            // SAFETY: nobody has been given these addresses yet.
            let _ = unsafe { map_nothing(Some(address), size) };
            return mapped;
        }
    }
    Ok(())
}

impl Driver for Host {
    fn device(&self) -> Device {
        self.device
    }

    fn new_queue(&self) -> Result<Queue, Error> {
        Ok(Queue::Model(self.queues.add()))
    }

    fn synchronize(&self) -> Result<(), DriverError> {
        self.queues.synchronize()
    }

    fn record_all(&self) -> Result<Option<Event>, DriverError> {
        Ok(Some(Event::Model(self.queues.record())))
    }

    fn reserve(&self, size: u64) -> Result<Address, DriverError> {
        // SAFETY: no address is given, so nothing is replaced.
        unsafe { map_nothing(None, size) }
    }

    unsafe fn unreserve(&self, address: Address, size: u64) -> Result<(), DriverError> {
        // SAFETY: the caller says that this is our reservation, and empty.
        unsafe { munmap(pointer(address), size as usize) }.map_err(failure("munmap"))
    }

    fn create(&self, size: u64) -> Result<Handle, DriverError> {
        let mut ranges = self.ranges.lock();
        if let Some(chunk) = ranges.vacant.get_mut(&size).and_then(Vec::pop) {
            return Ok(chunk);
        }
        // Past the limit the kernel does not just refuse: it kills the process.
        let is_allowed = getrlimit(Resource::Fsize).current.is_none_or(|most| ranges.end + size <= most);
        let grown = if is_allowed { ftruncate(&self.file, ranges.end + size) } else { Err(Errno::FBIG) };
        grown.map_err(failure("ftruncate"))?;
        ranges.end += size;
        Ok(Handle(ranges.end - size))
    }

    unsafe fn release(&self, chunk: Handle, size: u64) -> Result<(), DriverError> {
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        fallocate(&self.file, punch, chunk.0, size).map_err(failure("fallocate"))?;
        self.ranges.lock().vacant.entry(size).or_default().push(chunk);
        Ok(())
    }

    unsafe fn map(&self, address: Address, chunk_size: u64, chunks: &[Handle]) -> Result<(), DriverError> {
        let files: Vec<_> =
            chunks.iter().map(|chunk| ChunkFile { file: self.file.as_fd(), offset: chunk.0 }).collect();
        // SAFETY: the caller says that the range is reserved and unmapped.
        unsafe { map_all(address, chunk_size, &files) }
    }

    unsafe fn unmap(&self, address: Address, size: u64) -> Result<(), DriverError> {
        // SAFETY: the caller says that these are our mappings and that nothing uses them.
        unsafe { map_nothing(Some(address), size) }.map(drop)
    }

    fn share(&self) -> Option<&dyn Share> {
        Some(self)
    }

    unsafe fn copy(&self, to: Address, from: Address, size: u64, queue: &Queue) -> Result<(), DriverError> {
        // SAFETY: the caller says that both ranges are mapped, apart, and not in use.
        unsafe { ptr::copy_nonoverlapping(pointer(from).cast::<u8>(), pointer(to).cast(), size as usize) };
        queue.model_work();
        Ok(())
    }

    unsafe fn read(&self, from: Address, into: &mut [u8], _: &Queue) -> Result<(), Error> {
        // SAFETY: the caller says that the range is mapped and not being written.
        unsafe { ptr::copy(pointer(from).cast(), into.as_mut_ptr(), into.len()) };
        Ok(())
    }

    unsafe fn write(&self, to: Address, bytes: &[u8], _: &Queue) -> Result<(), Error> {
        // SAFETY: the caller says that the range is mapped and not otherwise in use.
        unsafe { ptr::copy(bytes.as_ptr(), pointer(to).cast(), bytes.len()) };
        Ok(())
    }
}

impl Share for Host {
    fn uuid(&self) -> Result<DeviceUuid, DriverError> {
        Ok(DeviceUuid::HOST)
    }

    fn ensure_exportable(&self, _: &[Handle]) -> Result<(), Error> {
        Ok(())
    }

    unsafe fn export(&self, chunk: Handle) -> Result<ChunkFile<OwnedFd>, DriverError> {
        Ok(ChunkFile { file: fcntl_dupfd_cloexec(&self.file, 0).map_err(failure("dup"))?, offset: chunk.0 })
    }

    fn ensure_reachable(&self, _: DeviceUuid) -> Result<(), Error> {
        Err(SharingError::Unreachable("it is on a GPU, and the importing heap is a host heap").into())
    }

    unsafe fn map_imported(
        &self,
        address: Address,
        chunk_size: u64,
        chunks: &[ChunkFile<BorrowedFd>],
    ) -> Result<(), DriverError> {
        // SAFETY: the caller says that the range is reserved and unmapped.
        unsafe { map_all(address, chunk_size, chunks) }
    }
}
