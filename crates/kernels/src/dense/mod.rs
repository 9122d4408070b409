//! Dense products, by two routes.
//!
//! A small batch is bound by memory or by decoding, so [`fused`] multiplies each block of weights
//! while it is still in registers. A large batch is bound by arithmetic, so [`blocked`] decodes a
//! few rows into the first-level cache once and reuses them for the whole batch.

mod arithmetic;
mod blocked;
mod fused;
mod panel;
mod rounding;
mod span;

use packmat_simd::{Columns, Target};
use packmat_tensor::Matrix;

use crate::product::Finish;
use crate::{Precision, threads};

pub(crate) struct Job<'a> {
    pub(crate) target: Target,
    pub(crate) weights: Matrix<'a>,
    pub(crate) precision: Precision,
    pub(crate) finish: Finish<'a>,
}

/// The lengths have been checked, and none is zero.
pub(crate) fn multiply(job: &Job<'_>, x: &[f32], y: &mut [f32]) {
    let (rows, cols) = (job.weights.rows(), job.weights.cols());
    let large = blocked_batch(job, x.len() / cols);
    let ((x_large, x_small), (y_large, y_small)) =
        (x.split_at(large * cols), y.split_at_mut(large * rows));
    if large > 0 {
        blocked::multiply(job, x_large, y_large);
    }
    if !x_small.is_empty() {
        job.in_tasks(y_small, fused::row_multiple(job.weights), &|first, out| {
            fused::multiply(job, x_small, first, out)
        });
    }
}

/// How many rows of the batch take the blocked route. It pays for whole vectors of them, so a
/// small remainder is better off on the fused one.
fn blocked_batch(job: &Job<'_>, batch: usize) -> usize {
    let lanes = job.target.lanes();
    match batch % lanes {
        _ if batch <= fused::MAX_BATCH => 0,
        rest if rest <= lanes / 4 => batch - rest,
        _ => batch,
    }
}

impl Job<'_> {
    /// Shares the rows of the weights among threads, cutting at multiples of `multiple`. `task`
    /// gets the first of its rows and their columns of `y`.
    fn in_tasks(
        &self,
        y: &mut [f32],
        multiple: usize,
        task: &(dyn Fn(usize, &mut Columns<'_, f32>) + Sync),
    ) {
        let (rows, cols) = (self.weights.rows(), self.weights.cols());
        let units = rows.div_ceil(multiple);
        // Further rows of a batch cost less than the first, which pays for loading and decoding.
        let tasks = threads::task_count((rows * cols).saturating_mul((y.len() / rows).div_ceil(3)))
            .min(units);
        threads::split(
            Columns::new(y, rows),
            tasks,
            &|part| units * part / tasks * multiple,
            &|first, mut out| {
                task(first, &mut out);
                self.finish.apply(first, &mut out);
            },
        );
    }
}
