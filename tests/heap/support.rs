//! What several topics share.

mod log;
mod scene;

use std::process::{Command, Output};

use proptest::test_runner::{Config as Trials, RngSeed};
use vmheap::{Config, Heap, SpanState};

pub use self::log::logged;
pub use self::scene::Scene;

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;
/// The smallest chunk of a host or sim device.
pub const PAGE: u64 = 2 * MIB;

/// A fixed seed and `cases` cases. To hunt for bugs, set `PROPTEST_CASES` and `PROPTEST_RNG_SEED`.
pub fn trials(cases: u32) -> Trials {
    let is_set = |name| std::env::var_os(name).is_some();
    let from_env = Trials::default();
    Trials {
        cases: if is_set("PROPTEST_CASES") { from_env.cases } else { cases },
        rng_seed: if is_set("PROPTEST_RNG_SEED") { from_env.rng_seed } else { RngSeed::Fixed(1) },
        failure_persistence: None,
        max_shrink_iters: 20_000,
        ..from_env
    }
}

/// The defaults, with a chunk size that tuning cannot change.
pub fn config(capacity: u64, chunk: u64) -> Config {
    let mut config = Config::default().with_capacity(capacity);
    config.chunk_size = Some(chunk);
    config
}

/// `config`, with the predictor's rules 1 and 2 out of the way.
pub fn eager(mut config: Config) -> Config {
    (config.max_reserved_threshold, config.cur_allocated_threshold) = (Some(0), Some(0));
    config
}

pub fn rounded(size: u64) -> u64 {
    size.next_multiple_of(512)
}

/// Each span's size and state, which is the layout without its base addresses or stream ids.
pub fn layout(heap: &Heap) -> Vec<(u64, SpanState)> {
    let arenas = heap.snapshot().unwrap().arenas;
    arenas.iter().flat_map(|arena| &arena.spans).map(|span| (span.size, span.state)).collect()
}

/// Runs `body` in a process of its own with these variables, by running the calling test again there.
/// Returns how that ended, or in that process, `None`.
pub fn in_subprocess(vars: &[(&str, &str)], body: impl FnOnce()) -> Option<Output> {
    const INSIDE: &str = "VMHEAP_TEST_SUBPROCESS";
    if std::env::var_os(INSIDE).is_some() {
        body();
        return None;
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]);
    Some(command.env(INSIDE, "1").env("RUST_BACKTRACE", "0").envs(vars.iter().copied()).output().unwrap())
}

/// Like [`in_subprocess`], for a body that must pass.
pub fn passes_in_subprocess(vars: &[(&str, &str)], body: impl FnOnce()) {
    if let Some(output) = in_subprocess(vars, body) {
        assert!(String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed"), "{output:?}");
    }
}
