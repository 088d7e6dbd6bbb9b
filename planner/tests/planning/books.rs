//! Books with a given layout.

use proptest::test_runner::{Config, RngSeed};
use vmheap_planner::check::check;
use vmheap_planner::{
    ArenaId, BlockFlags, BlockId, Bytes, Cost, Extent, Mark, Plan, Policy, Prices, Request, Route, Rules,
    Slot, Slots, Space, State, Step, StreamId,
};

/// Layouts are written in these.
pub const UNIT: Bytes = 4 << 20;
pub const CHUNK: Bytes = 4 * UNIT;
pub const LARGE: ArenaId = ArenaId(1);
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
    Request { arena: LARGE, stream: OURS, size, ceiling: Bytes::MAX, may_copy: true }
}

/// Checks a plan and enters it, as the heap does.
pub fn carry_out(space: &mut Space, plan: &Plan, room: Bytes, cost: &mut Cost) {
    check(space, plan, room).unwrap();
    *cost += plan.cost(space.arena(plan.arena).chunk_size());
    space.charge(plan);
    cost.moved_blocks += space.rehearse(plan);
    space.validate().unwrap();
}

/// Follows routes to their end. Returns the arena in which they left `room`, if they did.
pub fn follow(
    space: &mut Space,
    room: Bytes,
    cost: &mut Cost,
    next: impl Fn(&Space) -> Route,
) -> Option<ArenaId> {
    for _ in 0..64 {
        match next(space) {
            Route::Room(plan) => {
                carry_out(space, &plan, room, cost);
                return Some(plan.arena);
            }
            Route::Prepare(plan) => carry_out(space, &plan, 0, cost),
            Route::HostWait(marks) => {
                assert!(!space.capturing && !marks.is_empty());
                for mark in marks.iter() {
                    assert!(!space.timeline.is_finished(mark), "a wait for nothing");
                    cost.host_waits += 1;
                    space.finish(mark);
                }
            }
            Route::Exhausted => return None,
        }
    }
    panic!("the routes go round in circles");
}

/// Returns the arena in which the hot path then serves the request, if any.
pub fn make_room(space: &mut Space, request: Request, cost: &mut Cost) -> Option<ArenaId> {
    if space.arena(request.arena).largest_free(request.stream) >= request.size {
        return Some(request.arena);
    }
    let copies = cost.copies;
    let found = follow(space, request.size, cost, |space| space.route(request));
    assert!(found.is_some() || cost.copies == copies, "blocks moved in vain");
    found
}

#[derive(Clone)]
pub struct Books {
    pub space: Space,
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
        Self::with_policy(parts, Policy::new(0.0))
    }

    pub fn with_policy(parts: &[(Kind, Bytes)], policy: Policy) -> Self {
        let (mut end, mut slots, mut blocks) = (0, Vec::new(), Vec::new());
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
        let mut space = Space::new(rules(slots.len() as u64 * CHUNK), policy);
        assert_eq!([space.add_stream(), space.add_stream()], [OURS, THEIRS]);
        space.open_arena(LARGE, (slots.len() as u32 * 8).max(end.div_ceil(CHUNK) as u32));
        for slot in slots {
            space.rehearse(&plan(&[
                Step::Create,
                Step::Map { slot, twin: None },
                Step::Settle(Slots::at(slot, 1)),
            ]));
        }
        let take =
            |(extent, flags): (Extent, _)| space.take_at(LARGE, OURS, extent.start, extent.size(), flags);
        let blocks = blocks.into_iter().map(take).collect();
        Self { space, blocks }
    }

    /// What it costs to make room for `size`.
    pub fn make_room(&mut self, size: Bytes) -> Option<Cost> {
        let mut cost = Cost::default();
        make_room(&mut self.space, request(size), &mut cost).map(|_| cost)
    }

    /// Has the other stream use some free units, and returns that work.
    pub fn use_elsewhere(&mut self, start: u64, count: u64) -> Mark {
        self.space.share();
        self.space.apply(LARGE, THEIRS, &Step::Claim(units(start, count)));
        let block = self.space.take_at(LARGE, THEIRS, start * UNIT, count * UNIT, BlockFlags::empty());
        self.space.free(block);
        self.space.timeline.close(THEIRS)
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
    Extent::at(start * UNIT, count * UNIT)
}
