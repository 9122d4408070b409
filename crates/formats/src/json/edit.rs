//! Changing a few members of a JSON file, and leaving the rest as its author wrote it.

use std::collections::HashMap;
use std::ops::Range;

use serde_json::value::RawValue;

use super::{not_valid, text, with_non_finite};
use crate::Error;

/// Configs hold those of their parts, but no deeper than this.
const DEPTH: usize = 4;

/// What becomes of a member of an object.
pub(crate) enum Edit {
    /// It stays. If it is an object, its own members are asked about.
    Keep,
    /// It gets this string as its value.
    Set(&'static str),
    Remove,
}

/// Asks `decide` about each member, giving it the key and the text of the value.
pub(crate) fn edit(
    name: &str,
    bytes: &[u8],
    decide: impl Fn(&str, &str) -> Edit,
) -> Result<String, Error> {
    let original = text(name, bytes)?;
    // Strict JSON in which everything is at the same place.
    let strict = with_non_finite(original, |word| format!("{:1$}", 0, word.len()));
    let editor = Editor { original, strict: &strict, decide: &decide };
    editor.object(0..original.len(), DEPTH).map_err(|error| not_valid(name, error))
}

struct Editor<'a> {
    original: &'a str,
    strict: &'a str,
    decide: &'a dyn Fn(&str, &str) -> Edit,
}

impl Editor<'_> {
    /// The keys and the places of the values, in order.
    fn members(&self, object: Range<usize>) -> serde_json::Result<Vec<(String, Range<usize>)>> {
        let members: HashMap<String, &RawValue> = serde_json::from_str(&self.strict[object])?;
        let place = |value: &RawValue| {
            let start = value.get().as_ptr().addr() - self.strict.as_ptr().addr();
            start..start + value.get().len()
        };
        let mut members: Vec<_> =
            members.into_iter().map(|(key, value)| (key, place(value))).collect();
        members.sort_by_key(|(_, place)| place.start);
        Ok(members)
    }

    fn object(&self, place: Range<usize>, depth: usize) -> serde_json::Result<String> {
        let members = self.members(place.clone())?;
        let mut done =
            place.start + self.original[place.clone()].find('{').map_or(0, |brace| brace + 1);
        let mut result = self.original[place.start..done].to_owned();
        let mut any_kept = false;
        for (key, value) in members {
            // From the comma before the key up to the value.
            let lead = &self.original[done..value.start];
            let old = &self.original[value.clone()];
            done = value.end;
            let new = match (self.decide)(&key, old) {
                Edit::Remove => continue,
                Edit::Set(text) => serde_json::to_string(text)?,
                Edit::Keep if depth > 1 && old.starts_with('{') => self.object(value, depth - 1)?,
                Edit::Keep => old.to_owned(),
            };
            result +=
                if any_kept { lead } else { lead.trim_start().strip_prefix(',').unwrap_or(lead) };
            result += &new;
            any_kept = true;
        }
        Ok(result + &self.original[done..place.end])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_chosen_members_change() {
        let decide = |key: &str, _: &str| match key {
            "x" | "y" => Edit::Remove,
            "t" => Edit::Set("new"),
            _ => Edit::Keep,
        };
        for (before, after) in [
            (r#"{"x": 1}"#, "{}"),
            (r#"{"x": 1 , "y": {"t": 2}, "a": 1e-06}"#, r#"{ "a": 1e-06}"#),
            (
                "{\r\n \"b\": [0.0, Infinity],\r\n \"x\": 1\r\n}\r\n",
                "{\r\n \"b\": [0.0, Infinity]\r\n}\r\n",
            ),
            (
                r#"{"z": "é \" NaN", "n": NaN, "in": {"x": 0, "t": "old"}}"#,
                r#"{"z": "é \" NaN", "n": NaN, "in": { "t": "new"}}"#,
            ),
        ] {
            assert_eq!(edit("it", before.as_bytes(), decide).unwrap(), after);
        }
        assert!(edit("it", b"[1]", decide).is_err());
    }
}
