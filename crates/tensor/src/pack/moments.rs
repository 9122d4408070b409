//! The second moments of the inputs of one matrix, or of each expert of a stack.

use std::borrow::Cow;
use std::ops::Range;

use packmat_codecs::InputStatistics;
use packmat_codecs::feedback::Task;
use packmat_codecs::ggml::CalibratedEncoder;
use rayon::prelude::*;

use crate::file::{Flat, FlatStatistics};
use crate::progress::report;
use crate::{Entry, Error, ErrorKind, Progress, Target};

/// The mean of `x·xᵀ` over some inputs, or its diagonal, in the right shape.
#[derive(Clone, Copy)]
pub(crate) struct Moments<'a> {
    entry: &'a Entry,
    cols: usize,
    /// The experts of `entry` that these are about. One matrix counts as one expert.
    first: usize,
    count: usize,
    /// Whether the matrix is a stack of those experts, and not one that has their mean.
    is_of_stack: bool,
}

impl<'a> Moments<'a> {
    /// Those in `entry` of a `matrix`, which may be one `expert` of the stack that `entry` describes.
    pub(super) fn new(
        entry: &'a Entry,
        matrix: &Entry,
        expert: Option<usize>,
    ) -> Result<Self, Error> {
        let [_, cols] = matrix.shape.rows_and_cols();
        let described = match entry.shape[..] {
            [len] => len / cols,
            [experts, _, _] => experts,
            _ => 1,
        };
        let own_experts = matrix.shape.iter().rev().skip(2).product::<usize>();
        let expert = expert.filter(|_| described != 1);
        let all = match expert {
            Some(expert) => described.max(expert.saturating_add(1)),
            None if described == 1 => 1,
            None => own_experts,
        };
        match entry.shape.len() {
            1 => entry.expect_shape([all.saturating_mul(cols)]),
            3 => entry.expect_shape([all, cols, cols]),
            _ => entry.expect_shape([cols, cols]),
        }?;
        let whole = Self { entry, cols, first: 0, count: all, is_of_stack: all > 1 };
        expert.map_or(Ok(whole), |expert| whole.of_expert(expert))
    }

    /// An old importance matrix has zeros for an expert that met no token, which then gets the mean of all.
    fn of_expert(self, expert: usize) -> Result<Self, Error> {
        let own = Self { first: expert, count: 1, is_of_stack: false, ..self };
        let is_blank = own.diagonal()?.iter().all(|&square| square == 0.0);
        Ok(if is_blank { Self { is_of_stack: false, ..self } } else { own })
    }

    /// Cuts the `len` values of the matrix into its experts, each with its own moments. It stays whole if
    /// they share theirs, or if they are not multiples of `unit` values.
    pub(crate) fn by_expert(
        self,
        len: usize,
        unit: usize,
    ) -> Result<Vec<(Range<usize>, Self)>, Error> {
        let each = len / self.count;
        if !self.is_of_stack || !each.is_multiple_of(unit) {
            return Ok(vec![(0..len, self)]);
        }
        let of_expert =
            |expert: usize| Ok((expert * each..(expert + 1) * each, self.of_expert(expert)?));
        (0..self.count).map(of_expert).collect()
    }

    /// Of several experts together, only the diagonal is used.
    pub(crate) fn is_diagonal(self) -> bool {
        self.entry.shape.len() == 1 || self.count > 1
    }

    /// For several experts, this is their mean.
    pub(crate) fn diagonal(self) -> Result<Vec<f32>, Error> {
        let cols = self.cols;
        let [mut diagonal, mut own] = [0; 2].map(|_| vec![0.0; cols]);
        for expert in self.first..self.first + self.count {
            if self.entry.shape.len() == 1 {
                self.entry.read_f32(expert * cols, &mut own)?;
            } else {
                for (col, term) in own.chunks_mut(1).enumerate() {
                    self.entry.read_f32(expert * cols * cols + col * (cols + 1), term)?;
                }
            }
            diagonal
                .iter_mut()
                .zip(&own)
                .for_each(|(mean, term)| *mean += term / self.count as f32);
        }
        Ok(diagonal)
    }

    /// Whole rows from `first` on, of moments that are not only a diagonal.
    pub(crate) fn read_rows(self, first: usize, out: &mut [f32]) -> Result<(), Error> {
        self.entry.read_f32((self.first * self.cols + first) * self.cols, out)
    }

    /// In the form that the encoder of `codec` takes.
    pub(crate) fn statistics(
        self,
        codec: Flat,
        progress: &dyn Progress,
    ) -> Result<FlatStatistics, Error> {
        let run = |tasks: Vec<Task<'_>>| run_stage(tasks, progress);
        let (target, cols) = (Target::default(), self.cols);
        let statistics = match codec {
            _ if self.is_diagonal() => InputStatistics::from_mean_squares(&self.diagonal()?)
                .map(FlatStatistics::OfColumns)
                .map_err(Error::from),
            Flat::Ggml(codec) => CalibratedEncoder::new(codec, target, &self.all()?, cols, run)
                .map(FlatStatistics::OfGgmlType),
            Flat::Stream(_) => {
                InputStatistics::from_second_moments_in_tasks(target, &self.all()?, cols, run)
                    .map(FlatStatistics::OfColumns)
            }
        };
        statistics.map_err(|error| self.blame(error))
    }

    /// Of moments that are not only a diagonal.
    fn all(self) -> Result<Cow<'a, [f32]>, Error> {
        let len = self.cols * self.cols;
        if let Some(Ok(stored)) = self.entry.stored().map(|_| self.entry.values::<f32>()) {
            return Ok(Cow::Borrowed(&stored[self.first * len..][..len]));
        }
        let mut all = Vec::new();
        all.try_reserve_exact(len)
            .map_err(|error| self.entry.locate(std::io::Error::from(error)))?;
        all.resize(len, 0.0);
        self.read_rows(0, &mut all).map(|()| Cow::Owned(all))
    }

    /// Not as a codec error of the matrix, which would send the user after the wrong file.
    pub(crate) fn blame(self, error: Error) -> Error {
        match error.kind() {
            ErrorKind::Codec(cause) => self.entry.locate(Error::invalid(cause)),
            _ => error,
        }
    }
}

/// Runs one stage of a factorisation on all threads.
///
/// # Errors
///
/// It fails if `progress` asks to stop.
pub fn run_stage(tasks: Vec<Task<'_>>, progress: &dyn Progress) -> Result<(), Error> {
    tasks.into_par_iter().for_each(Task::run);
    report(progress, 0)
}
