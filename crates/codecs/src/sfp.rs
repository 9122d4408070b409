//! SFP: a sign and seven bits `c`, with two mantissa bits below 2^-7 and three from there on.
//!
//! With `t = c + min(c, 64)` the two ranges become one: the magnitude is
//! `2^((t >> 3) - 23) * (1 + (t & 7) / 8)`, or 0 for `c = 0`. So `t`, shifted into place, is
//! already the top of a float, but for a constant in the exponent.

use packmat_simd::{Extras, Kernel, Simd, Target};

use crate::Error;
use crate::definition::{Definition, Magnitudes, Validation};
use crate::vector::{Decoder, Geometry, InOrder, NoIntegers, StreamFormat, split_bf16};

/// The largest magnitude.
pub(crate) const MAX: f32 = 1.875;
/// The third mantissa bit begins at 2^-7.
pub(crate) const MAGNITUDES: Magnitudes =
    Magnitudes::ScaledByTensor { fine_from: 1.0 / 128.0, largest: MAX };
/// Magnitudes up to here round to the largest with an ordinary error.
const LIMIT: f32 = 1.9375;
/// The exponent field of an f32 or a bf16 for 2^-23, which `t = 0` would be if it were not 0.
const LOWEST_EXPONENT: i32 = 127 - 23;
pub(crate) const LOWEST_BINADE: f32 = f32::from_bits((LOWEST_EXPONENT as u32) << 23);

pub(crate) struct Sfp;

impl Sfp {
    pub(crate) const DEFINITION: Definition = Definition {
        magnitudes: MAGNITUDES,
        // Negative zero is what the reserved byte decodes to.
        validation: Validation::FiniteWithoutNegativeZero,
        encode,
        encode_calibrated: None,
        for_embeddings: None,
    };
}

pub(crate) const fn value(byte: u8) -> f32 {
    let c = (byte & 0x7F) as u32;
    let t = c + if c < 64 { c } else { 64 };
    let magnitude = if c == 0 { 0 } else { LOWEST_BINADE.to_bits() + (t << 20) };
    f32::from_bits(magnitude | (byte as u32 & 0x80) << 24)
}

/// [`value`] of each byte, which is quicker to load than to work out.
pub(crate) static VALUES: [f32; 256] = {
    let mut values = [0.0; 256];
    let mut byte = 0;
    while byte < 256 {
        values[byte] = value(byte as u8);
        byte += 1;
    }
    values
};

/// The nearest code, ties to even. Without branches, so that loops over it are vectorised.
#[inline(always)]
pub(crate) fn nearest(x: f32) -> u8 {
    let magnitude = x.abs().to_bits();
    let rounded = |dropped: u32| {
        ((magnitude + (1 << (dropped - 1)) - 1 + (magnitude >> dropped & 1)) >> dropped) as i32
    };
    // The two numberings meet at 2^-7, and on either side the right one is the greater.
    let with_three_bits = rounded(20) - 8 * LOWEST_EXPONENT - 64;
    let with_two_bits = rounded(21) - 4 * LOWEST_EXPONENT;
    let c = with_three_bits.max(with_two_bits).clamp(1, 127) as u32;
    let signed = c | x.to_bits() >> 24 & 0x80;
    (if magnitude > const { (value(1) / 2.0).to_bits() } { signed } else { 0 }) as u8
}

/// The low and the high bytes of each magnitude as a bf16.
static PLANES: [[u8; 128]; 2] = {
    let mut planes = [[0; 128]; 2];
    let mut c = 0;
    while c < 128 {
        [_, _, planes[0][c], planes[1][c]] = value(c as u8).to_le_bytes();
        c += 1;
    }
    planes
};

/// `t` of each byte.
#[inline(always)]
pub(crate) fn unify<S: Simd>(s: S, bytes: S::Int) -> S::Int {
    let c = s.and(bytes, s.splat_u8(0x7F));
    s.add_u8(c, s.min_u8(c, s.splat_u8(64)))
}

/// The low and the high byte of each value as a bf16, which holds it exactly.
#[inline(always)]
pub(crate) fn to_bf16_planes<S: Simd>(s: S, bytes: S::Int) -> [S::Int; 2] {
    let sign = s.and(bytes, s.splat_u8(0x80));
    if const { S::HAS_LOOKUP128 } {
        return [s.lookup128(&PLANES[0], bytes), s.or(s.lookup128(&PLANES[1], bytes), sign)];
    }
    let t = unify(s, bytes);
    // The high byte has all of the exponent but its last bit.
    let bias = s.mul_sign_i8(s.splat_u8(LOWEST_EXPONENT as u8 / 2), s.and(bytes, s.splat_u8(0x7F)));
    let high = s.add_u8(s.and(s.shr_u32(t, 4), s.splat_u8(0x0F)), s.or(bias, sign));
    [s.and(s.shl_u32(t, 4), s.splat_u8(0xF0)), high]
}

