//! Which of the two GEMVs a product takes, if either.

use packmat_codecs::Ggml;
use packmat_codecs::ggml::{GgmlMatrix, SPAN, record_len};
use packmat_simd::{MAX_LANES, Target};

use super::across_rows;
use crate::families::ggml::term::Lanes;
use crate::families::planes::has_room_for_gemv;

/// So many hold the transposed blocks of every type.
const MANY_REGISTERS: usize = 32;

/// Whether a type has the GEMV across rows. For longer blocks it takes long to compile, so only the types
/// that most files have get it.
pub(super) const fn goes_across_rows(codec: Ggml, lanes: usize, registers: usize) -> bool {
    use Ggml::*;
    let is_common = matches!(codec, Q4_K | Q5_K | Q6_K | IQ4_XS);
    let fits = codec.block_len() == SPAN || is_common && registers >= MANY_REGISTERS;
    fits && has_room_for_gemv(lanes, registers)
}

/// Whether it has that on any target.
pub(in crate::families::ggml) const fn may_go_across_rows(codec: Ggml) -> bool {
    goes_across_rows(codec, MAX_LANES, MANY_REGISTERS)
}

/// Whether a type has the GEMV along rows, which needs vectors of at least one segment.
pub(super) const fn goes_along_rows(codec: Ggml, lanes: usize, registers: usize) -> bool {
    lanes >= 4 && !(registers >= MANY_REGISTERS && goes_across_rows(codec, lanes, registers))
}

/// What the lanes hold in the fastest GEMV. There is none if the GEMM is faster.
pub(in crate::families::ggml) fn choose(
    matrix: &GgmlMatrix<'_>,
    target: Target,
    slots: usize,
) -> Option<Lanes> {
    let (codec, lanes, registers) = (matrix.codec(), target.lanes(), target.registers());
    let can_go_along =
        goes_along_rows(codec, lanes, registers) && matrix.shape()[1] >= record_len(lanes);
    if goes_across_rows(codec, lanes, registers) && !(can_go_along && slots == 1) {
        // AVX2 cannot broadcast a word as it multiplies, so a GEMM pays sooner.
        let most_slots =
            if lanes == 8 && target.pairs_bytes() { 4 } else { across_rows::MOST_SLOTS };
        return (slots <= most_slots).then_some(Lanes::Rows);
    }
    // The GEMM gains with each slot, and loses with the bytes that it must transpose.
    let most_slots = match codec {
        Ggml::NVFP4 => 1,
        _ if matrix.layout().is_lattice() => 12,
        _ => 1 + codec.bits_per_value() as usize,
    };
    (can_go_along && slots <= most_slots).then_some(Lanes::Spans)
}
