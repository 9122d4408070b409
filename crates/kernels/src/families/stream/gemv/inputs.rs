//! Laying the inputs of one pass out for a GEMV.
//!
//! A lane keeps its sums apart from the others until the row ends. So each lane is a segment with
//! a step of its own, at no cost to the inner loop.

use std::ops::Range;

use packmat_codecs::vector::{Decoder, MAX_BLOCK, StreamFormat};
use packmat_simd::{Extras, KernelFor, MAX_LANES, Simd, Target};

use super::corrections::{self, Correction};
use super::schedule::{PASS, TILE_ROWS};
use crate::Rows;
use crate::families::outliers::{Outliers, copy_ordinary};
use crate::families::stream::arithmetic::Arithmetic;
use crate::families::stream::rounding::{Rounding, round};
use crate::scratch::Words;
use crate::slices::largest_magnitude_or_nan;

/// A row's first frame may start some blocks before the row, and its last may end some after.
/// So there are [`margin`] blocks of zeros on either side.
#[derive(Default)]
pub(super) struct PassInputs {
    /// For each block and input, the block's vectors.
    pub(super) words: Words,
    /// For each block, the [`Correction`] of a frame that starts there.
    pub(super) corrections: Words,
    /// For integers, a vector for each input.
    pub(super) steps: Words,
    pub(super) outliers: Vec<Outlier>,
    /// What each input's sums are multiplied by, to undo its own gain and the decoder's.
    pub(super) units: [f32; PASS],
}

#[repr(align(16))]
pub(super) struct Outlier {
    pub(super) column: usize,
    /// What each input has there, times its gain, once for each row of a tile.
    pub(super) values: [[f32; TILE_ROWS]; PASS],
}

#[inline(always)]
pub(super) const fn margin<S: Simd, F: StreamFormat>() -> usize {
    F::GEOMETRY.frame(S::LANES).blocks - 1
}

/// How a lane's inputs are rounded, so that its sum over a frame of `F` cannot overflow.
#[inline(always)]
pub(super) fn rounding<A: Arithmetic, F: StreamFormat>(lanes: usize) -> Option<Rounding> {
    let terms = 4 * F::GEOMETRY.frame(lanes).blocks;
    A::ROUNDS.then(|| {
        Rounding::ByLargest(
            A::LARGEST.min(i32::MAX as usize / (terms * A::Decoder::<F>::LARGEST)) as f32
        )
    })
}

pub(super) struct Prepare<'a> {
    pub(super) x: Rows<'a>,
    /// The zeros before each input.
    pub(super) shift: usize,
    /// The rows of `x` in this pass.
    pub(super) batch: Range<usize>,
    pub(super) outliers: &'a Outliers,
    /// Room for one input.
    pub(super) line: &'a mut Words,
    pub(super) inputs: &'a mut PassInputs,
}

impl Prepare<'_> {
    pub(super) fn run<A: Arithmetic, F: StreamFormat>(self, target: Target) {
        self.inputs.outliers.clear();
        for &column in self.outliers.columns() {
            let mut values = [[0.0; TILE_ROWS]; PASS];
            for (value, row) in values.iter_mut().zip(self.batch.clone()) {
                value.fill(self.x.row(row)[column] * self.outliers.gain(row));
            }
            self.inputs.outliers.push(Outlier { column, values });
        }
        target.run_for::<(A, F), _>(self);
    }
}

