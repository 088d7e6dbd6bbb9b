//! Turns rows into calls on a heap.

mod pools;

use vmheap::{Fence, Heap, On, Pinned, Pool, Stream};

use self::pools::GraphState;
use super::error::Stop;
use super::memory::{Live, Memory};
use super::outcome::{BatchOutcome, Forecast, Stall};
use super::stalls::Before;
use super::verifier::{Origin, Verifier};
use crate::{Batch, BlockSlot, Op, PoolSlot, Row, StreamSlot, Trace};

/// What a replay does besides allocating and freeing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Care {
    None,
    Predict,
    PredictAndStamp,
}

/// The fields are in the order that they must be dropped.
pub(super) struct Player<'a> {
    heap: &'a Heap,
    all_movable: bool,
    /// Nothing is made movable, and the trace has no capture.
    is_plain: bool,
    pins: Vec<(BlockSlot, StreamSlot, Pinned)>,
    graphs: Vec<Option<GraphState>>,
    blocks: Vec<Live>,
    pools: Vec<Option<Pool>>,
    streams: Vec<Stream>,
    /// By block: the streams of its `use` rows.
    users: Vec<Vec<StreamSlot>>,
    fences: Vec<Option<Fence>>,
    sizes: Vec<u64>,
    verifier: Verifier,
    pub(super) batches: Vec<BatchOutcome>,
    pub(super) stalls: Vec<Stall>,
}

fn is_continued(row: &Row) -> bool {
    matches!(row.op, Op::Alloc { batch: Batch::Continued, .. })
}

/// The block and the size of each row of the batch that `rows` begins with.
#[inline(always)]
fn batch_of(rows: &[Row]) -> impl Iterator<Item = (BlockSlot, u64)> {
    rows.iter().enumerate().map_while(|(nth, row)| match row.op {
        Op::Alloc { block, bytes, .. } if nth == 0 || is_continued(row) => Some((block, bytes)),
        _ => None,
    })
}

/// Puts a block in its slot, which is vacant. A plain assignment is slower: the compiler allows for dropping an old
/// value, so it builds the block on the stack and then copies it.
#[inline(always)]
fn fill(slot: &mut Live, memory: Memory, stream: StreamSlot) {
    debug_assert!(slot.is_none());
    slot.get_or_insert((memory, stream));
}

/// Allocates the batch that `rows` begins with, as fixed blocks. Returns how many rows that was.
#[inline(never)]
fn allocate_batch(
    on: On,
    stream: StreamSlot,
    rows: &[Row],
    sizes: &mut Vec<u64>,
    blocks: &mut [Live],
) -> vmheap::Result<usize> {
    sizes.clear();
    sizes.extend(batch_of(rows).map(|(_, bytes)| bytes));
    for (memory, (block, _)) in on.alloc_batch(&*sizes)?.into_iter().zip(batch_of(rows)) {
        fill(&mut blocks[block.index()], Memory::Fixed(memory), stream);
    }
    Ok(sizes.len())
}

fn vacant<T>(count: usize) -> Vec<Option<T>> {
    (0..count).map(|_| None).collect()
}

