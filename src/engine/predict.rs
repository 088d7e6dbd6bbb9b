//! The predictor: its gates, which need no lock, and then the planner's verdict.

use vmheap_planner::{PoolId, StreamId, predictor};

use super::{Engine, Requester, State};
use crate::compaction::{Prediction, Rule};

/// The requester's stream. One that has never allocated has no free spans.
#[inline]
fn stream_of(state: &State, requester: Requester) -> StreamId {
    state.streams.find_owner(requester.stream, &state.fences).unwrap_or(StreamId::NOBODY)
}

/// The gates were open just now, so no capture is open and no capture's pool is looked for.
fn judge(engine: &Engine, state: &State, requester: Requester, sizes: &[u64]) -> Prediction {
    let (pool, stream) = (requester.pool.unwrap_or(PoolId::DEFAULT), stream_of(state, requester));
    Prediction::new(predictor::judge(&state.space, pool, stream, sizes, engine.config.try_allocate))
}

#[inline]
pub(crate) fn predict(engine: &Engine, requester: Requester, sizes: &[u64]) -> Prediction {
    match engine.counters.closed_gate(sizes) {
        Some(rule) => Prediction::gated(rule),
        None => engine
            .inspect(|state| judge(engine, state, requester, sizes))
            .unwrap_or(Prediction::gated(Rule::Off)),
    }
}

/// The rule of [`predict`], for a caller that holds the lock.
pub(super) fn rule_for(engine: &Engine, state: &State, requester: Requester, sizes: &[u64]) -> Rule {
    engine.counters.closed_gate(sizes).unwrap_or_else(|| judge(engine, state, requester, sizes).rule)
}

/// The answer of [`predict`] alone. Rules 3 and 4 are shortcuts to what the simulation would say, and rule 4 takes
/// longer than the simulation, so they are skipped where it may run.
#[inline]
pub(crate) fn needs_compact(engine: &Engine, requester: Requester, sizes: &[u64]) -> bool {
    if engine.counters.closed_gate(sizes).is_some() {
        return false;
    }
    let answer = engine.inspect(|state| {
        if !engine.config.try_allocate {
            return judge(engine, state, requester, sizes).needs_compact;
        }
        let pool = requester.pool.unwrap_or(PoolId::DEFAULT);
        !predictor::fits(&state.space, pool, stream_of(state, requester), sizes)
    });
    answer.unwrap_or(false)
}

pub(crate) fn try_alloc_batch(engine: &Engine, requester: Requester, sizes: &[u64]) -> bool {
    let answer = engine.edit(|state| {
        let pool = match (requester.pool, state.captures.capture_of(requester.stream)) {
            (Some(pool), _) => pool,
            (None, Ok(capture)) => capture.map_or(PoolId::DEFAULT, |capture| capture.pool()),
            (None, Err(_)) => return false,
        };
        let is_usable = state.ensure_alive().is_ok() && state.pools.is_awake(pool);
        let fits = is_usable && predictor::fits(&state.space, pool, stream_of(state, requester), sizes);
        if fits {
            // The caller now counts on an allocation with no driver work.
            state.policy.postpone_consolidation();
        }
        fits
    });
    answer.unwrap_or(false)
}
