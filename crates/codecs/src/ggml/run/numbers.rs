//! The stored numbers of a run, one in each byte.

use packmat_simd::Simd;

use super::gather::{Gather, QUAD, Quads, SEGMENT};
use crate::ggml::conversions::{move_bits, ternary_digits};
use crate::ggml::layout::{Numbers, ternary_place};
use crate::ggml::{BlockLayout, SPAN_WORDS, Type};

/// The numbers of the 16 values of each quad that `vector` holds.
#[inline(always)]
pub(super) fn read<S: Simd, T: Type>(quads: Quads<'_, S, T>, vector: usize) -> S::Int {
    let low = read_field::<S, T, false>(quads, vector);
    if const { matches!(T::LAYOUT.numbers, Numbers::Split { .. }) } {
        quads.s.or(low, read_field::<S, T, true>(quads, vector))
    } else {
        low
    }
}

/// The bits that one field has of the numbers, in their place.
#[inline(always)]
fn read_field<S: Simd, T: Type, const IS_HIGH: bool>(
    quads: Quads<'_, S, T>,
    vector: usize,
) -> S::Int {
    let s = quads.s;
    let (field, to) = const { T::LAYOUT.numbers.field(IS_HIGH) };
    let [even, odd] = &const { &sources(&T::LAYOUT, IS_HIGH) }[vector];
    let bytes = quads.gather(&even.bytes, &odd.bytes);
    if const { matches!(T::LAYOUT.numbers, Numbers::Ternary) } {
        ternary_digits(s, bytes, quads.constant(&even.factors, &odd.factors))
    } else if const { T::LAYOUT.numbers.field(IS_HIGH).0.stripe == 1 } {
        // Each byte has its bits in another place, and no instruction shifts single bytes.
        let lowest = quads.constant(&even.lowest_bits, &odd.lowest_bits);
        let mut numbers = s.min_u8(s.and(bytes, lowest), s.splat_u8(1));
        if field.bits == 2 {
            numbers = s.or(numbers, s.min_u8(s.and(bytes, s.shl_u32(lowest, 1)), s.splat_u8(2)));
        }
        s.shl_u32(numbers, to as u8)
    } else {
        let aligned = s.mul_u16(bytes, quads.constant(&even.factors, &odd.factors));
        let mask = s.splat_u8((((1 << field.bits) - 1) << to) as u8);
        s.and(move_bits(s, aligned, even.shift, to), mask)
    }
}

/// Where one field has the bits of 16 neighbouring values.
#[derive(Clone, Copy)]
struct Source {
    bytes: Gather,
    /// For each byte, the first of its value's bits.
    lowest_bits: [u8; SEGMENT],
    /// For each two bytes, what moves their bits up to `shift`, or their ternary digits to the front. They
    /// are 1 for most types, and then cost nothing.
    factors: [u16; SEGMENT / 2],
    /// It is the same for both quads.
    shift: usize,
}

/// For each vector of levels, those of an even quad and of an odd one.
const fn sources(layout: &BlockLayout, is_high: bool) -> [[Source; 2]; SPAN_WORDS] {
    let (field, _) = layout.numbers.field(is_high);
    let empty = Source { bytes: Gather::ZEROS, lowest_bits: [0; _], factors: [1; _], shift: 0 };
    let mut sources = [[empty; 2]; SPAN_WORDS];
    let mut value = 0;
    while value < 2 * QUAD {
        let (vector, at) = (value % QUAD / SEGMENT, value % SEGMENT);
        let source = &mut sources[vector][value / QUAD];
        if at == 0 {
            // No bits of the vector lie higher than those of its very last value.
            source.shift =
                field.place((QUAD + (vector + 1) * SEGMENT - 1) % layout.block_len).shift;
        }
        let byte = if let Numbers::Ternary = layout.numbers {
            let (byte, power) = ternary_place(value);
            source.factors[at / 2] = power;
            byte
        } else {
            let place = field.place(value % layout.block_len);
            source.lowest_bits[at] = 1 << place.shift;
            source.factors[at / 2] = 1 << (source.shift - place.shift);
            place.byte
        };
        source.bytes.take(layout, value, [field.start, byte], at);
        value += 1;
    }
    sources
}
