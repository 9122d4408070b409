//! The scale and the offset of each group. Every product here is exact.

use std::marker::PhantomData;

use packmat_simd::{Simd, Strided};

use crate::ggml::Type;
use crate::ggml::conversions::{move_bits, power_of_two, small_float};
use crate::ggml::layout::{Bits, Half, Multiples, Offsets, SPAN, Scales};

pub(super) struct ScaleReader<S: Simd, T> {
    s: S,
    /// What belongs to the whole block.
    scale: S::F32,
    offset: S::F32,
    /// The bytes that hold what belongs to each group, from [`START`](Self::START) on.
    header: [[S::Int; 4]; 4],
    layout: PhantomData<T>,
}

impl<S: Simd, T: Type> ScaleReader<S, T> {
    const START: usize = match T::LAYOUT.scales {
        Scales::Multiples { multiples, .. } if multiples.start() + 16 <= T::LAYOUT.block_bytes => {
            multiples.start()
        }
        Scales::Multiples { .. } => T::LAYOUT.block_bytes - 16,
        _ => 0,
    };
    /// How many times 16 bytes the header has.
    const WINDOWS: usize = match T::LAYOUT.scales {
        Scales::Half(_) => 0,
        Scales::Multiples { multiples: multiples @ Multiples::Odd { .. }, .. } => {
            (multiples.place(T::LAYOUT.groups() - 1)[0].byte - Self::START) / 16 + 1
        }
        _ => 1,
    };

    #[inline(always)]
    pub(super) fn new(s: S, blocks: Strided<'_, S>) -> Self {
        let mut header = [[s.splat_u32(0); 4]; 4];
        for window in 0..Self::WINDOWS {
            header[window] = blocks.words(Self::START + 16 * window);
        }
        let scale = match T::LAYOUT.scales {
            Scales::Half(place) => halves(blocks, Half::At(place)),
            Scales::Multiples { unit, multiples } => {
                s.mul(halves(blocks, unit), s.splat(1.0 / multiples.divisor()))
            }
            Scales::PowerOfTwo => power_of_two(s, header[0][0]),
            Scales::SmallFloats => s.splat(1.0),
        };
        let offset = match T::LAYOUT.offsets {
            Offsets::None => s.splat(0.0),
            Offsets::Half(place) => halves(blocks, Half::At(place)),
            Offsets::Multiples { unit } => s.mul(halves(blocks, Half::At(unit)), s.splat(-1.0)),
        };
        Self { s, scale, offset, header, layout: PhantomData }
    }

    /// The scales of a span's first group and of its second, and likewise the offsets.
    #[inline(always)]
    pub(super) fn of_span(&self, span: usize) -> ([S::F32; 2], [S::F32; 2]) {
        let first = span * SPAN / T::LAYOUT.group_len;
        if const { T::LAYOUT.group_len < SPAN } {
            (
                [self.scale(first), self.scale(first + 1)],
                [self.offset(first), self.offset(first + 1)],
            )
        } else {
            ([self.scale(first); 2], [self.offset(first); 2])
        }
    }

    #[inline(always)]
    fn scale(&self, group: usize) -> S::F32 {
        match T::LAYOUT.scales {
            Scales::Half(_) | Scales::PowerOfTwo => self.scale,
            Scales::SmallFloats => {
                small_float(self.s, self.bits(Bits { byte: group, shift: 0, width: 8 }, 0))
            }
            // A byte at the top of its lane has the lane's sign.
            Scales::Multiples { multiples: multiples @ Multiples::Signed(_), .. } => {
                let s = self.s;
                let [byte, _] = multiples.place(group);
                let raised = s.i32_to_f32(self.bits(byte, 24));
                s.mul(s.mul(self.scale, s.splat(1.0 / (1 << 24) as f32)), raised)
            }
            Scales::Multiples { multiples, .. } => {
                self.s.mul(self.scale, self.multiple(multiples, group))
            }
        }
    }

    #[inline(always)]
    fn offset(&self, group: usize) -> S::F32 {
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
        let mut number = self.bits(low, multiples.lowest_bit());
        if high.width > 0 {
            number = s.or(number, self.bits(high, multiples.lowest_bit() + low.width));
        }
        let [least, _] = multiples.range();
        s.i32_to_f32(s.add_i32(number, s.splat_u32(least as u32)))
    }

    /// Some bits of the header, shifted left by `to`.
    #[inline(always)]
    fn bits(&self, bits: Bits, to: usize) -> S::Int {
        let s = self.s;
        let word = self.header.as_flattened()[(bits.byte - Self::START) / 4];
        let from = 8 * ((bits.byte - Self::START) % 4) + bits.shift;
        s.and(move_bits(s, word, from, to), s.splat_u32(((1 << bits.width) - 1) << to))
    }
}

#[inline(always)]
fn halves<S: Simd>(blocks: Strided<'_, S>, half: Half) -> S::F32 {
    blocks.f16(
        #[inline(always)]
        |block| match half {
            Half::At(_) => half.bits(block),
            // In plain sight, the loads of all the blocks would become a gather, which is slower.
            Half::InNibbles(_) => std::hint::black_box(half.bits(block)),
        },
    )
}
