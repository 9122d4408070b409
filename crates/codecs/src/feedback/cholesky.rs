//! A finished factorisation `S = Uᵀ·U`, and the equations that it solves.

use packmat_simd::Target;

use super::{Feedback, NEAR_BLOCKS, SIDE, Square, Triangle};

/// The lower triangle `U` with `S = Uᵀ·U`.
pub struct Cholesky {
    pub(super) target: Target,
    pub(super) triangle: Triangle,
}

impl Cholesky {
    /// The right-hand sides that [`solve`](Self::solve) takes side by side.
    pub const BAND_ROWS: usize = SIDE;

    /// The share that column `k` takes of the error in an earlier column `j`.
    pub fn share(&self, k: usize, j: usize) -> f32 {
        let squares = &self.triangle[k / SIDE];
        let pivot = self.diagonal(k / SIDE)[k % SIDE][k % SIDE];
        squares[j / SIDE].as_ref().map_or(0.0, |square| square[k % SIDE][j % SIDE] / pivot)
    }

    /// Replaces each of up to [`BAND_ROWS`](Self::BAND_ROWS) rows `r` of `len` values with `r·S⁻¹`.
    pub fn solve(&self, rows: &mut [f32], len: usize) {
        let mut band = vec![Square::ZERO; self.triangle.len()];
        for (row, values) in rows.chunks(len).enumerate() {
            for (col, &value) in values.iter().enumerate() {
                band[col / SIDE][col % SIDE][row] = value;
            }
        }
        self.divide_by_transpose(&mut band);
        self.divide(&mut band);
        for (row, values) in rows.chunks_mut(len).enumerate() {
            for (col, value) in values.iter_mut().enumerate() {
                *value = band[col / SIDE][col % SIDE][row];
            }
        }
    }

    /// Solves `Uᵀ·z = r`, from the last unknown to the first.
    fn divide_by_transpose(&self, band: &mut [Square]) {
        for block in (0..band.len()).rev() {
            let mut known = Square::ZERO;
            for (squares, solved) in self.triangle.iter().zip(&*band).skip(block + 1) {
                if let Some(square) = &squares[block] {
                    known.add_products(self.target, square, solved);
                }
            }
            let diagonal = self.diagonal(block);
            for j in (0..SIDE).rev() {
                let later = (j + 1..SIDE).map(|k| (k, diagonal[k][j]));
                substitute(&mut band[block], j, known[j], later, diagonal[j][j]);
            }
        }
    }

    /// Solves `U·m = z`, from the first unknown to the last.
    fn divide(&self, band: &mut [Square]) {
        for (block, squares) in self.triangle.iter().enumerate() {
            let mut known = Square::ZERO;
            for (square, solved) in squares.iter().zip(&band[..block]) {
                if let Some(square) = square {
                    known.add_plain_products(self.target, square, solved);
                }
            }
            let diagonal = self.diagonal(block);
            for k in 0..SIDE {
                let earlier = (0..k).map(|j| (j, diagonal[k][j]));
                substitute(&mut band[block], k, known[k], earlier, diagonal[k][k]);
            }
        }
    }

    fn diagonal(&self, block: usize) -> &Square {
        self.triangle[block][block].as_ref().expect("it was factorised")
    }

    /// In the form that the encoders take.
    pub fn into_feedback(mut self) -> Feedback {
        let mut costs = Vec::new();
        for block in 0..self.triangle.len() {
            let pivots: [f32; SIDE] = std::array::from_fn(|k| self.diagonal(block)[k][k]);
            costs.extend(pivots.map(|pivot| pivot * pivot));
            for (distance, square) in self.triangle[block].iter_mut().rev().enumerate() {
                let Some(square) = square else { continue };
                for (row, pivot) in square.iter_mut().zip(pivots) {
                    row.iter_mut().for_each(|share| *share /= pivot);
                }
                if distance >= NEAR_BLOCKS {
                    square.transpose();
                }
            }
        }
        Feedback { costs, shares: self.triangle }
    }
}

/// Solves for one unknown of a block. `known` is the part of its equation that other blocks give, and
/// `solved` has the unknowns of its own block that are in the equation, each with its factor.
fn substitute(
    block: &mut Square,
    unknown: usize,
    mut known: [f32; SIDE],
    solved: impl Iterator<Item = (usize, f32)>,
    pivot: f32,
) {
    for (other, factor) in solved {
        known.iter_mut().zip(&block[other]).for_each(|(sum, value)| *sum += factor * value);
    }
    block[unknown]
        .iter_mut()
        .zip(known)
        .for_each(|(value, known)| *value = (*value - known) / pivot);
}
