//! Statistics for each expert of a layer, however few tokens it saw.
//!
//! Each expert counts as having seen some further tokens, which are typical of its layer. So one that saw
//! many has nearly its own statistics, and one that saw none has the layer's.

/// Those further tokens, for a diagonal.
const TYPICAL_TOKENS: f32 = 16.0;
/// Full moments need more: one for so many columns.
const COLS_PER_TYPICAL_TOKEN: f32 = 4.0;

/// The further tokens that each expert of one layer gets.
#[derive(Debug)]
pub struct ExpertPrior {
    moments: Vec<f32>,
    tokens: f32,
}

impl ExpertPrior {
    /// `sums` are each expert's sums of `x·xᵀ`, or of its diagonal. `counts` are the tokens that each saw,
    /// and they are not all zero. A lone matrix gets no further tokens.
    pub fn new(sums: &[f32], counts: &[f32], cols: usize) -> Self {
        if counts.len() == 1 {
            return Self { moments: Vec::new(), tokens: 0.0 };
        }
        let moments = typical_moments(sums, counts, cols);
        let is_diagonal = moments.len() == cols;
        let tokens =
            if is_diagonal { TYPICAL_TOKENS } else { cols as f32 / COLS_PER_TYPICAL_TOKEN };
        Self { moments, tokens }
    }

    /// The mean for the `sum` at that `position` among the sums of an expert that saw `count` tokens.
    pub fn mean(&self, position: usize, sum: f32, count: f32) -> f32 {
        let typical = self.moments.get(position).unwrap_or(&0.0);
        (sum + self.tokens * typical) / (count + self.tokens)
    }
}

/// Turns the sums that [`ExpertPrior::new`] takes into means.
pub fn average_by_expert(sums: &mut [f32], counts: &[f32], cols: usize) {
    let prior = ExpertPrior::new(sums, counts, cols);
    let len = sums.len() / counts.len();
    for (sums, &count) in sums.chunks_mut(len).zip(counts) {
        for (position, sum) in sums.iter_mut().enumerate() {
            *sum = prior.mean(position, *sum, count);
        }
    }
}

/// The mean over all tokens, with each expert's inputs brought to the energy of the median expert's. The
/// huge activations that a few experts have would otherwise seem to be those of all.
fn typical_moments(sums: &[f32], counts: &[f32], cols: usize) -> Vec<f32> {
    let len = sums.len() / counts.len();
    let energy = |(sums, count): (&[f32], &f32)| {
        sums.iter().step_by(if len == cols { 1 } else { cols + 1 }).sum::<f32>() / count
    };
    let energies = Vec::from_iter(sums.chunks(len).zip(counts).map(energy));
    let mut known = Vec::from_iter(energies.iter().copied().filter(|energy| energy.is_normal()));
    known.sort_by(f32::total_cmp);
    let mut typical = vec![0.0; len];
    let tokens: f32 = counts.iter().sum();
    for (sums, energy) in sums.chunks(len).zip(energies).filter(|(_, energy)| energy.is_normal()) {
        let factor = known[known.len() / 2] / energy / tokens;
        typical.iter_mut().zip(sums).for_each(|(mean, sum)| *mean += factor * sum);
    }
    typical
}
