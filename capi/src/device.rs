//! The heap that a process's frameworks share on each GPU.
//!
//! A framework's allocator hook gets a CUDA stream and a size, and at a free only the pointer. These calls
//! take the same, and no handle. The heaps live as long as the process, so finding one is a plain load:
//! by the GPU's number for an allocation, and through `OWNER_HINTS` for a pointer.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock, PoisonError};

use vmheap::{AdoptedStreams, Error, Heap, PoolRouter, RawStream, Stream};

use crate::arguments::{answer, answer_struct};
use crate::heap::{self, HEAPS, HeapEntry, VMHEAP_PYTORCH_SEMANTICS, vmheap_heap, vmheap_options};
use crate::memory::{address_of, pointer_to, vmheap_block_info};
use crate::status::{Result, run, vmheap_status};
use crate::stream::{STREAMS, vmheap_stream};

const MAX_DEVICES: usize = 128;
/// `OWNER_HINTS` has an entry for each GiB of a 47-bit address space.
const HINT_SHIFT: u32 = 30;
const HINTS: usize = 1 << (47 - HINT_SHIFT);

static DEVICES: [OnceLock<SharedHeap>; MAX_DEVICES] = [const { OnceLock::new() }; MAX_DEVICES];

/// The GPU that last allocated in each GiB of addresses, so that a free locks no other GPU's heap. It is
/// only a hint: two heaps' address ranges can meet inside one GiB.
static OWNER_HINTS: [AtomicU8; HINTS] = [const { AtomicU8::new(0) }; HINTS];

pub(crate) struct SharedHeap {
    pub(crate) heap: Heap,
    pub(crate) streams: AdoptedStreams,
    pub(crate) router: PoolRouter,
    /// Its `vmheap_heap`, as a number.
    handle: usize,
}

/// A `CUstream` or `cudaStream_t` of a GPU's primary context. Null is the legacy default stream.
///
/// A stream that is not `permanent` must be valid during the call that it is passed to, until the pointers
/// that were recorded on it are freed, while a checkpoint holds a pointer of its, and until the first call
/// after a capture on it. It costs a few driver calls each time, since a new stream may have the handle of one
/// that was destroyed.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct vmheap_cuda_stream {
    /// The stream.
    pub handle: *mut c_void,
    /// The number of its GPU.
    pub device: u32,
    /// It is never destroyed.
    pub permanent: bool,
}

impl vmheap_cuda_stream {
    /// # Safety
    /// The stream lives as long as this type's documentation says.
    #[inline]
    pub(crate) unsafe fn into_raw(self) -> RawStream {
        // SAFETY: the caller vouches for it. The shared heaps fence the whole context, so they do not
        // touch a stream's handle merely because a block of its own is freed.
        unsafe {
            if self.permanent {
                RawStream::permanent(self.device, self.handle)
            } else {
                RawStream::transient(self.device, self.handle)
            }
        }
    }
}

impl SharedHeap {
    /// The heap of a GPU, which is made at its first use.
    #[inline]
    pub(crate) fn of(device: u32) -> Result<&'static Self> {
        match DEVICES.get(device as usize).and_then(OnceLock::get) {
            Some(shared) => Ok(shared),
            None => Self::open(device),
        }
    }

    #[cold]
    fn open(device: u32) -> Result<&'static Self> {
        static OPENING: Mutex<()> = Mutex::new(());
        let Some(place) = DEVICES.get(device as usize) else {
            let message = format!("no GPU {device}: the last that can be shared is {}", MAX_DEVICES - 1);
            return Err(Error::InvalidArgument(message).into());
        };
        let _opening = OPENING.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(shared) = place.get() {
            return Ok(shared);
        }
        let options = vmheap_options { device, features: VMHEAP_PYTORCH_SEMANTICS, ..Default::default() };
        let heap = heap::create(&options)?;
        let handle = HEAPS.insert(HeapEntry::shared(heap.clone())?)?.addr();
        let (streams, router) = (AdoptedStreams::new(&heap), PoolRouter::new(&heap));
        Ok(place.get_or_init(|| Self { heap, streams, router, handle }))
    }

    pub(crate) fn handle(&self) -> *mut vmheap_heap {
        std::ptr::without_provenance_mut(self.handle)
    }
}

#[inline]
fn owner_hint(address: u64) -> &'static AtomicU8 {
    &OWNER_HINTS[(address >> HINT_SHIFT) as usize % HINTS]
}

#[inline(always)]
fn note_owner(address: u64, device: u32) {
    // Writing only a change keeps the cache line shared between the GPUs' threads.
    if owner_hint(address).load(Relaxed) != device as u8 {
        owner_hint(address).store(device as u8, Relaxed);
    }
}

/// Makes a call about a pointer on the heap that has it. The others answer `UnknownAddress`.
#[inline(always)]
pub(crate) fn with_owner<T>(
    pointer: *const c_void,
    call: impl Fn(&SharedHeap, u64) -> vmheap::Result<T>,
) -> Result<T> {
    let address = address_of(pointer)?;
    if let Some(hinted) = DEVICES[usize::from(owner_hint(address).load(Relaxed))].get() {
        match call(hinted, address) {
            Ok(answer) => return Ok(answer),
            Err(Error::UnknownAddress(_)) => {}
            Err(error) => return Err(error.into()),
        }
    }
    search_for_owner(address, call)
}

