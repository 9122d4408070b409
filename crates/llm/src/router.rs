//! Choosing each token's experts, and mixing their results.

use packmat_formats::transformer::Mixture;
use packmat_kernels::{Linear, Routing, Target, activation};
use rayon::prelude::*;

use crate::parts::multiply;
use crate::{Result, finite};

/// With fewer tokens, mixing is not worth waking another thread for.
const TOKENS_PER_TASK: usize = 16;

/// Its product is always exact, since a small error can change a choice.
pub(crate) struct Router {
    pub(crate) linear: Linear,
    pub(crate) mixture: Mixture,
}

/// What a router found for some tokens.
#[derive(Default)]
pub(crate) struct Choices {
    /// For each token, a share for every expert. They add up to 1.
    pub(crate) shares: Vec<f32>,
    /// For each token, its experts, the one with the largest share first.
    pub(crate) experts: Vec<u32>,
    /// What the results of each of those are multiplied by.
    pub(crate) weights: Vec<f32>,
    pub(crate) per_token: usize,
}

impl Router {
    pub(crate) fn new(linear: Linear, mixture: Mixture) -> Self {
        Self { linear, mixture }
    }

    pub(crate) fn per_token(&self) -> usize {
        self.mixture.per_token
    }

    /// Fills in `choices` for the tokens of `x`. Of equal experts, the first is chosen.
    pub(crate) fn choose<'c>(&self, x: &[f32], choices: &'c mut Choices) -> Result<&'c Choices> {
        let Mixture { experts: count, per_token, normalizes, .. } = self.mixture;
        let Choices { shares, experts, weights, .. } = choices;
        multiply(self.linear.product(), x, shares)?;
        finite::check(shares, "the choice of experts", [self.linear.weights()])?;
        experts.clear();
        weights.clear();
        let mut ranking = Vec::with_capacity(count);
        for shares in shares.chunks_mut(count) {
            activation::softmax(Target::default(), shares);
            // As integers, shares keep their order. So one key holds both a share and its expert.
            ranking.clear();
            ranking.extend(
                (0u32..)
                    .zip(&*shares)
                    .map(|(expert, share)| u64::from(!share.to_bits()) << 32 | u64::from(expert)),
            );
            ranking.select_nth_unstable(per_token - 1);
            ranking[..per_token].sort_unstable();
            let chosen = ranking[..per_token].iter().map(|&key| key as u32);
            let own_shares = chosen.clone().map(|expert| shares[expert as usize]);
            let total = if normalizes { own_shares.clone().sum() } else { 1.0 };
            experts.extend(chosen);
            weights.extend(own_shares.map(|share| share / total));
        }
        choices.per_token = per_token;
        Ok(choices)
    }
}

impl Choices {
    pub(crate) fn routing(&self) -> Result<Routing<'_>> {
        Routing::new(&self.experts, self.per_token)
    }

    /// Where an expert stands among all the choices.
    pub(crate) fn of_expert(&self, expert: usize) -> Vec<usize> {
        (0..self.experts.len()).filter(|&choice| self.experts[choice] as usize == expert).collect()
    }

    /// Makes `y` each token's weighted sum of `results`, which has `width` values for each choice.
    pub(crate) fn mix(&self, results: &[f32], width: usize, y: &mut Vec<f32>) -> Result<()> {
        y.clear();
        y.resize(results.len() / self.per_token, 0.0);
        let tokens = y.par_chunks_mut(width).zip(results.par_chunks(self.per_token * width));
        tokens
            .zip(self.weights.par_chunks(self.per_token))
            .with_min_len(TOKENS_PER_TASK)
            .try_for_each(|((y, results), weights)| {
                let mut each = results.chunks(width).zip(weights);
                each.try_for_each(|(result, &weight)| {
                    activation::scaled_add(Target::default(), y, weight, result)
                })
            })
    }
}
