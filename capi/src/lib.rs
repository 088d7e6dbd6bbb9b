//! The C library. `include/vmheap.h` is generated from these sources, and `docs/c-api.md` introduces it.
//!
//! Every export runs inside `status::run`, which turns errors and panics into a status and a message.
//! No handle is ever followed as a pointer: each is looked up in one of the tables of `handles`.
//! The library keeps no record of pointers, since each heap has its own.
//! What may be added without breaking compiled programs is in `docs/c-api.md`, under Compatibility.
//!
//! The modules, from the bottom up. Each uses only those before it, except that a heap may own a `recorder`.
//!
//! | Layer | Modules |
//! |---|---|
//! | calling conventions | `version`, `status`, `arguments`, `handles`, `log` |
//! | a heap and its memory | `stream`, `heap`, `memory`, `pin`, `block`, `movable`, `dlpack`, `pool`, `graph` |
//! | watching and making room | `stats`, `spans`, `events`, `recorder`, `rules`, `compaction` |
//! | the heaps that frameworks share | `device`, `routing`, `libraries` |
//! | other processes and network cards | `sharing`, `registration` |

#![allow(non_camel_case_types, reason = "the types have their C names")]

mod arguments;
mod block;
mod compaction;
mod device;
mod dlpack;
mod events;
mod graph;
mod handles;
mod heap;
mod libraries;
mod log;
mod memory;
mod movable;
mod pin;
mod pool;
mod recorder;
mod registration;
mod routing;
mod rules;
mod sharing;
mod spans;
mod stats;
mod status;
mod stream;
mod version;
