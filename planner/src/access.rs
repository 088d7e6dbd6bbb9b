//! What a stream must wait for before it takes bytes that others have used.

use crate::arena::{Arena, Span, State};
use crate::permissions::Permissions;
use crate::plan::{Plan, Step};
use crate::space::Space;
use crate::timeline::{Mark, Marks, StreamId, Timeline};
use crate::units::{ArenaId, Extent};

/// What it takes for the asking stream to use some free bytes, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Access {
    /// Nothing: they are its own.
    Own,
    /// A claim: they are another stream's, whose work on them has finished.
    Finished,
    /// A wait on the device.
    Busy,
}

impl Access {
    /// How `stream` could come by the bytes of `span`, if at all.
    #[inline]
    pub(crate) fn to(timeline: &Timeline, arena: &Arena, span: &Span, stream: StreamId) -> Option<Self> {
        match span.state {
            State::Free(mark) if mark.stream == stream => Some(Self::Own),
            State::Free(mark) if timeline.is_finished(mark) => Some(Self::Finished),
            State::Free(_) => Some(Self::Busy),
            State::Awaiting { .. } if arena.refs(span).is_some_and(|refs| !refs.is_held()) => {
                Some(Self::Busy)
            }
            State::Awaiting { .. } | State::Unreserved | State::Gap | State::Live { .. } => None,
        }
    }

    /// The most that `permissions` allow.
    pub(crate) fn permitted(permissions: Permissions) -> Self {
        if !permissions.share {
            Self::Own
        } else if !permissions.wait {
            Self::Finished
        } else {
            Self::Busy
        }
    }
}

/// The work that `stream` must wait for before it takes the bytes of `span`, which is not a live block.
pub(crate) fn hazards(
    timeline: &Timeline,
    arena: &Arena,
    span: &Span,
    stream: StreamId,
) -> impl Iterator<Item = Mark> {
    hazards_of_moving(timeline, arena, span, stream, Permissions::ALL)
}

/// [`hazards`], for any span that a move reads or writes.
pub(crate) fn hazards_of_moving(
    timeline: &Timeline,
    arena: &Arena,
    span: &Span,
    stream: StreamId,
    permissions: Permissions,
) -> impl Iterator<Item = Mark> {
    let own = match span.state {
        State::Unreserved | State::Gap => None,
        State::Free(mark) | State::Awaiting { freed: mark, .. } => Some(mark),
        State::Live { born, .. } if permissions.movable_blocks_are_idle => timeline.outstanding(born.stream),
        State::Live { born, .. } => Some(timeline.now(born.stream)),
    };
    let others = arena.refs(span).into_iter().flat_map(|refs| refs.marks());
    own.into_iter().chain(others).filter(move |&mark| mark.stream != stream && !timeline.is_finished(mark))
}

/// The plan that gives particular bytes to `stream`, unless they are not all free or awaiting streams.
/// It may take other streams' bytes, and wait for them.
pub fn plan_claim(space: &mut Space, id: ArenaId, stream: StreamId, extent: Extent) -> Option<Plan> {
    let arena = space.arena(id);
    if arena.ranges().last().is_none_or(|last| extent.end > last.end.start(arena.chunk_size())) {
        return None;
    }
    let mut waits = Marks::default();
    for span in space.spans_in(id, extent) {
        Access::to(space.timeline(), space.arena(id), &span, stream)?;
        waits.extend(hazards(space.timeline(), space.arena(id), &span, stream));
    }
    let mut plan = Plan::new(id, stream);
    plan.wait_for(&waits);
    plan.steps.push(Step::Claim(extent));
    Some(plan)
}
