//! Checkpoints to llama.cpp's form and back. `packmat-llm`'s tests run the results.

use packmat_formats::gguf::{self, Metadata, Value};
use packmat_formats::transformer::Config;
use packmat_tensor::{Bytes, Codec, DType, Encoding, Entry, Ggml, PackOptions, Store, Tensor};
use serde_json::json;

use super::container::keys;
use super::{rewritten, sample, written};
use crate::assert_fails;

const MODELS: [&str; 7] =
    ["llama", "qwen2", "qwen3", "gemma3", "mixtral", "qwen3moe", "granitemoe"];

pub(super) fn keep() -> PackOptions {
    PackOptions::default().codec(Encoding::Keep)
}

pub(super) fn assert_close(found: &Store, expected: &Store) {
    assert_eq!(found.entries().len(), expected.entries().len());
    for expected in expected.entries() {
        let found = found.get(expected.name()).unwrap().expect_shape(expected.shape()).unwrap();
        let mut pairs = found.to_f32().unwrap().into_iter().zip(expected.to_f32().unwrap());
        // Only vectors are computed, and so rounded.
        let tolerance = if expected.shape().len() == 1 { 1e-6 } else { 0.0 };
        assert!(pairs.all(|(a, b)| (a - b).abs() <= tolerance), "{expected:?}");
    }
}

pub(super) fn side_file(store: &Store, name: &str) -> serde_json::Value {
    serde_json::from_slice(&store.file(name).unwrap().unwrap()).unwrap()
}

pub(super) fn edited(mut store: Store, file: &str, changes: serde_json::Value) -> Store {
    let mut settings = side_file(&store, file);
    settings.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    store.insert_file(file, Bytes::new(settings.to_string()));
    store
}

pub(super) fn with_key(mut store: Store, key: &str, value: impl Into<Value>) -> Store {
    let mut metadata = Metadata::of(&store).unwrap().unwrap();
    metadata.insert(key, value);
    metadata.attach_to(&mut store);
    store
}

#[test]
fn checkpoints_become_the_reference_files() {
    for model in MODELS {
        let expected = sample(&format!("models/{model}/model.gguf"));
        let found = rewritten(&sample(&format!("models/{model}")), &keep());
        assert_close(&found, &expected);
        assert!(
            expected
                .entries()
                .iter()
                .all(|entry| found.get(entry.name()).unwrap().dtype() == entry.dtype())
        );
        let metadata = Metadata::of(&found).unwrap().unwrap();
        for (key, value) in keys(&expected) {
            // The scores have the same order, which the tokenizers' tests show.
            if !["general.name", "tokenizer.ggml.scores"].contains(&key.as_str()) {
                assert_eq!(metadata.get(&key), Some(value), "{key} of {model}");
            }
        }
    }
}

#[test]
fn the_reference_files_become_the_checkpoints() {
    for model in MODELS {
        // The folder has the expected logits too.
        let expected = sample(&format!("models/{model}")).only(&["model.*", "lm_head.*"]);
        let found = gguf::to_hugging_face(&sample(&format!("models/{model}/model.gguf"))).unwrap();
        assert_eq!(found.notes(), [""; 0]);
        assert_close(&found, &expected);

        let config = side_file(&found, "config.json");
        for (name, value) in side_file(&expected, "config.json").as_object().unwrap() {
            assert!(
                config[name] == *value || name == "sliding_window_pattern",
                "{name} of {model}: {config}"
            );
        }
        assert_eq!(Config::of(&found).unwrap().layers, Config::of(&expected).unwrap().layers);
        let [found_settings, settings] =
            [&found, &expected].map(|store| side_file(store, "tokenizer_config.json"));
        for name in ["eos_token", "pad_token", "unk_token", "chat_template"] {
            assert_eq!(found_settings[name], settings[name], "{name} of {model}");
        }
    }
}

