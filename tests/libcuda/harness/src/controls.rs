//! The machine's shape, injected failures, and what the driver has counted.

use std::ffi::CString;
use std::fmt::Display;
use std::time::{Duration, Instant};

use crate::raw::{must, quietly};
use crate::{Gpu, Stream};

/// A filter that selects every call.
///
/// A filter is a list of names without their `_v2`, separated by commas. A trailing `*` matches any ending, a
/// leading `!` excludes, and the last entry that matches decides: `"cuMem*,!cuMemRelease"`.
pub const ANY_CALL: &str = "*";

/// When queued work finishes, if the host does not wait for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    /// Only when the test says so. The default.
    Slow,
    /// At once. The host must still ask before it may rely on that.
    Prompt,
    /// At random moments, from this seed.
    Random(u64),
}

/// What is alive in the driver, on all devices. It includes what the [`Gpu`] made for the test.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Live {
    /// Physical allocations from `cuMemCreate`.
    pub handles: u64,
    /// Physical bytes.
    pub bytes: u64,
    /// Handles mapped at an address.
    pub mappings: u64,
    /// Reserved address ranges.
    pub reservations: u64,
    /// Events.
    pub events: u64,
    /// Streams, less the legacy and per-thread ones.
    pub streams: u64,
}

fn c(text: impl Display) -> CString {
    CString::new(text.to_string()).expect("the text has no NUL")
}

impl Gpu {
    /// Changes any setting of the README's table.
    pub fn set(&self, setting: &str, value: impl Display) -> &Self {
        must!(self, strict_cuda_set(&*c(setting), &*c(value)));
        self
    }

    /// Reads any figure of the README's list.
    pub fn get(&self, figure: &str) -> u64 {
        let mut value = 0_u64;
        must!(self, strict_cuda_get(&*c(figure), &raw mut value));
        value
    }

    /// The number of devices; with none, `cuInit` fails.
    pub fn set_devices(&self, count: u32) -> &Self {
        self.set("devices", count)
    }

    /// Each device's stated total.
    pub fn set_memory(&self, bytes: u64) -> &Self {
        self.set("memory", bytes)
    }

    /// The minimum granularity.
    pub fn set_granularity(&self, bytes: u64) -> &Self {
        self.set("granularity", bytes)
    }

    /// How much of each device other processes hold.
    pub fn set_taken_by_others(&self, bytes: u64) -> &Self {
        self.set("taken", bytes)
    }

    /// The most address space that may be reserved at once.
    pub fn set_address_space(&self, bytes: u64) -> &Self {
        self.set("address_space", bytes)
    }

    /// Whether the devices support virtual memory management.
    pub fn set_vmm(&self, supported: bool) -> &Self {
        self.set("vmm", u8::from(supported))
    }

    /// Whether the devices allow the RDMA flag.
    pub fn set_rdma(&self, allowed: bool) -> &Self {
        self.set("rdma", u8::from(allowed))
    }

    /// Whether the devices can reach each other's memory.
    pub fn set_peer_access(&self, possible: bool) -> &Self {
        self.set("peer_access", u8::from(possible))
    }

    /// When work finishes.
    pub fn set_pace(&self, pace: Pace) -> &Self {
        match pace {
            Pace::Slow => self.set("pace", "slow"),
            Pace::Prompt => self.set("pace", "prompt"),
            Pace::Random(seed) => self.set("pace", "random").set("seed", seed),
        }
    }

    /// Fails the `nth` call from now that `filter` selects, counting from 1. A failed call has no effect.
    pub fn fail_nth(&self, filter: &str, nth: u64, code: u32) {
        self.set("fail", format_args!("{filter}:{nth}:{code}"));
    }

    /// Fails that call and every later one that `filter` selects.
    pub fn fail_from(&self, filter: &str, nth: u64, code: u32) {
        self.set("fail", format_args!("{filter}:{nth}:{code}:{}", u64::MAX));
    }

    /// Fails about one in `one_in` of the calls that `filter` selects.
    pub fn fail_randomly(&self, filter: &str, one_in: u64, code: u32, seed: u64) {
        self.set("fail_randomly", format_args!("{filter}:{one_in}:{code}:{seed}"));
    }

    /// Cancels the failures still to come.
    pub fn stop_failing(&self) {
        self.set("fail", "");
    }

    /// How many calls have been failed on purpose.
    pub fn failures_injected(&self) -> u64 {
        self.get("failures_injected")
    }

    /// From now on calls give 700, as after a kernel's fault. Leaks are then not judged.
    pub fn lose_context(&self) {
        self.set("lost", 700);
    }

    /// From now on calls give 4, as during exit. Leaks are then not judged.
    pub fn shut_down(&self) {
        self.set("shut_down", 1);
    }

    /// How many calls that `filter` selects the code under test has made, failed ones included.
    pub fn calls(&self, filter: &str) -> u64 {
        let mut count = 0_u64;
        must!(self, strict_cuda_calls(&*c(filter), &raw mut count));
        count
    }

    /// In a forked child: how many calls it has made.
    pub fn calls_after_fork(&self) -> u64 {
        quietly!(strict_cuda_calls_after_fork()).into()
    }

    /// What is alive now.
    pub fn live(&self) -> Live {
        Live {
            handles: self.get("handles"),
            bytes: self.get("bytes"),
            mappings: self.get("mappings"),
            reservations: self.get("reservations"),
            events: self.get("events"),
            streams: self.get("streams"),
        }
    }

    /// What `stream` queues from now on cannot finish until [`resume`](Self::resume). A host wait for it
    /// blocks, and is a violation after 30 s.
    pub fn stall(&self, stream: Stream) {
        self.in_context_of(stream, || must!(self, strict_cuda_stall(stream.0)));
    }

    /// Lifts the stream's stall, which wakes those waiting for it.
    pub fn resume(&self, stream: Stream) {
        let resume = || must!(self, strict_cuda_resume(stream.0));
        // Any other stream may have been destroyed, and needs no context.
        if stream.is_built_in() { self.in_context_of(stream, resume) } else { resume() }
    }

    /// Lifts every stall.
    pub fn resume_all(&self) {
        quietly!(strict_cuda_resume_all());
    }

    /// Returns once this many threads are blocked on stalled streams. Panics after 20 s.
    pub fn wait_until_blocked(&self, threads: u64) {
        let deadline = Instant::now() + Duration::from_secs(20);
        while self.get("blocked_threads") < threads {
            assert!(
                Instant::now() < deadline,
                "fewer than {threads} threads are waiting for a stalled stream"
            );
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// The device finishes the stream's work so far, unless it is stalled. The host knows only once it asks.
    pub fn finish(&self, stream: Stream) {
        self.in_context_of(stream, || must!(self, strict_cuda_finish(stream.0)));
    }

    /// The same for every stream.
    pub fn finish_all(&self) {
        must!(self, strict_cuda_finish_all());
    }

    /// Memory as it will be once all queued work is done, read outside any stream and without waiting.
    pub fn peek(&self, address: u64, bytes: usize) -> Vec<u8> {
        let mut data = vec![0_u8; bytes];
        must!(self, strict_cuda_peek(data.as_mut_ptr(), address, bytes));
        data
    }

    /// A number that identifies the physical byte behind an address, if it is mapped and accessible.
    pub fn physical(&self, address: u64) -> Option<u64> {
        let mut byte = 0_u64;
        must!(self, strict_cuda_physical(address, &raw mut byte));
        byte.checked_sub(1)
    }
}
