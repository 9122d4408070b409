//! The mean of `x·xᵀ` over the inputs of a matrix, or its diagonal.

use packmat_codecs::feedback::limited;
use packmat_kernels::{Precision, Rows, RowsMut};
use packmat_tensor::average_by_expert;
use rayon::prelude::*;

use crate::Result;
use crate::matrices::{energy, product, transposed};

/// Inputs are collected until there are this many, so that their product is an efficient one.
const PENDING: usize = 1024;
/// The result is symmetric, so it is cut into this many bands of rows, and each is summed only up to the
/// diagonal. Fewer rows than this make no efficient product.
const BANDS: usize = 8;
const LEAST_BAND_ROWS: usize = 192;
/// No input's sum of squares counts for more than this many times the median one's. A text's first token
/// can have 300,000 times that, and would drown all the others.
pub const MOST_ENERGY: f64 = 100.0;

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
    #[doc(hidden)]
    pub fn shape(self, cols: usize, experts: Option<usize>) -> Vec<usize> {
        match self {
            Self::Full => experts.into_iter().chain([cols, cols]).collect(),
            Self::Diagonal => vec![experts.unwrap_or(1) * cols],
        }
    }
}

/// Sums over the inputs so far.
pub struct Moments {
    detail: Detail,
    pub(crate) cols: usize,
    /// Of the lower triangle, or of the diagonal.
    sums: Vec<f32>,
    pending: Vec<f32>,
    /// Each input may come with a *drift* `d` of this length.
    drift_len: usize,
    /// The sum of `d·xᵀ`.
    pub(crate) drift_sums: Vec<f32>,
    pending_drifts: Vec<f32>,
    /// The inputs that are in the sums.
    pub(crate) count: usize,
    limits_energy: bool,
    precision: Precision,
}

impl Moments {
    /// For a file. Full moments are the true ones there: they show a massive input's direction, so the
    /// encoders can limit it. A diagonal would make its columns look large in all inputs.
    pub fn new(detail: Detail, cols: usize) -> Self {
        Self {
            detail,
            cols,
            sums: vec![0.0; detail.shape(cols, None).iter().product()],
            pending: Vec::new(),
            drift_len: 0,
            drift_sums: Vec::new(),
            pending_drifts: Vec::new(),
            count: 0,
            limits_energy: detail == Detail::Diagonal,
            precision: Precision::Exact,
        }
    }

    /// For rounding at once, with drifts of `drift_len` values or none. The moments are summed in
    /// 16 bits: in 8, they might no longer be those of any inputs.
    pub fn for_rounding(cols: usize, drift_len: usize) -> Self {
        Self {
            drift_len,
            drift_sums: vec![0.0; drift_len * cols],
            limits_energy: true,
            precision: Precision::Fast,
            ..Self::new(Detail::Full, cols)
        }
    }

    /// Whole inputs, one after another.
    pub fn add(&mut self, inputs: &[f32]) -> Result<()> {
        self.add_with_drifts(inputs, &[])
    }

    /// The same, each with its drift.
    pub fn add_with_drifts(&mut self, inputs: &[f32], drifts: &[f32]) -> Result<()> {
        self.pending.extend_from_slice(inputs);
        self.pending_drifts.extend_from_slice(drifts);
        if self.pending.len() >= PENDING * self.cols { self.flush() } else { Ok(()) }
    }

    /// The means of one matrix, or those of each expert of a stack.
    pub fn finish(all: impl IntoIterator<Item = Self>) -> Result<Vec<f32>> {
        let (mut means, mut counts, mut cols) = (Vec::new(), Vec::new(), 0);
        for mut moments in all {
            moments.flush()?;
            cols = moments.cols;
            counts.push(moments.count as f32);
            // A lone matrix's sums are large, and need no copy.
            if means.is_empty() {
                means = moments.into_sums();
            } else {
                means.append(&mut moments.into_sums());
            }
        }
        average_by_expert(&mut means, &counts, cols);
        Ok(means)
    }

    fn band_rows(&self) -> usize {
        (self.cols / BANDS).max(LEAST_BAND_ROWS)
    }

    fn into_sums(self) -> Vec<f32> {
        let band_rows = self.band_rows();
        let Self { detail, cols, mut sums, .. } = self;
        if detail == Detail::Full {
            for first in (band_rows..cols).step_by(band_rows) {
                let (above, rest) = sums.split_at_mut(first * cols);
                let band = &rest[..rest.len().min(band_rows * cols)];
                let mirrored = transposed(band, cols);
                for (row, mirrored) in
                    above.chunks_mut(cols).zip(mirrored.chunks(band.len() / cols))
                {
                    row[first..][..mirrored.len()].copy_from_slice(mirrored);
                }
            }
        }
        sums
    }

    pub(crate) fn flush(&mut self) -> Result<()> {
        let cols = self.cols;
        let count = self.pending.len() / cols;
        if count == 0 {
            return Ok(());
        }
        if self.limits_energy {
            self.limit_massive_inputs();
        }
        self.count += count;
        if self.detail == Detail::Diagonal {
            for input in self.pending.chunks(cols) {
                self.sums.iter_mut().zip(input).for_each(|(sum, x)| *sum += x * x);
            }
        } else {
            self.add_products(&transposed(&self.pending, cols), count)?;
        }
        self.pending.clear();
        self.pending_drifts.clear();
        Ok(())
    }

    /// `columns` has each column's values in the `count` pending inputs.
    fn add_products(&mut self, columns: &[f32], count: usize) -> Result<()> {
        let (cols, band_rows) = (self.cols, self.band_rows());
        for (first, sums) in (0..).step_by(band_rows).zip(self.sums.chunks_mut(band_rows * cols)) {
            let end = cols.min(first + band_rows);
            let so_far = &columns[..end * count];
            let sums = RowsMut::new(sums, cols)?.columns(0..end)?;
            product(so_far, count, self.precision)?
                .add_to_rows(Rows::new(&so_far[first * count..], count)?, sums)?;
        }
        if self.drift_len > 0 {
            let drifts = transposed(&self.pending_drifts, self.drift_len);
            let sums = RowsMut::new(&mut self.drift_sums, cols)?;
            product(columns, count, Precision::Int8)?
                .add_to_rows(Rows::new(&drifts, count)?, sums)?;
        }
        Ok(())
    }

    /// An input and its drift are turned down together, whichever of them is massive.
    fn limit_massive_inputs(&mut self) {
        let mut shares = vec![1f64; self.pending.len() / self.cols];
        let mut parts =
            [(&mut self.pending, self.cols), (&mut self.pending_drifts, self.drift_len.max(1))];
        for (values, len) in &parts {
            let energies: Vec<f64> = values.par_chunks(*len).map(energy).collect();
            for ((share, allowed), energy) in
                shares.iter_mut().zip(limited(&energies, MOST_ENERGY)).zip(&energies)
            {
                *share = share.min(allowed / energy);
            }
        }
        for (values, len) in &mut parts {
            for (values, share) in
                values.chunks_mut(*len).zip(&shares).filter(|&(_, &share)| share < 1.0)
            {
                values.iter_mut().for_each(|value| *value *= share.sqrt() as f32);
            }
        }
    }
}
