use packmat_kernels::attention::{Attention, Cache, CacheType, Pairs, Rotations};
use packmat_kernels::{Error, Rows, RowsMut, Target};

use crate::{gaussian, in_pool, relative_rms, targets};

const KINDS: [CacheType; 3] = [CacheType::F32, CacheType::F16, CacheType::I8];

#[derive(Clone, Debug)]
struct Case {
    queries: usize,
    tokens: usize,
    heads: usize,
    shared_heads: usize,
    head_len: usize,
    is_causal: bool,
    window: Option<usize>,
    is_padding: Option<Vec<bool>>,
    soft_cap: Option<f32>,
    scale: f32,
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
    fn operands(&self) -> Operands {
        let cached = self.tokens * self.shared_heads * self.head_len;
        Operands {
            queries: gaussian(self.queries * self.heads * self.head_len, 1.0, 1),
            keys: gaussian(cached, 2.0, 2),
            values: gaussian(cached, 1.0, 3),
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

    fn results(&self, target: Target, queries: &[f32], cache: &Cache) -> Vec<f32> {
        let plain = if self.is_causal { Attention::causal() } else { Attention::full() };
        let attention =
            plain.window(self.window).soft_cap(self.soft_cap).scale(self.scale).target(target);
        let attention = self.is_padding.as_ref().map_or(attention, |mask| attention.padding(mask));
        let width = self.heads * self.head_len;
        let mut out = vec![f32::NAN; queries.len()];
        let rows = RowsMut::new(&mut out, width).unwrap();
        attention.apply(Rows::new(queries, width).unwrap(), cache, rows).unwrap();
        out
    }

    fn sees(&self, query: usize, token: usize) -> bool {
        let position = (self.tokens + query).saturating_sub(self.queries);
        !(self.is_causal && token > position)
            && self.window.is_none_or(|window| token.abs_diff(position) < window)
            && self.is_padding.as_ref().is_none_or(|is_padding| !is_padding[token])
    }

    /// Each result in f64, with a tenth of its documented bound.
    fn expected(&self, Operands { queries, keys, values }: &Operands) -> Vec<[f64; 2]> {
        let mut all = Vec::new();
        for (index, query) in queries.chunks(self.head_len).enumerate() {
            let shared = index % self.heads / (self.heads / self.shared_heads);
            let mut sums = vec![0.0; self.head_len];
            let [mut total, mut most_terms, mut most_value] = [0f64; 3];
            for token in (0..self.tokens).filter(|&token| self.sees(index / self.heads, token)) {
                let start = (token * self.shared_heads + shared) * self.head_len;
                let value = &values[start..][..self.head_len];
                let terms = query.iter().zip(&keys[start..]);
                let terms =
                    terms.map(|(&q, &k)| f64::from(q) * f64::from(k) * f64::from(self.scale));
                let score: f64 = terms.clone().sum();
                let cap = self.soft_cap.map(f64::from);
                let share = cap.map_or(score, |cap| cap * (score / cap).tanh()).exp();
                sums.iter_mut()
                    .zip(value)
                    .for_each(|(sum, &value)| *sum += share * f64::from(value));
                total += share;
                most_terms = most_terms.max(terms.map(f64::abs).sum());
                most_value = most_value.max(largest(value));
            }
            let bound = (1e-5 + 4e-6 * most_terms) * most_value;
            all.extend(sums.iter().map(|sum| [if total > 0.0 { sum / total } else { 0.0 }, bound]));
        }
        all
    }

    #[track_caller]
    fn check_with(&self, operands: &Operands, kinds: &[CacheType]) {
        let expected = self.expected(operands);
        for (&kind, target) in
            kinds.iter().flat_map(|kind| targets().map(move |target| (kind, target)))
        {
            let got = self.results(target, &operands.queries, &self.cache(kind, operands));
            for (index, (&got, [expected, bound])) in got.iter().zip(&expected).enumerate() {
                let error = (f64::from(got) - expected).abs();
                assert!(
                    error <= *bound,
                    "{self:?}, {kind:?} on {target}: {got} at {index}, not {expected}"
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

#[test]
fn every_shape_of_heads_matches_f64() {
    for [heads, shared_heads, head_len] in
        [[1, 1, 1], [2, 2, 32], [4, 1, 7], [6, 2, 64], [7, 1, 80], [2, 1, 256]]
    {
        for [queries, tokens] in [[1, 1], [1, 65], [4, 4], [9, 70]] {
            let case = Case { heads, shared_heads, head_len, queries, tokens, ..SMALL };
            case.check();
            case.check_with(&case.operands(), &[CacheType::F32]);
        }
    }
}

#[test]
fn every_mask_matches_f64() {
    let padded = |is_padding: fn(usize) -> bool| Some(Vec::from_iter((0..270).map(is_padding)));
    let long = Case { queries: 19, tokens: 270, head_len: 8, ..SMALL };
    for is_causal in [true, false] {
        for window in [None, Some(1), Some(9), Some(200), Some(usize::MAX)] {
            Case { is_causal, window, ..long.clone() }.check();
        }
        for is_padding in [
            padded(|at| at < 255),
            padded(|at| at > 40),
            padded(|at| at % 50 < 3),
            padded(|_| true),
        ] {
            Case { is_causal, is_padding, ..long.clone() }.check();
        }
    }
    Case { soft_cap: Some(1.5), window: Some(30), is_padding: padded(|at| at % 2 == 0), ..long }
        .check();
    for tokens in [0, 2] {
        Case { is_causal: false, tokens, ..SMALL }.check();
    }
}

#[test]
fn large_scores_match_f64() {
    let case = Case { scale: 5.0, tokens: 600, queries: 2, ..SMALL };
    case.check_with(&case.operands(), &[CacheType::F32]);
}

#[test]
#[ignore = "slow"]
fn the_bound_holds_at_its_limits() {
    for scale in [0.0, 0.0625] {
        let case = Case { scale, tokens: 32_768, head_len: 256, queries: 1, ..SMALL };
        let mut operands = case.operands();
        case.check_with(&operands, &[CacheType::F32]);
        // Equal terms round alike, and so add up to the largest error.
        for value in [0.1, 0.7, 1.9] {
            operands.values.fill(value);
            case.check_with(&operands, &[CacheType::F32]);
        }
    }
}

#[test]
fn narrow_caches_lose_what_they_say_at_any_magnitude() {
    // With a window of 1, each result is a value as the cache holds it.
    let case = Case { queries: 70, heads: 1, head_len: 40, window: Some(1), ..SMALL };
    for (kind, bound) in [(CacheType::F16, 1.0 / 2000.0), (CacheType::I8, 1.0 / 250.0)] {
        for magnitude in [0.0, 1e-25, 1.0, 1e30] {
            let values = gaussian(case.tokens * case.head_len, magnitude, 4);
            let operands = Operands { values, ..case.operands() };
            let held =
                case.results(Target::default(), &operands.queries, &case.cache(kind, &operands));
            for (held, given) in
                held.chunks(case.head_len).zip(operands.values.chunks(case.head_len))
            {
                let errors = Vec::from_iter(held.iter().zip(given).map(|(a, b)| a - b));
                assert!(
                    errors.iter().all(|error| f64::from(error.abs()) <= bound * largest(given)),
                    "{kind:?} at {magnitude}"
                );
            }
        }
    }
}

#[test]
fn large_biases_leave_a_cache_of_bytes_its_usual_error() {
    let case = Case { tokens: 150, head_len: 32, scale: 0.1, ..SMALL };
    let error_on = |target, operands: &Operands, cache: &Cache| {
        let expected = case.expected(operands).into_iter().map(|[value, _]| value);
        // The biased channel of the values would hide the others' error.
        let pairs = case.results(target, &operands.queries, cache).into_iter().zip(expected);
        let ordinary = pairs.enumerate().filter(|(index, _)| index % 32 != 9).map(|(_, pair)| pair);
        let (got, expected): (Vec<f32>, Vec<f64>) = ordinary.unzip();
        relative_rms(&got, &expected)
    };
    let plain = case.operands();
    let mut biased = case.operands();
    for (token, (key, value)) in
        biased.keys.chunks_mut(32).zip(biased.values.chunks_mut(32)).enumerate()
    {
        // One bias stays, and one turns between two channels as under RoPE.
        let (sine, cosine) = (token as f32 / 3000.0).sin_cos();
        key[7] += 200.0;
        key[2] += 400.0 * cosine;
        key[18] += 400.0 * sine;
        value[9] -= 300.0;
        // Half of all the channels have one.
        key[19..].iter_mut().for_each(|number| *number -= 150.0);
    }
    // The cache has held other outliers before.
    let mut cache = case.cache(CacheType::I8, &plain);
    let others = Vec::from_iter((0..150 * 32).map(|index| if index % 33 == 0 { 1e4 } else { 1.0 }));
    for (keys, values) in [(&others, &others), (&biased.keys, &biased.values)] {
        cache.truncate(0);
        cache.push(Rows::new(keys, 32).unwrap(), Rows::new(values, 32).unwrap()).unwrap();
    }
    for target in targets() {
        let usual = error_on(target, &plain, &case.cache(CacheType::I8, &plain));
        let error = error_on(target, &biased, &cache);
        assert!(usual < 0.02 && error < 2.0 * usual, "{target}: {error} against {usual}");
    }
}

#[test]
fn padding_and_forgotten_tokens_may_hold_anything_but_seen_ones_spread_nan() {
    let is_padding = Some(Vec::from_iter((0..SMALL.tokens).map(|at| at == 9)));
    let case = Case { is_padding, ..SMALL };
    for (kind, target) in KINDS.iter().flat_map(|&kind| targets().map(move |target| (kind, target)))
    {
        let mut operands = case.operands();
        let expected = case.results(target, &operands.queries, &case.cache(kind, &operands));
        operands.keys[9 * case.head_len] = f32::NAN;
        operands.values[9 * case.head_len] = f32::INFINITY;
        let mut cache = case.cache(kind, &operands);
        let nonsense = Rows::new(&[f32::NAN; 160], case.head_len).unwrap();
        cache.push(nonsense, nonsense).unwrap();
        cache.truncate(case.tokens);
        assert_eq!(case.results(target, &operands.queries, &cache.clone()), expected);
        assert!(
            SMALL.results(target, &operands.queries, &cache).iter().all(|value| value.is_nan())
        );
    }
}

#[test]
fn results_depend_neither_on_threads_nor_on_how_tokens_arrive() {
    let case = Case {
        queries: 30,
        tokens: 280,
        heads: 9,
        shared_heads: 3,
        head_len: 8,
        window: Some(270),
        ..SMALL
    };
    let operands = case.operands();
    let mut cache = case.cache(CacheType::F16, &operands);
    let on_threads =
        |threads| in_pool(threads, || case.results(Target::default(), &operands.queries, &cache));
    let expected = on_threads(1);
    assert_eq!(on_threads(2), expected);
    assert_eq!(on_threads(5), expected);

    let width = case.heads * case.head_len;
    for (query, expected) in operands.queries.chunks(width).zip(expected.chunks(width)).rev() {
        assert_eq!(case.results(Target::default(), query, &cache), expected);
        cache.truncate(cache.len() - 1);
    }
}

#[test]
fn strided_operands_and_the_usual_scale() {
    let case = Case { queries: 70, heads: 1, ..SMALL };
    let operands = case.operands();
    let Operands { queries, keys, values } = &operands;
    let token = |at: usize| [queries, keys, values].map(|all| &all[16 * at..][..16]).concat();
    let together = Vec::from_iter((0..70).flat_map(token));
    let part = |index: usize| {
        Rows::new(&together, 48).unwrap().columns(16 * index..16 * index + 16).unwrap()
    };

    let mut cache = Cache::new(CacheType::F32, 1, 16).unwrap();
    cache.push(part(1), part(2)).unwrap();
    let mut out = vec![7.0; 70 * 20];
    let rows = RowsMut::new(&mut out, 20).unwrap().columns(3..19).unwrap();
    Attention::causal().apply(part(0), &cache, rows).unwrap();
    let expected = case.results(Target::default(), queries, &case.cache(CacheType::F32, &operands));
    for (row, expected) in out.chunks(20).zip(expected.chunks(16)) {
        assert_eq!(row, [&[7.0; 3], expected, &[7.0]].concat());
    }
}

#[test]
fn misfits_are_named() {
    #[track_caller]
    fn fails<T: std::fmt::Debug>(result: Result<T, Error>, cause: &str) {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    let rows = |count: usize, width: usize| Rows::new(&[0.0; 64][..count * width], width).unwrap();
    fails(Cache::new(CacheType::F32, 0, 8), "not 0 of 8");
    fails(Cache::new(CacheType::F32, 1, usize::MAX), "1 to 1024 numbers");
    let mut cache = Cache::new(CacheType::I8, 2, 4).unwrap();
    fails(cache.push(rows(1, 4), rows(1, 4)), "the keys is [1, 4], but must be [1, 8]");
    fails(cache.push(rows(1, 8), rows(2, 8)), "the values is [2, 8], but must be [1, 8]");
    cache.push(rows(1, 8), rows(1, 8)).unwrap();

    let attend = |attention: Attention<'_>, [count, width]: [usize; 2], out_len: usize| {
        attention.apply(rows(count, width), &cache, RowsMut::new(&mut vec![0.0; out_len], width)?)
    };
    fails(attend(Attention::full(), [1, 12], 12), "no multiple of the cache's 2 heads of 4");
    fails(attend(Attention::full(), [1, 8], 16), "the output is [2, 8]");
    fails(attend(Attention::causal(), [2, 8], 16), "push their keys and values first");
    fails(attend(Attention::full().padding(&[]), [1, 8], 8), "the padding has 0 values");
    for cap in [0.0, 1e-40, f32::MAX, f32::NAN] {
        fails(attend(Attention::full().soft_cap(cap), [1, 8], 8), "from 1e-10 to 1e10");
    }
    fails(attend(Attention::full().window(0), [1, 8], 8), "a window of 0");
    fails(attend(Attention::full().scale(f32::NAN), [1, 8], 8), "the scale NaN");
    attend(Attention::causal(), [0, 8], 0).unwrap();

    let rotations = Rotations::new(Pairs::Halves, &[1.0; 2], 0..1).unwrap();
    let turn = |len: usize, width: usize, head_len: usize| {
        rotations.apply(Target::default(), RowsMut::new(&mut vec![0.0; len], width)?, head_len)
    };
    fails(turn(8, 4, 4), "must be [1, 4]");
    fails(turn(6, 6, 4), "not whole heads of 4");
    fails(turn(6, 6, 3), "has no room for 2 pairs");
    let of_base = |base| Rotations::new(Pairs::Halves, &Rotations::frequencies(base, 4), 0..1);
    fails(of_base(0.0).map(drop), "the frequency inf");
    fails(Rotations::new(Pairs::Halves, &[1.0], 0..usize::MAX).map(drop), "memory");
}

#[test]
fn rotations_meet_their_bound() {
    const HEADS: usize = 2;
    let positions = (1 << 24) - 3..1 << 24;
    for [head_len, turned] in [[2, 2], [64, 64], [81, 38]] {
        let x = gaussian(positions.len() * HEADS * head_len, 1.0, 1);
        for pairs in [Pairs::Halves, Pairs::Neighbours] {
            let mut expected = Vec::from_iter(x.iter().map(|&x| [f64::from(x), 0.0]));
            for (index, head) in expected.chunks_mut(head_len).enumerate() {
                for pair in 0..turned / 2 {
                    let position = (positions.start + index / HEADS) as f64;
                    let angle = position / 1e4f64.powf(pair as f64 / (turned / 2) as f64);
                    let [i, j] = if pairs == Pairs::Halves {
                        [pair, pair + turned / 2]
                    } else {
                        [2 * pair, 2 * pair + 1]
                    };
                    let [a, b] = [-2.0 * head[i][0], -2.0 * head[j][0]];
                    let bound = 2e-7 * a.hypot(b);
                    head[i] = [a * angle.cos() - b * angle.sin(), bound];
                    head[j] = [b * angle.cos() + a * angle.sin(), bound];
                }
            }
            let rotations =
                Rotations::new(pairs, &Rotations::frequencies(1e4, turned), positions.clone())
                    .unwrap()
                    .scaled(-2.0);
            for target in targets() {
                let mut got = x.clone();
                rotations
                    .apply(target, RowsMut::new(&mut got, HEADS * head_len).unwrap(), head_len)
                    .unwrap();
                for (&got, [expected, bound]) in got.iter().zip(&expected) {
                    assert!((f64::from(got) - expected).abs() <= *bound, "{pairs:?} on {target}");
                }
            }
        }
    }
}
