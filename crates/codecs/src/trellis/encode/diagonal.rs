//! The transformed statistics of inputs that are not correlated, without ever holding all of them.
//!
//! The transform's first stage correlates the columns of each block, and its second stage those at
//! the same place in the four quarters of the row. So two columns are correlated only if their places
//! are near, and nearly all squares of the result are zero.

use crate::feedback::{SIDE, Square, Triangle};
use crate::trellis::transform::{QUARTERS, TWO_STAGES_FROM};

/// Where a quarter is not whole blocks, the correlations form a chain along it, and the factorisation
/// would fill every square. So the chain is cut after each so many places.
const CHAIN_LEN: usize = 8 * SIDE;
/// Quarters and blocks are both made of runs of this many columns.
const RUN_LEN: usize = SIDE / QUARTERS;

/// `T·D·Tᵀ`, for the transform `T` and a diagonal `D`.
pub(super) struct TransformedDiagonal {
    /// After the first stage, the term of a block's columns `a` and `b` is at `a ^ b`.
    blocks: Vec<[f64; SIDE]>,
    /// The parts that the second stage mixes, or 1 if there is none.
    parts: usize,
    part_len: usize,
}

impl TransformedDiagonal {
    /// `diagonal` is whole blocks.
    pub(super) fn new(diagonal: &[f64]) -> Self {
        let mixed = |block: &[f64]| {
            let term = |at: usize| (0..SIDE).map(|col| hadamard(at, col) * block[col]).sum();
            std::array::from_fn(term)
        };
        let parts = if diagonal.len() < TWO_STAGES_FROM { 1 } else { QUARTERS };
        let blocks = diagonal.chunks(SIDE).map(mixed).collect();
        Self { blocks, parts, part_len: diagonal.len() / parts }
    }

    pub(super) fn triangle(&self) -> Triangle {
        let row = |row: usize| (0..=row).map(|col| self.square(row * SIDE, col * SIDE)).collect();
        (0..self.blocks.len()).map(row).collect()
    }

    fn square(&self, first_row: usize, first_col: usize) -> Option<Box<Square>> {
        let runs = |first: usize| (first..first + SIDE).step_by(RUN_LEN);
        if !runs(first_row).any(|row| runs(first_col).any(|col| self.are_near(row, col))) {
            return None;
        }
        Square::from_fn(|k, j| self.term(first_row + k, first_col + j) as f32).unless_zero()
    }

    fn are_near(&self, row: usize, col: usize) -> bool {
        let [a, b] = [row, col].map(|index| index % self.part_len);
        // A block may hold the end of one quarter and the start of the next.
        let distance = a.abs_diff(b).min(self.part_len - a.abs_diff(b));
        distance < SIDE && a / CHAIN_LEN == b / CHAIN_LEN
    }

    fn term(&self, row: usize, col: usize) -> f64 {
        if !self.are_near(row, col) {
            return 0.0;
        }
        let mut sum = 0.0;
        for (a, sign_of_a) in self.sources(row) {
            for (b, sign_of_b) in self.sources(col).filter(|(b, _)| a / SIDE == b / SIDE) {
                sum += sign_of_a * sign_of_b * self.blocks[a / SIDE][a ^ b];
            }
        }
        sum
    }

    /// The columns that the second stage adds up into `col`, with their signs.
    fn sources(&self, col: usize) -> impl Iterator<Item = (usize, f64)> {
        let [own_part, place] = [col / self.part_len, col % self.part_len];
        (0..self.parts).map(move |part| (part * self.part_len + place, hadamard(own_part, part)))
    }
}

/// An element of the Hadamard matrix.
fn hadamard(row: usize, col: usize) -> f64 {
    if (row & col).count_ones().is_multiple_of(2) { 1.0 } else { -1.0 }
}
