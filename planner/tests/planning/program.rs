//! A seeded random program on bare books. It checks each plan, and each answer against what then happens.

use fastrand::Rng;
use proptest::prelude::*;
use vmheap_planner::{
    ALIGNMENT, ArenaId, BlockFlags, BlockId, Bytes, Cost, Mark, Permissions, Planner, Policy, PoolId,
    Request, Rules, State, StreamId, Sweep, plan_sleep, plan_wake, round_size,
};

use crate::books::{Books, CHUNK, rules, trials};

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
    /// The permissions keep changing, through every combination.
    pub restricted: bool,
    pub rules: Rules,
    /// The addresses that each arena starts with, as a multiple of the capacity. It gains the least that will do.
    pub addresses: u64,
}

impl Default for Shape {
    fn default() -> Self {
        let rules = Rules { small_limit: MIB, ..rules(16 * CHUNK) };
        Self { streams: 1, movable: 0.0, pools: false, restricted: false, rules, addresses: 4 }
    }
}

/// What came of a program.
#[derive(Debug, Default)]
pub struct Totals {
    pub cost: Cost,
    pub requests: u64,
    pub refusals: u64,
    /// The sum of the spans that were gathered.
    pub gathered: Bytes,
}

struct Program<'a> {
    shape: Shape,
    rng: Rng,
    books: Books,
    blocks: Vec<BlockId>,
    pinned: Vec<BlockId>,
    held: Vec<BlockId>,
    registered: Vec<BlockId>,
    fences: Vec<Mark>,
    totals: &'a mut Totals,
}

pub fn run(shape: Shape, seed: u64, steps: u32, totals: &mut Totals) {
    let mut books = Books { policy: Policy::new(0.1), ..Books::empty(shape.rules) };
    let space = &mut books.space;
    space.add_pool();
    (0..shape.streams).for_each(|_| _ = space.add_stream());
    if shape.streams > 1 {
        space.set_shared(true);
    }
    for id in (0..4).map(ArenaId).filter(|_| shape.addresses > 0) {
        space.add_range(id, (shape.addresses * shape.rules.capacity / space.arena(id).chunk_size()) as u32);
    }
    let (blocks, pinned, held, registered, fences) = Default::default();
    let mut program =
        Program { shape, rng: Rng::with_seed(seed), books, blocks, pinned, held, registered, fences, totals };
    (0..steps).for_each(|_| program.step());
    program.finish();
}

proptest! {
    #![proptest_config(trials(48))]

    #[test]
    fn any_program_keeps_the_rules(
        (streams, movable, pools) in (1..4u32, prop_oneof![Just(0.0), Just(0.8), Just(1.0)], any::<bool>()),
        (remap, late_unmap, addresses) in (prop::bool::weighted(0.9), prop::bool::weighted(0.7), 0..4u64),
        restricted in any::<bool>(),
        seed in any::<u64>(),
    ) {
        let rules = Rules { remap, late_unmap, ..Shape::default().rules };
        run(Shape { streams, movable, pools, restricted, rules, addresses }, seed, 300, &mut Totals::default());
    }
}

fn pick<T>(rng: &mut Rng, list: &mut Vec<T>) -> Option<T> {
    (!list.is_empty()).then(|| list.swap_remove(rng.usize(..list.len())))
}

