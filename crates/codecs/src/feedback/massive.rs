//! Turning down the few tokens that have massive activations.
//!
//! In some layers, a text's first token has activations thousands of times the rest. Making up for
//! one weight's error there at any price would spoil the whole row for all other tokens. But the model
//! depends on that token too, so its errors should still cancel where that is cheap. Therefore its
//! direction stays in the statistics, and only its weight is limited.
//!
//! The statistics do not hold the token itself. But the row of its largest column is nearly a
//! multiple of it, and subtracting a share of that row's outer product leaves valid statistics.

use super::{limited, median};

/// Nothing counts for more than this many median columns. At ten times as much, SmolLM2's worst layer
/// is worse for the other tokens than with no statistics at all.
const MOST_IMPORTANCE: f64 = 3000.0;
const MOST_DIRECTIONS: usize = 16;
/// This share of a column's excess stays on the diagonal, where it outweighs the rounding errors that
/// the subtraction lays bare.
const RIDGE: f64 = 1e-4;

/// Limits what each column costs on its own.
pub(super) fn capped(costs: &[f64]) -> Vec<f64> {
    limited(costs, MOST_IMPORTANCE)
}

/// The mean of `x·xᵀ`, less the excess of its massive directions.
pub(super) struct LimitedMoments<'a> {
    moments: &'a [f32],
    cols: usize,
    /// The outer product of each is subtracted.
    excesses: Vec<Vec<f64>>,
}

impl<'a> LimitedMoments<'a> {
    pub(super) fn new(moments: &'a [f32], cols: usize) -> Self {
        let mut limited = Self { moments, cols, excesses: Vec::new() };
        let most = MOST_IMPORTANCE * median(&limited.bare_diagonal()).unwrap_or(1.0);
        for _ in 0..MOST_DIRECTIONS {
            let terms = limited.bare_diagonal().into_iter().enumerate();
            let largest = terms.max_by(|(_, a), (_, b)| a.total_cmp(b));
            // The margin keeps a column that has been limited from being taken again.
            let Some((row, term)) = largest.filter(|&(_, term)| term > 1.5 * most) else { break };
            let share = (term - most).sqrt() / term;
            let excess = (0..cols).map(|col| share * limited.get(row, col)).collect();
            limited.excesses.push(excess);
        }
        limited
    }

    pub(super) fn get(&self, row: usize, col: usize) -> f64 {
        let excess: f64 = self.excesses.iter().map(|excess| excess[row] * excess[col]).sum();
        f64::from(self.moments[row * self.cols + col]) - excess
    }

    pub(super) fn mean_squares(&self) -> Vec<f32> {
        let terms =
            self.bare_diagonal().into_iter().zip(self.moments.iter().step_by(self.cols + 1));
        terms.map(|(term, &whole)| (term + RIDGE * (f64::from(whole) - term)) as f32).collect()
    }

    fn bare_diagonal(&self) -> Vec<f64> {
        (0..self.cols).map(|col| self.get(col, col).max(0.0)).collect()
    }
}
