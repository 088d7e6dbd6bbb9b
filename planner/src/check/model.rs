//! The checker's own picture of an arena, and what each step may do to it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::fault::Fault;
use super::memory::Memory;
use super::ranges::Ranges;
use super::table::Table;
use crate::arena::{Backing, BlockFlags, Presence, State};
use crate::permissions::Permissions;
use crate::plan::{Move, Plan, Step};
use crate::space::Space;
use crate::timeline::{Mark, StreamId};
use crate::units::{Bytes, Extent, Slot, Slots, SpanId};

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
    /// The slots that have addresses.
    ranges: &'a [Slots],
    permissions: Permissions,
    frozen: bool,
    asleep: bool,
    has_pins: bool,
    /// The bytes of registered blocks, live or freed.
    registered: Ranges<()>,
    /// Registered ranges whose blocks may come and go.
    registered_ranges: &'a [Extent],
    reserved: u64,
    /// By home slot, how much of its chunk is on the device. Only a sleeping arena has entries.
    presence: BTreeMap<Slot, Presence>,
    /// The chunks that this plan has taken out of a home.
    vacated: BTreeSet<u64>,
    memory: Memory,
    regions: Ranges<Region>,
    /// The stale slots, and the unfinished work that may use each.
    stale: Table<Vec<Mark>>,
    /// By chunk, how many addresses it has.
    addresses: Table<u32>,
    housed: Table<()>,
    /// By chunk with no home, the unfinished work that may use it.
    carried_uses: Table<Vec<Mark>>,
    spare: Vec<u64>,
    waited: Vec<Mark>,
    /// Where each live block is.
    blocks: BTreeMap<SpanId, Range<u64>>,
    /// Where each began before the plan.
    old_starts: Vec<(SpanId, u64)>,
}

fn ensure(holds: bool, fault: Fault) -> Result<(), Fault> {
    if holds { Ok(()) } else { Err(fault) }
}

fn range_of(extent: Extent) -> Range<u64> {
    extent.start.0..extent.end.0
}

impl<'a> Model<'a> {
    pub(super) fn new(space: &'a Space, permissions: Permissions, plan: &Plan) -> Result<Self, Fault> {
        let arena = space.arena(plan.arena);
        let mut pages = Table::default();
        for (slot, backing) in arena.mappings() {
            pages.insert(slot.0.into(), backing.chunk().ok_or(Fault::NoSuchChunk)?.0.into());
        }
        let mut model = Self {
            space,
            stream: plan.stream,
            chunk: arena.chunk_size(),
            ranges: arena.ranges(),
            frozen: arena.is_frozen(),
            permissions: Permissions { remap: permissions.remap && space.rules().remap, ..permissions },
            asleep: arena.is_asleep(),
            has_pins: arena.has_pins(),
            registered: Ranges::default(),
            registered_ranges: &arena.registered_ranges,
            reserved: space.reserved(),
            presence: BTreeMap::new(),
            vacated: BTreeSet::new(),
            memory: Memory::new(arena.chunk_size(), pages),
            regions: Ranges::default(),
            stale: Table::default(),
            addresses: Table::default(),
            housed: Table::default(),
            carried_uses: Table::default(),
            spare: Vec::new(),
            waited: Vec::new(),
            blocks: BTreeMap::new(),
            old_starts: Vec::new(),
        };
        let unfinished =
            |marks: Vec<Mark>| marks.into_iter().filter(|&it| !space.timeline().is_finished(it)).collect();
        for (slot, backing) in arena.mappings() {
            let (slot, chunk) = (u64::from(slot.0), u64::from(backing.chunk().ok_or(Fault::NoSuchChunk)?.0));
            *model.addresses.get_or_default(chunk) += 1;
            if let Backing::Stale { last_use, .. } = backing {
                let uses: Vec<Mark> = unfinished(vec![last_use]);
                model.carried_uses.get_or_default(chunk).extend(&uses);
                model.stale.insert(slot, uses);
            } else {
                ensure(model.housed.insert(chunk, ()).is_none(), Fault::SecondHome)?;
            }
        }
        if arena.is_asleep() {
            model.presence = arena.homes().map(|(slot, id)| (slot, arena.chunks.get(id).presence)).collect();
        }
        for chunk in arena.chunk_ids().map(|chunk| u64::from(chunk.0)) {
            if *model.addresses.get_or_default(chunk) == 0 {
                model.spare.push(chunk);
            }
        }
        for (id, span) in arena.spans() {
            let range = range_of(span.extent());
            let refs = arena.refs(span).cloned().unwrap_or_default();
            if refs.registrations > 0 {
                model.registered.set(range.clone(), ());
            }
            let (tenant, own) = match span.state {
                State::Unreserved | State::Gap => continue,
                State::Free(mark) => (Tenant::Free(Some(mark.stream)), mark),
                State::Awaiting { freed, .. } => {
                    (if refs.pins + refs.holds > 0 { Tenant::Kept } else { Tenant::Free(None) }, freed)
                }
                State::Live { born, flags, .. } => {
                    model.old_starts.push((id, range.start));
                    model.blocks.insert(id, range.clone());
                    let is_known = refs.pins + refs.holds > 0 || refs.uses.iter().any(|it| it.until_freed);
                    let movable = flags.contains(BlockFlags::MOVABLE) && !is_known;
                    let own = match permissions.movable_blocks_are_idle && movable {
                        true => space.timeline().outstanding(born.stream).unwrap_or(Mark::clean(born.stream)),
                        false => space.timeline().now(born.stream),
                    };
                    (Tenant::Block { id, movable }, own)
                }
            };
            model
                .regions
                .set(range, Region { tenant, uses: unfinished(refs.marks().chain([own]).collect()) });
        }
        Ok(model)
    }

