//! A heap's events, in PyTorch's terms.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use vmheap::{Event, EventKind, Heap, Subscription};

use crate::pickle::Item;

/// Keeps a heap's newest events for a [`TorchSnapshot`](crate::TorchSnapshot), until it is dropped. It keeps
/// the heap alive.
#[derive(Debug)]
#[must_use = "dropping it ends the history"]
pub struct MemoryHistory {
    pub(super) heap: Heap,
    log: Arc<Mutex<Log>>,
    _listening: Subscription,
}

impl MemoryHistory {
    /// Starts listening. Each of the `max_entries` takes 48 bytes, and a block makes three.
    pub fn start(heap: &Heap, max_entries: usize) -> vmheap::Result<Self> {
        let (capacity, default_stream) = (heap.capacity(), heap.default_stream().id());
        let log = Arc::new(Mutex::new(Log { max_entries, capacity, default_stream, ..Log::default() }));
        let listener = Arc::clone(&log);
        Ok(Self {
            heap: heap.clone(),
            log,
            _listening: heap.listen(move |event| listener.lock().note(event))?,
        })
    }

    pub(super) fn events_before(&self, sequence: u64) -> Vec<TorchEvent> {
        self.log.lock().events.iter().filter(|event| event.sequence < sequence).copied().collect()
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct TorchEvent {
    sequence: u64,
    action: &'static str,
    /// For `oom`, the device's free bytes.
    address: u64,
    size: u64,
    stream: u64,
}

impl TorchEvent {
    pub(super) fn item(&self) -> Item<'_> {
        Item::Dict(vec![
            ("action", Item::Text(self.action)),
            (if self.action == "oom" { "device_free" } else { "addr" }, Item::Int(self.address)),
            ("size", Item::Int(self.size)),
            ("stream", Item::Int(self.stream)),
            ("frames", Item::list([])),
        ])
    }
}

#[derive(Debug, Default)]
struct Log {
    events: VecDeque<TorchEvent>,
    max_entries: usize,
    capacity: u64,
    default_stream: u64,
    /// Unrounded sizes by address: PyTorch repeats them in events where the heap gives rounded ones.
    requested: HashMap<u64, u64>,
}

impl Log {
    fn note(&mut self, event: &Event) {
        let (address, rounded) = (event.address, event.size.unsigned_abs());
        match event.kind {
            EventKind::Allocate { requested, .. } => self.push_sized(event, "alloc", requested),
            EventKind::Free { requested, .. } => self.push_sized(event, "free_requested", requested),
            EventKind::Reusable => {
                let size = self.requested.remove(&address).unwrap_or(rounded);
                self.push(event, "free_completed", address, size);
            }
            EventKind::Move { from, .. } => {
                let size = self.requested.remove(&from).unwrap_or(rounded);
                self.push(event, "free_requested", from, size);
                self.push(event, "free_completed", from, size);
                self.push_sized(event, "alloc", size);
            }
            // Not `Map` and `Unmap`: a chunk with two addresses would count twice.
            EventKind::Reserve => self.push(event, "segment_map", address, rounded),
            EventKind::Release => self.push(event, "segment_unmap", address, rounded),
            EventKind::OutOfMemory => {
                self.push(event, "oom", self.capacity.saturating_sub(event.reserved), rounded)
            }
            _ => {}
        }
    }

    fn push_sized(&mut self, event: &Event, action: &'static str, requested: u64) {
        self.requested.insert(event.address, requested);
        self.push(event, action, event.address, requested);
    }

    fn push(&mut self, event: &Event, action: &'static str, address: u64, size: u64) {
        let stream = event.stream.filter(|&id| id != self.default_stream).unwrap_or(0);
        self.events.push_back(TorchEvent { sequence: event.sequence, action, address, size, stream });
        if self.events.len() > self.max_entries {
            self.events.pop_front();
        }
    }
}
