//! Encoding a matrix in any order of its rows, towards other values than its own.
//!
//! That lets a caller who runs the model make up for errors elsewhere: in earlier matrices, or in other
//! rows of this one.

use packmat_codecs::feedback::Feedback;
use packmat_codecs::trellis::{BUNDLE_ROWS, BandEncoder, EncodedBand};
use rayon::prelude::*;

use super::harm::Verdict;
use super::moments::Moments;
use super::trellis::TrellisPlan;
use crate::file::{Flat, FlatEncoder, FlatStatistics, Form};
use crate::{Buffer, Bytes, DType, Distortion, Entry, Error, Progress, Target, Trellis};

/// A matrix whose rows are being encoded. Each must be encoded once.
pub struct RowEncoder<'a> {
    entry: &'a Entry,
    verdict: Verdict,
    coder: Coder<'a>,
    /// The largest magnitude among its weights.
    largest: f32,
    bytes: Buffer,
    distortion: Distortion,
}

pub(super) enum Coder<'a> {
    Flat(FlatEncoder<'a>),
    Trellis(TrellisPlan<'a>, Trellis),
}

/// The statistics of some rows' inputs, in the form that one [`RowEncoder`] takes. The default knows nothing.
#[derive(Default)]
pub struct InputFeedback {
    flat: Option<FlatStatistics>,
    trellis: Option<Feedback>,
}

/// What one thread has made of some rows.
enum Piece {
    Flat(Vec<u8>),
    Trellis(EncodedBand),
}

/// A matrix that is ready to be written.
#[derive(Clone)]
pub struct EncodedTensor {
    pub(super) source: Entry,
    pub(super) verdict: Verdict,
    pub(super) form: Form,
    pub(super) distortion: Distortion,
    /// They may be replaced by a copy that lies elsewhere.
    pub bytes: Bytes,
}

impl<'a> RowEncoder<'a> {
    pub(super) fn new(entry: &'a Entry, verdict: Verdict, coder: Coder<'a>) -> Result<Self, Error> {
        let largest = verdict.largest.map_or_else(|| entry.largest_magnitude(verdict.dtype), Ok)?;
        let bytes = Buffer::zeroed(coder.form().bytes)?;
        Ok(Self { entry, verdict, coder, largest, bytes, distortion: Distortion::default() })
    }

    /// The matrix as it is.
    pub fn source(&self) -> &'a Entry {
        self.entry
    }

    /// Whether its type is one that statistics help.
    pub fn takes_calibration(&self) -> bool {
        self.verdict.dtype.has_feedback()
    }

    /// A group of a flat codec may span rows. So rows are encoded in runs of this many, which start at
    /// its multiples.
    pub fn rows_per_run(&self) -> usize {
        let [_, cols] = self.entry.shape.rows_and_cols();
        match self.verdict.dtype {
            DType::Trellis(_) => 1,
            dtype => (dtype.group_len() >> cols.trailing_zeros()).max(1),
        }
    }

    /// From the mean of `x·xᵀ` over the inputs, `[cols, cols]`.
    ///
    /// # Errors
    ///
    /// It fails if no inputs could have given those, or if `progress` asks to stop.
    pub fn feedback(
        &self,
        moments: &Entry,
        progress: &dyn Progress,
    ) -> Result<InputFeedback, Error> {
        let moments = Moments::new(moments, self.entry, None)?;
        Ok(match &self.coder {
            Coder::Flat(encoder) => InputFeedback {
                flat: Some(moments.statistics(encoder.codec, progress)?),
                trellis: None,
            },
            Coder::Trellis(plan, _) => {
                InputFeedback { flat: None, trellis: Some(plan.feedback(moments, progress)?) }
            }
        })
    }

    /// The weights of some rows, one after another.
    ///
    /// # Errors
    ///
    /// It fails if they cannot be read.
    pub fn read(&self, rows: &[usize]) -> Result<Vec<f32>, Error> {
        let [_, cols] = self.entry.shape.rows_and_cols();
        let mut values = vec![0.0; rows.len() * cols];
        let read = |(out, &row): (&mut [f32], &usize)| self.entry.read_f32(row * cols, out);
        values.par_chunks_mut(cols).zip(rows).try_for_each(read)?;
        Ok(values)
    }

    /// Whether its rows can be rescaled. The scales of `nuq` and `i8` are too coarse for factors so near 1.
    pub fn rescales(&self) -> bool {
        matches!(self.verdict.dtype, DType::Trellis(_) | DType::Ggml(_))
    }

    /// The columns that it does not round.
    pub fn exact_columns(&self) -> Vec<usize> {
        match &self.coder {
            Coder::Flat(_) => Vec::new(),
            Coder::Trellis(plan, _) => plan.columns.kept_indices().collect(),
        }
    }

    /// Encodes `rows` so that their outputs come near those of `aims`, and gives what they now hold. No aim
    /// counts as larger than the matrix's largest weight. The bytes do not depend on the number of threads.
    ///
    /// `factor_for` gets the index of each row among `rows`, and its values once they are rounded. If it
    /// [`rescales`](Self::rescales), those are then multiplied by its result, except in the
    /// [exact columns](Self::exact_columns).
    ///
    /// # Errors
    ///
    /// It fails if the type cannot hold a value.
    pub fn encode(
        &mut self,
        rows: &[usize],
        aims: &[f32],
        feedback: &InputFeedback,
        factor_for: &(dyn Fn(usize, &[f32]) -> f32 + Sync),
    ) -> Result<Vec<f32>, Error> {
        let [_, cols] = self.entry.shape.rows_and_cols();
        let per_thread = rows.len().div_ceil(rayon::current_num_threads());
        let per_task =
            per_thread.next_multiple_of(BUNDLE_ROWS).clamp(BUNDLE_ROWS, BandEncoder::BAND_ROWS);
        let per_task = per_task.next_multiple_of(self.rows_per_run());
        let mut decoded = vec![0.0; aims.len()];
        let tasks = aims.par_chunks(per_task * cols).zip(decoded.par_chunks_mut(per_task * cols));
        let encode = |(task, (aims, decoded)): (usize, (&[f32], &mut [f32]))| {
            let aims =
                Vec::from_iter(aims.iter().map(|aim| aim.clamp(-self.largest, self.largest)));
            let mut piece = self.coder.encode(&aims, feedback, decoded)?;
            let each = (task * per_task..).zip(decoded.chunks(cols));
            let factors = Vec::from_iter(each.map(|(row, values)| factor_for(row, values)));
            self.coder.rescale(&mut piece, &factors, decoded).map(|()| piece)
        };
        let pieces: Vec<Result<_, Error>> = tasks.enumerate().map(encode).collect();
        for (rows, piece) in rows.chunks(per_task).zip(pieces) {
            self.place(rows, &piece.map_err(|error| self.entry.locate(error))?);
        }
        let lost = Distortion::between(Target::default(), &self.read(rows)?, &decoded)?;
        self.distortion = self.distortion.merge(lost);
        Ok(decoded)
    }

    fn place(&mut self, rows: &[usize], piece: &Piece) {
        let [_, cols] = self.entry.shape.rows_and_cols();
        match (piece, &self.coder) {
            (Piece::Trellis(band), Coder::Trellis(plan, codec)) => {
                for (row, &place) in rows.iter().enumerate() {
                    band.copy_row(row, plan.geometry(*codec), place, &mut self.bytes);
                }
            }
            (Piece::Flat(bytes), _) => {
                let (dtype, run) = (self.verdict.dtype, self.rows_per_run());
                for (rows, bytes) in rows.chunks(run).zip(bytes.chunks(dtype.size_of(run * cols))) {
                    self.bytes[dtype.size_of(rows[0] * cols)..][..bytes.len()]
                        .copy_from_slice(bytes);
                }
            }
            (Piece::Trellis(_), Coder::Flat(_)) => unreachable!("a flat coder makes flat pieces"),
        }
    }

    /// Once all rows are encoded.
    pub fn finish(mut self) -> EncodedTensor {
        if let Coder::Trellis(plan, _) = &self.coder {
            let columns = plan.columns.to_bytes();
            let start = self.bytes.len() - columns.len();
            self.bytes[start..].copy_from_slice(&columns);
        }
        let Self { entry, verdict, coder, bytes, distortion, .. } = self;
        EncodedTensor {
            source: entry.clone(),
            verdict,
            form: coder.form(),
            distortion,
            bytes: bytes.into(),
        }
    }
}

