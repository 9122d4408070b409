//! Looking NUQ's indices up as 8-bit integers.
//!
//! A group's step is a power of two, which puts its largest centre between 64 and 120. SFP has
//! four significant bits, so centres within a factor of 8 of that one stay exact, and no centre
//! moves by more than 1/128 of it.
//!
//! In SFP's unified numbering a magnitude doubles every 8 codes. So a centre's integer depends only
//! on how far its code lies below the top of the largest centre's binade, and one look-up finds it.
//! All of that works on bytes, so a wide vector converts the tables of several groups at once.

use packmat_simd::Simd;

use super::{
    CENTRES, binade_over, block_bytes, codes_and_largest, indices_in_order, nibble_position,
};
use crate::sfp;
use crate::vector::{Decoder, Digest, Grid, InOrder};

pub(crate) struct Bytes;

/// The integer of a code at each distance from the top. The last is 0, and serves all beyond it.
const MAGNITUDES: [u8; 64] = {
    let mut magnitudes = [0; 64];
    let mut distance = 0;
    while distance < 63 {
        let doubled = (16 * (15 - distance % 8)) >> (distance / 8);
        magnitudes[distance] = (doubled as u8).div_ceil(2);
        distance += 1;
    }
    magnitudes
};

#[derive(Clone, Copy)]
pub(crate) struct ByteCentres<S: Simd> {
    table: S::Table,
    step: f32,
}

impl Decoder for Bytes {
    type Element = i8;
    type Header<S: Simd> = ByteCentres<S>;
    const DIGESTS: bool = true;

    #[inline(always)]
    fn header<S: Simd>(s: S, group: &[u8]) -> ByteCentres<S> {
        let mut digest = Digest::default();
        Self::digest(s, [group], &mut digest);
        Self::digested_header(s, group, &digest, 0)
    }

    /// Each group gets 16 bytes for its table, and four floats for its step.
    #[inline(always)]
    fn digest<S: Simd, const N: usize>(s: S, groups: [&[u8]; N], to: &mut Digest) {
        for vector in 0..(N * CENTRES).div_ceil(4 * S::LANES) {
            let at = vector * 4 * S::LANES;
            let (codes, largest) = codes_and_largest(s, groups, at);
            let top = s.or(largest, s.splat_u8(7));
            let distances = s.min_u8(s.sub_u8(top, sfp::unify(s, codes)), s.splat_u8(63));
            let integers = s.mul_sign_i8(s.lookup64(&MAGNITUDES, distances), codes);
            s.store_int(s.xor(integers, s.splat_u8(S::BYTE_BIAS)), &mut to.bytes[at..]);
            s.store(binade_over(s, largest, Self::LARGEST / 2), &mut to.floats[at / 4..]);
        }
    }

    #[inline(always)]
    fn digested_header<S: Simd>(s: S, _: &[u8], digest: &Digest, index: usize) -> ByteCentres<S> {
        ByteCentres {
            table: s.table(&digest.bytes.as_chunks().0[index]),
            step: digest.floats[4 * index],
        }
    }

    #[inline(always)]
    fn decode<S: Simd>(s: S, header: ByteCentres<S>, group: &[u8], block: usize) -> S::Int {
        s.lookup_nibbles(header.table, block_bytes::<S>(group, block))
    }

    #[inline(always)]
    fn position<S: Simd>(index: usize) -> usize {
        nibble_position::<S>(index)
    }

    #[inline(always)]
    fn grid<S: Simd>(s: S, header: ByteCentres<S>, _: &[u8]) -> Grid<S> {
        Grid::symmetric(s, s.splat(header.step))
    }
}

impl InOrder for Bytes {
    #[inline(always)]
    fn decode_in_order<S: Simd>(
        s: S,
        header: ByteCentres<S>,
        group: &[u8],
        block: usize,
    ) -> S::Int {
        s.lookup(header.table, indices_in_order(s, group, block))
    }
}
