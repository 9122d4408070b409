//! The forward pass. Activations are row-major, with a row for each token.

use anyhow::{Result, ensure};
use packmat_kernels::Precision;
use packmat_tensor::Store;

use crate::attention::{self, Cache, Positions};
use crate::layer::{Layer, Linear, Loader, Norm};
use packmat_formats::transformer::Config;

pub(crate) struct Model<'a> {
    pub(crate) config: &'a Config,
    embedding: Linear<'a>,
    pub(crate) layers: Vec<Layer<'a>>,
    pub(crate) final_norm: Norm,
    pub(crate) output: Linear<'a>,
}

impl<'a> Model<'a> {
    pub(crate) fn new(store: &'a Store, config: &'a Config, precision: Precision) -> Result<Self> {
        const EMBEDDING: &str = "model.embed_tokens";
        let loader = Loader { store, config, precision };
        let table = [config.vocabulary, config.model_dim];
        let layers = (0..config.layers.len()).map(|index| Layer::new(&loader, index));
        Ok(Self {
            config,
            embedding: loader.linear(EMBEDDING, table, false)?,
            layers: layers.collect::<Result<_>>()?,
            final_norm: loader.norm("model.norm", config.model_dim)?,
            output: loader.linear(
                if config.tied_output { EMBEDDING } else { "lm_head" },
                table,
                false,
            )?,
        })
    }

    /// Reads `tokens`, as many for each of the cache's sequences, and gives their hidden states.
    pub(crate) fn forward(&self, cache: &mut Cache, tokens: &[u32]) -> Result<Vec<f32>> {
        ensure!(!tokens.is_empty(), "there is no token to read");
        let mut x = self.embed(tokens)?;
        let positions = cache.advance(tokens.len());
        let context = self.config.context;
        ensure!(positions.end <= context, "the model's context holds only {context} tokens");
        let mut positions = Positions::new(self.config, positions);
        for (layer, caches) in self.layers.iter().zip(cache.layers()) {
            layer.forward(&mut x, caches, &mut positions, &mut |_, _| Ok(()))?;
        }
        self.final_norm.apply(x)
    }

    /// What the first layer gets for `tokens`.
    pub(crate) fn embed(&self, tokens: &[u32]) -> Result<Vec<f32>> {
        let Config { family, vocabulary, model_dim, .. } = *self.config;
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
            anyhow::bail!("the token {token} is not among the model's {vocabulary}");
        }
        let mut x = vec![0.0; tokens.len() * model_dim];
        self.embedding.product.look_up_rows(tokens, &mut x)?;
        if family.is_gemma() {
            x.iter_mut().for_each(|value| *value *= (model_dim as f32).sqrt());
        }
        Ok(x)
    }

    /// The logits of the token that follows each hidden state.
    pub(crate) fn logits(&self, hidden: &[f32]) -> Result<Vec<f32>> {
        let mut logits = self.output.apply(hidden)?;
        attention::soft_cap(&mut logits, self.config.logit_cap);
        Ok(logits)
    }
}
