//! ggml's block types, which GGUF files hold.
//!
//! A row of a matrix is a run of *blocks*, and a block has one or more *groups* of 16 or 32 values:
//!
//! ```text
//! value = the group's scale · level(the value's stored number) + the group's offset
//! ```
//!
//! The types differ only in where they keep those parts. So each is a row of data in `types`, and
//! two readers serve them all. `unpack` puts a different block into each lane of a vector, and `run` the
//! neighbouring spans of one row.

mod conversions;
mod decode;
mod e4m3;
mod encode;
mod lattice;
mod layout;
mod matrix;
mod run;
mod types;
mod unpack;

use std::fmt;

pub use e4m3::E4m3;
pub use encode::CalibratedEncoder;
pub use lattice::{Codes, extras_for, has_codes};
pub use layout::{BlockLayout, SPAN};
pub use matrix::GgmlMatrix;
pub use run::{Row, Run, place_in_run, record_len};
pub use types::{Ggml, Type, WithType};
pub use unpack::{SPAN_VECTORS, SPAN_WORDS, Span, SpanParts, StoredSpan, Unpack, unpack};

use crate::Error;

impl Ggml {
    /// The type whose number in a GGUF file is `id`.
    #[doc(hidden)]
    pub fn from_id(id: u32) -> Option<Self> {
        Self::ALL.iter().copied().find(|codec| codec.id() == id)
    }

    /// Its number in a GGUF file.
    #[doc(hidden)]
    pub fn id(self) -> u32 {
        self as u32
    }

    /// The bits of each value, with the scales.
    #[doc(hidden)]
    pub fn bits_per_value(self) -> f64 {
        (8 * self.block_bytes()) as f64 / self.block_len() as f64
    }

    /// The size of `values` values, or `usize::MAX` if that overflows.
    #[doc(hidden)]
    pub fn bytes_for(self, values: usize) -> usize {
        values.div_ceil(self.block_len()).saturating_mul(self.block_bytes())
    }

    /// Fails unless rows of `cols` values are whole blocks.
    #[doc(hidden)]
    pub fn check_cols(self, cols: usize) -> Result<(), Error> {
        let is_whole = cols.is_multiple_of(self.block_len());
        if is_whole { Ok(()) } else { Err(Error::PartialBlock { codec: self, cols }) }
    }

    /// Fails for the types that are only listed and copied.
    #[doc(hidden)]
    pub fn check_readable(self) -> Result<(), Error> {
        if self == Self::F8_E4M3 { Ok(()) } else { self.layout().map(drop) }
    }

    /// Where it keeps its parts. This fails for the types that have no such blocks.
    #[doc(hidden)]
    pub fn layout(self) -> Result<&'static BlockLayout, Error> {
        struct Ask;
        impl WithType for Ask {
            type Output = &'static BlockLayout;
            fn call<T: Type>(self) -> Self::Output {
                &T::LAYOUT
            }
        }
        self.with_type(Ask)
    }
}

impl fmt::Display for Ggml {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
