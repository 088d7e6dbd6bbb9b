//! Checks rows against those before them and turns their ids into slots. Every format goes through here.

use std::collections::hash_map;

use foldhash::HashMap;

use crate::{
    Allocation, Batch, BlockSlot, Entry, FenceSlot, GraphSlot, Limits, Op, PoolSlot, ReadError, Row,
    StreamSlot, Trace, Warning,
};

/// Hands out the numbers `0..count`, vacated ones first.
#[derive(Default)]
struct Slots {
    count: u32,
    vacant: Vec<u32>,
}

impl Slots {
    fn take(&mut self) -> u32 {
        self.vacant.pop().unwrap_or_else(|| {
            self.count += 1;
            self.count - 1
        })
    }
}

#[derive(Clone, Copy)]
struct LiveBlock {
    slot: BlockSlot,
    bytes: u64,
    line: u32,
    pins: u32,
}

struct LiveGraph {
    slot: GraphSlot,
    capturing: bool,
}

/// What consecutive allocations must share to be one batch.
type BatchKey = (u64, StreamSlot, PoolSlot, bool);

/// A trace under construction. A row takes at most one new slot of each kind and there are fewer than
/// `u32::MAX` rows, so no slot counter overflows.
pub(crate) struct Builder {
    trace: Trace,
    max_rows: usize,
    blocks: HashMap<u64, LiveBlock>,
    block_slots: Slots,
    pins: HashMap<(BlockSlot, StreamSlot), u32>,
    fences: HashMap<u64, (FenceSlot, StreamSlot)>,
    fence_slots: Slots,
    streams: HashMap<u64, StreamSlot>,
    pools: HashMap<u64, PoolSlot>,
    graphs: HashMap<u64, LiveGraph>,
    open_batch: Option<BatchKey>,
    live_bytes: u128,
    default_stream_used: bool,
    has_completions: bool,
}

impl Builder {
    pub(crate) fn new(limits: &Limits) -> Self {
        Self {
            trace: Trace::empty(),
            max_rows: limits.rows.min(u32::MAX as usize - 1),
            blocks: HashMap::default(),
            block_slots: Slots::default(),
            pins: HashMap::default(),
            fences: HashMap::default(),
            fence_slots: Slots::default(),
            streams: HashMap::default(),
            pools: HashMap::default(),
            graphs: HashMap::default(),
            open_batch: None,
            live_bytes: 0,
            default_stream_used: false,
            has_completions: false,
        }
    }

    pub(crate) fn warn(&mut self, warning: Warning) {
        self.trace.warnings.push(warning);
    }

    pub(crate) fn row_count(&self) -> usize {
        self.trace.rows.len()
    }

    pub(crate) fn push(&mut self, line: u32, entry: Entry) -> Result<(), ReadError> {
        if self.trace.rows.len() >= self.max_rows {
            return Err(ReadError::too_large(format!(
                "the trace is past the limit of {} rows",
                self.max_rows
            )));
        }
        let op = self.resolve(line, entry)?;
        self.has_completions |= matches!(op, Op::Sync { .. } | Op::Step | Op::Done { .. });
        self.trace.rows.push(Row { line, op });
        Ok(())
    }

    pub(crate) fn finish(mut self) -> Trace {
        let streams = self.streams.len() + usize::from(self.default_stream_used);
        if streams > 1 && !self.has_completions {
            self.warn(Warning::NoCompletions { streams });
        }
        self.trace.block_slots = self.block_slots.count as usize;
        self.trace.fence_slots = self.fence_slots.count as usize;
        self.trace.rows.shrink_to_fit();
        self.trace
    }

