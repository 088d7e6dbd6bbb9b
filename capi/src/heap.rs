//! Heaps, and what concerns no particular stream.

use std::mem::MaybeUninit;
use std::sync::Arc;

use vmheap::{AdoptedStreams, Backend, Config, Error, Heap, On, Pool, Stream};

use crate::arguments::{Growing, answer, read_struct};
use crate::handles::{Kind, Table};
use crate::log;
use crate::recorder::RecorderEntry;
use crate::status::{Failure, Result, run, vmheap_status};
use crate::stream::{STREAMS, vmheap_stream};

/// The memory of one device.
pub struct vmheap_heap;

pub(crate) static HEAPS: Table<vmheap_heap, HeapEntry> = Table::new(Kind::Heap);

pub(crate) struct HeapEntry {
    pub(crate) heap: Heap,
    /// The CUDA streams that it has been asked about. `None` for a GPU's shared heap, whose `SharedHeap` has them.
    pub(crate) streams: Option<Arc<AdoptedStreams>>,
    /// For a handle from `vmheap_pool_as_heap`, where it allocates and makes room.
    pool: Option<Pool>,
    /// The process's frameworks share it, so none of them may destroy it.
    is_shared: bool,
    /// The one that `FLAGS_vmm_record_dir` asks for.
    pub(crate) recorder: Option<RecorderEntry>,
}

impl HeapEntry {
    fn private(heap: Heap) -> Result<Self> {
        let streams = Some(Arc::new(AdoptedStreams::new(&heap)));
        Ok(Self {
            recorder: RecorderEntry::if_configured(&heap)?,
            heap,
            streams,
            pool: None,
            is_shared: false,
        })
    }

    pub(crate) fn shared(heap: Heap) -> Result<Self> {
        Ok(Self {
            recorder: RecorderEntry::if_configured(&heap)?,
            heap,
            streams: None,
            pool: None,
            is_shared: true,
        })
    }

    /// Another entry for the same heap, which works in `pool` and owns no pointers.
    pub(crate) fn in_pool(&self, pool: Pool) -> Self {
        let (heap, streams) = (self.heap.clone(), self.streams.clone());
        Self { heap, streams, pool: Some(pool), is_shared: false, recorder: None }
    }

    #[inline]
    fn with_stream<T>(
        &self,
        stream: *const vmheap_stream,
        call: impl FnOnce(&Stream) -> vmheap::Result<T>,
    ) -> Result<T> {
        if stream.is_null() {
            Ok(call(self.heap.default_stream())?)
        } else {
            Ok(call(&*STREAMS.borrow(stream)?)?)
        }
    }
}

impl Drop for HeapEntry {
    /// This runs after every call that raced with the destroy, so their pointers are freed too.
    fn drop(&mut self) {
        if self.pool.is_none() {
            self.heap.free_all_raw();
        }
    }
}

/// A GPU.
pub const VMHEAP_BACKEND_CUDA: u32 = 0;
/// Real host memory, with modelled streams.
pub const VMHEAP_BACKEND_HOST: u32 = 1;
/// No memory behind the addresses. It decides as the host backend does.
pub const VMHEAP_BACKEND_SIM: u32 = 2;

/// The program may use a block on the default stream without saying so, as PyTorch's FSDP2 does.
pub const VMHEAP_UNDECLARED_USES: u64 = 1;

/// Whatever is right under PyTorch's allocator is right on this heap. Freed memory changes stream, or is
/// unmapped, only after all work that could have used it, declared or not.
pub const VMHEAP_PYTORCH_SEMANTICS: u64 = 4;

/// What to make a heap on. All zeros is GPU 0, with its legacy stream as the default.
#[repr(C)]
#[derive(Default)]
pub struct vmheap_options {
    /// One of `VMHEAP_BACKEND_*`.
    pub backend: u32,
    /// The GPU's number. It is ignored if there is a `default_stream`, and by the other backends.
    pub device: u32,
    /// On a GPU, the heap's default stream. Null is the legacy stream, and the other backends' only choice.
    pub default_stream: *const vmheap_stream,
    /// Bytes that the heap may reserve. 0 is the whole GPU, or 80 GiB on the other backends.
    pub capacity: u64,
    /// Bits that turn features on: `VMHEAP_UNDECLARED_USES` and `VMHEAP_PYTORCH_SEMANTICS`.
    pub features: u64,
}

impl Growing for vmheap_options {
    const NAME: &str = "vmheap_options";
    const FIRST_SIZE: usize = 32;
}

/// Makes a call with `stream`, or with the heap's default stream if that is null.
#[inline]
pub(crate) fn with_stream<T>(
    heap: *const vmheap_heap,
    stream: *const vmheap_stream,
    call: impl FnOnce(&Heap, &Stream) -> vmheap::Result<T>,
) -> Result<T> {
    let entry = HEAPS.borrow(heap)?;
    entry.with_stream(stream, |stream| call(&entry.heap, stream))
}

/// `with_stream`, for the calls of `Heap::on`.
#[inline]
pub(crate) fn on<T>(
    heap: *const vmheap_heap,
    stream: *const vmheap_stream,
    call: impl FnOnce(On) -> vmheap::Result<T>,
) -> Result<T> {
    let entry = HEAPS.borrow(heap)?;
    entry.with_stream(stream, |stream| match &entry.pool {
        None => call(entry.heap.on(stream)),
        Some(pool) => call(pool.on(stream)),
    })
}

