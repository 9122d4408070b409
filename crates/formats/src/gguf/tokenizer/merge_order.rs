//! Finding a word that llama.cpp would join further than a tokenizer's merges do.
//!
//! For a tokenizer with byte tokens, llama.cpp has no merges: it joins any two neighbours that spell
//! a token together. Merges that were derived from SentencePiece list all such pairs. Merges that were
//! trained list one pair for each token, and their order may lead to another.

use std::collections::HashMap;

/// Longer tokens are rare in a text, and slow to check.
const MOST_BYTES: usize = 32;

/// A token that the merges leave in two pieces, if it is the whole text.
pub(super) fn unreached_token(merges: &[(&str, &str)]) -> Option<String> {
    let ranks: HashMap<(&str, &str), usize> = merges.iter().copied().zip(0..).collect();
    let tokens = merges.iter().map(|&(left, right)| [left, right].concat());
    tokens.filter(|token| token.len() <= MOST_BYTES).find(|token| piece_count(token, &ranks) == 2)
}

fn piece_count(text: &str, ranks: &HashMap<(&str, &str), usize>) -> usize {
    let mut bounds = Vec::from_iter(text.char_indices().map(|(at, _)| at).chain([text.len()]));
    loop {
        let joins = bounds.array_windows().enumerate().filter_map(|(at, &[start, middle, end])| {
            Some((ranks.get(&(&text[start..middle], &text[middle..end]))?, at + 1))
        });
        let Some((_, middle)) = joins.min() else { return bounds.len() - 1 };
        bounds.remove(middle);
    }
}
