//! A vocabulary as GGUF's keys.

use std::collections::HashSet;

use super::{Kind, Method, PREFIX, Splitting, Token, Vocabulary};
use crate::Error;
use crate::gguf::keys::Keys;
use crate::gguf::{Metadata, Value};

const BYTE_PAIRS: &str = "gpt2";
const SENTENCEPIECE: &str = "llama";
const MERGED_PIECES: &str = "gemma4";

impl Vocabulary {
    pub(super) fn write(self, metadata: &mut Metadata) -> Result<(), Error> {
        let Self { tokens, method } = self;
        let mut seen = HashSet::new();
        if let Some(Token { text, .. }) = tokens.iter().find(|token| !seen.insert(&token.text)) {
            let message =
                format!("its tokenizer has the token {text:?} twice, which llama.cpp refuses");
            return Err(Error::unsupported(message));
        }
        if let Method::SentencePiece { .. } = method {
            check_byte_tokens(&seen)?;
        }
        let mut set =
            |name: &str, value: Value| metadata.insert(&format!("{PREFIX}.{name}"), value);
        match method {
            Method::BytePairs { merges, splitting } => {
                set("model", BYTE_PAIRS.into());
                set("pre", splitting.names[0].into());
                set("merges", merges.into());
            }
            Method::SentencePiece { adds_space } => {
                set("model", SENTENCEPIECE.into());
                set("pre", "default".into());
                set("add_space_prefix", adds_space.into());
                set("scores", Vec::from_iter(tokens.iter().map(|token| token.score)).into());
            }
            Method::MergedPieces { .. } => unreachable!("no checkpoint is read as that"),
        }
        set("token_type", Vec::from_iter(tokens.iter().map(|token| token.kind as i32)).into());
        set("tokens", Vec::from_iter(tokens.into_iter().map(|token| token.text)).into());
        Ok(())
    }
}

/// llama.cpp spells what a SentencePiece vocabulary lacks in bytes, and aborts at one without a token.
fn check_byte_tokens(texts: &HashSet<&String>) -> Result<(), Error> {
    let has_token = |byte: u8| {
        let is_own_token = byte.is_ascii() && texts.contains(&char::from(byte).to_string());
        is_own_token || texts.contains(&format!("<0x{byte:02X}>"))
    };
    match (0..=u8::MAX).find(|&byte| !has_token(byte)) {
        Some(byte) => Err(Error::unsupported(format!(
            "its tokenizer lacks byte tokens such as <0x{byte:02X}>, so llama.cpp would abort at the first character that is not in the vocabulary"
        ))),
        None => Ok(()),
    }
}

pub(super) fn read_tokens(keys: &Keys<'_>) -> Result<Vec<Token>, Error> {
    let texts: Vec<String> = keys.optional("tokens")?.unwrap_or_default();
    let kinds =
        keys.optional("token_type")?.unwrap_or_else(|| vec![Kind::Normal as i32; texts.len()]);
    let scores = keys.optional("scores")?.unwrap_or_else(|| vec![0f32; texts.len()]);
    if kinds.len() < texts.len() || scores.len() < texts.len() {
        return Err(Error::invalid("it has more tokens than token types or scores"));
    }
    let token = |((text, kind), score)| Token { text, kind: Kind::of(kind), score };
    Ok(texts.into_iter().zip(kinds).zip(scores).map(token).collect())
}

/// A tokenizer that is sound but not known gives an error of the kind `Unsupported`.
pub(super) fn read_method(keys: &Keys<'_>) -> Result<Method, Error> {
    let unknown = |what: String| Error::unsupported(format!("packmat does not know {what}"));
    match keys.optional::<String>("model")?.as_deref() {
        Some(SENTENCEPIECE) => Ok(Method::SentencePiece {
            adds_space: keys.optional("add_space_prefix")?.unwrap_or(true),
        }),
        Some(MERGED_PIECES) => Ok(Method::MergedPieces { merges: keys.required("merges")? }),
        Some(BYTE_PAIRS) => {
            let name = keys.optional::<String>("pre")?.ok_or_else(|| {
                Error::unsupported(format!(
                    "it lacks the key {PREFIX}.pre, which says how to split a text"
                ))
            })?;
            let splitting = Splitting::named(&name)
                .ok_or_else(|| unknown(format!("how the tokenizer {name:?} splits a text")))?;
            Ok(Method::BytePairs { merges: keys.required("merges")?, splitting })
        }
        None | Some("none" | "no_vocab") => Err(Error::unsupported("the file has no tokenizer")),
        Some(other) => Err(unknown(format!("tokenizers of the kind {other:?}"))),
    }
}
