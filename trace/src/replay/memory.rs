//! A replay's blocks, movable or not.

use vmheap::{Block, Movable, Pinned, Stream};

use crate::StreamSlot;

/// An entry of the table of blocks: a live one with the stream that allocated it.
pub(super) type Live = Option<(Memory, StreamSlot)>;

pub(super) enum Memory {
    Fixed(Block),
    Movable(Movable),
}

impl Memory {
    pub(super) fn pin(&self, stream: &Stream) -> vmheap::Result<Pinned> {
        match self {
            Self::Fixed(block) => block.pin(stream),
            Self::Movable(movable) => movable.pin(stream),
        }
    }

    pub(super) fn read(&self, offset: u64, into: &mut [u8]) -> vmheap::Result<()> {
        match self {
            Self::Fixed(block) => block.read(offset, into),
            Self::Movable(movable) => movable.read(offset, into),
        }
    }

    pub(super) fn write(&mut self, offset: u64, bytes: &[u8]) -> vmheap::Result<()> {
        match self {
            Self::Fixed(block) => block.write(offset, bytes),
            Self::Movable(movable) => movable.write(offset, bytes),
        }
    }
}
