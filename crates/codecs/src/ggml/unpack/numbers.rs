//! The stored numbers of a span, one in each byte.

use std::marker::PhantomData;

use packmat_simd::{Simd, Strided, unroll};

use super::{SPAN_WORDS, move_bits};
use crate::ggml::Type;
use crate::ggml::layout::{Field, Numbers, SPAN};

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

/// The field with the low or the high bits of a type's numbers, and the place of those in a number.
const fn field_of<T: Type, const IS_HIGH: bool>() -> (Field, usize) {
    match T::LAYOUT.numbers {
        Numbers::Split { low, high } if IS_HIGH => (high, low.bits),
        Numbers::Whole(low) | Numbers::Split { low, .. } => (low, 0),
        // Digits lie in no field, and nothing reads this one.
        Numbers::Ternary => (Field { start: 0, bits: 8, stripe: SPAN }, 0),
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
        let (field, to) = const { field_of::<T, IS_HIGH>() };
        let first = field.place(span * SPAN);
        if const { field_of::<T, IS_HIGH>().0.stripe == 1 } {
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

/// The digits lie in stripes of 32, 16 and 4 bytes. Tripling a byte carries its first digit out,
/// and leaves the others.
#[inline(always)]
fn ternary<S: Simd>(s: S, blocks: Strided<'_, S>, span: usize) -> Words<S> {
    let mut words = [s.splat_u32(0); SPAN_WORDS];
    for half in 0..2 {
        let index = span * SPAN + 16 * half;
        let (bytes, skipped) = match index {
            0..160 => (blocks.words(index % 32), [index / 32; 4]),
            160..240 => (blocks.words(32), [(index - 160) / 16; 4]),
            _ => ([blocks.words(36)[3]; 4], [0, 1, 2, 3]),
        };
        for word in 0..4 {
            let mut rest = bytes[word];
            for _ in 0..skipped[word] {
                rest = s.add_u8(rest, s.add_u8(rest, rest));
            }
            // The carry is 1 above a third, and 2 above two thirds.
            let digit = &mut words[4 * half + word];
            for threshold in [s.splat_u8(85), s.splat_u8(170)] {
                let excess = s.sub_u8(s.max_u8(rest, threshold), threshold);
                *digit = s.add_u8(*digit, s.min_u8(excess, s.splat_u8(1)));
            }
        }
    }
    words
}
