//! Every format against its reference files.

mod edgetpu;
mod fcp;
mod frozen;
mod fuzzing;
mod gemma;
mod gguf;
mod lyra;
mod mutations;
mod tflite;

use std::path::{Path, PathBuf};

use packmat_tensor::{Bytes, PackOptions, Store};
use serde_json::Value;

fn data(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data").join(name)
}

/// Other people's files, which are not in the repository.
fn reference(name: &str) -> PathBuf {
    let folder = std::env::var_os("PACKMAT_REFERENCE")
        .expect("PACKMAT_REFERENCE names the folder of reference data");
    Path::new(&folder).join(name)
}

fn read_json(path: PathBuf) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn number(value: &Value) -> usize {
    value.as_u64().unwrap() as usize
}

fn packed(store: &Store, options: &PackOptions) -> Bytes {
    let mut bytes = Vec::new();
    packmat_tensor::pack(store, &mut bytes, options, &()).unwrap();
    Bytes::new(bytes)
}

#[track_caller]
fn assert_fails<T>(result: Result<T, packmat_formats::Error>, cause: &str) {
    let message = result.err().expect("an error").to_string();
    assert!(message.contains(cause), "{message:?} does not say {cause:?}");
}
