//! Address bookkeeping and compaction planning for vmheap.
//!
//! This crate is internal: use `vmheap`. It has no driver, lock, clock or I/O. What the driver
//! knows comes in as values, and what the driver should do goes out as a [`Plan`].
//!
//! The modules, from the bottom up. Each uses only those before it.
//!
//! | Layer | Modules |
//! |---|---|
//! | vocabulary | `units`, `timeline`, `cost`, `plan` |
//! | books | `arena` (spans, bins, chunks), `policy`, `rhythm`, `space` (all arenas under one capacity) |
//! | predicting | `fit`, `predictor` |
//! | ways to make room | `window` (grow and remap), `copy`, `rewind`, `sweep`, `shed`, `lend` |
//! | choosing among them | `route`, `gather`, `shortage` |
//! | judging | [`check`], which uses the books alone |

#![forbid(unsafe_code)]

mod arena;
pub mod check;
mod copy;
mod cost;
mod fit;
mod gather;
mod lend;
mod plan;
mod policy;
mod predictor;
mod rewind;
mod rhythm;
mod route;
mod shed;
mod shortage;
mod space;
mod sweep;
mod timeline;
mod units;
mod window;

pub use arena::{Arena, Backing, BlockFlags, BrokenInvariant, Span, State, Ties, Use};
pub use cost::{Cost, Prices};
pub use gather::Gathering;
pub use plan::{Move, Plan, Route, Step};
pub use policy::Policy;
pub use predictor::{Evidence, Verdict};
pub use route::Request;
pub use shortage::{Obstacle, Shortage};
pub use space::{BlockId, Freed, Rules, Space};
pub use timeline::{Epoch, Mark, Marks, StreamId, Timeline};
pub use units::{
    ALIGNMENT, ArenaId, Bytes, ChunkId, Extent, Offset, PoolId, Slot, Slots, SpanId, round_size,
};
