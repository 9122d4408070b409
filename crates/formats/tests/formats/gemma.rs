use std::io::{Seek, SeekFrom, Write};

use packmat_formats::gemma::{
    self, LayerConfig, Model, ModelConfig, NuqLayout, ReadOptions, WeightType,
};
use packmat_tensor::{
    BlobStore, Bytes, Codec, DType, Entry, Key, PackOptions, Shape, Store, Tensor, toc,
};
use serde_json::{Value, json};

use crate::{assert_fails, data, list, number, packed, read_json, text};

fn manifest(part: &str) -> Vec<Value> {
    list(&read_json(data("gemma/manifest.json"))[part]).to_vec()
}

fn bytes(name: &Value) -> Bytes {
    Bytes::map(data("gemma").join(text(name))).unwrap()
}

/// Checks every value that the manifest lists. It has numbers for enums, and runs of layers.
fn check_config(config: &ModelConfig, expected: &Value) {
    fn layers(layers: &[LayerConfig]) -> Value {
        let run = |run: &[LayerConfig]| {
            let layer = &run[0];
            let mut each = json!(run[0]);
            let numbers = [
                layer.post_norm as u32,
                layer.layer_type as u32,
                layer.activation as u32,
                layer.post_qk as u32,
            ];
            ["post_norm", "type", "activation", "post_qk"]
                .into_iter()
                .zip(numbers)
                .for_each(|(key, n)| each[key] = n.into());
            json!({ "count": run.len(), "each": each })
        };
        layers.chunk_by(PartialEq::eq).map(run).collect()
    }
    fn contains(all: &Value, part: &Value) -> bool {
        match part {
            Value::Object(fields) => fields.iter().all(|(key, value)| contains(&all[key], value)),
            Value::Array(items) => all.as_array().is_some_and(|all| {
                all.len() == items.len() && all.iter().zip(items).all(|(a, b)| contains(a, b))
            }),
            _ => all == part,
        }
    }
    let mut got = json!(config);
    let vit = &config.vit_config;
    got["vit_config"]["layer_configs"] = layers(&vit.layer_configs);
    let replaced = json!({
        "model": config.model as u32, "wrapping": config.wrapping as u32, "weight": config.weight as u32,
        "query_scale": config.query_scale as u32, "layer_configs": layers(&config.layer_configs),
        "vit_model_dim": vit.model_dim, "vit_seq_len": vit.seq_len, "num_vit_scales": vit.num_scales,
        "vit_layer_configs": layers(&vit.layer_configs), "patch_width": vit.patch_width, "image_size": vit.image_size,
    });
    got.as_object_mut().unwrap().extend(replaced.as_object().unwrap().clone());
    assert!(contains(&got, expected), "{got}\n{expected}");
}

#[test]
fn configs_decode_and_encode_to_the_same_bytes() {
    assert_eq!(manifest("configs").len(), 16);
    for case in manifest("configs") {
        let config = ModelConfig::from_bytes(&bytes(&case["file"])).unwrap();
        check_config(&config, &case["value"]);
        assert_eq!(config.to_bytes().unwrap(), *bytes(&case["file"]), "{}", case["file"]);
    }
}

