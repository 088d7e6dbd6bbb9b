//! What the grow-or-remap policy achieves. Every figure here is deterministic.

mod invented;
mod recorded;

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
