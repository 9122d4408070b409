//! The stored numbers of a span, one in each byte.

use std::marker::PhantomData;

use packmat_simd::{Simd, Strided, unroll};

use super::SPAN_WORDS;
use crate::ggml::Type;
use crate::ggml::conversions::{move_bits, ternary_digits};
use crate::ggml::layout::{Numbers, SPAN, TERNARY_BYTES, ternary_place};

type Words<S> = [<S as Simd>::Int; SPAN_WORDS];

/// Reads the spans of a block in order.
pub(super) struct NumberReader<'a, S: Simd, T> {
    s: S,
    blocks: Strided<'a, S>,
    low: Loaded<S>,
    high: Loaded<S>,
    layout: PhantomData<T>,
}

/// Up to 64 bytes of a stripe, whose upper bits belong to later spans.
struct Loaded<S: Simd>([Words<S>; 2]);

impl<'a, S: Simd, T: Type> NumberReader<'a, S, T> {
    #[inline(always)]
    pub(super) fn new(s: S, blocks: Strided<'a, S>) -> Self {
        let nothing = [[s.splat_u32(0); SPAN_WORDS]; 2];
        Self { s, blocks, low: Loaded(nothing), high: Loaded(nothing), layout: PhantomData }
    }

    #[inline(always)]
    pub(super) fn read(&mut self, span: usize) -> Words<S> {
        let Self { s, blocks, .. } = *self;
        if const { matches!(T::LAYOUT.numbers, Numbers::Ternary) } {
            return ternary(s, blocks, span);
        }
        let mut words = self.low.read::<T, false>(s, blocks, span);
        if const { matches!(T::LAYOUT.numbers, Numbers::Split { .. }) } {
            let upper = self.high.read::<T, true>(s, blocks, span);
            for word in 0..SPAN_WORDS {
                words[word] = s.or(words[word], upper[word]);
            }
        }
        words
    }
}

impl<S: Simd> Loaded<S> {
    /// The bits that one field has of the numbers, in their place. The field is a constant of the function,
    /// since compiling all its branches for each span would take far longer.
    #[inline(always)]
    fn read<T: Type, const IS_HIGH: bool>(
        &mut self,
        s: S,
        blocks: Strided<'_, S>,
        span: usize,
    ) -> Words<S> {
        let (field, to) = const { T::LAYOUT.numbers.field(IS_HIGH) };
        let first = field.place(span * SPAN);
        if const { T::LAYOUT.numbers.field(IS_HIGH).0.stripe == 1 } {
            // Sixteen bytes from the field's start hold all its numbers.
            let packed = &blocks.words(field.start)[(first.byte - field.start) / 4..];
            return if field.bits == 1 {
                spread_bits(s, packed[0], to)
            } else {
                spread_pairs(s, packed)
            };
        }
        let loaded = &mut self.0[(first.byte - field.start) / SPAN % 2];
        if first.shift == 0 {
            loaded[..4].copy_from_slice(&blocks.words(first.byte));
            if field.stripe >= SPAN {
                loaded[4..].copy_from_slice(&blocks.words(first.byte + 16));
            }
        }
        let mut words = *loaded;
        for word in 0..SPAN_WORDS {
            let place = field.place(span * SPAN + 4 * word);
            let bytes = loaded[(place.byte - first.byte) / 4];
            let moved = move_bits(s, bytes, place.shift, to);
            words[word] = s.and(moved, s.splat_u8((((1 << field.bits) - 1) << to) as u8));
        }
        words
    }
}

/// Each of 32 bits in a byte of its own, as bit `to` of that, which is at most 4.
#[inline(always)]
fn spread_bits<S: Simd>(s: S, bits: S::Int, to: usize) -> Words<S> {
    let upper_nibbles = [s.shl_u32(bits, 4), bits];
    let mut words = [bits; SPAN_WORDS];
    unroll!(for word in 0..SPAN_WORDS {
        let repeated = s.repeat_byte(upper_nibbles[word % 2], word / 2);
        let own_bit = s.and(repeated, s.splat_u32(0x8040_2010));
        words[word] = s.min_u8(own_bit, s.splat_u8(1 << to));
    });
    words
}

/// Each two bits of the first two words in a byte of their own.
#[inline(always)]
fn spread_pairs<S: Simd>(s: S, pairs: &[S::Int]) -> Words<S> {
    let mut words = [pairs[0]; SPAN_WORDS];
    for word in 0..SPAN_WORDS {
        let byte = s.and(s.shr_u32(pairs[word / 4], 8 * (word % 4) as u8), s.splat_u32(0xFF));
        let twice = s.or(byte, s.shl_u32(byte, 12));
        words[word] = s.and(s.or(twice, s.shl_u32(twice, 6)), s.splat_u8(3));
    }
    words
}

#[inline(always)]
fn ternary<S: Simd>(s: S, blocks: Strided<'_, S>, span: usize) -> Words<S> {
    let mut words = [s.splat_u32(0); SPAN_WORDS];
    unroll!(for word in 0..SPAN_WORDS {
        let (byte, power) = ternary_place(span * SPAN + 4 * word);
        let window = (byte / 16 * 16).min(TERNARY_BYTES - 16);
        let bytes = blocks.words(window)[(byte - window) / 4];
        words[word] = ternary_digits(s, bytes, s.splat_u32(u32::from(power) * 0x0001_0001));
    });
    words
}
