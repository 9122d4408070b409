//! Cholesky's factorisation in squares, in stages whose tasks the caller shares among its threads.
//!
//! It finds the lower triangle `U` with `S = Uᵀ·U`, from the last row to the first:
//!
//! ```text
//! U[k][j] = (S[k][j] − Σ over m > k of U[m][k] · U[m][j]) / U[k][k]
//! ```

use packmat_simd::Target;

use super::{Cholesky, SIDE, Square, Triangle};
use crate::Error;

/// A symmetric matrix on its way to its [`Cholesky`] factor.
pub struct Factorisation {
    target: Target,
    triangle: Triangle,
    /// The blocks of rows from this one on hold `U`.
    first_done: usize,
}

/// One square of a stage.
pub struct Task<'a> {
    target: Target,
    square: &'a mut Option<Box<Square>>,
    /// Its block of rows and its block of columns.
    place: [usize; 2],
    diagonal: &'a Square,
    later_rows: &'a [Vec<Option<Box<Square>>>],
}

impl Factorisation {
    pub(crate) fn new(target: Target, triangle: Triangle) -> Self {
        Self { target, first_done: triangle.len(), triangle }
    }

    /// For a matrix of `len` rows. `term(row, col)` is asked only for the lower triangle.
    pub fn of(target: Target, len: usize, term: impl Fn(usize, usize) -> f32) -> Self {
        let padded = |row: usize, col: usize| {
            if col <= row && row < len { term(row, col) } else { f32::from(row == col) }
        };
        let square = |row: usize, col: usize| {
            Square::from_fn(|k, j| padded(row * SIDE + k, col * SIDE + j)).unless_zero()
        };
        let squares = |row: usize| (0..=row).map(|col| square(row, col)).collect();
        Self::new(target, (0..len.div_ceil(SIDE)).map(squares).collect())
    }

    /// Runs the stages, and hands `run` the tasks of each. It must run them all, in any order.
    /// This fails if the matrix is not positive definite.
    pub fn finish<E: From<Error>>(
        mut self,
        mut run: impl FnMut(Vec<Task<'_>>) -> Result<(), E>,
    ) -> Result<Cholesky, E> {
        while self.first_done > 0 {
            run(self.next_stage()?)?;
        }
        Ok(Cholesky { target: self.target, triangle: self.triangle })
    }

    fn next_stage(&mut self) -> Result<Vec<Task<'_>>, Error> {
        let target = self.target;
        let (remaining, later_rows) = self.triangle.split_at_mut(self.first_done);
        self.first_done -= 1;
        let block_row = self.first_done;
        let (others, diagonal) = remaining[block_row].split_at_mut(block_row);
        take_away_later_rows(target, &mut diagonal[0], [block_row; 2], later_rows);
        let diagonal = diagonal[0].as_deref_mut().ok_or(Error::Statistics)?;
        factor_diagonal(diagonal)?;
        let diagonal = &*diagonal;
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
}

impl Task<'_> {
    /// Turns the square of `S` into that of `U`.
    pub fn run(self) {
        let Self { target, square, place, diagonal, later_rows } = self;
        take_away_later_rows(target, square, place, later_rows);
        let Some(square) = square else { return };
        for k in (0..SIDE).rev() {
            square[k] = rest_of_row(square, k, diagonal).map(|value| value / diagonal[k][k]);
        }
    }
}

/// Subtracts the terms that come from the later blocks of rows.
fn take_away_later_rows(
    target: Target,
    square: &mut Option<Box<Square>>,
    [block_row, block_col]: [usize; 2],
    later_rows: &[Vec<Option<Box<Square>>>],
) {
    let mut terms = None;
    for later in later_rows {
        if let (Some(left), Some(right)) = (&later[block_row], &later[block_col]) {
            terms.get_or_insert(Square::ZERO).add_products(target, left, right);
        }
    }
    let Some(terms) = terms else { return };
    let mut rest = square.take().map_or(Square::ZERO, |square| *square);
    for (value, term) in rest.as_flattened_mut().iter_mut().zip(terms.as_flattened()) {
        *value -= term;
    }
    *square = rest.unless_zero();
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
