//! Encoding a tensor of any size in pieces, on all threads.

use std::ops::Range;

use packmat_codecs::ggml::{CalibratedEncoder, GgmlMatrix};
use packmat_codecs::{InputStatistics, largest_magnitude};
use rayon::prelude::*;

use super::form::Form;
use super::write::Sink;
use crate::pack::Moments;
use crate::pieces::{PIECE, TASK, ranges};
use crate::progress::report;
use crate::scratch::with_values;
use crate::{Codec, DType, Distortion, Entry, Error, Ggml, Progress, Stream, Target};

impl Entry {
    /// Fails unless the values are intact, and can become `dtype` with nothing left behind.
    pub(crate) fn expect_encodable(&self, dtype: DType) -> Result<(), Error> {
        self.expect_readable()?;
        if !self.is_real() {
            let message = format!("{} values cannot become {dtype}", self.dtype);
            return Err(self.locate(Error::unsupported(message)));
        }
        self.expect_no_bias()?;
        self.verify_checksum()
    }

    /// That of the values as `dtype` gets them. It fails if one is not finite.
    pub(crate) fn largest_magnitude(&self, dtype: DType) -> Result<f32, Error> {
        let count = self.shape.count();
        let largest = (0..count).into_par_iter().step_by(TASK).map(|start| {
            with_values(TASK.min(count - start), |values| {
                self.read_for(dtype, start, values)?;
                largest_magnitude(Target::default(), values)
                    .map_err(|error| self.locate(error.offset_by(start)))
            })
        });
        // Not `try_reduce`, whose choice among several errors depends on the threads.
        largest.reduce(|| Ok(0.0), |a: Result<f32, Error>, b| Ok(a?.max(b?)))
    }
}

/// A type whose values lie in order, so that any whole groups can be encoded on their own.
#[derive(Clone, Copy)]
pub(crate) enum Flat {
    Stream(Codec),
    Ggml(Ggml),
}

impl Flat {
    pub(crate) fn of(dtype: DType) -> Option<Self> {
        match dtype {
            DType::Ggml(codec) => Some(Self::Ggml(codec)),
            _ => dtype.codec().map(Self::Stream),
        }
    }

    pub(super) fn dtype(self) -> DType {
        match self {
            Self::Stream(codec) => codec.into(),
            Self::Ggml(codec) => DType::Ggml(codec),
        }
    }
}

/// What is known about a matrix's inputs.
pub(crate) enum FlatStatistics {
    OfColumns(InputStatistics),
    /// With their correlations, in the order that one type needs.
    OfGgmlType(CalibratedEncoder),
}

impl FlatStatistics {
    /// The values that one thread encodes at a time, of a matrix with rows of `cols`.
    fn piece_len(&self, cols: usize) -> usize {
        match self {
            Self::OfColumns(statistics) => statistics.piece_len(),
            Self::OfGgmlType(_) => CalibratedEncoder::BAND_ROWS * cols,
        }
    }
}

pub(crate) struct FlatEncoder<'a> {
    pub(super) entry: &'a Entry,
    pub(crate) codec: Flat,
    scale: f32,
    moments: Option<Moments<'a>>,
}

impl<'a> FlatEncoder<'a> {
    /// Checks the source. If the codec needs a scale and the `largest` magnitude is not known, it reads
    /// the source once for that.
    pub(crate) fn new(
        entry: &'a Entry,
        codec: Flat,
        largest: Option<f32>,
        moments: Option<Moments<'a>>,
    ) -> Result<Self, Error> {
        entry.expect_encodable(codec.dtype())?;
        let largest = match (largest, codec) {
            (None, Flat::Stream(stream)) if stream.is_scaled() => {
                entry.largest_magnitude(codec.dtype())?
            }
            _ => largest.unwrap_or(1.0),
        };
        Ok(Self { moments, ..Self::plain(entry, codec, largest) })
    }

    /// Without statistics, and without a check of the source.
    pub(crate) fn plain(entry: &'a Entry, codec: Flat, largest: f32) -> Self {
        let scale = match codec {
            Flat::Stream(codec) => codec.scale_for(largest),
            Flat::Ggml(_) => 1.0,
        };
        Self { entry, codec, scale, moments: None }
    }

    pub(crate) fn form(&self) -> Form {
        let dtype = self.codec.dtype();
        Form::dense(dtype, self.scale, dtype.size_of(self.entry.shape.count()))
    }

    /// Whether a group may span from `-magnitude` to `magnitude`.
    pub(crate) fn holds(&self, magnitude: f32) -> bool {
        let dtype = self.codec.dtype();
        let len = dtype.group_len();
        let values = Vec::from_iter([magnitude, -magnitude].into_iter().cycle().take(len));
        self.encode_and_decode(None, &values, &mut vec![0; dtype.size_of(len)], &mut vec![0.0; len])
            .is_ok()
    }

