//! Exact attention meets its bound.

use packmat_kernels::attention::{Attention, Cache, CacheType};
use packmat_kernels::{Precision, Rows, RowsMut, Target};

use super::{Case, KINDS, Operands, SMALL};
use crate::{in_pool, targets};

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
fn additive_masks_slopes_and_sinks_match_f64() {
    let entries: [fn(usize, usize) -> f32; 4] = [
        |row, token| if (row..200 + row).contains(&token) { 0.0 } else { f32::NEG_INFINITY },
        |row, token| if token / 70 % 2 == row % 2 { 0.0 } else { f32::NEG_INFINITY },
        |row, token| if row == 1 { f32::NEG_INFINITY } else { ((row * token) % 7) as f32 - 5.0 },
        |_, _| f32::NEG_INFINITY,
    ];
    for queries in [2, 9] {
        let plain = Case { queries, tokens: 270, is_causal: queries == 2, ..SMALL };
        let slopes = Some(vec![0.5, 0.0, 0.01]);
        let sinks = Some(vec![3.0, f32::NEG_INFINITY, -2.0]);
        Case { slopes: slopes.clone(), sinks: sinks.clone(), ..plain.clone() }.check();
        for (entry, rows) in entries.into_iter().zip([queries, 3 * queries, queries, queries]) {
            let mask = Some(Vec::from_iter((0..rows * 270).map(|at| entry(at / 270, at % 270))));
            Case { mask: mask.clone(), ..plain.clone() }.check();
            Case {
                mask,
                slopes: slopes.clone(),
                sinks: sinks.clone(),
                soft_cap: Some(2.0),
                ..plain.clone()
            }
            .check();
        }
    }
}

#[test]
fn segments_of_a_long_context_match_f64_on_any_number_of_threads() {
    let case = Case {
        queries: 2,
        tokens: 1700,
        window: Some(1600),
        head_len: 32,
        sinks: Some(vec![5.0; 3]),
        ..SMALL
    };
    case.check();
    let operands = case.operands();
    let cache = case.cache(CacheType::I8, &operands);
    let [one, several] = [1, 3].map(|threads| {
        in_pool(threads, || case.results(Target::default(), &operands.queries, &cache))
    });
    assert_eq!(one, several);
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
fn a_token_that_is_not_finite_spoils_only_the_queries_that_see_it() {
    const TOKEN: usize = 60;
    let entry = |at: usize| {
        if at % 70 == TOKEN && (at / 70).is_multiple_of(2) { f32::NEG_INFINITY } else { 0.0 }
    };
    for (queries, precision) in
        [(2, Precision::Exact), (20, Precision::Exact), (20, Precision::Int8)]
    {
        let case = Case {
            queries,
            precision,
            mask: Some(Vec::from_iter((0..queries * 70).map(entry))),
            ..SMALL
        };
        let mut operands = case.operands();
        let expected = case.expected(&operands);
        operands.keys[16 * TOKEN] = f32::NAN;
        operands.values[16 * TOKEN] = f32::INFINITY;
        let cache = case.cache(CacheType::F16, &operands);
        for (source, target) in targets()
            .flat_map(|target| [((&cache).into(), target), (case.borrowed(&operands), target)])
        {
            let got = case.results(target, &operands.queries, source);
            for (index, (&got, [expected, _])) in got.iter().zip(&expected).enumerate() {
                let sees = case.bias(index / 48, 0, TOKEN).is_some();
                assert!(
                    if sees { got.is_nan() } else { (f64::from(got) - expected).abs() < 0.01 },
                    "{source:?} on {target}: {got} at {index}"
                );
            }
        }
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
