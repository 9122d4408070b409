//! Attention over a cache of keys and values. Both of its products are packmat's too.

use std::ops::Range;

use anyhow::Result;
use packmat_kernels::{Product, Target, activation};
use packmat_tensor::Matrix;
use rayon::prelude::*;

use packmat_formats::transformer::{Config, Pairs, Rope};

/// Tokens attend in groups of this many, and rows of scores are padded to a multiple of it.
const GROUP: usize = 64;

/// The keys and values of one head of one sequence.
#[derive(Clone, Default)]
pub(crate) struct Head {
    /// A row for each position.
    keys: Vec<f32>,
    /// A row of `capacity` for each dimension, since a product's weights are rows.
    values: Vec<f32>,
    capacity: usize,
}

/// What some sequences of the same length have read so far.
pub(crate) struct Cache {
    layers: Vec<Vec<Head>>,
    sequences: usize,
    len: usize,
}

impl Cache {
    pub(crate) fn new(config: &Config, sequences: usize) -> Self {
        Self { layers: vec![Head::all(config, sequences); config.layers.len()], sequences, len: 0 }
    }

    /// The memory that each token of each sequence takes.
    pub(crate) fn bytes_per_token(config: &Config) -> usize {
        config.layers.len() * config.kv_heads * config.head_dim * 2 * size_of::<f32>()
    }

    /// The positions of the next `tokens`, which the sequences share equally.
    pub(crate) fn advance(&mut self, tokens: usize) -> Range<usize> {
        let start = self.len;
        self.len += tokens / self.sequences;
        start..self.len
    }

    pub(crate) fn layers(&mut self) -> &mut [Vec<Head>] {
        &mut self.layers
    }
}

/// Rotary position embeddings for some positions. Layers with the same settings share their angles.
pub(crate) struct Rotations {
    pub(crate) positions: Range<usize>,
    head_dim: usize,
    pairs: Pairs,
    rope: Option<Rope>,
    sines_and_cosines: Vec<(f32, f32)>,
}

impl Rotations {
    pub(crate) fn new(positions: Range<usize>, config: &Config) -> Self {
        let Config { head_dim, pairs, .. } = *config;
        Self { positions, head_dim, pairs, rope: None, sines_and_cosines: Vec::new() }
    }

    pub(crate) fn apply(&mut self, rope: &Rope, x: &mut [f32], heads: usize) {
        self.turn(rope, x, heads, 1.0);
    }

    /// The transpose of [`apply`](Self::apply), which takes a gradient back through it.
    pub(crate) fn undo(&mut self, rope: &Rope, x: &mut [f32], heads: usize) {
        self.turn(rope, x, heads, -1.0);
    }

    fn prepare(&mut self, rope: &Rope) {
        let frequencies = rope.frequencies(self.head_dim);
        let gain = rope.gain();
        let angles = self
            .positions
            .clone()
            .flat_map(|at| frequencies.iter().map(move |frequency| at as f64 * frequency));
        self.sines_and_cosines = angles
            .map(|angle| ((gain * angle.sin()) as f32, (gain * angle.cos()) as f32))
            .collect();
        self.rope = Some(rope.clone());
    }

