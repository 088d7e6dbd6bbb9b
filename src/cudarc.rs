//! The heap's memory in cudarc's calls.
//!
//! A [`Buffer`] is not a cudarc slice, because a kernel argument cannot see the stream that it is
//! launched on. It is lent to a stream, and the guard of that loan is what cudarc takes.
//!
//! ```
//! # let _gpu = strict_gpu::Gpu::new();
//! use cudarc::driver::CudaContext;
//! use vmheap::cudarc::{Buffer, stream_of};
//! use vmheap::{Config, Heap};
//!
//! let context = CudaContext::new(0)?;
//! let (compute, copy) = (context.new_stream()?, context.new_stream()?);
//! let heap = Heap::cuda(stream_of(&compute)?, Config::from_env()?)?;
//!
//! let mut tokens = Buffer::<u32>::zeroed(&heap, &compute, 4)?;
//! copy.memcpy_htod(&[7, 8], &mut tokens.slice_mut(2..)?.on_mut(&copy)?)?;
//! assert_eq!(compute.clone_dtoh(&tokens.on(&compute)?)?, [0, 0, 7, 8]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod buffer;
#[allow(unsafe_code, reason = "cudarc's trait for kernel arguments is unsafe")]
mod guard;
mod order;
#[allow(unsafe_code, reason = "adopting a raw handle")]
mod streams;
mod view;

/// The bound on a [`Buffer`]'s elements. `half` implements it under its feature `bytemuck`.
pub use bytemuck::AnyBitPattern;

pub use self::buffer::Buffer;
pub use self::guard::{Guard, GuardMut};
pub use self::streams::stream_of;
pub use self::view::{View, ViewMut};