#[test]
fn a_description_travels_both_ways_and_other_metadata_is_named() {
    let mut checkpoint = sample("models/llama");
    let strings = [("general.license", "mit"), ("trainer", "ours")];
    checkpoint.metadata_mut().extend(strings.map(|(key, text)| (key.into(), text.into())));
    let (file, notes) = written(&checkpoint, &keep()).unwrap();
    assert!(notes.contains("trainer") && !notes.contains("general.license"), "{notes}");
    let back = gguf::to_hugging_face(&gguf::read(Bytes::new(file)).unwrap()).unwrap();
    assert_eq!(back.metadata()["general.license"], "mit");
}

#[test]
fn a_transposed_matrix_is_not_passed_off_as_a_checkpoints() {
    let model = sample("models/llama/model.gguf").transposed(&["blk.0.attn_q.weight"]).unwrap();
    assert_fails(gguf::to_hugging_face(&model), "transposed");
}

#[test]
fn an_engine_gets_the_matrices_where_they_are_mapped() {
    let file = sample("models/llama/model.gguf");
    let (noted, _) = gguf::in_place(&file).unwrap();
    let address = |store: &Store, name: &str| store.get(name).unwrap().stored().unwrap().as_ptr();
    assert_eq!(
        address(&noted, "model.layers.0.self_attn.q_proj.weight"),
        address(&file, "blk.0.attn_q.weight")
    );
}

#[test]
fn the_types_of_a_quantized_model() {
    let dtypes = |model: &str, options: PackOptions| {
        let file = rewritten(&sample(model), &options);
        let label = Metadata::of(&file).unwrap().unwrap().get("general.file_type").unwrap();
        let of =
            |name: &str| file.get(name).map_or("none".into(), |entry| entry.dtype().to_string());
        let names =
            ["token_embd.weight", "output.weight", "blk.0.attn_q.weight", "blk.0.attn_q.bias"];
        format!("{} {label}", names.map(of).join(" "))
    };
    let q4_0 = PackOptions::default().codec(Ggml::Q4_0);
    assert_eq!(dtypes("models/llama", PackOptions::default()), "q8_0 q8_0 q8_0 f32 7");
    assert_eq!(dtypes("models/llama", q4_0.clone()), "q4_0 q8_0 q4_0 f32 2");
    assert_eq!(dtypes("models/llama/model.gguf", q4_0.clone()), "q4_0 q8_0 q4_0 f32 2");
    assert_eq!(dtypes("models/qwen2", q4_0), "q8_0 none q4_0 f32 2");
    assert_fails(
        written(&sample("models/qwen2"), &keep().tensor("*norm*", Codec::F16)),
        "such parameters in f32",
    );
}

#[test]
fn a_model_that_llama_cpp_would_run_wrongly_is_refused() {
    for (model, file, changes, cause) in [
        ("gemma3", "config.json", json!({ "query_pre_attn_scalar": 16 }), "query_pre_attn_scalar"),
        (
            "gemma3",
            "config.json",
            json!({ "layer_types": ["full_attention", "sliding_attention", "full_attention"] }),
            "period",
        ),
        ("llama", "config.json", json!({ "rope_theta": 0 }), "rope_theta"),
        ("gemma3", "config.json", json!({ "query_pre_attn_scalar": -1 }), "scalar to -1"),
        ("gemma3", "config.json", json!({ "final_logit_softcapping": 0 }), "softcapping to 0"),
        (
            "gemma3",
            "tokenizer.json",
            json!({ "pre_tokenizer": { "type": "Whitespace" } }),
            "pre_tokenizer",
        ),
        (
            "gemma3",
            "tokenizer.json",
            json!({ "normalizer": { "type": "Replace", "content": "t" } }),
            "Replace",
        ),
        ("llama", "config.json", json!({ "hidden_act": "relu" }), "hidden_act"),
        ("llama", "config.json", json!({ "intermediate_size": 32 }), "its shape is [64, 64]"),
        (
            "qwen2",
            "config.json",
            json!({ "rope_scaling": { "type": "yarn", "factor": 2, "beta_fast": 8 } }),
            "beta_fast",
        ),
        (
            "qwen2",
            "tokenizer.json",
            json!({ "pre_tokenizer": { "type": "Whitespace" } }),
            "pre_tokenizer",
        ),
        ("qwen2", "tokenizer.json", json!({ "normalizer": { "type": "Lowercase" } }), "Lowercase"),
    ] {
        assert_fails(
            written(&edited(sample(&format!("models/{model}")), file, changes), &keep()),
            cause,
        );
    }
}

