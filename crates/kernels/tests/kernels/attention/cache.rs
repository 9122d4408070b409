//! What a cache loses, and what it forgets.

use packmat_kernels::attention::{Attention, Cache, CacheType};
use packmat_kernels::{Precision, Rows, RowsMut, Target};

use super::{Case, KINDS, Operands, SMALL, largest};
use crate::{gaussian, relative_rms, targets};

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
fn a_cache_with_a_window_gives_the_same_results_and_forgets_the_rest() {
    let case = Case { tokens: 500, window: Some(70), precision: Precision::Int8, ..SMALL };
    let Operands { queries, keys, values } = Case { queries: 500, ..case.clone() }.operands();
    for kind in KINDS {
        let whole = Cache::new(kind, 1, 16).unwrap();
        let mut caches = [whole.clone().window(70), whole];
        // Each forgets some tokens and then reads others.
        for tokens in [0..1, 1..200, 200..201, 201..330, 325..326, 326..400, 400..401, 0..100] {
            let [windowed, whole] = caches.each_mut().map(|cache| {
                let [keys, values] = [&keys, &values]
                    .map(|all| Rows::new(&all[16 * tokens.start..16 * tokens.end], 16).unwrap());
                cache.truncate(tokens.start);
                cache.push(keys, values).unwrap();
                case.results(
                    Target::default(),
                    &queries[48 * tokens.start..48 * tokens.end],
                    &*cache,
                )
            });
            assert_eq!(windowed, whole, "{kind:?} at {tokens:?}");
        }

        let [cache, _] = &mut caches;
        let many = Rows::new(&keys, 16).unwrap();
        (0..2).for_each(|_| cache.push(many, many).unwrap());
        cache.truncate(550);
        let mut out = [0.0; 16];
        let result = Attention::causal().window(70).apply(
            Rows::new(&[0.0; 16], 16).unwrap(),
            cache,
            RowsMut::new(&mut out, 16).unwrap(),
        );
        assert!(result.unwrap_err().to_string().contains(
            "sees token 480, but the cache has a window and holds only those from 512 on"
        ));
    }
}
