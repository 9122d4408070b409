//! Input statistics for the matrices of a model.

use packmat_codecs::InputStatistics;

use crate::{Entry, Error, Store, Target};

/// Statistics that make `nuq` more accurate, under the names of the matrices that they describe.
///
/// For a matrix of `cols` columns, the tensor is the mean of `x·xᵀ` over its inputs, `[cols, cols]`,
/// or only the diagonal of that, `[cols]`. A matrix with the same inputs as another may instead
/// have a metadata entry whose value is the other's name.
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

    pub(crate) fn statistics(&self, matrix: &Entry) -> Result<Option<InputStatistics>, Error> {
        let ([_, cols], found) = (matrix.shape.rows_and_cols(), self.find(&matrix.name));
        let Some(found) = found.filter(|_| matrix.shape.count() > 0) else { return Ok(None) };
        let statistics = match found.shape.len() {
            1 => InputStatistics::from_mean_squares(&found.expect_shape([cols])?.to_f32()?),
            _ => InputStatistics::from_second_moments(
                Target::default(),
                &found.expect_shape([cols, cols])?.to_f32()?,
                cols,
            ),
        };
        // Not a codec error of the matrix, which would send the user after the wrong file.
        statistics.map(Some).map_err(|error| found.locate(Error::invalid(error)))
    }
}
