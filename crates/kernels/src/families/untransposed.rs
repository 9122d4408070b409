//! Y = X·W, for weights that are stored as `[in, out]`.
//!
//! Here a row of the weights belongs to one input value, so the vectors run along the outputs and no
//! lanes are ever added up. Each task takes some of the stored columns.
//!
//! ```text
//! GEMV:  for each row k:            y += x[k] * W[k], straight from the decoder's registers
//! GEMM:  for each panel of W:       decode it into the first-level cache
//!                                   Y[all inputs, its columns] += X[all inputs, its rows] · panel
//! ```

use std::ops::Range;

use packmat_codecs::vector::{
    MAX_FRAME_LEN, Order, StreamFormat, WithFormat, add_range, decode_range,
};
use packmat_simd::{Extras, KernelFor, Simd, Target};
use packmat_tensor::Matrix;

use super::{Epilogue, Family, Form, InputPanel, Plan, Request, Route, Tile, Unsuited};
use crate::ranges::{even_part_len, parts};
use crate::scratch::with_scratch;
use crate::slices::prefetch_lines;
use crate::small_product::{COLUMN_MULTIPLE, Grid, SmallProduct};
use crate::{Error, Precision, Rows};

/// One input's sums stay in the first-level cache for so many columns.
const GEMV_COLS: usize = 16 * MAX_FRAME_LEN;
/// So many rows are added up on their own, since one long sum would err more.
const GEMV_ROWS: usize = 256;
/// A thread reads only a part of each row, and the CPU does not foresee where the next one starts. So the
/// first bytes of a later one are asked for.
const PREFETCH_ROWS: usize = 4;
const PREFETCH_BYTES: usize = 1024;
/// A panel takes about half of the first-level cache.
const PANEL_ROWS: usize = 32;
const PANEL_COLS: usize = 128;
/// The sums of the inputs that are taken at a time stay in the second-level cache for so many columns.
const GEMM_COLS: usize = 8 * PANEL_COLS;
const PANEL_INPUTS: usize = 72;
const MOST_INPUTS: usize = 4 * PANEL_INPUTS;
/// Rows that lie a power of two apart would compete for the same lines of the cache.
const STAGGER: usize = 16;
const PANEL_STRIDE: usize = PANEL_COLS + STAGGER;

/// The stored matrix, whose columns are the product's rows.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Untransposed<'a>(pub(crate) Matrix<'a>);

impl Untransposed<'_> {
    /// Some of the product's rows, which it has.
    pub(crate) fn slice_rows(self, rows: Range<usize>) -> Result<Self, Error> {
        let Self(matrix) = self;
        let stream = matrix.stream();
        let rest = stream.slice(rows.start.min(stream.len())..stream.len())?;
        let stride = if rows.is_empty() { 0 } else { matrix.stride() };
        Ok(Self(Matrix::strided(rest, matrix.rows(), rows.len(), stride)?))
    }
}

impl Family for Untransposed<'_> {
    fn form(&self) -> Form {
        Form::Floats
    }

    fn part_len(&self, request: Request) -> usize {
        even_part_len(request.batch, MOST_INPUTS)
    }

    fn plan(&self, Request { target, batch, .. }: Request) -> Plan {
        Plan {
            target,
            precision: Precision::Exact,
            batch,
            route: if batch == 1 { Route::Gemv } else { Route::Gemm },
            panel_inputs: batch.min(PANEL_INPUTS),
            row_multiple: MAX_FRAME_LEN,
            keeps_infinities: true,
        }
    }

    fn cost(&self, request: Request, rows: Range<usize>) -> usize {
        (rows.len() * self.0.rows()).saturating_mul(request.batch)
    }

    fn pack(&self, _: &Plan, x: Rows<'_>, panel: &mut InputPanel) -> Result<(), Unsuited> {
        let copies = panel.floats.resize(x.len() * x.width()).chunks_mut(x.width());
        copies.zip(x.iter()).for_each(|(copy, input)| copy.copy_from_slice(input));
        Ok(())
    }

    fn multiply(
        &self,
        plan: &Plan,
        panels: &[InputPanel],
        rows: Range<usize>,
        epilogue: Epilogue<'_>,
    ) {
        let multiply = Multiply { target: plan.target, matrix: self.0 };
        let scale = self.0.stream().scale();
        for columns in parts(rows, if plan.route == Route::Gemv { GEMV_COLS } else { GEMM_COLS }) {
            let stride = columns.len().next_multiple_of(COLUMN_MULTIPLE) + STAGGER;
            for (inputs, panel) in parts(0..plan.batch, plan.panel_inputs).zip(panels) {
                let x = panel.floats.get();
                with_scratch(inputs.len() * stride, |sums| {
                    sums.fill(0.0);
                    match plan.route {
                        Route::Gemv => multiply.gemv(x, columns.start, &mut sums[..columns.len()]),
                        Route::Gemm => {
                            multiply.gemm(x, columns.clone(), Grid { values: sums, stride })
                        }
                    }
                    if scale != 1.0 {
                        sums.iter_mut().for_each(|sum| *sum *= scale);
                    }
                    epilogue(Tile { inputs, rows: columns.clone(), sums, stride });
                });
            }
        }
    }

    fn decode(&self, target: Target, rows: Range<usize>, out: &mut [f32]) {
        let Self(matrix) = self;
        for (row, out) in rows.zip(out.chunks_mut(matrix.rows())) {
            for (col, out) in out.chunks_mut(1).enumerate() {
                let at = col * matrix.stride() + row;
                let weight = matrix.stream().slice(at..at + 1);
                weight.and_then(|weight| weight.decode(target, out)).expect("the row exists");
            }
        }
    }
}

