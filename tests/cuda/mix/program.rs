//! One thread's random program.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use fastrand::Rng;
use strict_gpu::Gpu;
use vmheap::{Block, Budget, Error, Heap, Movable, On, Pinned, Pool, Sleep, Stream};

use super::CHUNK;
use super::graphs::Replayable;
use crate::rig::{KIB, Kernels, raw};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Owned,
    /// Retired and destroyed with its blocks still live.
    Adopted,
    /// Destroyed as soon as its last block is freed.
    Eager,
    PerThread,
}

/// A stream, and what the program knows of it.
pub(super) struct Lane {
    pub(super) stream: Stream,
    kind: Kind,
    /// It is neither gone nor being captured.
    pub(super) is_open: Cell<bool>,
    /// Streams that used its freed blocks without saying so. As FSDP2 does, it waits for them before it
    /// allocates again.
    witnesses: RefCell<Vec<Stream>>,
}

pub(super) enum Held {
    Fixed(Block),
    Movable(Movable),
}

/// A block, written once.
pub(super) struct Item {
    pub(super) held: Held,
    pub(super) seed: u32,
    pub(super) writer: Rc<Lane>,
    pub(super) in_pool: bool,
    /// The streams that it has been on.
    lanes: Vec<Rc<Lane>>,
}

struct Loan {
    pinned: Pinned,
    lane: Rc<Lane>,
    seed: u32,
}

pub struct Program<'a> {
    pub(super) gpu: &'a Gpu,
    pub(super) heap: &'a Heap,
    pub(super) random: Rng,
    /// No other thread uses the heap.
    pub(super) is_alone: bool,
    /// The first two can be captured.
    pub(super) lanes: Vec<Rc<Lane>>,
    pub(super) items: Vec<Item>,
    loans: Vec<Loan>,
    /// For ordinary blocks.
    pool: Pool,
    pub(super) graph_pools: [Pool; 2],
    pub(super) graphs: Vec<Replayable>,
    /// Where graphs are launched. The heap does not know of it.
    pub(super) launcher: strict_gpu::Stream,
}

/// The result, unless the call failed in a way that a correct program can meet.
#[track_caller]
pub(super) fn attempt<T>(result: vmheap::Result<T>) -> Option<T> {
    match result {
        Ok(value) => Some(value),
        Err(Error::OutOfMemory(_) | Error::PoolAsleep | Error::CaptureOpen(_)) => None,
        Err(Error::Driver(error)) if matches!(error.code(), 2 | 999) => None,
        Err(Error::InvalidArgument(why)) if why.contains("is pinned") => None,
        Err(error) => panic!("{error}"),
    }
}

#[track_caller]
pub(super) fn insist<T>(mut call: impl FnMut() -> vmheap::Result<T>) -> T {
    (0..100).find_map(|_| attempt(call())).expect("a call failed a hundred times")
}

impl Item {
    pub(super) fn pin(&self, stream: &Stream) -> Option<Pinned> {
        attempt(match &self.held {
            Held::Fixed(block) => block.pin(stream),
            Held::Movable(block) => block.pin(stream),
        })
    }

    fn note(&mut self, lane: &Rc<Lane>) {
        if !self.has_been_on(lane) {
            self.lanes.push(lane.clone());
        }
    }

    fn has_been_on(&self, lane: &Rc<Lane>) -> bool {
        self.lanes.iter().any(|it| Rc::ptr_eq(it, lane))
    }
}

impl Lane {
    fn new(gpu: &Gpu, kind: Kind) -> Rc<Self> {
        let handle = matches!(kind, Kind::Adopted | Kind::Eager).then(|| gpu.stream().as_ptr());
        let stream = insist(|| match (kind, handle) {
            // SAFETY: `replace` retires it before destroying it.
            (Kind::Adopted, Some(handle)) => unsafe { Stream::from_raw(0, handle) },
            // SAFETY: `replace` frees its blocks before destroying it.
            (Kind::Eager, Some(handle)) => unsafe { Stream::from_raw_eager(0, handle) },
            (Kind::PerThread, _) => Stream::cuda_per_thread(0),
            _ => Stream::cuda(0),
        });
        Self::of(stream, kind)
    }

