//! Turns rows into calls on a heap.

use vmheap::{Block, Capture, Fence, Graph, Heap, Movable, On, Pinned, Pool, Sleep, Stream};

use super::outcome::{BatchOutcome, ReplayError};
use super::stamps::Stamps;
use crate::{Batch, BlockSlot, Op, PoolSlot, Row, StreamSlot, Trace};

/// What a replay does besides allocating and freeing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Care {
    None,
    Predict,
    PredictAndStamp,
}

pub(super) enum Stop {
    Heap(vmheap::Error),
    Corrupted { allocated_at: u32, offset: u64 },
}

impl From<vmheap::Error> for Stop {
    fn from(error: vmheap::Error) -> Self {
        Self::Heap(error)
    }
}

impl Stop {
    pub(super) fn at(self, line: u32) -> ReplayError {
        match self {
            Self::Heap(error) => ReplayError::Row { line, error },
            Self::Corrupted { allocated_at, offset } => ReplayError::Corrupted { line, allocated_at, offset },
        }
    }
}

enum Memory {
    Fixed(Block),
    Movable(Movable),
}

impl Memory {
    fn pin(&self, stream: &Stream) -> vmheap::Result<Pinned> {
        match self {
            Self::Fixed(block) => block.pin(stream),
            Self::Movable(movable) => movable.pin(stream),
        }
    }

    fn read(&self, offset: u64, into: &mut [u8]) -> vmheap::Result<()> {
        match self {
            Self::Fixed(block) => block.read(offset, into),
            Self::Movable(movable) => movable.read(offset, into),
        }
    }

    fn write(&mut self, offset: u64, bytes: &[u8]) -> vmheap::Result<()> {
        match self {
            Self::Fixed(block) => block.write(offset, bytes),
            Self::Movable(movable) => movable.write(offset, bytes),
        }
    }
}

/// A stamped block.
#[derive(Clone, Copy)]
struct Watch {
    stamps: Stamps,
    line: u32,
    pool: PoolSlot,
    /// Its stamps were checked before its pool slept, and are not there now.
    asleep: bool,
}

enum Recorded {
    Open(Capture),
    Ended(Graph),
}

/// The fields are in the order that they must be dropped.
pub(super) struct Player<'a> {
    heap: &'a Heap,
    all_movable: bool,
    /// Nothing is made movable, and the trace has no capture.
    is_plain: bool,
    pins: Vec<(BlockSlot, StreamSlot, Pinned)>,
    graphs: Vec<Option<Recorded>>,
    blocks: Vec<Option<(Memory, StreamSlot)>>,
    pools: Vec<Option<Pool>>,
    watches: Vec<Option<Watch>>,
    streams: Vec<Stream>,
    /// By block: the streams of its `use` rows.
    users: Vec<Vec<StreamSlot>>,
    fences: Vec<Option<Fence>>,
    sizes: Vec<u64>,
    stamped: u64,
    small_threshold: u64,
    small_chunk: u64,
    large_chunk: u64,
    pub(super) verified_blocks: u64,
    pub(super) batches: Vec<BatchOutcome>,
}

fn is_continued(row: &Row) -> bool {
    matches!(row.op, Op::Alloc { batch: Batch::Continued, .. })
}

fn vacant<T>(count: usize) -> Vec<Option<T>> {
    (0..count).map(|_| None).collect()
}

