//! Finds the source of candle's quantized Llama, so that `main.rs` can compile it as a module of its own.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments = ["metadata", "--format-version=1", "--filter-platform", &env::var("TARGET")?];
    let output = Command::new(env::var("CARGO")?).args(arguments).output()?;
    let metadata: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    let mut packages = metadata["packages"].as_array().into_iter().flatten();
    let manifest = packages
        .find(|package| package["name"] == "candle-transformers")
        .and_then(|package| package["manifest_path"].as_str())
        .ok_or("the source of candle-transformers was not fetched")?;
    let source = Path::new(manifest).with_file_name("src/models/quantized_llama.rs");
    let module = format!("#[allow(warnings, clippy::all)] #[path = {source:?}] mod on_packmat;");
    println!("cargo::rerun-if-changed=../Cargo.lock");
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("on_packmat.rs"), module)?)
}
