//! Writes rows.

use std::io::{self, BufWriter, Write};

use super::columns::Column;
use super::{VERSION, origin};
use crate::{Allocation, Batch, Entry, Op, StreamSlot, Trace};

/// Writes a trace row by row, in the newest format version and under the caller's own ids.
///
/// Each row is one `write_all`, so give it a `BufWriter`. Output that stops at any byte after the
/// first two lines can still be read. Nothing is checked until then: see [`Entry`] for the rules.
///
/// ```
/// use vmheap_trace::{Entry, RowWriter, Trace};
///
/// let mut writer = RowWriter::new(Vec::new())?;
/// writer.write(Entry::alloc(0x7f00_0000_0000, 4096, 0))?;
/// writer.write(Entry::Free { block: 0x7f00_0000_0000 })?;
/// assert_eq!(Trace::read(writer.into_inner().as_slice())?.rows().len(), 2);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct RowWriter<W> {
    out: W,
    line: Vec<u8>,
    columns: usize,
}

impl<W: Write> RowWriter<W> {
    /// Writes the header and the version row.
    pub fn new(out: W) -> io::Result<Self> {
        Self::with_version(out, VERSION)
    }

    /// For output that has its header already, in the newest format version.
    pub(crate) fn continuing(out: W) -> Self {
        Self { out, line: Vec::new(), columns: Column::NAMES.len() }
    }

    fn with_version(mut out: W, version: u64) -> io::Result<Self> {
        let columns = if version == 1 { Column::Batch as usize + 1 } else { Column::NAMES.len() };
        writeln!(out, "{}", Column::NAMES[..columns].join(","))?;
        let mut writer = Self { out, line: Vec::new(), columns };
        if version > 1 {
            // A row, because spreadsheets and data-frame libraries drop comments.
            writer.row("version", &[(Column::Id, version)])?;
        }
        Ok(writer)
    }

    /// Writes one row.
    pub fn write(&mut self, entry: Entry) -> io::Result<()> {
        use Column::{Bytes, Graph, Id, Pool, Stream};
        match entry {
            Entry::Alloc(Allocation { block, bytes, stream, pool, batch, movable }) => {
                let op = if movable { "alloc_movable" } else { "alloc" };
                let pool = (pool != 0).then_some(pool);
                self.sparse_row(op, [Some(block), Some(bytes), Some(stream), batch, pool, None])
            }
            Entry::Free { block } => self.row("free", &[(Id, block)]),
            Entry::Use { block, stream } => self.row("use", &[(Id, block), (Stream, stream)]),
            Entry::FinishOn { block, stream } => self.row("finish_on", &[(Id, block), (Stream, stream)]),
            Entry::Pin { block, stream } => self.row("pin", &[(Id, block), (Stream, stream)]),
            Entry::Unpin { block, stream } => self.row("unpin", &[(Id, block), (Stream, stream)]),
            Entry::Sync { stream: Some(stream) } => self.row("sync", &[(Stream, stream)]),
            Entry::Sync { stream: None } => self.row("sync", &[]),
            Entry::Fence { fence, stream } => self.row("fence", &[(Id, fence), (Stream, stream)]),
            Entry::Done { fence } => self.row("done", &[(Id, fence)]),
            Entry::Step => self.row("step", &[]),
            Entry::MarkStep => self.row("mark_step", &[]),
            Entry::EmptyCache => self.row("empty_cache", &[]),
            Entry::BeginCapture { graph, stream, pool } => {
                self.row("begin_capture", &[(Graph, graph), (Stream, stream), (Pool, pool)])
            }
            Entry::JoinCapture { graph, stream } => {
                self.row("join_capture", &[(Graph, graph), (Stream, stream)])
            }
            Entry::EndCapture { graph } => self.row("end_capture", &[(Graph, graph)]),
            Entry::Keep { block, graph } => self.row("keep", &[(Id, block), (Graph, graph)]),
            Entry::DropGraph { graph } => self.row("drop_graph", &[(Graph, graph)]),
            Entry::Sleep { pool } => self.row("sleep", &[(Pool, pool)]),
            Entry::Wake { pool } => self.row("wake", &[(Pool, pool)]),
            Entry::DropPool { pool } => self.row("drop_pool", &[(Pool, pool)]),
            Entry::Oom { bytes, stream } => self.row("oom", &[(Bytes, bytes), (Stream, stream)]),
        }
    }

