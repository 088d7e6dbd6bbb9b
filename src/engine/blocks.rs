//! Using a block on a stream other than its own.
//!
//! A declared use goes into the books with the block. When the block is freed it *awaits* those uses: it is no longer
//! allocated, but nobody gets its memory until they have finished.
//!
//! A pin may outlast a transient stream, and the holder of a *shared* pin does not say which streams it uses. Ending such
//! a pin makes no driver call. It stamps a clock whose fences cover the whole device, and one is recorded only when
//! somebody wants the memory, or wants to move the block.

use vmheap_planner::{BlockId, Cost, Mark, Marks, StreamId};

use super::captures::Capture;
use super::streams::Role;
use super::wait::{Attempt, Wait};
use super::{Engine, State, events, graphs};
use crate::driver::Address;
use crate::error::Error;
use crate::event::EventKind;
use crate::stream::Stream;

/// Whether the block is live and of `stream`, whose work its free will cover.
fn is_own(state: &State, block: BlockId, stream: &Stream) -> bool {
    state.space.born(block).is_some_and(|born| state.fences.stream(born.stream) == stream)
}

/// `stream` uses the block until it is freed.
pub(crate) fn record_stream(state: &mut State, block: BlockId, stream: &Stream) -> Attempt<()> {
    let user = state.register(stream, Role::User)?;
    graphs::note_use(state, stream, block);
    if !is_own(state, block, stream) {
        state.space.use_until_freed(block, user);
        events::report_block(state, |block| EventKind::Use { block }, block, user);
    }
    Ok(())
}

/// The work queued on `stream` so far uses the block.
pub(crate) fn finish_on(state: &mut State, block: BlockId, stream: &Stream) -> Attempt<()> {
    let user = state.register(stream, Role::User)?;
    graphs::note_use(state, stream, block);
    // Listeners hear of a use before the fence that follows it.
    events::report_block(state, |block| EventKind::FinishOn { block }, block, user);
    use_until_now(state, block, user);
    Ok(state.ensure_alive()?)
}

fn use_until_now(state: &mut State, block: BlockId, user: StreamId) {
    if !is_own(state, block, state.fences.stream(user)) {
        state.space.use_until_now(block, user);
        state.fence_if_needed(user);
    }
}

/// `witness` may have used a block that is about to be freed. Unlike a declared use, that does not keep the block from
/// its own stream.
pub(crate) fn note_undeclared_use(state: &mut State, block: BlockId, witness: &Stream) {
    graphs::note_use(state, witness, block);
    let registered = state.register(witness, Role::User);
    let Some(user) = state.tolerate(registered).filter(|_| !is_own(state, block, witness)) else { return };
    let owner = state.space.born(block).expect("the block is live").stream;
    if state.restrictions().pytorch_semantics || state.fences.stream(owner).is_transient() {
        // The owner's fences cover every stream of this device, and no other.
        if !state.fences.is_local(witness) {
            use_until_now(state, block, user);
        }
    } else if witness.is_eager() {
        // Its handle may be gone by the time of the owner's next fence.
        use_until_now(state, block, user);
    } else {
        state.fences.add_witness(owner, witness, state.space.timeline());
    }
}

/// Whether a stream has been made to wait for the work that must come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub(crate) enum Order {
    Arranged,
    /// That work is on a stream that may be gone, and the driver has no event for the whole device. The caller must wait
    /// for the device itself. The block is pinned meanwhile, so no move can come after that wait.
    HostMustWait,
}

impl Order {
    /// Does what is left, without the lock.
    pub(crate) fn complete(self, engine: &Engine) -> crate::Result<()> {
        if self == Self::HostMustWait { engine.wait_once(|_| Wait::Device) } else { Ok(()) }
    }
}

/// Whether only a fence on the whole device can follow the stream's work once the present call has returned.
fn is_followed_by_device(state: &State, stream: &Stream) -> bool {
    stream.is_transient() && state.fences.is_local(stream)
}

/// The clock for the work of a pin on `stream`.
fn register_for_pin(state: &mut State, stream: &Stream) -> crate::Result<StreamId> {
    state.register(stream, if is_followed_by_device(state, stream) { Role::Owner } else { Role::User })
}

/// Holds the block still for work on `stream`, which is ordered after the block's own. Returns its address.
pub(crate) fn pin(state: &mut State, block: BlockId, stream: &Stream) -> Attempt<(Address, Order)> {
    state.pools.ensure_usable(block.arena.pool(), &state.space)?;
    let user = register_for_pin(state, stream)?;
    let order = order_after_owner(state, block, user)?;
    state.space.set_pinned(block, true);
    graphs::note_pin(state, stream, block);
    events::report_block(state, |block| EventKind::Pin { block }, block, user);
    Ok((state.address_of(block), order))
}

/// Makes `consumer` wait for the work so far on `pinned_on`. Returns the stream that stands for every other, for
/// [`end_shared_use`].
pub(crate) fn share_pin(
    state: &mut State,
    pinned_on: &Stream,
    consumer: Option<&Stream>,
) -> Attempt<(Stream, Order)> {
    let whole_device = state.fences.whole_device()?;
    let Some(consumer) = consumer.filter(|&consumer| consumer != pinned_on) else {
        return Ok((whole_device, Order::Arranged));
    };
    if !state.fences.is_local(consumer) {
        return Err(Error::ForeignStream.into());
    }
    let order = if is_followed_by_device(state, pinned_on) {
        follow_whole_device(state, consumer)?
    } else {
        consumer.follow(pinned_on)?;
        state.journal.count_events_recorded(1);
        Order::Arranged
    };
    state.journal.count_cost(Cost { stream_waits: (order == Order::Arranged).into(), ..Cost::default() });
    Ok((whole_device, order))
}

