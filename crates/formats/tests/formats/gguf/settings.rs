//! Settings are honoured however they are spelled, or else refused.

use packmat_formats::gguf::{self, Metadata, Value};
use packmat_formats::transformer::{Config, Rope, Scaling};
use packmat_tensor::{Bytes, Store};
use serde_json::json;

use super::models::{edited, keep, side_file, with_key};
use super::{rewritten, sample, written};
use crate::assert_fails;

fn qwen_with(changes: serde_json::Value) -> Store {
    let without = json!({ "rope_scaling": null, "rope_parameters": null, "rope_theta": 500.0 });
    edited(edited(sample("models/qwen2"), "config.json", without), "config.json", changes)
}

fn without_keys(mut store: Store, unwanted: &str) -> Store {
    let old = Metadata::of(&store).unwrap().unwrap();
    let mut new = Metadata::default();
    old.keys()
        .filter(|key| !key.contains(unwanted))
        .for_each(|key| new.insert(key, old.get(key).unwrap()));
    new.attach_to(&mut store);
    store
}

#[test]
fn rope_is_read_as_transformers_reads_it() {
    let rope = |changes| Config::of(&qwen_with(changes)).unwrap().layers[0].rope.clone();
    let yarn =
        json!({ "rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64 });
    assert_eq!(
        rope(json!({ "rope_scaling": yarn, "original_max_position_embeddings": 32 })),
        Rope { base: 500.0, scaling: Scaling::Yarn { factor: 4.0, original_context: 32 } }
    );
    let linear = json!({ "rope_type": "linear", "factor": 2.0, "rope_theta": 9.0 });
    assert_eq!(
        rope(json!({ "rope_scaling": {}, "rope_parameters": linear })),
        Rope { base: 9.0, scaling: Scaling::Linear(2.0) }
    );
}

#[test]
fn a_config_that_changes_the_arithmetic_in_another_way_is_refused() {
    let linear = json!({ "rope_type": "linear", "factor": 2.0 });
    for (changes, cause) in [
        (json!({ "rope_parameters": { "partial_rotary_factor": 0.5 } }), "partial_rotary_factor"),
        (
            json!({ "rope_scaling": { "rope_type": "default", "mrope_section": [2, 3, 3] } }),
            "mrope_section",
        ),
        (json!({ "rope_scaling": "linear" }), "rope_scaling"),
        (json!({ "rope_parameters": { "rope_theta": "1e6" } }), "rope_theta"),
        (
            json!({ "rope_scaling": linear, "rope_parameters": { "rope_theta": 9.0 } }),
            "drops the rope_theta",
        ),
        (json!({ "is_causal": false }), "is_causal"),
        (json!({ "final_logit_softcapping": 30.0 }), "final_logit_softcapping"),
        (json!({ "eos_token_id": "</s>" }), "eos_token_id"),
    ] {
        assert_fails(Config::of(&qwen_with(changes)), cause);
    }
    for (file, text, cause) in
        [("generation_config.json", "{", "not valid"), ("adapter_config.json", "{}", "adapter")]
    {
        let mut store = sample("models/qwen2");
        store.insert_file(file, Bytes::new(text));
        assert_fails(Config::of(&store), cause);
    }
}

#[test]
fn ollamas_keys_for_the_bases_count() {
    let bare = without_keys(sample("models/gemma3/model.gguf"), "freq_base");
    let global = with_key(bare, "gemma3.rope.global.freq_base", 5e5f32);
    let file = with_key(global, "gemma3.rope.local.freq_base", 7e3f32);
    let config = side_file(&gguf::to_hugging_face(&file).unwrap(), "config.json");
    assert_eq!([&config["rope_theta"], &config["rope_local_base_freq"]], [5e5, 7e3]);
    let repacked = Metadata::of(&rewritten(&file, &keep())).unwrap().unwrap();
    assert_eq!(repacked.get("gemma3.rope.freq_base"), Some(Value::F32(5e5)));
    assert_fails(
        gguf::to_hugging_face(&with_key(file, "gemma3.rope.freq_base", 1e4f32)),
        "rope.global",
    );
}

#[test]
fn a_key_that_changes_the_arithmetic_is_refused_unless_it_is_neutral() {
    let with = |key: &str, value: f32| {
        gguf::to_hugging_face(&with_key(
            sample("models/qwen2/model.gguf"),
            &format!("qwen2.{key}"),
            value,
        ))
    };
    for (key, neutral) in
        [("rope.scaling.yarn_beta_fast", 32.0), ("attention.scale", 0.0), ("logit_scale", 1.0)]
    {
        with(key, neutral).unwrap();
        assert_fails(with(key, 8.0), key);
    }
    assert_fails(with("rope.of_the_future", 1.0), "rope.of_the_future");
    with("vision.patch_size", 14.0).unwrap();
}

#[test]
fn the_pooling_travels_both_ways() {
    let with = |classes: &[&str], pooling: serde_json::Value| {
        let module = |class| json!({ "path": "pool", "type": format!("sentence_transformers.models.{class}") });
        let modules = serde_json::Value::from_iter(classes.iter().map(module));
        let mut store = sample("models/qwen3");
        store.insert_file("modules.json", Bytes::new(modules.to_string()));
        store.insert_file("pool/config.json", Bytes::new(pooling.to_string()));
        store
    };
    let usual = ["Transformer", "Pooling", "Normalize"];
    let flags = json!({ "pooling_mode_cls_token": false, "pooling_mode_lasttoken": true });
    for (pooling, number) in [(flags.clone(), 3), (json!({ "pooling_mode": "mean" }), 1)] {
        let file = rewritten(&with(&usual, pooling), &keep());
        for file in [rewritten(&gguf::to_hugging_face(&file).unwrap(), &keep()), file] {
            let found = Metadata::of(&file).unwrap().unwrap().get("qwen3.pooling_type");
            assert_eq!(found, Some(Value::U32(number)));
        }
    }
    assert_fails(
        written(&with(&usual, json!({ "pooling_mode_max_tokens": true })), &keep()),
        "max_tokens",
    );
    assert_fails(written(&with(&["Pooling", "Dense"], flags), &keep()), "Dense");
}