impl<A: Arithmetic, F: StreamFormat> KernelFor<(A, F)> for Prepare<'_> {
    type Output = ();
    const EXTRAS: Extras = A::EXTRAS.and(F::EXTRAS);

    #[inline(always)]
    fn run_for<S: Simd>(self, s: S) {
        let Prepare { x, shift, batch, outliers, line, inputs } = self;
        let cols = x.width();
        let blocks = (shift + cols).div_ceil(4 * S::LANES);
        let margin = margin::<S, F>();
        let line = line.resize(blocks * 4 * S::LANES);
        let block_words = batch.len() * A::VECTORS * S::LANES;
        let (before, words) = inputs
            .words
            .resize((blocks + 2 * margin) * block_words)
            .split_at_mut(margin * block_words);
        let (words, after) = words.split_at_mut(blocks * block_words);
        before.fill(0.0);
        after.fill(0.0);
        let steps = inputs.steps.resize(batch.len() * S::LANES);

        for (m, row) in batch.clone().enumerate() {
            let values = x.row(row);
            let gain = outliers.gain(row) * headroom::<S, A::Decoder<F>>(values);
            inputs.units[m] = (gain * A::Decoder::<F>::gain::<S>()).recip();
            line[..shift].fill(0.0);
            copy_ordinary(s, values, 0, gain, outliers.columns(), &mut line[shift..]);
            for block in line.chunks_exact_mut(4 * S::LANES) {
                arrange::<S, A, A::Decoder<F>>(block);
            }

            let mut per_step = s.splat(1.0);
            if let Some(rounding) = rounding::<A, F>(S::LANES) {
                let step = lane_steps::<S, A>(s, rounding, line);
                s.store(step, &mut steps[m * S::LANES..]);
                per_step = s.div(per_step, step);
            }
            for (block, words) in
                line.chunks_exact(4 * S::LANES).zip(words.chunks_exact_mut(block_words))
            {
                for v in 0..A::VECTORS {
                    let packed = pack::<S, A>(s, &block[v * A::PER_WORD * S::LANES..], per_step);
                    s.store_int(packed, &mut words[(m * A::VECTORS + v) * S::LANES..]);
                }
            }
        }
        let correction_words = Correction::of::<S, A, F>().words::<S>(batch.len());
        let corrections = inputs.corrections.resize((margin + blocks) * correction_words);
        corrections::fill::<S, A, F>(s, words, steps, corrections);
    }
}

/// What the inputs are multiplied by so that the decoder's gain cannot make a sum overflow.
/// Small inputs are left alone, since they would underflow.
#[inline(always)]
fn headroom<S: Simd, D: Decoder>(values: &[f32]) -> f32 {
    const LARGE: f32 = (1u128 << 64) as f32;
    if D::gain::<S>() == 1.0 || largest_magnitude_or_nan(values) < LARGE {
        1.0
    } else {
        D::gain::<S>().recip()
    }
}

/// Puts a block into the decoder's order. The elements of a word go to the same lane of
/// neighbouring vectors.
#[inline(always)]
fn arrange<S: Simd, A: Arithmetic, D: Decoder>(block: &mut [f32]) {
    let mut arranged = [0.0; MAX_BLOCK];
    // Loops this short are unrolled, and then the compiler finds the shuffles.
    for v in 0..4 {
        for lane in 0..S::LANES {
            let word = v / A::PER_WORD * S::LANES + lane;
            let position = D::position::<S>(word * A::PER_WORD + v % A::PER_WORD);
            arranged[v * S::LANES + lane] = block[position % (4 * S::LANES)];
        }
    }
    block.copy_from_slice(&arranged[..4 * S::LANES]);
}

/// The step of each lane, over some whole blocks.
#[inline(always)]
fn lane_steps<S: Simd, A: Arithmetic>(s: S, rounding: Rounding, values: &[f32]) -> S::F32 {
    let mut measures = [s.splat(0.0); 4];
    for block in values.chunks_exact(4 * S::LANES) {
        for v in 0..4 {
            let values = s.load(&block[v * S::LANES..]);
            measures[v] = rounding.measure(s, measures[v], values);
            if A::limits_pairs::<S>() && v % 2 == 0 {
                let pairs = s.add(values, s.load(&block[(v + 1) * S::LANES..]));
                measures[v] = rounding.measure_pairs(s, measures[v], pairs);
            }
        }
    }
    let [a, b, c, d] = measures;
    let mut lanes = [0.0; MAX_LANES];
    s.store(rounding.merge(s, rounding.merge(s, a, b), rounding.merge(s, c, d)), &mut lanes);
    for lane in 0..S::LANES {
        lanes[lane] = rounding.step(lanes[lane]);
    }
    s.load(&lanes)
}

/// Makes a word in each lane, from as many vectors as a word has elements.
#[inline(always)]
fn pack<S: Simd, A: Arithmetic>(s: S, values: &[f32], gain: S::F32) -> S::Int {
    if !A::ROUNDS {
        return s.load_int(values);
    }
    let bits = 32 / A::PER_WORD;
    let mut words = s.splat_u32(0);
    for element in 0..A::PER_WORD {
        let rounded = round(s, s.load(&values[element * S::LANES..]), gain, 0);
        let low_bits = s.and(rounded, s.splat_u32(u32::MAX >> (32 - bits)));
        words = s.or(words, s.shl_u32(low_bits, (element * bits) as u8));
    }
    words
}
