//! Numbers in messages.

use std::fmt::Display;

/// Such as "1 tensor", "2 tensors" and "0 matrices". `noun` is singular.
pub fn counted(count: impl Display, noun: &str) -> String {
    let count = count.to_string();
    if count == "1" {
        format!("1 {noun}")
    } else if let Some(stem) = noun.strip_suffix("ix") {
        format!("{count} {stem}ices")
    } else if let Some(stem) = noun.strip_suffix("is") {
        format!("{count} {stem}es")
    } else if noun.ends_with('s') {
        format!("{count} {noun}es")
    } else {
        format!("{count} {noun}s")
    }
}

#[test]
fn only_one_is_singular() {
    let nouns = ["tensor", "matrix", "axis", "bias"];
    let all = |count| nouns.map(|noun| counted(count, noun)).join(", ");
    assert_eq!(all(1), "1 tensor, 1 matrix, 1 axis, 1 bias");
    assert_eq!(all(0), "0 tensors, 0 matrices, 0 axes, 0 biases");
    assert_eq!(all(21), "21 tensors, 21 matrices, 21 axes, 21 biases");
}
