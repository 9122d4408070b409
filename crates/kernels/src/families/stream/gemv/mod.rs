//! The GEMV, for small batches: weights go from memory to registers, and no further.
//!
//! The vectors run along the rows. The weights are never rearranged; the inputs are, once per
//! call, into the order in which the decoder gives its values.
//!
//! ```text
//! for each class of rows that start at the same place in a block:
//!     lay the inputs out to match
//! in each task, for each class, and each run of tiles of 4 rows:
//!     for each pass of up to 4 inputs, and each tile:
//!         for each frame along the rows:
//!             sums    = each block of each row * that block of each input
//!             totals += sums * the frame's grid
//!         results  = the sum of the lanes of totals * the inputs' steps
//!         results += each outlier * its column's exact weights
//! ```
//!
//! A tile's rows lie far apart, since several streams read memory faster than one. Their distance
//! is such that all start at the same place in a frame. So they cross from frame to frame together,
//! and groups that straddle rows cost little. Zeros in the inputs blank what lies outside a row:
//!
//! ```text
//! frames      |       |       |       |       |
//! blocks      |   |   |   |   |   |   |   |   |
//! row r         ...[=====================]...
//! row r + d     ...[=====================]...
//! input           0xxxxxxxxxxxxxxxxxxxxxxx0
//!                 ^ the class's shift
//! ```

mod corrections;
mod digests;
mod inputs;
mod microkernel;
mod pass;
mod schedule;
mod sums;

use std::ops::Range;

use digests::Ring;
use inputs::{PassInputs, Prepare};
use packmat_codecs::vector::{Geometry, StreamFormat};
use packmat_simd::Target;
use pass::Pass;
use schedule::Run;
pub(super) use schedule::{PASS, Schedule};

use super::arithmetic::Arithmetic;
use super::operand::Operand;
use crate::Rows;
use crate::families::outliers::{Outliers, Tolerance};
use crate::families::tile::in_wide_tiles;
use crate::families::{Epilogue, Plan, Tile, Unsuited};
use crate::scratch::{Words, first_items, with_scratch, with_spare};

/// Beyond this many inputs, theirs and the weights' cache lines crowd each other out.
const MOST_INPUTS: usize = 12;
/// The copies of the inputs for all classes of rows should stay in the third-level cache.
const MOST_LAID_OUT_VALUES: usize = 1 << 20;

/// A whole batch, laid out for each class of rows.
#[derive(Default)]
pub(in crate::families) struct GemvInputs {
    outliers: Outliers,
    /// For each class, each pass.
    passes: Vec<PassInputs>,
    line: Words,
}

pub(super) fn most_inputs(weights: &Operand<'_>, geometry: Geometry, target: Target) -> usize {
    match Schedule::new(*weights, geometry, target, 1).classes() {
        1 => MOST_INPUTS,
        classes => (MOST_LAID_OUT_VALUES / (classes * weights.cols)).clamp(1, MOST_INPUTS),
    }
}

impl GemvInputs {
    pub(super) fn pack<A: Arithmetic, F: StreamFormat>(
        &mut self,
        weights: &Operand<'_>,
        plan: &Plan,
        most_outliers: impl FnOnce() -> usize,
        x: Rows<'_>,
    ) -> Result<(), Unsuited> {
        let Self { outliers, passes, line } = self;
        let lanes = plan.target.lanes();
        let schedule = Schedule::new(*weights, F::GEOMETRY, plan.target, plan.batch);
        let tolerance = inputs::rounding::<A, F>(lanes).map(|rounding| Tolerance {
            share: rounding.outlier_share(weights.cols.div_ceil(lanes)),
            most: most_outliers(),
        });
        outliers.find(plan.target, x, tolerance)?;
        let per_class = schedule.passes().len();
        let passes = first_items(passes, schedule.classes().min(weights.rows) * per_class);
        for (class, passes) in passes.chunks_mut(per_class).enumerate() {
            let shift = schedule.shift(class);
            for (batch, inputs) in schedule.passes().zip(passes) {
                Prepare { x, shift, batch, outliers, line, inputs }.run::<A, F>(plan.target);
            }
        }
        Ok(())
    }
}

pub(super) fn multiply<A: Arithmetic, F: StreamFormat>(
    weights: &Operand<'_>,
    plan: &Plan,
    inputs: &GemvInputs,
    rows: Range<usize>,
    epilogue: Epilogue<'_>,
) {
    let target = plan.target;
    let schedule = &Schedule::new(*weights, F::GEOMETRY, target, plan.batch);
    let classes =
        inputs.passes.chunks(schedule.passes().len()).take(schedule.classes().min(weights.rows));
    with_spare(|ring| {
        in_wide_tiles(plan, rows, epilogue, &mut |tile| {
            for (class, passes) in classes.clone().enumerate() {
                Class { target, weights, schedule, passes, ring, tile }.multiply::<A, F>(class);
            }
        });
    });
}

/// The rows of a wide tile that are of one class, and the inputs as they are laid out for that.
struct Class<'a, 't> {
    target: Target,
    weights: &'a Operand<'a>,
    schedule: &'a Schedule<'a>,
    passes: &'a [PassInputs],
    ring: &'a mut Ring,
    tile: &'a mut Tile<'t>,
}

impl Class<'_, '_> {
    fn multiply<A: Arithmetic, F: StreamFormat>(&mut self, class: usize) {
        let (in_place, cut_short) = self.schedule.split_at_cut_frame(self.tile.rows.clone());
        for run in self.schedule.runs(class, in_place) {
            self.multiply_run::<A, F>(self.weights, &run);
        }
        for row in self.schedule.rows_of(class, cut_short) {
            self.multiply_copy::<A, F>(row);
        }
    }

    fn multiply_run<A: Arithmetic, F: StreamFormat>(&mut self, weights: &Operand<'_>, run: &Run) {
        for (batch, inputs) in self.schedule.passes().zip(self.passes) {
            let prefetch = self.schedule.prefetch();
            let pass =
                Pass { weights, run, prefetch, inputs, ring: self.ring, batch, tile: self.tile };
            pass.run::<A, F>(self.target);
        }
    }

    /// Multiplies a copy of the groups of one row, with zeros up to the end of its last frame.
    fn multiply_copy<A: Arithmetic, F: StreamFormat>(&mut self, row: usize) {
        let weights = *self.weights;
        let own = &weights.bytes[self.schedule.own_bytes(row)];
        with_scratch(self.schedule.frame_bytes(row).len().div_ceil(4), |copy| {
            let bytes: &mut [u8] = bytemuck::cast_slice_mut(copy);
            bytes[..own.len()].copy_from_slice(own);
            bytes[own.len()..].fill(0);
            let origin = F::GEOMETRY.place_in_group(weights.start(row));
            self.multiply_run::<A, F>(
                &Operand { bytes, origin, stride: 0, ..weights },
                &Run::one_row(row),
            );
        });
    }
}
