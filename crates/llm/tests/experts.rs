//! Packing and calibrating mixtures of experts. `gguf.rs` has their logits.

mod common;

use common::{data, logit_error, open, report, tokens_and_logits, write, write_gguf};
use packmat_kernels::{Product, View};
use packmat_tensor::{
    Bytes, Calibration, Codec, Encoding, Entry, Ggml, PackOptions, Store, Tensor, Trellis, pack,
};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use serde_json::{Value, json};

fn of_values(name: &str, shape: &[usize], values: Vec<f32>) -> Entry {
    Entry::new(name, Tensor::from_values(shape, values).unwrap())
}

#[test]
fn statistics_from_either_form_serve_both_and_routers_stay_exact() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    for model in ["mixtral", "qwen3moe", "granitemoe"] {
        let forms = [data(model), data(model).join("model.gguf")];
        for (calibrated, packed) in
            [(&forms[0], &forms[1]), (&forms[1], &forms[0]), (&forms[0], &forms[0])]
        {
            report(
                folder,
                &["calibrate", calibrated.to_str().unwrap(), "--samples", "2", "-o", "stats"],
            );
            let calibration =
                packmat_formats::open_calibration(folder.join("stats"), &Default::default());
            let options =
                PackOptions::default().codec(Ggml::Q4_0).calibration(calibration.unwrap());
            let report = pack(&open(packed.clone()), std::io::sink(), &options, &()).unwrap();
            assert!(
                report
                    .uncalibrated
                    .iter()
                    .all(|name| name.contains("emb") || name.contains("logits")),
                "{:?}",
                report.uncalibrated
            );
            let is_router = |name: &str| {
                [".gate.", "router", "gate_inp"].iter().any(|part| name.contains(part))
            };
            let routers = Vec::from_iter(
                report.tensors.iter().filter(|tensor| is_router(tensor.source.name())),
            );
            assert!(routers.len() == 2 && routers.iter().all(|router| router.distortion.is_none()));
        }
    }
}

#[test]
fn every_codec_runs_in_place_as_its_decoded_weights_do() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let codecs: [Encoding; 5] = [
        Codec::I8.into(),
        Codec::Sfp.into(),
        Codec::Nuq.into(),
        Trellis::Tcq4.into(),
        Ggml::Q8_0.into(),
    ];
    for (model, form) in [("mixtral", ""), ("granitemoe", ""), ("qwen3moe", "model.gguf")] {
        let (tokens, original) = tokens_and_logits(model);
        for codec in codecs {
            // These matrices are too narrow for a trellis codec, unless it is insisted on.
            let stacks = if form.is_empty() {
                ["*.experts.*", "*put_linear*"][usize::from(model != "mixtral")]
            } else {
                "*_exps*"
            };
            let source = open(data(model).join(form));
            write(
                folder,
                &source,
                &PackOptions::default().codec(Encoding::Keep).tensor(stacks, codec),
            );
            assert!(logit_error(folder, "model.sbs", &tokens, &original) > 1e-5);
            let in_place = open(folder.join("logits.npy")).entries()[0].to_f32().unwrap();
            write_gguf(
                folder,
                &open(folder.join("model.sbs")),
                &PackOptions::default().codec(Codec::F32),
            );
            let error = logit_error(folder, "model.gguf", &tokens, &in_place);
            assert!(error < 1e-5, "{model} in {codec}: {error:e}");
        }
    }
}

