//! Result codes, and the difference between a refusal and a violation.

/// A `CUresult`.
pub type Code = u32;

macro_rules! codes {
    ($($name:ident = $value:literal,)*) => {
        $(pub const $name: Code = $value;)*

        /// The code's name in `cuda.h`, terminated for C.
        pub fn name(code: Code) -> Option<&'static str> {
            match code {
                SUCCESS => Some("CUDA_SUCCESS\0"),
                $($name => Some(concat!("CUDA_ERROR_", stringify!($name), "\0")),)*
                _ => None,
            }
        }
    };
}

pub const SUCCESS: Code = 0;

codes! {
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    DEINITIALIZED = 4,
    STUB_LIBRARY = 34,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    PEER_ACCESS_UNSUPPORTED = 217,
    OPERATING_SYSTEM = 304,
    INVALID_HANDLE = 400,
    ILLEGAL_STATE = 401,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    LAUNCH_TIMEOUT = 702,
    PEER_ACCESS_ALREADY_ENABLED = 704,
    CONTEXT_IS_DESTROYED = 709,
    LAUNCH_FAILED = 719,
    NOT_PERMITTED = 800,
    NOT_SUPPORTED = 801,
    SYSTEM_DRIVER_MISMATCH = 803,
    STREAM_CAPTURE_UNSUPPORTED = 900,
    STREAM_CAPTURE_INVALIDATED = 901,
    STREAM_CAPTURE_MERGE = 902,
    STREAM_CAPTURE_UNMATCHED = 903,
    STREAM_CAPTURE_UNJOINED = 904,
    STREAM_CAPTURE_ISOLATION = 905,
    STREAM_CAPTURE_IMPLICIT = 906,
    CAPTURED_EVENT = 907,
    STREAM_CAPTURE_WRONG_THREAD = 908,
    UNKNOWN = 999,
}

/// Whether `cuda.h` says that every later call fails with the same code.
pub fn is_sticky(code: Code) -> bool {
    matches!(code, 226 | ILLEGAL_ADDRESS | LAUNCH_TIMEOUT | 710 | 714..=LAUNCH_FAILED | 721 | 810 | 911)
}

/// Why a call did not succeed.
#[derive(Debug)]
pub enum Error {
    /// Something that can happen to a correct program, such as running out of memory.
    Refused(Code),
    /// The caller broke a rule. It gets the code, and the test fails with the message.
    Violation(Code, String),
}

pub type Result<T = ()> = std::result::Result<T, Error>;

/// Returns a violation with this code and message.
macro_rules! violation {
    ($code:ident, $($message:tt)+) => {
        return Err($crate::status::Error::Violation($crate::status::$code, format!($($message)+)))
    };
}

/// Returns a violation with `INVALID_VALUE` unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            $crate::status::violation!(INVALID_VALUE, $($message)+);
        }
    };
}

/// Returns a refusal with this code.
macro_rules! refuse {
    ($code:ident) => {
        return Err($crate::status::Error::Refused($crate::status::$code))
    };
}

pub(crate) use {refuse, require, violation};
