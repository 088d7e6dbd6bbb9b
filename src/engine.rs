//! What all handles to one heap share: its state, and the lock around it.
//!
//! # The parts
//!
//! [`State`] owns the parts, and each part keeps its own fields private.
//!
//! | Part | Knows |
//! |---|---|
//! | `Space` and `Policy`, from the planner | every span and chunk, and when to grow |
//! | [`Streams`](streams::Streams) | the streams, and which of them allocates |
//! | [`Fences`](fences::Fences) | how much of each stream's work has finished |
//! | [`EndedPins`](ended_pins::EndedPins) | whether any work may still use a movable block that is not pinned |
//! | [`Captures`](captures::Captures) | open captures, and the graphs that they leave |
//! | [`Pools`](pools::Pools) | each pool's stage of life, and why it is frozen |
//! | [`Executor`](executor::Executor) | the driver's addresses and handles; it carries plans out |
//! | [`RawBlocks`](raw_blocks::RawBlocks) | the blocks that foreign code knows by address |
//! | [`Exports`](registrations::Exports) | the blocks that other processes may import |
//! | [`Journal`](journal::Journal) | statistics, and events for listeners |
//!
//! The other modules are the heap's operations, such as [`allocate`] and [`trim`]. They are functions that call the
//! parts in order.
//!
//! # The lock
//!
//! There is one lock, in [`cell`]. Only that file and this one take it, and no operation can let go of it. It is never
//! held while the host waits for the device, or while the user's code runs.
//!
//! An operation that has to wait therefore stops, and returns what it needs as a [`Wait`]. [`Engine::run`] lets go of
//! the lock, waits, and starts the operation again from the top. A trim, for example, goes like this:
//!
//! 1. It takes the free chunks out of the free lists, sees that a kernel may still use them, and stops.
//! 2. `run` waits for that kernel. Other threads allocate meanwhile.
//! 3. The trim starts again, finds the chunks idle, and unmaps and releases them.
//!
//! So an operation must leave the state valid whenever it stops, and may assume nothing about it when it starts again.

mod address_map;
pub(crate) mod allocate;
pub(crate) mod blocks;
mod captures;
mod cell;
pub(crate) mod checkpoint;
pub(crate) mod compact;
pub(crate) mod counters;
mod device_limits;
mod dry_run;
mod ended_pins;
mod events;
#[allow(unsafe_code, reason = "it calls the driver")]
mod executor;
mod explain;
mod fences;
pub(crate) mod graphs;
pub(crate) mod inspect;
mod journal;
#[allow(unsafe_code, reason = "a mutex is an unsafe trait")]
mod lock;
mod placer;
mod pools;
pub(crate) mod predict;
pub(crate) mod raw;
mod raw_blocks;
pub(crate) mod registrations;
mod rescue;
mod restrictions;
#[allow(unsafe_code, reason = "it copies a pool's contents to and from the host")]
pub(crate) mod sleep;
mod state;
mod streams;
#[allow(unsafe_code, reason = "it copies a block's contents to and from the host")]
pub(crate) mod transfer;
pub(crate) mod trim;
mod wait;
mod workspace;

use std::sync::Arc;

pub(crate) use self::cell::HeapRef;
use self::cell::StateCell;
use self::counters::Counters;
use self::journal::CallRecord;
pub(crate) use self::state::{Grant, Requester, State};
use self::wait::{Attempt, Blocked, Stop, Wait};
use crate::config::Config;
use crate::device::Device;
use crate::driver::Driver;
use crate::error::{Error, Result};
use crate::sharing::{Exporter, Importer};
use crate::stream::Stream;

pub(crate) struct Engine {
    state: StateCell,
    /// The figures that can be read without the lock.
    pub(crate) counters: Arc<Counters>,
    pub(crate) default_stream: Stream,
    pub(crate) config: Config,
    pub(crate) device: Device,
    pub(crate) driver: Arc<dyn Driver>,
    pub(crate) exporter: Exporter,
    pub(crate) importer: Importer,
}

