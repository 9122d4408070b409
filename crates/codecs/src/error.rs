//! What can go wrong with numbers.

use std::ops::Range;

use crate::{Codec, Ggml, Trellis};

/// Values that cannot be encoded, or slices that do not fit each other.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// NaN or infinity, which only the float types can hold.
    #[error("value {index} is {value}, which the codec cannot hold")]
    NotFinite {
        /// Its position.
        index: usize,
        /// The value.
        value: f32,
    },
    /// A finite value that would be clipped or become infinite.
    #[error("value {index} is {value:e}, which is too large for the codec")]
    TooLarge {
        /// Its position.
        index: usize,
        /// The value.
        value: f32,
    },
    /// A scale that is not finite, or that the encoder cannot use.
    #[error("{0} cannot be this stream's scale")]
    Scale(f32),
    /// The bytes are not as many as the values take.
    #[error("a run of {values} in {codec} takes {needed} B, not {bytes} B", needed = codec.stream_bytes(*values))]
    StreamSize {
        /// The codec.
        codec: Codec,
        /// The number of values.
        values: usize,
        /// The number of bytes given.
        bytes: usize,
    },
    /// The bytes are not as many as a trellis-coded matrix takes.
    #[error(
        "[{rows}, {cols}] in {codec}, with {kept} of its columns kept, does not take {bytes} B"
    )]
    #[non_exhaustive]
    TrellisSize {
        /// The codec.
        codec: Trellis,
        /// The matrix's rows.
        rows: usize,
        /// Its columns.
        cols: usize,
        /// How many of those are stored in 16 bits.
        kept: usize,
        /// The number of bytes given.
        bytes: usize,
    },
    /// A trellis-coded matrix lists a column twice, out of order, or outside itself.
    #[error("its list of kept columns is damaged")]
    #[non_exhaustive]
    KeptColumns {},
    /// One of ggml's types that is only listed and copied.
    #[error("packmat lists and copies {0} tensors, but cannot read their values")]
    Opaque(Ggml),
    /// One of ggml's types that is only read.
    #[error("packmat reads {0}, but does not write it; of ggml's block types it writes {names}", names = Ggml::written_names())]
    NotWritten(Ggml),
    /// Rows that end inside a block.
    #[error("rows of {cols} cannot be {codec}, which has blocks of {len}", len = codec.block_len())]
    #[non_exhaustive]
    PartialBlock {
        /// The type.
        codec: Ggml,
        /// The length of a row.
        cols: usize,
    },
    /// A range that lies outside a stream.
    #[error("the range {range:?} is not inside a run of {len}")]
    Range {
        /// The range asked for.
        range: Range<usize>,
        /// The number of values.
        len: usize,
    },
    /// Two runs of values differ in length.
    #[error("expected a length of {expected}, found {found}")]
    Length {
        /// The length needed.
        expected: usize,
        /// The length given.
        found: usize,
    },
    /// Input statistics that no inputs could have given.
    #[error(
        "the statistics are not a mean of x·xᵀ: they must be finite and positive semi-definite"
    )]
    Statistics,
    /// A name that is no codec's.
    #[error("unknown codec {0:?}; the codecs are {names}", names = Codec::names())]
    UnknownCodec(String),
    /// More exponent bits than the integer has.
    #[error("fixed point of {bits} bits cannot have {exponent_bits} exponent bits")]
    ExponentBits {
        /// The width of the integer.
        bits: u32,
        /// The exponent bits asked for.
        exponent_bits: u32,
    },
}

impl Error {
    /// The same error for a piece that starts at value `start` of a longer run.
    #[must_use]
    #[doc(hidden)]
    pub fn offset_by(mut self, start: usize) -> Self {
        if let Self::NotFinite { index, .. } | Self::TooLarge { index, .. } = &mut self {
            *index += start;
        }
        self
    }

    pub(crate) fn check_length(expected: usize, found: usize) -> Result<(), Self> {
        if expected == found { Ok(()) } else { Err(Self::Length { expected, found }) }
    }

    /// Names the first value that `fits` refuses. Encoders only note that there is one.
    #[cold]
    pub(crate) fn check_rows(cols: usize, len: usize) -> Result<(), Self> {
        Self::check_length(len.checked_next_multiple_of(cols).unwrap_or(0), len)
    }

    pub(crate) fn check_each(values: &[f32], fits: impl Fn(f32) -> bool) -> Result<(), Self> {
        match values.iter().copied().enumerate().find(|&(_, value)| !fits(value)) {
            Some((index, value)) if value.is_finite() => Err(Self::TooLarge { index, value }),
            Some((index, value)) => Err(Self::NotFinite { index, value }),
            None => Ok(()),
        }
    }
}
