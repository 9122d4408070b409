//! The part of packing that is the same for every kind of file.

use std::collections::{HashMap, HashSet};

use super::by_rows::{Coder, EncodedTensor, RowEncoder};
use super::harm::{self, Verdict};
use super::mix::Mixer;
use super::trellis::TrellisPlan;
use super::{PackOptions, PackReport, Packed, Widened};
use crate::file::{Flat, FlatEncoder, Sink};
use crate::pieces::PIECE;
use crate::progress::report;
use crate::{DType, Distortion, Entry, Error, Progress, Store, Trellis};

/// A model, with a type for each tensor.
pub struct PackPlan<'a> {
    pub(super) source: &'a Store,
    /// The same tensors, the way round that they are stored.
    store: Store,
    pub(super) options: PackOptions,
    pub(super) progress: &'a dyn Progress,
    /// What the options give each tensor.
    wanted: Vec<DType>,
    /// The final types, if those had to be known before any tensor is written.
    verdicts: Option<Vec<Verdict>>,
    /// By name, those that a caller has encoded.
    encoded: HashMap<String, EncodedTensor>,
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
        options: &PackOptions,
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
            options: options.clone(),
            progress,
            wanted,
            verdicts: None,
            encoded: HashMap::new(),
            uncalibrated,
            unmeasured,
        };
        if let Some(budget) = options.budget {
            let verdicts = plan.choices().map(|choice| Ok(choice?.verdict));
            let mut verdicts = verdicts.collect::<Result<Vec<_>, Error>>()?;
            plan.unmeasured =
                Mixer { store: &plan.store, options, budget, progress }.choose(&mut verdicts)?;
            plan.verdicts = Some(verdicts);
        }
        Ok(plan)
    }

    /// The model that it is for.
    pub fn source(&self) -> &'a Store {
        self.source
    }

    /// The options that it follows.
    pub fn options(&self) -> &PackOptions {
        &self.options
    }

    /// Each tensor with its final type. That takes a look at its values, so a caller that writes each
    /// tensor as it comes reads the source from the disk only once.
    pub fn choices(&self) -> impl Iterator<Item = Result<Choice<'_>, Error>> {
        (0..self.store.entries().len()).map(|index| self.choice(index))
    }

    fn choice(&self, index: usize) -> Result<Choice<'_>, Error> {
        let Self { source, store, options, progress, wanted, verdicts, encoded, .. } = self;
        let entry = &store.entries()[index];
        let verdict = match (verdicts, encoded.get(entry.name())) {
            (Some(verdicts), _) => verdicts[index],
            (_, Some(encoded)) => encoded.verdict,
            _ => harm::smallest_that_holds(store, entry, wanted[index], options, *progress)?,
        };
        Ok(Choice { source: &source.entries()[index], entry, verdict })
    }

    /// Starts to encode the matrix `name`, unless that is copied or block-sparse.
    ///
    /// # Errors
    ///
    /// It fails if there is no such tensor, if it is damaged, or if the progress asks to stop.
    pub fn row_encoder(&self, name: &str) -> Result<Option<RowEncoder<'_>>, Error> {
        let choice = self.choice(self.store.position(name)?)?;
        let Choice { entry, verdict, .. } = choice;
        if verdict.dtype == entry.dtype || self.options.in_blocks(entry) {
            return Ok(None);
        }
        let coder = match verdict.dtype {
            DType::Trellis(codec) => Some(Coder::Trellis(self.trellis_plan(entry, codec)?, codec)),
            _ => self.flat_encoder(&choice)?.map(Coder::Flat),
        };
        coder.map(|coder| RowEncoder::new(entry, verdict, coder)).transpose()
    }

    /// The file gets these, which [`row_encoder`](Self::row_encoder) has made.
    pub fn adopt(&mut self, tensors: impl IntoIterator<Item = EncodedTensor>) {
        self.encoded
            .extend(tensors.into_iter().map(|tensor| (tensor.source.name().into(), tensor)));
    }

    pub(super) fn adopted(&self, choice: &Choice<'_>) -> Option<&EncodedTensor> {
        self.encoded.get(choice.entry.name())
    }

    /// Hands `write` the bytes of an adopted tensor, and tells what it has lost.
    pub(super) fn copy(
        &self,
        tensor: &EncodedTensor,
        write: Sink<'_>,
    ) -> Result<Distortion, Error> {
        for piece in tensor.bytes.chunks(PIECE) {
            write(piece)?;
            report(self.progress, 0)?;
        }
        report(self.progress, tensor.source.shape.count()).map(|()| tensor.distortion)
    }

    pub(super) fn trellis_plan<'e>(
        &'e self,
        entry: &'e Entry,
        codec: Trellis,
    ) -> Result<TrellisPlan<'e>, Error> {
        TrellisPlan::new(entry, codec, self.options.calibration.as_ref(), self.progress)
    }

    /// Hands `write` the bytes of one of the [`choices`](Self::choices), which is dense and gets a type without a scale.
    ///
    /// # Errors
    ///
    /// It fails if the tensor is damaged, if the type cannot hold a value, or if `write` fails.
    pub fn write_dense(
        &self,
        choice: &Choice<'_>,
        mut write: impl FnMut(&[u8]) -> Result<(), Error>,
    ) -> Result<Packed, Error> {
        let distortion = if let Some(tensor) = self.adopted(choice) {
            Some(self.copy(tensor, &mut write)?)
        } else if let Some(encoder) = self.flat_encoder(choice)? {
            Some(encoder.run(self.progress, &mut write)?)
        } else {
            choice.entry.for_each_piece(self.progress, write).map(|()| None)?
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
        // A mix takes any of ggml's types that holds the rows.
        let is_chosen = self.options.is_mix()
            && self.options.is_mixed(entry)
            && matches!(dtype, DType::Ggml(_));
        Ok(Packed {
            // A matrix that was decoded for its turn no longer shows its old type and size.
            source: if source.dtype == entry.dtype { entry } else { source }.clone(),
            dtype,
            bytes,
            distortion,
            clipped: 0,
            spared: self.options.spared_from_rounding(entry),
            misfit: self.options.misfit(entry)?.filter(|_| widened.is_none() && !is_chosen),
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
