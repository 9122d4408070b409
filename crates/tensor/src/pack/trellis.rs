//! Encoding a matrix of any size with a trellis codec, in bands and on all threads.

use std::ops::Range;

use packmat_codecs::feedback::{Cholesky, Feedback};
use packmat_codecs::trellis::{
    BLOCK_COLS, BUNDLE_ROWS, BandEncoder, Columns, EncodedBand, MOST_COLS, Survey, TrellisGeometry,
    TrellisMatrix,
};
use rayon::prelude::*;

use crate::file::Sink;
use crate::model::trellis::check_trellis_cols;
use crate::pack::embedding::quiet_columns;
use crate::pack::moments::{Moments, run_stage};
use crate::pieces::{PIECE, ranges};
use crate::progress::report;
use crate::{
    Calibration, DType, Distortion, Entry, Error, Misfit, Progress, Shape, Target, Trellis,
};

/// A matrix that has been read once, which is enough to tell its size and error at each width.
pub(super) struct TrellisPlan<'a> {
    pub(super) entry: &'a Entry,
    pub(super) columns: Columns,
    moments: Option<Moments<'a>>,
}

impl<'a> TrellisPlan<'a> {
    /// `codec` is only for messages.
    pub(super) fn new(
        entry: &'a Entry,
        codec: Trellis,
        calibration: Option<&'a Calibration>,
        progress: &dyn Progress,
    ) -> Result<Self, Error> {
        let [_, cols] = entry.shape.rows_and_cols();
        check_trellis_cols(cols).map_err(|error| entry.locate(error))?;
        entry.expect_encodable(DType::Trellis(codec))?;
        let moments = calibration.map_or(Ok(None), |calibration| calibration.moments(entry))?;

        let mut survey = Survey::new(cols);
        for band in bands(0..entry.shape.count(), cols) {
            survey.add_rows(&read(entry, band)?).map_err(|error| entry.locate(error))?;
            report(progress, 0)?;
        }
        quiet_columns(entry)?.iter().for_each(|quiet| survey.keep(quiet.col));
        let columns = match moments {
            Some(moments) => Columns::new(&survey, Some(&moments.diagonal()?))
                .map_err(|error| moments.blame(error.into()))?,
            None => Columns::new(&survey, None)?,
        };
        Ok(Self { entry, columns, moments })
    }

    pub(super) fn geometry(&self, codec: Trellis) -> TrellisGeometry {
        self.columns.geometry(codec, self.entry.shape.rows_and_cols()[0])
    }

    pub(super) fn encode(
        &self,
        codec: Trellis,
        progress: &dyn Progress,
        write: Sink<'_>,
    ) -> Result<Distortion, Error> {
        let mut total = Distortion::default();
        if self.entry.shape.count() == 0 {
            return Ok(total);
        }
        let (count, [_, cols]) = (self.entry.shape.count(), self.entry.shape.rows_and_cols());
        // All experts share the transform of the columns, but each has feedback of its own.
        let experts = match self.moments {
            Some(moments) => moments.by_expert(count, BUNDLE_ROWS * cols)?,
            None => Vec::new(),
        };
        let experts = experts.into_iter().map(|(values, moments)| (values, Some(moments)));
        let mut row_data = Vec::new();
        for (values, moments) in experts.chain(self.moments.is_none().then_some((0..count, None))) {
            let feedback = moments.map(|moments| self.feedback(moments, progress)).transpose()?;
            let encoder =
                BandEncoder { codec, columns: &self.columns, feedback: feedback.as_ref() };
            let bands = Vec::from_iter(bands(values, cols));
            let at_a_time =
                (PIECE / bands[0].len()).max(1).next_multiple_of(rayon::current_num_threads());
            for bands in bands.chunks(at_a_time) {
                let encode = |band: &Range<usize>| self.encode_band(&encoder, band.clone());
                for (band, result) in
                    bands.iter().zip(bands.par_iter().map(encode).collect::<Vec<_>>())
                {
                    let (encoded, distortion) = result?;
                    write(&encoded.numbers)?;
                    row_data.extend(encoded.row_data);
                    total = total.merge(distortion);
                    report(progress, band.len())?;
                }
            }
        }
        write(&row_data)?;
        write(&self.columns.to_bytes())?;
        Ok(total)
    }

