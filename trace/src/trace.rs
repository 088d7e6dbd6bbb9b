//! A whole trace in memory.

use std::fs::File;
use std::io::{self, Read, Write};
use std::{fmt, path::Path};

use crate::recording::total;
use crate::{
    Batch, BlockSlot, Op, PoolSlot, ReadError, ReadErrorKind, ReadOptions, Recording, Row, StreamSlot,
    Warning,
};

/// A checked sequence of allocator calls. Replaying it needs no look-ups: each id is an index into a
/// table of [`block_slots`](Self::block_slots) entries, and likewise for the other kinds.
#[derive(Clone, Default)]
pub struct Trace {
    pub(crate) rows: Vec<Row>,
    pub(crate) block_slots: usize,
    pub(crate) stream_ids: Vec<u64>,
    pub(crate) pool_slots: usize,
    pub(crate) graph_slots: usize,
    pub(crate) fence_slots: usize,
    pub(crate) peak_requested_bytes: u64,
    pub(crate) steps: usize,
    pub(crate) warnings: Vec<Warning>,
    pub(crate) recording: Option<Box<Recording>>,
}

impl Trace {
    /// Reads a file. Its content decides its format, not its name.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, ReadError> {
        Self::open_with(path, &ReadOptions::default())
    }

    /// [`open`](Self::open), with options.
    pub fn open_with(path: impl AsRef<Path>, options: &ReadOptions) -> Result<Self, ReadError> {
        let file = File::open(path)
            .map_err(|error| ReadError::new(ReadErrorKind::Io, format!("cannot open: {error}")))?;
        Self::read_with(file, options)
    }

    /// Reads our CSV or a PyTorch memory snapshot, gzipped or not. The input needs no buffering.
    pub fn read(input: impl Read) -> Result<Self, ReadError> {
        Self::read_with(input, &ReadOptions::default())
    }

    /// [`read`](Self::read), with options.
    pub fn read_with(mut input: impl Read, options: &ReadOptions) -> Result<Self, ReadError> {
        crate::input::read(&mut input, options)
    }

    /// Writes the rows as CSV, in the oldest format version that holds them. Slots become the ids.
    pub fn write_csv(&self, mut out: impl Write) -> io::Result<()> {
        crate::csv::write(self, &mut out)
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
        self.stream_ids.len()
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

    /// What the input called one of this trace's streams.
    pub fn stream_id(&self, stream: StreamSlot) -> Option<u64> {
        self.stream_ids.get(stream.index()).copied()
    }

    /// The most unrounded bytes live at once, or `u64::MAX` if that is more.
    pub fn peak_requested_bytes(&self) -> u64 {
        self.peak_requested_bytes
    }

    /// The number of `step` rows.
    pub fn steps(&self) -> usize {
        self.steps
    }

    /// What the reader should know before trusting a replay.
    pub fn warnings(&self) -> &[Warning] {
        &self.warnings
    }

    /// This trace with its last `oom` row made a real request, which is freed at once. Replaying that
    /// says whether the job would have survived. `None` if there is no such row.
    ///
    /// Of a [`Recording`], only the stacks and the device carry over.
    pub fn with_failed_request(&self) -> Option<Self> {
        let (at, line, bytes, stream) =
            self.rows.iter().enumerate().rev().find_map(|(at, row)| match row.op {
                Op::Oom { bytes, stream } => Some((at, row.line, bytes, stream)),
                _ => None,
            })?;
        let block = BlockSlot(self.block_slots as u32);
        let alloc =
            Op::Alloc { block, bytes, stream, pool: PoolSlot::DEFAULT, batch: Batch::None, movable: false };
        let request = [alloc, Op::Free { block }].map(|op| Row { line, op });
        let recording = self.recording().map(|recording| {
            let stacks = recording
                .stacks
                .iter()
                .map(|(row, stack)| (row + u32::from(*row as usize > at), stack.clone()));
            Box::new(Recording { device: recording.device, stacks: stacks.collect(), ..Recording::default() })
        });
        Some(Self {
            rows: [&self.rows[..at], &request, &self.rows[at + 1..]].concat(),
            block_slots: self.block_slots + 1,
            peak_requested_bytes: self.peak_requested_bytes.max(self.live_before(at).saturating_add(bytes)),
            stream_ids: self.stream_ids.clone(),
            warnings: self.warnings.clone(),
            recording,
            ..*self
        })
    }

    fn live_before(&self, end: usize) -> u64 {
        let mut sizes = vec![0; self.block_slots];
        for row in &self.rows[..end] {
            match row.op {
                Op::Alloc { block, bytes, .. } => sizes[block.index()] = bytes,
                Op::Free { block } => sizes[block.index()] = 0,
                _ => {}
            }
        }
        total(sizes.into_iter())
    }

    /// How PyTorch fared, if this trace is from one of its snapshots.
    pub fn recording(&self) -> Option<&Recording> {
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
