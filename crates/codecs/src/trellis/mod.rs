//! The trellis codecs: matrices in 2 to 5 bits a weight, which are multiplied as bytes.
//!
//! ```text
//! W ≈ diag(row scales) · levels · T · diag(column scales)  +  a few kept columns
//! ```
//!
//! `T` is a Hadamard transform. After it, weights and inputs are both close to Gaussian, so one
//! table of levels serves all weights, and no group needs a scale. A product scales and
//! transforms its *inputs*, and then multiplies nothing but bytes.
//!
//! A weight stores a number of k bits, yet there are twice as many levels as numbers. Which half
//! of them a weight can reach depends on the numbers before it. An encoder that looks ahead can
//! use that to lose 1.2 to 1.8 dB less than one that rounds each weight alone, and the [`Reader`]
//! pays for it with one XOR.
//!
//! docs/codecs.md specifies the bytes.

mod encode;
mod layout;
mod levels;
mod matrix;
mod reader;
mod transform;

use std::fmt;

pub use encode::{BandEncoder, Columns, EncodedBand, LARGEST_WEIGHT, Survey};
pub use layout::{
    BLOCK_COLS, BUNDLE_ROWS, GROUP_STEPS, LINE_BYTES, Line, MOST_COLS, SEQUENCES, TrellisGeometry,
};
pub use levels::MIDDLE;
pub use matrix::{RowData, TrellisMatrix};
pub use reader::{Reader, WithBits, read_steps};

/// A trellis codec. These hold whole matrices, so they are not among the [`Codec`](crate::Codec)s.
///
/// They have the least error for their size, if they are given statistics of the matrix's inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Trellis {
    /// 2 bits for each weight.
    Tcq2 = 2,
    /// 3 bits.
    Tcq3,
    /// 4 bits.
    Tcq4,
    /// 5 bits.
    Tcq5,
}

impl Trellis {
    /// Every trellis codec, narrowest first.
    pub const ALL: &[Self] = &[Self::Tcq2, Self::Tcq3, Self::Tcq4, Self::Tcq5];

    /// `tcq2` to `tcq5`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Tcq2 => "tcq2",
            Self::Tcq3 => "tcq3",
            Self::Tcq4 => "tcq4",
            Self::Tcq5 => "tcq5",
        }
    }

    /// The bits of each weight, without the scales of its row and column.
    pub fn bits(self) -> usize {
        self as usize
    }

    /// Calls `work` with the width as a constant.
    #[inline(always)]
    #[doc(hidden)]
    pub fn with_bits<W: WithBits>(self, work: W) -> W::Output {
        match self {
            Self::Tcq2 => work.call::<2>(),
            Self::Tcq3 => work.call::<3>(),
            Self::Tcq4 => work.call::<4>(),
            Self::Tcq5 => work.call::<5>(),
        }
    }

    /// The squared error on Gaussian weights, as a share of their own square.
    #[doc(hidden)]
    pub fn relative_error(self) -> f64 {
        levels::of(self.bits()).relative_error
    }
}

impl fmt::Display for Trellis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
