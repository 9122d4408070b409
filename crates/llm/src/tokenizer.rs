//! Text to tokens, and back.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;

use packmat_tensor::Error;
use tokenizers::models::bpe::BPE;
use tokenizers::{
    DecoderWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper, TokenizerImpl,
};

use crate::{Decoder, Result, invalid};

/// A `tokenizer.json` of Hugging Face, without its padding and truncation.
pub struct Tokenizer(tokenizers::Tokenizer);

impl Tokenizer {
    /// Reads a file.
    ///
    /// # Errors
    ///
    /// It fails if that is no valid `tokenizer.json`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::from_json(TextFile::open(path.as_ref())?.read_on(u64::MAX)?.as_bytes())
    }

    pub(crate) fn from_json(json: &[u8]) -> Result<Self> {
        let mut tokenizer = parse(text(json)?).map_err(|error| {
            invalid(format!("the tokenizer is not a valid tokenizer.json: {error}"))
        })?;
        tokenizer.with_padding(None).with_truncation(None).map_err(invalid)?;
        Ok(Self(tokenizer))
    }

    /// The tokens of `text`, with the start token if the tokenizer adds one.
    ///
    /// # Errors
    ///
    /// It fails if the tokenizer has no token for some of it, or contradicts itself.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.tokens_of(text, true)
    }

    /// The same without any token before or after, for a text that spells out its own.
    ///
    /// # Errors
    ///
    /// It fails as [`encode`](Self::encode) does.
    pub fn encode_bare(&self, text: &str) -> Result<Vec<u32>> {
        self.tokens_of(text, false)
    }

    fn tokens_of(&self, text: &str, is_framed: bool) -> Result<Vec<u32>> {
        Ok(without_panic(|| self.0.encode_fast(text, is_framed))
            .map_err(invalid)?
            .get_ids()
            .to_vec())
    }

    /// The first `count` tokens of a text file, in windows of up to `window` that a model reads one by
    /// one. The file may be a pipe, and is read only as far as needed.
    ///
    /// # Errors
    ///
    /// It fails unless the file is UTF-8 and has two tokens.
    #[doc(hidden)]
    pub fn windows(
        &self,
        path: impl AsRef<Path>,
        count: usize,
        window: usize,
    ) -> Result<Vec<Vec<u32>>> {
        let start = self.encode("")?;
        let tokens = self.first_tokens(path.as_ref(), count)?;
        let text = tokens.strip_prefix(&start[..]).unwrap_or(&tokens);
        let windows =
            text[..count.min(text.len())].chunks(window.saturating_sub(start.len()).max(1));
        let windows: Vec<_> = windows
            .map(|window| [&start, window].concat())
            .filter(|window| window.len() > 1)
            .collect();
        if windows.is_empty() {
            return Err(Error::invalid("it has fewer than two tokens").in_file(path).into());
        }
        Ok(windows)
    }

    /// Starts to turn a text's tokens back into text.
    pub fn decoder(&self) -> Decoder<'_> {
        Decoder::new(&self.0)
    }

    /// At least the first `count` tokens of a file, if it has so many. A tokenizer takes a hundred times
    /// the memory of its text, so it gets little more than that.
    fn first_tokens(&self, path: &Path, count: usize) -> Result<Vec<u32>> {
        /// The last tokens before a cut may not be those of the whole text.
        const SPARE_TOKENS: usize = 1024;
        const BYTES_PER_TOKEN: u64 = 6;
        let wanted = count.saturating_add(SPARE_TOKENS);
        let mut file = TextFile::open(path)?;
        let mut more_bytes = BYTES_PER_TOKEN.saturating_mul(wanted as u64);
        loop {
            let tokens = self.encode(&file.read_on(more_bytes)?)?;
            if file.is_exhausted || tokens.len() >= wanted {
                return Ok(tokens);
            }
            more_bytes = more_bytes.saturating_mul(2);
        }
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tokenizer({} tokens)", self.0.get_vocab_size(true))
    }
}

/// A tokenizer of any kind is parsed through two copies of its vocabulary, which take more memory
/// than a small model does. So the usual kind is tried first.
fn parse(json: &str) -> tokenizers::Result<tokenizers::Tokenizer> {
    type BytePairs = TokenizerImpl<
        BPE,
        NormalizerWrapper,
        PreTokenizerWrapper,
        PostProcessorWrapper,
        DecoderWrapper,
    >;
    // The library panics if the text ends inside one of its parts.
    serde_json::from_str::<&serde_json::value::RawValue>(json)?;
    without_panic(|| {
        json.parse::<BytePairs>().map(tokenizers::Tokenizer::from).or_else(|_| json.parse())
    })
}

/// The library trusts a `tokenizer.json` to be consistent, and panics where it is not.
pub(crate) fn without_panic<T>(
    work: impl FnOnce() -> tokenizers::Result<T>,
) -> tokenizers::Result<T> {
    panic::catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err("the tokenizer contradicts itself".into()))
}

fn text(bytes: &[u8]) -> Result<&str, Error> {
    let text = str::from_utf8(bytes)
        .map_err(|error| Error::invalid(format!("it is not UTF-8 text: {error}")))?;
    Ok(text.trim_start_matches('\u{FEFF}'))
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
        let file = File::open(path).map_err(|error| Error::from(error).in_file(path))?;
        Ok(Self { path, file, bytes: Vec::new(), is_exhausted: false })
    }

    /// All the text so far, the same however an editor marks its start and ends its lines.
    fn read_on(&mut self, more_bytes: u64) -> Result<String> {
        let locate = |error: Error| error.in_file(self.path);
        let read = (&self.file)
            .take(more_bytes)
            .read_to_end(&mut self.bytes)
            .map_err(|error| locate(error.into()))?;
        self.is_exhausted = (read as u64) < more_bytes;
        let len = match str::from_utf8(&self.bytes) {
            Err(cut) if cut.error_len().is_none() && !self.is_exhausted => cut.valid_up_to(),
            _ => self.bytes.len(),
        };
        Ok(text(&self.bytes[..len]).map_err(locate)?.replace("\r\n", "\n").replace('\r', "\n"))
    }
}
