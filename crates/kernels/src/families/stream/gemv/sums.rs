//! Finishing the microkernel's sums, and putting them into their places in a wide tile.

use packmat_codecs::vector::{StreamFormat, four};

use super::inputs::PassInputs;
use super::schedule::{Streams, TILE_ROWS};
use crate::families::stream::arithmetic::Arithmetic;

/// Where one pass over a run puts its sums.
pub(super) struct Sums<'a, const M: usize> {
    pub(super) inputs: &'a PassInputs,
    pub(super) streams: &'a Streams<'a>,
    /// The tensor's scale.
    pub(super) scale: f32,
    pub(super) of_inputs: [&'a mut [f32]; M],
    /// Where in those the next tile belongs, and the distance to the one after.
    pub(super) places: [usize; TILE_ROWS],
    pub(super) step: usize,
}

impl<const M: usize> Sums<'_, M> {
    /// Adds the outliers' products to the sums of the tile at `position`, and writes them.
    ///
    /// It comes after each tile, so that the weights to come keep arriving meanwhile.
    #[inline(always)]
    pub(super) fn push<A: Arithmetic, F: StreamFormat>(
        &mut self,
        position: usize,
        mut sums: [[f32; TILE_ROWS]; M],
    ) {
        if const { A::ROUNDS } && !self.inputs.outliers.is_empty() {
            add_outliers::<F, M>(self.inputs, self.streams, position, &mut sums);
        }
        let mut results = [[0.0; TILE_ROWS]; M];
        for m in 0..M {
            results[m] = four(
                #[inline(always)]
                |r| sums[m][r] * self.inputs.units[m] * self.scale,
            );
        }
        // Through memory, or the compiler does all of the above lane by lane.
        let results = std::hint::black_box(&results);
        for m in 0..M {
            for r in 0..TILE_ROWS {
                self.of_inputs[m][self.places[r]] = results[m][r];
            }
        }
        self.places = four(
            #[inline(always)]
            |r| self.places[r] + self.step,
        );
    }
}

/// Four values at a time need no wide vectors, so all targets share this.
#[inline(never)]
fn add_outliers<F: StreamFormat, const M: usize>(
    inputs: &PassInputs,
    streams: &Streams<'_>,
    position: usize,
    sums: &mut [[f32; TILE_ROWS]; M],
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
