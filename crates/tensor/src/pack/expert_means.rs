//! Statistics for each expert of a layer, however few tokens it saw.
//!
//! Each expert counts as having seen some further tokens, which are typical of its layer. So one that saw
//! many has nearly its own statistics, and one that saw none has the layer's.

/// Those further tokens, for a diagonal.
const TYPICAL_TOKENS: f32 = 16.0;
/// Full moments need more: one for so many columns.
const COLS_PER_TYPICAL_TOKEN: f32 = 4.0;

/// Turns each expert's sums of `x·xᵀ`, or of its diagonal, into means. `counts` are the tokens that each
/// saw, and they are not all zero.
pub fn average_by_expert(sums: &mut [f32], counts: &[f32], cols: usize) {
    if let [count] = counts {
        return sums.iter_mut().for_each(|sum| *sum /= count);
    }
    let len = sums.len() / counts.len();
    let typical = typical_moments(sums, counts, cols);
    let added = if len == cols { TYPICAL_TOKENS } else { cols as f32 / COLS_PER_TYPICAL_TOKEN };
    for (sums, count) in sums.chunks_mut(len).zip(counts) {
        for (sum, typical) in sums.iter_mut().zip(&typical) {
            *sum = (*sum + added * typical) / (count + added);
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
