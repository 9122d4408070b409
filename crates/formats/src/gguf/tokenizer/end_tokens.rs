//! The tokens at which llama.cpp ends a text because of their spelling, whatever the keys say.

use super::Token;

const SPELLINGS: [&str; 22] = [
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<|calls|>",
    "<|flush|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "</s>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "<EOT>",
    "_<EOT>",
    "[EOT]",
    "[EOS]",
    "[e~[",
    "<\u{FF5C}end\u{2581}of\u{2581}sentence\u{FF5C}>",
];

/// Their ids. An ordinary token that is spelled so, such as HTML's `</s>`, does not count.
pub(super) fn by_spelling(tokens: &[Token]) -> Vec<u32> {
    let is_end =
        |(_, token): &(u32, &Token)| token.kind.is_added() && SPELLINGS.contains(&&*token.text);
    let found = Vec::from_iter((0..).zip(tokens).filter(is_end));
    let has = |text: &str| found.iter().any(|(_, token)| token.text == text);
    // Beside these others, two of the spellings mean something else.
    let ends_only_a_message =
        (has("<|call|>") || has("<|calls|>")) && (has("<|return|>") || has("<|flush|>"));
    let ends_a_text = |token: &Token| match token.text.as_str() {
        "<|end|>" => !ends_only_a_message,
        "</s>" => !has("<|tool_response>"),
        _ => true,
    };
    found.iter().filter(|(_, token)| ends_a_text(token)).map(|&(id, _)| id).collect()
}
