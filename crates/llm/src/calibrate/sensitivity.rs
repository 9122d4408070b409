//! How much an error in each matrix's outputs harms the model.
//!
//! Draw each next token from the model's own prediction, and let `g` be the gradient of those
//! tokens' surprise by a matrix's outputs. Then a small error `e` in the outputs adds `(g·e)² / 2`
//! to the KL divergence, on average. So one backward pass measures all matrices at once.

use std::collections::BTreeMap;

use packmat_kernels::{Target, activation};

use super::backward::{through_cap, through_layer, through_norm, through_product};
use crate::Result;
use crate::model::Model;
use crate::sample::Sampler;

/// The starts of this many texts are read, so many at a time, and this far.
const TEXTS: usize = 32;
const MOST_AT_A_TIME: usize = 4;
const TOKENS: usize = 128;
/// Each layer's inputs are held until the backward pass. Fewer texts are read at a time if those
/// would take more than this.
const HELD_BYTES: usize = 1 << 30;

/// For each matrix of the layers: the divergence that a squared error of 1 in its outputs adds. A stack
/// has one for each expert.
pub(super) fn measure(model: &Model, texts: &[Vec<u32>]) -> Result<BTreeMap<String, Vec<f32>>> {
    let len = texts.iter().map(Vec::len).max().unwrap_or(1).min(TOKENS);
    let starts: Vec<&[u32]> = texts.iter().filter_map(|text| text.get(..len)).collect();
    let count = starts.len().min(TEXTS);
    let chosen: Vec<&[u32]> =
        (0..count).map(|index| starts[index * starts.len() / count]).collect();
    let bytes_per_text = model.layers.len() * len * model.config.model_dim * size_of::<f32>();

    let mut sampler = Sampler::new(1.0, 0);
    let mut sensitivities = BTreeMap::new();
    for texts in chosen.chunks((HELD_BYTES / bytes_per_text).clamp(1, MOST_AT_A_TIME)) {
        let mut x = model.embed(&texts.concat())?;
        let mut inputs = Vec::new();
        for layer in &model.layers {
            inputs.push(x.clone());
            layer.read(&mut x, len, |_| false)?;
        }
        let mut gradient = gradient_of_surprise(model, &x, &mut sampler)?;
        for (layer, x) in model.layers.iter().zip(inputs).rev() {
            gradient = through_layer(layer, &x, len, gradient, &mut |matrix, expert, gradient| {
                let squares: f64 = gradient.iter().map(|&slope| f64::from(slope).powi(2)).sum();
                let share = squares / 2.0 / (count * len * matrix.stored_rows()) as f64;
                let all: &mut Vec<f32> = sensitivities.entry(matrix.name.clone()).or_default();
                let expert = expert.unwrap_or(0);
                all.resize(all.len().max(expert + 1), 0.0);
                all[expert] += share as f32;
            })?;
        }
    }
    Ok(sensitivities)
}

/// By `x`, the last layer's results.
fn gradient_of_surprise(model: &Model, x: &[f32], sampler: &mut Sampler) -> Result<Vec<f32>> {
    let config = &model.config;
    let mut hidden = Vec::new();
    model.final_norm.apply_to_copy(x, &mut hidden)?;
    let logits = model.logits(&hidden)?;
    let mut gradient = logits.clone();
    for prediction in gradient.chunks_mut(config.vocabulary) {
        let drawn = sampler.sample(&mut prediction.to_vec());
        activation::softmax(Target::default(), prediction);
        prediction[drawn as usize] -= 1.0;
    }
    through_cap(config.logit_cap, &logits, &mut gradient);
    gradient.iter_mut().for_each(|slope| *slope /= config.logit_divisor);
    Ok(through_norm(&model.final_norm, x, through_product(model.output.product(), &gradient)?))
}
