//! Laying the inputs of one pass out for the fused route.
//!
//! A lane keeps its sums apart from the others until the row ends. So each lane is a segment with
//! a step of its own, at no cost to the inner loop.

use std::marker::PhantomData;
use std::ops::Range;

use packmat_codecs::vector::{Decoder, Format, MAX_BLOCK};
use packmat_simd::{Kernel, MAX_LANES, Simd, Target};

use super::plan::PASS;
use crate::dense::arithmetic::Arithmetic;
use crate::dense::outliers::{Outliers, copy_ordinary, largest_magnitude};
use crate::dense::rounding::{Rounding, round};
use crate::scratch::Words;

/// A row's first frame may start some blocks before the row, and its last may end some after.
/// So there is room for [`margin`] blocks on either side, whose words are never read.
#[derive(Default)]
pub(super) struct PassInputs {
    /// For each block and input, the block's vectors.
    pub(super) words: Words,
    /// For integers, two vectors for each block and input, about a frame that starts at that block:
    /// the sums to start from, and minus the sum of the inputs as floats.
    pub(super) frame_sums: Words,
    /// For integers, a vector for each input.
    pub(super) steps: Words,
    pub(super) outliers: Vec<Outlier>,
    /// What each input's sums are multiplied by, to undo its own gain and the decoder's.
    pub(super) units: [f32; PASS],
}

pub(super) struct Outlier {
    pub(super) column: usize,
    /// What each input has there, times its gain.
    pub(super) values: [f32; PASS],
}

#[inline(always)]
pub(super) const fn margin<S: Simd, F: Format>() -> usize {
    F::GEOMETRY.frame(S::LANES).blocks - 1
}

/// How a lane's inputs are rounded, so that its sum over a frame of `F` cannot overflow.
#[inline(always)]
pub(super) fn rounding<A: Arithmetic, F: Format>(lanes: usize) -> Option<Rounding> {
    let terms = 4 * F::GEOMETRY.frame(lanes).blocks;
    A::ROUNDS.then(|| {
        Rounding::ByLargest(
            A::LARGEST.min(i32::MAX as usize / (terms * A::Decoder::<F>::LARGEST)) as f32
        )
    })
}

pub(super) struct Prepare<'a> {
    pub(super) x: &'a [f32],
    pub(super) cols: usize,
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
    pub(super) fn run<A: Arithmetic, F: Format>(self, target: Target) {
        self.inputs.outliers.clear();
        for &column in self.outliers.columns() {
            let mut values = [0.0; PASS];
            for (value, row) in values.iter_mut().zip(self.batch.clone()) {
                *value = self.x[row * self.cols + column] * self.outliers.gain(row);
            }
            self.inputs.outliers.push(Outlier { column, values });
        }
        target.run(PrepareAs::<A, F>(self, PhantomData));
    }
}

struct PrepareAs<'a, A, F>(Prepare<'a>, PhantomData<(A, F)>);

impl<A: Arithmetic, F: Format> Kernel for PrepareAs<'_, A, F> {
    type Output = ();
    const USES_DOT_PRODUCTS: bool = A::ROUNDS;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Prepare { x, cols, shift, batch, outliers, line, inputs } = self.0;
        let blocks = (shift + cols).div_ceil(4 * S::LANES);
        let margin = margin::<S, F>();
        let line = line.resize(blocks * 4 * S::LANES);
        let block_words = batch.len() * A::VECTORS * S::LANES;
        let words =
            &mut inputs.words.resize((blocks + 2 * margin) * block_words)[margin * block_words..];
        let steps = inputs.steps.resize(batch.len() * S::LANES);

        for (m, row) in batch.clone().enumerate() {
            let values = &x[row * cols..][..cols];
            let gain = outliers.gain(row) * headroom::<S, A::Decoder<F>>(values);
            inputs.units[m] = (gain * A::Decoder::<F>::gain::<S>()).recip();
            line[..shift].fill(0.0);
            copy_ordinary(s, values, 0, gain, outliers.columns(), &mut line[shift..]);
            for block in line.chunks_exact_mut(4 * S::LANES) {
                arrange::<S, A, A::Decoder<F>>(block);
            }

            let mut per_step = s.splat(1.0);
            if let Some(rounding) = rounding::<A, F>(S::LANES) {
                let step = lane_steps(s, rounding, line);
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
        if const { A::ROUNDS } {
            let sums = inputs.frame_sums.resize((margin + blocks) * batch.len() * 2 * S::LANES);
            if A::bias::<S>() != 0 || A::Decoder::<F>::HAS_SHIFT {
                sum_frames::<S, A>(
                    s,
                    &words[..blocks * block_words],
                    batch.len(),
                    margin + 1,
                    sums,
                );
            }
        }
    }
}

/// What the inputs are multiplied by so that the decoder's gain cannot make a sum overflow.
/// Small inputs are left alone, since they would underflow.
#[inline(always)]
fn headroom<S: Simd, D: Decoder>(values: &[f32]) -> f32 {
    const LARGE: f32 = (1u128 << 64) as f32;
    if D::gain::<S>() == 1.0 || largest_magnitude(values) < LARGE {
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
fn lane_steps<S: Simd>(s: S, rounding: Rounding, values: &[f32]) -> S::F32 {
    let mut measures = [s.splat(0.0); 4];
    for block in values.chunks_exact(4 * S::LANES) {
        for v in 0..4 {
            measures[v] = rounding.measure(s, measures[v], s.load(&block[v * S::LANES..]));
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

/// Fills [`PassInputs::frame_sums`], by sliding a window of `frame_blocks` along `words`.
#[inline(always)]
fn sum_frames<S: Simd, A: Arithmetic>(
    s: S,
    words: &[f32],
    batch: usize,
    frame_blocks: usize,
    sums: &mut [f32],
) {
    let input_words = A::VECTORS * S::LANES;
    for m in 0..batch {
        let mut entered = s.splat_u32(0);
        let mut left = s.splat_u32(0);
        for (block, sums) in sums.chunks_exact_mut(batch * 2 * S::LANES).enumerate() {
            let words_of =
                |block: usize| words.get((block * batch + m) * input_words..)?.get(..input_words);
            if let Some(words) = words_of(block) {
                entered = A::subtract_elements(s, words, entered);
            }
            if let Some(words) = block.checked_sub(frame_blocks).and_then(words_of) {
                left = A::subtract_elements(s, words, left);
            }
            let negated = s.sub_i32(entered, left);
            s.store_int(A::unbiased(s, negated), &mut sums[2 * m * S::LANES..]);
            s.store(s.i32_to_f32(negated), &mut sums[(2 * m + 1) * S::LANES..]);
        }
    }
}
