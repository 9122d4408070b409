//! A BERT that gives each sentence the mean of its tokens' states, as sentence-transformers does.

use anyhow::{Context, Result, ensure};
use packmat_kernels::activation::{layer_norm, scaled_add};
use packmat_kernels::attention::{Attention, Heads, KeysAndValues};
use packmat_kernels::tensor::Store;
use packmat_kernels::{Activation, Engine, Linear, Precision, Rows, RowsMut, Target};

/// BERT's `layer_norm_eps`.
const EPSILON: f32 = 1e-12;
/// The states of so many tokens mostly stay in the CPU's caches from step to step, and repay reading the weights.
const TOKENS_AT_A_TIME: usize = 256;

struct Norm {
    weights: Vec<f32>,
    biases: Vec<f32>,
}

impl Norm {
    fn load(store: &Store, name: &str) -> Result<Self> {
        let vector = |part| store.get(&format!("{name}.LayerNorm.{part}"))?.to_f32();
        Ok(Self { weights: vector("weight")?, biases: vector("bias")? })
    }

    fn apply(&self, x: &mut [f32]) -> Result<()> {
        for token in x.chunks_mut(self.weights.len()) {
            layer_norm(Target::default(), token, &self.weights, &self.biases, EPSILON)?;
        }
        Ok(())
    }
}

struct Layer {
    /// For the queries, the keys and the values.
    projections: [Linear; 3],
    attention: Attention<'static>,
    head_len: usize,
    mix: Linear,
    after_attention: Norm,
    up: Linear,
    down: Linear,
    after_feed_forward: Norm,
}

impl Layer {
    fn load(store: &Store, name: &str, head_len: usize, precision: Precision) -> Result<Self> {
        let linear = |part: &str| -> Result<Linear> {
            let weights = store.get(&format!("{name}.{part}.weight"))?;
            let bias = store.get(&format!("{name}.{part}.bias"))?.to_f32()?;
            Ok(Linear::new(weights)?.bias(bias)?.precision(precision))
        };
        let projection = |part| linear(&format!("attention.self.{part}"));
        Ok(Self {
            projections: [projection("query")?, projection("key")?, projection("value")?],
            attention: Attention::full().precision(precision),
            head_len,
            mix: linear("attention.output.dense")?,
            after_attention: Norm::load(store, &format!("{name}.attention.output"))?,
            up: linear("intermediate.dense")?.activation(Activation::GeluErf),
            down: linear("output.dense")?,
            after_feed_forward: Norm::load(store, &format!("{name}.output"))?,
        })
    }

    /// `x` has the tokens of all sentences one after another, without padding.
    fn apply(&self, x: &mut [f32], sentences: &[&[u32]], work: &mut Workspace) -> Result<()> {
        let [dim, hidden_dim] = self.down.product().shape();
        let mut outputs = Vec::new();
        for (linear, out) in self.projections.iter().zip(&mut work.projected) {
            out.resize(x.len(), 0.0);
            outputs.push(linear.product().to(RowsMut::new(out, dim)?));
        }
        Engine::new().multiply(Rows::new(x, dim)?, &mut outputs)?;
        work.attended.resize(x.len(), 0.0);
        let mut jobs = Vec::new();
        let (mut own, mut rest) = (0..0, &mut work.attended[..]);
        for sentence in sentences {
            own = own.end..own.end + sentence.len() * dim;
            let heads = |all| {
                Heads::side_by_side(
                    Rows::new(&Vec::as_slice(all)[own.clone()], dim)?,
                    self.head_len,
                )
            };
            let [queries, keys, values] = work.projected.each_ref().map(heads);
            let out;
            (out, rest) = rest.split_at_mut(own.len());
            let keys_and_values = KeysAndValues::new(keys?, values?)?;
            jobs.push(self.attention.job(queries?, keys_and_values, RowsMut::new(out, dim)?)?);
        }
        Engine::new().attend(&mut jobs);
        self.mix.product().add_to_rows(Rows::new(&work.attended, dim)?, RowsMut::new(x, dim)?)?;
        self.after_attention.apply(x)?;

        work.hidden.resize(x.len() / dim * hidden_dim, 0.0);
        self.up.product().apply(x, &mut work.hidden)?;
        self.down
            .product()
            .add_to_rows(Rows::new(&work.hidden, hidden_dim)?, RowsMut::new(x, dim)?)?;
        self.after_feed_forward.apply(x)
    }
}

