//! The driver's entry points, found at run time.
//!
//! The types are cudarc's, but the function pointers are our own. cudarc's panic when the library
//! or a symbol is missing, prefer a toolkit's stub to the driver, and return a Rust enum, for which
//! a code from a newer driver would be undefined behaviour.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::OnceLock;

use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdeviceptr, CUevent, CUmemAccessDesc, CUmemAllocationProp,
    CUmemGenericAllocationHandle, CUstream,
};
use libloading::Library;

use crate::error::{DriverError, Error, Unavailable};

/// What a driver call returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
#[must_use]
pub(super) struct Status(pub(super) c_uint);

impl Status {
    pub(super) const SUCCESS: Self = Self(0);
    const STUB_LIBRARY: Self = Self(34);
    const REQUIRES_NEWER_DRIVER: Self = Self(36);
    const NO_DEVICE: Self = Self(100);
    pub(super) const NOT_READY: Self = Self(600);
    const NOT_SUPPORTED: Self = Self(801);
    pub(super) const CAPTURE_UNSUPPORTED: Self = Self(900);
    pub(super) const CAPTURE_IMPLICIT: Self = Self(906);

    pub(super) fn check(self, call: &'static str) -> Result<(), DriverError> {
        let code = self.0 as i32;
        let lost = |why| Err(DriverError::lost(call, code, why));
        let why = match code {
            0 => return Ok(()),
            2 => return Err(DriverError::out_of_memory(call, code, "out of memory")),
            4 => return lost("the driver is shutting down"),
            709 => return lost("the context has been destroyed"),
            700 => return lost("a kernel used an illegal address"),
            214 | 226 | 702 | 710 | 714..=719 | 721 => return lost("a kernel or the device failed"),
            810 => return lost("the MPS server has terminated this client"),
            911 => return lost("a device outside CUDA reported an error"),
            1 => "invalid value",
            3 => "the driver is not initialised",
            101 => "no such device",
            201 => "invalid context",
            304 => "a call to the operating system failed, as at the limit on open files (ulimit -n)",
            400 => "invalid handle",
            800 => "not permitted",
            801 => "not supported",
            803 => "the kernel module and the driver library do not match",
            900..=908 => "not allowed while a graph is being captured",
            _ => "see CUresult in cuda.h",
        };
        Err(DriverError::failed(call, code, why))
    }

    /// Whether the driver has the symbol but cannot make the call here.
    pub(super) fn is_unsupported(self) -> bool {
        self == Self::NOT_SUPPORTED || self == Self::REQUIRES_NEWER_DRIVER
    }

    /// For queries, where not being ready is an answer.
    pub(super) fn is_ready(self, call: &'static str) -> Result<bool, DriverError> {
        if self == Self::NOT_READY { Ok(false) } else { self.check(call).map(|()| true) }
    }
}

/// Calls an entry point, and turns its status into an error that names it.
macro_rules! call {
    ($api:expr, $name:ident($($argument:expr),* $(,)?)) => {
        ($api.$name)($($argument),*).check(stringify!($name))
    };
}
pub(super) use call;

macro_rules! entry_points {
    ($($name:ident($($parameter:ty),*);)*) => {
        #[allow(non_snake_case, reason = "the driver's own names")]
        #[derive(Debug)]
        pub(super) struct Api {
            $(pub(super) $name: unsafe extern "C" fn($($parameter),*) -> Status,)*
            /// Drivers before CUDA 12.5 lack it.
            pub(super) cuCtxRecordEvent: Option<unsafe extern "C" fn(CUcontext, CUevent) -> Status>,
            _library: Library,
        }

        impl Api {
            fn bind(library: Library) -> Result<Self, Unavailable> {
                Ok(Self {
                    // SAFETY: the type is the one that cuda.h gives, and the library outlives the pointer.
                    $($name: *unsafe { library.get(stringify!($name)) }
                        .map_err(|_| Unavailable::OldDriver { missing: stringify!($name) })?,)*
                    // SAFETY: as above.
                    cuCtxRecordEvent: unsafe { library.get("cuCtxRecordEvent") }.ok().map(|symbol| *symbol),
                    _library: library,
                })
            }
        }
    };
}

