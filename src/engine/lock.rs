//! The heap's lock: a mutex that is released by a plain store.
//!
//! An allocation holds the lock for a few dozen nanoseconds, and an atomic read-modify-write costs a good part of
//! that, since it first drains all the stores before it. The mutexes of `std` and `parking_lot` make one to lock and
//! another to unlock. This one makes only the first.
//!
//! The price is that a thread which unlocks may fail to see one that is just going to sleep, and so not wake it. That
//! takes a store that stays unseen for the length of a system call. It costs time and never safety, because a sleeper
//! looks at the lock again after [`LONGEST_SLEEP`] anyway.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};

use parking_lot::lock_api::{self, GuardNoSend, RawMutex};
use rustix::thread::futex::{self, Flags, Timespec};

const FREE: u32 = 0;
const HELD: u32 = 1;
const LONGEST_SLEEP: Timespec = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };
/// The pauses of a thread that finds the lock held, before it goes to sleep. They outlast any hot path, and are long
/// enough to leave the holder the lock's cache line for several calls in a row.
const PAUSES: [u32; 4] = [8, 16, 32, 64];

pub(super) type Lock<T> = lock_api::Mutex<RawLock, T>;

pub(super) struct RawLock {
    state: AtomicU32,
    may_have_sleepers: AtomicBool,
}

// SAFETY: only a swap that finds `FREE` takes the lock, and only its holder stores `FREE`. Those acquire and release.
unsafe impl RawMutex for RawLock {
    const INIT: Self = Self { state: AtomicU32::new(FREE), may_have_sleepers: AtomicBool::new(false) };

    type GuardMarker = GuardNoSend;

    #[inline(always)]
    fn lock(&self) {
        if !self.try_lock() {
            self.lock_contended();
        }
    }

    #[inline(always)]
    fn try_lock(&self) -> bool {
        self.state.swap(HELD, Acquire) == FREE
    }

    #[inline(always)]
    unsafe fn unlock(&self) {
        self.state.store(FREE, Release);
        if self.may_have_sleepers.load(Relaxed) {
            self.wake_one();
        }
    }
}

impl RawLock {
    #[cold]
    fn lock_contended(&self) {
        for pause in PAUSES {
            (0..pause).for_each(|_| std::hint::spin_loop());
            if self.state.load(Relaxed) == FREE && self.try_lock() {
                return;
            }
        }
        loop {
            // A thread that has been woken sets this again too, since others may still sleep.
            self.may_have_sleepers.store(true, SeqCst);
            if self.try_lock() {
                return;
            }
            // Whether it was woken, timed out or interrupted, the thing to do is to try again.
            _ = futex::wait(&self.state, Flags::PRIVATE, HELD, Some(&LONGEST_SLEEP));
        }
    }

    #[cold]
    fn wake_one(&self) {
        if self.may_have_sleepers.swap(false, SeqCst) {
            _ = futex::wake(&self.state, Flags::PRIVATE, 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::thread;
    use std::time::Duration;

    use super::*;

    #[test]
    fn threads_take_turns_whether_they_spin_or_sleep() {
        let count = Lock::new(0);
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    for turn in 0..20_000 {
                        let mut count = count.lock();
                        let before = *count;
                        if turn % 2000 == 0 {
                            thread::sleep(Duration::from_micros(200));
                        }
                        *count = std::hint::black_box(before) + 1;
                    }
                });
            }
        });
        assert_eq!(count.into_inner(), 80_000);
    }

    #[test]
    fn a_sleeper_that_nobody_wakes_still_gets_the_lock() {
        let lock = RawLock::INIT;
        lock.lock();
        thread::scope(|scope| {
            scope.spawn(|| lock.lock());
            while !lock.may_have_sleepers.load(SeqCst) {
                thread::yield_now();
            }
            thread::sleep(Duration::from_millis(5));
            lock.state.store(FREE, Release);
        });
        assert!(!lock.try_lock());
    }
}
