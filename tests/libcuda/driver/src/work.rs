//! What streams do to memory, and the checks on it.

use std::ops::Range;
use std::sync::Arc;

use rangemap::RangeMap;

use crate::abi::{Handle, Ptr};
use crate::callbacks::Callback;
use crate::clock::Clock;
use crate::context::Device;
use crate::driver::Driver;
use crate::memory::{Accessor, Extents, Words};
use crate::races::Access;
use crate::status::{Error, Result, require, violation};

/// A range of device addresses.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Span {
    pub address: u64,
    pub len: u64,
}

impl Span {
    pub fn range(self) -> Range<u64> {
        self.address..self.address.saturating_add(self.len)
    }
}

#[derive(Clone)]
pub enum Work {
    Nothing,
    /// An access that leaves the contents alone.
    Declared {
        span: Span,
        writes: bool,
    },
    Fill {
        to: Span,
        words: Words,
        by_kernel: bool,
    },
    /// Adds the number of wrong words to `tally`. With no tally, a wrong word is a violation.
    Check {
        from: Span,
        words: Words,
        tally: Option<Span>,
    },
    Add {
        to: Span,
        left: Span,
        right: Span,
    },
    Axpy {
        factor: f32,
        x: Span,
        y: Span,
    },
    Copy {
        to: Span,
        from: Span,
        between_contexts: bool,
    },
    Upload {
        to: Span,
        bytes: Arc<[u8]>,
    },
    /// A graph's wait for an event outside it.
    Wait(Handle),
    Host(Callback),
}

const READ: bool = false;
const WRITE: bool = true;

impl Work {
    /// Its name in messages, and the ranges that it touches.
    fn operands(&self) -> (&'static str, Vec<(Span, bool)>) {
        match *self {
            Self::Nothing | Self::Wait(_) | Self::Host(_) => ("", vec![]),
            Self::Declared { span, writes } => ("declared work", vec![(span, writes)]),
            Self::Fill { to, by_kernel, .. } => {
                (if by_kernel { "a fill" } else { "a memset" }, vec![(to, WRITE)])
            }
            Self::Check { from, tally, .. } => {
                ("a check", [(from, READ)].into_iter().chain(tally.map(|tally| (tally, WRITE))).collect())
            }
            Self::Add { to, left, right } => ("an add", vec![(left, READ), (right, READ), (to, WRITE)]),
            Self::Axpy { x, y, .. } => ("an axpy", vec![(x, READ), (y, WRITE)]),
            Self::Copy { to, from, .. } => ("a copy", vec![(from, READ), (to, WRITE)]),
            Self::Upload { to, .. } => ("a copy from the host", vec![(to, WRITE)]),
        }
    }

    /// The driver checks the addresses of a copy or memset, whereas a kernel faults.
    fn is_kernel(&self) -> bool {
        !matches!(self, Self::Copy { .. } | Self::Upload { .. } | Self::Fill { by_kernel: false, .. })
    }
}

/// A range of addresses with the physical bytes behind it.
struct Operand {
    span: Span,
    writes: bool,
    bytes: Extents,
}

/// No byte that is written may be reached twice, through aliases or overlap. A kernel may work in place.
fn check_overlap(operands: &[Operand], in_place: bool) -> Result {
    let mut reached: RangeMap<u64, usize> = RangeMap::new();
    for (index, operand) in operands.iter().enumerate() {
        for extent in &operand.bytes {
            for (_, &earlier) in reached.overlapping(extent) {
                let other = &operands[earlier];
                let harmless = !(operand.writes || other.writes)
                    || (in_place && earlier != index && other.span == operand.span);
                let (first, second, len) = (other.span.address, operand.span.address, operand.span.len);
                require!(harmless, "{first:#x} and {second:#x} ({len} bytes) overlap in physical memory");
            }
            reached.insert(extent.clone(), index);
        }
    }
    Ok(())
}

