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
    Ok(damped_by(mean_squares.iter().copied(), DAMPING))
}

/// The same for terms that are known to be sound, and any `share`.
pub fn damped_by(terms: impl Iterator<Item = f32>, share: f64) -> Vec<f64> {
    let terms = Vec::from_iter(terms.map(f64::from));
    let floor = FLOOR * median(&terms).unwrap_or(1.0);
    terms.iter().map(|term| term * (1.0 + share) + floor).collect()
}

/// `values`, with none above so many `times` the median of those that are not 0.
pub fn limited(values: &[f64], times: f64) -> Vec<f64> {
    let most = times * median(values).unwrap_or(1.0);
    values.iter().map(|value| value.min(most)).collect()
}

/// The median of those that are not 0. Of two in the middle, it is the smaller.
pub(crate) fn median(values: &[f64]) -> Option<f64> {
    let mut positive: Vec<f64> = values.iter().copied().filter(|&value| value > 0.0).collect();
    positive.sort_by(f64::total_cmp);
    positive.get(positive.len().saturating_sub(1) / 2).copied()
}