    pub(super) fn step(&mut self, step: &Step) -> Result<(), Fault> {
        self.ensure_allowed(step)?;
        self.ensure_registrations_hold(step)?;
        match *step {
            Step::Create => {
                self.reserve_chunk()?;
                let chunk = self.addresses.unused_key();
                self.addresses.insert(chunk, 0);
                self.spare.push(chunk);
            }
            Step::Release => {
                self.spare.pop().ok_or(Fault::NoSuchChunk)?;
                self.reserved -= self.chunk;
            }
            Step::Map { slot, source } => self.map(slot.0.into(), source.map(|source| source.0.into()))?,
            Step::Unmap(slot) => self.unmap(slot.0.into())?,
            Step::Wait(mark) => self.waited.push(mark),
            Step::ExpectGrowth(_) => {}
            Step::Claim(extent) => self.claim(extent)?,
            Step::Vacate(slots) => self.vacate(slots)?,
            Step::Settle(slots) => self.settle(slots)?,
            Step::Move(motion) => self.relocate(motion)?,
            Step::Shift { from, to } => self.shift(from, Slots::at(to, from.count()))?,
            Step::UnmapHome(slot) => self.change_presence(slot, Presence::Mapped, Presence::Unmapped)?,
            Step::ReleaseHome(slot) => {
                self.change_presence(slot, Presence::Unmapped, Presence::Released)?;
                self.reserved -= self.chunk;
            }
            Step::CreateHome(slot) => {
                self.change_presence(slot, Presence::Released, Presence::Unmapped)?;
                self.reserve_chunk()?;
            }
            Step::MapHome(slot) => self.change_presence(slot, Presence::Unmapped, Presence::Mapped)?,
        }
        Ok(())
    }

