//! The checker's own picture of an arena, and what each step may do to it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::fault::Fault;
use super::memory::Memory;
use super::ranges::Ranges;
use crate::arena::{Backing, BlockFlags, State};
use crate::plan::{Move, Plan, Step};
use crate::space::Space;
use crate::timeline::{Mark, StreamId};
use crate::units::{Bytes, Extent, Slots, SpanId};

#[derive(Clone, Debug, PartialEq, Eq)]
enum Tenant {
    /// Free, or awaiting streams, in which case it has no owner.
    Free(Option<StreamId>),
    Block {
        id: SpanId,
        movable: bool,
    },
    /// Freed, but a graph or a pin keeps it.
    Kept,
}

/// Bytes at home, and the unfinished work that may use them.
#[derive(Clone, Debug)]
struct Region {
    tenant: Tenant,
    uses: Vec<Mark>,
}

pub(super) struct Model<'a> {
    space: &'a Space,
    stream: StreamId,
    chunk: u64,
    slot_count: u64,
    frozen: bool,
    headroom: u64,
    memory: Memory,
    regions: Ranges<Region>,
    /// The stale slots, and the unfinished work that may use each.
    stale: BTreeMap<u64, Vec<Mark>>,
    /// By chunk, how many addresses it has.
    addresses: BTreeMap<u64, u32>,
    housed: BTreeSet<u64>,
    /// By homeless chunk, the unfinished work that may use it.
    baggage: BTreeMap<u64, Vec<Mark>>,
    spare: Vec<u64>,
    waited: Vec<Mark>,
    blocks: BTreeMap<SpanId, Range<u64>>,
}

fn ensure(holds: bool, fault: Fault) -> Result<(), Fault> {
    if holds { Ok(()) } else { Err(fault) }
}

impl<'a> Model<'a> {
    pub(super) fn new(space: &'a Space, plan: &Plan) -> Result<Self, Fault> {
        let arena = space.arena(plan.arena);
        let mut model = Self {
            space,
            stream: plan.stream,
            chunk: arena.chunk_size(),
            slot_count: arena.slot_count().into(),
            frozen: arena.is_frozen(),
            headroom: space.headroom(),
            memory: Memory::new(arena.chunk_size()),
            regions: Ranges::default(),
            stale: BTreeMap::new(),
            addresses: arena.chunk_ids().map(|chunk| (chunk.0.into(), 0)).collect(),
            housed: BTreeSet::new(),
            baggage: BTreeMap::new(),
            spare: Vec::new(),
            waited: Vec::new(),
            blocks: BTreeMap::new(),
        };
        let unfinished =
            |marks: Vec<Mark>| marks.into_iter().filter(|&it| !space.timeline.is_finished(it)).collect();
        for (slot, backing) in arena.mappings() {
            let (slot, chunk) = (u64::from(slot.0), u64::from(backing.chunk().ok_or(Fault::NoSuchChunk)?.0));
            model.memory.pages.insert(slot, chunk);
            *model.addresses.entry(chunk).or_default() += 1;
            if let Backing::Stale { last_use, .. } = backing {
                let uses: Vec<Mark> = unfinished(vec![last_use]);
                model.baggage.entry(chunk).or_default().extend(&uses);
                model.stale.insert(slot, uses);
            } else {
                model.housed.insert(chunk);
            }
        }
        model.spare =
            model.addresses.iter().filter(|(_, count)| **count == 0).map(|(chunk, _)| *chunk).collect();
        for (id, span) in arena.spans() {
            let range = span.offset..span.offset + span.size;
            let ties = arena.ties(span).cloned().unwrap_or_default();
            let (tenant, own) = match span.state {
                State::Gap => continue,
                State::Free(mark) => (Tenant::Free(Some(mark.stream)), mark),
                State::Awaiting { freed, .. } => {
                    (if ties.pins + ties.holds > 0 { Tenant::Kept } else { Tenant::Free(None) }, freed)
                }
                State::Live { born, flags, .. } => {
                    model.memory.fill(id, &range)?;
                    model.blocks.insert(id, range.clone());
                    let is_known = ties.pins + ties.holds > 0 || ties.uses.iter().any(|it| it.until_freed);
                    let movable = flags.contains(BlockFlags::MOVABLE) && !is_known;
                    (Tenant::Block { id, movable }, space.timeline.now(born.stream))
                }
            };
            model
                .regions
                .set(range, Region { tenant, uses: unfinished(ties.marks().chain([own]).collect()) });
        }
        Ok(model)
    }

