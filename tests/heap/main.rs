//! The heap through its public API, on the host and sim drivers.

mod addresses;
mod allocation;
mod compaction;
mod events;
mod flags;
mod hot_path;
mod metrics;
mod out_of_memory;
mod paddle;
mod pools;
mod predictor;
mod process;
mod promises;
mod raw;
mod shadow;
mod statistics;
mod streams;
mod support;
mod threads;
