//! Trusting statistics no further than their few inputs allow.

use crate::Error;

/// Statistics of a few thousand inputs show correlations that other inputs will not have. Each
/// column's own term is raised by this share, which keeps the feedback from relying on them.
const DAMPING: f64 = 0.25;

/// The columns' own terms, raised by a share and then by the `floor` for all of them.
pub(crate) fn damped(
    mean_squares: &[f32],
    floor: impl FnOnce(&[f64]) -> f64,
) -> Result<Vec<f64>, Error> {
    if !mean_squares.iter().all(|square| square.is_finite() && *square >= 0.0) {
        return Err(Error::Statistics);
    }
    let squares: Vec<f64> = mean_squares.iter().copied().map(f64::from).collect();
    let floor = floor(&squares);
    Ok(squares.iter().map(|square| square * (1.0 + DAMPING) + floor).collect())
}
