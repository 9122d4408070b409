//! Reading a `tokenizer.model`, for a checkpoint that has no `tokenizer.json`.

use prost::Message;
use serde_json::Value;

use super::{Collector, Kind, Method, SENTENCEPIECE_FILE, SPACE, Token};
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
}

#[derive(Message)]
struct Normalizer {
    #[prost(bool, optional, tag = "3")]
    adds_space: Option<bool>,
}

/// `settings` is `tokenizer_config.json`, which lists the added tokens.
pub(super) fn read(
    file: &[u8],
    settings: &Value,
    collector: &mut Collector,
) -> Result<Method, Error> {
    let model = Model::decode(file).map_err(|error| {
        Error::invalid(format!("{SENTENCEPIECE_FILE} is not SentencePiece's: {error}"))
    })?;
    if model.trainer.is_none_or(|trainer| trainer.method != BPE) {
        let message = format!(
            "llama.cpp would not tokenize as {SENTENCEPIECE_FILE} does, since that is not BPE"
        );
        return Err(Error::unsupported(message));
    }
    for (id, Piece { text, score, kind }) in model.pieces.into_iter().enumerate() {
        let kind = Kind::of(kind);
        let text = if kind == Kind::UserDefined { text.replace(SPACE, " ") } else { text };
        collector.put(id, Token { text, kind, score });
    }
    let adds_space = model.normalizer.and_then(|normalizer| normalizer.adds_space).unwrap_or(true);
    let method = Method::SentencePiece { adds_space };
    for (id, added) in settings["added_tokens_decoder"].as_object().into_iter().flatten() {
        if let Ok(id) = id.parse() {
            collector.add(id, added, &method);
        }
    }
    Ok(method)
}
