//! Damping and factorising moments.

use packmat_codecs::feedback::{Cholesky, Factorisation, damped_by};
use packmat_tensor::{Progress, Target, run_stage};

use crate::Result;

/// The terms of a `diagonal`, raised by the share `damping` of themselves and by a floor.
pub(crate) fn damped(diagonal: impl Iterator<Item = f32>, damping: f32) -> Vec<f32> {
    let terms = damped_by(diagonal, damping.into()).into_iter();
    terms.map(|term| (term as f32).max(f32::MIN_POSITIVE)).collect()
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
