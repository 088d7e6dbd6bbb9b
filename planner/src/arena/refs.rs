//! What refers to a block besides its own stream. Most blocks have nothing, so it is kept in a side table.

use smallvec::SmallVec;

use crate::timeline::{Epoch, Mark, StreamId, Timeline};

/// An entry in an arena's table of [`BlockRefs`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RefsId(std::num::NonZeroU32);

impl RefsId {
    pub(super) fn new(index: usize) -> Self {
        Self(std::num::NonZeroU32::MIN.saturating_add(index as u32))
    }

    pub(super) fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

/// Another stream's use of a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Use {
    /// Which stream.
    pub stream: StreamId,
    /// Its last work that touches the block, so far as declared.
    pub last: Epoch,
    /// It goes on using the block until the free.
    pub until_freed: bool,
    /// If it has been made to wait for the block's own stream, its name then. Its number may have
    /// passed to another stream since.
    pub ordered_as: Option<u64>,
}

/// A block's other streams, pins and graphs.
#[derive(Clone, Debug, Default)]
pub struct BlockRefs {
    /// One for each stream but the block's own.
    pub uses: SmallVec<[Use; 2]>,
    /// Guards that know its address.
    pub pins: u32,
    /// Graphs and exports that know its address.
    pub holds: u32,
    /// Network cards, libraries and other processes that know its physical memory.
    pub registrations: u32,
}

impl BlockRefs {
    pub(crate) fn use_by(&mut self, stream: StreamId) -> &mut Use {
        let at = self.uses.iter().position(|it| it.stream == stream).unwrap_or_else(|| {
            self.uses.push(Use { stream, last: Epoch::NONE, until_freed: false, ordered_as: None });
            self.uses.len() - 1
        });
        &mut self.uses[at]
    }

    /// The declared work of the other streams.
    pub fn marks(&self) -> impl Iterator<Item = Mark> + '_ {
        self.uses.iter().map(|it| Mark { stream: it.stream, epoch: it.last })
    }

    /// Whether anyone relies on the block's address.
    pub fn is_fixed(&self) -> bool {
        self.is_held() || self.uses.iter().any(|it| it.until_freed)
    }

    /// Whether work that the heap cannot wait for may yet use the block, even once it is freed.
    pub(crate) fn is_held(&self) -> bool {
        self.pins > 0 || self.holds > 0 || self.registrations > 0
    }

    /// Whether they keep a freed block from being reused.
    pub(crate) fn outlast_free(&self, timeline: &Timeline) -> bool {
        self.is_held() || self.marks().any(|mark| !timeline.is_finished(mark))
    }
}