impl Coder<'_> {
    fn encode(
        &self,
        aims: &[f32],
        feedback: &InputFeedback,
        decoded: &mut [f32],
    ) -> Result<Piece, Error> {
        match *self {
            Self::Flat(ref encoder) => {
                let mut bytes = vec![0; encoder.form().dtype.size_of(aims.len())];
                encoder.encode_and_decode(feedback.flat.as_ref(), aims, &mut bytes, decoded)?;
                Ok(Piece::Flat(bytes))
            }
            Self::Trellis(ref plan, codec) => {
                let encoder = BandEncoder {
                    codec,
                    columns: &plan.columns,
                    feedback: feedback.trellis.as_ref(),
                };
                let band = encoder.encode(Target::default(), aims);
                plan.decode(codec, &band, decoded).map(|()| Piece::Trellis(band))
            }
        }
    }

    /// Multiplies each row of a `piece` by its factor, and brings `decoded` up to date.
    fn rescale(
        &self,
        piece: &mut Piece,
        factors: &[f32],
        decoded: &mut [f32],
    ) -> Result<(), Error> {
        match (self, piece) {
            (Self::Trellis(plan, codec), Piece::Trellis(band)) => {
                let kept = plan.columns.kept_indices().len();
                factors
                    .iter()
                    .enumerate()
                    .for_each(|(row, &factor)| band.rescale(row, kept, factor));
                plan.decode(*codec, band, decoded)
            }
            (
                Self::Flat(encoder @ FlatEncoder { codec: Flat::Ggml(codec), .. }),
                Piece::Flat(bytes),
            ) => {
                let row_bytes = bytes.len() / factors.len();
                let mut rows = bytes.chunks_mut(row_bytes).zip(factors);
                rows.try_for_each(|(row, &factor)| codec.rescale(row, factor))?;
                Ok(encoder.decode(bytes, decoded)?)
            }
            _ => Ok(()),
        }
    }

    fn form(&self) -> Form {
        match self {
            Self::Flat(encoder) => encoder.form(),
            Self::Trellis(plan, codec) => Form::trellis(plan.geometry(*codec)),
        }
    }
}

impl EncodedTensor {
    /// The matrix as the file will have it.
    ///
    /// # Errors
    ///
    /// It fails if its bytes have been replaced by others.
    pub fn entry(&self) -> Result<Entry, Error> {
        let Self { source, form, bytes, .. } = self;
        let (name, shape) = (source.name(), source.shape.clone());
        match form.dtype {
            DType::Trellis(codec) => {
                Entry::from_trellis(name, codec, shape, form.kept, bytes.clone())
            }
            dtype => Entry::from_bytes(name, dtype, shape, bytes.clone())?.with_scale(form.scale),
        }
    }
}
