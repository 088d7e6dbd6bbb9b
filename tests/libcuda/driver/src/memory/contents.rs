//! The bytes of physical memory.
//!
//! They live in one sparse file. A range that holds a regular pattern (the junk of new memory, or a large
//! fill) is only noted as such, so filling, copying and checking 70 GiB costs neither RAM nor time.

use std::fmt;
use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;

use rangemap::RangeMap;

/// Smaller fills are written out, so that they show through a host pointer.
const WRITE_THROUGH: u64 = 64 << 10;
/// How much is held in a buffer at once.
const BATCH: u64 = 1 << 20;
const FILE_SIZE: u64 = 1 << 62;
/// A NaN, and negative as an integer.
const JUNK: Words = Words { first: 0xffa5_c3e1, step: 0 };

/// The physical ranges behind a range of addresses, in order.
pub type Extents = Vec<Range<u64>>;

/// The 32-bit words `first`, `first + step`, `first + 2 * step` and so on, wrapping.
#[derive(Clone, Copy)]
pub struct Words {
    pub first: u32,
    pub step: u32,
}

/// `Words` laid over the whole file, in the one form that makes equal contents compare equal.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Pattern {
    /// Where words start, modulo 4.
    phase: u64,
    /// The word at offset `phase`.
    base: u32,
    step: u32,
}

impl Pattern {
    /// Offsets are taken modulo 2⁶⁴, which is a whole number of any pattern's periods.
    fn starting_at(offset: u64, Words { first, step }: Words) -> Self {
        Self { phase: offset % 4, base: first.wrapping_sub(step.wrapping_mul((offset / 4) as u32)), step }
    }

    /// The pattern that has at `to` what this has at `from`.
    fn moved(self, from: u64, to: u64) -> Self {
        Self::starting_at(
            self.phase.wrapping_add(to).wrapping_sub(from),
            Words { first: self.base, step: self.step },
        )
    }

    fn render(self, offset: u64, out: &mut [u8]) {
        let offset = offset.wrapping_sub(self.phase);
        let word = |index: u64| self.base.wrapping_add(self.step.wrapping_mul((offset / 4 + index) as u32));
        let skip = (offset % 4) as usize;
        let words: Vec<_> = (0..out.len() as u64 / 4 + 2).map(|index| word(index).to_le_bytes()).collect();
        out.copy_from_slice(&words.as_flattened()[skip..skip + out.len()]);
    }
}

pub struct Mismatch {
    pub words: u64,
    offset: u64,
    found: u8,
    expected: u8,
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { words, offset, found, expected } = self;
        write!(f, "{words} words differ; byte {offset} is {found:#04x}, not {expected:#04x}")
    }
}

#[derive(Default)]
pub struct Contents {
    /// Made at first use, so that a child forked before `cuInit` does not share it.
    file: OnceLock<File>,
    /// Where an entry exists it overrides the file.
    patterns: RangeMap<u64, Pattern>,
    /// Offsets are never used twice, so an offset identifies a physical byte for good.
    end: u64,
}

fn len(range: &Range<u64>) -> u64 {
    range.end - range.start
}

/// Each extent with the number of bytes before it.
fn with_offsets(extents: &[Range<u64>]) -> impl Iterator<Item = (u64, Range<u64>)> {
    extents
        .iter()
        .scan(0, |before, extent| Some((std::mem::replace(before, *before + len(extent)), extent.clone())))
}

/// The part of `extents` that is `part` when they are laid end to end.
fn slice(extents: &[Range<u64>], part: Range<u64>) -> Extents {
    let clip = |(before, extent): (u64, Range<u64>)| {
        let place = |at: u64| extent.start + at.saturating_sub(before).min(len(&extent));
        place(part.start)..place(part.end)
    };
    with_offsets(extents).map(clip).filter(|extent| !extent.is_empty()).collect()
}

fn batches(range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    range.clone().step_by(BATCH as usize).map(move |start| start..range.end.min(start + BATCH))
}

impl Contents {
    pub fn file(&self) -> &File {
        self.file.get_or_init(|| {
            // SAFETY: the name is a terminated string.
            let fd = unsafe { libc::memfd_create(c"strict-libcuda".as_ptr(), libc::MFD_CLOEXEC) };
            assert!(fd >= 0, "memfd_create: {}", std::io::Error::last_os_error());
            // SAFETY: the descriptor is new, so nothing else owns it.
            let file = unsafe { File::from_raw_fd(fd) };
            file.set_len(FILE_SIZE).expect("a sparse file can be this long");
            file
        })
    }

    /// New physical memory, full of junk. `len` is a multiple of the host page.
    pub fn create(&mut self, len: u64) -> Range<u64> {
        let bytes = self.end..self.end + len;
        self.end = bytes.end;
        self.patterns.insert(bytes.clone(), Pattern::starting_at(0, JUNK));
        bytes
    }

    pub fn destroy(&mut self, bytes: Range<u64>) {
        self.discard(&bytes);
        self.patterns.remove(bytes);
    }

    /// Gives back the RAM under a range whose stored bytes no longer matter.
    fn discard(&self, bytes: &Range<u64>) {
        if self.patterns.gaps(bytes).next().is_some() {
            let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
            // SAFETY: no pointer is involved. Failing only wastes RAM.
            unsafe { libc::fallocate(self.file().as_raw_fd(), mode, bytes.start as i64, len(bytes) as i64) };
        }
    }

