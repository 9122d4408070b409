//! Turning the totals, which have a lane for each input, into tiles for the epilogue.

use std::ops::Range;

use packmat_simd::{Extras, Kernel, MAX_LANES, Simd};

use super::blocking::ROWS_AT_A_TIME;
use crate::families::{Epilogue, InputPanel, Tile};

pub(super) struct Transpose<'a, 'e> {
    pub(super) inputs: &'a [InputPanel],
    /// For each input panel and row, two vectors.
    pub(super) totals: &'a [f32],
    pub(super) scale: f32,
    pub(super) rows: Range<usize>,
    /// Room for one vector of inputs.
    pub(super) tile: &'a mut [f32],
    pub(super) epilogue: Epilogue<'e>,
}

impl Kernel for Transpose<'_, '_> {
    type Output = ();
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { inputs, totals, scale, rows, tile, epilogue } = self;
        let mut first_input = 0;
        for (panel, totals) in inputs.iter().zip(totals.chunks_exact(ROWS_AT_A_TIME * 2 * S::LANES))
        {
            let panel = &panel.stream_gemm;
            for first_lane in (0..panel.batch).step_by(S::LANES) {
                let count = S::LANES.min(panel.batch - first_lane);
                let mut without_gains = [1.0; MAX_LANES];
                for lane in 0..count {
                    without_gains[lane] = panel.outliers.gain(first_lane + lane).recip();
                }
                let factors = [s.load(&without_gains), s.splat(scale)];
                transpose(
                    s,
                    &totals[first_lane..],
                    factors,
                    rows.len(),
                    &mut tile.as_chunks_mut().0[..S::LANES],
                );
                let inputs = first_input..first_input + count;
                epilogue(Tile { inputs, rows: rows.clone(), sums: tile, stride: ROWS_AT_A_TIME });
                first_input += count;
            }
        }
    }
}

/// Transposes the first of the two vectors of each of `rows` totals, and perhaps of a few more. The
/// factors are applied in turn, since their product may overflow.
#[inline(always)]
fn transpose<S: Simd>(
    s: S,
    totals: &[f32],
    [first, second]: [S::F32; 2],
    rows: usize,
    tile: &mut [[f32; ROWS_AT_A_TIME]],
) {
    for index in 0..rows.min(ROWS_AT_A_TIME).div_ceil(S::LANES) {
        let row = index * S::LANES;
        let totals = &totals[row * 2 * S::LANES..][..(2 * S::LANES - 1) * S::LANES];
        let mut square = [s.splat(0.0); MAX_LANES];
        for i in 0..S::LANES {
            square[i] = s.mul(s.mul(s.load(&totals[2 * i * S::LANES..]), first), second);
        }
        s.transpose(&mut square);
        for lane in 0..S::LANES {
            s.store(square[lane], &mut tile[lane][row..]);
        }
    }
}