fn follow_whole_device(state: &mut State, waiter: &Stream) -> crate::Result<Order> {
    let is_arranged = state.fences.follow_whole_device(waiter, &mut state.journal)?;
    Ok(if is_arranged { Order::Arranged } else { Order::HostMustWait })
}

/// The work queued so far on any stream uses the block, which is still pinned.
pub(crate) fn end_shared_use(state: &mut State, block: BlockId, whole_device: &Stream) -> crate::Result<()> {
    let everyone = register_for_pin(state, whole_device)?;
    graphs::note_pin(state, whole_device, block);
    use_until_device_fence(state, block, everyone);
    Ok(())
}

/// [`use_until_now`] with a late fence, since one on the whole device is a risk to captures that nobody announced.
fn use_until_device_fence(state: &mut State, block: BlockId, user: StreamId) {
    if !is_own(state, block, state.fences.stream(user)) {
        state.space.use_until_now(block, user);
        state.note_stamp(user);
    }
}

/// The block may have been freed since the pin.
pub(crate) fn unpin(state: &mut State, block: BlockId, stream: &Stream) -> crate::Result<()> {
    let user = register_for_pin(state, stream)?;
    // The stream may have joined a capture since the pin.
    graphs::note_pin(state, stream, block);
    events::report_block(state, |block| EventKind::Unpin { block }, block, user);
    if is_followed_by_device(state, stream) {
        use_until_device_fence(state, block, user);
    } else {
        use_until_now(state, block, user);
    }
    state.ended_pins.add(block, &state.space);
    state.space.set_pinned(block, false);
    Ok(())
}

/// Makes `user` wait, once, for the work that came before the block was at its address.
fn order_after_owner(state: &mut State, block: BlockId, user: StreamId) -> Attempt<Order> {
    let born = state.space.born(block).expect("the block is live");
    let (stream, owner) = (state.fences.stream(user), state.fences.stream(born.stream));
    let name = stream.id();
    let is_ordered =
        state.space.refs(block).is_some_and(|refs| refs.uses.iter().any(|it| it.ordered_as == Some(name)));
    if stream == owner || is_ordered {
        return Ok(Order::Arranged);
    }
    let link = Link::between(state, stream, owner)?;
    match link {
        Link::Event | Link::EventInGraph => {
            stream.follow(owner)?;
            state.journal.count_events_recorded(1);
        }
        Link::WholeDevice => {
            if follow_whole_device(state, &stream.clone())? == Order::HostMustWait {
                return Ok(Order::HostMustWait);
            }
        }
        Link::OldFence { user_is_captured } => follow_old_fence(state, born, user, user_is_captured)?,
    }
    state.journal.count_cost(Cost { stream_waits: 1, ..Cost::default() });
    // An order within a graph, or after an old fence, does nothing for the pins after the capture.
    if matches!(link, Link::Event | Link::WholeDevice) {
        state.space.set_ordered(block, user, name);
    }
    Ok(Order::Arranged)
}

/// How a stream can be made to wait for a block's own.
#[derive(Clone, Copy)]
enum Link {
    /// Neither is being captured, so it waits for a new event on the owner.
    Event,
    /// The same, but both are in one capture, where the event becomes an edge of the graph.
    EventInGraph,
    /// The owner's handle may be gone, so it waits for a new event on the whole device.
    WholeDevice,
    /// No event can cross the edge of a capture, or cover the whole device during one. The fence from before the capture
    /// began must do.
    OldFence { user_is_captured: bool },
}

impl Link {
    fn between(state: &State, user: &Stream, owner: &Stream) -> crate::Result<Self> {
        let user_graph = state.captures.capture_of(user)?.map(Capture::graph);
        let owner_graph = match owner.is_transient() {
            true => state.captures.known_capture_of(owner).map(Capture::graph),
            false => state.captures.capture_of(owner)?.map(Capture::graph),
        };
        let old_fence = Self::OldFence { user_is_captured: user_graph.is_some() };
        let owner_may_be_gone = owner.is_transient() && owner_graph.is_none();
        if owner_may_be_gone {
            return Ok(if state.is_capturing() { old_fence } else { Self::WholeDevice });
        }
        Ok(match (user_graph, owner_graph) {
            (None, None) => Self::Event,
            _ if user_graph == owner_graph => Self::EventInGraph,
            _ => old_fence,
        })
    }
}

/// Orders `user` after the newest fence of a block's stream, which must have come after the block was `born`. A captured
/// stream cannot wait for work outside its graph, so the host waits in its place.
fn follow_old_fence(state: &mut State, born: Mark, user: StreamId, user_is_captured: bool) -> Attempt<()> {
    match state.fences.last_fence(born.stream).filter(|it| it.epoch >= born.epoch) {
        Some(fenced) if user_is_captured => state.wait_for(Marks::from_iter([fenced]))?,
        Some(fenced) => state.fences.make_wait(user, fenced, &mut state.space, &mut state.journal)?,
        None if state.space.timeline().is_finished(born) => {}
        None => {
            let what = "share a newly allocated block between a captured stream and another";
            return Err(Error::CaptureOpen(what).into());
        }
    }
    Ok(())
}
