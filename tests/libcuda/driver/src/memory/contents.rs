//! The bytes of physical memory.
//!
//! They live in one sparse file. A range that holds a regular pattern (the junk of new memory, or a large
//! fill) is only noted as such, so filling, copying and checking 70 GiB costs neither RAM nor time.
//!
//! The patterns of bytes that are shared with another process change only through the file's journal, which every
//! operation reads first. So all processes see the same contents.

use std::fmt;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rangemap::{RangeMap, RangeSet};

use super::store::{CAPACITY, Label, Note};
use super::stores::{Stores, base_of, is_imported};

/// Smaller fills are written out, so that they show through a host pointer.
const WRITE_THROUGH: u64 = 64 << 10;
/// How much is held in a buffer at once.
const BATCH: u64 = 1 << 20;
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

/// `Words` laid over the whole file, in the one form that makes equal contents compare equal. A store's size is a whole
/// number of periods, so a pattern means the same in every process.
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

/// Says that some bytes of a store now hold a pattern, or what is stored.
fn encode(bytes: Range<u64>, pattern: Option<Pattern>) -> Note {
    match pattern {
        Some(Pattern { phase, base, step }) => {
            [bytes.start, bytes.end, phase, u64::from(base) << 32 | u64::from(step)]
        }
        None => [bytes.start, bytes.end, u64::MAX, 0],
    }
}

fn decode([start, end, phase, words]: Note) -> (Range<u64>, Option<Pattern>) {
    let pattern = Pattern { phase, base: (words >> 32) as u32, step: words as u32 };
    (start..end, (phase != u64::MAX).then_some(pattern))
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
    stores: Stores,
    /// This process's own bytes that it has exported.
    exported: RangeSet<u64>,
    imports: usize,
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
    pub fn stores(&self) -> &Stores {
        &self.stores
    }

    /// New physical memory, full of junk. `len` is a multiple of the host page.
    pub fn create(&mut self, len: u64) -> Range<u64> {
        let bytes = self.end..self.end + len;
        self.end = bytes.end;
        self.patterns.insert(bytes.clone(), Pattern::starting_at(0, JUNK));
        bytes
    }

    /// Ends an allocation of this process, or its hold on another's.
    pub fn destroy(&mut self, bytes: Range<u64>) {
        if is_imported(bytes.start) {
            return self.let_go(bytes.start);
        }
        self.catch_up();
        self.discard(&bytes);
        self.exported.remove(bytes.clone());
        self.patterns.remove(bytes);
    }

    /// Makes an allocation known to the processes that will import it.
    pub fn share(&mut self, bytes: Range<u64>, label: Label) {
        self.stores.own().set_label(bytes.start, label);
        self.exported.insert(bytes.clone());
        for (part, pattern) in self.parts(&bytes) {
            self.note(part, pattern);
        }
    }

    pub fn label(&self, start: u64) -> Label {
        let (store, offset) = self.stores.locate(start);
        store.label(offset)
    }

    /// Keeps another process's allocation alive, and returns where its bytes start.
    pub fn hold(&mut self, path: &str, identity: u64, offset: u64) -> io::Result<u64> {
        self.stores.hold(path, identity, offset).inspect(|_| self.imports += 1)
    }

    pub fn let_go(&mut self, start: u64) {
        self.imports -= 1;
        if self.stores.let_go(start) {
            self.patterns.remove(base_of(start)..base_of(start) + CAPACITY);
        }
    }

    /// Reads what has been noted of shared bytes.
    fn catch_up(&mut self) {
        if self.imports == 0 && self.exported.is_empty() {
            return;
        }
        for (base, note) in self.stores.new_notes() {
            let (bytes, pattern) = decode(note);
            self.apply(base + bytes.start..base + bytes.end, pattern);
        }
    }

    fn note(&mut self, bytes: Range<u64>, pattern: Option<Pattern>) {
        if is_imported(bytes.start) || self.exported.overlaps(&bytes) {
            let (store, offset) = self.stores.locate(bytes.start);
            store.append(encode(offset..offset + len(&bytes), pattern));
            self.catch_up();
        } else {
            self.apply(bytes, pattern);
        }
    }

    fn apply(&mut self, bytes: Range<u64>, pattern: Option<Pattern>) {
        match pattern {
            Some(pattern) => self.patterns.insert(bytes, pattern),
            None => self.patterns.remove(bytes),
        }
    }

    /// Gives back the RAM under a range whose stored bytes no longer matter.
    fn discard(&self, bytes: &Range<u64>) {
        if self.patterns.gaps(bytes).next().is_some() {
            let (store, offset) = self.stores.locate(bytes.start);
            store.discard(offset..offset + len(bytes));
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
                None => {
                    let (store, offset) = self.stores.locate(part.start);
                    store.file().read_exact_at(out, offset).expect("the memory file is readable");
                }
            }
        }
    }

    fn store(&mut self, bytes: Range<u64>, data: &[u8]) {
        let (store, offset) = self.stores.locate(bytes.start);
        store.file().write_all_at(data, offset).expect("the host has RAM for what is written");
        if self.patterns.overlaps(&bytes) {
            self.note(bytes, None);
        }
    }

    fn paint(&mut self, bytes: Range<u64>, pattern: Pattern) {
        self.discard(&bytes);
        self.note(bytes, Some(pattern));
    }

    pub fn read(&mut self, from: &[Range<u64>]) -> Vec<u8> {
        self.catch_up();
        let mut data = vec![0; from.iter().map(len).sum::<u64>() as usize];
        with_offsets(from).for_each(|(before, extent)| self.load(&extent, &mut data[before as usize..]));
        data
    }

    pub fn write(&mut self, to: &[Range<u64>], data: &[u8]) {
        self.catch_up();
        for (before, extent) in with_offsets(to) {
            self.store(extent.clone(), &data[before as usize..][..len(&extent) as usize]);
        }
    }

    /// Writes out the patterns in a range, after which the host can use it through a pointer.
    pub fn materialize(&mut self, extents: &[Range<u64>]) {
        self.catch_up();
        for batch in extents.iter().cloned().flat_map(batches) {
            if self.patterns.overlaps(&batch) {
                let data = self.read(std::slice::from_ref(&batch));
                self.store(batch, &data);
            }
        }
    }

    pub fn fill(&mut self, to: &[Range<u64>], words: Words) {
        self.catch_up();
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
        self.catch_up();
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

    pub fn compare(&mut self, from: &[Range<u64>], words: Words) -> Option<Mismatch> {
        self.catch_up();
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
