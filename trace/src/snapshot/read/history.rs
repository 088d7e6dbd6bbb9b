//! Pairs events into the lifetimes of blocks.
//!
//! A history may begin mid-run and may lack whole kinds of event, and addresses are reused constantly,
//! so events are paired in order and the gaps are filled from the final state.

use foldhash::HashMap;

use super::schema::{Action, Device, Event};
use super::stacks::StackId;

/// An event's number, from 1, or one of the two constants below.
pub(super) type Moment = u32;
pub(super) const BEFORE: Moment = 0;
pub(super) const NEVER: Moment = Moment::MAX;

/// One block's life: `allocated <= freed <= reusable`.
pub(super) struct Lifetime {
    pub(super) address: u64,
    pub(super) requested: u64,
    pub(super) stream: u64,
    pub(super) stack: Option<StackId>,
    pub(super) allocated: Moment,
    pub(super) freed: Moment,
    /// Later than `freed` if another stream was using the block.
    pub(super) reusable: Moment,
}

impl Lifetime {
    fn of(event: &Event, allocated: Moment) -> Self {
        let &Event { address, bytes: requested, stream, stack, .. } = event;
        Self { address, requested, stream, stack, allocated, freed: NEVER, reusable: NEVER }
    }

    fn end(&mut self, now: Moment) {
        self.freed = self.freed.min(now);
        self.reusable = if self.freed.saturating_add(1) >= now { self.freed } else { now };
    }
}

#[derive(Default)]
pub(super) struct History {
    /// In order of allocation.
    pub(super) lifetimes: Vec<Lifetime>,
    /// Events that contradicted those before them.
    pub(super) unpaired: usize,
}

impl History {
    pub(super) fn pair(device: &Device) -> Self {
        let mut pairing = Pairing {
            records_completions: device.events.iter().any(|event| event.action == Action::FreeCompleted),
            ..Pairing::default()
        };
        for (now, event) in (1..).zip(&device.events) {
            match event.action {
                Action::Alloc => pairing.alloc(event, now),
                Action::FreeRequested | Action::FreeCompleted | Action::Free => pairing.free(event, now),
                _ => {}
            }
        }
        pairing.reconcile(device);
        let mut history = pairing.history;
        // Of the blocks from before, those already freed come first, so that they add nothing to the peak.
        history.lifetimes.sort_by_key(|life| (life.allocated, life.freed != BEFORE, life.address));
        history
    }
}

#[derive(Default)]
struct Pairing {
    history: History,
    /// The latest lifetime at each address.
    latest: HashMap<u64, usize>,
    records_completions: bool,
}

impl Pairing {
    fn begin(&mut self, life: Lifetime) -> usize {
        let index = self.history.lifetimes.len();
        self.latest.insert(life.address, index);
        self.history.lifetimes.push(life);
        index
    }

    fn at(&mut self, address: u64) -> Option<&mut Lifetime> {
        self.latest.get(&address).map(|&index| &mut self.history.lifetimes[index])
    }

    fn alloc(&mut self, event: &Event, now: Moment) {
        if let Some(before) = self.at(event.address).filter(|life| life.reusable == NEVER) {
            before.end(now);
            self.history.unpaired += 1;
        }
        self.begin(Lifetime::of(event, now));
    }

    fn free(&mut self, event: &Event, now: Moment) {
        let known = self.latest.get(&event.address).copied();
        let index = known.unwrap_or_else(|| self.begin(Lifetime::of(event, BEFORE)));
        let life = &mut self.history.lifetimes[index];
        if life.reusable != NEVER {
            self.history.unpaired += 1;
        } else if event.action == Action::FreeRequested && self.records_completions {
            life.freed = life.freed.min(now);
        } else {
            life.end(now);
        }
    }

    /// Adds the blocks that are in use at the end and that the events do not account for.
    fn reconcile(&mut self, device: &Device) {
        let after = device.events.len() as Moment + 1;
        for segment in &device.segments {
            for block in &segment.blocks {
                let allocated = match self.at(block.address) {
                    Some(life) if life.reusable == NEVER => continue,
                    // Its free was taken as complete, for want of any completions in the history.
                    Some(life) if block.awaiting => {
                        life.reusable = NEVER;
                        continue;
                    }
                    Some(_) => after,
                    None => BEFORE,
                };
                self.history.unpaired += usize::from(allocated == after);
                self.begin(Lifetime {
                    address: block.address,
                    requested: block.requested,
                    stream: segment.stream,
                    stack: block.stack,
                    allocated,
                    freed: if block.awaiting { allocated } else { NEVER },
                    reusable: NEVER,
                });
            }
        }
    }
}
