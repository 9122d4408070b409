//! Trusting statistics no further than their few inputs allow.

use crate::Error;

/// Statistics of a few thousand inputs show correlations that other inputs will not have. Each
/// column's own term is raised by this share, which keeps the feedback from relying on them.
const DAMPING: f64 = 0.25;
/// This share of the median is added to each column's term, for columns that the statistics never
/// saw active. A share of the mean would let one huge activation drown all the others.
pub(crate) const FLOOR: f64 = 0.02;

/// The columns' own terms, raised by a share of themselves and of their median.
pub(crate) fn damped(mean_squares: &[f32]) -> Result<Vec<f64>, Error> {
    if !mean_squares.iter().all(|square| square.is_finite() && *square >= 0.0) {
        return Err(Error::Statistics);
    }
    let squares: Vec<f64> = mean_squares.iter().copied().map(f64::from).collect();
    let floor = FLOOR * median(&squares).unwrap_or(1.0);
    Ok(squares.iter().map(|square| square * (1.0 + DAMPING) + floor).collect())
}

/// The median of those that are not 0.
pub(crate) fn median(values: &[f64]) -> Option<f64> {
    let mut positive: Vec<f64> = values.iter().copied().filter(|&value| value > 0.0).collect();
    positive.sort_by(f64::total_cmp);
    positive.get(positive.len() / 2).copied()
}
