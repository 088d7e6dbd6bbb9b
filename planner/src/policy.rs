//! Grow or remap: the choice that every miss makes, and what the heap remembers in order to make it.
//!
//! The goals, in order: a job survives, then it stops calling the driver, then it reserves little.
//!
//! Remapping is not free of waste. Taking the whole chunks out of a free run *strands* its two ends: what
//! was one hole becomes two slivers, which only the smallest requests can use.
//!
//! ```text
//! before  │ live │      free       │ live │
//! after   │ live │fr│   gap    │fr │ live │
//! ```
//!
//! Do that often enough and a job dies that growth alone would have finished. So while the heap can grow,
//! it remaps only when both of these hold:
//!
//! - Growing would take it beyond the *slack*, a share of the most ever allocated.
//! - The run is worth its [price](Policy::price): it yields that many bytes in whole chunks for each byte
//!   that it strands.
//!
//! Remapping also leaves the free chunks in many short runs, so that the next large request has to remap as
//! well. `troughs` finds the moments to undo that, and `consolidate` makes the plan.
//!
//! The policy only chooses among valid plans, and never makes a request fail. On a full device any free
//! chunk may move, and what the policy would rather not create is still created if remapping cannot serve.

use crate::plan::{Plan, Step};
use crate::space::Space;
use crate::troughs::Troughs;
use crate::units::{Bytes, PoolId};

/// The [price](Policy::price) on a device that is at most half full. A run strands a chunk on average, so this is
/// about the length of the shortest that is remapped. Less costs jobs on full devices; more, utilisation.
const LEAST_PRICE: f64 = 32.0;
/// A huge request pays less: it would leave far more idle by growing, and there are few such.
const LEAST_PRICE_IF_HUGE: f64 = 14.0;
/// Remapping the whole heap this many times doubles the price.
const HEAPS_TO_DOUBLE_PRICE: f64 = 3.0;
/// There is no consolidation until requests have remapped the peak divided by this.
const PEAK_PER_FIRST_CONSOLIDATION: Bytes = 4;
/// After this many handovers of memory between streams, the heap would rather grow than make another.
const MOST_HANDOVERS: u64 = 32;
/// How far above the peak it may grow for that reason.
const EXTRA_FOR_STREAMS: Bytes = 48 << 20;

/// What the heap has learnt of the program, and how it chooses between growing and remapping.
#[derive(Clone, Debug)]
pub struct Policy {
    slack_ratio: f64,
    /// The most that has been resident. Resetting statistics does not touch it.
    peak_resident: Bytes,
    /// Bytes that have been mapped at a second address, to serve requests and to consolidate.
    remapped: Bytes,
    /// The part of `remapped` that was to consolidate.
    consolidated: Bytes,
    /// How many misses were served, while several streams allocate, with no new chunk.
    handovers: u64,
    troughs: Troughs,
}

impl Policy {
    /// A policy that grows freely to `slack_ratio` more than the most ever allocated.
    pub fn new(slack_ratio: f64) -> Self {
        Self {
            slack_ratio,
            peak_resident: 0,
            remapped: 0,
            consolidated: 0,
            handovers: 0,
            troughs: Troughs::default(),
        }
    }

    /// Notes that a block of `size` bytes, already taken from `space`, went to the caller. Trial placements
    /// are not noted.
    #[inline]
    pub fn note_allocation(&mut self, space: &Space, size: Bytes) {
        let resident = space.resident();
        // New peaks are rare, so a branch is cheaper than the store that `max` would make.
        if resident > self.peak_resident {
            self.peak_resident = resident;
        }
        self.troughs.note_allocation(resident.saturating_sub(size), resident, self.peak_resident);
    }