impl<'a> Player<'a> {
    pub(super) fn new(heap: &'a Heap, trace: &Trace, all_movable: bool) -> vmheap::Result<Self> {
        let others = (1..trace.stream_slots()).map(|_| heap.new_stream());
        let (config, small_chunk) = (heap.config(), heap.device().granularity);
        Ok(Self {
            heap,
            all_movable,
            is_plain: !all_movable && trace.graph_slots() == 0,
            pins: Vec::new(),
            graphs: vacant(trace.graph_slots()),
            blocks: vacant(trace.block_slots()),
            pools: vacant(trace.pool_slots()),
            watches: vacant(trace.block_slots()),
            streams: [Ok(heap.default_stream().clone())]
                .into_iter()
                .chain(others)
                .collect::<Result<_, _>>()?,
            users: vec![Vec::new(); trace.block_slots()],
            fences: vacant(trace.fence_slots()),
            sizes: Vec::new(),
            stamped: 0,
            small_threshold: config.small_threshold,
            small_chunk,
            large_chunk: config.chunk_size.unwrap_or(small_chunk),
            verified_blocks: 0,
            batches: Vec::new(),
        })
    }

    /// Lets go of all that the trace left, so that it can run again.
    pub(super) fn rewind(&mut self) -> vmheap::Result<()> {
        self.pins.clear();
        self.graphs.fill_with(|| None);
        self.blocks.fill_with(|| None);
        self.pools.fill(None);
        self.users.iter_mut().for_each(Vec::clear);
        self.streams.iter().try_for_each(Stream::synchronize)
    }

    /// Runs the first row, or the batch that it begins. Returns how many rows that was.
    #[inline(always)]
    pub(super) fn play(&mut self, rows: &[Row], care: Care) -> Result<usize, Stop> {
        match rows[0].op {
            // The commonest row takes the shortest way, so that timing it times the heap.
            Op::Alloc { block, bytes, stream, pool: PoolSlot::DEFAULT, movable: false, .. }
                if care == Care::None && self.is_plain && !rows.get(1).is_some_and(is_continued) =>
            {
                let queue = &self.streams[stream.index()];
                self.blocks[block.index()] = Some((Memory::Fixed(self.heap.on(queue).alloc(bytes)?), stream));
                queue.model_work();
            }
            Op::Alloc { .. } => return self.allocate(rows, care),
            Op::Free { block } => self.free(block, care)?,
            op => self.play_rare(op)?,
        }
        Ok(1)
    }

    #[inline(never)]
    fn allocate(&mut self, rows: &[Row], care: Care) -> Result<usize, Stop> {
        let Op::Alloc { stream, pool, batch, movable, .. } = rows[0].op else { return Ok(1) };

        let rows = &rows[..1 + rows[1..].iter().take_while(|row| is_continued(row)).count()];
        let is_movable = movable || self.all_movable;
        if pool != PoolSlot::DEFAULT {
            self.pool(pool)?;
        }
        let queue = &self.streams[stream.index()];
        let on: On =
            self.pools[pool.index()].as_ref().map_or_else(|| self.heap.on(queue), |pool| pool.on(queue));

        let allocs = || {
            rows.iter().filter_map(|row| match row.op {
                Op::Alloc { block, bytes, .. } => Some((block, bytes, row.line)),
                _ => None,
            })
        };
        self.sizes.clear();
        self.sizes.extend(allocs().map(|(_, bytes, _)| bytes));
        if care >= Care::Predict && batch != Batch::None {
            let prediction = on.predict(&self.sizes);
            let compaction =
                prediction.needs_compact.then(|| on.compact_for(&self.sizes).map(Box::new)).transpose()?;
            self.batches.push(BatchOutcome { line: rows[0].line, rule: prediction.rule, compaction });
        }
        let mut keep = |memories: &mut dyn Iterator<Item = Memory>| {
            allocs()
                .zip(memories)
                .for_each(|((block, ..), memory)| self.blocks[block.index()] = Some((memory, stream)));
        };
        if is_movable {
            let blocks = on.alloc_movable_batch(&self.sizes)?;
            keep(&mut blocks.into_iter().map(Memory::Movable));
        } else {
            keep(&mut on.alloc_batch(&self.sizes)?.into_iter().map(Memory::Fixed));
        }
        queue.model_work();
        for (block, size, line) in allocs().filter(|&(_, size, _)| size > 0 && care == Care::PredictAndStamp)
        {
            self.stamped += 1;
            let stamps = Stamps { serial: self.stamped, size, ..Stamps::default() };
            self.stamp(block.index(), Watch { stamps, line, pool, asleep: false })?;
        }
        Ok(rows.len())
    }

