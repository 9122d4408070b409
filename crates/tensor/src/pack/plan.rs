//! The part of packing that is the same for every kind of file.

use std::collections::HashSet;

use super::harm::{self, Verdict};
use super::{PackOptions, PackReport, Packed, Widened, widths};
use crate::file::{Flat, FlatEncoder};
use crate::{DType, Distortion, Entry, Error, Progress, Store};

/// A model, with a type for each tensor.
pub struct PackPlan<'a> {
    source: &'a Store,
    /// The same tensors, the way round that they are stored.
    store: Store,
    options: &'a PackOptions,
    progress: &'a dyn Progress,
    /// What the options give each tensor.
    wanted: Vec<DType>,
    /// The final types, if those had to be known before any tensor is written.
    verdicts: Option<Vec<Verdict>>,
    uncalibrated: Vec<String>,
    unmeasured: Vec<String>,
}

/// One tensor with its final type.
pub struct Choice<'a> {
    source: &'a Entry,
    entry: &'a Entry,
    verdict: Verdict,
}

impl<'a> Choice<'a> {
    /// The tensor, the way round that it is stored.
    pub fn entry(&self) -> &'a Entry {
        self.entry
    }

    /// The type that it gets.
    pub fn dtype(&self) -> DType {
        self.verdict.dtype
    }

    /// Why that is wider than the options say.
    pub fn widened(&self) -> Option<Widened> {
        self.verdict.widened
    }
}

impl<'a> PackPlan<'a> {
    /// Applies the options.
    ///
    /// # Errors
    ///
    /// It fails if they do not suit the model.
    pub fn new(
        source: &'a Store,
        options: &'a PackOptions,
        progress: &'a dyn Progress,
    ) -> Result<Self, Error> {
        let store =
            source.with_outputs_first(|entry| Ok(options.dtype_for(entry)? != entry.dtype))?;
        let wanted = store.entries().iter().map(|entry| options.dtype_for(entry));
        let wanted = wanted.collect::<Result<Vec<_>, _>>()?;
        options.check(&store)?;
        let uncalibrated = options.uncalibrated(&store, &wanted)?;
        let unmeasured = Vec::new();
        let mut plan = Self {
            source,
            store,
            options,
            progress,
            wanted,
            verdicts: None,
            uncalibrated,
            unmeasured,
        };
        if let Some(bits) = options.bits {
            let verdicts = plan.choices().map(|choice| Ok(choice?.verdict));
            let mut verdicts = verdicts.collect::<Result<Vec<_>, Error>>()?;
            plan.unmeasured = widths::choose(&plan.store, options, bits, &mut verdicts, progress)?;
            plan.verdicts = Some(verdicts);
        }
        Ok(plan)
    }

    /// Each tensor with its final type. That takes a look at its values, so a caller that writes each
    /// tensor as it comes reads the source from the disk only once.
    pub fn choices(&self) -> impl Iterator<Item = Result<Choice<'_>, Error>> {
        let Self { source, store, options, progress, wanted, verdicts, .. } = self;
        store.entries().iter().enumerate().map(move |(index, entry)| {
            let verdict = match verdicts {
                Some(verdicts) => verdicts[index],
                None => harm::smallest_that_holds(store, entry, wanted[index], options, *progress)?,
            };
            Ok(Choice { source: &source.entries()[index], entry, verdict })
        })
    }

    /// Hands `write` the bytes of one of those, which is dense and gets a type without a scale.
    ///
    /// # Errors
    ///
    /// It fails if the tensor is damaged, if the type cannot hold a value, or if `write` fails.
    pub fn write_dense(
        &self,
        choice: &Choice<'_>,
        mut write: impl FnMut(&[u8]) -> Result<(), Error>,
    ) -> Result<Packed, Error> {
        let distortion = match self.flat_encoder(choice)? {
            Some(encoder) => Some(encoder.run(self.progress, &mut write)?),
            None => choice.entry.for_each_piece(self.progress, write).map(|()| None)?,
        };
        self.packed(choice, choice.dtype().size_of(choice.entry.shape.count()), distortion)
    }

    /// There is none if the tensor is copied, or gets a trellis codec.
    pub(super) fn flat_encoder<'e>(
        &'e self,
        choice: &Choice<'e>,
    ) -> Result<Option<FlatEncoder<'e>>, Error> {
        let Choice { entry, verdict: Verdict { dtype, largest, .. }, .. } = *choice;
        let Some(codec) = Flat::of(dtype).filter(|_| dtype != entry.dtype) else { return Ok(None) };
        let moments = match self.options.calibration.as_ref().filter(|_| dtype.takes_calibration())
        {
            Some(calibration) => calibration.moments(entry)?,
            None => None,
        };
        FlatEncoder::new(entry, codec, largest, moments).map(Some)
    }

    pub(super) fn packed(
        &self,
        choice: &Choice<'_>,
        bytes: usize,
        distortion: Option<Distortion>,
    ) -> Result<Packed, Error> {
        let Choice { source, entry, verdict: Verdict { dtype, widened, .. } } = *choice;
        Ok(Packed {
            // A matrix that was decoded for its turn no longer shows its old type and size.
            source: if source.dtype == entry.dtype { entry } else { source }.clone(),
            dtype,
            bytes,
            distortion,
            clipped: 0,
            spared: self.options.spared_from_rounding(entry),
            misfit: self.options.misfit(entry)?.filter(|_| widened.is_none()),
            widened,
            is_insisted: self.options.override_for(entry).is_some() && !self.options.prunes(entry),
        })
    }

    /// Sums up the finished file.
    pub fn report(&self, tensors: Vec<Packed>, file_bytes: u64) -> PackReport {
        let needing = tensors.iter().filter(|tensor| tensor.dtype.takes_calibration());
        let needing: HashSet<&str> = needing.map(|tensor| tensor.source.name()).collect();
        let mut uncalibrated = self.uncalibrated.clone();
        uncalibrated.retain(|name| needing.contains(name.as_str()));
        PackReport { tensors, file_bytes, uncalibrated, unmeasured: self.unmeasured.clone() }
    }
}
