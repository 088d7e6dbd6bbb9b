//! The way into the driver: its lock, waiting without it, fork and exit.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Condvar, LazyLock, Mutex, MutexGuard, Once, PoisonError};
use std::time::Duration;

use crate::clock::Clock;
use crate::context::ThreadId;
use crate::driver::{Call, Driver, Needs};
use crate::status::{self, Code, Error, Result, violation};

/// The exit status of a process that broke a rule.
const EXIT_VIOLATION: i32 = 86;

static DRIVER: LazyLock<Mutex<Driver>> = LazyLock::new(|| Mutex::new(Driver::from_env()));
/// Signalled when a control may have lifted a stall.
static CONTROLLED: Condvar = Condvar::new();
static USED: AtomicBool = AtomicBool::new(false);
static FORKED: AtomicBool = AtomicBool::new(false);
static EXITING: AtomicBool = AtomicBool::new(false);
pub static CALLS_AFTER_FORK: AtomicU64 = AtomicU64::new(0);

// None of these has a destructor, so calls still work from other thread-local destructors.
thread_local! {
    static THREAD: Cell<ThreadId> = const { Cell::new(0) };
    static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
    pub static QUIET: Cell<bool> = const { Cell::new(false) };
}

type Guard = MutexGuard<'static, Driver>;

fn lock(symbol: &'static str, quiet: bool) -> Guard {
    static THREADS: AtomicU64 = AtomicU64::new(0);
    if THREAD.get() == 0 {
        THREAD.set(THREADS.fetch_add(1, Relaxed) + 1);
    }
    USED.store(true, Relaxed);
    let mut driver = DRIVER.lock().unwrap_or_else(PoisonError::into_inner);
    driver.call = Call { symbol, thread: THREAD.get(), quiet };
    driver
}

/// Runs a driver call.
pub fn call(symbol: &'static str, needs: Needs, body: impl FnOnce(&mut Driver) -> Result) -> Code {
    // The lock may have been held by a thread that the child does not have.
    if FORKED.load(Relaxed) {
        CALLS_AFTER_FORK.fetch_add(1, Relaxed);
        return status::NOT_INITIALIZED;
    }
    let mut driver = lock(symbol, QUIET.get());
    let result = admit(&mut driver, needs).and_then(|()| body(&mut driver));
    leave(driver, result)
}

/// Runs a control, which works whatever state the driver is in.
pub fn control(symbol: &'static str, body: impl FnOnce(&mut Driver) -> Result) -> Code {
    if FORKED.load(Relaxed) {
        return status::NOT_INITIALIZED;
    }
    let mut driver = lock(symbol, true);
    let result = body(&mut driver);
    if driver.blocked_threads > 0 {
        CONTROLLED.notify_all();
    }
    leave(driver, result)
}

fn admit(driver: &mut Driver, needs: Needs) -> Result {
    if IN_CALLBACK.get() {
        violation!(NOT_PERMITTED, "called from a host callback or a user object's destructor");
    }
    driver.admit(needs)
}

fn leave(mut driver: Guard, mut result: Result) -> Code {
    if let Some(work) = driver.awaited.take()
        && result.is_ok()
    {
        (driver, result) = wait(driver, &work);
    }
    let code = driver.conclude(result);
    if !driver.violations.is_empty() && (driver.settings.fatal || EXITING.load(Relaxed)) {
        fail_process();
    }
    let due = driver.take_due_callbacks();
    drop(driver);
    for callback in due {
        let nested = IN_CALLBACK.replace(true);
        callback.run();
        IN_CALLBACK.set(nested);
    }
    code
}

/// Blocks while a stall holds `work` up, then finishes it.
fn wait(mut driver: Guard, work: &Clock) -> (Guard, Result) {
    let call = driver.call;
    let patience = Duration::from_millis(driver.settings.stall_timeout_ms);
    let blocked = |driver: &mut Driver| driver.progress.is_stalled(work) && driver.sticky.is_none();
    driver.blocked_threads += 1;
    (driver, _) =
        CONTROLLED.wait_timeout_while(driver, patience, blocked).unwrap_or_else(PoisonError::into_inner);
    driver.blocked_threads -= 1;
    driver.call = call;
    let result = if let Some(code) = driver.sticky {
        Err(Error::Refused(code))
    } else if driver.progress.is_stalled(work) {
        let message = format!("the host waited {patience:?} for a stalled stream: a deadlock");
        Err(Error::Violation(status::LAUNCH_TIMEOUT, message))
    } else {
        driver.progress.report(work);
        driver.memory.trim_pools_to_threshold();
        Ok(())
    };
    (driver, result)
}

/// Called by `cuInit`: a child forked before that may still use the driver.
pub fn watch_process() {
    extern "C" fn in_child() {
        FORKED.store(true, Relaxed);
    }
    extern "C" fn at_exit() {
        control("exit", |driver| {
            driver.shut_down |= driver.settings.shut_down_at_exit;
            Ok(())
        });
    }
    static ONCE: Once = Once::new();
    // SAFETY: the handlers are plain functions in a library that is never unloaded.
    ONCE.call_once(|| unsafe {
        libc::pthread_atfork(None, None, Some(in_child));
        libc::atexit(at_exit);
    });
}

/// Library destructors run after the program's own exit handlers, so those are judged too.
#[used]
#[unsafe(link_section = ".fini_array")]
static VERDICT: extern "C" fn() = {
    extern "C" fn verdict() {
        if USED.load(Relaxed) {
            EXITING.store(true, Relaxed);
            control("exit", |driver| match driver.leaks() {
                leaks if driver.settings.check_leaks && !leaks.is_empty() => {
                    violation!(UNKNOWN, "leaked {leaks}")
                }
                _ => Ok(()),
            });
        }
    }
    verdict
};

fn fail_process() -> ! {
    eprintln!("strict libcuda: rules were broken, so the exit status is {EXIT_VIOLATION}");
    // SAFETY: neither call has a precondition; null flushes every C stream.
    unsafe {
        libc::fflush(std::ptr::null_mut());
        libc::_exit(EXIT_VIOLATION)
    }
}
