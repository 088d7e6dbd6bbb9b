//! Pool routing: deciding which pool an allocation goes to, for a framework whose allocations name none.
//!
//! The framework names its pools, and counts their *users*: a pool lives until the last one releases it.
//! A *route* sends allocations to a pool from its `begin` to its `end`, if its filter takes them. The newest
//! route that takes an allocation wins. Beginning a route adds a user, and ending it does not remove one,
//! because a captured graph needs its pool long after the capture.
//!
//! # Failed captures
//!
//! When a capture fails, PyTorch 2.11 neither ends its route nor releases its pool. The heap would stay in
//! the capture for ever, and the pool's memory would be lost. So the router watches the stream itself:
//!
//! ```text
//!            the stream stops capturing               its thread makes another call, or exits
//! Capturing ────────────────────────────► Unconfirmed ───────────────────────────────────────► failed
//!     │ end                                    │ end                                              │ trim, or
//!     ▼                                        ▼                                                  ▼ out of memory
//!  the pool keeps the graph                 the same                        the capture's use of the pool is released
//! ```
//!
//! A capture that succeeds is `Unconfirmed` too, for the moment between the driver's end and the
//! framework's. Another thread that sees it then must not take it for failed, or a live graph would lose
//! its memory. That is why only the capture's own thread can decide, and why the memory is kept until it
//! is asked for.
//!
//! # Locks
//!
//! With no route, an allocation takes no lock here. With one, it holds `state` for reading while the heap
//! serves it, which saves cloning the pool. The heap's listeners may thus run under that lock, so `names`
//! has its own, under which nothing else is called.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use crate::driver::fork::Process;
use crate::error::{Error, Result};
use crate::graph::{Capture, Graph};
use crate::heap::Heap;
use crate::on::On;
use crate::pool::Pool;
use crate::stream::Stream;

/// Up to this many names are kept without looking for those of pools that are gone.
const NAMES_BEFORE_PRUNING: usize = 256;

/// What a framework calls a pool. PyTorch's names are pairs of numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PoolName(pub u64, pub u64);

impl fmt::Display for PoolName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "({}, {})", self.0, self.1)
    }
}

type Filter = Box<dyn Fn(&Stream) -> bool + Send + Sync>;

/// Sends a heap's allocations to named pools, as PyTorch's `use_mem_pool` and CUDA graphs do.
///
/// Filters, and the heap's listeners, run under the router's lock. They may call
/// [`name_of`](Self::name_of), and nothing else of the router.
///
/// ```
/// use vmheap::{Config, Heap, PoolName, PoolRouter};
///
/// let heap = Heap::sim(Config::default())?;
/// let (router, stream, name) = (PoolRouter::new(&heap), heap.default_stream(), PoolName(0, 1));
///
/// router.begin(name, stream, |_| true)?;
/// let inside = router.allocate(stream, |on| on.alloc(1 << 20))?;
/// router.end(name)?;
/// let outside = router.allocate(stream, |on| on.alloc(1 << 20))?;
/// router.release(name)?; // `inside` stays valid
/// # Ok::<(), vmheap::Error>(())
/// ```
pub struct PoolRouter {
    heap: Heap,
    /// Whether `state.routes` has any. It is written under the lock.
    has_routes: AtomicBool,
    state: RwLock<State>,
    names: Mutex<Names>,
    process: Process,
}

#[derive(Default)]
struct State {
    pools: HashMap<PoolName, NamedPool>,
    /// Oldest first. The pool of each is in `pools`.
    routes: Vec<Route>,
    /// The pool of each is in `pools`, and counts it as a user.
    unconfirmed: Vec<UnconfirmedCapture>,
    /// The failed captures whose use of their pool we have released. Later versions of PyTorch may still
    /// end the route and release the pool themselves, and that must not count twice.
    released: Vec<PoolName>,
    /// The pools that lend their free memory when the default pool has run out.
    fallbacks: Vec<PoolName>,
}

struct NamedPool {
    pool: Pool,
    users: u32,
    /// The newest graph captured into it. The framework does not say which graph it drops, and any one
    /// keeps the whole pool in place.
    graph: Option<Graph>,
}

struct Route {
    name: PoolName,
    pool: Pool,
    thread: ThreadMark,
    /// `None` for a capture that is still running although the framework has no route open for it.
    filter: Option<Filter>,
    capture: Option<OpenCapture>,
}

