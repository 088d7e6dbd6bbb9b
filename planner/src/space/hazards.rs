//! What a stream must wait for before it takes bytes that others have used.

use super::Space;
use crate::arena::{Arena, Span, State};
use crate::plan::{Plan, Step};
use crate::timeline::{Mark, Marks, StreamId};
use crate::units::{ArenaId, Extent};

/// What it takes for the asking stream to use some free bytes, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Standing {
    /// Nothing: they are its own.
    Own,
    /// A claim: they are another stream's, whose work on them has finished.
    Finished,
    /// A wait on the device.
    Busy,
}

impl Space {
    /// How `stream` could come by the bytes of `span`, if at all.
    #[inline]
    pub(crate) fn standing(&self, arena: &Arena, span: &Span, stream: StreamId) -> Option<Standing> {
        match span.state {
            State::Free(mark) if mark.stream == stream => Some(Standing::Own),
            State::Free(mark) if self.timeline.is_finished(mark) => Some(Standing::Finished),
            _ => self.is_takeable(arena, span).then_some(Standing::Busy),
        }
    }

    /// The worst standing that may be had now. In a capture no stream may be made to wait.
    pub(crate) fn utmost_reach(&self) -> Standing {
        if self.capturing { Standing::Finished } else { Standing::Busy }
    }

    /// Whether `span` is free, or could be made so by waiting for streams.
    fn is_takeable(&self, arena: &Arena, span: &Span) -> bool {
        match span.state {
            State::Free(_) => true,
            State::Awaiting { .. } => arena.ties(span).is_some_and(|ties| !ties.is_held()),
            State::Gap | State::Live { .. } => false,
        }
    }

    /// The work that `stream` must wait for before it touches the bytes of `span`.
    pub(crate) fn hazards(&self, arena: &Arena, span: &Span, stream: StreamId) -> impl Iterator<Item = Mark> {
        let own = match span.state {
            State::Gap => None,
            State::Free(mark) | State::Awaiting { freed: mark, .. } => Some(mark),
            State::Live { born, .. } => Some(self.timeline.now(born.stream)),
        };
        let others = arena.ties(span).into_iter().flat_map(|ties| ties.marks());
        own.into_iter()
            .chain(others)
            .filter(move |&mark| mark.stream != stream && !self.timeline.is_finished(mark))
    }

    /// The plan that gives particular bytes to `stream`, unless they are not all free or awaiting streams.
    pub fn plan_claim(&mut self, id: ArenaId, stream: StreamId, extent: Extent) -> Option<Plan> {
        let arena = &mut self.arenas[id.index()];
        if extent.end > u64::from(arena.slot_count()) * arena.chunk_size() {
            return None;
        }
        let spans: Vec<Span> = arena.overlapping(extent).map(|(_, span)| *span).collect();
        let mut waits = Marks::default();
        for span in &spans {
            self.is_takeable(self.arena(id), span).then_some(())?;
            waits.extend(self.hazards(self.arena(id), span, stream));
        }
        let mut plan = Plan::new(id, stream);
        plan.wait_for(&waits);
        plan.steps.push(Step::Claim(extent));
        Some(plan)
    }
}
