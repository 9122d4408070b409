//! The part of packing that is the same for every kind of file.

use super::{PackOptions, PackReport, Packed, embedding, widths};
use crate::file::{Flat, FlatEncoder};
use crate::{DType, Distortion, Entry, Error, Progress, Store};

/// A model, with a type chosen for each tensor.
pub struct PackPlan<'a> {
    store: &'a Store,
    options: &'a PackOptions,
    progress: &'a dyn Progress,
    dtypes: Vec<DType>,
    uncalibrated: Vec<String>,
    unmeasured: Vec<String>,
}

impl<'a> PackPlan<'a> {
    /// Chooses the types.
    ///
    /// # Errors
    ///
    /// It fails if the options do not suit the model.
    pub fn new(
        store: &'a Store,
        options: &'a PackOptions,
        progress: &'a dyn Progress,
    ) -> Result<Self, Error> {
        let dtypes = store.entries().iter().map(|entry| options.dtype_for(entry));
        let mut dtypes = dtypes.collect::<Result<Vec<_>, _>>()?;
        options.check(store)?;
        let unmeasured = match options.bits {
            Some(bits) => widths::choose(store, options, bits, &mut dtypes, progress)?,
            None => Vec::new(),
        };
        let uncalibrated = options.uncalibrated(store, &dtypes)?;
        Ok(Self { store, options, progress, dtypes, uncalibrated, unmeasured })
    }

    /// Each tensor, with the type that it gets.
    pub fn tensors(&self) -> impl Iterator<Item = (&'a Entry, DType)> + Clone {
        self.store.entries().iter().zip(self.dtypes.iter().copied())
    }

    /// Hands `write` the bytes of one of those, which is dense and gets a type without a scale.
    ///
    /// # Errors
    ///
    /// It fails if the tensor is damaged or transposed, if the type cannot hold a value, or if
    /// `write` fails.
    pub fn write_dense(
        &self,
        entry: &Entry,
        dtype: DType,
        mut write: impl FnMut(&[u8]) -> Result<(), Error>,
    ) -> Result<Packed, Error> {
        entry.expect_untransposed()?;
        let distortion = match self.flat_encoder(entry, dtype)? {
            Some(encoder) => Some(encoder.run(self.progress, &mut write)?),
            None => entry.for_each_piece(self.progress, write).map(|()| None)?,
        };
        self.packed(entry, dtype, dtype.size_of(entry.shape.count()), distortion)
    }

    /// There is none if the tensor is copied, or gets a trellis codec.
    pub(super) fn flat_encoder<'e>(
        &self,
        entry: &'e Entry,
        dtype: DType,
    ) -> Result<Option<FlatEncoder<'e>>, Error> {
        let Some(codec) = Flat::of(dtype).filter(|_| dtype != entry.dtype) else { return Ok(None) };
        let statistics =
            match self.options.calibration.as_ref().filter(|_| dtype.takes_calibration()) {
                Some(calibration) => calibration.statistics(entry, self.progress)?,
                None => None,
            };
        FlatEncoder::new(entry, codec, statistics).map(Some)
    }

    pub(super) fn packed(
        &self,
        entry: &Entry,
        dtype: DType,
        bytes: usize,
        distortion: Option<Distortion>,
    ) -> Result<Packed, Error> {
        // With statistics, a trellis codec keeps the columns that meet huge activations.
        let calibration = self.options.calibration.as_ref().filter(|_| dtype.trellis().is_some());
        let is_guarded = calibration.is_some_and(|found| found.find(&entry.name).is_some());
        let drowned_columns = match distortion {
            Some(distortion) if !is_guarded => embedding::drowned_columns(entry, distortion)?,
            _ => 0,
        };
        Ok(Packed {
            source: entry.clone(),
            dtype,
            bytes,
            distortion,
            clipped: 0,
            spared: self.options.spared_from_rounding(entry),
            drowned_columns,
            misfit: self.options.misfit(entry)?,
            pruned: self.options.prunes(entry),
        })
    }

    /// Sums up the finished file.
    pub fn report(self, tensors: Vec<Packed>, file_bytes: u64) -> PackReport {
        let Self { uncalibrated, unmeasured, .. } = self;
        PackReport { tensors, file_bytes, uncalibrated, unmeasured }
    }
}
