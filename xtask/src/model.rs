//! Real models from the Hugging Face hub.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;

use crate::shell::{Run, command, target_dir};

pub(crate) const DEMO: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
pub(crate) const ENCODER: &str = "sentence-transformers/all-MiniLM-L6-v2";
const OTHERS: [&str; 2] = ["openai-community/gpt2", ENCODER];

#[derive(clap::Args)]
pub(crate) struct ModelFlag {
    /// A local model folder [default: SmolLM2-135M-Instruct, downloaded once]
    #[arg(long, value_name = "DIR")]
    model: Option<PathBuf>,
}

impl ModelFlag {
    pub(crate) fn folder(&self) -> Result<PathBuf> {
        self.model
            .as_ref()
            .map_or_else(|| download(DEMO), |folder| Ok(std::path::absolute(folder)?))
    }
}

pub(crate) fn download(name: &str) -> Result<PathBuf> {
    download_files(
        name,
        &["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"],
    )
}

/// Gives the model's folder.
pub(crate) fn download_files(name: &str, files: &[&str]) -> Result<PathBuf> {
    let folder = target_dir().join("models").join(name);
    for file in files {
        if !folder.join(file).exists() {
            eprintln!("downloading {name}/{file}");
            let url = format!("https://huggingface.co/{name}/resolve/main/{file}");
            let partial = folder.join(".partial");
            command(
                "curl",
                "--fail --location --silent --show-error --retry 3 --create-dirs --output",
            )
            .arg(&partial)
            .arg(url)
            .run()?;
            let path = folder.join(file);
            fs::create_dir_all(path.parent().unwrap_or(&folder))?;
            fs::rename(partial, path)?;
        }
    }
    Ok(folder)
}

/// Gives the folder that holds them all under their names.
pub(crate) fn download_all() -> Result<PathBuf> {
    OTHERS.into_iter().chain([DEMO]).try_for_each(|name| download(name).map(drop))?;
    Ok(target_dir().join("models"))
}
