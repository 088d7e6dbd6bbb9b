//! A block with an element type.

use std::any::type_name;
use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::Arc;

use bytemuck::AnyBitPattern;
use cudarc::driver::{CudaStream, DeviceRepr, ValidAsZeroBits};
use parking_lot::Mutex;

use super::order::Loans;
use super::view::Region;
use super::{Guard, GuardMut, View, ViewMut, stream_of};
use crate::block::Block;
use crate::error::{DriverError, Error, Result};
use crate::heap::Heap;

/// An array in a heap's memory. Dropping it frees it, without waiting.
///
/// Device memory can hold any bytes: it is new, or its pool has slept, or a graph has run over it. So
/// the elements must be [`AnyBitPattern`], and a mask is of `u8`:
///
/// ```compile_fail,E0277
/// fn mask(block: vmheap::Block) {
///     vmheap::cudarc::Buffer::<bool>::from_block(block);
/// }
/// ```
///
/// cudarc takes only its guards, from [`on`](Self::on) and [`on_mut`](Self::on_mut):
///
/// ```compile_fail,E0277
/// fn read(stream: &std::sync::Arc<cudarc::driver::CudaStream>, buffer: &vmheap::cudarc::Buffer<u8>) {
///     stream.clone_dtoh::<u8, _>(buffer);
/// }
/// ```
pub struct Buffer<T> {
    storage: Storage,
    len: usize,
    element: PhantomData<T>,
}

/// What all views of one buffer share.
#[derive(Debug)]
pub(super) struct Storage {
    pub(super) block: Block,
    pub(super) loans: Mutex<Loans>,
}

impl<T: AnyBitPattern> Buffer<T> {
    /// Allocates `len` elements on `stream`. They hold whatever the memory held before.
    pub fn new(heap: &Heap, stream: &Arc<CudaStream>, len: usize) -> Result<Self> {
        let size = len.checked_mul(size_of::<T>()).ok_or_else(|| {
            Error::InvalidArgument(format!("the size of {len} elements of {} overflows", type_name::<T>()))
        })?;
        Ok(Self::over(heap.on(&stream_of(stream)?).alloc(size as u64)?, len))
    }

    /// Allocates `len` elements on `stream`, and queues their zeroing there.
    pub fn zeroed(heap: &Heap, stream: &Arc<CudaStream>, len: usize) -> Result<Self>
    where
        T: DeviceRepr + ValidAsZeroBits,
    {
        let mut buffer = Self::new(heap, stream, len)?;
        if !buffer.storage.block.is_empty() {
            stream.memset_zeros(&mut buffer.on_mut(stream)?).map_err(|error| {
                DriverError::failed("cuMemsetD8Async", error.0 as i32, "cudarc could not zero the buffer")
            })?;
        }
        Ok(buffer)
    }

    /// Takes over a block, such as one of a pool or a batch. Its size must be a whole number of elements.
    pub fn from_block(block: Block) -> Result<Self> {
        let (size, element) = (block.size() as usize, size_of::<T>());
        match size.checked_rem(element) {
            Some(0) => Ok(Self::over(block, size / element)),
            _ => Err(Error::InvalidArgument(format!(
                "a block of {size} bytes is not a whole number of {}, which has {element}",
                type_name::<T>()
            ))),
        }
    }

    fn over(block: Block, len: usize) -> Self {
        Self { storage: Storage { block, loans: Mutex::default() }, len, element: PhantomData }
    }
}

impl<T> Buffer<T> {
    /// How many elements it has.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Lends it to `stream` for reading. The stream waits, on the device, for earlier writes.
    pub fn on(&self, stream: &Arc<CudaStream>) -> Result<Guard<'_, T>> {
        self.view().on(stream)
    }

    /// Lends it to `stream` for writing. The stream waits, on the device, for earlier reads and writes.
    pub fn on_mut(&mut self, stream: &Arc<CudaStream>) -> Result<GuardMut<'_, T>> {
        GuardMut::new(self.region(), stream)
    }

    /// All its elements.
    pub fn view(&self) -> View<'_, T> {
        View(self.region())
    }

    /// All its elements, for writing.
    pub fn view_mut(&mut self) -> ViewMut<'_, T> {
        ViewMut(self.region())
    }

    /// Some of its elements, or an error if it has no such range.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<View<'_, T>> {
        self.view().slice(range)
    }

    /// Some of its elements, for writing.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T>> {
        self.region().slice(range).map(ViewMut)
    }

    fn region(&self) -> Region<'_, T> {
        Region { storage: &self.storage, start: 0, len: self.len, element: PhantomData }
    }
}

impl<T> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} {} at {:#x})", self.len, type_name::<T>(), self.storage.block.address())
    }
}
