//! Y = X·W, for weights that are stored as `[in, out]`.
//!
//! Here a row of the weights belongs to one input value, so the vectors run along the outputs and no
//! lanes are ever added up. Each thread takes some of the columns.
//!
//! ```text
//! one input:  for each row k:            y += x[k] * W[k], straight from the decoder's registers
//! a batch:    for each panel of W:       decode it into the first-level cache
//!                                        Y[all inputs, its columns] += X[all inputs, its rows] · panel
//! ```

use std::ops::Range;

use packmat_codecs::vector::{
    MAX_FRAME_LEN, Order, StreamFormat, WithFormat, add_range, decode_range,
};
use packmat_simd::{Columns, Extras, KernelFor, Simd, Target};
use packmat_tensor::Matrix;

use crate::finish::Finish;
use crate::ranges::parts;
use crate::scratch::with_scratch;
use crate::small_product::{COLUMN_MULTIPLE, Grid, SmallProduct};
use crate::threads;

/// One input's sums stay in the first-level cache for so many columns.
const SINGLE_COLS: usize = 16 * MAX_FRAME_LEN;
/// So many rows are added up on their own, since one long sum would err more.
const SINGLE_ROWS: usize = 256;
/// A panel takes about half of the first-level cache.
const PANEL_ROWS: usize = 32;
const PANEL_COLS: usize = 128;
/// The sums of the inputs that are taken at a time stay in the second-level cache for so many columns.
const BATCH_COLS: usize = 8 * PANEL_COLS;
const INPUTS_AT_A_TIME: usize = 72;
/// Rows that lie a power of two apart would compete for the same lines of the cache.
const STAGGER: usize = 16;
const PANEL_STRIDE: usize = PANEL_COLS + STAGGER;

#[derive(Clone, Copy)]
pub(crate) struct Multiply<'a> {
    pub(crate) target: Target,
    pub(crate) matrix: Matrix<'a>,
    pub(crate) finish: Finish<'a>,
}

impl Multiply<'_> {
    /// The lengths have been checked, and none is zero.
    pub(crate) fn run(self, x: &[f32], y: &mut [f32]) {
        let cols = self.matrix.cols();
        let work = x.len().saturating_mul(cols);
        threads::split_evenly(Columns::new(y, cols), work, MAX_FRAME_LEN, &|first, mut out| {
            let most_cols = if out.rows() == 1 { SINGLE_COLS } else { BATCH_COLS };
            for part in parts(0..out.width(), most_cols) {
                let columns = first + part.start..first + part.end;
                self.columns(x, columns, out.part(part));
            }
            self.finish.apply_costly_stage(self.target, out);
        });
    }

    fn columns(&self, x: &[f32], columns: Range<usize>, mut out: Columns<'_, f32>) {
        let rows = self.matrix.rows();
        let scale = self.matrix.stream().scale();
        let stride = columns.len().next_multiple_of(COLUMN_MULTIPLE) + STAGGER;
        for inputs in parts(0..out.rows(), INPUTS_AT_A_TIME) {
            let x = &x[inputs.start * rows..inputs.end * rows];
            with_scratch(inputs.len() * stride, |sums| {
                sums.fill(0.0);
                if out.rows() == 1 {
                    self.add_single(x, columns.start, &mut sums[..columns.len()]);
                } else {
                    self.add_batch(x, columns.clone(), Grid { values: sums, stride });
                }
                for (input, sums) in inputs.zip(sums.chunks(stride)) {
                    let out = out.row(input);
                    out.iter_mut().zip(sums).for_each(|(y, sum)| *y = scale * sum);
                    self.finish.apply_cheap_stage(columns.start, out);
                }
            });
        }
    }

    fn read(&self, rows: Range<usize>, first_col: usize, to: Destination<'_>) {
        let Self { target, matrix, .. } = *self;
        matrix.codec().with_format(Read { target, matrix, rows, first_col, to });
    }

    fn add_single(&self, x: &[f32], first_col: usize, sums: &mut [f32]) {
        with_scratch(sums.len(), |partial| {
            for rows in parts(0..x.len(), SINGLE_ROWS) {
                partial.fill(0.0);
                self.read(rows, first_col, Destination::Sums { x, sums: partial });
                sums.iter_mut().zip(&*partial).for_each(|(sum, partial)| *sum += partial);
            }
        });
    }

    fn add_batch(&self, x: &[f32], columns: Range<usize>, sums: Grid<&mut [f32]>) {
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
                    self.target.run(SmallProduct {
                        left: Grid { values: &x[rows.start..], stride: depth },
                        right: Grid { values: &*panel, stride: PANEL_STRIDE },
                        out: Grid {
                            values: &mut sums.values[part.start - columns.start..],
                            stride: sums.stride,
                        },
                        rows: x.len() / depth,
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
                for row in rows {
                    add_range::<S, F>(s, bytes, origin + row * stride + first_col, x[row], sums);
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
