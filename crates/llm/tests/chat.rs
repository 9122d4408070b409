//! Chat templates, and the vocabularies of llama.cpp's own tests.

mod common;

use std::path::PathBuf;

use common::{data, llm, open, report, write};
use packmat_formats::gguf::{self, Metadata};
use packmat_llm::{Model, Precision};
use packmat_tensor::{Bytes, Encoding, PackOptions, Store};
use serde_json::json;
use tokenizers::{OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer};

fn with_file(model: &str, name: &str, text: String) -> Store {
    let mut store = open(data(model));
    store.insert_file(name, Bytes::new(text));
    store
}

fn prompt(template: &str, words: &str) -> Result<Option<String>, packmat_llm::Error> {
    Model::new(&with_file("gemma3", "chat_template.jinja", template.into()), Precision::Exact)?
        .chat_prompt(words)
}

#[test]
fn a_template_is_rendered_as_transformers_does() {
    let template = "{{ bos_token }}\r
{% for message in messages %}\r
    {% if message.role.startswith('us') and tools is none and tools is not iterable %}\r
<{{ message['content'].strip() }}>\r
    {% endif %}\r
    {% break %}\r
{% endfor %}\r
{%-generation -%} {{ strftime_now('%Y') | int > 2000 and 'now' }} {%- endgeneration %}\r
{% if add_generation_prompt %}!{% endif %}\r\n";
    assert_eq!(prompt(template, " {{ a & b }} ").unwrap().unwrap(), "<bos>\n<{{ a & b }}>\nnow!");
}

#[test]
fn json_is_written_as_python_writes_it() {
    let template = "{{ [messages[0].content, 1] | tojson(ensure_ascii=False) }}";
    assert_eq!(
        prompt(template, r"What's <é> & \u003c?").unwrap().unwrap(),
        r#"["What's <é> & \\u003c?", 1]"#
    );
}

#[test]
fn tekken_splits_as_mistral_does() {
    let mut store = open(data("qwen2").join("model.gguf"));
    let mut keys = Metadata::of(&store).unwrap().unwrap();
    keys.insert("tokenizer.ggml.pre", "tekken");
    keys.attach_to(&mut store);
    let json = gguf::to_hugging_face(&store).unwrap().file("tokenizer.json").unwrap().unwrap();
    let tokenizer = tokenizers::Tokenizer::from_bytes(&*json).unwrap();

    let words =
        ["i", "Phone", " HTTPServer", " don", "'t", " ", "1", "2", ":\n/", "a", " ", " e\u{301}"];
    let text = words.concat();
    let mut split = PreTokenizedString::from(text.as_str());
    tokenizer.get_pre_tokenizer().unwrap().pre_tokenize(&mut split).unwrap();
    let found = split.get_splits(OffsetReferential::Original, OffsetType::Byte);
    assert_eq!(Vec::from_iter(found.iter().map(|&(_, (start, end), _)| &text[start..end])), words);
}

#[test]
fn a_template_that_fails_says_why() {
    for (template, cause) in [
        ("{{ raise_exception('a system turn comes first') }}", "a system turn comes first"),
        ("{% for %}", "syntax error"),
        (
            "{% for a in range(9999) %}{% for b in range(9999) %}{{ '' }}{% endfor %}{% endfor %}",
            "fuel",
        ),
    ] {
        let error = prompt(template, "").unwrap_err().to_string();
        assert!(error.contains("chat template") && error.contains(cause), "{error}");
    }
}

#[test]
fn chat_reads_the_turn_and_no_second_start_token() {
    let folder = tempfile::tempdir().unwrap();
    let tokens = |model: PathBuf, more: &[&str]| {
        let arguments = [&["generate", model.to_str().unwrap(), "--tokens", "0"], more].concat();
        report(folder.path(), &arguments)["prompt_tokens"].as_array().unwrap().clone()
    };
    for model in [data("gemma3"), data("gemma3").join("model.gguf")] {
        let by_hand = "<start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>assistant\n";
        assert_eq!(
            tokens(model.clone(), &["--chat", "--prompt", "Hi"]),
            tokens(model, &["--prompt", by_hand])[1..]
        );
    }
    let output = llm(
        folder.path(),
        &["generate", data("llama").to_str().unwrap(), "--chat", "--prompt", "Hi"],
    );
    assert!(
        !output.status.success()
            && String::from_utf8_lossy(&output.stderr).contains("no chat template")
    );
}

#[test]
fn a_text_that_ends_at_once_gets_a_hint() {
    let folder = tempfile::tempdir().unwrap();
    let any_token_ends = json!({ "eos_token_id": Vec::from_iter(0..1000) }).to_string();
    for (model, more, hint) in [
        ("qwen2", None, "try --chat"),
        ("qwen2", Some("--chat"), "--ignore-end"),
        ("llama", None, "--ignore-end"),
    ] {
        let store = with_file(model, "generation_config.json", any_token_ends.clone());
        write(folder.path(), &store, &PackOptions::default().codec(Encoding::Keep));
        let arguments =
            Vec::from_iter(["generate", "model.sbs", "--prompt", "Hi"].into_iter().chain(more));
        let notes = String::from_utf8(llm(folder.path(), &arguments).stderr).unwrap();
        assert!(notes.contains("at once") && notes.contains(hint), "{notes}");
    }
}

/// Each vocabulary is a GGUF file without tensors, so it takes the place of a tiny model's own.
#[test]
#[ignore = "needs PACKMAT_VOCABULARIES, the folder `models` of llama.cpp's source"]
fn the_vocabularies_of_llama_cpp_give_its_tokens() {
    let folder = PathBuf::from(
        std::env::var_os("PACKMAT_VOCABULARIES").expect("PACKMAT_VOCABULARIES is set"),
    );
    for name in ["qwen35", "gemma-4", "deepseek-coder", "deepseek-llm", "gpt-2", "llama-spm"] {
        let path = |ending: &str| folder.join(format!("ggml-vocab-{name}.gguf{ending}"));
        let vocabulary = Metadata::of(&open(path(""))).unwrap().unwrap();
        let mut store = open(data("llama").join("model.gguf"));
        let settings = Metadata::of(&store).unwrap().unwrap();
        let mut keys = Metadata::default();
        for (source, has_tokenizer) in [(&settings, false), (&vocabulary, true)] {
            for key in source.keys().filter(|key| key.starts_with("tokenizer.") == has_tokenizer) {
                keys.insert(key, source.get(key).unwrap());
            }
        }
        keys.attach_to(&mut store);
        let tokenizer = Model::new(&store, Precision::Exact).unwrap().tokenizer().unwrap().unwrap();

        let [texts, tokens] =
            [".inp", ".out"].map(|ending| std::fs::read_to_string(path(ending)).unwrap());
        let cases = Vec::from_iter(texts.split("\n__ggml_vocab_test__\n").zip(tokens.lines()));
        assert!(cases.len() > 40);
        for (text, expected) in cases {
            let expected =
                Vec::from_iter(expected.split_whitespace().map(|id| id.parse::<u32>().unwrap()));
            assert_eq!(tokenizer.encode_bare(text).unwrap(), expected, "{name}: {text:?}");
        }
    }
}
