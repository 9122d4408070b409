//! The mean of `x·xᵀ` over the inputs of a matrix, or its diagonal.

use packmat_tensor::average_by_expert;

use super::matrices::{add, times_transposed, transposed};
use crate::Result;

/// Inputs are collected until there are this many, so that their product is an efficient one.
const PENDING: usize = 512;
/// The result is symmetric, so each band of this many rows is summed only up to the diagonal.
const BAND: usize = 192;
/// In a diagonal, no input's sum of squares counts for more than this many times the median one's. A
/// text's first token can have 300,000 times that. Full moments show such a token's direction, so there the
/// encoders limit it; a diagonal would make its columns look large in all tokens.
const MOST_ENERGY: f64 = 100.0;

/// How much is recorded of a matrix's inputs `x`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Detail {
    /// The mean of `x·xᵀ`.
    Full,
    /// Only each input's mean square, which makes a far smaller file.
    Diagonal,
}

impl Detail {
    /// That of the statistics of a matrix, or of a stack of so many experts.
    pub(super) fn shape(self, cols: usize, experts: Option<usize>) -> Vec<usize> {
        match self {
            Self::Full => experts.into_iter().chain([cols, cols]).collect(),
            Self::Diagonal => vec![experts.unwrap_or(1) * cols],
        }
    }
}

pub(super) struct Moments {
    detail: Detail,
    cols: usize,
    sums: Vec<f32>,
    pending: Vec<f32>,
    count: usize,
}

impl Moments {
    pub(super) fn new(detail: Detail, cols: usize) -> Self {
        let sums = vec![0.0; detail.shape(cols, None).iter().product()];
        Self { detail, cols, sums, pending: Vec::new(), count: 0 }
    }

    pub(super) fn add(&mut self, inputs: &[f32]) -> Result<()> {
        self.pending.extend(inputs);
        if self.pending.len() >= PENDING * self.cols { self.flush() } else { Ok(()) }
    }

    /// The means of one matrix, or those of each expert of a stack.
    pub(super) fn finish(all: Vec<Self>) -> Result<Vec<f32>> {
        let cols = all[0].cols;
        let (mut means, mut counts) =
            (Vec::with_capacity(all.len() * all[0].sums.len()), Vec::new());
        for mut moments in all {
            moments.flush()?;
            counts.push(moments.count as f32);
            means.append(&mut moments.into_sums());
        }
        average_by_expert(&mut means, &counts, cols);
        Ok(means)
    }

    fn into_sums(self) -> Vec<f32> {
        let Self { detail, cols, mut sums, .. } = self;
        if detail == Detail::Full {
            for first in (0..cols).step_by(BAND) {
                for col in 0..first {
                    for row in first..cols.min(first + BAND) {
                        sums[col * cols + row] = sums[row * cols + col];
                    }
                }
            }
        }
        sums
    }

    fn flush(&mut self) -> Result<()> {
        let cols = self.cols;
        let count = self.pending.len() / cols;
        if count == 0 {
            return Ok(());
        }
        if self.detail == Detail::Diagonal {
            limit_massive_inputs(&mut self.pending, cols);
        }
        let columns = transposed(&self.pending, cols);
        self.pending.clear();
        self.count += count;
        if self.detail == Detail::Diagonal {
            for (sum, column) in self.sums.iter_mut().zip(columns.chunks(count)) {
                *sum += column.iter().map(|x| x * x).sum::<f32>();
            }
            return Ok(());
        }
        for (first, sums) in (0..).step_by(BAND).zip(self.sums.chunks_mut(BAND * cols)) {
            let end = cols.min(first + BAND);
            let so_far = &columns[..end * count];
            let products = times_transposed(&so_far[first * count..], so_far, count)?;
            for (sums, products) in sums.chunks_mut(cols).zip(products.chunks(end)) {
                add(sums, products);
            }
        }
        Ok(())
    }
}

fn limit_massive_inputs(inputs: &mut [f32], cols: usize) {
    let energy = |input: &[f32]| input.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>();
    let mut energies = Vec::from_iter(inputs.chunks(cols).map(energy).filter(|&sum| sum > 0.0));
    energies.sort_by(f64::total_cmp);
    let Some(median) = energies.get(energies.len().saturating_sub(1) / 2) else { return };
    for input in inputs.chunks_mut(cols) {
        let factor = (MOST_ENERGY * median / energy(input)).sqrt().min(1.0) as f32;
        input.iter_mut().for_each(|x| *x *= factor);
    }
}
