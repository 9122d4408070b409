//! A model's file, with its config and tokenizer.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use packmat_formats::gemma;
use packmat_tensor::Store;
use tokenizers::Tokenizer;

use crate::config::Config;

#[derive(clap::Args)]
pub(crate) struct Source {
    /// A packed model or a model folder with its config.json, or a Gemma 2 or 3 file of gemma.cpp
    #[arg(value_name = "MODEL.sbs")]
    model: PathBuf,
    /// The tokenizer, if the model's file has none
    #[arg(long, value_name = "tokenizer.json")]
    tokenizer: Option<PathBuf>,
}

/// The tensors under Hugging Face's names, and their config.
pub(crate) fn open(path: &Path) -> Result<(Store, Config)> {
    let mut store = packmat_formats::open(path, &Default::default())?;
    if gemma::ModelConfig::of(&store)?.is_some() {
        store = gemma::to_hugging_face(&store)?;
    }
    let config =
        store.file("config.json")?.context("it has no config.json; pack the model's whole folder");
    let config = config
        .and_then(|file| Config::parse(text(&file)?))
        .with_context(|| path.display().to_string())?;
    Ok((store, config))
}

fn text(bytes: &[u8]) -> Result<&str> {
    Ok(str::from_utf8(bytes).context("it is not UTF-8 text")?.trim_start_matches('\u{FEFF}'))
}

/// The same text however an editor marks its start and ends its lines.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let read = || Ok::<_, anyhow::Error>(text(&std::fs::read(path)?)?.replace("\r\n", "\n"));
    read().with_context(|| path.display().to_string())
}

impl Source {
    pub(crate) fn open(&self) -> Result<(Store, Config)> {
        open(&self.model)
    }

    pub(crate) fn tokenizer(&self, store: &Store) -> Result<Option<Tokenizer>> {
        let json = match (&self.tokenizer, store.file("tokenizer.json")?) {
            (Some(path), _) => read_text(path)?,
            (None, Some(file)) => text(&file)?.to_owned(),
            (None, None) => return Ok(None),
        };
        let mut tokenizer: Tokenizer = json
            .parse()
            .map_err(|error| anyhow!("the tokenizer is not a valid tokenizer.json: {error}"))?;
        tokenizer.with_padding(None).with_truncation(None).map_err(anyhow::Error::from_boxed)?;
        Ok(Some(tokenizer))
    }
}

/// With the start token, if the tokenizer adds one.
pub(crate) fn encode(tokenizer: Option<&Tokenizer>, text: &str) -> Result<Vec<u32>> {
    let tokenizer = tokenizer.context(
        "the model has no tokenizer.json; give one with --tokenizer, or a prompt as --ids",
    )?;
    Ok(tokenizer.encode_fast(text, true).map_err(anyhow::Error::from_boxed)?.get_ids().to_vec())
}

/// The first `count` tokens of a file, in windows that the model reads one by one.
pub(crate) fn windows(
    tokenizer: Option<&Tokenizer>,
    path: &Path,
    count: usize,
    config: &Config,
) -> Result<Vec<Vec<u32>>> {
    let (start, tokens) = (encode(tokenizer, "")?, encode(tokenizer, &read_text(path)?)?);
    let text = tokens.strip_prefix(&start[..]).unwrap_or(&tokens);
    let windows =
        text[..count.min(text.len())].chunks(config.window().saturating_sub(start.len()).max(1));
    let windows: Vec<_> =
        windows.map(|window| [&start, window].concat()).filter(|window| window.len() > 1).collect();
    anyhow::ensure!(!windows.is_empty(), "{}: it has fewer than two tokens", path.display());
    Ok(windows)
}
