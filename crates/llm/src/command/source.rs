//! The arguments that name a model and its tokenizer.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use packmat_console::text::note;
use packmat_llm::{Model, Precision, Tokenizer};
use packmat_tensor::Store;

#[derive(clap::Args)]
pub(crate) struct Source {
    /// A GGUF file, a packed model or a model folder with its config.json, or a Gemma 2 or 3 file of gemma.cpp
    #[arg(value_name = "MODEL")]
    model: PathBuf,
    /// The tokenizer, if the model's file has none
    #[arg(long, value_name = "tokenizer.json")]
    tokenizer: Option<PathBuf>,
}

/// What those name.
pub(crate) struct Opened {
    pub(crate) store: Store,
    pub(crate) model: Model,
    pub(crate) tokenizer: Option<Tokenizer>,
}

impl Source {
    pub(crate) fn open(&self, precision: Precision) -> Result<Opened> {
        let (mut store, model) = open_model(&self.model, precision)?;
        store.add_sources(self.tokenizer.clone());
        let tokenizer = match &self.tokenizer {
            Some(path) => Some(Tokenizer::open(path)?),
            None => model.tokenizer()?,
        };
        Ok(Opened { store, model, tokenizer })
    }
}

pub(crate) fn open_model(path: &Path, precision: Precision) -> Result<(Store, Model)> {
    let store = packmat_formats::open(path, &Default::default())?;
    let model = Model::new(&store, precision)?;
    model.notes().iter().for_each(|text| note(text));
    Ok((store, model))
}

pub(crate) fn needed(tokenizer: &Option<Tokenizer>) -> Result<&Tokenizer> {
    tokenizer.as_ref().context("the model has no tokenizer.json; give one with --tokenizer")
}
