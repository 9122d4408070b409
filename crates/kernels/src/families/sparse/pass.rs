//! One pass over the rows of a tile, in blocks or in single weights.

use std::ops::Range;

use bytemuck::Zeroable;
use packmat_simd::{Count, Extras, KernelFor, Simd, Target};
use packmat_tensor::{Block, BlockSparse};

use super::blocks::Operands;
use super::row::BlockRow;
use crate::families::passes::is_compiled;

/// The most inputs that one pass over the weights serves.
pub(super) const PASS: usize = 5;
/// The most rows in a tile. They repay the epilogue, even for one input of a very sparse layer.
pub(super) const TILE_ROWS: usize = 1024;
/// So many single weights are added up on their own, since one long sum would err more.
const CHAIN_LEN: usize = 256;

/// The sums of some rows with the inputs of one pass.
pub(super) struct Sums<'a, O: Operands> {
    pub(super) layer: &'a BlockSparse,
    /// Those rows' part of the layer's row starts.
    pub(super) starts: &'a [u32],
    pub(super) weights: &'a [O::Weight],
    pub(super) inputs: &'a [O::Input],
    pub(super) sums: &'a mut [[O::Sum; TILE_ROWS]],
}

impl<O: Operands> Sums<'_, O> {
    pub(super) fn run(self, target: Target, batch: usize) {
        match batch {
            1 => target.run_for::<Count<1>, _>(self),
            2 => target.run_for::<Count<2>, _>(self),
            3 => target.run_for::<Count<3>, _>(self),
            4 => target.run_for::<Count<4>, _>(self),
            _ => target.run_for::<Count<PASS>, _>(self),
        }
    }
}

impl<O: Operands, const M: usize> KernelFor<Count<M>> for Sums<'_, O> {
    type Output = ();
    const EXTRAS: Extras = O::EXTRAS;

    #[inline(always)]
    fn run_for<S: Simd>(self, s: S) {
        if const { is_compiled::<S>(M, PASS) } {
            self.add_up::<S, M>(s);
        } else {
            unreachable!("no pass has {M} inputs");
        }
    }
}

impl<O: Operands> Sums<'_, O> {
    #[inline(always)]
    fn add_up<S: Simd, const M: usize>(self, s: S) {
        let Self { layer, starts, weights, inputs, sums } = self;
        let inputs = inputs.as_chunks::<4>().0.as_chunks::<M>().0;
        let sums = &mut sums[..M];
        let columns = layer.columns();
        if layer.block() == Block::FourByFour {
            let blocks = &weights.as_chunks().0[..columns.len()];
            for (row, ends) in starts.windows(2).enumerate().take(TILE_ROWS / 4) {
                let kept = between(ends);
                let totals = O::block_row(
                    s,
                    BlockRow { blocks: &blocks[kept.clone()], columns: &columns[kept], inputs },
                );
                for m in 0..M {
                    sums[m].as_chunks_mut().0[row] = totals[m];
                }
            }
        } else {
            for (row, ends) in starts.windows(2).enumerate().take(TILE_ROWS) {
                let kept = between(ends);
                let totals = single_weights::<O, M>(&weights[kept.clone()], &columns[kept], inputs);
                for m in 0..M {
                    sums[m][row] = totals[m];
                }
            }
        }
    }
}

#[inline(always)]
fn between(starts: &[u32]) -> Range<usize> {
    starts[0] as usize..starts[1] as usize
}

/// The sums of one row of single weights. They are bound by fetching their inputs one by one, which
/// vectors do not help.
#[inline(always)]
fn single_weights<O: Operands, const M: usize>(
    weights: &[O::Weight],
    columns: &[u32],
    inputs: &[[[O::Input; 4]; M]],
) -> [O::Sum; M] {
    let mut totals = [O::Sum::zeroed(); M];
    for (weights, columns) in weights.chunks(CHAIN_LEN).zip(columns.chunks(CHAIN_LEN)) {
        // Two sums take turns, so that neither waits for its last addition.
        let mut next = [O::Sum::zeroed(); M];
        let mut waiting = [O::Sum::zeroed(); M];
        for (&weight, &column) in weights.iter().zip(columns) {
            let quads = &inputs[column as usize / 4];
            for m in 0..M {
                let sum = O::mul_add(weight, quads[m][column as usize % 4], next[m]);
                next[m] = waiting[m];
                waiting[m] = sum;
            }
        }
        for m in 0..M {
            totals[m] = O::add(totals[m], O::add(next[m], waiting[m]));
        }
    }
    totals
}
