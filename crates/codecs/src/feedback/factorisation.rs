//! Cholesky's factorisation in squares, in stages whose tasks the caller shares among its threads.
//!
//! It finds the lower triangle `U` with `S = Uᵀ·U`, from the last row to the first:
//!
//! ```text
//! U[k][j] = (S[k][j] − Σ over m > k of U[m][k] · U[m][j]) / U[k][k]
//! ```

use packmat_simd::Target;

use super::{Feedback, NEAR_BLOCKS, SIDE, Square};
use crate::Error;

/// A symmetric matrix on its way to becoming a [`Feedback`].
pub struct Factorisation {
    target: Target,
    /// For each block of rows, its squares up to the diagonal.
    triangle: Vec<Vec<Square>>,
    /// The blocks of rows from this one on hold `U`.
    first_done: usize,
}

/// One square of a stage.
pub struct Task<'a> {
    target: Target,
    square: &'a mut Square,
    /// Its block of rows and its block of columns.
    place: [usize; 2],
    diagonal: &'a Square,
    later_rows: &'a [Vec<Square>],
}

impl Factorisation {
    pub(crate) fn new(target: Target, triangle: Vec<Vec<Square>>) -> Self {
        Self { target, first_done: triangle.len(), triangle }
    }

    /// Runs the stages, and hands `run` the tasks of each. It must run them all, in any order.
    /// This fails if the matrix is not positive definite.
    pub fn finish<E: From<Error>>(
        mut self,
        mut run: impl FnMut(Vec<Task<'_>>) -> Result<(), E>,
    ) -> Result<Feedback, E> {
        while self.first_done > 0 {
            run(self.next_stage()?)?;
        }
        Ok(self.into_feedback())
    }

    fn next_stage(&mut self) -> Result<Vec<Task<'_>>, Error> {
        let target = self.target;
        let (remaining, later_rows) = self.triangle.split_at_mut(self.first_done);
        self.first_done -= 1;
        let block_row = self.first_done;
        let (others, diagonal) = remaining[block_row].split_at_mut(block_row);
        take_away_later_rows(target, &mut diagonal[0], [block_row; 2], later_rows);
        factor_diagonal(&mut diagonal[0])?;
        let diagonal = &diagonal[0];
        let later_rows = &*later_rows;
        let task = |(block_col, square)| Task {
            target,
            square,
            place: [block_row, block_col],
            diagonal,
            later_rows,
        };
        Ok(others.iter_mut().enumerate().map(task).collect())
    }

    fn into_feedback(mut self) -> Feedback {
        let mut costs = Vec::new();
        for (block, squares) in self.triangle.iter_mut().enumerate() {
            let pivots: [f32; SIDE] = std::array::from_fn(|k| squares[block][k][k]);
            costs.extend(pivots.map(|pivot| pivot * pivot));
            for (distance, square) in squares.iter_mut().rev().enumerate() {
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

impl Task<'_> {
    /// Turns the square of `S` into that of `U`.
    pub fn run(self) {
        let Self { target, square, place, diagonal, later_rows } = self;
        take_away_later_rows(target, square, place, later_rows);
        for k in (0..SIDE).rev() {
            square[k] = rest_of_row(square, k, diagonal).map(|value| value / diagonal[k][k]);
        }
    }
}

/// Subtracts the terms that come from the later blocks of rows.
fn take_away_later_rows(
    target: Target,
    square: &mut Square,
    [block_row, block_col]: [usize; 2],
    later_rows: &[Vec<Square>],
) {
    let mut terms = Square::ZERO;
    for later in later_rows {
        terms.add_products(target, &later[block_row], &later[block_col]);
    }
    for (value, term) in square.as_flattened_mut().iter_mut().zip(terms.as_flattened()) {
        *value -= term;
    }
}

/// Row `k`, less the terms from the later rows of its own square.
fn rest_of_row(square: &Square, k: usize, diagonal: &Square) -> [f32; SIDE] {
    let mut row = square[k];
    for m in k + 1..SIDE {
        for j in 0..SIDE {
            row[j] -= diagonal[m][k] * square[m][j];
        }
    }
    row
}

fn factor_diagonal(square: &mut Square) -> Result<(), Error> {
    for k in (0..SIDE).rev() {
        let row = rest_of_row(square, k, square);
        if !(row[k] > 0.0 && row[k].is_finite()) {
            return Err(Error::Statistics);
        }
        let pivot = row[k].sqrt();
        square[k] = std::array::from_fn(|j| if j <= k { row[j] / pivot } else { 0.0 });
    }
    Ok(())
}
