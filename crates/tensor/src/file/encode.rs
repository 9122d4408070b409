//! Encoding a tensor of any size in pieces, on all threads.

use packmat_codecs::ggml::GgmlMatrix;
use packmat_codecs::{InputStatistics, largest_magnitude};
use rayon::prelude::*;

use super::write::Sink;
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

pub(crate) struct FlatEncoder<'a> {
    pub(super) entry: &'a Entry,
    pub(super) codec: Flat,
    pub(super) scale: f32,
    statistics: Option<InputStatistics>,
}

impl<'a> FlatEncoder<'a> {
    /// Checks the source, and reads it once if the codec needs a scale.
    pub(crate) fn new(
        entry: &'a Entry,
        codec: Flat,
        statistics: Option<InputStatistics>,
    ) -> Result<Self, Error> {
        entry.expect_encodable(codec.dtype())?;
        let mut encoder = Self { entry, codec, scale: 1.0, statistics };
        if let Flat::Stream(codec) = codec
            && codec.is_scaled()
        {
            let tasks = (0..entry.shape.count().div_ceil(TASK)).into_par_iter();
            let largest = tasks.map(|task| {
                let start = task * TASK;
                encoder.with_source(start, TASK, |values| {
                    largest_magnitude(Target::default(), values)
                        .map_err(|error| encoder.refusal(error, start))
                })
            });
            // Not `try_reduce`, whose choice among several errors depends on the threads.
            encoder.scale = codec
                .scale_for(largest.reduce(|| Ok(0.0), |a: Result<f32, Error>, b| Ok(a?.max(b?)))?);
        }
        Ok(encoder)
    }

    pub(crate) fn run(
        &self,
        progress: &dyn Progress,
        write: Sink<'_>,
    ) -> Result<Distortion, Error> {
        let mut total = Distortion::default();
        let mut piece = Vec::new();
        let dtype = self.codec.dtype();
        let len = self.statistics.as_ref().map_or(TASK, InputStatistics::piece_len);
        for range in ranges(self.entry.shape.count(), PIECE.next_multiple_of(len)) {
            piece.resize(dtype.size_of(range.len()), 0);
            let tasks = piece.par_chunks_mut(dtype.size_of(len)).enumerate();
            for distortion in tasks
                .map(|(task, out)| self.task(range.start + task * len, len, out))
                .collect::<Vec<_>>()
            {
                total = total.merge(distortion?);
            }
            write(&piece)?;
            report(progress, range.len())?;
        }
        Ok(total)
    }

    fn task(&self, start: usize, len: usize, out: &mut [u8]) -> Result<Distortion, Error> {
        self.with_source(start, len, |values| {
            with_values(values.len(), |decoded| {
                self.encode_and_decode(values, out, decoded)
                    .map_err(|error| self.refusal(error, start))?;
                Ok(Distortion::between(Target::default(), values, decoded)?)
            })
        })
    }

    fn encode_and_decode(
        &self,
        values: &[f32],
        out: &mut [u8],
        decoded: &mut [f32],
    ) -> Result<(), packmat_codecs::Error> {
        let target = Target::default();
        let statistics = self.statistics.as_ref();
        match self.codec {
            Flat::Stream(codec) => {
                codec.encode_calibrated(target, statistics, values, self.scale, out)?;
                Stream::new(codec, out, values.len())?
                    .with_scale(self.scale)
                    .decode(target, decoded)
            }
            Flat::Ggml(codec) => {
                codec.encode(target, statistics, values, out)?;
                GgmlMatrix::new(codec, out, [1, values.len()], self.scale)?
                    .decode(target, 0, decoded)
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
