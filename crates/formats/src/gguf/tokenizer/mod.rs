//! Tokenizers, between GGUF's keys and Hugging Face's files.
//!
//! ```text
//! tokenizer.json   ---from_json----->              ---vocabulary_keys-->
//! tokenizer.model  ---sentencepiece->  Vocabulary                         GGUF's keys
//! tokenizer.json   <--to_json--------              <--vocabulary_keys---
//! ```
//!
//! `special_tokens` and `templates` add what lies in further files.

mod difference;
mod end_tokens;
mod from_json;
mod merge_order;
mod sentencepiece;
mod special_tokens;
mod splitting;
mod templates;
mod to_json;
mod vocabulary_keys;

use difference::Difference;
use packmat_tensor::{Bytes, Store};
use serde_json::{Map, Value, json};
use special_tokens::SpecialTokens;
use splitting::Splitting;

use super::Metadata;
use super::keys::Keys;
use crate::side_files::{
    ADDED_TOKENS_FILE, SENTENCEPIECE_FILE, SPECIAL_TOKENS_FILE, TOKENIZER_FILE,
    TOKENIZER_SETTINGS_FILE,
};
use crate::transformer::Config;
use crate::{Error, ErrorKind, json};

/// Files that say again what tokenizer.json says.
const REDUNDANT_FILES: [&str; 2] = ["vocab.json", "merges.txt"];
const PREFIX: &str = "tokenizer.ggml";
/// Its key `json` holds a whole tokenizer.json, which llama.cpp ignores.
const WHOLE_PREFIX: &str = "tokenizer.huggingface";
/// What SentencePiece writes for a space.
const SPACE: &str = "\u{2581}";

/// What a token is for. GGUF and SentencePiece have the same numbers.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Normal = 1,
    Unknown,
    Control,
    UserDefined,
    Unused,
    Byte,
}

impl Kind {
    fn of(number: i32) -> Self {
        let others = [Self::Unknown, Self::Control, Self::UserDefined, Self::Unused, Self::Byte];
        others.into_iter().find(|&kind| kind as i32 == number).unwrap_or(Self::Normal)
    }

    /// Whether it is cut out of a text before all else.
    fn is_added(self) -> bool {
        matches!(self, Self::Unknown | Self::Control | Self::UserDefined)
    }
}

#[derive(Clone)]
struct Token {
    text: String,
    kind: Kind,
    /// For SentencePiece: of two tokens that could be joined next, the higher one is.
    score: f32,
}

enum Method {
    /// Each merge is two tokens with a space between, the best first.
    BytePairs {
        merges: Vec<String>,
        splitting: &'static Splitting,
    },
    SentencePiece {
        adds_space: bool,
    },
    /// Gemma 4's: the tokens of SentencePiece, with a list of merges in place of scores. It is only read.
    MergedPieces {
        merges: Vec<String>,
    },
}

struct Vocabulary {
    /// By their ids.
    tokens: Vec<Token>,
    method: Method,
}

/// The tokens of a checkpoint, as they are found: in any order, and with gaps.
struct Collector {
    /// One for each row of the embedding.
    tokens: Vec<Token>,
    /// Those that the embedding has no row for.
    beyond: Vec<String>,
}

impl Collector {
    /// SentencePiece joins a token with this score only when there is nothing else to join.
    const LAST_SCORE: f32 = -1e9;

    fn new(rows: usize) -> Self {
        let filler =
            |id| Token { text: format!("[PAD{id}]"), kind: Kind::Unused, score: Self::LAST_SCORE };
        Self { tokens: (0..rows).map(filler).collect(), beyond: Vec::new() }
    }

    fn put(&mut self, id: usize, token: Token) {
        match self.tokens.get_mut(id) {
            Some(place) => *place = token,
            None => self.beyond.push(token.text),
        }
    }

    /// Puts one of `added_tokens` over what the vocabulary has. llama.cpp looks for it in the text
    /// as it is, before any spaces are replaced.
    fn add(&mut self, id: usize, added: &Value, method: &Method) {
        let text = added["content"].as_str().unwrap_or_default();
        let old = self.tokens.get(id);
        let kind = match old {
            Some(old) if old.kind == Kind::Unknown => Kind::Unknown,
            _ if added["special"] == true => Kind::Control,
            _ => Kind::UserDefined,
        };
        let has_spaces =
            kind == Kind::UserDefined && matches!(method, Method::SentencePiece { .. });
        let text = if has_spaces { text.replace(SPACE, " ") } else { text.into() };
        self.put(id, Token { text, kind, score: old.map_or(0.0, |old| old.score) });
    }
}