struct OpenCapture {
    announcement: Capture,
    origin: Stream,
    /// It has been seen running. Until then, a stream that is not capturing may be about to begin.
    has_begun: AtomicBool,
    /// Another library began it, and the framework only allocated during it.
    is_foreign: bool,
}

/// A capture that is over, and whose route the framework has not ended.
struct UnconfirmedCapture {
    name: PoolName,
    graph: Graph,
    /// The thread that would confirm it. `None` once that has gone on to other calls.
    thread: Option<ThreadMark>,
}

/// The pools' names, by [`Pool::id`]. A name outlives its pool's last user for as long as blocks do.
struct Names {
    by_id: HashMap<u64, PoolName>,
    prune_at: usize,
}

impl PoolRouter {
    /// A router with no pool and no route.
    pub fn new(heap: &Heap) -> Self {
        Self {
            heap: heap.clone(),
            has_routes: AtomicBool::new(false),
            state: RwLock::default(),
            names: Mutex::new(Names { by_id: HashMap::new(), prune_at: NAMES_BEFORE_PRUNING }),
            process: Process::current(),
        }
    }

    /// Calls `allocate` with the pool that `stream` is routed to. If memory runs out, it is called again
    /// once failed captures have given theirs up, and then with each [fallback](Self::set_fallback) pool.
    #[inline]
    pub fn allocate<T>(&self, stream: &Stream, allocate: impl Fn(On) -> Result<T>) -> Result<T> {
        let result = if self.has_routes.load(Acquire) {
            self.allocate_routed(stream, &allocate)
        } else {
            allocate(self.heap.on(stream))
        };
        match result {
            Ok(allocated) => Ok(allocated),
            Err(error) => self.retry(stream, &allocate, error),
        }
    }

    fn allocate_routed<T>(&self, stream: &Stream, allocate: &impl Fn(On) -> Result<T>) -> Result<T> {
        let state = self.state_without_finished_captures()?;
        allocate(match state.route_for(stream) {
            Some(route) => route.pool.on(stream),
            None => self.heap.on(stream),
        })
    }

    /// The pool that an allocation on `stream` would go to now, or `None` for the default one. A framework
    /// that serves some pools by itself asks this first, so that all its routes keep one order.
    pub fn routed_pool(&self, stream: &Stream) -> Result<Option<PoolName>> {
        Ok(self.state_without_finished_captures()?.route_for(stream).map(|route| route.name))
    }

    /// Whether a capture that was announced here is running, or is about to begin on another thread.
    pub fn is_capturing(&self) -> Result<bool> {
        self.ensure_same_process()?;
        Ok(self.state.read().routes.iter().any(|route| route.capture.is_some() && !route.capture_is_over()))
    }

