//! The scale and the offset of each group. Every product here is exact.

use std::marker::PhantomData;

use packmat_simd::{Simd, Strided};

use super::move_bits;
use crate::ggml::Type;
use crate::ggml::layout::{Bits, Multiples, Offsets, Scales};

pub(super) struct ScaleReader<S: Simd, T> {
    s: S,
    /// What belongs to the whole block.
    scale: S::F32,
    offset: S::F32,
    /// The 16 bytes that hold what belongs to each group.
    header: [S::Int; 4],
    layout: PhantomData<T>,
}

impl<S: Simd, T: Type> ScaleReader<S, T> {
    #[inline(always)]
    pub(super) fn new(s: S, blocks: Strided<'_, S>) -> Self {
        let header = match T::LAYOUT.scales {
            Scales::Half(_) => [s.splat_u32(0); 4],
            Scales::PowerOfTwo | Scales::SmallFloats => blocks.words(0),
            Scales::Multiples { multiples, .. } => blocks.words(multiples.start()),
        };
        let scale = match T::LAYOUT.scales {
            Scales::Half(place) | Scales::Multiples { unit: place, .. } => blocks.f16(place),
            Scales::PowerOfTwo => power_of_two(s, header[0]),
            Scales::SmallFloats => s.splat(1.0),
        };
        let offset = match T::LAYOUT.offsets {
            Offsets::None => s.splat(0.0),
            Offsets::Half(place) => blocks.f16(place),
            Offsets::Multiples { unit } => s.mul(blocks.f16(unit), s.splat(-1.0)),
        };
        Self { s, scale, offset, header, layout: PhantomData }
    }

    #[inline(always)]
    pub(super) fn scale(&self, group: usize) -> S::F32 {
        match T::LAYOUT.scales {
            Scales::Half(_) | Scales::PowerOfTwo => self.scale,
            Scales::SmallFloats => {
                small_float(self.s, self.bits(Bits { byte: group, shift: 0, width: 8 }, 0, 0))
            }
            // A byte at the top of its lane has the lane's sign.
            Scales::Multiples { multiples: multiples @ Multiples::Signed(_), .. } => {
                let s = self.s;
                let [byte, _] = multiples.place(group);
                let raised = s.i32_to_f32(self.bits(byte, multiples.start(), 24));
                s.mul(s.mul(self.scale, s.splat(1.0 / (1 << 24) as f32)), raised)
            }
            Scales::Multiples { multiples, .. } => {
                self.s.mul(self.scale, self.multiple(multiples, group))
            }
        }
    }

    #[inline(always)]
    pub(super) fn offset(&self, group: usize) -> S::F32 {
        match (T::LAYOUT.offsets, T::LAYOUT.scales) {
            (Offsets::Multiples { .. }, Scales::Multiples { multiples, .. }) => {
                self.s.mul(self.offset, self.multiple(multiples, T::LAYOUT.groups() + group))
            }
            _ => self.offset,
        }
    }

    #[inline(always)]
    fn multiple(&self, multiples: Multiples, index: usize) -> S::F32 {
        let s = self.s;
        let [low, high] = multiples.place(index);
        let mut number = self.bits(low, multiples.start(), 0);
        if high.width > 0 {
            number = s.or(number, self.bits(high, multiples.start(), low.width));
        }
        let [least, _] = multiples.range();
        s.i32_to_f32(s.add_i32(number, s.splat_u32(least as u32)))
    }

    /// Some bits of a header that starts at byte `start`, shifted left by `to`.
    #[inline(always)]
    fn bits(&self, bits: Bits, start: usize, to: usize) -> S::Int {
        let s = self.s;
        let word = self.header[(bits.byte - start) / 4];
        let from = 8 * ((bits.byte - start) % 4) + bits.shift;
        s.and(move_bits(s, word, from, to), s.splat_u32(((1 << bits.width) - 1) << to))
    }
}

/// 2^(the lowest byte - 128).
#[inline(always)]
fn power_of_two<S: Simd>(s: S, word: S::Int) -> S::F32 {
    let exponent = s.shl_u32(s.and(word, s.splat_u32(0xFF)), 23);
    let normal = s.sub_i32(exponent, s.splat_u32(1 << 23));
    // This is right for 0 and 1, and below the normal form for all others.
    let subnormal = s.add_i32(s.shr_u32(exponent, 2), s.splat_u32(1 << 21));
    s.as_f32(s.max_i32(normal, subnormal))
}

/// Half the value of a float with 4 bits of exponent and 3 of mantissa. Its NaN, 0x7F, counts as 0.
#[inline(always)]
fn small_float<S: Simd>(s: S, byte: S::Int) -> S::F32 {
    const LEAST_NORMAL: f32 = 1.0 / 128.0;
    let fields = s.shl_u32(s.and(byte, s.splat_u32(0x7F)), 20);
    let normal = s.as_f32(s.add_i32(fields, s.as_int(s.splat(LEAST_NORMAL / 2.0))));
    // This is right for the exponent 0, and at least the normal form for all others.
    let subnormal = s.sub(s.add(normal, normal), s.splat(LEAST_NORMAL));
    let is_number = s.less(s.splat(0.0), s.i32_to_f32(s.xor(byte, s.splat_u32(0x7F))));
    s.as_f32(s.and(s.as_int(s.min(normal, subnormal)), is_number))
}
