//! What the heap reports: the driver work that it has done, the time that took, the log, and events for listeners.
//!
//! Events are numbered and given their totals under the lock, and delivered in that order outside it. One thread
//! delivers at a time. Other threads, and listeners that call back into the heap, only add to the queue, so nobody ever
//! waits for a listener.

mod stalls;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use vmheap_planner::{ArenaId, Bytes, Cost, Prices, Space};

use self::stalls::{Delay, Stall, Stalls};
use super::counters::Counters;
use crate::breakdown::Tally;
use crate::compaction::Compaction;
use crate::event::{Event, EventKind};
use crate::oom::OutOfMemory;
use crate::stats::{Metrics, Work};

pub(crate) type Callback = Arc<dyn Fn(&Event) + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Listener {
    id: u64,
    /// The sequence number of the first event that is for it.
    since: u64,
    callback: Callback,
}

/// What an event is about, by the numbers that users know.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Subject {
    pub(super) address: u64,
    pub(super) size: i64,
    pub(super) stream: Option<u64>,
    pub(super) pool: u64,
    pub(super) external: bool,
}

/// What one call has done. It is kept apart from the heap's totals, since other calls run while it waits.
#[derive(Debug, Default)]
pub(super) struct CallRecord {
    pub(super) cost: Cost,
    pub(super) events_recorded: u64,
    pub(super) released_bytes: Bytes,
    /// For the log.
    device: u32,
    /// Its share of [`Metrics::defrag_remapped_bytes`].
    remapped_bytes: Bytes,
    stall: Stall,
    waiting_since: Option<Instant>,
    compaction: Option<Box<Compaction>>,
    failure: Option<Box<OutOfMemory>>,
}

impl CallRecord {
    /// Call it without the lock, since a `tracing` subscriber is the user's code.
    pub(super) fn log(self) {
        if let Some(compaction) = self.compaction {
            let stall_ms = self.stall.unwrap_or_default().as_secs_f64() * 1000.0;
            tracing::info!(
                cause = ?compaction.cause,
                fits = compaction.fits,
                "compaction {compaction}; measured stall {stall_ms:.2} ms on device {}",
                self.device,
            );
        }
        // Not a warning, since the caller gets the error, and many programs recover from it.
        if let Some(failure) = self.failure {
            tracing::info!("device {} is {failure}", self.device);
        }
    }
}

pub(crate) struct Journal {
    counters: Arc<Counters>,
    device: u32,
    cost: Cost,
    events_recorded: u64,
    /// Bytes reserved by all arenas, by the small ones and by the large ones.
    reserved: [Tally; 3],
    stalls: Stalls,
    compactions: u64,
    rescued_requests: u64,
    remapped_bytes: Bytes,
    /// The most that the heap could have reserved when it last asked the driver what was free.
    device_ceiling: Bytes,
    /// Of the operation that holds the lock.
    call: CallRecord,
    /// Whether an operation has swapped its own record in. Those that never wait, such as a free, do not.
    has_own_call: bool,
    listeners: Vec<Listener>,
    listeners_added: u64,
    queue: Vec<Event>,
    next_sequence: u64,
    is_delivering: bool,
}

/// Counting.
impl Journal {
    pub(super) fn new(counters: Arc<Counters>, device: u32) -> Self {
        Self {
            counters,
            device,
            cost: Cost::default(),
            events_recorded: 0,
            reserved: Default::default(),
            stalls: Stalls::default(),
            compactions: 0,
            rescued_requests: 0,
            remapped_bytes: 0,
            device_ceiling: Bytes::MAX,
            call: CallRecord::default(),
            has_own_call: false,
            listeners: Vec::new(),
            listeners_added: 0,
            queue: Vec::new(),
            next_sequence: 0,
            is_delivering: false,
        }
    }

    #[inline]
    pub(super) fn counters(&self) -> &Counters {
        &self.counters
    }

    pub(super) fn call(&self) -> &CallRecord {
        &self.call
    }

    /// An operation swaps its record in when it takes the lock, and out again when it lets go.
    pub(super) fn swap_call(&mut self, call: &mut CallRecord) {
        call.device = self.device;
        std::mem::swap(&mut self.call, call);
        self.has_own_call = !self.has_own_call;
    }

