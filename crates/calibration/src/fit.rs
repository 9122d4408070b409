//! Making up for the errors of the matrices that were rounded before.
//!
//! A matrix `W` meets the inputs `x` in the original model, and `y` in the model as it is rounded so far.
//! Their difference is the *drift*. A part of it is a linear function of `y`, which least squares finds:
//!
//! ```text
//! x − y ≈ M·y,  with M = mean((x − y)·yᵀ) · mean(y·yᵀ)⁻¹
//! ```
//!
//! So `W + W·M` gives outputs that are nearer to the original ones than those of `W`, and it is rounded in
//! its place. A matrix that adds to the residual stream can make up for that stream's drift too. There the
//! drift is measured at its outputs, and `W + M` is rounded.

use packmat_codecs::feedback::Cholesky;
use packmat_kernels::{Precision, Rows, RowsMut};
use packmat_tensor::{DType, Entry, Progress, Tensor};
use rayon::prelude::*;

use crate::factor::{damped, factorise};
use crate::matrices::{add, product, transposed};
use crate::{Error, Moments, Result, advance};

/// The share of `M` that is applied. All of it would fit the samples best, but not other texts.
const STRENGTH: f32 = 0.8;
/// For least squares, the diagonal is raised by these shares of itself, the second for each column per input
/// that was seen. So `M` follows only the strong directions of the inputs, which other texts have too.
const LEAST_SQUARES_DAMPING: [f32; 2] = [1.0, 2.0];
/// For the feedback it is raised by the columns per input, up to this, beyond what the encoders add for any
/// statistics.
const MOST_FEEDBACK_DAMPING: f32 = 1.0;

/// Where the drift was measured.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Drift {
    /// It is `x − y`.
    OfInputs,
    /// It is what the outputs lack.
    OfOutputs,
}

/// What the matrices with the same inputs are rounded towards, for each expert.
pub struct Fits {
    drift: Drift,
    cols: usize,
    /// `[experts, cols, cols]`, with the damping for the feedback.
    moments: Tensor,
    experts: Vec<Expert>,
}

struct Expert {
    /// The diagonal of its moments, with the damping for least squares.
    diagonal: Vec<f32>,
    /// The mean of `d·yᵀ`, until it is used.
    drift_moments: Vec<f32>,
}

/// The same for one expert, or for matrices that have none.
pub struct Fit {
    pub(crate) moments: Entry,
    correction: Option<Correction>,
}

enum Correction {
    /// `Mᵀ`.
    OfInputs(Vec<f32>),
    /// `M`.
    OfOutputs(Vec<f32>),
}

impl Fits {
    /// From each expert's sums.
    pub fn new(mut all: Vec<Moments>, drift: Drift) -> Result<Self> {
        all.iter_mut().try_for_each(Moments::flush)?;
        let cols = all[0].cols;
        let counts = Vec::from_iter(all.iter().map(|moments| moments.count.max(1) as f32));
        let drift_sums =
            Vec::from_iter(all.iter_mut().map(|moments| std::mem::take(&mut moments.drift_sums)));
        Self::of_means(Moments::finish(all)?, cols, counts, drift_sums, drift)
    }

    /// For a matrix that has no drift to make up for. `moments` are `[cols, cols]`, over `count` inputs.
    pub fn of_moments(moments: Vec<f32>, count: usize) -> Result<Self> {
        let cols = moments.len().isqrt();
        Self::of_means(moments, cols, vec![count as f32], vec![Vec::new()], Drift::OfInputs)
    }

