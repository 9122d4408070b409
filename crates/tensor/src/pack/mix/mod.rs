//! Mixing the trellis codecs, or ggml's types, to fit a size.
//!
//! A matrix's harm is the error of its outputs times its sensitivity. All start with the smallest type,
//! and each further byte goes where it saves the most harm.

mod allocation;
mod errors;

use allocation::{Allocation, Offer};
use errors::OutputErrors;

use super::budget::Budget;
use super::harm::{self, Verdict, bits_per_value};
use super::trellis::TrellisPlan;
use super::{PackOptions, in_new_blocks};
use crate::{DType, Entry, Error, Progress, Store};

/// Without a measure, an embedding's errors count this many times, which gives it one more bit.
const EMBEDDING_FACTOR: f64 = 4.0;

/// A matrix whose type is open.
struct Candidate {
    /// Its place in the store.
    index: usize,
    /// The smallest first. Until the sensitivities are applied, each harm is only the error of the outputs.
    offers: Vec<Offer>,
    sensitivity: Option<f64>,
    /// The sensitivity if each weight bore the same relative error equally well, up to a factor.
    plain_sensitivity: f64,
    is_in_budget: bool,
}

pub(super) struct Mixer<'a> {
    pub(super) store: &'a Store,
    pub(super) options: &'a PackOptions,
    pub(super) budget: Budget,
    pub(super) progress: &'a dyn Progress,
}

impl Mixer<'_> {
    /// Sets the types in `verdicts`, and names the matrices that have no sensitivity.
    pub(super) fn choose(&self, verdicts: &mut [Verdict]) -> Result<Vec<String>, Error> {
        let mut candidates = Vec::new();
        let (mut weights, mut least_bytes) = (0, 0);
        for (index, (entry, &verdict)) in self.store.entries().iter().zip(&*verdicts).enumerate() {
            let candidate = self.candidate(index, entry, verdict)?;
            if self.is_in_budget(entry) {
                weights += entry.shape.count() as u64;
                least_bytes += match &candidate {
                    Some(candidate) => candidate.offers[0].bytes,
                    None => self.bytes_as(entry, verdict.dtype)? as u64,
                };
            }
            candidates.extend(candidate);
        }
        if !self.store.entries().iter().any(|entry| self.is_in_budget(entry) && self.is_open(entry))
        {
            let message = "no weight matrix is left to choose a width for";
            return Err(self.store.locate(Error::invalid(message)));
        }
        let spare =
            self.budget.spare_bytes(weights, least_bytes, self.options.overhead(self.store));
        let spare = spare.map_err(|message| {
            candidates
                .iter()
                .for_each(|candidate| verdicts[candidate.index].settle(candidate.offers[0].dtype));
            self.refusal(message, verdicts)
        })?;

        apply_sensitivities(&mut candidates);
        let (within, outside): (Vec<_>, Vec<_>) =
            candidates.iter().partition(|candidate| candidate.is_in_budget);
        let offers = Vec::from_iter(within.iter().map(|candidate| &candidate.offers[..]));
        let allocation = Allocation::new(&offers, spare);
        for (candidate, offer) in within.iter().zip(&allocation.taken) {
            verdicts[candidate.index].settle(offer.dtype);
        }
        for candidate in outside {
            verdicts[candidate.index].settle(allocation.at_same_price(&candidate.offers).dtype);
        }
        let unmeasured = candidates.iter().filter(|candidate| candidate.sensitivity.is_none());
        Ok(unmeasured
            .map(|candidate| self.store.entries()[candidate.index].name().into())
            .collect())
    }

    fn is_open(&self, entry: &Entry) -> bool {
        self.options.is_mixed(entry) && entry.shape.count() > 0
    }

    fn is_in_budget(&self, entry: &Entry) -> bool {
        !matches!(self.budget, Budget::Bits(_))
            || self.is_open(entry) && !self.options.is_embedding(entry)
    }

    fn candidate(
        &self,
        index: usize,
        entry: &Entry,
        verdict: Verdict,
    ) -> Result<Option<Candidate>, Error> {
        if !self.is_open(entry) {
            return Ok(None);
        }
        let calibration = self.options.calibration.as_ref();
        let is_in_budget = self.is_in_budget(entry);
        let sensitivity =
            calibration.map_or(Ok(None), |calibration| calibration.sensitivity(entry))?;
        let errors = match verdict.dtype {
            _ if !is_in_budget && sensitivity.is_none() => return Ok(None),
            DType::Trellis(codec) => {
                let mut errors =
                    OutputErrors::of_trellis_codecs(entry, codec, calibration, self.progress)?;
                if !matches!(self.budget, Budget::Bits(_)) {
                    errors.add_i8(entry);
                }
                errors
            }
            DType::Ggml(_) => OutputErrors::of_ggml_types(entry, calibration, self.progress)?,
            DType::Nuq if verdict.widened.is_none() && entry.dtype != DType::Nuq => {
                return Ok(Some(Candidate::of_misfit(index, entry)));
            }
            _ => return Ok(None),
        };
        let offers = self.harmless(entry, verdict, offers(entry, verdict, &errors))?;
        let factor = if self.options.is_embedding(entry) { EMBEDDING_FACTOR } else { 1.0 };
        let per_output = if errors.output > 0.0 { errors.output.recip() } else { 0.0 };
        let plain_sensitivity = factor * entry.shape.count() as f64 * per_output;
        let candidate = Candidate { index, offers, sensitivity, plain_sensitivity, is_in_budget };
        Ok(Some(candidate).filter(|candidate| !candidate.offers.is_empty()))
    }

    /// A matrix that needed a wider type may still take any other in which it has only the usual error.
    fn harmless(
        &self,
        entry: &Entry,
        verdict: Verdict,
        offers: Vec<Offer>,
    ) -> Result<Vec<Offer>, Error> {
        let Self { store, options, progress, .. } = *self;
        let mut harmless = Vec::new();
        for offer in offers {
            let is_wide = offer.dtype == verdict.dtype
                || bits_per_value(offer.dtype) > bits_per_value(verdict.dtype);
            if verdict.widened.is_none()
                || is_wide
                || harm::smallest_that_holds(store, entry, offer.dtype, options, progress)?
                    .widened
                    .is_none()
            {
                harmless.push(offer);
            }
        }
        Ok(harmless)
    }

    /// The size of a tensor whose type is settled.
    fn bytes_as(&self, entry: &Entry, dtype: DType) -> Result<usize, Error> {
        let blocks = in_new_blocks(entry, dtype, self.options.density_for(entry))?;
        Ok(match (blocks, dtype) {
            (Some((sparse, _)), _) => sparse.stored_bytes(),
            _ if dtype == entry.dtype => entry.stored_bytes(),
            (_, DType::Trellis(codec)) => {
                let calibration = self.options.calibration.as_ref();
                TrellisPlan::new(entry, codec, calibration, self.progress)?.geometry(codec).bytes()
            }
            _ => dtype.size_of(entry.shape.count()),
        })
    }

    fn refusal(&self, mut message: String, verdicts: &[Verdict]) -> Error {
        let is_widened = |(entry, verdict): &(&Entry, &Verdict)| {
            verdict.widened.is_some() && self.is_in_budget(entry)
        };
        if let Some((entry, verdict)) = self.store.entries().iter().zip(verdicts).find(is_widened) {
            message += &format!("; {:?} needs {} for its outliers", entry.name(), verdict.dtype);
        }
        self.store.locate(Error::invalid(message))
    }
}

