//! The `eval` command.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use packmat_llm::{Evaluation, Precision, evaluate};
use packmat_tensor::counted;
use serde_json::json;

use crate::source::{Opened, Source, needed, open_model};
use crate::{CacheChoice, Report};

const USUAL_TOKENS: usize = 2048;

/// Measure perplexity on a text, and the divergence from a baseline
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  packmat-llm eval small.sbs --text book.txt --baseline exact.sbs"
)]
pub(crate) struct Eval {
    #[command(flatten)]
    source: Source,
    /// The text, which is read in windows
    #[arg(long, value_name = "FILE")]
    text: PathBuf,
    /// The unchanged model, which always runs exactly
    #[arg(long, value_name = "OTHER.sbs")]
    baseline: Option<PathBuf>,
    /// The most tokens to read [default: 2048, or a window if that is more]
    #[arg(long, value_name = "N")]
    tokens: Option<usize>,
    /// The tokens in a window, which the model reads from its start [default: 512, or the model's context if that is less]
    #[arg(long, value_name = "N", value_parser = clap::builder::RangedU64ValueParser::<usize>::new().range(2..))]
    window: Option<usize>,
    /// The precision of attention [default: that of the products]
    #[arg(long, value_name = "NAME")]
    attention: Option<Precision>,
    /// How keys and values are kept
    #[arg(long, value_enum, value_name = "TYPE", default_value_t)]
    cache: CacheChoice,
}

impl Eval {
    pub(crate) fn run(self, precision: Precision) -> Result<Report> {
        let Opened { model, tokenizer, .. } = self.source.open(precision)?;
        let baseline = self.baseline.map(|path| open_model(&path, Precision::Exact)).transpose()?;
        let model = model.with_attention_precision(self.attention.unwrap_or(precision));
        let window = self.window.unwrap_or(model.window());
        ensure!(
            window <= model.context(),
            "a window of {window} tokens is longer than the model's context of {}",
            model.context()
        );
        let tokens = self.tokens.unwrap_or(window.max(USUAL_TOKENS));
        let texts = needed(&tokenizer)?.windows(&self.text, tokens, window)?;
        let Evaluation { predictions, perplexity, kl, top1, .. } =
            evaluate(&model, self.cache.into(), baseline.as_ref().map(|(_, model)| model), &texts)?;
        let comparison = match kl.zip(top1) {
            Some((kl, top1)) => format!(", KL {kl:.5}, top-1 agreement {top1:.4}"),
            None => String::new(),
        };
        Ok(Report(
            format!(
                "perplexity {perplexity:.3}{comparison}, over {}",
                counted(predictions, "prediction")
            ),
            json!({ "perplexity": perplexity, "kl": kl, "top1": top1, "predictions": predictions }),
        ))
    }
}