#[cold]
fn search_for_owner<T>(address: u64, call: impl Fn(&SharedHeap, u64) -> vmheap::Result<T>) -> Result<T> {
    for shared in DEVICES.iter().filter_map(OnceLock::get) {
        match call(shared, address) {
            Err(Error::UnknownAddress(_)) => {}
            result => return Ok(result?),
        }
    }
    Err(Error::UnknownAddress(address).into())
}

/// The process's shared heap on GPU number `device`, for the calls that take a heap. It is made at its first
/// use, with `VMHEAP_PYTORCH_SEMANTICS`, and cannot be destroyed.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_device_heap(
    device: u32,
    heap: Option<&mut MaybeUninit<*mut vmheap_heap>>,
) -> vmheap_status {
    answer(heap, || Ok(SharedHeap::of(device)?.handle()))
}

/// `vmheap_alloc` on the shared heap of the stream's GPU, in the pool that a route chooses.
///
/// # Safety
/// The stream lives as `vmheap_cuda_stream` says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmheap_device_alloc(
    stream: vmheap_cuda_stream,
    size: u64,
    pointer: Option<&mut MaybeUninit<*mut c_void>>,
) -> vmheap_status {
    // SAFETY: the caller vouches for the stream.
    unsafe {
        alloc_shared(stream, pointer, |shared, stream| {
            Ok(shared.router.allocate(stream, |on| on.alloc_raw(size))?)
        })
    }
}

/// Finds the shared heap and its stream for `allocate`, and answers with the address that it gives.
///
/// # Safety
/// The stream lives as `vmheap_cuda_stream` says.
#[inline(always)]
pub(crate) unsafe fn alloc_shared(
    stream: vmheap_cuda_stream,
    pointer: Option<&mut MaybeUninit<*mut c_void>>,
    allocate: impl FnOnce(&SharedHeap, &Stream) -> Result<u64>,
) -> vmheap_status {
    answer(pointer, || {
        let (shared, device) = (SharedHeap::of(stream.device)?, stream.device);
        // SAFETY: the caller vouches for the stream.
        let stream = shared.streams.get(unsafe { stream.into_raw() })?;
        let address = allocate(shared, &stream)?;
        note_owner(address, device);
        Ok(pointer_to(address))
    })
}

/// `vmheap_free` on whichever shared heap has the pointer.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_device_free(pointer: *mut c_void) -> vmheap_status {
    run(|| with_owner(pointer, |owner, address| owner.heap.raw(address).free()))
}

/// `vmheap_record_stream` on whichever shared heap has the pointer. The stream may be of another GPU.
///
/// # Safety
/// The stream lives as `vmheap_cuda_stream` says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmheap_device_record_stream(
    pointer: *mut c_void,
    stream: vmheap_cuda_stream,
) -> vmheap_status {
    // SAFETY: the caller vouches for the stream.
    let stream = unsafe { stream.into_raw() };
    run(|| {
        with_owner(pointer, |owner, address| {
            owner.heap.raw(address).record_stream(&*owner.streams.get(stream)?)
        })
    })
}

/// `vmheap_describe` on whichever shared heap has the pointer.
///
/// # Safety
/// `info` has `info_size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmheap_device_describe(
    pointer: *mut c_void,
    info: *mut vmheap_block_info,
    info_size: usize,
) -> vmheap_status {
    let describe = |owner: &SharedHeap, address| {
        Ok(vmheap_block_info::new(&owner.heap, owner.heap.raw(address).describe()?))
    };
    // SAFETY: the caller vouches for the struct.
    unsafe { answer_struct(info, info_size, || with_owner(pointer, describe)) }
}

/// A new handle to the stream as its GPU's shared heap knows it, for the calls that take one. Give it up
/// with `vmheap_stream_destroy`, and do not retire it.
///
/// # Safety
/// The stream lives as `vmheap_cuda_stream` says, and during the calls that the handle is passed to.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmheap_device_stream(
    stream: vmheap_cuda_stream,
    handle: Option<&mut MaybeUninit<*mut vmheap_stream>>,
) -> vmheap_status {
    answer(handle, || {
        // SAFETY: the caller vouches for the stream.
        let adopted = SharedHeap::of(stream.device)?.streams.get(unsafe { stream.into_raw() })?;
        STREAMS.insert(adopted.into_owned())
    })
}

/// The CUDA stream that the shared heap's spans and events know by `id`. It is `VMHEAP_INVALID_ARGUMENT` if
/// the stream has been forgotten, as those that are not permanent eventually are. A listener may call this.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_device_stream_of_id(
    device: u32,
    id: u64,
    cuda_stream: Option<&mut MaybeUninit<*mut c_void>>,
) -> vmheap_status {
    answer(cuda_stream, || match SharedHeap::of(device)?.streams.handle_of(id) {
        Some(handle) => Ok(handle),
        None => {
            Err(Error::InvalidArgument(format!("the shared heap of GPU {device} knows no stream {id}"))
                .into())
        }
    })
}
