//! Turns a heap's events into rows that agree with those before them.
//!
//! A recording can begin at any moment, so an event may name a block, pin, fence or graph that the
//! file has never seen. Such an event is left out.

use std::collections::VecDeque;

use foldhash::{HashMap, HashSet};
use vmheap::{ArenaSnapshot, Event, EventKind, Snapshot, SpanState};

use crate::{Allocation, Entry};

/// A block that the file has allocated and not freed.
#[derive(Default)]
struct Block {
    /// The stream of each pin.
    pins: Vec<u64>,
    /// Its memory goes to nobody until its last pin ends, so that is where the `free` row belongs.
    dropped: bool,
}

/// The fences that have a row and are not known to be complete.
#[derive(Default)]
struct Fences {
    /// By stream, oldest first: the heap's number for each, and its id in the file.
    open: HashMap<u64, VecDeque<(u64, u64)>>,
    /// Ids are used again, since a reader must remember each fence that has no `done` row of its own.
    vacant_ids: Vec<u64>,
    last_id: u64,
}

impl Fences {
    fn open(&mut self, stream: u64, number: u64) -> u64 {
        let id = self.vacant_ids.pop().unwrap_or_else(|| {
            self.last_id += 1;
            self.last_id
        });
        self.open.entry(stream).or_default().push_back((number, id));
        id
    }

    /// Forgets the stream's fences up to `number`, and returns the id of the last.
    fn complete(&mut self, stream: u64, number: u64) -> Option<u64> {
        let open = self.open.get_mut(&stream)?;
        let count = open.partition_point(|fence| fence.0 <= number);
        let (_, last) = open[count.checked_sub(1)?];
        self.vacant_ids.extend(open.drain(..count).map(|(_, id)| id));
        if open.is_empty() {
            self.open.remove(&stream);
        }
        Some(last)
    }
}

#[derive(Default)]
pub(super) struct Scribe {
    /// Earlier events are part of the snapshot.
    first_event: u64,
    default_stream: u64,
    blocks: HashMap<u64, Block>,
    graphs: HashSet<u64>,
    fences: Fences,
    rows: Vec<Entry>,
}

impl Scribe {
    /// Begins with the rows that allocate the snapshot's live blocks.
    pub(super) fn new(snapshot: &Snapshot, default_stream: u64) -> Self {
        let mut scribe = Self { first_event: snapshot.next_event, default_stream, ..Self::default() };
        // Sleeping pools come first and one at a time, since the device need not hold them all at once.
        let mut arenas: Vec<&ArenaSnapshot> = snapshot.arenas.iter().collect();
        arenas.sort_by_key(|arena| arena.pool);
        let (asleep, awake): (Vec<_>, Vec<_>) =
            arenas.chunk_by(|a, b| a.pool == b.pool).partition(|pool| pool.iter().any(|arena| arena.asleep));
        for pool in asleep {
            pool.iter().for_each(|arena| scribe.allocate_live(arena));
            scribe.rows.push(Entry::Sleep { pool: pool[0].pool });
        }
        awake.into_iter().flatten().for_each(|arena| scribe.allocate_live(arena));
        scribe
    }

    fn allocate_live(&mut self, arena: &ArenaSnapshot) {
        for span in &arena.spans {
            if let SpanState::Live { block, requested: bytes, movable, .. } = span.state {
                let stream = self.stream(span.stream);
                self.blocks.insert(block, Block::default());
                let allocation = Allocation { block, bytes, stream, pool: arena.pool, batch: None, movable };
                self.rows.push(Entry::Alloc(allocation));
            }
        }
    }

    pub(super) fn take_rows(&mut self) -> impl Iterator<Item = Entry> {
        self.rows.drain(..)
    }

    pub(super) fn hear(&mut self, event: &Event) {
        if event.sequence >= self.first_event {
            let row = self.translate(event);
            self.rows.extend(row);
        }
    }

    fn translate(&mut self, event: &Event) -> Option<Entry> {
        let (stream, pool) = (self.stream(event.stream), event.pool);
        match event.kind {
            EventKind::Allocate { block, requested: bytes, movable, batch, .. } => {
                // A snapshot shows the first blocks of a batch that is waiting for room for the rest.
                if self.blocks.insert(block, Block::default()).is_some() {
                    self.rows.push(Entry::Free { block });
                }
                Some(Entry::Alloc(Allocation { block, bytes, stream, pool, batch, movable }))
            }
            EventKind::Free { block, .. } => {
                self.blocks.get_mut(&block)?.dropped = true;
                self.free_if_unpinned(block)
            }
            EventKind::Use { block, .. } => self.knows(block).then_some(Entry::Use { block, stream }),
            EventKind::FinishOn { block, .. } => {
                self.knows(block).then_some(Entry::FinishOn { block, stream })
            }
            EventKind::Pin { block, .. } => {
                self.blocks.get_mut(&block)?.pins.push(stream);
                Some(Entry::Pin { block, stream })
            }
            EventKind::Unpin { block, .. } => self.unpin(block, stream),
            EventKind::Fence { fence, .. } => {
                Some(Entry::Fence { fence: self.fences.open(stream, fence), stream })
            }
            EventKind::Complete { fence, .. } => {
                Some(Entry::Done { fence: self.fences.complete(stream, fence)? })
            }
            EventKind::Step => Some(Entry::MarkStep),
            EventKind::Trim => Some(Entry::EmptyCache),
            EventKind::OutOfMemory => Some(Entry::Oom { bytes: event.size.unsigned_abs(), stream }),
            EventKind::BeginCapture { graph, .. } => {
                self.graphs.insert(graph).then_some(Entry::BeginCapture { graph, stream, pool })
            }
            EventKind::JoinCapture { graph, .. } => {
                self.graphs.contains(&graph).then_some(Entry::JoinCapture { graph, stream })
            }
            EventKind::EndCapture { graph, .. } => {
                self.graphs.contains(&graph).then_some(Entry::EndCapture { graph })
            }
            EventKind::Keep { block, graph, .. } => {
                (self.knows(block) && self.graphs.contains(&graph)).then_some(Entry::Keep { block, graph })
            }
            EventKind::DropGraph { graph, .. } => {
                self.graphs.remove(&graph).then_some(Entry::DropGraph { graph })
            }
            EventKind::Sleep => Some(Entry::Sleep { pool }),
            EventKind::Wake => Some(Entry::Wake { pool }),
            EventKind::DropPool => Some(Entry::DropPool { pool }),
            // The rest is what the heap made of those calls, which a replay decides for itself.
            _ => None,
        }
    }

    fn unpin(&mut self, block: u64, stream: u64) -> Option<Entry> {
        let pins = &mut self.blocks.get_mut(&block)?.pins;
        let Some(at) = pins.iter().position(|&pin| pin == stream) else {
            // The pin is older than the file. This is all that its end does.
            return Some(Entry::FinishOn { block, stream });
        };
        pins.swap_remove(at);
        self.rows.push(Entry::Unpin { block, stream });
        self.free_if_unpinned(block)
    }

    fn free_if_unpinned(&mut self, block: u64) -> Option<Entry> {
        self.blocks.get(&block).filter(|it| it.dropped && it.pins.is_empty())?;
        self.blocks.remove(&block);
        Some(Entry::Free { block })
    }

    fn knows(&self, block: u64) -> bool {
        self.blocks.contains_key(&block)
    }

    /// A file calls the default stream 0, which is no stream's id.
    fn stream(&self, id: Option<u64>) -> u64 {
        id.filter(|&id| id != self.default_stream).unwrap_or(0)
    }
}