/// `tokenizer_config.json`, with what it leaves to the two files that older checkpoints have.
fn with_older_files(
    settings: Option<Value>,
    special: Option<Value>,
    added: Option<Value>,
) -> Value {
    let object = |file: Option<Value>| {
        if let Some(Value::Object(object)) = file { object } else { Map::new() }
    };
    let mut all = object(special);
    all.extend(object(settings).into_iter().filter(|(_, value)| !value.is_null()));
    let by_id = |(text, id): (String, Value)| (id.to_string(), json!({ "content": text }));
    all.entry("added_tokens_decoder")
        .or_insert_with(|| object(added).into_iter().map(by_id).collect());
    all.into()
}

/// Adds the keys for a checkpoint's tokenizer, and tells which side files they stand for.
pub(super) fn describe(
    source: &Store,
    config: &Config,
    metadata: &mut Metadata,
    notes: &mut Vec<String>,
) -> Result<Vec<String>, Error> {
    let parse = |name: &str| -> Result<Option<Value>, Error> {
        source.file(name)?.map(|file| json::parse(name, &file)).transpose()
    };
    let [settings, special, added] =
        [TOKENIZER_SETTINGS_FILE, SPECIAL_TOKENS_FILE, ADDED_TOKENS_FILE].map(parse);
    let settings = with_older_files(settings?, special?, added?);
    let tokenizer = parse(TOKENIZER_FILE)?;
    let mut collector = Collector::new(config.vocabulary);
    let mut differences = Vec::new();
    let method = match (&tokenizer, source.file(SENTENCEPIECE_FILE)?) {
        (Some(tokenizer), _) => from_json::read(tokenizer, &mut collector, &mut differences)?,
        (None, Some(file)) => {
            sentencepiece::read(&file, &settings, &mut collector, &mut differences)?
        }
        (None, None) => {
            notes
                .push(format!("it has no {TOKENIZER_FILE}, so llama.cpp will take only token ids"));
            metadata.insert(&format!("{PREFIX}.model"), "none");
            return Ok(Vec::new());
        }
    };
    let Collector { tokens, mut beyond } = collector;
    if !beyond.is_empty() {
        beyond.sort_unstable();
        beyond.dedup();
        notes.push(format!(
            "left out (tokens without a row in the embedding): {}",
            crate::conversion::listed(&beyond)
        ));
    }
    let vocabulary = Vocabulary { tokens, method };
    let special = SpecialTokens::of_checkpoint(
        &vocabulary,
        config,
        &settings,
        tokenizer.as_ref().unwrap_or(&Value::Null),
    )?;
    vocabulary.write(metadata)?;
    special.write(metadata);
    if let Some(tokenizer) =
        tokenizer.filter(|_| differences.iter().any(Difference::is_lost_in_the_keys))
    {
        metadata.insert(&format!("{WHOLE_PREFIX}.json"), tokenizer.to_string());
    }
    notes.extend(differences.iter().map(Difference::to_string));
    let mut absorbed = templates::write(source, &settings, metadata)?;
    let files = [
        TOKENIZER_FILE,
        SENTENCEPIECE_FILE,
        TOKENIZER_SETTINGS_FILE,
        SPECIAL_TOKENS_FILE,
        ADDED_TOKENS_FILE,
    ]
    .into_iter()
    .chain(REDUNDANT_FILES);
    absorbed.extend(files.map(String::from));
    Ok(absorbed)
}

/// Adds the tokenizer's files to `store`, and its special tokens to `config`. It gives the notes.
pub(super) fn restore(
    metadata: &Metadata,
    config: &mut Value,
    store: &mut Store,
) -> Result<Vec<String>, Error> {
    let keys = Keys::new(metadata, PREFIX);
    let whole: Option<String> = Keys::new(metadata, WHOLE_PREFIX).optional("json")?;
    let tokens = vocabulary_keys::read_tokens(&keys)?;
    let method = match vocabulary_keys::read_method(&keys) {
        Err(error) if !matches!(error.kind(), ErrorKind::Unsupported(_)) => return Err(error),
        method => method,
    };
    let special = SpecialTokens::read(&keys, method.as_ref().ok())?;
    special.add_to_configs(&tokens, config, store);
    if !tokens.is_empty() {
        let settings = special.settings(&tokens, metadata)?;
        store.insert_file(TOKENIZER_SETTINGS_FILE, Bytes::new(format!("{settings:#}\n")));
    }
    let json = match (whole, method) {
        (Some(whole), _) => whole.into_bytes(),
        (None, Ok(method)) => to_json::write(&Vocabulary { tokens, method }, &special)?,
        (None, Err(error)) => return Ok(vec![format!("{error}, so there is no {TOKENIZER_FILE}")]),
    };
    store.insert_file(TOKENIZER_FILE, Bytes::new(json));
    Ok(Vec::new())
}