impl Driver {
    /// Queues work, or records it if the stream is capturing.
    pub fn submit(&mut self, stream: Handle, work: Work) -> Result {
        let stream = self.usable(stream)?;
        if self.streams[stream].capture.is_some() {
            self.locate(self.streams[stream].device, &work)?;
        }
        match self.try_capture(stream, work)? {
            Some(work) => self.run(stream, &work).map(drop),
            None => Ok(()),
        }
    }

    fn locate(&self, device: Device, work: &Work) -> Result<Vec<Operand>> {
        let accessor = match work {
            Work::Copy { between_contexts: true, .. } => Accessor::Owner,
            _ if work.is_kernel() => Accessor::Kernel(device, &self.contexts[device].peers),
            _ => Accessor::Copy(device),
        };
        let locate = |(span, writes)| {
            Ok(Operand { span, writes, bytes: self.memory.translate(span, writes, accessor)? })
        };
        let operands = work.operands().1.into_iter().map(locate).collect::<Result<Vec<_>>>()?;
        check_overlap(&operands, work.is_kernel())?;
        Ok(operands)
    }

    /// Does `work` as the next on `stream`, and returns its accesses to physical bytes.
    pub fn run(&mut self, stream: Handle, work: &Work) -> Result<Vec<(Range<u64>, Access)>> {
        let operation = work.operands().0;
        let operands = match self.locate(self.streams[stream].device, work) {
            Err(Error::Violation(_, message)) if work.is_kernel() => {
                self.crash(&format!("{operation} faults: {message}"));
                return Ok(Vec::new());
            }
            located => located?,
        };
        let accesses = self.account(stream, operation, &operands);
        self.apply(stream, work, &operands)?;
        self.progress.poll(&self.streams[stream].work);
        Ok(accesses)
    }

    /// Queues accesses, and reports the first race among them.
    fn account(
        &mut self,
        stream: Handle,
        operation: &'static str,
        operands: &[Operand],
    ) -> Vec<(Range<u64>, Access)> {
        let tick = self.enqueue(stream);
        let (queued, seen) = (&self.streams[stream].work, self.progress.seen());
        let (mut accesses, mut race) = (Vec::new(), None);
        for &Operand { span, writes, ref bytes } in operands {
            let access = Access { tick, writes, addresses: span.range(), operation, stream };
            self.memory.note_use(&access);
            for extent in bytes {
                let follows = |earlier| queued.contains(earlier) || seen.contains(earlier);
                if let Some(rival) = self.memory.history.record(extent.clone(), &access, follows) {
                    race.get_or_insert_with(|| {
                        format!("race: the {access} is not ordered after the {rival}")
                    });
                }
                accesses.push((extent.clone(), access.clone()));
            }
        }
        if let Some(race) = race {
            self.report(&race);
        }
        accesses
    }

    fn apply(&mut self, stream: Handle, work: &Work, operands: &[Operand]) -> Result {
        let contents = &mut self.memory.contents;
        let bytes = |index: usize| &operands[index].bytes[..];
        match *work {
            Work::Nothing | Work::Declared { .. } => {}
            Work::Fill { words, .. } => contents.fill(bytes(0), words),
            Work::Copy { .. } => contents.copy(bytes(0), bytes(1)),
            Work::Upload { bytes: ref data, .. } => contents.write(bytes(0), data),
            Work::Add { .. } => contents.combine(bytes(0), bytes(1), bytes(2), u32::wrapping_add),
            Work::Axpy { factor, .. } => contents.combine(bytes(0), bytes(1), bytes(1), |x, y| {
                factor.mul_add(f32::from_bits(x), f32::from_bits(y)).to_bits()
            }),
            Work::Check { words, tally: Some(_), .. } => {
                let wrong = contents.compare(bytes(0), words).map_or(0, |mismatch| mismatch.words);
                let tally = contents.read(bytes(1)).try_into().map_or(0, u64::from_le_bytes);
                contents.write(bytes(1), &tally.wrapping_add(wrong).to_le_bytes());
            }
            Work::Check { from, words, tally: None } => {
                if let Some(mismatch) = contents.compare(bytes(0), words) {
                    self.report(&format!(
                        "wrong contents in {} bytes at {:#x}: {mismatch}",
                        from.len, from.address
                    ));
                }
            }
            Work::Wait(event) => {
                let work = self.work_before(event)?;
                self.follow(stream, &work);
            }
            Work::Host(ref callback) => {
                let mut callback = callback.clone();
                callback.after = self.streams[stream].work.clone();
                self.callbacks.push(callback);
            }
        }
        Ok(())
    }

