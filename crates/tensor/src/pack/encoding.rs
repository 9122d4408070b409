//! The names of the ways to store a tensor.

use std::fmt;
use std::str::FromStr;

use crate::{Codec, DType, Error, Fixed, Ggml, Trellis};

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
    /// One of ggml's block types, by its name in either case. These are written: `q8_0`, `q5_1`,
    /// `q5_0`, `q4_1`, `q4_0`, `q6_k` to `q2_k`, `iq4_nl`, `iq4_xs`, `iq3_s`, `iq3_xxs`, `iq2_s`, `iq2_xs` and `iq2_xxs`.
    Ggml(Ggml),
}

impl From<Ggml> for Encoding {
    fn from(codec: Ggml) -> Self {
        Self::Ggml(codec)
    }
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
        if let Some(codec) = ggml_named(text) {
            return Ok(codec.check_written().map(|()| codec.into())?);
        }
        let streams = Codec::ALL.iter().map(|&codec| Self::Codec(codec));
        let codecs = streams.chain(Trellis::ALL.iter().map(|&codec| Self::Trellis(codec)));
        let parsed = match text.strip_prefix("fixed16:") {
            Some(bits) => {
                bits.parse().ok().and_then(|bits| Fixed::new(bits).ok()).map(Self::Fixed16)
            }
            None if text == "keep" => Some(Self::Keep),
            None => codecs.clone().find(|codec| codec.is_called(text)),
        };
        parsed.ok_or_else(|| {
            let recipe = text.strip_suffix(['s', 'm', 'l', 'S', 'M', 'L']);
            if let Some(base) = recipe.and_then(|rest| ggml_named(rest.strip_suffix('_')?)) {
                return Error::invalid(format!(
                    "{text} is one of llama.cpp's mixtures of types, but here it takes one type, such as {base}"
                ));
            }
            let codecs = codecs.chain(Ggml::WRITTEN.iter().map(|&codec| Self::Ggml(codec)));
            let known = codecs.map(|codec| codec.to_string()).collect::<Vec<_>>().join(", ");
            Error::invalid(format!("unknown codec {text:?}; the codecs are {known}, keep, and fixed16:E with E from 0 to 15"))
        })
    }
}

fn ggml_named(name: &str) -> Option<Ggml> {
    Ggml::ALL.iter().copied().find(|codec| codec.name().eq_ignore_ascii_case(name))
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.dtype().map_or_else(|| "keep".into(), |dtype| dtype.to_string()).fmt(f)
    }
}

impl Encoding {
    /// ggml has the standard floats too, and writes their names in upper case.
    fn is_called(self, name: &str) -> bool {
        match self {
            Self::Codec(codec) if codec.is_standard() => codec.name().eq_ignore_ascii_case(name),
            _ => self.to_string() == name,
        }
    }

    pub(super) fn dtype(self) -> Option<DType> {
        match self {
            Self::Keep => None,
            Self::Codec(codec) => Some(codec.into()),
            Self::Fixed16(format) => Some(DType::Fixed16(format)),
            Self::Trellis(codec) => Some(DType::Trellis(codec)),
            Self::Ggml(codec) => Some(DType::Ggml(codec)),
        }
    }
}
