//! One layer of the transformer: attention, and then a gated feed-forward network.

use anyhow::Result;
use packmat_formats::transformer::{self, Config, Reach};
use packmat_kernels::attention::CacheType;
use packmat_kernels::{Activation, Precision, Product, Target, activation};
use packmat_tensor::Store;

use crate::attention::{self, Cache, Positions};

/// A matrix that stays compressed in the file.
pub(crate) struct Linear<'a> {
    pub(crate) name: &'a str,
    pub(crate) product: Product<'a>,
    bias: Option<Vec<f32>>,
}

impl Linear<'_> {
    pub(crate) fn apply(&self, x: &[f32]) -> Result<Vec<f32>> {
        let [rows, cols] = self.product.shape();
        let mut y = vec![0.0; x.len() / cols * rows];
        self.bias.as_ref().map_or(self.product, |bias| self.product.bias(bias)).apply(x, &mut y)?;
        Ok(y)
    }
}

pub(crate) struct Norm {
    pub(crate) weights: Vec<f32>,
    pub(crate) epsilon: f32,
}

impl Norm {
    pub(crate) fn apply(&self, mut x: Vec<f32>) -> Result<Vec<f32>> {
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

/// Finds the parts of a model in its file.
pub(crate) struct Loader<'a> {
    pub(crate) store: &'a Store,
    pub(crate) config: &'a Config,
    pub(crate) precision: Precision,
}

impl<'a> Loader<'a> {
    pub(crate) fn linear(
        &self,
        name: &str,
        shape: [usize; 2],
        has_bias: bool,
    ) -> Result<Linear<'a>> {
        let entry =
            transformer::tensor(self.store, &format!("{name}.weight"))?.expect_shape(shape)?;
        Ok(Linear {
            name: entry.name(),
            product: Product::of(entry)?.precision(self.precision),
            bias: has_bias.then(|| self.vector(&format!("{name}.bias"), shape[0])).transpose()?,
        })
    }

    fn vector(&self, name: &str, len: usize) -> Result<Vec<f32>> {
        Ok(transformer::tensor(self.store, name)?.expect_shape([len])?.to_f32()?)
    }

    pub(crate) fn norm(&self, name: &str, len: usize) -> Result<Norm> {
        let stored = self.vector(&format!("{name}.weight"), len)?;
        // Gemma stores each weight's difference from 1.
        let base = f32::from(self.config.family.is_gemma());
        let weights = stored.iter().map(|weight| weight + base).collect();
        Ok(Norm { weights, epsilon: self.config.epsilon })
    }
}

/// The activations of a layer that calibration needs to see, in the order that they are made.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Stage {
    AttentionInput,
    /// Before their norm and their rotation.
    PlainQueries,
    PlainKeys,
    Queries,
    Keys,
    Values,
    Attended,
    /// Before its norm.
    Mixed,
    /// The residual stream between attention and the feed-forward network.
    Middle,
    FeedForwardInput,
    /// Before the activation function.
    Gate,
    Up,
    Gated,
    /// Before its norm.
    Down,
}

pub(crate) type Observer<'a> = &'a mut dyn FnMut(Stage, &[f32]) -> Result<()>;

pub(crate) struct Layer<'a> {
    pub(crate) config: &'a Config,
    pub(crate) reach: &'a Reach,
    pub(crate) before_attention: Norm,
    pub(crate) query: Linear<'a>,
    pub(crate) key: Linear<'a>,
    pub(crate) value: Linear<'a>,
    pub(crate) query_norm: Option<Norm>,
    pub(crate) key_norm: Option<Norm>,
    pub(crate) mix: Linear<'a>,
    pub(crate) after_attention: Option<Norm>,
    pub(crate) before_feed_forward: Norm,
    pub(crate) gate: Linear<'a>,
    pub(crate) up: Linear<'a>,
    pub(crate) down: Linear<'a>,
    pub(crate) after_feed_forward: Option<Norm>,
}

