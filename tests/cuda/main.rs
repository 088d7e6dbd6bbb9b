//! The heap on the strict test driver, which fails a test on any race, early unmap, broken capture or leak.
//!
//! Its streams finish only when waited for, so a missing wait shows every time.

mod adoption;
mod captures;
mod compaction;
mod devices;
mod driver_calls;
mod failures;
mod fences;
mod graphs;
mod interleavings;
mod mappings;
mod mix;
mod process;
mod pytorch_semantics;
mod registration;
mod rig;
mod routing;
mod scene;
mod sharing;
mod sleep;
mod soak;
mod stream_kinds;
mod streams;
mod transient;
