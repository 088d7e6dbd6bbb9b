//! What libraries other than PyTorch need of the shared heaps, and finding any heap's stream for a CUDA handle.
//!
//! Those libraries do not announce their captures, and RMM names a stream at each free. Both cost driver calls to
//! allow for, so they have calls of their own, and `vmheap_device_alloc` and `vmheap_device_free` stay as fast as they can be.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use vmheap::{Backend, CaptureStatus, Error, Stream};

use crate::arguments::answer;
use crate::device::{SharedHeap, alloc_shared, vmheap_cuda_stream, with_owner};
use crate::heap::{HEAPS, vmheap_heap};
use crate::status::vmheap_status::VMHEAP_WRONG_STATE;
use crate::status::{Failure, run, vmheap_status};
use crate::stream::{STREAMS, vmheap_stream};

/// `CU_STREAM_PER_THREAD`, which means a different stream on each thread.
const PER_THREAD_HANDLE: usize = 2;

const UNANNOUNCED_CAPTURE: &str = "cannot allocate on a stream that is being captured into a CUDA graph which vmheap \
    was not told of, since its replays would use freed memory; allocate before the capture begins, or capture with \
    torch.cuda.graph";

/// A new handle to the heap's stream for a `CUstream` or `cudaStream_t` of its GPU. The heap adopts each CUDA stream
/// once, however often it is named. Give the handle up with `vmheap_stream_destroy`, and do not retire it.
///
/// Unless it is `permanent`, the CUDA stream may be destroyed without notice, even before the blocks that were
/// allocated, moved or pinned on it. On a heap with no GPU, null is the default stream and anything else an error.
///
/// # Safety
/// The CUDA stream lives as `vmheap_cuda_stream` says, and during the calls that the handle is passed to.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmheap_stream_of(
    heap: *mut vmheap_heap,
    cuda_stream: *mut c_void,
    permanent: bool,
    stream: Option<&mut MaybeUninit<*mut vmheap_stream>>,
) -> vmheap_status {
    answer(stream, || {
        let entry = HEAPS.borrow(heap)?;
        let device = entry.heap.device();
        if device.backend != Backend::Cuda {
            if cuda_stream.is_null() {
                return STREAMS.insert(entry.heap.default_stream().clone());
            }
            let message =
                format!("the heap is not on a GPU, so it cannot use the CUDA stream {cuda_stream:p}");
            return Err(Error::InvalidArgument(message).into());
        }
        let streams = match &entry.streams {
            Some(own) => own,
            None => &SharedHeap::of(device.ordinal)?.streams,
        };
        let raw = vmheap_cuda_stream { handle: cuda_stream, device: device.ordinal, permanent };
        // SAFETY: the caller vouches for the stream.
        STREAMS.insert(streams.get(unsafe { raw.into_raw() })?.into_owned())
    })
}

/// `vmheap_device_alloc` for a library that does not announce its captures. If the stream is being captured and
/// nobody has called `vmheap_device_route_capture`, it is `VMHEAP_WRONG_STATE`: the heap could not keep the
/// memory for the graph.
///
/// Outside a capture it ignores routes. A route's pool is another framework's, which may free or discard all that is in it.
///
/// # Safety
/// The stream lives as `vmheap_cuda_stream` says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmheap_device_alloc_checked(
    stream: vmheap_cuda_stream,
    size: u64,
    pointer: Option<&mut MaybeUninit<*mut c_void>>,
) -> vmheap_status {
    let allocate = |shared: &SharedHeap, stream: &Stream| match shared.heap.capture_status(stream)? {
        CaptureStatus::NotCaptured => Ok(shared.heap.on(stream).alloc_raw(size)?),
        CaptureStatus::Announced => Ok(shared.router.allocate(stream, |on| on.alloc_raw(size))?),
        CaptureStatus::Unannounced => Err(Failure::new(VMHEAP_WRONG_STATE, UNANNOUNCED_CAPTURE)),
    };
    // SAFETY: the caller vouches for the stream.
    unsafe { alloc_shared(stream, pointer, allocate) }
}

/// `vmheap_device_free` after the work so far on `stream`, as in `cudaFreeAsync`. That may be another stream than
/// the one that allocated the pointer, which may have been destroyed.
///
/// # Safety
/// The stream lives as `vmheap_cuda_stream` says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmheap_device_free_on(
    pointer: *mut c_void,
    stream: vmheap_cuda_stream,
) -> vmheap_status {
    let free = |owner: &SharedHeap, address| {
        let block = owner.heap.raw(address);
        // A new stream may have the handle of a destroyed one, and be taken for it here. That is safe: the memory
        // goes back to the dead stream, and reaches any other only after a fence on the whole device.
        let is_own_stream = stream.handle.addr() != PER_THREAD_HANDLE
            && stream.device == owner.heap.device().ordinal
            && owner.streams.handle_of(block.describe()?.stream) == Some(stream.handle);
        if !is_own_stream {
            // SAFETY: the caller vouches for the stream.
            block.finish_on(&*owner.streams.get(unsafe { stream.into_raw() })?)?;
        }
        block.free()
    };
    run(|| with_owner(pointer, free))
}
