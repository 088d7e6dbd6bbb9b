//! Everything that C holds, by handle.
//!
//! The lock covers a look-up and no more. Nothing calls a heap under it, nor drops what might: a heap may
//! wait for the device, or run a listener that calls back.

use std::cell::Cell;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use foldhash::HashMap;
use vmheap::{Block, Capture, Checkpoint, Graph, NoCompact, Stream, Subscription};

use crate::block::vmheap_block;
use crate::compaction::vmheap_guard;
use crate::events::vmheap_listener;
use crate::graph::{vmheap_capture, vmheap_graph};
use crate::heap::{HeapEntry, vmheap_heap};
use crate::pool::{PoolEntry, vmheap_checkpoint, vmheap_pool};
use crate::recorder::{RecorderEntry, vmheap_recorder};
use crate::status::vmheap_status::VMHEAP_UNKNOWN_POINTER;
use crate::status::{Failure, Result};
use crate::stream::vmheap_stream;

/// Handles start here, where no address is and no small integer.
const FIRST_HANDLE: usize = 0x766d << 48;

/// An opaque C type, and what its handles stand for.
pub(crate) trait Kind {
    type Object;
    const NAME: &str;
    fn table(registry: &mut Registry) -> &mut HashMap<usize, Self::Object>;
}

macro_rules! registry {
    ($($name:ident: $kind:ty => $object:ty,)*) => {
        #[derive(Default)]
        pub(crate) struct Registry {
            issued: usize,
            $($name: HashMap<usize, $object>,)*
        }

        impl Registry {
            fn shrink(&mut self) {
                $(self.$name.shrink_to_fit();)*
            }
        }

        $(impl Kind for $kind {
            type Object = $object;
            const NAME: &str = stringify!($name);
            fn table(registry: &mut Registry) -> &mut HashMap<usize, $object> {
                &mut registry.$name
            }
        })*
    };
}

registry! {
    heap: vmheap_heap => HeapEntry,
    stream: vmheap_stream => Stream,
    block: vmheap_block => Arc<Block>,
    pool: vmheap_pool => PoolEntry,
    checkpoint: vmheap_checkpoint => (PoolEntry, Arc<Checkpoint>),
    capture: vmheap_capture => Capture,
    graph: vmheap_graph => Arc<Graph>,
    guard: vmheap_guard => NoCompact,
    listener: vmheap_listener => Subscription,
    recorder: vmheap_recorder => RecorderEntry,
}

#[cold]
fn unknown<K: Kind>(handle: *const K) -> Failure {
    if handle.is_null() {
        return Failure::null(K::NAME);
    }
    let message = format!("{handle:p} is no live {}: it is gone already, or never was one", K::NAME);
    Failure::new(VMHEAP_UNKNOWN_POINTER, message)
}

impl Registry {
    #[inline]
    pub(crate) fn find<K: Kind>(&mut self, handle: *const K) -> Result<&mut K::Object> {
        K::table(self).get_mut(&handle.addr()).ok_or_else(|| unknown(handle))
    }
}

static REGISTRY: LazyLock<Mutex<Registry>> = LazyLock::new(|| {
    // A child must not inherit the lock from a thread that it does not inherit.
    thread_local!(static HELD: Cell<Option<MutexGuard<'static, Registry>>> = const { Cell::new(None) });
    extern "C" fn before_fork() {
        let _ = HELD.try_with(|held| held.set(Some(lock())));
    }
    extern "C" fn after_fork() {
        let _ = HELD.try_with(Cell::take);
    }
    // SAFETY: the handlers are plain functions in a library that is never unloaded.
    unsafe { libc::pthread_atfork(Some(before_fork), Some(after_fork), Some(after_fork)) };
    Mutex::default()
});

#[inline]
pub(crate) fn lock() -> MutexGuard<'static, Registry> {
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn add<K: Kind>(object: K::Object) -> *mut K {
    let mut registry = lock();
    registry.issued += 1;
    let handle = FIRST_HANDLE + registry.issued * 16;
    K::table(&mut registry).insert(handle, object);
    std::ptr::without_provenance_mut(handle)
}

pub(crate) fn get<K: Kind<Object: Clone>>(handle: *const K) -> Result<K::Object> {
    lock().find(handle).cloned()
}

pub(crate) fn take<K: Kind>(handle: *const K) -> Result<K::Object> {
    let mut registry = lock();
    let object = K::table(&mut registry).remove(&handle.addr()).ok_or_else(|| unknown(handle))?;
    // A map points into the middle of its memory, so a leak checker would report even an empty one as lost.
    if registry.heap.is_empty() {
        registry.shrink();
    }
    Ok(object)
}
