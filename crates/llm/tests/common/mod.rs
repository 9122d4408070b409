//! Running the command on models that the tests write.

#![allow(dead_code, reason = "each file of tests uses some of these")]

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use packmat_formats::gguf;
use packmat_tensor::{PackOptions, Store, pack};
use serde_json::Value;

pub(crate) fn llm(folder: &Path, arguments: &[&str]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_packmat-llm"))
        .current_dir(folder)
        .args(arguments)
        .arg("--json")
        .output()
        .unwrap()
}

pub(crate) fn report(folder: &Path, arguments: &[&str]) -> Value {
    let output = llm(folder, arguments);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

pub(crate) fn open(path: PathBuf) -> Store {
    packmat_formats::open(path, &Default::default()).unwrap()
}

pub(crate) fn write(folder: &Path, store: &Store, options: &PackOptions) {
    pack(store, File::create(folder.join("model.sbs")).unwrap(), options, &()).unwrap();
}

pub(crate) fn write_gguf(folder: &Path, store: &Store, options: &PackOptions) {
    let converted = gguf::convert(store, options).unwrap();
    let file = File::create(folder.join("model.gguf")).unwrap();
    gguf::pack(&converted.store, file, &converted.options, &()).unwrap();
}

pub(crate) fn read_json(path: PathBuf) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

/// The relative RMS error of the last logits after `tokens`.
pub(crate) fn logit_error(folder: &Path, model: &str, tokens: &[Value], expected: &[f32]) -> f32 {
    let ids = tokens.iter().map(Value::to_string).collect::<Vec<_>>().join(",");
    report(folder, &["generate", model, "--ids", &ids, "--tokens", "1", "--logits", "logits.npy"]);
    let logits = open(folder.join("logits.npy")).entries()[0].to_f32().unwrap();
    let pairs = || logits[logits.len() - expected.len()..].iter().zip(expected);
    (pairs().map(|(a, b)| (a - b).powi(2)).sum::<f32>() / pairs().map(|(_, b)| b * b).sum::<f32>())
        .sqrt()
}

/// The folder of a tiny model that has a GGUF file too.
pub(crate) fn data(model: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../formats/tests/data/gguf/models").join(model)
}

pub(crate) fn tokens_and_logits(model: &str) -> (Vec<Value>, Vec<f32>) {
    let file = open(data(model).join("logits.safetensors"));
    let tokens =
        file.get("tokens").unwrap().to_f32().unwrap().into_iter().map(|id| (id as u32).into());
    (tokens.collect(), file.get("logits").unwrap().to_f32().unwrap())
}
