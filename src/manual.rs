//! The manual's pages, so that `cargo test` runs their Rust examples. Those that need `vmheap-trace` are listed there.

#[doc = include_str!("../README.md")]
struct Readme;

#[doc = include_str!("../docs/architecture.md")]
struct Architecture;

#[doc = include_str!("../docs/compaction.md")]
struct Compaction;

#[cfg(feature = "cudarc-0-19")]
#[doc = include_str!("../docs/cudarc.md")]
struct Cudarc;

#[doc = include_str!("../docs/pools.md")]
struct Pools;

#[doc = include_str!("../docs/sharing.md")]
struct Sharing;

#[doc = include_str!("../docs/streams.md")]
struct Streams;
