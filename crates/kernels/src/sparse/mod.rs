//! Products with block-sparse weights.
//!
//! Each block meets the four inputs that its column names. So the inputs of a few rows of the batch
//! are interleaved, four by four, and one pass over the weights serves them all:
//!
//! ```text
//! interleave the inputs of each pass
//! in each thread, for each band of rows, and each pass:
//!     for each row of blocks:    sums = each block * its inputs        blocks
//!     scale or round the band's sums, and write them
//! ```

mod band;
mod blocks;
mod fixed;
mod row;

use std::ops::Range;

use band::{BAND, PASS, Sums};
use blocks::{Bf16Weights, F32Weights, Fixed16Weights, Operands};
use bytemuck::Pod;
pub use fixed::FixedProduct;
use packmat_simd::{Columns, Extras, Kernel, Simd, Target};
use packmat_tensor::{BlockSparse, BlockWeights};

use crate::finish::Finish;
use crate::ranges::{even_parts, parts};
use crate::scratch::with_scratch;
use crate::threads;

/// A large batch is taken in parts of about this many values, which bounds the scratch memory.
const INPUT_VALUES: usize = 1 << 17;

/// The lengths have been checked, and none is zero.
pub(crate) fn multiply(
    target: Target,
    layer: &BlockSparse,
    finish: Finish<'_>,
    x: &[f32],
    y: &mut [f32],
) {
    let store = |scale: f32| {
        move |first: usize, sums: &[f32], out: &mut [f32]| {
            let bias = finish.bias.map(|bias| &bias[first..]);
            target.run(WriteScaled { sums, scale, finish: Finish { bias, ..finish }, out });
            let width = out.len();
            finish.apply_costly_stage(target, Columns::new(out, width));
        }
    };
    match layer.weights() {
        BlockWeights::F32(weights) => {
            drive::<F32Weights, _>(target, layer, weights, x, y, &store(1.0))
        }
        BlockWeights::Bf16(weights) => {
            drive::<Bf16Weights, _>(target, layer, bytemuck::cast_slice(weights), x, y, &store(1.0))
        }
        BlockWeights::Fixed16(weights, format) => {
            drive::<Fixed16Weights, _>(target, layer, weights, x, y, &store(format.decode(1)))
        }
    }
}

struct WriteScaled<'a> {
    sums: &'a [f32],
    scale: f32,
    finish: Finish<'a>,
    out: &'a mut [f32],
}

impl Kernel for WriteScaled<'_> {
    type Output = ();
    const EXTRAS: Extras = Extras::Nothing;

    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        for (y, sum) in self.out.iter_mut().zip(self.sums) {
            *y = sum * self.scale;
        }
        self.finish.apply_cheap_stage(0, self.out);
    }
}

/// Gets the first of some rows, their sums for one row of the batch, and their outputs.
type Store<'a, S, T> = &'a (dyn Fn(usize, &[S], &mut [T]) + Sync);

fn drive<O: Operands, T: Send>(
    target: Target,
    layer: &BlockSparse,
    weights: &[O::Weight],
    x: &[O::Input],
    y: &mut [T],
    store: Store<'_, O::Sum, T>,
) {
    // Zen 4 broadcasts to 512 bits at half the rate, and loses up to a third by it. Zen 5 gains.
    let target = target.without_split_vectors();
    let side = layer.block().side();
    let starts = layer.row_starts();
    let tasks =
        threads::task_count(weights.len().saturating_mul((y.len() / layer.rows()).div_ceil(2)));
    // Each task gets as many blocks, however they are spread over the rows.
    let boundary = |part: usize| {
        let blocks = layer.columns().len() as u64 * part as u64 / tasks as u64;
        (side * starts.partition_point(|&start| u64::from(start) < blocks)).min(layer.rows())
    };
    let part = PASS * (INPUT_VALUES / (PASS * layer.cols())).max(1);
    for (x, y) in x.chunks(part * layer.cols()).zip(y.chunks_mut(part * layer.rows())) {
        threads::split(Columns::new(y, layer.rows()), tasks, &boundary, &|first, mut out| {
            let rows = first..first + out.width();
            multiply_rows::<O>(target, layer, weights, x, rows, &mut |m, band, sums| {
                store(band.start, sums, &mut out.row(m)[band.start - first..band.end - first]);
            });
        });
    }
}

/// Gets a row of the batch, some rows of the weights, and their sums.
type Deliver<'a, S> = &'a mut dyn FnMut(usize, Range<usize>, &[S]);

fn multiply_rows<O: Operands>(
    target: Target,
    layer: &BlockSparse,
    weights: &[O::Weight],
    x: &[O::Input],
    rows: Range<usize>,
    deliver: Deliver<'_, O::Sum>,
) {
    let cols = layer.cols();
    let side = layer.block().side();
    let batch = x.len() / cols;
    let padded = cols.next_multiple_of(4);
    let passes = even_parts(batch, PASS);
    with_scratch(PASS * BAND + batch * padded, |scratch| {
        let (sums, inputs) = scratch.split_at_mut(PASS * BAND);
        let sums = bytemuck::cast_slice_mut::<_, O::Sum>(sums);
        let inputs = bytemuck::cast_slice_mut::<_, O::Input>(inputs);
        let inputs = if batch == 1 && cols == padded {
            x
        } else {
            for pass in passes.clone() {
                let to = &mut inputs[pass.start * padded..pass.end * padded];
                interleave(&x[pass.start * cols..pass.end * cols], cols, to.as_chunks_mut().0);
            }
            inputs
        };
        for band in parts(rows, BAND) {
            for pass in passes.clone() {
                let work = Sums::<O> {
                    starts: &layer.row_starts()[band.start / side..=band.end.div_ceil(side)],
                    layer,
                    weights,
                    inputs: &inputs[pass.start * padded..pass.end * padded],
                    sums: sums.as_chunks_mut().0,
                };
                work.run(target, pass.len());
                for (m, sums) in pass.zip(sums.chunks(BAND)) {
                    deliver(m, band.clone(), &sums[..band.len()]);
                }
            }
        }
    });
}

/// Writes the first four values of each row of `x`, then the next four of each, and so on.
fn interleave<T: Pod>(x: &[T], cols: usize, quads: &mut [[T; 4]]) {
    let rows = x.len() / cols;
    for (m, row) in x.chunks(cols).enumerate() {
        let (whole, rest) = row.as_chunks();
        quads.chunks_exact_mut(rows).zip(whole).for_each(|(to, quad)| to[m] = *quad);
        if let Some(last) = quads.get_mut(whole.len() * rows + m) {
            *last = [T::zeroed(); 4];
            last[..rest.len()].copy_from_slice(rest);
        }
    }
}