    /// The filter of a capture that is over must not be called: the framework may have freed what it reads.
    #[inline]
    fn state_without_finished_captures(&self) -> Result<RwLockReadGuard<'_, State>> {
        self.ensure_same_process()?;
        let mut state = self.state.read();
        if state.routes.iter().any(Route::capture_is_over) {
            drop(state);
            self.update(State::close_finished_captures)?;
            state = self.state.read();
        }
        Ok(state)
    }

    #[cold]
    fn retry<T>(&self, stream: &Stream, allocate: &impl Fn(On) -> Result<T>, mut error: Error) -> Result<T> {
        if error.as_out_of_memory().is_none() {
            return Err(error);
        }
        if self.update(State::release_failed_captures)? {
            match self.allocate_routed(stream, allocate) {
                Err(again @ Error::OutOfMemory(_)) => error = again,
                other => return other,
            }
        }
        let state = self.state.read();
        if state.route_for(stream).is_none() {
            for name in &state.fallbacks {
                if let Ok(allocated) = allocate(state.pools[name].pool.on(stream)) {
                    return Ok(allocated);
                }
            }
        }
        Err(error)
    }

    /// [`Heap::trim`], which here includes the memory of failed captures.
    pub fn trim(&self) -> Result<u64> {
        self.update(State::release_failed_captures)?;
        self.heap.trim()
    }

    /// Trims one pool, also after its last user has released it.
    pub fn trim_pool(&self, name: PoolName) -> Result<u64> {
        self.update(State::release_failed_captures)?;
        // A name that was used again after its last release stands for several pools.
        let names = self.names.lock();
        let ids: Vec<u64> = names.by_id.iter().filter(|(_, it)| **it == name).map(|(&id, _)| id).collect();
        drop(names);
        ids.into_iter().map(|id| self.heap.trim_pool(id)).sum()
    }

    /// Adds a user to a pool, which is made if it has none.
    pub fn acquire(&self, name: PoolName) -> Result<()> {
        self.update(|state| self.add_user(state, name).map(drop))?
    }

    /// Removes a user. With the last one go the pool's routes and graphs, and its free memory comes back
    /// at a trim or when it is needed. Its blocks stay valid.
    pub fn release(&self, name: PoolName) -> Result<()> {
        self.update(|state| state.remove_user(name))?
    }

    /// Adds a user, and routes to the pool each allocation whose stream `filter` takes, until
    /// [`end`](Self::end). The filter runs on the allocating thread.
    ///
    /// If `current`, the caller's stream, is in a capture that nobody has announced, this announces it.
    /// If the pool's own capture was ended while it was still running, this resumes it with the new filter
    /// and adds no user: PyTorch does that for the body of a conditional node.
    pub fn begin(
        &self,
        name: PoolName,
        current: &Stream,
        filter: impl Fn(&Stream) -> bool + Send + Sync + 'static,
    ) -> Result<()> {
        let filter: Option<Filter> = Some(Box::new(filter));
        self.update(|state| {
            state.close_finished_captures();
            if let Some(route) = state.routes.iter_mut().find(|it| it.name == name && it.is_suspended()) {
                route.filter = filter;
                return Ok(());
            }
            let is_announced = state.routes.iter().any(|route| route.capture.is_some());
            let is_foreign = !is_announced && current.capture_id()?.is_some();
            let pool = self.add_user(state, name)?;
            if is_foreign {
                let capture = state.announce(name, &pool, current, true)?;
                state.routes.push(Route::new(name, pool.clone(), None, Some(capture)));
            }
            state.routes.push(Route::new(name, pool, filter, None));
            Ok(())
        })?
    }

    /// Adds a user, announces a capture that is about to begin on `origin`, and routes to the pool until
    /// [`end`](Self::end) whatever is allocated on `origin` or on a stream that `filter` takes.
    ///
    /// If the capture fails, the caller need do nothing more. Its thread must make no other call to the
    /// router before the driver's capture begins, nor between the driver's end and `end`.
    pub fn begin_capture(
        &self,
        name: PoolName,
        origin: &Stream,
        filter: impl Fn(&Stream) -> bool + Send + Sync + 'static,
    ) -> Result<()> {
        let filter: Option<Filter> = Some(Box::new(filter));
        self.update(|state| {
            state.close_captures_on(origin);
            state.close_finished_captures();
            let pool = self.add_user(state, name)?;
            let capture = state.announce(name, &pool, origin, false)?;
            state.routes.push(Route::new(name, pool, filter, Some(capture)));
            Ok(())
        })?
    }

    /// Ends the calling thread's newest route to the pool or, if it has none, anybody's.
    pub fn end(&self, name: PoolName) -> Result<()> {
        self.update(|state| {
            if state.end_route(name) {
                return Ok(());
            }
            let Some(index) = state.released.iter().position(|it| *it == name) else {
                return Err(Error::InvalidArgument(format!("nothing is routed to pool {name}, so there is no route to end")));
            };
            state.released.swap_remove(index);
            self.add_user(state, name)?;
            Err(Error::InvalidArgument(format!(
                "the capture into pool {name} seemed to have failed, so its memory has been given up; capture again"
            )))
        })?
    }

    /// Sets whether an allocation that no route takes may use this pool once all else has failed, like
    /// PyTorch's `use_on_oom`.
    pub fn set_fallback(&self, name: PoolName, is_fallback: bool) -> Result<()> {
        self.update(|state| {
            state.fallbacks.retain(|it| *it != name);
            if is_fallback {
                state.find(name)?;
                state.fallbacks.push(name);
            }
            Ok(())
        })?
    }

    /// The pool of this name. It keeps its memory for as long as the result is held.
    pub fn pool(&self, name: PoolName) -> Result<Pool> {
        self.ensure_same_process()?;
        Ok(self.state.read().find(name)?.pool.clone())
    }

    /// Each pool that has users, in no particular order.
    pub fn pools(&self) -> Result<Vec<(PoolName, Pool)>> {
        self.ensure_same_process()?;
        Ok(self.state.read().pools.iter().map(|(&name, named)| (name, named.pool.clone())).collect())
    }

    /// How many users the pool has, which is 0 if there is no such pool.
    pub fn users(&self, name: PoolName) -> Result<u32> {
        self.ensure_same_process()?;
        Ok(self.state.read().pools.get(&name).map_or(0, |named| named.users))
    }

    /// The name of the pool that spans and events know by this [id](Pool::id).
    pub fn name_of(&self, id: u64) -> Option<PoolName> {
        self.ensure_same_process().ok()?;
        self.names.lock().by_id.get(&id).copied()
    }

    /// A forked child may have inherited a lock without its holder.
    #[inline]
    fn ensure_same_process(&self) -> Result<()> {
        if self.process.is_current() { Ok(()) } else { Err(Error::Forked) }
    }

    /// Every change to the state goes through here, so that `has_routes` stays true to it.
    fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> Result<T> {
        self.ensure_same_process()?;
        let mut state = self.state.write();
        let result = change(&mut state);
        self.has_routes.store(!state.routes.is_empty(), Release);
        Ok(result)
    }

    fn add_user(&self, state: &mut State, name: PoolName) -> Result<Pool> {
        if let Some(named) = state.pools.get_mut(&name) {
            named.users += 1;
            return Ok(named.pool.clone());
        }
        self.prune_names(state)?;
        let pool = self.heap.new_pool()?;
        self.names.lock().by_id.insert(pool.id(), name);
        state.pools.insert(name, NamedPool { pool: pool.clone(), users: 1, graph: None });
        Ok(pool)
    }

    /// Forgets the names of pools that have neither users nor memory. That takes a snapshot, so it waits
    /// until the number of names has doubled.
    fn prune_names(&self, state: &State) -> Result<()> {
        let names = self.names.lock();
        if names.by_id.len() < names.prune_at {
            return Ok(());
        }
        drop(names);
        let mut in_use: HashSet<u64> = self.heap.snapshot()?.arenas.iter().map(|arena| arena.pool).collect();
        in_use.extend(state.pools.values().map(|named| named.pool.id()));
        let mut names = self.names.lock();
        names.by_id.retain(|id, _| in_use.contains(id));
        names.prune_at = NAMES_BEFORE_PRUNING.max(2 * names.by_id.len());
        Ok(())
    }
}

