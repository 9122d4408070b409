//! The forward pass. Activations are row-major, with a row for each token.

use anyhow::{Result, ensure};
use packmat_kernels::{Precision, Product, Target, activation};
use packmat_tensor::Store;

use crate::attention::{self, Cache, Rotations};
use crate::config::{Config, Family};

/// Is shown the names of some matrices, and the rows that they are about to multiply.
pub(crate) type Observer<'a> = &'a mut dyn FnMut(&[&str], &[f32]) -> Result<()>;

/// A matrix that stays compressed in the file.
struct Linear<'a> {
    name: &'a str,
    product: Product<'a>,
}

fn multiply<const N: usize>(
    matrices: [&Linear<'_>; N],
    x: &[f32],
    observe: Observer<'_>,
) -> Result<[Vec<f32>; N]> {
    observe(&matrices.map(|matrix| matrix.name), x)?;
    let mut outputs = matrices.map(|_| Vec::new());
    for (Linear { product, .. }, y) in matrices.into_iter().zip(&mut outputs) {
        let [rows, cols] = product.shape();
        y.resize(x.len() / cols * rows, 0.0);
        product.apply(x, y)?;
    }
    Ok(outputs)
}

struct Norm {
    weights: Vec<f32>,
    epsilon: f32,
}

impl Norm {
    fn apply(&self, mut x: Vec<f32>) -> Result<Vec<f32>> {
        for row in x.chunks_mut(self.weights.len()) {
            activation::rms_norm(Target::default(), row, &self.weights, self.epsilon)?;
        }
        Ok(x)
    }
}

fn maybe(norm: &Option<Norm>, x: Vec<f32>) -> Result<Vec<f32>> {
    match norm {
        Some(norm) => norm.apply(x),
        None => Ok(x),
    }
}

struct Layer<'a> {
    before_attention: Norm,
    query: Linear<'a>,
    key: Linear<'a>,
    value: Linear<'a>,
    query_norm: Option<Norm>,
    key_norm: Option<Norm>,
    mix: Linear<'a>,
    after_attention: Option<Norm>,
    before_feed_forward: Norm,
    gate: Linear<'a>,
    up: Linear<'a>,
    down: Linear<'a>,
    after_feed_forward: Option<Norm>,
}

pub(crate) struct Model<'a> {
    pub(crate) config: &'a Config,
    embedding: Product<'a>,
    embedding_scale: f32,
    layers: Vec<Layer<'a>>,
    final_norm: Norm,
    output: Linear<'a>,
}