impl Engine {
    pub(crate) fn new(driver: Arc<dyn Driver>, default_stream: Stream, config: Config) -> Result<Self> {
        let counters = Arc::new(Counters::default());
        let state = State::new(&driver, &default_stream, &config, &counters)?;
        let device = driver.device();
        let (exporter, importer) = (Exporter::default(), Importer::new(driver.clone()));
        let engine = Self {
            state: StateCell::new(state),
            counters,
            default_stream,
            config,
            device,
            driver,
            exporter,
            importer,
        };
        allocate::pre_allocate(&engine)?;
        Ok(engine)
    }

    /// The hot path of an allocation. `take` must do nothing unless [`State::take`] serves the request.
    #[inline(always)]
    pub(crate) fn try_take<T>(&self, take: impl FnOnce(&mut State) -> Option<T>) -> Option<T> {
        self.state.locked(take)?
    }

    /// Runs a call that never waits, even if the context is lost. Freeing is one.
    #[inline(always)]
    pub(crate) fn edit<T>(&self, call: impl FnOnce(&mut State) -> T) -> Result<T> {
        let edited = self.state.locked(|state| match state.is_poisoned() {
            true => None,
            false => Some((call(state), state.journal.has_undelivered_events())),
        });
        let Some(Some((result, has_events))) = edited else { return Err(self.why_out_of_service()) };
        if has_events {
            self.deliver_events();
        }
        Ok(result)
    }

    /// [`edit`](Self::edit), for a thread of ours that must not run the user's code. Listeners hear of it at the next call.
    #[inline]
    pub(crate) fn edit_quietly<T>(&self, call: impl FnOnce(&mut State) -> T) -> Result<T> {
        let result = self.state.locked(|state| if state.is_poisoned() { None } else { Some(call(state)) });
        result.flatten().ok_or_else(|| self.why_out_of_service())
    }

    /// Runs a call that changes nothing.
    #[inline]
    pub(crate) fn inspect<T>(&self, call: impl FnOnce(&State) -> T) -> Result<T> {
        self.edit_quietly(|state| call(state))
    }

    #[cold]
    fn why_out_of_service(&self) -> Error {
        if self.state.is_of_this_process() { Error::Poisoned } else { Error::Forked }
    }

    /// Runs an operation that needs a working device, again after each wait that it asks for.
    pub(crate) fn run<T>(&self, mut operation: impl FnMut(&mut State) -> Attempt<T>) -> Result<T> {
        let mut answer = None;
        self.run_until_done(&mut |state| {
            state.ensure_alive()?;
            answer = Some(operation(state)?);
            Ok(())
        })?;
        Ok(answer.expect("an operation that succeeded has left its answer"))
    }

    /// Runs the last part of an operation. It does not wait, and runs even if the context is lost.
    pub(crate) fn conclude<T>(&self, call: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        self.edit(|state| {
            let result = call(state);
            state.end_attempt(result)
        })?
    }

    /// Waits for what `wait` names.
    fn wait_once(&self, wait: impl FnOnce(&State) -> Wait) -> Result<()> {
        let mut wait = Some(wait);
        self.run(|state| wait.take().map_or(Ok(()), |wait| Err(wait(state).into())))
    }

    /// The one loop that lets go of the lock in the middle of an operation.
    fn run_until_done(&self, operation: &mut dyn FnMut(&mut State) -> Attempt<()>) -> Result<()> {
        let mut call = CallRecord::default();
        let mut last_wait: Option<(Blocked, Result<()>)> = None;
        let (result, has_events) = loop {
            let turn = self.state.locked(|state| {
                if state.is_poisoned() {
                    return (Err(Error::Poisoned), false);
                }
                state.journal.swap_call(&mut call);
                let next = Self::attempt(state, last_wait.take(), operation);
                let next = state.end_attempt(next);
                state.journal.swap_call(&mut call);
                (next, state.journal.has_undelivered_events())
            });
            match turn.ok_or(Error::Forked)? {
                (Ok(Some(blocked)), _) => {
                    // The lock is free here.
                    let outcome = blocked.block(&*self.driver);
                    last_wait = Some((blocked, outcome));
                }
                (result, has_events) => break (result.map(drop), has_events),
            }
        };
        if has_events {
            self.deliver_events();
        }
        call.log();
        result
    }

