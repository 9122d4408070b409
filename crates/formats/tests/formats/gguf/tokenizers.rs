//! What llama.cpp would do otherwise with a tokenizer is carried over, or else refused.

use packmat_formats::gguf::{self, Array, Metadata, Value};
use packmat_tensor::{Bytes, Store};
use serde_json::json;

use super::models::{edited, keep, side_file, with_key};
use super::{rewritten, sample, written};
use crate::assert_fails;

fn with_tokenizer(model: &str, change: impl FnOnce(&mut serde_json::Value)) -> Store {
    let store = sample(&format!("models/{model}"));
    let mut tokenizer = side_file(&store, "tokenizer.json");
    change(&mut tokenizer);
    edited(store, "tokenizer.json", tokenizer)
}

fn end_tokens(file: &Store) -> Vec<u32> {
    let generation = side_file(&gguf::to_hugging_face(file).unwrap(), "generation_config.json");
    serde_json::from_value(generation["eos_token_id"].clone()).unwrap()
}

#[test]
fn a_tokenizer_that_llama_cpp_would_abort_on_or_misread_is_refused() {
    type Change = fn(&mut serde_json::Value);
    fn remove(tokenizer: &mut serde_json::Value, token: &str) {
        tokenizer["model"]["vocab"].as_object_mut().unwrap().remove(token).unwrap();
    }
    let cases: [(&str, Change, &str); 8] = [
        (
            "gemma3",
            |all| all["model"]["merges"] = json!([["b", "c"], ["a", "b"], ["ab", "c"]]),
            "\"abc\" in two pieces",
        ),
        (
            "gemma3",
            |all| {
                let start = json!({ "SpecialToken": { "id": "<bos>", "type_id": 0 } });
                let text = json!({ "Sequence": { "id": "A", "type_id": 0 } });
                all["post_processor"] = json!({ "single": [start, start, text] });
            },
            "post_processor adds",
        ),
        ("gemma3", |all| remove(all, "<0xE2>"), "<0xE2>"),
        ("gemma3", |all| all["model"]["byte_fallback"] = false.into(), "byte tokens"),
        ("gemma3", |all| all["normalizer"] = json!(null), "its spaces"),
        ("qwen2", |all| all["model"]["end_of_word_suffix"] = "</w>".into(), "end_of_word_suffix"),
        (
            "qwen2",
            |all| {
                all["added_tokens"][0] = json!({ "id": 9, "content": "cat", "single_word": true })
            },
            "\"cat\"",
        ),
        (
            "qwen2",
            |all| {
                all["model"]["unk_token"] = "a".into();
                remove(all, "~");
            },
            "'~'",
        ),
    ];
    for (model, change, cause) in cases {
        assert_fails(written(&with_tokenizer(model, change), &keep()), cause);
    }
}

#[test]
fn a_space_only_at_the_start_is_told_and_comes_back() {
    let step = json!({ "type": "Metaspace", "replacement": "\u{2581}", "prepend_scheme": "first", "split": false });
    let store = with_tokenizer("gemma3", |all| all["pre_tokenizer"] = step);
    let (file, notes) = written(&store, &keep()).unwrap();
    assert!(notes.contains("after each special token"), "{notes}");
    let back = gguf::to_hugging_face(&gguf::read(Bytes::new(file)).unwrap()).unwrap();
    assert_eq!(side_file(&back, "tokenizer.json"), side_file(&store, "tokenizer.json"));
}

#[test]
fn an_end_token_that_is_appended_to_each_text_becomes_the_main_one() {
    let store = with_tokenizer("qwen2", |all| {
        let text = json!({ "Sequence": { "id": "A", "type_id": 0 } });
        let end = json!({ "SpecialToken": { "id": "<|endoftext|>", "type_id": 0 } });
        all["post_processor"] = json!({ "single": [text, end] });
    });
    let store = edited(store, "tokenizer_config.json", json!({ "eos_token": "<|im_end|>" }));
    let metadata = Metadata::of(&rewritten(&store, &keep())).unwrap().unwrap();
    let added = side_file(&store, "tokenizer.json")["added_tokens"].clone();
    let appended =
        added.as_array().unwrap().iter().find(|token| token["content"] == "<|endoftext|>");
    let id = appended.unwrap()["id"].as_u64().unwrap() as u32;
    assert_eq!(metadata.get("tokenizer.ggml.eos_token_id"), Some(id.into()));
    assert_eq!(metadata.get("tokenizer.ggml.add_eos_token"), Some(true.into()));
}

#[test]
fn a_template_in_a_json_file_arrives() {
    for file in ["chat_template.json", "processor_config.json"] {
        let without = json!({ "chat_template": null });
        let mut store = edited(sample("models/llama"), "tokenizer_config.json", without);
        store.insert_file(file, Bytes::new(r#"{"chat_template": "{{ messages }}"}"#));
        let metadata = Metadata::of(&rewritten(&store, &keep())).unwrap().unwrap();
        assert_eq!(metadata.get("tokenizer.chat_template"), Some("{{ messages }}".into()));
    }
}

#[test]
fn a_text_ends_where_llama_cpp_or_ollama_ends_it() {
    /// The tokens from 10 on get these texts, and this kind.
    fn ends_with(texts: &[&str], kind: i32) -> Vec<u32> {
        let file = sample("models/gemma3/model.gguf");
        let keys = Metadata::of(&file).unwrap().unwrap();
        let [tokens, kinds] =
            ["tokens", "token_type"].map(|name| keys.get(&format!("tokenizer.ggml.{name}")));
        let (
            Some(Value::Array(Array::String(mut tokens))),
            Some(Value::Array(Array::I32(mut kinds))),
        ) = (tokens, kinds)
        else {
            panic!("the sample has a vocabulary")
        };
        for (id, &text) in (10..).zip(texts) {
            (tokens[id], kinds[id]) = (text.into(), kind);
        }
        let file = with_key(
            with_key(file, "tokenizer.ggml.tokens", tokens),
            "tokenizer.ggml.token_type",
            kinds,
        );
        end_tokens(&file).into_iter().filter(|id| (10..20).contains(id)).collect()
    }
    const NORMAL: i32 = 1;
    const CONTROL: i32 = 3;
    assert_eq!(
        ends_with(&["<|end_of_text|>", "<|end|>", "<|user|>", "[EOS]"], CONTROL),
        [10, 11, 13]
    );
    assert_eq!(ends_with(&["<|end|>", "<|return|>", "<|call|>"], CONTROL), [11, 12]);
    assert_eq!(ends_with(&["<EOT>"], NORMAL), [0; 0]);
    let of_ollama =
        with_key(sample("models/llama/model.gguf"), "tokenizer.ggml.eos_token_ids", vec![17i32]);
    assert!(end_tokens(&of_ollama).contains(&17));
}

#[test]
fn more_end_tokens_than_llama_cpp_stops_at_are_refused() {
    let store =
        edited(sample("models/llama"), "config.json", json!({ "eos_token_id": [11, 12, 13, 14] }));
    assert_fails(written(&store, &keep()), "would not stop at");
}
