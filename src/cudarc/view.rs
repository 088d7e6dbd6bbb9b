//! Ranges of a buffer.

use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use cudarc::driver::CudaStream;

use super::buffer::Storage;
use super::{Guard, GuardMut};
use crate::error::{Error, Result};

/// Elements that lie within the block, so that no offset overflows.
#[derive(Debug)]
pub(super) struct Region<'a, T> {
    pub(super) storage: &'a Storage,
    pub(super) start: usize,
    pub(super) len: usize,
    pub(super) element: PhantomData<T>,
}

impl<T> Clone for Region<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Region<'_, T> {}

impl<T> Region<'_, T> {
    pub(super) fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        // Wider numbers, since a bound may be `usize::MAX` and exclusive the other way.
        let start = match range.start_bound() {
            Bound::Included(&start) => start as u128,
            Bound::Excluded(&before) => before as u128 + 1,
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last as u128 + 1,
            Bound::Excluded(&end) => end as u128,
            Bound::Unbounded => self.len as u128,
        };
        if start > end || end > self.len as u128 {
            return Err(Error::InvalidArgument(format!(
                "{start}..{end} is not a range of {} elements",
                self.len
            )));
        }
        Ok(Self { start: self.start + start as usize, len: (end - start) as usize, ..self })
    }
}

/// A range of a [`Buffer`](super::Buffer), for reading.
#[derive(Clone, Copy, Debug)]
pub struct View<'a, T>(pub(super) Region<'a, T>);

/// A range of a [`Buffer`](super::Buffer), for writing.
#[derive(Debug)]
pub struct ViewMut<'a, T>(pub(super) Region<'a, T>);

impl<'a, T> View<'a, T> {
    /// How many elements it has.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.0.len == 0
    }

    /// Some of its elements, counted from its own first.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        self.0.slice(range).map(Self)
    }

    /// See [`Buffer::on`](super::Buffer::on).
    pub fn on(&self, stream: &Arc<CudaStream>) -> Result<Guard<'a, T>> {
        Guard::new(self.0, stream)
    }
}

impl<T> ViewMut<'_, T> {
    /// How many elements it has.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.0.len == 0
    }

    /// The same range, for reading.
    pub fn view(&self) -> View<'_, T> {
        View(self.0)
    }

    /// Some of its elements, counted from its own first.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T>> {
        self.0.slice(range).map(ViewMut)
    }

    /// The elements before `middle`, and the rest. Both can be lent at once.
    pub fn split_at(self, middle: usize) -> Result<(Self, Self)> {
        Ok((Self(self.0.slice(..middle)?), Self(self.0.slice(middle..)?)))
    }

    /// See [`Buffer::on_mut`](super::Buffer::on_mut).
    pub fn on_mut(&mut self, stream: &Arc<CudaStream>) -> Result<GuardMut<'_, T>> {
        GuardMut::new(self.0, stream)
    }
}