#[test]
fn a_sliding_window_outside_gemma_shortens_the_context() {
    let mistral = json!({ "model_type": "mistral", "sliding_window": 16 });
    let (file, notes) =
        written(&edited(sample("models/llama"), "config.json", mistral), &keep()).unwrap();
    assert!(notes.contains("16 tokens, not 256"), "{notes}");
    let metadata = Metadata::of(&gguf::read(Bytes::new(file)).unwrap()).unwrap().unwrap();
    assert_eq!(metadata.get("llama.context_length"), Some(Value::U32(16)));
}

#[test]
fn another_architecture_becomes_a_plain_file_with_a_note() {
    let store = edited(sample("models/llama"), "config.json", json!({ "model_type": "gpt2" }));
    let (file, notes) = written(&store, &PackOptions::default()).unwrap();
    assert!(notes.contains("\"gpt2\"") && notes.contains("side files): config.json"), "{notes}");
    let file = gguf::read(Bytes::new(file)).unwrap();
    assert_eq!(file.get("lm_head.weight").unwrap().dtype(), DType::Ggml(Ggml::Q8_0));
}

#[test]
fn the_text_model_is_taken_out_of_a_gemma_that_sees_images() {
    let text = sample("models/gemma3");
    let nested = text
        .entries()
        .iter()
        .map(|entry| entry.clone().renamed(format!("language_model.{}", entry.name())));
    let tower = Entry::new("vision_tower.w", Tensor::from_values([1], vec![0f32]).unwrap());
    let mut whole = text.with_entries(nested.chain([tower])).unwrap();
    let config = json!({ "model_type": "gemma3", "text_config": side_file(&text, "config.json") });
    whole.insert_file("config.json", Bytes::new(config.to_string()));
    let (file, notes) = written(&whole, &keep()).unwrap();
    assert!(
        file == written(&text, &keep()).unwrap().0 && notes.contains("vision_tower.w"),
        "{notes}"
    );
}

