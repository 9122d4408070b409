//! Encoding a tensor of any size in pieces, on all threads.

use packmat_codecs::{InputStatistics, largest_magnitude};
use rayon::prelude::*;

use super::write::Sink;
use crate::progress::{PIECE, TASK, ranges, report};
use crate::{Codec, DType, Distortion, Entry, Error, Progress, Stream, Target};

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
        if !entry.is_real() {
            return Err(entry.locate(Error::unsupported(format!(
                "{} values cannot become {codec}",
                entry.dtype
            ))));
        }
        entry.expect_no_bias()?;
        entry.verify_checksum()?;
        let mut encoder = Self { entry, codec, scale: 1.0, statistics };
        if codec.is_scaled() {
            let tasks = (0..entry.shape.count().div_ceil(TASK)).into_par_iter();
            let largest = tasks.map(|task| {
                let start = task * TASK;
                largest_magnitude(Target::default(), &encoder.read(start, TASK)?)
                    .map_err(|error| encoder.refusal(error, start))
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
        let (target, values) = (Target::default(), self.read(start, len)?);
        self.codec
            .encode_calibrated(target, self.statistics.as_ref(), &values, self.scale, out)
            .map_err(|error| self.refusal(error, start))?;
        let decoded =
            Stream::new(self.codec, out, values.len())?.with_scale(self.scale).to_vec(target);
        Ok(Distortion::between(target, &values, &decoded)?)
    }

    fn read(&self, start: usize, len: usize) -> Result<Vec<f32>, Error> {
        let mut values = vec![0.0; len.min(self.entry.shape.count() - start)];
        self.entry.read_f32(start, &mut values)?;
        if self.entry.dtype == DType::F64 {
            let wide = self.entry.read_exactly(start..start + values.len())?;
            if let Some(i) =
                (0..values.len()).find(|&i| wide[i].0.is_finite() != values[i].is_finite())
            {
                let message = format!(
                    "value {} is {:e}, which is too large for the codec",
                    start + i,
                    wide[i].0
                );
                return Err(self.entry.locate(Error::invalid(message)));
            }
        }
        Ok(values)
    }

    fn refusal(&self, error: packmat_codecs::Error, start: usize) -> Error {
        self.entry.locate(error.offset_by(start))
    }
}
