//! The `generate` command.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use packmat_console::output::{StagedFile, spare_inputs, without_side_arrays};
use packmat_console::signals::Signals;
use packmat_console::text::{note, visible_lines};
use packmat_llm::{Decoder, Precision, Sampler, Sequence, Tokenizer};
use packmat_tensor::{Entry, Tensor, counted};
use serde_json::json;

use crate::source::{Opened, Source, needed};
use crate::{CacheChoice, Report};

/// Continue a prompt, or answer it
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  packmat-llm generate model.sbs --prompt 'The capital of France is' --tokens 16\n  packmat-llm generate model.gguf --chat --prompt 'What is the capital of France?'"
)]
pub(crate) struct Generate {
    #[command(flatten)]
    source: Source,
    /// The text to continue
    #[arg(long, value_name = "TEXT", required_unless_present = "ids")]
    prompt: Option<String>,
    /// Put the prompt into the model's chat template, as a user's turn, and show only the answer
    #[arg(long, conflicts_with = "ids")]
    chat: bool,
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
    pub(crate) fn run(self, precision: Precision, is_shown: bool) -> Result<Report> {
        let Opened { store, model, tokenizer } = self.source.open(precision)?;
        self.logits.iter().try_for_each(|path| spare_inputs(path, without_side_arrays(&store)))?;
        let prompt = match &self.prompt {
            Some(words) if self.chat => {
                let text = model
                    .chat_prompt(words)?
                    .context("the model has no chat template; leave out --chat")?;
                needed(&tokenizer)?.encode_bare(&text)?
            }
            Some(text) => needed(&tokenizer)
                .map_err(|error| anyhow!("{error}, or give the prompt as --ids"))?
                .encode(text)?,
            None => self.ids,
        };
        let context = model.context();
        ensure!(!prompt.is_empty(), "the prompt is empty");
        ensure!(
            prompt.len() <= context,
            "the prompt has {} tokens, but the model's context holds {context}",
            prompt.len()
        );

        let start = Instant::now();
        let mut sequence = Sequence::new(&model, self.cache.into())?;
        let mut logits = match self.logits {
            Some(_) => sequence.read_each(&prompt)?,
            None => sequence.read(&prompt)?,
        };
        let prompt_rate = prompt.len() as f64 / start.elapsed().as_secs_f64();
        if let Some(path) = &self.logits {
            let last = logits[logits.len() - model.vocabulary()..].to_vec();
            save(std::mem::replace(&mut logits, last), [prompt.len(), model.vocabulary()], path)?;
        }

        let decoder = tokenizer.as_ref().map(Tokenizer::decoder);
        let mut screen = Screen { decoder, is_shown: is_shown && !self.chat };
        screen.spell(&prompt)?;
        screen.is_shown = is_shown;
        let mut sampler = Sampler::new(self.temperature, self.seed);
        let mut tokens = Vec::new();
        let mut text = String::new();
        let mut steps = 0;
        let room = context + 1 - prompt.len();
        let start = Instant::now();
        while tokens.len() < self.tokens.min(room) {
            if let Some(&last) = tokens.last() {
                logits = sequence.read(&[last])?;
                steps += 1;
            }
            let token = sampler.sample(&mut logits);
            if model.end_tokens().contains(&token) && !self.ignore_end {
                break;
            }
            text.push_str(&screen.spell(&[token])?);
            tokens.push(token);
        }
        let rate = f64::from(steps) / start.elapsed().as_secs_f64().max(1e-9);
        text.push_str(&screen.finish()?);
        if tokens.len() == room && room < self.tokens {
            screen.show("\n")?;
            note(&format!("it stopped because the model's context of {context} tokens is full"));
        }
        if tokens.is_empty() && self.tokens > 0 {
            screen.show("\n")?;
            let expects_turns =
                !self.chat && model.chat_prompt("").is_ok_and(|text| text.is_some());
            note(if expects_turns {
                "the model ended the text at once; it is tuned for conversation, so try --chat"
            } else {
                "the model ended the text at once; --ignore-end makes it go on"
            });
        }
        let json = json!({
            "text": text,
            "tokens": tokens,
            "prompt_tokens": prompt,
            "prompt_tokens_per_second": prompt_rate,
            "tokens_per_second": rate,
        });
        let speeds = format!(
            "\n\nprompt: {}, {prompt_rate:.1} tokens/s; generation: {}, {rate:.1} tokens/s",
            counted(prompt.len(), "token"),
            counted(tokens.len(), "token")
        );
        Ok(Report(speeds, json))
    }
}

fn save(logits: Vec<f32>, shape: [usize; 2], path: &Path) -> Result<()> {
    let logits = Entry::new("logits", Tensor::from_values(shape, logits)?);
    let (file, ()) =
        StagedFile::write(path, |file| packmat_formats::npy::write(&logits, file, &Signals))?;
    file.commit()?.iter().for_each(|text| note(text));
    Ok(())
}

/// Shows the text as it grows. Without a decoder, it shows the tokens' ids.
struct Screen<'a> {
    decoder: Option<Decoder<'a>>,
    is_shown: bool,
}

impl Screen<'_> {
    fn spell(&mut self, tokens: &[u32]) -> Result<String> {
        let piece = |&token: &u32| match &mut self.decoder {
            Some(decoder) => decoder.spell(token),
            None => Ok(format!("{token} ")),
        };
        let text = tokens.iter().map(piece).collect::<Result<String, _>>()?;
        self.show(&text)?;
        Ok(text)
    }

    fn finish(&mut self) -> Result<String> {
        let text = self.decoder.take().map(Decoder::finish).transpose()?.unwrap_or_default();
        self.show(&text)?;
        Ok(text)
    }

    fn show(&self, text: &str) -> io::Result<()> {
        if self.is_shown {
            io::stdout().write_all(visible_lines(text).as_bytes())?;
            io::stdout().flush()?;
        }
        Ok(())
    }
}