impl fmt::Debug for PoolRouter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PoolRouter").field("heap", &self.heap).finish_non_exhaustive()
    }
}

impl State {
    fn find(&self, name: PoolName) -> Result<&NamedPool> {
        self.pools.get(&name).ok_or_else(|| no_such_pool(name))
    }

    #[inline]
    fn route_for(&self, stream: &Stream) -> Option<&Route> {
        self.routes.iter().rev().find(|route| route.takes(stream))
    }

    fn remove_user(&mut self, name: PoolName) -> Result<()> {
        let named = self.pools.get_mut(&name).ok_or_else(|| no_such_pool(name))?;
        named.users -= 1;
        if named.users == 0 {
            self.routes.retain(|route| route.name != name);
            self.unconfirmed.retain(|capture| capture.name != name);
            self.fallbacks.retain(|it| *it != name);
            self.pools.remove(&name);
        }
        Ok(())
    }

    /// Announces a capture for a user that has just been added, and removes that user if it cannot.
    fn announce(
        &mut self,
        name: PoolName,
        pool: &Pool,
        origin: &Stream,
        is_foreign: bool,
    ) -> Result<OpenCapture> {
        match pool.begin_capture(origin) {
            Ok(announcement) => Ok(OpenCapture {
                announcement,
                origin: origin.clone(),
                has_begun: is_foreign.into(),
                is_foreign,
            }),
            Err(error) => {
                self.remove_user(name)?;
                Err(error)
            }
        }
    }

    /// Returns whether there was a route, or an unconfirmed capture, to end.
    fn end_route(&mut self, name: PoolName) -> bool {
        let is_open = |route: &Route| route.name == name && route.filter.is_some();
        let own_capture = |capture: &UnconfirmedCapture| {
            capture.name == name && capture.thread.as_ref().is_some_and(ThreadMark::is_current)
        };
        if let Some(index) = self.unconfirmed.iter().rposition(own_capture) {
            self.confirm(index);
        } else if let Some(index) = self.routes.iter().rposition(|it| is_open(it) && it.thread.is_current()) {
            self.end_route_at(index);
        } else if let Some(index) = self.routes.iter().rposition(is_open) {
            self.end_route_at(index);
        } else if let Some(index) = self.unconfirmed.iter().rposition(|capture| capture.name == name) {
            self.confirm(index);
        } else {
            return false;
        }
        true
    }

    fn end_route_at(&mut self, index: usize) {
        let route = &mut self.routes[index];
        route.filter = None;
        if !route.capture.as_ref().is_some_and(OpenCapture::is_running) {
            self.close(index);
        }
    }