#[test]
fn a_sentencepiece_model_serves_without_a_tokenizer_json() {
    let reference = Metadata::of(&sample("models/gemma3/model.gguf")).unwrap().unwrap();
    let get = |name: &str| json!(reference.get(&format!("tokenizer.ggml.{name}")).unwrap());
    let [texts, scores, kinds] = ["tokens", "scores", "token_type"].map(get);
    let field = |tag: u8, bytes: &[u8]| [&[tag << 3 | 2, bytes.len() as u8], bytes].concat();
    // The method is BPE, no space is added, and none is removed.
    let mut model = [field(2, &[3 << 3, 2]), field(3, &[3 << 3, 0, 4 << 3, 0])].concat();
    for id in 0..352 {
        let score = (scores[id].as_f64().unwrap() as f32).to_le_bytes();
        let kind = [3 << 3, kinds[id].as_u64().unwrap() as u8];
        let piece =
            [&field(1, texts[id].as_str().unwrap().as_bytes())[..], &[2 << 3 | 5], &score, &kind]
                .concat();
        model.extend(field(1, &piece));
    }
    let mut store = sample("models/gemma3");
    store.remove_file("tokenizer.json").unwrap();
    assert!(written(&store, &keep()).unwrap().1.contains("only token ids"));
    for (normalizer, cause) in
        [(field(1, b"nmt_nfkc"), "nmt_nfkc"), (vec![4 << 3, 1], "extra spaces")]
    {
        store.insert_file(
            "tokenizer.model",
            Bytes::new([&model[..], &field(3, &normalizer)].concat()),
        );
        assert_fails(written(&store, &keep()), cause);
    }
    store.insert_file("tokenizer.model", Bytes::new(model));
    let found = Metadata::of(&rewritten(&store, &keep())).unwrap().unwrap();
    for key in reference.keys().filter(|key| key.starts_with("tokenizer.")) {
        assert_eq!(found.get(key), reference.get(key), "{key}");
    }

    store.insert_file("tokenizer_config.json", Bytes::new("{}"));
    store.insert_file("added_tokens.json", Bytes::new(r#"{"<|im_end|>": 351}"#));
    store.insert_file("special_tokens_map.json", Bytes::new(r#"{"eos_token": "<|im_end|>"}"#));
    let older = Metadata::of(&rewritten(&store, &keep())).unwrap().unwrap();
    assert_eq!(older.get("tokenizer.ggml.eos_token_id"), Some(Value::U32(351)));
}

#[test]
fn fused_matrices_scales_and_odd_rope_factors_are_understood() {
    let file = sample("models/llama/model.gguf");
    let expected = gguf::to_hugging_face(&file).unwrap();
    let values = |name: String| file.get(&name).unwrap().to_f32().unwrap();
    let fused = |ending: &str, shape: &[usize]| {
        let all =
            ["q", "k", "v"].map(|part| values(format!("blk.0.attn_{part}.{ending}"))).concat();
        Entry::new(format!("blk.0.attn_qkv.{ending}"), Tensor::from_values(shape, all).unwrap())
    };
    let vector = |name: &str, values: Vec<f32>| {
        Entry::new(name, Tensor::from_values([values.len()], values).unwrap())
    };
    let halved = values("output.weight".into()).iter().map(|value| value / 2.0).collect();
    let divisors = vec![1.0, 3.0, 2.0, 1.0, 1.0, 5.0, 1.0, 2.0];
    let new = [
        fused("weight", &[128, 64]),
        fused("bias", &[128]),
        vector("output.weight", halved).reshaped([320, 64]).unwrap(),
        vector("output.scale", vec![2.0]),
        vector("rope_freqs.weight", divisors.clone()),
    ];
    let replaced =
        ["blk.0.attn_q.", "blk.0.attn_k.", "blk.0.attn_v.", "output.weight", "rope_freqs"];
    let kept = file
        .entries()
        .iter()
        .filter(|entry| !replaced.iter().any(|start| entry.name().starts_with(start)));
    let found =
        gguf::to_hugging_face(&file.with_entries(kept.cloned().chain(new)).unwrap()).unwrap();
    assert_close(&found, &expected);
    assert_eq!(
        rewritten(&found, &keep()).get("rope_freqs.weight").unwrap().to_f32().unwrap(),
        divisors
    );
}

#[test]
fn a_file_that_is_not_understood_says_why() {
    let qwen = || sample("models/qwen2/model.gguf");
    assert_fails(
        gguf::to_hugging_face(&with_key(qwen(), "general.architecture", "phi3")),
        "\"phi3\"",
    );
    assert_fails(
        gguf::to_hugging_face(&with_key(qwen(), "qwen2.expert_count", 8u32)),
        "qwen2.expert_count is 8",
    );
    assert_fails(
        gguf::to_hugging_face(&with_key(qwen(), "qwen2.block_count", "2")),
        "qwen2.block_count",
    );
    assert_fails(gguf::to_hugging_face(&with_key(qwen(), "qwen2.block_count", 1u32)), "blk.1.");
    assert_fails(
        gguf::to_hugging_face(&with_key(qwen(), "qwen2.rope.dimension_count", 8u32)),
        "dimension_count",
    );
    let noted = gguf::to_hugging_face(&with_key(qwen(), "tokenizer.ggml.pre", "falcon")).unwrap();
    assert!(
        noted.notes()[0].contains("\"falcon\"") && noted.file("tokenizer.json").unwrap().is_none()
    );
    assert!(side_file(&noted, "tokenizer_config.json")["chat_template"].is_string());
}
