//! Sleep and wake. The books stay as they are; only the chunks behind them leave the device.
//!
//! Each chunk's progress is kept, so either can stop at a driver failure and be taken up again.

use vmheap_planner::{ArenaId, Cost, Marks, PoolId, State};

use super::pools::Phase;
use super::site::{Client, Poll, Site};
use super::trim::JANITOR;
use super::{Engine, Session};
use crate::device::Backend;
use crate::driver::address_range::Still;
use crate::error::{Error, Result};
use crate::event::EventKind;

/// What blocks held when their pool went to sleep.
#[derive(Debug, Default)]
pub(super) struct Contents(Vec<(Still, Vec<u8>)>);

impl Engine {
    pub(crate) fn sleep(&self, pool: PoolId, save: bool) -> Result<()> {
        if pool == PoolId::DEFAULT {
            return Err(Error::InvalidArgument(
                "the default pool cannot sleep; allocate from a pool of your own".into(),
            ));
        }
        self.session(|session| {
            session.await_turn(pool, "put a pool to sleep")?;
            if session.books.pools[pool.index()].is_awake() {
                session.keeping_captures_out(|session| session.doze(pool, save))?;
            }
            session.withdraw(pool)
        })
    }

    pub(crate) fn wake(&self, pool: PoolId) -> Result<()> {
        self.session(|session| {
            session.await_turn(pool, "wake a pool")?;
            let phase = &mut session.books.pools[pool.index()].phase;
            let contents = match std::mem::replace(phase, Phase::Stirring) {
                Phase::Asleep(contents) => contents,
                awake => {
                    *phase = awake;
                    return Ok(());
                }
            };
            session.keeping_captures_out(|session| {
                let woken = session.bring_back(pool, &contents);
                if woken.is_ok() {
                    session.books.pools[pool.index()].phase = Phase::Awake;
                    session.books.space.set_frozen(pool, false);
                    session.emit_for(EventKind::Wake, None, pool, 0);
                } else {
                    session.books.pools[pool.index()].phase = Phase::Asleep(contents);
                    let withdrawn = session.withdraw(pool);
                    session.tolerate(withdrawn);
                }
                woken
            })
        })
    }

    pub(crate) fn is_asleep(&self, pool: PoolId) -> bool {
        self.lock().is_ok_and(|books| !books.pools[pool.index()].is_awake())
    }
}

