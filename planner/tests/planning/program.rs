//! A seeded random program on bare books. It checks each plan, and each answer against what then happens.

use fastrand::Rng;
use proptest::prelude::*;
use vmheap_planner::{
    ALIGNMENT, ArenaId, BlockFlags, BlockId, Bytes, Cost, Mark, Policy, PoolId, Request, Rules, Space, State,
    StreamId, round_size,
};

use crate::books::{CHUNK, carry_out, follow, make_room, rules, trials};

const MIB: Bytes = 1 << 20;
const SECOND_POOL: PoolId = PoolId(1);

/// What kind of program, on what kind of heap.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub streams: u32,
    /// The share of blocks that can move.
    pub movable: f64,
    /// There is a second pool, with graphs and sleep.
    pub pools: bool,
    pub rules: Rules,
    /// Addresses for each arena, as a multiple of the capacity.
    pub addresses: u64,
}

impl Default for Shape {
    fn default() -> Self {
        let rules = Rules { small_limit: MIB, ..rules(16 * CHUNK) };
        Self { streams: 1, movable: 0.0, pools: false, rules, addresses: 4 }
    }
}

/// What came of a program.
#[derive(Debug, Default)]
pub struct Totals {
    pub cost: Cost,
    pub refusals: u64,
    /// The sum of `available` over the refusals.
    pub available: Bytes,
    /// The sum of the shortfall over them.
    pub shortfall: Bytes,
    /// The sum of the spans that were gathered.
    pub gathered: Bytes,
}

struct Program<'a> {
    shape: Shape,
    rng: Rng,
    space: Space,
    blocks: Vec<BlockId>,
    pinned: Vec<BlockId>,
    held: Vec<BlockId>,
    fences: Vec<Mark>,
    totals: &'a mut Totals,
}

pub fn run(shape: Shape, seed: u64, steps: u32, totals: &mut Totals) {
    let mut space = Space::new(shape.rules, Policy::new(0.1));
    space.add_pool();
    (0..shape.streams).for_each(|_| _ = space.add_stream());
    if shape.streams > 1 {
        space.share();
    }
    for id in (0..4).map(ArenaId) {
        space.open_arena(id, (shape.addresses * shape.rules.capacity / space.arena(id).chunk_size()) as u32);
    }
    let (blocks, pinned, held, fences) = Default::default();
    let mut program =
        Program { shape, rng: Rng::with_seed(seed), space, blocks, pinned, held, fences, totals };
    (0..steps).for_each(|_| program.step());
    program.finish();
}

proptest! {
    #![proptest_config(trials(24))]

    #[test]
    fn any_program_keeps_the_rules(
        (streams, movable, pools) in (1..4u32, prop_oneof![Just(0.0), Just(0.8), Just(1.0)], any::<bool>()),
        (remap, late_unmap, addresses) in (prop::bool::weighted(0.9), prop::bool::weighted(0.7), 1..5u64),
        seed in any::<u64>(),
    ) {
        let rules = Rules { remap, late_unmap, ..Shape::default().rules };
        run(Shape { streams, movable, pools, rules, addresses }, seed, 300, &mut Totals::default());
    }
}

fn pick<T>(rng: &mut Rng, list: &mut Vec<T>) -> Option<T> {
    (!list.is_empty()).then(|| list.swap_remove(rng.usize(..list.len())))
}

