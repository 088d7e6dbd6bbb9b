//! What can go wrong.

use std::borrow::Cow;

use crate::oom::OutOfMemory;
use crate::sharing::SharingError;

/// The result of a call into vmheap.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. After any but [`ContextLost`](Self::ContextLost) and [`Poisoned`](Self::Poisoned), the heap is
/// still consistent and can be used.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The request does not fit, even after growing, remapping and copying.
    #[error(transparent)]
    OutOfMemory(Box<OutOfMemory>),
    /// A flag or setting is wrong.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// There is no GPU that vmheap can use.
    #[error(transparent)]
    Unavailable(#[from] Unavailable),
    /// The driver failed a call.
    #[error(transparent)]
    Driver(DriverError),
    /// CUDA can no longer be used in this process, as after an illegal access in a kernel. Every later call on the
    /// heap gives this error.
    #[error(
        "the device context is lost, and the heap with it: {0}; restart the process to use this GPU again"
    )]
    ContextLost(DriverError),
    /// The stream belongs to another device or driver than the heap.
    #[error("the stream belongs to another device than the heap; use a stream of the heap's own device")]
    ForeignStream,
    /// The block, pool or checkpoint was made by another heap or pool.
    #[error("the {0} belongs to another heap or pool; use it with the one that made it")]
    Foreign(&'static str),
    /// Work cannot be queued on a retired stream.
    #[error("the stream has been retired, so no more work can be queued on it")]
    RetiredStream,
    /// The call would invalidate the capture of a CUDA graph.
    #[error("cannot {0} while a graph is being captured; do it before the capture begins or after it ends")]
    CaptureOpen(&'static str),
    /// The pool has been put to sleep, so it has no physical memory.
    #[error("the pool is asleep; wake it first")]
    PoolAsleep,
    /// A simulated heap only counts bytes, and has no memory behind its addresses.
    #[error(
        "a simulated heap has no contents to read or write; use the host backend for real memory without a GPU"
    )]
    NoContents,
    /// The heap or stream was made before this process forked.
    #[error("this process is a forked child, and cannot use its parent's heap; start workers with spawn")]
    Forked,
    /// An argument is out of range, or the object is in no state for the call.
    #[error("{0}")]
    InvalidArgument(String),
    /// A check, such as [`Heap::validate`](crate::Heap::validate), found a bug in vmheap.
    #[error(
        "the heap's bookkeeping is inconsistent, which is a bug in vmheap; this must hold and does not: {0}"
    )]
    Corrupt(&'static str),
    /// No [raw](crate::Raw) block starts at this address.
    #[error(
        "{0:#x} starts no live block of this heap: it was freed already, points inside a block, or is foreign memory"
    )]
    UnknownAddress(u64),
    /// vmheap panicked in an earlier call, so its bookkeeping cannot be trusted. Every later call on the heap gives
    /// this error. Live blocks stay valid, and no memory is given back until the process ends.
    #[error(
        "the heap is out of service, because a bug in vmheap made an earlier call panic; restart the process"
    )]
    Poisoned,
    /// A block could not be exported or imported.
    #[error(transparent)]
    Sharing(#[from] SharingError),
}

impl Error {
    /// The explanation, if memory ran out.
    pub fn as_out_of_memory(&self) -> Option<&OutOfMemory> {
        match self {
            Self::OutOfMemory(details) => Some(details),
            _ => None,
        }
    }
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        if error.is_context_lost() { Self::ContextLost(error) } else { Self::Driver(error) }
    }
}

/// A flag or setting whose value is not allowed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{name}={value} is not allowed: it must be {allowed}")]
#[non_exhaustive]
pub struct ConfigError {
    /// The flag, or the setting if it has no flag.
    pub name: String,
    /// The value given.
    pub value: String,
    /// What is allowed.
    pub allowed: String,
}

impl ConfigError {
    pub(crate) fn new(name: &str, value: impl ToString, allowed: impl ToString) -> Self {
        Self { name: name.to_owned(), value: value.to_string(), allowed: allowed.to_string() }
    }
}

/// Why there is no GPU to use.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Unavailable {
    /// `libcuda.so.1` could not be loaded.
    #[error(
        "no CUDA driver: cannot load libcuda.so.1 ({detail}); install the NVIDIA driver, or use the host backend"
    )]
    #[non_exhaustive]
    NoDriver {
        /// What the loader said.
        detail: String,
    },
    /// The driver lacks a call.
    #[error("the CUDA driver is too old: it has no {missing}; vmheap needs one for CUDA 12 or later")]
    #[non_exhaustive]
    OldDriver {
        /// The call's name.
        missing: &'static str,
    },
    /// There is no GPU of that number.
    #[error("no GPU {ordinal}: the CUDA driver sees {count}; check CUDA_VISIBLE_DEVICES")]
    #[non_exhaustive]
    NoDevice {
        /// The number asked for.
        ordinal: u32,
        /// How many there are.
        count: u32,
    },
    /// The GPU cannot map physical memory into reserved addresses.
    #[error("GPU {ordinal} does not support virtual memory management (VMM), which vmheap needs")]
    #[non_exhaustive]
    NoVmm {
        /// Its number.
        ordinal: u32,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Severity {
    Failed,
    OutOfMemory,
    Lost,
}

/// A failed call to the CUDA driver or the kernel.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{call} failed with code {code}: {reason}")]
pub struct DriverError {
    call: &'static str,
    code: i32,
    reason: Cow<'static, str>,
    severity: Severity,
}

impl DriverError {
    /// The name of the call.
    pub fn call(&self) -> &str {
        self.call
    }

    /// The `CUresult`, or `errno`.
    pub fn code(&self) -> i32 {
        self.code
    }

    pub(crate) fn failed(call: &'static str, code: i32, reason: impl Into<Cow<'static, str>>) -> Self {
        Self { call, code, reason: reason.into(), severity: Severity::Failed }
    }

    pub(crate) fn out_of_memory(call: &'static str, code: i32, reason: &'static str) -> Self {
        Self { severity: Severity::OutOfMemory, ..Self::failed(call, code, reason) }
    }

    #[cfg(feature = "cuda")]
    pub(crate) fn lost(call: &'static str, code: i32, reason: &'static str) -> Self {
        Self::failed(call, code, reason).into_lost()
    }

    #[cfg(feature = "cuda")]
    pub(crate) fn mismatch() -> Self {
        Self::failed(
            "waiting for a stream",
            400,
            "a CUDA stream and a modelled one cannot wait for each other",
        )
    }

    pub(crate) fn no_device_event() -> Self {
        Self::failed("cuCtxRecordEvent", 801, "the driver cannot record an event for the whole device")
    }

    pub(crate) fn into_lost(self) -> Self {
        Self { severity: Severity::Lost, ..self }
    }

    pub(crate) fn is_context_lost(&self) -> bool {
        self.severity == Severity::Lost
    }

    pub(crate) fn is_due_to_capture(&self) -> bool {
        (900..=908).contains(&self.code)
    }

    pub(crate) fn is_out_of_memory(&self) -> bool {
        self.severity == Severity::OutOfMemory
    }
}
