//! Keeping physical memory in place for NCCL or a network card.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::IntoRawFd;

use vmheap::Registration;

use crate::arguments::{Growing, answer, answer_struct};
use crate::device::with_owner;
use crate::handles::{Kind, Table};
use crate::heap::{HEAPS, vmheap_heap};
use crate::memory::address_of;
use crate::status::{run, vmheap_status};

/// Keeps the same physical memory behind some bytes of a block.
pub struct vmheap_registration;

static REGISTRATIONS: Table<vmheap_registration, Registration> = Table::new(Kind::Registration);

/// The chunks under a registration. They lie side by side, and each is one physical allocation of the driver's.
#[repr(C)]
pub struct vmheap_chunks {
    /// Where the first begins, which is at or below the registered bytes.
    pub address: u64,
    /// The size of each.
    pub chunk_size: u64,
    /// How many there are.
    pub count: u64,
}

impl Growing for vmheap_chunks {
    const NAME: &str = "vmheap_chunks";
    const FIRST_SIZE: usize = 24;
}

/// Registers `size` bytes from `pointer`, anywhere within one live pointer or block. Call it before NCCL or a
/// network card registers them.
///
/// Until the registration is destroyed the block is not moved, its pool refuses to sleep, and its chunks are neither
/// remapped nor given back. If the block is freed meanwhile, its memory goes to nobody.
///
/// In a `vmheap_pool` the range may also span pointers and free memory, which go on being allocated and freed.
/// Every address of that pool then keeps its memory.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_register(
    heap: *mut vmheap_heap,
    pointer: *mut c_void,
    size: u64,
    registration: Option<&mut MaybeUninit<*mut vmheap_registration>>,
) -> vmheap_status {
    answer(registration, || {
        REGISTRATIONS.insert(HEAPS.borrow(heap)?.heap.register(address_of(pointer)?, size)?)
    })
}

/// `vmheap_register` on whichever shared heap has the bytes.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_device_register(
    pointer: *mut c_void,
    size: u64,
    registration: Option<&mut MaybeUninit<*mut vmheap_registration>>,
) -> vmheap_status {
    answer(registration, || {
        REGISTRATIONS.insert(with_owner(pointer, |owner, address| owner.heap.register(address, size))?)
    })
}

/// The chunks that the registered bytes touch.
///
/// # Safety
/// `chunks` has `chunks_size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmheap_registration_chunks(
    registration: *mut vmheap_registration,
    chunks: *mut vmheap_chunks,
    chunks_size: usize,
) -> vmheap_status {
    let read = || {
        let chunks = REGISTRATIONS.borrow(registration)?.chunks();
        Ok(vmheap_chunks { address: chunks.address, chunk_size: chunks.chunk_size, count: chunks.count })
    };
    // SAFETY: the caller vouches for the struct.
    unsafe { answer_struct(chunks, chunks_size, read) }
}

/// A new file descriptor for one of those chunks, as `cuMemImportFromShareableHandle` takes it, which the caller
/// closes. It is for a program that does not use vmheap. Keep the registration until that program has finished.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_registration_export_chunk(
    registration: *mut vmheap_registration,
    index: u64,
    descriptor: Option<&mut MaybeUninit<c_int>>,
) -> vmheap_status {
    answer(descriptor, || Ok(REGISTRATIONS.borrow(registration)?.export_chunk(index)?.into_raw_fd()))
}

/// Withdraws the registration. Call it after NCCL or the network card has deregistered the bytes.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_registration_destroy(registration: *mut vmheap_registration) -> vmheap_status {
    run(|| REGISTRATIONS.remove(registration).map(drop))
}
