//! Writing a `tokenizer.json`.

use std::collections::HashMap;

use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use super::splitting::byte_level;
use super::{Kind, Method, SPACE, SpecialTokens, Token, Vocabulary};
use crate::Error;

/// Finding a token's merges takes the square of its length.
const MOST_PIECE_BYTES: usize = 1024;

/// The large parts are borrowed, since as JSON values they would take ten times the memory.
#[derive(Serialize)]
struct File<'a> {
    version: &'static str,
    added_tokens: Vec<Value>,
    normalizer: Value,
    pre_tokenizer: Value,
    post_processor: Value,
    decoder: Value,
    model: Model<'a>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "BPE")]
struct Model<'a> {
    unk_token: Option<&'a str>,
    fuse_unk: bool,
    byte_fallback: bool,
    ignore_merges: bool,
    #[serde(serialize_with = "ids_by_text")]
    vocab: &'a [Token],
    merges: Vec<(&'a str, &'a str)>,
}

fn ids_by_text<S: Serializer>(tokens: &&[Token], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(tokens.iter().map(|token| &token.text).zip(0u32..))
}

pub(super) fn write(vocabulary: &Vocabulary, special: &SpecialTokens) -> Result<Vec<u8>, Error> {
    let tokens = &vocabulary.tokens;
    let mut file = File {
        version: "1.0",
        added_tokens: added_tokens(tokens),
        normalizer: Value::Null,
        pre_tokenizer: Value::Null,
        post_processor: post_processor(tokens, special)?,
        decoder: Value::Null,
        model: Model {
            unk_token: None,
            fuse_unk: false,
            byte_fallback: false,
            ignore_merges: false,
            vocab: tokens,
            merges: Vec::new(),
        },
    };
    match &vocabulary.method {
        Method::BytePairs { merges, splitting } => {
            file.normalizer = splitting.normalizes.then(|| json!({ "type": "NFC" })).into();
            file.pre_tokenizer = splitting.pre_tokenizer();
            file.decoder = byte_level(true);
            file.model.ignore_merges = splitting.ignores_merges;
            file.model.merges = listed_merges(merges)?;
        }
        &Method::SentencePiece { adds_space } => {
            file.spell_as_sentencepiece(adds_space, special);
            file.model.merges = merges_by_score(tokens)?;
        }
        Method::MergedPieces { merges } => {
            file.spell_as_sentencepiece(false, special);
            file.model.merges = listed_merges(merges)?;
        }
    }
    serde_json::to_vec(&file).map_err(Error::invalid)
}

impl File<'_> {
    /// A mark stands for each space, and bytes for what the vocabulary lacks.
    fn spell_as_sentencepiece(&mut self, adds_space: bool, special: &SpecialTokens) {
        let replace =
            |from, to| json!({ "type": "Replace", "pattern": { "String": from }, "content": to });
        let prepend = adds_space.then(|| json!({ "type": "Prepend", "prepend": SPACE }));
        let strip =
            adds_space.then(|| json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 }));
        let normalizers = Vec::from_iter(prepend.into_iter().chain([replace(" ", SPACE)]));
        let decoders =
            [replace(SPACE, " "), json!({ "type": "ByteFallback" }), json!({ "type": "Fuse" })];
        self.normalizer = json!({ "type": "Sequence", "normalizers": normalizers });
        self.decoder = json!({ "type": "Sequence", "decoders": Vec::from_iter(decoders.into_iter().chain(strip)) });
        let tokens = self.model.vocab;
        self.model.unk_token =
            special.unknown().and_then(|id| Some(tokens.get(id as usize)?.text.as_str()));
        self.model.fuse_unk = true;
        self.model.byte_fallback = true;
    }
}

fn listed_merges(merges: &[String]) -> Result<Vec<(&str, &str)>, Error> {
    merges.iter().map(|merge| halves(merge)).collect()
}

fn added_tokens(tokens: &[Token]) -> Vec<Value> {
    let listed = |(id, token): (usize, &Token)| {
        json!({
            "id": id,
            "content": token.text,
            "single_word": false,
            "lstrip": false,
            "rstrip": false,
            "normalized": false,
            "special": token.kind != Kind::UserDefined,
        })
    };
    tokens.iter().enumerate().filter(|(_, token)| token.kind.is_added()).map(listed).collect()
}

fn post_processor(tokens: &[Token], special: &SpecialTokens) -> Result<Value, Error> {
    if let Some(id) = special.added().into_iter().flatten().find(|&id| id as usize >= tokens.len())
    {
        return Err(Error::invalid(format!(
            "it adds the token {id} to each text, but has only {}",
            tokens.len()
        )));
    }
    let added = special.added().map(|id| Some((id?, &tokens.get(id? as usize)?.text)));
    if added == [None, None] {
        return Ok(Value::Null);
    }
    let around = |sequence: &str, type_id: u8| {
        let [start, end] = added
            .map(|token| Some(json!({ "SpecialToken": { "id": token?.1, "type_id": type_id } })));
        let text = json!({ "Sequence": { "id": sequence, "type_id": type_id } });
        [start, Some(text), end].into_iter().flatten()
    };
    let special = |(id, text): (u32, &String)| {
        (text.clone(), json!({ "id": text, "ids": [id], "tokens": [text] }))
    };
    Ok(json!({
        "type": "TemplateProcessing",
        "single": Vec::from_iter(around("A", 0)),
        "pair": Vec::from_iter(around("A", 0).chain(around("B", 1))),
        "special_tokens": Value::Object(added.into_iter().flatten().map(special).collect()),
    }))
}

/// The first token may itself be a space.
fn halves(merge: &str) -> Result<(&str, &str), Error> {
    let space = merge.match_indices(' ').map(|(at, _)| at).find(|&at| at > 0);
    let at =
        space.ok_or_else(|| Error::invalid(format!("its merge {merge:?} is not two tokens")))?;
    Ok((&merge[..at], &merge[at + 1..]))
}

/// SentencePiece has no list of merges: it joins any two tokens that make a third.
fn merges_by_score(tokens: &[Token]) -> Result<Vec<(&str, &str)>, Error> {
    let ids: HashMap<&str, usize> =
        tokens.iter().map(|token| token.text.as_str()).zip(0..).collect();
    let mut wholes: Vec<&Token> =
        tokens.iter().filter(|token| token.kind == Kind::Normal).collect();
    // Adding 0 makes both zeros one.
    wholes.sort_by(|a, b| (b.score + 0.0).total_cmp(&(a.score + 0.0)));
    let mut merges = Vec::new();
    for Token { text, .. } in wholes {
        Error::check_limit("the length of a token", text.len() as u64, MOST_PIECE_BYTES)?;
        let first = merges.len();
        let cuts = text.char_indices().skip(1).map(|(at, _)| text.split_at(at));
        merges
            .extend(cuts.filter(|(left, right)| ids.contains_key(left) && ids.contains_key(right)));
        merges[first..].sort_by_key(|(left, _)| ids[left]);
    }
    Ok(merges)
}
