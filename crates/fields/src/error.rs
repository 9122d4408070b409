//! What makes a message invalid.

use crate::{MAX_ELEMENTS, MAX_STRING};

/// A value that the encoding forbids, met while reading or writing.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A record or a string is longer than what holds it.
    #[error("the record is truncated: {needed} bytes are declared and {available} remain")]
    Truncated {
        /// The bytes declared.
        needed: u64,
        /// The bytes present.
        available: u64,
    },
    /// An f32 is NaN or infinite.
    #[error("a number is NaN or infinite")]
    NotFinite,
    /// A bool is neither 0 nor 1.
    #[error("{0} is not a bool")]
    Bool(u32),
    /// An enum has a number that it does not define.
    #[error("{number} is not a known {name}")]
    Enum {
        /// The enum's type.
        name: &'static str,
        /// The number found.
        number: u32,
    },
    /// A string is too long, is not ASCII, or holds NULs that would be taken for padding.
    #[error("a string must be at most {MAX_STRING} ASCII characters, without NULs")]
    String,
    /// A [`Text`](crate::Text) is not UTF-8.
    #[error("a text is not UTF-8")]
    Text,
    /// A vector has too many elements, or a message lacks too many of those it declares.
    #[error("a vector has {0} elements; the limit is {MAX_ELEMENTS}")]
    Elements(usize),
    /// A record or a text does not fit its 32-bit length.
    #[error("a record or a text is too long for its 32-bit length")]
    TooLong,
    /// A field follows an optional one that is `None`, and would be read in its place.
    #[error("a field follows an absent optional field")]
    AfterAbsent,
}
