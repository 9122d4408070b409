//! One layer of the transformer: attention, and then a gated feed-forward network.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use packmat_formats::transformer::{Config, Reach};
use packmat_kernels::attention::{Cache, CacheType};
use packmat_kernels::{Activation, Linear, Target, activation, side_by_side};

use crate::attention::{self, Caches, Positions};
use crate::parts::{Loader, Norm, multiply, multiply_each, multiply_gated};
use crate::{Result, finite};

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

/// Stages that do not depend on each other may be shown at the same time. Without an observer, some are
/// never stored.
type Observer<'a> = Option<&'a (dyn Fn(Stage, &[f32]) + Sync)>;

/// The memory of the stages, which all layers use in turn.
#[derive(Default)]
pub(crate) struct Workspace {
    input: Vec<f32>,
    queries: Vec<f32>,
    keys: Vec<f32>,
    values: Vec<f32>,
    attended: Vec<f32>,
    gate: Vec<f32>,
    up: Vec<f32>,
    output: Vec<f32>,
}

pub(crate) struct Layer {
    index: usize,
    pub(crate) config: Arc<Config>,
    pub(crate) reach: Reach,
    pub(crate) before_attention: Norm,
    pub(crate) query: Linear,
    pub(crate) key: Linear,
    pub(crate) value: Linear,
    pub(crate) query_norm: Option<Norm>,
    pub(crate) key_norm: Option<Norm>,
    pub(crate) mix: Linear,
    pub(crate) after_attention: Option<Norm>,
    pub(crate) before_feed_forward: Norm,
    pub(crate) gate: Linear,
    pub(crate) up: Linear,
    pub(crate) down: Linear,
    pub(crate) after_feed_forward: Option<Norm>,
}

impl Layer {
    pub(crate) fn new(loader: &Loader<'_>, index: usize) -> Result<Self> {
        let config = loader.config;
        let Config { family, model_dim: dim, hidden_dim: hidden, head_dim, biases, .. } = **config;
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
            index,
            config: Arc::clone(config),
            reach: config.layers[index].clone(),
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
    pub(crate) fn products(&self) -> [(Stage, Vec<&Linear>); 4] {
        [
            (Stage::AttentionInput, vec![&self.query, &self.key, &self.value]),
            (Stage::Attended, vec![&self.mix]),
            (Stage::FeedForwardInput, vec![&self.gate, &self.up]),
            (Stage::Gated, vec![&self.down]),
        ]
    }

    /// Adds the results of attention to `x`, the residual stream of the tokens at `positions`.
    pub(crate) fn attend(
        &self,
        x: &mut [f32],
        caches: &mut [Cache],
        positions: &mut Positions<'_>,
        work: &mut Workspace,
        observer: Observer<'_>,
    ) -> Result<()> {
        let Self { config, reach, .. } = self;
        let observe = |stage, values: &[f32]| observer.map_or((), |observe| observe(stage, values));
        let Workspace { input, queries, keys, values, attended, output, .. } = work;
        self.before_attention.apply_to_copy(x, input)?;
        observe(Stage::AttentionInput, input);

        multiply_each(input, [(&self.query, queries), (&self.key, keys), (&self.value, values)])?;
        let rotations = positions.rotations(&reach.rope)?;
        let for_queries = || {
            observe(Stage::PlainQueries, queries);
            normalize_if_any(&self.query_norm, queries)?;
            rotations.apply(queries, config.heads)?;
            observe(Stage::Queries, queries);
            // A softmax could hide a score that is not finite.
            self.check(queries, "queries", [&self.query])
        };
        let for_cache = || {
            observe(Stage::PlainKeys, keys);
            normalize_if_any(&self.key_norm, keys)?;
            rotations.apply(keys, config.kv_heads)?;
            observe(Stage::Keys, keys);
            self.check(keys, "keys", [&self.key])?;
            observe(Stage::Values, values);
            attention::remember(config, caches, keys, values)
        };
        both(for_queries, for_cache)?;

        attended.resize(queries.len(), 0.0);
        attention::attend(config, reach, caches, queries, attended)?;
        observe(Stage::Attended, attended);
        multiply(&self.mix, attended, output)?;
        observe(Stage::Mixed, output);
        normalize_if_any(&self.after_attention, output)?;
        activation::scaled_add(Target::default(), x, 1.0, output)?;
        self.check(x, "attention", [&self.value, &self.mix])
    }

    /// Adds the results of the feed-forward network to `x`.
    pub(crate) fn feed_forward(
        &self,
        x: &mut [f32],
        work: &mut Workspace,
        observer: Observer<'_>,
    ) -> Result<()> {
        let Workspace { input, gate, up, output, .. } = work;
        let observe = |stage, values: &[f32]| observer.map_or((), |observe| observe(stage, values));
        observe(Stage::Middle, x);
        self.before_feed_forward.apply_to_copy(x, input)?;
        observe(Stage::FeedForwardInput, input);

        if observer.is_none() {
            multiply_gated([&self.gate, &self.up], self.activation(), input, gate)?;
        } else {
            multiply_each(input, [(&self.gate, gate), (&self.up, up)])?;
            observe(Stage::Gate, gate);
            observe(Stage::Up, up);
            self.activation().gate(Target::default(), gate, up)?;
        }
        observe(Stage::Gated, gate);

        multiply(&self.down, gate, output)?;
        observe(Stage::Down, output);
        normalize_if_any(&self.after_feed_forward, output)?;
        activation::scaled_add(Target::default(), x, 1.0, output)?;
        self.check(x, "feed-forward network", [&self.gate, &self.up, &self.down])
    }

    /// Fails unless `values`, which `matrices` made in one `part` of this layer, are finite.
    fn check<const N: usize>(
        &self,
        values: &[f32],
        part: &str,
        matrices: [&Linear; N],
    ) -> Result<()> {
        let step = format_args!("the {part} of layer {}", self.index);
        finite::check(values, step, matrices.map(Linear::weights))
    }

    /// Both halves, for whole sequences of `len` tokens and without a cache. It gives a copy of each
    /// stage that is wanted.
    pub(crate) fn read(
        &self,
        x: &mut [f32],
        len: usize,
        is_wanted: impl Fn(Stage) -> bool + Sync,
    ) -> Result<HashMap<Stage, Vec<f32>>> {
        let seen = Mutex::new(HashMap::new());
        let observe = &|stage, values: &[f32]| {
            if is_wanted(stage) {
                seen.lock().expect("no observer panics").insert(stage, values.to_vec());
            }
        };
        let sequences = x.len() / self.config.model_dim / len;
        let caches = &mut Caches::of_one_layer(&self.config, CacheType::F32, sequences)?;
        let work = &mut Workspace::default();
        self.attend(x, caches, &mut Positions::new(&self.config, 0..len), work, Some(observe))?;
        self.feed_forward(x, work, Some(observe))?;
        Ok(seen.into_inner().expect("no observer panics"))
    }

    pub(crate) fn activation(&self) -> Activation {
        if self.config.family.is_gemma() { Activation::GeluTanh } else { Activation::Silu }
    }
}

fn normalize_if_any(norm: &Option<Norm>, x: &mut [f32]) -> Result<()> {
    norm.as_ref().map_or(Ok(()), |norm| norm.apply(x))
}

fn both(
    first: impl FnOnce() -> Result<()> + Send,
    second: impl FnOnce() -> Result<()> + Send,
) -> Result<()> {
    let (first, second) = side_by_side(first, second);
    first.and(second)
}
