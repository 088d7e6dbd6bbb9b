//! Runs a trace on an allocator, with kernels that write every block and check it.

use std::time::{Duration, Instant};

use vmheap_trace::{Op, Row, Trace};

use super::allocator::Allocator;
use crate::bench::Bench;
use crate::cuda::{Owned, Region, Stream, Tally};
use crate::error::{Error, Result};
use crate::report::{Ending, Replay};

struct Live<'a, Block> {
    block: Block,
    region: Region,
    seed: u32,
    stream: usize,
    users: Vec<usize>,
    /// Orders other streams after the fill. Recorded at the first such use.
    filled: Option<Owned<'a>>,
}

struct Player<'a, A: Allocator> {
    bench: &'a Bench<'a>,
    streams: &'a [Stream<'a>],
    tallies: Vec<Tally<'a>>,
    blocks: Vec<Option<Live<'a, A::Block>>>,
    allocator: A,
    live_bytes: u64,
    in_allocator: Duration,
    report: &'a mut Replay,
}

impl<A: Allocator> Player<'_, A> {
    /// Says whether the block fitted.
    fn allocate(&mut self, slot: usize, bytes: u64, stream: usize) -> Result<bool> {
        let start = Instant::now();
        let Some((block, address)) = self.allocator.allocate(bytes, stream)? else { return Ok(false) };
        self.in_allocator += start.elapsed();
        let (region, seed) = (Region { address, bytes }, self.report.rows as u32);
        self.blocks[slot] = Some(Live { block, region, seed, stream, users: Vec::new(), filled: None });
        self.bench.kernels.fill(&self.streams[stream], region, seed)?;
        self.live_bytes += bytes;
        if self.live_bytes > self.report.peak_requested_bytes {
            self.report.peak_requested_bytes = self.live_bytes;
            self.report.peak_reserved_bytes = self.allocator.peak_reserved()?;
        }
        Ok(true)
    }

    fn use_on(&mut self, slot: usize, user: usize) -> Result {
        let Some(live) = self.blocks[slot].as_mut().filter(|live| live.stream != user) else { return Ok(()) };
        let filled = match &live.filled {
            Some(event) => event,
            None => live.filled.insert(self.streams[live.stream].record()?),
        };
        self.streams[user].wait(filled)?;
        if !live.users.contains(&user) {
            live.users.push(user);
        }
        self.bench.kernels.check(&self.streams[user], live.region, live.seed, &self.tallies[user])
    }

    fn free(&mut self, slot: usize) -> Result {
        if let Some(live) = &self.blocks[slot] {
            self.bench.kernels.check(
                &self.streams[live.stream],
                live.region,
                live.seed,
                &self.tallies[live.stream],
            )?;
        }
        let Some(Live { block, region, stream, users, .. }) = self.blocks[slot].take() else { return Ok(()) };
        self.live_bytes -= region.bytes;
        self.report.verified_blocks += 1;
        let start = Instant::now();
        self.allocator.free(block, stream, &users).map(|()| self.in_allocator += start.elapsed())
    }

    /// Pools, graphs, pins and fences have no counterpart in the driver's allocators, so nobody gets them.
    fn play(&mut self, rows: &[Row], limit: Duration) -> Result<Ending> {
        let start = Instant::now();
        for &Row { line, op, .. } in rows {
            if start.elapsed() >= limit {
                return Ok(Ending::OutOfTime);
            }
            match op {
                Op::Alloc { block, bytes: bytes @ 1.., stream, .. } => {
                    let fitted = self.allocate(block.index(), bytes, stream.index())?;
                    if !fitted {
                        return Ok(Ending::OutOfMemory { line });
                    }
                }
                Op::Free { block, .. } => self.free(block.index())?,
                Op::Use { block, stream, .. } | Op::FinishOn { block, stream, .. } => {
                    self.use_on(block.index(), stream.index())?
                }
                Op::Sync { stream: Some(stream), .. } => self.streams[stream.index()].synchronize()?,
                Op::Sync { stream: None, .. } | Op::Step => self.bench.device.synchronize()?,
                Op::EmptyCache => self.allocator.trim()?,
                _ => {}
            }
            self.report.rows += 1;
        }
        Ok(Ending::Completed)
    }

    fn finish(&mut self) -> Result {
        (0..self.blocks.len()).try_for_each(|slot| self.free(slot))?;
        for (tally, stream) in self.tallies.iter().zip(self.streams) {
            self.report.wrong_words += tally.read(stream)?;
        }
        self.report.peak_reserved_bytes = self.allocator.peak_reserved()?;
        Ok(())
    }
}

/// The streams and the time that each allocator gets.
pub struct Course<'a> {
    pub bench: &'a Bench<'a>,
    pub trace: &'a Trace,
    pub streams: &'a [Stream<'a>],
    pub limit: Duration,
}

impl Course<'_> {
    pub fn run<A: Allocator>(&self, name: &str, make: impl FnOnce() -> Result<A>) -> Replay {
        let mut report = Replay { allocator: name.into(), ..Replay::default() };
        report.ending = self.try_run(make, &mut report).unwrap_or_else(|error| match error {
            Error::NotApplicable(reason) => Ending::Skipped { reason },
            error => Ending::Failed { reason: error.to_string() },
        });
        report
    }

    fn try_run<A: Allocator>(&self, make: impl FnOnce() -> Result<A>, report: &mut Replay) -> Result<Ending> {
        let &Self { bench, trace, streams, limit } = self;
        let tallies = streams.iter().map(|_| bench.tally()).collect::<Result<_>>()?;
        let blocks = std::iter::repeat_with(|| None).take(trace.block_slots()).collect();
        let mut player = Player {
            bench,
            streams,
            tallies,
            blocks,
            allocator: make()?,
            live_bytes: 0,
            in_allocator: Duration::ZERO,
            report,
        };
        let start = Instant::now();
        let ending = player.play(trace.rows(), limit).and_then(|ending| player.finish().map(|()| ending));
        // After a failure, blocks are dropped with their uses undeclared.
        let drained = bench.device.synchronize();
        player.report.seconds = start.elapsed().as_secs_f64();
        player.report.seconds_in_allocator = Some(player.in_allocator.as_secs_f64());
        ending.and_then(|ending| drained.map(|()| ending))
    }
}