pub(crate) fn create(options: &vmheap_options) -> Result<Heap> {
    if options.features & !(VMHEAP_UNDECLARED_USES | VMHEAP_PYTORCH_SEMANTICS) != 0 {
        let message = format!("the options' features, {:#x}, include unknown bits", options.features);
        return Err(Error::InvalidArgument(message).into());
    }
    log::subscribe();
    let mut config = Config::from_env().map_err(Error::from)?;
    config.capacity = Some(options.capacity).filter(|&bytes| bytes > 0);
    config.undeclared_uses = options.features & VMHEAP_UNDECLARED_USES != 0;
    config.pytorch_semantics = options.features & VMHEAP_PYTORCH_SEMANTICS != 0;
    Ok(match (options.backend, options.default_stream.is_null()) {
        (VMHEAP_BACKEND_CUDA, true) => Heap::cuda(Stream::cuda_legacy(options.device)?, config),
        (VMHEAP_BACKEND_CUDA, false) => Heap::cuda(STREAMS.borrow(options.default_stream)?.clone(), config),
        (VMHEAP_BACKEND_HOST, true) => Heap::host(config),
        (VMHEAP_BACKEND_SIM, true) => Heap::sim(config),
        (VMHEAP_BACKEND_HOST | VMHEAP_BACKEND_SIM, false) => Err(Error::ForeignStream),
        (other, _) => {
            Err(Error::InvalidArgument(format!("backend {other} is none of the VMHEAP_BACKEND_* values")))
        }
    }?)
}

/// Makes a heap, tuned by the `FLAGS_*` variables.
///
/// # Safety
/// `options` has `options_size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmheap_heap_create(
    options: *const vmheap_options,
    options_size: usize,
    heap: Option<&mut MaybeUninit<*mut vmheap_heap>>,
) -> vmheap_status {
    answer(heap, || {
        // SAFETY: the caller vouches for the bytes, and the options are only numbers and a handle.
        let heap = create(&unsafe { read_struct(options, options_size) }?)?;
        HEAPS.insert(HeapEntry::private(heap)?)
    })
}

/// Frees every pointer of the heap. Its memory goes back once its blocks, pools and graphs are gone too.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_heap_destroy(heap: *mut vmheap_heap) -> vmheap_status {
    run(|| {
        if HEAPS.borrow(heap)?.is_shared {
            return Err(Error::InvalidArgument("a GPU's shared heap cannot be destroyed".into()).into());
        }
        HEAPS.remove(heap).map(drop)
    })
}

/// What the heap runs on: one of `VMHEAP_BACKEND_*`, and the number of its GPU or else 0.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_heap_device(
    heap: *mut vmheap_heap,
    backend: Option<&mut MaybeUninit<u32>>,
    device: Option<&mut MaybeUninit<u32>>,
) -> vmheap_status {
    answer(device, || {
        let backend = backend.ok_or_else(|| Failure::null("pointer for the backend"))?;
        let device = HEAPS.borrow(heap)?.heap.device();
        backend.write(match device.backend {
            Backend::Cuda => VMHEAP_BACKEND_CUDA,
            Backend::Host => VMHEAP_BACKEND_HOST,
            _ => VMHEAP_BACKEND_SIM,
        });
        Ok(device.ordinal)
    })
}

/// Makes a stream on the heap's device: a non-blocking CUDA stream, or a modelled one.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_stream_create(
    heap: *mut vmheap_heap,
    stream: Option<&mut MaybeUninit<*mut vmheap_stream>>,
) -> vmheap_status {
    answer(stream, || STREAMS.insert(HEAPS.borrow(heap)?.heap.new_stream()?))
}

/// Waits for the wholly free chunks and gives them back to the driver. `released` is in bytes.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_trim(
    heap: *mut vmheap_heap,
    released: Option<&mut MaybeUninit<u64>>,
) -> vmheap_status {
    answer(released, || Ok(HEAPS.borrow(heap)?.heap.trim()?))
}

/// Caps the capacity at a fraction of the device, from 0 to 1. Memory that is already reserved stays so
/// until `vmheap_trim`.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_set_memory_fraction(heap: *mut vmheap_heap, fraction: f64) -> vmheap_status {
    run(|| Ok(HEAPS.borrow(heap)?.heap.set_memory_fraction(fraction)?))
}

/// The most bytes that the heap may reserve.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_capacity(
    heap: *mut vmheap_heap,
    bytes: Option<&mut MaybeUninit<u64>>,
) -> vmheap_status {
    answer(bytes, || Ok(HEAPS.borrow(heap)?.heap.capacity()))
}

/// Lets GPU number `peer` read and write all the heap's memory. The runtime's peer access does not cover it.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_allow_peer(heap: *mut vmheap_heap, peer: u32) -> vmheap_status {
    run(|| Ok(HEAPS.borrow(heap)?.heap.allow_peer(peer)?))
}

/// Says that a training step or a request has ended. Recorders note it. The heap itself finds the ends of
/// steps without it.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_mark_step(heap: *mut vmheap_heap) -> vmheap_status {
    run(|| HEAPS.borrow(heap).map(|entry| entry.heap.mark_step()))
}

/// Recounts the heap's books. If they are wrong, that is `VMHEAP_INTERNAL_ERROR`.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_validate(heap: *mut vmheap_heap) -> vmheap_status {
    run(|| Ok(HEAPS.borrow(heap)?.heap.validate()?))
}
