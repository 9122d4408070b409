//! From stored bits to levels and scales, lane by lane. Both readers of blocks use these.

use packmat_simd::Simd;

use super::Type;
use super::layout::Levels;

/// Moves bit `from` of each lane to `to`. Both are constants, so one shift remains.
#[inline(always)]
pub(super) fn move_bits<S: Simd>(s: S, word: S::Int, from: usize, to: usize) -> S::Int {
    s.shr_u32(s.shl_u32(word, to.saturating_sub(from) as u8), from.saturating_sub(to) as u8)
}

/// The level of each byte's number, with the layout's [`bias`](super::BlockLayout::bias) added.
#[inline(always)]
pub(super) fn biased_levels<S: Simd, T: Type>(s: S, numbers: S::Int) -> S::Int {
    match T::LAYOUT.levels {
        Levels::Above(_) | Levels::OfEntry => numbers,
        Levels::Signed => s.xor(numbers, s.splat_u8(S::BYTE_BIAS)),
        Levels::Signs => s.add_u8(numbers, numbers),
        Levels::Table(_) => s.lookup(s.table(&const { biased_table::<S, T>() }), numbers),
    }
}

const fn biased_table<S: Simd, T: Type>() -> [u8; 16] {
    let mut biased = [0; 16];
    let Levels::Table(table) = T::LAYOUT.levels else { return biased };
    let mut index = 0;
    while index < table.len() {
        biased[index] = (table[index] as u8).wrapping_add(T::LAYOUT.bias(S::BYTE_BIAS));
        index += 1;
    }
    biased
}

/// One digit in base 3 of each byte. Tripling a byte carries its first digit out and leaves the others, so
/// `powers` has 3 to the number of digits that are skipped, as a u16 for each two bytes.
#[inline(always)]
pub(super) fn ternary_digits<S: Simd>(s: S, bytes: S::Int, powers: S::Int) -> S::Int {
    let three = s.splat_u32(0x0003_0003);
    let even = s.mul_u16(bytes, s.shl_u32(powers, 8));
    let odd = s.mul_u16(s.and(bytes, s.splat_u32(0xFF00_FF00)), powers);
    s.or(s.mul_high_u16(even, three), s.shl_u32(s.mul_high_u16(odd, three), 8))
}

/// 2^(the lowest byte - 128).
#[inline(always)]
pub(super) fn power_of_two<S: Simd>(s: S, word: S::Int) -> S::F32 {
    let exponent = s.shl_u32(s.and(word, s.splat_u32(0xFF)), 23);
    let normal = s.sub_i32(exponent, s.splat_u32(1 << 23));
    // This is right for 0 and 1, and below the normal form for all others.
    let subnormal = s.add_i32(s.shr_u32(exponent, 2), s.splat_u32(1 << 21));
    s.as_f32(s.max_i32(normal, subnormal))
}

/// Half the value of a float with 4 bits of exponent and 3 of mantissa. Its NaN, 0x7F, counts as 0.
#[inline(always)]
pub(super) fn small_float<S: Simd>(s: S, byte: S::Int) -> S::F32 {
    const LEAST_NORMAL: f32 = 1.0 / 128.0;
    let fields = s.shl_u32(s.and(byte, s.splat_u32(0x7F)), 20);
    let normal = s.as_f32(s.add_i32(fields, s.as_int(s.splat(LEAST_NORMAL / 2.0))));
    // This is right for the exponent 0, and at least the normal form for all others.
    let subnormal = s.sub(s.add(normal, normal), s.splat(LEAST_NORMAL));
    let is_number = s.less(s.splat(0.0), s.i32_to_f32(s.xor(byte, s.splat_u32(0x7F))));
    s.as_f32(s.and(s.as_int(s.min(normal, subnormal)), is_number))
}
