//! Products with block-sparse weights.
//!
//! Each block meets the four inputs that its column names. So the inputs of a few rows of the batch
//! are interleaved, four by four, and one pass over the weights serves them all:
//!
//! ```text
//! interleave the inputs of each pass
//! in each task, for 256 rows at a time, and each pass:
//!     for each row of blocks:    sums = each block * its inputs        blocks
//! ```

mod blocks;
mod fixed;
mod pass;
mod row;

use std::ops::Range;

use blocks::{Bf16Weights, F32Weights, Fixed16Weights, Operands};
use bytemuck::Pod;
pub use fixed::FixedProduct;
use packmat_simd::Target;
use packmat_tensor::{BlockSparse, BlockWeights};
use pass::{PASS, Sums, TILE_ROWS};

use super::passes::passes;
use super::{Epilogue, Family, Form, InputPanel, Plan, Request, Route, Tile, Unsuited};
use crate::ranges::parts;
use crate::scratch::with_scratch;
use crate::{Precision, Rows};

/// A large batch is taken in parts of about this many values, which bounds the scratch memory.
const INPUT_VALUES: usize = 1 << 17;
/// With several passes, every one visits so many rows before any goes on, so that their weights stay in cache.
const CACHED_ROWS: usize = 256;

impl Family for BlockSparse {
    fn form(&self) -> Form {
        Form::Sparse
    }

    fn part_len(&self, request: Request) -> usize {
        request.batch.min(most_inputs(self))
    }

    fn plan(&self, Request { target, batch, .. }: Request) -> Plan {
        Plan {
            target,
            precision: Precision::Exact,
            batch,
            route: Route::Gemv,
            panel_inputs: batch,
            row_multiple: 4,
            keeps_infinities: true,
        }
    }

    fn cost(&self, request: Request, rows: Range<usize>) -> usize {
        cost(self, request.batch, rows)
    }

    fn pack(&self, plan: &Plan, x: Rows<'_>, panel: &mut InputPanel) -> Result<(), Unsuited> {
        interleave_passes(plan.target, x, panel.floats.resize(x.len() * padded_cols(self)));
        Ok(())
    }

    fn multiply(
        &self,
        plan: &Plan,
        panels: &[InputPanel],
        rows: Range<usize>,
        epilogue: Epilogue<'_>,
    ) {
        let product =
            Multiply { target: plan.target, layer: self, inputs: panels[0].floats.get(), rows };
        let mut deliver = |inputs, rows, sums: &mut [f32]| {
            epilogue(Tile { inputs, rows, sums, stride: TILE_ROWS })
        };
        match self.weights() {
            BlockWeights::F32(weights) => product.run::<F32Weights>(weights, &mut deliver),
            BlockWeights::Bf16(weights) => {
                product.run::<Bf16Weights>(bytemuck::cast_slice(weights), &mut deliver)
            }
            BlockWeights::Fixed16(weights, format) => {
                let unit = format.decode(1);
                product.run::<Fixed16Weights>(weights, &mut |inputs, rows, sums| {
                    for sums in sums.chunks_mut(TILE_ROWS) {
                        sums[..rows.len()].iter_mut().for_each(|sum| *sum *= unit);
                    }
                    deliver(inputs, rows, sums);
                });
            }
        }
    }

    fn decode(&self, _: Target, rows: Range<usize>, out: &mut [f32]) {
        out.fill(0.0);
        for (row, out) in rows.zip(out.chunks_mut(self.cols())) {
            self.row(row).for_each(|(col, weight)| out[col] = weight);
        }
    }
}

fn most_inputs(layer: &BlockSparse) -> usize {
    PASS * (INPUT_VALUES / (PASS * layer.cols())).max(1)
}

fn padded_cols(layer: &BlockSparse) -> usize {
    layer.cols().next_multiple_of(4)
}

/// It goes by the blocks, however they are spread over the rows.
fn cost(layer: &BlockSparse, batch: usize, rows: Range<usize>) -> usize {
    let side = layer.block().side();
    let [first, end] =
        [rows.start / side, rows.end.div_ceil(side)].map(|row| layer.row_starts()[row]);
    ((end - first) as usize * side * side).saturating_mul(batch.div_ceil(2))
}

/// Gets some inputs, some rows, and for each of those inputs [`TILE_ROWS`] sums.
type Deliver<'a, S> = &'a mut dyn FnMut(Range<usize>, Range<usize>, &mut [S]);

struct Multiply<'a, T> {
    target: Target,
    layer: &'a BlockSparse,
    /// As [`interleave_passes`] writes them.
    inputs: &'a [T],
    rows: Range<usize>,
}

impl<T: Pod> Multiply<'_, T> {
    fn run<O: Operands<Input = T>>(self, weights: &[O::Weight], deliver: Deliver<'_, O::Sum>) {
        let Self { target, layer, inputs, rows } = self;
        // Zen 4 broadcasts to 512 bits at half the rate, and loses up to a third by it. Zen 5 gains.
        let target = target.without_split_vectors();
        let side = layer.block().side();
        let padded = padded_cols(layer);
        with_scratch(PASS * TILE_ROWS, |sums| {
            let sums = bytemuck::cast_slice_mut::<_, O::Sum>(sums);
            let passes = passes(target, inputs.len() / padded, PASS);
            for rows in parts(rows, if passes.len() > 1 { CACHED_ROWS } else { TILE_ROWS }) {
                for pass in passes.clone() {
                    let sums = &mut sums[..pass.len() * TILE_ROWS];
                    let work = Sums::<O> {
                        starts: &layer.row_starts()[rows.start / side..=rows.end.div_ceil(side)],
                        layer,
                        weights,
                        inputs: &inputs[pass.start * padded..pass.end * padded],
                        sums: sums.as_chunks_mut().0,
                    };
                    work.run(target, pass.len());
                    deliver(pass, rows.clone(), sums);
                }
            }
        });
    }
}

/// For each pass, writes the first four values of each of its inputs, then the next four of each, and so on.
fn interleave_passes<T: Pod>(target: Target, x: Rows<'_, T>, out: &mut [T]) {
    let quads = x.width().div_ceil(4);
    for pass in passes(target, x.len(), PASS) {
        let out = &mut out.as_chunks_mut::<4>().0[pass.start * quads..pass.end * quads];
        for (m, input) in x.slice(pass.clone()).iter().enumerate() {
            let (whole, rest) = input.as_chunks();
            if pass.len() == 1 {
                out[..whole.len()].copy_from_slice(whole);
            } else {
                out.chunks_exact_mut(pass.len()).zip(whole).for_each(|(to, quad)| to[m] = *quad);
            }
            if let Some(last) = out.get_mut(whole.len() * pass.len() + m) {
                *last = [T::zeroed(); 4];
                last[..rest.len()].copy_from_slice(rest);
            }
        }
    }
}
