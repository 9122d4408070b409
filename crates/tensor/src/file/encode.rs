//! Encoding a tensor of any size in pieces, on all threads.

use packmat_codecs::{InputStatistics, largest_magnitude};
use rayon::prelude::*;

use super::write::Sink;
use crate::progress::{PIECE, TASK, ranges, report};
use crate::scratch::with_values;
use crate::{Codec, DType, Distortion, Entry, Error, Progress, Stream, Target};

impl Entry {
    /// Fails unless the values are intact, and can become `dtype` with nothing left behind.
    pub(crate) fn expect_encodable(&self, dtype: DType) -> Result<(), Error> {
        self.expect_known()?;
        if !self.is_real() {
            let message = format!("{} values cannot become {dtype}", self.dtype);
            return Err(self.locate(Error::unsupported(message)));
        }
        self.expect_no_bias()?;
        self.verify_checksum()
    }
}

pub(crate) struct Encoder<'a> {
    pub(super) entry: &'a Entry,
    pub(super) codec: Codec,
    pub(super) scale: f32,
    statistics: Option<InputStatistics>,
}

impl<'a> Encoder<'a> {
    /// Checks the source, and reads it once if the codec needs a scale.
    pub(crate) fn new(
        entry: &'a Entry,
        codec: Codec,
        statistics: Option<InputStatistics>,
    ) -> Result<Self, Error> {
        entry.expect_encodable(codec.into())?;
        let mut encoder = Self { entry, codec, scale: 1.0, statistics };
        if codec.is_scaled() {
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

    pub(super) fn run(
        &self,
        progress: &dyn Progress,
        write: Sink<'_>,
    ) -> Result<Distortion, Error> {
        let mut total = Distortion::default();
        let mut piece = Vec::new();
        let len = self.statistics.as_ref().map_or(TASK, InputStatistics::piece_len);
        for range in ranges(self.entry.shape.count(), PIECE.next_multiple_of(len)) {
            piece.resize(self.codec.stream_bytes(range.len()), 0);
            let tasks = piece.par_chunks_mut(self.codec.stream_bytes(len)).enumerate();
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
        let target = Target::default();
        self.with_source(start, len, |values| {
            self.codec
                .encode_calibrated(target, self.statistics.as_ref(), values, self.scale, out)
                .map_err(|error| self.refusal(error, start))?;
            with_values(values.len(), |decoded| {
                Stream::new(self.codec, out, values.len())?
                    .with_scale(self.scale)
                    .decode(target, decoded)?;
                Ok(Distortion::between(target, values, decoded)?)
            })
        })
    }

    /// Shows `work` up to `len` values from `start` on.
    fn with_source<T>(
        &self,
        start: usize,
        len: usize,
        work: impl FnOnce(&[f32]) -> Result<T, Error>,
    ) -> Result<T, Error> {
        with_values(len.min(self.entry.shape.count() - start), |values| {
            self.entry.read_for(self.codec, start, values)?;
            work(values)
        })
    }

    fn refusal(&self, error: packmat_codecs::Error, start: usize) -> Error {
        self.entry.locate(error.offset_by(start))
    }
}