#[test]
fn stock_configs_agree_with_those_built_from_hugging_face_settings() {
    let models = [
        ("gemma2_2b", [26, 2304, 9216, 8, 4, 256, 256, 4096, 8192, 256_000]),
        ("gemma2_9b", [42, 3584, 14_336, 16, 8, 256, 256, 4096, 8192, 256_000]),
        ("gemma2_27b", [46, 4608, 36_864, 32, 16, 128, 144, 4096, 8192, 256_000]),
        ("gemma3_270m", [18, 640, 2048, 4, 1, 256, 256, 512, 32_768, 262_144]),
        ("gemma3_1b", [26, 1152, 6912, 4, 1, 256, 256, 512, 32_768, 262_144]),
        ("gemma3_4b", [34, 2560, 10_240, 8, 4, 256, 256, 1024, 131_072, 262_208]),
        ("gemma3_12b", [48, 3840, 15_360, 16, 8, 256, 256, 1024, 131_072, 262_208]),
        ("gemma3_27b", [62, 5376, 21_504, 32, 16, 128, 168, 1024, 131_072, 262_208]),
    ];
    let keys = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim \
                query_pre_attn_scalar sliding_window max_position_embeddings vocab_size";
    for (name, sizes) in models {
        let mut expected =
            ModelConfig::from_bytes(&bytes(&json!(format!("configs/head_{name}.bin")))).unwrap();
        let stock = name.parse::<Model>().unwrap().stock_config().unwrap();
        // The vision tower is left out.
        (expected.vit_config, expected.pool_dim) = (stock.vit_config.clone(), stock.pool_dim);
        assert_eq!(stock, expected);
        assert_eq!(
            ModelConfig::from_hugging_face(stock.to_hugging_face().unwrap().as_bytes()).unwrap(),
            stock
        );

        let text: Value = keys.split_whitespace().zip(sizes).collect();
        let ends = if name.starts_with("gemma2") { [1, 107] } else { [1, 106] };
        let settings =
            json!({ "model_type": name[..6], "eos_token_id": ends, "text_config": text });
        match name {
            // Its own number lacks the RoPE base.
            "gemma3_270m" => expected.model = Model::Gemma3_1b,
            "gemma3_27b" => expected.query_scale = gemma::QueryScale::ModelDimPerHead,
            _ => {}
        }
        assert_eq!(
            ModelConfig::from_hugging_face(settings.to_string().as_bytes()).unwrap(),
            expected
        );
    }
}

