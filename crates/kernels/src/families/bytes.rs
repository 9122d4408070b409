//! The limits of a value that is rounded to a byte.

/// The largest magnitude. -128 is not used, since some targets cannot negate it.
pub(crate) const LARGEST_BYTE: f32 = 127.0;

/// Where two neighbours must also add up to a byte, their sum counts for this much. It then gets the
/// even number below [`LARGEST_BYTE`], so that two equal values round without error.
pub(crate) const PAIR_FACTOR: f32 = LARGEST_BYTE / (LARGEST_BYTE - 1.0);
