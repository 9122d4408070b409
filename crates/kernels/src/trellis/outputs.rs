//! From the sums of a pass to the results.

use std::ops::Range;

use packmat_codecs::trellis::{TILE_ROWS, TrellisMatrix};
use packmat_simd::{Columns, Simd};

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

    /// Asks for the lines that [`write`](Self::write) will store to. They lie far apart, and a store
    /// that misses the cache holds up all later ones.
    #[inline(always)]
    pub(super) fn prefetch_results<S: Simd, const STRIPS: usize>(
        &mut self,
        s: S,
        pass: &Pass<STRIPS>,
        inputs: Range<usize>,
    ) {
        for input in inputs.start..inputs.end.min(self.out.rows()) {
            for strip in (0..STRIPS).step_by(TILE_ROWS / S::LANES) {
                let last = (pass.source(strip) + 1) * TILE_ROWS - 1 - self.first_row;
                s.prefetch(bytemuck::cast_slice(self.out.row(input)), last * size_of::<f32>());
            }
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
        let strips_per_tile = TILE_ROWS / S::LANES;
        let planes = self.inputs.planes_per_input();
        for first_strip in (0..STRIPS).step_by(strips_per_tile) {
            let Some(tile) = pass.tile(first_strip) else { continue };
            let row_data = self.matrix.row_data(tile);
            let row = tile * TILE_ROWS;
            let whole =
                row.checked_sub(self.first_row).filter(|col| col + TILE_ROWS <= self.out.width());
            for input in inputs.clone() {
                let mut results = [s.splat(self.inputs.offset(input)); STRIPS];
                let results = &mut results[..strips_per_tile];
                for plane in (input * planes..(input + 1) * planes).rev() {
                    for strip in 0..strips_per_tile {
                        results[strip] = s.add(results[strip], totals[plane][first_strip + strip]);
                    }
                }
                for strip in 0..strips_per_tile {
                    results[strip] = s.mul(results[strip], row_data.scales(s, strip * S::LANES));
                }
                row_data.add_kept(s, self.inputs.kept(input), results);

                if let Some(col) = whole {
                    let out = &mut self.out.row(input)[col..][..TILE_ROWS];
                    self.finish.store(s, self.first_output + col, results, out);
                } else {
                    let mut lanes = [0.0; TILE_ROWS];
                    Finish::default().store(s, 0, results, &mut lanes);
                    self.store_part(input, row, &lanes);
                }
            }
        }
    }

    /// Stores those of the results for the rows from `row` on that belong to this task.
    #[cold]
    #[inline(never)]
    fn store_part(&mut self, input: usize, row: usize, results: &[f32]) {
        let out = self.out.row(input);
        let start = row.saturating_sub(self.first_row).min(out.len());
        let end = (row + results.len()).saturating_sub(self.first_row).min(out.len());
        let out = &mut out[start..end];
        if !out.is_empty() {
            out.copy_from_slice(&results[self.first_row + start - row..][..out.len()]);
            self.finish.apply_cheap_stage(self.first_output + start, out);
        }
    }
}
