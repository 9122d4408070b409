//! Whole models against the logits of Hugging Face Transformers.

mod common;

use std::path::{Path, PathBuf};
use std::process::Output;

use common::{llm, logit_error, open, read_json, report, write, write_gguf};
use packmat_formats::gemma;
use packmat_tensor::{Bytes, Calibration, Codec, Encoding, Ggml, PackOptions, Store, Trellis};
use serde_json::{Value, json};

#[test]
fn tiny_gemma_models_match_transformers() {
    let data = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data");
    let folder = tempfile::tempdir().unwrap();
    let manifest = read_json(data.join("manifest.json"));
    let folder = folder.path();
    for (case, name) in [(&manifest[0], "tiny_gemma2"), (&manifest[1], "tiny_gemma3")] {
        let mut checkpoint = open(data.join(format!("{name}.hf.safetensors")));
        checkpoint.insert_file("config.json", Bytes::new(case["hf_config"].to_string()));
        let converted =
            gemma::convert(&checkpoint, &PackOptions::default().codec(Codec::Bf16)).unwrap();
        write(folder, &converted.store, &converted.options);
        let expected = open(data.join(format!("{name}.logits.safetensors")))
            .get("transformers")
            .unwrap()
            .to_f32()
            .unwrap();
        for model in ["model.sbs", data.join(format!("{name}_bf16.sbs")).to_str().unwrap()] {
            let error = logit_error(folder, model, case["tokens"].as_array().unwrap(), &expected);
            assert!(error < 1e-4, "{model}: {error:e}");
        }
        let sample = |threads| {
            report(
                folder,
                &[
                    "generate",
                    "model.sbs",
                    "--ids",
                    "2,5",
                    "--temperature",
                    "2",
                    "--ignore-end",
                    "--threads",
                    threads,
                ],
            )
        };
        assert_eq!(sample("1")["tokens"], sample("3")["tokens"]);
        assert_eq!(
            report(
                folder,
                &["calibrate", "model.sbs", "--samples", "2", "-o", "stats.safetensors"]
            )["matrices"],
            15
        );

        let mut settings = case["hf_config"].clone();
        settings["rope_scaling"] = json!({ "factor": 8 });
        checkpoint.insert_file("config.json", Bytes::new(settings.to_string()));
        write(folder, &checkpoint, &PackOptions::default());
        assert!(
            String::from_utf8_lossy(&llm(folder, &["generate", "model.sbs", "--ids", "2"]).stderr)
                .contains("rope_scaling")
        );
    }
}

fn data(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data").join(name)
}

/// One of the tiny models, with some settings changed, and the tokens that its logits are for.
fn tiny(model: usize, changes: &Value) -> (Store, Vec<Value>) {
    let case = &read_json(data("manifest.json"))[model];
    let mut settings = case["hf_config"].clone();
    settings.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    let mut checkpoint = open(data(&format!("tiny_gemma{}.hf.safetensors", model + 2)));
    checkpoint.insert_file("config.json", Bytes::new(settings.to_string()));
    (checkpoint, case["tokens"].as_array().unwrap().clone())
}

fn exact() -> PackOptions {
    PackOptions::default().codec(Codec::F32)
}

fn errors(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into()
}

#[test]
fn settings_are_read_as_transformers_reads_them() {
    let folder = tempfile::tempdir().unwrap();
    let cases = read_json(data("settings.json"));
    assert_eq!(cases["cases"].as_array().unwrap().len(), 6);
    for case in cases["cases"].as_array().unwrap() {
        let (checkpoint, tokens) = tiny(case["model"].as_u64().unwrap() as usize, &case["changes"]);
        write(folder.path(), &checkpoint, &exact());
        let expected: Vec<f32> = serde_json::from_value(case["last_logits"].clone()).unwrap();
        let error = logit_error(folder.path(), "model.sbs", &tokens, &expected);
        assert!(error < 1e-4, "{}: {error:e}", case["changes"]);
    }
}

#[test]
fn a_calibrated_trellis_model_runs_as_its_decoded_weights_do() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let (checkpoint, tokens) = tiny(1, &json!({}));
    write(folder, &checkpoint, &exact());
    report(folder, &["calibrate", "model.sbs", "--samples", "2", "-o", "stats.safetensors"]);
    let options = PackOptions::default()
        .calibration(Calibration::new(open(folder.join("stats.safetensors"))))
        .tensor("*_proj.weight", Trellis::Tcq3)
        .tensor("*embed*", Trellis::Tcq5);
    write(folder, &checkpoint, &options);
    std::fs::rename(folder.join("model.sbs"), folder.join("trellis.sbs")).unwrap();

    write(folder, &open(folder.join("trellis.sbs")), &exact());
    let ids = tokens.iter().map(Value::to_string).collect::<Vec<_>>().join(",");
    report(
        folder,
        &["generate", "model.sbs", "--ids", &ids, "--tokens", "1", "--logits", "f32.npy"],
    );
    let expected = open(folder.join("f32.npy")).entries()[0].to_f32().unwrap();
    let error = logit_error(folder, "trellis.sbs", &tokens, &expected);
    assert!(error < 1e-4, "{error:e}");
}