    fn turn(&mut self, rope: &Rope, x: &mut [f32], heads: usize, direction: f32) {
        if self.rope.as_ref() != Some(rope) {
            self.prepare(rope);
        }
        let half = self.head_dim / 2;
        let turn_pair = |((a, b), (sin, cos)): ((&mut f32, &mut f32), &(f32, f32))| {
            let sin = direction * sin;
            (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
        };
        for (token, rotations) in
            x.chunks_mut(heads * self.head_dim).zip(self.sines_and_cosines.chunks(half).cycle())
        {
            for head in token.chunks_mut(self.head_dim) {
                match self.pairs {
                    Pairs::Halves => {
                        let (first, second) = head.split_at_mut(half);
                        first.iter_mut().zip(second).zip(rotations).for_each(turn_pair);
                    }
                    Pairs::Neighbours => {
                        let pairs = head.as_chunks_mut().0.iter_mut().map(|[a, b]| (a, b));
                        pairs.zip(rotations).for_each(turn_pair);
                    }
                }
            }
        }
    }
}

pub(crate) fn soft_cap(values: &mut [f32], cap: Option<f32>) {
    if let Some(cap) = cap {
        values.iter_mut().for_each(|value| *value /= cap);
        activation::tanh(Target::default(), values);
        values.iter_mut().for_each(|value| *value *= cap);
    }
}

/// Adds the keys and values to `heads`, and gives what the queries gather from those.
pub(crate) fn attend(
    config: &Config,
    window: Option<usize>,
    heads: &mut [Head],
    positions: Range<usize>,
    inputs: [&[f32]; 3],
) -> Result<Vec<f32>> {
    let ([queries, keys, values], dim, count) = (inputs, config.head_dim, positions.len());
    // The queries that share a head of keys and values stand side by side.
    let width = config.heads / config.kv_heads * dim;
    let slots = |head: usize| {
        (0..count).map(move |token| {
            (head / config.kv_heads * count + token) * config.kv_heads + head % config.kv_heads
        })
    };
    let gather = |(index, head): (usize, &mut Head)| {
        let mut own_queries = Vec::with_capacity(count * width);
        for slot in slots(index) {
            head.push(&keys[slot * dim..][..dim], &values[slot * dim..][..dim]);
            own_queries.extend(&queries[slot * width..][..width]);
        }
        let mut gathered = vec![0.0; own_queries.len()];
        for (group, (queries, out)) in
            own_queries.chunks(GROUP * width).zip(gathered.chunks_mut(GROUP * width)).enumerate()
        {
            let first = positions.start + group * GROUP;
            head.attend(config, window, first..first + queries.len() / width, queries, out)?;
        }
        Ok(gathered)
    };
    let results: Vec<Vec<f32>> =
        heads.par_iter_mut().enumerate().map(gather).collect::<Result<_>>()?;
    let mut out = vec![0.0; queries.len()];
    for (index, gathered) in results.iter().enumerate() {
        slots(index)
            .zip(gathered.chunks(width))
            .for_each(|(slot, row)| out[slot * width..][..width].copy_from_slice(row));
    }
    Ok(out)
}

impl Head {
    /// Those of one layer, before it has read anything.
    pub(crate) fn all(config: &Config, sequences: usize) -> Vec<Self> {
        vec![Self::default(); sequences * config.kv_heads]
    }

    fn push(&mut self, key: &[f32], value: &[f32]) {
        let position = self.keys.len() / key.len();
        if position == self.capacity {
            let capacity = (2 * self.capacity).max(GROUP);
            let mut grown = vec![0.0; value.len() * capacity];
            grown
                .chunks_mut(capacity)
                .zip(self.values.chunks(position.max(1)))
                .for_each(|(new, old)| new[..position].copy_from_slice(old));
            (self.values, self.capacity) = (grown, capacity);
        }
        self.keys.extend(key);
        self.values
            .chunks_mut(self.capacity)
            .zip(value)
            .for_each(|(row, &value)| row[position] = value);
    }

    fn attend(
        &self,
        config: &Config,
        window: Option<usize>,
        positions: Range<usize>,
        queries: &[f32],
        out: &mut [f32],
    ) -> Result<()> {
        let (dim, earliest) = (config.head_dim, |position: usize| {
            (position + 1).saturating_sub(window.unwrap_or(usize::MAX))
        });
        let seen = earliest(positions.start) / GROUP * GROUP..positions.end;
        let (rows, padded) = (queries.len() / dim, seen.len().next_multiple_of(GROUP));
        let keys = Matrix::new(&self.keys[seen.start * dim..seen.end * dim], seen.len(), dim)?;
        let mut scores = vec![0.0; rows * seen.len()];
        Product::new(keys.scaled(config.query_scale)).apply(queries, &mut scores)?;
        soft_cap(&mut scores, config.attention_cap);

        let mut shares = vec![0.0; rows * padded];
        for (row, (scores, shares)) in
            scores.chunks(seen.len()).zip(shares.chunks_mut(padded)).enumerate()
        {
            let position = positions.start + row / (rows / positions.len());
            let visible = earliest(position) - seen.start..position + 1 - seen.start;
            shares[visible.clone()].copy_from_slice(&scores[visible.clone()]);
            activation::softmax(Target::default(), &mut shares[visible]);
        }
        Ok(Product::new(Matrix::strided(&self.values[seen.start..], dim, padded, self.capacity)?)
            .apply(&shares, out)?)
    }
}
