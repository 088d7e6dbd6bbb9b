//! The named pools of the shared heaps, and the routes that send allocations to them. `PoolRouter` has the
//! rules.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use vmheap::{PoolName, Stream};

use crate::arguments::answer;
use crate::device::{SharedHeap, vmheap_cuda_stream};
use crate::pool::{POOLS, PoolEntry, vmheap_pool};
use crate::status::{Failure, Result, run, vmheap_status};

/// What a framework calls a pool. All zeros is the default pool.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct vmheap_pool_name {
    /// The first half.
    pub first: u64,
    /// The second half.
    pub second: u64,
}

/// Decides which allocations a route takes. Its functions may run on any thread, on several at once, and
/// must not call the library.
#[repr(C)]
pub struct vmheap_filter {
    /// Whether to take an allocation on this stream. It runs on the allocating thread.
    pub takes: Option<extern "C" fn(context: *mut c_void, cuda_stream: *mut c_void) -> bool>,
    /// Called once when the filter is no longer needed, also if the call that was given it fails. May be null.
    pub destroy: Option<extern "C" fn(context: *mut c_void)>,
    /// Passed to both.
    pub context: *mut c_void,
}

/// A filter that the library has taken over.
struct OwnedFilter(vmheap_filter);

// SAFETY: the context goes only to the filter's own functions, which may run on any thread.
unsafe impl Send for OwnedFilter {}
// SAFETY: they may also run on several at once.
unsafe impl Sync for OwnedFilter {}

impl OwnedFilter {
    fn into_function(self) -> Result<impl Fn(&Stream) -> bool + Send + Sync> {
        let takes = self.0.takes.ok_or_else(|| Failure::null("filter's function"))?;
        Ok(move |stream: &Stream| takes(self.context(), stream.as_raw().unwrap_or_default()))
    }

    fn context(&self) -> *mut c_void {
        self.0.context
    }
}

impl Drop for OwnedFilter {
    fn drop(&mut self) {
        if let Some(destroy) = self.0.destroy {
            destroy(self.0.context);
        }
    }
}

impl From<vmheap_pool_name> for PoolName {
    fn from(name: vmheap_pool_name) -> Self {
        Self(name.first, name.second)
    }
}

impl From<PoolName> for vmheap_pool_name {
    fn from(PoolName(first, second): PoolName) -> Self {
        Self { first, second }
    }
}

/// Adds a user to a named pool, which is made if it has none.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_device_pool_acquire(device: u32, name: vmheap_pool_name) -> vmheap_status {
    run(|| Ok(SharedHeap::of(device)?.router.acquire(name.into())?))
}

/// Removes a user, and never waits. After the last, the pool's free memory comes back at a trim or when it is
/// needed. Its pointers stay valid.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_device_pool_release(device: u32, name: vmheap_pool_name) -> vmheap_status {
    run(|| Ok(SharedHeap::of(device)?.router.release(name.into())?))
}

/// How many users the pool has, which is 0 if there is no such pool.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_device_pool_users(
    device: u32,
    name: vmheap_pool_name,
    users: Option<&mut MaybeUninit<u32>>,
) -> vmheap_status {
    answer(users, || Ok(SharedHeap::of(device)?.router.users(name.into())?))
}

/// Sets whether an allocation that no route takes may use this pool once all else has failed.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_device_pool_set_fallback(
    device: u32,
    name: vmheap_pool_name,
    is_fallback: bool,
) -> vmheap_status {
    run(|| Ok(SharedHeap::of(device)?.router.set_fallback(name.into(), is_fallback)?))
}

/// A new handle to a named pool, for the calls that take one. Give it up with `vmheap_pool_destroy`.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_device_pool(
    device: u32,
    name: vmheap_pool_name,
    pool: Option<&mut MaybeUninit<*mut vmheap_pool>>,
) -> vmheap_status {
    answer(pool, || {
        let shared = SharedHeap::of(device)?;
        POOLS.insert(PoolEntry::new(shared.router.pool(name.into())?, shared.handle()))
    })
}