    /// Notes a plan that is about to be carried out.
    pub fn note_plan(&mut self, space: &Space, plan: &Plan) {
        self.remapped += remapped_by(space, plan);
        let is_claim = |step: &Step| matches!(step, Step::Claim(_));
        if space.is_shared() && plan.steps.iter().any(is_claim) && !plan.steps.contains(&Step::Create) {
            self.handovers += 1;
        }
        // A free run is cut when chunks leave it, or when another stream takes a large piece.
        let arena = space.arena(plan.arena);
        let cuts_a_run = |step: &Step| match step {
            Step::Vacate(_) => true,
            Step::Claim(extent) => space.is_shared() && arena.is_huge(extent.size()),
            _ => false,
        };
        if plan.arena == PoolId::DEFAULT.large() && plan.steps.iter().any(cuts_a_run) {
            self.troughs.watch();
        }
    }

    /// Whether the next allocation should first ask for a [consolidation](crate::Planner::plan_consolidation).
    #[inline]
    pub fn wants_to_consolidate(&self, space: &Space) -> bool {
        self.troughs.is_reached(space.resident())
    }

    /// Notes that the heap has asked for a consolidation, and carried out the plan if there was one.
    pub fn note_consolidation(&mut self, space: &Space, plan: Option<&Plan>) {
        self.consolidated += plan.map_or(0, |plan| remapped_by(space, plan));
        self.troughs.stop_watching();
    }

    /// Leaves the free spans alone until the next trough, because the program has been told that there is room in them.
    pub fn postpone_consolidation(&mut self) {
        self.troughs.skip_this_one();
    }

    /// How much it would rather grow by than remap, for `wanted` more allocated bytes.
    pub(crate) fn allowance(&self, space: &Space, wanted: Bytes) -> Bytes {
        let peak = self.peak_resident.max(space.resident().saturating_add(wanted));
        ((peak as f64 * (1.0 + self.slack_ratio)) as Bytes).saturating_sub(space.reserved())
    }

    /// Whether a stream should grow by `bytes` rather than take another's idle span. Each handover costs a miss
    /// and a fence, so streams that keep passing a little memory back and forth get some of their own.
    pub(crate) fn prefers_own_memory(&self, space: &Space, bytes: Bytes) -> bool {
        let wanted = space.reserved().saturating_add(bytes);
        self.handovers >= MOST_HANDOVERS
            && wanted <= self.peak_resident + EXTRA_FOR_STREAMS
            && wanted <= space.rules().capacity / 2
    }

    /// The bytes in whole chunks that a free run must yield for each byte that it strands, to serve a
    /// request of `size` bytes while the heap could grow instead.
    ///
    /// It rises once the job fills more than half of the device, since stranded bytes are then more likely to
    /// be missed. It also rises with all that has been remapped, so that a loop which keeps remapping buys memory and settles.
    pub(crate) fn price(&self, space: &Space, size: Bytes) -> u64 {
        let (capacity, peak) = (space.rules().capacity, self.peak_resident.max(space.resident()).max(1));
        let scarcity = (peak as f64 / capacity.saturating_sub(peak).max(1) as f64).max(1.0);
        let churn = 1.0 + self.remapped as f64 / peak as f64 / HEAPS_TO_DOUBLE_PRICE;
        let is_huge = space.arena(PoolId::DEFAULT.large()).is_huge(size);
        let least = if is_huge { LEAST_PRICE_IF_HUGE } else { LEAST_PRICE };
        (least * scarcity * churn) as u64
    }

    /// Whether the loop has had its chance to settle by itself. One whose steps are all alike soon gives the layout a
    /// shape that suits them, which consolidating would undo.
    pub(crate) fn has_remapped_enough_to_consolidate(&self) -> bool {
        self.remapped >= self.peak_resident / PEAK_PER_FIRST_CONSOLIDATION
    }

    /// The most that a consolidation may remap. It is a guess that the future resembles the past, so all
    /// of them together may remap only half as much as requests have.
    pub(crate) fn consolidation_budget(&self) -> Bytes {
        (self.remapped.saturating_sub(self.consolidated) / 2).saturating_sub(self.consolidated)
    }
}

/// The bytes that `plan` maps at a second address. Going back to a remembered mapping is not counted.
fn remapped_by(space: &Space, plan: &Plan) -> Bytes {
    let remaps = plan.steps.iter().filter(|step| matches!(step, Step::Map { source: Some(_), .. }));
    remaps.count() as u64 * space.arena(plan.arena).chunk_size()
}
