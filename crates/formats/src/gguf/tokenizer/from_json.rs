//! Reading a `tokenizer.json`.

use std::collections::HashMap;

use serde_json::Value;

use super::{
    Collector, Difference, Kind, Method, SPACE, Splitting, TOKENIZER_FILE, Token, merge_order,
};
use crate::Error;

fn refusal(what: impl std::fmt::Display) -> Error {
    Error::unsupported(format!(
        "llama.cpp would not tokenize as {TOKENIZER_FILE} does, since {what}"
    ))
}

fn damaged(part: &str) -> Error {
    Error::invalid(format!("{TOKENIZER_FILE} is not valid: look at its {part}"))
}

pub(super) fn read(
    tokenizer: &Value,
    collector: &mut Collector,
    differences: &mut Vec<Difference>,
) -> Result<Method, Error> {
    let model = &tokenizer["model"];
    if !model["merges"].is_array() {
        return Err(refusal(format_args!("its model is {}, not BPE", model["type"])));
    }
    let merges = model["merges"].as_array().into_iter().flatten().map(pair);
    let merges = merges.collect::<Option<Vec<_>>>().ok_or_else(|| damaged("merges"))?;
    let has_bytes = model["byte_fallback"] == true;

    // A token's score is minus the rank of the first merge that makes it.
    let mut scores = HashMap::new();
    for (rank, (left, right)) in merges.iter().enumerate().filter(|_| has_bytes) {
        scores.entry([*left, *right].concat()).or_insert(-(rank as f32));
    }
    for (text, id) in model["vocab"].as_object().ok_or_else(|| damaged("vocab"))? {
        let kind = if has_bytes && model["unk_token"] == *text {
            Kind::Unknown
        } else if has_bytes && is_byte(text) {
            Kind::Byte
        } else {
            Kind::Normal
        };
        let score = scores.get(text).copied().unwrap_or(Collector::LAST_SCORE);
        collector.put(
            index(id).ok_or_else(|| damaged("vocab"))?,
            Token { text: text.clone(), kind, score },
        );
    }

    let is_set = |name: &&&str| ![Value::Null, "".into(), 0.0.into()].contains(&model[**name]);
    if let Some(name) =
        ["continuing_subword_prefix", "end_of_word_suffix", "dropout"].iter().find(is_set)
    {
        return Err(refusal(format_args!("its model sets {name}")));
    }
    let method = if has_bytes {
        differences.extend(check_spaces(tokenizer, &collector.tokens)?);
        if let Some(token) = merge_order::unreached_token(&merges) {
            return Err(refusal(format_args!(
                "its merges leave {token:?} in two pieces, which llama.cpp would join"
            )));
        }
        let pre_tokenizers = steps(&tokenizer["pre_tokenizer"], "pretokenizers");
        differences.extend(pre_tokenizers.iter().find(|step| prepends_space(step)).map(|step| {
            if step["prepend_scheme"] == "first" {
                Difference::SpaceOnlyAtTheStart
            } else {
                Difference::NoSecondSpace
            }
        }));
        Method::SentencePiece { adds_space: adds_space(tokenizer) }
    } else {
        check_bytes(tokenizer)?;
        let splitting = Splitting::of(tokenizer).ok_or_else(|| {
            refusal("its pre_tokenizer is none of those that packmat knows llama.cpp's name for")
        })?;
        let merges = merges.iter().map(|(left, right)| format!("{left} {right}")).collect();
        Method::BytePairs { merges, splitting }
    };
    for added in tokenizer["added_tokens"].as_array().into_iter().flatten() {
        collector.add(index(&added["id"]).ok_or_else(|| damaged("added_tokens"))?, added, &method);
    }
    let minds_its_neighbours =
        |added: &&Value| ["lstrip", "rstrip", "single_word"].iter().any(|flag| added[flag] == true);
    let minding =
        || tokenizer["added_tokens"].as_array().into_iter().flatten().filter(minds_its_neighbours);
    // A word that was added to the vocabulary occurs in ordinary text, but a mark such as `<think>` does not.
    let is_word = |added: &&Value| {
        let text = added["content"].as_str().unwrap_or_default();
        added["special"] != true && !text.starts_with(['<', '['])
    };
    if let Some(word) = minding().find(is_word) {
        let text = &word["content"];
        return Err(refusal(format_args!(
            "its token {text} strips spaces or matches only whole words"
        )));
    }
    differences.extend(
        minding().next().map(|added| Difference::StrippedSpaces(added["content"].to_string())),
    );
    for step in steps(&tokenizer["normalizer"], "normalizers") {
        match step["type"].as_str() {
            None => {}
            Some(_) if has_bytes && only_marks_spaces(step) => {}
            Some("NFC") => differences.push(Difference::ComposedAccents),
            Some(other) => return Err(refusal(format_args!("it has the normalizer {other}"))),
        }
    }
    Ok(method)
}