    fn of_means(
        mut means: Vec<f32>,
        cols: usize,
        counts: Vec<f32>,
        drift_sums: Vec<Vec<f32>>,
        drift: Drift,
    ) -> Result<Self> {
        if !means.iter().step_by(cols + 1).all(|square| square.is_finite()) {
            return Err(Error::Invalid("the squares of a matrix's inputs overflow".into()));
        }
        let each = means.chunks_mut(cols * cols).zip(drift_sums).zip(counts);
        let experts = Vec::from_iter(each.map(|((means, mut drift_moments), count)| {
            let cols_per_input = cols as f32 / count;
            let [least, per_col] = LEAST_SQUARES_DAMPING;
            let damping = least + per_col * cols_per_input;
            let diagonal = damped(means.iter().copied().step_by(cols + 1), damping);
            let factor = 1.0 + cols_per_input.min(MOST_FEEDBACK_DAMPING);
            means.iter_mut().step_by(cols + 1).for_each(|term| *term *= factor);
            drift_moments.iter_mut().for_each(|sum| *sum /= count);
            Expert { diagonal, drift_moments }
        }));
        let moments = Tensor::from_values([experts.len(), cols, cols], means)?.into_shared();
        Ok(Self { drift, cols, moments, experts })
    }

    /// How many experts there are. Matrices without any count as one.
    pub fn experts(&self) -> usize {
        self.experts.len()
    }

    /// Solves for the correction of one expert. That can be done once.
    pub fn take(&mut self, expert: usize, progress: &dyn Progress) -> Result<Fit> {
        let cols = self.cols;
        let len = cols * cols * size_of::<f32>();
        let bytes = self.moments.clone().into_storage().slice(expert * len..(expert + 1) * len);
        let bytes = bytes.expect("there is such an expert");
        let moments =
            Entry::from_bytes("the moments of its inputs", DType::F32, [cols, cols], bytes)?;
        let Expert { diagonal, drift_moments } = &mut self.experts[expert];
        let mut solution = std::mem::take(drift_moments);
        // Nothing has drifted before the first matrix that is rounded.
        if solution.iter().all(|&moment| moment == 0.0) {
            return Ok(Fit { moments, correction: None });
        }
        solve(moments.values()?, diagonal, &mut solution, progress)?;
        solution.iter_mut().for_each(|factor| *factor *= STRENGTH);
        let correction = match self.drift {
            Drift::OfInputs => Correction::OfInputs(transposed(&solution, cols)),
            Drift::OfOutputs => Correction::OfOutputs(solution),
        };
        Ok(Fit { moments, correction: Some(correction) })
    }
}

/// Replaces `rows` with `rows·S⁻¹`, where `S` is `moments` with another `diagonal`.
fn solve(
    moments: &[f32],
    diagonal: &[f32],
    rows: &mut [f32],
    progress: &dyn Progress,
) -> Result<()> {
    let cols = diagonal.len();
    let roots = Vec::from_iter(diagonal.iter().map(|term| term.sqrt()));
    let factor = factorise(&roots, |row, col| moments[row * cols + col], progress)?;
    let divide = |band: &mut [f32]| {
        band.chunks_mut(cols)
            .for_each(|row| row.iter_mut().zip(&roots).for_each(|(value, root)| *value /= root));
    };
    rows.par_chunks_mut(Cholesky::BAND_ROWS * cols).try_for_each(|band| {
        divide(band);
        factor.solve(band, cols);
        divide(band);
        advance(progress, 0)
    })
}

impl Fit {
    /// For a tensor that the model multiplies by `scale`.
    pub fn allow_for_scale(&mut self, scale: f32) {
        if let Some(Correction::OfOutputs(changes)) = &mut self.correction
            && scale != 1.0
        {
            let factor = if scale.is_normal() { scale.recip() } else { 0.0 };
            changes.iter_mut().for_each(|change| *change *= factor);
        }
    }

    /// Corrects the `weights` of some `rows`, which count from the expert's first.
    pub(crate) fn correct(&self, rows: &[usize], weights: &mut [f32]) -> Result<()> {
        let cols = weights.len() / rows.len();
        match &self.correction {
            None => {}
            Some(Correction::OfInputs(transpose)) => {
                let original = weights.to_vec();
                product(transpose, cols, Precision::Int8)?
                    .add_to_rows(Rows::new(&original, cols)?, RowsMut::new(weights, cols)?)?;
            }
            Some(Correction::OfOutputs(changes)) => {
                for (weights, row) in weights.chunks_mut(cols).zip(rows) {
                    add(weights, &changes[row * cols..]);
                }
            }
        }
        Ok(())
    }
}
