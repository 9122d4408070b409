use packmat_kernels::{Activation, Target, activation};

use crate::{gaussian, targets};

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// Φ by its series, whose terms all have one sign.
fn normal_distribution(x: f64) -> f64 {
    if x.abs() > 9.0 {
        return f64::from(x > 0.0);
    }
    let terms = (1..200).scan(x, |term, n| {
        *term *= x * x / f64::from(2 * n + 1);
        Some(*term)
    });
    0.5 + (x + terms.sum::<f64>()) * (-x * x / 2.0).exp() / std::f64::consts::TAU.sqrt()
}

fn gelu_by_tanh(x: f64) -> f64 {
    0.5 * x * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044_715 * x.powi(3))).tanh())
}

pub(crate) type Plain = fn(f64) -> f64;

pub(crate) const ACTIVATIONS: [(Activation, Plain); 6] = [
    (Activation::Relu, |x| x.max(0.0)),
    (Activation::GeluTanh, gelu_by_tanh),
    (Activation::GeluErf, |x| x * normal_distribution(x)),
    (Activation::Silu, |x| x * sigmoid(x)),
    (Activation::Sigmoid, sigmoid),
    (Activation::Tanh, f64::tanh),
];

#[test]
fn elementwise_functions_meet_their_documented_bounds() {
    type Case = (fn(Target, &mut [f32]), fn(f64) -> f64, fn(f64, f64) -> f64);
    let cases: [Case; 6] = [
        (activation::exp, f64::exp, |_, y| 4e-7 * y.max(f32::MIN_POSITIVE.into())),
        (activation::tanh, f64::tanh, |_, _| 3e-7),
        (activation::sigmoid, sigmoid, |_, _| 2e-7),
        (activation::silu, |x| x * sigmoid(x), |x, _| 3e-7 * x.abs().max(1.0)),
        (activation::gelu, gelu_by_tanh, |x, _| 3e-7 * x.abs().max(1.0)),
        (activation::gelu_erf, |x| x * normal_distribution(x), |x, _| 3e-7 * x.abs().max(1.0)),
    ];
    let mut inputs: Vec<f32> = (-11_000..8_872).map(|i| i as f32 / 100.0).collect();
    inputs.extend(gaussian(20_001, 2.0, 1));
    for (index, (function, plain, bound)) in cases.into_iter().enumerate() {
        let expected: Vec<f64> = inputs.iter().map(|&x| plain(x.into())).collect();
        for target in targets() {
            let mut values = inputs.clone();
            function(target, &mut values);
            for ((&x, &got), &y) in inputs.iter().zip(&values).zip(&expected) {
                assert!(
                    (f64::from(got) - y).abs() <= bound(x.into(), y),
                    "{index} on {target} at {x}: {got}, not {y}"
                );
            }
            let mut edges = [f32::NAN, f32::NEG_INFINITY, f32::INFINITY];
            function(target, &mut edges);
            let limits = [
                [0.0, f32::INFINITY],
                [-1.0, 1.0],
                [0.0, 1.0],
                [0.0, f32::INFINITY],
                [0.0, f32::INFINITY],
                [0.0, f32::INFINITY],
            ];
            assert!(
                edges[0].is_nan() && edges[1..] == limits[index],
                "{index} on {target}: {edges:?}"
            );
        }
    }
}

#[test]
fn softmax_norm_and_scaled_add_match_f64() {
    for (target, len) in targets().flat_map(|target| [0, 1, 7, 33, 1000].map(|len| (target, len))) {
        let x = gaussian(len, 5.0, 2);
        let w = gaussian(len, 1.0, 3);
        let wide = |values: &[f32]| values.iter().map(|&x| f64::from(x)).collect::<Vec<_>>();
        let xs = wide(&x);
        let ws = wide(&w);
        let check = |run: &dyn Fn(&mut [f32]), expected: &dyn Fn(usize) -> (f64, f64)| {
            let mut values = x.clone();
            run(&mut values);
            assert!(
                wide(&values)
                    .iter()
                    .enumerate()
                    .all(|(i, got)| (got - expected(i).0).abs() <= expected(i).1),
                "{target}"
            );
        };
        let total: f64 = xs.iter().map(|x| x.exp()).sum();
        check(&|values| activation::softmax(target, values), &|i| (xs[i].exp() / total, 4e-7));
        let rms = (xs.iter().map(|x| x * x).sum::<f64>() / len as f64 + 0.5).sqrt();
        let normed = |i: usize| xs[i] / rms * ws[i];
        check(&|values| activation::rms_norm(target, values, &w, 0.5).unwrap(), &|i| {
            (normed(i), 2e-7 * normed(i).abs())
        });
        check(&|values| activation::scaled_add(target, values, 3.0, &w).unwrap(), &|i| {
            (xs[i] + 3.0 * ws[i], 2e-6)
        });

        let mut masked = [1e4, f32::NEG_INFINITY, 1e4];
        activation::softmax(target, &mut masked);
        assert_eq!(masked, [0.5, 0.0, 0.5]);
        let mut all_masked = vec![f32::NEG_INFINITY; len];
        activation::softmax(target, &mut all_masked);
        assert_eq!(all_masked, vec![0.0; len]);
    }
}

#[test]
fn the_gated_forms_match_f64() {
    let gates = gaussian(2100, 3.0, 1);
    let values = gaussian(2100, 1.0, 2);
    for (activation, plain) in ACTIVATIONS {
        let expected = Vec::from_iter(gates.iter().map(|&gate| plain(gate.into())));
        for target in targets() {
            let mut got = gates.clone();
            activation.gate(target, &mut got, &values).unwrap();
            for i in 0..got.len() {
                let error = (f64::from(got[i]) / f64::from(values[i]) - expected[i]).abs();
                assert!(
                    error < 4e-7 * f64::from(gates[i].abs().max(1.0)),
                    "{activation:?} on {target}"
                );
            }
        }
        assert!(activation.gate(Target::default(), &mut [0.0; 2], &[0.0; 3]).is_err());
    }
}

#[test]
fn layer_norm_meets_its_bound_at_any_mean() {
    const EPSILON: f32 = 1e-12;
    for len in [0, 1, 7, 384, 1001] {
        for [mean, spread] in [[0.0, 1.0], [1e6, 1.0], [-3.0, 1e-4], [5.0, 0.0], [1e30, 1e30]] {
            let x = Vec::from_iter(gaussian(len, spread, 1).iter().map(|x| x + mean));
            let [weights, biases] = [2, 3].map(|seed| gaussian(len, 1.0, seed));
            let wide = x.iter().map(|&x| f64::from(x));
            let mean = wide.clone().sum::<f64>() / len as f64;
            let variance = wide.map(|x| (x - mean).powi(2)).sum::<f64>() / len as f64;
            for target in targets() {
                let mut got = x.clone();
                activation::layer_norm(target, &mut got, &weights, &biases, EPSILON).unwrap();
                for i in 0..len {
                    let z = (f64::from(x[i]) - mean) / (variance + f64::from(EPSILON)).sqrt();
                    let [weight, bias] = [weights[i], biases[i]].map(f64::from);
                    let bound = 4e-7 * (weight.abs() * z.abs().max(1.0) + bias.abs());
                    let error = (f64::from(got[i]) - (z * weight + bias)).abs();
                    assert!(error <= bound, "{len} around {mean} on {target}: {error:e}");
                }
            }
        }
    }
    assert!(
        activation::layer_norm(Target::default(), &mut [0.0; 2], &[0.0; 2], &[0.0], 0.0).is_err()
    );
}
