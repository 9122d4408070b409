//! The tokens that start, end and pad a text.

use packmat_tensor::{Bytes, Store};
use serde_json::{Value, json};

use super::from_json::steps;
use super::{Kind, Method, PREFIX, Token, Vocabulary, end_tokens, templates};
use crate::Error;
use crate::chat::token_text;
use crate::gguf::Metadata;
use crate::gguf::keys::Keys;
use crate::side_files::GENERATION_FILE;
use crate::transformer::Config;

/// The keys of the tokens that end a text, the main one first.
const END_KEYS: [&str; 3] = ["eos_token_id", "eot_token_id", "eom_token_id"];
/// ollama lists them all under this key.
const END_LIST_KEY: &str = "eos_token_ids";

pub(super) struct SpecialTokens {
    start: Option<u32>,
    /// The main one first.
    ends: Vec<u32>,
    unknown: Option<u32>,
    padding: Option<u32>,
    adds_start: bool,
    adds_end: bool,
}

impl SpecialTokens {
    /// `settings` is `tokenizer_config.json`, which goes before `config.json`.
    pub(super) fn of_checkpoint(
        vocabulary: &Vocabulary,
        config: &Config,
        settings: &Value,
        tokenizer: &Value,
    ) -> Result<Self, Error> {
        let tokens = &vocabulary.tokens;
        let id_of = |text: &Value| id_of(tokens, text);
        let exists = |id: &u32| (*id as usize) < tokens.len();
        let mut ends = Vec::from_iter(id_of(&settings["eos_token"]));
        let further: Vec<u32> = config
            .end_tokens
            .iter()
            .copied()
            .filter(|id| exists(id) && !ends.contains(id))
            .collect();
        ends.extend(further);

        let framing = Framing::of(tokenizer, tokens);
        let by_spelling = end_tokens::by_spelling(tokens);
        // llama.cpp appends the main end token, and models that embed texts may want another.
        let is_end = |id: &u32| ends.contains(id) || by_spelling.contains(id);
        if let Some(appended) = framing.last.filter(is_end) {
            ends.retain(|&id| id != appended);
            ends.insert(0, appended);
        }
        let ends = for_the_keys(ends, &by_spelling)?;
        let start =
            id_of(&settings["bos_token"]).or(framing.first).or(config.start_token.filter(exists));
        let [adds_start, adds_end] = framing.as_flags(start, ends.first().copied())?;
        // Without a tokenizer.json, it is a SentencePiece model.
        let adds_start = adds_start || tokenizer.is_null();
        let unknown =
            tokens.iter().position(|token| token.kind == Kind::Unknown).map(|id| id as u32);
        Ok(Self {
            start,
            ends,
            unknown: id_of(&settings["unk_token"]).or(unknown),
            padding: id_of(&settings["pad_token"]).or(config.padding_token.filter(exists)),
            adds_start: start.is_some()
                && settings["add_bos_token"].as_bool().unwrap_or(adds_start),
            adds_end: settings["add_eos_token"].as_bool().unwrap_or(adds_end),
        })
    }

    pub(super) fn write(&self, metadata: &mut Metadata) {
        let others = [
            // Without this key, llama.cpp would take some ordinary token for it.
            ("bos_token_id", self.start.or(self.ends.first().copied())),
            ("unknown_token_id", self.unknown),
            ("padding_token_id", self.padding),
        ];
        let others = others.into_iter().filter_map(|(name, id)| Some((name, id?)));
        for (name, id) in END_KEYS.into_iter().zip(self.ends.iter().copied()).chain(others) {
            metadata.insert(&format!("{PREFIX}.{name}"), id);
        }
        metadata.insert(&format!("{PREFIX}.add_bos_token"), self.adds_start);
        metadata.insert(&format!("{PREFIX}.add_eos_token"), self.adds_end);
    }

    /// What the keys leave out is as llama.cpp assumes it for `method`.
    pub(super) fn read(keys: &Keys<'_>, method: Option<&Method>) -> Result<Self, Error> {
        let is_sentencepiece = matches!(method, Some(Method::SentencePiece { .. }));
        let usual = |id: u32| is_sentencepiece.then_some(id);
        let usually_adds_start = match method {
            Some(Method::BytePairs { splitting, .. }) => splitting.adds_start,
            _ => is_sentencepiece,
        };
        let mut ends = Vec::from_iter(keys.optional(END_KEYS[0])?.or(usual(2)));
        for name in &END_KEYS[1..] {
            ends.extend(keys.optional(name)?.filter(|id| !ends.contains(id)));
        }
        for id in keys.optional::<Vec<u32>>(END_LIST_KEY)?.unwrap_or_default() {
            ends.extend(Some(id).filter(|id| !ends.contains(id)));
        }
        Ok(Self {
            start: keys.optional("bos_token_id")?.or(usual(1)),
            ends,
            unknown: keys.optional("unknown_token_id")?.or(usual(0)),
            padding: keys.optional("padding_token_id")?,
            // Early files of Gemma 4 wrongly deny it, and llama.cpp overrules them too.
            adds_start: matches!(method, Some(Method::MergedPieces { .. }))
                || keys.optional("add_bos_token")?.unwrap_or(usually_adds_start),
            adds_end: keys.optional("add_eos_token")?.unwrap_or(false),
        })
    }

