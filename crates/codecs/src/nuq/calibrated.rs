//! NUQ that minimises the error of a matrix's outputs, not of its weights.
//!
//! With `H` the mean of `x·xᵀ` over the inputs, a row's error `e` costs `e·H·eᵀ`. Factoring `H`
//! says how much of each column's rounding error the columns after it can make up for, and what
//! is left weights the clustering. The columns that matter most are rounded first.

use multiversion::multiversion;
use packmat_simd::{Extras, Kernel, Simd, Target};

use super::fit::Fitter;
use super::{CENTRES, GROUP, GROUP_BYTES, Table, nearest_index};
use crate::{Codec, Error, Stream, largest_magnitude, sfp};

/// The rows that are rounded side by side, in vector lanes.
const BAND: usize = 64;
/// Statistics of a few thousand inputs show correlations that other inputs will not have. Each
/// column's own term is raised by this share, which keeps the feedback from relying on them.
const DAMPING: f64 = 0.25;
/// This share of the mean is added to each column's term too, for columns that were never active.
const FLOOR: f64 = 0.002;
/// After the feedback, each weight is rounded again in view of all the others, this many times.
const SWEEPS: usize = 2;

/// What is known about the inputs that a matrix multiplies.
#[derive(Clone, Debug)]
pub struct InputStatistics {
    /// What an error in each column costs, near 1 on average.
    importance: Vec<f32>,
    feedback: Option<Feedback>,
}

#[derive(Clone, Debug)]
struct Feedback {
    /// The columns, in the order that they are rounded. The matrices below are in that order.
    order: Vec<usize>,
    /// Row `k` has the shares of the errors before column `k` that it makes up for.
    earlier: Vec<f32>,
    /// Row `k` has the same for the errors of all columns, its own included as 1.
    all: Vec<f32>,
}

impl InputStatistics {
    /// From the mean square of each input. This only weights the clustering.
    pub fn from_mean_squares(mean_squares: &[f32]) -> Result<Self, Error> {
        Ok(Self { importance: near_one(&damped_diagonal(mean_squares)?), feedback: None })
    }

    /// From the mean of `x·xᵀ`, row-major `[cols, cols]`. It takes `cols³ / 3` steps and
    /// `16 * cols²` bytes.
    pub fn from_second_moments(
        target: Target,
        moments: &[f32],
        cols: usize,
    ) -> Result<Self, Error> {
        Error::check_length(cols.saturating_mul(cols), moments.len())?;
        largest_magnitude(target, moments).map_err(|_| Error::Statistics)?;
        let diagonal =
            damped_diagonal(&moments.iter().copied().step_by(cols + 1).collect::<Vec<_>>())?;
        let mut order: Vec<usize> = (0..cols).collect();
        order.sort_by(|&a, &b| diagonal[b].total_cmp(&diagonal[a]));
        let moment = |a: usize, b: usize| {
            if a == b { diagonal[order[a]] } else { moments[order[a] * cols + order[b]].into() }
        };

        // The factorisation runs from the last column to the first.
        let mut factor: Vec<f64> =
            (0..cols * cols).rev().map(|i| moment(i / cols, i % cols)).collect();
        if !cholesky(&mut factor, cols) {
            return Err(Error::Statistics);
        }
        let factor = |a: usize, b: usize| factor[cols * cols - 1 - (a * cols + b)];
        let mut left_over = vec![0.0; cols];
        order.iter().enumerate().for_each(|(k, &col)| left_over[col] = factor(k, k).powi(2));
        let table = |share: &dyn Fn(usize, usize) -> f64| {
            (0..cols * cols).map(|i| share(i / cols, i % cols) as f32).collect()
        };
        let earlier = table(&|k, j| if j < k { factor(j, k) / factor(k, k) } else { 0.0 });
        let all = table(&|k, j| moment(k, j) / moment(k, k));
        Ok(Self {
            importance: near_one(&left_over),
            feedback: Some(Feedback { order, earlier, all }),
        })
    }

    /// The length of a row.
    pub fn cols(&self) -> usize {
        self.importance.len()
    }

    /// A matrix can be encoded in pieces of this many values: whole rows, and whole groups.
    pub fn piece_len(&self) -> usize {
        self.cols() * BAND.max(GROUP >> self.cols().trailing_zeros().min(GROUP.ilog2()))
    }

    /// As [`Codec::encode`] with [`Codec::Nuq`], for whole rows. The result is an ordinary stream.
    pub fn encode_nuq(
        &self,
        target: Target,
        rows: &[f32],
        scale: f32,
        out: &mut [u8],
    ) -> Result<(), Error> {
        let (cols, factor) = (self.cols(), Codec::Nuq.factor(scale)?);
        Stream::new(Codec::Nuq, out, rows.len())?;
        Error::check_length(rows.len().checked_next_multiple_of(cols).unwrap_or(0), rows.len())?;
        sfp::check_range(rows, factor, largest_magnitude(target, rows)? * factor.abs())?;
        let mut fitter = Fitter::new(target);
        let piece = self.piece_len().max(GROUP);
        for (rows, out) in rows.chunks(piece).zip(out.chunks_mut(Codec::Nuq.stream_bytes(piece))) {
            let values: Vec<f32> = rows.iter().map(|value| value * factor).collect();
            let weights: Vec<f32> =
                self.importance.iter().copied().cycle().take(values.len()).collect();
            let tables: Vec<Table> = values
                .chunks(GROUP)
                .zip(weights.chunks(GROUP))
                .map(|(x, w)| fitter.fit(x, w))
                .collect();
            let thresholds: Vec<_> = tables.iter().map(|table| table.thresholds()).collect();
            let mut indices = vec![[0; GROUP]; tables.len()];
            let rounding = Rounding {
                values: &values,
                tables: &tables,
                thresholds: &thresholds,
                indices: indices.as_flattened_mut(),
            };
            target.run(Round(rounding, self.feedback.as_ref()));
            for ((table, indices), out) in
                tables.iter().zip(&indices).zip(out.chunks_mut(GROUP_BYTES))
            {
                table.write_group(indices, out);
            }
        }
        Ok(())
    }
}

fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    values.sum::<f64>() / count
}

fn damped_diagonal(mean_squares: &[f32]) -> Result<Vec<f64>, Error> {
    if !mean_squares.iter().all(|square| square.is_finite() && *square >= 0.0) {
        return Err(Error::Statistics);
    }
    let squares = mean_squares.iter().map(|&square| f64::from(square));
    let floor = (FLOOR * mean(squares.clone())).max(1e-100);
    Ok(squares.map(|square| square * (1.0 + DAMPING) + floor).collect())
}

fn near_one(costs: &[f64]) -> Vec<f32> {
    let mean = mean(costs.iter().copied());
    costs.iter().map(|cost| (cost / mean) as f32).collect()
}

/// Replaces the lower triangle of a symmetric matrix with `L`, where the matrix is `L·Lᵀ`.
/// Returns whether it was positive definite.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn cholesky(matrix: &mut [f64], size: usize) -> bool {
    /// A fixed number of partial sums, so that every target adds in the same order.
    #[inline(always)]
    fn dot(a: &[f64], b: &[f64]) -> f64 {
        let ((a, a_rest), (b, b_rest), mut sums) =
            (a.as_chunks::<16>(), b.as_chunks::<16>(), [0.0; 16]);
        for (a, b) in a.iter().zip(b) {
            for lane in 0..16 {
                sums[lane] += a[lane] * b[lane];
            }
        }
        sums.iter().sum::<f64>() + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f64>()
    }
    // A few rows at a time, which share each earlier row while it is in the cache.
    const ROWS: usize = 16;
    for first in (0..size).step_by(ROWS) {
        let end = size.min(first + ROWS);
        for j in 0..end {
            for i in first.max(j)..end {
                let rest =
                    matrix[i * size + j] - dot(&matrix[i * size..][..j], &matrix[j * size..][..j]);
                if i == j && !(rest > 0.0 && rest.is_finite()) {
                    return false;
                }
                matrix[i * size + j] =
                    if i == j { rest.sqrt() } else { rest / matrix[j * size + j] };
            }
        }
    }
    true
}

struct Rounding<'a> {
    values: &'a [f32],
    tables: &'a [Table],
    thresholds: &'a [[f32; CENTRES - 1]],
    indices: &'a mut [u8],
}

impl Rounding<'_> {
    /// Gives value `at` the centre nearest to `value + offset`, and returns its error.
    #[inline(always)]
    fn round(&mut self, at: usize, offset: f32) -> f32 {
        self.indices[at] = nearest_index(&self.thresholds[at / GROUP], self.values[at] + offset);
        self.values[at]
            - sfp::value(self.tables[at / GROUP].centres[usize::from(self.indices[at]) % CENTRES])
    }
}

struct Round<'a>(Rounding<'a>, Option<&'a Feedback>);

impl Kernel for Round<'_> {
    type Output = ();
    const EXTRAS: Extras = Extras::Nothing;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let mut rounding = self.0;
        let Some(Feedback { order, earlier, all }) = self.1 else {
            for at in 0..rounding.values.len() {
                rounding.round(at, 0.0);
            }
            return;
        };
        let (cols, rows) = (order.len(), rounding.values.len() / order.len());
        for first in (0..rows).step_by(BAND) {
            let mut errors = vec![[0.0; BAND]; cols];
            for sweep in 0..=SWEEPS {
                for (k, &col) in order.iter().enumerate() {
                    errors[k] = [0.0; BAND];
                    let shares = if sweep == 0 {
                        &earlier[k * cols..][..k]
                    } else {
                        &all[k * cols..][..cols]
                    };
                    let offsets = weighted_sum(s, shares, &errors);
                    for lane in 0..BAND.min(rows - first) {
                        errors[k][lane] =
                            rounding.round((first + lane) * cols + col, offsets[lane]);
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn weighted_sum<S: Simd>(s: S, shares: &[f32], errors: &[[f32; BAND]]) -> [f32; BAND] {
    let mut sums = [s.splat(0.0); BAND];
    for (&share, errors) in shares.iter().zip(errors) {
        for v in 0..BAND / S::LANES {
            // Not fused, so that every target writes the same bytes.
            sums[v] = s.add(sums[v], s.mul(s.splat(share), s.load(&errors[v * S::LANES..])));
        }
    }
    let mut total = [0.0; BAND];
    for v in 0..BAND / S::LANES {
        s.store(sums[v], &mut total[v * S::LANES..]);
    }
    total
}
