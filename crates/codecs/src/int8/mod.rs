//! I8: groups of 128 bytes `q` after a bf16 step and zero point. A value is `(q - zero) * step`.

mod calibrated;
mod encode;

use packmat_simd::Simd;

use crate::definition::{Definition, Magnitudes, Validation};
use crate::vector::{Decoder, Geometry, Grid, InOrder, StreamFormat, four};

const GROUP: usize = 128;
const HEADER_BYTES: usize = 4;
const GROUP_BYTES: usize = I8::GEOMETRY.group_bytes();

pub(crate) struct I8;
pub(crate) struct Shorts;
pub(crate) struct Bytes;

impl I8 {
    pub(crate) const DEFINITION: Definition = Definition {
        magnitudes: Magnitudes::ScaledByGroup,
        validation: Validation::Finite,
        encode: encode::encode,
        encode_calibrated: Some(calibrated::encode_calibrated),
        for_embeddings: None,
    };
}

impl StreamFormat for I8 {
    const GEOMETRY: Geometry = Geometry::header_first(HEADER_BYTES, GROUP, 8);
    type Shorts = Shorts;
    type Bytes = Bytes;

    #[inline(always)]
    fn value(group: &[u8], index: usize) -> f32 {
        let q = group[HEADER_BYTES + index] as i8;
        let both: u32 = bytemuck::pod_read_unaligned(&group[..HEADER_BYTES]);
        let step = f32::from_bits(both << 16);
        let zero = f32::from_bits(both & 0xFFFF_0000);
        f32::from(q) * step - zero * step
    }
}

#[inline(always)]
fn step_and_zero<S: Simd>(s: S, group: &[u8]) -> [S::F32; 2] {
    let both = s.splat_u32(bytemuck::pod_read_unaligned(&group[..HEADER_BYTES]));
    [s.as_f32(s.shl_u32(both, 16)), s.as_f32(s.and(both, s.splat_u32(0xFFFF_0000)))]
}

#[inline(always)]
fn grid<S: Simd>(s: S, group: &[u8]) -> Grid<S> {
    let [step, zero] = step_and_zero(s, group);
    Grid { step, shift: s.mul(zero, step) }
}

#[inline(always)]
fn block_bytes<S: Simd>(group: &[u8], block: usize) -> &[u8] {
    &group[HEADER_BYTES + block * 4 * S::LANES..][..4 * S::LANES]
}

impl Decoder for I8 {
    type Element = f32;
    /// The step and the value of `q = 0`, in every lane.
    type Header<S: Simd> = [S::F32; 2];

    #[inline(always)]
    fn header<S: Simd>(s: S, group: &[u8]) -> [S::F32; 2] {
        let [step, zero] = step_and_zero(s, group);
        // This is `-zero * step`. Adding -0 changes no number, not even the sign of a zero.
        [step, s.mul_add(s.sub(s.splat(-0.0), zero), step, s.splat(-0.0))]
    }

    #[inline(always)]
    fn decode<S: Simd>(
        s: S,
        [step, offset]: [S::F32; 2],
        group: &[u8],
        block: usize,
    ) -> [S::F32; 4] {
        let bytes = block_bytes::<S>(group, block);
        // Both factors have 8 bits, so the product is exact and targets without FMA agree.
        four(
            #[inline(always)]
            |i| s.mul_add(s.i32_to_f32(s.load_i8_as_i32(&bytes[S::LANES * i..])), step, offset),
        )
    }
}

impl InOrder for I8 {
    #[inline(always)]
    fn decode_in_order<S: Simd>(
        s: S,
        header: [S::F32; 2],
        group: &[u8],
        block: usize,
    ) -> [S::F32; 4] {
        Self::decode(s, header, group, block)
    }
}

impl Decoder for Shorts {
    type Element = i16;
    /// Nothing: the grid is read when it is needed, and takes no registers until then.
    type Header<S: Simd> = ();
    const LARGEST: usize = 128;
    const HAS_SHIFT: bool = true;

    #[inline(always)]
    fn header<S: Simd>(_: S, _: &[u8]) {}

    #[inline(always)]
    fn decode<S: Simd>(s: S, (): (), group: &[u8], block: usize) -> [S::Int; 2] {
        let bytes = block_bytes::<S>(group, block);
        [s.load_i8_as_i16(bytes), s.load_i8_as_i16(&bytes[2 * S::LANES..])]
    }

    #[inline(always)]
    fn grid<S: Simd>(s: S, (): (), group: &[u8]) -> Grid<S> {
        grid(s, group)
    }
}

impl InOrder for Shorts {
    #[inline(always)]
    fn decode_in_order<S: Simd>(s: S, (): (), group: &[u8], block: usize) -> [S::Int; 2] {
        Self::decode(s, (), group, block)
    }
}

impl Decoder for Bytes {
    type Element = i8;
    type Header<S: Simd> = ();
    const HAS_SHIFT: bool = true;

    #[inline(always)]
    fn header<S: Simd>(_: S, _: &[u8]) {}

    #[inline(always)]
    fn decode<S: Simd>(s: S, (): (), group: &[u8], block: usize) -> S::Int {
        s.xor(s.load_int(block_bytes::<S>(group, block)), s.splat_u8(S::BYTE_BIAS))
    }

    #[inline(always)]
    fn grid<S: Simd>(s: S, (): (), group: &[u8]) -> Grid<S> {
        grid(s, group)
    }
}

impl InOrder for Bytes {
    #[inline(always)]
    fn decode_in_order<S: Simd>(s: S, (): (), group: &[u8], block: usize) -> S::Int {
        Self::decode(s, (), group, block)
    }
}
