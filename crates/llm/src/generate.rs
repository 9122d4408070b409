//! The `generate` command.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use packmat_console::output::StagedFile;
use packmat_console::signals::Signals;
use packmat_console::text::{note, visible_lines};
use packmat_kernels::Precision;
use packmat_tensor::{Entry, Tensor};
use serde_json::json;

use crate::attention::Cache;
use crate::model::Model;
use crate::sample::Sampler;
use crate::source::{self, Source, encode};
use crate::{CacheChoice, Report};

/// Continue a prompt
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  packmat-llm generate model.sbs --prompt 'The capital of France is' --tokens 16"
)]
pub(crate) struct Generate {
    #[command(flatten)]
    source: Source,
    /// The text to continue
    #[arg(long, value_name = "TEXT", required_unless_present = "ids")]
    prompt: Option<String>,
    /// The prompt as token ids, which needs no tokenizer
    #[arg(long, value_name = "ID,...", value_delimiter = ',', conflicts_with = "prompt")]
    ids: Vec<u32>,
    /// The most tokens to generate
    #[arg(long, value_name = "N", default_value_t = 64)]
    tokens: usize,
    /// Go on after an end token
    #[arg(long)]
    ignore_end: bool,
    /// 0 always takes the most likely token
    #[arg(long, default_value_t = 0.0, value_parser = temperature)]
    temperature: f32,
    /// The seed for sampling with a temperature
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Also save the logits after each token of the prompt
    #[arg(long, value_name = "OUT.npy")]
    logits: Option<PathBuf>,
    /// How keys and values are kept
    #[arg(long, value_enum, value_name = "TYPE", default_value_t)]
    cache: CacheChoice,
}

fn temperature(text: &str) -> Result<f32, &'static str> {
    text.parse()
        .ok()
        .filter(|value: &f32| (0.0..1e6).contains(value))
        .ok_or("a temperature is 0 or more")
}

impl Generate {
    pub(crate) fn run(self, precision: Precision, stream: bool) -> Result<Report> {
        let (store, config) = self.source.open()?;
        let (model, tokenizer) =
            (Model::new(&store, &config, precision)?, self.source.tokenizer(&store)?);
        let prompt =
            self.prompt.as_ref().map_or(Ok(self.ids), |text| encode(tokenizer.as_ref(), text))?;
        ensure!(!prompt.is_empty(), "the prompt is empty");
        ensure!(
            prompt.len() <= config.context,
            "the prompt has {} tokens, but the model's context holds {}",
            prompt.len(),
            config.context
        );

        let start = Instant::now();
        let mut cache = Cache::new(&config, self.cache.into(), 1)?;
        let mut hidden = Vec::new();
        for part in prompt.chunks(source::window(&config)) {
            hidden.extend(model.forward(&mut cache, part)?);
        }
        let mut logits = model.logits(&hidden[hidden.len() - config.model_dim..])?;
        let prompt_rate = prompt.len() as f64 / start.elapsed().as_secs_f64();
        if let Some(path) = &self.logits {
            let all = Entry::new(
                "logits",
                Tensor::from_values([prompt.len(), config.vocabulary], model.logits(&hidden)?)?,
            );
            let (file, ()) =
                StagedFile::write(path, |file| packmat_formats::npy::write(&all, file, &Signals))?;
            file.commit()?;
        }

        // A token's text can depend on those before it, so the decoder sees the prompt too.
        let mut decoder = tokenizer.as_ref().map(|tokenizer| tokenizer.decode_stream(true));
        let mut spell = |token: u32| match &mut decoder {
            Some(decoder) => decoder
                .step(token)
                .map(Option::unwrap_or_default)
                .map_err(anyhow::Error::from_boxed),
            None => Ok(format!("{token} ")),
        };
        let show = |text: &str| {
            if stream {
                io::stdout()
                    .write_all(visible_lines(text).as_bytes())
                    .and_then(|()| io::stdout().flush())
            } else {
                Ok(())
            }
        };
        show(&prompt.iter().map(|&token| spell(token)).collect::<Result<String>>()?)?;

        let (start, mut sampler) = (Instant::now(), Sampler::new(self.temperature, self.seed));
        let (mut tokens, mut text, mut steps) = (Vec::new(), String::new(), 0);
        let room = config.context + 1 - prompt.len();
        while tokens.len() < self.tokens.min(room) {
            if let Some(&last) = tokens.last() {
                logits = model.logits(&model.forward(&mut cache, &[last])?)?;
                steps += 1;
            }
            let token = sampler.sample(&mut logits);
            if config.end_tokens.contains(&token) && !self.ignore_end {
                break;
            }
            let piece = spell(token)?;
            show(&piece)?;
            text.push_str(&piece);
            tokens.push(token);
        }
        let rate = f64::from(steps) / start.elapsed().as_secs_f64().max(1e-9);
        if tokens.len() == room && room < self.tokens {
            show("\n")?;
            note(&format!(
                "it stopped because the model's context of {} tokens is full",
                config.context
            ));
        }
        let json = json!({
            "text": text,
            "tokens": tokens,
            "prompt_tokens": prompt,
            "prompt_tokens_per_second": prompt_rate,
            "tokens_per_second": rate,
        });
        let speeds = format!(
            "\n\nprompt: {} tokens, {prompt_rate:.1} tokens/s; generation: {} tokens, {rate:.1} tokens/s",
            prompt.len(),
            tokens.len()
        );
        Ok(Report(speeds, json))
    }
}
