//! Races the sentence encoder of the examples against onnxruntime.

use std::path::PathBuf;

use anyhow::Result;

use crate::model::{self, ENCODER};
use crate::python::Environment;
use crate::shell::{Run, build_release, cargo, command, target_dir};

/// The same model, exported for onnxruntime.
const EXPORT: &str = "Xenova/all-MiniLM-L6-v2";
const EXPORT_FILE: &str = "onnx/model.onnx";
const PACKAGES: &str = "onnxruntime onnx safetensors tokenizers==0.22.*";
/// The calibrated contenders, with their rules for `--tensor`. What no rule names gets `i8`.
const CALIBRATED: [(&str, &[&str]); 2] = [
    (
        "mixed",
        &[
            "*.intermediate.dense.weight=tcq5",
            "*.layer.?.output.dense.weight=tcq5",
            "*.layer.4.*.dense.weight=i8",
            "*.layer.5.*.dense.weight=i8",
            "*.query.weight=tcq5",
            "*.key.weight=tcq5",
        ],
    ),
    ("tcq5", &["encoder.*.dense.weight=tcq5", "*.attention.self.*.weight=tcq5"]),
];

#[derive(clap::Args)]
pub(crate) struct BenchEncoder {
    /// A text with at least 64 sentences
    #[arg(long, value_name = "FILE")]
    text: PathBuf,
    /// Another text; with it, two calibrated files take part too
    #[arg(long, value_name = "FILE")]
    calibration_text: Option<PathBuf>,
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
        let environment = Environment::at(&target_dir().join("peers/python"))?;
        environment.pip(&format!("install {PACKAGES}")).run()?;
        let tokenizer = checkpoint.join("tokenizer.json");
        let mut race = environment.python("benches/encoder/race.py");
        race.args([&text, &export, &tokenizer, &programs.join("examples/serve_encoder")]);
        let mut pack = |name: &str| {
            let packed = folder.path().join(format!("{name}.sbs"));
            race.arg(&packed);
            let mut pack = command(programs.join("packmat"), "pack -o");
            pack.args([&packed, &checkpoint]);
            pack
        };
        for codec in &self.codecs {
            pack(codec).args(["--codec", codec]).read()?;
        }
        if let Some(text) = self.calibration_text {
            let statistics = folder.path().join("statistics.safetensors");
            let mut calibrate = environment.python("benches/encoder/calibrate.py");
            calibrate
                .args([&std::path::absolute(text)?, &export, &tokenizer, &statistics])
                .run()?;
            for (name, rules) in CALIBRATED {
                let rules = rules.iter().flat_map(|rule| ["--tensor", rule]);
                pack(&format!("calibrated {name}"))
                    .args(rules)
                    .arg("--calibration")
                    .arg(&statistics)
                    .read()?;
            }
        }
        race.run()
    }
}