    pub(super) fn step(&mut self, step: &Step) -> Result<(), Fault> {
        let only_adds =
            matches!(step, Step::Create | Step::Map { twin: None, .. } | Step::Settle(_) | Step::Claim(_));
        let takes_addresses = matches!(step, Step::Vacate(_) | Step::Move(_) | Step::Shift { .. });
        ensure(
            !(self.space.capturing && !only_adds || self.frozen && takes_addresses),
            Fault::DisturbsGraph,
        )?;
        match *step {
            Step::Create => {
                self.headroom = self.headroom.checked_sub(self.chunk).ok_or(Fault::ExceedsCapacity)?;
                let chunk = self.addresses.keys().next_back().map_or(0, |last| last + 1);
                self.addresses.insert(chunk, 0);
                self.spare.push(chunk);
            }
            Step::Release => {
                self.spare.pop().ok_or(Fault::NoSuchChunk)?;
                self.headroom += self.chunk;
            }
            Step::Map { slot, twin } => self.map(slot.0.into(), twin.map(|twin| twin.0.into()))?,
            Step::Unmap(slot) => self.unmap(slot.0.into())?,
            Step::Wait(mark) => self.waited.push(mark),
            Step::Claim(extent) => self.claim(extent)?,
            Step::Vacate(slots) => self.vacate(slots)?,
            Step::Settle(slots) => self.settle(slots)?,
            Step::Move(motion) => self.relocate(motion)?,
            Step::Shift { from, to } => self.shift(from, Slots::at(to, from.count()))?,
        }
        Ok(())
    }

    fn bytes(&self, slots: Slots) -> Range<u64> {
        u64::from(slots.start.0) * self.chunk..u64::from(slots.end.0) * self.chunk
    }

    /// Bytes of the plan's stream, on which it may have work.
    fn ours(&self, tenant: Tenant, in_use: bool) -> Region {
        Region { tenant, uses: in_use.then(|| self.space.timeline.now(self.stream)).into_iter().collect() }
    }

    fn ensure_ordered(&self, uses: &[Mark]) -> Result<(), Fault> {
        let is_waited =
            |it: &Mark| self.waited.iter().any(|wait| wait.stream == it.stream && wait.epoch >= it.epoch);
        ensure(uses.iter().all(|it| it.stream == self.stream || is_waited(it)), Fault::MissingWait)
    }

    fn map(&mut self, slot: u64, twin: Option<u64>) -> Result<(), Fault> {
        ensure(slot < self.slot_count && !self.memory.pages.contains_key(&slot), Fault::SlotUnavailable)?;
        ensure(twin.is_none() || self.space.rules.late_unmap, Fault::Aliases)?;
        let chunk = match twin {
            Some(twin) => self.memory.pages.get(&twin).copied().filter(|_| !self.stale.contains_key(&twin)),
            None => self.spare.pop(),
        };
        let chunk = chunk.ok_or(Fault::NoSuchChunk)?;
        self.memory.pages.insert(slot, chunk);
        self.stale.insert(slot, Vec::new());
        *self.addresses.entry(chunk).or_default() += 1;
        Ok(())
    }

    fn unmap(&mut self, slot: u64) -> Result<(), Fault> {
        ensure(self.stale.remove(&slot).ok_or(Fault::UnmapsNonStale)?.is_empty(), Fault::UnmapsInUse)?;
        let chunk = self.memory.pages.remove(&slot).ok_or(Fault::UnmapsNonStale)?;
        let count = self.addresses.entry(chunk).or_default();
        *count -= 1;
        if *count == 0 {
            self.spare.push(chunk);
        }
        Ok(())
    }

    /// The regions of bytes that must be free.
    fn free_regions(&self, range: Range<u64>) -> Result<Vec<Region>, Fault> {
        let regions: Vec<_> =
            self.regions.tiling(range).ok_or(Fault::NotFree)?.into_iter().map(|it| it.1).collect();
        ensure(regions.iter().all(|it| matches!(it.tenant, Tenant::Free(_))), Fault::NotFree)
            .map(|()| regions)
    }

    fn claim(&mut self, extent: Extent) -> Result<(), Fault> {
        let found = self.free_regions(extent.start..extent.end)?;
        found.iter().try_for_each(|it| self.ensure_ordered(&it.uses))?;
        // A block that awaits streams is taken over whole.
        for (range, region) in self.regions.overlapping(extent.start..extent.end) {
            if region.tenant == Tenant::Free(None) {
                self.regions.set(range, self.ours(Tenant::Free(Some(self.stream)), true));
            }
        }
        let in_use = found.iter().any(|it| !it.uses.is_empty());
        self.regions.set(extent.start..extent.end, self.ours(Tenant::Free(Some(self.stream)), in_use));
        Ok(())
    }

