//! The `eval` command.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use packmat_kernels::attention::CacheType;
use packmat_kernels::reduce::{Accumulation, sum};
use packmat_kernels::{Precision, Target, activation};
use rayon::prelude::*;
use serde_json::json;

use crate::attention::Cache;
use crate::model::Model;
use crate::sample::most_likely;
use crate::source::{self, Source};
use crate::{CacheChoice, Report};

/// The predictions whose logits are held at a time.
const PREDICTIONS: usize = 128;

/// Measure perplexity on a text, and the divergence from a baseline
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  packmat-llm eval small.sbs --text book.txt --baseline exact.sbs"
)]
pub(crate) struct Eval {
    #[command(flatten)]
    source: Source,
    /// The text, which is read in windows of 512 tokens
    #[arg(long, value_name = "FILE")]
    text: PathBuf,
    /// The unchanged model, which always runs exactly
    #[arg(long, value_name = "OTHER.sbs")]
    baseline: Option<PathBuf>,
    /// The most tokens to read
    #[arg(long, value_name = "N", default_value_t = 2048)]
    tokens: usize,
    /// How keys and values are kept
    #[arg(long, value_enum, value_name = "TYPE", default_value_t)]
    cache: CacheChoice,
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

/// The negative log-likelihood, the KL divergence from the baseline, and 1 if both favour the same token.
fn score(logits: &[f32], baseline: Option<&[f32]>, next: u32) -> [f64; 3] {
    let (_, normalizer) = distribution(logits);
    let surprise = normalizer - f64::from(logits[next as usize]);
    let Some(baseline) = baseline else { return [surprise, 0.0, 0.0] };
    let (shares, baseline_normalizer) = distribution(baseline);
    let gap: f64 = shares
        .iter()
        .zip(baseline)
        .zip(logits)
        .map(|((&p, a), b)| f64::from(p) * f64::from(a - b))
        .sum();
    [
        surprise,
        gap - baseline_normalizer + normalizer,
        f64::from(most_likely(logits) == most_likely(baseline)),
    ]
}

impl Eval {
    pub(crate) fn run(self, precision: Precision) -> Result<Report> {
        let ((store, config), other) =
            (self.source.open()?, self.baseline.as_deref().map(source::open).transpose()?);
        let mut models = vec![Model::new(&store, &config, precision)?];
        if let Some((store, other)) = &other {
            ensure!(other.vocabulary == config.vocabulary, "the baseline has another vocabulary");
            models.push(Model::new(store, other, Precision::Exact)?);
        }
        let mut scores = Vec::new();
        for window in source::windows(
            self.source.tokenizer(&store)?.as_ref(),
            &self.text,
            self.tokens,
            &config,
        )? {
            let read = |(model, kind): (&Model<'_>, CacheType)| {
                model.forward(&mut Cache::new(model.config, kind, 1)?, &window)
            };
            let hidden = models
                .iter()
                .zip([self.cache.into(), CacheType::F32])
                .map(read)
                .collect::<Result<Vec<_>>>()?;
            for (part, next) in window[1..].chunks(PREDICTIONS).enumerate() {
                let predict = |(model, hidden): (&Model<'_>, &Vec<f32>)| {
                    model.logits(
                        &hidden[part * PREDICTIONS * model.config.model_dim..]
                            [..next.len() * model.config.model_dim],
                    )
                };
                let logits = models.iter().zip(&hidden).map(predict).collect::<Result<Vec<_>>>()?;
                let row = |model: usize, row: usize| {
                    logits
                        .get(model)
                        .map(|all| &all[row * config.vocabulary..][..config.vocabulary])
                };
                scores.par_extend(
                    next.par_iter()
                        .enumerate()
                        .filter_map(|(i, &next)| Some(score(row(0, i)?, row(1, i), next))),
                );
            }
        }
        let [surprise, kl, top1] = [0, 1, 2]
            .map(|part| scores.iter().map(|score| score[part]).sum::<f64>() / scores.len() as f64);
        let (perplexity, compared) = (surprise.exp(), other.is_some());
        let comparison = if compared {
            format!(", KL {kl:.5}, top-1 agreement {top1:.4}")
        } else {
            String::new()
        };
        let json = json!({ "perplexity": perplexity, "kl": compared.then_some(kl), "top1": compared.then_some(top1), "predictions": scores.len() });
        Ok(Report(
            format!("perplexity {perplexity:.3}{comparison}, over {} predictions", scores.len()),
            json,
        ))
    }
}
