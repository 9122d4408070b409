//! Rounding weights to levels that are already chosen, each in view of the others' errors.
//!
//! ```text
//! for each band of 64 rows, which lie side by side in the lanes:
//!     for each column: round its weights plus their shares of the errors in the earlier columns
//!     in `sweeps`:     round them again, plus their shares of the errors in all other columns
//! ```

use packmat_simd::{Extras, Kernel, Simd, Target};

use super::sweeps::Band;
use super::{SIDE, Square};

/// Some weights, the levels that each may take, and a record of those that they took.
pub(crate) trait LevelChooser {
    /// Gives weight `at` the level nearest to itself plus `offset`, and returns the weight minus
    /// that level.
    fn round(&mut self, at: usize, offset: f32) -> f32;

    /// Gives every weight its nearest level.
    fn round_each(&mut self, target: Target);
}

/// How much of each column's error the others make up for. For each block of columns there is a
/// row of squares, in which `[j][k]` is the share that column `k` takes of the error in column `j`.
#[derive(Clone, Debug)]
pub(super) struct Shares {
    /// The columns, in the order that they are rounded. The squares are in that order.
    pub(super) order: Vec<usize>,
    /// For the first sweep, when the later columns are still free.
    pub(super) earlier: Vec<Vec<Square>>,
    /// For the further sweeps, when all others are fixed.
    pub(super) all: Vec<Vec<Square>>,
}

impl Shares {
    pub(super) fn round(&self, target: Target, len: usize, chooser: &mut impl LevelChooser) {
        let cols = self.order.len();
        for first in (0..len).step_by(SIDE * cols.max(1)) {
            let row_starts: Vec<usize> = (first..len).step_by(cols).take(SIDE).collect();
            // A column in each row of a square, and the band's rows side by side.
            let mut errors = vec![Square::ZERO; self.all.len()];
            let blocks = self.earlier.iter().zip(self.order.chunks(SIDE));
            for (block, (shares, cols)) in blocks.enumerate() {
                let mut offsets = Square::ZERO;
                for (shares, errors) in shares.iter().zip(&errors[..block]) {
                    offsets.add_products(target, shares, errors);
                }
                target.run(RoundBlock {
                    chooser: &mut *chooser,
                    row_starts: &row_starts,
                    cols,
                    shares: &shares[block],
                    offsets: &mut offsets,
                    errors: &mut errors[block],
                });
            }
            let band = Band { row_starts: &row_starts, order: &self.order, errors };
            band.sweep(target, &self.all, chooser);
        }
    }
}

/// One block of columns in one band.
struct RoundBlock<'a, R> {
    chooser: &'a mut R,
    row_starts: &'a [usize],
    cols: &'a [usize],
    /// Those within the block.
    shares: &'a Square,
    /// The shares of the errors in the earlier blocks.
    offsets: &'a mut Square,
    errors: &'a mut Square,
}

impl<R: LevelChooser> Kernel for RoundBlock<'_, R> {
    type Output = ();
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        let Self { chooser, row_starts, cols, shares, offsets, errors } = self;
        for (k, col) in cols.iter().enumerate() {
            for (row, start) in row_starts.iter().enumerate() {
                errors[k][row] = chooser.round(start + col, offsets[k][row]);
            }
            for later in k + 1..SIDE {
                for row in 0..SIDE {
                    offsets[later][row] += shares[k][later] * errors[k][row];
                }
            }
        }
    }
}
