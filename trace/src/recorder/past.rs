//! What the rows that a [`Ring`](super::ring::Ring) has forgotten left behind.
//!
//! The newest rows alone are not a trace: they free blocks that they never allocated, and lack the weights that fill the
//! device. So each forgotten row is applied to a `Past`, which can write a short prelude with the same effect.
//!
//! # What must stay true
//!
//! - Every block, pin, fence and graph that a later row may name is in the prelude.
//! - Nothing is kept once it is over, so the size depends on what is live and not on how long the job has run.

use std::collections::BTreeMap;

use foldhash::HashMap;

use crate::{Allocation, Entry};

/// Blocks are numbered in order of allocation, because a row's own id is used again after the free.
type Serial = u64;

/// The id of the block that stands for a graph pool's free memory. The heap's own ids are far smaller.
const FILLER_ID: u64 = u64::MAX;

struct Block {
    allocation: Allocation,
    /// The streams of its `use` rows, each once.
    users: Vec<u64>,
    /// The stream of each pin.
    pins: Vec<u64>,
    /// The graphs that hold its memory, even once it is freed.
    keepers: Vec<u64>,
    is_freed: bool,
}

struct Graph {
    pool: u64,
    /// The stream that began the capture, and then those that joined it.
    streams: Vec<u64>,
    is_capturing: bool,
    kept: Vec<Serial>,
}

#[derive(Default)]
struct Pool {
    /// In its blocks, including those that only a graph still holds.
    bytes: u64,
    /// The most of those while it has had a graph. Graphs keep the pool's free memory, so it still holds that much.
    bytes_held_by_graphs: u64,
    graphs: usize,
    is_asleep: bool,
    is_dropped: bool,
}

#[derive(Default)]
pub(super) struct Past {
    blocks: BTreeMap<Serial, Block>,
    /// By the id that rows use, the blocks that are not freed.
    serials: HashMap<u64, Serial>,
    last_serial: Serial,
    graphs: BTreeMap<u64, Graph>,
    pools: BTreeMap<u64, Pool>,
    /// The stream of each fence that has no `done` row. The scribe uses their ids again, so they are few.
    fences: BTreeMap<u64, u64>,
}

/// Forgetting rows.
impl Past {
    pub(super) fn apply(&mut self, row: Entry) {
        match row {
            Entry::Alloc(allocation) => self.allocate(allocation),
            Entry::Free { block } => {
                if let Some(serial) = self.serials.remove(&block) {
                    self.edit_and_maybe_remove(serial, |block| block.is_freed = true);
                }
            }
            Entry::Use { block, stream } => {
                if let Some(block) = self.live_block(block).filter(|it| !it.users.contains(&stream)) {
                    block.users.push(stream);
                }
            }
            Entry::Pin { block, stream } => {
                if let Some(block) = self.live_block(block) {
                    block.pins.push(stream);
                }
            }
            Entry::Unpin { block, stream } => {
                if let Some(block) = self.live_block(block)
                    && let Some(index) = block.pins.iter().position(|&pin| pin == stream)
                {
                    block.pins.swap_remove(index);
                }
            }
            Entry::Fence { fence, stream } => _ = self.fences.insert(fence, stream),
            Entry::Done { fence } => _ = self.fences.remove(&fence),
            Entry::BeginCapture { graph, stream, pool } => {
                self.graphs.insert(
                    graph,
                    Graph { pool, streams: vec![stream], is_capturing: true, kept: Vec::new() },
                );
                self.edit_pool(pool, |pool| pool.graphs += 1);
            }
            Entry::JoinCapture { graph, stream } => {
                if let Some(graph) = self.graphs.get_mut(&graph) {
                    graph.streams.push(stream);
                }
            }
            Entry::EndCapture { graph } => {
                if let Some(graph) = self.graphs.get_mut(&graph) {
                    graph.is_capturing = false;
                }
            }
            Entry::Keep { block, graph } => self.keep(block, graph),
            Entry::DropGraph { graph } => self.drop_graph(graph),
            Entry::Sleep { pool } => self.edit_pool(pool, |pool| pool.is_asleep = true),
            Entry::Wake { pool } => self.edit_pool(pool, |pool| pool.is_asleep = false),
            Entry::DropPool { pool } => self.edit_pool(pool, |pool| pool.is_dropped = true),
            Entry::FinishOn { .. }
            | Entry::Sync { .. }
            | Entry::Step
            | Entry::MarkStep
            | Entry::EmptyCache
            | Entry::Oom { .. } => {}
        }
    }

    fn live_block(&mut self, id: u64) -> Option<&mut Block> {
        self.blocks.get_mut(self.serials.get(&id)?)
    }

    fn allocate(&mut self, allocation: Allocation) {
        self.last_serial += 1;
        self.serials.insert(allocation.block, self.last_serial);
        let block =
            Block { allocation, users: Vec::new(), pins: Vec::new(), keepers: Vec::new(), is_freed: false };
        self.blocks.insert(self.last_serial, block);
        self.edit_pool(allocation.pool, |pool| pool.bytes += allocation.bytes);
    }

    fn keep(&mut self, id: u64, graph_id: u64) {
        if let Some(&serial) = self.serials.get(&id)
            && let Some(graph) = self.graphs.get_mut(&graph_id)
        {
            graph.kept.push(serial);
            self.edit_and_maybe_remove(serial, |block| block.keepers.push(graph_id));
        }
    }

