//! What all handles to one heap share, and the lock around its books.
//!
//! Everything but the hot path runs in a [`Session`]. A session never waits for the device or calls
//! the user's code with the lock held: it lets go around waits, and speaks when it ends.

mod address_range;
mod allocate;
mod blocks;
mod capture;
mod checkpoint;
mod compact;
mod earmark;
mod execute;
mod explain;
mod fences;
mod hot;
mod inspect;
mod outbox;
mod pools;
mod room;
mod sleep;
mod streams;

use parking_lot::{Condvar, Mutex, MutexGuard};
use vmheap_planner::{Cost, Policy, PoolId, Space};

use self::address_range::AddressRange;
use self::capture::Graphs;
pub(crate) use self::checkpoint::SavedBlock;
use self::earmark::Earmark;
use self::explain::Refusal;
pub(crate) use self::hot::{Asker, Grant};
use self::outbox::Outbox;
use self::pools::PoolRecord;
use self::streams::Streams;
use crate::compaction::{Budget, Compaction};
use crate::config::Config;
use crate::driver::fork::Process;
use crate::driver::{Device, Driver};
use crate::error::{DriverError, Error, Result};
use crate::stats::{Counter, Ledger};
use crate::stream::Stream;

pub(crate) struct Engine {
    books: Mutex<Books>,
    pub(crate) ledger: Ledger,
    gates: Gates,
    process: Process,
    pub(crate) default_stream: Stream,
    /// Signalled when a wait for the whole device, a sleep or a wake ends.
    calm: Condvar,
    pub(crate) config: Config,
    pub(crate) device: Device,
    pub(crate) driver: Box<dyn Driver>,
}

/// What lets the predictor say no without the lock.
#[derive(Debug, Default)]
struct Gates {
    /// How many reasons there are not to compact: the flag, guards, and open captures.
    shut: Counter,
    reserved: Counter,
    allocated: Counter,
}

struct Books {
    space: Space,
    streams: Streams,
    /// By arena.
    ranges: Vec<AddressRange>,
    /// By pool.
    pools: Vec<PoolRecord>,
    graphs: Graphs,
    outbox: Outbox,
    /// There is no listener, capture or lost context, so the hot path has nothing else to do.
    plain: bool,
    /// The id of the stream that allocated last, if `plain`; else 0, which is no stream's.
    hot_stream: u64,
    lost: Option<DriverError>,
    /// The capacity before any memory fraction.
    full_capacity: u64,
    /// Sessions that have let go of the lock for a while.
    absent: u32,
    /// Sessions that rely on no capture beginning while they have let go of the lock.
    device_waits: u32,
    refusal: Option<Refusal>,
    earmark: Option<Earmark>,
    /// Numbers for batches, pools, graphs and listeners.
    serial: u64,
    cost: Cost,
    events_recorded: u64,
}

impl Books {
    fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }
}

/// One call's hold on the books.
struct Session<'a> {
    engine: &'a Engine,
    books: MutexGuard<'a, Books>,
    /// The work of this call alone, since others may run while it waits.
    spent: Cost,
    events_recorded: u64,
    budget: Budget,
    /// The asker's stream will last, so blocks can be moved on it and then belong to it.
    may_adopt_blocks: bool,
    /// Logged when the lock is gone, since a `tracing` subscriber is the user's code.
    compaction: Option<Box<Compaction>>,
}

impl Engine {
    pub(crate) fn new(driver: Box<dyn Driver>, default_stream: Stream, config: Config) -> Result<Self> {
        let device = driver.device();
        let rules = config.rules(device)?;
        let books = Books {
            space: Space::new(rules, Policy::new(config.slack_ratio)),
            streams: Streams::default(),
            ranges: vec![AddressRange::default(), AddressRange::default()],
            pools: vec![PoolRecord::new(0)],
            graphs: Graphs::default(),
            outbox: Outbox::default(),
            plain: true,
            hot_stream: 0,
            lost: None,
            full_capacity: rules.capacity,
            absent: 0,
            device_waits: 0,
            refusal: None,
            earmark: None,
            serial: 0,
            cost: Cost::default(),
            events_recorded: 0,
        };
        let engine = Self {
            books: Mutex::new(books),
            ledger: Ledger::default(),
            gates: Gates::default(),
            process: Process::current(),
            default_stream,
            calm: Condvar::new(),
            config,
            device,
            driver,
        };
        engine.gates.shut.set((!engine.config.enable_compact).into());
        engine.session(|session| {
            session.set_capacity(rules.capacity);
            session.register(&engine.default_stream)?;
            session.open_pool(PoolId::DEFAULT)?;
            session.pre_allocate()
        })?;
        Ok(engine)
    }