/// Memory that is kept from call to call.
#[derive(Default)]
struct Workspace {
    projected: [Vec<f32>; 3],
    attended: Vec<f32>,
    hidden: Vec<f32>,
}

pub(crate) struct Encoder {
    words: Linear,
    positions: Linear,
    /// All tokens are of the first type.
    token_type: Vec<f32>,
    after_embedding: Norm,
    layers: Vec<Layer>,
    work: Workspace,
}

impl Encoder {
    pub(crate) fn load(store: &Store, precision: Precision) -> Result<Self> {
        let config = store.file("config.json")?.context("the model has no config.json")?;
        let config: serde_json::Value = serde_json::from_slice(&config)?;
        ensure!(
            config["model_type"] == "bert" && config["hidden_act"] == "gelu",
            "this is no plain BERT"
        );
        let size = |key| config[key].as_u64().map(|size| size as usize).context(key);
        let dim = size("hidden_size")?;
        let head_len = dim / size("num_attention_heads")?.max(1);
        let table = |name| store.get(&format!("embeddings.{name}_embeddings.weight"));
        let layer =
            |index| Layer::load(store, &format!("encoder.layer.{index}"), head_len, precision);
        Ok(Self {
            words: Linear::new(table("word")?)?,
            positions: Linear::new(table("position")?)?,
            token_type: table("token_type")?.to_f32()?.into_iter().take(dim).collect(),
            after_embedding: Norm::load(store, "embeddings")?,
            layers: (0..size("num_hidden_layers")?).map(layer).collect::<Result<_>>()?,
            work: Workspace::default(),
        })
    }

    /// A vector of length 1 for each sentence of token ids.
    pub(crate) fn embed(&mut self, sentences: &[&[u32]]) -> Result<Vec<Vec<f32>>> {
        let mut embeddings = Vec::new();
        let mut rest = sentences;
        while !rest.is_empty() {
            let mut tokens = 0;
            let fit = rest.iter().take_while(|sentence| {
                tokens += sentence.len();
                tokens <= TOKENS_AT_A_TIME
            });
            let group;
            (group, rest) = rest.split_at(fit.count().max(1));
            embeddings.extend(self.embed_together(group)?);
        }
        Ok(embeddings)
    }

    fn embed_together(&mut self, sentences: &[&[u32]]) -> Result<Vec<Vec<f32>>> {
        let dim = self.token_type.len();
        let places = Vec::from_iter(sentences.iter().flat_map(|tokens| 0..tokens.len() as u32));
        let mut x = vec![0.0; places.len() * dim];
        let mut positions = x.clone();
        self.words.product().look_up_rows(&sentences.concat(), &mut x)?;
        self.positions.product().look_up_rows(&places, &mut positions)?;
        for (token, position) in x.chunks_mut(dim).zip(positions.chunks(dim)) {
            scaled_add(Target::default(), token, 1.0, position)?;
            scaled_add(Target::default(), token, 1.0, &self.token_type)?;
        }
        self.after_embedding.apply(&mut x)?;
        for layer in &self.layers {
            layer.apply(&mut x, sentences, &mut self.work)?;
        }

        let mut states = x.chunks(dim);
        let pooled = |sentence: &&[u32]| {
            let mut sum = vec![0.0; dim];
            for state in states.by_ref().take(sentence.len()) {
                scaled_add(Target::default(), &mut sum, 1.0, state)?;
            }
            let length = sum.iter().map(|x| x * x).sum::<f32>().sqrt();
            Ok(sum.iter().map(|x| x / length).collect())
        };
        sentences.iter().map(pooled).collect()
    }
}
