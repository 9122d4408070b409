//! Turning the sums of a tile into outputs.

use packmat_codecs::vector::{StreamFormat, four};

use super::inputs::PassInputs;
use super::plan::{Streams, TILE};
use crate::dense::arithmetic::Arithmetic;
use crate::dense::job::Finiteness;

/// Where one pass over a run puts its results.
pub(super) struct Outputs<'a, const M: usize> {
    pub(super) inputs: &'a PassInputs,
    pub(super) streams: &'a Streams<'a>,
    /// The tensor's scale.
    pub(super) scale: f32,
    /// For each input, a thread's part of its results.
    pub(super) rows: [&'a mut [f32]; M],
    /// Where in those the next tile belongs, and the distance to the one after.
    pub(super) places: [usize; TILE],
    pub(super) step: usize,
    /// The sums so far, each times 0.
    pub(super) zeroed: [f32; TILE],
}

impl<const M: usize> Outputs<'_, M> {
    /// Adds the outliers' products to the sums of the tile at `position`, and writes them.
    ///
    /// It comes after each tile, so that the weights to come keep arriving meanwhile.
    #[inline(always)]
    pub(super) fn push<A: Arithmetic, F: StreamFormat>(
        &mut self,
        position: usize,
        mut sums: [[f32; TILE]; M],
    ) {
        if const { A::ROUNDS } && !self.inputs.outliers.is_empty() {
            add_outliers::<F, M>(self.inputs, self.streams, position, &mut sums);
        }
        let mut results = [[0.0; TILE]; M];
        for m in 0..M {
            self.zeroed = four(
                #[inline(always)]
                |r| self.zeroed[r] + sums[m][r] * 0.0,
            );
            results[m] = four(
                #[inline(always)]
                |r| sums[m][r] * self.inputs.units[m] * self.scale,
            );
        }
        // Through memory, or the compiler does all of the above lane by lane.
        let results = std::hint::black_box(&results);
        for m in 0..M {
            for r in 0..TILE {
                self.rows[m][self.places[r]] = results[m][r];
            }
        }
        self.places = four(
            #[inline(always)]
            |r| self.places[r] + self.step,
        );
    }

    pub(super) fn finiteness(&self) -> Finiteness {
        Finiteness::of_zeroed_sum(self.zeroed.iter().sum())
    }
}

/// Four values at a time need no wide vectors, so all targets share this.
#[inline(never)]
fn add_outliers<F: StreamFormat, const M: usize>(
    inputs: &PassInputs,
    streams: &Streams<'_>,
    position: usize,
    sums: &mut [[f32; TILE]; M],
) {
    // A copy, which can stay in registers.
    let mut totals = *sums;
    for outlier in &inputs.outliers {
        let position = position + outlier.column;
        let groups = streams.at(F::GEOMETRY.group_offset(position), F::GEOMETRY.group_bytes());
        let weights = four(|r| F::value(groups[r], F::GEOMETRY.place_in_group(position)));
        for m in 0..M {
            totals[m] = four(|r| totals[m][r] + weights[r] * outlier.values[m][r]);
        }
    }
    *sums = totals;
}
