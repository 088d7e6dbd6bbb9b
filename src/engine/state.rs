//! Everything under the heap's lock, and the steps that need several parts at once: taking and freeing a block,
//! admitting a request, and carrying out a plan.
//!
//! # What must stay true whenever the lock is free
//!
//! - Every live block in the books has been counted and handed to a caller.
//! - Every block that has stopped awaiting has been counted as reusable.
//! - What [`State::refresh`] derives is up to date.

use std::sync::Arc;

use smallvec::SmallVec;
use vmheap_planner::{
    ArenaId, BlockFlags, BlockId, Bytes, Freed, Marks, Permissions, Plan, Policy, PoolId, Space, Step,
    StreamId, round_size,
};

use super::captures::{Captures, DroppedGraphs};
use super::compact::PreparedBatch;
use super::counters::Counters;
use super::ended_pins::EndedPins;
use super::executor::{Executor, Parts};
use super::fences::{DEFAULT_STREAM, Fences, Poll};
use super::journal::Journal;
use super::pools::Pools;
use super::raw_blocks::RawBlocks;
use super::registrations::Exports;
use super::restrictions::{Restrictions, Urgency};
use super::streams::{Role, Streams};
use super::wait::{Attempt, Wait};
use super::{events, explain, graphs, trim};
use crate::config::Config;
use crate::driver::{Address, Driver};
use crate::error::{DriverError, Error, Result};
use crate::event::EventKind;
use crate::stream::Stream;

/// Who asks for memory, and what for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Requester<'a> {
    pub(crate) stream: &'a Stream,
    /// `None` is the default pool, or that of the capture that the stream is in.
    pub(crate) pool: Option<PoolId>,
    pub(crate) flags: BlockFlags,
}

/// A block that has been handed out. An empty one is not in the books.
///
/// It is two plain words, so that it passes in registers. With an `Option<BlockId>` it would be stored in pieces and
/// loaded whole, which stalls the processor at every allocation.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grant {
    block_number: u64,
    pub(crate) address: Address,
}

impl Grant {
    pub(crate) const EMPTY: Self = Self { block_number: u64::MAX, address: 0 };

    #[inline(always)]
    pub(super) fn new(block: BlockId, address: Address) -> Self {
        Self { block_number: block.number(), address }
    }

    #[inline(always)]
    pub(crate) fn block(self) -> Option<BlockId> {
        (self.block_number != Self::EMPTY.block_number).then(|| BlockId::from_number(self.block_number))
    }
}

#[derive(Debug)]
enum Health {
    Sound,
    /// The device is beyond repair. The books are whole, so blocks can still be freed.
    ContextLost(DriverError),
    /// A panic may have left the books half edited.
    Poisoned,
}

pub(crate) struct State {
    pub(super) space: Space,
    pub(super) policy: Policy,
    pub(super) streams: Streams,
    pub(super) fences: Fences,
    pub(super) ended_pins: EndedPins,
    pub(super) captures: Captures,
    pub(super) pools: Pools,
    pub(super) executor: Executor,
    pub(super) raw_blocks: RawBlocks,
    pub(super) exports: Exports,
    pub(crate) journal: Journal,
    /// Where `compact_for` made room for a batch that best fit would not find.
    pub(super) prepared_batch: Option<PreparedBatch>,
    /// The heap may have taken the memory that it would rather leave to the driver.
    pub(super) device_is_nearly_full: bool,
    config: Config,
    /// The capacity before any memory fraction.
    full_capacity: Bytes,
    health: Health,
    no_compact_guards: u64,
    /// The stream of the operation that holds the lock is in a capture that nobody announced.
    requester_is_captured: bool,
    /// Copies that the host must see finish before any block is handed out. See [`Restrictions::host_waits_after`].
    unfinished_moves: Marks,
    /// There is no listener, capture, fault or unfinished move, so allocating and freeing have nothing else to do.
    is_plain: bool,
    /// Pools, graphs and batches are numbered from one sequence.
    last_number: u64,
}