#[test]
fn generation_stops_at_an_end_token_or_says_why_else() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let (mut checkpoint, _) = tiny(1, &json!({}));
    write(folder, &checkpoint, &exact());
    let generate = |count| ["generate", "model.sbs", "--ids", "2,5", "--tokens", count];
    assert!(errors(&llm(folder, &generate("100"))).contains("context of 64 tokens"));
    assert_eq!(errors(&llm(folder, &generate("63"))), "");

    let first = &report(folder, &generate("1"))["tokens"][0];
    checkpoint.insert_file(
        "generation_config.json",
        Bytes::new(json!({ "eos_token_id": [first] }).to_string()),
    );
    write(folder, &checkpoint, &exact());
    assert_eq!(report(folder, &generate("9"))["tokens"], json!([]));
}

#[test]
fn a_flipped_bit_is_damage() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.sbs");
    write(folder.path(), &tiny(1, &json!({})).0, &exact());
    let mut bytes = std::fs::read(&path).unwrap();
    bytes[1000] ^= 1;
    std::fs::write(path, bytes).unwrap();
    let output = llm(folder.path(), &["generate", "model.sbs", "--ids", "2"]);
    assert!(!output.status.success() && errors(&output).contains("damaged"));
}

#[test]
fn only_the_start_of_a_long_text_is_read() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let (mut checkpoint, _) = tiny(1, &json!({}));
    let tokenizer = json!({
        "model": { "type": "WordLevel", "vocab": { "?": 0, "größe": 3, "überlängenzuschläge": 4 }, "unk_token": "?" },
        "pre_tokenizer": { "type": "WhitespaceSplit" },
    });
    checkpoint.insert_file("tokenizer.json", Bytes::new(tokenizer.to_string()));
    write(folder, &checkpoint, &exact());
    let line = "größe überlängenzuschläge überlängenzuschläge\r\n";
    std::fs::write(folder.join("short"), line.repeat(20)).unwrap();
    // Reading it all would come upon bytes that are no text.
    std::fs::write(folder.join("long"), [line.repeat(9000).as_bytes(), &[0xFF]].concat()).unwrap();
    for tokens in ["40", "41", "42", "43"] {
        let eval =
            |text| report(folder, &["eval", "model.sbs", "--tokens", tokens, "--text", text]);
        assert_eq!(eval("long"), eval("short"));
    }
}

#[test]
fn a_text_is_the_same_however_its_lines_end() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let (mut checkpoint, _) = tiny(1, &json!({}));
    let tokenizer = json!({
        "model": { "type": "BPE", "vocab": { "a": 2, "\n": 3, "\r": 4 }, "merges": [] },
    });
    checkpoint.insert_file("tokenizer.json", Bytes::new(tokenizer.to_string()));
    write(folder, &checkpoint, &exact());
    let eval = |line: &str| {
        std::fs::write(folder.join("text"), line.repeat(10)).unwrap();
        report(folder, &["eval", "model.sbs", "--text", "text"])
    };
    assert_ne!(eval("aaa"), eval("aa\n"));
    assert_eq!(eval("aa\r\n"), eval("aa\n"));
    assert_eq!(eval("aa\r"), eval("aa\n"));
}

#[test]
fn a_text_is_read_in_windows_that_fit_the_model() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let (mut checkpoint, _) = tiny(1, &json!({ "max_position_embeddings": 100 }));
    let tokenizer =
        json!({ "model": { "type": "BPE", "vocab": { "a": 2, "b": 3 }, "merges": [] } });
    checkpoint.insert_file("tokenizer.json", Bytes::new(tokenizer.to_string()));
    write(folder, &checkpoint, &exact());
    std::fs::write(folder.join("text"), "abb".repeat(60)).unwrap();
    let eval = |window| ["eval", "model.sbs", "--text", "text", "--window", window];
    // The first token of each window is not predicted.
    assert_eq!(report(folder, &eval("90"))["predictions"], 178);
    assert_eq!(report(folder, &eval("10"))["predictions"], 162);
    assert!(errors(&llm(folder, &eval("101"))).contains("longer than the model's context of 100"));
}

fn smollm2_and_reference() -> (PathBuf, PathBuf) {
    let [models, reference] = ["PACKMAT_MODELS", "PACKMAT_REFERENCE"]
        .map(|name| PathBuf::from(std::env::var_os(name).expect(name)));
    (models.join("HuggingFaceTB/SmolLM2-135M-Instruct"), reference)
}

