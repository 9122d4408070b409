//! Races the sentence encoder of the examples against onnxruntime.

use std::path::PathBuf;

use anyhow::Result;

use crate::model::{self, ENCODER};
use crate::shell::{Run, build_release, cargo, command, require, target_dir};

/// The same model, exported for onnxruntime.
const EXPORT: &str = "Xenova/all-MiniLM-L6-v2";
const EXPORT_FILE: &str = "onnx/model.onnx";
const PACKAGES: &str = "onnxruntime onnx tokenizers==0.22.*";

#[derive(clap::Args)]
pub(crate) struct BenchEncoder {
    /// A text with at least 64 sentences
    #[arg(long, value_name = "FILE")]
    text: PathBuf,
    /// The codecs to pack the model with
    #[arg(default_values = ["i8", "q8_0"])]
    codecs: Vec<String>,
}

impl BenchEncoder {
    pub(crate) fn run(self) -> Result<()> {
        let text = std::path::absolute(self.text)?;
        let checkpoint = model::download(ENCODER)?;
        let export = model::download_files(EXPORT, &[EXPORT_FILE])?.join(EXPORT_FILE);
        let programs = build_release()?;
        cargo("build --release --package packmat-benches --example serve_encoder").run()?;

        let folder = tempfile::tempdir()?;
        let mut race = command(python_with_onnxruntime()?, "benches/encoder/race.py");
        race.args([
            text,
            export,
            checkpoint.join("tokenizer.json"),
            programs.join("examples/serve_encoder"),
        ]);
        for codec in &self.codecs {
            let packed = folder.path().join(format!("{codec}.sbs"));
            let mut pack = command(programs.join("packmat"), &format!("pack --codec {codec} -o"));
            pack.args([&packed, &checkpoint]).read()?;
            race.arg(packed);
        }
        race.run()
    }
}

fn python_with_onnxruntime() -> Result<PathBuf> {
    let environment = target_dir().join("peers/python");
    let python = environment.join("bin/python");
    if !python.exists() {
        require("python3", "apt-get install python3-venv")?;
        command("python3", "-m venv").arg(&environment).run()?;
    }
    command(&python, &format!("-m pip install --quiet {PACKAGES}")).run()?;
    Ok(python)
}