/// The heap as a whole.
impl State {
    pub(super) fn new(
        driver: &Arc<dyn Driver>,
        default_stream: &Stream,
        config: &Config,
        counters: &Arc<Counters>,
    ) -> Result<Self> {
        let rules = config.rules(driver.device())?;
        let mut space = Space::new(rules);
        let mut fences = Fences::new(driver.clone(), config);
        let mut state = Self {
            streams: Streams::new(default_stream, &mut fences, &mut space),
            fences,
            space,
            policy: Policy::new(config.slack_ratio),
            ended_pins: EndedPins::default(),
            captures: Captures::default(),
            pools: Pools::new(),
            executor: Executor::new(driver.clone(), rules.capacity),
            raw_blocks: RawBlocks::default(),
            exports: Exports::default(),
            journal: Journal::new(counters.clone(), driver.device().ordinal),
            prepared_batch: None,
            device_is_nearly_full: false,
            config: config.clone(),
            full_capacity: rules.capacity,
            health: Health::Sound,
            no_compact_guards: 0,
            requester_is_captured: false,
            unfinished_moves: Marks::default(),
            is_plain: false,
            last_number: 0,
        };
        state.limit_capacity(rules.capacity);
        state.refresh();
        Ok(state)
    }

    /// Works out again what follows from captures, graphs, listeners, guards and the heap's health.
    pub(super) fn refresh(&mut self) {
        let restrictions = self.restrictions();
        let is_running = matches!(self.health, Health::Sound) && !restrictions.is_capturing;
        if self.unfinished_moves.iter().all(|mark| self.space.timeline().is_finished(mark)) {
            self.unfinished_moves = Marks::default();
        }
        self.is_plain = is_running && !self.journal.has_listeners() && self.unfinished_moves.is_empty();
        self.fences.set_paused(!is_running);
        self.pools.set_freezes_all(restrictions.graphs_may_use_free_memory, &mut self.space);
        self.journal.counters().set_compaction_off(restrictions.forbids_copying || restrictions.is_capturing);
    }

    /// Restores what must be true when the lock is free, after an attempt at an operation.
    pub(super) fn end_attempt<T>(&mut self, result: Result<T>) -> Result<T> {
        self.requester_is_captured = false;
        self.ended_pins.forget_idle_device();
        self.count_reusable();
        let result = match result {
            Err(Error::Driver(error)) if error.is_out_of_memory() => {
                Err(explain::driver_out_of_memory(self, &error))
            }
            result => result.inspect_err(|error| self.note_if_lost(error)),
        };
        self.refresh();
        result
    }

    pub(super) fn restrictions(&self) -> Restrictions {
        let has_graphs = self.captures.has_live_graphs() || self.captures.has_dropped_graphs();
        Restrictions {
            is_capturing: self.is_capturing(),
            forbids_copying: !self.config.enable_compact || self.no_compact_guards > 0,
            pytorch_semantics: self.config.pytorch_semantics,
            graphs_may_use_free_memory: self.config.pytorch_semantics && has_graphs,
            movable_blocks_are_idle: self.ended_pins.have_finished(),
        }
    }

    pub(super) fn is_capturing(&self) -> bool {
        !self.captures.open().is_empty() || self.requester_is_captured
    }

    pub(super) fn permissions(&self, pool: PoolId, urgency: Urgency) -> Permissions {
        self.restrictions().permissions(&self.space, pool, urgency)
    }

    pub(super) fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    /// Sets the capacity, though to no more than the heap began with.
    pub(crate) fn limit_capacity(&mut self, bytes: Bytes) {
        let capacity = bytes.min(self.full_capacity);
        self.space.set_capacity(capacity);
        self.journal.counters().set_thresholds(self.config.thresholds(capacity));
    }

    /// Counts one more, or one fewer, `no_compact` guard.
    pub(crate) fn count_guard(&mut self, is_new: bool) {
        self.no_compact_guards = if is_new { self.no_compact_guards + 1 } else { self.no_compact_guards - 1 };
        self.refresh();
    }

    pub(crate) fn add_listener(&mut self, callback: super::journal::Callback) -> u64 {
        let id = self.journal.add_listener(callback);
        self.refresh();
        id
    }

    /// Drop the result without the lock.
    #[must_use]
    pub(crate) fn remove_listener(&mut self, id: u64) -> impl Sized + use<> {
        let listener = self.journal.remove_listener(id);
        self.refresh();
        listener
    }

    pub(crate) fn add_peer(&self, peer: u32) -> Result<()> {
        self.executor.add_peer(peer, &self.space)
    }

