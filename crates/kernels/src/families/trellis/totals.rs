//! From the totals of each plane to the sums of each input.

use packmat_codecs::trellis::{TILE_ROWS, TrellisMatrix};
use packmat_simd::Simd;

use super::inputs::Planes;
use super::microkernel::Pass;

/// Asks for what [`join_planes`] will read of the weights.
#[inline(always)]
pub(super) fn prefetch_row_data<S: Simd, const VECTORS: usize>(
    s: S,
    matrix: &TrellisMatrix<'_>,
    pass: &Pass<VECTORS>,
) {
    for vector in (0..VECTORS).step_by(TILE_ROWS / S::LANES) {
        matrix.row_data(pass.source(vector)).prefetch(s);
    }
}

/// Adds up each input's planes, and applies the row scales and the kept columns. Its sums then stand in
/// the place of its number.
#[inline(always)]
pub(super) fn join_planes<S: Simd, const VECTORS: usize>(
    s: S,
    matrix: &TrellisMatrix<'_>,
    pass: &Pass<VECTORS>,
    inputs: &Planes,
    totals: &mut [[S::F32; VECTORS]],
) {
    let vectors_per_tile = TILE_ROWS / S::LANES;
    let planes = inputs.planes_per_input();
    for first in (0..VECTORS).step_by(vectors_per_tile) {
        let row_data = matrix.row_data(pass.source(first));
        for input in 0..inputs.batch() {
            let mut sums = [s.splat(inputs.offset(input)); VECTORS];
            let sums = &mut sums[..vectors_per_tile];
            for plane in totals[input * planes..][..planes].iter().rev() {
                for vector in 0..vectors_per_tile {
                    sums[vector] = s.add(sums[vector], plane[first + vector]);
                }
            }
            for vector in 0..vectors_per_tile {
                sums[vector] = s.mul(sums[vector], row_data.scales(s, vector * S::LANES));
            }
            row_data.add_kept(s, inputs.kept(input), sums);
            totals[input][first..][..vectors_per_tile].copy_from_slice(sums);
        }
    }
}
