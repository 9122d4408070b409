//! Which of the two GEMVs a product takes, if either.

use packmat_codecs::Ggml;
use packmat_codecs::ggml::{GgmlMatrix, SPAN, record_len};
use packmat_simd::Target;

use super::{across_rows, along_rows};
use crate::families::ggml::term::Lanes;
use crate::families::planes::has_room_for_gemv;

/// So many hold the transposed blocks of every type.
const MANY_REGISTERS: usize = 32;

/// The registers that a type's GEMV across rows needs, if it has one. For longer blocks that takes long to
/// compile, so only the types that most files have get it.
pub(in crate::families::ggml) const fn registers_to_go_across(codec: Ggml) -> Option<usize> {
    use Ggml::*;
    match codec {
        Q2_K | Q3_K | Q4_K | Q5_K | Q6_K | IQ4_XS => Some(MANY_REGISTERS),
        _ if codec.block_len() == SPAN => Some(0),
        _ => None,
    }
}

/// Whether a type has the GEMV across rows on a target.
pub(super) const fn goes_across_rows(codec: Ggml, lanes: usize, registers: usize) -> bool {
    matches!(registers_to_go_across(codec), Some(needed) if registers >= needed)
        && has_room_for_gemv(lanes, registers)
}

/// Whether a target has the GEMV along rows, which needs vectors of at least one segment.
pub(super) const fn goes_along_rows(lanes: usize) -> bool {
    lanes >= 4
}

/// Whether a GEMV is faster than the GEMM.
pub(in crate::families::ggml) fn is_faster(
    matrix: &GgmlMatrix<'_>,
    target: Target,
    slots: usize,
) -> bool {
    let (codec, lanes) = (matrix.codec(), target.lanes());
    let most_slots = if goes_across_rows(codec, lanes, target.registers()) {
        // AVX2 cannot broadcast a word as it multiplies, so a GEMM pays sooner.
        if lanes == 8 && target.pairs_bytes() { 4 } else { across_rows::MOST_SLOTS }
    } else if !goes_along_rows(lanes) || matrix.shape()[1] < record_len(lanes) {
        0
    } else {
        // The GEMM gains with each slot, and loses with what it takes to unpack the type.
        match (matrix.layout().is_lattice(), lanes) {
            (true, 16) => 2,
            (true, _) => 12,
            (false, _) if lanes == 16 || codec == Ggml::NVFP4 => 1,
            (false, _) => 1 + codec.bits_per_value() as usize,
        }
    };
    slots <= most_slots
}

/// What the lanes hold in the faster GEMV. The one along rows unpacks a run sooner, but pays more for each
/// further term, and for a row that does not fill its last record.
pub(in crate::families::ggml) fn lanes(
    matrix: &GgmlMatrix<'_>,
    target: Target,
    slots: usize,
    outliers: usize,
) -> Lanes {
    let ([_, cols], lanes) = (matrix.shape(), target.lanes());
    let suits_rows = goes_along_rows(lanes)
        && cols >= record_len(lanes)
        && cols.next_multiple_of(record_len(lanes)) <= cols + cols / 8
        && along_rows::has_few_terms(slots, outliers, cols / (lanes * SPAN));
    let can_go_across = goes_across_rows(matrix.codec(), lanes, target.registers());
    if can_go_across && !suits_rows { Lanes::Rows } else { Lanes::Spans }
}
