//! How much an error in each matrix's outputs harms the model.
//!
//! Draw each next token from the model's own prediction, and let `g` be the gradient of those
//! tokens' surprise by a matrix's outputs. Then a small error `e` in the outputs adds `(g·e)² / 2`
//! to the KL divergence, on average. So one backward pass measures all matrices at once.

use std::collections::BTreeMap;
use std::path::Path;

use packmat_calibration::matrices::energy;
use packmat_calibration::{SetAside, advance};
use packmat_kernels::{Target, activation};
use packmat_tensor::Progress;
use rayon::prelude::*;

use super::backward::{Visit, Visitor, through_cap, through_layer, through_matrix, through_norm};
use crate::Result;
use crate::layer::{Half, Workspace};
use crate::model::Model;
use crate::sample::Sampler;

/// The texts that are read for a file of statistics.
const TEXTS: usize = 32;
/// Each text is read only this far.
const TOKENS: usize = 128;
/// The tokens that go through a layer at a time, and those whose logits are held at a time.
const TOKENS_AT_A_TIME: usize = 1024;
const PREDICTIONS: usize = 256;

/// A backward pass over the starts of some texts. All of them go through one layer before any goes through
/// the next, so the sums for a layer are complete when it is left.
pub(super) struct BackwardPass<'a> {
    model: &'a Model,
    pub(super) tokens: Vec<u32>,
    /// The tokens that are read of each text.
    len: usize,
    /// What each layer got that the gradient has yet to pass.
    inputs: Vec<SetAside>,
    /// By the inputs of the last layer that it has passed.
    pub(super) gradient: Vec<f32>,
    progress: &'a dyn Progress,
}

impl<'a> BackwardPass<'a> {
    /// What a whole pass counts for its progress.
    pub(super) fn steps(model: &Model) -> u64 {
        // The way back takes about three times as long.
        4 * model.layers.len() as u64
    }

    /// Runs forwards, and back through the output matrix, which it shows to `visit`. The layers' inputs wait in `folder`.
    pub(super) fn start(
        model: &'a Model,
        texts: &[Vec<u32>],
        most_texts: usize,
        folder: &Path,
        visit: Visitor<'_>,
        progress: &'a dyn Progress,
    ) -> Result<Self> {
        let len = texts.iter().map(Vec::len).max().unwrap_or(1).min(TOKENS);
        let starts: Vec<&[u32]> = texts.iter().filter_map(|text| text.get(..len)).collect();
        let count = starts.len().min(most_texts);
        let chosen = (0..count).map(|index| starts[index * starts.len() / count]);
        let tokens = Vec::from_iter(chosen).concat();
        let mut pass =
            Self { model, tokens, len, inputs: Vec::new(), gradient: Vec::new(), progress };

        let mut x = model.embed(&pass.tokens)?;
        let work = &mut Workspace::default();
        for layer in &model.layers {
            pass.inputs.push(SetAside::new(&x, folder)?);
            for x in x.chunks_mut(pass.values_at_a_time()) {
                layer.read_half(Half::Attention, x, len, work)?;
                layer.read_half(Half::FeedForward, x, len, work)?;
                advance(progress, 0)?;
            }
            advance(progress, 1)?;
        }
        let dim = model.config.model_dim;
        for (first, x) in (0..).step_by(PREDICTIONS).zip(x.chunks(PREDICTIONS * dim)) {
            pass.gradient.extend(gradient_of_surprise(model, x, first, visit)?);
            advance(progress, 0)?;
        }
        Ok(pass)
    }

    fn values_at_a_time(&self) -> usize {
        (TOKENS_AT_A_TIME / self.len).max(1) * self.len * self.model.config.model_dim
    }

    /// Goes back through one more layer, and gives whether there was one.
    pub(super) fn step(&mut self, visit: Visitor<'_>) -> Result<bool> {
        let Some(inputs) = self.inputs.pop() else { return Ok(false) };
        let layer = &self.model.layers[self.inputs.len()];
        let part = self.values_at_a_time();
        for (x, gradient) in inputs.chunks(part).zip(self.gradient.chunks_mut(part)) {
            let x = Vec::from_iter(x.iter().map(|value| value.to_f32()));
            let by_inputs = through_layer(layer, &x, self.len, gradient.to_vec(), visit)?;
            gradient.copy_from_slice(&by_inputs);
            advance(self.progress, 0)?;
        }
        advance(self.progress, 3).map(|()| true)
    }
}

/// For each matrix of the layers: the divergence that a squared error of 1 in its outputs adds. A stack
/// has one for each expert.
pub(super) fn measure(model: &Model, texts: &[Vec<u32>]) -> Result<BTreeMap<String, Vec<f32>>> {
    let mut pass =
        BackwardPass::start(model, texts, TEXTS, &std::env::temp_dir(), &mut |_| Ok(()), &())?;
    let tokens = pass.tokens.len();
    let mut sensitivities = BTreeMap::new();
    let mut add = |Visit { matrix, expert, gradient, .. }: Visit<'_>| {
        let all: &mut Vec<f32> = sensitivities.entry(matrix.name.clone()).or_default();
        let expert = expert.unwrap_or(0);
        all.resize(all.len().max(expert + 1), 0.0);
        all[expert] += (energy(gradient) / 2.0 / (tokens * matrix.stored_rows()) as f64) as f32;
        Ok(())
    };
    while pass.step(&mut add)? {}
    Ok(sensitivities)
}

/// By `x`, the last layer's results for the tokens from number `first` on.
fn gradient_of_surprise(
    model: &Model,
    x: &[f32],
    first: usize,
    visit: Visitor<'_>,
) -> Result<Vec<f32>> {
    let config = &model.config;
    let mut hidden = Vec::new();
    model.final_norm.apply_to_copy(x, &mut hidden)?;
    let mut gradient = model.logits(&hidden)?;
    let predictions = gradient.par_chunks_mut(config.vocabulary).enumerate();
    predictions.for_each_init(Vec::new, |logits, (index, gradient)| {
        gradient.clone_into(logits);
        let drawn = Sampler::new(1.0, (first + index) as u64).sample(logits);
        gradient.clone_into(logits);
        activation::softmax(Target::default(), gradient);
        gradient[drawn as usize] -= 1.0;
        through_cap(config.logit_cap, logits, gradient);
        gradient.iter_mut().for_each(|slope| *slope /= config.logit_divisor);
    });
    let by_hidden = through_matrix(
        Visit { matrix: &model.output, expert: None, inputs: &hidden, gradient: &gradient },
        visit,
    )?;
    Ok(through_norm(&model.final_norm, x, by_hidden))
}
