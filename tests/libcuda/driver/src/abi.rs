//! The C types that cross the boundary.

use std::ffi::{CStr, c_char, c_void};

use crate::status::{Result, require};

/// Any opaque handle: a context, stream, event, graph, module or physical allocation.
pub type Handle = u64;

/// `CUmemLocation`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Location {
    pub kind: u32,
    pub id: i32,
}

/// `CUmemAllocationProp`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct AllocationProp {
    pub kind: u32,
    pub handle_types: u32,
    pub location: Location,
    pub win32_metadata: usize,
    pub compression: u8,
    pub rdma_capable: u8,
    pub usage: u16,
    pub reserved: [u8; 4],
}

/// `CUmemAccessDesc`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct AccessDesc {
    pub location: Location,
    pub flags: u32,
}

/// `CUlaunchConfig`, up to its attributes.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct LaunchConfig {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared: u32,
    pub stream: Handle,
}

/// `CUipcMemHandle` or `CUipcEventHandle`. Calls take it by value, which C passes the same way whatever its fields are.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct IpcHandle(pub [u64; 8]);

const _: () = assert!(size_of::<AllocationProp>() == 32 && size_of::<AccessDesc>() == 12);

/// `CUhostFn`.
pub type HostFn = unsafe extern "C" fn(*mut c_void);

/// A pointer argument. Only a C caller can make one, and it vouches that the pointer is null or valid for
/// what the call documents. That is why the methods are safe.
#[repr(transparent)]
pub struct Ptr<T>(*mut T);

impl<T: Copy> Ptr<T> {
    fn checked(&self) -> Result<*mut T> {
        require!(!self.0.is_null(), "a pointer argument is null");
        Ok(self.0)
    }

    pub fn address(&self) -> u64 {
        self.0 as u64
    }

    pub fn get(&self) -> Result<T> {
        // SAFETY: not null, so valid by the caller's word.
        Ok(unsafe { self.checked()?.read_unaligned() })
    }

    pub fn set(&self, value: T) -> Result {
        // SAFETY: not null, so valid by the caller's word.
        unsafe { self.checked()?.write_unaligned(value) };
        Ok(())
    }

    /// Writes an optional result.
    pub fn offer(&self, value: T) -> Result {
        if self.0.is_null() { Ok(()) } else { self.set(value) }
    }

    /// The array whose length the caller passed beside the pointer.
    pub fn slice(&self, len: usize) -> Result<&[T]> {
        if len == 0 {
            return Ok(&[]);
        }
        // SAFETY: not null, so valid for the caller's own length.
        Ok(unsafe { std::slice::from_raw_parts(self.checked()?, len) })
    }

    /// Fills the array whose length the caller passed beside the pointer.
    pub fn copy_from(&self, items: &[T]) -> Result {
        if !items.is_empty() {
            // SAFETY: not null, so valid for the caller's own length; `items` is ours.
            unsafe { self.checked()?.copy_from_nonoverlapping(items.as_ptr(), items.len()) };
        }
        Ok(())
    }
}

impl Ptr<c_char> {
    pub fn text(&self) -> Result<String> {
        // SAFETY: not null, so a terminated string by the caller's word.
        Ok(unsafe { CStr::from_ptr(self.checked()?) }.to_string_lossy().into_owned())
    }

    /// Writes as much of `text` as fits in `capacity` bytes, with a terminator.
    pub fn set_text(&self, text: &str, capacity: usize) -> Result {
        let bytes = text.bytes().take(capacity.saturating_sub(1)).chain([0]).take(capacity);
        self.copy_from(&bytes.map(|byte| byte as c_char).collect::<Vec<_>>())
    }
}

impl Ptr<usize> {
    /// Reads one argument from a kernel's array of pointers to arguments.
    pub fn argument<T: Copy>(&self, index: usize) -> Result<T> {
        Ptr(self.slice(index + 1)?[index] as *mut T).get()
    }
}