    /// Writes each line of the text as a comment.
    pub fn comment(&mut self, text: &str) -> io::Result<()> {
        text.split(['\n', '\r']).try_for_each(|line| writeln!(self.out, "# {line}"))
    }

    /// Flushes the output.
    pub fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }

    pub(crate) fn get_ref(&self) -> &W {
        &self.out
    }

    /// Gives the output back, unflushed.
    pub fn into_inner(self) -> W {
        self.out
    }

    fn row(&mut self, op: &str, cells: &[(Column, u64)]) -> io::Result<()> {
        let mut numbers = [None; Column::NAMES.len() - 1];
        for &(column, value) in cells {
            numbers[column as usize - 1] = Some(value);
        }
        self.sparse_row(op, numbers)
    }

    fn sparse_row(&mut self, op: &str, numbers: [Option<u64>; Column::NAMES.len() - 1]) -> io::Result<()> {
        self.line.clear();
        self.line.extend_from_slice(op.as_bytes());
        for number in &numbers[..self.columns - 1] {
            self.line.push(b',');
            if let Some(number) = number {
                write!(self.line, "{number}")?;
            }
        }
        self.line.push(b'\n');
        self.out.write_all(&self.line)
    }
}

impl Trace {
    /// Writes the rows as CSV, in the oldest format version that holds them. Slots become the ids.
    pub fn write_csv(&self, out: impl Write) -> io::Result<()> {
        let version = entries(self).map(|entry| entry.version()).max().unwrap_or(1);
        let mut writer = RowWriter::with_version(BufWriter::new(out), version)?;
        if let Some(capacity) = self.heap_capacity {
            writer.comment(&origin::comment("on a heap", capacity))?;
        }
        entries(self).try_for_each(|entry| writer.write(entry))?;
        writer.flush()
    }
}

/// The rows with their slots as ids. Unlike addresses, those are short enough to survive a spreadsheet.
fn entries(trace: &Trace) -> impl Iterator<Item = Entry> {
    let mut batches = 0;
    trace.rows().iter().map(move |row| match row.op {
        Op::Alloc { block, bytes, stream, pool, batch, movable } => {
            batches += u64::from(batch == Batch::First);
            let batch = (batch != Batch::None).then_some(batches);
            Entry::Alloc(Allocation {
                block: block.id(),
                bytes,
                stream: stream.id(),
                pool: pool.id(),
                batch,
                movable,
            })
        }
        Op::Free { block } => Entry::Free { block: block.id() },
        Op::Use { block, stream } => Entry::Use { block: block.id(), stream: stream.id() },
        Op::FinishOn { block, stream } => Entry::FinishOn { block: block.id(), stream: stream.id() },
        Op::Pin { block, stream } => Entry::Pin { block: block.id(), stream: stream.id() },
        Op::Unpin { block, stream } => Entry::Unpin { block: block.id(), stream: stream.id() },
        Op::Sync { stream } => Entry::Sync { stream: stream.map(StreamSlot::id) },
        Op::Fence { fence, stream } => Entry::Fence { fence: fence.id(), stream: stream.id() },
        Op::Done { fence, .. } => Entry::Done { fence: fence.id() },
        Op::Step => Entry::Step,
        Op::MarkStep => Entry::MarkStep,
        Op::EmptyCache => Entry::EmptyCache,
        Op::BeginCapture { graph, stream, pool } => {
            Entry::BeginCapture { graph: graph.id(), stream: stream.id(), pool: pool.id() }
        }
        Op::JoinCapture { graph, stream } => Entry::JoinCapture { graph: graph.id(), stream: stream.id() },
        Op::EndCapture { graph } => Entry::EndCapture { graph: graph.id() },
        Op::Keep { block, graph } => Entry::Keep { block: block.id(), graph: graph.id() },
        Op::DropGraph { graph } => Entry::DropGraph { graph: graph.id() },
        Op::Sleep { pool } => Entry::Sleep { pool: pool.id() },
        Op::Wake { pool } => Entry::Wake { pool: pool.id() },
        Op::DropPool { pool } => Entry::DropPool { pool: pool.id() },
        Op::Oom { bytes, stream } => Entry::Oom { bytes, stream: stream.id() },
    })
}
