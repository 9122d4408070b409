//! Small row-major matrices of f32.

use packmat_kernels::Product;
use packmat_tensor::Matrix;

use crate::Result;

pub(super) fn transposed(values: &[f32], cols: usize) -> Vec<f32> {
    /// The rows that are read side by side, so that both sides use whole cache lines.
    const BAND: usize = 16;
    let rows = values.len() / cols;
    let mut out = vec![0.0; values.len()];
    for (first, band) in (0..).step_by(BAND).zip(values.chunks(BAND * cols)) {
        for (col, out) in out.chunks_mut(rows).enumerate() {
            for (to, row) in out[first..].iter_mut().zip(band.chunks(cols)) {
                *to = row[col];
            }
        }
    }
    out
}

/// `a·bᵀ`, where both have `cols` columns.
pub(super) fn times_transposed(a: &[f32], b: &[f32], cols: usize) -> Result<Vec<f32>> {
    let mut out = vec![0.0; a.len() / cols * (b.len() / cols)];
    Product::new(Matrix::new(b, b.len() / cols, cols)?).apply(a, &mut out)?;
    Ok(out)
}

/// `a·b`, where `b` has `cols` columns.
pub(super) fn times(a: &[f32], b: &[f32], cols: usize) -> Result<Vec<f32>> {
    times_transposed(a, &transposed(b, cols), b.len() / cols)
}

pub(super) fn add(sums: &mut [f32], terms: &[f32]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
}

/// Some of the rows, one after another.
pub(super) fn rows_of(values: &[f32], cols: usize, rows: impl Iterator<Item = usize>) -> Vec<f32> {
    rows.flat_map(|row| &values[row * cols..][..cols]).copied().collect()
}
