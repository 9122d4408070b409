//! From the sums of a pass to the results.

use std::ops::Range;

use packmat_codecs::trellis::{TILE_ROWS, TrellisMatrix};
use packmat_simd::{Columns, MAX_LANES, Simd};

use super::inputs::Inputs;
use super::pass::Pass;
use crate::finish::Finish;

/// One task's part of the output, and all that it is made from.
pub(super) struct Outputs<'a> {
    pub(super) matrix: &'a TrellisMatrix<'a>,
    pub(super) inputs: &'a Inputs,
    pub(super) finish: Finish<'a>,
    /// The row of the matrix that gives the first column of `out`.
    pub(super) first_row: usize,
    /// The place of that column in the whole output.
    pub(super) first_output: usize,
    pub(super) out: Columns<'a, f32>,
}

impl Outputs<'_> {
    #[inline(always)]
    pub(super) fn tiles(&self) -> Range<usize> {
        self.first_row / TILE_ROWS..(self.first_row + self.out.width()).div_ceil(TILE_ROWS)
    }

    /// Asks for what [`write`](Self::write) will read of the weights.
    #[inline(always)]
    pub(super) fn prefetch<S: Simd, const STRIPS: usize>(&self, s: S, pass: &Pass<STRIPS>) {
        for strip in (0..STRIPS).step_by(TILE_ROWS / S::LANES) {
            self.matrix.row_data(pass.source(strip)).prefetch(s);
        }
    }

    /// Writes the results of some inputs. `totals` has the sums of every plane.
    #[inline(always)]
    pub(super) fn write<S: Simd, const STRIPS: usize>(
        &mut self,
        s: S,
        pass: &Pass<STRIPS>,
        totals: &[[S::F32; STRIPS]],
        inputs: Range<usize>,
    ) {
        let planes = self.inputs.planes_per_input();
        for strip in 0..STRIPS {
            let Some(tile) = pass.tile(strip) else { continue };
            let row_data = self.matrix.row_data(tile);
            let row_in_tile = Pass::<STRIPS>::row_in_tile::<S>(strip);
            let scales = row_data.scales(s, row_in_tile);
            for input in inputs.clone() {
                let mut sums = s.splat(self.inputs.offset(input));
                for plane in totals[input * planes..][..planes].iter().rev() {
                    sums = s.add(sums, plane[strip]);
                }
                let results =
                    row_data.add_kept(s, row_in_tile, self.inputs.kept(input), s.mul(sums, scales));
                self.store(s, input, tile * TILE_ROWS + row_in_tile, results);
            }
        }
    }

    /// Stores those of the rows from `row` on that belong to this task.
    #[inline(always)]
    fn store<S: Simd>(&mut self, s: S, input: usize, row: usize, results: S::F32) {
        let out = self.out.row(input);
        let start = row.saturating_sub(self.first_row).min(out.len());
        let end = (row + S::LANES).saturating_sub(self.first_row).min(out.len());
        let out = &mut out[start..end];
        if out.len() == S::LANES {
            s.store(results, out);
        } else if !out.is_empty() {
            let mut lanes = [0.0; MAX_LANES];
            s.store(results, &mut lanes);
            out.copy_from_slice(&lanes[self.first_row + start - row..][..out.len()]);
        }
        self.finish.apply_cheap_stage(self.first_output + start, out);
    }
}