    /// Whether this kind of step may be taken at all, whatever it touches.
    fn ensure_allowed(&self, step: &Step) -> Result<(), Fault> {
        let may = self.permissions;
        let is_permitted = match step {
            Step::Create | Step::Map { source: None, .. } | Step::Settle(_) | Step::Claim(_) => true,
            Step::CreateHome(_) | Step::MapHome(_) | Step::ExpectGrowth(_) => true,
            Step::Map { source: Some(_), .. } => may.remap,
            Step::Vacate(_) => may.remap || may.unmap,
            Step::Unmap(_) | Step::Release | Step::UnmapHome(_) | Step::ReleaseHome(_) => may.unmap,
            Step::Wait(_) => may.wait,
            Step::Move(_) => may.copy,
            Step::Shift { .. } => may.copy && may.remap,
        };
        ensure(is_permitted, Fault::NotPermitted)?;
        let takes_addresses = matches!(step, Step::Vacate(_) | Step::Move(_) | Step::Shift { .. });
        ensure(!(self.frozen && takes_addresses), Fault::DisturbsGraph)?;
        let sleeps_or_wakes = matches!(
            step,
            Step::UnmapHome(_) | Step::ReleaseHome(_) | Step::CreateHome(_) | Step::MapHome(_)
        );
        ensure(sleeps_or_wakes == self.asleep, Fault::WrongSleepState)
    }

    /// Somebody outside the heap reaches a registered block through its physical memory. So the block stays where it is
    /// and goes to nobody else, and each chunk that it touches stays at its home and gains no other address. Of a
    /// registered range only the chunks must stay.
    fn ensure_registrations_hold(&self, step: &Step) -> Result<(), Fault> {
        let is_clear = |bytes: Range<u64>| self.registered.overlapping(bytes).is_empty();
        let may_leave = |slots: Slots| {
            let bytes = self.bytes(slots);
            let overlaps = |range: &Extent| range.start.0 < bytes.end && bytes.start < range.end.0;
            !self.registered_ranges.iter().any(overlaps) && is_clear(bytes)
        };
        let holds = match *step {
            Step::Map { source: Some(slot), .. } | Step::UnmapHome(slot) | Step::ReleaseHome(slot) => {
                may_leave(Slots::at(slot, 1))
            }
            Step::Vacate(slots) | Step::Shift { from: slots, .. } => may_leave(slots),
            Step::Claim(extent) => is_clear(range_of(extent)),
            Step::Move(motion) => is_clear(range_of(motion.from)) && is_clear(range_of(motion.destination())),
            // These touch only stale slots and chunks that have no home, or bring back what another step has taken.
            Step::Create | Step::Release | Step::Map { source: None, .. } | Step::Unmap(_) => true,
            Step::Settle(_) | Step::CreateHome(_) | Step::MapHome(_) => true,
            Step::Wait(_) | Step::ExpectGrowth(_) => true,
        };
        ensure(holds, Fault::DisturbsRegistration)
    }

    fn reserve_chunk(&mut self) -> Result<(), Fault> {
        self.reserved += self.chunk;
        let limit = self.space.rules().capacity.min(self.permissions.ceiling);
        ensure(self.reserved <= limit, Fault::ExceedsCapacity)
    }

    fn change_presence(&mut self, slot: Slot, from: Presence, to: Presence) -> Result<(), Fault> {
        ensure(!self.has_pins && self.stale.is_empty(), Fault::SleepsInUse)?;
        let presence = self.presence.get_mut(&slot).ok_or(Fault::NoSuchChunk)?;
        ensure(std::mem::replace(presence, to) == from, Fault::SkipsStage)
    }

    fn bytes(&self, slots: Slots) -> Range<u64> {
        u64::from(slots.start.0) * self.chunk..u64::from(slots.end.0) * self.chunk
    }

    /// Bytes of the plan's stream, on which it may have work.
    fn ours(&self, tenant: Tenant, in_use: bool) -> Region {
        Region { tenant, uses: in_use.then(|| self.space.timeline().now(self.stream)).into_iter().collect() }
    }

    fn ensure_ordered(&self, uses: &[Mark]) -> Result<(), Fault> {
        let is_waited =
            |it: &Mark| self.waited.iter().any(|wait| wait.stream == it.stream && wait.epoch >= it.epoch);
        ensure(uses.iter().all(|it| it.stream == self.stream || is_waited(it)), Fault::MissingWait)
    }

