//! The manual's pages whose Rust examples need this crate, so that `cargo test` runs them.

#[doc = include_str!("../../docs/traces.md")]
struct Traces;