/// The name of the pool that the shared heap's spans and events know by `id`, or all zeros if it has none.
/// A listener may call this.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_device_pool_of_id(
    device: u32,
    id: u64,
    name: Option<&mut MaybeUninit<vmheap_pool_name>>,
) -> vmheap_status {
    answer(name, || Ok(SharedHeap::of(device)?.router.name_of(id).map(Into::into).unwrap_or_default()))
}

/// Calls `visit` with each pool that has users, and the physical bytes that it holds. It may call the library.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_device_visit_pools(
    device: u32,
    visit: Option<extern "C" fn(name: vmheap_pool_name, reserved_bytes: u64, context: *mut c_void)>,
    context: *mut c_void,
) -> vmheap_status {
    run(|| {
        let visit = visit.ok_or_else(|| Failure::null("function to call"))?;
        for (name, pool) in SharedHeap::of(device)?.router.pools()? {
            visit(name.into(), pool.memory_reserved(), context);
        }
        Ok(())
    })
}

/// Adds a user to the pool, and sends it what `filter` takes until `vmheap_device_route_end`. The newest
/// route that takes an allocation wins. `current` is the caller's stream, and gives the GPU.
///
/// # Safety
/// The stream lives as `vmheap_cuda_stream` says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmheap_device_route_begin(
    current: vmheap_cuda_stream,
    name: vmheap_pool_name,
    filter: vmheap_filter,
) -> vmheap_status {
    run(|| {
        let (filter, shared) = (OwnedFilter(filter).into_function()?, SharedHeap::of(current.device)?);
        // SAFETY: the caller vouches for the stream.
        let current = shared.streams.get(unsafe { current.into_raw() })?;
        Ok(shared.router.begin(name.into(), &current, filter)?)
    })
}

/// `vmheap_device_route_begin` for a capture that is about to begin on `origin`, whose allocations it always
/// takes. If the capture fails, the route need not be ended nor the pool released: its memory comes back at
/// a trim, or when it is needed.
///
/// # Safety
/// The stream lives as `vmheap_cuda_stream` says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmheap_device_route_capture(
    origin: vmheap_cuda_stream,
    name: vmheap_pool_name,
    filter: vmheap_filter,
) -> vmheap_status {
    run(|| {
        let (filter, shared) = (OwnedFilter(filter).into_function()?, SharedHeap::of(origin.device)?);
        // SAFETY: the caller vouches for the stream.
        let origin = shared.streams.get(unsafe { origin.into_raw() })?;
        Ok(shared.router.begin_capture(name.into(), &origin, filter)?)
    })
}

/// Ends the calling thread's newest route to the pool or, if it has none, anybody's. The pool keeps the user.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_device_route_end(device: u32, name: vmheap_pool_name) -> vmheap_status {
    run(|| Ok(SharedHeap::of(device)?.router.end(name.into())?))
}

/// The pool that `vmheap_device_alloc` would choose for this stream now. A framework that serves some pools by
/// itself asks this first, so that all its routes keep one order.
///
/// # Safety
/// The stream lives as `vmheap_cuda_stream` says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmheap_device_routed_pool(
    stream: vmheap_cuda_stream,
    name: Option<&mut MaybeUninit<vmheap_pool_name>>,
) -> vmheap_status {
    answer(name, || {
        let shared = SharedHeap::of(stream.device)?;
        // SAFETY: the caller vouches for the stream.
        let stream = shared.streams.get(unsafe { stream.into_raw() })?;
        Ok(shared.router.routed_pool(&stream)?.map(Into::into).unwrap_or_default())
    })
}

/// Whether a route's capture is running on the GPU, or is about to begin on another thread.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_device_is_capturing(
    device: u32,
    is_capturing: Option<&mut MaybeUninit<bool>>,
) -> vmheap_status {
    answer(is_capturing, || Ok(SharedHeap::of(device)?.router.is_capturing()?))
}

/// Trims one pool, also after its last user has left. For the default pool's name it trims the whole heap,
/// and what failed captures have left. `released` is in bytes.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_device_trim(
    device: u32,
    name: vmheap_pool_name,
    released: Option<&mut MaybeUninit<u64>>,
) -> vmheap_status {
    answer(released, || {
        let router = &SharedHeap::of(device)?.router;
        Ok(match name.into() {
            PoolName(0, 0) => router.trim()?,
            name => router.trim_pool(name)?,
        })
    })
}
