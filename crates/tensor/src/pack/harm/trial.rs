//! Encoding a few rows in one type, and judging what comes back.

use rayon::prelude::*;

use super::rows::{PickedRows, Suspect, ordinary_size};
use super::{Harm, bits_per_value};
use crate::file::{Flat, FlatEncoder};
use crate::pack::trellis::TrellisPlan;
use crate::{DType, Error, ErrorKind, Progress};

/// A value above this many times its row's ordinary size is an outlier. Its own error does not count.
const OUTLIER_FROM: f32 = 8.0;

/// A relative error that is allowed: so many times the type's usual one, and some more.
struct Limit {
    times: f64,
    more: f64,
}

const OF_THE_TENSOR: Limit = Limit { times: 1.5, more: 0.008 };
const OF_ONE_COLUMN: Limit = Limit { times: 3.0, more: 0.3 };
/// Real models have single weights of a few hundred times the rest, which leave their rows up to 7% off
/// in `i8` and 31% in `q4_0`. One such row is not worth doubling a tensor for.
const OF_ONE_ROW: Limit = Limit { times: 4.0, more: 0.075 };
/// For a row with an outlier far beyond those.
const OF_AN_EXTREME_ROW: Limit = Limit { times: 1.25, more: 0.01 };
/// How many times its row's ordinary size such an outlier has.
const EXTREME_FROM: f32 = 700.0;

/// `dtype`, held to the standard of the type that is `wanted`.
pub(super) struct Trial<'a> {
    pub(super) rows: &'a PickedRows<'a>,
    pub(super) wanted: DType,
    pub(super) dtype: DType,
}

/// What came back for one row.
struct RowErrors {
    /// Each value's error.
    absolute: Vec<f64>,
    /// The squares of those, relative to the mean square of the ordinary values. Outliers have 0.
    relative_squares: Vec<f64>,
}

