//! A whole trace in memory.

use std::fs::File;
use std::io::{self, Read, Write};
use std::{fmt, path::Path};

use crate::{ReadError, ReadErrorKind, ReadOptions, Row, StreamSlot};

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

    /// Reads a trace, gzipped or not. The input needs no buffering.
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

/// Something about a trace that does not stop it from being read. It prints as a sentence or two.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Warning {
    /// Several streams are at work and nothing says when any of it completes.
    NoCompletions {
        /// How many streams.
        streams: usize,
    },
    /// The file ends in the middle of a line, which was left out.
    CutLastLine {
        /// That line.
        line: u32,
    },
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoCompletions { streams } => write!(
                f,
                "the trace uses {streams} streams and never says when their work completes, so replay \
                 cannot pass memory between them without waiting and may overstate what is needed"
            ),
            Self::CutLastLine { line } => {
                write!(f, "line {line} is cut short, as when a recording job is killed, and was left out")
            }
        }
    }
}