    #[inline(always)]
    fn free(&mut self, block: BlockSlot, care: Care) -> Result<(), Stop> {
        if care == Care::PredictAndStamp {
            self.retire_watch(block.index())?;
        }
        let Some((memory, stream)) = self.blocks[block.index()].take() else { return Ok(()) };
        self.streams[stream.index()].model_work();
        if !self.users[block.index()].is_empty() {
            self.end_uses(block, &memory)?;
        }
        Ok(())
    }

    fn end_uses(&mut self, block: BlockSlot, memory: &Memory) -> vmheap::Result<()> {
        for user in self.users[block.index()].drain(..) {
            let user = &self.streams[user.index()];
            user.model_work();
            // A movable block has no `record_stream`. A last pin says the same.
            if let Memory::Movable(movable) = memory {
                drop(movable.pin(user)?);
            }
        }
        Ok(())
    }

    fn play_rare(&mut self, op: Op) -> Result<(), Stop> {
        match op {
            Op::Use { block, stream } | Op::FinishOn { block, stream } => {
                let (queue, lasts) = (&self.streams[stream.index()], matches!(op, Op::Use { .. }));
                queue.model_work();
                match &self.blocks[block.index()] {
                    Some((Memory::Fixed(block), _)) if lasts => block.record_stream(queue)?,
                    Some((Memory::Fixed(block), _)) => block.finish_on(queue)?,
                    Some((movable, _)) => drop(movable.pin(queue)?),
                    None => {}
                }
                if lasts && !self.users[block.index()].contains(&stream) {
                    self.users[block.index()].push(stream);
                }
            }
            Op::Pin { block, stream } => {
                if let Some((memory, _)) = &self.blocks[block.index()] {
                    self.pins.push((block, stream, memory.pin(&self.streams[stream.index()])?));
                }
            }
            Op::Unpin { block, stream } => {
                self.streams[stream.index()].model_work();
                self.pins
                    .iter()
                    .rposition(|pin| (pin.0, pin.1) == (block, stream))
                    .map(|at| self.pins.swap_remove(at));
            }
            Op::Sync { stream: Some(stream) } => self.streams[stream.index()].synchronize()?,
            Op::Sync { stream: None } | Op::Step => {
                self.streams.iter().try_for_each(Stream::synchronize)?;
                if op == Op::Step {
                    self.heap.mark_step();
                }
            }
            Op::Fence { fence, stream } => {
                self.fences[fence.index()] = Some(self.streams[stream.index()].fence()?)
            }
            Op::Done { fence, .. } => {
                self.fences[fence.index()].take().map_or(Ok(()), |fence| fence.synchronize())?
            }
            Op::MarkStep => self.heap.mark_step(),
            Op::EmptyCache => drop(self.heap.trim()?),
            _ => self.play_pool_row(op)?,
        }
        Ok(())
    }

