//! Books with a given layout.

use proptest::test_runner::{Config, RngSeed};
use vmheap_planner::check::check;
use vmheap_planner::{
    ArenaId, BlockFlags, BlockId, Bytes, Cost, Extent, Mark, Offset, Permissions, Plan, Planner, Policy,
    PoolId, Prices, Request, Route, Rules, Slot, Slots, Space, State, Step, StreamId,
};

/// Layouts are written in these.
pub const UNIT: Bytes = 4 << 20;
pub const CHUNK: Bytes = 4 * UNIT;
pub const LARGE: ArenaId = ArenaId(1);
pub const SMALL: ArenaId = ArenaId(0);
pub const OURS: StreamId = StreamId(0);
pub const THEIRS: StreamId = StreamId(1);

/// A fixed seed and `cases` cases. To hunt for bugs, set `PROPTEST_CASES` and `PROPTEST_RNG_SEED`.
pub fn trials(cases: u32) -> Config {
    let is_set = |name| std::env::var_os(name).is_some();
    let from_env = Config::default();
    Config {
        cases: if is_set("PROPTEST_CASES") { from_env.cases } else { cases },
        rng_seed: if is_set("PROPTEST_RNG_SEED") { from_env.rng_seed } else { RngSeed::Fixed(1) },
        failure_persistence: None,
        ..from_env
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Fixed,
    Movable,
    Free,
    Gap,
}

pub fn plan(steps: &[Step]) -> Plan {
    Plan { arena: LARGE, stream: OURS, steps: steps.to_vec() }
}

/// From words such as `U2 M1 F1 G4`: fixed, movable, free and gap, in units.
pub fn parse(text: &str) -> Vec<(Kind, Bytes)> {
    let part = |word: &str| {
        let kinds = [('U', Kind::Fixed), ('M', Kind::Movable), ('F', Kind::Free), ('G', Kind::Gap)];
        let (_, kind) = kinds.into_iter().find(|it| word.starts_with(it.0)).unwrap();
        (kind, word[1..].parse::<u64>().unwrap() * UNIT)
    };
    text.split_whitespace().map(part).collect()
}

pub fn rules(capacity: Bytes) -> Rules {
    Rules {
        capacity,
        small_chunk: 2 << 20,
        large_chunk: CHUNK,
        small_limit: 0,
        remap: true,
        late_unmap: true,
        prices: Prices::default(),
    }
}

pub fn request(size: Bytes) -> Request {
    Request { arena: LARGE, stream: OURS, size }
}

/// What a heap keeps for the planner.
#[derive(Clone)]
pub struct Books {
    pub space: Space,
    pub policy: Policy,
    pub permissions: Permissions,
    /// By address, when they were made.
    pub blocks: Vec<BlockId>,
}

impl Books {
    pub fn drawn(text: &str) -> Self {
        Self::new(&parse(text))
    }

    /// A full device with eight times as many addresses. Gaps are whole chunks, and the rest of the last
    /// chunk is free.
    pub fn new(parts: &[(Kind, Bytes)]) -> Self {
        Self::with_rules(parts, |_| {})
    }

    /// A full device with thousands of fixed blocks, after the given parts.
    pub fn crowded(parts: &[(Kind, Bytes)]) -> Self {
        Self::new(&[parts, &[(Kind::Fixed, CHUNK / 4096); 4096]].concat())
    }

    pub fn empty(rules: Rules) -> Self {
        Self {
            space: Space::new(rules),
            policy: Policy::new(0.0),
            permissions: Permissions::ALL,
            blocks: Vec::new(),
        }
    }

    pub fn with_rules(parts: &[(Kind, Bytes)], change: impl FnOnce(&mut Rules)) -> Self {
        let (mut end, mut slots, mut blocks) = (Offset::ZERO, Vec::new(), Vec::new());
        for &(kind, size) in parts {
            let extent = Extent::at(end, size);
            end = extent.end;
            slots.extend(extent.touched_slots(CHUNK).iter().filter(|_| kind != Kind::Gap));
            match kind {
                Kind::Fixed => blocks.push((extent, BlockFlags::empty())),
                Kind::Movable => blocks.push((extent, BlockFlags::MOVABLE)),
                Kind::Free | Kind::Gap => {}
            }
        }
        slots.dedup();
        let mut rules = rules(slots.len() as u64 * CHUNK);
        change(&mut rules);
        let mut books = Self::empty(rules);
        let space = &mut books.space;
        assert_eq!([space.add_stream(), space.add_stream()], [OURS, THEIRS]);
        space.add_range(LARGE, (slots.len() as u32 * 8).max(end.0.div_ceil(CHUNK) as u32));
        for slot in slots {
            space.apply_all(&plan(&[
                Step::Create,
                Step::Map { slot, source: None },
                Step::Settle(Slots::at(slot, 1)),
            ]));
        }
        let take =
            |(extent, flags): (Extent, _)| space.take_at(LARGE, OURS, extent.start, extent.size(), flags);
        books.blocks = blocks.into_iter().map(take).collect();
        books
    }

    pub fn planner(&self) -> Planner<'_> {
        Planner::new(&self.space, &self.policy, self.permissions)
    }

    /// A copy with other permissions.
    pub fn with(&self, permissions: Permissions) -> Self {
        Self { permissions, ..self.clone() }
    }

    pub fn add_capacity(&mut self, bytes: Bytes) {
        self.space.set_capacity(self.space.rules().capacity + bytes);
    }

    /// Gives an arena a new range of `count` idle chunks, and raises the capacity by as much.
    pub fn add_free_chunks(&mut self, arena: ArenaId, count: u32) {
        let range = self.space.add_range(arena, count);
        self.add_capacity(u64::from(count) * self.space.arena(arena).chunk_size());
        let mut steps =
            Vec::from_iter(range.iter().flat_map(|slot| [Step::Create, Step::Map { slot, source: None }]));
        steps.push(Step::Settle(range));
        self.space.apply_all(&Plan { arena, stream: OURS, steps });
    }

    /// Gives an arena a chunk with no address, and raises the capacity by as much.
    pub fn add_spare_chunk(&mut self, arena: ArenaId) {
        self.add_capacity(self.space.arena(arena).chunk_size());
        self.space.apply(arena, OURS, &Step::Create);
    }

    pub fn add_pool(&mut self) -> PoolId {
        let pool = PoolId(self.space.arenas().len() as u32 / 2);
        self.space.add_pool();
        pool
    }

    /// Moves the free chunk at slot `from` to slot `to`, which leaves `from` stale.
    pub fn remap(&mut self, from: u32, to: u32) {
        let map = Step::Map { slot: Slot(to), source: Some(Slot(from)) };
        self.space.apply_all(&plan(&[map, Step::Vacate(slots(from, 1)), Step::Settle(slots(to, 1))]));
    }

    /// Checks a plan and enters it, as the heap does.
    pub fn carry_out(&mut self, plan: &Plan, room: Bytes, cost: &mut Cost) {
        assert_eq!(
            check(&self.space, self.permissions, plan, room),
            Ok(()),
            "{:?}: {plan:?}",
            self.permissions
        );
        let maps = plan.steps.iter().filter_map(|step| match *step {
            Step::Map { slot, .. } => Some(slot),
            _ => None,
        });
        let copies = plan.steps.iter().any(|step| matches!(step, Step::Shift { .. }));
        assert!(copies || maps.is_sorted(), "mappings are in order: {plan:?}");
        *cost += plan.cost(self.space.arena(plan.arena).chunk_size());
        self.policy.note_plan(&self.space, plan);
        cost.moved_blocks += self.space.apply_all(plan);
        self.space.validate().unwrap();
    }

    /// Follows routes to their end. Returns the arena in which they left `room`, if they did.
    pub fn follow(&mut self, room: Bytes, cost: &mut Cost, next: impl Fn(&Self) -> Route) -> Option<ArenaId> {
        for _ in 0..64 {
            match next(self) {
                Route::Room(plan) => {
                    self.carry_out(&plan, room, cost);
                    return Some(plan.arena);
                }
                Route::Prepare(plan) => self.carry_out(&plan, 0, cost),
                Route::PrepareAll(plans) => {
                    assert!(plans.is_sorted_by(|a, b| a.arena < b.arena));
                    for plan in &plans {
                        self.carry_out(plan, 0, cost);
                    }
                }
                Route::Extend { arena, slots } => {
                    assert!(self.permissions.extend);
                    self.space.add_range(arena, slots);
                }
                Route::HostWait(marks) => {
                    assert!(self.permissions.wait && !marks.is_empty());
                    for mark in marks.iter() {
                        assert!(!self.space.timeline().is_finished(mark), "a wait for nothing");
                        cost.host_waits += 1;
                        self.space.finish(mark);
                    }
                }
                Route::Exhausted => return None,
            }
        }
        panic!("the routes go round in circles");
    }

    /// Returns the arena in which the hot path then serves the request, if any.
    pub fn serve(&mut self, request: Request, cost: &mut Cost) -> Option<ArenaId> {
        if self.space.arena(request.arena).largest_free(request.stream) >= request.size {
            return Some(request.arena);
        }
        let copies = cost.copies;
        let found = self.follow(request.size, cost, |books| books.planner().route(request));
        assert!(found.is_some() || cost.copies == copies, "blocks moved in vain");
        found
    }

    /// What it costs to make room for `size`.
    pub fn make_room(&mut self, size: Bytes) -> Option<Cost> {
        let mut cost = Cost::default();
        self.serve(request(size), &mut cost).map(|_| cost)
    }

    /// Has the other stream use some free units, and returns that work.
    pub fn use_elsewhere(&mut self, start: u64, count: u64) -> Mark {
        self.space.set_shared(true);
        self.space.apply(LARGE, THEIRS, &Step::Claim(units(start, count)));
        let block =
            self.space.take_at(LARGE, THEIRS, Offset(start * UNIT), count * UNIT, BlockFlags::empty());
        self.space.free(block);
        self.space.close_epoch(THEIRS)
    }

    pub fn free_spans(&self) -> Vec<Extent> {
        let spans = self.space.arena(LARGE).spans().map(|(_, span)| span);
        spans.filter(|span| matches!(span.state, State::Free(_))).map(|span| span.extent()).collect()
    }
}

pub fn slots(start: u32, count: u32) -> Slots {
    Slots::at(Slot(start), count)
}

pub fn units(start: u64, count: u64) -> Extent {
    Extent::at(Offset(start * UNIT), count * UNIT)
}
