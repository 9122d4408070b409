//! The names of the ways to store a tensor.

use std::fmt;
use std::str::FromStr;

use crate::{Codec, DType, Error, Fixed};

/// What to store a tensor as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Encoding {
    /// `keep`: its present bytes.
    Keep,
    /// A codec, by its name. Block-sparse matrices take `f32` and `bf16`.
    Codec(Codec),
    /// `fixed16:E`, for block-sparse matrices.
    Fixed16(Fixed<i16>),
}

impl From<Codec> for Encoding {
    fn from(codec: Codec) -> Self {
        Self::Codec(codec)
    }
}

impl FromStr for Encoding {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let known = Codec::ALL.iter().map(|codec| codec.name()).collect::<Vec<_>>().join(", ");
        let parsed = match text.strip_prefix("fixed16:") {
            Some(bits) => {
                bits.parse().ok().and_then(|bits| Fixed::new(bits).ok()).map(Self::Fixed16)
            }
            None if text == "keep" => Some(Self::Keep),
            None => text.parse().ok().map(Self::Codec),
        };
        parsed.ok_or_else(|| {
            Error::invalid(format!("unknown codec {text:?}; the codecs are {known}, keep, and fixed16:E with E from 0 to 15"))
        })
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.dtype().map_or_else(|| "keep".into(), |dtype| dtype.to_string()).fmt(f)
    }
}

impl Encoding {
    pub(super) fn dtype(self) -> Option<DType> {
        match self {
            Self::Keep => None,
            Self::Codec(codec) => Some(codec.into()),
            Self::Fixed16(format) => Some(DType::Fixed16(format)),
        }
    }
}