impl<'a> Player<'a> {
    pub(super) fn new(heap: &'a Heap, trace: &Trace, all_movable: bool) -> vmheap::Result<Self> {
        let others = (1..trace.stream_slots()).map(|_| heap.new_stream());
        Ok(Self {
            heap,
            all_movable,
            is_plain: !all_movable && trace.graph_slots() == 0,
            pins: Vec::new(),
            graphs: vacant(trace.graph_slots()),
            blocks: vacant(trace.block_slots()),
            pools: vacant(trace.pool_slots()),
            streams: [Ok(heap.default_stream().clone())]
                .into_iter()
                .chain(others)
                .collect::<Result<_, _>>()?,
            users: vec![Vec::new(); trace.block_slots()],
            fences: vacant(trace.fence_slots()),
            sizes: Vec::new(),
            verifier: Verifier::new(heap, trace.block_slots()),
            batches: Vec::new(),
            stalls: Vec::new(),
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
    pub(super) fn play(&mut self, rows: &[Row], care: Care) -> Result<usize, Stop> {
        match rows[0].op {
            Op::Alloc { .. } => return self.allocate(rows, care),
            Op::Free { block } => self.free(block, care)?,
            op => self.play_rare(op)?,
        }
        Ok(1)
    }

    /// Runs all the rows, without asking the predictor or checking contents. An error comes with its line.
    ///
    /// The commonest rows take the shortest way, so that timing this times the heap.
    pub(super) fn play_quickly(&mut self, mut rows: &[Row]) -> Result<(), (Stop, u32)> {
        loop {
            if self.is_plain {
                rows = self.play_plain_rows(rows)?;
            }
            let Some(row) = rows.first() else { return Ok(()) };
            rows = &rows[self.play(rows, Care::None).map_err(|stop| (stop, row.line))?..];
        }
    }

    /// Goes on for as long as rows allocate fixed blocks in the default pool, or free blocks that no other stream has
    /// used. Returns the rows that are left.
    #[inline(never)]
    fn play_plain_rows<'r>(&mut self, mut rows: &'r [Row]) -> Result<&'r [Row], (Stop, u32)> {
        let (heap, streams, blocks) = (self.heap, &self.streams[..], &mut self.blocks[..]);
        let users = &self.users[..blocks.len()];
        while let [row, rest @ ..] = rows {
            let at_row = |error: vmheap::Error| (error.into(), row.line);
            match row.op {
                Op::Alloc { block, bytes, stream, pool: PoolSlot::DEFAULT, movable: false, .. } => {
                    let queue = &streams[stream.index()];
                    if rest.first().is_some_and(is_continued) {
                        let count = allocate_batch(heap.on(queue), stream, rows, &mut self.sizes, blocks);
                        rows = &rows[count.map_err(at_row)?..];
                    } else {
                        let memory = Memory::Fixed(heap.on(queue).alloc(bytes).map_err(at_row)?);
                        fill(&mut blocks[block.index()], memory, stream);
                        rows = rest;
                    }
                    queue.model_work();
                }
                Op::Free { block } if users[block.index()].is_empty() => {
                    if let Some((Memory::Fixed(memory), stream)) =
                        blocks[block.index()].take_if(|(memory, _)| matches!(memory, Memory::Fixed(_)))
                    {
                        streams[stream.index()].model_work();
                        drop(memory);
                    } else {
                        break;
                    }
                    rows = rest;
                }
                _ => break,
            }
        }
        Ok(rows)
    }

    /// [`play`](Self::play), and then completes the work of the stream that allocated or freed.
    pub(super) fn play_to_completion(&mut self, rows: &[Row], care: Care) -> Result<usize, Stop> {
        let stream = match rows[0].op {
            Op::Alloc { stream, .. } => Some(stream),
            Op::Free { block } => self.blocks[block.index()].as_ref().map(|&(_, stream)| stream),
            _ => None,
        };
        let played = self.play(rows, care)?;
        // Waiting would invalidate an open capture.
        if let Some(stream) = stream.filter(|_| !self.is_capturing()) {
            self.streams[stream.index()].synchronize()?;
        }
        Ok(played)
    }

    fn is_capturing(&self) -> bool {
        self.graphs.iter().any(|graph| matches!(graph, Some(GraphState::Capturing(_))))
    }

    fn allocate(&mut self, rows: &[Row], care: Care) -> Result<usize, Stop> {
        let Op::Alloc { stream, pool, batch, movable, .. } = rows[0].op else { return Ok(1) };
        let is_movable = movable || self.all_movable;
        if pool != PoolSlot::DEFAULT {
            self.pool(pool)?;
        }
        let queue = &self.streams[stream.index()];
        let on: On =
            self.pools[pool.index()].as_ref().map_or_else(|| self.heap.on(queue), |pool| pool.on(queue));

        self.sizes.clear();
        self.sizes.extend(batch_of(rows).map(|(_, bytes)| bytes));
        let (line, mut forecast) = (rows[0].line, Forecast::NotAsked);
        if care >= Care::Predict && batch != Batch::None {
            let prediction = on.predict(&self.sizes);
            let mut compaction = None;
            if prediction.needs_compact {
                let before = Before::read(self.heap);
                compaction = Some(Box::new(on.compact_for(&self.sizes)?));
                self.stalls.extend(before.stall(self.heap, line, Forecast::Foreseen));
            }
            self.batches.push(BatchOutcome { line, rule: prediction.rule, compaction });
            forecast = Forecast::Missed(prediction.rule);
        }
        let before = (care >= Care::Predict).then(|| Before::read(self.heap));
        let mut keep = |memories: &mut dyn Iterator<Item = Memory>| {
            for (memory, (block, _)) in memories.zip(batch_of(rows)) {
                fill(&mut self.blocks[block.index()], memory, stream);
            }
        };
        if is_movable {
            let blocks = on.alloc_movable_batch(&self.sizes)?;
            keep(&mut blocks.into_iter().map(Memory::Movable));
        } else {
            keep(&mut on.alloc_batch(&self.sizes)?.into_iter().map(Memory::Fixed));
        }
        self.stalls.extend(before.and_then(|before| before.stall(self.heap, line, forecast)));
        queue.model_work();
        if care == Care::PredictAndStamp {
            for ((block, size), &Row { line, .. }) in
                batch_of(rows).zip(rows).filter(|((_, size), _)| *size > 0)
            {
                if let Some((memory, _)) = &mut self.blocks[block.index()] {
                    self.verifier.watch(block, memory, queue, Origin { size, line, pool })?;
                }
            }
        }
        Ok(self.sizes.len())
    }

    fn free(&mut self, block: BlockSlot, care: Care) -> Result<(), Stop> {
        if care == Care::PredictAndStamp {
            self.verifier.retire(block.index(), &self.blocks)?;
        }
        let Some((_, stream)) = self.blocks[block.index()] else { return Ok(()) };
        self.streams[stream.index()].model_work();
        if !self.users[block.index()].is_empty() {
            self.end_uses(block)?;
        }
        self.blocks[block.index()] = None;
        Ok(())
    }

    fn end_uses(&mut self, block: BlockSlot) -> vmheap::Result<()> {
        for user in self.users[block.index()].drain(..) {
            let user = &self.streams[user.index()];
            user.model_work();
            // A movable block has no `record_stream`. A last pin says the same.
            if let Some((Memory::Movable(movable), _)) = &self.blocks[block.index()] {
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

    /// Checks the blocks that are still live, and returns how many were checked in all.
    pub(super) fn verify_rest(&mut self) -> Result<u64, Stop> {
        self.verifier.finish(&self.blocks)
    }
}
