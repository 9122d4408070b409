//! f32, f16 and bf16.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use packmat_simd::{Kernel, Simd, Target};

use crate::vector::{Format, four, sealed::Encoder, split_bf16, split_position};
use crate::{Codec, Error};

pub(crate) struct F32;

impl Format for F32 {
    const CODEC: Codec = Codec::F32;
    const BITS: usize = 32;
    type Header<S: Simd> = ();

    #[inline(always)]
    fn header<S: Simd>(_: S, _: &[u8]) {}

    #[inline(always)]
    fn decode<S: Simd>(s: S, (): (), bytes: &[u8]) -> [S::F32; 4] {
        four(
            #[inline(always)]
            |i| s.as_f32(s.load_int(&bytes[4 * S::LANES * i..])),
        )
    }
}

impl Encoder for F32 {
    fn encode(_: Target, values: &[f32], _: f32, out: &mut [u8]) -> Result<(), Error> {
        out.copy_from_slice(bytemuck::cast_slice(values));
        Ok(())
    }
}

pub(crate) struct F16;

impl Format for F16 {
    const CODEC: Codec = Codec::F16;
    const BITS: usize = 16;
    type Header<S: Simd> = ();

    #[inline(always)]
    fn header<S: Simd>(_: S, _: &[u8]) {}

    #[inline(always)]
    fn decode<S: Simd>(s: S, (): (), bytes: &[u8]) -> [S::F32; 4] {
        four(
            #[inline(always)]
            |i| s.load_f16(&bytes[2 * S::LANES * i..]),
        )
    }
}

impl Encoder for F16 {
    fn encode(_: Target, values: &[f32], _: f32, out: &mut [u8]) -> Result<(), Error> {
        // Through a buffer, because `out` need not be aligned.
        let mut halves = [f16::ZERO; 1024];
        let mut infinite = false;
        for (values, out) in values.chunks(halves.len()).zip(out.chunks_mut(2 * halves.len())) {
            let halves = &mut halves[..values.len()];
            halves.convert_from_f32_slice(values);
            infinite |= halves.iter().fold(false, |any, half| any | half.is_infinite());
            out.copy_from_slice(bytemuck::cast_slice(halves));
        }
        if infinite {
            Error::find(values, |x| !x.is_finite() || f16::from_f32(x).is_finite())
        } else {
            Ok(())
        }
    }
}

pub(crate) struct Bf16;

impl Format for Bf16 {
    const CODEC: Codec = Codec::Bf16;
    const BITS: usize = 16;
    type Header<S: Simd> = ();

    #[inline(always)]
    fn header<S: Simd>(_: S, _: &[u8]) {}

    #[inline(always)]
    fn decode<S: Simd>(s: S, (): (), bytes: &[u8]) -> [S::F32; 4] {
        four(
            #[inline(always)]
            |i| s.as_f32(s.shl_u32(s.load_u16_as_u32(&bytes[2 * S::LANES * i..]), 16)),
        )
    }

    #[inline(always)]
    fn decode_shuffled<S: Simd>(s: S, (): (), bytes: &[u8]) -> [S::F32; 4] {
        split_bf16(s, [s.load_int(bytes), s.load_int(&bytes[4 * S::LANES..])])
    }

    #[inline(always)]
    fn shuffled_position<S: Simd>(index: usize) -> usize {
        split_position::<S>(index)
    }
}

impl Encoder for Bf16 {
    fn encode(target: Target, values: &[f32], _: f32, out: &mut [u8]) -> Result<(), Error> {
        let infinite = target.run(EncodeBf16 { values, out });
        if infinite {
            Error::find(values, |x| !x.is_finite() || bf16::from_f32(x).is_finite())
        } else {
            Ok(())
        }
    }
}

struct EncodeBf16<'a> {
    values: &'a [f32],
    out: &'a mut [u8],
}

impl Kernel for EncodeBf16<'_> {
    /// Whether any result is infinite.
    type Output = bool;

    #[inline(always)]
    fn run<S: Simd>(self, _: S) -> bool {
        let mut infinite = false;
        for (value, out) in self.values.iter().zip(self.out.as_chunks_mut().0) {
            let bits = value.to_bits();
            let nearest_even = bits.wrapping_add(0x7FFF + (bits >> 16 & 1));
            let half = if value.is_nan() { bits | 0x40_0000 } else { nearest_even } >> 16;
            infinite |= half & 0x7FFF == 0x7F80;
            *out = (half as u16).to_le_bytes();
        }
        infinite
    }
}
