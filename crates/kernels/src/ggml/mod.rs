//! Products with weights in ggml's block types, as they are stored.
//!
//! The lanes of a vector are rows of the weights, which are transposed in registers as they are
//! read. Inputs are broadcast four bytes at a time. So a *span* of 32 columns takes eight products
//! of bytes and one multiplication by the rows' scales, and nothing is summed across lanes.
//!
//! The weights are never rounded again. An input, which is one row of the batch, becomes a sum of
//! *terms*: 32 bytes with one step. It has one for each span under `int8`, two under `fast` and three
//! when exact, and one more for each outlier. Every precision therefore runs the same loop:
//!
//! ```text
//! write the inputs as terms, sorted by span                                 terms
//! for each band of rows, and each span:
//!     few terms:  unpack the span into registers                            fused
//!     many terms: unpack it into the cache, with its neighbours             blocked
//!     for each of the span's terms:
//!         its total += (levels · its bytes) * the rows' scales * its step   scheme
//!     add up the totals of each input                                       outputs
//! ```

mod bands;
mod blocked;
mod fused;
mod outputs;
mod prefetch;
mod rounding;
mod scheme;
mod term;
mod terms;

use outputs::Outputs;
use packmat_codecs::ggml::GgmlMatrix;
use packmat_simd::{Columns, Target};
use term::SLOTS;
use terms::Terms;

use crate::finish::Finish;
use crate::planes::WORK_PER_VALUE;
use crate::ranges::even_part_len;
use crate::scratch::{first_items, with_spare};
use crate::{Precision, threads};

/// The lists of terms that are made at a time. They are enough to repay unpacking the weights.
const MOST_LISTS: usize = 4;

pub(crate) struct Multiply<'a> {
    pub(crate) target: Target,
    pub(crate) matrix: GgmlMatrix<'a>,
    pub(crate) precision: Precision,
    pub(crate) finish: Finish<'a>,
}

impl Multiply<'_> {
    /// The lengths have been checked, and none is zero.
    pub(crate) fn run(&self, x: &[f32], y: &mut [f32]) {
        let [rows, cols] = self.matrix.shape();
        let batch = x.len() / cols;
        let per_list = SLOTS / self.precision.planes();
        let part = even_part_len(batch, MOST_LISTS * per_list);
        with_spare(|lists: &mut Vec<Terms>| {
            for (x, y) in x.chunks(part * cols).zip(y.chunks_mut(part * rows)) {
                let inputs = x.len() / cols;
                let list_len = even_part_len(inputs, per_list) * cols;
                let lists = first_items(lists, x.len().div_ceil(list_len));
                let Ok(()) = threads::for_each(lists, WORK_PER_VALUE * x.len(), |index, terms| {
                    let x = &x[index * list_len..x.len().min((index + 1) * list_len)];
                    terms.prepare(self.target, &self.matrix, self.precision, x);
                    Ok::<_, std::convert::Infallible>(())
                });
                self.multiply(lists, x, y);
            }
        });
    }

    fn multiply(&self, lists: &[Terms], x: &[f32], y: &mut [f32]) {
        let Self { target, matrix, finish, precision } = *self;
        let [rows, cols] = matrix.shape();
        let slots = x.len() / cols * precision.planes();
        let is_fused = fused::takes(target, matrix.codec(), slots);
        let band = if is_fused { 1 } else { blocked::STRIPS } * target.lanes();
        let work = slots.saturating_mul(rows * cols);
        threads::split_evenly(Columns::new(y, rows), work, band, &|first_row, mut out| {
            let matrix = matrix.slice_rows(first_row..first_row + out.width());
            let outputs = Outputs { target, matrix, x, lists, finish, first_row, out: out.whole() };
            if is_fused {
                fused::multiply(outputs)
            } else {
                blocked::multiply(outputs)
            }
            finish.apply_costly_stage(target, out);
        });
    }
}