    /// Gives all memory and addresses back. The host has seen all work finish.
    pub(super) fn dismantle(&mut self) {
        self.executor.dismantle(&self.space);
    }
}

/// Health.
impl State {
    pub(super) fn poison(&mut self) {
        self.health = Health::Poisoned;
        self.is_plain = false;
    }

    #[inline]
    pub(super) fn is_poisoned(&self) -> bool {
        matches!(self.health, Health::Poisoned)
    }

    pub(super) fn ensure_alive(&self) -> Result<()> {
        match &self.health {
            Health::Sound => Ok(()),
            Health::ContextLost(cause) => Err(Error::ContextLost(cause.clone())),
            Health::Poisoned => Err(Error::Poisoned),
        }
    }

    fn note_if_lost(&mut self, error: &Error) {
        if let (Error::ContextLost(cause), Health::Sound) = (error, &self.health) {
            self.health = Health::ContextLost(cause.clone());
            self.refresh();
        }
    }

    /// For work that can be left for later: of its failures, only a lost context is worth remembering.
    pub(super) fn tolerate<T>(&mut self, result: Result<T>) -> Option<T> {
        result.inspect_err(|error| self.note_if_lost(error)).ok()
    }
}

/// Taking and freeing blocks.
impl State {
    /// The hot path: best fit and the counters. No driver call, and no host allocation once warm.
    #[inline(always)]
    pub(crate) fn take(&mut self, requester: Requester, requested: Bytes) -> Option<(BlockId, Address)> {
        if requested == 0 || self.policy.wants_to_consolidate(&self.space) {
            return None;
        }
        let (pool, stream) = self.admit_quickly(requester)?;
        self.take_admitted(pool, stream, requester.flags, requested)
    }

    /// The rest of [`take`](Self::take), for a request that is not empty.
    #[inline(always)]
    pub(super) fn take_admitted(
        &mut self,
        pool: PoolId,
        stream: StreamId,
        flags: BlockFlags,
        requested: Bytes,
    ) -> Option<(BlockId, Address)> {
        let arena = self.space.arena_for(pool, requested);
        let (block, offset) = self.space.take_and_locate(arena, stream, requested, flags)?;
        self.count_allocation(requested);
        Some((block, self.executor.address_of(arena, offset)))
    }

    /// The requester's pool and stream, if finding them is all that [`admit`](Self::admit) would do.
    #[inline(always)]
    pub(super) fn admit_quickly(&mut self, requester: Requester) -> Option<(PoolId, StreamId)> {
        if !self.is_plain {
            return None;
        }
        let pool = match requester.pool {
            None => PoolId::DEFAULT,
            Some(pool) if self.pools.is_awake(pool) => pool,
            Some(_) => return None,
        };
        Some((pool, self.streams.try_switch_to(requester.stream, &self.fences, &self.space)?))
    }

    /// Counts a placed block as the caller's.
    #[inline(always)]
    pub(super) fn count_allocation(&mut self, requested: Bytes) {
        let size = round_size(requested);
        self.policy.note_allocation(&self.space, size);
        self.journal.counters().allocate(requested, size);
    }

    #[inline(always)]
    pub(super) fn address_of(&self, block: BlockId) -> Address {
        self.executor.address_of(block.arena, self.space.block(block).offset)
    }

    /// Frees a live block. It makes no driver call unless a stream must be fenced now, or a dropped pool is empty.
    /// Returns its requested size.
    #[inline(always)]
    pub(crate) fn free(&mut self, block: BlockId) -> Bytes {
        match self.try_free(block) {
            Some(requested) => requested,
            None => self.free_and_report(block),
        }
    }

    /// The hot path of [`free`](Self::free). It does nothing unless the books and the counters are all that must change.
    #[inline(always)]
    pub(super) fn try_free(&mut self, block: BlockId) -> Option<Bytes> {
        if !self.is_plain || !self.pools.frees_need_no_follow_up(block.arena.pool()) {
            return None;
        }
        let freed = self.space.free_if(block, |stream| self.fences.stamps_need_no_follow_up(stream))?;
        let counters = self.journal.counters();
        counters.free(freed.requested, freed.extent.size());
        counters.make_reusable(freed.extent.size());
        Some(freed.requested)
    }

