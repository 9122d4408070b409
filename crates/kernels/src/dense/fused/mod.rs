//! Products for small batches: weights go from memory to registers, and no further.
//!
//! The vectors run along the rows. The weights are never rearranged; the inputs are, once per
//! call, into the order in which the decoder gives its values.
//!
//! ```text
//! for each class of rows that start at the same place in a block:
//!     lay the inputs out to match
//! in each thread, for each class, and each run of tiles of 4 rows:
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
mod frames;
mod inputs;
mod outputs;
mod plan;
mod tile;

use digests::Ring;
use inputs::{PassInputs, Prepare};
use packmat_codecs::vector::StreamFormat;
use packmat_simd::Columns;
pub(super) use plan::PASS;
use plan::{Plan, Run};
use tile::Pass;

use super::arithmetic::Arithmetic;
use super::job::{Finiteness, Job, Weights};
use crate::outliers::{Outliers, Tolerance, Unsuited};
use crate::scratch::{Words, first_items, with_scratch, with_spare};

/// Beyond this many inputs, theirs and the weights' cache lines crowd each other out.
pub(super) const MAX_BATCH: usize = 12;

#[derive(Default)]
struct Inputs {
    outliers: Outliers,
    /// For each class of a round, each pass.
    passes: Vec<PassInputs>,
    line: Words,
}

pub(super) fn multiply<A: Arithmetic, F: StreamFormat>(
    job: &Job<'_>,
    most_outliers: usize,
    x: &[f32],
    y: &mut [f32],
) -> Result<(), Unsuited> {
    let Weights { rows, cols, .. } = job.weights;
    let lanes = job.target.lanes();
    let plan = Plan::new(job.weights, F::GEOMETRY, lanes, x.len() / cols);
    let tolerance = inputs::rounding::<A, F>(lanes).map(|rounding| Tolerance {
        share: rounding.outlier_share(cols.div_ceil(lanes)),
        most: most_outliers,
    });
    with_spare(|Inputs { outliers, passes, line }| {
        outliers.find(job.target, x, cols, tolerance)?;
        for classes in plan.rounds(4 / A::PER_WORD) {
            let per_class = plan.passes().len();
            let passes = first_items(passes, classes.len() * per_class);
            for (class, passes) in classes.clone().zip(passes.chunks_mut(per_class)) {
                let shift = plan.shift(class);
                for (batch, inputs) in plan.passes().zip(passes) {
                    Prepare { x, cols, shift, batch, outliers, line, inputs }
                        .run::<A, F>(job.target);
                }
            }
            let weights = rows * cols / plan.classes() * classes.len();
            A::accept(job.in_tasks(y, weights, plan.row_multiple(), &|first, out| {
                with_spare(|ring| {
                    let mut finiteness = Finiteness::AllFinite;
                    for (class, passes) in classes.clone().zip(passes.chunks(per_class)) {
                        let mut task = Task { job, plan: &plan, passes, ring, first, out };
                        finiteness = finiteness.and(task.run::<A, F>(class));
                    }
                    finiteness
                })
            }))?;
        }
        job.finish.apply(job.target, Columns::new(y, rows));
        Ok(())
    })
}

/// One thread's rows, and the inputs as they are laid out for one class.
struct Task<'a, 'b> {
    job: &'a Job<'a>,
    plan: &'a Plan<'a>,
    passes: &'a [PassInputs],
    ring: &'a mut Ring,
    /// The row of the weights that `out` starts with.
    first: usize,
    out: &'a mut Columns<'b, f32>,
}

impl Task<'_, '_> {
    fn run<A: Arithmetic, F: StreamFormat>(&mut self, class: usize) -> Finiteness {
        let rows = self.first..self.first + self.out.width();
        let (in_place, cut_short) = self.plan.split_at_cut_frame(rows);
        let mut finiteness = Finiteness::AllFinite;
        for run in self.plan.runs(class, in_place.clone()) {
            finiteness = finiteness.and(self.multiply::<A, F>(&self.job.weights, &run));
        }
        // A zero input does not blank a neighbour's NaN.
        if finiteness != Finiteness::AllFinite && self.plan.reads_other_groups() {
            for row in self.plan.rows_of(class, in_place) {
                if !self.is_finite(row) {
                    self.multiply_copy::<A, F>(row);
                }
            }
        }
        for row in self.plan.rows_of(class, cut_short) {
            finiteness = finiteness.and(self.multiply_copy::<A, F>(row));
        }
        finiteness
    }

    fn multiply<A: Arithmetic, F: StreamFormat>(
        &mut self,
        weights: &Weights<'_>,
        run: &Run,
    ) -> Finiteness {
        let mut finiteness = Finiteness::AllFinite;
        for (batch, inputs) in self.plan.passes().zip(self.passes) {
            let pass = Pass {
                weights,
                run,
                prefetch: self.plan.prefetch(),
                inputs,
                ring: self.ring,
                batch,
                first: self.first,
                out: self.out,
            };
            finiteness = finiteness.and(pass.run::<A, F>(self.job.target));
        }
        finiteness
    }

    /// Multiplies a copy of the groups of one row, with zeros up to the end of its last frame.
    fn multiply_copy<A: Arithmetic, F: StreamFormat>(&mut self, row: usize) -> Finiteness {
        let weights = self.job.weights;
        let own = &weights.bytes[self.plan.own_bytes(row)];
        with_scratch(self.plan.frame_bytes(row).len().div_ceil(4), |copy| {
            let bytes: &mut [u8] = bytemuck::cast_slice_mut(copy);
            bytes[..own.len()].copy_from_slice(own);
            bytes[own.len()..].fill(0);
            let origin = F::GEOMETRY.place_in_group(weights.start(row));
            self.multiply::<A, F>(
                &Weights { bytes, origin, stride: 0, ..weights },
                &Run::one_row(row),
            )
        })
    }

    fn is_finite(&mut self, row: usize) -> bool {
        (0..self.out.rows()).all(|input| self.out.row(input)[row - self.first].is_finite())
    }
}
