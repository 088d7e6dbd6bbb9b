//! The sparse file that holds one process's physical memory, and through which other processes share it.
//!
//! ```text
//! 0                  LABELS                      JOURNAL
//! | physical bytes   | a label for each export   | notes, appended...
//! ```
//!
//! - A *label* describes an exported allocation to whoever imports it.
//! - The *journal* carries the patterns of shared bytes (see `contents`) between processes. Appending is atomic, so
//!   a process that is stopped or killed never holds up another.
//! - Whoever keeps an allocation alive has a read lock on one of its first bytes. The locks belong to open files, so
//!   they follow a descriptor into another process and end when its last copy is closed, also by a kill.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::fs::{FileExt, MetadataExt};

/// How many physical bytes a process can create in its life.
pub const CAPACITY: u64 = 1 << 52;
const LABELS: u64 = CAPACITY;
const JOURNAL: u64 = 2 * CAPACITY;
/// Allocations start at multiples of the host page, which is at least this.
const SMALLEST_PAGE: u64 = 4096;

pub type Label = [u64; 8];
/// Its size divides a page, so a reader never sees half of one.
pub type Note = [u64; 4];

/// What keeps an allocation alive from outside the table of handles.
#[derive(Clone, Copy)]
pub enum Holder {
    Descriptor = 0,
    Importer = 1,
}

pub struct Store {
    file: File,
    /// The same for every process that has the file open.
    pub identity: u64,
    next_note: u64,
}

fn bytes_of(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// Sets or tests the lock of one holder on the allocation at `start`, and returns the resulting kind of lock.
fn lock(file: &File, command: i32, kind: i32, start: u64, holder: Holder) -> i32 {
    let mut lock = libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: start as i64 + holder as i64,
        l_len: 1,
        l_pid: 0,
    };
    // SAFETY: the pointer is to one `flock`.
    let status = unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) };
    assert!(status == 0, "locking the memory file: {}", io::Error::last_os_error());
    lock.l_type.into()
}

/// Where an exported descriptor's allocation starts.
pub fn position_of(descriptor: RawFd) -> Option<u64> {
    // SAFETY: this only asks, and any number is a valid argument.
    u64::try_from(unsafe { libc::lseek(descriptor, 0, libc::SEEK_CUR) }).ok()
}

impl Store {
    pub fn new() -> Self {
        // SAFETY: the name is a terminated string.
        let fd = unsafe { libc::memfd_create(c"strict-libcuda".as_ptr(), libc::MFD_CLOEXEC) };
        assert!(fd >= 0, "memfd_create: {}", io::Error::last_os_error());
        // SAFETY: the descriptor is new, so nothing else owns it.
        let file = unsafe { File::from_raw_fd(fd) };
        file.set_len(JOURNAL).expect("a sparse file can be this long");
        let identity = file.metadata().expect("an open file has metadata").ino();
        Self { file, identity, next_note: JOURNAL }
    }

    /// The identity of the store behind a descriptor under `/proc`, or None if it is something else.
    pub fn identity_at(path: &str) -> Option<u64> {
        std::fs::metadata(path).ok().filter(|file| file.len() >= JOURNAL).map(|file| file.ino())
    }

    /// Opens another process's store.
    pub fn open(path: &str) -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(path)?;
        Ok(Self { identity: file.metadata()?.ino(), file, next_note: JOURNAL })
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// A new descriptor that holds the allocation at `start`, and names it by its position in the file.
    pub fn descriptor(&self, start: u64) -> io::Result<File> {
        let mut file = File::open(format!("/proc/self/fd/{}", self.file.as_raw_fd()))?;
        file.seek(SeekFrom::Start(start))?;
        lock(&file, libc::F_OFD_SETLK, libc::F_RDLCK, start, Holder::Descriptor);
        Ok(file)
    }

    /// Makes this process an importer of the allocation at `start`.
    pub fn hold(&self, start: u64) {
        lock(&self.file, libc::F_OFD_SETLK, libc::F_RDLCK, start, Holder::Importer);
    }

    pub fn let_go(&self, start: u64) {
        lock(&self.file, libc::F_OFD_SETLK, libc::F_UNLCK, start, Holder::Importer);
    }

    pub fn is_held(&self, start: u64, holder: Holder) -> bool {
        lock(&self.file, libc::F_OFD_GETLK, libc::F_WRLCK, start, holder) != libc::F_UNLCK
    }

    fn read<const WORDS: usize>(&self, offset: u64) -> Option<[u64; WORDS]> {
        let mut words = [[0; 8]; WORDS];
        self.file.read_exact_at(words.as_flattened_mut(), offset).ok()?;
        Some(words.map(u64::from_le_bytes))
    }

    fn place_of_label(start: u64) -> u64 {
        LABELS + start / SMALLEST_PAGE * size_of::<Label>() as u64
    }

    /// All zeros where none has been set.
    pub fn label(&self, start: u64) -> Label {
        let is_a_start = start < CAPACITY && start.is_multiple_of(SMALLEST_PAGE);
        is_a_start.then(|| self.read(Self::place_of_label(start))).flatten().unwrap_or_default()
    }

    pub fn set_label(&self, start: u64, label: Label) {
        let place = Self::place_of_label(start);
        self.file.write_all_at(&bytes_of(&label), place).expect("the host has RAM for a label");
    }

    pub fn append(&self, note: Note) {
        let bytes = bytes_of(&note);
        let buffer = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
        // SAFETY: the pointer is to one `iovec`, whose bytes are only read.
        let written = unsafe { libc::pwritev2(self.file.as_raw_fd(), &buffer, 1, 0, libc::RWF_APPEND) };
        assert!(written == bytes.len() as isize, "appending a note: {}", io::Error::last_os_error());
    }

    /// The oldest note that this process has not read, whoever wrote it.
    pub fn next_note(&mut self) -> Option<Note> {
        let note = self.read(self.next_note)?;
        self.next_note += size_of::<Note>() as u64;
        Some(note)
    }

    /// Gives back the RAM under a range.
    pub fn discard(&self, bytes: Range<u64>) {
        let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
        let (start, len) = (bytes.start as i64, (bytes.end - bytes.start) as i64);
        // SAFETY: no pointer is involved. Failing only wastes RAM.
        unsafe { libc::fallocate(self.file.as_raw_fd(), mode, start, len) };
    }
}
