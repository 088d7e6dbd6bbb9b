//! Taking free chunks back to where a repeating step found them. `rhythm` says when.

use crate::arena::{Backing, Residence};
use crate::plan::{Plan, Step};
use crate::space::{Space, Standing};
use crate::timeline::StreamId;
use crate::units::{Bytes, ChunkId, PoolId, Slot, Slots};
use crate::window::{Depth, Survey};

impl Space {
    /// Notes that a step of the program has ended. The plan, if any, makes no driver call.
    pub fn end_step(&mut self, stream: StreamId) -> Option<Plan> {
        let id = PoolId::DEFAULT.large();
        // With several streams, what is free depends on timing as well, so layouts do not repeat.
        let can_rewind = self.rules.late_unmap && !self.is_shared() && self.supply(id, 0, 0).remap;
        let mut rhythm = std::mem::take(&mut self.rhythm);
        let rewinds = rhythm.end_step(can_rewind, self.arena(id).homes());
        self.rhythm = rhythm;
        rewinds.then(|| self.plan_rewind(stream, self.rhythm.homes()))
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
