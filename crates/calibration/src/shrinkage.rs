//! Undoing the shrinkage of rounded rows.
//!
//! The rounding with the least error makes every row's outputs a little smaller: by 4 to 9% in `tcq2`.
//! Unlike the other errors, that does not cancel. It adds up over all rows, and in queries and keys it
//! flattens the attention. So a row `r` that aimed at `a` is multiplied by
//!
//! ```text
//! (a·S·aᵀ) / (r·S·aᵀ),  with S the mean of x·xᵀ over the inputs
//! ```
//!
//! which leaves the error in its output uncorrelated with that output.

use packmat_kernels::reduce::{Accumulation, dot};
use packmat_kernels::{Precision, Target};

use crate::Result;
use crate::matrices::product;

/// No type shrinks a row by more. If a row seems to, its outputs were too small to tell.
const MOST_FACTOR: f64 = 1.2;

/// What some rows aim at.
pub(crate) struct Shrinkage<'a> {
    aims: &'a [f32],
    cols: usize,
    /// `a·S` for each row.
    correlations: Vec<f32>,
}

impl<'a> Shrinkage<'a> {
    /// The `exact` columns are neither rounded nor rescaled, and so take no part.
    pub(crate) fn new(aims: &'a [f32], moments: &[f32], exact: &[usize]) -> Result<Self> {
        let cols = moments.len().isqrt();
        let clear_exact = |rows: &mut [f32]| {
            rows.chunks_mut(cols).for_each(|row| exact.iter().for_each(|&col| row[col] = 0.0));
        };
        let mut rounded_part = aims.to_vec();
        clear_exact(&mut rounded_part);
        let mut correlations = vec![0.0; aims.len()];
        product(moments, cols, Precision::Fast)?.apply(&rounded_part, &mut correlations)?;
        clear_exact(&mut correlations);
        Ok(Self { aims, cols, correlations })
    }

    /// What undoes it in one `row`, which was rounded to `values`.
    pub(crate) fn factor(&self, row: usize, values: &[f32]) -> f32 {
        let own = row * self.cols..(row + 1) * self.cols;
        let [aimed, reached] = [&self.aims[own.clone()], values].map(|weights| {
            dot(Target::default(), weights, &self.correlations[own.clone()], Accumulation::F64)
                .unwrap_or(0.0)
        });
        let factor = aimed / reached;
        if (MOST_FACTOR.recip()..MOST_FACTOR).contains(&factor) { factor as f32 } else { 1.0 }
    }
}