impl Program<'_> {
    fn step(&mut self) {
        let stream = StreamId(self.rng.u32(..self.shape.streams));
        let block = self.rng.choice(&self.blocks).copied();
        let is_foreign = |block: &BlockId| self.books.space.born(*block).unwrap().stream != stream;
        let foreign = block.filter(is_foreign);
        let pinnable = block.filter(|block| !self.books.space.arena(block.arena).is_asleep());
        match self.rng.u32(..100) {
            0..40 => self.allocate(stream),
            40..68 => _ = pick(&mut self.rng, &mut self.blocks).map(|block| self.free(block)),
            68..71 => _ = foreign.map(|block| self.books.space.use_until_freed(block, stream)),
            71..75 => _ = foreign.map(|block| self.books.space.use_until_now(block, stream)),
            75..77 => self.pinned.extend(pinnable.inspect(|&block| self.books.space.set_pinned(block, true))),
            77..80 => _ = pick(&mut self.rng, &mut self.pinned).map(|block| self.unpin(block, stream)),
            80..86 => self.fences.push(self.books.space.close_epoch(stream)),
            86..91 => _ = pick(&mut self.rng, &mut self.fences).map(|mark| self.books.space.finish(mark)),
            91 => self.release(stream),
            92..94 => self.gather(stream),
            94..97 if self.shape.restricted => self.change_permissions(),
            99 if self.shape.pools => self.register_or_withdraw(pinnable),
            94.. if self.shape.pools => self.use_pools(block),
            _ => {}
        }
        self.books.space.validate().unwrap();
    }

    fn register_or_withdraw(&mut self, block: Option<BlockId>) {
        if self.rng.bool() {
            self.registered.extend(block.inspect(|&block| self.books.space.set_registered(block, true)));
        } else if let Some(block) = pick(&mut self.rng, &mut self.registered) {
            self.books.space.set_registered(block, false);
        }
    }

    fn change_permissions(&mut self) {
        let [remap, unmap, wait, copy, share, extend, movable_blocks_are_idle] =
            [(); 7].map(|()| self.rng.u32(..3) > 0);
        self.books.permissions = Permissions {
            remap,
            unmap,
            wait,
            copy,
            share,
            extend,
            movable_blocks_are_idle,
            ..Permissions::ALL
        };
        self.books.space.set_shared(self.shape.streams > 1 && self.rng.u32(..4) > 0);
    }

    fn use_pools(&mut self, block: Option<BlockId>) {
        let arena = self.books.space.arena(SECOND_POOL.large());
        let (is_frozen, is_asleep) = (arena.is_frozen(), arena.is_asleep());
        match self.rng.u32(..8) {
            _ if self.books.permissions != Permissions::ALL => self.books.permissions = Permissions::ALL,
            _ if is_asleep => self.wake(),
            0 | 1 => self.books.permissions = Permissions::CAPTURE,
            2 | 3 => self.books.space.set_frozen(SECOND_POOL, !is_frozen),
            4 => self.held.extend(block.inspect(|&block| self.books.space.set_held(block, true))),
            5 | 6 => {
                _ = pick(&mut self.rng, &mut self.held).map(|block| self.books.space.set_held(block, false))
            }
            _ => self.sleep(),
        }
    }

    /// As the heap does it: only chunks at their homes are left.
    fn sleep(&mut self) {
        let arenas = SECOND_POOL.arenas().map(|id| self.books.space.arena(id));
        if arenas.iter().any(|arena| arena.has_pins() || arena.has_registrations()) {
            return;
        }
        for id in SECOND_POOL.arenas() {
            for mark in self.books.planner().stale_waits(id).iter() {
                self.books.space.finish(mark);
            }
            if let Some(plan) = self.books.planner().plan_sweep(id, StreamId(0), Sweep::All) {
                self.books.carry_out(&plan, 0, &mut self.totals.cost);
            }
            if let Some(plan) = self.books.planner().plan_release_spare(id, StreamId(0)) {
                self.books.carry_out(&plan, 0, &mut self.totals.cost);
            }
            self.books.space.set_asleep(id, true);
            // The driver may fail at any step.
            if let Some(mut plan) = plan_sleep(&self.books.space, id, StreamId(0)) {
                plan.steps.truncate(self.rng.usize(..2 * plan.steps.len()));
                self.books.carry_out(&plan, 0, &mut Cost::default());
            }
        }
    }

    fn wake(&mut self) {
        let wanted: Bytes =
            SECOND_POOL.arenas().iter().map(|&id| self.books.space.arena(id).absent_bytes()).sum();
        if wanted > self.books.space.headroom() {
            return;
        }
        for id in SECOND_POOL.arenas() {
            if let Some(plan) = plan_wake(&self.books.space, id, StreamId(0)) {
                self.books.carry_out(&plan, 0, &mut Cost::default());
            }
            self.books.space.set_asleep(id, false);
        }
    }

    fn unpin(&mut self, block: BlockId, stream: StreamId) {
        if self.books.space.born(block).is_none_or(|born| born.stream != stream) {
            self.books.space.use_until_now(block, stream);
        }
        self.books.space.set_pinned(block, false);
    }

    fn free(&mut self, block: BlockId) {
        let (extent, stream) =
            (self.books.space.block(block).extent(), self.books.space.born(block).unwrap().stream);
        let freed = self.books.space.free(block);
        assert_eq!((freed.extent, freed.stream), (extent, stream));
        assert!(
            freed.awaiting
                || ![&self.pinned, &self.held, &self.registered].iter().any(|it| it.contains(&block))
        );
        assert!(self.books.space.timeline().outstanding(stream).is_some());
    }

    fn allocate(&mut self, stream: StreamId) {
        let is_second = self.shape.pools && !self.books.space.arena(SECOND_POOL.large()).is_asleep();
        let pool = PoolId((is_second && self.rng.bool()).into());
        let size = match self.rng.u32(..10) {
            0 | 1 => self.rng.u64(1..MIB),
            2..7 => self.rng.u64(1..16) * MIB,
            7 | 8 => self.rng.u64(1..12) * 4 * MIB,
            _ => self.rng.u64(MIB..5 * CHUNK),
        };
        let ceiling = if self.rng.u32(..8) == 0 { self.books.space.reserved() + CHUNK } else { Bytes::MAX };
        let (arena, may_copy) = (self.books.space.arena_for(pool, size), self.rng.u32(..8) > 0);
        let request = Request { arena, stream, size: round_size(size) };
        let usual = self.books.permissions;
        self.books.permissions = Permissions { ceiling, copy: usual.copy && may_copy, ..usual };
        let flags =
            if self.rng.f64() < self.shape.movable { BlockFlags::MOVABLE } else { BlockFlags::empty() };

        self.totals.requests += 1;
        if self.books.policy.wants_to_consolidate(&self.books.space)
            || self.totals.requests.is_multiple_of(16)
        {
            self.consolidate(request);
        }
        let bound = self.books.planner().upper_bound(pool);
        match self.books.serve(request, &mut self.totals.cost) {
            Some(arena) => {
                assert!(
                    request.size <= bound
                        && self.books.space.reserved() <= ceiling.min(self.shape.rules.capacity)
                );
                self.blocks.push(self.books.space.take(arena, stream, size, flags).unwrap());
                self.books.policy.note_allocation(&self.books.space, request.size);
            }
            None => self.examine_refusal(request),
        }
        self.books.permissions = usual;
    }

    fn consolidate(&mut self, request: Request) {
        let plan = self.books.planner().plan_consolidation(request.stream, request.size);
        if let Some(plan) = &plan {
            let mut cost = Cost::default();
            self.books.carry_out(plan, request.size, &mut cost);
            assert_eq!((cost.created, cost.stream_waits, cost.copies), (0, 0, 0));
        }
        self.books.policy.note_consolidation(&self.books.space, plan.as_ref());
    }

    fn examine_refusal(&mut self, request: Request) {
        let (space, planner, pool) = (&self.books.space, self.books.planner(), request.arena.pool());
        let succeeds = |mut books: Books, request| books.serve(request, &mut Cost::default()).is_some();

        let Permissions { unmap, wait, ceiling, .. } = self.books.permissions;
        let is_estimate = unmap && !wait;
        // Copying is planned by heuristics, which now and then find a larger span and miss a smaller one.
        let is_exact = !is_estimate && !planner.may_copy_in(pool.large());

        let size = planner.available(pool, request.stream);
        assert!(size % ALIGNMENT == 0 && size <= planner.upper_bound(pool));
        assert!(size < request.size || !is_exact, "{size} is available, and {request:?} failed");
        let largest = Request { arena: space.arena_for(pool, size), size, ..request };
        assert!(is_estimate || succeeds(self.books.clone(), largest), "{:?}", self.books.permissions);

        let shortfall = planner.shortfall(request);
        if let Some(bytes) = shortfall.filter(|_| is_exact) {
            let mut larger = self.books.clone();
            larger.permissions.ceiling = space.rules().capacity.min(ceiling) + bytes;
            larger.space.set_capacity(space.rules().capacity.max(larger.permissions.ceiling));
            assert!(succeeds(larger, request), "{bytes} more is not enough");
        }

        let shortage = planner.shortage(pool, request.stream);
        assert_eq!(shortage.live + shortage.awaiting + shortage.free, space.reserved());
        assert_eq!(shortage.stranded, self.stranded(pool));

        self.totals.refusals += 1;
    }

    /// Free bytes in chunks that are not wholly free, counted chunk by chunk.
    fn stranded(&self, pool: PoolId) -> Bytes {
        let arenas = self
            .books
            .space
            .arenas()
            .filter(|(id, it)| !it.is_asleep() && (id.pool() == pool || !it.is_frozen()));
        let in_each_chunk = arenas.flat_map(|(_, arena)| {
            let chunk = arena.chunk_size();
            arena.homes().map(move |(slot, _)| {
                let start = u64::from(slot.0) * chunk;
                let free = arena.spans().filter(|(_, span)| matches!(span.state, State::Free(_)));
                let clip = |offset: u64| offset.clamp(start, start + chunk);
                free.map(|(_, span)| clip(span.extent().end.0) - clip(span.offset.0)).sum::<Bytes>() % chunk
            })
        });
        in_each_chunk.sum()
    }

    fn release(&mut self, stream: StreamId) {
        let (arenas, usual) = ([0, 1, 2, 3].map(ArenaId), self.books.permissions);
        self.books.permissions.wait &= self.rng.bool();
        let goal = self.books.space.reserved().saturating_sub(self.rng.u64(1..6 * CHUNK));
        let next = |books: &Books| {
            books.planner().route_release(&arenas, stream, books.space.reserved().saturating_sub(goal))
        };
        assert_eq!(self.books.follow(0, &mut self.totals.cost, next), None);
        self.books.permissions = usual;
        for id in arenas {
            for range in self.books.space.arena(id).empty_ranges().collect::<Vec<_>>() {
                self.books.space.remove_range(id, range);
            }
        }
    }

    fn gather(&mut self, stream: StreamId) {
        let (arena, may_copy) = (PoolId::DEFAULT.large(), self.rng.u32(..4) > 0);
        let (prices, budget) = (self.shape.rules.prices, self.rng.f64() * 600.0);
        let is_affordable = |cost: &Cost| prices.micros(cost) <= budget;
        let permissions =
            Permissions { copy: self.books.permissions.copy && may_copy, ..self.books.permissions };
        let planner = Planner::new(&self.books.space, &self.books.policy, permissions);
        let Some(gathering) = planner.gatherable(arena, stream, is_affordable) else { return };
        assert!(gathering.size > self.books.space.arena(arena).largest_free(stream));
        let mut cost = Cost::default();
        let next =
            |books: &Books| Planner::new(&books.space, &books.policy, permissions).route_gather(gathering);
        assert_eq!(self.books.follow(gathering.size, &mut cost, next), Some(arena));
        assert!(is_affordable(&cost) && cost.created == 0 && (may_copy || cost.copies == 0), "{cost:?}");
        self.totals.cost += cost;
        self.totals.gathered += gathering.size;
    }

    /// Once everything is let go, every chunk can be given back.
    fn finish(mut self) {
        let (stream, mut cost) = (StreamId(0), Cost::default());
        self.books.permissions = Permissions::ALL;
        std::mem::take(&mut self.blocks).into_iter().for_each(|block| self.free(block));
        std::mem::take(&mut self.pinned).into_iter().for_each(|block| self.unpin(block, stream));
        self.registered.iter().for_each(|&block| self.books.space.set_registered(block, false));
        self.held.iter().for_each(|&block| self.books.space.set_held(block, false));
        assert!(
            self.books.space.timeline().streams().all(|stream| !self
                .books
                .space
                .timeline()
                .has_users(stream))
        );
        if self.books.space.arena(SECOND_POOL.large()).is_frozen() {
            self.books.space.set_frozen(SECOND_POOL, false);
        }
        for id in (0..4).map(ArenaId) {
            if self.books.space.arena(id).is_asleep() {
                if let Some(plan) = plan_sleep(&self.books.space, id, stream) {
                    self.books.carry_out(&plan, 0, &mut cost);
                }
                for mark in self.books.space.timeline().all_outstanding().iter() {
                    self.books.space.finish(mark);
                }
                self.books.space.reset_arena(id);
            }
            self.books.follow(0, &mut cost, |books| books.planner().route_release(&[id], stream, Bytes::MAX));
            let arena = self.books.space.arena(id);
            assert_eq!((arena.held_bytes(), arena.stale_count(), arena.awaiting_bytes()), (0, 0, 0));
        }
        assert_eq!(self.books.space.reserved(), 0);
    }
}
