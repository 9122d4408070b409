//! Unusual models and mistaken commands give the right result or an error, without any flag.

mod common;

use std::path::Path;

use common::{llm, open, report, write, write_gguf};
use packmat_formats::safetensors::write_folder;
use packmat_llm::{CacheType, Model, Precision, Sequence, Tokenizer};
use packmat_tensor::{Bytes, Codec, Entry, PackOptions, Store, Tensor};
use serde_json::{Value, json};

const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

/// A small Llama with an output matrix of its own.
fn llama() -> Store {
    open(Path::new(env!("CARGO_MANIFEST_DIR")).join("../formats/tests/data/gguf/models/llama"))
}

fn with_setting(mut store: Store, file: &str, key: &str, value: Value) -> Store {
    let mut settings: Value = serde_json::from_slice(&store.file(file).unwrap().unwrap()).unwrap();
    settings[key] = value;
    store.insert_file(file, Bytes::new(settings.to_string()));
    store
}

fn tied(store: Store) -> Store {
    with_setting(store, "config.json", "tie_word_embeddings", true.into())
}

/// `new_name` may also drop a tensor.
fn renamed(store: &Store, new_name: impl Fn(&str) -> Option<&str>) -> Store {
    let entries = store
        .entries()
        .iter()
        .filter_map(|entry| Some(entry.clone().renamed(new_name(entry.name())?)));
    store.with_entries(entries).unwrap()
}

fn with_tensor(store: &Store, new: Entry) -> Store {
    let others = store.entries().iter().filter(|entry| entry.name() != new.name()).cloned();
    store.with_entries(Vec::from_iter(others).into_iter().chain([new])).unwrap()
}

fn logits(store: &Store) -> Result<Vec<f32>, packmat_llm::Error> {
    Sequence::new(&Model::new(store, Precision::Exact)?, CacheType::F32)?.read(&[3, 40, 5])
}

#[track_caller]
fn assert_is_the_same_model(store: &Store, expected: &Store) {
    let folder = tempfile::tempdir().unwrap();
    write_gguf(folder.path(), store, &PackOptions::default().codec(Codec::F32));
    let expected = logits(expected).unwrap();
    for form in [store, &open(folder.path().join("model.gguf"))] {
        assert!(logits(form).unwrap().iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-4));
    }
}

#[test]
fn a_stored_output_matrix_wins_over_the_config() {
    assert_is_the_same_model(&tied(llama()), &llama());
}

#[test]
fn a_tied_table_is_found_under_any_of_its_names() {
    let both = with_tensor(&llama(), llama().get(EMBEDDING).unwrap().clone().renamed(HEAD));
    for store in [
        both.clone(),
        renamed(&both, |name| (name != HEAD).then_some(name)),
        renamed(&both, |name| (name != EMBEDDING).then_some(name)),
        renamed(&both, |name| name.strip_prefix("model.")),
    ] {
        let store = tied(store);
        assert_is_the_same_model(&store, &both);
        let converted = packmat_formats::gguf::convert(&store, &PackOptions::default()).unwrap();
        assert!(converted.store.get("output.weight").is_err());
        assert!(!converted.notes.concat().contains("lm_head"), "{:?}", converted.notes);
    }
    let headless = renamed(&both, |name| (name != HEAD).then_some(name));
    assert!(logits(&headless).unwrap_err().to_string().contains(HEAD));
}

#[test]
fn nan_is_an_error_that_says_where_it_arose() {
    let spoiled = |name: &str, value: f32| {
        let old = llama().get(name).unwrap().clone();
        let mut values = old.to_f32().unwrap();
        let [_, cols] = old.shape().rows_and_cols();
        values.iter_mut().step_by(cols + 1).for_each(|weight| *weight = value);
        with_tensor(&llama(), Entry::new(name, Tensor::from_values(old.shape(), values).unwrap()))
    };
    for name in [
        EMBEDDING,
        "model.layers.0.input_layernorm.weight",
        "model.layers.1.self_attn.k_proj.weight",
        "model.layers.1.self_attn.v_proj.weight",
        "model.layers.0.mlp.gate_proj.weight",
        HEAD,
    ] {
        let error = logits(&spoiled(name, f32::NAN)).unwrap_err().to_string();
        assert!(error.contains(name) && error.contains("NaN"), "{error}");
    }
    let error = logits(&spoiled("model.layers.1.post_attention_layernorm.weight", 1e30));
    assert!(error.unwrap_err().to_string().contains("the feed-forward network of layer 1"));

    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let keep = PackOptions::default().codec(Codec::F32);
    std::fs::write(folder.join("text"), "It was a dark and stormy night.").unwrap();
    write(folder, &spoiled(HEAD, f32::INFINITY), &keep);
    for command in [
        "generate model.sbs --ids 3",
        "eval model.sbs --text text",
        "calibrate model.sbs --text text -o stats",
    ] {
        assert_eq!(
            llm(folder, &Vec::from_iter(command.split(' '))).status.code(),
            Some(1),
            "{command}"
        );
    }
    assert!(!folder.join("stats").exists());
}

