//! Replays whose observations are numbered. Simulated ones repeat exactly, so a number found in one
//! replay names the same moment in the next.

use std::sync::mpsc::{self, Receiver};

use vmheap::{Event, EventKind, Heap, Subscription};
use vmheap_trace::{Outcome, Progress, Replay, ReplayError, Trace};

/// Runs a replay, handing `observe` each observation and its number until it fails.
pub(super) fn watch(
    trace: &Trace,
    replay: &Replay,
    mut observe: impl FnMut(usize, Progress) -> vmheap::Result<()>,
) -> Result<Outcome, ReplayError> {
    let (mut observation, mut result) = (0, Ok(()));
    let outcome = replay.run_observed(trace, |progress| {
        if result.is_ok() {
            result = observe(observation, progress);
        }
        observation += 1;
    })?;
    result.map(|()| outcome).map_err(ReplayError::Setup)
}

/// [`watch`], with the allocations and compactions since the last observation.
pub(super) fn watch_events(
    trace: &Trace,
    replay: &Replay,
    mut observe: impl FnMut(usize, Progress, &mut dyn Iterator<Item = Event>) -> vmheap::Result<()>,
) -> Result<Outcome, ReplayError> {
    let mut listening = None;
    watch(trace, replay, |observation, progress| {
        let (_, events) = match &mut listening {
            Some(listening) => listening,
            none => none.insert(listen(progress.heap)?),
        };
        observe(observation, progress, &mut events.try_iter())?;
        events.try_iter().for_each(drop);
        Ok(())
    })
}

fn listen(heap: &Heap) -> vmheap::Result<(Subscription, Receiver<Event>)> {
    let (sender, receiver) = mpsc::channel();
    let subscription = heap.listen(move |event| {
        if matches!(event.kind, EventKind::Compaction(_) | EventKind::Allocate { .. }) {
            let _ = sender.send(event.clone());
        }
    })?;
    Ok((subscription, receiver))
}
