//! Compares the Python package with torch, on whole models.

use std::path::{PathBuf, absolute};

use anyhow::Result;

use crate::shell::{Run, command, require, target_dir};

#[derive(clap::Args)]
pub(crate) struct BenchTorch {
    /// A Python that has pip, torch, transformers and tqdm; nothing is installed into it
    #[arg(long, value_name = "PROGRAM", default_value = "python3")]
    python: PathBuf,
    /// English prose of about 4,000 words, on which the models are judged
    #[arg(long, value_name = "FILE")]
    text: PathBuf,
    /// Another such text, of about 7,000 words
    #[arg(long, value_name = "FILE")]
    calibration_text: PathBuf,
    /// Some of gpt2, t5-small, whisper-tiny and all-MiniLM-L6-v2 [default: all]
    models: Vec<String>,
}

impl BenchTorch {
    pub(crate) fn run(self) -> Result<()> {
        require("espeak-ng", "apt-get install espeak-ng")?;
        let packages = target_dir().join("python-packages");
        command(
            &self.python,
            "-m pip install --quiet --upgrade --no-deps ./crates/python --target",
        )
        .arg(&packages)
        .run()?;
        command(&self.python, "-B benches/pytorch/compare.py")
            .env("PYTHONPATH", packages)
            .args([absolute(self.text)?, absolute(self.calibration_text)?])
            .args(self.models)
            .run()
    }
}
