//! Keeps the descriptors and threads of sharing safe across `fork` and `exit`.
//!
//! **Fork.** A child inherits every descriptor, and may outlive its parent, as a data loader's worker does. It would keep
//! a dead importer's leases open, leave a dead exporter's socket accepting, and hold chunks on the device. So all our
//! descriptors are listed, and a fork handler points the child's copies at a harmless file. Closing them would not do,
//! since the child still has the objects that own their numbers.
//!
//! **Exit.** The server's threads run on while the process ends, and must not be in the CUDA driver when that shuts down.
//! Our exit handler runs before the driver's, because it is installed later. It lets calls that are under way finish, and
//! no more begin. It also removes the sockets' files.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, Once, OnceLock, PoisonError, RwLock, RwLockWriteGuard};
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::event::{EventfdFlags, eventfd};

use super::SharingError;

/// How long the exit handler waits for a thread that is stuck in the driver.
const LONGEST_WAIT_AT_EXIT: Duration = Duration::from_secs(2);

/// Held for reading while `OPEN` is locked or out of date, and for writing across a fork. These are the standard
/// library's locks because they, unlike `parking_lot`'s, have no table of threads that a child would inherit.
static FORK_GATE: RwLock<()> = RwLock::new(());
static OPEN: Mutex<Open> = Mutex::new(Open { descriptors: BTreeSet::new(), socket_files: BTreeSet::new() });
/// What a child's descriptors are pointed at.
static PLACEHOLDER: OnceLock<OwnedFd> = OnceLock::new();

static IS_EXITING: AtomicBool = AtomicBool::new(false);
static CALLS_UNDER_WAY: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// The gate, while this thread forks.
    static FORKING: Cell<Option<RwLockWriteGuard<'static, ()>>> = const { Cell::new(None) };
}

struct Open {
    descriptors: BTreeSet<RawFd>,
    socket_files: BTreeSet<PathBuf>,
}

fn open() -> MutexGuard<'static, Open> {
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn between_forks<T>(call: impl FnOnce() -> T) -> T {
    let _gate = FORK_GATE.read().unwrap_or_else(PoisonError::into_inner);
    call()
}

extern "C" fn before_fork() {
    let _ =
        FORKING.try_with(|gate| gate.set(Some(FORK_GATE.write().unwrap_or_else(PoisonError::into_inner))));
}

extern "C" fn after_fork_in_parent() {
    let _ = FORKING.try_with(Cell::take);
}

extern "C" fn after_fork_in_child() {
    CALLS_UNDER_WAY.store(0, SeqCst);
    // A thread that forks while it ends could not take the gate, so the list may be locked.
    let (Ok(Some(_gate)), Some(placeholder)) = (FORKING.try_with(Cell::take), PLACEHOLDER.get()) else {
        return;
    };
    let mut open = open();
    for &descriptor in &open.descriptors {
        // SAFETY: the descriptor is one of ours, and stays open for its owner to close.
        unsafe { libc::dup3(placeholder.as_raw_fd(), descriptor, libc::O_CLOEXEC) };
    }
    // The files are the parent's to remove.
    open.socket_files.clear();
}

extern "C" fn at_exit() {
    IS_EXITING.store(true, SeqCst);
    let start = Instant::now();
    while CALLS_UNDER_WAY.load(SeqCst) > 0 && start.elapsed() < LONGEST_WAIT_AT_EXIT {
        thread::sleep(Duration::from_millis(1));
    }
    for path in between_forks(|| std::mem::take(&mut open().socket_files)) {
        let _ = fs::remove_file(path);
    }
}

/// Call it before the first [`Descriptor`] is opened.
pub(super) fn install_handlers() -> Result<(), SharingError> {
    static ONCE: Once = Once::new();
    if PLACEHOLDER.get().is_none() {
        let placeholder =
            eventfd(0, EventfdFlags::CLOEXEC).map_err(SharingError::system("open an eventfd"))?;
        let _ = PLACEHOLDER.set(placeholder);
    }
    // SAFETY: the handlers take no lock that a thread could hold at a fork, but for the gate, which they own then.
    ONCE.call_once(|| unsafe {
        libc::pthread_atfork(Some(before_fork), Some(after_fork_in_parent), Some(after_fork_in_child));
        libc::atexit(at_exit);
    });
    Ok(())
}

/// For a thread of ours that may call the driver. `call` is not run if the process has begun to exit.
pub(super) fn unless_exiting<T>(call: impl FnOnce() -> T) -> Option<T> {
    CALLS_UNDER_WAY.fetch_add(1, SeqCst);
    let result = if IS_EXITING.load(SeqCst) { None } else { Some(call()) };
    CALLS_UNDER_WAY.fetch_sub(1, SeqCst);
    result
}

/// A file descriptor that a forked child does not share.
#[derive(Debug)]
pub(super) struct Descriptor(Option<OwnedFd>);

impl Descriptor {
    /// Takes over what `make` opens. Forks wait meanwhile, so it must not block, nor drop another `Descriptor`.
    pub(super) fn open<E>(make: impl FnOnce() -> Result<OwnedFd, E>) -> Result<Self, E> {
        between_forks(|| make().map(Self::list))
    }

    /// [`open`](Self::open), for any number.
    pub(super) fn open_all<E>(make: impl FnOnce() -> Result<Vec<OwnedFd>, E>) -> Result<Vec<Self>, E> {
        between_forks(|| Ok(make()?.into_iter().map(Self::list).collect()))
    }

    fn list(file: OwnedFd) -> Self {
        open().descriptors.insert(file.as_raw_fd());
        Self(Some(file))
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_ref().expect("it is open until it is dropped").as_fd()
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        between_forks(|| {
            if let Some(file) = self.0.take() {
                open().descriptors.remove(&file.as_raw_fd());
            }
        });
    }
}

/// A socket's file, which is removed when this is dropped or the process exits. A forked child leaves it alone.
#[derive(Debug)]
pub(super) struct SocketFile(PathBuf);

impl SocketFile {
    pub(super) fn new(path: PathBuf) -> Self {
        between_forks(|| open().socket_files.insert(path.clone()));
        Self(path)
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if between_forks(|| open().socket_files.remove(&self.0)) {
            let _ = fs::remove_file(&self.0);
        }
    }
}
