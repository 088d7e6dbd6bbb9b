//! Repeating steps: starting each from the same layout, so that the same mappings serve again.
//!
//! Remembered mappings make a remap free only if the same chunks are free when it comes round again.
//! A step that ends in another layout than it began in may never get there. So once a step has
//! repeated and still remaps, the homes of its chunks are noted, and each later step ends by taking
//! free chunks back to them. That needs no driver call, and neither, soon, does the step.

use crate::arena::{Backing, Residence};
use crate::plan::{Plan, Step};
use crate::space::Space;
use crate::timeline::StreamId;
use crate::units::{Bytes, ChunkId, PoolId, Slot, Slots};
use crate::window::{Depth, Standing, Survey};

/// Most steps settle by themselves, and then need no miss at all. This many get the chance.
const GRACE: u32 = 2;
/// After this many more that remap, the step needs more mappings than are kept, and is left alone.
const PATIENCE: u32 = 16;

/// A step's allocations, counted and summed. Two steps that agree are taken to be the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Beat {
    allocations: u64,
    bytes: Bytes,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Rhythm {
    this_step: Beat,
    last_step: Beat,
    has_remapped: bool,
    /// How many repeats of this step have remapped.
    restless: u32,
    /// Where chunks go back to, by address.
    homes: Vec<(Slot, ChunkId)>,
}

impl Rhythm {
    #[inline]
    pub(crate) fn note_allocation(&mut self, size: Bytes) {
        self.this_step.allocations += 1;
        self.this_step.bytes = self.this_step.bytes.wrapping_add(size);
    }

    pub(crate) fn note_remap(&mut self) {
        self.has_remapped = true;
    }

    /// Whether every stale slot will be wanted again.
    pub(crate) fn is_kept(&self) -> bool {
        !self.homes.is_empty()
    }
}

impl Space {
    /// Notes that a step of the program has ended. The plan, if any, makes no driver call.
    pub fn end_step(&mut self, stream: StreamId) -> Option<Plan> {
        let id = PoolId::DEFAULT.large();
        // With several streams, what is free depends on timing as well, so layouts do not repeat.
        let can_rewind = self.rules.late_unmap && !self.is_shared() && self.supply(id, 0, 0).remap;
        let mut rhythm = std::mem::take(&mut self.rhythm);
        let step = std::mem::take(&mut rhythm.this_step);
        let repeats = std::mem::replace(&mut rhythm.last_step, step) == step;
        let remapped = u32::from(std::mem::take(&mut rhythm.has_remapped));
        rhythm.restless = if repeats && can_rewind { rhythm.restless.saturating_add(remapped) } else { 0 };

        let mut plan = None;
        if !(GRACE..GRACE + PATIENCE).contains(&rhythm.restless) {
            rhythm.homes = Vec::new();
        } else if rhythm.is_kept() {
            plan = Some(self.plan_rewind(stream, &rhythm.homes));
        } else {
            let homes = self.arena(id).mappings().filter(|(_, backing)| matches!(backing, Backing::Home(_)));
            rhythm.homes.extend(homes.filter_map(|(slot, backing)| Some((slot, backing.chunk()?))));
        }
        self.rhythm = rhythm;
        plan
    }

    /// Takes back to `homes` the chunks that are wholly free and still mapped there.
    fn plan_rewind(&self, stream: StreamId, homes: &[(Slot, ChunkId)]) -> Plan {
        let id = PoolId::DEFAULT.large();
        let arena = self.arena(id);
        let survey = Survey::new(self, arena, stream, Standing::Own, Depth::Quick(Bytes::MAX));
        let free: Vec<Slots> =
            survey.stretches.iter().map(|it| it.extent.whole_slots(arena.chunk_size())).collect();
        let is_free =
            |slot| free.get(free.partition_point(|it| it.end <= slot)).is_some_and(|it| it.contains(slot));
        let journeys = homes.iter().filter_map(|&(to, chunk)| match arena.backing(to) {
            Backing::Stale { chunk: mapped, .. } if mapped == chunk => {
                match arena.chunks.get(chunk).residence {
                    Residence::Home(from) if is_free(from) => Some((from, to)),
                    Residence::Home(_) | Residence::Homeless(_) => None,
                }
            }
            _ => None,
        });
        let (mut from, to): (Vec<Slot>, Vec<Slot>) = journeys.unzip();
        from.sort_unstable();
        let mut plan = Plan::new(id, stream);
        plan.steps.extend(Slots::group(from).into_iter().map(Step::Vacate));
        plan.steps.extend(Slots::group(to).into_iter().map(Step::Settle));
        plan
    }
}
