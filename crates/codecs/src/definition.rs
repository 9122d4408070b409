//! What a codec declares about itself, besides how it is decoded.
//!
//! No field has a default, so a new codec cannot be taken for another by omission.

use crate::{Codec, Error, InputStatistics, Target};

/// Encodes `values * factor`. `out` has the right size, and `factor` is 1 for an unscaled codec.
pub(crate) type Encode =
    fn(Target, values: &[f32], factor: f32, out: &mut [u8]) -> Result<(), Error>;

/// Encodes whole rows, divided by `scale`, for the least error on the described inputs.
type EncodeCalibrated =
    fn(&InputStatistics, Target, rows: &[f32], scale: f32, out: &mut [u8]) -> Result<(), Error>;

pub(crate) struct Definition {
    pub(crate) magnitudes: Magnitudes,
    pub(crate) validation: Validation,
    pub(crate) encode: Encode,
    pub(crate) encode_calibrated: Option<EncodeCalibrated>,
    /// What embedding and output matrices get instead, if this codec is too coarse for them.
    pub(crate) for_embeddings: Option<Codec>,
}

/// The magnitudes that a codec holds.
#[derive(Clone, Copy)]
pub(crate) enum Magnitudes {
    /// A standard float type, which other file formats have too.
    Standard,
    /// Each group has a scale of its own.
    ScaledByGroup,
    /// So narrow that a tensor needs a scale. Its largest magnitude belongs between these two.
    ScaledByTensor { fine_from: f32, largest: f32 },
}

/// The decoded values that an encoder can have written. Any others show damage.
#[derive(Clone, Copy)]
pub(crate) enum Validation {
    Anything,
    Finite,
    FiniteWithoutNegativeZero,
}

impl Validation {
    pub(crate) fn first_invalid(self, values: &[f32]) -> Option<usize> {
        let has_negative_zero = match self {
            Self::Anything => return None,
            Self::Finite => true,
            Self::FiniteWithoutNegativeZero => false,
        };
        let invalid =
            |x: &f32| !x.is_finite() | !has_negative_zero & (x.to_bits() == (-0f32).to_bits());
        // Without an early exit, the common case is vectorised.
        let any = values.iter().fold(false, |any, x| any | invalid(x));
        any.then(|| values.iter().take_while(|x| !invalid(x)).count())
    }
}
