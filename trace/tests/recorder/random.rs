//! Whatever a program does, and whenever the recording starts, the file reads back and replays.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use vmheap::{Block, Capture, Checkpoint, Config, Graph, Heap, Movable, Pinned, Pool, Sleep, Stream};
use vmheap_trace::{Replay, Trace};

use crate::{MIB, Tape};

/// A call, chosen by its first number. The others choose its arguments.
type Call = (u8, usize, usize, u64);

struct Program {
    heap: Heap,
    streams: [Stream; 3],
    pins: Vec<Pinned>,
    captures: Vec<Capture>,
    graphs: Vec<Graph>,
    checkpoints: Vec<(Pool, Checkpoint)>,
    blocks: Vec<Block>,
    movables: Vec<Movable>,
    pools: Vec<Pool>,
}

fn pick<T>(all: &[T], nth: usize) -> Option<&T> {
    all.get(nth.checked_rem(all.len())?)
}

fn take<T>(all: &mut Vec<T>, nth: usize) -> Option<T> {
    nth.checked_rem(all.len()).map(|at| all.swap_remove(at))
}

impl Program {
    fn new() -> Self {
        let heap = Heap::sim(Config::default().with_capacity(96 * MIB)).unwrap();
        Self {
            streams: [heap.default_stream().clone(), heap.new_stream().unwrap(), heap.new_stream().unwrap()],
            pins: Vec::new(),
            captures: Vec::new(),
            graphs: Vec::new(),
            checkpoints: Vec::new(),
            blocks: Vec::new(),
            movables: Vec::new(),
            pools: vec![heap.new_pool().unwrap()],
            heap,
        }
    }

    /// `None` if the call had nothing to act on or the heap refused it. Those are part of a run too.
    fn call(&mut self, (call, nth, other, size): Call) -> Option<()> {
        let stream = &self.streams[other % 3];
        let pool = pick(&self.pools, nth).filter(|_| other % 4 > 0).cloned();
        let pool = pool.unwrap_or_else(|| self.heap.default_pool());
        stream.model_work();
        match call {
            0..=2 => self.blocks.push(self.heap.on(stream).alloc(size).ok()?),
            3..=4 => self.blocks.extend(pool.on(stream).alloc_batch([size, 0, size / 40]).ok()?),
            5..=6 => self.movables.push(pool.on(stream).alloc_movable(size).ok()?),
            7..=10 => drop(take(&mut self.blocks, nth)),
            11 => take(&mut self.blocks, nth)?.free_from(stream),
            12 => drop(take(&mut self.movables, nth)),
            13 => pick(&self.blocks, nth)?.record_stream(stream).ok()?,
            14 => pick(&self.blocks, nth)?.finish_on(stream).ok()?,
            15 => self.pins.push(pick(&self.blocks, nth)?.pin(stream).ok()?),
            16 => self.pins.push(pick(&self.movables, nth)?.pin(stream).ok()?),
            17..=18 => drop(take(&mut self.pins, nth)),
            19 => stream.synchronize().ok()?,
            20 => self.heap.mark_step(),
            21 => drop(pool.trim()),
            22 => drop(self.heap.on(stream).compact()),
            23 => self.captures.push(pool.begin_capture(stream).ok()?),
            24 => pick(&self.captures, nth)?.join(stream).ok()?,
            25..=26 => self.graphs.push(take(&mut self.captures, nth)?.end()),
            27 => drop(take(&mut self.captures, nth)),
            28 => pick(&self.graphs, other)?.keep(pick(&self.blocks, nth)?).ok()?,
            29 => drop(take(&mut self.graphs, nth)),
            30 => pool.sleep(Sleep::DiscardContents).ok()?,
            31 => pool.wake().ok()?,
            32 => self.pools.push(self.heap.new_pool().ok()?),
            33 => drop(take(&mut self.pools, nth)),
            34 => self.checkpoints.push((pool.clone(), pool.checkpoint().ok()?)),
            _ => {
                let (pool, checkpoint) = take(&mut self.checkpoints, nth)?;
                self.blocks.extend(pool.restore(&checkpoint).ok()?);
            }
        }
        Some(())
    }
}

fn live_at_end(trace: &Trace) -> u64 {
    let mut live = 0;
    let outcome =
        Replay::sim(Config::default()).run_observed(trace, |at| live = at.heap.stats().requested.current);
    assert!(outcome.unwrap().oom.is_none());
    live
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 128,
        rng_seed: RngSeed::Fixed(77),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_run_reads_back_and_replays(
        calls in prop::collection::vec((0..36_u8, 0..60_usize, 0..12_usize, 1..20 * MIB), 0..200),
        start in 0..100_usize,
    ) {
        let mut program = Program::new();
        let (before, after) = calls.split_at(start.min(calls.len()));
        let whole = Tape::start(&program.heap);
        before.iter().for_each(|&call| _ = program.call(call));
        let late = Tape::start(&program.heap);
        after.iter().for_each(|&call| _ = program.call(call));
        drop(program);

        for trace in [whole.trace(), late.trace()] {
            let mut left = u64::MAX;
            let outcome = Replay::sim(Config::default()).run_observed(&trace, |at| left = at.heap.memory_allocated());
            prop_assert!(outcome?.oom.is_none());
            prop_assert_eq!(left, 0);
        }
    }

    #[test]
    fn the_newest_events_replay_to_the_same_end_as_all_of_them(
        calls in prop::collection::vec((0..36_u8, 0..60_usize, 0..12_usize, 1..20 * MIB), 0..200),
        kept in 1..80_usize,
    ) {
        let mut program = Program::new();
        let (whole, ring) = (Tape::start(&program.heap), Tape::keep_last(&program.heap, kept));
        calls.iter().for_each(|&call| _ = program.call(call));
        prop_assert_eq!(live_at_end(&ring.trace()), live_at_end(&whole.trace()));
    }
}
