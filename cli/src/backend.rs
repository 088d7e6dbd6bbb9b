//! What `replay` runs the heap on.

use clap::ValueEnum;
use vmheap::Config;
use vmheap_trace::Replay;

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Backend {
    /// Real, sparse host memory, with contents verified
    Host,
    /// Counts only
    Sim,
    /// GPU 0, with contents verified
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
