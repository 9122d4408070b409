//! Indices that are computed in a vector, and then used one by one.

use crate::Simd;
use crate::portable::lanes;

/// Two u16 indices in each lane, all of which are known to lie within a table. They are masked all at once,
/// so using one takes no check.
#[derive(Clone, Copy)]
pub struct Indices<S: Simd, T: TableLen> {
    pairs: S::Int,
    table: std::marker::PhantomData<T>,
}

/// Names the length of a table.
pub trait TableLen: Copy {
    /// A power of two, up to 65,536.
    const LEN: usize;
}

impl<S: Simd, T: TableLen> Indices<S, T> {
    /// Each u16 of `pairs`, modulo the table's length.
    #[inline(always)]
    pub fn new(s: S, pairs: S::Int) -> Self {
        let mask = const { (T::LEN - 1) as u16 as u32 * 0x0001_0001 };
        Self { pairs: s.and(pairs, s.splat_u32(mask)), table: std::marker::PhantomData }
    }

    /// Index `half` of a lane.
    #[inline(always)]
    pub fn get(&self, lane: usize, half: usize) -> usize {
        let index =
            usize::from(lanes::<u16, _>(std::slice::from_ref(&self.pairs))[2 * lane + half]);
        // SAFETY: `new` left no bit that `LEN - 1` lacks.
        unsafe { std::hint::assert_unchecked(index < T::LEN) };
        index
    }
}
