//! Sums that a family could not find.
//!
//! Rounded operands say nothing reliable about an infinity, and a kernel may multiply a neighbouring row's
//! NaN by zero. So a sum that comes out infinite or NaN is found again, in f64 and from decoded weights.

use super::inputs::Inputs;
use crate::Product;
use crate::families::Tile;
use crate::ranges::parts;
use crate::scratch::with_scratch;

/// The trellis codecs decode so many rows almost as fast as one.
const DECODED_ROWS: usize = 16;

#[cold]
#[inline(never)]
pub(super) fn replace_non_finite(product: &Product<'_>, inputs: &Inputs<'_>, tile: &mut Tile<'_>) {
    let [_, cols] = product.shape();
    let first_row = tile.rows.start;
    with_scratch(DECODED_ROWS * cols, |weights| {
        for rows in parts(tile.rows.clone(), DECODED_ROWS) {
            let weights = &mut weights[..rows.len() * cols];
            let mut is_decoded = false;
            for (input, sums) in tile.each_input() {
                let sums = &mut sums[rows.start - first_row..rows.end - first_row];
                if sums.iter().all(|sum| sum.is_finite()) {
                    continue;
                }
                inputs.with_f32(product.target, input..input + 1, |x| {
                    let x = x.row(0);
                    // A batch may be padded with garbage, which should not cost much.
                    if x.iter().any(|value| value.is_nan()) {
                        return sums.fill(f32::NAN);
                    }
                    if !std::mem::replace(&mut is_decoded, true) {
                        product.weights.family().decode(product.target, rows.clone(), weights);
                    }
                    for (sum, row) in sums.iter_mut().zip(weights.chunks(cols)) {
                        if !sum.is_finite() {
                            *sum = dot_in_f64(row, x);
                        }
                    }
                });
            }
        }
    });
}

fn dot_in_f64(weights: &[f32], x: &[f32]) -> f32 {
    weights.iter().zip(x).map(|(&w, &x)| f64::from(w) * f64::from(x)).sum::<f64>() as f32
}
