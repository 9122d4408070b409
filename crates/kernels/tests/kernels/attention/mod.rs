//! A case of attention, and its results in f64.

mod borrowed;
mod bytes;
mod cache;
mod exact;
mod misfits;
mod rotations;

use packmat_kernels::attention::{Attention, Cache, CacheType, Heads, KeysAndValues};
use packmat_kernels::{Engine, Precision, Rows, RowsMut, Target};

use crate::{gaussian, targets};

const KINDS: [CacheType; 3] = [CacheType::F32, CacheType::F16, CacheType::I8];

#[derive(Clone, Debug)]
struct Case {
    queries: usize,
    tokens: usize,
    heads: usize,
    shared_heads: usize,
    head_len: usize,
    /// Without it, values are as long as keys.
    value_len: Option<usize>,
    is_causal: bool,
    window: Option<usize>,
    is_padding: Option<Vec<bool>>,
    soft_cap: Option<f32>,
    scale: f32,
    mask: Option<Vec<f32>>,
    slopes: Option<Vec<f32>>,
    sinks: Option<Vec<f32>>,
    precision: Precision,
}

const SMALL: Case = Case {
    queries: 5,
    tokens: 70,
    heads: 3,
    shared_heads: 1,
    head_len: 16,
    is_causal: true,
    window: None,
    is_padding: None,
    soft_cap: None,
    scale: 0.25,
    value_len: None,
    mask: None,
    slopes: None,
    sinks: None,
    precision: Precision::Exact,
};

struct Operands {
    queries: Vec<f32>,
    keys: Vec<f32>,
    values: Vec<f32>,
}

fn largest(values: &[f32]) -> f64 {
    values.iter().fold(0.0, |largest, value| largest.max(value.abs().into()))
}

impl Case {
    fn value_len(&self) -> usize {
        self.value_len.unwrap_or(self.head_len)
    }

    fn operands(&self) -> Operands {
        let cached = self.tokens * self.shared_heads;
        Operands {
            queries: gaussian(self.queries * self.heads * self.head_len, 1.0, 1),
            keys: gaussian(cached * self.head_len, 2.0, 2),
            values: gaussian(cached * self.value_len(), 1.0, 3),
        }
    }

    /// It pushes one token, and then the rest.
    fn cache(&self, kind: CacheType, Operands { keys, values, .. }: &Operands) -> Cache {
        let width = self.shared_heads * self.head_len;
        let mut cache = Cache::new(kind, self.shared_heads, self.head_len).unwrap();
        for part in [0..width.min(keys.len()), width.min(keys.len())..keys.len()] {
            let [keys, values] =
                [keys, values].map(|all| Rows::new(&all[part.clone()], width).unwrap());
            cache.push(keys, values).unwrap();
        }
        cache
    }

