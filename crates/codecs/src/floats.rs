//! f32, f16 and bf16.

use bytemuck::pod_read_unaligned;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use packmat_simd::{Kernel, Simd, Target};

use crate::Error;
use crate::definition::{Definition, Encode, Magnitudes, Validation};
use crate::vector::{Decoder, Geometry, InOrder, NoIntegers, StreamFormat, four, split_bf16};

const fn standard(encode: Encode) -> Definition {
    Definition {
        magnitudes: Magnitudes::Standard,
        validation: Validation::Anything,
        encode,
        encode_calibrated: None,
        for_embeddings: None,
    }
}

/// The greatest that is at most `magnitude`, or 0 if that is subnormal.
#[inline(always)]
pub(crate) fn power_of_two_below(magnitude: f32) -> f32 {
    f32::from_bits(magnitude.to_bits() & f32::INFINITY.to_bits())
}

pub(crate) struct F32;

impl F32 {
    pub(crate) const DEFINITION: Definition = standard(encode_f32);
}

impl StreamFormat for F32 {
    const GEOMETRY: Geometry = Geometry::whole_groups(1, 4);
    type Shorts = NoIntegers<i16>;
    type Bytes = NoIntegers<i8>;

    #[inline(always)]
    fn value(bytes: &[u8], _: usize) -> f32 {
        pod_read_unaligned(&bytes[..4])
    }
}

impl Decoder for F32 {
    type Element = f32;
    type Header<S: Simd> = ();

    #[inline(always)]
    fn header<S: Simd>(_: S, _: &[u8]) {}

    #[inline(always)]
    fn decode<S: Simd>(s: S, (): (), bytes: &[u8], _: usize) -> [S::F32; 4] {
        Self::decode_in_order(s, (), bytes, 0)
    }
}

impl InOrder for F32 {
    #[inline(always)]
    fn decode_in_order<S: Simd>(s: S, (): (), bytes: &[u8], _: usize) -> [S::F32; 4] {
        four(
            #[inline(always)]
            |i| s.as_f32(s.load_int(&bytes[4 * S::LANES * i..])),
        )
    }
}

fn encode_f32(_: Target, values: &[f32], _: f32, out: &mut [u8]) -> Result<(), Error> {
    out.copy_from_slice(bytemuck::cast_slice(values));
    Ok(())
}

pub(crate) struct F16;

impl F16 {
    pub(crate) const DEFINITION: Definition = standard(encode_f16);
}

impl StreamFormat for F16 {
    const GEOMETRY: Geometry = Geometry::whole_groups(1, 2);
    type Shorts = NoIntegers<i16>;
    type Bytes = NoIntegers<i8>;

    #[inline(always)]
    fn value(bytes: &[u8], _: usize) -> f32 {
        pod_read_unaligned::<f16>(&bytes[..2]).to_f32_const()
    }
}

impl Decoder for F16 {
    type Element = f32;
    type Header<S: Simd> = ();

    #[inline(always)]
    fn header<S: Simd>(_: S, _: &[u8]) {}

    #[inline(always)]
    fn decode<S: Simd>(s: S, (): (), bytes: &[u8], _: usize) -> [S::F32; 4] {
        Self::decode_in_order(s, (), bytes, 0)
    }
}

impl InOrder for F16 {
    #[inline(always)]
    fn decode_in_order<S: Simd>(s: S, (): (), bytes: &[u8], _: usize) -> [S::F32; 4] {
        four(
            #[inline(always)]
            |i| s.load_f16(&bytes[2 * S::LANES * i..]),
        )
    }
}

fn encode_f16(target: Target, values: &[f32], _: f32, out: &mut [u8]) -> Result<(), Error> {
    // Through a buffer, because `out` need not be aligned.
    let mut halves = [f16::ZERO; 1024];
    let mut infinite = false;
    for (values, out) in values.chunks(halves.len()).zip(out.chunks_mut(2 * halves.len())) {
        let halves = &mut halves[..values.len()];
        round_to_f16(target, values, halves);
        infinite |= halves.iter().fold(false, |any, half| any | half.is_infinite());
        out.copy_from_slice(bytemuck::cast_slice(halves));
    }
    if infinite {
        Error::check_each(values, |x| !x.is_finite() || f16::from_f32_const(x).is_finite())
    } else {
        Ok(())
    }
}

pub(crate) struct Bf16;

impl Bf16 {
    pub(crate) const DEFINITION: Definition = standard(encode_bf16);
}

impl StreamFormat for Bf16 {
    const GEOMETRY: Geometry = Geometry::whole_groups(1, 2);
    type Shorts = NoIntegers<i16>;
    type Bytes = NoIntegers<i8>;

    #[inline(always)]
    fn value(bytes: &[u8], _: usize) -> f32 {
        pod_read_unaligned::<bf16>(&bytes[..2]).to_f32()
    }
}

impl Decoder for Bf16 {
    type Element = f32;
    type Header<S: Simd> = ();

    #[inline(always)]
    fn header<S: Simd>(_: S, _: &[u8]) {}

    #[inline(always)]
    fn decode<S: Simd>(s: S, (): (), bytes: &[u8], _: usize) -> [S::F32; 4] {
        split_bf16(s, [s.load_int(bytes), s.load_int(&bytes[4 * S::LANES..])])
    }

    #[inline(always)]
    fn position<S: Simd>(index: usize) -> usize {
        let vector = index / S::LANES;
        2 * (vector / 2 * S::LANES + index % S::LANES) + vector % 2
    }
}

impl InOrder for Bf16 {
    #[inline(always)]
    fn decode_in_order<S: Simd>(s: S, (): (), bytes: &[u8], _: usize) -> [S::F32; 4] {
        four(
            #[inline(always)]
            |i| s.as_f32(s.shl_u32(s.load_u16_as_u32(&bytes[2 * S::LANES * i..]), 16)),
        )
    }
}

fn encode_bf16(target: Target, values: &[f32], _: f32, out: &mut [u8]) -> Result<(), Error> {
    let infinite = target.run(EncodeBf16 { values, out });
    if infinite {
        Error::check_each(values, |x| !x.is_finite() || bf16::from_f32(x).is_finite())
    } else {
        Ok(())
    }
}

/// Rounds to the nearest, with ties to even. The slices have the same length.
#[inline(always)]
pub fn round_to_f16(target: Target, values: &[f32], halves: &mut [f16]) {
    if target.converts_f16() {
        halves.convert_from_f32_slice(values);
    } else {
        // `half` would use F16C even where the system has not switched it on.
        for (half, &value) in halves.iter_mut().zip(values) {
            *half = f16::from_f32_const(value);
        }
    }
}

/// As `bf16::from_f32`, without a branch, so that a loop of these is vectorised.
#[inline(always)]
pub fn nearest_bf16(value: f32) -> bf16 {
    let bits = value.to_bits();
    let nearest_even = bits.wrapping_add(0x7FFF + (bits >> 16 & 1));
    bf16::from_bits((if value.is_nan() { bits | 0x40_0000 } else { nearest_even } >> 16) as u16)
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
        /// Halfway from the largest bf16 to the next power of two, which is the even one of the two.
        const LEAST_INFINITE: f32 = f32::from_bits(0x7F7F_8000);
        let mut infinite = false;
        for (value, out) in self.values.iter().zip(self.out.as_chunks_mut().0) {
            let half = nearest_bf16(*value);
            infinite |= value.abs() >= LEAST_INFINITE;
            *out = half.to_le_bytes();
        }
        infinite
    }
}
