//! JSON as Python writes it and as people edit it.

#[cfg(feature = "safetensors")]
mod edit;

use std::ops::Range;

#[cfg(feature = "safetensors")]
pub(crate) use edit::{Edit, edit};

use crate::Error;

/// Python writes these for numbers that JSON lacks.
const NON_FINITE: [&str; 3] = ["-Infinity", "Infinity", "NaN"];

/// Parses a file, which errors call `name`. Python's `Infinity` and `NaN` become strings.
///
/// # Errors
///
/// It fails if the bytes are not such JSON in UTF-8, or are more than 100 MB.
pub fn parse<T: serde::de::DeserializeOwned>(name: &str, bytes: &[u8]) -> Result<T, Error> {
    let strict = with_non_finite(text(name, bytes)?, |word| format!("\"{word}\""));
    serde_json::from_str(&strict).map_err(|error| not_valid(name, error))
}

fn text<'a>(name: &str, bytes: &'a [u8]) -> Result<&'a str, Error> {
    Error::check_limit(
        "the size of a JSON file",
        bytes.len() as u64,
        packmat_tensor::MAX_METADATA_BYTES,
    )?;
    let text = str::from_utf8(bytes).map_err(|error| not_valid(name, error))?;
    Ok(text.trim_start_matches('\u{FEFF}'))
}

fn not_valid(name: &str, cause: impl std::fmt::Display) -> Error {
    Error::invalid(format!("{name} is not valid: {cause}"))
}

/// `text` with something else for each word of [`NON_FINITE`] that is not in a string.
fn with_non_finite(text: &str, replacement: impl Fn(&str) -> String) -> String {
    let mut result = String::with_capacity(text.len());
    let mut copied = 0;
    while let Some(word) = next_non_finite(text.as_bytes(), copied) {
        result += &text[copied..word.start];
        copied = word.end;
        result += &replacement(&text[word]);
    }
    result + &text[copied..]
}

/// `at` must not lie in a string.
fn next_non_finite(text: &[u8], mut at: usize) -> Option<Range<usize>> {
    let mut in_string = false;
    loop {
        match text.get(at)? {
            b'\\' => at += 1,
            b'"' => in_string = !in_string,
            _ if in_string => {}
            _ => {
                if let Some(word) =
                    NON_FINITE.iter().find(|word| text[at..].starts_with(word.as_bytes()))
                {
                    return Some(at..at + word.len());
                }
            }
        }
        at += 1;
    }
}