    fn of(stream: Stream, kind: Kind) -> Rc<Self> {
        Rc::new(Self { stream, kind, is_open: true.into(), witnesses: RefCell::default() })
    }

    fn await_witnesses(&self, gpu: &Gpu) {
        self.witnesses.take().iter().for_each(|witness| gpu.order(raw(witness), raw(&self.stream)));
    }
}

impl<'a> Program<'a> {
    pub fn alone(gpu: &'a Gpu, heap: &'a Heap, seed: u64) -> Self {
        let mut program = Self { is_alone: true, ..Self::among_others(gpu, heap, seed) };
        program.lanes[0] = Lane::of(heap.default_stream().clone(), Kind::Owned);
        program
    }

    pub fn among_others(gpu: &'a Gpu, heap: &'a Heap, seed: u64) -> Self {
        let kinds = [Kind::Owned, Kind::Owned, Kind::Adopted, Kind::Eager, Kind::PerThread];
        let new_pool = || insist(|| heap.new_pool());
        Self {
            gpu,
            heap,
            random: Rng::with_seed(seed),
            is_alone: false,
            lanes: kinds.map(|kind| Lane::new(gpu, kind)).into(),
            items: Vec::new(),
            loans: Vec::new(),
            pool: new_pool(),
            graph_pools: [new_pool(), new_pool()],
            graphs: Vec::new(),
            launcher: gpu.stream(),
        }
    }

    pub fn step(&mut self) {
        match self.random.u32(..100) {
            0..2 => self.capture(),
            2..6 => self.replay(),
            6 => self.drop_graph(),
            7 => self.doze_graph_pool(),
            8..10 => self.replace_lane(),
            10 => self.doze(),
            11 if self.random.bool() => self.renew_pool(),
            _ => self.ordinary_step(),
        }
    }

    /// Something that may also be done beside an open capture.
    pub(super) fn ordinary_step(&mut self) {
        let lane = self.open_lane();
        match self.random.u32(..100) {
            0..36 => self.allocate(&lane),
            36..60 => self.free(),
            60..65 => self.free_undeclared(&lane),
            65..75 => self.read_declared(&lane),
            75..83 => self.borrow(&lane),
            83..90 if !self.loans.is_empty() => {
                let at = self.random.usize(..self.loans.len());
                self.repay(at);
            }
            90..94 => self.compact(&lane),
            94 => drop(attempt(self.heap.trim())),
            95 => self.gpu.finish_all(),
            96 => drop(self.gpu.set_taken_by_others(self.random.u64(..3) * 2 * CHUNK)),
            _ => self.gpu.finish(raw(&lane.stream)),
        }
    }

    /// Allocates and frees small blocks that no kernel touches. Returns how many calls that was.
    pub fn churn(&mut self, calls: u64) -> u64 {
        let (lane, mut blocks, mut made) = (self.lanes[0].clone(), [const { None }; 8], 0);
        lane.await_witnesses(self.gpu);
        while made < calls {
            let Some(block) = attempt(self.heap.on(&lane.stream).alloc(self.random.u64(1..16 * KIB))) else {
                break;
            };
            blocks[self.random.usize(..8)] = Some(block);
            made += 2;
        }
        made
    }

    /// Checks and frees everything.
    pub fn finish(mut self) {
        self.repay_where(|_| true);
        while !self.items.is_empty() {
            self.free();
        }
        while !self.graphs.is_empty() {
            self.drop_graph();
        }
        self.gpu.destroy_stream(self.launcher);
    }

    fn open_lane(&mut self) -> Rc<Lane> {
        let open: Vec<_> = self.lanes.iter().filter(|lane| lane.is_open.get()).collect();
        open[self.random.usize(..open.len())].clone()
    }