#[derive(Clone, Copy)]
struct Multiply<'a> {
    target: Target,
    matrix: Matrix<'a>,
}

impl Multiply<'_> {
    fn read(&self, rows: Range<usize>, first_col: usize, to: Destination<'_>) {
        let Self { target, matrix } = *self;
        matrix.codec().with_format(Read { target, matrix, rows, first_col, to });
    }

    fn gemv(&self, x: &[f32], first_col: usize, sums: &mut [f32]) {
        with_scratch(sums.len(), |partial| {
            for rows in parts(0..x.len(), GEMV_ROWS) {
                partial.fill(0.0);
                self.read(rows, first_col, Destination::Sums { x, sums: partial });
                sums.iter_mut().zip(&*partial).for_each(|(sum, partial)| *sum += partial);
            }
        });
    }

    fn gemm(&self, x: &[f32], columns: Range<usize>, sums: Grid<&mut [f32]>) {
        let depth = self.matrix.rows();
        with_scratch(PANEL_ROWS * PANEL_STRIDE, |panel| {
            for rows in parts(0..depth, PANEL_ROWS) {
                let panel = &mut panel[..rows.len() * PANEL_STRIDE];
                for part in parts(columns.clone(), PANEL_COLS) {
                    let width = part.len().next_multiple_of(COLUMN_MULTIPLE);
                    if width > part.len() {
                        panel.fill(0.0);
                    }
                    self.read(
                        rows.clone(),
                        part.start,
                        Destination::Panel { panel, cols: part.len() },
                    );
                    self.target.run_for::<f32, _>(SmallProduct {
                        left: Grid { values: &x[rows.start..], stride: depth },
                        right: Grid { values: &*panel, stride: PANEL_STRIDE }.in_bytes(),
                        upcoming: None,
                        out: Grid {
                            values: &mut sums.values[part.start - columns.start..],
                            stride: sums.stride,
                        },
                        rows: x.len() / depth,
                        terms: rows.len(),
                        columns: 0..width,
                        adds: true,
                    });
                }
            }
        });
    }
}

/// Decodes a part of the matrix, without its scale.
struct Read<'a> {
    target: Target,
    matrix: Matrix<'a>,
    rows: Range<usize>,
    first_col: usize,
    to: Destination<'a>,
}

enum Destination<'a> {
    /// Each row is added, times its value of the input `x`.
    Sums {
        x: &'a [f32],
        sums: &'a mut [f32],
    },
    Panel {
        panel: &'a mut [f32],
        cols: usize,
    },
}

impl WithFormat for Read<'_> {
    type Output = ();

    fn call<F: StreamFormat>(self) {
        self.target.run_for::<F, _>(self);
    }
}

impl<F: StreamFormat> KernelFor<F> for Read<'_> {
    type Output = ();
    const EXTRAS: Extras = F::EXTRAS;

    #[inline(always)]
    fn run_for<S: Simd>(self, s: S) {
        let Read { matrix, rows, first_col, to, .. } = self;
        let (bytes, origin) = matrix.stream().origin();
        let stride = matrix.stride();
        match to {
            Destination::Sums { x, sums } => {
                let is_part = sums.len() < stride;
                let prefetched = F::GEOMETRY.stream_bytes(sums.len()).min(PREFETCH_BYTES);
                for row in rows {
                    let start = origin + row * stride + first_col;
                    if is_part {
                        let ahead = F::GEOMETRY.group_offset(start + PREFETCH_ROWS * stride);
                        prefetch_lines(s, bytes, ahead..ahead + prefetched);
                    }
                    add_range::<S, F>(s, bytes, start, x[row], sums);
                }
            }
            Destination::Panel { panel, cols } => {
                for (row, line) in rows.zip(panel.chunks_exact_mut(PANEL_STRIDE)) {
                    let start = origin + row * stride + first_col;
                    decode_range::<S, F>(s, bytes, start, 1.0, Order::Kept, &mut line[..cols]);
                }
            }
        }
    }
}
