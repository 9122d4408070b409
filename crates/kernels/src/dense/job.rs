//! What both routes are given, and how they share it among threads.

use std::sync::atomic::{AtomicBool, Ordering};

use packmat_simd::{Columns, Target};
use packmat_tensor::Matrix;

use crate::finish::Finish;
use crate::threads;

/// A matrix as positions in a stream, whose format the caller knows.
#[derive(Clone, Copy)]
pub(super) struct Weights<'a> {
    /// The whole stream.
    pub(super) bytes: &'a [u8],
    /// The position of the first value.
    pub(super) origin: usize,
    pub(super) rows: usize,
    pub(super) cols: usize,
    pub(super) stride: usize,
    pub(super) scale: f32,
}

impl<'a> Weights<'a> {
    pub(super) fn of(matrix: Matrix<'a>) -> Self {
        let (bytes, origin) = matrix.stream().origin();
        Self {
            bytes,
            origin,
            rows: matrix.rows(),
            cols: matrix.cols(),
            stride: matrix.stride(),
            scale: matrix.stream().scale(),
        }
    }

    /// The position of a row's first value.
    #[inline(always)]
    pub(super) fn start(&self, row: usize) -> usize {
        self.origin + row * self.stride
    }
}

pub(super) struct Job<'a> {
    pub(super) target: Target,
    pub(super) weights: Weights<'a>,
    pub(super) finish: Finish<'a>,
}

/// Whether all of some results are finite.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Finiteness {
    AllFinite,
    NotAll,
}

impl Finiteness {
    /// From the sum of the results, each times 0.
    #[inline(always)]
    pub(super) fn of_zeroed_sum(sum: f32) -> Self {
        if sum.is_nan() { Self::NotAll } else { Self::AllFinite }
    }

    pub(super) fn and(self, other: Self) -> Self {
        if self == Self::AllFinite { other } else { self }
    }
}

/// Gets the first of some rows of the weights, and their columns of the output.
pub(super) type Task<'a> = &'a (dyn Fn(usize, &mut Columns<'_, f32>) -> Finiteness + Sync);

impl Job<'_> {
    /// Shares the rows of the weights among threads, cutting at multiples of `multiple`.
    /// Together the tasks multiply `weights` weights with each row of the batch.
    pub(super) fn in_tasks(
        &self,
        y: &mut [f32],
        weights: usize,
        multiple: usize,
        task: Task<'_>,
    ) -> Finiteness {
        let rows = self.weights.rows;
        // Further rows of a batch cost less than the first, which pays for loading and decoding.
        let work = weights.saturating_mul((y.len() / rows).div_ceil(3));
        let finite = AtomicBool::new(true);
        threads::split_evenly(Columns::new(y, rows), work, multiple, &|first, mut out| {
            if task(first, &mut out) != Finiteness::AllFinite {
                finite.store(false, Ordering::Relaxed);
            }
        });
        if finite.into_inner() { Finiteness::AllFinite } else { Finiteness::NotAll }
    }
}
