//! Attention for several sequences at once, with the settings of a model's config.

use std::ops::Range;

use packmat_formats::transformer::{self, Config, Reach, Rope};
use packmat_kernels::attention::{self, Attention, CacheType, Pairs, Rotations};
use packmat_kernels::{Rows, RowsMut, Target, activation};
use rayon::prelude::*;

use crate::Result;

/// What some sequences of the same length have read so far.
pub(crate) struct Caches {
    /// For each layer, each sequence.
    layers: Vec<Vec<attention::Cache>>,
    sequences: usize,
    len: usize,
}

impl Caches {
    pub(crate) fn new(config: &Config, kind: CacheType, sequences: usize) -> Result<Self> {
        let layers = vec![Self::of_one_layer(config, kind, sequences)?; config.layers.len()];
        Ok(Self { layers, sequences, len: 0 })
    }

    pub(crate) fn of_one_layer(
        config: &Config,
        kind: CacheType,
        sequences: usize,
    ) -> Result<Vec<attention::Cache>> {
        Ok(vec![attention::Cache::new(kind, config.kv_heads, config.head_dim)?; sequences])
    }

    /// About the memory that each token of each sequence takes in f32.
    pub(crate) fn bytes_per_token(config: &Config) -> usize {
        config.layers.len() * config.kv_heads * config.head_dim * 2 * size_of::<f32>()
    }

    /// The tokens that each sequence has read.
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
        self.layers.iter_mut().flatten().for_each(|cache| cache.truncate(len));
    }

    /// The positions of the next `tokens`, which the sequences share equally.
    pub(crate) fn advance(&mut self, tokens: usize) -> Range<usize> {
        let start = self.len;
        self.len += tokens / self.sequences;
        start..self.len
    }

    pub(crate) fn layers(&mut self) -> &mut [Vec<attention::Cache>] {
        &mut self.layers
    }
}

/// The positions of the tokens that are being read. Layers with the same settings share their rotations.
pub(crate) struct Positions<'a> {
    config: &'a Config,
    range: Range<usize>,
    /// It is -1 to turn backwards.
    direction: f64,
    rotations: Vec<(Rope, Rotations)>,
}

impl<'a> Positions<'a> {
    pub(crate) fn new(config: &'a Config, range: Range<usize>) -> Self {
        Self { config, range, direction: 1.0, rotations: Vec::new() }
    }

    /// These take a gradient back through the rotations.
    pub(crate) fn backwards(config: &'a Config, range: Range<usize>) -> Self {
        Self { direction: -1.0, ..Self::new(config, range) }
    }

    /// `x` has `heads` heads for each position of each sequence.
    pub(crate) fn rotate(&mut self, rope: &Rope, x: &mut [f32], heads: usize) -> Result<()> {
        let known = self.rotations.iter().position(|(known, _)| known == rope);
        let index = known.unwrap_or_else(|| {
            self.rotations.push((rope.clone(), self.rotations_for(rope)));
            self.rotations.len() - 1
        });
        let (_, rotations) = &self.rotations[index];
        let head_len = self.config.head_dim;
        for sequence in x.chunks_mut(self.range.len() * heads * head_len) {
            rotations.apply(
                Target::default(),
                RowsMut::new(sequence, heads * head_len)?,
                head_len,
            )?;
        }
        Ok(())
    }

    fn rotations_for(&self, rope: &Rope) -> Rotations {
        let pairs = match self.config.pairs {
            transformer::Pairs::Halves => Pairs::Halves,
            transformer::Pairs::Neighbours => Pairs::Neighbours,
        };
        let mut frequencies = rope.frequencies(self.config.head_dim);
        frequencies.iter_mut().for_each(|frequency| *frequency *= self.direction);
        Rotations::new(pairs, &frequencies, self.range.clone()).scaled(rope.gain() as f32)
    }
}

pub(crate) fn soft_cap(values: &mut [f32], cap: Option<f32>) {
    if let Some(cap) = cap {
        values.iter_mut().for_each(|value| *value /= cap);
        activation::tanh(Target::default(), values);
        values.iter_mut().for_each(|value| *value *= cap);
    }
}

/// Adds the keys and values to each sequence's cache, and writes what the queries gather from that.
pub(crate) fn attend<'a>(
    config: &Config,
    reach: &Reach,
    caches: &mut [attention::Cache],
    [queries, keys, values]: [&'a [f32]; 3],
    gathered: &mut [f32],
) -> Result<()> {
    let attention = Attention::causal()
        .window(reach.window)
        .scale(config.query_scale)
        .soft_cap(config.attention_cap);
    let query_width = config.heads * config.head_dim;
    let key_width = config.kv_heads * config.head_dim;
    let tokens = queries.len() / query_width / caches.len();
    let attend_one = |sequence: usize, cache: &mut attention::Cache, out: &mut [f32]| {
        let own = |all: &'a [f32], width| {
            Rows::strided(&all[sequence * tokens * width..], [tokens, width], width)
        };
        cache.push(own(keys, key_width)?, own(values, key_width)?)?;
        attention.apply(own(queries, query_width)?, cache, RowsMut::new(out, query_width)?)
    };
    if let [cache] = caches {
        return attend_one(0, cache, gathered);
    }
    let sequences = caches.par_iter_mut().zip(gathered.par_chunks_mut(tokens * query_width));
    sequences.enumerate().try_for_each(|(sequence, (cache, out))| attend_one(sequence, cache, out))
}
