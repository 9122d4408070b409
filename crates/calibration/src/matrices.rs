//! Row-major matrices of f32.

use packmat_kernels::reduce::{Accumulation, sum_of_squares};
use packmat_kernels::{Precision, Product, Target};
use packmat_tensor::Matrix;
use rayon::prelude::*;

use crate::Result;

/// `values` has `cols` columns.
pub fn transposed(values: &[f32], cols: usize) -> Vec<f32> {
    let mut out = Vec::new();
    transpose_into(values, cols, &mut out);
    out
}

/// The same, in the memory that `out` has.
pub fn transpose_into(values: &[f32], cols: usize, out: &mut Vec<f32>) {
    /// The side of the tiles that are turned over, so that both matrices use whole cache lines.
    const TILE: usize = 16;
    /// Fewer values are not worth waking another thread for.
    const LEAST_PER_TASK: usize = 1 << 16;
    out.resize(values.len(), 0.0);
    let rows = (values.len() / cols).max(1);
    let bands = out.par_chunks_mut(TILE * rows).enumerate();
    bands.with_min_len(LEAST_PER_TASK.div_ceil(TILE * rows)).for_each(|(band, out)| {
        let own = band * TILE..cols.min((band + 1) * TILE);
        let mut tile = [[0.0; TILE]; TILE];
        for (first, source) in (0..).step_by(TILE).zip(values.chunks(TILE * cols)) {
            let height = source.len() / cols;
            for (row, source) in tile.iter_mut().zip(source.chunks(cols)) {
                match source[own.start..].first_chunk() {
                    Some(whole) => *row = *whole,
                    None => row[..own.len()].copy_from_slice(&source[own.clone()]),
                }
            }
            for (col, out) in out.chunks_mut(rows).enumerate() {
                let turned: [f32; TILE] = std::array::from_fn(|row| tile[row][col % TILE]);
                match out[first..].first_chunk_mut() {
                    Some(whole) => *whole = turned,
                    None => out[first..].copy_from_slice(&turned[..height]),
                }
            }
        }
    });
}

/// The product whose weights are `b`, which has `cols` columns.
pub fn product(b: &[f32], cols: usize, precision: Precision) -> Result<Product<'_>> {
    Ok(Product::new(Matrix::new(b, b.len() / cols, cols)?).precision(precision))
}

/// `a·bᵀ`, where both have `cols` columns.
pub fn times_transposed(a: &[f32], b: &[f32], cols: usize) -> Result<Vec<f32>> {
    let mut out = vec![0.0; a.len() / cols * (b.len() / cols)];
    product(b, cols, Precision::Exact)?.apply(a, &mut out)?;
    Ok(out)
}

/// `a·b`, where `b` has `cols` columns.
pub fn times(a: &[f32], b: &[f32], cols: usize) -> Result<Vec<f32>> {
    let inner = b.len() / cols;
    let mut out = vec![0.0; a.len() / inner * cols];
    Product::untransposed(Matrix::new(b, inner, cols)?).apply(a, &mut out)?;
    Ok(out)
}

/// Adds each term to its sum.
pub fn add(sums: &mut [f32], terms: &[f32]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
}

/// Some of the rows, one after another.
pub fn rows_of(values: &[f32], cols: usize, rows: impl Iterator<Item = usize>) -> Vec<f32> {
    Vec::from_iter(rows.map(|row| &values[row * cols..][..cols])).concat()
}

/// The sum of the squares.
pub fn energy(values: &[f32]) -> f64 {
    sum_of_squares(Target::default(), values, Accumulation::F64)
}