    /// The lock, for a look that changes nothing.
    #[inline]
    fn lock(&self) -> Result<MutexGuard<'_, Books>> {
        if self.process.is_current() { Ok(self.books.lock()) } else { Err(Error::Forked) }
    }

    /// Runs a call that needs a working device.
    fn session<T>(&self, call: impl FnOnce(&mut Session) -> Result<T>) -> Result<T> {
        self.bookkeeping(|session| {
            session.ensure_alive()?;
            call(session)
        })
    }

    /// Runs a call that must go through even if the context is lost.
    fn bookkeeping<T>(&self, call: impl FnOnce(&mut Session) -> Result<T>) -> Result<T> {
        let mut books = self.lock()?;
        books.refusal = None;
        self.resume(books, call)
    }

    /// Goes on under a lock that the hot path took.
    fn resume<T>(
        &self,
        books: MutexGuard<'_, Books>,
        call: impl FnOnce(&mut Session) -> Result<T>,
    ) -> Result<T> {
        let mut session = Session {
            engine: self,
            books,
            spent: Cost::default(),
            events_recorded: 0,
            budget: Budget::default(),
            may_adopt_blocks: true,
            compaction: None,
        };
        let result = call(&mut session);
        if let Err(error) = &result {
            session.note_if_lost(error);
        }
        session.end();
        result
    }

    /// Counts one more, or one fewer, `no_compact` guard. Taking the lock lets a copy under way end first.
    pub(crate) fn set_guarded(&self, guarded: bool) {
        let _ = self.bookkeeping(|session| {
            session.shut_gate(guarded);
            Ok(())
        });
    }

    pub(crate) fn set_memory_fraction(&self, fraction: f64) -> Result<()> {
        if !(0.0..=1.0).contains(&fraction) {
            return Err(Error::InvalidArgument(format!("a memory fraction is from 0 to 1, not {fraction}")));
        }
        self.session(|session| {
            let share = (self.device.total_bytes as f64 * fraction) as u64;
            session.set_capacity(share.min(session.books.full_capacity));
            Ok(())
        })
    }

    pub(crate) fn new_stream(&self) -> Result<Stream> {
        self.session(|_| self.driver.new_stream())
    }

    pub(crate) fn add_peer(&self, peer: u32) -> Result<()> {
        self.session(|session| {
            let Books { space, ranges, .. } = &*session.books;
            let mappings = space.arenas().flat_map(|(id, arena)| ranges[id.index()].mappings(arena));
            self.driver
                .add_peer(peer, &mappings.map(|(address, size, _)| (address, size)).collect::<Vec<_>>())
        })
    }
}

impl Session<'_> {
    fn ensure_alive(&self) -> Result<()> {
        self.books.lost.clone().map_or(Ok(()), |cause| Err(Error::ContextLost(cause)))
    }

    fn note_if_lost(&mut self, error: &Error) {
        if let Error::ContextLost(cause) = error {
            self.books.lost.get_or_insert_with(|| cause.clone());
        }
    }

    /// For work that can be left for later: only a lost context is worth remembering.
    fn tolerate<T>(&mut self, result: Result<T>) -> Option<T> {
        result.inspect_err(|error| self.note_if_lost(error)).ok()
    }

    /// Lets go of the lock around `wait`. The books may have changed in any way afterwards.
    fn unlocked<T>(&mut self, wait: impl FnOnce() -> T) -> T {
        self.choose_path();
        self.books.absent += 1;
        let result = MutexGuard::unlocked(&mut self.books, wait);
        self.books.absent -= 1;
        self.books.refusal = None;
        result
    }

    fn spend(&mut self, cost: Cost) {
        self.spent += cost;
        self.books.cost += cost;
    }

    fn shut_gate(&mut self, shut: bool) {
        let reasons = &self.engine.gates.shut;
        reasons.set(if shut { reasons.get() + 1 } else { reasons.get() - 1 });
    }

    fn may_copy(&self) -> bool {
        self.engine.gates.shut.get() == 0 && self.may_adopt_blocks
    }

    fn set_capacity(&mut self, capacity: u64) {
        let (reserved, allocated) = self.engine.config.thresholds(capacity);
        self.books.space.rules.capacity = capacity;
        self.engine.gates.reserved.set(reserved);
        self.engine.gates.allocated.set(allocated);
    }

    /// Tells the hot path whether it may run.
    fn choose_path(&mut self) {
        let books = &mut *self.books;
        books.plain = books.lost.is_none() && !books.space.capturing && !books.outbox.is_heard();
        books.hot_stream = if books.plain { books.streams.current_id() } else { 0 };
    }

    fn end(mut self) {
        self.choose_path();
        self.deliver();
        drop(self.books);
        if let Some(compaction) = self.compaction {
            tracing::info!(cause = ?compaction.cause, fits = compaction.fits, "compaction {compaction}");
        }
    }
}

impl Drop for Engine {
    /// Gives everything back, once the device is done with it. Whatever the driver says, this is silent.
    fn drop(&mut self) {
        let _ = self.bookkeeping(|session| {
            session.books.outbox = Outbox::default();
            let waited = session
                .settle_debts()
                .and_then(|()| session.host_wait(&session.books.space.timeline.all_outstanding()));
            // If the host cannot tell that the work has finished, the memory is better leaked.
            waited.or_else(|_| self.driver.synchronize())?;
            let Books { space, ranges, .. } = &mut *session.books;
            space.arenas().for_each(|(id, arena)| ranges[id.index()].dismantle(&*self.driver, arena));
            Ok(())
        });
    }
}
