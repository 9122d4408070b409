//! What happens to the sums of a product.

use packmat_simd::Columns;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Finish<'a> {
    pub(crate) bias: Option<&'a [f32]>,
    pub(crate) relu: bool,
}

impl Finish<'_> {
    /// `out` starts at column `first` of the output.
    pub(crate) fn apply(self, first: usize, out: &mut Columns<'_, f32>) {
        (0..out.rows()).for_each(|row| self.apply_to_row(first, out.row(row)));
    }

    #[inline(always)]
    pub(crate) fn apply_to_row(self, first: usize, row: &mut [f32]) {
        if let Some(bias) = self.bias {
            row.iter_mut().zip(&bias[first..]).for_each(|(y, bias)| *y += bias);
        }
        if self.relu {
            row.iter_mut().for_each(|y| *y = if *y < 0.0 { 0.0 } else { *y });
        }
    }
}