/// What [`load_shrunk`] must be multiplied by.
pub(crate) const SHRUNK_BY: f32 = f32::from_bits((127 + 102) << 23);

/// `t + 16`, which keeps the smallest magnitudes normal, or 0 for 0. The last entry also serves the
/// sign's extension, and its bit 3 becomes the sign.
static RAISED: [u8; 128] = {
    let mut raised = [0; 128];
    let mut c = 1;
    while c < 128 {
        raised[c] = ((value(c as u8) / SHRUNK_BY).to_bits() >> 20) as u8;
        c += 1;
    }
    assert!(raised[127] & 8 != 0);
    raised
};

/// One vector of values in order, divided by [`SHRUNK_BY`].
#[inline(always)]
pub(crate) fn load_shrunk<S: Simd>(s: S, bytes: &[u8]) -> S::F32 {
    let extended = s.load_i8_as_i32(bytes);
    s.as_f32(if const { S::HAS_LOOKUP128 } {
        s.and(s.shl_u32(s.lookup128(&RAISED, extended), 20), s.splat_u32(0x8FF0_0000))
    } else {
        let c = s.and(extended, s.splat_u32(0x7F));
        let raised = s.add_u8(unify(s, c), s.mul_sign_i8(s.splat_u8(16), c));
        s.or(s.shl_u32(raised, 20), s.and(extended, s.splat_u32(1 << 31)))
    })
}

impl StreamFormat for Sfp {
    const GEOMETRY: Geometry = Geometry::whole_groups(1, 1);
    const EXTRAS: Extras = Extras::BYTE_TABLES;
    type Shorts = NoIntegers<i16>;
    type Bytes = NoIntegers<i8>;

    #[inline(always)]
    fn value(bytes: &[u8], _: usize) -> f32 {
        VALUES[usize::from(bytes[0])]
    }
}

impl InOrder for Sfp {
    #[inline(always)]
    fn decode_in_order<S: Simd>(s: S, (): (), bytes: &[u8], _: usize) -> [S::F32; 4] {
        let [low, high] = to_bf16_planes(s, s.deal_u8(s.load_int(bytes)));
        split_bf16(s, s.zip_u8(low, high))
    }
}

impl Decoder for Sfp {
    type Element = f32;
    type Header<S: Simd> = ();

    #[inline(always)]
    fn header<S: Simd>(_: S, _: &[u8]) {}

    #[inline(always)]
    fn decode<S: Simd>(s: S, (): (), bytes: &[u8], _: usize) -> [S::F32; 4] {
        let bytes = s.load_int(bytes);
        if const { S::HAS_LOOKUP128 } {
            let [low, high] = to_bf16_planes(s, bytes);
            return split_bf16(s, s.zip_u8(low, high));
        }
        // The four bits above `t` are the sign and the top of the exponent. The low nibbles of
        // 4, -4 and 0 are 0100, 1100 and 0000, so one instruction makes them, zero included.
        // Only the reserved byte 0x80 comes out differently: as -2^-23, not -0.
        let [a, b] = s.zip_u8(unify(s, bytes), s.mul_sign_i8(s.splat_u8(4), bytes));
        let odd = s.splat_u32(0x0FFF_0000);
        [
            s.as_f32(s.shl_u32(a, 20)),
            s.as_f32(s.shl_u32(s.and(a, odd), 4)),
            s.as_f32(s.shl_u32(b, 20)),
            s.as_f32(s.shl_u32(s.and(b, odd), 4)),
        ]
    }

    #[inline(always)]
    fn position<S: Simd>(index: usize) -> usize {
        S::zipped_position(index)
    }

    #[inline(always)]
    fn gain<S: Simd>() -> f32 {
        if S::HAS_LOOKUP128 { 1.0 } else { (1 << 24) as f32 }
    }
}

fn encode(target: Target, values: &[f32], factor: f32, out: &mut [u8]) -> Result<(), Error> {
    check_range(values, factor, target.run(EncodeSfp { values, factor, out }))
}

/// Fails unless `largest`, the largest magnitude of `values * factor`, is in range.
pub(crate) fn check_range(values: &[f32], factor: f32, largest: f32) -> Result<(), Error> {
    if largest <= LIMIT {
        Ok(())
    } else {
        Error::check_each(values, |x| (x * factor).abs() <= LIMIT)
    }
}

struct EncodeSfp<'a> {
    values: &'a [f32],
    factor: f32,
    out: &'a mut [u8],
}

impl Kernel for EncodeSfp<'_> {
    /// The largest scaled magnitude, or NaN.
    type Output = f32;

    #[inline(always)]
    fn run<S: Simd>(self, _: S) -> f32 {
        let mut largest = 0;
        for (value, out) in self.values.iter().zip(self.out) {
            let scaled = value * self.factor;
            largest = largest.max(scaled.abs().to_bits());
            *out = nearest(scaled);
        }
        f32::from_bits(largest)
    }
}
