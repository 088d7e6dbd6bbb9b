//! Pinned memory as a DLPack tensor, the form in which array libraries pass memory to each other without a copy.
//!
//! A tensor owns a share of its pin, and the importer calls its deleter once, on any thread and at any time. That may be
//! after a Python interpreter has begun to shut down, which is why the deleter is here and not in the Python package.
//!
//! The structs repeat the layouts of `dlpack.h`, version 1.1. They are private, so our header does not clash with that one.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::Arc;

use vmheap::{Backend, Error, Pinned};

use crate::arguments::{Growing, answer, read_struct};
use crate::memory::pointer_to;
use crate::pin::{self, PINS, vmheap_pinned};
use crate::status::{Failure, Result, run, vmheap_status};
use crate::stream::vmheap_stream;

const DEVICE_CPU: i32 = 1;
const DEVICE_CUDA: i32 = 2;
/// NumPy's limit, which is the highest of the array libraries'.
const MOST_DIMENSIONS: u64 = 64;

/// How a tensor lies in a block: in row-major order, with no gaps.
#[repr(C)]
pub struct vmheap_tensor_layout {
    /// The length of each dimension.
    pub shape: *const i64,
    /// How many dimensions there are, at most 64.
    pub dimensions: u64,
    /// The first element's distance from the start of the block, in bytes. It is a multiple of an element's size.
    pub offset: u64,
    /// A `DLDataTypeCode`, such as 0 for a signed integer, 1 for an unsigned one and 2 for a float.
    pub type_code: u32,
    /// The bits in an element: 8, 16, 32, 64 or 128.
    pub type_bits: u32,
}

impl Growing for vmheap_tensor_layout {
    const NAME: &str = "vmheap_tensor_layout";
    const FIRST_SIZE: usize = 32;
}

