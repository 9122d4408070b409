//! How well a model predicts a text, and how far it is from another.

use packmat_kernels::reduce::{Accumulation, sum};
use packmat_kernels::{Target, activation};
use rayon::prelude::*;

use crate::model::Wanted;
use crate::sample::most_likely;
use crate::{CacheType, Model, Result, Sequence, invalid};

/// The predictions whose logits are held at a time.
const PREDICTIONS: usize = 128;

/// The means over all predictions of [`evaluate`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Evaluation {
    /// How many tokens were predicted.
    pub predictions: usize,
    /// The perplexity.
    pub perplexity: f64,
    /// The KL divergence from the baseline, if there is one.
    pub kl: Option<f64>,
    /// The share of the predictions in which the baseline favours the same token.
    pub top1: Option<f64>,
}

/// Has `model` predict each token of `texts` from those before it. The baseline's cache is in f32.
///
/// # Errors
///
/// It fails if the baseline has another vocabulary, if a model cannot read a text, or if no text has
/// two tokens.
pub fn evaluate(
    model: &Model,
    cache: CacheType,
    baseline: Option<&Model>,
    texts: &[Vec<u32>],
) -> Result<Evaluation> {
    if baseline.is_some_and(|baseline| baseline.vocabulary() != model.vocabulary()) {
        return Err(invalid("the baseline has another vocabulary"));
    }
    let mut scores = Vec::new();
    for text in texts {
        let other =
            baseline.map(|model| HiddenStates::new(model, CacheType::F32, text)).transpose()?;
        scores.extend(Score::of_text(model, cache, text, other.as_ref())?);
    }
    Evaluation::of(&scores, baseline.is_some())
}

impl Evaluation {
    pub(crate) fn of(scores: &[Score], has_baseline: bool) -> Result<Self> {
        if scores.is_empty() {
            return Err(invalid("there is no token to predict"));
        }
        let mean =
            |part: fn(&Score) -> f64| scores.iter().map(part).sum::<f64>() / scores.len() as f64;
        Ok(Self {
            predictions: scores.len(),
            perplexity: mean(|score| score.surprise).exp(),
            kl: has_baseline.then(|| mean(|score| score.divergence)),
            top1: has_baseline.then(|| mean(|score| f64::from(score.agrees))),
        })
    }
}

/// A model's hidden states for a text.
pub(crate) struct HiddenStates<'a> {
    pub(crate) model: &'a Model,
    pub(crate) hidden: Vec<f32>,
}

impl<'a> HiddenStates<'a> {
    fn new(model: &'a Model, cache: CacheType, text: &[u32]) -> Result<Self> {
        Ok(Self { model, hidden: Sequence::new(model, cache)?.hidden_states(text, Wanted::All)? })
    }

    fn logits(&self, first: usize, count: usize) -> Result<Vec<f32>> {
        let dim = self.model.config.model_dim;
        self.model.logits(&self.hidden[first * dim..][..count * dim])
    }
}

/// One prediction.
#[derive(Default)]
pub(crate) struct Score {
    /// The negative log-likelihood of the next token.
    surprise: f64,
    divergence: f64,
    agrees: bool,
}

impl Score {
    /// For each token of `text` but the first.
    pub(crate) fn of_text(
        model: &Model,
        cache: CacheType,
        text: &[u32],
        baseline: Option<&HiddenStates<'_>>,
    ) -> Result<Vec<Self>> {
        let (own, vocabulary) = (HiddenStates::new(model, cache, text)?, model.vocabulary());
        let mut scores = Vec::new();
        for (first, next) in (0..).step_by(PREDICTIONS).zip(text[1..].chunks(PREDICTIONS)) {
            let logits = own.logits(first, next.len())?;
            let expected = baseline.map(|other| other.logits(first, next.len())).transpose()?;
            scores.par_extend(next.par_iter().enumerate().map(|(index, &next)| {
                let row = index * vocabulary..(index + 1) * vocabulary;
                Self::new(&logits[row.clone()], expected.as_ref().map(|all| &all[row]), next)
            }));
        }
        Ok(scores)
    }

    fn new(logits: &[f32], baseline: Option<&[f32]>, next: u32) -> Self {
        let (_, normalizer) = distribution(logits);
        let surprise = normalizer - f64::from(logits[next as usize]);
        let Some(baseline) = baseline else { return Self { surprise, ..Self::default() } };
        let (shares, baseline_normalizer) = distribution(baseline);
        let gap: f64 = shares
            .iter()
            .zip(baseline)
            .zip(logits)
            .map(|((&p, a), b)| f64::from(p) * f64::from(a - b))
            .sum();
        Self {
            surprise,
            divergence: gap - baseline_normalizer + normalizer,
            agrees: most_likely(logits) == most_likely(baseline),
        }
    }
}

/// The probabilities, and the logarithm of the sum that normalises them.
fn distribution(logits: &[f32]) -> (Vec<f32>, f64) {
    let largest = logits[most_likely(logits)];
    let mut shares: Vec<f32> = logits.iter().map(|logit| logit - largest).collect();
    activation::exp(Target::default(), &mut shares);
    let total = sum(Target::default(), &shares[..], Accumulation::F64);
    shares.iter_mut().for_each(|share| *share /= total as f32);
    (shares, f64::from(largest) + total.ln())
}