impl<'a> Layer<'a> {
    pub(crate) fn new(loader: &Loader<'a>, index: usize) -> Result<Self> {
        let config = loader.config;
        let Config { family, model_dim: dim, hidden_dim: hidden, head_dim, biases, .. } = *config;
        let is_gemma = family.is_gemma();
        let queries = config.heads * head_dim;
        let keys = config.kv_heads * head_dim;
        let linear = |name, shape, has_bias| {
            loader.linear(&format!("model.layers.{index}.{name}"), shape, has_bias)
        };
        let norm = |name: &str, len| loader.norm(&format!("model.layers.{index}.{name}"), len);
        let head_norm = |name| family.has_head_norms().then(|| norm(name, head_dim)).transpose();
        let gemma_norm = |name| is_gemma.then(|| norm(name, dim)).transpose();
        Ok(Self {
            config,
            reach: &config.layers[index],
            before_attention: norm("input_layernorm", dim)?,
            query: linear("self_attn.q_proj", [queries, dim], biases.attention_inputs)?,
            key: linear("self_attn.k_proj", [keys, dim], biases.attention_inputs)?,
            value: linear("self_attn.v_proj", [keys, dim], biases.attention_inputs)?,
            query_norm: head_norm("self_attn.q_norm")?,
            key_norm: head_norm("self_attn.k_norm")?,
            mix: linear("self_attn.o_proj", [dim, queries], biases.attention_output)?,
            after_attention: gemma_norm("post_attention_layernorm")?,
            before_feed_forward: norm(
                if is_gemma { "pre_feedforward_layernorm" } else { "post_attention_layernorm" },
                dim,
            )?,
            gate: linear("mlp.gate_proj", [hidden, dim], biases.feed_forward)?,
            up: linear("mlp.up_proj", [hidden, dim], biases.feed_forward)?,
            down: linear("mlp.down_proj", [dim, hidden], biases.feed_forward)?,
            after_feed_forward: gemma_norm("post_feedforward_layernorm")?,
        })
    }

    /// The stages that are multiplied, each with its matrices.
    pub(crate) fn products(&self) -> [(Stage, Vec<&Linear<'a>>); 4] {
        [
            (Stage::AttentionInput, vec![&self.query, &self.key, &self.value]),
            (Stage::Attended, vec![&self.mix]),
            (Stage::FeedForwardInput, vec![&self.gate, &self.up]),
            (Stage::Gated, vec![&self.down]),
        ]
    }

    /// Adds the layer's results to `x`, the residual stream of the tokens at `positions`.
    pub(crate) fn forward(
        &self,
        x: &mut [f32],
        caches: &mut [packmat_kernels::attention::Cache],
        positions: &mut Positions<'_>,
        observe: Observer<'_>,
    ) -> Result<()> {
        let Self { config, reach, .. } = *self;
        let mut shown = |stage, values: Vec<f32>| observe(stage, &values).map(|()| values);

        let input = shown(Stage::AttentionInput, self.before_attention.apply(x.to_vec())?)?;
        let mut queries =
            maybe(&self.query_norm, shown(Stage::PlainQueries, self.query.apply(&input)?)?)?;
        let mut keys = maybe(&self.key_norm, shown(Stage::PlainKeys, self.key.apply(&input)?)?)?;
        positions.rotate(&reach.rope, &mut queries, config.heads)?;
        positions.rotate(&reach.rope, &mut keys, config.kv_heads)?;
        let queries = shown(Stage::Queries, queries)?;
        let keys = shown(Stage::Keys, keys)?;
        let values = shown(Stage::Values, self.value.apply(&input)?)?;
        let attended = attention::attend(config, reach, caches, [&queries, &keys, &values])?;
        let attended = shown(Stage::Attended, attended)?;
        let mixed = shown(Stage::Mixed, self.mix.apply(&attended)?)?;
        activation::scaled_add(Target::default(), x, 1.0, &maybe(&self.after_attention, mixed)?)?;

        let input = self.before_feed_forward.apply(shown(Stage::Middle, x.to_vec())?)?;
        let input = shown(Stage::FeedForwardInput, input)?;
        let mut gated = shown(Stage::Gate, self.gate.apply(&input)?)?;
        let up = shown(Stage::Up, self.up.apply(&input)?)?;
        self.activation().gate(Target::default(), &mut gated, &up)?;
        let gated = shown(Stage::Gated, gated)?;
        let down = shown(Stage::Down, self.down.apply(&gated)?)?;
        Ok(activation::scaled_add(
            Target::default(),
            x,
            1.0,
            &maybe(&self.after_feed_forward, down)?,
        )?)
    }

    /// As [`forward`](Self::forward), for whole sequences of `len` tokens and without a cache.
    pub(crate) fn read(&self, x: &mut [f32], len: usize, observe: Observer<'_>) -> Result<()> {
        let sequences = x.len() / self.config.model_dim / len;
        let mut caches = Cache::of_one_layer(self.config, CacheType::F32, sequences)?;
        self.forward(x, &mut caches, &mut Positions::new(self.config, 0..len), observe)
    }

    pub(crate) fn activation(&self) -> Activation {
        if self.config.family.is_gemma() { Activation::GeluTanh } else { Activation::Silu }
    }
}
