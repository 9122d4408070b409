//! Choosing the next token.

use packmat_kernels::{Target, activation};
use rand::{Rng, SeedableRng, rngs::SmallRng};

pub(crate) fn most_likely(logits: &[f32]) -> usize {
    let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    logits.iter().position(|&logit| logit == largest).unwrap_or(0)
}

/// Draws tokens. Within one build of a program, the same seed and logits give the same ones.
#[derive(Clone, Debug)]
pub struct Sampler {
    temperature: f32,
    rng: SmallRng,
}

impl Sampler {
    /// A temperature of 0 or less always takes the most likely token.
    pub fn new(temperature: f32, seed: u64) -> Self {
        Self { temperature, rng: SmallRng::seed_from_u64(seed) }
    }

    /// Draws one token. It uses `logits` as scratch memory.
    pub fn sample(&mut self, logits: &mut [f32]) -> u32 {
        let best = most_likely(logits);
        if self.temperature <= 0.0 || logits.is_empty() {
            return best as u32;
        }
        let largest = logits[best];
        logits.iter_mut().for_each(|logit| *logit = (*logit - largest) / self.temperature);
        activation::softmax(Target::default(), logits);
        let mut left: f64 = self.rng.random();
        let drawn = logits.iter().position(|&share| {
            left -= f64::from(share);
            left < 0.0
        });
        drawn.unwrap_or(best) as u32
    }
}