    fn borrowed<'a>(&self, Operands { keys, values, .. }: &'a Operands) -> KeysAndValues<'a> {
        let heads = |numbers: &'a [f32], len| {
            Heads::side_by_side(Rows::new(numbers, self.shared_heads * len).unwrap(), len).unwrap()
        };
        KeysAndValues::new(heads(keys, self.head_len), heads(values, self.value_len())).unwrap()
    }

    fn attention(&self, target: Target) -> Attention<'_> {
        let plain = if self.is_causal { Attention::causal() } else { Attention::full() };
        let plain = plain.window(self.window).soft_cap(self.soft_cap).scale(self.scale);
        let mut attention = plain.precision(self.precision).target(target);
        attention = self.is_padding.as_ref().map_or(attention, |mask| attention.padding(mask));
        attention = self.slopes.as_ref().map_or(attention, |slopes| attention.alibi(slopes));
        attention = self.sinks.as_ref().map_or(attention, |sinks| attention.sinks(sinks));
        self.mask
            .as_ref()
            .map_or(attention, |mask| attention.mask(Rows::new(mask, self.tokens).unwrap()))
    }

    fn queries<'a>(&self, queries: &'a [f32]) -> Heads<'a> {
        Heads::side_by_side(Rows::new(queries, self.heads * self.head_len).unwrap(), self.head_len)
            .unwrap()
    }

    fn results<'a>(
        &self,
        target: Target,
        queries: &[f32],
        source: impl Into<KeysAndValues<'a>>,
    ) -> Vec<f32> {
        let mut out = vec![f32::NAN; queries.len() / self.head_len * self.value_len()];
        let rows = RowsMut::new(&mut out, self.heads * self.value_len()).unwrap();
        let job = self.attention(target).job(self.queries(queries), source.into(), rows);
        Engine::new().attend(&mut [job.unwrap()]);
        out
    }

    /// What is added to a score. There is none if the query does not see the token.
    fn bias(&self, query: usize, head: usize, token: usize) -> Option<f64> {
        let position = self.tokens.saturating_sub(self.queries) + query;
        let entry = self
            .mask
            .as_ref()
            .map(|mask| mask[((head * self.queries + query) * self.tokens + token) % mask.len()]);
        let sees = !(self.is_causal && token > position)
            && self.window.is_none_or(|window| token.abs_diff(position) < window)
            && self.is_padding.as_ref().is_none_or(|is_padding| !is_padding[token])
            && entry != Some(f32::NEG_INFINITY);
        let slope = self.slopes.as_ref().map(|slopes| f64::from(slopes[head]));
        sees.then(|| match entry {
            Some(entry) => f64::from(entry) * slope.unwrap_or(1.0),
            None => -(token.abs_diff(position) as f64) * slope.unwrap_or(0.0),
        })
    }

    /// Each result in f64, with a tenth of the bound of exact attention.
    fn expected(&self, Operands { queries, keys, values }: &Operands) -> Vec<[f64; 2]> {
        let mut all = Vec::new();
        for (index, query) in queries.chunks(self.head_len).enumerate() {
            let head = index % self.heads;
            let shared = head / (self.heads / self.shared_heads);
            let mut scored = Vec::new();
            let [mut most_terms, mut most_value] = [0f64; 2];
            for token in 0..self.tokens {
                let Some(bias) = self.bias(index / self.heads, head, token) else { continue };
                let place = token * self.shared_heads + shared;
                let value = &values[place * self.value_len()..][..self.value_len()];
                let terms = query.iter().zip(&keys[place * self.head_len..]);
                let terms =
                    terms.map(|(&q, &k)| f64::from(q) * f64::from(k) * f64::from(self.scale));
                let score: f64 = terms.clone().sum();
                let cap = self.soft_cap.map(f64::from);
                scored.push((cap.map_or(score, |cap| cap * (score / cap).tanh()) + bias, value));
                most_terms = most_terms.max(terms.map(f64::abs).sum::<f64>() + bias.abs());
                most_value = most_value.max(largest(value));
            }
            scored.extend(self.sinks.as_ref().map(|sinks| (f64::from(sinks[head]), &[][..])));
            let top = scored.iter().map(|(score, _)| *score).fold(f64::MIN, f64::max);
            let mut sums = vec![0.0; self.value_len()];
            let mut total = 0.0;
            for (score, value) in scored {
                let share = (score - top).exp();
                sums.iter_mut()
                    .zip(value)
                    .for_each(|(sum, &value)| *sum += share * f64::from(value));
                total += share;
            }
            let bound = (1e-5 + 4e-6 * most_terms) * most_value;
            all.extend(sums.iter().map(|sum| [if total > 0.0 { sum / total } else { 0.0 }, bound]));
        }
        all
    }

    /// On caches of these kinds, and on the operands as they lie.
    #[track_caller]
    fn check_with(&self, operands: &Operands, kinds: &[CacheType]) {
        let caches = Vec::from_iter(kinds.iter().map(|&kind| self.cache(kind, operands)));
        self.check_on(
            operands,
            caches.iter().map(KeysAndValues::from).chain([self.borrowed(operands)]),
        );
    }

    /// Each source holds the keys and values of `operands`.
    #[track_caller]
    fn check_on<'a>(
        &self,
        operands: &Operands,
        sources: impl IntoIterator<Item = KeysAndValues<'a>>,
    ) {
        let expected = self.expected(operands);
        for (source, target) in
            sources.into_iter().flat_map(|source| targets().map(move |target| (source, target)))
        {
            let got = self.results(target, &operands.queries, source);
            assert_eq!(got.len(), expected.len());
            for (index, (&got, [expected, bound])) in got.iter().zip(&expected).enumerate() {
                let error = (f64::from(got) - expected).abs();
                assert!(
                    error <= *bound,
                    "{self:?}, {source:?} on {target}: {got} at {index}, not {expected}"
                );
            }
        }
    }

    /// With keys and values that every type of cache holds without loss.
    #[track_caller]
    fn check(&self) {
        let mut operands = self.operands();
        for all in [&mut operands.keys, &mut operands.values] {
            for (index, head) in all.chunks_mut(self.head_len).enumerate() {
                let top = (1 + index % 3) as f32;
                head.iter_mut().for_each(|value| *value = top * value.round().clamp(-1.0, 1.0));
            }
        }
        self.check_with(&operands, &KINDS);
    }
}