/// Fails unless a tokenizer with byte tokens treats spaces as SentencePiece does.
fn check_spaces(tokenizer: &Value, tokens: &[Token]) -> Result<Option<Difference>, Error> {
    let pre_tokenizers = steps(&tokenizer["pre_tokenizer"], "pretokenizers");
    if !pre_tokenizers.iter().all(only_marks_spaces) {
        return Err(refusal("its pre_tokenizer does more than SentencePiece"));
    }
    let mut all = steps(&tokenizer["normalizer"], "normalizers").iter().chain(pre_tokenizers);
    if !all.any(|step| step["type"] == "Replace" || step["type"] == "Metaspace") {
        if tokenizer["model"]["merges"].as_array().is_some_and(Vec::is_empty) {
            return Ok(Some(Difference::Untrained));
        }
        return Err(refusal(format_args!(
            "no normalizer or pre_tokenizer writes its spaces as {SPACE}"
        )));
    }
    let splits =
        pre_tokenizers.iter().any(|step| step["type"] == "Metaspace" && step["split"] != false);
    let spans_a_space =
        |token: &&Token| token.score > Collector::LAST_SCORE && token.text.rfind(SPACE) > Some(0);
    match tokens.iter().filter(|_| splits).find(spans_a_space) {
        Some(Token { text, .. }) => Err(refusal(format_args!(
            "it splits a text at each space, where llama.cpp would make the token {text:?}"
        ))),
        None => Ok(None),
    }
}

/// Fails unless a tokenizer without byte tokens spells a text in bytes itself.
fn check_bytes(tokenizer: &Value) -> Result<(), Error> {
    let pre_tokenizers = steps(&tokenizer["pre_tokenizer"], "pretokenizers");
    if !pre_tokenizers.iter().any(|step| step["type"] == "ByteLevel") {
        return Err(refusal(
            "it has neither byte tokens nor a ByteLevel step in its pre_tokenizer",
        ));
    }
    // Without a token for the unknown, both programs drop a byte that the vocabulary lacks. The 256
    // bytes are spelled as the visible characters of Latin-1, and the 68 that follow those.
    let model = &tokenizer["model"];
    let spellings = ('!'..='~').chain('\u{A1}'..='\u{AC}').chain('\u{AE}'..='\u{143}');
    let mut lacking = spellings.filter(|spelling| model["vocab"][spelling.to_string()].is_null());
    match lacking.next().filter(|_| !model["unk_token"].is_null()) {
        Some(spelling) => Err(refusal(format_args!(
            "it lacks the byte {spelling:?}, which llama.cpp would drop in place of giving the unk_token"
        ))),
        None => Ok(()),
    }
}

fn index(id: &Value) -> Option<usize> {
    id.as_u64()?.try_into().ok()
}

fn pair(merge: &Value) -> Option<(&str, &str)> {
    match merge {
        Value::String(both) => both.split_once(' '),
        _ => merge[0].as_str().zip(merge[1].as_str()),
    }
}

/// Such as `<0x0A>`.
fn is_byte(text: &str) -> bool {
    let digits = text.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
    digits.is_some_and(|digits| {
        digits.len() == 2 && digits.bytes().all(|digit| digit.is_ascii_hexdigit())
    })
}

/// One step, or those of a sequence that has them under `list`.
pub(super) fn steps<'a>(stage: &'a Value, list: &str) -> &'a [Value] {
    stage[list].as_array().map_or(std::slice::from_ref(stage), Vec::as_slice)
}

/// Whether a step is missing, or one of the ways to write spaces as SentencePiece does.
fn only_marks_spaces(step: &Value) -> bool {
    let finds_spaces = step["pattern"]["String"] == " ";
    match step["type"].as_str() {
        None => true,
        Some("Prepend") => step["prepend"] == SPACE,
        Some("Replace") => finds_spaces && step["content"] == SPACE,
        Some("Metaspace") => step["replacement"] == SPACE,
        // Gemma has this after its spaces are gone.
        Some("Split") => finds_spaces,
        Some(_) => false,
    }
}

fn adds_space(tokenizer: &Value) -> bool {
    steps(&tokenizer["normalizer"], "normalizers").iter().any(|step| step["type"] == "Prepend")
        || steps(&tokenizer["pre_tokenizer"], "pretokenizers").iter().any(prepends_space)
}

fn prepends_space(pre_tokenizer: &Value) -> bool {
    pre_tokenizer["type"] == "Metaspace"
        && pre_tokenizer["prepend_scheme"] != "never"
        && pre_tokenizer["add_prefix_space"] != false
}
