//! What `replay` runs the heap on.

use clap::ValueEnum;
use vmheap::Config;
use vmheap_trace::Replay;

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Backend {
    /// This machine's RAM; checks that no block's contents change
    Host,
    /// No memory at all; gives the same figures as host, faster
    Sim,
    /// GPU 0; checks that no block's contents change
    Cuda,
}

impl Backend {
    pub(crate) fn replay(self, config: Config) -> Replay {
        match self {
            Self::Host => Replay::host(config),
            Self::Sim => Replay::sim(config),
            Self::Cuda => Replay::cuda(config),
        }
    }
}
