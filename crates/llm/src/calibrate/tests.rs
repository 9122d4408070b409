//! The statistics against their definitions, on tiny models.

use std::collections::HashMap;
use std::path::Path;

use packmat_formats::gemma;
use packmat_kernels::Precision;
use packmat_kernels::attention::CacheType;
use packmat_tensor::{Bytes, Entry, Store, Tensor};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use serde_json::{Value, json};

use super::backward::through_layer;
use super::{samples, sensitivity};
use crate::Detail;
use crate::attention::Caches;
use crate::layer::Stage;
use crate::model::{Model, Wanted};

fn tiny_models() -> [Store; 2] {
    let data = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data");
    ["tiny_gemma2_bf16.sbs", "tiny_gemma3_bf16.sbs"]
        .map(|name| gemma::to_hugging_face(&Store::open(data.join(name)).unwrap()).unwrap())
}

/// Each token chooses every expert, so that no nudge changes a choice. Only the second normalizes its weights.
fn tiny_mixtures() -> [Store; 2] {
    let data = Path::new(env!("CARGO_MANIFEST_DIR")).join("../formats/tests/data/gguf/models");
    [("qwen3moe", "norm_topk_prob", json!(false)), ("granitemoe", "num_experts_per_tok", json!(5))]
        .map(|(model, setting, value)| {
            let mut store = packmat_formats::open(data.join(model), &Default::default()).unwrap();
            let mut config: Value =
                serde_json::from_slice(&store.file("config.json").unwrap().unwrap()).unwrap();
            config[setting] = value;
            if model == "qwen3moe" {
                config["num_experts_per_tok"] = 12.into();
            }
            store.insert_file("config.json", Bytes::new(config.to_string()));
            store
        })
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
fn gradients_match_finite_differences() {
    const LEN: usize = 24;
    const NUDGE: f32 = 0.004;
    for store in tiny_models().into_iter().chain(tiny_mixtures()) {
        for layer in Model::new(&store, Precision::Exact).unwrap().layers {
            let [x, weights] = [1, 2].map(|seed| noise(2 * LEN * layer.config.model_dim, seed));
            let loss = |mut x: Vec<f32>| {
                layer.read(&mut x, LEN, |_| false).unwrap();
                dot(&x, &weights)
            };
            let gradient =
                through_layer(&layer, &x, LEN, weights.clone(), &mut |_| Ok(())).unwrap();
            for direction in (3..8).map(|seed| noise(x.len(), seed)) {
                let [below, above] = [-NUDGE, NUDGE].map(|nudge| loss(plus(&x, nudge, &direction)));
                let slope = (above - below) / f64::from(2.0 * NUDGE);
                let gap = (slope - dot(&gradient, &direction)).abs();
                assert!(gap < 0.005 * dot(&gradient, &gradient).sqrt(), "{gap} of {slope}");
            }
        }
    }
}

#[test]
fn an_experts_statistics_are_those_of_the_tokens_that_chose_it() {
    let data = Path::new(env!("CARGO_MANIFEST_DIR")).join("../formats/tests/data/gguf/models");
    let model = Model::open(data.join("mixtral"), Precision::Exact).unwrap();
    let texts = samples::write_samples(&model, None, 8).unwrap();
    let mut file = Vec::new();
    super::Statistics::new(&model, &texts, Detail::Full).unwrap().write(&mut file, &()).unwrap();
    let statistics = packmat_formats::safetensors::read(Bytes::new(file)).unwrap();

    let (layer, cols) = (&model.layers[0], model.config.model_dim);
    let seen =
        layer.read(&mut model.embed(&texts.concat()).unwrap(), texts[0].len(), |_| true).unwrap();
    let router = layer.network.router.as_ref().unwrap().linear.weights().to_f32().unwrap();
    let mut sums = vec![0.0; 6 * cols * cols];
    let mut counts = [0.0; 6];
    for x in seen[&Stage::FeedForwardInput].chunks(cols) {
        let mut ranking = Vec::from_iter(router.chunks(cols).map(|row| -dot(row, x)).zip(0..));
        ranking.sort_by(|a, b| a.0.total_cmp(&b.0));
        for &(_, expert) in &ranking[..2] {
            counts[expert] += 1.0;
            (0..cols * cols)
                .for_each(|at| sums[expert * cols * cols + at] += x[at / cols] * x[at % cols]);
        }
    }
    packmat_tensor::average_by_expert(&mut sums, &counts, cols);
    let found = statistics.get("model.layers.0.block_sparse_moe.experts.w1.weight").unwrap();
    let errors = plus(&found.expect_shape([6, cols, cols]).unwrap().to_f32().unwrap(), -1.0, &sums);
    assert!(dot(&errors, &errors) < 1e-10 * dot(&sums, &sums));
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
            let entry = store.get(&matrix.name).unwrap();
            let weights = entry.to_f32().unwrap();
            let size = 0.02 * (dot(&weights, &weights) / weights.len() as f64).sqrt() as f32;
            let with_noise = |seed: u64| {
                let noisy = plus(&weights, size, &noise(weights.len(), seed));
                let noisy =
                    Entry::new(&matrix.name, Tensor::from_values(entry.shape(), noisy).unwrap());
                let others = store.entries().iter().filter(|other| other.name() != matrix.name);
                let changed = store.with_entries(others.cloned().chain([noisy])).unwrap();
                mean_divergence(&model, &Model::new(&changed, Precision::Exact).unwrap(), &texts)
            };
            // So small a matrix feels the luck of one draw.
            let measured = (9..12).map(with_noise).sum::<f64>() / 3.0;

            let [rows, _] = matrix.product().shape();
            let variance = f64::from(size * size) / 3.0;
            let error = rows as f64 * variance * dot(x, x) / texts.concat().len() as f64;
            let ratio = measured / (f64::from(sensitivities[&matrix.name][0]) * error);
            assert!((0.75..1.33).contains(&ratio), "{}: {ratio}", matrix.name);
        }
    }
}
