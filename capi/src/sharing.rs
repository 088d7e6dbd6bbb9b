//! Sharing a block with another process.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use vmheap::{Error, ImportCounts, Imported, ShareHandle};

use crate::arguments::{Growing, answer, answer_struct};
use crate::block::{BLOCKS, vmheap_block};
use crate::device::with_owner;
use crate::handles::{Kind, Table};
use crate::heap::{HEAPS, vmheap_heap};
use crate::memory::address_of;
use crate::status::{Failure, Result, run, vmheap_status};

/// How many bytes a `vmheap_share_handle` has.
pub const VMHEAP_SHARE_HANDLE_SIZE: usize = 128;

/// What another process needs to import a block. Send it the bytes by any means. They are a secret: any process
/// of the same user that has them can read and write the block.
#[repr(C)]
pub struct vmheap_share_handle {
    /// Equal exactly for the same export of the same block.
    pub bytes: [u8; VMHEAP_SHARE_HANDLE_SIZE],
}

impl From<ShareHandle> for vmheap_share_handle {
    fn from(handle: ShareHandle) -> Self {
        Self { bytes: handle.to_bytes() }
    }
}

/// The imports of one export. Each call of `vmheap_import` counts once.
#[repr(C)]
pub struct vmheap_import_counts {
    /// Those that other processes hold now.
    pub open: u64,
    /// Those, in all, whose process ended without closing them.
    pub abandoned: u64,
}

impl Growing for vmheap_import_counts {
    const NAME: &str = "vmheap_import_counts";
    const FIRST_SIZE: usize = 16;
}

impl vmheap_import_counts {
    fn new(counts: Option<ImportCounts>) -> Result<Self> {
        let counts = counts.ok_or_else(|| Error::InvalidArgument("the block is not exported".into()))?;
        Ok(Self { open: counts.open, abandoned: counts.abandoned })
    }
}

/// Another process's block, mapped into this one. It stays valid whatever becomes of the block or the exporter.
pub struct vmheap_imported;

static IMPORTS: Table<vmheap_imported, Imported> = Table::new(Kind::Import);

/// # Safety
/// `handle` is null, or points to `size` bytes.
unsafe fn read_handle(handle: *const c_void, size: usize) -> Result<ShareHandle> {
    if handle.is_null() {
        return Err(Failure::null("pointer to the share handle"));
    }
    // SAFETY: the caller vouches for it.
    Ok(ShareHandle::from_bytes(unsafe { std::slice::from_raw_parts(handle.cast(), size) })?)
}

/// Lets processes of the same user that are given the handle import a live pointer, until that is freed or the
/// export is withdrawn. Exporting it again meanwhile gives equal bytes.
///
/// It first waits for the work on the pointer's own stream and on those recorded on it, unless the heap has
/// `VMHEAP_PYTORCH_SEMANTICS`. The pointer may be freed while another process still uses it: its memory is reused
/// once that process has closed the import, or has died.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_export(
    heap: *mut vmheap_heap,
    pointer: *mut c_void,
    handle: Option<&mut MaybeUninit<vmheap_share_handle>>,
) -> vmheap_status {
    answer(handle, || Ok(HEAPS.borrow(heap)?.heap.raw(address_of(pointer)?).export()?.into()))
}

/// `vmheap_export` for a block.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_block_export(
    block: *mut vmheap_block,
    handle: Option<&mut MaybeUninit<vmheap_share_handle>>,
) -> vmheap_status {
    answer(handle, || Ok(BLOCKS.borrow(block)?.export()?.into()))
}

/// `vmheap_export` on whichever shared heap has the pointer.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_device_export(
    pointer: *mut c_void,
    handle: Option<&mut MaybeUninit<vmheap_share_handle>>,
) -> vmheap_status {
    answer(handle, || Ok(with_owner(pointer, |owner, address| owner.heap.raw(address).export())?.into()))
}

/// Makes a pointer's handle useless for good, if it has one. Imports that have been made stay valid.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_withdraw_export(heap: *mut vmheap_heap, pointer: *mut c_void) -> vmheap_status {
    run(|| Ok(HEAPS.borrow(heap)?.heap.raw(address_of(pointer)?).withdraw_export()?))
}