    pub(crate) fn work(&self, prices: &Prices) -> Work {
        Work::new(&self.cost, self.counters.most_reserved(), self.events_recorded, prices)
    }

    pub(super) fn metrics(&self, space: &Space) -> Metrics {
        let stats = self.counters.stats();
        Metrics {
            capacity_bytes: space.rules().capacity,
            reserved_bytes: stats.reserved.current,
            peak_reserved_bytes: stats.reserved.peak,
            allocated_bytes: stats.allocated.current,
            peak_allocated_bytes: stats.allocated.peak,
            awaiting_bytes: self.counters.awaiting(),
            stranded_bytes: space.totals(true).stranded_bytes + space.totals(false).stranded_bytes,
            allocations: stats.allocations,
            failures: stats.failures,
            rescued_requests: self.rescued_requests,
            compactions: self.compactions,
            defrag_remapped_bytes: self.remapped_bytes,
            copied_bytes: self.cost.copied_bytes,
            moved_blocks: self.cost.moved_blocks,
            host_waits: self.cost.host_waits,
            stream_waits: self.cost.stream_waits,
            stalls: self.stalls.count,
            driver_seconds: self.stalls.in_driver.as_secs_f64(),
            wait_seconds: self.stalls.waiting.as_secs_f64(),
            longest_stall_seconds: self.stalls.longest.as_secs_f64(),
        }
    }

    pub(super) fn count_cost(&mut self, cost: Cost) {
        self.cost += cost;
        self.call.cost += cost;
    }

    /// Call it after each plan. Whatever the call has mapped by then, beyond what it has created, was remapped.
    pub(super) fn count_remapping(&mut self) {
        let remapped = self.call.cost.mapped_bytes.saturating_sub(self.call.cost.created_bytes);
        if remapped > self.call.remapped_bytes {
            self.remapped_bytes += remapped - self.call.remapped_bytes;
            self.call.remapped_bytes = remapped;
        }
    }

    pub(super) fn count_driver_time(&mut self, time: Duration) {
        if !self.has_own_call {
            self.call.stall = None;
        }
        self.stalls.add(Delay::Driver(time), &mut self.call.stall);
    }

    /// The call is about to wait for the device, `host_waits` times in a row.
    pub(super) fn begin_host_waits(&mut self, host_waits: u64) {
        self.count_cost(Cost { host_waits, ..Cost::default() });
        self.call.waiting_since = Some(Instant::now());
    }

    pub(super) fn end_host_waits(&mut self) {
        if let Some(since) = self.call.waiting_since.take() {
            self.stalls.add(Delay::Wait(since.elapsed()), &mut self.call.stall);
        }
    }

    pub(super) fn count_rescue(&mut self) {
        self.rescued_requests += 1;
    }

    pub(super) fn device_ceiling(&self) -> Bytes {
        self.device_ceiling
    }

    pub(super) fn note_device_ceiling(&mut self, ceiling: Bytes) {
        self.device_ceiling = ceiling;
    }

    pub(super) fn count_events_recorded(&mut self, count: u64) {
        self.events_recorded += count;
        self.call.events_recorded += count;
    }

    pub(super) fn count_reserved(&mut self, arena: ArenaId, bytes: Bytes) {
        self.counters.reserve(bytes);
        self.reserved[0].add(bytes);
        self.reserved[if arena.is_small() { 1 } else { 2 }].add(bytes);
    }

    pub(super) fn count_released(&mut self, arena: ArenaId, bytes: Bytes) {
        self.counters.release(bytes);
        self.reserved[0].remove(bytes);
        self.reserved[if arena.is_small() { 1 } else { 2 }].remove(bytes);
        self.call.released_bytes += bytes;
    }

    /// Bytes reserved by all arenas, by the small ones and by the large ones.
    pub(super) fn reserved(&self) -> [Tally; 3] {
        self.reserved
    }

    pub(super) fn reset_longest_stall(&mut self) {
        self.stalls.longest = Duration::ZERO;
    }

    pub(super) fn reset_reserved_peaks(&mut self) {
        for tally in &mut self.reserved {
            tally.reset_peak();
        }
    }

