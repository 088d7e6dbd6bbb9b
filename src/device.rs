//! What a heap runs on.

/// Which driver is behind a heap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// A GPU.
    Cuda,
    /// Real host memory, with modelled streams.
    Host,
    /// No memory at all, with modelled streams. It decides as `Host` does.
    Sim,
}

/// What a heap runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Device {
    /// Which driver.
    pub backend: Backend,
    /// The CUDA device's number, or 0.
    pub ordinal: u32,
    /// Its memory, in bytes.
    pub total_bytes: u64,
    /// The size of its smallest chunk.
    pub granularity: u64,
}

impl Device {
    pub(crate) fn modelled(backend: Backend, total_bytes: u64) -> Self {
        Self { backend, ordinal: 0, total_bytes, granularity: 2 << 20 }
    }
}
