//! Rounding a band's weights again and again, each in view of all the other errors in its row.
//!
//! Only a few weights take another level in such a sweep, and fewer in each one. So every weight's
//! offset is computed once, and from then on corrected for the weights that move. A row in which none
//! has moved is settled.

use packmat_simd::{Extras, Kernel, Simd, Target};

use super::rounding::LevelChooser;
use super::{SIDE, Square};

const MOST_SWEEPS: usize = 8;

/// Up to 64 rows that have been rounded once.
pub(super) struct Band<'a> {
    pub(super) row_starts: &'a [usize],
    /// The columns, in the order of the squares.
    pub(super) order: &'a [usize],
    /// For each block of columns, the error at `[column][row]`.
    pub(super) errors: Vec<Square>,
}

/// A weight that has taken another level.
struct Move {
    row: usize,
    /// Within its block.
    col: usize,
    change_of_error: f32,
}

impl Band<'_> {
    /// `shares[to][from]` holds the shares that one block takes of the errors in another.
    pub(super) fn sweep(
        mut self,
        target: Target,
        shares: &[Vec<Square>],
        chooser: &mut impl LevelChooser,
    ) {
        let offsets_of_block = |shares: &Vec<Square>| {
            let mut offsets = Square::ZERO;
            for (errors, shares) in self.errors.iter().zip(shares) {
                offsets.add_products(target, errors, shares);
            }
            offsets
        };
        let mut offsets = Vec::from_iter(shares.iter().map(offsets_of_block));
        let mut unsettled = Vec::from_iter(0..self.row_starts.len());
        for _ in 0..MOST_SWEEPS {
            let sweep = Sweep {
                band: &mut self,
                rows: &unsettled,
                shares,
                offsets: &mut offsets,
                chooser: &mut *chooser,
            };
            let has_moved = target.run(sweep);
            unsettled.retain(|&row| has_moved[row]);
        }
    }
}

struct Sweep<'a, 'b, R> {
    band: &'a mut Band<'b>,
    rows: &'a [usize],
    shares: &'a [Vec<Square>],
    /// For each block of columns, the offset at `[row][column]`.
    offsets: &'a mut [Square],
    chooser: &'a mut R,
}

impl<R: LevelChooser> Kernel for Sweep<'_, '_, R> {
    /// For each row, whether one of its weights has moved.
    type Output = [bool; SIDE];
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(self, _: S) -> Self::Output {
        let Self { band, rows, shares, offsets, chooser } = self;
        let mut has_moved = [false; SIDE];
        let mut moves = Vec::new();
        for (block, (cols, errors)) in band.order.chunks(SIDE).zip(&mut band.errors).enumerate() {
            moves.clear();
            for &row in rows {
                for (col, place) in cols.iter().enumerate() {
                    let offset = offsets[block][row][col];
                    let error = chooser.round(band.row_starts[row] + place, offset);
                    let change_of_error = error - std::mem::replace(&mut errors[col][row], error);
                    if change_of_error != 0.0 {
                        let moved = Move { row, col, change_of_error };
                        moved.correct(&mut offsets[block], &shares[block][block]);
                        has_moved[row] = true;
                        moves.push(moved);
                    }
                }
            }
            // The other blocks take all the moves at once, while their squares are in the cache.
            for other in (0..shares.len()).filter(|&other| other != block) {
                for moved in &moves {
                    moved.correct(&mut offsets[other], &shares[other][block]);
                }
            }
        }
        has_moved
    }
}

impl Move {
    #[inline(always)]
    fn correct(&self, offsets: &mut Square, shares: &Square) {
        for (offset, share) in offsets[self.row].iter_mut().zip(&shares[self.col]) {
            *offset += share * self.change_of_error;
        }
    }
}
