//! Which of ggml's types a matrix gets, where it cannot have the one that was named.

use crate::{DType, Entry, Ggml};

/// `codec`, if the rows are whole blocks of it. Otherwise this is the most accurate of the narrowest
/// types that have shorter blocks and no fewer bits, or else a 16-bit float.
pub(super) fn nearest_that_holds(codec: Ggml, entry: &Entry) -> DType {
    let with_short_blocks = match codec {
        Ggml::Q6_K => Ggml::Q8_0,
        Ggml::Q5_K => Ggml::Q5_0,
        _ if codec.block_len() > Ggml::IQ4_NL.block_len() => Ggml::IQ4_NL,
        _ => codec,
    };
    let [_, cols] = entry.shape.rows_and_cols();
    match [codec, with_short_blocks].into_iter().find(|codec| codec.check_cols(cols).is_ok()) {
        Some(codec) => DType::Ggml(codec),
        None if entry.dtype == DType::Bf16 => DType::Bf16,
        None => DType::F16,
    }
}