    fn play_pool_row(&mut self, op: Op) -> Result<(), Stop> {
        match op {
            Op::BeginCapture { graph, stream, pool } => {
                let capture = self.pool(pool)?.begin_capture(&self.streams[stream.index()])?;
                self.graphs[graph.index()] = Some(Recorded::Open(capture));
            }
            Op::JoinCapture { graph, stream } => {
                if let Some(Recorded::Open(capture)) = &self.graphs[graph.index()] {
                    capture.join(&self.streams[stream.index()])?;
                }
            }
            Op::EndCapture { graph } => {
                self.graphs[graph.index()] =
                    self.graphs[graph.index()].take().map(|recorded| match recorded {
                        Recorded::Open(capture) => Recorded::Ended(capture.end()),
                        ended => ended,
                    });
            }
            Op::Keep { block, graph } => match (&self.graphs[graph.index()], &self.blocks[block.index()]) {
                (Some(Recorded::Open(capture)), Some((Memory::Fixed(block), _))) => capture.keep(block)?,
                (Some(Recorded::Ended(graph)), Some((Memory::Fixed(block), _))) => graph.keep(block)?,
                // A movable block is kept by its pin in the capture.
                _ => {}
            },
            Op::DropGraph { graph } => self.graphs[graph.index()] = None,
            Op::Sleep { pool } => {
                for slot in self.watched_in(pool) {
                    self.verify(slot)?;
                    self.watches[slot].iter_mut().for_each(|watch| watch.asleep = true);
                }
                self.pool(pool)?.sleep(Sleep::DiscardContents)?;
            }
            Op::Wake { pool } => {
                self.pool(pool)?.wake()?;
                for slot in self.watched_in(pool) {
                    self.watches[slot]
                        .filter(|watch| watch.asleep)
                        .map_or(Ok(()), |watch| self.stamp(slot, watch))?;
                }
            }
            Op::DropPool { pool } => self.pools[pool.index()] = None,
            _ => {}
        }
        // A row names its pool, but a call that names none would go to that of its stream's capture.
        let is_capturing = self.graphs.iter().any(|graph| matches!(graph, Some(Recorded::Open(_))));
        self.pools[PoolSlot::DEFAULT.index()] = is_capturing.then(|| self.heap.default_pool());
        Ok(())
    }

    /// A pool comes into being when it is first named.
    fn pool(&mut self, slot: PoolSlot) -> vmheap::Result<Pool> {
        match &mut self.pools[slot.index()] {
            _ if slot == PoolSlot::DEFAULT => Ok(self.heap.default_pool()),
            Some(pool) => Ok(pool.clone()),
            absent => Ok(absent.insert(self.heap.new_pool()?).clone()),
        }
    }

    fn watched_in(&self, pool: PoolSlot) -> Vec<usize> {
        (0..self.watches.len())
            .filter(|&slot| self.watches[slot].is_some_and(|watch| watch.pool == pool))
            .collect()
    }

    fn stamp(&mut self, slot: usize, mut watch: Watch) -> vmheap::Result<()> {
        let Some((memory, stream)) = &mut self.blocks[slot] else { return Ok(()) };
        if watch.stamps.stride == 0 {
            watch.stamps.address = match memory {
                Memory::Fixed(block) => block.address(),
                Memory::Movable(movable) => movable.pin(&self.streams[stream.index()])?.address(),
            };
            watch.stamps.stride =
                if watch.stamps.size < self.small_threshold { self.small_chunk } else { self.large_chunk };
        }
        watch.stamps.each().try_for_each(|(offset, bytes, length)| memory.write(offset, &bytes[..length]))?;
        self.watches[slot] = Some(Watch { asleep: false, ..watch });
        Ok(())
    }

    fn verify(&self, slot: usize) -> Result<(), Stop> {
        let (Some((memory, _)), Some(watch)) = (&self.blocks[slot], self.watches[slot]) else {
            return Ok(());
        };
        for (offset, wanted, length) in watch.stamps.each().filter(|_| !watch.asleep) {
            let mut found = [0; 8];
            memory.read(offset, &mut found[..length])?;
            if found[..length] != wanted[..length] {
                return Err(Stop::Corrupted { allocated_at: watch.line, offset });
            }
        }
        Ok(())
    }

    fn retire_watch(&mut self, slot: usize) -> Result<(), Stop> {
        self.verify(slot)?;
        self.verified_blocks += u64::from(self.watches[slot].take().is_some());
        Ok(())
    }

    /// Checks the blocks that are still live.
    pub(super) fn verify_all(&mut self) -> Result<(), Stop> {
        (0..self.watches.len()).try_for_each(|slot| self.retire_watch(slot))
    }
}