    /// What some of the values would be decoded as.
    pub(crate) fn round_trip(&self, range: Range<usize>) -> Result<Vec<f32>, Error> {
        let dtype = self.codec.dtype();
        let start = range.start / dtype.group_len() * dtype.group_len();
        let len = (range.end - start).next_multiple_of(dtype.group_len());
        self.with_source(start, len, |values| {
            let mut decoded = vec![0.0; values.len()];
            self.encode_and_decode(
                None,
                values,
                &mut vec![0; dtype.size_of(values.len())],
                &mut decoded,
            )?;
            Ok(decoded[range.start - start..range.end - start].to_vec())
        })
    }

    pub(crate) fn run(
        &self,
        progress: &dyn Progress,
        write: Sink<'_>,
    ) -> Result<Distortion, Error> {
        let count = self.entry.shape.count();
        let Some(moments) = self.moments else {
            return self.run_on(0..count, None, progress, write);
        };
        let mut total = Distortion::default();
        for (values, moments) in moments.by_expert(count, self.codec.dtype().group_len())? {
            total = total.merge(self.run_on(
                values,
                Some(&moments.statistics(self.codec, progress)?),
                progress,
                write,
            )?);
        }
        Ok(total)
    }

    fn run_on(
        &self,
        values: Range<usize>,
        statistics: Option<&FlatStatistics>,
        progress: &dyn Progress,
        write: Sink<'_>,
    ) -> Result<Distortion, Error> {
        let mut total = Distortion::default();
        let mut piece = Vec::new();
        let dtype = self.codec.dtype();
        let [_, cols] = self.entry.shape.rows_and_cols();
        let len = statistics.map_or(TASK, |statistics| statistics.piece_len(cols));
        for range in ranges(values.len(), PIECE.next_multiple_of(len)) {
            piece.resize(dtype.size_of(range.len()), 0);
            let tasks = piece.par_chunks_mut(dtype.size_of(len)).enumerate().map(|(task, out)| {
                let start = values.start + range.start + task * len;
                self.task(start, len.min(values.end - start), statistics, out)
            });
            for distortion in tasks.collect::<Vec<_>>() {
                total = total.merge(distortion?);
            }
            write(&piece)?;
            report(progress, range.len())?;
        }
        Ok(total)
    }

    fn task(
        &self,
        start: usize,
        len: usize,
        statistics: Option<&FlatStatistics>,
        out: &mut [u8],
    ) -> Result<Distortion, Error> {
        self.with_source(start, len, |values| {
            with_values(values.len(), |decoded| {
                self.encode_and_decode(statistics, values, out, decoded)
                    .map_err(|error| self.refusal(error, start))?;
                Ok(Distortion::between(Target::default(), values, decoded)?)
            })
        })
    }

    pub(crate) fn encode_and_decode(
        &self,
        statistics: Option<&FlatStatistics>,
        values: &[f32],
        out: &mut [u8],
        decoded: &mut [f32],
    ) -> Result<(), packmat_codecs::Error> {
        let target = Target::default();
        let of_columns = match statistics {
            Some(FlatStatistics::OfColumns(statistics)) => Some(statistics),
            _ => None,
        };
        match (self.codec, statistics) {
            (Flat::Stream(codec), _) => {
                codec.encode_calibrated(target, of_columns, values, self.scale, out)
            }
            (Flat::Ggml(_), Some(FlatStatistics::OfGgmlType(encoder))) => {
                encoder.encode(target, values, out)
            }
            (Flat::Ggml(codec), _) => codec.encode(target, of_columns, values, out),
        }?;
        self.decode(out, decoded)
    }

    pub(crate) fn decode(
        &self,
        bytes: &[u8],
        out: &mut [f32],
    ) -> Result<(), packmat_codecs::Error> {
        let target = Target::default();
        match self.codec {
            Flat::Stream(codec) => {
                Stream::new(codec, bytes, out.len())?.with_scale(self.scale).decode(target, out)
            }
            Flat::Ggml(codec) => {
                GgmlMatrix::new(codec, bytes, [1, out.len()], self.scale)?.decode(target, 0, out)
            }
        }
    }

    /// Shows `work` up to `len` values from `start` on.
    fn with_source<T>(
        &self,
        start: usize,
        len: usize,
        work: impl FnOnce(&[f32]) -> Result<T, Error>,
    ) -> Result<T, Error> {
        with_values(len.min(self.entry.shape.count() - start), |values| {
            self.entry.read_for(self.codec.dtype(), start, values)?;
            work(values)
        })
    }

    fn refusal(&self, error: packmat_codecs::Error, start: usize) -> Error {
        self.entry.locate(error.offset_by(start))
    }
}