    fn drop_graph(&mut self, id: u64) {
        let Some(graph) = self.graphs.remove(&id) else { return };
        for serial in graph.kept {
            self.edit_and_maybe_remove(serial, |block| block.keepers.retain(|&keeper| keeper != id));
        }
        self.edit_pool(graph.pool, |pool| pool.graphs -= 1);
    }

    /// Edits a block, and forgets it if it is then freed and no graph holds it.
    fn edit_and_maybe_remove(&mut self, serial: Serial, edit: impl FnOnce(&mut Block)) {
        let Some(block) = self.blocks.get_mut(&serial) else { return };
        edit(block);
        if block.is_freed && block.keepers.is_empty() {
            let Allocation { pool, bytes, .. } = block.allocation;
            self.blocks.remove(&serial);
            self.edit_pool(pool, |pool| pool.bytes -= bytes);
        }
    }

    /// Edits a pool, and forgets it if the prelude then has nothing to say about it.
    fn edit_pool(&mut self, id: u64, edit: impl FnOnce(&mut Pool)) {
        let pool = self.pools.entry(id).or_default();
        edit(pool);
        pool.bytes_held_by_graphs =
            if pool.graphs > 0 { pool.bytes_held_by_graphs.max(pool.bytes) } else { 0 };
        if pool.bytes == 0 && pool.graphs == 0 && (pool.is_dropped || !pool.is_asleep) {
            self.pools.remove(&id);
        }
    }
}

/// Writing the prelude.
impl Past {
    /// Rows that bring a new heap to this state, though with the blocks side by side and not where the job had them.
    pub(super) fn prelude(&self) -> Vec<Entry> {
        let mut rows = Vec::new();
        // Sleeping pools come first and one at a time, since the device need not hold them all at once.
        for (&id, pool) in self.pools.iter().filter(|(_, pool)| pool.is_asleep) {
            self.write_pool(id, pool, &mut rows);
            rows.push(Entry::Sleep { pool: id });
        }
        for (&id, pool) in self.pools.iter().filter(|(_, pool)| !pool.is_asleep) {
            self.write_pool(id, pool, &mut rows);
        }
        rows.extend(self.fences.iter().map(|(&fence, &stream)| Entry::Fence { fence, stream }));
        // Open captures come this late because a heap can do little while one is open.
        for (&id, graph) in self.graphs.iter().filter(|(_, graph)| graph.is_capturing) {
            rows.push(Entry::BeginCapture { graph: id, stream: graph.streams[0], pool: graph.pool });
            rows.extend(graph.streams[1..].iter().map(|&stream| Entry::JoinCapture { graph: id, stream }));
        }
        for (&serial, block) in &self.blocks {
            let id = block.id_in_prelude(serial);
            rows.extend(block.keepers.iter().map(|&graph| Entry::Keep { block: id, graph }));
            if block.is_freed {
                rows.push(Entry::Free { block: id });
            }
        }
        let dropped = self.pools.iter().filter(|(_, pool)| pool.is_dropped);
        rows.extend(dropped.map(|(&pool, _)| Entry::DropPool { pool }));
        rows
    }

    /// A pool's blocks, its finished graphs, and the free memory that those keep.
    fn write_pool(&self, pool_id: u64, pool: &Pool, rows: &mut Vec<Entry>) {
        for (&serial, block) in self.blocks.iter().filter(|(_, block)| block.allocation.pool == pool_id) {
            let id = block.id_in_prelude(serial);
            rows.push(Entry::Alloc(Allocation { block: id, batch: None, ..block.allocation }));
            rows.extend(block.users.iter().map(|&stream| Entry::Use { block: id, stream }));
            rows.extend(block.pins.iter().map(|&stream| Entry::Pin { block: id, stream }));
        }
        let mut kept_free = pool.bytes_held_by_graphs.saturating_sub(pool.bytes);
        for (&id, graph) in self.graphs.iter().filter(|(_, graph)| graph.pool == pool_id) {
            let stream = graph.streams[0];
            if kept_free > 0 {
                let filler = Allocation::new(FILLER_ID, std::mem::take(&mut kept_free), stream);
                rows.push(Entry::Alloc(Allocation { pool: pool_id, ..filler }));
                rows.push(Entry::Free { block: FILLER_ID });
            }
            if !graph.is_capturing {
                rows.push(Entry::BeginCapture { graph: id, stream, pool: pool_id });
                rows.push(Entry::EndCapture { graph: id });
            }
        }
    }
}

impl Block {
    /// A freed block's own id may be another's by now.
    fn id_in_prelude(&self, serial: Serial) -> u64 {
        if self.is_freed { FILLER_ID - serial } else { self.allocation.block }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_is_remembered_once_it_is_over() {
        let mut past = Past::default();
        for id in 1..4 {
            let (block, pool, graph, stream) = (7, id, id, id);
            let rows = [
                Entry::BeginCapture { graph, stream, pool },
                Entry::Alloc(Allocation { pool, ..Allocation::new(block, 512, stream) }),
                Entry::Keep { block, graph },
                Entry::EndCapture { graph },
                Entry::Fence { fence: 1, stream },
                Entry::Free { block },
                Entry::Sleep { pool },
                Entry::DropPool { pool },
                Entry::Done { fence: 1 },
            ];
            rows.into_iter().for_each(|row| past.apply(row));
            assert_eq!((past.blocks.len(), past.pools.len()), (1, 1));
            past.apply(Entry::DropGraph { graph });
            assert!(past.prelude().is_empty() && past.pools.is_empty() && past.serials.is_empty());
        }
    }
}
