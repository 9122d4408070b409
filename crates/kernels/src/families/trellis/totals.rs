//! From the totals of each plane to the sums of each input.

use std::ops::Range;

use packmat_codecs::trellis::{BUNDLE_ROWS, TrellisMatrix};
use packmat_simd::Simd;

use super::TrellisRows;
use super::inputs::Planes;
use super::microkernel::Pass;
use crate::families::Tile;

/// Asks for what [`write_sums`] will read of the weights.
#[inline(always)]
pub(super) fn prefetch_row_data<S: Simd, const VECTORS: usize>(
    s: S,
    matrix: &TrellisMatrix<'_>,
    pass: &Pass<VECTORS>,
) {
    for vector in (0..VECTORS).step_by(BUNDLE_ROWS / S::LANES) {
        matrix.row_data(pass.source(vector)).prefetch(s);
    }
}

/// Adds up each input's planes, applies the row scales and the kept columns, and writes the sums to `tile`.
/// The panel starts with the tile's input `first_input`.
#[inline(always)]
pub(super) fn write_sums<S: Simd, const VECTORS: usize>(
    s: S,
    weights: &TrellisRows<'_>,
    pass: &Pass<VECTORS>,
    (inputs, first_input): (&Planes, usize),
    totals: &[[S::F32; VECTORS]],
    tile: &mut Tile<'_>,
) {
    let vectors = BUNDLE_ROWS / S::LANES;
    let planes = inputs.planes_per_input();
    for first in (0..VECTORS).step_by(vectors) {
        let Some(bundle) = pass.bundle(first) else { continue };
        let row_data = weights.matrix.row_data(bundle);
        let (rows, first_lane) = weights.rows_in(bundle, &tile.rows);
        let mut place = first_input * tile.stride + rows.start - tile.rows.start;
        for input in 0..inputs.batch() {
            let mut sums = [s.splat(inputs.offset(input)); VECTORS];
            for plane in (input * planes..(input + 1) * planes).rev() {
                for vector in 0..vectors {
                    sums[vector] = s.add(sums[vector], totals[plane][first + vector]);
                }
            }
            for vector in 0..vectors {
                sums[vector] = s.mul(sums[vector], row_data.scales(s, vector * S::LANES));
            }
            row_data.add_kept(s, inputs.kept(input), &mut sums[..vectors]);
            if rows.len() == BUNDLE_ROWS {
                store(s, sums, &mut tile.sums[place..]);
            } else {
                let mut all = [0.0; BUNDLE_ROWS];
                store(s, sums, &mut all);
                copy_some(&all, first_lane..first_lane + rows.len(), &mut tile.sums[place..]);
            }
            place += tile.stride;
        }
    }
}

#[inline(always)]
fn store<S: Simd, const VECTORS: usize>(s: S, sums: [S::F32; VECTORS], to: &mut [f32]) {
    let to = &mut to[..BUNDLE_ROWS];
    for vector in 0..BUNDLE_ROWS / S::LANES {
        s.store(sums[vector], &mut to[vector * S::LANES..]);
    }
}

#[cold]
#[inline(never)]
fn copy_some(sums: &[f32], lanes: Range<usize>, to: &mut [f32]) {
    to[..lanes.len()].copy_from_slice(&sums[lanes]);
}