    /// The tokens that stand before and after every text.
    pub(super) fn added(&self) -> [Option<u32>; 2] {
        [
            self.start.filter(|_| self.adds_start),
            self.ends.first().copied().filter(|_| self.adds_end),
        ]
    }

    pub(super) fn unknown(&self) -> Option<u32> {
        self.unknown
    }

    /// Fills in `config.json`, and adds a `generation_config.json` with all the end tokens.
    pub(super) fn add_to_configs(&self, tokens: &[Token], config: &mut Value, store: &mut Store) {
        config["bos_token_id"] = self.start.into();
        config["eos_token_id"] = self.ends.first().copied().into();
        config["pad_token_id"] = self.padding.filter(|&id| (id as usize) < tokens.len()).into();
        let usual =
            end_tokens::by_spelling(tokens).into_iter().filter(|id| !self.ends.contains(id));
        let ends: Vec<u32> = self.ends.iter().copied().chain(usual).collect();
        if !ends.is_empty() {
            let generation = json!({ "bos_token_id": self.start, "eos_token_id": ends });
            store.insert_file(GENERATION_FILE, Bytes::new(format!("{generation:#}\n")));
        }
    }

    /// A `tokenizer_config.json`.
    pub(super) fn settings(&self, tokens: &[Token], metadata: &Metadata) -> Result<Value, Error> {
        let text = |id: Option<u32>| Some(&tokens.get(id? as usize)?.text);
        Ok(json!({
            // This class takes tokenizer.json as it is.
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": false,
            "bos_token": text(self.start),
            "eos_token": text(self.ends.first().copied()),
            "unk_token": text(self.unknown),
            "pad_token": text(self.padding),
            "chat_template": templates::read(metadata)?,
        }))
    }
}

/// The tokens that a tokenizer's post-processor adds to each text.
struct Framing {
    first: Option<u32>,
    last: Option<u32>,
    all: Vec<u32>,
}

impl Framing {
    fn of(tokenizer: &Value, tokens: &[Token]) -> Self {
        let processors = steps(&tokenizer["post_processor"], "processors");
        let template = processors.iter().find_map(|step| step["single"].as_array());
        let pieces = template.map_or(&[][..], Vec::as_slice);
        let added = |piece: &Value| id_of(tokens, &piece["SpecialToken"]["id"]);
        Self {
            first: pieces.first().and_then(added),
            last: pieces.last().and_then(added),
            all: pieces.iter().filter_map(added).collect(),
        }
    }

    /// Whether it adds `start`, and whether it adds `end`. It fails if it adds anything else.
    fn as_flags(&self, start: Option<u32>, end: Option<u32>) -> Result<[bool; 2], Error> {
        let flags = [(self.first, start), (self.last, end)]
            .map(|(added, known)| added.is_some() && added == known);
        if self.all.len() > flags.into_iter().filter(|&adds| adds).count() {
            return Err(Error::unsupported(format!(
                "its post_processor adds the tokens {:?} to each text, but llama.cpp can add only the start token and the end token",
                self.all
            )));
        }
        Ok(flags)
    }
}

fn id_of(tokens: &[Token], token: &Value) -> Option<u32> {
    let text = token_text(token)?;
    tokens.iter().position(|token| token.text == text).map(|id| id as u32)
}

/// Those of a checkpoint's end tokens that the keys must name, so that llama.cpp stops at all of them
/// and at no ordinary token.
fn for_the_keys(mut ends: Vec<u32>, by_spelling: &[u32]) -> Result<Vec<u32>, Error> {
    ends.extend(by_spelling.first().filter(|_| ends.is_empty()));
    let Some(&main) = ends.first() else {
        return Err(Error::unsupported(
            "it names no end token, so llama.cpp would stop at an ordinary one; set eos_token_id in config.json",
        ));
    };
    if ends.len() > END_KEYS.len() {
        ends.retain(|id| *id == main || !by_spelling.contains(id));
    }
    if let Some(further @ [_, ..]) = ends.get(END_KEYS.len()..) {
        return Err(Error::unsupported(format!(
            "GGUF has three end tokens, so llama.cpp would not stop at {further:?}; list fewer in eos_token_id"
        )));
    }
    Ok(ends)
}
