use packmat_kernels::{Target, activation};

use crate::gaussian;

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

#[test]
fn elementwise_functions_meet_their_documented_bounds() {
    type Case = (fn(Target, &mut [f32]), fn(f64) -> f64, fn(f64, f64) -> f64);
    let cases: [Case; 5] = [
        (activation::exp, f64::exp, |_, y| 4e-7 * y.max(f32::MIN_POSITIVE.into())),
        (activation::tanh, f64::tanh, |_, _| 3e-7),
        (activation::sigmoid, sigmoid, |_, _| 2e-7),
        (activation::silu, |x| x * sigmoid(x), |x, _| 3e-7 * x.abs().max(1.0)),
        (
            activation::gelu,
            |x| {
                0.5 * x
                    * (1.0
                        + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044_715 * x.powi(3)))
                            .tanh())
            },
            |x, _| 3e-7 * x.abs().max(1.0),
        ),
    ];
    let mut inputs: Vec<f32> = (-11_000..8_872).map(|i| i as f32 / 100.0).collect();
    inputs.extend(gaussian(20_001, 2.0, 1));
    for (index, (function, plain, bound)) in cases.into_iter().enumerate() {
        let expected: Vec<f64> = inputs.iter().map(|&x| plain(x.into())).collect();
        for target in Target::supported() {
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
    for (target, len) in
        Target::supported().flat_map(|target| [0, 1, 7, 33, 1000].map(|len| (target, len)))
    {
        let (x, w) = (gaussian(len, 5.0, 2), gaussian(len, 1.0, 3));
        let wide = |values: &[f32]| values.iter().map(|&x| f64::from(x)).collect::<Vec<_>>();
        let (xs, ws) = (wide(&x), wide(&w));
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
    }
}
