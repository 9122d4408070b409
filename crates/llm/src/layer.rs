//! One layer of the transformer: attention, and then a gated feed-forward network.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use packmat_formats::transformer::{Config, Module, Reach};
use packmat_kernels::attention::{Cache, CacheType};
use packmat_kernels::{Precision, Target, activation, side_by_side};
use packmat_tensor::Entry;

use crate::attention::{self, Caches, Positions};
use crate::feed_forward::{self, FeedForward};
use crate::parts::{Loader, Matrix, Norm, multiply, multiply_each};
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
    /// Before the activation function. With experts, this and the next three have a row for each choice.
    Gate,
    Up,
    Gated,
    /// Before they are weighted and added up.
    OfExperts,
    /// Before its norm.
    Down,
}

/// Stages that do not depend on each other may be shown at the same time. Without an observer, some are
/// never stored.
pub(crate) type Observer<'a> = Option<&'a (dyn Fn(Stage, &[f32]) + Sync)>;

/// The memory of the stages, which all layers use in turn.
#[derive(Default)]
pub(crate) struct Workspace {
    input: Vec<f32>,
    queries: Vec<f32>,
    keys: Vec<f32>,
    values: Vec<f32>,
    attended: Vec<f32>,
    pub(crate) feed_forward: feed_forward::Workspace,
    /// What the last half has given, before any norm.
    pub(crate) output: Vec<f32>,
}

/// Each adds its results to the residual stream.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Half {
    Attention,
    FeedForward,
}

impl Workspace {
    /// Those of the last matrix of `half`, once that has run.
    pub(crate) fn last_inputs(&self, half: Half) -> &[f32] {
        match half {
            Half::Attention => &self.attended,
            Half::FeedForward => &self.feed_forward.gate,
        }
    }
}

pub(crate) struct Layer {
    index: usize,
    pub(crate) config: Arc<Config>,
    pub(crate) reach: Reach,
    pub(crate) attention_precision: Precision,
    pub(crate) before_attention: Norm,
    pub(crate) query: Matrix,
    pub(crate) key: Matrix,
    pub(crate) value: Matrix,
    pub(crate) query_norm: Option<Norm>,
    pub(crate) key_norm: Option<Norm>,
    pub(crate) mix: Matrix,
    pub(crate) after_attention: Option<Norm>,
    pub(crate) before_feed_forward: Norm,
    pub(crate) network: FeedForward,
    pub(crate) after_feed_forward: Option<Norm>,
}

impl Layer {
    pub(crate) fn new(loader: &Loader<'_>, index: usize) -> Result<Self> {
        let config = loader.config;
        let linear = |module| loader.linear(index, module);
        let norm_if_any = |module| loader.norm_if_any(index, module);
        let norm = |module| norm_if_any(module).map(|norm| norm.expect("every model has it"));
        Ok(Self {
            index,
            config: Arc::clone(config),
            reach: config.layers[index].clone(),
            attention_precision: loader.precision,
            before_attention: norm(Module::BeforeAttention)?,
            query: linear(Module::Query)?,
            key: linear(Module::Key)?,
            value: linear(Module::Value)?,
            query_norm: norm_if_any(Module::QueryNorm)?,
            key_norm: norm_if_any(Module::KeyNorm)?,
            mix: linear(Module::Mix)?,
            after_attention: norm_if_any(Module::AfterAttention)?,
            before_feed_forward: norm(Module::BeforeFeedForward)?,
            network: FeedForward::new(loader, index)?,
            after_feed_forward: norm_if_any(Module::AfterFeedForward)?,
        })
    }

    /// Gives attention that precision too.
    pub(crate) fn with_compressed_weights_in(mut self, precision: Precision) -> Self {
        let Self { query, key, value, mix, network: FeedForward { gate, up, down, .. }, .. } =
            &mut self;
        for matrix in [query, key, value, mix, gate, up, down] {
            if matrix.tensors.iter().all(|tensor| tensor.dtype().is_compressed()) {
                matrix.precision = precision;
            }
        }
        Self { attention_precision: precision, ..self }
    }

    /// The norm of a half, the matrices that read its results, and the matrix that gives the half's.
    pub(crate) fn parts_of(&self, half: Half) -> (&Norm, Vec<&Matrix>, &Matrix) {
        let FeedForward { gate, up, down, .. } = &self.network;
        match half {
            Half::Attention => {
                (&self.before_attention, vec![&self.query, &self.key, &self.value], &self.mix)
            }
            Half::FeedForward => (&self.before_feed_forward, vec![gate, up], down),
        }
    }

