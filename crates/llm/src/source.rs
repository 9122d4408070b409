//! A model's file, with its config and tokenizer.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use packmat_console::text::note;
use packmat_formats::{gemma, gguf};
use packmat_tensor::Store;
use tokenizers::models::bpe::BPE;
use tokenizers::{
    DecoderWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper, Tokenizer,
    TokenizerImpl,
};

use packmat_formats::transformer::Config;

#[derive(clap::Args)]
pub(crate) struct Source {
    /// A GGUF file, a packed model or a model folder with its config.json, or a Gemma 2 or 3 file of gemma.cpp
    #[arg(value_name = "MODEL")]
    model: PathBuf,
    /// The tokenizer, if the model's file has none
    #[arg(long, value_name = "tokenizer.json")]
    tokenizer: Option<PathBuf>,
}

/// The tensors under Hugging Face's names, and their config.
pub(crate) fn open(path: &Path) -> Result<(Store, Config)> {
    let mut store = packmat_formats::open(path, &Default::default())?;
    if gguf::Metadata::of(&store)?.is_some() {
        let (noted, config) = gguf::in_place(&store)?;
        noted.notes.iter().for_each(|text| note(text));
        return Ok((noted.store, config));
    }
    store.verify_checksums()?;
    if gemma::ModelConfig::of(&store)?.is_some() {
        store = gemma::to_hugging_face(&store)?;
    }
    let config = Config::of(&store).with_context(|| path.display().to_string())?;
    config.notes.iter().for_each(|text| note(text));
    Ok((store, config))
}

/// The tokens that a model reads at a time.
pub(crate) fn window(config: &Config) -> usize {
    config.context.min(512)
}

fn text(bytes: &[u8]) -> Result<&str> {
    Ok(str::from_utf8(bytes).context("it is not UTF-8 text")?.trim_start_matches('\u{FEFF}'))
}

/// A text that is read only as far as it is needed. It may be a pipe.
struct TextFile<'a> {
    path: &'a Path,
    file: File,
    bytes: Vec<u8>,
    is_exhausted: bool,
}

impl<'a> TextFile<'a> {
    fn open(path: &'a Path) -> Result<Self> {
        let file = File::open(path).with_context(|| path.display().to_string())?;
        Ok(Self { path, file, bytes: Vec::new(), is_exhausted: false })
    }

    /// All the text so far, the same however an editor marks its start and ends its lines.
    fn read_on(&mut self, more_bytes: u64) -> Result<String> {
        let context = || self.path.display().to_string();
        let read =
            (&self.file).take(more_bytes).read_to_end(&mut self.bytes).with_context(context)?;
        self.is_exhausted = (read as u64) < more_bytes;
        let len = match str::from_utf8(&self.bytes) {
            Err(cut) if cut.error_len().is_none() && !self.is_exhausted => cut.valid_up_to(),
            _ => self.bytes.len(),
        };
        Ok(text(&self.bytes[..len]).with_context(context)?.replace("\r\n", "\n"))
    }
}

impl Source {
    pub(crate) fn open(&self) -> Result<(Store, Config)> {
        open(&self.model)
    }

    pub(crate) fn tokenizer(&self, store: &Store) -> Result<Option<Tokenizer>> {
        let json = match (&self.tokenizer, store.file("tokenizer.json")?) {
            (Some(path), _) => TextFile::open(path)?.read_on(u64::MAX)?,
            (None, Some(file)) => text(&file)?.to_owned(),
            (None, None) => return Ok(None),
        };
        let mut tokenizer = parse_tokenizer(&json)
            .map_err(|error| anyhow!("the tokenizer is not a valid tokenizer.json: {error}"))?;
        tokenizer.with_padding(None).with_truncation(None).map_err(anyhow::Error::from_boxed)?;
        Ok(Some(tokenizer))
    }
}

/// A tokenizer of any kind is parsed through two copies of its vocabulary, which take more memory
/// than a small model does. So the usual kind is tried first.
fn parse_tokenizer(json: &str) -> tokenizers::Result<Tokenizer> {
    type BytePairs = TokenizerImpl<
        BPE,
        NormalizerWrapper,
        PreTokenizerWrapper,
        PostProcessorWrapper,
        DecoderWrapper,
    >;
    json.parse::<BytePairs>().map(Tokenizer::from).or_else(|_| json.parse())
}

/// With the start token, if the tokenizer adds one.
pub(crate) fn encode(tokenizer: Option<&Tokenizer>, text: &str) -> Result<Vec<u32>> {
    let tokenizer = tokenizer.context(
        "the model has no tokenizer.json; give one with --tokenizer, or a prompt as --ids",
    )?;
    Ok(tokenizer.encode_fast(text, true).map_err(anyhow::Error::from_boxed)?.get_ids().to_vec())
}

/// At least the first `count` tokens of a file, if it has so many. A tokenizer takes a hundred times
/// the memory of its text, so it gets little more than that.
fn first_tokens(tokenizer: Option<&Tokenizer>, path: &Path, count: usize) -> Result<Vec<u32>> {
    /// The last tokens before a cut may not be those of the whole text.
    const SPARE_TOKENS: usize = 1024;
    const BYTES_PER_TOKEN: u64 = 6;
    let wanted = count.saturating_add(SPARE_TOKENS);
    let mut file = TextFile::open(path)?;
    let mut more_bytes = BYTES_PER_TOKEN.saturating_mul(wanted as u64);
    loop {
        let tokens = encode(tokenizer, &file.read_on(more_bytes)?)?;
        if file.is_exhausted || tokens.len() >= wanted {
            return Ok(tokens);
        }
        more_bytes = more_bytes.saturating_mul(2);
    }
}

/// The first `count` tokens of a file, in windows that the model reads one by one.
pub(crate) fn windows(
    tokenizer: Option<&Tokenizer>,
    path: &Path,
    count: usize,
    config: &Config,
) -> Result<Vec<Vec<u32>>> {
    let start = encode(tokenizer, "")?;
    let tokens = first_tokens(tokenizer, path, count)?;
    let text = tokens.strip_prefix(&start[..]).unwrap_or(&tokens);
    let windows =
        text[..count.min(text.len())].chunks(window(config).saturating_sub(start.len()).max(1));
    let windows: Vec<_> =
        windows.map(|window| [&start, window].concat()).filter(|window| window.len() > 1).collect();
    anyhow::ensure!(!windows.is_empty(), "{}: it has fewer than two tokens", path.display());
    Ok(windows)
}
