//! The statistics against their definitions, on the tiny Gemma models.

use std::collections::HashMap;
use std::path::Path;

use packmat_formats::gemma;
use packmat_kernels::Precision;
use packmat_kernels::attention::CacheType;
use packmat_tensor::{Entry, Store, Tensor};
use rand::{Rng, SeedableRng, rngs::SmallRng};

use super::backward::through_layer;
use super::moments::{Detail, Moments};
use super::{samples, sensitivity};
use crate::attention::Caches;
use crate::model::{Model, Wanted};

fn tiny_models() -> [Store; 2] {
    let data = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data");
    ["tiny_gemma2_bf16.sbs", "tiny_gemma3_bf16.sbs"]
        .map(|name| gemma::to_hugging_face(&Store::open(data.join(name)).unwrap()).unwrap())
}

fn noise(len: usize, seed: u64) -> Vec<f32> {
    let mut rng = SmallRng::seed_from_u64(seed);
    (0..len).map(|_| rng.random_range(-1.0..1.0)).collect()
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

fn plus(a: &[f32], factor: f32, b: &[f32]) -> Vec<f32> {
    a.iter().zip(b).map(|(a, b)| a + factor * b).collect()
}

#[test]
fn moments_are_the_mean_of_the_outer_products() {
    const COLS: usize = 200;
    let inputs = noise(700 * COLS, 0);
    let column = |col| Vec::from_iter(inputs.iter().copied().skip(col).step_by(COLS));
    let columns: Vec<Vec<f32>> = (0..COLS).map(column).collect();
    let [full, diagonal] = [Detail::Full, Detail::Diagonal].map(|detail| {
        let mut moments = Moments::new(detail, COLS);
        inputs.chunks(300 * COLS).for_each(|part| moments.add(part).unwrap());
        moments.finish().unwrap()
    });
    for (index, &moment) in full.iter().enumerate() {
        let expected = dot(&columns[index / COLS], &columns[index % COLS]) / 700.0;
        assert!((f64::from(moment) - expected).abs() < 1e-6, "{index}");
    }
    assert!((0..COLS).all(|col| (diagonal[col] - full[col * COLS + col]).abs() < 1e-5));
}

#[test]
fn a_massive_input_counts_for_a_hundred_in_a_diagonal() {
    let mut moments = Moments::new(Detail::Diagonal, 2);
    moments.add(&[[0.0, 1e5].as_slice(), &[1.0, 0.0].repeat(199)].concat()).unwrap();
    let means = moments.finish().unwrap();
    assert!((means[0] - 0.995).abs() < 1e-6 && (means[1] - 0.5).abs() < 1e-6, "{means:?}");
}

#[test]
fn gradients_match_finite_differences() {
    const LEN: usize = 24;
    const NUDGE: f32 = 0.004;
    for store in tiny_models() {
        for layer in Model::new(&store, Precision::Exact).unwrap().layers {
            let [x, weights] = [1, 2].map(|seed| noise(2 * LEN * layer.config.model_dim, seed));
            let loss = |mut x: Vec<f32>| {
                layer.read(&mut x, LEN, |_| false).unwrap();
                dot(&x, &weights)
            };
            let gradient = through_layer(&layer, &x, LEN, weights.clone(), &mut |_, _| ()).unwrap();
            for direction in (3..8).map(|seed| noise(x.len(), seed)) {
                let [below, above] = [-NUDGE, NUDGE].map(|nudge| loss(plus(&x, nudge, &direction)));
                let slope = (above - below) / f64::from(2.0 * NUDGE);
                let gap = (slope - dot(&gradient, &direction)).abs();
                assert!(gap < 0.005 * dot(&gradient, &gradient).sqrt(), "{gap} of {slope}");
            }
        }
    }
}

fn mean_divergence(exact: &Model, changed: &Model, texts: &[Vec<u32>]) -> f64 {
    let predictions = |model: &Model| -> Vec<f64> {
        let mut cache = Caches::new(&model.config, CacheType::F32, texts.len()).unwrap();
        let hidden =
            model.forward(&mut cache, &texts.concat(), Wanted::All, &mut Default::default());
        let logits = model.logits(&hidden.unwrap()).unwrap();
        let normalized = |logits: &[f32]| {
            let total: f64 = logits.iter().map(|&logit| f64::from(logit).exp()).sum();
            Vec::from_iter(logits.iter().map(|&logit| f64::from(logit).exp() / total))
        };
        logits.chunks(model.config.vocabulary).flat_map(normalized).collect()
    };
    let pairs = predictions(exact).into_iter().zip(predictions(changed));
    pairs.map(|(p, q)| p * (p / q).ln()).sum::<f64>() / texts.concat().len() as f64
}

#[test]
fn a_sensitivity_foretells_the_divergence_that_noise_adds() {
    let [_, store] = tiny_models();
    let model = Model::new(&store, Precision::Exact).unwrap();
    let texts = samples::write_samples(&model, None, 32).unwrap();
    let sensitivities = sensitivity::measure(&model, &texts).unwrap();
    let mut last_inputs = HashMap::new();
    let mut x = model.embed(&texts.concat()).unwrap();
    for layer in &model.layers {
        last_inputs = layer.read(&mut x, texts[0].len(), |_| true).unwrap();
    }

    // The measure takes the errors at different tokens for independent and alike. That is nearly
    // so in the last feed-forward network.
    for (stage, matrices) in &model.layers.last().unwrap().products()[2..] {
        let x = &last_inputs[stage];
        for matrix in matrices {
            let entry = store.get(matrix.weights().name()).unwrap();
            let weights = entry.to_f32().unwrap();
            let size = 0.02 * (dot(&weights, &weights) / weights.len() as f64).sqrt() as f32;
            let noisy = plus(&weights, size, &noise(weights.len(), 9));
            let noisy = Entry::new(
                matrix.weights().name(),
                Tensor::from_values(entry.shape(), noisy).unwrap(),
            );
            let others =
                store.entries().iter().filter(|other| other.name() != matrix.weights().name());
            let changed = store.with_entries(others.cloned().chain([noisy])).unwrap();
            let measured =
                mean_divergence(&model, &Model::new(&changed, Precision::Exact).unwrap(), &texts);

            let [rows, _] = matrix.product().shape();
            let variance = f64::from(size * size) / 3.0;
            let error = rows as f64 * variance * dot(x, x) / texts.concat().len() as f64;
            let ratio = measured / (f64::from(sensitivities[matrix.weights().name()]) * error);
            assert!((0.75..1.33).contains(&ratio), "{}: {ratio}", matrix.weights().name());
        }
    }
}
