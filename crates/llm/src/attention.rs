//! Attention for several sequences at once, with the settings of a model's config.

use std::ops::Range;

use packmat_formats::transformer::{Config, Reach, Rope, RopePairs};
use packmat_kernels::attention::{self, Attention, CacheType, Heads, Pairs, Rotations};
use packmat_kernels::{Engine, Precision, Rows, RowsMut, Target, activation};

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

    /// About the memory that each token of each sequence takes.
    pub(crate) fn bytes_per_token_in_i8(config: &Config) -> usize {
        config.layers.len() * config.kv_heads * 2 * (config.head_dim + size_of::<f32>())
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
    direction: Direction,
    rotations: Vec<(Rope, Rotations)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    Forwards,
    Backwards,
}

impl<'a> Positions<'a> {
    pub(crate) fn new(config: &'a Config, range: Range<usize>) -> Self {
        Self { config, range, direction: Direction::Forwards, rotations: Vec::new() }
    }

    /// These take a gradient back through the rotations.
    pub(crate) fn backwards(config: &'a Config, range: Range<usize>) -> Self {
        Self { direction: Direction::Backwards, ..Self::new(config, range) }
    }

    pub(crate) fn rotations(&mut self, rope: &Rope) -> Result<Turns<'_>> {
        let known = self.rotations.iter().position(|(known, _)| known == rope);
        if known.is_none() {
            self.rotations.push((rope.clone(), self.rotations_for(rope)?));
        }
        let (_, rotations) = &self.rotations[known.unwrap_or(self.rotations.len() - 1)];
        Ok(Turns { rotations, tokens: self.range.len(), head_len: self.config.head_dim })
    }

    fn rotations_for(&self, rope: &Rope) -> Result<Rotations> {
        let pairs = match self.config.pairs {
            RopePairs::Halves => Pairs::Halves,
            RopePairs::Neighbours => Pairs::Neighbours,
        };
        let mut frequencies = rope.frequencies(self.config.head_dim);
        if self.direction == Direction::Backwards {
            frequencies.iter_mut().for_each(|frequency| *frequency = -*frequency);
        }
        Ok(Rotations::new(pairs, &frequencies, self.range.clone())?.scaled(rope.gain() as f32))
    }
}

/// The rotations of one layer, for any number of sequences.
#[derive(Clone, Copy)]
pub(crate) struct Turns<'a> {
    rotations: &'a Rotations,
    tokens: usize,
    head_len: usize,
}

impl Turns<'_> {
    /// `x` has `heads` heads for each position of each sequence.
    pub(crate) fn apply(self, x: &mut [f32], heads: usize) -> Result<()> {
        let width = heads * self.head_len;
        for sequence in x.chunks_mut(self.tokens * width) {
            self.rotations.apply(
                Target::default(),
                RowsMut::new(sequence, width)?,
                self.head_len,
            )?;
        }
        Ok(())
    }
}

pub(crate) fn soft_cap(values: &mut [f32], cap: Option<f32>) {
    if let Some(cap) = cap {
        values.iter_mut().for_each(|value| *value /= cap);
        activation::tanh(Target::default(), values);
        values.iter_mut().for_each(|value| *value *= cap);
    }
}

/// Adds each sequence's keys and values to its cache.
pub(crate) fn remember(
    config: &Config,
    caches: &mut [attention::Cache],
    keys: &[f32],
    values: &[f32],
) -> Result<()> {
    let width = config.kv_heads * config.head_dim;
    let len = keys.len() / caches.len();
    for ((cache, keys), values) in caches.iter_mut().zip(keys.chunks(len)).zip(values.chunks(len)) {
        cache.push(Rows::new(keys, width)?, Rows::new(values, width)?)?;
    }
    Ok(())
}

/// Writes what each sequence's queries gather from its cache.
pub(crate) fn attend(
    config: &Config,
    reach: &Reach,
    precision: Precision,
    caches: &[attention::Cache],
    queries: &[f32],
    gathered: &mut [f32],
) -> Result<()> {
    let attention = Attention::causal()
        .window(reach.window)
        .scale(config.query_scale)
        .soft_cap(config.attention_cap)
        .precision(precision);
    let width = config.heads * config.head_dim;
    let len = queries.len() / caches.len();
    let sequences = caches.iter().zip(queries.chunks(len)).zip(gathered.chunks_mut(len));
    let jobs = sequences.map(|((cache, queries), gathered)| {
        let queries = Heads::side_by_side(Rows::new(queries, width)?, config.head_dim)?;
        attention.job(queries, cache, RowsMut::new(gathered, width)?)
    });
    Engine::new().attend(&mut jobs.collect::<Result<Vec<_>>>()?);
    Ok(())
}
