//! How much error each type of a family would add to a matrix's outputs.

use packmat_codecs::InputStatistics;
use rayon::prelude::*;

use crate::file::{Flat, FlatEncoder, FlatStatistics};
use crate::pack::trellis::TrellisPlan;
use crate::pieces::spread;
use crate::progress::report;
use crate::{Calibration, DType, Entry, Error, Ggml, Progress, Trellis};

/// Each of ggml's types is tried on about this many values, and on at least so many rows.
const TRIED_VALUES: usize = 1 << 15;
const LEAST_TRIED_ROWS: usize = 8;
/// The size of the outputs varies more from row to row than the relative error does.
const MEASURED_ROWS: usize = 512;
/// The squared error of `i8`, as a share of the square of weights that are spread like a bell curve.
const ERROR_OF_I8: f64 = 4e-5;

/// All in squares, summed over the outputs for one input.
pub(super) struct OutputErrors {
    /// Each type, with its size and its error.
    pub(super) of_types: Vec<(DType, usize, f64)>,
    /// The outputs themselves.
    pub(super) output: f64,
}

impl OutputErrors {
    /// These follow from the sizes of the columns. `codec` is only for messages.
    pub(super) fn of_trellis_codecs(
        entry: &Entry,
        codec: Trellis,
        calibration: Option<&Calibration>,
        progress: &dyn Progress,
    ) -> Result<Self, Error> {
        let plan = TrellisPlan::new(entry, codec, calibration, progress)?;
        let of_codec = |&codec: &Trellis| {
            (DType::Trellis(codec), plan.geometry(codec).bytes(), plan.columns.output_error(codec))
        };
        Ok(Self {
            of_types: Trellis::ALL.iter().map(of_codec).collect(),
            output: plan.columns.output(),
        })
    }

    pub(super) fn add_i8(&mut self, entry: &Entry) {
        let bytes = DType::I8.size_of(entry.shape.count());
        self.of_types.push((DType::I8, bytes, ERROR_OF_I8 * self.output));
    }

    /// These are measured on some rows.
    pub(super) fn of_ggml_types(
        entry: &Entry,
        calibration: Option<&Calibration>,
        progress: &dyn Progress,
    ) -> Result<Self, Error> {
        report(progress, 0)?;
        entry.expect_encodable(DType::Ggml(Ggml::Q8_0))?;
        let [rows, cols] = entry.shape.rows_and_cols();
        let moments = calibration.map_or(Ok(None), |calibration| calibration.moments(entry))?;
        let mean_squares = moments.map_or(Ok(vec![1.0; cols]), |moments| moments.diagonal())?;
        let statistics = InputStatistics::from_mean_squares(&mean_squares)
            .map_err(|error| moments.into_iter().fold(error.into(), |error, of| of.blame(error)))?;
        let statistics = FlatStatistics::OfColumns(statistics);
        let costs = column_costs(&mean_squares);
        let weighted = |values: &mut dyn Iterator<Item = f32>| -> f64 {
            values
                .zip(costs.iter().cycle())
                .map(|(value, cost)| cost * f64::from(value).powi(2))
                .sum()
        };

        let measured = some_rows(entry, MEASURED_ROWS)?;
        let output =
            weighted(&mut measured.iter().copied()) * (rows * cols) as f64 / measured.len() as f64;
        let tried = some_rows(entry, (TRIED_VALUES / cols).max(LEAST_TRIED_ROWS))?;
        let signal = weighted(&mut tried.iter().copied()).max(f64::MIN_POSITIVE);
        let largest = packmat_codecs::largest_magnitude(Default::default(), &measured)
            .map_err(|error| entry.locate(error))?;
        let try_type = |&codec: &Ggml| {
            let encoder = FlatEncoder::plain(entry, Flat::Ggml(codec), largest);
            let (mut bytes, mut decoded) = (vec![0; codec.bytes_for(tried.len())], tried.clone());
            // A type that cannot hold the rows is not on offer.
            encoder.encode_and_decode(Some(&statistics), &tried, &mut bytes, &mut decoded).ok()?;
            let error = weighted(&mut tried.iter().zip(&decoded).map(|(value, back)| value - back));
            Some((DType::Ggml(codec), codec.bytes_for(rows * cols), error / signal * output))
        };
        Ok(Self { of_types: Ggml::WRITTEN.par_iter().filter_map(try_type).collect(), output })
    }
}

/// What an error costs in each column. Feedback and the choice of scales both favour the columns with
/// large inputs, so those count by the root of their mean square, as they do under a trellis codec.
fn column_costs(mean_squares: &[f32]) -> Vec<f64> {
    let roots = mean_squares.iter().map(|&square| f64::from(square).sqrt());
    let mean_root = roots.clone().sum::<f64>() / mean_squares.len() as f64;
    roots.map(|root| root * mean_root).collect()
}

/// Up to `count` from all over the matrix, one after another.
fn some_rows(entry: &Entry, count: usize) -> Result<Vec<f32>, Error> {
    let [rows, cols] = entry.shape.rows_and_cols();
    let mut values = vec![0.0; rows.min(count) * cols];
    for (row, out) in spread(rows, count).zip(values.chunks_mut(cols)) {
        entry.read_f32(row * cols, out)?;
    }
    Ok(values)
}