#[test]
fn what_gemma_cpp_cannot_express_is_refused_by_name() {
    let changes = json!({
        "rms_norm_eps": 1e-5, "hidden_activation": "silu", "query_pre_attn_scalar": 5, "attention_bias": true,
        "rope_scaling": { "rope_type": "yarn", "factor": 8.0 }, "rope_theta": 5e4, "rope_local_base_freq": 1e6,
        "hidden_size": 66, "num_key_value_heads": 3, "quantization_config": {}, "layer_types": ["x"],
    });
    for (name, value) in changes.as_object().unwrap() {
        assert_fails(
            ModelConfig::from_hugging_face(
                json!({ "model_type": "gemma3_text", name: value }).to_string().as_bytes(),
            ),
            name,
        );
    }
    assert_fails(
        ModelConfig::from_hugging_face(br#"{"model_type": "llama"}"#),
        "architecture is \"llama\"",
    );
}

fn check_tensors(store: &Store, tensors: &Value) {
    assert_eq!(store.entries().len(), list(tensors).len());
    for expected in list(tensors) {
        let entry = store.get(text(expected.get("name").unwrap_or(&expected["key"]))).unwrap();
        let unscaled = entry.clone().with_scale(1.0).unwrap().to_f32().unwrap();
        let [rows, cols] = entry.shape().rows_and_cols();
        let crc = format!("{:08x}", crc32fast::hash(bytemuck::cast_slice(&unscaled)));
        assert_eq!(
            json!([entry.dtype().to_string(), rows, cols, crc]),
            json!(["type", "rows", "cols", "crc32"].map(|key| &expected[key]))
        );
        assert_eq!(entry.scale(), expected["scale"].as_f64().unwrap() as f32);
    }
}

#[test]
fn files_of_every_era_are_read() {
    assert_eq!(manifest("sbs").len(), 8);
    for case in manifest("sbs") {
        let file = bytes(&case["file"]);
        let mut options = ReadOptions::default();
        if text(&case["file"]).contains("short_nuq") {
            assert_fails(gemma::read(file, &options), "Python exporter");
            continue;
        }
        if case["toc"] == false {
            assert_fails(gemma::read(file.clone(), &options), "must be named");
            let shape = |tensor: &Value| {
                (
                    text(&tensor["name"]).into(),
                    Shape::new([&tensor["rows"], &tensor["cols"]].map(number)).unwrap(),
                )
            };
            options.shapes = list(&case["tensors"]).iter().map(shape).collect();
        }
        let store = gemma::read(file, &options).unwrap();
        check_tensors(&store, &case["tensors"]);
        check_tensors(
            &Store::from_bytes(packed(
                &store,
                &PackOptions::default().codec(packmat_tensor::Encoding::Keep),
            ))
            .unwrap(),
            &case["tensors"],
        );
        if case["toc"] == true {
            check_config(&ModelConfig::of(&store).unwrap().unwrap(), &case["config"]);
            assert!(store.blob("tokenizer").unwrap().is_some());
        }
    }
}

/// A V1 container of zeros, which takes no room on the disk.
fn container_of_zeros(blobs: &[(String, usize)]) -> tempfile::NamedTempFile {
    let mut keys = Vec::new();
    let mut ranges = Vec::new();
    let mut end = (16 + 32 * blobs.len()).next_multiple_of(256);
    for (key, len) in blobs {
        keys.extend(key.bytes().chain([0; 16]).take(16));
        ranges.extend([end, *len].map(|n| (n as u64).to_le_bytes()).as_flattened());
        end += len.next_multiple_of(256);
    }
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(
        &[
            &b"SBS\n"[..],
            &(blobs.len() as u32).to_le_bytes(),
            &(end as u64).to_le_bytes(),
            &keys,
            &ranges,
        ]
        .concat(),
    )
    .unwrap();
    file.seek(SeekFrom::Start(end as u64 - 1)).and_then(|_| file.write_all(&[0])).unwrap();
    file
}

#[test]
fn without_a_toc_the_model_is_recognised_and_doubt_is_not_guessed_away() {
    // Gemma 3 1B, which has as many layers as Gemma 2 2B.
    let d = 1152;
    let f = 6912;
    let mut blobs =
        vec![("Bc_embedding".to_owned(), 2 * 262_144 * d), ("Bc_final_norm".into(), 2 * d)];
    for layer in 0..26 {
        let norms =
            ["Bpre_att_ns", "Bpost_att_ns", "Bpre_ff_ns", "Bpost_ff_ns"].map(|key| (key, 2 * d));
        let others = [
            ("Bquery_norm", 512),
            ("Bkey_norm", 512),
            ("$att_ein", 4 * d * 256),
            ("$qkv_ein", 6 * 256 * d),
            ("$gating_ein", 2 * f * d),
            ("2linear_w", d * f / 256 * 144),
        ];
        blobs.extend(
            norms.into_iter().chain(others).map(|(key, len)| (format!("{key}_{layer}"), len)),
        );
    }
    let file = container_of_zeros(&blobs);
    let file = Bytes::map(&file).unwrap();
    let mut options = ReadOptions::default();
    assert_fails(gemma::read(file.clone(), &options), "NUQ layout cannot be told");
    options.nuq_layout = Some(NuqLayout::TablesFirst);
    let store = gemma::read(file.clone(), &options).unwrap();
    assert_eq!(ModelConfig::of(&store).unwrap().unwrap().model, Model::Gemma3_1b);
    let converted = gemma::convert(&store, &PackOptions::default()).unwrap().store;
    assert_eq!(ModelConfig::of(&converted).unwrap().unwrap().weight, WeightType::Nuq);
    assert_eq!(
        converted.get("att_w_25").unwrap().expect_shape([d, 1024]).unwrap().dtype(),
        DType::Sfp
    );
    options.model = Some(Model::Gemma2_2b);
    assert_fails(gemma::read(file, &options), "another model");
}

fn checkpoint(model: &Value) -> Store {
    let mut store = packmat_formats::safetensors::read(bytes(&model["checkpoint"])).unwrap();
    store.insert_file("config.json", Bytes::new(model["hf_config"].to_string()));
    store.insert_file("tokenizer.model", Bytes::new(b"\n\x05piece"));
    store
}

fn converted(source: &Store, options: &PackOptions) -> (Store, Vec<String>) {
    let conversion = gemma::convert(source, options).unwrap();
    let file = packed(&conversion.store, &conversion.options);
    // gemma.cpp goes by the toc alone.
    let rows = toc::read(&BlobStore::new(file.clone()).unwrap().get(toc::KEY).unwrap()).unwrap();
    let store = Store::from_bytes(file).unwrap();
    let listed = rows.iter().map(|row| (row.key.as_str(), row.dtype, &row.shape[..], row.scale));
    assert!(listed.eq(store.entries().iter().map(|entry| (
        entry.name(),
        entry.dtype(),
        &entry.shape()[..],
        entry.scale()
    ))));
    (store, conversion.notes)
}

#[track_caller]
fn assert_same_tensors(a: &Store, b: &Store) {
    assert_eq!(a.entries().len(), b.entries().len());
    a.entries().iter().for_each(|entry| {
        assert!(entry.same_bytes(b.get(entry.name()).unwrap()).unwrap(), "{entry:?}")
    });
}

#[test]
fn checkpoints_convert_as_upstream_does_and_come_back() {
    assert_eq!(manifest("models").len(), 2);
    for model in manifest("models") {
        let source = checkpoint(&model);
        let (ours, _) = converted(&source, &PackOptions::default().codec(Codec::Bf16));
        let back = gemma::to_hugging_face(&ours).unwrap();
        assert_same_tensors(&source, &back);
        assert_eq!(*back.file("tokenizer.model").unwrap().unwrap(), *b"\n\x05piece");

        for file in list(&model["files"]) {
            let theirs = gemma::read(bytes(&file["file"]), &ReadOptions::default()).unwrap();
            check_tensors(&theirs, &file["tensors"]);
            let (migrated, notes) = converted(&theirs, &PackOptions::default());
            assert!(notes.iter().all(|note| !note.contains("requantized")), "{notes:?}");
            check_config(&ModelConfig::of(&migrated).unwrap().unwrap(), &file["config"]);
            assert_same_tensors(
                &gemma::to_hugging_face(&theirs).unwrap(),
                &gemma::to_hugging_face(&migrated).unwrap(),
            );
            if file["weights"] == "bf16" {
                assert_same_tensors(&ours, &migrated);
                assert_same_tensors(&source, &gemma::to_hugging_face(&theirs).unwrap());
                let mut config = ModelConfig::of(&ours).unwrap().unwrap();
                config.display_name = "tiny".into();
                check_config(&config, &file["config"]);
            }
        }
    }
}

#[test]
fn the_rules_on_types_are_kept_and_reported() {
    let model = &manifest("models")[0];
    let source = checkpoint(model);
    let options = PackOptions::default;
    let weight = |store: &Store| ModelConfig::of(store).unwrap().unwrap().weight;
    assert_eq!(weight(&converted(&source, &options()).0), WeightType::Sfp);
    for (options, embedding) in [
        (options(), DType::Bf16),
        (options().codec(Codec::Sfp), DType::Bf16),
        (options().codec(Codec::Nuq), DType::I8),
        (options().tensor("c_embedding", Codec::Sfp), DType::Sfp),
    ] {
        assert_eq!(converted(&source, &options).0.get("c_embedding").unwrap().dtype(), embedding);
    }
    let (small, notes) = converted(&source, &options().codec(Codec::Nuq));
    assert!(weight(&small) == WeightType::Nuq && notes.concat().contains("GEMMA_ENABLE_NUQ=1"));
    assert!(notes.concat().contains("VBMI"));
    assert_fails(gemma::convert(&source, &options().codec(Codec::F16)), "no such type");
    assert_fails(
        gemma::convert(&source, &options().tensor("gating1_w_1", Codec::I8)),
        "gating2_w_1",
    );
    assert_fails(gemma::convert(&source, &options().tensor("*_ns_*", Codec::Sfp)), "norms");
    let mut with_json = source.clone();
    with_json.insert_file("tokenizer.model", Bytes::new("{}"));
    assert_fails(gemma::convert(&with_json, &options()), "SentencePiece");
    let mut untied = source.clone();
    untied
        .insert(Entry::new("lm_head.weight", Tensor::from_values([1], vec![0f32]).unwrap()))
        .unwrap();
    assert_fails(gemma::convert(&untied, &options()), "tie_word_embeddings");

    // Stacked attention weights with runs of 16 values cannot be split without cutting NUQ groups.
    let stacked = gemma::read(bytes(&model["files"][0]["file"]), &ReadOptions::default()).unwrap();
    let stacked = Store::from_bytes(packed(&stacked, &options().codec(Codec::Nuq))).unwrap();
    let (split, notes) = converted(&stacked, &options());
    assert!(notes.concat().contains("requantized 2 tensors"), "{notes:?}");
    assert_eq!(split.get("att_w_0").unwrap().dtype(), DType::Nuq);
    assert_eq!(
        split.get("gating2_w_1").unwrap().to_f32().unwrap(),
        stacked.get("gating_ein_1").unwrap().to_f32().unwrap()[4096..]
    );
    assert_eq!(*split.blob(Key::new("tokenizer").unwrap()).unwrap().unwrap(), *b"unavailable");
}

/// The tiny Gemma 3 with further settings and side files.
fn gemma3_with(settings: &Value, files: &[(&str, &str)]) -> Store {
    let model = &manifest("models")[1];
    let mut config = model["hf_config"].clone();
    config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    let mut source = checkpoint(model);
    source.insert_file("config.json", Bytes::new(config.to_string()));
    files.iter().for_each(|&(name, text)| source.insert_file(name, Bytes::new(text.to_owned())));
    source
}

#[test]
fn what_gemma_cpp_would_compute_otherwise_is_refused() {
    let linear = json!({ "rope_type": "linear", "factor": 8.0 });
    for (settings, cause) in [
        (json!({ "rope_scaling": linear }), "rope_scaling"),
        (json!({ "rope_parameters": { "full_attention": linear } }), "rope_parameters"),
        (json!({ "eos_token_id": [1, 50, 51] }), "would not stop at [51]"),
    ] {
        let source = gemma3_with(&settings, &[]);
        assert_fails(gemma::convert(&source, &PackOptions::default()).map(drop), cause);
    }
}

#[test]
fn the_gate_and_the_up_matrix_get_a_wider_type_together() {
    let source = gemma3_with(&json!({}), &[]);
    let gate = source.get("model.layers.0.mlp.gate_proj.weight").unwrap().clone();
    let mut values = gate.to_f32().unwrap();
    values.iter_mut().step_by(gate.shape()[1]).for_each(|weight| *weight *= 1e8);
    let spiky = Entry::new(gate.name(), Tensor::from_values(gate.shape(), values).unwrap());
    let others = source.entries().iter().filter(|entry| entry.name() != gate.name()).cloned();
    let source = source.with_entries(others.chain([spiky])).unwrap();
    let (packed, _) = converted(&source, &PackOptions::default().codec(Codec::Sfp));
    let types =
        ["gating1_w_0", "gating2_w_0", "gating2_w_1"].map(|name| packed.get(name).unwrap().dtype());
    assert_eq!(types, [DType::Bf16, DType::Bf16, DType::Sfp]);
}

#[test]
fn the_text_part_of_a_larger_model_gets_its_rope_scaling_back() {
    let linear = json!({ "rope_type": "linear", "factor": 8.0 });
    let config_of = |store: &Store| -> Value {
        serde_json::from_slice(&store.file("config.json").unwrap().unwrap()).unwrap()
    };
    let scaled = gemma3_with(&json!({ "rope_scaling": linear }), &[]);
    let whole = json!({ "model_type": "gemma3", "text_config": config_of(&scaled) });
    // Release 0.2 stored such files.
    let (mut packed, _) = converted(&gemma3_with(&json!({}), &[]), &PackOptions::default());
    packed.insert_file("config.json", Bytes::new(whole.to_string()));
    let back = config_of(&gemma::to_hugging_face(&packed).unwrap());
    assert_eq!([&back["model_type"], &back["rope_scaling"]], [&json!("gemma3_text"), &linear]);
}

#[test]
fn only_a_template_or_several_end_tokens_mean_instruction_tuned() {
    let tokenizer = "tokenizer_config.json";
    let generation = "generation_config.json";
    for (ends, file, is_tuned, second_end) in [
        (json!(1), (tokenizer, r#"{"chat_template": null}"#), false, 106),
        (json!([1]), (generation, r#"{"eos_token_id": 1}"#), false, 106),
        (json!(1), (tokenizer, r#"{"chat_template": "{{ x }}"}"#), true, 106),
        (json!(1), ("chat_template.jinja", "{{ x }}"), true, 106),
        (json!(1), (generation, r#"{"eos_token_id": [1, 50]}"#), false, 50),
        (json!([1, 50]), (generation, "{}"), true, 50),
    ] {
        let source = gemma3_with(&json!({ "eos_token_id": ends }), &[file]);
        let config =
            ModelConfig::of(&converted(&source, &PackOptions::default()).0).unwrap().unwrap();
        assert_eq!(config.wrapping != gemma::Wrapping::Pretrained, is_tuned, "{file:?}");
        assert_eq!([config.eos_id, config.secondary_eos_id], [Some(1), Some(second_end)]);
    }
}
