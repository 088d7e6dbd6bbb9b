//! What to examine.

use std::time::Duration;

use vmheap::Config;
use vmheap_trace::Trace;

/// What to examine.
#[derive(Clone, Debug)]
pub struct Options {
    /// The GPU's ordinal. Default 0.
    pub device: u32,
    /// The trace to replay. By default a made-up training run that takes under half of the free memory.
    pub trace: Option<Trace>,
    /// vmheap's settings in the replay.
    pub config: Config,
    /// When to stop each allocator's replay. Default 60 s, which keeps the whole within five minutes.
    pub(crate) replay_limit: Duration,
    /// Whether to end with calls that break the driver's rules, to see what it answers. They may leave CUDA
    /// unusable in this process. Default false.
    pub provoke: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            device: 0,
            trace: None,
            config: Config::default(),
            replay_limit: Duration::from_secs(60),
            provoke: false,
        }
    }
}