    fn confirm(&mut self, index: usize) {
        let capture = self.unconfirmed.remove(index);
        self.keep_graph(capture.name, capture.graph);
    }

    fn keep_graph(&mut self, name: PoolName, graph: Graph) {
        let named = self.pools.get_mut(&name).expect("a pool outlives its routes and captures");
        named.graph = Some(graph);
    }

    /// Removes a route, and tells the heap that its capture is over.
    fn close(&mut self, index: usize) {
        let Route { name, thread, filter, capture, .. } = self.routes.remove(index);
        let Some(capture) = capture else { return };
        let graph = capture.announcement.end();
        let framework_has_ended_it = filter.is_none();
        if framework_has_ended_it {
            self.keep_graph(name, graph);
        } else {
            let thread = if thread.is_current_or_gone() { None } else { Some(thread) };
            self.unconfirmed.push(UnconfirmedCapture { name, graph, thread });
        }
    }

    fn close_finished_captures(&mut self) {
        for capture in &mut self.unconfirmed {
            if capture.thread.as_ref().is_some_and(ThreadMark::is_current_or_gone) {
                capture.thread = None;
            }
        }
        while let Some(index) = self.routes.iter().position(Route::capture_is_over) {
            self.close(index);
        }
    }

    /// A stream is in one capture at a time, so one that begins anew has finished any earlier one.
    fn close_captures_on(&mut self, origin: &Stream) {
        let is_earlier = |capture: &OpenCapture| capture.origin == *origin && !capture.is_running();
        if let Some(index) =
            self.routes.iter().position(|route| route.capture.as_ref().is_some_and(is_earlier))
        {
            self.close(index);
        }
    }

    /// Returns whether there were any.
    fn release_failed_captures(&mut self) -> bool {
        self.close_finished_captures();
        let before = self.released.len();
        while let Some(index) = self.unconfirmed.iter().position(|capture| capture.thread.is_none()) {
            let name = self.unconfirmed.remove(index).name;
            self.remove_user(name).expect("a pool outlives its routes and captures");
            self.released.push(name);
        }
        self.released.len() > before
    }
}

fn no_such_pool(name: PoolName) -> Error {
    Error::InvalidArgument(format!("the heap has no pool {name}"))
}

impl Route {
    fn new(name: PoolName, pool: Pool, filter: Option<Filter>, capture: Option<OpenCapture>) -> Self {
        Self { name, pool, thread: ThreadMark::current(), filter, capture }
    }

    #[inline]
    fn takes(&self, stream: &Stream) -> bool {
        let is_origin = self.capture.as_ref().is_some_and(|capture| capture.origin == *stream);
        is_origin || self.filter.as_ref().is_some_and(|filter| filter(stream))
    }

    /// Whether the framework has ended its own capture's route while the capture goes on.
    fn is_suspended(&self) -> bool {
        self.filter.is_none() && self.capture.as_ref().is_some_and(|capture| !capture.is_foreign)
    }

    /// Whether it has a capture, and the driver is done with it.
    #[inline]
    fn capture_is_over(&self) -> bool {
        let Some(capture) = &self.capture else { return false };
        // In this order, or a capture that begins between the two questions would seem to be over.
        let cannot_begin_later = capture.has_begun.load(Relaxed) || self.thread.is_current_or_gone();
        !capture.is_running() && cannot_begin_later
    }
}

impl OpenCapture {
    fn is_running(&self) -> bool {
        const INVALID_HANDLE: i32 = 400;
        match self.origin.capture_id() {
            Ok(Some(_)) => {
                self.has_begun.store(true, Relaxed);
                true
            }
            Ok(None) => false,
            // Unless the stream itself is gone, not knowing must not cost a capture its pool.
            Err(error) => error.code() != INVALID_HANDLE,
        }
    }
}

/// Names a thread and, unlike a `ThreadId`, can tell that it has exited.
struct ThreadMark(Weak<()>);

thread_local! {
    static ALIVE: Arc<()> = Arc::new(());
}

impl ThreadMark {
    fn current() -> Self {
        Self(ALIVE.try_with(Arc::downgrade).unwrap_or_default())
    }

    fn is_current(&self) -> bool {
        ALIVE.try_with(|alive| Arc::as_ptr(alive) == self.0.as_ptr()).unwrap_or(false)
    }

    fn is_current_or_gone(&self) -> bool {
        self.is_current() || self.0.strong_count() == 0
    }
}
