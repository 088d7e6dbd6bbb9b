//! What a caller can choose about reading.

const MIB: u64 = 1 << 20;

/// How to read a trace.
///
/// ```
/// use vmheap_trace::{ReadErrorKind, ReadOptions, Trace};
///
/// let mut options = ReadOptions::default();
/// options.limits.rows = 1;
/// let error = Trace::read_with("op,id,bytes\nstep\nstep\n".as_bytes(), &options).unwrap_err();
/// assert_eq!((error.kind(), error.line()), (ReadErrorKind::TooLarge, Some(3)));
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ReadOptions {
    /// Which of a snapshot's devices to read; unset, the one with the most events.
    pub device: Option<usize>,
    /// When to refuse input as too large.
    pub limits: Limits,
}

/// Bounds on the time and memory that reading can take. The defaults are far above real files.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// Bytes of input, once unpacked: 4 GiB.
    pub bytes: u64,
    /// Rows of a trace, which take 32 bytes each: 50 million.
    pub rows: usize,
    /// How many times its size gzip input may unpack to, once past 32 MiB: 400.
    pub gzip_ratio: u64,
    /// Memory for a snapshot's unpickled values, about twice the file's size: 4 GiB.
    pub snapshot_memory: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self { bytes: 4096 * MIB, rows: 50_000_000, gzip_ratio: 400, snapshot_memory: 4096 * MIB }
    }
}

impl Limits {
    /// As much as the formats can address, for input that is trusted.
    pub fn none() -> Self {
        Self { bytes: u64::MAX, rows: usize::MAX, gzip_ratio: u64::MAX, snapshot_memory: u64::MAX }
    }
}
