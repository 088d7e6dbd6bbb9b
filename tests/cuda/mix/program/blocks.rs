//! The random program's blocks: each is written once, and checked by whoever reads or frees it.

use std::rc::Rc;

use vmheap::{Block, Movable, Pinned, Stream};

use super::lanes::Lane;
use super::{Program, attempt};
use crate::rig::{Kernels, raw};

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

pub(super) struct Loan {
    pinned: Pinned,
    lane: Rc<Lane>,
    seed: u32,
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

    pub(super) fn has_been_on(&self, lane: &Rc<Lane>) -> bool {
        self.lanes.iter().any(|it| Rc::ptr_eq(it, lane))
    }
}

impl Program<'_> {
    /// The place of a block that can be read now.
    pub(super) fn pick(&mut self) -> Option<usize> {
        let at = self.random.choice(0..self.items.len())?;
        Some(at).filter(|&at| !(self.items[at].in_pool && self.pool.is_asleep()))
    }

    pub(super) fn allocate(&mut self, lane: &Rc<Lane>) {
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

    pub(super) fn free(&mut self) {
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

    pub(super) fn read_declared(&mut self, lane: &Rc<Lane>) {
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

    pub(super) fn free_undeclared(&mut self, lane: &Rc<Lane>) {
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

    pub(super) fn borrow(&mut self, lane: &Rc<Lane>) {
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

    pub(super) fn repay(&mut self, at: usize) {
        let Loan { pinned, lane, seed } = self.loans.swap_remove(at);
        self.gpu.verify(&lane.stream, &pinned, seed);
    }

    pub(super) fn repay_where(&mut self, is_due: impl Fn(&Rc<Lane>) -> bool) {
        while let Some(at) = self.loans.iter().position(|loan| is_due(&loan.lane)) {
            self.repay(at);
        }
    }
}
