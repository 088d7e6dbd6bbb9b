//! Any call of the driver, by name, exactly as the code under test would make it.

use std::ffi::CStr;
use std::sync::LazyLock;

use libloading::Library;

/// The driver, then its alias. Neither is ever closed.
static LIBRARIES: LazyLock<[Library; 2]> = LazyLock::new(|| {
    ["libcuda.so.1", "libcuda.so"].map(|name| {
        let path = crate::library_dir().join(name);
        // SAFETY: these are our own libraries, and they have no initialisers.
        unsafe { Library::new(&path) }.unwrap_or_else(|error| panic!("{}: {error:?}", path.display()))
    })
});

/// What can be passed in an integer register.
pub trait Argument {
    /// The register's value.
    fn word(self) -> u64;
}

macro_rules! arguments {
    ($(<$($generic:ident)?> $kind:ty => |$value:ident| $word:expr;)*) => {$(
        impl<$($generic: ?Sized)?> Argument for $kind {
            fn word(self) -> u64 {
                let $value = self;
                $word
            }
        }
    )*};
}

arguments! {
    <> u64 => |value| value;
    <> u32 => |value| value.into();
    <> i32 => |value| value as u64;
    <> usize => |value| value as u64;
    <> &CStr => |text| text.as_ptr() as u64;
    <T> *const T => |pointer| pointer.cast::<u8>() as u64;
    <T> *mut T => |pointer| pointer.cast::<u8>() as u64;
}

/// Calls a symbol with these arguments and returns its `CUresult`. [`cu!`](crate::cu) is the short way.
///
/// # Safety
/// The arguments must be the call's, and any pointer among them valid for it.
pub unsafe fn call(symbol: &str, arguments: &[u64]) -> u32 {
    // Linux's 64-bit conventions give each integer or pointer a register or slot of its own, and let a
    // function ignore those it does not expect. So one signature fits every call.
    type Call = unsafe extern "C" fn(u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64) -> u32;
    let mut words = [0; 11];
    words[..arguments.len()].copy_from_slice(arguments);
    let [a, b, c, d, e, f, g, h, i, j, k] = words;
    // SAFETY: the signature fits as said above, and the caller vouches for the arguments.
    unsafe {
        LIBRARIES[0].get::<Call>(symbol).expect("the driver has the symbol")(a, b, c, d, e, f, g, h, i, j, k)
    }
}

/// `cu!(cuStreamCreate(&raw mut stream, 1))` makes that call and gives its `CUresult`. It needs `unsafe`, as
/// [`raw::call`](crate::raw::call) does.
#[macro_export]
macro_rules! cu {
    ($symbol:ident($($argument:expr),* $(,)?)) => {
        $crate::raw::call(stringify!($symbol), &[$($crate::raw::Argument::word($argument)),*])
    };
}

/// Makes a call on the test's own behalf. Its pointers must be to locals of the right type.
macro_rules! quietly {
    ($($call:tt)*) => {
        // SAFETY: used only in this crate, with pointers as said above.
        unsafe {
            let was_quiet = $crate::cu!(strict_cuda_quiet(1));
            let code = $crate::cu!($($call)*);
            $crate::cu!(strict_cuda_quiet(was_quiet));
            code
        }
    };
}

/// The same, for a call that must succeed.
macro_rules! must {
    ($gpu:expr, $symbol:ident $arguments:tt) => {{
        let code = $crate::raw::quietly!($symbol $arguments);
        assert!(code == 0, "{} gave {code}; violations: {:#?}", stringify!($symbol), $gpu.take_violations());
    }};
}

pub(crate) use {must, quietly};