impl Program<'_> {
    fn step(&mut self) {
        let stream = StreamId(self.rng.u32(..self.shape.streams));
        let block = self.rng.choice(&self.blocks).copied();
        let is_foreign = |block: &BlockId| self.space.born(*block).unwrap().stream != stream;
        let foreign = block.filter(is_foreign);
        match self.rng.u32(..100) {
            0..40 => self.allocate(stream),
            40..68 => _ = pick(&mut self.rng, &mut self.blocks).map(|block| self.free(block)),
            68..71 => _ = foreign.map(|block| self.space.use_until_freed(block, stream)),
            71..75 => _ = foreign.map(|block| self.space.use_until_now(block, stream)),
            75..77 => self.pinned.extend(block.inspect(|&block| self.space.set_pinned(block, true))),
            77..80 => _ = pick(&mut self.rng, &mut self.pinned).map(|block| self.unpin(block, stream)),
            80..86 => self.fences.push(self.space.timeline.close(stream)),
            86..91 => _ = pick(&mut self.rng, &mut self.fences).map(|mark| self.space.finish(mark)),
            91 => self.shed(stream),
            92..94 => self.gather(stream),
            94.. if self.shape.pools => self.use_pools(block),
            _ => {}
        }
        self.space.validate().unwrap();
    }

    fn use_pools(&mut self, block: Option<BlockId>) {
        let arena = self.space.arena(SECOND_POOL.large());
        let (is_frozen, is_asleep) = (arena.is_frozen(), arena.is_asleep());
        match self.rng.u32(..8) {
            _ if self.space.capturing => self.space.capturing = false,
            _ if is_asleep => self.wake(),
            0 | 1 => self.space.capturing = true,
            2 | 3 => self.space.set_frozen(SECOND_POOL, !is_frozen),
            4 => self.held.extend(block.inspect(|&block| self.space.set_held(block, true))),
            5 | 6 => _ = pick(&mut self.rng, &mut self.held).map(|block| self.space.set_held(block, false)),
            _ => SECOND_POOL.arenas().into_iter().for_each(|id| self.sleep(id)),
        }
    }

    /// As the heap does it: only chunks at their homes are left.
    fn sleep(&mut self, id: ArenaId) {
        self.space.stale_waits(id).iter().for_each(|mark| self.space.finish(mark));
        if let Some(plan) = self.space.plan_sweep(id, StreamId(0), true) {
            carry_out(&mut self.space, &plan, 0, &mut self.totals.cost);
        }
        if let Some(plan) = self.space.plan_release(id, StreamId(0)) {
            carry_out(&mut self.space, &plan, 0, &mut self.totals.cost);
        }
        self.space.set_asleep(id, true);
    }

    fn wake(&mut self) {
        let wanted: Bytes = SECOND_POOL.arenas().iter().map(|&id| self.space.arena(id).held_bytes()).sum();
        if wanted <= self.space.headroom() {
            SECOND_POOL.arenas().into_iter().for_each(|id| self.space.set_asleep(id, false));
        }
    }

    fn unpin(&mut self, block: BlockId, stream: StreamId) {
        if self.space.born(block).is_none_or(|born| born.stream != stream) {
            self.space.use_until_now(block, stream);
        }
        self.space.set_pinned(block, false);
    }

    fn free(&mut self, block: BlockId) {
        let (extent, stream) = (self.space.block(block).extent(), self.space.born(block).unwrap().stream);
        let freed = self.space.free(block).unwrap();
        assert_eq!((freed.extent, freed.stream), (extent, stream));
        assert!(freed.awaiting || !(self.pinned.contains(&block) || self.held.contains(&block)));
        assert!(self.space.timeline.outstanding(stream).is_some());
    }

    fn allocate(&mut self, stream: StreamId) {
        let is_second = self.shape.pools && !self.space.arena(SECOND_POOL.large()).is_asleep();
        let pool = PoolId((is_second && self.rng.bool()).into());
        let size = match self.rng.u32(..10) {
            0 | 1 => self.rng.u64(1..MIB),
            2..7 => self.rng.u64(1..16) * MIB,
            7 | 8 => self.rng.u64(1..12) * 4 * MIB,
            _ => self.rng.u64(MIB..5 * CHUNK),
        };
        let ceiling = if self.rng.u32(..8) == 0 { self.space.reserved() + CHUNK } else { Bytes::MAX };
        let (arena, may_copy) = (self.space.arena_for(pool, size), self.rng.u32(..8) > 0);
        let request = Request { arena, stream, size: round_size(size), ceiling, may_copy };
        let flags =
            if self.rng.f64() < self.shape.movable { BlockFlags::MOVABLE } else { BlockFlags::empty() };

        let bound = self.space.upper_bound(pool);
        match make_room(&mut self.space, request, &mut self.totals.cost) {
            Some(arena) => {
                assert!(
                    request.size <= bound && self.space.reserved() <= ceiling.min(self.shape.rules.capacity)
                );
                self.blocks.push(self.space.take(arena, stream, size, flags).unwrap());
                self.space.count_allocation(request.size);
            }
            None => self.examine_refusal(request),
        }
    }

    fn examine_refusal(&mut self, request: Request) {
        let (space, pool) = (&self.space, request.arena.pool());
        let succeeds =
            |mut space: Space, request| make_room(&mut space, request, &mut Cost::default()).is_some();

        // Copying is planned by heuristics, which now and then find a larger span and miss a smaller one.
        let is_exact = !(request.may_copy && space.may_copy_in(pool.large()));

        let size = space.available(pool, request.stream, request.ceiling, request.may_copy);
        assert!(size % ALIGNMENT == 0 && size <= space.upper_bound(pool));
        assert!(size < request.size || !is_exact, "{size} is available, and {request:?} failed");
        assert!(succeeds(space.clone(), Request { arena: space.arena_for(pool, size), size, ..request }));

        let shortfall = space.shortfall(request);
        if let Some(bytes) = shortfall.filter(|_| is_exact) {
            let mut larger = space.clone();
            let ceiling = space.rules.capacity.min(request.ceiling) + bytes;
            larger.rules.capacity = space.rules.capacity.max(ceiling);
            assert!(succeeds(larger, Request { ceiling, ..request }), "{bytes} more is not enough");
        }

        let shortage = space.shortage(pool, request.stream);
        assert_eq!(shortage.live + shortage.awaiting + shortage.free, space.reserved());
        assert_eq!(shortage.stranded, self.stranded(pool));

        self.totals.refusals += 1;
        self.totals.available += size;
        self.totals.shortfall += shortfall.unwrap_or(0);
    }

    /// Free bytes in chunks that are not wholly free, counted chunk by chunk.
    fn stranded(&self, pool: PoolId) -> Bytes {
        let arenas =
            self.space.arenas().filter(|(id, it)| !it.is_asleep() && (id.pool() == pool || !it.is_frozen()));
        let in_each_chunk = arenas.flat_map(|(_, arena)| {
            let chunk = arena.chunk_size();
            arena.homes().map(move |(slot, _)| {
                let start = u64::from(slot.0) * chunk;
                let free = arena.spans().filter(|(_, span)| matches!(span.state, State::Free(_)));
                let clip = |offset: u64| offset.clamp(start, start + chunk);
                free.map(|(_, span)| clip(span.offset + span.size) - clip(span.offset)).sum::<Bytes>() % chunk
            })
        });
        in_each_chunk.sum()
    }

    fn shed(&mut self, stream: StreamId) {
        let (arenas, may_wait) = ([0, 1, 2, 3].map(ArenaId), self.rng.bool());
        let goal = self.space.reserved().saturating_sub(self.rng.u64(1..6 * CHUNK));
        let next = |space: &Space| {
            space.route_shed(&arenas, stream, space.reserved().saturating_sub(goal), may_wait)
        };
        let waits = self.totals.cost.host_waits;
        assert_eq!(follow(&mut self.space, 0, &mut self.totals.cost, next), None);
        assert!(may_wait || self.totals.cost.host_waits == waits);
    }

    fn gather(&mut self, stream: StreamId) {
        let (arena, may_copy) = (PoolId::DEFAULT.large(), self.rng.u32(..4) > 0);
        let (prices, budget) = (self.shape.rules.prices, self.rng.f64() * 600.0);
        let is_affordable = |cost: &Cost| prices.micros(cost) <= budget;
        let Some(gathering) = self.space.gatherable(arena, stream, may_copy, is_affordable) else { return };
        assert!(gathering.size > self.space.arena(arena).largest_free(stream));
        let mut cost = Cost::default();
        let next = |space: &Space| space.route_gather(gathering, may_copy);
        assert_eq!(follow(&mut self.space, gathering.size, &mut cost, next), Some(arena));
        assert!(is_affordable(&cost) && cost.created == 0 && (may_copy || cost.copies == 0), "{cost:?}");
        self.totals.cost += cost;
        self.totals.gathered += gathering.size;
    }

    /// Once everything is let go, every chunk can be given back.
    fn finish(mut self) {
        let (stream, mut cost) = (StreamId(0), Cost::default());
        self.space.capturing = false;
        std::mem::take(&mut self.blocks).into_iter().for_each(|block| self.free(block));
        std::mem::take(&mut self.pinned).into_iter().for_each(|block| self.unpin(block, stream));
        self.held.iter().for_each(|&block| self.space.set_held(block, false));
        assert!(self.space.timeline.streams().all(|stream| !self.space.timeline.has_users(stream)));
        if self.space.arena(SECOND_POOL.large()).is_frozen() {
            self.space.set_frozen(SECOND_POOL, false);
        }
        for id in (0..4).map(ArenaId) {
            if self.space.arena(id).is_asleep() {
                self.space.reset_arena(id);
            }
            follow(&mut self.space, 0, &mut cost, |space| space.route_shed(&[id], stream, Bytes::MAX, true));
            let arena = self.space.arena(id);
            assert_eq!((arena.held_bytes(), arena.stale_count(), arena.awaiting_bytes()), (0, 0, 0));
        }
        assert_eq!(self.space.reserved(), 0);
    }
}
