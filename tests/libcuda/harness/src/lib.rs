//! Gives a test a fresh strict test driver, and fails it on any violation or leak.
//!
//! ```
//! let gpu = strict_gpu::Gpu::new(); // first, so that it is dropped last
//! let (one, other) = (gpu.stream(), gpu.stream());
//! let buffer = gpu.alloc(1 << 30);
//! gpu.fill(one, buffer, 1 << 30, 7);
//! gpu.check(other, buffer, 1 << 30, 7); // nothing orders this after the fill
//! gpu.expect_violation("race");
//! ```
//!
//! Once a [`Gpu`] has been made, opening `libcuda.so.1` or `libcuda.so` in this process finds the test driver.
//! What its methods ask of the driver is neither counted nor failed on purpose, and they leave the thread's
//! context as it was. They panic if the driver refuses.

mod controls;
mod gpu;
pub mod raw;
mod work;

use std::path::Path;
use std::process::Command;

pub use controls::{ANY_CALL, Live, Pace};
pub use gpu::Gpu;
pub use work::{CaptureMode, Event, Graph, Stream};

/// The kernels that the test driver emulates, as PTX that also runs on a GPU.
pub const PTX: &str = include_str!("../../../../doctor/src/kernels.ptx");

/// The exit status of a process that broke a rule.
pub const EXIT_VIOLATION: i32 = 86;

/// The folder to put on a subprocess's `LD_LIBRARY_PATH`.
pub fn library_dir() -> &'static Path {
    Path::new(concat!(env!("OUT_DIR"), "/lib"))
}

/// Makes `command` run on the test driver, with leaks at exit counted as violations.
pub fn on_test_driver(command: &mut Command) -> &mut Command {
    let mut path = library_dir().as_os_str().to_owned();
    if let Some(rest) = std::env::var_os("LD_LIBRARY_PATH").filter(|rest| !rest.is_empty()) {
        path.extend([":".as_ref(), rest.as_os_str()]);
    }
    command.env("LD_LIBRARY_PATH", path).env("STRICT_CUDA_CHECK_LEAKS", "1")
}
