//! Reading a `tokenizer.model`, for a checkpoint that has no `tokenizer.json`.

use prost::Message;
use serde_json::Value;

use super::{Collector, Difference, Kind, Method, SENTENCEPIECE_FILE, SPACE, Token};
use crate::Error;

/// The number of the method that joins pairs. The usual one, unigram, is 1.
const BPE: i32 = 2;

#[derive(Message)]
struct Model {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<Piece>,
    #[prost(message, optional, tag = "2")]
    trainer: Option<Trainer>,
    #[prost(message, optional, tag = "3")]
    normalizer: Option<Normalizer>,
}

#[derive(Message)]
struct Piece {
    #[prost(string, tag = "1")]
    text: String,
    #[prost(float, tag = "2")]
    score: f32,
    #[prost(int32, tag = "3")]
    kind: i32,
}

#[derive(Message)]
struct Trainer {
    #[prost(int32, tag = "3")]
    method: i32,
    #[prost(bool, tag = "24")]
    spaces_end_words: bool,
}

#[derive(Message)]
struct Normalizer {
    #[prost(string, tag = "1")]
    rule: String,
    #[prost(bytes, tag = "2")]
    replacements: Vec<u8>,
    #[prost(bool, optional, tag = "3")]
    adds_space: Option<bool>,
    #[prost(bool, optional, tag = "4")]
    joins_spaces: Option<bool>,
    #[prost(bool, optional, tag = "5")]
    marks_spaces: Option<bool>,
}

/// What the model does that llama.cpp does not.
fn unknown_step(trainer: &Trainer, normalizer: &Normalizer) -> Option<String> {
    let Normalizer { rule, replacements, joins_spaces, marks_spaces, .. } = normalizer;
    Some(if trainer.method != BPE {
        "is not BPE".into()
    } else if !["", "identity"].contains(&rule.as_str()) || !replacements.is_empty() {
        format!("has the normalizer {rule:?}")
    } else if *joins_spaces != Some(false) {
        "has a normalizer that removes extra spaces".into()
    } else if *marks_spaces == Some(false) || trainer.spaces_end_words {
        format!("does not start its words with {SPACE} for a space")
    } else {
        return None;
    })
}

/// `settings` is `tokenizer_config.json`, which lists the added tokens.
pub(super) fn read(
    file: &[u8],
    settings: &Value,
    collector: &mut Collector,
    differences: &mut Vec<Difference>,
) -> Result<Method, Error> {
    let model = Model::decode(file).map_err(|error| {
        Error::invalid(format!("{SENTENCEPIECE_FILE} is not SentencePiece's: {error}"))
    })?;
    let normalizer = model.normalizer.unwrap_or_default();
    if let Some(step) = unknown_step(&model.trainer.unwrap_or_default(), &normalizer) {
        let message =
            format!("llama.cpp would not tokenize as {SENTENCEPIECE_FILE} does, since that {step}");
        return Err(Error::unsupported(message));
    }
    for (id, Piece { text, score, kind }) in model.pieces.into_iter().enumerate() {
        let kind = Kind::of(kind);
        let text = if kind == Kind::UserDefined { text.replace(SPACE, " ") } else { text };
        collector.put(id, Token { text, kind, score });
    }
    let adds_space =
        settings["add_prefix_space"].as_bool().or(normalizer.adds_space).unwrap_or(true);
    if adds_space && settings["legacy"] == false {
        differences.push(Difference::SpaceOnlyAtTheStart);
    }
    let method = Method::SentencePiece { adds_space };
    for (id, added) in settings["added_tokens_decoder"].as_object().into_iter().flatten() {
        if let Ok(id) = id.parse() {
            collector.add(id, added, &method);
        }
    }
    Ok(method)
}
