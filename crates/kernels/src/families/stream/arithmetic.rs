//! The three kinds of number that a product can multiply. Both routes are generic over them.
//!
//! An operand is a run of 32-bit *words*, each of one f32, two i16 or four i8. A multiply-add takes
//! a vector of words from either side, and adds each lane's products to that lane of the sums.

use packmat_codecs::vector::{Element, InOrder, StreamFormat};
use packmat_simd::{Extras, Simd};

use super::rounding::Rounding;
use crate::families::bytes::LARGEST_BYTE;

pub(super) trait Arithmetic {
    type Element: Element;
    /// How a codec hands over its weights in this arithmetic, if it can.
    type Decoder<F: StreamFormat>: InOrder<Element = Self::Element>;

    /// The largest magnitude of a rounded input.
    const LARGEST: usize;
    /// How a GEMM rounds its operands, unless they stay as they are.
    const ROUNDING: Option<Rounding>;
    /// The most values that a GEMM adds up in turn. Rounded ones share a step.
    const SEGMENT: usize;
    /// For each value in a segment, the inputs up to which a GEMM takes a codec's own
    /// integers. Their short segments cost a larger batch more than rounding the values anew does.
    const COPIED_BATCH: f32 = f32::INFINITY;

    const PER_WORD: usize = Self::Element::PER_WORD;
    /// The vectors that a block takes.
    const VECTORS: usize = 4 / Self::PER_WORD;
    const ROUNDS: bool = Self::ROUNDING.is_some();
    const EXTRAS: Extras = if Self::ROUNDS { Extras::DOT_PRODUCTS } else { Extras::NOTHING };

    /// `sums` plus the products. Zero bits are an empty sum.
    fn mul_add<S: Simd>(s: S, weights: S::Int, inputs: S::Int, sums: S::Int) -> S::Int;

    /// The low bits of each lane of as many vectors as a word has elements, in order.
    fn narrow<S: Simd>(s: S, vectors: [S::Int; 4]) -> S::Int;

    /// What each weight has added to it, which [`unbiased`](Self::unbiased) makes up for.
    #[inline(always)]
    fn bias<S: Simd>() -> u8 {
        0
    }

    /// Whether the sum of each two inputs in half a word must be as small as a single input is.
    /// Then the target's instruction cannot saturate, whatever the weights are.
    #[inline(always)]
    fn limits_pairs<S: Simd>() -> bool {
        false
    }

    /// For integers: the sums to start from, given the negated sums of the inputs to come.
    #[inline(always)]
    fn unbiased<S: Simd>(s: S, negated_inputs: S::Int) -> S::Int {
        match Self::bias::<S>() {
            0 => s.splat_u32(0),
            bias => s.shl_u32(negated_inputs, bias.ilog2() as u8),
        }
    }

    /// For integers: `sums` minus each lane's elements of some vectors of `inputs`.
    #[inline(always)]
    fn subtract_elements<S: Simd>(s: S, inputs: &[f32], sums: S::Int) -> S::Int {
        let ones = s.splat_u32(if Self::PER_WORD == 4 { 0x0101_0101 } else { 0x0001_0001 });
        let mut elements = s.splat_u32(0);
        for vector in inputs.chunks_exact(S::LANES) {
            elements = Self::mul_add(s, ones, s.load_int(vector), elements);
        }
        s.sub_i32(sums, elements)
    }
}

/// f32.
pub(super) struct Floats;

impl Arithmetic for Floats {
    type Element = f32;
    type Decoder<F: StreamFormat> = F;

    const LARGEST: usize = usize::MAX;
    const ROUNDING: Option<Rounding> = None;
    // Sums of so many products stay exact to about 4e-7.
    const SEGMENT: usize = 384;

    #[inline(always)]
    fn mul_add<S: Simd>(s: S, weights: S::Int, inputs: S::Int, sums: S::Int) -> S::Int {
        s.as_int(s.mul_add(s.as_f32(weights), s.as_f32(inputs), s.as_f32(sums)))
    }

    #[inline(always)]
    fn narrow<S: Simd>(_: S, vectors: [S::Int; 4]) -> S::Int {
        vectors[0]
    }
}

/// 16-bit integers, added in 32 bits.
pub(super) struct Shorts;

impl Arithmetic for Shorts {
    type Element = i16;
    type Decoder<F: StreamFormat> = F::Shorts;

    const LARGEST: usize = 32_760;
    const ROUNDING: Option<Rounding> = Some(Rounding::ByNorm);
    const SEGMENT: usize = 768;
    const COPIED_BATCH: f32 = 1.5;

    #[inline(always)]
    fn mul_add<S: Simd>(s: S, weights: S::Int, inputs: S::Int, sums: S::Int) -> S::Int {
        s.dot_i16(weights, inputs, sums)
    }

    #[inline(always)]
    fn narrow<S: Simd>(s: S, vectors: [S::Int; 4]) -> S::Int {
        s.halve_u32([vectors[0], vectors[1]])
    }
}

/// 8-bit integers, added in 32 bits.
pub(super) struct Bytes;

impl Arithmetic for Bytes {
    type Element = i8;
    type Decoder<F: StreamFormat> = F::Bytes;

    const LARGEST: usize = LARGEST_BYTE as usize;
    const ROUNDING: Option<Rounding> = Some(Rounding::ByLargest(LARGEST_BYTE));
    const SEGMENT: usize = 256;

    #[inline(always)]
    fn mul_add<S: Simd>(s: S, weights: S::Int, inputs: S::Int, sums: S::Int) -> S::Int {
        s.dot_i8(weights, inputs, sums)
    }

    #[inline(always)]
    fn narrow<S: Simd>(s: S, vectors: [S::Int; 4]) -> S::Int {
        s.narrow_u32(vectors)
    }

    #[inline(always)]
    fn bias<S: Simd>() -> u8 {
        S::BYTE_BIAS
    }

    #[inline(always)]
    fn limits_pairs<S: Simd>() -> bool {
        S::PAIRS_BYTES
    }
}
