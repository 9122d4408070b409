//! Attention in bytes errs as little as it says, on operands that defeat simpler schemes too.

use packmat_kernels::attention::{CacheType, KeysAndValues};
use packmat_kernels::{Precision, Rows};

use super::{Case, KINDS, Operands, SMALL};
use crate::{relative_rms, targets};

/// Its scores have a standard deviation of 2.
const ROUNDED: Case = Case {
    queries: 17,
    tokens: 150,
    head_len: 64,
    scale: 0.125,
    precision: Precision::Int8,
    ..SMALL
};
/// The relative RMS error that the documentation gives.
const USUAL_ERROR: f64 = 0.03;

impl Case {
    /// One for each target.
    fn errors(&self, operands: &Operands, source: KeysAndValues<'_>) -> Vec<f64> {
        let expected = Vec::from_iter(self.expected(operands).into_iter().map(|[value, _]| value));
        Vec::from_iter(targets().map(|target| {
            relative_rms(&self.results(target, &operands.queries, source), &expected)
        }))
    }

    /// The least error of any target. All must be within the usual one.
    #[track_caller]
    fn check_rounded<'a>(&self, operands: &Operands, source: impl Into<KeysAndValues<'a>>) -> f64 {
        let errors = self.errors(operands, source.into());
        assert!(errors.iter().all(|&error| error <= USUAL_ERROR), "{self:?}: {errors:?}");
        errors.into_iter().fold(f64::MAX, f64::min)
    }

    #[track_caller]
    fn check_really_rounded(&self, operands: &Operands) {
        assert!(self.check_rounded(operands, self.borrowed(operands)) > 1e-4, "{self:?} is exact");
    }
}

#[test]
fn every_shape_and_source_errs_as_usual() {
    for [heads, shared_heads, head_len, value_len] in
        [[3, 1, 64, 64], [8, 2, 24, 7], [7, 1, 80, 96], [3, 1, 256, 32]]
    {
        let scale = (head_len as f32).sqrt().recip();
        let case =
            Case { heads, shared_heads, head_len, value_len: Some(value_len), scale, ..ROUNDED };
        case.check_really_rounded(&case.operands());
    }
    let case = Case { is_padding: Some(Vec::from_iter((0..150).map(|at| at % 50 < 3))), ..ROUNDED };
    let mut operands = case.operands();
    // A cache of bytes keeps these apart.
    operands
        .keys
        .iter_mut()
        .chain(&mut operands.values)
        .step_by(64 * 5)
        .for_each(|number| *number = 25.0);
    operands.keys[0] = f32::NAN;
    operands.values[0] = f32::NAN;
    for kind in KINDS {
        assert!(case.check_rounded(&operands, &case.cache(kind, &operands)) > 1e-3);
    }
}

#[test]
fn few_queries_on_a_cache_of_bytes_err_far_less() {
    const MOST_ERROR: f64 = 1e-3;
    for [queries, heads, shared_heads, head_len] in
        [[1, 7, 1, 64], [1, 30, 6, 33], [2, 4, 4, 96], [1, 8, 2, 1024]]
    {
        let scale = (head_len as f32).sqrt().recip();
        let case =
            Case { queries, heads, shared_heads, head_len, scale, window: Some(110), ..ROUNDED };
        let operands = case.operands();
        let cache = case.cache(CacheType::I8, &operands);
        let exact = Case { precision: Precision::Exact, ..case.clone() };
        for target in targets() {
            let expected = exact.results(target, &operands.queries, &cache);
            let expected = Vec::from_iter(expected.into_iter().map(f64::from));
            let error = relative_rms(&case.results(target, &operands.queries, &cache), &expected);
            assert!((1e-6..MOST_ERROR).contains(&error), "{case:?} on {target}: {error}");
        }
    }
}

#[test]
fn a_huge_channel_of_one_query_drowns_no_other() {
    let case = Case { queries: 1, ..ROUNDED };
    let mut operands = case.operands();
    operands.queries.iter_mut().step_by(64).for_each(|number| *number = 1e5);
    operands.keys.iter_mut().step_by(64).for_each(|number| *number = 0.0);
    case.check_rounded(&operands, &case.cache(CacheType::I8, &operands));
}

#[test]
fn a_forgotten_token_changes_no_result() {
    let case = Case { queries: 1, ..ROUNDED };
    let operands = case.operands();
    let clean = case.cache(CacheType::I8, &operands);
    let mut truncated = clean.clone();
    let token = Rows::new(&[f32::NAN; 64], 64).unwrap();
    truncated.push(token, token).unwrap();
    truncated.truncate(case.tokens);
    for target in targets() {
        let results = |cache| case.results(target, &operands.queries, cache);
        assert_eq!(results(&truncated), results(&clean));
    }
}

