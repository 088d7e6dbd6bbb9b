//! A GPU memory allocator that defragments by remapping physical memory.
//!
//! A job dies of fragmentation when enough memory is free but no piece of it is large enough. vmheap
//! maps physical chunks into a reserved address range, so it can move free memory to wherever it is
//! needed while live pointers stay put.
//!
//! ```
//! use vmheap::{Config, Heap};
//!
//! const GIB: u64 = 1 << 30;
//! // On a GPU: Heap::cuda(Stream::cuda(0)?, Config::from_env()?)?
//! let heap = Heap::host(Config::default().with_capacity(4 * GIB))?;
//!
//! let [a, b, c, d] = heap.alloc_batch([GIB; 4])?;
//! drop((a, c)); // the device is full, and its free half is in two pieces
//! let big = heap.alloc(2 * GIB)?;
//! assert_eq!(heap.work().copied_bytes, 0); // b and d have not moved
//! # Ok::<(), vmheap::Error>(())
//! ```
//!
//! | To | Start at |
//! |---|---|
//! | allocate, predict and compact | [`Heap`], [`On`], [`Block`], [`Movable`] |
//! | use several streams | [`Stream`], [`Block::record_stream`], [`Block::pin`] |
//! | capture graphs, or give memory back between phases | [`Pool`] |
//! | share with another process, NCCL or a network card | [`Block::export`], [`Heap::import`], [`Registration`] |
//! | tune | [`Config`] |
//! | watch | [`Heap::metrics`], [`Heap::stats`], [`Heap::listen`], [`Heap::snapshot`] |

#![deny(unsafe_code)]

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("vmheap runs on 64-bit Linux only");

#[cfg(feature = "cuda")]
#[allow(unsafe_code, reason = "adopting a raw handle")]
mod adoption;
mod block;
mod breakdown;
mod compaction;
mod config;
#[cfg(feature = "cudarc-0-19")]
pub mod cudarc;
mod device;
#[allow(unsafe_code, reason = "the edge")]
mod driver;
mod engine;
mod error;
mod event;
mod graph;
mod heap;
mod on;
mod oom;
mod pool;
mod raw;
mod registration;
mod routing;
mod sharing;
mod sizes;
mod snapshot;
mod stats;
mod stream;
mod subscription;

#[cfg(feature = "cuda")]
pub use adoption::{AdoptedStreams, CaptureStatus, RawStream};
pub use block::{Block, Movable, Pinned};
pub use breakdown::{Breakdown, SizeClass, Tally};
pub use compaction::{Budget, Cause, Compaction, Prediction, Rule};
pub use config::{Config, Prices, Setting, Value};
pub use device::{Backend, Device};
pub use error::{ConfigError, DriverError, Error, Result, Unavailable};
pub use event::{Event, EventKind};
pub use graph::{Capture, Graph};
pub use heap::{Heap, NoCompact};
pub use on::On;
pub use oom::{Diagnosis, Limit, Obstacle, OutOfMemory, Remedy};
pub use pool::{Checkpoint, Pool, Sleep};
pub use raw::{Raw, RawBlock};
pub use registration::{Chunks, Registration};
pub use routing::{PoolName, PoolRouter};
pub use sharing::{ImportCounts, Imported, ShareHandle, SharingError};
pub use sizes::Sizes;
pub use snapshot::{ArenaSnapshot, Snapshot, Span, SpanState};
pub use stats::{Metric, Metrics, Stats, Usage, Work};
pub use stream::{Fence, Stream};
pub use subscription::Subscription;

#[cfg(doctest)]
mod manual;
