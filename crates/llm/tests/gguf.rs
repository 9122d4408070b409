//! The architectures against llama.cpp's tokens and logits, from GGUF files and from folders. The logits of
//! the mixtures of experts are those of Transformers.

mod common;

use common::{data, logit_error, open, read_json, report, tokens_and_logits, write, write_gguf};
use packmat_formats::gguf;
use packmat_tensor::{Codec, Ggml, PackOptions, Store};

/// Each with the error that its reference logits have themselves, and some room.
const MODELS: [(&str, f32); 7] = [
    ("llama", 1e-5),
    ("qwen2", 1e-5),
    ("qwen3", 1e-5),
    ("gemma3", 1e-3),
    ("mixtral", 1e-5),
    ("qwen3moe", 1e-5),
    ("granitemoe", 1e-5),
];

#[test]
fn every_form_gives_the_tokens_and_logits_of_llama_cpp() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    for (model, tolerance) in MODELS {
        let theirs = data(model).join("model.gguf");
        write_gguf(folder, &open(data(model)), &PackOptions::default().codec(Codec::Bf16));
        write(folder, &open(theirs.clone()), &PackOptions::default().codec(Codec::F32));
        let (tokens, logits) = tokens_and_logits(model);
        for form in [theirs, data(model), folder.join("model.gguf"), folder.join("model.sbs")] {
            let form = form.to_str().unwrap();
            let error = logit_error(folder, form, &tokens, &logits);
            assert!(error < tolerance, "{form}: {error:e}");
            for case in read_json(data(model).join("texts.json")).as_array().unwrap() {
                if case["ids"].as_array().is_some_and(|ids| !ids.is_empty()) {
                    let arguments = [
                        "generate",
                        form,
                        "--tokens",
                        "0",
                        "--prompt",
                        case["text"].as_str().unwrap(),
                    ];
                    assert_eq!(report(folder, &arguments)["prompt_tokens"], case["ids"], "{form}");
                }
            }
        }
    }
}

#[test]
fn a_quantized_file_runs_as_its_unpacked_checkpoint_does() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    for (model, _) in MODELS {
        let source = data(model).join("model.gguf");
        report(folder, &["calibrate", source.to_str().unwrap(), "--samples", "2", "-o", "stats"]);
        let calibration =
            packmat_formats::open_calibration(folder.join("stats"), &Default::default()).unwrap();
        write_gguf(
            folder,
            &open(source),
            &PackOptions::default().codec(Ggml::Q4_0).calibration(calibration),
        );
        let checkpoint: Store = gguf::to_hugging_face(&open(folder.join("model.gguf"))).unwrap();
        write(folder, &checkpoint, &PackOptions::default().codec(Codec::F32));

        let (tokens, original) = tokens_and_logits(model);
        assert!((1e-3..0.5).contains(&logit_error(folder, "model.sbs", &tokens, &original)));
        let expected = open(folder.join("logits.npy")).entries()[0].to_f32().unwrap();
        let error = logit_error(folder, "model.gguf", &tokens, &expected);
        assert!(error < 1e-5, "{model}: {error:e}");
    }
}
