//! What a heap tells its listeners.

use crate::compaction::Compaction;

/// Something that happened in a heap, with the totals just after it.
///
/// Summing `size` over [`Allocate`](EventKind::Allocate) and [`Free`](EventKind::Free) gives
/// `allocated`; over `Allocate` and [`Reusable`](EventKind::Reusable), `active`; and over
/// [`Reserve`](EventKind::Reserve) and [`Release`](EventKind::Release), `reserved`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Event {
    /// One more than the event before. Events are numbered only while there is a listener.
    pub sequence: u64,
    /// The device's number.
    pub device: u32,
    /// What happened.
    pub kind: EventKind,
    /// Where, or 0.
    pub address: u64,
    /// The rounded size concerned, or 0. Negative when memory is given up.
    pub size: i64,
    /// The [id](crate::Stream::id) of the stream concerned.
    pub stream: Option<u64>,
    /// The [id](crate::Pool::id) of the pool concerned, or 0.
    pub pool: u64,
    /// The block came through the [external block interface](crate::On::external).
    pub external: bool,
    /// Bytes in live blocks.
    pub allocated: u64,
    /// Those, and the bytes that await a stream or a graph.
    pub active: u64,
    /// Physical bytes held.
    pub reserved: u64,
    /// For [`OutOfMemory`](EventKind::OutOfMemory) alone, the most that the heap could have reserved: its capacity, less
    /// what other programs held.
    pub usable_capacity: Option<u64>,
}

/// What happened. A `block` is a number that no other live block of the heap has, and that a move
/// does not change. Empty blocks have no events.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's text covers its fields")]
pub enum EventKind {
    /// A block was allocated for `requested` bytes. The blocks of one call to `alloc_batch` share a `batch`.
    #[non_exhaustive]
    Allocate { block: u64, requested: u64, movable: bool, batch: Option<u64> },
    /// A block was freed.
    #[non_exhaustive]
    Free { block: u64, requested: u64 },
    /// A freed block's memory can be used again: at once, or when its streams and graphs are done.
    Reusable,
    /// A chunk of physical memory was taken from the driver.
    Reserve,
    /// A chunk was given back.
    Release,
    /// A chunk was mapped at an address.
    Map,
    /// A chunk was unmapped from an address.
    Unmap,
    /// A movable block came to `address`, and to `stream`, `from` another address.
    #[non_exhaustive]
    Move { block: u64, from: u64 },
    /// Memory was remapped or copied, or a compaction was asked for.
    Compaction(Box<Compaction>),
    /// A request for `size` bytes ran out of memory. So may waking a pool, or another call that the driver refuses.
    OutOfMemory,
    /// `stream` uses the block until it is freed.
    #[non_exhaustive]
    Use { block: u64 },
    /// The work so far on `stream` uses the block.
    #[non_exhaustive]
    FinishOn { block: u64 },
    /// The block was pinned for `stream`.
    #[non_exhaustive]
    Pin { block: u64 },
    /// That pin was dropped.
    #[non_exhaustive]
    Unpin { block: u64 },
    /// The heap marked a point in the work of `stream`. Each stream's `fence` numbers rise.
    #[non_exhaustive]
    Fence { fence: u64 },
    /// The heap saw the work of `stream` complete up to that fence.
    #[non_exhaustive]
    Complete { fence: u64 },
    /// The program called [`Heap::mark_step`](crate::Heap::mark_step).
    Step,
    /// The program called [`Heap::trim`](crate::Heap::trim).
    Trim,
    /// A capture on `stream`, into `pool`, was announced.
    #[non_exhaustive]
    BeginCapture { graph: u64 },
    /// `stream` was seen to be part of the capture.
    #[non_exhaustive]
    JoinCapture { graph: u64 },
    /// The capture ended.
    #[non_exhaustive]
    EndCapture { graph: u64 },
    /// The graph holds the block's memory for its life.
    #[non_exhaustive]
    Keep { block: u64, graph: u64 },
    /// The graph is gone.
    #[non_exhaustive]
    DropGraph { graph: u64 },
    /// `pool` went to sleep.
    Sleep,
    /// `pool` woke.
    Wake,
    /// The last handle to `pool` is gone.
    DropPool,
}
