//! The inner loops over a row of blocks.
//!
//! A 4×4 block is row-major, so its vectors multiply the same four inputs over and over, and the
//! lanes of each row are added only at the end of the row of blocks.

use bytemuck::Pod;
use packmat_simd::{Extras, MAX_LANES, Simd};

use super::row::BlockRow;

/// The types of a product, and its steps.
pub(super) trait Operands {
    type Weight: Pod + Sync;
    type Input: Pod + Sync;
    type Sum: Pod;
    /// See [`Kernel::EXTRAS`].
    const EXTRAS: Extras;

    /// `sum + weight * input`.
    fn mul_add(weight: Self::Weight, input: Self::Input, sum: Self::Sum) -> Self::Sum;

    fn add(a: Self::Sum, b: Self::Sum) -> Self::Sum;

    /// The four sums of a row of blocks, for each of `M` rows of the batch.
    fn block_row<S: Simd, const M: usize>(
        s: S,
        row: BlockRow<'_, [Self::Weight; 16], [[Self::Input; 4]; M]>,
    ) -> [[Self::Sum; 4]; M];
}

/// Weights that are multiplied in f32.
pub(super) trait FloatWeights {
    type Stored: Pod + Sync;

    fn value(weight: Self::Stored) -> f32;

    /// Vector `part` of a block in row-major order.
    fn vector<S: Simd>(s: S, block: &[Self::Stored; 16], part: usize) -> S::F32;
}

pub(super) struct F32Weights;
pub(super) struct Bf16Weights;
/// As integers: the caller applies their unit.
pub(super) struct Fixed16Weights;

impl FloatWeights for F32Weights {
    type Stored = f32;

    #[inline(always)]
    fn value(weight: f32) -> f32 {
        weight
    }

    #[inline(always)]
    fn vector<S: Simd>(s: S, block: &[f32; 16], part: usize) -> S::F32 {
        s.load(&block[part * S::LANES..])
    }
}

impl FloatWeights for Bf16Weights {
    type Stored = u16;

    #[inline(always)]
    fn value(weight: u16) -> f32 {
        f32::from_bits(u32::from(weight) << 16)
    }

    /// Each 32-bit word holds a weight of the block's upper half, and one of its lower half.
    #[inline(always)]
    fn vector<S: Simd>(s: S, block: &[u16; 16], part: usize) -> S::F32 {
        let first = part * S::LANES;
        let words = if S::LANES == 16 {
            s.load_int([*block; 2].as_flattened())
        } else {
            s.load_int(&block[first % 8 * 2..])
        };
        let upper = s.shl_u32(words, 16);
        let lower = s.and(words, s.splat_u32(0xFFFF_0000));
        s.as_f32(match first {
            _ if S::LANES == 16 => s.join_halves(upper, lower),
            0..8 => upper,
            _ => lower,
        })
    }
}

impl FloatWeights for Fixed16Weights {
    type Stored = i16;

    #[inline(always)]
    fn value(weight: i16) -> f32 {
        weight.into()
    }

    #[inline(always)]
    fn vector<S: Simd>(s: S, block: &[i16; 16], part: usize) -> S::F32 {
        let unsigned = s.load_u16_as_u32(bytemuck::cast_slice(&block[part * S::LANES..]));
        s.i32_to_f32(s.dot_i16(unsigned, s.splat_u32(1), s.splat_u32(0)))
    }
}

impl<W: FloatWeights> Operands for W {
    type Weight = W::Stored;
    type Input = f32;
    type Sum = f32;
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn mul_add(weight: W::Stored, input: f32, sum: f32) -> f32 {
        W::value(weight) * input + sum
    }

    #[inline(always)]
    fn add(a: f32, b: f32) -> f32 {
        a + b
    }

