//! Transforming a band of rows, and laying them side by side.

use packmat_simd::{Extras, Kernel, Simd, Target};

use crate::feedback::{SIDE, Square};
use crate::trellis::transform;

/// The transform of up to [`SIDE`] rows of `len` values, times `scales`, which are padded to whole
/// blocks. There is a square for each block, with a column in each of its rows.
pub(super) fn transformed(target: Target, rows: &[f32], len: usize, scales: &[f32]) -> Vec<Square> {
    let mut squares = vec![Square::ZERO; scales.len() / SIDE];
    let mut out = vec![0.0; scales.len()];
    for (row, values) in rows.chunks(len).enumerate() {
        target.run(Forward { values, scales, out: &mut out });
        for (square, block) in squares.iter_mut().zip(out.as_chunks().0) {
            square[row] = *block;
        }
    }
    squares.iter_mut().for_each(Square::transpose);
    squares
}

struct Forward<'a> {
    values: &'a [f32],
    scales: &'a [f32],
    out: &'a mut [f32],
}

impl Kernel for Forward<'_> {
    type Output = ();
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        transform::forward(
            s,
            self.values,
            #[inline(always)]
            |col| s.load(&self.scales[col..]),
            self.out,
        );
    }
}
