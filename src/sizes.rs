//! Batches: an array of sizes gives an array of blocks, and a slice gives a list.

/// The sizes of a batch: an array, a slice or a `Vec` of `u64`.
pub trait Sizes: AsRef<[u64]> + sealed::Sealed {
    /// One `T` for each size: `[T; N]` for an array, or else `Vec<T>`.
    type Each<T>;

    #[doc(hidden)]
    fn each<T>(&self, make: impl FnMut(usize) -> T) -> Self::Each<T>;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! array_of_sizes {
    ($($sizes:ty),*) => {$(
        impl<const N: usize> sealed::Sealed for $sizes {}

        impl<const N: usize> Sizes for $sizes {
            type Each<T> = [T; N];

            fn each<T>(&self, make: impl FnMut(usize) -> T) -> [T; N] {
                std::array::from_fn(make)
            }
        }
    )*};
}

macro_rules! list_of_sizes {
    ($($sizes:ty),*) => {$(
        impl sealed::Sealed for $sizes {}

        impl Sizes for $sizes {
            type Each<T> = Vec<T>;

            fn each<T>(&self, make: impl FnMut(usize) -> T) -> Vec<T> {
                (0..self.len()).map(make).collect()
            }
        }
    )*};
}

array_of_sizes!([u64; N], &[u64; N]);
list_of_sizes!(&[u64], Vec<u64>, &Vec<u64>);
