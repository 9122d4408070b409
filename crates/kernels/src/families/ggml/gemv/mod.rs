//! The GEMVs, for a few terms: weights are multiplied as they are unpacked, and never stored.

mod across_rows;
mod along_rows;
mod choice;

use std::ops::Range;

use across_rows::AcrossRows;
use along_rows::AlongRows;
pub(super) use choice::{is_faster, lanes, registers_to_go_across};
use packmat_codecs::ggml::GgmlMatrix;
use packmat_simd::Target;

use super::padding::{PaddedRows, in_multiples};
use super::term::Lanes;
use super::terms::Terms;
use crate::families::tile::in_wide_tiles;
use crate::families::{Epilogue, Plan, Tile};

/// The rows at hand are all needed at once, and the last of them would otherwise have only just been asked for.
const LEAD_BYTES: usize = 8192;

/// The rows that a GEMV takes at a time. They are whole vectors, and meet a run's terms while those are in the
/// first-level cache.
pub(super) const ROWS: usize = 16;

pub(super) fn multiply(
    matrix: &GgmlMatrix<'_>,
    plan: &Plan,
    terms: &Terms,
    rows: Range<usize>,
    epilogue: Epilogue<'_>,
) {
    in_wide_tiles(plan, rows, epilogue, &mut |tile| {
        in_multiples(matrix, tile.rows.clone(), plan.row_multiple, |weights| {
            let gemv = Gemv { target: plan.target, matrix, weights, terms, tile };
            match terms.lanes() {
                Lanes::Rows => matrix.codec().with_type(AcrossRows(gemv)),
                Lanes::Spans => matrix.codec().with_type(AlongRows(gemv)),
            }
            .expect("a matrix has a readable type");
        });
    });
}

struct Gemv<'a, 't> {
    target: Target,
    matrix: &'a GgmlMatrix<'a>,
    weights: PaddedRows<'a>,
    terms: &'a Terms,
    tile: &'a mut Tile<'t>,
}
