//! Making up for each rounding error in the weights that follow it.
//!
//! With `S` the mean of `x·xᵀ` over a matrix's inputs, a row's errors `e` cost `e·S·eᵀ` in its
//! output. Cholesky's factorisation, run from the last column to the first, rewrites that as
//!
//! ```text
//! Σ over k of  cost[k] · (e[k] + Σ over j < k of share[k][j] · e[j])²
//! ```
//!
//! Each term depends only on the columns up to its own. So an encoder goes through the columns in
//! order, and rounds each weight plus the shares of the errors so far.
//!
//! All sums run in a fixed order and are never fused, so every target gets the same results.

mod cholesky;
mod damping;
mod factorisation;
mod massive;
mod ordered;
mod rounding;
mod square;
mod statistics;
mod sweeps;

pub use cholesky::Cholesky;
pub(crate) use damping::{FLOOR, damped, median};
pub use damping::{damped_by, limited};
pub use factorisation::{Factorisation, Task};
pub(crate) use ordered::{Grouping, OrderedMoments};
use packmat_simd::Target;
pub(crate) use rounding::LevelChooser;
pub(crate) use square::{SIDE, Square, Triangle};
pub use statistics::InputStatistics;

/// The blocks whose errors an encoder adds up itself: a column's own, and the one before.
const NEAR_BLOCKS: usize = 2;

/// The costs and the shares, for columns in blocks of 64.
pub struct Feedback {
    costs: Vec<f32>,
    /// For each block, a square for each block up to it. In the near ones, `[k][j]` is the share
    /// of column `j` in column `k`. The others are transposed, as [`Square::add_products`] wants.
    shares: Triangle,
}

/// What an error in one column costs, and its shares of the errors nearby.
pub(crate) struct Column<'a> {
    pub(crate) cost: f32,
    /// Only those before the column count.
    pub(crate) own_block: &'a [f32; SIDE],
    pub(crate) block_before: &'a [f32; SIDE],
}

impl Feedback {
    #[inline(always)]
    pub(crate) fn column(&self, col: usize) -> Column<'_> {
        let mut squares = self.shares[col / SIDE].iter().rev();
        let mut next = || match squares.next() {
            Some(Some(square)) => &square[col % SIDE],
            _ => &[0.0; SIDE],
        };
        Column { cost: self.costs[col], own_block: next(), block_before: next() }
    }

    /// All the squares as [`Square::add_products`] wants them.
    pub(crate) fn into_transposed_shares(self) -> Vec<Vec<Square>> {
        let transposed = |row: Vec<Option<Box<Square>>>| {
            let whole = row.into_iter().map(|square| square.map_or(Square::ZERO, |square| *square));
            let mut squares: Vec<Square> = whole.collect();
            squares.iter_mut().rev().take(NEAR_BLOCKS).for_each(Square::transpose);
            squares
        };
        self.shares.into_iter().map(transposed).collect()
    }

    /// The shares that the columns of `block` take of all errors but those nearby. `errors` has a
    /// square for each block, with a column in each row and the matrix's rows side by side.
    pub(crate) fn distant_shares(&self, target: Target, block: usize, errors: &[Square]) -> Square {
        let distant = &self.shares[block][..(block + 1).saturating_sub(NEAR_BLOCKS)];
        let mut sums = Square::ZERO;
        for (shares, errors) in distant.iter().zip(errors) {
            if let Some(shares) = shares {
                sums.add_products(target, shares, errors);
            }
        }
        sums
    }
}
