//! The caller's memory: results, arrays, and structs that may be shorter than ours.

use std::mem::MaybeUninit;

use crate::status::vmheap_status::VMHEAP_INVALID_ARGUMENT;
use crate::status::{Failure, Result, run, vmheap_status};

/// Runs the body of an export that has a result, unless there is nowhere to put it.
#[inline]
pub(crate) fn answer<T>(out: Option<&mut MaybeUninit<T>>, body: impl FnOnce() -> Result<T>) -> vmheap_status {
    run(|| {
        let out = out.ok_or_else(|| Failure::null("pointer for the result"))?;
        out.write(body()?);
        Ok(())
    })
}

/// # Safety
/// `sizes` is null, or points to `count` sizes that stay as they are for `'a`.
pub(crate) unsafe fn size_list<'a>(sizes: *const u64, count: usize) -> Result<&'a [u64]> {
    match (count, sizes.is_null()) {
        (0, _) => Ok(&[]),
        (_, true) => Err(Failure::null("array of sizes")),
        // SAFETY: the caller vouches for it.
        (_, false) => Ok(unsafe { std::slice::from_raw_parts(sizes, count) }),
    }
}

/// A struct that the caller allocates, and to whose end a release may add fields.
///
/// It must not end in padding, or an old program's padding would be a new field.
pub(crate) trait Growing: Sized {
    const NAME: &str;
    /// Its size in the first release that had it. This never changes.
    const FIRST_SIZE: usize;

    fn check(start: *const Self, size: usize) -> Result<()> {
        let (name, ours) = (Self::NAME, size_of::<Self>());
        if start.is_null() {
            return Err(Failure::null(&format!("pointer to the {name}")));
        }
        let message = if size < Self::FIRST_SIZE {
            format!("no {name} is as small as {size} bytes; pass sizeof({name})")
        } else if size > ours {
            format!("a {name} has {ours} bytes, not {size}; is the library older than the program's header?")
        } else {
            return Ok(());
        };
        Err(Failure::new(VMHEAP_INVALID_ARGUMENT, message))
    }
}

/// The caller's struct, with zeros in the fields that it does not know.
///
/// # Safety
/// `start` is null or points to `size` bytes, and any bytes make a valid `T`.
pub(crate) unsafe fn read_struct<T: Growing>(start: *const T, size: usize) -> Result<T> {
    T::check(start, size)?;
    let mut whole = MaybeUninit::<T>::zeroed();
    // SAFETY: the caller has `size` bytes, `check` saw that a `T` has as many, and any bytes make a `T`.
    unsafe {
        whole.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(start.cast(), size);
        Ok(whole.assume_init())
    }
}

/// `answer`, writing only the fields that the caller knows.
///
/// # Safety
/// `out` is null, or points to `size` bytes that may be written.
pub(crate) unsafe fn answer_struct<T: Growing>(
    out: *mut T,
    size: usize,
    body: impl FnOnce() -> Result<T>,
) -> vmheap_status {
    run(|| {
        T::check(out, size)?;
        let whole = body()?;
        // SAFETY: the caller has `size` bytes, and `check` saw that a `T` has as many.
        unsafe { out.cast::<u8>().copy_from_nonoverlapping((&raw const whole).cast(), size) };
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// It began with two fields, and has gained a third.
    type Grown = [u64; 3];

    impl Growing for Grown {
        const NAME: &str = "grown";
        const FIRST_SIZE: usize = 16;
    }

    #[test]
    fn an_older_program_is_read_and_written_only_as_far_as_it_knows() {
        let mut theirs: Grown = [1, 2, 99];
        // SAFETY: it has more than 16 bytes, and holds plain numbers.
        unsafe {
            assert_eq!(read_struct(&raw const theirs, 16).unwrap(), [1, 2, 0]);
            assert_eq!(answer_struct(&raw mut theirs, 16, || Ok([4, 5, 6])), vmheap_status::VMHEAP_OK);
        }
        assert_eq!(theirs, [4, 5, 99]);
    }
}
