//! A trace's rows once checked, with every id turned into a small index.

macro_rules! slot {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub(crate) u32);

        impl $name {
            /// Its place in a table that has one entry for each of the trace's slots of this kind.
            pub const fn index(self) -> usize {
                self.0 as usize
            }

            /// Its id in a file that is written from the trace.
            pub(crate) const fn id(self) -> u64 {
                self.0 as u64
            }
        }
    };
}

slot! {
    /// A live block. The slot is used again once the block is freed.
    BlockSlot
}
slot! {
    /// A stream, numbered in order of first mention after the default stream.
    StreamSlot
}
slot! {
    /// A pool, numbered in order of first mention after the default pool. Never used again once dropped.
    PoolSlot
}
slot! {
    /// A graph, numbered in order of capture. Never used again once dropped.
    GraphSlot
}
slot! {
    /// A fence. The slot is used again after its own [`Op::Done`], or when the fence is recorded anew.
    FenceSlot
}

impl StreamSlot {
    /// The default stream.
    pub const DEFAULT: Self = Self(0);
}

impl PoolSlot {
    /// The heap's own pool.
    pub const DEFAULT: Self = Self(0);
}

/// An allocation's place among one operator's outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Batch {
    /// In no batch: the predictor is not asked.
    None,
    /// The first of a batch, and perhaps its only member.
    First,
    /// In the batch of the row before, whose stream, pool and movability it shares.
    Continued,
}

/// One row of a [`Trace`](crate::Trace).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Row {
    /// The line in a CSV file, from 1, comments counted. For a snapshot, the number of the event in
    /// the device's history, from 1; 0 for what was there before the history.
    pub line: u32,
    /// What happens.
    pub op: Op,
}

// Traces have tens of millions of rows.
const _: () = assert!(size_of::<Row>() == 32);

/// What a row does. Every block, graph and fence that it names exists at that point of the trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's text covers its fields")]
pub enum Op {
    /// Allocate `bytes` (unrounded, perhaps 0) into a vacant slot.
    #[non_exhaustive]
    Alloc { block: BlockSlot, bytes: u64, stream: StreamSlot, pool: PoolSlot, batch: Batch, movable: bool },
    /// Free a block. It is not pinned.
    #[non_exhaustive]
    Free { block: BlockSlot },
    /// `record_stream`: the stream uses the block until it is freed.
    #[non_exhaustive]
    Use { block: BlockSlot, stream: StreamSlot },
    /// Only the work queued on the stream so far uses the block.
    #[non_exhaustive]
    FinishOn { block: BlockSlot, stream: StreamSlot },
    /// Hold any block in place for work on the stream. Pins nest.
    #[non_exhaustive]
    Pin { block: BlockSlot, stream: StreamSlot },
    /// End one earlier pin of this block on this stream.
    #[non_exhaustive]
    Unpin { block: BlockSlot, stream: StreamSlot },
    /// The stream's work completes; every stream's for `None`.
    #[non_exhaustive]
    Sync { stream: Option<StreamSlot> },
    /// Mark a point in the stream's work. Many fences never get a `Done`.
    #[non_exhaustive]
    Fence { fence: FenceSlot, stream: StreamSlot },
    /// The stream's work up to the fence has completed. A later fence may have said so already.
    #[non_exhaustive]
    Done { fence: FenceSlot, stream: StreamSlot },
    /// A training step or request ends, and every stream's work completes.
    Step,
    /// A step ends, but no work is known to complete. A recorder writes this, since a heap sees no wait.
    MarkStep,
    /// Give free memory back to the driver.
    EmptyCache,
    /// Begin capturing a new graph on the stream, into the pool. The trace may end before the capture does.
    #[non_exhaustive]
    BeginCapture { graph: GraphSlot, stream: StreamSlot, pool: PoolSlot },
    /// Another stream joins an open capture.
    #[non_exhaustive]
    JoinCapture { graph: GraphSlot, stream: StreamSlot },
    /// End an open capture.
    #[non_exhaustive]
    EndCapture { graph: GraphSlot },
    /// The graph holds the block's memory for its life.
    #[non_exhaustive]
    Keep { block: BlockSlot, graph: GraphSlot },
    /// The graph is gone. If its capture was open, that ends too.
    #[non_exhaustive]
    DropGraph { graph: GraphSlot },
    /// A pool, never the default one, gives up its physical memory.
    #[non_exhaustive]
    Sleep { pool: PoolSlot },
    /// A pool, never the default one, gets physical memory again.
    #[non_exhaustive]
    Wake { pool: PoolSlot },
    /// The owner lets go of a pool, never the default one. Its blocks and graphs may outlive that.
    #[non_exhaustive]
    DropPool { pool: PoolSlot },
    /// A request that failed in the recording. It does not count towards the peak.
    #[non_exhaustive]
    Oom { bytes: u64, stream: StreamSlot },
}