    pub fn copy(&mut self, to: u64, from: u64, len: u64, stream: Handle, between_contexts: bool) -> Result {
        let (to, from) = (Span { address: to, len }, Span { address: from, len });
        self.submit(stream, Work::Copy { to, from, between_contexts })
    }

    /// `value` repeats in a word; `width` is the size of what `count` counts.
    pub fn memset(&mut self, address: u64, value: u32, width: u64, count: u64, stream: Handle) -> Result {
        require!(address.is_multiple_of(width), "{address:#x} is not aligned to {width} bytes");
        let to = Span { address, len: count.saturating_mul(width) };
        self.submit(stream, Work::Fill { to, words: Words { first: value, step: 0 }, by_kernel: false })
    }

    pub fn upload(&mut self, address: u64, from: &Ptr<u8>, len: u64, stream: Handle) -> Result {
        self.submit(
            stream,
            Work::Upload { to: Span { address, len }, bytes: from.slice(len as usize)?.into() },
        )
    }

    /// From pageable memory the call waits for the stream's earlier work, but returns once the bytes are
    /// staged: the copy itself may be unfinished.
    pub fn upload_and_wait(&mut self, address: u64, from: &Ptr<u8>, len: u64) -> Result {
        let earlier = self.work_of(0)?;
        self.upload(address, from, len, 0)?;
        self.awaited = Some(if self.memory.is_pinned(from.address()) { self.work_of(0)? } else { earlier });
        Ok(())
    }

    /// Waits for the copy unless it is asynchronous and the destination is pinned.
    pub fn download(
        &mut self,
        to: &Ptr<u8>,
        address: u64,
        len: u64,
        stream: Handle,
        asynchronous: bool,
    ) -> Result {
        let stream = self.usable(stream)?;
        if self.invalidate_capture_on(stream)? {
            violation!(STREAM_CAPTURE_UNSUPPORTED, "this driver cannot capture a copy to the host");
        }
        let span = Span { address, len };
        let bytes = self.memory.translate(span, READ, Accessor::Copy(self.streams[stream].device))?;
        to.copy_from(&self.memory.contents.read(&bytes))?;
        self.account(stream, "a copy to the host", &[Operand { span, writes: READ, bytes }]);
        if !(asynchronous && self.memory.is_pinned(to.address())) {
            self.awaited = Some(self.streams[stream].work.clone());
        }
        Ok(())
    }

    /// A copy whose direction follows from its addresses. With no stream it is the synchronous form.
    pub fn copy_any(&mut self, to: &Ptr<u8>, from: &Ptr<u8>, len: u64, stream: Option<Handle>) -> Result {
        let (target, source) = (to.address(), from.address());
        match (self.memory.is_device(target), self.memory.is_device(source), stream) {
            (true, true, _) => self.copy(target, source, len, stream.unwrap_or(0), true),
            (true, false, Some(stream)) => self.upload(target, from, len, stream),
            (true, false, None) => self.upload_and_wait(target, from, len),
            (false, true, _) => self.download(to, source, len, stream.unwrap_or(0), stream.is_some()),
            (false, false, _) => {
                self.awaited = Some(self.work_of(stream.unwrap_or(0))?);
                to.copy_from(&Vec::from(from.slice(len as usize)?))
            }
        }
    }

    /// A use of these addresses that neither the host has seen finish nor `queued` includes.
    pub fn unfinished_use(&self, addresses: Range<u64>, queued: &Clock) -> Option<Access> {
        let mut uses = self.memory.mappings.range(addresses).flat_map(|(_, mapping)| &mapping.last_uses);
        uses.find(|access| !self.progress.seen().contains(access.tick) && !queued.contains(access.tick))
            .cloned()
    }
}
