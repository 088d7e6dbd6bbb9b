//! The guard: one test at a time, and the verdict when it ends.

use std::cell::Cell;
use std::ffi::CStr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::raw::{must, quietly};

static EXCLUSIVE: Mutex<()> = Mutex::new(());

thread_local! {
    static HELD: Cell<bool> = const { Cell::new(false) };
}

/// Something that the guard made for the test, and so cleans up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Owned {
    Stream(usize),
    Event(usize),
    Graph(usize),
    Allocation(u64),
    Context(u32),
}

/// Sole use of a freshly reset driver: one device of 80 GiB, slow streams, `cuInit` not yet called.
///
/// Dropping it panics on any violation not taken, and on anything that the code under test left alive.
pub struct Gpu {
    /// Each with its context, oldest first.
    owned: Mutex<Vec<(Owned, usize)>>,
    leaks_allowed: AtomicBool,
    _exclusive: MutexGuard<'static, ()>,
}

fn text(read: impl FnOnce(*mut u8, usize) -> u32) -> String {
    let mut buffer = [0; 1024];
    read(buffer.as_mut_ptr(), buffer.len());
    CStr::from_bytes_until_nul(&buffer).unwrap_or_default().to_string_lossy().into_owned()
}

impl Gpu {
    /// Waits until no other test has the driver, and resets it.
    #[expect(clippy::new_without_default, reason = "it takes a lock")]
    pub fn new() -> Self {
        assert!(!HELD.replace(true), "this thread already holds a Gpu");
        let _exclusive = EXCLUSIVE.lock().unwrap_or_else(PoisonError::into_inner);
        let gpu = Self { owned: Mutex::default(), leaks_allowed: false.into(), _exclusive };
        must!(gpu, strict_cuda_reset());
        gpu.set("print", 0);
        gpu
    }

    /// The violations so far, oldest first. They no longer fail the test.
    pub fn take_violations(&self) -> Vec<String> {
        let next = || text(|out, capacity| quietly!(strict_cuda_take_violation(out, capacity)));
        std::iter::repeat_with(next).take_while(|message| !message.is_empty()).collect()
    }

    /// Takes the violations, and asserts that there are some and that the first contains `words`.
    #[track_caller]
    pub fn expect_violation(&self, words: &str) {
        let found = self.take_violations();
        assert!(
            found.first().is_some_and(|first| first.contains(words)),
            "expected {words:?}, found {found:#?}"
        );
    }

    /// Asserts that there has been no violation so far.
    #[track_caller]
    pub fn assert_clean(&self) {
        let mut found = self.take_violations();
        let count = found.len();
        found.truncate(10);
        assert!(count == 0, "{count} violations of the driver's rules, starting with {found:#?}");
    }

    /// Lets the test end with resources alive.
    pub fn allow_leaks(&self) {
        self.leaks_allowed.store(true, Relaxed);
    }

    pub(crate) fn owned(&self) -> MutexGuard<'_, Vec<(Owned, usize)>> {
        self.owned.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Destroys something that the guard made. Failure is ignored: the test may have lost the context.
    pub(crate) fn destroy(&self, object: Owned) {
        let mut owned = self.owned();
        let place = owned.iter().position(|&(owned, _)| owned == object);
        let (_, context) = owned.remove(place.expect("the guard made this object and has not destroyed it"));
        drop(owned);
        quietly!(cuCtxPushCurrent_v2(context));
        match object {
            Owned::Stream(stream) => quietly!(cuStreamDestroy_v2(stream)),
            Owned::Event(event) => quietly!(cuEventDestroy_v2(event)),
            Owned::Graph(graph) => quietly!(cuGraphExecDestroy(graph)),
            Owned::Allocation(address) => quietly!(cuMemFree_v2(address)),
            Owned::Context(device) => quietly!(cuDevicePrimaryCtxRelease_v2(device)),
        };
        quietly!(cuCtxPopCurrent_v2(0));
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        HELD.set(false);
        self.resume_all();
        if std::thread::panicking() {
            // They are often the cause of the panic.
            self.take_violations().iter().take(10).for_each(|message| eprintln!("violation in {message}"));
            return;
        }
        let owned = self.owned().clone();
        owned.into_iter().rev().for_each(|(object, _)| self.destroy(object));
        self.assert_clean();
        let leaks = text(|out, capacity| quietly!(strict_cuda_leaks(out, capacity)));
        assert!(leaks.is_empty() || self.leaks_allowed.load(Relaxed), "leaked: {leaks}");
    }
}