#[test]
fn no_output_replaces_an_input() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    write_gguf(folder, &llama(), &PackOptions::default());
    write_folder(&llama(), folder.join("m"), &()).unwrap();
    std::fs::write(folder.join("text"), "It was a dark and stormy night.").unwrap();
    for command in [
        "calibrate model.gguf --text text -o model.gguf",
        "calibrate model.gguf --text text -o text",
        "calibrate m --text text -o m/model.safetensors",
        "generate model.gguf --ids 3 --logits model.gguf",
        "generate m --ids 3 --logits m/tokenizer.json",
        "generate model.gguf --tokenizer m/tokenizer.json --ids 3 --logits m/tokenizer.json",
    ] {
        let arguments = Vec::from_iter(command.split(' '));
        let read = || std::fs::read(folder.join(arguments[arguments.len() - 1])).unwrap();
        let before = read();
        let errors = String::from_utf8(llm(folder, &arguments).stderr).unwrap();
        assert!(errors.contains("one of the inputs") && read() == before, "{command}: {errors}");
    }
    // What an earlier run left in the model's folder is no input.
    for _ in 0..2 {
        report(folder, &["calibrate", "m", "--text", "text", "-o", "m/stats.safetensors"]);
        report(
            folder,
            &["generate", "m", "--ids", "3", "--tokens", "0", "--logits", "m/logits.npy"],
        );
    }
}

#[test]
fn calibrate_asks_for_text_or_samples_and_for_enough_of_them() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    write(folder, &llama(), &PackOptions::default());
    std::fs::write(folder.join("text"), "Hello there").unwrap();
    let errors = |more: &[&str]| {
        String::from_utf8(
            llm(folder, &[&["calibrate", "model.sbs", "-o", "stats"], more].concat()).stderr,
        )
        .unwrap()
    };
    assert!(errors(&[]).contains("<--text <FILE>|--samples <N>>"));
    assert!(errors(&["--text", "text"]).contains("needs at least 256"));
    assert_eq!(errors(&["--text", "text", "--samples", "1"]), "");
}

#[test]
fn the_tokenizers_own_end_token_ends_a_text() {
    let store =
        with_setting(llama(), "tokenizer_config.json", "eos_token", json!({ "content": "z" }));
    let model = Model::new(&store, Precision::Exact).unwrap();
    let z = *model.tokenizer().unwrap().unwrap().encode("z").unwrap().last().unwrap();
    assert!(model.end_tokens().contains(&z));
    assert!(!Model::new(&llama(), Precision::Exact).unwrap().end_tokens().contains(&z));
}

#[test]
fn stray_bytes_become_the_replacement_character() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("tokenizer.json");
    let as_tokens =
        Vec::from_iter([0x0A, 0xF0, 0x9F, 0xC3, 0xA9].map(|byte| format!("<0x{byte:02X}>")));
    let as_characters = Vec::from_iter(["Ċ", "ð", "Ł", "Ã", "©"].map(String::from));
    let byte_level =
        json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false });
    let fallback =
        json!({ "type": "Sequence", "decoders": [{ "type": "ByteFallback" }, { "type": "Fuse" }] });
    for (bytes, decoder) in [(as_tokens, fallback), (as_characters, byte_level)] {
        let vocab = Value::from_iter(bytes.into_iter().chain(["a".into()]).zip(0..));
        let tokenizer =
            json!({ "model": { "type": "BPE", "vocab": vocab, "merges": [] }, "decoder": decoder });
        std::fs::write(&path, tokenizer.to_string()).unwrap();
        let tokenizer = Tokenizer::open(&path).unwrap();
        // Every sequence of four of the tokens.
        for number in 0..6u32.pow(4) {
            let tokens = [1, 6, 36, 216].map(|unit| number / unit % 6);
            let mut decoder = tokenizer.decoder();
            let mut text = String::from_iter(tokens.map(|token| decoder.spell(token).unwrap()));
            text += &decoder.finish().unwrap();
            let bytes = tokens.map(|token| [0x0A, 0xF0, 0x9F, 0xC3, 0xA9, b'a'][token as usize]);
            assert_eq!(text, String::from_utf8_lossy(&bytes), "{bytes:x?}");
        }
    }
}
