//! Damping and factorising moments.

use packmat_codecs::feedback::{Cholesky, Factorisation};
use packmat_tensor::{Progress, Target, run_stage};

use crate::Result;

/// This share of the median is added to each term of a diagonal, for columns that were never seen active.
const FLOOR: f32 = 0.02;

/// The terms of a `diagonal`, raised by the share `damping` of themselves and by a floor.
pub(crate) fn damped(diagonal: impl Iterator<Item = f32>, damping: f32) -> Vec<f32> {
    let diagonal = Vec::from_iter(diagonal);
    let mut positive = Vec::from_iter(diagonal.iter().copied().filter(|&term| term > 0.0));
    positive.sort_by(f32::total_cmp);
    let floor = positive.get(positive.len() / 2).map_or(1.0, |median| FLOOR * median);
    diagonal.iter().map(|term| term * (1.0 + damping) + floor.max(f32::MIN_POSITIVE)).collect()
}

/// The factor of the correlations, for a matrix whose diagonal has the `roots`, and whose other terms `moment`
/// gives. Unlike the moments themselves, those suit f32 whatever the sizes of the inputs are.
pub(crate) fn factorise(
    roots: &[f32],
    moment: impl Fn(usize, usize) -> f32,
    progress: &dyn Progress,
) -> Result<Cholesky> {
    let correlation =
        |a: usize, b: usize| if a == b { 1.0 } else { moment(a, b) / roots[a] / roots[b] };
    let factorisation = Factorisation::of(Target::default(), roots.len(), correlation);
    Ok(factorisation.finish(|tasks| run_stage(tasks, progress))?)
}