    /// [`free`](Self::free), whatever it takes.
    #[inline(never)]
    pub(super) fn free_and_report(&mut self, block: BlockId) -> Bytes {
        graphs::note_free(self, block);
        let freed = self.space.free(block);
        self.journal.counters().free(freed.requested, freed.extent.size());
        events::report_freed(
            self,
            EventKind::Free { block: block.number(), requested: freed.requested },
            freed,
        );
        if freed.awaiting {
            // A recorded stream is fenced at once, or its later work would hold the block up too.
            let uses = self.space.refs(block).into_iter().flat_map(|refs| &refs.uses);
            let recorded: SmallVec<[StreamId; 2]> =
                uses.filter(|it| it.until_freed).map(|it| it.stream).collect();
            for stream in recorded {
                self.fence_if_needed(stream);
            }
            // An exported block always comes here, since its export holds it.
            self.exports.remove(block, &mut self.space);
        } else {
            self.count_as_reusable(freed);
        }
        self.note_stamp(freed.stream);
        self.count_reusable();
        self.pools.note_free(block, &self.space);
        trim::note_pool_may_be_empty(self, block.arena.pool());
        freed.requested
    }

    /// Counts the blocks that have stopped awaiting.
    pub(super) fn count_reusable(&mut self) {
        for freed in self.space.take_reusable() {
            self.count_as_reusable(freed);
        }
    }

    fn count_as_reusable(&mut self, freed: Freed) {
        self.journal.counters().make_reusable(freed.extent.size());
        events::report_freed(self, EventKind::Reusable, freed);
    }
}

/// Streams, and waiting for them.
impl State {
    pub(super) fn register(&mut self, stream: &Stream, role: Role) -> Result<StreamId> {
        // A stream that takes over another's clock takes over its free memory too.
        let may_recycle = !self.restrictions().graphs_may_use_free_memory;
        self.streams.register(stream, role, may_recycle, &mut self.fences, &mut self.space, &mut self.journal)
    }

    /// Finds the requester's pool and stream in the books, and checks that it may allocate.
    pub(super) fn admit(&mut self, requester: Requester) -> Result<(PoolId, StreamId)> {
        if !self.fences.is_local(requester.stream) {
            return Err(Error::ForeignStream);
        }
        let capture = graphs::learn_capture(self, requester.stream)?;
        // A fence on the whole device would invalidate a capture that another library has begun.
        let fences_cover_device = self.config.pytorch_semantics || requester.stream.is_transient();
        if fences_cover_device && !self.is_capturing() && requester.stream.capture_id()?.is_some() {
            self.requester_is_captured = true;
            self.refresh();
        }
        let stream = self.register(requester.stream, Role::Owner)?;
        let pool = requester.pool.or(capture.map(|(_, pool)| pool)).unwrap_or(PoolId::DEFAULT);
        self.pools.ensure_usable(pool, &self.space)?;
        Ok((pool, stream))
    }

    pub(super) fn switch_to(&mut self, stream: StreamId) -> Result<()> {
        self.streams.switch_to(stream, &mut self.fences, &mut self.space, &mut self.journal)
    }

    /// Follows up on the stream's open epoch having gone into the books.
    pub(super) fn note_stamp(&mut self, stream: StreamId) {
        let noted = self.fences.note_stamp(stream, &mut self.space, &mut self.journal);
        self.tolerate(noted);
    }

    pub(super) fn fence_if_needed(&mut self, stream: StreamId) {
        let fenced = self.fences.fence_if_needed(stream, &mut self.space, &mut self.journal);
        self.tolerate(fenced);
    }

    /// Returns whether any work was seen to have finished.
    pub(super) fn poll(&mut self, how: Poll) -> Result<bool> {
        let has_progressed = self.fences.poll(how, &mut self.space, &mut self.journal);
        self.count_reusable();
        has_progressed
    }

    /// Stops the operation unless `marks` have all finished.
    pub(super) fn wait_for(&self, marks: Marks) -> Attempt<()> {
        if marks.iter().all(|mark| self.space.timeline().is_finished(mark)) {
            return Ok(());
        }
        Err(Wait::Work(marks).into())
    }