    fn vacate(&mut self, slots: Slots) -> Result<(), Fault> {
        let found = self.free_regions(self.bytes(slots))?;
        ensure(found.iter().all(|it| it.tenant != Tenant::Free(None)), Fault::NotFree)?;
        let uses: Vec<Mark> = found.into_iter().flat_map(|it| it.uses).collect();
        // The books keep one mark for each stale slot.
        ensure(uses.windows(2).all(|pair| pair[0].stream == pair[1].stream), Fault::ForgetsUse)?;
        self.leave(slots, &uses)
    }

    fn leave(&mut self, slots: Slots, uses: &[Mark]) -> Result<(), Fault> {
        self.regions.clear(self.bytes(slots));
        let uses: Vec<Mark> = uses.iter().max().into_iter().copied().collect();
        for slot in slots.iter().map(|slot| u64::from(slot.0)) {
            let chunk = *self.memory.pages.get(&slot).ok_or(Fault::TouchesUnmapped)?;
            self.housed.remove(&chunk);
            self.baggage.insert(chunk, uses.clone());
            self.stale.insert(slot, uses.clone());
        }
        Ok(())
    }

    fn settle(&mut self, slots: Slots) -> Result<(), Fault> {
        let mut in_use = false;
        for slot in slots.iter().map(|slot| u64::from(slot.0)) {
            let chunk = *self.memory.pages.get(&slot).ok_or(Fault::TouchesUnmapped)?;
            ensure(self.stale.remove(&slot).is_some() && self.housed.insert(chunk), Fault::SecondHome)?;
            let uses = self.baggage.remove(&chunk).unwrap_or_default();
            self.ensure_ordered(&uses)?;
            in_use |= !uses.is_empty();
        }
        self.regions.set(self.bytes(slots), self.ours(Tenant::Free(Some(self.stream)), in_use));
        Ok(())
    }

    fn ensure_claimed(&self, range: Range<u64>) -> Result<(), Fault> {
        ensure(
            self.free_regions(range)?.iter().all(|it| it.tenant == Tenant::Free(Some(self.stream))),
            Fault::NotFree,
        )
    }

    /// Takes a block off `range`, which is then free.
    fn lift(&mut self, id: SpanId, range: Range<u64>) -> Result<(), Fault> {
        ensure(self.blocks.get(&id) == Some(&range), Fault::MovesFixed)?;
        for (_, region) in self.regions.overlapping(range.clone()) {
            ensure(region.tenant == Tenant::Block { id, movable: true }, Fault::MovesFixed)?;
            self.ensure_ordered(&region.uses)?;
        }
        self.regions.set(range, self.ours(Tenant::Free(Some(self.stream)), true));
        Ok(())
    }

    fn lower(&mut self, id: SpanId, range: Range<u64>) -> Result<(), Fault> {
        self.ensure_claimed(range.clone())?;
        self.regions.set(range.clone(), self.ours(Tenant::Block { id, movable: true }, true));
        self.blocks.insert(id, range);
        Ok(())
    }

    fn relocate(&mut self, motion: Move) -> Result<(), Fault> {
        let Move { block, from, to, piece } = motion;
        ensure(piece > 0, Fault::CopyOverlapsItself)?;
        self.lift(block, from.start..from.end)?;
        self.lower(block, to..to + (from.end - from.start))?;
        motion.copies().try_for_each(|(from, to)| self.memory.copy(from.start..from.end, to))
    }

    fn shift(&mut self, from: Slots, to: Slots) -> Result<(), Fault> {
        let (old, new) = (self.bytes(from), self.bytes(to));
        let mut lifted = Vec::new();
        for (range, region) in self.regions.overlapping(old.clone()) {
            if let Tenant::Block { id, .. } = region.tenant {
                ensure(old.start <= range.start && range.end <= old.end, Fault::LosesContents)?;
                self.lift(id, range.clone())?;
                lifted.push((id, range.start - old.start + new.start..range.end - old.start + new.start));
            }
        }
        self.ensure_claimed(old)?;
        self.leave(from, &[self.space.timeline.now(self.stream)])?;
        self.settle(to)?;
        lifted.into_iter().try_for_each(|(id, range)| self.lower(id, range))
    }

    pub(super) fn conclude(&self, room: Bytes) -> Result<(), Fault> {
        for (&id, range) in &self.blocks {
            ensure(self.memory.holds(id, range)?, Fault::LosesContents)?;
        }
        let (mut run, mut longest) = (0..0, 0);
        for (range, _) in self.regions.iter().filter(|(_, it)| it.tenant == Tenant::Free(Some(self.stream))) {
            run = if run.end == range.start { run.start..range.end } else { range };
            longest = longest.max(run.end - run.start);
        }
        ensure(longest >= room, Fault::NoRoom)
    }
}
