//! What a checkpoint's side files say about how it converses.

mod templates;

use std::collections::{BTreeMap, HashMap};

use packmat_tensor::Store;
use serde_json::Value;
pub(crate) use templates::Templates;

use crate::side_files::{
    ADDED_TOKENS_FILE, CONFIG_FILE, GENERATION_FILE, SPECIAL_TOKENS_FILE, TOKENIZER_FILE,
    TOKENIZER_SETTINGS_FILE,
};
use crate::{Error, json};

/// How a model ends its texts, and whether it expects turns.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Chat {
    /// The tokens that end a text, by `config.json`, by `generation_config.json` and by the tokenizer,
    /// each once.
    pub end_tokens: Vec<u32>,
    /// Whether it has a chat template, or several end tokens in `config.json`. Those of
    /// `generation_config.json` say nothing, because pretrained models list several there too.
    pub is_instruction_tuned: bool,
}

/// A model's main chat template, which is written in Jinja.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ChatTemplate {
    /// The template itself.
    pub source: String,
    /// The texts of the special tokens that it may use, by their names such as `bos_token`.
    pub special_tokens: BTreeMap<String, String>,
}

impl ChatTemplate {
    /// That in the side files of `store`, if there is one.
    ///
    /// # Errors
    ///
    /// It fails if one of them is damaged.
    pub fn of(store: &Store) -> Result<Option<Self>, Error> {
        let of_tokenizer = settings(store, TOKENIZER_SETTINGS_FILE)?;
        let main = Templates::of(store, &of_tokenizer)?.by_name.remove(Templates::MAIN);
        let Some(source) = main.filter(|source| !source.trim().is_empty()) else { return Ok(None) };
        let files = [settings(store, SPECIAL_TOKENS_FILE)?, of_tokenizer];
        let all = files.iter().filter_map(Value::as_object).flatten();
        let named = all.filter(|(name, _)| name.ends_with("_token"));
        let texts =
            named.filter_map(|(name, token)| Some((name.clone(), token_text(token)?.into())));
        Ok(Some(Self { source, special_tokens: texts.collect() }))
    }
}

/// `token` is its text, or an object with that as its `content`.
pub(crate) fn token_text(token: &Value) -> Option<&str> {
    token.get("content").unwrap_or(token).as_str()
}

impl Chat {
    /// Reads the side files of `store`.
    ///
    /// # Errors
    ///
    /// It fails if one of them is damaged.
    pub fn of(store: &Store) -> Result<Self, Error> {
        let in_config = end_tokens_in(CONFIG_FILE, &settings(store, CONFIG_FILE)?)?;
        let for_generation = end_tokens_in(GENERATION_FILE, &settings(store, GENERATION_FILE)?)?;
        let of_tokenizer = settings(store, TOKENIZER_SETTINGS_FILE)?;
        let templates = Templates::of(store, &of_tokenizer)?.by_name;
        let has_template = templates.values().any(|template| !template.trim().is_empty());
        let tokenizers_own = Vec::from_iter(tokenizers_end_token(store, &of_tokenizer)?);
        Ok(Self {
            is_instruction_tuned: has_template || in_config.len() > 1,
            end_tokens: distinct([in_config, for_generation, tokenizers_own].concat()),
        })
    }
}

/// It is null if there is no such file.
fn settings(store: &Store, name: &str) -> Result<Value, Error> {
    store.file(name)?.map_or(Ok(Value::Null), |file| json::parse(name, &file))
}

/// `file` is the name of `config`.
pub(crate) fn end_tokens_in(file: &str, config: &Value) -> Result<Vec<u32>, Error> {
    let places = [&config["eos_token_id"], &config["text_config"]["eos_token_id"]];
    let Some(listed) = places.into_iter().find(|place| !place.is_null()) else {
        return Ok(Vec::new());
    };
    let ids = listed.as_array().map_or(std::slice::from_ref(listed), Vec::as_slice);
    let ids = ids.iter().map(Value::as_i64).collect::<Option<Vec<_>>>().ok_or_else(|| {
        Error::invalid(format!(
            "{file} sets eos_token_id to {listed}, which is not the id of a token"
        ))
    })?;
    // Some configs have -1 for none.
    Ok(distinct(ids.into_iter().filter_map(|id| id.try_into().ok()).collect()))
}

/// The id of the `eos_token` of `of_tokenizer`, which is `tokenizer_config.json`.
fn tokenizers_end_token(store: &Store, of_tokenizer: &Value) -> Result<Option<u32>, Error> {
    let mut named = of_tokenizer["eos_token"].clone();
    if named.is_null() {
        named = settings(store, SPECIAL_TOKENS_FILE)?["eos_token"].clone();
    }
    let Some(text) = token_text(&named) else { return Ok(None) };
    let mut added = of_tokenizer["added_tokens_decoder"].as_object().into_iter().flatten();
    if let Some((id, _)) = added.find(|(_, token)| token["content"] == text) {
        return Ok(id.parse().ok());
    }
    let in_older_file = settings(store, ADDED_TOKENS_FILE)?[text].as_u64();
    let in_vocabulary = store.file(TOKENIZER_FILE)?.and_then(|file| id_in_tokenizer(&file, text));
    Ok(in_vocabulary.or(in_older_file.and_then(|id| id.try_into().ok())))
}

/// Whatever reads the tokenizer itself says what is wrong with one that is not valid.
fn id_in_tokenizer(file: &[u8], text: &str) -> Option<u32> {
    #[derive(serde::Deserialize)]
    struct Added {
        added_tokens: Vec<Value>,
    }
    #[derive(serde::Deserialize)]
    struct Whole {
        model: Model,
    }
    #[derive(serde::Deserialize)]
    struct Model {
        vocab: HashMap<String, u32>,
    }
    // The vocabulary takes far more memory, and is seldom needed.
    let added =
        json::parse::<Added>(TOKENIZER_FILE, file).map_or(Vec::new(), |file| file.added_tokens);
    match added.iter().find(|token| token["content"] == text) {
        Some(token) => token["id"].as_u64()?.try_into().ok(),
        None => json::parse::<Whole>(TOKENIZER_FILE, file).ok()?.model.vocab.remove(text),
    }
}

fn distinct(mut tokens: Vec<u32>) -> Vec<u32> {
    let mut seen = std::collections::HashSet::new();
    tokens.retain(|&token| seen.insert(token));
    tokens
}