    /// Enters the last wait in the state and tries the operation. Returns what to block on if it has to wait.
    fn attempt(
        state: &mut State,
        last_wait: Option<(Blocked, Result<()>)>,
        operation: &mut dyn FnMut(&mut State) -> Attempt<()>,
    ) -> Result<Option<Blocked>> {
        if let Some((blocked, outcome)) = last_wait {
            blocked.end(state, outcome)?;
        }
        match operation(state) {
            Ok(()) => Ok(None),
            Err(Stop::Failed(error)) => Err(error),
            Err(Stop::Wait(wait)) => Blocked::begin(state, wait).map(Some),
        }
    }

    /// Calls the listeners, without the lock, until no event is left. If another call is doing so, it is left to that.
    #[cold]
    fn deliver_events(&self) {
        // In the middle of a sleep, a wake or a transfer, a listener that called the heap could wait for its own thread.
        let begin =
            |state: &mut State| match state.is_poisoned() || state.captures.are_held_off_by_this_thread() {
                true => None,
                false => state.journal.begin_delivery(),
            };
        let mut next = self.state.locked(begin).flatten();
        while let Some(delivery) = next {
            delivery.deliver();
            next = self.state.locked(|state| state.journal.continue_delivery()).flatten();
        }
    }

    pub(crate) fn new_stream(&self) -> Result<Stream> {
        self.run(|_| Ok(Stream::on(&*self.driver)?))
    }

    /// Waits for all work that may use the heap's memory.
    fn wait_until_idle(&self) -> Result<()> {
        self.run_until_done(&mut |state| {
            if state.captures.has_dropped_graphs() {
                return Err(Wait::Device.into());
            }
            state.wait_for_unfenced_work()?;
            state.wait_for(state.space.timeline().all_outstanding())
        })
    }
}

impl Drop for Engine {
    /// Gives everything back, once the device is done with it. Whatever the driver says, this is silent.
    fn drop(&mut self) {
        let Ok(_listeners) = self.edit(|state| {
            let listeners = state.journal.remove_listeners();
            raw::free_all(state);
            listeners
        }) else {
            return;
        };
        // If the host cannot tell that the work has finished, the memory is better leaked.
        if self.wait_until_idle().is_ok() || self.driver.synchronize().is_ok() {
            self.state.locked(State::dismantle);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use crate::{Config, Error, Heap};

    #[test]
    fn a_heap_that_has_panicked_is_out_of_service() {
        let heap = Heap::sim(Config::default()).unwrap();
        let block = heap.alloc(512).unwrap();
        let bug = || heap.engine.edit(|_| panic!("a bug, with the books half edited"));
        assert!(catch_unwind(AssertUnwindSafe(bug)).is_err());

        // The hot path has a free span for this request.
        assert!(matches!(heap.alloc(512), Err(Error::Poisoned)));
        assert!(matches!(heap.trim(), Err(Error::Poisoned)));
        assert!(matches!(heap.snapshot(), Err(Error::Poisoned)));
        drop(block);
        assert_eq!(heap.stats().frees, 0);
    }

    #[test]
    fn a_block_that_is_dropped_by_the_callers_panic_does_no_harm() {
        let heap = Heap::sim(Config::default()).unwrap();
        let bug = || {
            let _block = heap.alloc(512).unwrap();
            panic!("the caller's own bug");
        };
        assert!(catch_unwind(AssertUnwindSafe(bug)).is_err());
        assert_eq!(heap.memory_allocated(), 0);
        heap.alloc(512).unwrap();
    }
}