#[test]
fn every_mask_errs_as_usual() {
    let entry = |at: usize| {
        if at % 150 / 40 == at / 150 % 3 || at < 150 { f32::NEG_INFINITY } else { (at % 3) as f32 }
    };
    for case in [
        Case { is_causal: false, ..ROUNDED },
        Case { tokens: 50, queries: 50, ..ROUNDED },
        Case { window: Some(45), soft_cap: Some(3.0), ..ROUNDED },
        Case { slopes: Some(vec![0.5, 0.1, 0.0]), sinks: Some(vec![4.0; 3]), ..ROUNDED },
        Case { mask: Some(Vec::from_iter((0..17 * 150).map(entry))), ..ROUNDED },
        Case { tokens: 1100, queries: 16, ..ROUNDED },
    ] {
        case.check_really_rounded(&case.operands());
    }
}

#[test]
fn large_biases_cost_no_more_than_they_may() {
    const MOST_ERROR: f64 = 0.1;
    let case = Case { queries: 16, tokens: 64, ..ROUNDED };
    let key_biases = [0.0, 30.0, 45.0, 60.0, 100.0, 300.0, 1e4];
    for (key_bias, query_bias) in key_biases
        .into_iter()
        .flat_map(|key| [0.0, 5.0, 20.0, 35.0, 50.0, 100.0].map(|query| (key, query)))
    {
        let mut operands = case.operands();
        operands.keys.iter_mut().step_by(64).for_each(|number| *number = key_bias);
        operands.queries.iter_mut().step_by(64).for_each(|number| *number += query_bias);
        let errors = case.errors(&operands, case.borrowed(&operands));
        assert!(
            errors.iter().all(|&error| error <= MOST_ERROR),
            "{key_bias}, {query_bias}: {errors:?}"
        );
    }
}

#[test]
fn keys_that_share_a_large_part_stay_in_bytes() {
    let case = Case { tokens: 320, window: Some(200), ..ROUNDED };
    let mut operands = case.operands();
    for (token, key) in operands.keys.chunks_mut(64).enumerate() {
        // It differs between the pages, so their scores must be put together again.
        key[0] += 5.0 * (token / 64) as f32;
        key[1] += 300.0;
    }
    operands.queries.iter_mut().step_by(64).for_each(|number| *number = 1.0);
    assert!(case.check_rounded(&operands, case.borrowed(&operands)) > 1e-3);
}

/// One token gets `gap` more than all the others, whose values have a common part that shows any loss. The next is
/// hidden, and has huge values.
#[test]
fn a_sink_drowns_no_run_of_tiny_shares() {
    for (tokens, gap, sink_factor) in
        [(64, 6.3, 1.0), (64, 5.6, 1.0), (64, 6.3, 0.01), (64, 6.3, 0.0), (1000, 7.0, 1.0)]
    {
        let entry = |at: usize| [gap, f32::NEG_INFINITY].get(at % tokens).copied().unwrap_or(0.0);
        let mask = Vec::from_iter((0..17 * tokens).map(entry));
        let case = Case { tokens, scale: 1e-3, is_causal: false, mask: Some(mask), ..ROUNDED };
        let mut operands = case.operands();
        operands.values.iter_mut().for_each(|value| *value = 1.0 + 0.1 * *value);
        operands.values[..64].iter_mut().for_each(|value| *value *= -sink_factor);
        operands.values[64..128].fill(1000.0);
        case.check_really_rounded(&operands);
    }
}

#[test]
fn values_of_any_magnitude_err_as_usual_and_nan_spreads() {
    for magnitude in [1e-25, 1e-8, 1e8, 1e30] {
        let mut operands = ROUNDED.operands();
        operands.values.iter_mut().for_each(|value| *value *= magnitude);
        ROUNDED.check_rounded(&operands, ROUNDED.borrowed(&operands));
    }
    for spoil in [
        |own: &mut Operands| own.keys[0] = f32::NAN,
        |own: &mut Operands| own.values[0] = f32::NAN,
        |own: &mut Operands| own.queries[0] = f32::NAN,
    ] {
        let mut operands = ROUNDED.operands();
        spoil(&mut operands);
        assert!(targets().all(|target| {
            ROUNDED.results(target, &operands.queries, ROUNDED.borrowed(&operands))[0].is_nan()
        }));
    }
}
