//! Stamps each block, and checks the stamps for as long as the block must keep its contents.

use vmheap::{Heap, Stream};

use super::error::Stop;
use super::memory::{Live, Memory};
use super::stamps::Stamps;
use crate::{BlockSlot, PoolSlot};

/// What a block's row said of it.
pub(super) struct Origin {
    pub(super) size: u64,
    pub(super) line: u32,
    pub(super) pool: PoolSlot,
}

/// A stamped block.
#[derive(Clone, Copy)]
struct Watch {
    stamps: Stamps,
    line: u32,
    pool: PoolSlot,
    /// Its stamps were checked before its pool slept, and are not there now.
    asleep: bool,
}

impl Watch {
    fn stamp(&mut self, memory: &mut Memory) -> vmheap::Result<()> {
        self.asleep = false;
        self.stamps.each().try_for_each(|(offset, bytes, length)| memory.write(offset, &bytes[..length]))
    }

    fn verify(&self, block: &Live) -> Result<(), Stop> {
        let (Some((memory, _)), false) = (block, self.asleep) else { return Ok(()) };
        for (offset, wanted, length) in self.stamps.each() {
            let mut found = [0; 8];
            memory.read(offset, &mut found[..length])?;
            if found[..length] != wanted[..length] {
                return Err(Stop::Corrupted { allocated_at: self.line, offset });
            }
        }
        Ok(())
    }
}

pub(super) struct Verifier {
    /// By block slot.
    watches: Vec<Option<Watch>>,
    stamped: u64,
    verified: u64,
    small_threshold: u64,
    small_chunk: u64,
    large_chunk: u64,
}

impl Verifier {
    pub(super) fn new(heap: &Heap, block_slots: usize) -> Self {
        let (config, small_chunk) = (heap.config(), heap.device().granularity);
        Self {
            watches: vec![None; block_slots],
            stamped: 0,
            verified: 0,
            small_threshold: config.small_threshold,
            small_chunk,
            large_chunk: config.chunk_size.unwrap_or(small_chunk),
        }
    }

    /// Stamps a block that `stream` has just allocated. It is not empty.
    pub(super) fn watch(
        &mut self,
        slot: BlockSlot,
        memory: &mut Memory,
        stream: &Stream,
        Origin { size, line, pool }: Origin,
    ) -> vmheap::Result<()> {
        let address = match memory {
            Memory::Fixed(block) => block.address(),
            Memory::Movable(movable) => movable.pin(stream)?.address(),
        };
        let stride = if size < self.small_threshold { self.small_chunk } else { self.large_chunk };
        self.stamped += 1;
        let stamps = Stamps { serial: self.stamped, size, address, stride };
        self.watches[slot.index()].insert(Watch { stamps, line, pool, asleep: false }).stamp(memory)
    }

    /// Checks a block for the last time.
    pub(super) fn retire(&mut self, slot: usize, blocks: &[Live]) -> Result<(), Stop> {
        let Some(watch) = self.watches[slot].take() else { return Ok(()) };
        self.verified += 1;
        watch.verify(&blocks[slot])
    }

    /// Checks the pool's blocks, which are about to lose their contents.
    pub(super) fn before_sleep(&mut self, pool: PoolSlot, blocks: &[Live]) -> Result<(), Stop> {
        for (slot, watch) in self.watches_in(pool) {
            watch.verify(&blocks[slot])?;
            watch.asleep = true;
        }
        Ok(())
    }

    /// Stamps the pool's blocks again.
    pub(super) fn after_wake(&mut self, pool: PoolSlot, blocks: &mut [Live]) -> vmheap::Result<()> {
        for (slot, watch) in self.watches_in(pool).filter(|(_, watch)| watch.asleep) {
            if let Some((memory, _)) = &mut blocks[slot] {
                watch.stamp(memory)?;
            }
        }
        Ok(())
    }

    /// Checks the blocks that are still live, and returns how many were checked in all.
    pub(super) fn finish(&mut self, blocks: &[Live]) -> Result<u64, Stop> {
        (0..blocks.len()).try_for_each(|slot| self.retire(slot, blocks))?;
        Ok(self.verified)
    }

    fn watches_in(&mut self, pool: PoolSlot) -> impl Iterator<Item = (usize, &mut Watch)> {
        let watches = self.watches.iter_mut().enumerate();
        watches.filter_map(move |(slot, watch)| Some((slot, watch.as_mut().filter(|it| it.pool == pool)?)))
    }
}
