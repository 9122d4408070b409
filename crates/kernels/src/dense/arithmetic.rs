//! The inner loops of the fused route: one in f32 for every codec, and two in integers.

use std::marker::PhantomData;

use packmat_codecs::vector::{Format, I8, IntegerCentres, MAX_BLOCK, Nuq, split_position};
use packmat_simd::Simd;

use super::rounding::{self, Scale, pack_pairs};
use super::span::Span;

/// A way to multiply stored weights with prepared inputs.
pub(super) trait Arithmetic {
    type Format: Format;
    /// The vectors that a block of inputs takes.
    const VECTORS: usize;

    /// The most values in a span: a whole number of groups.
    #[inline(always)]
    fn span<S: Simd>() -> usize {
        1 << 20
    }

    /// Which value of a block is multiplied at `index`.
    #[inline(always)]
    fn position<S: Simd>(index: usize) -> usize {
        Self::Format::shuffled_position::<S>(index)
    }

    fn input_scale<S: Simd>(s: S, row: &[f32]) -> Scale;

    #[inline(always)]
    fn store_inputs<S: Simd>(s: S, ordered: &[f32; MAX_BLOCK], gain: f32, to: &mut [f32]) {
        for v in 0..Self::VECTORS {
            let vector = if Self::VECTORS == 4 {
                s.mul(s.load(&ordered[v * S::LANES..]), s.splat(gain))
            } else {
                pack_pairs(s, &ordered[2 * v * S::LANES..], gain)
            };
            s.store(vector, &mut to[v * S::LANES..]);
        }
    }

    fn multiply<S: Simd, const R: usize, const M: usize>(s: S, span: Span<'_, R>) -> [[f32; R]; M];
}

/// The sum of each vector's lanes.
#[inline(always)]
fn sum_lanes<S: Simd, const R: usize, const M: usize>(
    s: S,
    vectors: [[S::F32; R]; M],
) -> [[f32; R]; M] {
    let mut sums = [[0.0; R]; M];
    for first in (0..R * M).step_by(4) {
        let mut four = [s.splat(0.0); 4];
        for i in 0..4.min(R * M - first) {
            four[i] = vectors[(first + i) / R][(first + i) % R];
        }
        let four = s.sum4(four);
        for i in 0..4.min(R * M - first) {
            sums[(first + i) / R][(first + i) % R] = four[i];
        }
    }
    sums
}

/// Decodes to f32 and multiplies in f32.
pub(super) struct Exact<F>(PhantomData<F>);

impl<F: Format> Arithmetic for Exact<F> {
    type Format = F;
    const VECTORS: usize = 4;

    #[inline(always)]
    fn span<S: Simd>() -> usize {
        // A lane adds this many products in turn, for an error near 3e-7.
        const CHAIN: usize = 256;
        CHAIN * S::LANES
    }

    #[inline(always)]
    fn input_scale<S: Simd>(_: S, _: &[f32]) -> Scale {
        Scale { gain: F::gain::<S>().recip(), unit: 1.0 }
    }

    #[inline(always)]
    fn multiply<S: Simd, const R: usize, const M: usize>(
        s: S,
        mut span: Span<'_, R>,
    ) -> [[f32; R]; M] {
        let words = M * 4 * S::LANES;
        let mut sums = [[s.splat(0.0); R]; M];
        while let Some(run) = span.next::<S, F>(s, words) {
            let mut headers = [F::header(s, run.groups[0]); R];
            for r in 1..R {
                headers[r] = F::header(s, run.groups[r]);
            }
            run.for_each_block::<S, F>(
                s,
                words,
                #[inline(always)]
                |r, block, inputs| {
                    let weights = F::decode_shuffled(s, headers[r], block);
                    for v in 0..4 {
                        for m in 0..M {
                            let input = s.load(&inputs[(4 * m + v) * S::LANES..]);
                            sums[m][r] = s.mul_add(weights[v], input, sums[m][r]);
                        }
                    }
                },
            );
        }
        sum_lanes(s, sums)
    }
}

#[inline(always)]
fn add_products<S: Simd, const R: usize, const M: usize>(
    s: S,
    weights: [S::Int; 2],
    inputs: &[f32],
    sums: &mut [[S::Int; R]; M],
    r: usize,
) {
    for v in 0..2 {
        for m in 0..M {
            sums[m][r] =
                s.dot_i16(weights[v], s.load_int(&inputs[(2 * m + v) * S::LANES..]), sums[m][r]);
        }
    }
}

/// Multiplies I8's bytes with 16-bit inputs, and applies step and zero point once per group.
pub(super) struct FastI8;

impl Arithmetic for FastI8 {
    type Format = I8;
    const VECTORS: usize = 2;

