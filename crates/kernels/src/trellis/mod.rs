//! Products with trellis-coded weights.
//!
//! The weights are bytes with no scale but their row's, once the inputs have been transformed. So
//! every precision runs the same loop of byte products. An input, which is one row of the batch,
//! becomes one *plane* of bytes under `int8`, two under `fast` and three when exact: each plane
//! holds what those before it left over.
//!
//! The lanes of a vector are rows of the weights, and inputs are broadcast four bytes at a time.
//! Nothing is summed across lanes.
//!
//! ```text
//! transform the inputs, and round them to planes                                   inputs
//! for each pass over a few tiles:                                                  pass
//!     up to 4 planes: multiply each vector of levels while it is in a register     fused
//!     more:           read 256 columns into the cache, and multiply them with all  blocked
//!     join the planes, apply the row scales, and add the kept columns              outputs
//! ```

mod blocked;
mod fused;
mod inputs;
mod outputs;
mod pass;

use std::ops::Range;

use inputs::Inputs;
use outputs::Outputs;
use packmat_codecs::trellis::{TILE_ROWS, TrellisMatrix};
use packmat_simd::{Columns, Core, Target};

use crate::finish::Finish;
use crate::planes::dot_in_f64;
use crate::ranges::even_part_len;
use crate::scratch::{with_scratch, with_spare};
use crate::{Error, Precision, threads};

/// The planes that are prepared at a time. Their part of the sums stays in the second-level cache,
/// and they are enough to repay reading the levels.
const MOST_PLANES: usize = 256;
/// Tasks are cut at multiples of this, which is a whole pass on every target.
const TASK_ROWS: usize = 4 * TILE_ROWS;

pub(crate) struct Multiply<'a> {
    pub(crate) target: Target,
    pub(crate) core: Core,
    pub(crate) matrix: &'a TrellisMatrix<'a>,
    /// The rows of the matrix that give the output.
    pub(crate) rows: Range<usize>,
    pub(crate) precision: Precision,
    pub(crate) finish: Finish<'a>,
}

impl Multiply<'_> {
    /// The lengths have been checked, and none is zero.
    pub(crate) fn run(&self, x: &[f32], y: &mut [f32]) -> Result<(), Error> {
        let cols = self.matrix.geometry().cols;
        let batch = x.len() / cols;
        let part = even_part_len(batch, MOST_PLANES / self.precision.planes());
        with_spare(|inputs: &mut Inputs| {
            for (x, y) in x.chunks(part * cols).zip(y.chunks_mut(part * self.rows.len())) {
                inputs.prepare(self.target, self.matrix, self.precision, x);
                self.multiply(inputs, y);
                for (input, (x, y)) in x.chunks(cols).zip(y.chunks_mut(self.rows.len())).enumerate()
                {
                    if !inputs.is_in_range(input) {
                        self.multiply_decoded(x, y)?;
                    }
                }
            }
            Ok(())
        })
    }

    fn multiply(&self, inputs: &Inputs, y: &mut [f32]) {
        let Self { target, core, matrix, ref rows, finish, .. } = *self;
        let weights = rows.len().saturating_mul(matrix.geometry().cols);
        let tasks = threads::task_count(inputs.planes().saturating_mul(weights));
        let boundary = |task: usize| {
            let even = rows.len() * task / tasks + rows.start % TILE_ROWS;
            let rounded = (even + TASK_ROWS / 2) / TASK_ROWS * TASK_ROWS;
            rounded.saturating_sub(rows.start % TILE_ROWS).min(rows.len())
        };
        threads::split(Columns::new(y, rows.len()), tasks, &boundary, &|first, mut out| {
            let outputs = Outputs {
                matrix,
                inputs,
                finish,
                first_row: rows.start + first,
                first_output: first,
                out: out.whole(),
            };
            if fused::takes(target, inputs.planes()) {
                fused::multiply(target, core, outputs);
            } else {
                blocked::multiply(target, outputs);
            }
            finish.apply_costly_stage(target, out);
        });
    }

    /// For an input that is huge, tiny or not finite. The transform would spread one infinity over
    /// its neighbours, and turn every result into NaN.
    #[cold]
    fn multiply_decoded(&self, x: &[f32], y: &mut [f32]) -> Result<(), Error> {
        with_scratch(TILE_ROWS * x.len(), |weights| {
            for (first, y) in self.rows.clone().step_by(TILE_ROWS).zip(y.chunks_mut(TILE_ROWS)) {
                let weights = &mut weights[..y.len() * x.len()];
                self.matrix.decode(self.target, first * x.len(), weights)?;
                for (y, row) in y.iter_mut().zip(weights.chunks(x.len())) {
                    *y = dot_in_f64(row, x);
                }
            }
            self.finish.apply(self.target, Columns::new(y, self.rows.len()));
            Ok(())
        })
    }
}

#[cfg(test)]
mod tests {
    use packmat_codecs::trellis::{Trellis, TrellisGeometry};
    use rand::{Rng, SeedableRng, rngs::SmallRng};

    use super::*;

    /// The other tests reach only the choices for the core that they run on.
    #[test]
    fn results_do_not_depend_on_the_core() {
        let mut rng = SmallRng::seed_from_u64(0);
        let geometry = TrellisGeometry { codec: Trellis::Tcq4, rows: 90, cols: 320, kept: 0 };
        // As scales, any two of these bytes are an ordinary number.
        let bytes: Vec<u8> = (0..geometry.bytes()).map(|_| rng.random_range(0x38..0x48)).collect();
        let matrix = &TrellisMatrix::new(geometry, &bytes).unwrap();
        let x: Vec<f32> = (0..geometry.cols).map(|_| rng.random_range(-1.0..1.0)).collect();
        for target in Target::supported() {
            for &precision in Precision::ALL {
                let [on_zen4, on_zen5, on_others] =
                    [Core::Zen3Or4, Core::Zen5, Core::Other].map(|core| {
                        let rows = 3..geometry.rows;
                        let finish = Finish::default();
                        let mut y = vec![f32::NAN; rows.len()];
                        let multiply = Multiply { target, core, matrix, rows, precision, finish };
                        multiply.run(&x, &mut y).unwrap();
                        y
                    });
                assert_eq!(on_zen4, on_others, "{precision} on {target}");
                assert_eq!(on_zen5, on_others, "{precision} on {target}");
            }
        }
    }
}