/// `vmheap_withdraw_export` for a block.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_block_withdraw_export(block: *mut vmheap_block) -> vmheap_status {
    run(|| Ok(BLOCKS.borrow(block)?.withdraw_export()?))
}

/// `vmheap_withdraw_export` on whichever shared heap has the pointer.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_device_withdraw_export(pointer: *mut c_void) -> vmheap_status {
    run(|| with_owner(pointer, |owner, address| owner.heap.raw(address).withdraw_export()))
}

/// What has become of the imports of an exported pointer.
///
/// # Safety
/// `counts` has `counts_size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmheap_get_import_counts(
    heap: *mut vmheap_heap,
    pointer: *mut c_void,
    counts: *mut vmheap_import_counts,
    counts_size: usize,
) -> vmheap_status {
    let read =
        || vmheap_import_counts::new(HEAPS.borrow(heap)?.heap.raw(address_of(pointer)?).import_counts()?);
    // SAFETY: the caller vouches for the struct.
    unsafe { answer_struct(counts, counts_size, read) }
}

/// `vmheap_get_import_counts` for a block.
///
/// # Safety
/// `counts` has `counts_size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmheap_block_import_counts(
    block: *mut vmheap_block,
    counts: *mut vmheap_import_counts,
    counts_size: usize,
) -> vmheap_status {
    let read = || vmheap_import_counts::new(BLOCKS.borrow(block)?.import_counts()?);
    // SAFETY: the caller vouches for the struct.
    unsafe { answer_struct(counts, counts_size, read) }
}

/// `vmheap_get_import_counts` on whichever shared heap has the pointer.
///
/// # Safety
/// `counts` has `counts_size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmheap_device_import_counts(
    pointer: *mut c_void,
    counts: *mut vmheap_import_counts,
    counts_size: usize,
) -> vmheap_status {
    let read = || {
        vmheap_import_counts::new(with_owner(pointer, |owner, address| {
            owner.heap.raw(address).import_counts()
        })?)
    };
    // SAFETY: the caller vouches for the struct.
    unsafe { answer_struct(counts, counts_size, read) }
}

/// The number that this process has for the GPU that an exported block is on. The exporter may know it by another.
///
/// # Safety
/// `handle` has `handle_size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmheap_share_handle_device(
    handle: *const c_void,
    handle_size: usize,
    device: Option<&mut MaybeUninit<u32>>,
) -> vmheap_status {
    // SAFETY: the caller vouches for the bytes.
    answer(device, || Ok(unsafe { read_handle(handle, handle_size) }?.device()?))
}

/// Maps the block of a `vmheap_share_handle`'s bytes for the heap's device. The block is on that device, or on one
/// to which it has peer access. It takes none of the heap's capacity. The exporter must be alive.
///
/// # Safety
/// `handle` has `handle_size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmheap_import(
    heap: *mut vmheap_heap,
    handle: *const c_void,
    handle_size: usize,
    imported: Option<&mut MaybeUninit<*mut vmheap_imported>>,
) -> vmheap_status {
    answer(imported, || {
        // SAFETY: the caller vouches for the bytes.
        let handle = unsafe { read_handle(handle, handle_size) }?;
        IMPORTS.insert(HEAPS.borrow(heap)?.heap.import(&handle)?)
    })
}

/// The block's first byte in this process.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_imported_pointer(
    imported: *mut vmheap_imported,
    pointer: Option<&mut MaybeUninit<*mut c_void>>,
) -> vmheap_status {
    answer(pointer, || Ok(IMPORTS.borrow(imported)?.as_ptr().cast()))
}

/// The size that the block was allocated with.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_imported_size(
    imported: *mut vmheap_imported,
    size: Option<&mut MaybeUninit<u64>>,
) -> vmheap_status {
    answer(size, || Ok(IMPORTS.borrow(imported)?.size()))
}

/// Waits for all work on the device, unmaps the block and tells the exporter. During a capture that is put off
/// until the heap's next import, close or trim.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_imported_close(imported: *mut vmheap_imported) -> vmheap_status {
    run(|| IMPORTS.remove(imported).map(drop))
}
