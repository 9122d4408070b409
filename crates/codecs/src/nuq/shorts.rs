//! Looking NUQ's indices up as 16-bit integers.
//!
//! A group's step is a power of two, which puts its largest centre just under the limit. Centres
//! within a factor of 256 of that one stay exact.

use packmat_simd::{ROUNDER, Simd};

use super::floats::Centres;
use super::{CENTRES, Nuq, binade_over, block_bytes, codes, codes_and_largest};
use crate::sfp::{self, SHRUNK_BY};
use crate::vector::{Decoder, Digest, Grid, InOrder, four};

pub(crate) struct Shorts;

const TABLE_BYTES: usize = 2 * CENTRES;

/// The unified code of 2^-14. Every SFP value is a multiple of its step, so none is finer.
const FINEST: u8 = 8 * (23 - 14);

#[derive(Clone, Copy)]
pub(crate) struct ShortCentres<S: Simd> {
    centres: Centres<S>,
    step: f32,
}

impl Decoder for Shorts {
    type Element = i16;
    type Header<S: Simd> = ShortCentres<S>;
    const LARGEST: usize = 1 << 12;
    const DIGESTS: bool = true;

    #[inline(always)]
    fn header<S: Simd>(s: S, group: &[u8]) -> ShortCentres<S> {
        let mut digest = Digest::default();
        Self::digest(s, [group], &mut digest);
        Self::digested_header(s, group, &digest, 0)
    }

    /// Each group gets four floats for its step, and 32 bytes for its table: as i16 if a vector
    /// holds all the centres, and otherwise as their low bytes and then their high bytes.
    #[inline(always)]
    fn digest<S: Simd, const N: usize>(s: S, groups: [&[u8]; N], to: &mut Digest) {
        let mut gains = [0.0; 16];
        for vector in 0..(N * CENTRES).div_ceil(4 * S::LANES) {
            let (_, largest) = codes_and_largest(s, groups, vector * 4 * S::LANES);
            let steps = binade_over(s, s.max_u8(largest, s.splat_u8(FINEST)), Self::LARGEST / 2);
            s.store(steps, &mut to.floats[vector * S::LANES..]);
            // Powers of two are divided by subtracting their bits.
            let dividend = s.splat_u32(SHRUNK_BY.to_bits() + 1f32.to_bits());
            s.store_int(s.sub_i32(dividend, s.as_int(steps)), &mut gains[vector * S::LANES..]);
        }
        let vectors = CENTRES / S::LANES;
        if Centres::<S>::IN_LANES {
            for pair in 0..N.div_ceil(2) {
                let first = 2 * pair;
                let second = (2 * pair + 1) % N;
                let both = [
                    rounded(s, groups[first], 0, gains[4 * first]),
                    rounded(s, groups[second], 0, gains[4 * second]),
                ];
                s.store_int(s.halve_u32(both), &mut to.bytes[first * TABLE_BYTES..]);
            }
            return;
        }
        for index in 0..N {
            for first in (0..2 * vectors).step_by(4) {
                let planes = four(
                    #[inline(always)]
                    |v| {
                        let centres =
                            rounded(s, groups[index], (first + v) % vectors, gains[4 * index]);
                        s.shr_u32(centres, ((first + v) / vectors * 8) as u8)
                    },
                );
                s.store_int(
                    s.narrow_u32(planes),
                    &mut to.bytes[index * TABLE_BYTES + first * S::LANES..],
                );
            }
        }
    }

    #[inline(always)]
    fn digested_header<S: Simd>(s: S, _: &[u8], digest: &Digest, index: usize) -> ShortCentres<S> {
        let table: &[u8; TABLE_BYTES] = &digest.bytes.as_chunks().0[index];
        let planes = table.as_chunks().0;
        let centres = Centres {
            // Twice over, since a permutation of u16 reads five bits.
            lanes: s.repeat_32_bytes(table),
            planes: [s.table(&planes[0]), s.table(&planes[1])],
        };
        ShortCentres { centres, step: digest.floats[4 * index] }
    }

    #[inline(always)]
    fn decode<S: Simd>(s: S, header: ShortCentres<S>, group: &[u8], block: usize) -> [S::Int; 2] {
        let bytes = block_bytes::<S>(group, block);
        if !Centres::<S>::IN_LANES {
            return header.centres.zip_planes(s, s.load_nibbles(bytes));
        }
        let table = header.centres.lanes;
        let pairs = s.load_i8_as_i16(bytes);
        [s.permute_u16(table, pairs), s.permute_u16(table, s.shr_u32(pairs, 4))]
    }

    #[inline(always)]
    fn position<S: Simd>(index: usize) -> usize {
        let vector = index / (2 * S::LANES);
        let element = index % (2 * S::LANES);
        if Centres::<S>::IN_LANES {
            return 2 * element + vector;
        }
        // The floats are these two vectors, each split into its even and its odd elements.
        Nuq::position::<S>((2 * vector + element % 2) * S::LANES + element / 2)
    }

    #[inline(always)]
    fn grid<S: Simd>(s: S, header: ShortCentres<S>, _: &[u8]) -> Grid<S> {
        Grid::symmetric(s, s.splat(header.step))
    }
}

/// One vector of a group's centres, as integers in the low halves of its lanes.
#[inline(always)]
fn rounded<S: Simd>(s: S, group: &[u8], vector: usize, gain: f32) -> S::Int {
    let shrunk = sfp::load_shrunk(s, &codes(group)[vector * S::LANES..]);
    s.as_int(s.mul_add(shrunk, s.splat(gain), s.splat(ROUNDER)))
}

impl InOrder for Shorts {
    #[inline(always)]
    fn decode_in_order<S: Simd>(
        s: S,
        header: ShortCentres<S>,
        group: &[u8],
        block: usize,
    ) -> [S::Int; 2] {
        let bytes = block_bytes::<S>(group, block);
        [
            look_up_in_order(s, header.centres, bytes),
            look_up_in_order(s, header.centres, &bytes[S::LANES..]),
        ]
    }
}

/// The integers of `LANES` bytes: each byte's two become a word.
#[inline(always)]
fn look_up_in_order<S: Simd>(s: S, centres: Centres<S>, bytes: &[u8]) -> S::Int {
    let both = s.load_i8_as_i32(bytes);
    let indices =
        s.or(s.and(both, s.splat_u32(15)), s.and(s.shl_u32(both, 12), s.splat_u32(15 << 16)));
    if Centres::<S>::IN_LANES {
        return s.permute_u16(centres.lanes, indices);
    }
    let low = s.and(s.lookup(centres.planes[0], indices), s.splat_u32(0x00FF_00FF));
    let high = s.and(s.shl_u32(s.lookup(centres.planes[1], indices), 8), s.splat_u32(0xFF00_FF00));
    s.or(low, high)
}