impl Session<'_> {
    /// Waits for another thread's sleep or wake of the same pool to end.
    fn await_turn(&mut self, pool: PoolId, purpose: &'static str) -> Result<()> {
        while matches!(self.books.pools[pool.index()].phase, Phase::Stirring) {
            self.engine.calm.wait(&mut self.books);
        }
        if self.books.space.capturing { Err(Error::CaptureOpen(purpose)) } else { Ok(()) }
    }

    /// Closes the pool and saves it. If this fails, the pool is awake.
    fn doze(&mut self, pool: PoolId, save: bool) -> Result<()> {
        if pool.arenas().iter().any(|&id| self.books.space.arena(id).has_pins()) {
            return Err(Error::InvalidArgument(
                "a pool cannot sleep while one of its blocks is pinned".into(),
            ));
        }
        self.books.pools[pool.index()].phase = Phase::Stirring;
        let quiet = self.quiesce(pool);
        // From here its chunks stay where they are: no other arena borrows them, and no trim takes them.
        self.books.space.set_frozen(pool, true);
        match quiet.and_then(|()| if save { self.save(pool) } else { Ok(Contents::default()) }) {
            Ok(contents) => {
                self.books.pools[pool.index()].phase = Phase::Asleep(contents);
                self.emit_for(EventKind::Sleep, None, pool, 0);
                Ok(())
            }
            Err(error) => {
                self.books.space.set_frozen(pool, false);
                self.books.pools[pool.index()].phase = Phase::Awake;
                Err(error)
            }
        }
    }

    /// Leaves the pool with no unfinished work, and with no chunk or mapping that it can do without.
    fn quiesce(&mut self, pool: PoolId) -> Result<()> {
        // Replays of graphs are work that the heap never sees.
        self.wait_for_device()?;
        self.host_wait(&self.uses_by_peers(pool))?;
        self.shed(&pool.arenas(), u64::MAX, false)?;
        // During any wait, another arena may borrow more chunks. So both are swept after the last.
        loop {
            let waits = pool.arenas().map(|arena| self.books.space.stale_waits(arena));
            let waits: Marks = waits.iter().flat_map(Marks::iter).collect();
            if waits.is_empty() {
                return pool.arenas().into_iter().try_for_each(|arena| self.sweep(arena, JANITOR, true));
            }
            self.host_wait(&waits)?;
        }
    }

    /// The work that a wait for this device has left, which includes all that peers do with the pool.
    fn uses_by_peers(&self, pool: PoolId) -> Marks {
        let space = &self.books.space;
        let ties = pool.arenas().map(|id| space.arena(id)).into_iter().flat_map(|arena| {
            let live = arena.spans().filter(|(_, span)| matches!(span.state, State::Live { .. }));
            live.filter_map(|(_, span)| arena.ties(span))
        });
        let recorded = ties.flat_map(|ties| &ties.uses).filter(|it| it.until_freed);
        let recorded = recorded.filter(|it| !self.is_here(self.books.streams.get(it.stream)));
        let mut marks = space.timeline.all_outstanding();
        marks.extend(recorded.map(|it| space.timeline.now(it.stream)));
        marks
    }

    fn save(&mut self, pool: PoolId) -> Result<Contents> {
        let (engine, books) = (self.engine, &*self.books);
        if engine.device.backend == Backend::Sim {
            return Ok(Contents::default());
        }
        let extents = pool.arenas().into_iter().flat_map(|id| {
            let used = books
                .space
                .arena(id)
                .spans()
                .filter(|(_, it)| matches!(it.state, State::Live { .. } | State::Awaiting { .. }));
            used.map(move |(_, span)| books.ranges[id.index()].still(span.extent()))
        });
        let extents: Vec<_> = extents.collect();
        self.unlocked(|| {
            let queue = engine.driver.new_queue()?;
            let saved = extents.into_iter().map(|still| {
                let (size, mut bytes) = (still.size() as usize, Vec::new());
                let no_room = |_| {
                    Error::InvalidArgument(format!("the host has no memory to save a block of {size} bytes"))
                };
                bytes.try_reserve_exact(size).map_err(no_room)?;
                bytes.resize(size, 0);
                still.read(&*engine.driver, 0, &mut bytes, &queue).map(|()| (still, bytes))
            });
            saved.collect::<Result<_>>().map(Contents)
        })
    }

    /// Takes a sleeping pool's chunks off the device. Its capacity is free once they are all gone.
    pub(super) fn withdraw(&mut self, pool: PoolId) -> Result<()> {
        let (driver, ledger) = (&*self.engine.driver, &self.engine.ledger);
        for id in pool.arenas() {
            let size = self.books.space.arena(id).chunk_size();
            for (slot, chunk) in self.books.space.arena(id).homes().collect::<Vec<_>>() {
                let range = &mut self.books.ranges[id.index()];
                if !range.is_dormant(chunk) {
                    range.unmap(driver, slot, size)?;
                    range.set_dormant(chunk, true);
                    self.spend(Cost { unmapped: 1, ..Cost::default() });
                    self.emit_chunk(EventKind::Unmap, id, Some(slot));
                }
                let range = &mut self.books.ranges[id.index()];
                if range.exists(chunk) {
                    range.release(driver, Some(chunk), size)?;
                    ledger.reserved.subtract(size);
                    self.spend(Cost { released: 1, ..Cost::default() });
                    self.emit_chunk(EventKind::Release, id, None);
                }
            }
            self.books.space.set_asleep(id, true);
        }
        Ok(())
    }

    fn bring_back(&mut self, pool: PoolId, contents: &Contents) -> Result<()> {
        let engine = self.engine;
        let arenas = pool.arenas().map(|id| self.books.space.arena(id));
        let wanted: u64 =
            arenas.iter().filter(|arena| arena.is_asleep()).map(|arena| arena.held_bytes()).sum();
        let others: Vec<ArenaId> =
            self.books.space.arenas().map(|(id, _)| id).filter(|id| id.pool() != pool).collect();
        let mut client = Client::new(PoolId::DEFAULT, JANITOR, Default::default());

        self.pay_debts()?;
        self.poll(Poll::All)?;
        if wanted <= self.books.space.upper_bound(pool) {
            self.shed(&others, wanted, true)?;
        }
        if wanted <= self.books.space.headroom() {
            pool.arenas().into_iter().for_each(|id| self.books.space.set_asleep(id, false));
            // If the driver refuses, somebody else holds memory, and all that the heap can spare must go.
            let is_backed = self.back(pool)? || {
                self.shed(&others, u64::MAX, true)?;
                self.back(pool)?
            };
            if is_backed {
                return self.unlocked(|| {
                    let queue = engine.driver.new_queue()?;
                    contents
                        .0
                        .iter()
                        .try_for_each(|(still, bytes)| still.write(&*engine.driver, 0, bytes, &queue))
                });
            }
            client.ceiling = engine.ledger.reserved.get();
            self.withdraw(pool)?;
        }
        let oom = self.explain(&client, &[wanted]);
        self.books.refusal = None;
        Err(Error::OutOfMemory(oom))
    }

    /// Creates all the chunks that the pool lacks, and then maps them. Returns false if the driver refuses one.
    fn back(&mut self, pool: PoolId) -> Result<bool> {
        let (driver, ledger) = (&*self.engine.driver, &self.engine.ledger);
        let of_arena = |id| self.books.space.arena(id).homes().map(move |(slot, chunk)| (id, slot, chunk));
        let homes: Vec<_> = pool.arenas().into_iter().flat_map(of_arena).collect();
        for &(id, _, chunk) in &homes {
            let size = self.books.space.arena(id).chunk_size();
            let range = &mut self.books.ranges[id.index()];
            if !range.exists(chunk) {
                match range.create(driver, chunk, size) {
                    Err(Error::Driver(error)) if error.is_out_of_memory() => return Ok(false),
                    created => created?,
                }
                ledger.reserve(size);
                self.spend(Cost { created: 1, created_bytes: size, ..Cost::default() });
                self.emit_chunk(EventKind::Reserve, id, None);
            }
        }
        for &(id, slot, chunk) in &homes {
            let size = self.books.space.arena(id).chunk_size();
            let range = &mut self.books.ranges[id.index()];
            if range.is_dormant(chunk) {
                range.map(driver, slot, Some(chunk), size)?;
                range.set_dormant(chunk, false);
                self.spend(Cost { mapped: 1, mapped_bytes: size, ..Cost::default() });
                self.emit_chunk(EventKind::Map, id, Some(slot));
            }
        }
        Ok(true)
    }
}
