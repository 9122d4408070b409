//! Mixing the trellis codecs to fit a size.
//!
//! A matrix's harm is the error of its outputs times its sensitivity. All start at the narrowest
//! width, and each further bit goes where it saves the most harm for its bytes.

use std::fmt;
use std::str::FromStr;

use super::PackOptions;
use super::harm::Verdict;
use crate::pack::trellis::TrellisPlan;
use crate::{DType, Entry, Error, Progress, Store, Trellis};

/// An average size for [`PackOptions::bits`].
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub struct BitsPerWeight(f64);

impl BitsPerWeight {
    /// So many bits for each weight.
    ///
    /// # Errors
    ///
    /// It fails unless `bits` is finite and above 2. With its scales, even `tcq2` takes more than
    /// 2.
    pub fn new(bits: f64) -> Result<Self, Error> {
        if bits > 2.0 && bits.is_finite() { Ok(Self(bits)) } else { Err(refusal(bits)) }
    }

    pub(super) fn nearest_codec(self) -> Trellis {
        let is_near = |codec: &Trellis| self.0 < codec.bits() as f64 + 0.5;
        Trellis::ALL.iter().copied().find(is_near).unwrap_or(Trellis::Tcq5)
    }
}

impl FromStr for BitsPerWeight {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::new(text.parse().map_err(|_| refusal(text))?)
    }
}

fn refusal(bits: impl fmt::Debug) -> Error {
    Error::invalid(format!("the bits per weight must be a number above 2, not {bits:?}"))
}

/// A matrix whose width is open.
struct Candidate {
    /// Its place in the store.
    index: usize,
    /// The narrowest first.
    widths: Vec<Width>,
    sensitivity: Option<f64>,
    /// The sensitivity if each weight bore the same relative error equally well, up to a factor.
    plain_sensitivity: f64,
}

#[derive(Clone, Copy)]
struct Width {
    codec: Trellis,
    bytes: u64,
    output_error: f64,
}

impl Candidate {
    fn new(
        index: usize,
        entry: &Entry,
        codec: Trellis,
        options: &PackOptions,
        progress: &dyn Progress,
    ) -> Result<Self, Error> {
        let calibration = options.calibration.as_ref();
        let plan = TrellisPlan::new(entry, codec, calibration, progress)?;
        // A matrix that is trellis-coded already can be copied, and no wider codec is better.
        let stored = entry.dtype.trellis();
        let is_narrower = |&&codec: &&Trellis| stored.is_none_or(|stored| codec < stored);
        let encoded = Trellis::ALL.iter().filter(is_narrower).map(|&codec| Width {
            codec,
            bytes: plan.geometry(codec).bytes() as u64,
            output_error: plan.columns.output_error(codec),
        });
        let copied = stored.map(|codec| Width {
            codec,
            bytes: entry.stored_bytes() as u64,
            output_error: 0.0,
        });
        let output = plan.columns.output();
        Ok(Self {
            index,
            widths: encoded.chain(copied).collect(),
            sensitivity: calibration
                .map_or(Ok(None), |calibration| calibration.sensitivity(entry))?,
            plain_sensitivity: if output > 0.0 { entry.shape.count() as f64 / output } else { 0.0 },
        })
    }
}

/// One more bit for one matrix.
struct Widening {
    index: usize,
    from: Width,
    to: Width,
    saved_harm: f64,
}

/// Sets the widths in `verdicts`, and names the matrices that have no sensitivity.
pub(super) fn choose(
    store: &Store,
    options: &PackOptions,
    bits: BitsPerWeight,
    verdicts: &mut [Verdict],
    progress: &dyn Progress,
) -> Result<Vec<String>, Error> {
    let mut candidates = Vec::new();
    let mut misfits = Vec::new();
    let mut weights = 0.0;
    let mut bytes = 0;
    for (index, entry) in store.entries().iter().enumerate() {
        if !options.shares_bits(entry) || entry.shape.count() == 0 {
            continue;
        }
        weights += entry.shape.count() as f64;
        let Verdict { dtype, widened, .. } = verdicts[index];
        let Some(codec) = dtype.trellis() else {
            bytes += dtype.size_of(entry.shape.count()) as u64;
            misfits.extend(widened.is_none().then_some(index));
            continue;
        };
        let mut candidate = Candidate::new(index, entry, codec, options, progress)?;
        candidate.widths.retain(|width| widened.is_none() || width.codec >= codec);
        bytes += candidate.widths[0].bytes;
        verdicts[index].dtype = DType::Trellis(candidate.widths[0].codec);
        candidates.push(candidate);
    }
    if weights == 0.0 {
        return Err(store.locate(Error::invalid("no weight matrix is left to choose a width for")));
    }
    let budget = (bits.0 * weights / 8.0) as u64;
    if bytes > budget {
        let least = (800.0 * bytes as f64 / weights).ceil() / 100.0;
        let mut message =
            format!("its matrices take at least {least} bits per weight, not {}", bits.0);
        let is_widened = |(entry, verdict): &(&Entry, &Verdict)| {
            verdict.widened.is_some() && options.shares_bits(entry)
        };
        if let Some((entry, verdict)) = store.entries().iter().zip(&*verdicts).find(is_widened) {
            message += &format!("; {:?} needs {} for its outliers", entry.name(), verdict.dtype);
        }
        return Err(store.locate(Error::invalid(message)));
    }

    for Widening { index, from, to, .. } in best_first(&candidates) {
        let widened = bytes + to.bytes - from.bytes;
        if verdicts[index].dtype == DType::Trellis(from.codec) && widened <= budget {
            verdicts[index].dtype = DType::Trellis(to.codec);
            bytes = widened;
        }
    }
    // With 4.5 bits these are accurate already, so they get only what is left.
    for index in misfits {
        let entry = &store.entries()[index];
        let size = |dtype: DType| dtype.size_of(entry.shape.count()) as u64;
        let widened = bytes - size(verdicts[index].dtype) + size(DType::I8);
        if entry.dtype != verdicts[index].dtype && widened <= budget {
            verdicts[index].dtype = DType::I8;
            bytes = widened;
        }
    }
    let unmeasured = candidates.iter().filter(|candidate| candidate.sensitivity.is_none());
    Ok(unmeasured.map(|candidate| store.entries()[candidate.index].name().into()).collect())
}

fn best_first(candidates: &[Candidate]) -> Vec<Widening> {
    // This makes a plain sensitivity comparable with the measured ones.
    let factor = |candidate: &Candidate| Some(candidate.sensitivity? / candidate.plain_sensitivity);
    let mut factors: Vec<f64> =
        candidates.iter().filter_map(factor).filter(|factor| factor.is_normal()).collect();
    factors.sort_by(f64::total_cmp);
    let typical_factor = factors.get(factors.len() / 2).copied().unwrap_or(1.0);

    let mut widenings = Vec::new();
    for Candidate { index, widths, sensitivity, plain_sensitivity } in candidates {
        let sensitivity = sensitivity.unwrap_or(typical_factor * plain_sensitivity);
        for &[from, to] in widths.array_windows() {
            let saved_harm = sensitivity * (from.output_error - to.output_error);
            widenings.push(Widening { index: *index, from, to, saved_harm });
        }
    }
    let worth = |widening: &Widening| {
        widening.saved_harm / widening.to.bytes.saturating_sub(widening.from.bytes).max(1) as f64
    };
    // The sort is stable, so a matrix that gains nothing still takes its steps in order.
    widenings.sort_by(|a, b| worth(b).total_cmp(&worth(a)));
    widenings
}