    #[inline(always)]
    fn block_row<S: Simd, const M: usize>(
        s: S,
        row: BlockRow<'_, [W::Stored; 16], [[f32; 4]; M]>,
    ) -> [[f32; 4]; M] {
        #[inline(always)]
        fn add_block<S: Simd, W: FloatWeights, const M: usize>(
            s: S,
            block: &[W::Stored; 16],
            inputs: &[[f32; 4]; M],
            sums: &mut [[S::F32; MAX_LANES]; M],
        ) {
            let mut weights = [s.splat(0.0); MAX_LANES];
            for part in 0..16 / S::LANES {
                weights[part] = W::vector(s, block, part);
            }
            for m in 0..M {
                for part in 0..16 / S::LANES {
                    sums[m][part] =
                        s.mul_add(weights[part], s.repeat_quad(&inputs[m], part), sums[m][part]);
                }
            }
        }
        // With few sums, every other block goes to a second set, to hide the latency of each.
        let alternate = M * 16 / S::LANES <= 4;
        let [mut sums, mut others] = [[[s.splat(0.0); MAX_LANES]; M]; 2];
        let last = row.for_each_pair(
            #[inline(always)]
            |pair, inputs| {
                add_block::<S, W, M>(s, &pair[0], inputs[0], &mut sums);
                add_block::<S, W, M>(
                    s,
                    &pair[1],
                    inputs[1],
                    if alternate { &mut others } else { &mut sums },
                );
            },
        );
        if let Some((block, inputs)) = last {
            add_block::<S, W, M>(s, block, inputs, &mut sums);
        }
        let mut totals = [[0.0; 4]; M];
        for m in 0..M {
            if alternate {
                for part in 0..16 / S::LANES {
                    sums[m][part] = s.add(sums[m][part], others[m][part]);
                }
            }
            totals[m] = s.sum_quads(&sums[m]);
        }
        totals
    }
}

/// i16 times i16, added in a wrapping i32. That is exact in any order, so all targets agree.
pub(super) struct Integers;

impl Operands for Integers {
    type Weight = i16;
    type Input = i16;
    type Sum = i32;
    const EXTRAS: Extras = Extras::DOT_PRODUCTS;

    #[inline(always)]
    fn mul_add(weight: i16, input: i16, sum: i32) -> i32 {
        sum.wrapping_add(i32::from(weight) * i32::from(input))
    }

    #[inline(always)]
    fn add(a: i32, b: i32) -> i32 {
        a.wrapping_add(b)
    }

    #[inline(always)]
    fn block_row<S: Simd, const M: usize>(
        s: S,
        row: BlockRow<'_, [i16; 16], [[i16; 4]; M]>,
    ) -> [[i32; 4]; M] {
        /// Two blocks, which fill the widest vector.
        #[inline(always)]
        fn add_pair<S: Simd, const M: usize>(
            s: S,
            pair: &[[i16; 16]; 2],
            inputs: [&[[i16; 4]; M]; 2],
            sums: &mut [[S::Int; 8]; M],
        ) {
            for part in 0..16 / S::LANES {
                let weights = s.load_int(&pair.as_flattened()[2 * part * S::LANES..]);
                let first = part * S::LANES;
                for m in 0..M {
                    let mut input = s.repeat_pair(&bytemuck::cast(inputs[first / 8][m]), part);
                    if S::LANES == 16 {
                        input = s
                            .join_halves(input, s.repeat_pair(&bytemuck::cast(inputs[1][m]), part));
                    }
                    let sum = &mut sums[m][first % 8 / S::LANES];
                    *sum = s.dot_i16(weights, input, *sum);
                }
            }
        }
        let mut sums = [[s.splat_u32(0); 8]; M];
        let last = row.for_each_pair(
            #[inline(always)]
            |pair, inputs| add_pair(s, pair, inputs, &mut sums),
        );
        if let Some((block, inputs)) = last {
            add_pair(s, &[*block; 2], [inputs, &[[0; 4]; M]], &mut sums);
        }
        let mut totals = [[0; 4]; M];
        for m in 0..M {
            totals[m] = s.sum_pairs_i32(&sums[m]);
        }
        totals
    }
}
