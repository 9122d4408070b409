//! What is known about a matrix's inputs, in the form that the encoders of flat codecs use.

use packmat_simd::Target;

use super::ordered::relative_importance;
use super::rounding::{LevelChooser, Shares};
use super::{Grouping, OrderedMoments, SIDE, Square, Task, damped};
use crate::Error;

/// The longest group or block of any flat codec.
const LONGEST_GROUP: usize = 256;

/// What is known about the inputs that a matrix multiplies.
#[derive(Clone, Debug)]
pub struct InputStatistics {
    /// What an error in each column costs, near 1 on average.
    importance: Vec<f32>,
    shares: Option<Shares>,
}

impl InputStatistics {
    /// From the mean square of each input. This only weights the choice of levels.
    ///
    /// # Errors
    ///
    /// It fails if one is negative or not finite.
    pub fn from_mean_squares(mean_squares: &[f32]) -> Result<Self, Error> {
        Ok(Self { importance: relative_importance(&damped(mean_squares)?), shares: None })
    }

    /// From the mean of `x·xᵀ`, row-major `[cols, cols]`. It takes `cols³ / 3` steps and
    /// `6 * cols²` bytes.
    ///
    /// # Errors
    ///
    /// It fails if there are other than `cols²` moments, or if no inputs could have given them.
    pub fn from_second_moments(
        target: Target,
        moments: &[f32],
        cols: usize,
    ) -> Result<Self, Error> {
        Self::from_second_moments_in_tasks(target, moments, cols, |tasks| {
            tasks.into_iter().for_each(Task::run);
            Ok(())
        })
    }

    /// The same, for a caller with threads. See [`Factorisation::finish`].
    #[doc(hidden)]
    pub fn from_second_moments_in_tasks<E: From<Error>>(
        target: Target,
        moments: &[f32],
        cols: usize,
        run: impl FnMut(Vec<Task<'_>>) -> Result<(), E>,
    ) -> Result<Self, E> {
        let moments = OrderedMoments::new(target, moments, cols, Grouping::NONE)?;
        let feedback = moments.feedback(target, run)?;
        let importance = moments.importance(&feedback);

        let blocks = cols.div_ceil(SIDE);
        let share =
            |k: usize, j: usize| if k == j { 0.0 } else { moments.get(k, j) / moments.get(k, k) };
        let shares_in = |block: usize, other: usize| {
            let mut square = Square::from_fn(|k, j| share(block * SIDE + k, other * SIDE + j));
            square.transpose();
            square
        };
        let all = (0..blocks).map(|row| (0..blocks).map(|col| shares_in(row, col)).collect());
        let all = all.collect();
        let shares =
            Shares { order: moments.order, earlier: feedback.into_transposed_shares(), all };
        Ok(Self { importance, shares: Some(shares) })
    }

    /// The length of a row.
    pub fn cols(&self) -> usize {
        self.importance.len()
    }

    /// A matrix can be encoded in pieces of this many values: whole rows, and whole groups.
    pub fn piece_len(&self) -> usize {
        let fewest_rows = LONGEST_GROUP >> self.cols().trailing_zeros().min(LONGEST_GROUP.ilog2());
        self.cols() * fewest_rows.max(SIDE)
    }

    /// What an error costs in each of `len` values, which are whole rows.
    pub(crate) fn importance(&self, len: usize) -> Vec<f32> {
        self.importance.iter().copied().cycle().take(len).collect()
    }

    /// Has `chooser` round `len` values, which are whole rows, for the least error in the outputs.
    pub(crate) fn round(&self, target: Target, len: usize, chooser: &mut impl LevelChooser) {
        match &self.shares {
            Some(shares) => shares.round(target, len, chooser),
            None => chooser.round_each(target),
        }
    }
}
