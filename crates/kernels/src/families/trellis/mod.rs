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
//! for each pass over a few vectors of rows:                                        microkernel
//!     up to 4 planes: multiply each vector of levels while it is in a register     gemv
//!     more:           read 256 columns into the cache, and multiply them with all  gemm
//!     join the planes, apply the row scales, and add the kept columns              totals
//! ```

mod gemm;
mod gemv;
mod inputs;
mod microkernel;
mod totals;

use std::ops::Range;

pub(super) use inputs::Planes;
use packmat_codecs::trellis::{BUNDLE_ROWS, TrellisGeometry, TrellisMatrix};
use packmat_simd::{Core, Target};

use super::{Epilogue, Family, InputPanel, Plan, Request, Route, Unsuited};
use crate::Rows;
use crate::ranges::even_part_len;

/// The planes that are packed at a time. Their part of the sums stays in the second-level cache,
/// and they are enough to repay reading the levels.
const MOST_PLANES: usize = 256;
/// The planes in a panel: whole inputs in every precision, and whole tiles on every target.
const PANEL_PLANES: usize = 48;

/// Some rows of a matrix. They cannot be cut out of its bytes, since those are interleaved.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TrellisRows<'a> {
    matrix: TrellisMatrix<'a>,
    first_row: usize,
    rows: usize,
}

/// Each tensor has a transform of its own, so only its own rows can share their inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Form {
    address: usize,
    geometry: TrellisGeometry,
}

impl<'a> From<TrellisMatrix<'a>> for TrellisRows<'a> {
    fn from(matrix: TrellisMatrix<'a>) -> Self {
        Self { matrix, first_row: 0, rows: matrix.geometry().rows }
    }
}

impl TrellisRows<'_> {
    pub(crate) fn shape(&self) -> [usize; 2] {
        [self.rows, self.matrix.geometry().cols]
    }

    /// It has those rows.
    pub(crate) fn slice_rows(self, rows: Range<usize>) -> Self {
        Self { first_row: self.first_row + rows.start, rows: rows.len(), ..self }
    }

    /// The bundles of the matrix that hold some of these rows.
    #[inline(always)]
    fn bundles(&self, rows: &Range<usize>) -> Range<usize> {
        (self.first_row + rows.start) / BUNDLE_ROWS
            ..(self.first_row + rows.end).div_ceil(BUNDLE_ROWS)
    }

    /// Those of `wanted` that a bundle holds, and the lane of the first.
    #[inline(always)]
    fn rows_in(&self, bundle: usize, wanted: &Range<usize>) -> (Range<usize>, usize) {
        let start = (bundle * BUNDLE_ROWS).max(self.first_row + wanted.start);
        let end = ((bundle + 1) * BUNDLE_ROWS).min(self.first_row + wanted.end);
        (start - self.first_row..end - self.first_row, start % BUNDLE_ROWS)
    }
}

impl Family for TrellisRows<'_> {
    fn form(&self) -> super::Form {
        let address = self.matrix.lines(0).as_ptr().addr();
        super::Form::Trellis(Form { address, geometry: self.matrix.geometry() })
    }

    fn part_len(&self, request: Request) -> usize {
        even_part_len(request.batch, MOST_PLANES / request.precision.planes())
    }

    fn plan(&self, Request { target, precision, batch }: Request) -> Plan {
        Plan {
            target,
            precision,
            batch,
            route: if gemv::takes(target, batch * precision.planes()) {
                Route::Gemv
            } else {
                Route::Gemm
            },
            panel_inputs: PANEL_PLANES / precision.planes(),
            row_multiple: microkernel::pass_rows(target.lanes()),
            keeps_infinities: false,
        }
    }

    fn cost(&self, request: Request, rows: Range<usize>) -> usize {
        (rows.len() * self.shape()[1]).saturating_mul(request.batch * request.precision.planes())
    }

    fn pack(&self, plan: &Plan, x: Rows<'_>, panel: &mut InputPanel) -> Result<(), Unsuited> {
        panel.trellis.pack(plan.target, &self.matrix, plan.precision, x);
        Ok(())
    }

    fn multiply(
        &self,
        plan: &Plan,
        panels: &[InputPanel],
        rows: Range<usize>,
        epilogue: Epilogue<'_>,
    ) {
        match plan.route {
            Route::Gemv => {
                gemv::multiply(self, plan, Core::detect(), &panels[0].trellis, rows, epilogue)
            }
            Route::Gemm => gemm::multiply(self, plan, panels, rows, epilogue),
        }
    }

    fn decode(&self, target: Target, rows: Range<usize>, out: &mut [f32]) {
        let start = (self.first_row + rows.start) * self.shape()[1];
        self.matrix.decode(target, start, out).expect("the rows exist");
    }
}

#[cfg(test)]
mod tests {
    use packmat_codecs::trellis::Trellis;
    use rand::{Rng, SeedableRng, rngs::SmallRng};

    use super::*;
    use crate::Precision;

    /// The other tests reach only the choices for the core that they run on.
    #[test]
    fn results_do_not_depend_on_the_core() {
        let mut rng = SmallRng::seed_from_u64(0);
        let geometry = TrellisGeometry { codec: Trellis::Tcq4, rows: 90, cols: 320, kept: 0 };
        // As scales, any two of these bytes are an ordinary number.
        let bytes: Vec<u8> = (0..geometry.bytes()).map(|_| rng.random_range(0x38..0x48)).collect();
        let weights =
            TrellisRows::from(TrellisMatrix::new(geometry, &bytes).unwrap()).slice_rows(3..90);
        let x: Vec<f32> = (0..geometry.cols).map(|_| rng.random_range(-1.0..1.0)).collect();
        for target in Target::supported().filter(|&target| gemv::takes(target, 1)) {
            for &precision in Precision::ALL {
                let plan = weights.plan(Request { target, precision, batch: 1 });
                let mut panel = InputPanel::default();
                weights.pack(&plan, Rows::new(&x, x.len()).unwrap(), &mut panel).unwrap();
                let [on_zen4, on_zen5, on_others] =
                    [Core::Zen3Or4, Core::Zen5, Core::Other].map(|core| {
                        let mut y = Vec::new();
                        gemv::multiply(&weights, &plan, core, &panel.trellis, 0..87, &mut |tile| {
                            y.extend_from_slice(&tile.sums[..tile.rows.len()]);
                        });
                        y
                    });
                assert_eq!(on_others.len(), 87);
                assert_eq!(on_zen4, on_others, "{precision} on {target}");
                assert_eq!(on_zen5, on_others, "{precision} on {target}");
            }
        }
    }
}
