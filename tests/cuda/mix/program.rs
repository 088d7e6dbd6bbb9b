//! One thread's random program: its state, and the choice of each step.

mod blocks;
mod graphs;
mod lanes;
mod outsiders;

use std::rc::Rc;

use fastrand::Rng;
use strict_gpu::Gpu;
use vmheap::{Budget, Error, Heap, On, Pool, SharingError, Sleep};

use self::blocks::{Item, Loan};
use self::graphs::Replayable;
use self::lanes::{Kind, Lane};
use self::outsiders::Outsider;
use super::CHUNK;
use crate::rig::{KIB, raw};

pub struct Program<'a> {
    gpu: &'a Gpu,
    heap: &'a Heap,
    random: Rng,
    /// No other thread uses the heap.
    is_alone: bool,
    /// The first two can be captured.
    lanes: Vec<Rc<Lane>>,
    items: Vec<Item>,
    loans: Vec<Loan>,
    /// For ordinary blocks.
    pool: Pool,
    graph_pools: [Pool; 2],
    graphs: Vec<Replayable>,
    /// Where graphs are launched. The heap does not know of it.
    launcher: strict_gpu::Stream,
    outsiders: Vec<Outsider>,
    /// Where they read. The heap does not know of it either.
    outside: strict_gpu::Stream,
}

/// The result, unless the call failed in a way that a correct program can meet.
#[track_caller]
fn attempt<T>(result: vmheap::Result<T>) -> Option<T> {
    match result {
        Ok(value) => Some(value),
        Err(Error::OutOfMemory(_) | Error::PoolAsleep | Error::CaptureOpen(_)) => None,
        Err(Error::Driver(error)) if matches!(error.code(), 2 | 999) => None,
        Err(Error::InvalidArgument(why)) if why.contains("is pinned") || why.contains("is registered") => {
            None
        }
        Err(Error::Sharing(SharingError::ExporterFailed(why))) if why.contains("code 999") => None,
        Err(error) => panic!("{error}"),
    }
}

#[track_caller]
fn insist<T>(mut call: impl FnMut() -> vmheap::Result<T>) -> T {
    (0..100).find_map(|_| attempt(call())).expect("a call failed a hundred times")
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
            outsiders: Vec::new(),
            outside: gpu.stream(),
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
    fn ordinary_step(&mut self) {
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
            97 | 98 if self.random.bool() => self.admit_or_dismiss_outsider(),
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

    /// Checks and lets go of every block, graph and saved copy. The streams stay, and the program can go on.
    pub fn free_all(&mut self) {
        self.repay_where(|_| true);
        while !self.items.is_empty() {
            self.free();
        }
        while !self.graphs.is_empty() {
            self.drop_graph();
        }
        while !self.outsiders.is_empty() {
            self.dismiss_outsider();
        }
        if self.pool.is_asleep() {
            self.renew_pool();
        }
    }

    /// Checks and frees everything.
    pub fn finish(mut self) {
        self.free_all();
        self.gpu.destroy_stream(self.launcher);
        self.gpu.destroy_stream(self.outside);
    }

    fn size(&mut self) -> u64 {
        let most = [4 * KIB, 100 * KIB, CHUNK, 2 * CHUNK, 2 * CHUNK, 8 * CHUNK][self.random.usize(..6)];
        self.random.u64(1..=most).next_multiple_of(4)
    }

    fn on<'s>(&'s self, lane: &'s Lane, in_pool: bool) -> On<'s> {
        lane.await_witnesses(self.gpu);
        if in_pool { self.pool.on(&lane.stream) } else { self.heap.on(&lane.stream) }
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
