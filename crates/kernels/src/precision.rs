//! How exact a product is.

use std::fmt;
use std::str::FromStr;

use crate::Error;

/// What a product may do to its operands for speed.
///
/// A precision permits rounding and never demands it: where a more exact way is as fast, the
/// product takes that. So the results for one input can depend on the rest of the batch, though
/// never on the number of threads. No sum saturates, and an input that is or meets an infinity or
/// a NaN is multiplied exactly.
///
/// # The error
///
/// | | Typical | With one outlier | `e`, for any operands |
/// | --- | --- | --- | --- |
/// | `Exact` | 4e-7 | below 1e-6 | 0.0001 |
/// | `Fast` | 1e-4 to 4e-4 | below 1e-3 | 0.001 |
/// | `Int8` | 5e-3 to 1e-2 | below 2e-2 | 0.008 |
///
/// The first two columns are the relative RMS error of one input's results, against f64 on the
/// decoded weights. They are for many rows of weights and inputs that are spread like a bell
/// curve. An outlier is a value of any size, even one that meets only zeros: values far above the
/// rest of their row are left unrounded, and multiplied with the exact weights.
///
/// As in any f32 sum, an exact product errs a few times more if all its terms are equal and so
/// round alike.
///
/// No relative bound can hold for all operands, since their products may cancel. What always holds
/// is that each result is within `e * (X * Σ|w| + W * Σ|x|)` of the true one. There, `X` is the
/// input's largest magnitude and `W` is that of the row of weights; for `i8`, `nuq` and ggml's types,
/// it is the largest that the row's groups can hold.
/// This covers rows of up to 65,536 values, as long as `W`
/// is above 1e-30 before the tensor's scale and the products neither overflow nor underflow.
///
/// # ggml's types
///
/// These are never rounded again. Each 32 input values are written as three bytes for each value, or
/// two, or one, with a step of their own. Where groups have offsets, an outlier that meets a weight
/// near zero leaves an error of about 1e-7 of itself times the offset.
///
/// # Trellis-coded weights
///
/// These are never rounded again. The input is transformed, and written as three bytes for each
/// value, or two, or one. The transform spreads an outlier over its neighbours, so the second column
/// holds only if the outlier meets weights of ordinary size, or if its column is kept. For any
/// operands, each result is within `e * (T * Σ|l| + Σ|k * x|)` of the true one. There, `T` is the
/// transformed input's largest magnitude, `l` are the row's levels times its scale, and `k` are its
/// kept weights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// As exact as f32.
    #[default]
    Exact,
    /// Operands may be rounded to 16-bit integers. This speeds up `i8` and `nuq` from a batch of 1,
    /// unless their rows are short. So it does the trellis codecs and ggml's types, and the others
    /// from a batch of about 20.
    Fast,
    /// Operands may be rounded to 8-bit integers, which is faster again. In a batch of up to about
    /// 12 that applies only to `i8`, `nuq`, the trellis codecs and ggml's types. The gain is greatest
    /// on the targets that have a dot product of bytes: `avx512vnni`, `avxvnni`, `neondot` and those above them.
    Int8,
}

impl Precision {
    /// Every precision, the most exact first.
    pub const ALL: &[Self] = &[Self::Exact, Self::Fast, Self::Int8];

    /// The one before this in [`ALL`](Self::ALL).
    pub(crate) fn more_exact(self) -> Option<Self> {
        match self {
            Self::Exact => None,
            Self::Fast => Some(Self::Exact),
            Self::Int8 => Some(Self::Fast),
        }
    }

    /// For weights that are multiplied as bytes in any case: the bytes that each input value is
    /// written as. Each holds what those before it left over.
    pub(crate) fn planes(self) -> usize {
        match self {
            Self::Exact => 3,
            Self::Fast => 2,
            Self::Int8 => 1,
        }
    }

    /// The name that [`FromStr`] accepts: `exact`, `fast` or `int8`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Exact => "exact",
            Self::Fast => "fast",
            Self::Int8 => "int8",
        }
    }
}

impl FromStr for Precision {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let known = Self::ALL.iter().copied().find(|precision| precision.name() == name);
        known.ok_or_else(|| Error::UnknownPrecision(name.into()))
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