    pub(super) fn feedback(
        &self,
        moments: Moments<'_>,
        progress: &dyn Progress,
    ) -> Result<Feedback, Error> {
        let target = Target::default();
        let columns = self.columns.for_inputs(&moments.diagonal()?);
        let columns = columns.map_err(|error| moments.blame(error.into()))?;
        let factorisation = if moments.is_diagonal() {
            Ok(columns.factorisation_of_diagonal(target))
        } else {
            columns.factorisation(target, |row, out| moments.read_rows(row, out))
        };
        factorisation
            .and_then(|factorisation| factorisation.finish(|tasks| run_stage(tasks, progress)))
            .map(Cholesky::into_feedback)
            .map_err(|error| moments.blame(error))
    }

    /// What some runs of whole rows would be decoded as, without feedback.
    pub(super) fn round_trip(
        &self,
        codec: Trellis,
        runs: &[Range<usize>],
    ) -> Result<Vec<Vec<f32>>, Error> {
        let [_, cols] = self.entry.shape.rows_and_cols();
        let encoder = BandEncoder { codec, columns: &self.columns, feedback: None };
        let weights = runs.iter().map(|run| read(self.entry, run.clone()));
        let weights = weights.collect::<Result<Vec<_>, _>>()?.concat();
        let bundles = weights.par_chunks(BUNDLE_ROWS * cols);
        let decoded = bundles.map(|bundle| Ok(self.encode_and_decode(&encoder, bundle)?.1));
        let mut decoded = decoded.collect::<Result<Vec<_>, Error>>()?.into_iter().flatten();
        Ok(runs.iter().map(|run| decoded.by_ref().take(run.len()).collect()).collect())
    }

    fn encode_band(
        &self,
        encoder: &BandEncoder<'_>,
        band: Range<usize>,
    ) -> Result<(EncodedBand, Distortion), Error> {
        let weights = read(self.entry, band)?;
        let (encoded, decoded) = self.encode_and_decode(encoder, &weights)?;
        Ok((encoded, Distortion::between(Target::default(), &weights, &decoded)?))
    }

    fn encode_and_decode(
        &self,
        encoder: &BandEncoder<'_>,
        weights: &[f32],
    ) -> Result<(EncodedBand, Vec<f32>), Error> {
        let encoded = encoder.encode(Target::default(), weights);
        let mut decoded = vec![0.0; weights.len()];
        self.decode(encoder.codec, &encoded, &mut decoded)?;
        Ok((encoded, decoded))
    }

    /// `out` has room for the band's rows.
    pub(super) fn decode(
        &self,
        codec: Trellis,
        band: &EncodedBand,
        out: &mut [f32],
    ) -> Result<(), Error> {
        let whole = self.geometry(codec);
        let geometry = TrellisGeometry { rows: out.len() / whole.cols, ..whole };
        let bytes = [&band.numbers[..], &band.row_data, &self.columns.to_bytes()].concat();
        Ok(TrellisMatrix::new(geometry, &bytes)?.decode(Target::default(), 0, out)?)
    }
}

/// Cuts some whole rows into bands.
fn bands(values: Range<usize>, cols: usize) -> impl Iterator<Item = Range<usize>> {
    let bands = ranges(values.len(), BandEncoder::BAND_ROWS * cols.max(1));
    bands.map(move |band| values.start + band.start..values.start + band.end)
}

fn read(entry: &Entry, range: Range<usize>) -> Result<Vec<f32>, Error> {
    let mut values = vec![0.0; range.len()];
    entry.read_for(DType::F32, range.start, &mut values)?;
    Ok(values)
}

pub(super) fn misfit(shape: &Shape) -> Option<Misfit> {
    let [rows, cols] = shape.rows_and_cols();
    let padded =
        rows.next_multiple_of(BUNDLE_ROWS) as u128 * cols.next_multiple_of(BLOCK_COLS) as u128;
    if cols > MOST_COLS {
        return Some(Misfit::LongRows);
    }
    (10 * padded > 11 * shape.count() as u128).then_some(Misfit::Padding)
}
