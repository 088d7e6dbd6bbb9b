//! Captures and graphs.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;

use crate::arguments::answer;
use crate::heap::{on, vmheap_heap};
use crate::memory::block_at;
use crate::pool::vmheap_pool;
use crate::registry;
use crate::status::{run, vmheap_status};
use crate::stream::vmheap_stream;

/// An announced capture. While one is open, the heap only grows.
pub struct vmheap_capture;

/// The heap's side of a captured graph. Keep it for as long as the graph can be launched.
pub struct vmheap_graph;

/// Announces a capture, before the driver's begins. Until it ends, `stream` and the streams that join it
/// allocate from `pool`.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_capture_begin(
    pool: *mut vmheap_pool,
    stream: *mut vmheap_stream,
    capture: Option<&mut MaybeUninit<*mut vmheap_capture>>,
) -> vmheap_status {
    answer(capture, || {
        let entry = registry::get(pool)?;
        Ok(registry::add(on(entry.heap(), stream, |on| entry.pool.begin_capture(on.stream()))?))
    })
}

/// Says that the driver's capture has ended, well or badly, and exchanges the handle for a graph's.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_capture_end(
    capture: *mut vmheap_capture,
    graph: Option<&mut MaybeUninit<*mut vmheap_graph>>,
) -> vmheap_status {
    answer(graph, || Ok(registry::add(Arc::new(registry::take(capture)?.end()))))
}

/// Holds the memory of a live pointer from outside the capture for the graph's life, even once it is freed.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_graph_keep(
    graph: *mut vmheap_graph,
    heap: *mut vmheap_heap,
    pointer: *mut c_void,
) -> vmheap_status {
    run(|| Ok(registry::get(graph)?.keep(&*block_at(heap, pointer)?)?))
}

/// Waits for the device, since a launch may be running, and lets go of the graph's memory.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_graph_destroy(graph: *mut vmheap_graph) -> vmheap_status {
    run(|| registry::take(graph).map(drop))
}
