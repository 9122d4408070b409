//! The names of the ways to store a tensor.

use std::fmt;
use std::str::FromStr;

use crate::{Codec, DType, Error, Fixed, Trellis};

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
    /// `tcq2` to `tcq5`, for dense matrices.
    Trellis(Trellis),
}

impl From<Trellis> for Encoding {
    fn from(codec: Trellis) -> Self {
        Self::Trellis(codec)
    }
}

impl From<Codec> for Encoding {
    fn from(codec: Codec) -> Self {
        Self::Codec(codec)
    }
}

impl FromStr for Encoding {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let streams = Codec::ALL.iter().map(|&codec| Self::Codec(codec));
        let codecs = streams.chain(Trellis::ALL.iter().map(|&codec| Self::Trellis(codec)));
        let parsed = match text.strip_prefix("fixed16:") {
            Some(bits) => {
                bits.parse().ok().and_then(|bits| Fixed::new(bits).ok()).map(Self::Fixed16)
            }
            None if text == "keep" => Some(Self::Keep),
            None => codecs.clone().find(|codec| codec.to_string() == text),
        };
        parsed.ok_or_else(|| {
            let known = codecs.map(|codec| codec.to_string()).collect::<Vec<_>>().join(", ");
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
            Self::Trellis(codec) => Some(DType::Trellis(codec)),
        }
    }
}
