//! From the totals of a strip of rows to the results.

use packmat_codecs::ggml::GgmlMatrix;
use packmat_simd::{Columns, Simd, Target};

use super::scheme::Totals;
use super::terms::Terms;
use crate::finish::Finish;
use crate::planes::dot_in_f64;
use crate::scratch::with_scratch;

/// One task's part of the output, and all that it is made from.
pub(super) struct Outputs<'a> {
    pub(super) target: Target,
    /// The task's rows of the weights.
    pub(super) matrix: GgmlMatrix<'a>,
    pub(super) x: &'a [f32],
    pub(super) lists: &'a [Terms],
    pub(super) finish: Finish<'a>,
    /// The place of the task's first row in the whole output.
    pub(super) first_row: usize,
    pub(super) out: Columns<'a, f32>,
}

impl Outputs<'_> {
    /// Writes the results of one list's inputs, for the strips from `row` on.
    #[inline(always)]
    pub(super) fn write<S: Simd, const STRIPS: usize>(
        &mut self,
        s: S,
        list: usize,
        row: usize,
        totals: &Totals<S, STRIPS>,
    ) {
        let first_input = list * self.lists[0].gains().len();
        let terms = &self.lists[list];
        let end = self.out.width().min(row + STRIPS * S::LANES);
        for (index, gain) in terms.gains().iter().enumerate() {
            let planes = &totals[index * terms.planes()..][..terms.planes()];
            let out = &mut self.out.row(first_input + index)[row..end];
            let mut results = [s.splat(0.0); STRIPS];
            // This becomes NaN if a result is not finite.
            let mut zeros = s.splat(0.0);
            for strip in 0..STRIPS {
                let mut sum = s.splat(0.0);
                for plane in planes.iter().rev() {
                    sum = s.add(sum, plane[strip]);
                }
                results[strip] =
                    s.mul(s.mul(sum, s.splat(gain.recip())), s.splat(self.matrix.scale()));
                zeros = s.mul_add(results[strip], s.splat(0.0), zeros);
            }
            let first = self.first_row + row;
            if out.len() == STRIPS * S::LANES && !s.sum(zeros).is_nan() {
                self.finish.store(s, first, &mut results, out);
            } else {
                let spilled = results;
                out.copy_from_slice(&bytemuck::cast_slice(&spilled)[..out.len()]);
                let [_, cols] = self.matrix.shape();
                let x = &self.x[(first_input + index) * cols..][..cols];
                if out.iter().any(|result| !result.is_finite()) {
                    multiply_decoded(self.target, &self.matrix.slice_rows(row..end), x, out);
                }
                self.finish.apply_cheap_stage(first, out);
            }
        }
    }
}

/// Replaces the results that are not finite, since rounded operands say nothing reliable
/// about an infinity.
#[cold]
fn multiply_decoded(target: Target, matrix: &GgmlMatrix<'_>, x: &[f32], y: &mut [f32]) {
    with_scratch(x.len(), |weights| {
        for (row, y) in y.iter_mut().enumerate().filter(|(_, y)| !y.is_finite()) {
            matrix.decode(target, row * x.len(), weights).expect("the row exists");
            *y = dot_in_f64(weights, x);
        }
    });
}