    #[inline(always)]
    fn position<S: Simd>(index: usize) -> usize {
        split_position::<S>(index)
    }

    #[inline(always)]
    fn input_scale<S: Simd>(s: S, row: &[f32]) -> Scale {
        rounding::scale_by_sums(s, row, I8::GROUP, 128)
    }

    #[inline(always)]
    fn multiply<S: Simd, const R: usize, const M: usize>(
        s: S,
        mut span: Span<'_, R>,
    ) -> [[f32; R]; M] {
        let words = M * 2 * S::LANES;
        let mut totals = [[s.splat(0.0); R]; M];
        while let Some(run) = span.next::<S, I8>(s, words) {
            let (mut sums, mut input_sums) = ([[s.splat_u32(0); R]; M], [[s.splat_u32(0)]; M]);
            run.for_each_block::<S, I8>(
                s,
                words,
                #[inline(always)]
                |r, block, inputs| {
                    if r == 0 {
                        add_products(s, [s.splat_u32(0x0001_0001); 2], inputs, &mut input_sums, 0);
                    }
                    let weights =
                        [s.load_i8_as_i16(block), s.load_i8_as_i16(&block[2 * S::LANES..])];
                    add_products(s, weights, inputs, &mut sums, r);
                },
            );
            for r in 0..R {
                let [step, offset] = I8::header(s, run.groups[r]);
                for m in 0..M {
                    let total = s.mul_add(s.i32_to_f32(input_sums[m][0]), offset, totals[m][r]);
                    totals[m][r] = s.mul_add(s.i32_to_f32(sums[m][r]), step, total);
                }
            }
        }
        sum_lanes(s, totals)
    }
}

/// Turns each of NUQ's tables into integers, and multiplies those with 16-bit inputs.
pub(super) struct FastNuq;

impl Arithmetic for FastNuq {
    type Format = Nuq;
    const VECTORS: usize = 2;

    #[inline(always)]
    fn position<S: Simd>(index: usize) -> usize {
        IntegerCentres::<S>::position(index)
    }

    #[inline(always)]
    fn input_scale<S: Simd>(s: S, row: &[f32]) -> Scale {
        rounding::scale_by_sums(s, row, Nuq::GROUP / S::LANES, IntegerCentres::<S>::LIMIT)
    }

    #[inline(always)]
    fn multiply<S: Simd, const R: usize, const M: usize>(
        s: S,
        mut span: Span<'_, R>,
    ) -> [[f32; R]; M] {
        let words = M * 2 * S::LANES;
        let mut totals = [[s.splat(0.0); R]; M];
        while let Some(run) = span.next::<S, Nuq>(s, words) {
            let mut centres = [IntegerCentres::new(s, run.groups[0]); R];
            for r in 1..R {
                centres[r] = IntegerCentres::new(s, run.groups[r]);
            }
            let mut sums = [[s.splat_u32(0); R]; M];
            run.for_each_block::<S, Nuq>(
                s,
                words,
                #[inline(always)]
                |r, block, inputs| {
                    add_products(s, centres[r].look_up(s, block), inputs, &mut sums, r)
                },
            );
            for r in 0..R {
                let unit = s.splat(centres[r].unit());
                for m in 0..M {
                    totals[m][r] = s.mul_add(s.i32_to_f32(sums[m][r]), unit, totals[m][r]);
                }
            }
        }
        sum_lanes(s, totals)
    }
}
