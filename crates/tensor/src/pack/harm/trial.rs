//! Encoding a few rows in one type, and judging what comes back.

use rayon::prelude::*;

use super::rows::{FAINT_ROWS, FaintColumn, MOST_FAINT_SHARE, PickedRows, Suspect, ordinary_size};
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
/// For a part of the tensor that is far smaller than the rest, relative to its own size.
const OF_A_FAINT_PART: Limit = Limit { times: 1.5, more: 0.03 };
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
    /// The squares of those, relative to the mean square of the ordinary values, or of a typical row's
    /// if that is more. Outliers have 0.
    relative_squares: Vec<f64>,
    /// For a faint row, their mean relative to its own size. Any other row has 0.
    square_if_faint: f64,
}

impl Trial<'_> {
    pub(super) fn harm(&self, progress: &dyn Progress) -> Result<Option<Harm>, Error> {
        let PickedRows {
            sample, suspects, of_faint_matrices, faint_columns, quiet_columns, ..
        } = self.rows;
        if !self.is_in_range() {
            return Ok(Some(Harm::OutOfRange));
        }
        // A trellis codec scales each row and each column, which suffices for all but these.
        let is_even = suspects.is_empty() && quiet_columns.is_empty() && faint_columns.is_empty();
        if self.dtype.trellis().is_some() && is_even {
            return Ok(None);
        }
        let suspect_rows = suspects.iter().map(|suspect| &suspect.row);
        let all =
            Vec::from_iter(sample.iter().chain(suspect_rows).chain(of_faint_matrices).copied());
        let decoded = self.round_trip(&all, progress)?;
        let errors = all.iter().zip(decoded).map(|(&row, decoded)| self.errors(row, &decoded));
        let errors = errors.collect::<Result<Vec<_>, _>>()?;
        let (of_sample, others) = errors.split_at(sample.len());
        let (of_suspects, of_faint_matrices) = others.split_at(suspects.len());
        let loses_values = self.loses_ordinary_values(of_sample, of_suspects)
            || self.loses_faint_rows(of_sample, of_faint_matrices)
            || self.loses_faint_columns(of_sample);
        Ok(if loses_values {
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
        let own_signal = mean(ordinary.map(|&value| f64::from(value).powi(2)));
        let signal = own_signal.max(f64::from(typical_size).powi(2)).max(f64::MIN_POSITIVE);

        let error = |(&value, &back): (&f32, &f32)| f64::from(value) - f64::from(back);
        let absolute: Vec<f64> = values.iter().zip(decoded).map(error).collect();
        let relative = |(&value, error): (&f32, &f64)| {
            if is_ordinary(value) { error * error / signal } else { 0.0 }
        };
        let relative_squares = Vec::from_iter(values.iter().zip(&absolute).map(relative));
        let own_share = own_signal / signal;
        let is_faint = FAINT_ROWS.contains(&(own_share.sqrt() as f32));
        let square_if_faint =
            if is_faint { mean(relative_squares.iter().copied()) / own_share } else { 0.0 };
        Ok(RowErrors { absolute, relative_squares, square_if_faint })
    }

    fn exceeds(&self, relative_square: f64, limit: &Limit) -> bool {
        relative_square.sqrt() > limit.times * usual_error(self.wanted) + limit.more
    }

    fn loses_ordinary_values(&self, sample: &[RowErrors], suspects: &[RowErrors]) -> bool {
        let of_row = |row: &RowErrors| mean(row.relative_squares.iter().copied());
        let limit_of = |suspect: &Suspect| {
            if suspect.ratio < EXTREME_FROM { &OF_ONE_ROW } else { &OF_AN_EXTREME_ROW }
        };
        let limits = self.rows.suspects.iter().map(limit_of);
        self.exceeds(mean(sample.iter().map(of_row)), &OF_THE_TENSOR)
            || sample.iter().any(|row| self.exceeds(of_row(row), &OF_ONE_ROW))
            || suspects.iter().zip(limits).any(|(row, limit)| self.exceeds(of_row(row), limit))
            || self
                .rows
                .judged_columns()
                .any(|col| self.exceeds(of_column(sample, col), &OF_ONE_COLUMN))
    }

    fn loses_faint_rows(&self, sample: &[RowErrors], of_faint_matrices: &[RowErrors]) -> bool {
        let is_lost = |row: &RowErrors| self.exceeds(row.square_if_faint, &OF_A_FAINT_PART);
        mean(sample.iter().map(is_lost).map(f64::from)) > MOST_FAINT_SHARE
            || of_faint_matrices.iter().any(is_lost)
    }

    fn loses_faint_columns(&self, sample: &[RowErrors]) -> bool {
        let own_square = |faint: &FaintColumn| of_column(sample, faint.col) / faint.relative_square;
        self.exceeds(mean(self.rows.faint_columns.iter().map(own_square)), &OF_A_FAINT_PART)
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

/// The mean of a column's relative squared errors.
fn of_column(sample: &[RowErrors], col: usize) -> f64 {
    mean(sample.iter().filter_map(|row| row.relative_squares.get(col).copied()))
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
