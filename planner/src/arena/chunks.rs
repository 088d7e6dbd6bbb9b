//! Which chunk is mapped where.
//!
//! A chunk has at most one home, the only address at which it is handed out. Its other addresses
//! are stale: queued work may still use them, and going back to one is free.

use slab::Slab;
use smallvec::SmallVec;

use crate::timeline::{Mark, StreamId};
use crate::units::{ChunkId, Slot};

/// What is behind a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backing {
    /// Nothing.
    Unmapped,
    /// A chunk that is handed out here.
    Home(ChunkId),
    /// A chunk that is not handed out here.
    Stale {
        /// Which chunk.
        chunk: ChunkId,
        /// The last work that may use this address.
        last_use: Mark,
    },
}

impl Backing {
    /// The chunk that is mapped here.
    pub fn chunk(self) -> Option<ChunkId> {
        match self {
            Self::Unmapped => None,
            Self::Home(chunk) | Self::Stale { chunk, .. } => Some(chunk),
        }
    }
}

/// Where a chunk is handed out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Residence {
    Home(Slot),
    /// Nowhere. It carries its unfinished uses to its next home.
    Homeless(Mark),
}

#[derive(Clone, Debug)]
pub(crate) struct Chunk {
    pub(crate) residence: Residence,
    /// Its stale slots, each with the reading of `Chunks::clock` when it became so.
    stale: SmallVec<[(Slot, u32); 3]>,
}

impl Chunk {
    pub(crate) fn stale_slots(&self) -> impl ExactSizeIterator<Item = Slot> + '_ {
        self.stale.iter().map(|&(slot, _)| slot)
    }
}

/// `chunks.len() == homes + homeless`, where the homeless are `spare` or still have stale slots.
#[derive(Clone, Debug, Default)]
pub(crate) struct Chunks {
    /// Slots beyond its end are unmapped.
    slots: Vec<Backing>,
    chunks: Slab<Chunk>,
    /// Chunks with no address at all.
    spare: Vec<ChunkId>,
    homes: u32,
    stale: u32,
    /// Counts slots becoming stale. It wraps, which at worst evicts in another order.
    clock: u32,
}

impl Chunks {
    #[inline]
    pub(crate) fn backing(&self, slot: Slot) -> Backing {
        self.slots.get(slot.index()).copied().unwrap_or(Backing::Unmapped)
    }

    /// No slot from this one up has ever been mapped.
    pub(crate) fn frontier(&self) -> Slot {
        Slot(self.slots.len() as u32)
    }

    pub(crate) fn get(&self, chunk: ChunkId) -> &Chunk {
        &self.chunks[chunk.index()]
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (ChunkId, &Chunk)> {
        self.chunks.iter().map(|(index, chunk)| (ChunkId(index as u32), chunk))
    }

    /// More than any chunk's index.
    pub(crate) fn id_limit(&self) -> usize {
        self.chunks.capacity()
    }

    pub(crate) fn next_id(&self) -> ChunkId {
        ChunkId(self.chunks.vacant_key() as u32)
    }

    pub(crate) fn count(&self) -> u32 {
        self.chunks.len() as u32
    }

    pub(crate) fn home_count(&self) -> u32 {
        self.homes
    }

    pub(crate) fn stale_count(&self) -> u32 {
        self.stale
    }

    /// Every stale slot, from the one that has been so the longest.
    pub(crate) fn stale_by_age(&self) -> impl Iterator<Item = Slot> + use<> {
        let mut stale: Vec<_> = self.iter().flat_map(|(_, chunk)| chunk.stale.iter().copied()).collect();
        stale.sort_unstable_by_key(|&(_, since)| since.wrapping_sub(self.clock));
        stale.into_iter().map(|(slot, _)| slot)
    }

    /// The last is the next to be mapped or released.
    pub(crate) fn spare(&self) -> &[ChunkId] {
        &self.spare
    }

    /// Chunks with no home that are still mapped somewhere.
    pub(crate) fn departing_count(&self) -> u32 {
        self.count() - self.homes - self.spare.len() as u32
    }

    /// The chunk at home in `twin`, or else the next spare one.
    pub(crate) fn source(&self, twin: Option<Slot>) -> Option<ChunkId> {
        twin.map_or(self.spare.last().copied(), |twin| self.backing(twin).chunk())
    }

    pub(crate) fn create(&mut self, stream: StreamId) {
        let residence = Residence::Homeless(Mark::clean(stream));
        let index = self.chunks.insert(Chunk { residence, stale: SmallVec::new() });
        self.spare.push(ChunkId(index as u32));
    }

    pub(crate) fn release(&mut self) {
        if let Some(chunk) = self.spare.pop() {
            self.chunks.remove(chunk.index());
        }
    }

    pub(crate) fn map(&mut self, slot: Slot, twin: Option<Slot>, stream: StreamId) {
        let Some(chunk) = self.source(twin) else { return };
        if twin.is_none() {
            self.spare.pop();
        }
        if self.slots.len() <= slot.index() {
            self.slots.resize(slot.index() + 1, Backing::Unmapped);
        }
        self.add_stale(slot, chunk, Mark::clean(stream));
    }

    pub(crate) fn unmap(&mut self, slot: Slot) {
        let Some(id) = self.remove_stale(slot) else { return };
        let chunk = &mut self.chunks[id.index()];
        if let (Residence::Homeless(last_use), true) = (&mut chunk.residence, chunk.stale.is_empty()) {
            // Every address that it was used at has been seen to finish.
            *last_use = Mark::clean(last_use.stream);
            self.spare.push(id);
        }
    }

    pub(super) fn vacate(&mut self, slot: Slot, last_use: Mark) {
        let Backing::Home(chunk) = self.backing(slot) else { return };
        self.add_stale(slot, chunk, last_use);
        self.homes -= 1;
        self.set_residence(chunk, Residence::Homeless(last_use));
    }

    /// Returns the uses that the chunk brings with it.
    pub(super) fn settle(&mut self, slot: Slot) -> Option<Mark> {
        let chunk = self.remove_stale(slot)?;
        self.slots[slot.index()] = Backing::Home(chunk);
        self.homes += 1;
        match self.set_residence(chunk, Residence::Home(slot)) {
            Residence::Homeless(last_use) => Some(last_use),
            Residence::Home(_) => None,
        }
    }

    fn set_residence(&mut self, chunk: ChunkId, residence: Residence) -> Residence {
        std::mem::replace(&mut self.chunks[chunk.index()].residence, residence)
    }

    fn add_stale(&mut self, slot: Slot, chunk: ChunkId, last_use: Mark) {
        self.slots[slot.index()] = Backing::Stale { chunk, last_use };
        self.chunks[chunk.index()].stale.push((slot, self.clock));
        self.clock = self.clock.wrapping_add(1);
        self.stale += 1;
    }

    fn remove_stale(&mut self, slot: Slot) -> Option<ChunkId> {
        let Backing::Stale { chunk, .. } = self.backing(slot) else { return None };
        self.slots[slot.index()] = Backing::Unmapped;
        self.chunks[chunk.index()].stale.retain(|other| other.0 != slot);
        self.stale -= 1;
        Some(chunk)
    }
}
