//! ggml's plain 8-bit floats: a sign, 4 bits of exponent and 3 of mantissa. They have no blocks, and so are
//! read as a stream.
//!
//! Shifted into the top of an f16, a byte is its value over 256, even if it is subnormal. Only the highest
//! magnitude, which is NaN, needs another bit set.

use half::f16;
use packmat_simd::{Extras, Kernel, Simd};

use crate::vector::{
    Decoder, Geometry, InOrder, NoIntegers, Order, StreamFormat, decode_range, four,
};

const FROM_F16: f32 = 256.0;
/// The bits of an f16 that a byte's sign and magnitude go to.
const FIELDS: u16 = 0xBF80;
/// Adding one step of the mantissa carries into the exponent's highest bit only from NaN's magnitude.
const STEP: u16 = 0x0080;
const HIGHEST_OF_EXPONENT: u16 = 0x4000;

/// [`Ggml::F8_E4M3`](super::Ggml::F8_E4M3) as a stream's format.
pub struct E4m3;

impl StreamFormat for E4m3 {
    const GEOMETRY: Geometry = Geometry::whole_groups(1, 1);
    type Shorts = NoIntegers<i16>;
    type Bytes = NoIntegers<i8>;

    #[inline(always)]
    fn value(bytes: &[u8], _: usize) -> f32 {
        let fields = (i16::from(bytes[0].cast_signed()) << 7).cast_unsigned() & FIELDS;
        f16::from_bits(fields | (fields + STEP) & HIGHEST_OF_EXPONENT).to_f32_const() * FROM_F16
    }
}

impl Decoder for E4m3 {
    type Element = f32;
    type Header<S: Simd> = ();

    #[inline(always)]
    fn header<S: Simd>(_: S, _: &[u8]) {}

    #[inline(always)]
    fn decode<S: Simd>(s: S, (): (), bytes: &[u8], _: usize) -> [S::F32; 4] {
        Self::decode_in_order(s, (), bytes, 0)
    }
}

impl InOrder for E4m3 {
    #[inline(always)]
    fn decode_in_order<S: Simd>(s: S, (): (), bytes: &[u8], _: usize) -> [S::F32; 4] {
        let halves = [as_halves(s, bytes), as_halves(s, &bytes[2 * S::LANES..])];
        four(
            #[inline(always)]
            |i| {
                s.mul(
                    s.load_f16(&bytemuck::cast_slice(&halves)[2 * S::LANES * i..]),
                    s.splat(FROM_F16),
                )
            },
        )
    }
}

#[inline(always)]
fn as_halves<S: Simd>(s: S, bytes: &[u8]) -> S::Int {
    let in_both_halves = 0x0001_0001;
    let shifted = s.shl_u32(s.load_i8_as_i16(bytes), 7);
    let fields = s.and(shifted, s.splat_u32(u32::from(FIELDS) * in_both_halves));
    let carried = s.add_i32(fields, s.splat_u32(u32::from(STEP) * in_both_halves));
    s.or(fields, s.and(carried, s.splat_u32(u32::from(HIGHEST_OF_EXPONENT) * in_both_halves)))
}

/// Fills `out` with the values from `start` on, times `scale`.
pub(super) struct Decode<'a> {
    pub(super) bytes: &'a [u8],
    pub(super) start: usize,
    pub(super) scale: f32,
    pub(super) out: &'a mut [f32],
}

impl Kernel for Decode<'_> {
    type Output = ();
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        decode_range::<S, E4m3>(s, self.bytes, self.start, self.scale, Order::Kept, self.out);
    }
}
