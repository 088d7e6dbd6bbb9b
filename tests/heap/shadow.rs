//! A model too simple to be wrong: a list of blocks, run beside a real heap and compared after each step.

mod audit;
mod history;
mod script;
mod stamps;

use std::ops::Range;
use std::sync::mpsc::{Receiver, channel};

use vmheap::{
    Backend, Block, Compaction, Error, Event, Fence, Heap, Movable, NoCompact, On, Pinned, Pool, Sleep,
    SpanState, Stream, Subscription, Work,
};

use self::history::{History, work};
pub use self::script::{Limit, Op, Setup, Who, ops, setup, size};
use crate::support::{KIB, rounded};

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

    fn move_in(&mut self, range: Range<u64>, arrived: Fence) -> usize {
        let stay = self.history.begin(range.clone());
        self.history.note_use(stay, arrived);
        if self.is_host {
            // SAFETY: a block has just come there, so its pool is awake.
            unsafe { stamps::write(range, stay) };
        }
        stay
    }

    /// Returns whether there was room.
    pub fn alloc(&mut self, who: Who, sizes: &[u64], movable: bool) -> bool {
        let (on, before) = (self.on(who), self.heap.work());
        let whole_chunks = sizes.iter().map(|size| size.next_multiple_of(self.setup.chunk)).sum::<u64>();
        let has_room = self.heap.memory_reserved() + whole_chunks <= self.setup.capacity;
        let was_foreseen = on.try_alloc_batch(sizes);
        let handles: Result<Vec<_>, _> = match (sizes, movable || self.setup.all_movable) {
            (&[size], false) => on.alloc(size).map(|block| vec![Handle::Fixed(block)]),
            (&[size], true) => on.alloc_movable(size).map(|block| vec![Handle::Movable(block)]),
            (_, false) => on.alloc_batch(sizes).map(|all| all.into_iter().map(Handle::Fixed).collect()),
            (_, true) => {
                on.alloc_movable_batch(sizes).map(|all| all.into_iter().map(Handle::Movable).collect())
            }
        };
        let spent = self.heap.work().since(&before);
        assert!(!was_foreseen || handles.is_ok() && counts(spent) == [0; 7], "the simulation was wrong");
        assert!(!has_room || handles.is_ok() && spent.stream_waits == 0, "with room, a stream waited");
        self.check_unmappings();
        self.follow_moves(who);
        match handles {
            Ok(handles) => handles.into_iter().zip(sizes).for_each(|(it, &size)| self.adopt(who, it, size)),
            Err(error) => {
                self.justify_failure(who, sizes, error.as_out_of_memory().expect("only memory can run out"));
                assert_eq!(spent.copied_bytes, 0, "a hopeless request moved blocks");
                return false;
            }
        }
        true
    }

    fn adopt(&mut self, who: Who, handle: Handle, size: u64) {
        let stream = self.stream(who.stream);
        let address = match &handle {
            Handle::Fixed(block) => block.address(),
            Handle::Movable(block) => block.pin(stream).unwrap().address(),
        };
        if size == 0 {
            return assert_eq!(address, 0);
        }
        let snapshot = self.heap.snapshot().unwrap();
        let arenas = snapshot.arenas.iter().filter(|arena| arena.pool == self.pools[who.pool].id());
        let span = arenas.flat_map(|arena| &arena.spans).find(|span| span.address == address).unwrap();
        let SpanState::Live { block: number, requested, .. } = span.state else { panic!("{span:?}") };
        assert_eq!((address % 512, requested, span.stream), (0, size, Some(stream.id())));

        let (range, arrived) = (address..address + rounded(size), work(stream));
        let mut earlier = self.history.stays_at(&range);
        if self.is_host {
            // SAFETY: the block has just been allocated there.
            earlier.extend(unsafe { stamps::read(range.clone()) }.into_iter().flatten().map(|it| it.0));
        }
        earlier.into_iter().for_each(|stay| self.history.require_after_stay(&arrived, stay));
        let stay = self.move_in(range, arrived.clone());
        let Who { pool, stream } = who;
        self.blocks.push(Tenant { handle, number, size, pool, stream, stay, arrived, recorded: Vec::new() });
    }

    fn take_available(&mut self, who: Who, keep: bool) {
        let available = self.on(who).available().unwrap();
        assert!(!self.alloc(who, &[available + 512], true), "more than the {available} available");
        assert!(self.alloc(who, &[available], true), "not the {available} available");
        if available > 0 && !keep {
            self.free(self.blocks.len() - 1);
        }
    }

    pub fn free(&mut self, index: usize) {
        let tenant = self.blocks.remove(index);
        if !self.pools[tenant.pool].is_asleep() {
            for &stream in tenant.recorded.iter().chain([&tenant.stream]) {
                self.history.note_use(tenant.stay, work(self.stream(stream)));
            }
        }
    }

    fn lend(&mut self, index: usize, user: usize, until_freed: bool) {
        let (tenant, stream) = (&self.blocks[index], self.stream(user).clone());
        let Handle::Fixed(block) = &tenant.handle else { return };
        self.history.note_use(tenant.stay, work(&stream));
        if until_freed {
            block.record_stream(&stream).unwrap();
            self.blocks[index].recorded.push(user);
        } else {
            block.finish_on(&stream).unwrap();
        }
    }

    fn pin(&mut self, index: usize, stream: usize) {
        let tenant = &self.blocks[index];
        let guard = match &tenant.handle {
            Handle::Fixed(block) => block.pin(self.stream(stream)).unwrap(),
            Handle::Movable(block) => block.pin(self.stream(stream)).unwrap(),
        };
        assert_eq!(guard.address(), self.history.range(tenant.stay).start);
        let used = work(self.stream(stream));
        self.history.require_after(&used, &tenant.arrived);
        self.history.note_use(tenant.stay, used);
        self.pins.push(Pin { guard, stream, pool: tenant.pool, stay: tenant.stay });
        if self.setup.all_movable {
            self.unpin(0);
        }
    }

    fn unpin(&mut self, index: usize) {
        let pin = self.pins.remove(index);
        self.history.note_use(pin.stay, work(self.stream(pin.stream)));
        drop(pin.guard);
    }

    fn trim(&mut self) {
        let before = self.heap.memory_reserved();
        assert_eq!(self.heap.trim().unwrap(), before - self.heap.memory_reserved());
        assert_eq!(self.heap.memory_reserved(), self.chunks_in_use(), "trim left a wholly free chunk");
    }

    /// Checks a report against its budget and against what the heap counted.
    fn check_report(&mut self, who: Who, report: &Compaction, limit: Limit, before: &Work) {
        assert_eq!(counts(report.work), counts(self.heap.work().since(before)));
        assert_eq!(report.reserved_after, self.heap.memory_reserved());
        assert!(limit.bytes.is_none_or(|most| report.work.copied_bytes <= most), "{report}");
        assert!(limit.micros.is_none_or(|most| report.work.modelled_ms <= most as f64 / 1000.0), "{report}");
        self.check_unmappings();
        self.follow_moves(who);
    }

    pub fn compact(&mut self, who: Who, limit: Limit) -> Compaction {
        let before = self.heap.work();
        let report = self.on(who).compact_within(limit.budget()).unwrap();
        self.check_report(who, &report, limit, &before);
        assert!(report.reserved_after <= report.reserved_before, "gathering grew the heap");
        report
    }

    fn compact_for(&mut self, who: Who, sizes: &[u64], limit: Limit) {
        let before = self.heap.work();
        let plan = self.on(who).plan(sizes).unwrap();
        assert_eq!(counts(self.heap.work()), counts(before), "planning did work");
        let report = self.on(who).compact_for_within(sizes, limit.budget()).unwrap();
        self.check_report(who, &report, limit, &before);
        assert!(plan.fits || !report.fits, "{plan} but {report}");
        if limit.bytes.is_none() && limit.micros.is_none() {
            assert_eq!(plan.fits, report.fits, "{plan} but {report}");
        }
        assert!(report.fits || report.work.copied_bytes == 0, "blocks moved in vain: {report}");
        assert!(!report.fits || self.alloc(who, sizes, false), "it was said to fit");
    }

    fn sleep(&mut self, pool: usize, save: bool) {
        let was_asleep = self.pools[pool].is_asleep();
        let slept = self.pools[pool].sleep(if save { Sleep::SaveContents } else { Sleep::DiscardContents });
        assert_eq!(slept.is_ok(), pool > 0 && self.pins.iter().all(|pin| pin.pool != pool), "{slept:?}");
        assert_eq!(slept.is_ok(), self.pools[pool].is_asleep());
        self.blank[pool] |= slept.is_ok() && !was_asleep && !save;
    }

    fn wake(&mut self, pool: usize) {
        if let Err(error) = self.pools[pool].wake() {
            let oom = error.as_out_of_memory().expect("only memory can run out");
            assert!(self.pools[pool].is_asleep());
            assert!(oom.requested + self.chunks_in_use() > self.setup.capacity, "it could have woken: {oom}");
        } else if std::mem::take(&mut self.blank[pool]) && self.is_host {
            for tenant in self.blocks.iter().filter(|tenant| tenant.pool == pool) {
                // SAFETY: the block is live, and its pool has just woken.
                unsafe { stamps::write(self.history.range(tenant.stay), tenant.stay) };
            }
        }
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
