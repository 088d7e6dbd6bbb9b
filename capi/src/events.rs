//! Listening to a heap's memory come and go.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use vmheap::{Event, EventKind, Subscription};

use self::vmheap_event_kind::*;
use crate::arguments::answer;
use crate::handles::{Kind, Table};
use crate::heap::{HEAPS, vmheap_heap};
use crate::status::{Failure, run, vmheap_status};

/// Keeps a function listening.
pub struct vmheap_listener;

static LISTENERS: Table<vmheap_listener, Subscription> = Table::new(Kind::Listener);

/// What happened. Ignore a kind that you do not know.
#[repr(u32)]
pub enum vmheap_event_kind {
    /// A block was allocated.
    VMHEAP_EVENT_ALLOCATE = 0,
    /// A block was freed.
    VMHEAP_EVENT_FREE = 1,
    /// A freed block's memory can be used again: at once, or when its streams and graphs are done.
    VMHEAP_EVENT_REUSABLE = 2,
    /// A chunk of physical memory was taken from the driver.
    VMHEAP_EVENT_RESERVE = 3,
    /// A chunk was given back.
    VMHEAP_EVENT_RELEASE = 4,
    /// A chunk was mapped at an address. For a time it may have several.
    VMHEAP_EVENT_MAP = 5,
    /// A chunk was unmapped from an address.
    VMHEAP_EVENT_UNMAP = 6,
    /// A movable block was given another address.
    VMHEAP_EVENT_MOVE = 7,
}

/// Something that happened in a heap. It is valid only during the call that it is passed to.
#[repr(C)]
pub struct vmheap_event {
    /// What.
    pub kind: vmheap_event_kind,
    /// Where, or 0.
    pub address: u64,
    /// The rounded size.
    pub size: u64,
    /// For an allocation or a free, the size before rounding.
    pub requested: u64,
    /// The `vmheap_stream_id` of the stream concerned, or 0.
    pub stream: u64,
    /// The `vmheap_pool_id` of the pool concerned.
    pub pool: u64,
    /// For a move, the block's address before.
    pub from: u64,
}

fn translate(event: &Event) -> Option<vmheap_event> {
    let (kind, requested) = match event.kind {
        EventKind::Allocate { requested, .. } => (VMHEAP_EVENT_ALLOCATE, requested),
        EventKind::Free { requested, .. } => (VMHEAP_EVENT_FREE, requested),
        EventKind::Reusable => (VMHEAP_EVENT_REUSABLE, 0),
        EventKind::Reserve => (VMHEAP_EVENT_RESERVE, 0),
        EventKind::Release => (VMHEAP_EVENT_RELEASE, 0),
        EventKind::Map => (VMHEAP_EVENT_MAP, 0),
        EventKind::Unmap => (VMHEAP_EVENT_UNMAP, 0),
        EventKind::Move { .. } => (VMHEAP_EVENT_MOVE, 0),
        _ => return None,
    };
    let from = if let EventKind::Move { from, .. } = event.kind { from } else { 0 };
    let (size, stream) = (event.size.unsigned_abs(), event.stream.unwrap_or(0));
    Some(vmheap_event { kind, address: event.address, size, requested, stream, pool: event.pool, from })
}

/// Calls `hear` with each later event, in order and one at a time, on whichever thread finds events waiting.
/// It may call the library. Allocation is slower while anything listens.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_listen(
    heap: *mut vmheap_heap,
    hear: Option<extern "C" fn(event: &vmheap_event, context: *mut c_void)>,
    context: *mut c_void,
    listener: Option<&mut MaybeUninit<*mut vmheap_listener>>,
) -> vmheap_status {
    answer(listener, || {
        let hear = hear.ok_or_else(|| Failure::null("function to call"))?;
        let context = context.expose_provenance();
        LISTENERS.insert(HEAPS.borrow(heap)?.heap.listen(move |event| {
            if let Some(event) = translate(event) {
                hear(&event, std::ptr::with_exposed_provenance_mut(context));
            }
        })?)
    })
}

/// Ends the listening. Another thread that is in a call to the heap may still deliver earlier events, so
/// keep the `context` until such calls have returned.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_listener_destroy(listener: *mut vmheap_listener) -> vmheap_status {
    run(|| LISTENERS.remove(listener).map(drop))
}
