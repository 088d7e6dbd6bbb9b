//! Marks in a block's memory that show whether it has kept its contents.
//!
//! A block has a stamp at each end and one at every multiple of the chunk size in between. Those
//! addresses are shared by all blocks, so overlap shows, and few pages of sparse memory are touched.

const STAMP: u64 = 8;

/// Where a block's stamps are, and what they say.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stamps {
    /// No two blocks of a replay have the same.
    pub(super) serial: u64,
    pub(super) size: u64,
    /// The block's address when it was stamped. The stamps move with it.
    pub(super) address: u64,
    pub(super) stride: u64,
}

impl Stamps {
    /// Each stamp's offset, and its bytes with their number.
    pub(super) fn each(self) -> impl Iterator<Item = (u64, [u8; STAMP as usize], usize)> {
        let length = self.size.min(STAMP);
        let last = self.size - length;
        let inner = (self.stride - self.address % self.stride..last).step_by(self.stride as usize);
        let offsets = [0].into_iter().chain(inner).chain((last > 0).then_some(last));
        offsets.map(move |offset| {
            (offset, std::array::from_fn(|nth| self.byte(offset + nth as u64)), length as usize)
        })
    }

    /// A function of the offset alone, so that stamps which overlap agree.
    fn byte(self, offset: u64) -> u8 {
        let mixed = (self.serial ^ offset.rotate_left(32)).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        ((mixed ^ mixed >> 29).wrapping_mul(0xBF58_476D_1CE4_E5B9) >> 56) as u8
    }
}