    fn resolve(&mut self, line: u32, entry: Entry) -> Result<Op, ReadError> {
        let batch_before = self.open_batch.take();
        Ok(match entry {
            Entry::Alloc(Allocation { block, bytes, stream, pool, batch, movable }) => {
                let (stream, pool) = (self.stream(stream), self.pool(pool));
                self.open_batch = batch.map(|id| (id, stream, pool, movable));
                let batch = match self.open_batch {
                    None => Batch::None,
                    key if key == batch_before => Batch::Continued,
                    Some(_) => Batch::First,
                };
                Op::Alloc { block: self.alloc(block, bytes, line)?, bytes, stream, pool, batch, movable }
            }
            Entry::Free { block } => Op::Free { block: self.free(block)? },
            Entry::Use { block, stream } => {
                Op::Use { block: self.block(block)?.slot, stream: self.stream(stream) }
            }
            Entry::FinishOn { block, stream } => {
                Op::FinishOn { block: self.block(block)?.slot, stream: self.stream(stream) }
            }
            Entry::Pin { block, stream } => self.pin(block, stream)?,
            Entry::Unpin { block, stream } => self.unpin(block, stream)?,
            Entry::Sync { stream } => Op::Sync { stream: stream.map(|id| self.stream(id)) },
            Entry::Fence { fence, stream } => self.fence(fence, stream),
            Entry::Done { fence } => self.done(fence)?,
            Entry::Step => {
                self.trace.steps += 1;
                Op::Step
            }
            Entry::MarkStep => {
                self.trace.steps += 1;
                Op::MarkStep
            }
            Entry::EmptyCache => Op::EmptyCache,
            Entry::BeginCapture { graph, stream, pool } => Op::BeginCapture {
                graph: self.new_graph(graph)?,
                stream: self.stream(stream),
                pool: self.pool(pool),
            },
            Entry::JoinCapture { graph, stream } => {
                Op::JoinCapture { graph: self.capturing_graph(graph)?.slot, stream: self.stream(stream) }
            }
            Entry::EndCapture { graph } => {
                let graph = self.capturing_graph(graph)?;
                graph.capturing = false;
                Op::EndCapture { graph: graph.slot }
            }
            Entry::Keep { block, graph } => {
                Op::Keep { block: self.block(block)?.slot, graph: self.graph(graph)?.slot }
            }
            Entry::DropGraph { graph: id } => {
                let graph = self.graph(id)?.slot;
                self.graphs.remove(&id);
                Op::DropGraph { graph }
            }
            Entry::Sleep { pool } => Op::Sleep { pool: self.extra_pool(pool, "sleep")? },
            Entry::Wake { pool } => Op::Wake { pool: self.extra_pool(pool, "wake")? },
            Entry::DropPool { pool: id } => {
                let pool = self.extra_pool(id, "be dropped")?;
                self.pools.remove(&id);
                Op::DropPool { pool }
            }
            Entry::Oom { bytes, stream } => Op::Oom { bytes, stream: self.stream(stream) },
        })
    }

    fn alloc(&mut self, id: u64, bytes: u64, line: u32) -> Result<BlockSlot, ReadError> {
        let vacancy = match self.blocks.entry(id) {
            hash_map::Entry::Vacant(vacancy) => vacancy,
            hash_map::Entry::Occupied(live) => {
                return Err(ReadError::inconsistent(format!(
                    "block {id} is allocated twice: it has been live since line {}",
                    live.get().line
                )));
            }
        };
        let slot = BlockSlot(self.block_slots.take());
        vacancy.insert(LiveBlock { slot, bytes, line, pins: 0 });
        self.live_bytes += u128::from(bytes);
        let live = u64::try_from(self.live_bytes).unwrap_or(u64::MAX);
        self.trace.peak_requested_bytes = self.trace.peak_requested_bytes.max(live);
        Ok(slot)
    }

    fn free(&mut self, id: u64) -> Result<BlockSlot, ReadError> {
        let block = self.blocks.remove(&id).ok_or_else(|| unknown_block(id))?;
        if block.pins > 0 {
            return Err(ReadError::inconsistent(format!("block {id} is freed while pinned")));
        }
        self.live_bytes -= u128::from(block.bytes);
        self.block_slots.vacant.push(block.slot.0);
        Ok(block.slot)
    }

