//! Input statistics for the matrices of a model.

use packmat_codecs::InputStatistics;
use packmat_codecs::feedback::Task;
use rayon::prelude::*;

use crate::progress::report;
use crate::{Entry, Error, ErrorKind, Progress, Store, Target};

/// Statistics that make `nuq`, the trellis codecs and ggml's types more accurate, under the names of
/// the matrices that they describe.
///
/// For a matrix of `cols` columns, the tensor is the mean of `x·xᵀ` over its inputs, `[cols, cols]`,
/// or only the diagonal of that, `[cols]`. A stack of experts may have a diagonal for each, one after
/// another. A matrix with the same inputs as another may instead have a metadata entry whose value is
/// the other's name.
///
/// A matrix `NAME` may also have the scalar `NAME.sensitivity`, for
/// [`PackOptions::bits`](crate::PackOptions::bits). It is the harm that a squared error of 1, spread
/// over the matrix's outputs for each input, does to the model.
///
/// ```
/// use packmat_tensor::{Calibration, Entry, PackOptions, Store, Tensor, Trellis, pack};
///
/// let weights = Vec::from_iter((0..16 * 64).map(|i| (i as f32).sin()));
/// let weights = Tensor::from_values([16, 64], weights)?;
/// let model = Store::default().with_entries([Entry::new("up", weights)])?;
/// let mean_squares = Entry::new("up", Tensor::from_values([64], vec![1.0f32; 64])?);
/// let calibration = Calibration::new(Store::default().with_entries([mean_squares])?);
///
/// let options = PackOptions::default().codec(Trellis::Tcq4).calibration(calibration);
/// assert!(pack(&model, std::io::sink(), &options, &())?.uncalibrated.is_empty());
/// # Ok::<(), packmat_tensor::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Calibration(Store);

impl Calibration {
    /// Takes the statistics from an open file. Each is checked when it is used.
    pub fn new(statistics: Store) -> Self {
        Self(statistics)
    }

    pub(crate) fn alias(&mut self, name: &str, described_as: &str) {
        if let Some(found) = self.find(described_as).map(|entry| entry.name.to_string()) {
            self.0.metadata_mut().insert(name.into(), found);
        }
    }

    pub(crate) fn find(&self, name: &str) -> Option<&Entry> {
        self.0.get(name).ok().or_else(|| self.0.get(self.0.metadata().get(name)?).ok())
    }

    pub(crate) fn statistics(
        &self,
        matrix: &Entry,
        progress: &dyn Progress,
    ) -> Result<Option<InputStatistics>, Error> {
        let Some(moments) = self.moments(matrix)? else { return Ok(None) };
        let statistics = if moments.is_diagonal() {
            InputStatistics::from_mean_squares(&moments.diagonal()?).map_err(Error::from)
        } else {
            let run = |tasks: Vec<Task<'_>>| run_stage(tasks, progress);
            InputStatistics::from_second_moments_in_tasks(
                Target::default(),
                &moments.entry.to_f32()?,
                moments.cols,
                run,
            )
        };
        statistics.map(Some).map_err(|error| moments.blame(error))
    }

    pub(crate) fn moments(&self, matrix: &Entry) -> Result<Option<Moments<'_>>, Error> {
        let [_, cols] = matrix.shape.rows_and_cols();
        let found = self.find(&matrix.name).filter(|_| matrix.shape.count() > 0);
        let experts = matrix.shape.iter().rev().skip(2).product::<usize>();
        let checked = found.map(|found| match found.shape[..] {
            [len] if len == experts * cols => Ok(found),
            [_] => found.expect_shape([cols]),
            _ => found.expect_shape([cols, cols]),
        });
        Ok(checked.transpose()?.map(|entry| Moments { entry, cols }))
    }

    pub(crate) fn sensitivity(&self, matrix: &Entry) -> Result<Option<f64>, Error> {
        let Ok(found) = self.0.get(&format!("{}.sensitivity", matrix.name)) else {
            return Ok(None);
        };
        match found.expect_shape([])?.to_f32()?[0] {
            sensitivity @ 0.0..f32::INFINITY => Ok(Some(sensitivity.into())),
            other => Err(found.locate(Error::invalid(format!("{other} is no sensitivity")))),
        }
    }
}

/// Runs one stage of a factorisation on all threads.
pub(crate) fn run_stage(tasks: Vec<Task<'_>>, progress: &dyn Progress) -> Result<(), Error> {
    tasks.into_par_iter().for_each(Task::run);
    report(progress, 0)
}

/// The mean of `x·xᵀ` over one matrix's inputs, or its diagonal, in the right shape.
#[derive(Clone, Copy)]
pub(crate) struct Moments<'a> {
    entry: &'a Entry,
    cols: usize,
}

impl Moments<'_> {
    pub(crate) fn is_diagonal(self) -> bool {
        self.entry.shape.len() == 1
    }

    /// For a stack of experts that have one each, this is their mean.
    pub(crate) fn diagonal(self) -> Result<Vec<f32>, Error> {
        let mut diagonal = vec![0.0; self.cols];
        if self.is_diagonal() {
            let all = self.entry.to_f32()?;
            let experts = (all.len() / self.cols) as f32;
            for expert in all.chunks(self.cols) {
                diagonal.iter_mut().zip(expert).for_each(|(mean, term)| *mean += term / experts);
            }
        } else {
            for (col, term) in diagonal.chunks_mut(1).enumerate() {
                self.entry.read_f32(col * (self.cols + 1), term)?;
            }
        }
        Ok(diagonal)
    }

    /// One row of moments that are not only a diagonal.
    pub(crate) fn read_row(self, row: usize, out: &mut [f32]) -> Result<(), Error> {
        self.entry.read_f32(row * self.cols, out)
    }

    /// Not as a codec error of the matrix, which would send the user after the wrong file.
    pub(crate) fn blame(self, error: Error) -> Error {
        match error.kind() {
            ErrorKind::Codec(cause) => self.entry.locate(Error::invalid(cause)),
            _ => error,
        }
    }
}