    pub(super) fn report_compaction(&mut self, compaction: Compaction, subject: Subject) {
        if compaction.relocated_bytes > 0 || compaction.moved_blocks > 0 {
            self.compactions += 1;
        }
        if self.has_listeners() {
            self.emit(EventKind::Compaction(Box::new(compaction)), subject);
        }
        self.call.compaction = Some(Box::new(compaction));
    }

    pub(super) fn report_failure(&mut self, failure: &OutOfMemory, subject: Subject) {
        self.counters.fail();
        let size = i64::try_from(failure.requested).unwrap_or(i64::MAX);
        if let Some(event) = self.queue_event(EventKind::OutOfMemory, Subject { size, ..subject }) {
            event.usable_capacity = Some(failure.capacity - failure.held_by_others);
        }
        self.call.failure = Some(Box::new(failure.clone()));
    }
}

/// Events.
impl Journal {
    #[inline]
    pub(super) fn has_listeners(&self) -> bool {
        !self.listeners.is_empty()
    }

    /// Returns the listener's id.
    pub(super) fn add_listener(&mut self, callback: Callback) -> u64 {
        self.listeners_added += 1;
        self.listeners.push(Listener { id: self.listeners_added, since: self.next_sequence, callback });
        self.listeners_added
    }

    /// A listener is the user's code even as it drops, so drop the result without the lock.
    #[must_use]
    pub(super) fn remove_listener(&mut self, id: u64) -> Option<Listener> {
        let index = self.listeners.iter().position(|listener| listener.id == id)?;
        Some(self.listeners.remove(index))
    }

    /// Like [`remove_listener`](Self::remove_listener), for all.
    #[must_use]
    pub(super) fn remove_listeners(&mut self) -> Vec<Listener> {
        std::mem::take(&mut self.listeners)
    }

    pub(super) fn next_sequence(&self) -> u64 {
        self.next_sequence
    }

    /// Queues an event, if anyone listens.
    pub(super) fn emit(&mut self, kind: EventKind, subject: Subject) {
        self.queue_event(kind, subject);
    }

    fn queue_event(&mut self, kind: EventKind, subject: Subject) -> Option<&mut Event> {
        if !self.has_listeners() {
            return None;
        }
        let Subject { address, size, stream, pool, external } = subject;
        let stats = self.counters.stats();
        self.queue.push(Event {
            sequence: self.next_sequence,
            device: self.device,
            kind,
            address,
            size,
            stream,
            pool,
            external,
            allocated: stats.allocated.current,
            active: stats.active.current,
            reserved: stats.reserved.current,
            usable_capacity: None,
        });
        self.next_sequence += 1;
        self.queue.last_mut()
    }

    #[inline]
    pub(super) fn has_undelivered_events(&self) -> bool {
        !self.queue.is_empty()
    }

    /// The events to deliver, unless there are none or another call is delivering. After each delivery the caller must
    /// call [`continue_delivery`](Self::continue_delivery).
    pub(super) fn begin_delivery(&mut self) -> Option<Delivery> {
        if self.is_delivering { None } else { self.continue_delivery() }
    }

    /// The events that were queued during the last delivery. If there are none, the caller's turn is over.
    pub(super) fn continue_delivery(&mut self) -> Option<Delivery> {
        self.is_delivering = self.has_undelivered_events();
        if !self.is_delivering {
            return None;
        }
        Some(Delivery { events: std::mem::take(&mut self.queue), listeners: self.listeners.clone() })
    }
}

/// Events on their way to listeners.
pub(super) struct Delivery {
    events: Vec<Event>,
    listeners: Vec<Listener>,
}

impl Delivery {
    /// A listener's panic is swallowed: the panic hook has reported it, and the heap had no part in it.
    pub(super) fn deliver(self) {
        for event in &self.events {
            for listener in &self.listeners {
                if listener.since <= event.sequence {
                    let _ = catch_unwind(AssertUnwindSafe(|| (listener.callback)(event)));
                }
            }
        }
        let _ = catch_unwind(AssertUnwindSafe(|| drop(self.listeners)));
    }
}