    fn map(&mut self, slot: u64, source: Option<u64>) -> Result<(), Fault> {
        let has_address = self.ranges.iter().any(|it| (it.start.0.into()..it.end.0.into()).contains(&slot));
        ensure(has_address && !self.memory.pages.contains(slot), Fault::SlotUnavailable)?;
        ensure(source.is_none() || self.space.rules().late_unmap, Fault::Aliases)?;
        let chunk = match source {
            Some(source) => self.memory.pages.get(source).copied().filter(|_| !self.stale.contains(source)),
            None => self.spare.pop(),
        };
        let chunk = chunk.ok_or(Fault::NoSuchChunk)?;
        self.memory.pages.insert(slot, chunk);
        self.stale.insert(slot, Vec::new());
        *self.addresses.get_or_default(chunk) += 1;
        Ok(())
    }

    fn unmap(&mut self, slot: u64) -> Result<(), Fault> {
        ensure(self.stale.remove(slot).ok_or(Fault::UnmapsNonStale)?.is_empty(), Fault::UnmapsInUse)?;
        let chunk = self.memory.pages.remove(slot).ok_or(Fault::UnmapsNonStale)?;
        let count = self.addresses.get_or_default(chunk);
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
        for region in &regions {
            let Tenant::Free(owner) = region.tenant else { return Err(Fault::NotFree) };
            ensure(self.permissions.share || owner == Some(self.stream), Fault::NotPermitted)?;
        }
        Ok(regions)
    }

    fn claim(&mut self, extent: Extent) -> Result<(), Fault> {
        let found = self.free_regions(range_of(extent))?;
        found.iter().try_for_each(|it| self.ensure_ordered(&it.uses))?;
        // A block that awaits streams is taken over whole.
        for (range, region) in self.regions.overlapping(range_of(extent)) {
            if region.tenant == Tenant::Free(None) {
                self.regions.set(range, self.ours(Tenant::Free(Some(self.stream)), true));
            }
        }
        let in_use = found.iter().any(|it| !it.uses.is_empty());
        self.regions.set(range_of(extent), self.ours(Tenant::Free(Some(self.stream)), in_use));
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
            let chunk = *self.memory.pages.get(slot).ok_or(Fault::TouchesUnmapped)?;
            self.housed.remove(chunk);
            self.vacated.insert(chunk);
            self.carried_uses.insert(chunk, uses.clone());
            self.stale.insert(slot, uses.clone());
        }
        Ok(())
    }

    fn settle(&mut self, slots: Slots) -> Result<(), Fault> {
        let mut in_use = false;
        for slot in slots.iter().map(|slot| u64::from(slot.0)) {
            let chunk = *self.memory.pages.get(slot).ok_or(Fault::TouchesUnmapped)?;
            let was_stale = self.stale.remove(slot).is_some();
            ensure(was_stale && self.housed.insert(chunk, ()).is_none(), Fault::SecondHome)?;
            ensure(self.permissions.remap || !self.vacated.contains(&chunk), Fault::NotPermitted)?;
            let uses = self.carried_uses.remove(chunk).unwrap_or_default();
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
        self.lift(block, range_of(from))?;
        self.lower(block, range_of(Extent::at(to, from.size())))?;
        motion.copies().try_for_each(|(from, to)| self.memory.copy(range_of(from), to.0))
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
        self.leave(from, &[self.space.timeline().now(self.stream)])?;
        self.settle(to)?;
        lifted.into_iter().try_for_each(|(id, range)| self.lower(id, range))
    }

    pub(super) fn conclude(&self, room: Bytes) -> Result<(), Fault> {
        for (id, old_start) in &self.old_starts {
            ensure(self.memory.holds(&self.blocks[id], *old_start)?, Fault::LosesContents)?;
        }
        let (mut run, mut longest) = (0..0, 0);
        for (range, _) in self.regions.iter().filter(|(_, it)| it.tenant == Tenant::Free(Some(self.stream))) {
            run = if run.end == range.start { run.start..range.end } else { range };
            longest = longest.max(run.end - run.start);
        }
        ensure(longest >= room, Fault::NoRoom)
    }
}