    fn block(&mut self, id: u64) -> Result<&mut LiveBlock, ReadError> {
        self.blocks.get_mut(&id).ok_or_else(|| unknown_block(id))
    }

    fn pin(&mut self, id: u64, stream: u64) -> Result<Op, ReadError> {
        let stream = self.stream(stream);
        let live = self.block(id)?;
        live.pins += 1;
        let block = live.slot;
        *self.pins.entry((block, stream)).or_default() += 1;
        Ok(Op::Pin { block, stream })
    }

    fn unpin(&mut self, id: u64, stream_id: u64) -> Result<Op, ReadError> {
        let (block, stream) = (self.block(id)?.slot, self.stream(stream_id));
        let Some(pins) = self.pins.remove(&(block, stream)) else {
            return Err(ReadError::inconsistent(format!("block {id} is not pinned on stream {stream_id}")));
        };
        if pins > 1 {
            self.pins.insert((block, stream), pins - 1);
        }
        self.block(id)?.pins -= 1;
        Ok(Op::Unpin { block, stream })
    }

    fn fence(&mut self, id: u64, stream: u64) -> Op {
        let stream = self.stream(stream);
        let known = self.fences.entry(id).or_insert_with(|| (FenceSlot(self.fence_slots.take()), stream));
        known.1 = stream;
        Op::Fence { fence: known.0, stream }
    }

    fn done(&mut self, id: u64) -> Result<Op, ReadError> {
        let (fence, stream) = self.fences.remove(&id).ok_or_else(|| {
            ReadError::inconsistent(format!("fence {id} is unknown: never recorded, or already done"))
        })?;
        self.fence_slots.vacant.push(fence.0);
        Ok(Op::Done { fence, stream })
    }

    fn stream(&mut self, id: u64) -> StreamSlot {
        if id == 0 {
            self.default_stream_used = true;
            return StreamSlot::DEFAULT;
        }
        *self.streams.entry(id).or_insert_with(|| {
            self.trace.stream_slots += 1;
            StreamSlot(self.trace.stream_slots as u32 - 1)
        })
    }

    fn pool(&mut self, id: u64) -> PoolSlot {
        if id == 0 {
            return PoolSlot::DEFAULT;
        }
        *self.pools.entry(id).or_insert_with(|| {
            self.trace.pool_slots += 1;
            PoolSlot(self.trace.pool_slots as u32 - 1)
        })
    }

    fn extra_pool(&mut self, id: u64, verb: &str) -> Result<PoolSlot, ReadError> {
        match self.pool(id) {
            PoolSlot::DEFAULT => Err(ReadError::inconsistent(format!("the default pool cannot {verb}"))),
            pool => Ok(pool),
        }
    }

    fn new_graph(&mut self, id: u64) -> Result<GraphSlot, ReadError> {
        let slot = GraphSlot(self.trace.graph_slots as u32);
        if self.graphs.insert(id, LiveGraph { slot, capturing: true }).is_some() {
            return Err(ReadError::inconsistent(format!(
                "graph {id} is captured twice without being dropped"
            )));
        }
        self.trace.graph_slots += 1;
        Ok(slot)
    }

    fn graph(&mut self, id: u64) -> Result<&mut LiveGraph, ReadError> {
        self.graphs.get_mut(&id).ok_or_else(|| {
            ReadError::inconsistent(format!("graph {id} is unknown: never captured, or already dropped"))
        })
    }

    fn capturing_graph(&mut self, id: u64) -> Result<&mut LiveGraph, ReadError> {
        match self.graph(id)? {
            graph if graph.capturing => Ok(graph),
            _ => Err(ReadError::inconsistent(format!("the capture of graph {id} has already ended"))),
        }
    }
}

fn unknown_block(id: u64) -> ReadError {
    ReadError::inconsistent(format!("block {id} is unknown: never allocated, or already freed"))
}
