//! Texts that the model writes for itself.

use packmat_kernels::attention::CacheType;

use crate::attention::Caches;
use crate::layer::Workspace;
use crate::model::Wanted;
use crate::{Model, Result, Sampler, Tokenizer, invalid};

const SAMPLE_TOKENS: usize = 256;
/// Samples are written side by side: up to this many, and as many as fit into this much memory.
const MOST_AT_A_TIME: usize = 64;
const CACHE_BYTES: usize = 1 << 30;
/// One sample in this many has no opening, and shows what the model writes when left alone.
const FREE_EVERY: usize = 4;

/// Left alone, a model writes mostly one kind of text, and weights that are fitted to that kind do
/// worse on all others. These lead it elsewhere. Neighbours differ, so that a few samples are
/// varied too.
const OPENINGS: [&str; 48] = [
    "def ",
    "This Agreement is",
    "\"I don't know,\" she said.",
    "Theorem 1.",
    "#include <",
    "In 1848,",
    "## Installation\n",
    "Il était",
    "The court held that",
    "function ",
    "Abstract\n\nWe",
    "Dear ",
    "import ",
    "Section 1. Definitions.",
    "Chapter 1\n\n",
    "Question: How many",
    "public class ",
    "The patient was",
    "NAME\n\nSYNOPSIS\n",
    "Die ",
    "lol i",
    "{\n  \"",
    "Ingredients:\n",
    "Officials said on Tuesday",
    "#!/bin/sh\n",
    "Subject to the terms and conditions",
    "It was the custom of my",
    "\\begin{equation}",
    "package main\n",
    "El gobierno",
    "The protocol consists of",
    "| Name |",
    "SELECT ",
    "Россия",
    "O wind,\n",
    "Revenue for the quarter",
    "impl<T> ",
    "(a) No person shall",
    "Interviewer:",
    "我们",
    "<!DOCTYPE html>\n",
    "Traceback (most recent call last):\n",
    "The species is",
    "I bought this",
    "static int\n",
    "Returns the",
    "The essay argues that",
    "Step 1:",
];

struct Sample {
    tokens: Vec<u32>,
    has_opening: bool,
    sampler: Sampler,
}

/// Lets the model write `count` texts of 256 tokens to calibrate on, always the same ones. With a
/// tokenizer, most get openings that make them varied.
///
/// # Errors
///
/// It fails if there is neither a tokenizer nor a start token.
pub fn write_samples(
    model: &Model,
    tokenizer: Option<&Tokenizer>,
    count: usize,
) -> Result<Vec<Vec<u32>>> {
    let config = &model.config;
    let start = |index: usize| -> Result<Sample> {
        let opening = OPENINGS[(index - index / FREE_EVERY) % OPENINGS.len()];
        let is_free = (index + 1).is_multiple_of(FREE_EVERY) && config.start_token.is_some();
        let mut tokens = match tokenizer {
            Some(tokenizer) if !is_free => tokenizer.encode(opening)?,
            _ => Vec::new(),
        };
        let has_opening = !tokens.is_empty();
        if !has_opening {
            let missing = || invalid("config.json has no bos_token_id to start samples from");
            tokens.push(config.start_token.ok_or_else(missing)?);
        }
        Ok(Sample { tokens, has_opening, sampler: Sampler::new(1.0, index as u64) })
    };
    let mut samples = (0..count).map(start).collect::<Result<Vec<_>>>()?;
    let len = SAMPLE_TOKENS.min(config.context);
    let at_a_time =
        (CACHE_BYTES / (len * Caches::bytes_per_token(config))).clamp(1, MOST_AT_A_TIME);
    for samples in samples.chunks_mut(at_a_time) {
        continue_to(model, samples, len)?;
    }
    Ok(samples.into_iter().map(|sample| sample.tokens[..len].to_vec()).collect())
}

fn continue_to(model: &Model, samples: &mut [Sample], len: usize) -> Result<()> {
    let config = &model.config;
    let mut cache = Caches::new(config, CacheType::F32, samples.len())?;
    let mut work = Workspace::default();
    for position in 1..len {
        let last: Vec<u32> = samples.iter().map(|sample| sample.tokens[position - 1]).collect();
        let mut logits =
            model.logits(&model.forward(&mut cache, &last, Wanted::All, &mut work)?)?;
        for (sample, logits) in samples.iter_mut().zip(logits.chunks_mut(config.vocabulary)) {
            if sample.tokens.len() > position {
                continue;
            }
            // After an end token, the model would fall back into its usual kind of text.
            for &end in config.end_tokens.iter().filter(|_| sample.has_opening) {
                logits.get_mut(end as usize).into_iter().for_each(|logit| *logit = f32::MIN);
            }
            sample.tokens.push(sample.sampler.sample(logits));
        }
    }
    Ok(())
}
