//! A model too simple to be wrong: a list of blocks, run beside a real heap and compared after each step.

mod audit;
mod blocks;
mod history;
mod room;
mod script;
mod stamps;

use std::sync::mpsc::{Receiver, channel};

use vmheap::{
    Backend, Block, Error, Event, Fence, Heap, Movable, NoCompact, On, Pinned, Pool, Stream, Subscription,
    Work,
};

use self::history::History;
pub use self::script::{Limit, Op, Setup, Who, ops, setup, size};
use crate::support::KIB;

/// Most sizes are multiples of this, so that a block finds the stamps of those before it.
const GRAIN: u64 = 256 * KIB;

enum Handle {
    Fixed(Block),
    Movable(Movable),
}

struct Tenant {
    handle: Handle,
    /// What snapshots call it.
    number: u64,
    size: u64,
    pool: usize,
    stream: usize,
    stay: usize,
    /// The work that put it at its address.
    arrived: Fence,
    recorded: Vec<usize>,
}

struct Pin {
    guard: Pinned,
    stream: usize,
    pool: usize,
    stay: usize,
}

pub struct Shadow {
    pub heap: Heap,
    setup: Setup,
    is_host: bool,
    streams: Vec<Stream>,
    pools: Vec<Pool>,
    blocks: Vec<Tenant>,
    pins: Vec<Pin>,
    guard: Option<NoCompact>,
    /// By pool: it sleeps with its contents discarded.
    blank: Vec<bool>,
    history: History,
    events: Receiver<Event>,
    _listening: Option<Subscription>,
}

/// Counts only, since a sum of modelled times depends on its order.
pub fn counts(work: Work) -> [u64; 7] {
    [
        work.created,
        work.mapped,
        work.unmapped,
        work.released,
        work.copied_bytes,
        work.host_waits,
        work.stream_waits,
    ]
}

impl Shadow {
    pub fn new(setup: &Setup, backend: Backend) -> Self {
        let is_host = backend == Backend::Host;
        let heap = if is_host { Heap::host(setup.config()) } else { Heap::sim(setup.config()) }.unwrap();
        let more_streams = (1..setup.streams).map(|_| heap.new_stream().unwrap());
        let more_pools = (1..setup.pools).map(|_| heap.new_pool().unwrap());
        let (sender, events) = channel();
        Self {
            setup: setup.clone(),
            is_host,
            streams: [heap.default_stream().clone()].into_iter().chain(more_streams).collect(),
            pools: [heap.default_pool()].into_iter().chain(more_pools).collect(),
            blocks: Vec::new(),
            pins: Vec::new(),
            guard: None,
            blank: vec![false; setup.pools],
            history: History::default(),
            events,
            _listening: setup.listening.then(|| heap.listen(move |it| _ = sender.send(it.clone())).unwrap()),
            heap,
        }
    }

    /// A sim heap that has run `ops`.
    pub fn after(setup: &Setup, ops: &[Op]) -> Self {
        let mut shadow = Self::new(setup, Backend::Sim);
        ops.iter().for_each(|op| shadow.apply(op));
        shadow
    }

    fn stream(&self, index: usize) -> &Stream {
        &self.streams[index % self.streams.len()]
    }

    /// The default pool goes unnamed, since only then is the hot path taken.
    fn on(&self, who: Who) -> On<'_> {
        let stream = self.stream(who.stream);
        if who.pool == 0 { self.heap.on(stream) } else { self.pools[who.pool].on(stream) }
    }

    /// Checks that a sleeping pool refuses, and returns the asker if its pool is awake.
    fn admit(&self, who: Who) -> Option<Who> {
        let who = Who { pool: who.pool % self.pools.len(), ..who };
        let is_asleep = self.pools[who.pool].is_asleep();
        assert!(!is_asleep || matches!(self.on(who).alloc(1), Err(Error::PoolAsleep)));
        (!is_asleep).then_some(who)
    }

    /// A block whose pool is awake.
    fn pick(&self, index: usize) -> Option<usize> {
        index.checked_rem(self.blocks.len()).filter(|&it| !self.pools[self.blocks[it].pool].is_asleep())
    }

    pub fn apply(&mut self, op: &Op) {
        match *op {
            Op::Alloc { who, ref sizes, movable } => {
                _ = self.admit(who).map(|who| self.alloc(who, sizes, movable))
            }
            Op::TakeAvailable { who, keep } => _ = self.admit(who).map(|who| self.take_available(who, keep)),
            Op::Free(index) => _ = index.checked_rem(self.blocks.len()).map(|index| self.free(index)),
            Op::Record { block, stream } => _ = self.pick(block).map(|block| self.lend(block, stream, true)),
            Op::FinishOn { block, stream } => {
                _ = self.pick(block).map(|block| self.lend(block, stream, false))
            }
            Op::Pin { block, stream } => _ = self.pick(block).map(|block| self.pin(block, stream)),
            Op::Unpin(index) => _ = index.checked_rem(self.pins.len()).map(|index| self.unpin(index)),
            Op::Sync(stream) => self.stream(stream).synchronize().unwrap(),
            Op::Trim => self.trim(),
            Op::Compact { who, limit } => _ = self.admit(who).map(|who| self.compact(who, limit)),
            Op::CompactFor { who, ref sizes, limit } => {
                _ = self.admit(who).map(|who| self.compact_for(who, sizes, limit));
            }
            Op::Sleep { pool, save } => self.sleep(pool % self.pools.len(), save),
            Op::Wake(pool) => self.wake(pool % self.pools.len()),
            Op::ToggleGuard => self.guard = self.guard.take().is_none().then(|| self.heap.no_compact()),
        }
        self.check_unmappings();
        self.audit();
    }

    /// Frees everything and takes the whole heap, which shows any leak or missed merge.
    pub fn finish(mut self) {
        self.pins.clear();
        self.blocks.clear();
        if !self.setup.remap {
            self.trim();
        }
        assert!(self.alloc(
            Who::default(),
            &[self.setup.capacity / self.setup.chunk * self.setup.chunk],
            false
        ));
        self.streams[0].synchronize().unwrap();
        self.audit();
        self.blocks.clear();
        self.trim();
        assert_eq!(self.heap.memory_reserved(), 0);
    }
}
