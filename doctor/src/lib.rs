//! Checks that a GPU and its driver behave as vmheap assumes, and measures their prices.
//!
//! This crate is internal to the `vmheap` command, and may change in any release. What stays is
//! `vmheap doctor` and its JSON report.
//!
//! ```
//! let mut options = vmheap_doctor::Options::default();
//! options.trace = Some(vmheap_trace::Trace::read("op,id,bytes\nalloc,1,4096\n".as_bytes())?);
//! let report = vmheap_doctor::examine(&options, |stage, _| eprintln!("{stage}"));
//! assert!(report.is_healthy(), "{report}");
//! # Ok::<(), vmheap_trace::ReadError>(())
//! ```

#![deny(unsafe_code)]

mod bench;
mod conformance;
#[allow(unsafe_code, reason = "it calls the CUDA driver")]
mod cuda;
mod display;
mod error;
mod examine;
mod heap;
#[allow(unsafe_code, reason = "it touches the host driver's memory by address")]
mod host;
mod options;
mod prices;
mod probes;
mod replay;
mod report;
#[cfg(test)]
mod tests;

pub use crate::examine::examine;
pub use crate::options::Options;
pub use crate::report::Report;
