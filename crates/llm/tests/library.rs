//! The library's own promises. The command's tests compare its logits with those of other programs.

use packmat_kernels::{on_this_thread, with_ready_threads};
use packmat_llm::{CacheType, Detail, Model, Precision, Sequence, Statistics, Tokenizer, evaluate};

const TOKENS: [u32; 6] = [2, 17, 5, 30, 11, 8];

fn tiny_model() -> Model {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/tiny_gemma3_bf16.sbs");
    Model::open(path, Precision::Exact).unwrap()
}

#[track_caller]
fn assert_close(found: &[f32], expected: &[f32]) {
    assert_eq!(found.len(), expected.len());
    assert!(found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-4));
}

#[test]
fn logits_do_not_depend_on_how_the_tokens_came() {
    let model = tiny_model();
    let mut sequence = Sequence::new(&model, CacheType::F32).unwrap();
    let all = sequence.read_each(&TOKENS).unwrap();
    let expected = Vec::from_iter(all.chunks(model.vocabulary()));

    sequence.truncate(2);
    assert_close(&on_this_thread(|| sequence.read(&TOKENS[2..5])).unwrap(), expected[4]);
    assert_close(&with_ready_threads(|| sequence.read(&TOKENS[5..])).unwrap(), expected[5]);
}

#[test]
fn a_refused_read_leaves_the_sequence_as_it_was() {
    let model = tiny_model();
    let mut sequence = Sequence::new(&model, CacheType::F32).unwrap();
    let expected = sequence.read(&TOKENS).unwrap();
    sequence.truncate(5);
    for (tokens, cause) in [
        (vec![], "no token"),
        (vec![1, model.vocabulary() as u32], "not among"),
        (vec![1; model.context() - 4], "context"),
    ] {
        assert!(sequence.read(&tokens).unwrap_err().to_string().contains(cause), "{cause}");
    }
    assert_close(&sequence.read(&TOKENS[5..]).unwrap(), &expected);
}

#[test]
fn texts_that_are_too_short_are_refused() {
    let model = tiny_model();
    for texts in [vec![], vec![vec![]]] {
        assert!(evaluate(&model, CacheType::F32, None, &texts).is_err());
        assert!(Statistics::new(&model, &texts, Detail::Diagonal).is_err());
    }
    assert!(evaluate(&model, CacheType::F32, None, &[vec![2]]).is_err());
}

#[test]
fn a_broken_tokenizer_is_an_error() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("tokenizer.json");
    let encode = |json: &str| {
        std::fs::write(&path, json).unwrap();
        Tokenizer::open(&path)?.encode("a")
    };
    let model = r#""model": { "type": "BPE", "vocab": { "a": 0 }, "merges": [] }"#;
    assert_eq!(encode(&format!("{{ {model} }}")).unwrap(), [0]);
    assert!(encode(r#"{ "decoder": { "type": "#).is_err());

    let undefined_start = r#""post_processor": {
        "type": "TemplateProcessing", "pair": [], "special_tokens": {},
        "single": [{ "SpecialToken": { "id": "<s>", "type_id": 0 } }]
    }"#;
    assert!(encode(&format!("{{ {model}, {undefined_start} }}")).is_err());
}