impl Trial<'_> {
    pub(super) fn harm(&self, progress: &dyn Progress) -> Result<Option<Harm>, Error> {
        let PickedRows { sample, suspects, quiet_columns, .. } = self.rows;
        if !self.is_in_range() {
            return Ok(Some(Harm::OutOfRange));
        }
        // A trellis codec scales each row and each column, so only outliers can harm its other values.
        if self.dtype.trellis().is_some() && suspects.is_empty() && quiet_columns.is_empty() {
            return Ok(None);
        }
        let all = Vec::from_iter(
            sample.iter().copied().chain(suspects.iter().map(|suspect| suspect.row)),
        );
        let decoded = self.round_trip(&all, progress)?;
        let errors = all.iter().zip(decoded).map(|(&row, decoded)| self.errors(row, &decoded));
        let errors = errors.collect::<Result<Vec<_>, _>>()?;
        let (of_sample, of_suspects) = errors.split_at(sample.len());
        Ok(if self.loses_ordinary_values(of_sample, of_suspects) {
            Some(Harm::OrdinaryValuesLost)
        } else {
            self.loses_quiet_columns(of_sample).then_some(Harm::QuietColumnsLost)
        })
    }

    /// Whether the type takes the tensor's largest magnitude.
    fn is_in_range(&self) -> bool {
        let largest = self.rows.largest;
        match (self.dtype, Flat::of(self.dtype)) {
            (DType::Fixed16(format), _) => largest <= -format.decode(i16::MIN),
            (_, Some(codec)) => FlatEncoder::plain(self.rows.entry, codec, largest).holds(largest),
            (_, None) => largest <= packmat_codecs::trellis::LARGEST_WEIGHT,
        }
    }

    /// What each of `rows` would be decoded as.
    fn round_trip(&self, rows: &[usize], progress: &dyn Progress) -> Result<Vec<Vec<f32>>, Error> {
        let PickedRows { entry, largest, .. } = *self.rows;
        let ranges = Vec::from_iter(rows.iter().map(|&row| self.rows.range(row)));
        match (self.dtype, Flat::of(self.dtype)) {
            (_, Some(codec)) => {
                let encoder = FlatEncoder::plain(entry, codec, largest);
                ranges.into_par_iter().map(|range| encoder.round_trip(range)).collect()
            }
            (DType::Trellis(codec), _) => {
                TrellisPlan::new(entry, codec, None, progress)?.round_trip(codec, &ranges)
            }
            (DType::Fixed16(format), _) => {
                let rounded = |value: f32| format.decode(format.encode(value));
                let of_row =
                    |&row: &usize| Ok(self.rows.read(row)?.into_iter().map(rounded).collect());
                rows.iter().map(of_row).collect()
            }
            (other, _) => {
                Err(ErrorKind::Unsupported(format!("nothing is encoded as {other}")).into())
            }
        }
    }

    fn errors(&self, row: usize, decoded: &[f32]) -> Result<RowErrors, Error> {
        let values = self.rows.read(row)?;
        let typical_size = self.rows.typical_size;
        let most_ordinary = OUTLIER_FROM * ordinary_size(&values).max(typical_size);
        let is_ordinary = |value: f32| value.abs() <= most_ordinary;
        let ordinary = values.iter().filter(|&&value| value != 0.0 && is_ordinary(value));
        let signal = mean(ordinary.map(|&value| f64::from(value).powi(2)))
            .max(f64::from(typical_size).powi(2))
            .max(f64::MIN_POSITIVE);

        let error = |(&value, &back): (&f32, &f32)| f64::from(value) - f64::from(back);
        let absolute: Vec<f64> = values.iter().zip(decoded).map(error).collect();
        let relative = |(&value, error): (&f32, &f64)| {
            if is_ordinary(value) { error * error / signal } else { 0.0 }
        };
        let relative_squares = values.iter().zip(&absolute).map(relative).collect();
        Ok(RowErrors { absolute, relative_squares })
    }

    fn loses_ordinary_values(&self, sample: &[RowErrors], suspects: &[RowErrors]) -> bool {
        /// With fewer rows, a column's error is mostly chance.
        const ROWS_FOR_A_COLUMN: usize = 16;
        let usual = usual_error(self.wanted);
        let exceeds = |square: f64, limit: &Limit| square.sqrt() > limit.times * usual + limit.more;
        let of_row = |row: &RowErrors| mean(row.relative_squares.iter().copied());
        let of_column = |col: usize| {
            mean(sample.iter().filter_map(|row| row.relative_squares.get(col).copied()))
        };
        let columns = if sample.len() < ROWS_FOR_A_COLUMN { 0 } else { self.rows.row_len };
        let limit_of = |suspect: &Suspect| {
            if suspect.ratio < EXTREME_FROM { &OF_ONE_ROW } else { &OF_AN_EXTREME_ROW }
        };
        let limits = self.rows.suspects.iter().map(limit_of);
        exceeds(mean(sample.iter().map(of_row)), &OF_THE_TENSOR)
            || sample.iter().any(|row| exceeds(of_row(row), &OF_ONE_ROW))
            || suspects.iter().zip(limits).any(|(row, limit)| exceeds(of_row(row), limit))
            || (0..columns).any(|col| exceeds(of_column(col), &OF_ONE_COLUMN))
    }

    fn loses_quiet_columns(&self, sample: &[RowErrors]) -> bool {
        let [_, cols] = self.rows.entry.shape.rows_and_cols();
        self.rows.quiet_columns.iter().any(|quiet| {
            let errors =
                sample.iter().flat_map(|row| row.absolute.iter().skip(quiet.col).step_by(cols));
            mean(errors.map(|error| error * error)) > quiet.bearable_squared_error
        })
    }
}

/// The relative error of a type on values that are spread like a bell curve.
fn usual_error(dtype: DType) -> f64 {
    match dtype {
        DType::Trellis(codec) => codec.relative_error().sqrt(),
        // Half of its bits are an exponent.
        DType::Sfp => 0.027,
        _ => 2.0 / bits_per_value(dtype).exp2(),
    }
}

/// It is 0 for no terms.
fn mean(terms: impl Iterator<Item = f64>) -> f64 {
    let (sum, count) = terms.fold((0.0, 0.0), |(sum, count), term| (sum + term, count + 1.0));
    sum / f64::max(count, 1.0)
}
