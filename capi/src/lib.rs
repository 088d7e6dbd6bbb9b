//! The C library. `include/vmheap.h` is generated from these sources, and `docs/c-api.md` introduces it.
//!
//! Every export runs inside `status::run`, which turns errors and panics into a status and a message.
//! No handle is ever followed as a pointer: each is looked up in the `registry`.
//! What may be added without breaking compiled programs is in `docs/c-api.md`, under Compatibility.

#![allow(non_camel_case_types, reason = "the types have their C names")]

mod arguments;
mod block;
mod compaction;
mod events;
mod graph;
mod heap;
mod memory;
mod pool;
mod recorder;
mod registry;
mod spans;
mod stats;
mod status;
mod stream;
mod version;