    pub(super) fn size(&mut self) -> u64 {
        let most = [4 * KIB, 100 * KIB, CHUNK, 2 * CHUNK, 2 * CHUNK, 8 * CHUNK][self.random.usize(..6)];
        self.random.u64(1..=most).next_multiple_of(4)
    }

    /// The place of a block that can be read now.
    pub(super) fn pick(&mut self) -> Option<usize> {
        let at = self.random.choice(0..self.items.len())?;
        Some(at).filter(|&at| !(self.items[at].in_pool && self.pool.is_asleep()))
    }

    fn on<'s>(&'s self, lane: &'s Lane, in_pool: bool) -> On<'s> {
        lane.await_witnesses(self.gpu);
        if in_pool { self.pool.on(&lane.stream) } else { self.heap.on(&lane.stream) }
    }

    pub(super) fn await_all_witnesses(&self) {
        self.lanes.iter().for_each(|lane| lane.await_witnesses(self.gpu));
    }

    fn allocate(&mut self, lane: &Rc<Lane>) {
        let count = if self.random.u8(..5) == 0 { self.random.usize(2..5) } else { 1 };
        let sizes: Vec<u64> = (0..count).map(|_| self.size()).collect();
        let (in_pool, is_movable) = (self.random.u8(..6) == 0, self.random.u8(..3) > 0);
        let on = self.on(lane, in_pool);
        let allocate = || match (is_movable, &sizes[..]) {
            (false, &[size]) => on.alloc(size).map(|block| vec![Held::Fixed(block)]),
            (false, sizes) => on.alloc_batch(sizes).map(|it| it.into_iter().map(Held::Fixed).collect()),
            (true, sizes) => {
                on.alloc_movable_batch(sizes).map(|it| it.into_iter().map(Held::Movable).collect())
            }
        };
        let Some(blocks) = attempt(allocate().or_else(|_| allocate())) else {
            return (0..3).for_each(|_| self.free());
        };
        for held in blocks {
            let seed = self.random.u32(..);
            let item = Item { held, seed, writer: lane.clone(), in_pool, lanes: vec![lane.clone()] };
            match &item.held {
                Held::Fixed(block) => self.gpu.stamp(&lane.stream, block, seed),
                Held::Movable(_) => match item.pin(&lane.stream) {
                    Some(pinned) => self.gpu.stamp(&lane.stream, &pinned, seed),
                    None => continue,
                },
            }
            self.items.push(item);
        }
    }

    fn free(&mut self) {
        let Some(at) = self.random.choice(0..self.items.len()) else { return };
        let item = self.items.swap_remove(at);
        let stream = &item.writer.stream;
        if item.writer.is_open.get() && !(item.in_pool && self.pool.is_asleep()) {
            match &item.held {
                Held::Fixed(block) => self.gpu.verify(stream, block, item.seed),
                Held::Movable(_) => drop(item.pin(stream).map(|it| self.gpu.verify(stream, &it, item.seed))),
            }
        }
        match item.held {
            // There the per-thread stream's handle means another stream.
            held if self.is_alone && self.random.u8(..32) == 0 => {
                std::thread::spawn(|| drop(held)).join().unwrap()
            }
            held => drop(held),
        }
    }

    /// Orders `lane` after the block's write, if the writer is still there to ask.
    fn follow_writer(&self, at: usize, lane: &Lane) -> Option<()> {
        let writer = &self.items[at].writer;
        writer.is_open.get().then(|| self.gpu.order(raw(&writer.stream), raw(&lane.stream)))
    }

    fn read_declared(&mut self, lane: &Rc<Lane>) {
        let Some(at) = self.pick().filter(|&at| self.follow_writer(at, lane).is_some()) else { return };
        let item = &mut self.items[at];
        let Held::Fixed(block) = &item.held else { return };
        if self.random.bool() {
            block.record_stream(&lane.stream).unwrap();
            self.gpu.verify(&lane.stream, block, item.seed);
        } else {
            self.gpu.verify(&lane.stream, block, item.seed);
            block.finish_on(&lane.stream).unwrap();
        }
        item.note(lane);
    }

