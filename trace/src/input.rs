//! Tells formats apart by their first bytes, unpacks gzip, and holds input to the limits.

use std::io::{self, BufReader, Chain, Cursor, Read};

use flate2::read::MultiGzDecoder;

use crate::{ReadError, ReadErrorKind, Trace, csv, snapshot};

const MIB: u64 = 1 << 20;
const BUFFER_BYTES: usize = 1 << 16;

/// How to read a trace.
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
    /// How many times its size gzip input may unpack to, once past [`gzip_grace`](Self::gzip_grace): 400.
    pub gzip_ratio: u64,
    /// Bytes that gzip input may unpack to at any ratio: 32 MiB.
    pub gzip_grace: u64,
    /// Memory for a snapshot's unpickled values, about twice the file's size: 4 GiB.
    pub snapshot_memory: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            bytes: 4096 * MIB,
            rows: 50_000_000,
            gzip_ratio: 400,
            gzip_grace: 32 * MIB,
            snapshot_memory: 4096 * MIB,
        }
    }
}

impl Limits {
    /// As much as the formats can address, for input that is trusted.
    pub fn none() -> Self {
        Self {
            bytes: u64::MAX,
            rows: usize::MAX,
            gzip_ratio: u64::MAX,
            gzip_grace: u64::MAX,
            snapshot_memory: u64::MAX,
        }
    }
}

pub(crate) fn read(input: &mut dyn Read, options: &ReadOptions) -> Result<Trace, ReadError> {
    let (head, input) = peek(input)?;
    let mut input = Counted { inner: input, bytes: 0, limit: options.limits.bytes };
    if head.starts_with(b"\x1f\x8b") {
        let inner = Gunzip { decoder: MultiGzDecoder::new(input), bytes: 0, limits: &options.limits };
        read_unpacked(&mut Counted { inner, bytes: 0, limit: options.limits.bytes }, options)
    } else {
        read_unpacked(&mut input, options)
    }
}

fn read_unpacked(input: &mut dyn Read, options: &ReadOptions) -> Result<Trace, ReadError> {
    let (head, input) = peek(input)?;
    let input = &mut BufReader::with_capacity(BUFFER_BYTES, input);
    let foreign = match head.as_slice() {
        [] => return Err(ReadError::malformed("the input is empty")),
        [0x80, 2..0x20, ..] => return snapshot::read(input, options),
        [b'}' | b']', b'q', 0 | 1, ..] | b"(dp0" | b"(lp0" => {
            "a pickle of protocol 0 or 1: save it with protocol 2 or later"
        }
        [0x1f, 0x8b, ..] => "gzipped twice: unpack it once",
        [b'P', b'K', 3, 4, ..] => "a zip archive or a workbook: unpack it, or save the sheet as CSV",
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0xfd, b'7', b'z', b'X', ..] | [b'B', b'Z', b'h', b'1'..=b'9', ..] => {
            "compressed, and not with gzip: unpack it first"
        }
        _ => return csv::read(input, &head, options),
    };
    Err(ReadError::new(ReadErrorKind::Unsupported, format!("the input is {foreign}")))
}

type Rewound<R> = Chain<Cursor<Vec<u8>>, R>;

/// The first few bytes, and the input with them put back. A pipe may deliver them one at a time.
fn peek<R: Read>(mut input: R) -> Result<(Vec<u8>, Rewound<R>), ReadError> {
    let mut head = Vec::new();
    input.by_ref().take(4).read_to_end(&mut head).map_err(ReadError::from_io)?;
    Ok((head.clone(), Cursor::new(head).chain(input)))
}

/// Counts bytes and fails past a limit. Its errors all carry a [`ReadError`], which tells them from gzip's own.
struct Counted<R> {
    inner: R,
    bytes: u64,
    limit: u64,
}

impl<R: Read> Read for Counted<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = loop {
            match self.inner.read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => break result.map_err(|error| io::Error::other(ReadError::from_io(error)))?,
            }
        };
        self.bytes += count as u64;
        if self.bytes > self.limit {
            let message = format!("the input is past the limit of {} bytes", self.limit);
            return Err(io::Error::other(ReadError::too_large(message)));
        }
        Ok(count)
    }
}

struct Gunzip<'a, R> {
    decoder: MultiGzDecoder<Counted<R>>,
    bytes: u64,
    limits: &'a Limits,
}

impl<R: Read> Read for Gunzip<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.decoder.read(buffer).map_err(|error| io::Error::other(gzip_error(error)))?;
        self.bytes += count as u64;
        let ratio = self.limits.gzip_ratio;
        if self.bytes > self.limits.gzip_grace.max(self.decoder.get_ref().bytes.saturating_mul(ratio)) {
            return Err(io::Error::other(ReadError::too_large(format!(
                "the gzip data unpacks past the limit of {ratio} times its size; if it is genuine, unpack it first"
            ))));
        }
        Ok(count)
    }
}

fn gzip_error(error: io::Error) -> ReadError {
    error.downcast().unwrap_or_else(|error| match error.kind() {
        io::ErrorKind::UnexpectedEof => {
            ReadError::new(ReadErrorKind::Cut, "the gzip data ends early: the file is cut short")
        }
        _ => ReadError::malformed(format!("the gzip data is damaged: {error}")),
    })
}