/// Each expert's inputs lie near a subspace of its own, so only its own statistics show which errors are harmless.
#[test]
fn each_expert_is_rounded_for_its_own_inputs() {
    const SHAPE: [usize; 3] = [3, 16, 128];
    const RANK: usize = 24;
    let [experts, rows, cols] = SHAPE;
    let mut rng = SmallRng::seed_from_u64(1);
    let mut noise = |len: usize| Vec::from_iter((0..len).map(|_| rng.random_range(-1.0f32..1.0)));
    let (weights, inputs) = (noise(experts * rows * cols), noise(experts * RANK * cols));
    let moment = |at: usize| {
        let own = inputs[at / (cols * cols) * RANK * cols..][..RANK * cols].chunks(cols);
        own.map(|x| x[at / cols % cols] * x[at % cols]).sum::<f32>() / RANK as f32
    };
    let moments = Vec::from_iter((0..experts * cols * cols).map(moment));
    let stack = of_values("mlp.experts.up.weight", &SHAPE, weights.clone());
    let apart = weights.chunks(rows * cols).enumerate();
    let apart = apart.map(|(expert, own)| {
        of_values(&format!("mlp.experts.{expert}.up.weight"), &[rows, cols], own.into())
    });
    let model = Store::default().with_entries(apart.chain([stack.clone()])).unwrap();

    for codec in [Encoding::from(Ggml::Q4_0), Codec::Nuq.into(), Trellis::Tcq4.into()] {
        let errors = |moments: Vec<f32>| {
            let statistics = Store::default().with_entries([of_values(
                stack.name(),
                &[experts, cols, cols],
                moments,
            )]);
            let options = PackOptions::default()
                .codec(codec)
                .calibration(Calibration::new(statistics.unwrap()));
            let mut file = Vec::new();
            pack(&model, &mut file, &options, &()).unwrap();
            let packed = Store::from_bytes(Bytes::new(file)).unwrap();
            let error = |expert: usize, product: Product<'_>| {
                let [mut y, mut exact] = [0; 2].map(|_| vec![0.0; RANK * rows]);
                let x = &inputs[expert * RANK * cols..][..RANK * cols];
                product.apply(x, &mut y).unwrap();
                Product::of_view(&stack, View::Expert(expert))
                    .unwrap()
                    .apply(x, &mut exact)
                    .unwrap();
                y.iter().zip(exact).map(|(a, b)| (a - b).powi(2)).sum::<f32>()
            };
            let in_stack =
                |expert| Product::of_view(packed.get(stack.name()).unwrap(), View::Expert(expert));
            let of_expert = |expert| {
                [in_stack(expert), Product::of(&packed.entries()[expert])]
                    .map(|product| error(expert, product.unwrap()))
            };
            Vec::from_iter((0..experts).flat_map(of_expert))
        };
        let mut of_neighbours = moments.clone();
        of_neighbours.rotate_left(cols * cols);
        for (own, wrong) in errors(moments.clone()).into_iter().zip(errors(of_neighbours)) {
            assert!(own < wrong / 4.0, "{codec}: {own} against {wrong}");
        }
    }
}

#[test]
fn an_expert_with_few_tokens_falls_back_on_its_layer() {
    // The third expert has huge inputs, the fourth saw one token, and the last none.
    let counts = [1e4, 1e4, 1e4, 1.0, 0.0];
    let mut means = [[3e4, 1e4], [1e4, 3e4], [2e10, 2e10], [4.0, 0.0], [0.0, 0.0]];
    packmat_tensor::average_by_expert(means.as_flattened_mut(), &counts, 2);
    for (found, expected) in
        means.iter().zip([[3.0, 1.0], [1.0, 3.0], [2e6, 2e6], [2.118, 1.882], [2.0, 2.0]])
    {
        assert!((0..2).all(|col| (found[col] / expected[col] - 1.0).abs() < 0.003), "{means:?}");
    }
}

/// Granite is Llama with four multipliers, so weights that undo them must give Llama's logits.
#[test]
fn dense_granite_applies_its_multipliers() {
    let llama = open(data("llama"));
    let undone = |entry: &Entry| {
        let factors = [
            ("embed_tokens", 0.25),
            ("q_proj", 8.0),
            ("o_proj", 2.0),
            ("down_proj", 2.0),
            ("lm_head", 16.0),
        ];
        let factor = factors.iter().find(|(module, _)| entry.name().contains(module));
        factor.map_or(entry.clone(), |&(_, factor)| entry.clone().with_scale(factor).unwrap())
    };
    let mut config: Value =
        serde_json::from_slice(&llama.file("config.json").unwrap().unwrap()).unwrap();
    // llama.cpp's file of that model has a scaled rope, which only its Llama takes.
    config["rope_scaling"] = Value::Null;
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let with_config = |mut store: Store, config: &Value| {
        store.insert_file("config.json", Bytes::new(config.to_string()));
        store
    };
    let (tokens, logits) = tokens_and_logits("llama");
    let exact = PackOptions::default().codec(Codec::F32);
    write(folder, &with_config(llama.clone(), &config), &exact);
    logit_error(folder, "model.sbs", &tokens, &logits);
    let of_llama = open(folder.join("logits.npy")).entries()[0].to_f32().unwrap();

    let multipliers = json!({
        "model_type": "granite",
        "embedding_multiplier": 4.0,
        "attention_multiplier": 0.25 / 8.0,
        "residual_multiplier": 0.5,
        "logits_scaling": 16.0,
    });
    config.as_object_mut().unwrap().extend(multipliers.as_object().unwrap().clone());
    let granite =
        with_config(llama.with_entries(llama.entries().iter().map(undone)).unwrap(), &config);
    write(folder, &granite, &exact);
    write_gguf(folder, &granite, &exact);
    for form in ["model.sbs", "model.gguf"] {
        assert!(logit_error(folder, form, &tokens, &of_llama) < 1e-5, "{form}");
    }
}
