//! Picks the window that needs the fewest new mappings.

use super::survey::Survey;
use crate::arena::{Backing, Chunks};
use crate::units::{Bytes, ChunkId, Extent, Slot, Slots};

/// Where the chunks for a window may come from, besides the free ones.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Supply {
    /// Chunks that exist and have no address.
    pub(crate) spare: u32,
    /// Chunks that may be created.
    pub(crate) growth: u32,
    /// How many of those the policy prefers to remapping.
    pub(crate) allowed: u32,
    /// Free chunks may change home.
    pub(crate) remap: bool,
    /// Which stale slots may be unmapped to make way.
    pub(crate) evict: Evict,
    /// Stale slots will be wanted again, so one is unmapped only if no window avoids that.
    pub(crate) keep_stale: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Evict {
    Never,
    Finished,
    /// As if the host had waited. Such a window answers a question, and cannot be carried out.
    All,
}

/// Addresses that can be made one free span.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Window {
    pub(crate) extent: Extent,
    /// How many slots need a new mapping.
    pub(crate) maps: u32,
    /// How many chunks it needs beyond the free and spare ones.
    pub(crate) must_create: u32,
}

/// What a slot of a run brings to a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// Its chunk has to stay where it is, and does.
    Fixed,
    /// It needs a chunk.
    Empty,
    /// It needs a chunk, once its stale mapping is gone.
    Evictable,
    /// Its stale mapping can neither go nor serve.
    Blocked,
    /// A wholly free chunk is mapped here. If the window has that chunk twice, one mapping must go.
    Offer { chunk: ChunkId, at_home: bool, can_go: bool },
}

/// Classifies slots for one survey and supply.
pub(super) struct Roles<'a> {
    survey: &'a Survey<'a>,
    chunks: &'a Chunks,
    evict: Evict,
    /// By chunk: wholly free, and allowed to change home.
    donor: Vec<bool>,
    pub(super) donors: u32,
}

impl<'a> Roles<'a> {
    pub(super) fn new(survey: &'a Survey<'a>, supply: Supply) -> Self {
        let chunks = &survey.arena.chunks;
        let mut roles =
            Self { survey, chunks, evict: supply.evict, donor: vec![false; chunks.id_limit()], donors: 0 };
        for stretch in survey.stretches.iter().filter(|_| supply.remap) {
            for slot in stretch.extent.whole_slots(survey.arena.chunk_size()).iter() {
                if let Backing::Home(chunk) = chunks.backing(slot) {
                    roles.donor[chunk.index()] = true;
                    roles.donors += 1;
                }
            }
        }
        roles
    }

    #[inline]
    pub(super) fn of(&self, slot: Slot) -> Role {
        match self.chunks.backing(slot) {
            Backing::Unmapped => Role::Empty,
            Backing::Home(chunk) if self.donor[chunk.index()] => {
                Role::Offer { chunk, at_home: true, can_go: false }
            }
            Backing::Home(_) => Role::Fixed,
            Backing::Stale { chunk, last_use } => {
                let can_go = match self.evict {
                    Evict::Never => false,
                    Evict::Finished => self.survey.space.timeline.is_finished(last_use),
                    Evict::All => true,
                };
                match (self.donor[chunk.index()], can_go) {
                    (true, _) => Role::Offer { chunk, at_home: false, can_go },
                    (false, true) => Role::Evictable,
                    (false, false) => Role::Blocked,
                }
            }
        }
    }
}

/// Counts over the slots of a sliding window.
#[derive(Default)]
struct Tally {
    /// Slots that need a whole chunk.
    whole: i32,
    /// Slots where a chunk is mapped that could go or serve.
    occupied: i32,
    /// Slots that are no chunk's home.
    gaps: i32,
    /// Different free chunks on offer.
    offered: i32,
    blocked: i32,
    /// By chunk: its mappings in the window, and those of them that cannot go.
    mappings: Vec<(i32, i32)>,
}

impl Tally {
    /// `change` is 1 when the slot enters the window, and -1 when it leaves.
    #[inline]
    fn count(&mut self, role: Role, change: i32) {
        match role {
            Role::Fixed => return,
            Role::Empty => {}
            Role::Evictable => self.occupied += change,
            Role::Blocked => self.blocked += change,
            Role::Offer { chunk, at_home, can_go } => {
                let (all, staying) = self.mappings[chunk.index()];
                let after = (all + change, staying + if can_go { 0 } else { change });
                self.mappings[chunk.index()] = after;
                self.offered += after.0.min(1) - all.min(1);
                self.blocked += after.1.max(1) - staying.max(1);
                self.occupied += change;
                self.gaps -= if at_home { change } else { 0 };
            }
        }
        self.whole += change;
        self.gaps += change;
    }
}

impl Survey<'_> {
    /// The best window of `size` bytes that `supply` can complete.
    pub(crate) fn choose(&self, size: Bytes, supply: Supply) -> Option<Window> {
        let fitting = self.stretches.iter().filter(|stretch| stretch.extent.size() >= size);
        if let Some(stretch) = fitting.min_by_key(|stretch| (stretch.standing, stretch.extent.size())) {
            return Some(Window { extent: Extent::at(stretch.extent.start, size), maps: 0, must_create: 0 });
        }
        let chunk = self.arena.chunk_size();
        let roles = Roles::new(self, supply);
        let mut tally = Tally { mappings: vec![(0, 0); self.arena.chunks.id_limit()], ..Tally::default() };
        let mut best = None;
        for run in self.runs.iter().filter(|run| run.size() >= size) {
            // Beyond the frontier all windows are alike, so the first of them will do.
            let last_start =
                ((run.end - size) / chunk).min(self.arena.chunks.frontier().0.into()).max(run.start / chunk);
            let mut inside = Slots::at(Slot((run.start / chunk) as u32), 0);
            let aligned_count = size.div_ceil(chunk) as u32;
            while u64::from(inside.start.0) <= last_start {
                let extent = Extent::at(inside.extent(chunk).start.max(run.start), size);
                let end = match extent.start == run.start {
                    true => extent.touched_slots(chunk).end,
                    false => Slot(inside.start.0 + aligned_count),
                };
                while inside.end < end {
                    tally.count(roles.of(inside.end), 1);
                    inside.end.0 += 1;
                }
                let must_create = (tally.whole as u32).saturating_sub(roles.donors + supply.spare);
                if tally.blocked == 0 && must_create <= supply.growth {
                    let (maps, unmaps) = (tally.whole - tally.offered, tally.occupied - tally.offered);
                    let score = (
                        must_create.saturating_sub(supply.allowed),
                        if supply.keep_stale { unmaps } else { 0 },
                        // Unmapping takes about half as long as mapping.
                        2 * maps + unmaps,
                        tally.gaps,
                        tally.whole,
                    );
                    if best.is_none_or(|(least, _)| score < least) {
                        best = Some((score, Window { extent, maps: maps as u32, must_create }));
                    }
                }
                tally.count(roles.of(inside.start), -1);
                inside.start.0 += 1;
            }
            inside.iter().for_each(|slot| tally.count(roles.of(slot), -1));
        }
        best.map(|(_, window)| window)
    }
}
