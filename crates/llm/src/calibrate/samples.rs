//! Texts that the model writes for itself.

use packmat_calibration::advance;
use packmat_kernels::attention::CacheType;
use packmat_tensor::Progress;
use rand::{Rng, SeedableRng, rngs::SmallRng};
use rayon::prelude::*;

use super::openings::{OPENINGS, RECITATIONS, REQUESTS};
use crate::attention::Caches;
use crate::layer::Workspace;
use crate::model::Wanted;
use crate::{Model, Result, Sampler, Tokenizer};

const USUAL_TOKENS: usize = 256;
/// Samples are written side by side: up to this many, and as many as fit into this much memory.
const MOST_AT_A_TIME: usize = 144;
const CACHE_BYTES: usize = 5 << 28;
/// A recitation goes astray at the first wrong token.
const RECITING_TEMPERATURE: f32 = 0.5;

/// How a sample starts.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Start {
    Opening,
    /// With a user's turn in the chat template, or else with an opening.
    Request,
    /// With the first words of a text that models know by heart, or else with an opening.
    Recitation,
    /// With nothing, which shows what the model writes when it is left alone.
    Free,
}

/// The samples take these in turn. Their number is prime, so that any even choice of samples has all kinds.
const STARTS: [Start; 13] = {
    use Start::*;
    [
        Opening, Recitation, Request, Opening, Opening, Opening, Request, Opening, Opening,
        Recitation, Request, Opening, Free,
    ]
};

struct Sample {
    tokens: Vec<u32>,
    start: Start,
    sampler: Sampler,
}

/// Lets the model write `count` texts of 256 tokens to calibrate on, always the same ones. With a
/// tokenizer, most get openings that make them varied, and some are turns of a chat.
///
/// # Errors
///
/// It fails if NaN or infinity arises.
pub fn write_samples(
    model: &Model,
    tokenizer: Option<&Tokenizer>,
    count: usize,
) -> Result<Vec<Vec<u32>>> {
    Writer::new(model, tokenizer, USUAL_TOKENS).write(count, &())
}

pub(super) struct Writer<'a> {
    model: &'a Model,
    tokenizer: Option<&'a Tokenizer>,
    /// The tokens in each sample.
    len: usize,
    /// How many of each list have been used.
    openings: usize,
    requests: usize,
    recitations: usize,
}

impl<'a> Writer<'a> {
    pub(super) fn new(model: &'a Model, tokenizer: Option<&'a Tokenizer>, len: usize) -> Self {
        Self {
            model,
            tokenizer,
            len: len.min(model.context()),
            openings: 0,
            requests: 0,
            recitations: 0,
        }
    }

    /// `progress` counts the tokens.
    pub(super) fn write(mut self, count: usize, progress: &dyn Progress) -> Result<Vec<Vec<u32>>> {
        let config = &self.model.config;
        let mut samples = Vec::from_iter((0..count).map(|index| self.start(index)));
        let len = self.len;
        let most = (CACHE_BYTES / (len * Caches::bytes_per_token_in_i8(config)).max(1))
            .clamp(1, MOST_AT_A_TIME);
        for samples in samples.chunks_mut(count.div_ceil(count.div_ceil(most).max(1)).max(1)) {
            self.complete(samples, progress)?;
        }
        Ok(samples.into_iter().map(|sample| sample.tokens[..len].to_vec()).collect())
    }

    /// A way to start gives way to a simpler one if the model lacks what it needs.
    fn start(&mut self, index: usize) -> Sample {
        let config = &self.model.config;
        let start_token = config.start_token.filter(|&token| (token as usize) < config.vocabulary);
        let ways = [STARTS[index % STARTS.len()], Start::Opening, Start::Free];
        let started = ways.into_iter().find_map(|start| {
            let tokens = match start {
                Start::Opening => {
                    let text = next(&OPENINGS, &mut self.openings);
                    self.encoded(text)
                }
                Start::Recitation => {
                    let text = next(&RECITATIONS, &mut self.recitations);
                    self.encoded(text)
                }
                Start::Request => self.request(),
                Start::Free => start_token.map(|token| vec![token]),
            };
            Some((tokens?, start))
        });
        let any =
            || SmallRng::seed_from_u64(index as u64).random_range(0..config.vocabulary as u32);
        let (tokens, start) = started.unwrap_or_else(|| (vec![any()], Start::Free));
        let temperature = if start == Start::Recitation { RECITING_TEMPERATURE } else { 1.0 };
        Sample { tokens, start, sampler: Sampler::new(temperature, index as u64) }
    }

    fn request(&mut self) -> Option<Vec<u32>> {
        let prompt = self.model.chat_prompt(next(&REQUESTS, &mut self.requests)).ok()??;
        let tokens = self.tokenizer?.encode_bare(&prompt).ok()?;
        // A long system prompt would leave no room for an answer.
        self.readable(tokens).filter(|tokens| tokens.len() <= 3 * self.len / 4)
    }

    fn encoded(&self, text: &str) -> Option<Vec<u32>> {
        self.readable(self.tokenizer?.encode(text).ok()?)
    }

    fn readable(&self, tokens: Vec<u32>) -> Option<Vec<u32>> {
        self.model.check_tokens(0, &tokens).ok().map(|()| tokens)
    }

    fn complete(&self, samples: &mut [Sample], progress: &dyn Progress) -> Result<()> {
        let (model, config) = (self.model, &self.model.config);
        let mut cache = Caches::new(config, CacheType::I8, samples.len())?;
        let mut work = Workspace::default();
        for position in 1..self.len {
            let last: Vec<u32> = samples.iter().map(|sample| sample.tokens[position - 1]).collect();
            let mut logits =
                model.logits(&model.forward(&mut cache, &last, Wanted::All, &mut work)?)?;
            let each = samples.par_iter_mut().zip(logits.par_chunks_mut(config.vocabulary));
            each.filter(|(sample, _)| sample.tokens.len() == position).for_each(
                |(sample, logits)| {
                    // After an end token, the model would fall back into its usual kind of text.
                    for &end in config
                        .end_tokens
                        .iter()
                        .filter(|_| matches!(sample.start, Start::Opening | Start::Recitation))
                    {
                        logits
                            .get_mut(end as usize)
                            .into_iter()
                            .for_each(|logit| *logit = f32::MIN);
                    }
                    sample.tokens.push(sample.sampler.sample(logits));
                },
            );
            advance(progress, samples.len() as u64)?;
        }
        Ok(())
    }
}

/// The list starts again once all of it has been `used`.
fn next(list: &[&'static str], used: &mut usize) -> &'static str {
    *used += 1;
    list[(*used - 1) % list.len()]
}