    /// Splits a range into parts that are each one pattern, or stored.
    fn parts(&self, bytes: &Range<u64>) -> Vec<(Range<u64>, Option<Pattern>)> {
        let clip = |(part, &pattern): (&Range<u64>, _)| {
            (part.start.max(bytes.start)..part.end.min(bytes.end), Some(pattern))
        };
        let stored = self.patterns.gaps(bytes).map(|part| (part, None));
        let mut parts: Vec<_> = self.patterns.overlapping(bytes).map(clip).chain(stored).collect();
        parts.sort_by_key(|(part, _)| part.start);
        parts
    }

    fn load(&self, bytes: &Range<u64>, out: &mut [u8]) {
        for (part, pattern) in self.parts(bytes) {
            let out = &mut out[(part.start - bytes.start) as usize..][..len(&part) as usize];
            match pattern {
                Some(pattern) => pattern.render(part.start, out),
                None => self.file().read_exact_at(out, part.start).expect("the memory file is readable"),
            }
        }
    }

    fn store(&mut self, bytes: Range<u64>, data: &[u8]) {
        self.file().write_all_at(data, bytes.start).expect("the host has RAM for what is written");
        self.patterns.remove(bytes);
    }

    fn paint(&mut self, bytes: Range<u64>, pattern: Pattern) {
        self.discard(&bytes);
        self.patterns.insert(bytes, pattern);
    }

    pub fn read(&self, from: &[Range<u64>]) -> Vec<u8> {
        let mut data = vec![0; from.iter().map(len).sum::<u64>() as usize];
        with_offsets(from).for_each(|(before, extent)| self.load(&extent, &mut data[before as usize..]));
        data
    }

    pub fn write(&mut self, to: &[Range<u64>], data: &[u8]) {
        for (before, extent) in with_offsets(to) {
            self.store(extent.clone(), &data[before as usize..][..len(&extent) as usize]);
        }
    }

    /// Writes out the patterns in a range, after which the host can use it through a pointer.
    pub fn materialize(&mut self, extents: &[Range<u64>]) {
        for batch in extents.iter().cloned().flat_map(batches) {
            if self.patterns.overlaps(&batch) {
                let data = self.read(std::slice::from_ref(&batch));
                self.store(batch, &data);
            }
        }
    }

    pub fn fill(&mut self, to: &[Range<u64>], words: Words) {
        for (before, extent) in with_offsets(to) {
            self.paint(extent.clone(), Pattern::starting_at(extent.start.wrapping_sub(before), words));
        }
        self.write_through(to);
    }

    fn write_through(&mut self, extents: &[Range<u64>]) {
        if extents.iter().map(len).sum::<u64>() <= WRITE_THROUGH {
            self.materialize(extents);
        }
    }

    /// The two sides are of one length and share no byte.
    pub fn copy(&mut self, from: &[Range<u64>], to: &[Range<u64>]) {
        for (before, source) in with_offsets(from) {
            for (part, pattern) in self.parts(&source) {
                let skipped = before + (part.start - source.start);
                for (done, target) in with_offsets(&slice(to, skipped..skipped + len(&part))) {
                    let start = part.start + done;
                    match pattern {
                        Some(pattern) => self.paint(target.clone(), pattern.moved(start, target.start)),
                        None => self.copy_stored(start, target),
                    }
                }
            }
        }
        self.write_through(to);
    }

    fn copy_stored(&mut self, start: u64, target: Range<u64>) {
        for batch in batches(0..len(&target)) {
            let data = self.read(std::slice::from_ref(&(start + batch.start..start + batch.end)));
            self.store(target.start + batch.start..target.start + batch.end, &data);
        }
    }

    pub fn compare(&self, from: &[Range<u64>], words: Words) -> Option<Mismatch> {
        let (mut mismatch, mut last_word) = (None, None);
        for (before, extent) in with_offsets(from) {
            let origin = extent.start.wrapping_sub(before);
            let wanted = Pattern::starting_at(origin, words);
            let suspects = self.parts(&extent).into_iter().filter(|&(_, pattern)| pattern != Some(wanted));
            for batch in suspects.flat_map(|(part, _)| batches(part)) {
                let found = self.read(std::slice::from_ref(&batch));
                let mut expected = vec![0; found.len()];
                wanted.render(batch.start, &mut expected);
                if found == expected {
                    continue;
                }
                let bytes = (batch.start.wrapping_sub(origin)..).zip(found.into_iter().zip(expected));
                for (offset, (found, expected)) in bytes.filter(|(_, (found, expected))| found != expected) {
                    if last_word.replace(offset / 4) != Some(offset / 4) {
                        mismatch.get_or_insert(Mismatch { words: 0, offset, found, expected }).words += 1;
                    }
                }
            }
        }
        mismatch
    }

    /// `to[i] = operation(left[i], right[i])`, on words.
    pub fn combine(
        &mut self,
        left: &[Range<u64>],
        right: &[Range<u64>],
        to: &[Range<u64>],
        operation: impl Fn(u32, u32) -> u32,
    ) {
        for batch in batches(0..to.iter().map(len).sum()) {
            let [left, right] = [left, right].map(|side| self.read(&slice(side, batch.clone())));
            let pairs = left.as_chunks().0.iter().zip(right.as_chunks().0);
            let word = |(&left, &right)| {
                operation(u32::from_le_bytes(left), u32::from_le_bytes(right)).to_le_bytes()
            };
            self.write(&slice(to, batch), pairs.map(word).collect::<Vec<_>>().as_flattened());
        }
    }
}