    /// The stages that are multiplied, each with its matrices.
    pub(crate) fn products(&self) -> [(Stage, Vec<&Matrix>); 4] {
        [
            (Stage::AttentionInput, vec![&self.query, &self.key, &self.value]),
            (Stage::Attended, vec![&self.mix]),
            (Stage::FeedForwardInput, vec![&self.network.gate, &self.network.up]),
            (Stage::Gated, vec![&self.network.down]),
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

        let [query, key, value] = [&self.query, &self.key, &self.value].map(Matrix::product);
        multiply_each(input, [(query, queries), (key, keys), (value, values)])?;
        let rotations = positions.rotations(&reach.rope)?;
        let for_queries = || {
            observe(Stage::PlainQueries, queries);
            normalize_if_any(&self.query_norm, queries)?;
            rotations.apply(queries, config.heads)?;
            observe(Stage::Queries, queries);
            // A softmax could hide a score that is not finite.
            self.check(queries, "queries", &self.query.tensors)
        };
        let for_cache = || {
            observe(Stage::PlainKeys, keys);
            normalize_if_any(&self.key_norm, keys)?;
            rotations.apply(keys, config.kv_heads)?;
            observe(Stage::Keys, keys);
            self.check(keys, "keys", &self.key.tensors)?;
            observe(Stage::Values, values);
            attention::remember(config, caches, keys, values)
        };
        both(for_queries, for_cache)?;

        attended.resize(queries.len(), 0.0);
        attention::attend(config, reach, self.attention_precision, caches, queries, attended)?;
        observe(Stage::Attended, attended);
        multiply(self.mix.product(), attended, output)?;
        observe(Stage::Mixed, output);
        self.add_to_stream(x, output, &self.after_attention, input)?;
        self.check(x, "attention", self.value.tensors.iter().chain(&self.mix.tensors))
    }

    /// Adds the results of the feed-forward network to `x`.
    pub(crate) fn feed_forward(
        &self,
        x: &mut [f32],
        work: &mut Workspace,
        observer: Observer<'_>,
    ) -> Result<()> {
        let Workspace { input, feed_forward, output, .. } = work;
        let observe = |stage, values: &[f32]| observer.map_or((), |observe| observe(stage, values));
        observe(Stage::Middle, x);
        self.before_feed_forward.apply_to_copy(x, input)?;
        observe(Stage::FeedForwardInput, input);
        self.network.apply(input, output, feed_forward, observer)?;
        observe(Stage::Down, output);
        self.add_to_stream(x, output, &self.after_feed_forward, input)?;
        self.check(x, "feed-forward network", self.network.tensors())
    }

    fn add_to_stream(
        &self,
        x: &mut [f32],
        output: &[f32],
        norm: &Option<Norm>,
        scratch: &mut Vec<f32>,
    ) -> Result<()> {
        let results = match norm {
            Some(norm) => norm.apply_to_copy(output, scratch).map(|()| &scratch[..])?,
            None => output,
        };
        activation::scaled_add(Target::default(), x, self.config.residual_scale, results)
    }

    /// Fails unless `values`, which `tensors` made in one `part` of this layer, are finite.
    fn check<'a>(
        &self,
        values: &[f32],
        part: &str,
        tensors: impl IntoIterator<Item = &'a Entry>,
    ) -> Result<()> {
        finite::check(values, format_args!("the {part} of layer {}", self.index), tensors)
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
        let work = &mut Workspace::default();
        self.attend_without_cache(x, len, work, Some(observe))?;
        self.feed_forward(x, work, Some(observe))?;
        Ok(seen.into_inner().expect("no observer panics"))
    }

    /// The same for one half, whose last stages stay in `work`.
    pub(crate) fn read_half(
        &self,
        half: Half,
        x: &mut [f32],
        len: usize,
        work: &mut Workspace,
    ) -> Result<()> {
        match half {
            Half::Attention => self.attend_without_cache(x, len, work, None),
            Half::FeedForward => self.feed_forward(x, work, None),
        }
    }

    /// Only the end of a half without experts, from the [inputs of its last matrix](Workspace::last_inputs).
    pub(crate) fn finish_half(
        &self,
        half: Half,
        last_inputs: &[f32],
        x: &mut [f32],
        work: &mut Workspace,
    ) -> Result<()> {
        let (_, _, last) = self.parts_of(half);
        let norm =
            if half == Half::Attention { &self.after_attention } else { &self.after_feed_forward };
        multiply(last.product(), last_inputs, &mut work.output)?;
        self.add_to_stream(x, &work.output, norm, &mut work.input)?;
        self.check(x, "residual stream", &last.tensors)
    }

    fn attend_without_cache(
        &self,
        x: &mut [f32],
        len: usize,
        work: &mut Workspace,
        observer: Observer<'_>,
    ) -> Result<()> {
        let sequences = x.len() / self.config.model_dim / len;
        let caches = &mut Caches::of_one_layer(&self.config, CacheType::F32, sequences)?;
        self.attend(x, caches, &mut Positions::new(&self.config, 0..len), work, observer)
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