impl Candidate {
    /// One whose shape does not suit the trellis codecs. With 4.5 bits it is accurate already, so it gets
    /// only the bytes that are left.
    fn of_misfit(index: usize, entry: &Entry) -> Self {
        let offer = |dtype: DType| Offer {
            dtype,
            bytes: dtype.size_of(entry.shape.count()) as u64,
            harm: 0.0,
        };
        let offers = vec![offer(DType::Nuq), offer(DType::I8)];
        Self { index, offers, sensitivity: Some(0.0), plain_sensitivity: 0.0, is_in_budget: true }
    }
}

/// The smallest first, and of equal ones the best.
fn offers(entry: &Entry, verdict: Verdict, errors: &OutputErrors) -> Vec<Offer> {
    let offer =
        |&(dtype, bytes, harm): &(DType, usize, f64)| Offer { dtype, bytes: bytes as u64, harm };
    let mut offers = Vec::from_iter(errors.of_types.iter().map(offer));
    // A matrix that has one of those types already can be copied, and no larger one is better.
    let is_of_family = offers.iter().any(|offer| offer.dtype == entry.dtype)
        || matches!((entry.dtype, verdict.dtype), (DType::Ggml(_), DType::Ggml(_)));
    if is_of_family {
        let bytes = entry.stored_bytes() as u64;
        offers.retain(|offer| {
            offer.dtype != entry.dtype && (offer.bytes < bytes || entry.scale != 1.0)
        });
        offers.extend((entry.scale == 1.0).then_some(Offer {
            dtype: entry.dtype,
            bytes,
            harm: 0.0,
        }));
    }
    offers.sort_by(|a, b| a.bytes.cmp(&b.bytes).then(a.harm.total_cmp(&b.harm)));
    offers
}

fn apply_sensitivities(candidates: &mut [Candidate]) {
    // This makes a plain sensitivity comparable with the measured ones.
    let factor = |candidate: &Candidate| Some(candidate.sensitivity? / candidate.plain_sensitivity);
    let mut factors: Vec<f64> =
        candidates.iter().filter_map(factor).filter(|factor| factor.is_normal()).collect();
    factors.sort_by(f64::total_cmp);
    let typical_factor = factors.get(factors.len() / 2).copied().unwrap_or(1.0);
    for Candidate { offers, sensitivity, plain_sensitivity, .. } in candidates {
        let sensitivity = sensitivity.unwrap_or(typical_factor * *plain_sensitivity);
        offers.iter_mut().for_each(|offer| offer.harm *= sensitivity);
    }
}