    /// Stops an allocation while free bytes may still be the source of a copy. The call that queued the copy lets go of
    /// the lock to wait for it, so any thread may find those bytes. In a capture the host cannot wait.
    pub(super) fn wait_for_moves(&self) -> Attempt<()> {
        if self.is_capturing() { Ok(()) } else { self.wait_for(self.unfinished_moves.clone()) }
    }

    /// Stops the operation for a wait for the device if memory is held up by work that no fence covers: the replays of
    /// a dropped graph, or the work of an eager stream that missed its fence. In a capture that has to be left.
    ///
    /// PyTorch does not wait when a graph is dropped, so under its rules that is left until the memory is needed.
    pub(super) fn wait_for_unfenced_work(&self) -> Attempt<()> {
        let has_replays = self.captures.has_dropped_graphs() && !self.config.pytorch_semantics;
        match (has_replays || self.fences.has_missed_fences()) && !self.is_capturing() {
            true => Err(Wait::Device.into()),
            false => Ok(()),
        }
    }

    /// Lets go of what some dropped graphs kept, now that the device has been idle.
    pub(super) fn forget_graphs(&mut self, graphs: DroppedGraphs) {
        for pool in self.captures.forget(graphs, &mut self.space) {
            self.pools.remove_graph(pool, &mut self.space);
        }
        self.refresh();
    }
}

/// Plans.
impl State {
    /// Gives an arena a range of at least `slots` slots. Returns false if the process has no such addresses, even once
    /// the heap has given back its empty ranges.
    pub(super) fn extend(&mut self, arena: ArenaId, slots: u32, permissions: Permissions) -> Result<bool> {
        let mut added = self.executor.add_range(arena, slots, &mut self.space);
        if added.as_ref().is_err_and(DriverError::is_out_of_memory) && permissions.unmap {
            trim::release_unused_addresses(self, permissions)?;
            added = self.executor.add_range(arena, slots, &mut self.space);
        }
        match added {
            Ok(()) => Ok(true),
            Err(error) if error.is_out_of_memory() => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    /// Carries out a plan that was made with `permissions`, and is meant to leave `room` free bytes in a row. If it has
    /// a wait that only the host can do, it is not begun. Under PyTorch's rules it may also stop for a wait once it is done.
    pub(super) fn execute(&mut self, plan: &Plan, permissions: Permissions, room: Bytes) -> Attempt<()> {
        self.check(plan, permissions, room);
        self.wait_for(self.restrictions().host_waits_before(plan, &self.space))?;
        for step in &plan.steps {
            if let Step::Wait(mark) = *step
                && !self.fences.prepare_wait(mark, &mut self.space, &mut self.journal)?
            {
                return Err(Wait::Work(Marks::from_iter([mark])).into());
            }
        }
        let result = self.carry_out(plan);
        // A plan that fails may have queued some of its copies.
        let copies = self.restrictions().host_waits_after(plan, &self.space);
        self.unfinished_moves.extend(copies.iter());
        result?;
        self.wait_for(copies)
    }

    /// [`execute`](Self::execute), for a plan that is known to need no wait on the host.
    pub(super) fn execute_now(&mut self, plan: &Plan, permissions: Permissions, room: Bytes) -> Result<()> {
        self.check(plan, permissions, room);
        self.carry_out(plan)
    }

    fn check(&self, plan: &Plan, permissions: Permissions, room: Bytes) {
        if cfg!(all(feature = "check-plans", debug_assertions))
            && let Err(rejection) = vmheap_planner::check::check(&self.space, permissions, plan, room)
        {
            panic!("{rejection}: {plan:?}");
        }
    }

    fn carry_out(&mut self, plan: &Plan) -> Result<()> {
        self.policy.note_plan(&self.space, plan);
        let pool = self.pools.id(plan.arena.pool());
        let parts =
            Parts { space: &mut self.space, fences: &mut self.fences, journal: &mut self.journal, pool };
        let result = self.executor.execute(plan, parts);
        self.count_reusable();
        // The stream may have inherited another's work. If it is eager, whoever waits for it next cannot fence it.
        if plan.steps.iter().any(|step| matches!(step, Step::Wait(_) | Step::Claim(_))) {
            self.note_stamp(plan.stream);
        }
        result
    }

    /// The stream in whose name the heap works when no caller names one.
    pub(super) fn last_allocating_stream(&self) -> StreamId {
        self.streams.current().unwrap_or(DEFAULT_STREAM)
    }
}