#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    type_code: u8,
    type_bits: u8,
    type_lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensor`, for importers from before version 1.0.
#[repr(C)]
struct Unversioned {
    tensor: Tensor,
    manager_ctx: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Export<Self>),
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    manager_ctx: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Export<Self>),
    flags: u64,
    tensor: Tensor,
}

/// What the importer sees, followed by what that refers to. Both have the same address.
#[repr(C)]
struct Export<Managed> {
    managed: Managed,
    _shape: Vec<i64>,
    _strides: Vec<i64>,
    _pinned: Arc<Pinned>,
}

/// # Safety
/// `export` came from `vmheap_pinned_to_dlpack`, and has not been deleted.
unsafe extern "C" fn delete<Managed>(export: *mut Export<Managed>) {
    run(|| {
        // SAFETY: it is a box that was given away, and DLPack has the importer delete it once.
        drop(unsafe { Box::from_raw(export) });
        Ok(())
    });
}

fn invalid(message: String) -> Failure {
    Error::InvalidArgument(message).into()
}

impl vmheap_tensor_layout {
    /// # Safety
    /// `shape` has `dimensions` elements.
    unsafe fn read_shape(&self) -> Result<Vec<i64>> {
        if self.dimensions > MOST_DIMENSIONS {
            let count = self.dimensions;
            return Err(invalid(format!("a tensor has at most {MOST_DIMENSIONS} dimensions, not {count}")));
        }
        match (self.dimensions, self.shape.is_null()) {
            (0, _) => Ok(Vec::new()),
            (_, true) => Err(Failure::null("shape")),
            // SAFETY: the caller vouches for it.
            (count, false) => Ok(unsafe { std::slice::from_raw_parts(self.shape, count as usize) }.to_vec()),
        }
    }

    /// The strides, in elements, if a tensor of this shape lies within a block of `size` bytes.
    fn strides_within(&self, shape: &[i64], size: u64) -> Result<Vec<i64>> {
        let Self { offset, type_code, type_bits, .. } = *self;
        if type_code > u8::MAX.into() || ![8, 16, 32, 64, 128].contains(&type_bits) {
            return Err(invalid(format!("DLPack has no type of code {type_code} and {type_bits} bits")));
        }
        let element_size = u64::from(type_bits / 8);
        if offset % element_size != 0 {
            return Err(invalid(format!(
                "the offset, {offset}, is not a multiple of an element's {element_size} bytes"
            )));
        }
        let outside = || {
            let tensor = format!("a tensor of shape {shape:?} and {element_size}-byte elements");
            invalid(format!("{tensor}, at offset {offset}, does not lie within a block of {size} bytes"))
        };
        let (mut strides, mut elements) = (vec![0; shape.len()], 1_i64);
        for (stride, &length) in strides.iter_mut().zip(shape).rev() {
            *stride = elements;
            elements = elements.checked_mul(length).filter(|_| length >= 0).ok_or_else(outside)?;
        }
        match (elements as u64).checked_mul(element_size).and_then(|bytes| bytes.checked_add(offset)) {
            Some(end) if end <= size => Ok(strides),
            _ => Err(outside()),
        }
    }
}

/// Makes a DLPack tensor of pinned memory: a `DLManagedTensorVersioned` if `versioned`, and otherwise a
/// `DLManagedTensor`. The pin is shared, as by `vmheap_pinned_share`, and lasts at least until the tensor's deleter
/// is called. Any thread may call that, at any time.
///
/// # Safety
/// `layout` has `layout_size` bytes, and its shape has as many elements as it says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmheap_pinned_to_dlpack(
    pinned: *mut vmheap_pinned,
    consumer: *mut vmheap_stream,
    layout: *const vmheap_tensor_layout,
    layout_size: usize,
    versioned: bool,
    tensor: Option<&mut MaybeUninit<*mut c_void>>,
) -> vmheap_status {
    answer(tensor, || {
        let pinned = PINS.borrow(pinned)?.clone();
        // SAFETY: the caller vouches for the bytes, and a layout is only numbers and a pointer.
        let layout = unsafe { read_struct(layout, layout_size) }?;
        // SAFETY: the caller vouches for the shape.
        let shape = unsafe { layout.read_shape() }?;
        let strides = layout.strides_within(&shape, pinned.size())?;
        let tensor = Tensor {
            data: pointer_to(pinned.address() + layout.offset),
            device_type: match pinned.device().backend {
                Backend::Cuda => DEVICE_CUDA,
                Backend::Host => DEVICE_CPU,
                _ => return Err(Error::NoContents.into()),
            },
            device_id: pinned.device().ordinal as i32,
            ndim: shape.len() as i32,
            type_code: layout.type_code as u8,
            type_bits: layout.type_bits as u8,
            type_lanes: 1,
            shape: shape.as_ptr(),
            strides: strides.as_ptr(),
            byte_offset: 0,
        };
        pin::share(&pinned, consumer)?;
        let manager_ctx = std::ptr::null_mut();
        Ok(if versioned {
            let managed = Versioned { version: [1, 1], manager_ctx, deleter: delete, flags: 0, tensor };
            give_away(managed, shape, strides, pinned)
        } else {
            give_away(Unversioned { tensor, manager_ctx, deleter: delete }, shape, strides, pinned)
        })
    })
}

fn give_away<Managed>(
    managed: Managed,
    shape: Vec<i64>,
    strides: Vec<i64>,
    pinned: Arc<Pinned>,
) -> *mut c_void {
    Box::into_raw(Box::new(Export { managed, _shape: shape, _strides: strides, _pinned: pinned })).cast()
}

/// The destructor for a Python capsule that holds such a tensor. It deletes the tensor unless an importer has
/// taken it, which an importer says by renaming the capsule.
///
/// # Safety
/// `capsule` is a `PyObject` whose pointer came from `vmheap_pinned_to_dlpack`, under DLPack's name for that kind
/// of tensor. The thread holds the interpreter's lock.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmheap_dlpack_capsule_destructor(capsule: *mut c_void) {
    // SAFETY: the caller vouches for the capsule, whose name tells which struct it holds.
    unsafe {
        if let Some(export) = pointer_in(capsule, c"dltensor_versioned") {
            delete::<Versioned>(export.cast());
        } else if let Some(export) = pointer_in(capsule, c"dltensor") {
            delete::<Unversioned>(export.cast());
        }
    }
}

/// A capsule's pointer, if the capsule has this name. The library is not linked to Python, so it finds the
/// interpreter's functions in the process.
///
/// # Safety
/// `capsule` is a `PyObject`, and the thread holds the interpreter's lock.
unsafe fn pointer_in(capsule: *mut c_void, name: &CStr) -> Option<*mut c_void> {
    type Function<T> = Option<unsafe extern "C" fn(*mut c_void, *const c_char) -> T>;
    // SAFETY: both functions are in Python's stable ABI with these signatures, and a missing one becomes `None`.
    unsafe {
        let find = |symbol: &CStr| libc::dlsym(libc::RTLD_DEFAULT, symbol.as_ptr());
        let is_valid = std::mem::transmute::<*mut c_void, Function<c_int>>(find(c"PyCapsule_IsValid"))?;
        let get = std::mem::transmute::<*mut c_void, Function<*mut c_void>>(find(c"PyCapsule_GetPointer"))?;
        (is_valid(capsule, name.as_ptr()) != 0).then(|| get(capsule, name.as_ptr()))
    }
}
