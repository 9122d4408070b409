//! Where llama.cpp tokenizes otherwise than a checkpoint does, but not on ordinary text. A tokenizer
//! that it would misread ordinary text with is refused.

use std::fmt;

pub(super) enum Difference {
    /// A special token, such as this one, takes the spaces beside it.
    StrippedSpaces(String),
    /// Only the start of a text gets a space.
    SpaceOnlyAtTheStart,
    /// A text that starts with a space gets no second one.
    NoSecondSpace,
    /// Accents are composed first.
    ComposedAccents,
    /// It has no merges and no rule for spaces: a placeholder, beside weights that are run on ids.
    Untrained,
}

impl Difference {
    /// Whether the tokenizer could not be made again from the keys that llama.cpp reads.
    pub(super) fn is_lost_in_the_keys(&self) -> bool {
        !matches!(self, Self::ComposedAccents)
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::StrippedSpaces(token) => write!(
                f,
                "GGUF cannot say that special tokens such as {token} strip spaces or match only whole words, so llama.cpp splits the text around them differently"
            ),
            Self::SpaceOnlyAtTheStart => f.write_str(
                "this tokenizer adds a space only at the start of a text, but llama.cpp adds one after each special token too",
            ),
            Self::NoSecondSpace => f.write_str(
                "this tokenizer adds no space to a text that starts with one, but llama.cpp does",
            ),
            Self::Untrained => f.write_str(
                "this tokenizer has no merges and no rule for spaces, so give llama.cpp token ids; it would write each space as \u{2581}",
            ),
            Self::ComposedAccents => f.write_str(
                "llama.cpp does not normalize text to NFC, so it splits text with separate accents differently",
            ),
        }
    }
}
