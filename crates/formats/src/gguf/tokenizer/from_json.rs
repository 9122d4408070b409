//! Reading a `tokenizer.json`.

use std::collections::HashMap;

use serde_json::Value;

use super::{Collector, Kind, Method, SPACE, Splitting, TOKENIZER_FILE, Token};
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
    notes: &mut Vec<String>,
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

    let method = if has_bytes {
        if !steps(&tokenizer["pre_tokenizer"], "pretokenizers").iter().all(only_marks_spaces) {
            return Err(refusal("its pre_tokenizer does more than SentencePiece"));
        }
        Method::SentencePiece { adds_space: adds_space(tokenizer) }
    } else {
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
    if let Some(added) =
        tokenizer["added_tokens"].as_array().into_iter().flatten().find(minds_its_neighbours)
    {
        notes.push(format!(
            "GGUF cannot say that tokens such as {} strip spaces or match only whole words, so llama.cpp splits the text around them differently",
            added["content"]
        ));
    }
    for step in steps(&tokenizer["normalizer"], "normalizers") {
        match step["type"].as_str() {
            None => {}
            Some(_) if has_bytes && only_marks_spaces(step) => {}
            Some("NFC") => notes.push(
                "llama.cpp does not normalize text to NFC, so it splits text with separate accents differently".into(),
            ),
            Some(other) => return Err(refusal(format_args!("it has the normalizer {other}"))),
        }
    }
    Ok(method)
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
    let prepends = |step: &Value| {
        step["type"] == "Metaspace"
            && step["prepend_scheme"] != "never"
            && step["add_prefix_space"] != false
    };
    steps(&tokenizer["normalizer"], "normalizers").iter().any(|step| step["type"] == "Prepend")
        || steps(&tokenizer["pre_tokenizer"], "pretokenizers").iter().any(prepends)
}