entry_points! {
    cuInit(c_uint);
    cuDriverGetVersion(*mut c_int);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut CUdevice, c_int);
    cuDeviceGetAttribute(*mut c_int, c_uint, CUdevice);
    cuDeviceGetUuid_v2(*mut [u8; 16], CUdevice);
    cuDeviceCanAccessPeer(*mut c_int, CUdevice, CUdevice);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuDevicePrimaryCtxRelease_v2(CUdevice);
    cuCtxPushCurrent_v2(CUcontext);
    cuCtxPopCurrent_v2(*mut CUcontext);
    cuCtxSynchronize();
    cuThreadExchangeStreamCaptureMode(*mut c_uint);
    cuMemGetInfo_v2(*mut usize, *mut usize);
    cuMemGetAllocationGranularity(*mut usize, *const CUmemAllocationProp, c_uint);
    cuMemAddressReserve(*mut CUdeviceptr, usize, usize, CUdeviceptr, u64);
    cuMemAddressFree(CUdeviceptr, usize);
    cuMemCreate(*mut CUmemGenericAllocationHandle, usize, *const CUmemAllocationProp, u64);
    cuMemRelease(CUmemGenericAllocationHandle);
    cuMemMap(CUdeviceptr, usize, usize, CUmemGenericAllocationHandle, u64);
    cuMemSetAccess(CUdeviceptr, usize, *const CUmemAccessDesc, usize);
    cuMemUnmap(CUdeviceptr, usize);
    cuMemExportToShareableHandle(*mut c_int, CUmemGenericAllocationHandle, c_uint, u64);
    cuMemImportFromShareableHandle(*mut CUmemGenericAllocationHandle, *mut c_void, c_uint);
    cuMemcpyDtoDAsync_v2(CUdeviceptr, CUdeviceptr, usize, CUstream);
    cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream);
    cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
    cuStreamCreate(*mut CUstream, c_uint);
    cuStreamDestroy_v2(CUstream);
    cuStreamGetId(CUstream, *mut u64);
    cuStreamSynchronize(CUstream);
    cuStreamWaitEvent(CUstream, CUevent, c_uint);
    cuStreamGetCaptureInfo_v2(CUstream, *mut c_uint, *mut u64, *mut c_void, *mut c_void, *mut usize);
    cuEventCreate(*mut CUevent, c_uint);
    cuEventDestroy_v2(CUevent);
    cuEventRecord(CUevent, CUstream);
    cuEventQuery(CUevent);
    cuEventSynchronize(CUevent);
}

impl Api {
    /// Loads the driver. A failure is not remembered, so a later call may succeed.
    pub(super) fn load() -> Result<&'static Self, Unavailable> {
        static API: OnceLock<Api> = OnceLock::new();
        if let Some(api) = API.get() {
            return Ok(api);
        }
        // SAFETY: loading the CUDA driver runs only its own initialisers.
        let library = unsafe { Library::new("libcuda.so.1") };
        let api = Self::bind(library.map_err(|error| Unavailable::NoDriver { detail: describe(&error) })?)?;
        Ok(API.get_or_init(|| api))
    }

    pub(super) fn init(&self) -> Result<(), Error> {
        // SAFETY: it takes no pointer, and may be called any number of times.
        match unsafe { (self.cuInit)(0) } {
            Status::NO_DEVICE => Err(Unavailable::NoDevice { ordinal: 0, count: 0 }.into()),
            Status::STUB_LIBRARY => {
                Err(Unavailable::NoDriver { detail: "it is a toolkit's stub".into() }.into())
            }
            status => Ok(status.check("cuInit")?),
        }
    }

    /// Whether `cuCtxRecordEvent` should work. Trying it out could invalidate the caller's capture.
    pub(super) fn has_context_events(&self) -> Result<bool, DriverError> {
        const FIRST_VERSION: c_int = 12050;
        let mut version = 0;
        // SAFETY: it writes one integer.
        unsafe { call!(self, cuDriverGetVersion(&mut version)) }?;
        Ok(self.cuCtxRecordEvent.is_some() && version >= FIRST_VERSION)
    }
}

/// The loader's own words, which libloading keeps in the error's source.
fn describe(error: &libloading::Error) -> String {
    std::error::Error::source(error).map_or_else(|| error.to_string(), ToString::to_string)
}