    fn free_undeclared(&mut self, lane: &Rc<Lane>) {
        let is_capturing = !self.lanes.iter().all(|lane| lane.is_open.get());
        let Some(at) = self.pick().filter(|&at| !is_capturing && self.follow_writer(at, lane).is_some())
        else {
            return;
        };
        let Item { held: Held::Fixed(block), seed, writer, .. } = self.items.swap_remove(at) else { return };
        self.gpu.verify(&lane.stream, &block, seed);
        writer.witnesses.borrow_mut().push(lane.stream.clone());
        if self.heap.config().undeclared_uses && lane.stream == *self.heap.default_stream() {
            drop(block);
        } else {
            block.free_from(&lane.stream);
        }
    }

    fn borrow(&mut self, lane: &Rc<Lane>) {
        // Another thread may have moved the block before it was written, and a pin follows only the mover.
        let Some(at) = self.pick().filter(|&at| self.is_alone || self.follow_writer(at, lane).is_some())
        else {
            return;
        };
        let item = &mut self.items[at];
        let Some(pinned) = item.pin(&lane.stream) else { return };
        item.note(lane);
        self.gpu.verify(&lane.stream, &pinned, item.seed);
        if self.random.u8(..3) == 0 {
            self.loans.push(Loan { pinned, lane: lane.clone(), seed: item.seed });
        }
    }

    fn repay(&mut self, at: usize) {
        let Loan { pinned, lane, seed } = self.loans.swap_remove(at);
        self.gpu.verify(&lane.stream, &pinned, seed);
    }

    pub(super) fn repay_where(&mut self, is_due: impl Fn(&Rc<Lane>) -> bool) {
        while let Some(at) = self.loans.iter().position(|loan| is_due(&loan.lane)) {
            self.repay(at);
        }
    }

    fn compact(&mut self, lane: &Lane) {
        let (sizes, choice) = ([self.size(), self.size(), self.size()], self.random.u8(..8));
        let on = self.on(lane, choice == 0);
        match choice {
            0..3 => drop(attempt(on.compact())),
            3 => drop(attempt(on.compact_within(Budget::default().copied_bytes(sizes[0])))),
            4 => drop(attempt(on.plan(&sizes))),
            5 => drop(attempt(on.available().and_then(|most| on.compact_for(&[most])))),
            _ => drop(attempt(on.compact_for(&sizes))),
        }
    }

    /// Ends a stream's life as early as its kind allows, and makes another of that kind.
    fn replace_lane(&mut self) {
        let at = self.random.usize(1..4);
        let old = self.lanes[at].clone();
        self.await_all_witnesses();
        self.repay_where(|lane| Rc::ptr_eq(lane, &old));
        old.is_open.set(false);
        match old.kind {
            Kind::Adopted => insist(|| old.stream.retire()),
            Kind::Eager => self.items.retain(|item| !item.has_been_on(&old)),
            Kind::Owned | Kind::PerThread => {}
        }
        // The successor comes first, so that the old handle is dead rather than recycled.
        self.lanes[at] = Lane::new(self.gpu, old.kind);
        if old.kind != Kind::Owned {
            self.gpu.destroy_stream(raw(&old.stream));
        }
    }

    fn doze(&mut self) {
        if self.pool.is_asleep() {
            attempt(self.pool.wake());
        } else if self.random.bool() {
            attempt(self.pool.sleep(Sleep::SaveContents));
        } else {
            attempt(self.pool.sleep(Sleep::DiscardContents));
            self.items.retain(|item| !item.in_pool);
        }
        if self.random.bool() {
            attempt(self.pool.wake());
        }
    }

    /// Drops the pool. Its blocks live on, unless they are asleep.
    fn renew_pool(&mut self) {
        let is_asleep = self.pool.is_asleep();
        self.pool = insist(|| self.heap.new_pool());
        self.items.retain(|item| !(item.in_pool && is_asleep));
        self.items.iter_mut().for_each(|item| item.in_pool = false);
    }
}
