//! Provokes each rule of the test driver, beside the correct program that differs least.

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use strict_gpu::Gpu;

/// Makes a raw call and gives its code.
macro_rules! cu {
    ($symbol:ident($($argument:expr),* $(,)?)) => {
        $crate::call(stringify!($symbol), &[$(strict_gpu::raw::Argument::word($argument)),*])
    };
}

/// Makes a raw call that must succeed.
macro_rules! ok {
    ($($call:tt)*) => {{
        let code = cu!($($call)*);
        assert_eq!(code, 0, stringify!($($call)*));
    }};
}

/// Gives what a successful call writes through its first argument.
macro_rules! get {
    ($symbol:ident($($argument:expr),*)) => {{
        let mut out = 0_u64;
        ok!($symbol(&raw mut out $(, $argument)*));
        out
    }};
}

/// Asserts that a call gives this code and is a violation with these words.
macro_rules! rejects {
    ($gpu:expr, $code:expr, $words:expr, $($call:tt)*) => {{
        let code = cu!($($call)*);
        assert_eq!(code, $code, stringify!($($call)*));
        $gpu.expect_violation($words);
    }};
}

mod capture;
mod contents;
mod contexts;
mod controls;
mod cudarc;
mod memory;
mod process;
mod races;
mod sharing;
mod streams;

const G: u64 = 2 << 20;
const GIB: u64 = 1 << 30;

fn call(symbol: &str, arguments: &[u64]) -> u32 {
    // SAFETY: these tests pass null or pointers to locals of the right type.
    unsafe { strict_gpu::raw::call(symbol, arguments) }
}

/// Builds one of this folder's C programs.
fn compile(name: &str) -> PathBuf {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("strict-{name}"));
    let mut cc = Command::new("cc");
    cc.args(["-Wall", "-Werror", "-o"]).arg(&program).arg(package.join(format!("tests/rules/{name}.c")));
    cc.arg("-I").arg(package.join("..")).arg(strict_gpu::library_dir().join("libcuda.so.1"));
    assert!(cc.status().unwrap().success());
    program
}

/// Waits for something that depends on a descriptor being closed. Another test's child may hold a copy of it for the
/// moment between fork and exec.
#[track_caller]
fn eventually(condition: impl Fn() -> bool) {
    for _ in 0..500 {
        if condition() {
            return;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    panic!("the condition never held");
}

/// `CUmemAllocationProp` for pinned memory on a device.
fn prop(device: u32) -> [u32; 8] {
    [1, 0, 1, device, 0, 0, 0, 0]
}

fn reserve(bytes: u64) -> u64 {
    get!(cuMemAddressReserve(bytes, G, 0, 0))
}

fn create(bytes: u64) -> u64 {
    get!(cuMemCreate(bytes, prop(0).as_ptr(), 0))
}

fn set_access(address: u64, bytes: u64, device: u32, rights: u32) -> u32 {
    cu!(cuMemSetAccess(address, bytes, [1, device, rights].as_ptr(), 1))
}

fn map(address: u64, bytes: u64, handle: u64) {
    ok!(cuMemMap(address, bytes, 0, handle, 0));
    assert_eq!(set_access(address, bytes, 0, 3), 0);
}

/// A new reservation, backed by this many handles of one granule.
fn mapped(granules: u64) -> u64 {
    let base = reserve(granules * G);
    (0..granules).for_each(|index| map(base + index * G, G, create(G)));
    base
}

/// A driver with device 0's context current, for tests that do not clean up.
struct Bound(Gpu);

impl Bound {
    fn new() -> Self {
        let gpu = Gpu::new();
        gpu.allow_leaks();
        ok!(cuCtxSetCurrent(gpu.context(0)));
        Self(gpu)
    }

    /// Asserts that the context was lost to a violation with these words, and revives it.
    #[track_caller]
    fn expect_crash(&self, words: &str) {
        self.expect_violation(words);
        assert_eq!(cu!(cuCtxSynchronize()), 700);
        self.set("lost", 0);
    }
}

impl Deref for Bound {
    type Target = Gpu;

    fn deref(&self) -> &Gpu {
        &self.0
    }
}
