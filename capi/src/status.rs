//! How a call ends: its status, and the message of a failure.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use vmheap::{Error, SharingError};
use vmheap_trace::RecordError;

use self::vmheap_status::*;

/// How a call ended. Any value but `VMHEAP_OK`, known or not, is a failure.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum vmheap_status {
    /// It succeeded.
    VMHEAP_OK = 0,
    /// No route makes room for the request. The message says what would help.
    VMHEAP_OUT_OF_MEMORY = 1,
    /// An argument is out of range, or belongs to another heap or device.
    VMHEAP_INVALID_ARGUMENT = 2,
    /// A pointer or handle is null.
    VMHEAP_NULL_POINTER = 3,
    /// A pointer or handle is not a live one: it never came from here, or it was freed already.
    VMHEAP_UNKNOWN_POINTER = 4,
    /// A `FLAGS_*` variable or an option has a value that is not allowed.
    VMHEAP_BAD_SETTING = 5,
    /// There is no CUDA driver, or no GPU that vmheap can use.
    VMHEAP_UNAVAILABLE = 6,
    /// The driver failed a call. The heap is whole.
    VMHEAP_DRIVER_ERROR = 7,
    /// The CUDA context is lost, and the heap with it.
    VMHEAP_CONTEXT_LOST = 8,
    /// Not now: a capture is open, the pool is asleep, or this process is a forked child.
    VMHEAP_WRONG_STATE = 9,
    /// A trace could not be written.
    VMHEAP_IO_ERROR = 10,
    /// A bug in vmheap. A heap that met it in the middle of a change refuses all later calls.
    VMHEAP_INTERNAL_ERROR = 11,
    /// A block could not be exported or imported, as when the other process is gone. The message says why.
    VMHEAP_SHARING_ERROR = 12,
}

#[derive(Debug)]
pub(crate) struct Failure(Box<(vmheap_status, String)>);

pub(crate) type Result<T> = std::result::Result<T, Failure>;

impl Failure {
    #[cold]
    pub(crate) fn new(status: vmheap_status, message: impl ToString) -> Self {
        Self(Box::new((status, message.to_string())))
    }

    #[cold]
    pub(crate) fn null(what: &str) -> Self {
        Self::new(VMHEAP_NULL_POINTER, format!("the {what} is null"))
    }

    fn from_panic(payload: Box<dyn Any + Send>) -> Self {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Self::new(VMHEAP_INTERNAL_ERROR, format!("a bug in vmheap: {text}"))
    }

    #[cold]
    fn report(self) -> vmheap_status {
        let (status, message) = *self.0;
        let message = CString::new(message.replace('\0', " ")).unwrap_or_default();
        // A thread that is ending may have no place for it any more.
        let _ = LAST_ERROR.try_with(|last| last.replace(message));
        status
    }
}

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Self {
        const CUDA_ERROR_OUT_OF_MEMORY: i32 = 2;
        let status = match error {
            Error::OutOfMemory(_) => VMHEAP_OUT_OF_MEMORY,
            // As in making a heap or a stream. A caller recovers in the same way, whichever call ran out.
            Error::Driver(ref cause)
                if cause.call().starts_with("cu") && cause.code() == CUDA_ERROR_OUT_OF_MEMORY =>
            {
                VMHEAP_OUT_OF_MEMORY
            }
            Error::Config(_) => VMHEAP_BAD_SETTING,
            Error::Unavailable(_) => VMHEAP_UNAVAILABLE,
            Error::Driver(_) => VMHEAP_DRIVER_ERROR,
            Error::ContextLost(_) => VMHEAP_CONTEXT_LOST,
            Error::CaptureOpen(_) | Error::PoolAsleep | Error::Forked => VMHEAP_WRONG_STATE,
            Error::Corrupt(_) | Error::Poisoned => VMHEAP_INTERNAL_ERROR,
            Error::Sharing(SharingError::MalformedHandle(_)) => VMHEAP_INVALID_ARGUMENT,
            Error::Sharing(_) => VMHEAP_SHARING_ERROR,
            Error::UnknownAddress(_) => VMHEAP_UNKNOWN_POINTER,
            _ => VMHEAP_INVALID_ARGUMENT,
        };
        Self::new(status, error)
    }
}

impl From<RecordError> for Failure {
    fn from(error: RecordError) -> Self {
        match error {
            RecordError::Heap(error) => error.into(),
            other => Self::new(VMHEAP_IO_ERROR, other),
        }
    }
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// The message of this thread's last failed call, or "". It is valid until the thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// Runs the body of an export.
#[inline]
pub(crate) fn run(body: impl FnOnce() -> Result<()>) -> vmheap_status {
    let result = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| Err(Failure::from_panic(panic)));
    result.map_or_else(Failure::report, |()| VMHEAP_OK)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_and_a_message() {
        assert_eq!(run(|| panic!("span {} is\0lost", 7)), VMHEAP_INTERNAL_ERROR);
        LAST_ERROR.with_borrow(|last| assert_eq!(last.as_c_str(), c"a bug in vmheap: span 7 is lost"));
    }
}
