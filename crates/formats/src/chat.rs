//! What a checkpoint's side files say about how it converses.

use packmat_tensor::Store;
use serde_json::Value;

use crate::side_files::{CONFIG_FILE, GENERATION_FILE, TEMPLATE_FILE, TOKENIZER_SETTINGS_FILE};
use crate::{Error, json};

/// How a model ends its texts, and whether it expects turns.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Chat {
    /// The tokens that end a text, by `config.json` and then by `generation_config.json`, each once.
    pub end_tokens: Vec<u32>,
    /// Sentences about the files that were ignored because they are not valid JSON.
    pub notes: Vec<String>,
    /// Whether it has a chat template, or several end tokens in `config.json`. Those of
    /// `generation_config.json` say nothing, because pretrained models list several there too.
    pub is_instruction_tuned: bool,
}

impl Chat {
    /// Reads the side files of `store`.
    ///
    /// # Errors
    ///
    /// It fails if the checksum of one does not match.
    pub fn of(store: &Store) -> Result<Self, Error> {
        let mut notes = Vec::new();
        let mut settings = |name: &str| -> Result<Value, Error> {
            let Some(file) = store.file(name)? else { return Ok(Value::Null) };
            Ok(json::parse(name, &file).unwrap_or_else(|error| {
                notes.push(format!("{error}; it is ignored"));
                Value::Null
            }))
        };
        let in_config = end_tokens_in(&settings(CONFIG_FILE)?);
        let for_generation = end_tokens_in(&settings(GENERATION_FILE)?);
        let has_template = is_template(&settings(TOKENIZER_SETTINGS_FILE)?["chat_template"])
            || is_template(&settings("chat_template.json")?["chat_template"])
            || store.file(TEMPLATE_FILE)?.is_some_and(|template| !template.trim_ascii().is_empty());
        Ok(Self {
            is_instruction_tuned: has_template || in_config.len() > 1,
            end_tokens: distinct([in_config, for_generation].concat()),
            notes,
        })
    }
}

pub(crate) fn end_tokens_in(config: &Value) -> Vec<u32> {
    let listed = config.get("eos_token_id").unwrap_or(&config["text_config"]["eos_token_id"]);
    let ids = listed.as_array().map_or(std::slice::from_ref(listed), Vec::as_slice);
    distinct(ids.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect())
}

fn distinct(mut tokens: Vec<u32>) -> Vec<u32> {
    let mut seen = std::collections::HashSet::new();
    tokens.retain(|&token| seen.insert(token));
    tokens
}

fn is_template(value: &Value) -> bool {
    match value {
        Value::String(template) => !template.trim().is_empty(),
        Value::Array(templates) => !templates.is_empty(),
        _ => false,
    }
}
