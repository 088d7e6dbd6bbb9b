//! A whole trace in memory.

use std::fmt;

use crate::{Op, Row, TorchRecording, Warning};

/// A checked sequence of allocator calls. Replaying it needs no look-ups: each id is an index into a
/// table of [`block_slots`](Self::block_slots) entries, and likewise for the other kinds.
///
/// ```
/// use vmheap_trace::{Op, Trace};
///
/// let trace = Trace::read("op,id,bytes\nalloc,70,4096\nalloc,71,100\nfree,70\n".as_bytes())?;
/// let mut live = vec![0; trace.block_slots()];
/// for row in trace.rows() {
///     match row.op {
///         Op::Alloc { block, bytes, .. } => live[block.index()] = bytes,
///         Op::Free { block, .. } => live[block.index()] = 0,
///         _ => {}
///     }
/// }
/// assert_eq!((live, trace.peak_requested_bytes()), (vec![0, 100], 4196));
/// # Ok::<(), vmheap_trace::ReadError>(())
/// ```
#[derive(Clone)]
pub struct Trace {
    pub(crate) rows: Vec<Row>,
    pub(crate) block_slots: usize,
    pub(crate) stream_slots: usize,
    pub(crate) pool_slots: usize,
    pub(crate) graph_slots: usize,
    pub(crate) fence_slots: usize,
    pub(crate) peak_requested_bytes: u64,
    pub(crate) steps: usize,
    pub(crate) warnings: Vec<Warning>,
    /// The capacity of the heap that a [`Recorder`](crate::Recorder) wrote this from.
    pub(crate) heap_capacity: Option<u64>,
    pub(crate) recording: Option<Box<TorchRecording>>,
}

impl Trace {
    /// No rows, and only the default stream and pool.
    pub(crate) fn empty() -> Self {
        Self {
            rows: Vec::new(),
            block_slots: 0,
            stream_slots: 1,
            pool_slots: 1,
            graph_slots: 0,
            fence_slots: 0,
            peak_requested_bytes: 0,
            steps: 0,
            warnings: Vec::new(),
            heap_capacity: None,
            recording: None,
        }
    }

    /// Every row, in order.
    pub fn rows(&self) -> &[Row] {
        &self.rows
    }

    /// The most blocks live at once.
    pub fn block_slots(&self) -> usize {
        self.block_slots
    }

    /// The number of streams, the default one always included.
    pub fn stream_slots(&self) -> usize {
        self.stream_slots
    }

    /// The number of pools, the default one always included.
    pub fn pool_slots(&self) -> usize {
        self.pool_slots
    }

    /// The number of graphs.
    pub fn graph_slots(&self) -> usize {
        self.graph_slots
    }

    /// The most fences awaiting a `done` row at once.
    pub fn fence_slots(&self) -> usize {
        self.fence_slots
    }

    /// The most unrounded bytes live at once, or `u64::MAX` if that is more.
    pub fn peak_requested_bytes(&self) -> u64 {
        self.peak_requested_bytes
    }

    /// The number of `step` and `mark_step` rows.
    pub fn steps(&self) -> usize {
        self.steps
    }

    /// What the reader should know before trusting a replay.
    pub fn warnings(&self) -> &[Warning] {
        &self.warnings
    }

    /// The unrounded bytes live after each row, or `u64::MAX` where that is more.
    pub fn requested_bytes(&self) -> impl Iterator<Item = u64> + use<'_> {
        let (mut sizes, mut live) = (vec![0; self.block_slots], 0u128);
        self.rows.iter().map(move |row| {
            match row.op {
                Op::Alloc { block, bytes, .. } => {
                    sizes[block.index()] = bytes;
                    live += u128::from(bytes);
                }
                Op::Free { block } => live -= u128::from(sizes[block.index()]),
                _ => {}
            }
            live.try_into().unwrap_or(u64::MAX)
        })
    }

    /// The capacity of the heap that a [`Recorder`](crate::Recorder) wrote this trace from, if one did. If the
    /// heap ran out of memory, it is what the heap could reserve at its last failure.
    /// For a snapshot, see [`RecordedOom::usable_device_bytes`](crate::RecordedOom::usable_device_bytes).
    pub fn heap_capacity(&self) -> Option<u64> {
        self.heap_capacity
    }

    /// How PyTorch fared, if this trace is from one of its snapshots.
    pub fn recording(&self) -> Option<&TorchRecording> {
        self.recording.as_deref()
    }
}

impl fmt::Debug for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trace")
            .field("rows", &self.rows.len())
            .field("peak_requested_bytes", &self.peak_requested_bytes)
            .field("warnings", &self.warnings)
            .finish_non_exhaustive()
    }
}