impl<'a> Model<'a> {
    pub(crate) fn new(store: &'a Store, config: &'a Config, precision: Precision) -> Result<Self> {
        let (gemma, dim, hidden) =
            (config.family != Family::Llama, config.model_dim, config.hidden_dim);
        let linear = |name: &str, shape: [usize; 2]| -> Result<Linear<'a>> {
            let entry = store.get(&format!("{name}.weight"))?.expect_shape(shape)?;
            Ok(Linear { name: entry.name(), product: Product::of(entry)?.precision(precision) })
        };
        let norm = |name: &str, len: usize| -> Result<Norm> {
            let stored = store.get(&format!("{name}.weight"))?.expect_shape([len])?.to_f32()?;
            Ok(Norm {
                weights: stored.iter().map(|weight| weight + f32::from(gemma)).collect(),
                epsilon: config.epsilon,
            })
        };
        let layer = |index: usize| -> Result<Layer<'a>> {
            let linear = |name: &str, shape| linear(&format!("model.layers.{index}.{name}"), shape);
            let norm = |name: &str, len| norm(&format!("model.layers.{index}.{name}"), len);
            let head_norm = |name| {
                (config.family == Family::Gemma3).then(|| norm(name, config.head_dim)).transpose()
            };
            let gemma_norm = |name| gemma.then(|| norm(name, dim)).transpose();
            let (queries, keys) =
                (config.heads * config.head_dim, config.kv_heads * config.head_dim);
            Ok(Layer {
                before_attention: norm("input_layernorm", dim)?,
                query: linear("self_attn.q_proj", [queries, dim])?,
                key: linear("self_attn.k_proj", [keys, dim])?,
                value: linear("self_attn.v_proj", [keys, dim])?,
                query_norm: head_norm("self_attn.q_norm")?,
                key_norm: head_norm("self_attn.k_norm")?,
                mix: linear("self_attn.o_proj", [dim, queries])?,
                after_attention: gemma_norm("post_attention_layernorm")?,
                before_feed_forward: norm(
                    if gemma { "pre_feedforward_layernorm" } else { "post_attention_layernorm" },
                    dim,
                )?,
                gate: linear("mlp.gate_proj", [hidden, dim])?,
                up: linear("mlp.up_proj", [hidden, dim])?,
                down: linear("mlp.down_proj", [dim, hidden])?,
                after_feed_forward: gemma_norm("post_feedforward_layernorm")?,
            })
        };
        Ok(Self {
            config,
            embedding: linear("model.embed_tokens", [config.vocabulary, dim])?.product,
            embedding_scale: if gemma { (dim as f32).sqrt() } else { 1.0 },
            layers: (0..config.layers.len()).map(layer).collect::<Result<_>>()?,
            final_norm: norm("model.norm", dim)?,
            output: linear(
                if config.tied_output { "model.embed_tokens" } else { "lm_head" },
                [config.vocabulary, dim],
            )?,
        })
    }

    /// Reads `tokens`, as many for each of the cache's sequences, and gives their hidden states.
    pub(crate) fn forward(
        &self,
        cache: &mut Cache,
        tokens: &[u32],
        observe: Observer<'_>,
    ) -> Result<Vec<f32>> {
        let (config, target) = (self.config, Target::default());
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= config.vocabulary) {
            anyhow::bail!("the token {token} is not among the model's {}", config.vocabulary);
        }
        let positions = cache.advance(tokens.len());
        ensure!(
            positions.end <= config.context,
            "the model's context holds only {} tokens",
            config.context
        );
        let mut x = vec![0.0; tokens.len() * config.model_dim];
        self.embedding.look_up_rows(tokens, &mut x)?;
        x.iter_mut().for_each(|value| *value *= self.embedding_scale);

        let mut rotations = Rotations::new(positions.clone(), config.head_dim);
        for ((layer, reach), heads) in self.layers.iter().zip(&config.layers).zip(cache.layers()) {
            let normed = layer.before_attention.apply(x.clone())?;
            let [queries, keys, values] =
                multiply([&layer.query, &layer.key, &layer.value], &normed, observe)?;
            let (mut queries, mut keys) =
                (maybe(&layer.query_norm, queries)?, maybe(&layer.key_norm, keys)?);
            rotations.apply(reach.rope, &mut queries, config.heads);
            rotations.apply(reach.rope, &mut keys, config.kv_heads);
            let attended = attention::attend(
                config,
                reach.window,
                heads,
                positions.clone(),
                [&queries, &keys, &values],
            )?;
            let [mixed] = multiply([&layer.mix], &attended, observe)?;
            activation::scaled_add(target, &mut x, 1.0, &maybe(&layer.after_attention, mixed)?)?;

            let normed = layer.before_feed_forward.apply(x.clone())?;
            let [mut gate, up] = multiply([&layer.gate, &layer.up], &normed, observe)?;
            if config.family == Family::Llama {
                activation::silu(target, &mut gate)
            } else {
                activation::gelu(target, &mut gate)
            }
            gate.iter_mut().zip(up).for_each(|(gate, up)| *gate *= up);
            let [down] = multiply([&layer.down], &gate, observe)?;
            activation::scaled_add(target, &mut x, 1.0, &maybe(&layer.after_feed_forward, down)?)?;
        }
        let hidden = self.final_norm.apply(x)?;
        observe(&[self.output.name], &hidden)?;
        Ok(hidden)
    }

    /// The logits of the token that follows each hidden state.
    pub(crate) fn logits(&self, hidden: &[f32]) -> Result<Vec<f32>> {
        let [mut logits] = multiply([&self.output], hidden, &mut unobserved)?;
        attention::soft_cap(&mut logits, self.config.logit_cap);
        Ok(logits)
    }
}

pub(crate) fn unobserved(_: &[&str], _: &[f32]) -> Result<()> {
    Ok(())
}
