//! The scale and the offset of each group. Every product here is exact.

use std::marker::PhantomData;

use packmat_simd::{Simd, Strided};

use crate::ggml::Type;
use crate::ggml::conversions::{move_bits, power_of_two, small_float};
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
