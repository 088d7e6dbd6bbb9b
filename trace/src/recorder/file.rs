//! The file of one recording.

use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use vmheap::Heap;

use super::error::RecordError;
use super::process::Process;
use crate::csv::origin;
use crate::{Entry, RowWriter};

/// It keeps no buffer between calls: nothing is lost with a killed process, or written again by a forked one.
pub(super) struct TraceFile {
    /// As the user gave it.
    path: PathBuf,
    /// The same, whichever folder the job has moved to since.
    absolute_path: PathBuf,
    /// The comment that says where it was recorded.
    heading: String,
    /// The capacity in the heading.
    first_capacity: u64,
    /// What the heap could reserve at its last failure, or else at the start.
    capacity: u64,
    /// The capacity that a reader of the file would find.
    written_capacity: u64,
    rows: RowWriter<File>,
}

impl TraceFile {
    /// `name` gives the file's name, without its ending, from the process and the device's number.
    pub(super) fn create(
        folder: &Path,
        heap: &Heap,
        name: fn(&Process, u32) -> String,
    ) -> Result<Self, RecordError> {
        let (process, device) = (Process::current(), heap.device());
        let folder = process.expand(folder);
        fs::create_dir_all(&folder).map_err(blame(&folder))?;
        let (path, file) = create_new(&folder, &name(&process, device.ordinal))?;
        let absolute_path = std::path::absolute(&path).map_err(blame(&path))?;

        let place =
            format!("{} on {:?} device {}", env!("CARGO_PKG_VERSION"), device.backend, device.ordinal);
        let capacity = heap.capacity();
        let heading = format!("{} {}", origin::comment(&place, capacity), process.comment());
        let mut rows = RowWriter::new(file).map_err(blame(&path))?;
        rows.comment(&heading).map_err(blame(&path))?;
        Ok(Self {
            path,
            absolute_path,
            heading,
            capacity,
            first_capacity: capacity,
            written_capacity: capacity,
            rows,
        })
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    /// The next write puts it in the file. A memory fraction, or another program, may have changed it since the start.
    pub(super) fn note_capacity_at_failure(&mut self, capacity: u64) {
        self.capacity = capacity;
    }

    fn write_capacity(&mut self) -> io::Result<()> {
        if self.written_capacity != self.capacity {
            self.rows.comment(&origin::failure_comment(self.capacity))?;
            self.written_capacity = self.capacity;
        }
        Ok(())
    }

    /// Writes each row with a system call of its own, which suits one or two.
    pub(super) fn append(&mut self, mut entries: impl Iterator<Item = Entry>) -> io::Result<()> {
        entries.try_for_each(|entry| self.rows.write(entry))?;
        self.write_capacity()
    }

    /// Like [`append`](Self::append), for many rows.
    pub(super) fn append_all(&mut self, entries: impl Iterator<Item = Entry>) -> Result<(), RecordError> {
        write_buffered(self.rows.get_ref(), entries)
            .and_then(|()| self.write_capacity())
            .map_err(blame(&self.path))
    }

    /// Whether the path still leads to this file. Somebody may have moved or deleted it while the job ran.
    pub(super) fn is_in_place(&self) -> bool {
        match (fs::metadata(&self.absolute_path), self.rows.get_ref().metadata()) {
            (Ok(named), Ok(open)) => (named.dev(), named.ino()) == (open.dev(), open.ino()),
            _ => false,
        }
    }

    /// Gives the file other rows, after `note` as a comment. The old ones stay until the new are all written.
    pub(super) fn replace(
        &mut self,
        note: &str,
        entries: impl Iterator<Item = Entry>,
    ) -> Result<(), RecordError> {
        let draft = self.absolute_path.with_extension("csv.part");
        let write = || {
            if let Some(folder) = draft.parent() {
                fs::create_dir_all(folder)?;
            }
            let mut rows = RowWriter::new(File::create(&draft)?)?;
            rows.comment(&self.heading)?;
            rows.comment(note)?;
            write_buffered(rows.get_ref(), entries)?;
            fs::rename(&draft, &self.absolute_path)?;
            Ok(rows)
        };
        self.rows = write().inspect_err(|_| _ = fs::remove_file(&draft)).map_err(blame(&self.path))?;
        self.written_capacity = self.first_capacity;
        self.write_capacity().map_err(blame(&self.path))
    }

    /// Waits until the rows are on disk. A network file system may report a full disk only now.
    pub(super) fn sync(&self) -> Result<(), RecordError> {
        self.rows.get_ref().sync_data().map_err(blame(&self.path))
    }
}

fn write_buffered(file: &File, mut entries: impl Iterator<Item = Entry>) -> io::Result<()> {
    let mut rows = RowWriter::continuing(BufWriter::with_capacity(1 << 16, file));
    entries.try_for_each(|entry| rows.write(entry))?;
    rows.into_inner().flush()
}

/// Process ids repeat, above all in containers, so the name may be an earlier job's.
fn create_new(folder: &Path, stem: &str) -> Result<(PathBuf, File), RecordError> {
    let (mut path, mut attempt) = (folder.join(format!("{stem}.csv")), 1_u64);
    loop {
        match File::create_new(&path) {
            Ok(file) => return Ok((path, file)),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => attempt += 1,
            Err(error) => return Err(RecordError::Write { path, error }),
        }
        path = folder.join(format!("{stem}-{attempt}.csv"));
    }
}

pub(super) fn blame(path: &Path) -> impl FnOnce(io::Error) -> RecordError {
    move |error| RecordError::Write { path: path.to_owned(), error }
}
