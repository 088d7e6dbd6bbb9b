//! What all handles to one heap share, and the lock around its books.
//!
//! `hot`, `predict` and `inspect` work under the bare lock. The other modules each add one job to a
//! [`Session`].

mod allocate;
mod batch;
mod blocks;
mod capture;
mod checkpoint;
mod compact;
mod debts;
mod earmark;
mod execute;
mod explain;
mod fences;
mod hot;
mod inspect;
mod keep;
mod ledger;
mod outbox;
mod pools;
mod predict;
mod room;
mod session;
mod site;
mod sleep;
mod streams;
mod trim;
mod waits;

use parking_lot::{Condvar, Mutex, MutexGuard};
use vmheap_planner::{Cost, Policy, PoolId, Space};

use self::capture::Graphs;
pub(crate) use self::checkpoint::SavedBlock;
use self::debts::Debts;
use self::earmark::Earmark;
use self::explain::Refusal;
pub(crate) use self::hot::{Asker, Grant};
use self::ledger::{Counter, Ledger};
use self::outbox::Outbox;
use self::pools::PoolRecord;
use self::session::Session;
use self::streams::Streams;
use crate::config::Config;
use crate::device::Device;
use crate::driver::Driver;
use crate::driver::address_range::AddressRange;
use crate::driver::fork::Process;
use crate::error::{DriverError, Error, Result};
use crate::stream::Stream;

pub(crate) struct Engine {
    books: Mutex<Books>,
    pub(crate) ledger: Ledger,
    gates: Gates,
    process: Process,
    pub(crate) default_stream: Stream,
    /// Signalled when a wait for the whole device, a sleep or a wake ends.
    calm: Condvar,
    config: Config,
    pub(crate) device: Device,
    driver: Box<dyn Driver>,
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
    debts: Debts,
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
            debts: Debts::default(),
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
        self.session(|_| Stream::on(&*self.driver))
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

impl Drop for Engine {
    /// Gives everything back, once the device is done with it. Whatever the driver says, this is silent.
    fn drop(&mut self) {
        let _ = self.bookkeeping(|session| {
            session.books.outbox = Outbox::default();
            let waited = session
                .pay_debts()
                .and_then(|()| session.host_wait(&session.books.space.timeline.all_outstanding()));
            // If the host cannot tell that the work has finished, the memory is better leaked.
            waited.or_else(|_| self.driver.synchronize())?;
            let Books { space, ranges, .. } = &mut *session.books;
            space.arenas().for_each(|(id, arena)| ranges[id.index()].dismantle(&*self.driver, arena));
            Ok(())
        });
    }
}