#[test]
#[ignore = "needs PACKMAT_MODELS and PACKMAT_REFERENCE"]
fn int8_adds_little_to_the_divergence_of_smollm2() {
    let (model, reference) = smollm2_and_reference();
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let store = open(model);
    write(folder, &store, &PackOptions::default().codec(Codec::Bf16));
    std::fs::rename(folder.join("model.sbs"), folder.join("exact.sbs")).unwrap();
    write(folder, &store, &PackOptions::default());
    let text = reference.join("lm/eval.txt");
    let [exact, int8] = ["exact", "int8"].map(|precision| {
        let eval = ["eval", "model.sbs", "--baseline", "exact.sbs", "--tokens", "512", "--text"];
        let arguments = [&eval[..], &[text.to_str().unwrap(), "--precision", precision]].concat();
        report(folder, &arguments)["kl"].as_f64().unwrap()
    });
    assert!(int8 != exact && int8 <= exact + 0.003, "{int8} against {exact}");
}

#[test]
#[ignore = "needs PACKMAT_MODELS and PACKMAT_REFERENCE"]
fn attention_in_bytes_adds_little_to_the_divergence_of_smollm2() {
    let (model, reference) = smollm2_and_reference();
    let text = reference.join("lm/eval.txt");
    let eval = ["eval", ".", "--baseline", ".", "--attention", "int8", "--tokens", "512", "--text"];
    let kl =
        report(&model, &[&eval[..], &[text.to_str().unwrap()]].concat())["kl"].as_f64().unwrap();
    assert!((1e-5..6e-4).contains(&kl), "{kl}");
}

#[test]
#[ignore = "needs PACKMAT_MODELS and PACKMAT_REFERENCE"]
fn a_short_calibration_halves_the_divergence_of_smollm2_in_4_bits() {
    let (model, reference) = smollm2_and_reference();
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let store = open(model);
    write(folder, &store, &PackOptions::default().codec(Codec::Bf16));
    std::fs::rename(folder.join("model.sbs"), folder.join("exact.sbs")).unwrap();
    let [read, judged] = ["lm/calibration.txt", "lm/eval.txt"].map(|text| reference.join(text));
    let calibrate = ["calibrate", "exact.sbs", "-o", "stats", "--tokens", "1024", "--text"];
    report(folder, &[&calibrate[..], &[read.to_str().unwrap()]].concat());

    type Write = fn(&Path, &Store, &PackOptions);
    let cases: [(Encoding, Write, &str); 2] = [
        (Trellis::Tcq4.into(), write, "model.sbs"),
        (Ggml::IQ4_NL.into(), write_gguf, "model.gguf"),
    ];
    for (codec, write, file) in cases {
        let plain = PackOptions::default().codec(codec);
        let calibrated = plain.clone().calibration(Calibration::new(open(folder.join("stats"))));
        let [plain, calibrated] = [plain, calibrated].map(|options| {
            write(folder, &store, &options);
            let eval = ["eval", file, "--baseline", "exact.sbs", "--tokens", "512", "--text"];
            let arguments =
                [&eval[..], &[judged.to_str().unwrap(), "--precision", "int8"]].concat();
            report(folder, &arguments)["kl"].as_f64().unwrap()
        });
        assert!(
            calibrated < 0.06 && calibrated < plain / 2.0,
            "{codec}: {calibrated} against {plain}"
        );
    }
}

#[test]
#[ignore = "needs PACKMAT_MODELS and PACKMAT_REFERENCE"]
fn smollm2_matches_transformers() {
    let (model, reference) = smollm2_and_reference();
    let folder = tempfile::tempdir().unwrap();
    let manifest = read_json(reference.join("lm/manifest.json"));
    let folder = folder.path();
    write(folder, &open(model), &PackOptions::default().codec(Codec::Bf16));
    let expected = open(reference.join("lm/logits.npy")).entries()[0].to_f32().unwrap();
    assert!(
        logit_error(
            folder,
            "model.sbs",
            &manifest["eval_tokens"].as_array().unwrap()[..32],
            &expected
        ) < 1e-4
    );
    let greedy = report(
        folder,
        &["generate", "model.sbs", "--prompt", "The capital of France is", "--tokens", "16"],
    );
    assert_eq!(
        [&greedy["tokens"], &greedy["text"]],
        [&manifest["greedy"]["tokens"], &manifest["greedy"]["text"]]
    );
    let scores = report(
        folder,
        &["eval", "model.sbs", "--text", reference.join("lm/eval.txt").to_str().unwrap()],
    );
    assert!((scores["perplexity"].as_f64().unwrap() - 32.997).abs() < 0.01, "{scores}");
}
